"""Runs one version of a loop, and measures its memory and work. An audience hears its updates."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.graph.walk import is_leaf
from backward_twice.capture.recording.listener import GET_GRAD, SET_GRAD, Arguments
from backward_twice.capture.recording.recorder import Recorder, RunningBackward, tensors_in
from backward_twice.capture.runs.kinks import kinks_of, may_have_kinks
from backward_twice.capture.runs.memory import MemoryMeter
from backward_twice.capture.runs.running import Function, Setup, attempt, bind, build, seeded
from backward_twice.capture.runs.setup_leaves import spellings
from backward_twice.capture.runs.successors import storage_of
from backward_twice.capture.runs.updates import UpdateTracker
from backward_twice.capture.runs.writes import STARTS_TRAINING, is_torchs, targets_of
from backward_twice.model.graphs import Call, Graph
from backward_twice.model.journal import Audience
from backward_twice.model.lines import CallStack
from backward_twice.model.runs import Trial

MAX_GRAPHS = 3
_Tensor: Any = torch.Tensor
_SHARES_MEMORY = (_Tensor.numpy, _Tensor.__array__)


class _Measurer(Recorder):
    def __init__(self, read_allocator: bool = False, detailed_call: int | None = None) -> None:
        super().__init__()
        self.meter = MemoryMeter()
        self.graphs: dict[CallStack, tuple[Call, Graph]] = {}
        self.nodes_run = self.layers_run = self.calls = self.iteration = 0
        self.hit_limit = self.retains = False
        self.variables: dict[str, str] = {}
        self.peaks: dict[int, int] = {}
        self.allocator_peaks: dict[int, int] = {}
        self._first_site: CallStack | None = None
        self._detailed_call = detailed_call
        self._baseline = _restart_allocator() if read_allocator else None

    def wants_detail(self, call: Call) -> bool:
        if not call.nested:
            self._first_site = self._first_site or call.site
            self.iteration += call.site is self._first_site
        return call.repetition <= 2 or self.calls == self._detailed_call

    def note_backward(self, current: RunningBackward, frame: FrameType) -> None:
        call, graph = current.call, current.before
        self.calls += 1
        self.nodes_run += len(current.running)
        self.hit_limit |= current.found.hit_limit or not current.roots
        self.retains |= call.retains
        has_room = call.site in self.graphs or len(self.graphs) < MAX_GRAPHS
        if graph and graph.nodes and call.repetition <= 2 and has_room and not call.nested:
            self.graphs[call.site] = (call, graph)
        self.note_peak()

    def note_peak(self) -> None:
        at = max(self.iteration, 1)
        self.peaks[at] = max(self.peaks.get(at, 0), self.meter.take_peak())
        if self._baseline is not None:
            peak = torch.cuda.max_memory_allocated() - self._baseline
            self.allocator_peaks[at] = max(self.allocator_peaks.get(at, 0), peak)
            torch.cuda.reset_peak_memory_stats()

    def finish(self) -> None:
        self.note_peak()


class _UpdateListener(_Measurer):
    """Also passes on to an `UpdateTracker` whatever may be a part of an update."""

    def __init__(self, things: Mapping[str, Any], audience: Audience) -> None:
        super().__init__()
        self._tracker: UpdateTracker = self._aside(UpdateTracker, things, audience)
        self.variables = self._aside(spellings, things) or {}
        self._audience = audience
        self._taps: dict[int, Any] = {}
        self.meter.before_operation = self._note_kinks

    def _note_kinks(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> None:
        if may_have_kinks(func):
            self._aside(self._tell_kinks, func, args, kwargs)

    def _tell_kinks(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> None:
        # If the arguments are wrong, the operation itself is about to tell the program so.
        with contextlib.suppress(RuntimeError, IndexError):
            self._audience.hear_kinks(kinks_of(func, args, kwargs))

    def _aside(self, work: Callable[..., Any], *args: Any) -> Any:
        """Our copies are no part of the program's memory."""
        self.meter.is_paused = True
        try:
            return self.safely(work, *args)
        finally:
            self.meter.is_paused = False

    def operation(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if self._tracker.is_in_step and not torch.is_grad_enabled():
            return func(*args, **kwargs)
        targets = targets_of(func, args, kwargs)
        written = targets and self._aside(self._tracker.written_by, targets)
        result = super().operation(func, args, kwargs)
        for tensor in written or ():
            self._aside(self._tracker.note_written, tensor)
        self._aside(self._note_operation, func, args, result, sys._getframe(2))
        return result

    def _note_operation(self, func: Any, args: Arguments, result: Any, caller: FrameType) -> None:
        tracker = self._tracker
        if func == GET_GRAD:
            if result is not None and not is_torchs(caller):
                tracker.note_grad_read(args[0], result)
        elif func == SET_GRAD and args[1] is not None:
            tracker.note_grad_set(args[0])
        elif func in _SHARES_MEMORY:
            tracker.hold_shared()
        elif func in STARTS_TRAINING and args[0].requires_grad:
            tracker.adopt(args[0])
        elif isinstance(result, torch.Tensor):
            uses_parameter = any(isinstance(each, torch.nn.Parameter) for each in args)
            is_layer = uses_parameter and not any(each is result for each in args)
            self.layers_run += is_layer and getattr(func, "__name__", "") != "__get__"
            tracker.follow(tensors_in(args), result)
            if result.requires_grad:
                tracker.coarsest = max(tracker.coarsest, torch.finfo(result.dtype).eps)

    def note_start(
        self, current: RunningBackward, outputs: Any, inputs: Any, frame: FrameType
    ) -> None:
        reached = inputs or [node.variable for node in current.found.edges if is_leaf(node)]
        if current.call.kind == "backward":
            tensors = list(tensors_in(reached))
            self._aside(self._tracker.before_backward, tensors)
            for tensor in filter(torch_internals.has_hook_after_gradient, tensors):
                self._aside(self._tap, tensor)

    def _tap(self, tensor: torch.Tensor) -> None:
        """The program's hook may use the gradient and clear it, so we must get to it first."""
        if id(tensor) not in self._taps:
            note = functools.partial(self._aside, self._tracker.note_grad_returned, tensor)
            self._taps[id(tensor)] = tensor.register_hook(
                lambda gradient: None if gradient is None else note(gradient)
            )

    def backward(self, engine: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        self._aside(lambda: self._tracker.find_unheard(in_backward=self.backward_depth > 0))
        try:
            result = super().backward(engine, args, kwargs)
        finally:
            while self._taps and not self.backward_depth:
                self._taps.popitem()[1].remove()
        self._aside(lambda: self._tracker.find_unheard(in_backward=True))
        self._aside(self._tracker.after_backward)
        if kwargs.get("accumulate_grad") or self.backward_depth or not result:
            return result
        return self._aside(self._returned, args[4], result) or result

    def _returned(self, inputs: Any, gradients: Any) -> tuple[Any, ...]:
        return tuple(
            self._tracker.note_grad_returned(tensor, gradient)
            if gradient is not None and _is_plain_leaf(tensor) and gradient.shape == tensor.shape
            else gradient
            for tensor, gradient in zip(inputs, gradients, strict=True)
        )

    def before_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        self._aside(self._tracker.before_step, optimizer)

    def after_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        self._aside(self._tracker.after_step, optimizer)

    def step_failed(self, optimizer: torch.optim.Optimizer) -> None:
        self._aside(self._tracker.step_failed, optimizer)

    def release(self, tensor: torch.Tensor) -> None:
        self._tracker.release(tensor)

    def finish(self) -> None:
        super().finish()
        self.meter.before_operation = None  # It would keep this run's tensors in a cycle.
        self._aside(self._tracker.finish)
        self.variables |= self._tracker.variables


def _is_plain_leaf(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_leaf and storage_of(value) is not None


def _restart_allocator() -> int:
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def run_trial(
    function: Function,
    setup: Setup | None,
    audience: Audience | None = None,
    *,
    read_allocator: bool = False,
) -> Trial:
    trial = _run(
        function,
        setup,
        lambda things: _UpdateListener(things, audience) if audience else _Measurer(read_allocator),
    )
    if trial.error and trial.error.failure and not trial.error.failure.read_before:
        # Read afterwards, a graph mixes two moments. Now it is known which call to read before.
        again = _run(function, setup, lambda _: _Measurer(detailed_call=trial.calls)).error
        if again and again.message == trial.error.message:
            return replace(trial, error=again)
    return trial


def _run(
    function: Function, setup: Setup | None, observe: Callable[[Mapping[str, Any]], _Measurer]
) -> Trial:
    with seeded():
        with Recorder():  # so that a graph which `setup` builds has its lines too
            things = build(setup)
        run = bind(function, things)
        observer = observe(things)
        with observer, observer.meter:
            error = attempt(run)
        observer.finish()
    if observer.faults:
        raise RuntimeError(f"Could not observe this run: {observer.faults[0]}")
    return Trial(
        error=error,
        nodes_run=observer.nodes_run,
        hit_limit=observer.hit_limit,
        layers_run=observer.layers_run,
        retains=observer.retains,
        calls=observer.calls,
        iteration=observer.iteration,
        peaks=tuple(observer.peaks.values()),
        allocator_peaks=tuple(observer.allocator_peaks.values()),
        graphs=tuple(observer.graphs.values()),
        variables=observer.variables,
    )
