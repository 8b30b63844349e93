"""Says which nodes of a failing graph the running iteration made. Every figure asks here."""

from __future__ import annotations

import itertools

from backward_twice.analysis.carriers import Split, crossings, split_failure
from backward_twice.model.graphs import Call, Failure, Graph
from backward_twice.model.lines import CallStack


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


def _made_earlier(graph: Graph, call: Call) -> list[int]:
    """What was made before this line's last backward, or after it until the loop came round."""
    made = [node for node in graph.nodes if node.place and not node.leaf]
    before = [n for n in made if n.made_after is not None and n.made_after < call.previous]
    since = [n for n in made if n.made_after is not None and n.made_after >= call.previous]
    since.sort(key=lambda node: node.sequence)
    late = itertools.takewhile(lambda node: _stands_below(node.site, call.site), since)
    return [node.id for node in (*before, *late)]


def _stands_below(site: CallStack | None, call: CallStack) -> bool:
    """Is this a later line than the call's, in the function where their stacks part?"""
    for here, there in zip((site.stack if site else ())[::-1], call.stack[::-1], strict=False):
        if here != there:
            is_same_function = (here.file, here.function) == (there.file, there.function)
            return is_same_function and here.line > there.line
    return False
