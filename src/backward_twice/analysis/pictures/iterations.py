"""Says which nodes of a failing graph the running iteration made. Every figure asks here."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from backward_twice.analysis.carriers import Carrier, Split, crossings, is_below, split_failure
from backward_twice.model.graphs import Call, Failure, Graph

SHARED, UNSHARED = "shared with an earlier backward", "only in this backward"
MAX_ITERATIONS = 2  # that get a part of their own; all before them share one


@dataclass(frozen=True)
class Parts:
    groups: dict[int, int]  # of the nodes, oldest first
    labels: dict[int, str]  # of the groups; none if nothing tells the nodes apart
    carriers: tuple[Carrier, ...]


def split_by_iteration(failure: Failure) -> Split | None:
    """The old and the new part of a failing graph, as figures draw them.

    The repair looks for the best tensor to change. A figure names iterations, so its old part also
    has all that earlier iterations computed, such as `x = x - rate * x.grad` after their backward.
    """
    split, graph = split_failure(failure), failure.graph
    if split is None or split.freed_by is None or split.freed_by.site is not failure.call.site:
        return split
    old = graph.under(*split.old, *_made_earlier(graph, failure.call))
    # If the loss itself is old, the two parts are told apart by where the losses meet.
    if old == split.old or any(root.node in old for root in graph.roots):
        return split
    stale = graph.above(*(each.node.id for each in split.carriers))
    ranks = {each.names[:1]: rank for rank, each in enumerate(split.carriers)}
    carriers = sorted(
        crossings(graph, old, stale), key=lambda c: ranks.get(c.names[:1], len(ranks))
    )
    has_same_names = {each.names[:1] for each in carriers} == ranks.keys()
    return Split(
        frozenset(old), tuple(carriers) if has_same_names else split.carriers, split.freed_by
    )


def parts_by_age(failure: Failure) -> Parts:
    """The parts of a graph that fails with nothing freed, as it does with the in-place error.

    The node that raises may be new, or several iterations old, so the parts do not depend on it.
    """
    graph = failure.graph
    parts = _iterations(graph, failure.call) or _sharing(graph)
    if not parts:
        return Parts({}, {}, ())
    groups = {key: n for n, (_, nodes) in reversed([*enumerate(parts)]) for key in nodes}
    stale = set() if failure.raiser is None else graph.above(failure.raiser)
    carriers = tuple(each for each in crossings(graph, parts[-2][1], stale) if each.names)
    return Parts(groups, {n: label for n, (label, _) in enumerate(parts)}, carriers)


def _iterations(graph: Graph, call: Call) -> list[tuple[str, set[int]]]:
    """Oldest first: each label, with the nodes of its part and of all older parts."""
    ran = (node.used_by for node in graph.nodes if node.used_by)
    calls = {each.index: each for each in ran if each.site is call.site}
    parts: list[tuple[str, set[int]]] = []
    rest, turn, oldest = set(graph.by_id), call, call
    while turn.previous and not turn.nested and len(parts) < MAX_ITERATIONS:
        used = (n.id for n in graph.nodes if n.used_by and n.used_by.index <= turn.previous)
        older = graph.under(*used, *_made_earlier(graph, turn))
        # A node that was not recorded may be of any age.
        is_seen = all(graph.by_id[n].leaf or graph.by_id[n].place for n in rest - older)
        if not is_seen or all(graph.by_id[each].leaf for each in older):
            break
        parts.insert(0, (f"iteration {turn.repetition}", rest))
        rest, oldest = older, turn
        if turn.previous not in calls:
            break
        turn = calls[turn.previous]
    if not parts:
        return []
    return [(label_before(graph, rest, calls.get(oldest.previous), oldest), rest), *parts]


def _sharing(graph: Graph) -> list[tuple[str, set[int]]]:
    used = graph.under(*(node.id for node in graph.nodes if node.used_by and not node.leaf))
    return [(SHARED, used), (UNSHARED, set(graph.by_id))] if used else []


def label_before(graph: Graph, old: Iterable[int], earlier: Call | None, call: Call) -> str:
    """The heading of nodes that are older than `call`'s iteration. Some may be older than the loop."""
    if earlier and all(graph.by_id[n].leaf or graph.by_id[n].used_by is earlier for n in old):
        return f"used by iteration {earlier.repetition}"
    return f"made before iteration {call.repetition}"


def _made_earlier(graph: Graph, call: Call) -> list[int]:
    """What was made before this line's last backward, or after it until the loop came round."""
    made = [node for node in graph.nodes if node.place and not node.leaf]
    before = [n for n in made if n.made_after is not None and n.made_after < call.previous]
    since = [
        n for n in made if n.made_after is not None and call.previous <= n.made_after < call.index
    ]
    since.sort(key=lambda node: node.sequence)
    late = itertools.takewhile(lambda node: is_below(node.site, call.site), since)
    return [node.id for node in (*before, *late)]
