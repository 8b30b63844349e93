"""Splits a failing graph into its old and new parts, and finds the tensors that join them."""

from __future__ import annotations

from dataclasses import dataclass

from backward_twice.capture.data import Call, Edge, Graph, Node


@dataclass(frozen=True)
class Carrier:
    """A tensor through which the new part of a graph leads into the old."""

    node: Node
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


def above(graph: Graph, ids: set[int]) -> set[int]:
    """These nodes and all from which backward would reach one of them."""
    reaching = set(ids)
    for node in graph.nodes:
        if any(edge.node in reaching for edge in node.inputs):
            reaching.add(node.id)
    return reaching


def split_graph(graph: Graph, call: Call | None, raiser: int | None) -> Split:
    """`graph` is as the failing `call` found it; `raiser` is the node that raised."""
    spent = {node.id for node in graph.nodes if node.is_freed}
    if raiser is not None:
        spent.add(raiser)
    stale = above(graph, spent)
    freed_by = graph.by_id[raiser].freed_by if raiser is not None else None
    used = {node.id for node in graph.nodes if node.freed_by is not None and node.id in stale}
    old = graph.under(*used, *spent)
    if freed_by is not None:
        # State that only this backward reaches is old too, though no earlier one ran its node.
        older = {
            node.id
            for node in graph.nodes
            if node.id in stale and node.born is not None and node.born < freed_by.index
        }
        if not _was_built_alongside(graph, older, old, freed_by, call):
            old |= graph.under(*older)
    old = _extend_to_names(graph, old, stale)
    carriers = _crossings(graph, old, stale)
    leads_to_raiser = above(graph, {raiser}) if raiser is not None else stale
    carriers.sort(key=lambda each: (not each.names, each.node.id not in leads_to_raiser))
    return Split(frozenset(old), tuple(carriers), freed_by)


def _was_built_alongside(
    graph: Graph, older: set[int], used: set[int], freed_by: Call, call: Call | None
) -> bool:
    """Was the failing loss itself computed before the first backward, beside that one's loss?"""
    if any(root.node in older for root in graph.roots):
        return True
    if call is None or call.site is freed_by.site:
        return False
    # A loss that is only scaled or summed afterwards still counts.
    newer = [node for node in graph.nodes if node.id not in older | used and not node.leaf]
    return len(newer) <= 2 and all(node.op in ("Add", "Div", "Mul", "Mean") for node in newer)


def _crossings(graph: Graph, old: set[int], stale: set[int]) -> list[Carrier]:
    consumers: dict[Edge, list[int]] = {root: [] for root in graph.roots if root.node in old}
    for node in graph.nodes:
        for edge in node.inputs if node.id not in old else ():
            if edge.node in old and edge.node in stale:
                consumers.setdefault(edge, []).append(node.id)
    return [
        Carrier(graph.by_id[edge.node], names_of(graph.by_id[edge.node], edge.output), tuple(ids))
        for edge, ids in consumers.items()
    ]


def _extend_to_names(graph: Graph, old: set[int], stale: set[int]) -> set[int]:
    """Unrecorded views and sums show no sign of age, but a name above them is the likelier seam."""
    for carrier in _crossings(graph, old, stale):
        node = carrier.node
        if carrier.names or len(carrier.consumers) != 1:
            continue
        consumer = graph.by_id[carrier.consumers[0]]
        if node.born is None and consumer.born is None and not consumer.saved:
            wider = _extend_to_names(graph, old | graph.under(consumer.id), stale)
            if any(each.names and each.consumers for each in _crossings(graph, wider, stale)):
                return wider
    return old
