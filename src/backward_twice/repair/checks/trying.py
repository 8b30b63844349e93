"""The last stage: one run for each patch that is shown."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from backward_twice.model.edits import FileChange
from backward_twice.model.findings import SHOWN, Finding, Fix
from backward_twice.model.trials import EARLY_CALLS, Plan, ProgramRun
from backward_twice.repair.checks import comparing, judging
from backward_twice.repair.diagnosis import diagnose
from backward_twice.repair.question import THIS_ONE, WHICH_ONE
from backward_twice.repair.story import agreeing

RunTrial = Callable[[Plan, str], ProgramRun]  # with its purpose, in words
Patch = tuple[FileChange, ...]
NO_PROOF = "A check covers only the backward calls that ran, so it is not a proof."
MAX_WAYS = 4  # of writing one behaviour
MAX_PROBLEMS = 4  # that one patch repairs
MAX_RUNS = 12
STEPS = 3  # backward calls past the crash, at least


def composed(first: Patch, second: Patch) -> Patch:
    """One patch that does both. The second was made for the result of the first."""
    changes = {each.file: each for each in first}
    for each in second:
        changes[each.file] = changes.get(each.file, each).ending_in(each.after)
    return tuple(each for each in changes.values() if each.after != each.before)


@dataclass(frozen=True)
class Attempt:
    predicted: Fix  # as the finding has it
    fix: Fix
    run: ProgramRun
    is_a_repeat: bool  # it behaves just as an earlier one does

    @property
    def counts(self) -> bool:
        return self.fix.check.outcome == "passed" and not self.is_a_repeat


class Bench:
    """Tries the fixes of a program that ran as `first`, after the changes in `base`."""

    def __init__(
        self, run_trial: RunTrial, first: ProgramRun, steps: int | None, base: Patch = ()
    ) -> None:
        self._run_trial, self._first, self._base = run_trial, first, base
        self._steps, self._runs = steps or STEPS, 0

    def run(
        self, patch: Patch, purpose: str, crash: int = 0, awaited: frozenset[str] = frozenset()
    ) -> ProgramRun:
        self._runs += 1
        last = (crash or max(EARLY_CALLS, self._first.noticed_at or 0)) + self._steps
        texts = {each.file: each.after for each in patch}
        return self._run_trial(Plan(texts, crash, last, awaited), purpose)

    def attempts(self, finding: Finding) -> list[Attempt]:
        """In the finding's order, until enough have passed."""
        found: list[Attempt] = []
        for predicted in (each for each in finding.fixes if each.changes):
            passed = [each.run for each in found if each.counts]
            is_harmful = predicted.check.stops_training  # and so worth fewer runs
            if len(passed) >= SHOWN - is_harmful or self._runs >= MAX_RUNS // (2 if passed else 1):
                break
            for way in (predicted, *predicted.other_ways)[: 1 if is_harmful else MAX_WAYS]:
                fix, run = self._attempt(finding, way)
                if has_passed := fix.check.outcome == "passed":
                    break
            fix = replace(fix, upstream=predicted.upstream, effect=predicted.effect)
            alike = (comparing.behave_alike(run, each, self._first.crash_call) for each in passed)
            found.append(Attempt(predicted, fix, run, has_passed and any(alike)))
        return found

    def with_silent_fix(self, finding: Finding, best: Attempt) -> Attempt | None:
        """The crash may have hidden a mistake that raises no error. Mending both is one more answer."""
        silent = (each for each in diagnose(best.run.evidence) if each.kind == "silent_wrong")
        other = next((each for each in silent if each.fixes[0].changes), None)
        if other is None or self._base:
            return None
        more = replace(other.fixes[0], changes_the_past=True)
        both = replace(_joined(best.fix, other, more), asks=True)
        purpose = f"{both.text} {more.text}"
        tried = self._with_later_problems(both, purpose, [finding], self._first.crash_call)
        return Attempt(both, *tried, is_a_repeat=False)

    def _attempt(self, finding: Finding, way: Fix) -> tuple[Fix, ProgramRun]:
        fix = replace(way, changes=composed(self._base, way.changes))
        return self._with_later_problems(fix, fix.text, [finding], self._first.crash_call)

    def _with_later_problems(
        self, fix: Fix, purpose: str, problems: list[Finding], crash: int
    ) -> tuple[Fix, ProgramRun]:
        """A patched program may meet a second problem. Then the patch repairs that too."""
        run = self.run(fix.changes, purpose, crash, judging.awaited(fix, self._first))
        later = diagnose(run.evidence)
        left = [n for n in later if n.kind == problems[0].kind or (n.is_a_crash and run.crash_call)]
        if not left:
            return judging.judged(fix, run, self._first, later), run
        is_new = len(problems) < MAX_PROBLEMS and _mark(left[0]) not in map(_mark, problems)
        ready = [each for each in left[0].fixes if each.changes and not each.check.stops_training]
        if not (is_new and ready):
            reason = judging.failure_of(run) or "runs, but the problem is still there"
            return judging.rejected(fix, reason, run), run
        more = next((each for each in ready if each.id == fix.id), ready[0])
        for way in (more, *more.other_ways)[: MAX_WAYS if len(problems) == 1 else 1]:
            both = _joined(fix, left[0], way)
            deeds = purpose if way.text in purpose else f"{purpose} {way.text}"
            result = self._with_later_problems(
                both, deeds, [*problems, left[0]], max(crash, run.crash_call)
            )
            if result[0].check.outcome == "passed" or self._runs >= MAX_RUNS // 2:
                break
        return result


def _mark(finding: Finding) -> object:
    """Equal for the same problem in two runs. An edit moves the lines, and may add an argument."""
    lines = (finding.marks[role].place for role in ("freed", "failed") if role in finding.marks)
    return finding.cause, finding.carried_by[:1], [each.source.partition("(")[0] for each in lines]


def _joined(fix: Fix, problem: Finding, more: Fix) -> Fix:
    """One fix that also does `more`, which repairs a later problem."""
    is_told = more.text in f"{fix.text} {fix.sequel}"  # the same edit, at another place
    told = ["There is another problem.", problem.headline, more.text, more.cost] * (not is_told)
    return replace(
        fix,
        sequel=" ".join(filter(None, [fix.sequel, *told])),
        changes=composed(fix.changes, more.changes),
        trains=more.trains or fix.trains,
        trained=frozenset(),  # the first prediction knew nothing of the second problem
        asks=fix.asks or bool(problem.question),
        changes_the_past=fix.changes_the_past or more.changes_the_past,
        check=replace(fix.check, harm=tuple(dict.fromkeys(fix.check.harm + more.check.harm))),
    )


def with_results(finding: Finding, attempts: Sequence[Attempt]) -> Finding:
    """A fix that its run showed to do harm moves down, and rejected ones come last."""
    results = {each: each for each in finding.fixes} | {
        each.predicted: each.fix for each in attempts
    }
    repeats = [each.predicted for each in attempts if each.is_a_repeat]

    def rank(predicted: Fix) -> tuple[bool, bool, bool]:
        check = results[predicted].check
        is_worse = bool(check.harm) and not predicted.check.harm
        return check.outcome == "rejected", check.stops_training, is_worse

    fixes = [results[each] for each in sorted(results, key=rank) if each not in repeats]
    question = finding.question
    if any(each.counts for each in attempts):
        # A rejected edit says nothing against the behaviour that it was meant to give.
        meant = (
            each
            for each in fixes[1:]
            if each.answer or (each.check.outcome == "passed" and not each.check.harm)
        )
        rivals = [each for each in meant if not each.check.stops_training]
        if rivals or fixes[0].asks or fixes[0].check.harm or fixes[0].check.outcome != "passed":
            if question in ("", THIS_ONE, WHICH_ONE):  # the runs may have changed their number
                passed = [each for each in fixes if each.check.outcome == "passed"]
                question = WHICH_ONE if rivals or passed[1:] else THIS_ONE
        elif repeats:  # the runs have shown that the answers are one
            question, fixes = "", [replace(each, answer="") for each in fixes]
    trials = NO_PROOF if attempts else "No safe edit is known for this, so nothing was tried."
    return agreeing(replace(finding, fixes=tuple(fixes), question=question, trials=trials))
