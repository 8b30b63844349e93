"""Follows each loss's gradient to each tensor, and from there to the update that uses it.

Unlike `UpdateTracker`, it copies no tensor, so it can run on a model of any size.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.graph.snapshot import copy_walk
from backward_twice.capture.graph.stamps import stamp_of
from backward_twice.capture.graph.walk import is_leaf
from backward_twice.capture.recording.listener import GET_GRAD, SET_GRAD, Arguments
from backward_twice.capture.recording.recorder import (
    Recorder,
    RunningBackward,
    parameters_of,
    tensors_in,
)
from backward_twice.capture.runs import writes
from backward_twice.capture.runs.parts import Part, Parts, Route
from backward_twice.capture.runs.running import Function, Setup, attempt, bind, build, seeded
from backward_twice.capture.runs.successors import Successors, storage_of
from backward_twice.model.training import BY_HAND, Account, Ledger, Turn

FIRST_TURNS = 4  # these are copied, and then each power of two, of which only the latest is kept
MAX_SCALARS = 256
_RETAINED = "backward_twice.retained"  # in a node's metadata: its results that keep a `.grad`


@dataclass(eq=False)
class _Loss:
    calls: int = 0
    turns: list[tuple[Turn, set[int]]] = field(default_factory=list)  # each with its silent nodes
    routes: dict[str, Route] = field(default_factory=dict)

    def route_to(self, part: Part) -> Route:
        return self.routes.get(part.name) or self.routes.setdefault(part.name, Route())

    @property
    def account(self) -> Account:
        turns = tuple(replace(turn, silent=frozenset(silent)) for turn, silent in self.turns)
        found = {name: route.delivery for name, route in self.routes.items()}
        return Account(turns, {name: each for name, each in found.items() if each})


class Bookkeeper(Recorder):
    """`given` holds objects that are to be listed under these names."""

    hears_inside_optimizers = False

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._parts = Parts(given or {})
        self._losses: dict[object, _Loss] = {}
        self._loss = _Loss()  # of the latest call
        self._expected: set[Route] = set()  # those on which the running call has yet to arrive
        self._asked: list[Part | None] = []  # by a running `autograd.grad`
        self._in_step: dict[int, list[Route]] = {}  # for each optimizer that is stepping
        self._in_hand: dict[int, dict[Part, None]] = {}  # by storage
        self._successors = Successors[Part]()
        self._retained = weakref.WeakValueDictionary[int, torch.Tensor]()
        self._missed_nodes = False

    @property
    def ledger(self) -> Ledger:
        parts = self._parts
        return Ledger(
            tuple(each.account for each in self._losses.values()),
            tuple(parts.listed),
            frozenset(parts.modules),
            frozenset(parts.unnamed),
            not (self.faults or self._missed_nodes),
        )

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._parts.close()
        self._retained.clear()
        self._asked = []
        self._empty_hands()

    def release(self, tensor: torch.Tensor) -> None:
        self._retained.pop(id(tensor), None)
        if part := self._parts.get(tensor):
            self._parts.forget(tensor)
            part.reference = lambda: None  # type: ignore[assignment]

    def wants_detail(self, call: object) -> bool:
        return False

    # From a loss to a tensor

    def note_start(
        self, current: RunningBackward, outputs: Any, inputs: Any, frame: FrameType
    ) -> None:
        call, is_sampled = current.call, False
        if not call.nested:
            made_at = tuple(stamp_of(node).site for node, _ in current.roots[:1])
            self._loss = self._losses.setdefault((call.site, call.kind, made_at), _Loss())
            turn = self._loss.calls = self._loss.calls + 1
            is_sampled, self._expected = turn <= FIRST_TURNS or turn.bit_count() == 1, set()
        ends = [] if call.kind == "grad" else self._ends(current)
        tensors = list(tensors_in(inputs)) or [tensor for tensor, _ in ends]
        if call.kind == "backward":
            self._note_successors(tensors)
            self._empty_hands()
        # A checkpoint's own backward also ends at copies of its inputs, which are no parts.
        wanted = (each for each in tensors if is_sampled or isinstance(each, torch.nn.Parameter))
        self._parts.look_for(wanted, frame)
        for tensor, node in ends:
            if (part := self._parts.get(tensor)) and (not inputs or id(tensor) in call.inputs):
                self._expected.add(route := self._loss.route_to(part))
                output = 0 if is_leaf(node) else tensor.output_nr
                current.hooks.append(self._hook(node, self._arrive, part, route, output))
        if call.kind == "grad" and not call.nested:
            self._asked = [self._parts.get(each) for each in inputs]
        if is_sampled:
            self._copy(current, frame)

    def _ends(self, current: RunningBackward) -> list[tuple[torch.Tensor, Any]]:
        """The tensors whose `.grad` the call may fill, each with its node."""
        below = (child for node in current.running for child, _ in node.next_functions)
        ends = [(node.variable, node) for node in dict.fromkeys(below) if is_leaf(node)]
        for node in current.running if self._retained else ():
            kept = (self._retained.get(key) for key in node.metadata.get(_RETAINED, ()))
            ends += [(each, node) for each in kept if each is not None and each.grad_fn is node]
        return ends

    def _hook(self, node: Any, note: Callable[..., None], *arguments: Any) -> Any:
        return node.register_prehook(functools.partial(self.safely, note, *arguments))

    def _copy(self, current: RunningBackward, frame: FrameType) -> None:
        graph = copy_walk(current.found, current.roots, self.names(frame))
        self._missed_nodes |= current.found.hit_limit
        leaves = (node.variable for node in current.found.edges if is_leaf(node))
        tensors = {id(each): part.name for each in leaves if (part := self._parts.get(each))}
        silent: set[int] = set()
        self._loss.turns[FIRST_TURNS:] = [(Turn(current.call, graph, tensors, frozenset()), silent)]
        scalars = filter(torch_internals.gives_one_number, current.running)
        for node in itertools.islice(scalars, MAX_SCALARS):
            current.hooks.append(self._hook(node, _note_if_silent, silent, stamp_of(node).id))

    def _arrive(self, part: Part, route: Route, output: int, gradients: Any) -> None:
        self._expected.discard(route)
        # A leaf that was frozen after its forward pass is reached, and takes nothing.
        if gradients[output] is not None and getattr(part.reference(), "requires_grad", True):
            if part.in_grad - {route}:
                _drop_cleared(part)
            part.in_grad.add(route)
            _note_gradient(route, gradients[output])

    def backward(self, engine: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        result = super().backward(engine, args, kwargs)
        if not self.backward_depth:
            self.safely(self._note_returned, result or ())
        return result

    def _note_returned(self, gradients: Any) -> None:
        asked, self._asked = self._asked, []
        for part, gradient in zip(asked, gradients, strict=False):
            if part and gradient is not None:
                _note_gradient(route := self._loss.route_to(part), gradient)
                self._hand_over(part, part.in_hand | {route}, gradient)
        for routes in self._in_step.values():  # a closure computes the gradients during the step
            routes.clear()

    def note_error(self, error: Exception) -> None:
        asked, self._asked = self._asked, []
        for route in (*self._expected, *map(self._loss.route_to, filter(None, asked))):
            route.has_failed = True

    # From a tensor's gradient to an optimizer

    def before_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        self._in_step[id(optimizer)] = self._offered(optimizer, frame)

    def after_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        user = self._user(optimizer, frame)
        for route in self._in_step.pop(id(optimizer), None) or self._offered(optimizer, frame):
            route.users[user] = None

    def step_failed(self, optimizer: torch.optim.Optimizer) -> None:
        self._in_step.pop(id(optimizer), None)

    def _user(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> str:
        return f"through {self._parts.name_of(optimizer, frame)}"

    def _offered(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> list[Route]:
        """The gradients that it finds, apart from those that it is known to use."""
        user, found = self._user(optimizer, frame), list[Route]()
        for part in filter(None, map(self._parts.get, parameters_of(optimizer))):
            part.in_hand = set()
            if any(user not in route.users for route in part.in_grad):
                _drop_cleared(part)
                found += part.in_grad
        return found

    # From a tensor's gradient to an update by hand

    def operation(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if self._in_hand and not self._in_step:
            self.safely(self._note_writes, func, args, kwargs)
        result = super().operation(func, args, kwargs)
        if func == GET_GRAD:
            if result is not None and not self._in_step:
                self.safely(self._note_read, args[0], result, sys._getframe(2))
        elif func == SET_GRAD:
            if args[1] is not None and (part := self._parts.get(args[0])):
                part.in_grad |= part.in_hand
        elif func in writes.STARTS_TRAINING:
            self.safely(self._note_start_of_training, args[0])
        elif self._in_hand and isinstance(result, torch.Tensor):
            self.safely(self._successors.follow, tensors_in(args), result)
        return result

    def _note_read(self, tensor: torch.Tensor, gradient: torch.Tensor, caller: FrameType) -> None:
        if (part := self._parts.get(tensor)) and not writes.is_torchs(caller):
            self._hand_over(part, set(part.in_grad) or part.in_hand, gradient)

    def _hand_over(self, part: Part, routes: set[Route], gradient: torch.Tensor) -> None:
        part.in_hand = routes
        for route in routes:
            route.was_read = True
        if (tensor := part.reference()) is not None:
            self._in_hand.setdefault(id(storage_of(tensor)), {})[part] = None
            self._successors.start(part, tensor, gradient)

    def _empty_hands(self) -> None:
        self._in_hand.clear()
        self._successors.clear()

    def _note_writes(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> None:
        for target in writes.targets_of(func, args, kwargs):
            for part in self._in_hand.get(id(storage_of(target)), ()):
                if (tensor := part.reference()) is not None and writes.overlap(tensor, target):
                    _note_update_by_hand(part)

    def _note_start_of_training(self, tensor: torch.Tensor) -> None:
        self._note_successors([tensor])
        node: Any = tensor.grad_fn if tensor.retains_grad else None
        if node is not None:
            node.metadata.setdefault(_RETAINED, set()).add(id(tensor))
            self._retained[id(tensor)] = tensor

    def _note_successors(self, tensors: list[torch.Tensor]) -> None:
        for part in filter(None, map(self._successors.take, tensors if self._successors else ())):
            _note_update_by_hand(part)


def _is_zero(gradient: torch.Tensor) -> bool:
    try:
        return not (gradient.coalesce().values() if gradient.is_sparse else gradient).any()
    except RuntimeError:  # a batched or a meta tensor has no values to ask for
        return False


def _note_gradient(route: Route, gradient: torch.Tensor) -> None:
    route.has_arrived = True
    route.is_nonzero = route.is_nonzero or not _is_zero(gradient)


def _note_if_silent(silent: set[int], node: int, gradients: Any) -> None:
    if all(each is None or _is_zero(each) for each in gradients):
        silent.add(node)


def _drop_cleared(part: Part) -> None:
    """There are many ways to clear a gradient, so we look at the result."""
    tensor = part.reference()
    if tensor is None or tensor.grad is None or _is_zero(tensor.grad):
        part.in_grad.clear()


def _note_update_by_hand(part: Part) -> None:
    for route in part.in_hand:
        route.users[BY_HAND] = None
    part.in_hand = set()


def ledger_of(function: Function, setup: Setup) -> Ledger:
    with seeded():
        things = build(setup)
        run = bind(function, things)
        with Bookkeeper(getattr(run, "keywords", things)) as bookkeeper:
            attempt(run)
    return bookkeeper.ledger
