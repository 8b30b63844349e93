"""The recorder behind `watch`: it also notes steps, in-place changes and quiet mistakes."""

from __future__ import annotations

import sys
import weakref
from collections import Counter, deque
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.frames import call_stacks, owners
from backward_twice.capture.frames.names import search, tensors_among
from backward_twice.capture.graph.scenes import read_scene
from backward_twice.capture.graph.snapshot import names_of_leaves
from backward_twice.capture.graph.stamps import stamp_of
from backward_twice.capture.recording import crash, growth
from backward_twice.capture.recording.cuts import CutTracker
from backward_twice.capture.recording.listener import GET_GRAD, SET_DATA, SET_FLAG, Arguments
from backward_twice.capture.recording.recorder import (
    RunningBackward,
    is_sampled,
    parameters_of,
    tensors_in,
)
from backward_twice.capture.recording.threads import SharedRecorder
from backward_twice.model.evidence import InPlaceWrite, Symptom, is_autograds, is_explainable
from backward_twice.model.graphs import Call, Graph, Reuse, Sample
from backward_twice.model.lines import CallStack, SourceLine
from backward_twice.model.scenes import Scene

if TYPE_CHECKING:
    from backward_twice.capture.live.following import Follower

followers: list[Follower] = []  # of a repair. They hear whichever watcher is innermost
TRACKED_CALLS = 8
TRACKED_OPERATIONS = 30_000
MAX_EDITS = 512
MAX_SYMPTOMS = 20
MAX_SAMPLES = 16  # lines that call backward
MAX_EXTRA_SAMPLES = 20
MAX_SCENES = 12  # of reuses, between two backward calls
_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__" for name in ("set", "setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow")
)
# Frequent calls that neither make a node nor pass on a value.
_BOOKKEEPING = frozenset(
    {
        "dim",
        "size",
        "_set_grad_enabled",
        "_record_function_enter_new",
        "_record_function_exit",
        "_record_function_exit._RecordFunction",
    }
)


@dataclass
class Steps:
    last: InPlaceWrite
    count: int = 0
    never_had_grad: set[int] | None = field(default=None)


class Watcher(SharedRecorder):
    __slots__ = ("_calls", "_is_in_step", "_tracked", "cuts")  # one for each thread

    hears_inside_optimizers = hears_gradient_reads = False

    def __init__(self) -> None:
        super().__init__()
        self.steps: weakref.WeakKeyDictionary[torch.optim.Optimizer, Steps]
        self.steps = weakref.WeakKeyDictionary()
        self.edits: deque[InPlaceWrite] = deque(maxlen=MAX_EDITS)
        self.recent_calls: deque[Call] = deque(maxlen=MAX_SAMPLES)
        self.samples: dict[CallStack, Sample] = {}
        self._sites_at_sample: dict[CallStack, int] = {}  # how many lines had made nodes by then
        self._extra_samples = self._scenes = 0
        self.cuts = CutTracker()
        self._symptoms: dict[tuple[object, ...], Symptom] = {}
        self._idle_models: dict[int, Symptom] = {}
        self._calls = self._tracked = 0
        self._is_in_step = False
        self._grad_reads: Counter[CallStack] = Counter()
        self._trained_sums: set[SourceLine | None] = set()
        self._cut_symptoms: list[Symptom] = []
        self._caught: crash.CaughtError | None = None

    def __enter__(self) -> Self:
        super().__enter__()
        if not self.is_guest:
            self._symptoms, self._idle_models, self._cut_symptoms = {}, {}, []
            self._caught = None
            self._extra_samples = self._scenes = 0
            for table in (self._grad_reads, self._sites_at_sample):
                table.clear()
        self.cuts = CutTracker()
        self.cuts.symptoms = self._cut_symptoms
        self._calls, self._tracked = 0, TRACKED_OPERATIONS
        self._is_in_step = False
        return self

    @property
    def caught(self) -> crash.CaughtError | None:
        """The first autograd error that nobody has asked us to explain."""
        return self._caught if self._caught and not self._caught.is_explained else None

    def note_error(self, error: Exception) -> None:
        if is_autograds(error):
            self._keep(error)

    def note_thread_error(self, error: BaseException) -> None:
        if is_explainable(error):
            self._keep(error)

    def _keep(self, error: BaseException) -> None:
        if self.caught is None:
            self._caught = crash.keep(error, self)

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        found = dict(self._symptoms)
        for each in (*self._idle_models.values(), *self._cut_symptoms):
            found.setdefault(("idle", each.made and each.made.place), each)
        return tuple(found.values())

    def _note(self, symptom: Symptom | None) -> None:
        if symptom and len(self._symptoms) < MAX_SYMPTOMS:
            self._symptoms.setdefault((symptom.kind, symptom.made and symptom.made.place), symptom)

    def operation(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if self._is_in_step and not torch.is_grad_enabled():  # a closure switches it back on
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in _BOOKKEEPING or (name == "__set__" and func not in (SET_DATA, SET_FLAG)):
            return func(*args, **kwargs)
        if name == "__get__" and func == GET_GRAD:
            grad = func(*args)
            if grad is None and not args[0].is_leaf:
                self.safely(self._note_missing_grad, args[0], sys._getframe(2))
            elif grad is not None and self.hears_gradient_reads:
                self.safely(self.note_gradient_read, args[0], sys._getframe(2))
            return grad
        result = super().operation(func, args, kwargs)
        if name == "__get__":
            name = getattr(getattr(func, "__self__", None), "__name__", name)
        elif name == "requires_grad_" or (name == "__set__" and func == SET_FLAG):
            if self._tracked:
                self.safely(self.cuts.note_flag, args[0], sys._getframe(2))
        elif name in _IN_PLACE_OPERATORS or (name[-1:] == "_" and name[-2:] != "__"):
            self.safely(self._note_edit, args[:1], sys._getframe(2))
        elif kwargs and kwargs.get("max_norm") is not None:  # an embedding rescales its weight
            self.safely(self._note_edit, args[1:2], sys._getframe(2))
        elif kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None):
            self.safely(self._note_edit, (result,), sys._getframe(2))
        if self._tracked:
            self._tracked -= 1
            self.safely(self.cuts.note_operation, name, args, result, sys._getframe(2))
        return result

    def _note_edit(self, values: Any, frame: FrameType) -> None:
        for tensor in tensors_in(values):
            try:
                storage = tensor.untyped_storage()
                start = storage.data_ptr()
            except (RuntimeError, NotImplementedError):  # sparse tensors and wrappers
                continue
            stop = start + storage.nbytes()
            # `.data` counts versions of its own, which say nothing about the saved tensor's.
            version = torch_internals.version_of(tensor) if tensor.requires_grad else None
            self.edits.append(
                InPlaceWrite(call_stacks.site_of(frame), self.now, start, stop, version)
            )

    def release(self, tensor: torch.Tensor) -> None:
        self.cuts.release(tensor)

    def note_gradient_read(self, tensor: torch.Tensor, frame: FrameType) -> None:
        """Called when a `.grad` is read outside a step, if `hears_gradient_reads`."""

    def _note_missing_grad(self, tensor: torch.Tensor, frame: FrameType) -> None:
        if (
            tensor.retains_grad
            or owners.owner_of(frame.f_code.co_filename) is not owners.Owner.USER
        ):
            return
        site = call_stacks.site_of(frame)
        self._grad_reads[site] += 1
        if self._grad_reads[site] <= 2 and self._calls:
            named, node = self.names(frame), tensor.grad_fn
            names = tuple(path for path, each in named if each is tensor)
            leaves = names_of_leaves(node, named)
            self._note(Symptom("non_leaf", names, stamp_of(node).site, site, leaf_names=leaves))

    def wants_detail(self, call: Call) -> bool:
        """Also when a new line has made a node, as a term does that joins the loss after a warm-up."""
        return self._is_sampled(call) or super().wants_detail(call)

    def _is_sampled(self, call: Call) -> bool:
        is_new = self._sites_at_sample.get(call.site) != len(self.last_made)
        return is_new and (call.repetition == 1 or self._extra_samples < MAX_EXTRA_SAMPLES)

    def scene_of_reuse(self, frame: FrameType, nodes: dict[int, Any], turn: int) -> Scene | None:
        if turn > 2 or self._scenes >= MAX_SCENES:
            return None
        self._scenes += 1
        return read_scene(call_stacks.frames_from(frame), nodes)

    def note_reuse(self, node: Any, reuse: Reuse, turn: int) -> None:
        if growth.ITERATIONS <= turn <= growth.LAST_TURN:
            self._note(growth.growing_chain(node, reuse))

    def backward(self, engine: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if self._tracked:
            self.safely(self.cuts.settle)
        for each in followers:
            self.safely(each.before_backward, args[0], sys._getframe(2))
        return super().backward(engine, args, kwargs)

    def note_start(
        self, current: RunningBackward, outputs: Any, inputs: Any, frame: FrameType
    ) -> None:
        if self._tracked:
            self.cuts.note_leaves(tensors_in(outputs))

    def note_backward(self, current: RunningBackward, frame: FrameType) -> None:
        call = current.call
        self._calls += 1
        self._scenes = 0
        self.recent_calls.append(call)
        for each in followers:
            each.note_backward(current, frame)
        if current.before and self._is_sampled(call):
            self._keep_sample(call, current.before, frame)
        if self._tracked:
            self.cuts.note_backward(current)
            if self._calls >= TRACKED_CALLS:
                self._tracked = 0
                self.cuts.stop()
        if current.before:
            self._trained_sums.update(n.place for n in current.before.nodes if n.op == "Add")
        if current.before and growth.ITERATIONS <= call.repetition <= growth.LAST_TURN:
            self._note(growth.growing_backward(current.before, call))
            self._note(growth.growing_list(self.names(frame), call.site))

    def _keep_sample(self, call: Call, graph: Graph, frame: FrameType) -> None:
        self._sites_at_sample[call.site] = len(self.last_made)
        self._extra_samples += call.repetition > 1
        self.samples.pop(call.site, None)
        self.samples[call.site] = Sample(
            call, graph, read_scene(call_stacks.frames_from(frame), {})
        )
        if len(self.samples) > MAX_SAMPLES:
            del self.samples[next(iter(self.samples))]

    @property
    def own_calls(self) -> list[Call]:
        """The latest ones of this block that ended well."""
        return [each for each in self.recent_calls if each.index > self._started]

    def forget_own_calls(self) -> None:
        """After a crash: the next cell has this code in another version, and not besides it."""
        for site in [s for s, each in self.samples.items() if each.call.index > self._started]:
            del self.samples[site]

    def note_end(self, variables: dict[str, Any]) -> None:
        """Look at what a program that has ended well left in its global variables."""
        if not any(each.kind in ("chain", "list", "retained") for each in self.symptoms):
            scope = [item for item in variables.items() if not item[0].startswith("__")]
            self._note(growth.left_at_end(tensors_among(search(scope, set())), self._trained_sums))

    def before_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        self._is_in_step = True
        if self._tracked:
            self.cuts.settle(frozenset(map(id, parameters_of(optimizer))))

    def step_failed(self, optimizer: torch.optim.Optimizer) -> None:
        self._is_in_step = False

    def after_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        self._is_in_step = False
        step = InPlaceWrite(call_stacks.site_of(frame), self.now)
        steps = self.steps.get(optimizer) or self.steps.setdefault(optimizer, Steps(step))
        steps.last = step
        steps.count += 1
        for each in followers:
            each.after_step(optimizer)
        if self._tracked:
            self.cuts.settle(frozenset(map(id, parameters_of(optimizer))))
        if steps.never_had_grad != set():
            self._look_for_idle_model(optimizer, steps, frame)

    def _look_for_idle_model(
        self, optimizer: torch.optim.Optimizer, steps: Steps, frame: FrameType
    ) -> None:
        idle = {
            id(each)
            for each in parameters_of(optimizer)
            if each.requires_grad and each.grad is None
        }
        idle = steps.never_had_grad = idle & (steps.never_had_grad or idle)
        # Parameters that nothing uses are harmless. These made a value that a loss then used.
        cut = next((each for each in self.cuts.flowed_into_loss if each.leaves & idle), None)
        if cut is None:
            self._idle_models.pop(id(optimizer), None)
        elif is_sampled(steps.count):
            named = (path for path, each in self.names(frame) if id(each) in idle & cut.leaves)
            names = tuple(dict.fromkeys(path.rpartition(".")[0] or path for path in named))
            self._idle_models[id(optimizer)] = Symptom(
                "idle_model", names, cut.site, steps.last.site, cut=cut
            )
