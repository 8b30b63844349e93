"""Records which line made each node, which call freed it, and which node raises.

Every backward call gets a cheap walk. The costly readings, of names and saved tensors, are taken
at a few turns of each line, and whenever a call is about to meet a node that an earlier one freed.
"""

from __future__ import annotations

import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import FrameType
from typing import Any, Self

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.frames import call_stacks
from backward_twice.capture.frames.names import Named, tensors_in_reach
from backward_twice.capture.graph import stamps
from backward_twice.capture.graph.deep_graphs import add_relays
from backward_twice.capture.graph.saved import as_freed, may_save
from backward_twice.capture.graph.snapshot import collector_paused, copy_leaf, copy_walk, node_of
from backward_twice.capture.graph.stamps import Stamp, freed_among, mark_run, stamp_of
from backward_twice.capture.graph.walk import (
    MAX_DEPTH,
    Walk,
    is_leaf,
    leaves_among,
    nodes_that_run,
    oldest_needed,
    root_edges,
    small_graph,
    walk,
)
from backward_twice.capture.recording.attachments import attach, attached
from backward_twice.capture.recording.listener import Arguments, Listener
from backward_twice.model.graphs import Call, Failure, Graph, Name, Reuse
from backward_twice.model.lines import CallStack
from backward_twice.model.scenes import Scene

# A growing graph is walked again and again, so the limit on touched nodes is shared out.
WATCH_DEPTH = MAX_DEPTH * 2 // 5
MAX_CUT_WALKS = 2
SHORT_WALK_NODES = 2_000  # after this many, one whole walk shows how deep the graph has grown
FORGET_EVERY = 128
DETAILED_TURNS = frozenset({1, 2, 8, 256})
_Tensor = torch.Tensor
_running: set[Recorder] = set()  # in any thread


class Clock:
    """Numbers the backward calls of the whole process, since stamps outlive recorders."""

    counter = itertools.count(1)
    now = 0


def is_sampled(turn: int) -> bool:
    return turn in (1, 2, 3, 8, 32, 256, 4096)


def failure_of(error: BaseException) -> Failure | None:
    """What a recorder saw of the backward call that raised this error."""
    return attached(error, Failure)


@dataclass
class RunningBackward:
    """A backward call in progress. It holds live nodes, and is dropped when the call ends."""

    call: Call
    roots: list[tuple[Any, int]]
    running: list[Any]
    suspects: list[Stamp]  # of the running nodes that an earlier call has freed
    before: Graph | None = None
    unfinished: dict[int, None] = field(default_factory=dict)
    hooks: list[Any] = field(default_factory=list)
    # If the call makes nodes itself: where those end, and the leaves whose `.grad` leads to them.
    older: set[Any] | None = None
    filled: list[torch.Tensor] = field(default_factory=list)
    first_sequence: int = field(default_factory=torch_internals.next_sequence)

    @cached_property
    def found(self) -> Walk:
        return walk((node for node, _ in self.roots), WATCH_DEPTH)


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, _Tensor):
            yield value
        elif type(value) in (list, tuple) and value and isinstance(value[0], _Tensor):
            yield from (each for each in value if isinstance(each, _Tensor))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in vars(optimizer).get("param_groups", ()) for each in group["params"]]


class Recorder(Listener):
    is_guest = False  # it joins a recording that another thread has begun: see `threads.py`

    def __init__(self) -> None:
        super().__init__()
        self.last_made: dict[CallStack, int] = {}  # when each site last made a node
        self._turns: Counter[CallStack] = Counter()
        self._previous: dict[CallStack, int] = {}
        self._cut_walks: Counter[CallStack] = Counter()
        self._reuses: Counter[tuple[CallStack, str]] = Counter()
        self._fresh: set[int] = set()  # ids of the tensors made since the latest backward
        self._sequence = self._short_walked = 0
        self._started = self._forgotten = 0
        self._is_in_checkpoint = False
        self._origins = stamps.origins.unclaimed  # of the thread that waits for backward

    @property
    def now(self) -> int:
        return Clock.now

    def __enter__(self) -> Self:
        if not _running:  # another recorder tells its lines apart by their sites
            call_stacks.forget_sites()
        super().__enter__()
        _running.add(self)
        self._sequence = torch_internals.next_sequence()
        if self.is_guest:
            return self
        self.last_made = {}
        for table in (self._turns, self._previous, self._cut_walks, self._reuses, self._fresh):
            table.clear()
        self._started = self._forgotten = Clock.now
        return self

    def __exit__(self, *exception: object) -> None:
        _running.discard(self)
        super().__exit__(*exception)

    def resume(self) -> None:
        self._sequence = torch_internals.next_sequence()

    def names(self, frame: FrameType | None) -> list[Named]:
        return tensors_in_reach(call_stacks.frames_from(frame))

    def wants_detail(self, call: Call) -> bool:
        return call.repetition in DETAILED_TURNS

    def scene_of_reuse(self, frame: FrameType, nodes: dict[int, Any], turn: int) -> Scene | None:
        """What the variables hold where an older tensor is used, if that is wanted."""

    def note_reuse(self, node: Any, reuse: Reuse, turn: int) -> None:
        """Called at a few turns of each line that computes with an older tensor."""

    def note_start(
        self, current: RunningBackward, outputs: Any, inputs: Any, frame: FrameType
    ) -> None:
        """Called just before a backward call runs, with the tensors that it was given."""

    def note_backward(self, current: RunningBackward, frame: FrameType) -> None:
        """Called when a backward call has ended well."""

    def note_error(self, error: Exception) -> None:
        """Called when an error leaves a backward call that is not inside another one."""

    def operation(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        older = None
        start = torch_internals.next_sequence()
        try:
            if start != self._sequence:
                self._note_unseen(start, sys._getframe(2))
            if torch.is_grad_enabled():
                fresh = self._fresh
                for tensor in tensors_in((*args, *kwargs.values()) if kwargs else args):
                    if id(tensor) not in fresh and not tensor.is_leaf:
                        # Taken now, because an in-place operation replaces `grad_fn`.
                        older = self._sample_older(func, args, kwargs, sys._getframe(2))
                        break
                self._is_in_checkpoint = False
            elif self._is_in_checkpoint:
                self._stamp_what_it_reads(args)
        except Exception as fault:
            self.note_fault(fault)
        result = func(*args, **kwargs)
        stop = self._sequence = torch_internals.next_sequence()
        if stop != start:
            try:
                site = call_stacks.site_of(sys._getframe(2))
                stamps.origins.note(start, stop, site, Clock.now)
                self.last_made[site] = Clock.now
                self._fresh.update(map(id, result) if isinstance(result, tuple) else (id(result),))
            except Exception as fault:
                self.note_fault(fault)
            if older:
                self.safely(self._name_older, *older, sys._getframe(2))
        return result

    def _stamp_what_it_reads(self, args: Arguments) -> None:
        """A checkpoint's own backward may get there from the engine's thread, which has other numbers."""
        with torch_internals.unobserved():
            for node in stamps.unstamped_below(map(node_of, tensors_in(args))):
                stamp_of(node)

    def _note_unseen(self, stop: int, frame: FrameType) -> None:
        """No mode sees a custom Function make its node, but we do see its forward run."""
        for outer in call_stacks.frames_from(frame):
            if _is_function_forward(outer):
                stamps.origins.note(stop - 1, stop, call_stacks.site_of(outer.f_back), Clock.now)
                self._is_in_checkpoint = "run_function" in outer.f_code.co_varnames
                stop -= 1
                break
        stamps.origins.note(max(self._sequence, stop - 1000), stop, CallStack(), Clock.now)

    def _sample_older(
        self, func: Any, args: Arguments, kwargs: dict[str, Any], frame: FrameType
    ) -> tuple[list[tuple[Any, torch.Tensor, int]], CallStack, int] | None:
        site = call_stacks.site_of(frame)
        key = (site, getattr(func, "__name__", ""))
        turn = self._reuses[key] = self._reuses[key] + 1
        if not is_sampled(turn):
            return None
        tensors = itertools.islice(tensors_in((*args, *kwargs.values())), 64)
        older = [each for each in tensors if id(each) not in self._fresh and not each.is_leaf]
        return [(each.grad_fn, each, each.output_nr) for each in older], site, turn

    def _name_older(
        self,
        older: list[tuple[Any, torch.Tensor, int]],
        site: CallStack,
        turn: int,
        frame: FrameType,
    ) -> None:
        named = scene = None
        for node, tensor, output in older:
            stamp = stamp_of(node)
            if stamp.made_after == Clock.now:
                continue
            if named is None:
                named = self.names(frame)
                scene = self.scene_of_reuse(frame, {id(each[1]): each[0] for each in older}, turn)
            paths = dict.fromkeys(path for path, each in named if each is tensor)
            reuse = Reuse(site, tuple(Name(output, path) for path in paths), scene)
            if stamp.reuse is None:
                stamp.reuse = reuse
            elif all(name.output != output for name in stamp.reuse.names):
                stamp.reuse = replace(stamp.reuse, names=stamp.reuse.names + reuse.names)
            self.note_reuse(node, reuse, turn)

    def backward(self, engine: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        caller = sys._getframe(2)
        current = self.safely(self._begin, args, kwargs, caller)
        self.backward_depth += 1
        try:
            result = engine(*args, **kwargs)
        except Exception as error:
            if current is not None and failure_of(error) is None:  # a nested call knows better
                self.safely(self._fail, current, error, caller)
            if self.backward_depth == 1:
                self.safely(self.note_error, error)
            raise
        else:
            if current is not None:
                self.safely(self._end, current, caller, result)
            return result
        finally:
            self.backward_depth -= 1
            for hook in current.hooks if current else ():
                hook.remove()
            del current, caller  # a traceback keeps this frame

    def _begin(self, args: Arguments, kwargs: dict[str, Any], frame: FrameType) -> RunningBackward:
        outputs, gradients, retains, creates_graph, inputs = args[:5]
        if not self.backward_depth:
            self._origins = stamps.origins.unclaimed
        elif threading.get_ident() != self._thread:
            stamps.origins.borrow(self._origins)
        site = call_stacks.site_of(frame)
        accumulates = bool(kwargs.get("accumulate_grad"))
        self._turns[site] += 1
        roots = root_edges(outputs)
        is_too_deep = self._cut_walks.get(site, 0) >= MAX_CUT_WALKS
        tops = [] if is_too_deep else [node for node, _ in roots]
        nodes = None if inputs else small_graph(tops)
        running: Iterable[Any] = nodes or ()
        if nodes is None:
            # A gradient at each step of a chain must not walk all the steps before it.
            oldest = oldest_needed(inputs) if self._short_walked < SHORT_WALK_NODES else None
            found = walk(tops, WATCH_DEPTH, oldest)
            self._short_walked = 0 if oldest is None else self._short_walked + len(found.edges)
            if found.hit_limit:
                self._cut_walks[site] += 1
                add_relays(found)
            nodes, running = found.edges, nodes_that_run(found, inputs, accumulates)
        leaves = leaves_among(nodes)
        variables = [each.variable for each in leaves]
        call = Call(
            index=next(Clock.counter),
            site=site,
            repetition=self._turns[site],
            previous=self._previous.get(site, 0),
            kind="backward" if accumulates else "grad",
            retains=bool(retains),
            nested=self.backward_depth > 0,
            root_ids=tuple([stamp_of(node).id for node, _ in roots if node in nodes]),
            leaf_versions={id(each): torch_internals.version_of(each) for each in variables},
            creates_graph=bool(creates_graph),
            inputs=frozenset(map(id, inputs)),
        )
        self._previous[site] = call.index
        running = [node for node in running if node not in leaves]
        suspects = [stamp_of(node) for node in freed_among(running) if may_save(node)]
        current = RunningBackward(call, roots if tops else [], running, suspects)
        if creates_graph and tops:
            current.older = {*nodes, *(child for node in nodes for child, _ in node.next_functions)}
            current.older.update(map(node_of, tensors_in(gradients)))
            current.filled = variables if accumulates else []
        if self.wants_detail(call) or suspects:
            current.before = copy_walk(current.found, current.roots, self.names(frame))
            _hook_doubtful_nodes(current, current.before)
        self.note_start(current, outputs, inputs, frame)
        return current

    def _end(self, current: RunningBackward, frame: FrameType, result: Any) -> None:
        call = current.call
        Clock.now = max(Clock.now, call.index)
        self._fresh.clear()
        if current.older is not None:
            gradients = tensors_in((*(result or ()), *(each.grad for each in current.filled)))
            made = stamps.unstamped_below(map(node_of, gradients), current.older)
            stamps.stamp_as_made_now(made, call.site, Clock.now, current.first_sequence)
        for stamp in current.suspects:
            stamp.runs_twice = True
        newly_freed = mark_run(current.running, call)
        if current.before is not None and newly_freed:
            states = (current.before, _after(current, current.before))
            for stamp in newly_freed:
                stamp.freed_states = states
        # A nested call must not forget the nodes that the outer one has yet to mark.
        if not call.nested and call.index >= self._forgotten + FORGET_EVERY:
            self._forgotten = call.index
            stamps.origins.forget(self._started, call.index - FORGET_EVERY)
        self.note_backward(current, frame)

    def _fail(self, current: RunningBackward, error: Exception, frame: FrameType) -> None:
        call = current.call
        Clock.now = max(Clock.now, call.index)
        self._fresh.clear()
        graph = current.before or copy_walk(current.found, current.roots, self.names(frame))
        raiser = next(reversed(current.unfinished), None)
        by_id = {stamp_of(node).id: node for node in current.running}
        earlier = stamp_of(by_id[raiser]).freed_states if raiser in by_id else None
        attach(error, Failure(call, graph, current.before is not None, raiser, earlier))
        # The program may catch the error and go on, so note what the call freed on its way.
        after = copy_walk(current.found, current.roots, ()) if current.before else graph
        was_freed = {node.id for node in graph.nodes if node.is_freed} if current.before else ()
        freed = (node.id for node in after.nodes if node.is_freed and node.id not in was_freed)
        mark_run([by_id[each] for each in freed if each in by_id], call)


def _is_function_forward(frame: FrameType) -> bool:
    """`apply` has no frame from torch 2.14 on. Unlike a module's, this forward is static."""
    code = frame.f_code
    is_static = code.co_name == "forward" and code.co_varnames[:1] != ("self",)
    return is_static and not torch.is_grad_enabled()


@collector_paused()
def _after(current: RunningBackward, before: Graph) -> Graph:
    """Worked out, not read: torch tells that a slot is freed by raising, which is slow."""
    ran = {stamp_of(node).id for node in current.running}
    leaves = {stamp_of(n).id: copy_leaf(n.variable) for n in current.found.edges if is_leaf(n)}
    nodes = (
        replace(node, leaf=leaves[node.id])
        if node.leaf
        else replace(node, saved=as_freed(node.saved))
        if node.saved and node.id in ran
        else node
        for node in before.nodes
    )
    return replace(before, nodes=tuple(nodes))


def _hook_doubtful_nodes(current: RunningBackward, graph: Graph) -> None:
    """The node that begins and never ends is the one that raised, on any device."""
    unfinished = current.unfinished

    def on(action: Callable[[int, None], object], node_id: int) -> Callable[..., None]:
        def hook(*_: object) -> None:
            action(node_id, None)

        return hook

    for node in current.running:
        copy = graph.by_id[stamp_of(node).id]
        if any(saved.state in ("freed", "changed", "unknown") for saved in copy.saved):
            current.hooks.append(node.register_prehook(on(unfinished.__setitem__, copy.id)))
            current.hooks.append(node.register_hook(on(unfinished.pop, copy.id)))
