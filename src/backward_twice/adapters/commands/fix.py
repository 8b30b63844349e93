"""`backward-twice fix`: tries patches on a script, and shows those that pass."""

from __future__ import annotations

import contextlib
import itertools
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from backward_twice.adapters.commands import script
from backward_twice.adapters.commands.outputs import INTERRUPTED, Outputs, refuse
from backward_twice.adapters.commands.target import Target, UsageError
from backward_twice.adapters.trials import protection, writing
from backward_twice.adapters.trials.processes import running
from backward_twice.model.findings import Finding
from backward_twice.model.trials import Plan, ProgramRun
from backward_twice.repair.checks.examination import examine, why_not
from backward_twice.repair.diagnosis import diagnose
from backward_twice.views import display, fixes, text
from backward_twice.views.report import Report

NO_PATCH = 1
_CHECKING = "These edits are predicted from the recorded graph. Each is now run, to check it."
_ABOUT_NOTEBOOKS = (
    "This reads the saved file, and numbers its cells as Run All does. Shell lines, `%pip` and `%%bash` "
    "are skipped, so what they install or download must be there already. If the notebook is running, "
    "call `bt.fix()` in it instead, which keeps your kernel and sees edits that are not saved."
)


@dataclass(frozen=True)
class Options:
    steps: int | None
    seconds: float
    writes: bool = False
    choice: int | None = None
    writable: tuple[Path, ...] = ()
    accepts_risk: bool = False


def fix(target: Target, outputs: Outputs, options: Options) -> int:
    """Returns the exit code."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("`fix` tries its patches in one process. Start it without the launcher")
    try:
        script.prepare(target)
    except SyntaxError as error:
        sys.excepthook(type(error), error.with_traceback(None), None)
        return _give_up(outputs, "the script is not valid Python")
    if target.is_notebook:
        display.show(text.wrap(_ABOUT_NOTEBOOKS))
    try:
        writable = protection.agree_on(target, options.writable, options.accepts_risk)
        with running(target, options.seconds, writable) as runner:
            numbers = itertools.count(1)

            def run_trial(plan: Plan, purpose: str) -> ProgramRun:
                display.show(text.wrap(purpose, f"  Run {next(numbers)}: ", "    "))
                return runner(plan)

            first = run_trial(Plan(is_first=True), "Your program as it is.")
            predicted = diagnose(first.evidence)
            if reason := why_not(first, predicted, options.seconds):
                for line in first.output.splitlines():
                    display.show(text.printable(line))
                return _give_up(outputs, reason + protection.DENIED * (first.denied is not None))
            shown = predicted[0] if first.ending == "raised" else None
            if shown:  # at once, because the checks may take long
                preview = Report(
                    [replace(shown, trials=_CHECKING), *predicted[1:]], first.evidence.notes
                )
                display.show(f"\n{preview.to_text(verbose=outputs.is_verbose)}\n")
            findings, notes = examine(first, predicted, run_trial, options.steps)
    except UsageError as error:
        return _give_up(outputs, str(error))
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):  # after SIGHUP there is no terminal
            refuse("stopped. No patch was written.")
        return INTERRUPTED
    crash = first.evidence.crash
    report = Report(findings, notes, crash.failure if crash else None, first.evidence.sources)
    outputs.write(report)
    if shown:
        _show_checks(shown, findings[0], is_verbose=outputs.is_verbose)
    else:
        display.show(f"\n{report.to_text(verbose=outputs.is_verbose)}\n")
    return _conclude(findings[0], target, options) if findings and findings[0].needs_a_fix else 0


def _show_checks(predicted: Finding, checked: Finding, *, is_verbose: bool) -> None:
    """The answers are shown again only if the runs have changed them."""
    before, after = (fixes.as_text(each, is_verbose=is_verbose) for each in (predicted, checked))
    if before != after:
        display.show("\n".join(["", "After these runs, the answers are:", "", *after[:-1]]))
    calls = [each.check.calls for each in checked.fixes if each.check.outcome == "passed"]
    who = "The patch" if len(calls) == 1 else "Each numbered patch"
    result = (
        f"{who} ran for at least {text.count(min(calls), 'backward call')}."
        if calls
        else "No patch passed."
    )
    display.show(f"\n{text.wrap(f'{result} {checked.trials}')}")


def _give_up(outputs: Outputs, reason: str) -> int:
    outputs.write(Report([], [f"Nothing was tried: {reason}."]))
    return refuse(f"{reason}.")


def _conclude(finding: Finding, target: Target, options: Options) -> int:
    passed = [each for each in finding.fixes if each.check.outcome == "passed"]
    if not passed:
        return NO_PATCH
    number = options.choice or (0 if finding.question else 1)
    if options.writes and not number:
        answer = protection.ask("Type the number of the answer to apply, or nothing to stop: ")
        number = int(answer) if answer.isdecimal() else 0
    if number > len(passed):
        return refuse(
            f"there is no patch {number}: {text.count(len(passed), 'patch', 'patches')} passed."
        )
    if not (options.writes and number):
        shown = number or ("N" if passed[0].check.stops_training else 1)
        words = ["--choose", str(shown)] if options.choice or finding.question else []
        words += [f"--allow-write={each}" for each in options.writable]
        words += ["--unprotected"] * options.accepts_risk
        words += [*["-m"] * target.is_module, target.name, *target.arguments]
        join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        command = text.printable(f"backward-twice fix --write {join(words)}")
        why = ", because only you know the answer" * options.writes
        display.show(f"No patch was written{why}. To apply patch {shown}:  {command}")
        return NO_PATCH if options.writes else 0
    try:
        copies = writing.write(passed[number - 1].changes)
    except writing.WriteError as error:
        return refuse(f"nothing was written: {error}.")
    for path, copy in copies.items():
        new, old = (text.printable(_short(each)) for each in (path, copy))
        display.show(f"Wrote patch {number} to {new}. To undo that, rename {old} to {new}.")
    if target.is_notebook:
        display.show("If the notebook is open, reload it from the disk before you save it.")
    return 0


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
