"""Notices graphs that outlive their backward call, iteration after iteration."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from backward_twice.capture.data import Call, Graph, Reuse, Site
from backward_twice.capture.evidence import Symptom
from backward_twice.capture.names import Named
from backward_twice.capture.snapshot import node_of
from backward_twice.capture.stamps import stamp_of
from backward_twice.capture.walk import walk

ITERATIONS = 6  # this many spent iterations behind one name are no accident
LAST_TURN = 256
MAX_DEPTH = 1_000


def _most_turns(calls: Iterable[Call | None]) -> int:
    turns: dict[Site, set[int]] = defaultdict(set)
    for call in calls:
        if call is not None:
            turns[call.site].add(call.index)
    return max(map(len, turns.values()), default=0)


def growing_chain(node: Any, reuse: Reuse) -> Symptom | None:
    """A value that goes on computing with the losses or outputs of finished iterations."""
    turns = _most_turns(stamp_of(each).freed_by for each in walk([node], MAX_DEPTH).edges)
    if turns < ITERATIONS:
        return None
    names = tuple(name.path for name in reuse.names)
    return Symptom("chain", names, stamp_of(node).site, reuse.site, turns)


def growing_list(named: Sequence[Named], call: Call) -> Symptom | None:
    members: dict[str, list[Any]] = defaultdict(list)
    for path, tensor in named:
        if (container := re.sub(r"\[\d+\]", "[…]", path)) != path and (node := node_of(tensor)):
            members[container].append(node)
    for container, nodes in members.items():
        if len(nodes) >= ITERATIONS:
            below = walk(nodes, 4).edges
            turns = _most_turns(stamp_of(each).freed_by for each in below)
            if turns >= ITERATIONS:
                name = container.partition("[…]")[0]
                return Symptom("list", (name,), stamp_of(nodes[-1]).site, call.site, turns)
    return None


def growing_backward(graph: Graph, call: Call) -> Symptom | None:
    """A retaining backward that runs through all its earlier iterations again."""
    earlier = [node for node in graph.nodes if node.used_by and node.used_by.site is call.site]
    turns = _most_turns(
        node.used_by for node in earlier if node.born and node.born >= call.index - 64
    )
    carriers = [node for node in earlier if node.reuse]
    if call.kind != "backward" or turns < ITERATIONS or not carriers or not carriers[-1].reuse:
        return None
    reuse = carriers[-1].reuse
    names = tuple(name.path for name in reuse.names)
    return Symptom("retained", names, carriers[-1].site, reuse.site, turns)
