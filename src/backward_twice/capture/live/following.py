"""Follows the first steps of the run that comes after a clearing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from backward_twice.capture.frames import call_stacks
from backward_twice.capture.frames.names import tensors_in_reach
from backward_twice.capture.graph.stamps import stamp_of
from backward_twice.capture.graph.walk import is_leaf, root_edges, walk
from backward_twice.capture.live.stale_graphs import Permit, is_stand_in
from backward_twice.capture.recording import watcher
from backward_twice.capture.recording.recorder import (
    WATCH_DEPTH,
    RunningBackward,
    is_sampled,
    parameters_of,
)
from backward_twice.model.graphs import Call
from backward_twice.model.lines import CallStack
from backward_twice.model.live import Progress


class Follower:
    """`has_seen_enough` is called after each backward call and each step."""

    def __init__(self, permit: Permit, has_seen_enough: Callable[[Progress], bool]) -> None:
        self.progress, self._permit, self._has_seen_enough = Progress(), permit, has_seen_enough
        self._latest: dict[CallStack, Call] = {}
        self._reached: dict[CallStack, set[int | str]] = {}
        self._passed: dict[CallStack, set[str]] = {}
        self._names: dict[int, set[str]] = {}
        watcher.followers[:] = [self]

    def stop(self) -> None:
        self._permit.is_open = False
        watcher.followers[:] = [each for each in watcher.followers if each is not self]

    def before_backward(self, outputs: Any, frame: FrameType) -> None:
        """In a later turn, a stand-in would have been spent or out of date, as its graph was."""
        latest = self._latest.get(call_stacks.site_of(frame))
        if latest and (self.progress.steps or not latest.retains):
            nodes = walk((node for node, _ in root_edges(outputs)), WATCH_DEPTH).edges
            for node in filter(is_stand_in, nodes):
                node.is_refused, stamp = True, stamp_of(node)
                stamp.used_by, stamp.freed_by = stamp.used_by or latest, stamp.freed_by or latest

    def note_backward(self, current: RunningBackward, frame: FrameType) -> None:
        call, edges, progress = current.call, current.found.edges, self.progress
        self._latest[call.site] = call
        if is_sampled(call.repetition):
            self._names = {}
            for path, each in tensors_in_reach(call_stacks.frames_from(frame)):
                self._names.setdefault(id(each), set()).add(path)
        nodes = dict.fromkeys(node for node, _ in current.roots)
        pending = list(nodes)
        while pending:
            node = pending.pop()
            following = () if is_stand_in(node) else edges.get(node, ())
            new = {
                child: None for child, _ in following if child is not None and child not in nodes
            }
            nodes |= new
            pending += new
        leaves = {id(each.variable) for each in nodes if is_leaf(each)}
        if call.kind == "backward" and call.inputs:
            leaves &= call.inputs
        # What only the first turn reaches is not being trained.
        earlier = self._reached.get(call.site, set()) if call.repetition > 2 else set()
        self._reached[call.site] = earlier | self._named(leaves)
        self._passed[call.site] = {each.path for each in filter(is_stand_in, current.running)}
        progress.calls, progress.turns = progress.calls + 1, max(progress.turns, call.repetition)
        progress.reached = set().union(*self._reached.values())
        progress.stand_ins = set().union(*self._passed.values())
        self._report()

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.progress.steps += 1
        self.progress.stepped |= self._named(
            id(each) for each in parameters_of(optimizer) if each.grad is not None
        )
        self._report()

    def _named(self, keys: Iterable[int]) -> set[int | str]:
        return {each for key in keys for each in (key, *self._names.get(key, ()))}

    def _report(self) -> None:
        if self._has_seen_enough(self.progress):
            self.stop()
