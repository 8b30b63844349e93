"""Guesses the situation after a crash that nothing recorded.

By then the failed backward has freed the new nodes too, and the variable that carried the graph
may have been overwritten. What is left: the names in reach, the nodes' order, and the source.
"""

from __future__ import annotations

from dataclasses import dataclass

from backward_twice.analysis.carriers import above
from backward_twice.analysis.program import Assignment, Block, Program, first_name
from backward_twice.analysis.situation import Situation, Timing, is_trivial, leaves_of
from backward_twice.capture.data import Graph, Place
from backward_twice.capture.evidence import Crash, Holding

MAX_HOLDINGS = 120
MAX_SUSPECTS = 3
BACKWARD_CALLS = ("backward", "manual_backward", "grad")


@dataclass(frozen=True)
class _Suspect:
    holding: Holding
    weight: int
    timing: Timing
    created: Place | None = None
    reused: Place | None = None


class _Search:
    def __init__(self, crash: Crash, graph: Graph, program: Program) -> None:
        self.crash, self.graph, self.program = crash, graph, program
        spent = ("freed", "unknown", "changed")
        self.stale = above(
            graph, {n.id for n in graph.nodes if any(s.state in spent for s in n.saved)}
        )
        self.roots = {root.node for root in graph.roots}
        self.loops = program.loops_around(crash.site)
        self.carried: dict[str, Place] = {}
        for loop in self.loops:
            self.carried = program.carried_by(loop) | self.carried
        self.shared = self._shared_with_another_loss()
        self.other_calls = self._other_calls()

    def _shared_with_another_loss(self) -> set[int]:
        """The topmost nodes that another loss in reach also leads to."""
        nodes = self.graph.by_id
        shared = {
            each for held in self.crash.holdings for each in held.shares if each in self.stale
        }
        new = (node for node in nodes.values() if node.id not in shared)
        return {edge.node for node in new for edge in node.inputs if edge.node in shared}

    def _other_calls(self) -> list[tuple[str, Place]]:
        """Backward calls that stand before the failing one in its loop or function."""
        for place in self.crash.site.stack:
            block = self.loops[0] if self.loops and self.loops[0].holds(place) else None
            block = block or self.program.function_of(place)
            calls = self.program.calls(block, *BACKWARD_CALLS) if block else []
            earlier = [
                (on, at)
                for on, at in calls
                if at.line < place.line and at.function == place.function
            ]
            if earlier or (block and block in self.loops):
                return earlier
        return []

    def weigh(self, holding: Holding) -> _Suspect | None:
        path, name = holding.path, first_name(holding.path)
        is_old_enough = holding.node in self.stale
        stores = self.program.assignments(path)
        created = stores[-1].place if stores else None
        if name in self.carried and "." not in path:
            return _Suspect(holding, 9, Timing.EACH_ITERATION, created, self.carried[name])
        if "." in path:
            return self._weigh_attribute(holding, stores, is_old_enough)
        if not is_old_enough:
            return None
        loop = self.loops[0] if self.loops else None
        reads = self.program.reads_of(loop, name) if loop else []
        inside = [each for each in stores if loop and loop.holds(each.place)]
        if loop and not inside and not self._is_local_to_a_callee(name, loop, stores):
            return _Suspect(
                holding, 8 if reads else 5, Timing.BEFORE_LOOP, created, next(iter(reads), None)
            )
        if holding.node in self.shared:
            return _Suspect(
                holding, 7, Timing.SAME_ITERATION, created, reads[-1] if reads else None
            )
        if sum(each.reads_itself for each in inside) > 1:
            return _Suspect(holding, 4, Timing.EACH_ITERATION, created)
        timing = Timing.SAME_ITERATION if self.other_calls else Timing.BEFORE_LOOP
        return _Suspect(holding, 1 if holding.node in self.roots else 2, timing, created)

    def _is_local_to_a_callee(self, name: str, loop: Block, stores: list[Assignment]) -> bool:
        """A function that the loop calls gets or makes this name anew each time."""
        for place in self.crash.site.stack:
            function = self.program.function_of(place)
            if loop.holds(place) or function is None:
                break
            parameters = getattr(getattr(function.node, "args", None), "args", ())
            if any(each.arg == name for each in parameters) or any(
                function.holds(s.place) for s in stores
            ):
                return True
        return False

    def _weigh_attribute(
        self, holding: Holding, stores: list[Assignment], is_in_graph: bool
    ) -> _Suspect:
        later = [each for each in stores if each.place.function != "__init__"]
        if not later:
            created = stores[-1].place if stores else None
            if not stores and not is_in_graph:  # a library's own state, overwritten since
                return _Suspect(holding, 3, Timing.EACH_ITERATION)
            owner = self.program.assignments(first_name(holding.path))
            created = created or (owner[-1].place if owner else None)
            return _Suspect(holding, 8 if is_in_graph else 0, Timing.BEFORE_LOOP, created)
        store = later[-1]
        if holding.node in self.roots or (
            holding.is_scalar and is_in_graph and not store.reads_itself
        ):
            return _Suspect(holding, 3, Timing.SAME_ITERATION, store.place)
        if store.is_conditional and not store.reads_itself and is_in_graph:
            return _Suspect(holding, 8, Timing.ON_FIRST_USE, store.place)
        return _Suspect(holding, 8 if store.reads_itself else 6, Timing.EACH_ITERATION, store.place)


def guessed_situation(crash: Crash, graph: Graph, program: Program) -> Situation:
    search = _Search(crash, graph, program)
    holdings = {each.path: each for each in crash.holdings if each.node is not None}
    ranked = sorted(holdings.values(), key=lambda each: each.node not in search.stale)
    suspects = [each for each in map(search.weigh, ranked[:MAX_HOLDINGS]) if each and each.weight]

    def rank(suspect: _Suspect) -> tuple[int, float]:
        node = graph.by_id.get(suspect.holding.node or -1)
        # Of old values the newest is the seam; of the rest, the oldest is likeliest to be old.
        order = -1 if suspect.timing is Timing.BEFORE_LOOP and suspect.weight > 2 else 1
        return -suspect.weight, order * node.sequence if node else float("inf")

    suspects.sort(key=rank)
    best = suspects[0] if suspects else None
    node = best.holding.node if best else None
    is_located = (
        best is not None and node in graph.by_id and best.timing is not Timing.EACH_ITERATION
    )
    carriers = [node] if is_located and node is not None else list(search.roots)
    old_leaves, new_leaves, new = leaves_of(graph, carriers)
    timing = best.timing if best else Timing.SAME_ITERATION
    other = (
        search.other_calls[-1] if search.other_calls and timing is Timing.SAME_ITERATION else None
    )
    steps = program.calls(search.loops[0], "step") if search.loops else []
    return Situation(
        crash=crash,
        names=tuple(dict.fromkeys(each.holding.path for each in suspects))[:MAX_SUSPECTS],
        timing=timing,
        old_leaves=old_leaves,
        new_leaves=new_leaves,
        created=best.created if best else None,
        reused=best.reused if best else None,
        freed=other[1] if other else None,
        is_recorded=False,
        freed_by_grad=other[0].endswith("autograd") if other else crash.call_kind == "grad",
        is_same_line=timing is not Timing.SAME_ITERATION,
        is_whole_loss=is_located and is_trivial(new),
        is_summed_loss=best is not None
        and node in search.roots
        and timing is Timing.EACH_ITERATION,
        stepped=tuple(
            each
            for each in crash.optimizers
            for on, place in steps
            if on == each.name and (other is None or other[1].line < place.line < _line(crash))
        ),
    )


def _line(crash: Crash) -> int:
    return crash.site.place.line if crash.site.place else 0
