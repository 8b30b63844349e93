"""Splits a failing graph into its old and new parts, and finds the tensors that join them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from backward_twice.analysis.source.program import Program
from backward_twice.model.graphs import Call, Edge, Failure, Graph, Node
from backward_twice.model.lines import CallStack


@dataclass(frozen=True, eq=False)
class Carrier:
    """A tensor through which the new part of a graph leads into the old."""

    node: Node
    output: int
    names: tuple[str, ...]
    consumers: tuple[int, ...]  # none if backward was called on the tensor itself


@dataclass(frozen=True)
class Split:
    old: frozenset[int]
    carriers: tuple[Carrier, ...]  # those that lead to the raising node first
    freed_by: Call | None


def names_of(node: Node, output: int) -> tuple[str, ...]:
    """The name at the moment of reuse is the surest: the variable is often overwritten soon."""
    known = (*(node.reuse.names if node.reuse else ()), *node.live_names, *node.names)
    return tuple(dict.fromkeys(name.path for name in known if name.output == output))


def split_failure(failure: Failure) -> Split | None:
    """None unless the call raised at a freed node."""
    raiser = failure.raiser
    if raiser is None or any(each.state == "changed" for each in failure.graph.by_id[raiser].saved):
        return None
    return split_graph(failure.graph, failure.call, raiser)


def split_graph(
    graph: Graph,
    call: Call | None,
    raiser: int | None,
    program: Program | None = None,
    earlier: Call | None = None,
) -> Split:
    """`graph` is as the failing `call` found it, and `raiser` is the node that raised.

    If no call has run that node before, `earlier` is the one whose update made it out of date.
    """
    states = ("freed", "changed") if earlier else ("freed",)
    spent = {node.id for node in graph.nodes if any(each.state in states for each in node.saved)}
    if raiser is not None:
        spent.add(raiser)
    stale = graph.above(*spent)
    raising = graph.by_id[raiser] if raiser is not None else None
    freed_by = raising.freed_by or raising.used_by or earlier if raising else None
    # A later call that retains, as for a gradient penalty, may have run new nodes too.
    latest = freed_by.index if freed_by else math.inf
    ran = (node for node in graph.nodes if node.used_by and (node.made_after or 0) < latest)
    used = {node.id for node in ran} & stale
    old = graph.under(*used, *spent)
    if freed_by is not None and call is not None:
        # State from an earlier iteration is old too, though no backward may have run its node.
        is_same_line = call.site.stack == freed_by.site.stack
        limit = freed_by.index if is_same_line else min(call.previous, freed_by.index)
        older = {
            n.id
            for n in graph.nodes
            if n.id in stale and n.made_after is not None and n.made_after < limit
        }
        # Unless the losses were all computed first: then the seam is where they meet.
        if not any(root.node in older for root in graph.roots):
            old |= graph.under(*older)
    old = _extend_to_names(graph, old, stale)
    if freed_by is not None and call is not None and call.site.stack == freed_by.site.stack:
        old = _extend_past_backward(graph, old, stale, call.site, program)
    carriers = crossings(graph, old, stale)
    leads_to_raiser = graph.above(raiser) if raiser is not None else stale
    carriers.sort(key=lambda each: (not each.names, each.node.id not in leads_to_raiser))
    return Split(frozenset(old), tuple(carriers), freed_by)


def is_below(site: CallStack | None, call: CallStack, program: Program | None = None) -> bool:
    """Does this site stand after the call, in the function where their stacks part?"""
    for here, there in zip(
        reversed(site.stack if site else ()), reversed(call.stack), strict=False
    ):
        if here != there:
            # An argument on a later line of the call's own statement is computed before it.
            statement = program.statement_at(there) if program else None
            is_same_function = (here.file, here.function) == (there.file, there.function)
            return is_same_function and here.line > (statement.last if statement else there.line)
    return False


def _extend_past_backward(
    graph: Graph, old: set[int], stale: set[int], call: CallStack, program: Program | None
) -> set[int]:
    """What an iteration computes after its backward is old too, and may be the state itself."""
    late = [
        node.id for node in graph.nodes if node.id in stale and is_below(node.site, call, program)
    ]
    wider = old | graph.under(*late)
    before, after = (
        {each.names[0] for each in crossings(graph, part, stale) if each.names}
        for part in (old, wider)
    )
    return wider if after - before else old


def crossings(graph: Graph, old: set[int], stale: set[int]) -> list[Carrier]:
    """The tensors among `stale` through which the rest of a graph enters the nodes in `old`."""
    consumers: dict[Edge, list[int]] = {root: [] for root in graph.roots if root.node in old}
    for node in graph.nodes:
        for edge in node.inputs if node.id not in old else ():
            if edge.node in old and edge.node in stale:
                consumers.setdefault(edge, []).append(node.id)
    return [
        Carrier(
            graph.by_id[edge.node],
            edge.output,
            names_of(graph.by_id[edge.node], edge.output),
            tuple(ids),
        )
        for edge, ids in consumers.items()
    ]


def _extend_to_names(graph: Graph, old: set[int], stale: set[int]) -> set[int]:
    """Unrecorded views and sums show no sign of age, but a name above them is the likelier seam."""
    for carrier in crossings(graph, old, stale):
        node = carrier.node
        if carrier.names or len(carrier.consumers) != 1:
            continue
        consumer = graph.by_id[carrier.consumers[0]]
        if node.made_after is None and consumer.made_after is None and not consumer.saved:
            wider = _extend_to_names(graph, old | graph.under(consumer.id), stale)
            if any(each.names and each.consumers for each in crossings(graph, wider, stale)):
                return wider
    return old
