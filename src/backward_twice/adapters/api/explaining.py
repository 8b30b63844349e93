"""`explain`, and the way from an error to its report."""

from __future__ import annotations

import sys

from backward_twice.adapters import frontends
from backward_twice.adapters.api import latest
from backward_twice.capture.frames import call_stacks, owners
from backward_twice.capture.recording import kernel, listener
from backward_twice.capture.recording.crash import gather, mark_as_explained
from backward_twice.capture.recording.watcher import Watcher
from backward_twice.model.evidence import (
    Evidence,
    fault_note,
    is_autograds,
    is_explainable,
    root_cause,
)
from backward_twice.repair.diagnosis import diagnose
from backward_twice.views.report import Report


def evidence_of(error: BaseException | None, watcher: Watcher | None = None) -> Evidence:
    """Never raises: a fault of ours must not replace the user's error."""
    active = listener.active()
    try:
        if error is not None:
            mark_as_explained(error)
        return gather(error, watcher or (active if isinstance(active, Watcher) else None))
    except Exception as fault:
        return Evidence(faults=(fault_note(fault),))


def evidence_at_end(error: BaseException | None, watcher: Watcher | None) -> Evidence:
    """For a block that has ended: of its autograd error, else of one that it caught on its way."""
    caught = watcher.caught if watcher else None
    if caught and not (error is not None and is_explainable(error)):
        return caught.evidence
    return evidence_of(error, watcher)


def report_on(evidence: Evidence, *notes: str) -> Report:
    try:
        findings = diagnose(evidence)
    except Exception as fault:
        return Report([], [fault_note(fault)])
    if evidence.cells:
        latest.offer(findings)
        frontends.serve_buttons(lambda token: getattr(latest.offered(token), "text", ""))
    failure = evidence.crash.failure if evidence.crash else None
    return Report(
        findings,
        evidence.notes if findings else (*evidence.faults, *notes),
        failure,
        evidence.sources,
    )


def latest_evidence() -> Evidence:
    """A typo after the crash does not replace it."""
    error, evidence = latest.unseen_error(), latest.remembered()
    if error is not None and (evidence is None or is_autograds(root_cause(error))):
        evidence = evidence_of(error)
        if is_explainable(error):
            latest.remember(evidence)
    if evidence is None:
        return Evidence()
    return kernel.as_it_is_now(evidence) if evidence.cells else evidence


def explain(error: BaseException | None = None) -> Report:
    """Explain an autograd error in your own code: show a report, and return it.

    With no argument it takes the error that is being handled, else the latest one that a notebook,
    a REPL or `expect_error` has seen. Nothing needs to be set up before the crash, but the report
    then only lists tensors to look at; under `watch` it is certain of the tensor and the lines.
    """
    if error is not None and not isinstance(error, BaseException):
        raise TypeError(f"explain() takes an exception or nothing, not {type(error).__name__}.")
    error = error if error is not None else sys.exc_info()[1]
    evidence = latest_evidence() if error is None else evidence_of(error)
    note = "There is no error to explain yet. Call this after the crash, or pass the exception."
    if crash := evidence.crash:
        summary = crash.message.partition("\n")[0][:200]
        note = (
            f"This error is not one of the autograd errors that backward_twice explains: {crash.kind}: "
            f"{summary}. If it came after the one that you mean, run the failing code again."
        )
    report = report_on(evidence, note)
    report.show()
    return report


def own(*packages: str) -> None:
    """Count installed packages as your own code, so that patches may edit their files.

    Give the names that you import. Call it before the code that you want explained.
    """
    owners.claim_packages(packages)
    call_stacks.forget_sites()
