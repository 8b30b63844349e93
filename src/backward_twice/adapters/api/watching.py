"""`watch`."""

from __future__ import annotations

import contextlib
import warnings
from typing import Self

from backward_twice.adapters.api import latest
from backward_twice.adapters.api.explaining import evidence_at_end, report_on
from backward_twice.capture.recording.watcher import Watcher
from backward_twice.views.report import Report

_NOT_ENTERED = (
    "bt.watch() alone records nothing. Write `with bt.watch():` above your code, and indent that code. "
    "In a notebook, `%load_ext backward_twice` records every later cell."
)


class watch:  # noqa: N801  Used like a function, as contextlib.suppress is.
    """Record a block of code, and explain what goes wrong in it.

    The block runs as it would have, with the same gradients, random state and exception. If it
    raises an autograd error, or makes a mistake that raises none, a report is shown when it ends;
    `report` holds it afterwards. That includes an autograd error that the block catches, unless
    `explain` or `expect_error` has dealt with it. Graphs that were built in the block show their
    lines in `draw`. Threads that the block starts are recorded too, until the block ends.
    """

    def __init__(self) -> None:
        self.report = Report([])
        self._watcher = Watcher()
        self._was_entered = False

    def __repr__(self) -> str:
        return f"<watch with {self.report!r}>" if self._was_entered else _NOT_ENTERED

    def __del__(self) -> None:
        if not vars(self).get("_was_entered", True):
            warnings.warn(_NOT_ENTERED, stacklevel=2)

    def __enter__(self) -> Self:
        self._was_entered = True
        self._watcher.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._watcher.__exit__()
        evidence = evidence_at_end(error if isinstance(error, Exception) else None, self._watcher)
        self.report = report_on(evidence)
        if self.report.findings:
            latest.remember(evidence)
        elif error is None and latest.is_settled_by(self._watcher.own_calls):
            latest.remember(None)
        if evidence.crash:
            self._watcher.forget_own_calls()
        # A nested block has shown this error already.
        if self.report.findings and not (evidence.crash and evidence is _shown[0]):
            _shown[0] = evidence
            with contextlib.suppress(Exception):  # showing must not replace the user's error
                self.report.show()


_shown: list[object] = [None]
