"""From the first run of a program to its findings with checked fixes."""

from __future__ import annotations

from backward_twice.model.findings import Finding
from backward_twice.model.trials import EARLY_CALLS, ProgramRun
from backward_twice.repair.checks.flags import finding_on_flags, without_flags
from backward_twice.repair.checks.judging import failure_of
from backward_twice.repair.checks.trying import Bench, RunTrial, with_results


def why_not(first: ProgramRun, findings: list[Finding], seconds: float) -> str | None:
    """Why nothing can be tried on a program that ran like this."""
    if first.ending == "read input":
        return "the script reads standard input, which a trial cannot give it. Give it those values as arguments"
    if first.ending == "hung":
        return f"the script ran for over {seconds:.0f} s without calling backward. If it needs longer, use --timeout"
    if first.ending == "out of time" and not (
        findings or (first.calls >= EARLY_CALLS and without_flags(first))
    ):
        return (
            f"time ran out after {first.calls} backward calls, so the rest of the script was not examined. "
            f"To give it more than {seconds:.0f} s, use --timeout"
        )
    if first.ending == "died":
        return f"the script ended Python itself, with {first.error}"
    if first.ending == "raised" and not any(each.is_a_crash for each in findings[:1]):
        return f"the script fails for another reason. It {failure_of(first)}"
    if not first.calls and first.ending != "raised":
        return "the script never called backward. If it trains in other processes, run it with one process"
    return None


def examine(
    first: ProgramRun, findings: list[Finding], run_trial: RunTrial, steps: int | None
) -> tuple[list[Finding], list[str]]:
    """The findings, of which the first has checked fixes, and notes."""
    notes = list(first.evidence.notes)
    if first.ending != "raised" and without_flags(first):
        on_flags = finding_on_flags(first, run_trial, steps)
        others = [
            each
            for each in findings
            if (each.kind, each.cause) != ("memory_growth", "carried_state")
        ]
        if on_flags.needs_a_fix or not others:
            return [on_flags, *others], notes
        findings = [*others, on_flags]
    if not findings:
        extent = "" if first.ending == "finished" else "the first "
        return [], [*notes, f"Nothing was found wrong in {extent}{first.calls} backward calls."]
    bench = Bench(run_trial, first, steps)
    attempts = bench.attempts(findings[0])
    best = next((each for each in attempts if each.counts and first.crash_call), None)
    attempts += filter(None, [best and bench.with_silent_fix(findings[0], best)])
    return [with_results(findings[0], attempts), *findings[1:]], notes
