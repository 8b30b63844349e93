"""Runs one version of a loop, and copies its gradients, memory, work and time."""

from __future__ import annotations

import contextlib
import gc
import io
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch

from backward_twice.capture import private, taps
from backward_twice.capture.data import Call, Graph, Site
from backward_twice.capture.leaves import named_leaves
from backward_twice.capture.memory import MemoryMeter
from backward_twice.capture.names import Named
from backward_twice.capture.recorder import Pass, Recorder
from backward_twice.capture.running import Function, Raised, Setup, attempt, bind, build, seeded

MAX_GRAPHS = 3
TIMED_RUNS = 3
ENOUGH_SECONDS = 0.1


@dataclass(frozen=True)
class Gradient:
    """One copy of one `.grad`."""

    values: np.ndarray[Any, Any] | None
    at_step: bool  # else at the end of the run
    epsilon: float  # of its type
    is_on_gpu: bool


@dataclass(frozen=True)
class Trial:
    error: Raised | None
    gradients: dict[str, list[Gradient]]
    nodes_run: int
    was_cut: bool  # `nodes_run` is then a lower bound
    retains: bool
    calls: int
    iteration: int  # how often the first backward line was called
    peaks: tuple[int, ...]  # tensor memory, for each iteration
    allocator_peaks: tuple[int, ...]  # the same from CUDA's allocator, if asked for
    graphs: tuple[tuple[Call, Graph], ...]  # for each backward line, as its second call found it

    @property
    def peak_bytes(self) -> int:
        return max(self.peaks, default=0)


class _Observer(Recorder):
    def __init__(self, things: Mapping[str, Any], read_allocator: bool) -> None:
        super().__init__()
        self.meter = MemoryMeter()
        self.leaves = named_leaves(things)
        self.gradients: dict[str, list[Gradient]] = {}
        self.graphs: dict[Site, tuple[Call, Graph]] = {}
        self.nodes_run = self.calls = self.iteration = 0
        self.was_cut = self.retains = False
        self.peaks: dict[int, int] = {}
        self.allocator_peaks: dict[int, int] = {}
        self._first_site: Site | None = None
        self._calls_before_step = 0
        self._unnamed = 0
        # A subclass's `super().step()` is no second step.
        self._open_steps: Counter[int] = Counter()
        self._baseline = _restart_allocator() if read_allocator else None

    def wants_detail(self, call: Call) -> bool:
        if not call.nested:
            self._first_site = self._first_site or call.site
            self.iteration += call.site is self._first_site
        return call.turn <= 2

    def note_backward(self, current: Pass, frame: FrameType) -> None:
        call = current.call
        self.calls += 1
        self.nodes_run += len(current.running)
        self.was_cut |= current.found.was_cut or not current.roots
        self.retains |= call.retains
        has_room = call.site in self.graphs or len(self.graphs) < MAX_GRAPHS
        if (
            current.before
            and current.before.nodes
            and call.turn <= 2
            and has_room
            and not call.nested
        ):
            self.graphs[call.site] = (call, current.before)
        self.note_peak()

    def note_peak(self) -> None:
        at = max(self.iteration, 1)
        self.peaks[at] = max(self.peaks.get(at, 0), self.meter.take_peak())
        if self._baseline is not None:
            peak = torch.cuda.max_memory_allocated() - self._baseline
            self.allocator_peaks[at] = max(self.allocator_peaks.get(at, 0), peak)
            torch.cuda.reset_peak_memory_stats()

    def before_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        self._open_steps[id(optimizer)] += 1
        self._calls_before_step = self.calls
        for name, tensor in self._held_by(optimizer):
            copies = self.gradients.setdefault(name, [])
            if self._open_steps[id(optimizer)] > 1:
                del copies[-1:]  # the subclass may have edited the gradient
            copies.append(self.copy(tensor, at_step=True))

    def after_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        self._open_steps[id(optimizer)] -= 1
        if self._open_steps[id(optimizer)]:
            return
        for name, tensor in self._held_by(optimizer):
            # A closure computes the gradients during the step.
            if self.calls != self._calls_before_step or self.gradients[name][-1].values is None:
                self.gradients[name][-1] = self.copy(tensor, at_step=True)

    def _held_by(self, optimizer: torch.optim.Optimizer) -> Iterator[Named]:
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                if not (tensor.is_floating_point() or tensor.is_complex()):
                    continue
                if id(tensor) not in self.leaves:
                    self._unnamed += 1
                    self.leaves[id(tensor)] = (f"optimized tensor {self._unnamed}", tensor)
                yield self.leaves[id(tensor)]

    def copy(self, tensor: torch.Tensor, *, at_step: bool) -> Gradient:
        values, grad = None, tensor.grad
        self.meter.is_paused = True
        try:
            if grad is not None:
                dense = grad.detach().to_dense().resolve_conj().cpu()
                wide = torch.promote_types(dense.dtype, torch.float32)  # numpy has no bfloat16
                values = dense.to(wide).numpy().copy()
        finally:
            self.meter.is_paused = False
        return Gradient(values, at_step, torch.finfo(tensor.dtype).eps, tensor.is_cuda)


def _restart_allocator() -> int:
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def run_trial(function: Function, setup: Setup | None, *, read_allocator: bool = False) -> Trial:
    with seeded():
        with Recorder():  # so that a graph which `setup` builds has its lines too
            things = build(setup)
        run = bind(function, things)
        observer = _Observer(things, read_allocator)
        with observer, observer.meter:
            error = attempt(run)
        observer.note_peak()
        with private.unobserved():
            for name, tensor in observer.leaves.values():
                if name not in observer.gradients and tensor.requires_grad:
                    observer.gradients[name] = [observer.copy(tensor, at_step=False)]
    if observer.faults:
        raise RuntimeError(f"Could not observe this run: {observer.faults[0]}")
    return Trial(
        error=error,
        gradients=observer.gradients,
        nodes_run=observer.nodes_run,
        was_cut=observer.was_cut,
        retains=observer.retains,
        calls=observer.calls,
        iteration=observer.iteration,
        peaks=tuple(observer.peaks.values()),
        allocator_peaks=tuple(observer.allocator_peaks.values()),
        graphs=tuple(observer.graphs.values()),
    )


def time_run(function: Function, setup: Setup | None) -> float:
    """Seconds for a run that nothing observes: the best of a few, if it is short."""
    times: list[float] = []
    while len(times) < TIMED_RUNS and sum(times) < ENOUGH_SECONDS:
        silence_outer_recorder = taps.Listener() if taps.active() else contextlib.nullcontext()
        with seeded(), silence_outer_recorder, contextlib.redirect_stdout(io.StringIO()):
            run = bind(function, build(setup))
            was_collecting = gc.isenabled()
            gc.disable()  # as timeit does: one collection can outlast a small loop
            try:
                start = _synchronized_clock()
                attempt(run)
                times.append(_synchronized_clock() - start)
            finally:
                if was_collecting:
                    gc.enable()
    return min(times)


def _synchronized_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
