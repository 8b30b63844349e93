"""The IPython extension, which watches every cell, and checks the run after a repair."""

from __future__ import annotations

import sys
from functools import cached_property
from typing import Any

from backward_twice.adapters.api import latest
from backward_twice.adapters.api.watching import watch
from backward_twice.capture.live.following import Follower
from backward_twice.capture.live.stale_graphs import Permit
from backward_twice.model.live import NextCell, Progress
from backward_twice.repair.live.checking import PATIENCE, verdict_on
from backward_twice.views import next_cell

_EVENTS = ("pre_run_cell", "post_run_cell")
_NAME = "backward_twice"


class _Check:
    """Of the first cell after a clearing that calls backward."""

    def __init__(self, permit: Permit, cell: NextCell | None) -> None:
        self.cell, self._has_spoken = cell, False
        self.follower = Follower(permit, self._has_seen_enough)

    def _has_seen_enough(self, progress: Progress) -> bool:
        self.speak(has_ended=False)
        return (self._has_spoken or not self.cell) and progress.turns > PATIENCE

    def speak(self, *, has_ended: bool) -> None:
        verdict = verdict_on(self.cell, self.follower.progress, has_ended=has_ended)
        if verdict and not self._has_spoken:
            self._has_spoken = True
            next_cell.notice(verdict.text, is_good=verdict.is_good).show()


class _CellWatcher:
    def __init__(self) -> None:
        self.is_loaded = self._is_open = False
        self.check: _Check | None = None
        self.borrower: Any = None  # the shell, if a repair has loaded the extension and must end it
        self._error_before = 0

    @cached_property
    def _watch(self) -> watch:
        return watch()  # one for all cells, so that it remembers optimizers

    def pre_run_cell(self, *_: object) -> None:
        if not self._is_open:
            self._is_open, self._error_before = True, id(getattr(sys, "last_traceback", None))
            self._watch.__enter__()

    def post_run_cell(self, result: Any = None) -> None:
        if not self._is_open:
            return
        self._is_open, error = False, getattr(result, "error_in_exec", None)
        # `%%time` may show an error without raising it.
        if error is None and id(getattr(sys, "last_traceback", None)) != self._error_before:
            error = getattr(sys, "last_value", None)
        self._watch.__exit__(None, error, None)
        has_crashed = any(each.is_a_crash for each in self._watch.report.findings)
        check = self.check
        if check and (check.follower.progress.calls or has_crashed or (check.cell and not error)):
            self.check = None
            check.follower.stop()
            if not (has_crashed or isinstance(error, Exception)):
                check.speak(has_ended=True)
            if check.follower.progress.stand_ins:
                return
        if self.borrower and not (self.check or error or latest.remembered()):
            self.borrower.extension_manager.unload_extension(_NAME)


_cells = _CellWatcher()


def is_recording() -> bool:
    return _cells.is_loaded


def follow(shell: Any, permit: Permit, cell: NextCell | None) -> None:
    """Record from now on, if need be only until a run succeeds, and check the next steps."""
    if not _cells.is_loaded:
        shell.extension_manager.load_extension(_NAME)
        _cells.borrower = shell
    if _cells.check:
        _cells.check.follower.stop()
    _cells.check = _Check(permit, cell)
    _cells.pre_run_cell()


def load_ipython_extension(shell: Any) -> None:
    _cells.is_loaded = True
    for event in _EVENTS:
        shell.events.register(event, getattr(_cells, event))


def unload_ipython_extension(shell: Any) -> None:
    _cells.is_loaded, _cells.borrower = False, None
    _cells.post_run_cell()
    if _cells.check:
        _cells.check.follower.stop()
        _cells.check = None
    for event in _EVENTS:
        shell.events.unregister(event, getattr(_cells, event))
