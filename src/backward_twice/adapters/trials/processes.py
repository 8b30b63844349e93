"""Starts each trial, waits for it, and leaves nothing of it behind."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from backward_twice.adapters.commands.target import Target, UsageError
from backward_twice.adapters.trials import child, fence
from backward_twice.adapters.trials.workplace import Workplace, remove
from backward_twice.model.trials import Plan, ProgramRun

SHOWN_OUTPUT = 3_000  # bytes
MAX_WIDENINGS = 8


@functools.cache
def process_context() -> Any:
    """A fork saves the seconds that importing torch takes, but CUDA and macOS do not survive it."""
    if sys.platform != "linux" or torch.cuda.device_count():
        os.environ.setdefault("PYTHONHASHSEED", "0")
        return multiprocessing.get_context("spawn")
    importlib.import_module("torch._dynamo")  # every optimizer imports it
    gc.freeze()  # else each fork's collector visits all of torch's objects, and copies their pages
    return multiprocessing.get_context("fork")


def can_protect(target: Target) -> bool:
    is_exposed = any(each.is_relative_to(fence.SHARED_MEMORY) for each in _folders_of(target))
    return fence.is_available() and not is_exposed


def _folders_of(target: Target) -> frozenset[Path]:
    script = [] if target.is_module else [Path(target.name).resolve().parent]
    return frozenset([Path.cwd().resolve(), *script])


class Runner:
    """Runs each trial in a fresh copy of the user's folder."""

    def __init__(self, target: Target, seconds: float, workplace: Workplace) -> None:
        self._target, self._seconds = target, seconds
        self._workplace, self._survey = workplace, workplace.surveyed()

    def __call__(self, plan: Plan) -> ProgramRun:
        """A script that writes through a link is run again, with a copy in place of that link."""
        for _ in range(MAX_WIDENINGS):
            run = self._run(plan)
            if not run.denied:
                return run
            path = Path(run.denied)
            if path in self._workplace.roots:
                break
            self._workplace = self._workplace.widened(path)
            self._survey = self._workplace.surveyed()
        existing = next(each for each in (path, *path.parents) if each.exists())
        raise UsageError(
            f"the script writes to {path}, which the runs may not change. Give the script a "
            f"relative path, or let it really write there with `--allow-write {existing}`"
        )

    def _run(self, plan: Plan) -> ProgramRun:
        """The trial ends itself at its first backward call after its time. If none comes, it is killed."""
        folder = self._workplace.folder
        process = process_context().Process(
            target=child.run_trial, args=(self._target, plan, self._seconds, self._workplace)
        )
        remove(folder)
        try:
            self._workplace.build(self._survey)
        except OSError as error:
            raise UsageError(f"cannot copy your folder to {folder}: {error}") from None
        try:
            process.start()
            while process.is_alive() and not (folder / child.OUTPUT).exists():
                process.join(0.02)  # its time starts once it has imported torch
            process.join(1.1 * self._seconds + 2)
            has_hung = process.is_alive() and not (folder / child.RESULT).exists()
        finally:
            _kill(process)
        try:
            result: ProgramRun = pickle.loads((folder / child.RESULT).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            result = ProgramRun(
                "hung" if has_hung else "died", error=f"exit code {process.exitcode}"
            )
        return replace(result, output=self._workplace.original(_end_of(folder / child.OUTPUT)))


@contextlib.contextmanager
def running(target: Target, seconds: float, writable: tuple[Path, ...] = ()) -> Iterator[Runner]:
    """Inside it, a request to end this process raises `KeyboardInterrupt`, so that it cleans up."""
    process_context()  # now, so that its imports do not count as the time of a run
    with contextlib.ExitStack() as undo:
        for number in child.ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                before = signal.signal(number, signal.default_int_handler)
                undo.callback(signal.signal, number, before)
        scratch = Path(tempfile.mkdtemp(prefix="bt-")).resolve()
        undo.callback(remove, scratch)
        workplace = Workplace(scratch, _folders_of(target), writable, can_protect(target))
        yield Runner(target, seconds, workplace)


def _kill(process: Any) -> None:
    if process.pid is None:
        return
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _end_of(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - SHOWN_OUTPUT, 0))
        return stream.read().decode(errors="replace")
