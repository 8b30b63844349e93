"""Records the graph after each line of a loop, for the stepper."""

from __future__ import annotations

import dataclasses
import itertools
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from backward_twice.capture.frames import call_stacks, owners
from backward_twice.capture.frames.names import Named
from backward_twice.capture.graph.saved import as_freed
from backward_twice.capture.graph.snapshot import copy_leaf, copy_node, node_of
from backward_twice.capture.graph.stamps import Stamp, stamp_of
from backward_twice.capture.graph.walk import is_leaf
from backward_twice.capture.recording.listener import Arguments
from backward_twice.capture.recording.recorder import Recorder, RunningBackward, tensors_in
from backward_twice.capture.runs.running import (
    Function,
    Setup,
    attempt,
    bind,
    build,
    seeded,
    source_of,
)
from backward_twice.model.graphs import Edge, Name, Node
from backward_twice.model.lines import Source
from backward_twice.model.runs import Event, Kind, Timeline

MAX_ITERATIONS = 3
MAX_EVENTS = 240
MAX_NODES = 3_000
Lines = tuple[tuple[CodeType, int], ...]


class _Observer(Recorder):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.sources: dict[tuple[str, str], Source] = {}
        self.hit_limit = False
        self.is_in_setup = True
        self._nodes: dict[int, Node] = {}
        self._stamps: dict[int, weakref.ref[Stamp]] = {}  # a stamp dies with its node
        self._leaves: dict[int, weakref.ref[torch.Tensor]] = {}
        self._edited: set[int] = set()  # the addresses of leaves that have just been changed
        self._shown: set[int] = set()  # the nodes of the last event
        self._open: tuple[Kind, Lines] | None = ("setup", ())
        self._iteration = 1
        self._seen: set[Lines] = set()
        self._seen_before_backward: set[Lines] = set()
        self._is_in_step = False
        self._has_failed = False  # the backward call of the open event

    def operation(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if not (self.hit_limit or self.is_in_setup or self._is_in_step):
            self.safely(self._reach, "line", sys._getframe(2))
        result = super().operation(func, args, kwargs)
        if not self.hit_limit:
            self.safely(
                self._add_nodes, result if isinstance(result, tuple) else (result, *args[:1])
            )
        return result

    def backward(self, engine: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if not (self.hit_limit or self.is_in_setup or self.backward_depth):
            self.safely(self._add_nodes, args[0])
            self.safely(self._reach, "backward", sys._getframe(2))
            self.safely(self._read_leaves)
        try:
            return super().backward(engine, args, kwargs)
        except Exception:
            self._has_failed = self._open is not None and self._open[0] == "backward"
            raise

    def note_backward(self, current: RunningBackward, frame: FrameType) -> None:
        if self.hit_limit or current.call.nested:
            return
        for node in current.running:
            if (known := self._nodes.get(stamp_of(node).id)) is not None:
                self._nodes[known.id] = copy_node(node, known.inputs, ())
        if not self.is_in_setup:
            self.close(frame, frozenset(stamp_of(node).id for node in current.running))
            self._seen_before_backward = set(self._seen)

    def before_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        if not (self.hit_limit or self.is_in_setup):
            self._reach("step", frame)
            self._is_in_step = True

    def step_failed(self, optimizer: torch.optim.Optimizer) -> None:
        self._is_in_step = False

    def after_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        if self._is_in_step:
            self._is_in_step = False
            self._reach("step", frame)
            self.close(frame)

    def _reach(self, kind: Kind, frame: FrameType) -> None:
        lines = _lines_of(frame)
        if not self._has_failed and self._open in (("line", lines), (kind, lines)):
            self._open = (kind, lines)
            return
        self.close(frame)
        if lines in self._seen_before_backward:
            self._iteration += 1
            self._seen, self._seen_before_backward = set(), set()
        self._seen.add(lines)
        self.hit_limit |= self._iteration > MAX_ITERATIONS or len(self.events) >= MAX_EVENTS
        self._open = None if self.hit_limit else (kind, lines)

    def close(self, frame: FrameType | None, ran: frozenset[int] = frozenset()) -> None:
        """End the open event. The variables are read now, when its line has assigned them."""
        if self._open is None:
            return
        (kind, lines), self._open = self._open, None
        for code, _ in lines:
            if (code.co_filename, code.co_name) not in self.sources:
                self.sources[code.co_filename, code.co_name] = source_of(code)
        where = tuple(
            call_stacks.place_at(code.co_filename, line, code.co_name) for code, line in lines
        )
        # The next line may be inside a call already, whose variables are not this line's.
        codes = {code for code, _ in lines}
        own = next((each for each in call_stacks.frames_from(frame) if each.f_code in codes), frame)
        named = self.names(own)
        nodes = self._alive(named if frame else None)
        # Two frames may each have a variable of one name.
        with_graph = {path for path, tensor in named if node_of(tensor) is not None}
        graphless = frozenset(path for path, _ in named) - with_graph
        self.events.append(
            Event(kind, where, self._iteration, nodes, ran, self._has_failed, graphless)
        )
        if self._has_failed:
            self._has_failed = False
            self._note_freed()

    def _note_freed(self) -> None:
        """The function may catch the error, and go on with what the call freed on its way."""
        for key, node in self._nodes.items():
            if (stamp := self._stamps[key]()) and stamp.freed_by:
                self._nodes[key] = dataclasses.replace(node, saved=as_freed(node.saved))

    def _add_nodes(self, values: Any) -> None:
        pending = [(node_of(tensor), False) for tensor in tensors_in(values)]
        while pending and not self.hit_limit:
            node, is_ready = pending.pop()
            if node is None or (stamp := stamp_of(node)).id in self._nodes:
                continue
            following = [(child, output) for child, output in node.next_functions if child]
            if not is_ready:
                pending += [(node, True), *((child, False) for child, _ in reversed(following))]
                self.hit_limit = len(self._nodes) + len(pending) > MAX_NODES
                continue
            inputs = tuple(Edge(stamp_of(child).id, output) for child, output in following)
            self._nodes[stamp.id] = copy_node(node, inputs, ())
            self._stamps[stamp.id] = weakref.ref(stamp)
            if is_leaf(node):
                self._leaves[stamp.id] = weakref.ref(node.variable)
        if self.hit_limit:
            self.close(None)  # now, while its nodes are alive

    def _read_leaves(self) -> None:
        for key, reference in self._leaves.items():
            if (leaf := reference()) is not None:
                before, now = self._nodes[key].leaf, copy_leaf(leaf)
                if before and before.version != now.version:
                    self._edited.add(now.address)
                self._nodes[key] = dataclasses.replace(self._nodes[key], leaf=now)

    def _alive(self, named: list[Named] | None) -> dict[int, Node]:
        if not self._has_failed:  # that call is shown as it began, before it wrote any `.grad`
            self._read_leaves()
        alive = {key: node for key, node in self._nodes.items() if self._stamps[key]()}
        leaves = {
            key: leaf
            for key in alive
            if key in self._leaves and (leaf := self._leaves[key]()) is not None
        }
        by_tensor = {id(leaf): key for key, leaf in leaves.items()}
        names: dict[int, list[Name]] = {}
        for path, tensor in named or ():
            node = node_of(tensor)
            key = stamp_of(node).id if node else by_tensor.get(id(tensor), -1)
            names.setdefault(key, []).append(Name(tensor.output_nr, path))
        edited, self._edited = self._edited, set()
        for key, node in alive.items():
            saved = tuple(
                dataclasses.replace(each, state="changed")
                if each.state == "held" and each.address in edited and key in self._shown
                else each
                for each in node.saved
            )
            live = tuple(names.get(key, ()))[:4]
            if named is None:  # the function has returned, or raised
                live = node.live_names
            alive[key] = self._nodes[key] = dataclasses.replace(
                node, saved=saved, live_names=live, names=node.names or live
            )
        self._shown = set(alive)
        return alive


def _lines_of(frame: FrameType) -> Lines:
    """The user's calls from the replayed function inwards, up to the first library call."""
    frames = itertools.takewhile(
        lambda f: f.f_code is not _run.__code__, call_stacks.frames_from(frame)
    )
    inwards = itertools.dropwhile(lambda f: not _is_users(f), reversed(list(frames)))
    return tuple(
        (each.f_code, each.f_lineno)
        for each in itertools.takewhile(_is_users, inwards)
        if each.f_code.co_name not in ("<listcomp>", "<genexpr>", "<dictcomp>")
    )


def _is_users(frame: FrameType) -> bool:
    return owners.owner_of(frame.f_code.co_filename) is owners.Owner.USER


def _run(function: Callable[[], object], observer: _Observer) -> object:
    try:
        return function()
    finally:  # the result, or after an error the traceback, still holds the graph here
        observer.safely(observer.close, None)


def record_timeline(function: Function, setup: Setup | None) -> Timeline:
    with seeded(), _Observer() as observer:
        bound = bind(function, build(setup))
        observer.is_in_setup = False
        error = attempt(lambda: _run(bound, observer))
    if observer.faults:
        raise RuntimeError(f"Could not observe this run: {observer.faults[0]}")
    return Timeline(tuple(observer.events), observer.sources, error, observer.hit_limit)
