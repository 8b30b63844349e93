"""The first stage: the tensors through which the failing backward enters an old graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from backward_twice.analysis.carriers import Carrier, Split, crossings, split_graph
from backward_twice.analysis.neighbours.overwriting import last_write, overwriting
from backward_twice.analysis.source.program import Program
from backward_twice.analysis.source.syntax import LOOPS, Statement
from backward_twice.model.evidence import IN_PLACE, Crash, InPlaceWrite
from backward_twice.model.graphs import Call, Edge, Failure, Graph, Node, Sample
from backward_twice.model.lines import CallStack
from backward_twice.model.scenes import Scene


class Age(Enum):
    CARRIED = auto()  # each iteration makes it anew, and the next one uses it
    ONCE = auto()  # it was made once, and many iterations use it
    SHARED = auto()  # two backward calls of one iteration use it


@dataclass(frozen=True)
class Boundary:
    crash: Crash
    program: Program
    graph: Graph
    call: Call  # that failed
    earlier: Call  # that freed the old graph, or whose update made it out of date
    age: Age
    carriers: tuple[Carrier, ...]
    others: tuple[Carrier, ...]  # of another age, which need a repair of their own

    @property
    def is_one_line(self) -> bool:
        """The same call has failed in a later turn."""
        return self.earlier.site.stack == self.call.site.stack

    @cached_property
    def old(self) -> set[int]:
        return self.graph.under(*(each.node.id for each in self.carriers))

    @cached_property
    def old_nodes(self) -> list[Node]:
        return [each for each in self.graph.nodes if each.id in self.old]

    @cached_property
    def old_leaves(self) -> frozenset[int]:
        return leaves_among(self.old_nodes)

    @cached_property
    def new_leaves(self) -> frozenset[int]:
        """Those that the failing loss reaches without the old graph."""
        edges = (e for node in self.graph.nodes if node.id not in self.old for e in node.inputs)
        return leaves_among(self.graph.by_id[each.node] for each in edges)

    @property
    def takes_data(self) -> bool:
        """The old graph saved a tensor from outside, as a model does and a derived weight does not."""
        saved = (each for node in self.old_nodes for each in node.saved if each.shape)
        return any(not (each.is_parameter or each.name.startswith("result")) for each in saved)

    @cached_property
    def writes(self) -> dict[int, InPlaceWrite | None]:
        """The leaves that have changed since the earlier call, with the write if it was seen."""
        found = {}
        for leaf in (node.leaf for node in self.graph.nodes if node.leaf):
            # Fused optimizers and writes to `.data` leave the version as it was.
            write = last_write(self.crash, leaf.address, leaf.key)
            write = write if write and write.when >= self.earlier.index else None
            if write or self.earlier.leaf_versions.get(leaf.key, leaf.version) != leaf.version:
                found[leaf.key] = write
        return found

    @property
    def outdated(self) -> frozenset[int]:
        """The leaves that have changed since the old graph was computed from them."""
        return self.old_leaves.intersection(self.writes)

    @cached_property
    def loop(self) -> Statement | None:
        """The innermost one of the user's round the failing call."""
        return next(iter(self.program.loops_around(self.call.site)), None)

    @cached_property
    def sample(self) -> Sample | None:
        """Of the earlier call. If only another turn of its line was read, that one stands in."""
        by_line = {each.call.site.stack: each for each in self.crash.samples}
        sample = by_line.get(self.earlier.site.stack)
        if sample is None or sample.call is self.earlier or self.is_one_line:
            return sample
        return replace(sample, graph=_with_ids_of(sample.graph, self.old_nodes))

    @cached_property
    def scenes(self) -> list[Scene]:
        """Those from where the old tensors were used come first."""
        at_uses = (node.reuse.scene for node in self.graph.nodes if node.reuse)
        scenes = (*at_uses, self.sample.scene if self.sample else None, self.crash.scene)
        return [each.within(self.program.files) for each in dict.fromkeys(filter(None, scenes))]

    def uses(self, carrier: Carrier, of_earlier: bool = False) -> list[CallStack]:
        """Where a loss took the tensor: in an operation, or else in its backward call."""
        loss = self.sample if of_earlier and self.sample else self
        sites = (loss.graph.by_id[each].site for each in carrier.consumers)
        known = list(dict.fromkeys(each for each in sites if each and each.stack))
        reuse = carrier.node.reuse if carrier.consumers else None
        return known or [reuse.site if reuse else loss.call.site]

    @cached_property
    def use_sites(self) -> list[CallStack]:
        return list(dict.fromkeys(site for each in self.carriers for site in self.uses(each)))

    @cached_property
    def making(self) -> list[Statement]:
        """The statements that were running when a carrier was made, outermost first."""
        return self.program.running(each.node.site for each in self.carriers)

    @cached_property
    def using(self) -> list[Statement]:
        return self.program.running(self.use_sites)

    @property
    def calling(self) -> list[Statement]:
        return self.program.frames(self.call.site)

    @property
    def is_made_in_the_loop(self) -> bool:
        return self.loop is None or any(map(self.loop.contains, self.making))

    @cached_property
    def earlier_losses(self) -> set[int]:
        """The nodes that the earlier call was given, also under a constant factor."""
        return {*self.earlier.root_ids, *(_unscaled(self.sample.graph) if self.sample else ())}

    @property
    def is_one_loss(self) -> bool:
        """Both calls were given the same tensor, or the same reduction of one."""
        if self.sample is None:
            return False
        graphs = (self.graph, self.sample.graph)
        mine, theirs = ({(g.by_id[n].op, g.by_id[n].inputs) for n in _unscaled(g)} for g in graphs)
        is_reduced = mine == theirs and all(op in ("Sum", "Mean") for op, _ in mine)
        is_same_output = len({each.output for g in graphs for each in g.roots}) == 1
        return is_same_output and (is_reduced or _unscaled(self.graph) <= self.earlier_losses)

    @cached_property
    def losses_came_first(self) -> bool:
        """The failing loss was ready before the earlier backward ran."""
        roots = (self.graph.by_id[each.node] for each in self.graph.roots)
        return all(_is_before(each, self.earlier.index) for each in roots)


def boundary_of(crash: Crash, program: Program) -> Boundary | None:
    """None unless a recorded backward has raised in a graph that is older than a recorded call."""
    failure = crash.failure
    if failure is None:
        return None
    graph, call, raiser, update = _as_it_began(failure), failure.call, failure.raiser, None
    if IN_PLACE in crash.message and (facts := overwriting(crash, program)).saver:
        raiser = facts.saver.id
        when = facts.write.when if facts.write and facts.is_update else None
        update = next((each for each in crash.calls if each.index == when), None)
    split = split_graph(graph, call, raiser, program, update) if raiser is not None else None
    if not (split and split.freed_by and split.carriers):
        return None
    earlier, carriers = split.freed_by, _below_the_batches(split, graph, call, program)
    ages = {each: _age_of(each, crash, program, call, earlier) for each in carriers}
    same = tuple(each for each in carriers if ages[each] is ages[carriers[0]])
    others = tuple(each for each in carriers if ages[each] is not ages[carriers[0]])
    return Boundary(crash, program, graph, call, earlier, ages[carriers[0]], same, others)


def _as_it_began(failure: Failure) -> Graph:
    """A graph that was read only after the error also shows what the failing call has freed."""
    if failure.read_before:
        return failure.graph
    nodes = (
        replace(n, saved=()) if n.is_freed and not n.freed_by else n for n in failure.graph.nodes
    )
    return replace(failure.graph, nodes=tuple(nodes))


def _below_the_batches(
    split: Split, graph: Graph, call: Call, program: Program
) -> Sequence[Carrier]:
    """In `for batch in features.split(8)` the batches are old too, but `features` is what to mend."""
    loops = {each for each in program.loops_around(call.site) if isinstance(each.node, LOOPS)}
    batches = {
        each for each in split.old if not loops.isdisjoint(program.frames(graph.by_id[each].site))
    }
    if batches.isdisjoint(each.node.id for each in split.carriers):
        return split.carriers
    rest = set(split.old) - graph.above(*batches)
    return (
        crossings(graph, rest, {each for each in rest if not graph.by_id[each].leaf})
        or split.carriers
    )


def leaves_among(nodes: Iterable[Node]) -> frozenset[int]:
    return frozenset(each.leaf.key for each in nodes if each.leaf)


def _unscaled(graph: Graph) -> set[int]:
    """Its losses without a constant factor, such as that of a gradient scaler."""
    found = set()
    for node in (graph.by_id[each.node] for each in graph.roots):
        while node.op in ("Mul", "Div", "Neg", "ToCopy") and len(node.inputs) == 1:
            node = graph.by_id[node.inputs[0].node]
        found.add(node.id)
    return found


def _is_before(node: Node, call: int) -> bool:
    return node.made_after is not None and node.made_after < call


def _age_of(carrier: Carrier, crash: Crash, program: Program, call: Call, earlier: Call) -> Age:
    node = carrier.node
    if earlier.site.stack != call.site.stack and not _is_before(node, call.previous):
        loops = program.loops_around(call.site)[:1] if program.frames(node.site) else []
        return Age.SHARED if all(program.runs_in(node.site, each) for each in loops) else Age.ONCE
    # A line that has made a node since the earlier call runs in every iteration.
    is_renewed = node.site is not None and crash.last_made.get(node.site, 0) >= earlier.index
    return Age.CARRIED if is_renewed or has_successor(carrier, crash.graph) else Age.ONCE


def has_successor(carrier: Carrier, graph: Graph | None) -> bool:
    """Its name has gone on to a tensor that was computed from it, as in `x = x + step`."""
    lost = {each.path for each in carrier.node.names if each not in carrier.node.live_names}
    above = (graph.by_id[each] for each in graph.above(carrier.node.id)) if graph and lost else ()
    return any(name.path in lost for each in above for name in each.live_names)


def _with_ids_of(graph: Graph, nodes: list[Node]) -> Graph:
    """Its nodes get the ids of those that the same operations made in another turn."""
    waiting: dict[tuple[object, ...], list[int]] = {}
    for node in nodes:
        waiting.setdefault((node.site, node.op), []).append(node.id)
    ids = {}
    for node in reversed(graph.nodes):
        twins = None if node.leaf else waiting.get((node.site, node.op))
        ids[node.id] = twins.pop() if twins else node.id

    def moved(edges: tuple[Edge, ...]) -> tuple[Edge, ...]:
        return tuple(Edge(ids[each.node], each.output) for each in edges)

    copies = (replace(each, id=ids[each.id], inputs=moved(each.inputs)) for each in graph.nodes)
    return Graph(tuple(copies), moved(graph.roots))
