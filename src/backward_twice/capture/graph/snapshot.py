"""Copies a live graph into plain data."""

from __future__ import annotations

import contextlib
import functools
import gc
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.frames.names import Named
from backward_twice.capture.graph.deep_graphs import add_relays
from backward_twice.capture.graph.saved import address_of, read_saved, shape_of
from backward_twice.capture.graph.stamps import stamp_of
from backward_twice.capture.graph.walk import Walk, is_leaf, root_edges, walk
from backward_twice.model.graphs import Edge, Graph, Leaf, Name, Node

MAX_NAMES = 4


def operation_name(node: Any) -> str:
    """`TanhBackward0` is the backward of `Tanh`."""
    return _without_suffix(type(node).__name__)


@functools.lru_cache(maxsize=1024)
def _without_suffix(name: str) -> str:
    return re.sub(r"Backward\d*$", "", name)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A copy is many objects and no cycle. Unpaused, it sets off scans of the whole program."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def read_graph(outputs: Iterable[Any], named: Sequence[Named] = ()) -> Graph:
    """The graph behind some tensors, with what was recorded about its nodes."""
    with torch_internals.unobserved():
        roots = root_edges(outputs)
        found = walk(node for node, _ in roots)
        add_relays(found)
        return copy_walk(found, roots, named)


@collector_paused()
def copy_walk(found: Walk, roots: Sequence[tuple[Any, int]], named: Sequence[Named]) -> Graph:
    names = _names_by_node(found, named)
    ids = {node: stamp_of(node).id for node in found.edges}
    nodes, cut = [], set()
    for node in inputs_first(found):
        following = [(child, output) for child, output in found.edges[node] if child is not None]
        inputs = tuple(Edge(ids[child], output) for child, output in following if child in ids)
        if len(inputs) < len(following):
            cut.add(ids[node])
        nodes.append(copy_node(node, inputs, tuple(names.get(node, ()))))
    edges = tuple(Edge(ids[node], output) for node, output in roots if node in ids)
    return Graph(tuple(nodes), edges, frozenset(cut))


def copy_node(node: Any, inputs: tuple[Edge, ...], live_names: tuple[Name, ...]) -> Node:
    stamp = stamp_of(node)
    saved = read_saved(node, stamp.saved)
    if stamp.saved is None and not any(each.state == "freed" for each in saved):
        stamp.saved = saved
    stamp.names = stamp.names or live_names
    return Node(
        id=stamp.id,
        op=operation_name(node),
        sequence=torch_internals.sequence_of(node),
        inputs=inputs,
        saved=saved,
        leaf=copy_leaf(node.variable) if is_leaf(node) else None,
        site=stamp.site,
        made_after=stamp.made_after,
        names=stamp.names,
        live_names=live_names,
        reuse=stamp.reuse,
        used_by=stamp.used_by,
        freed_by=stamp.freed_by,
        is_scalar=torch_internals.gives_one_number(node),
    )


def copy_leaf(tensor: torch.Tensor) -> Leaf:
    return Leaf(
        key=id(tensor),
        shape=shape_of(tensor),
        has_grad=tensor.is_leaf and tensor.grad is not None,
        is_parameter=issubclass(type(tensor), torch.nn.Parameter),
        version=torch_internals.version_of(tensor),
        address=address_of(tensor),
    )


def node_of(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view made under no_grad, whose base was then edited
        return None


def has_graph(tensor: torch.Tensor) -> bool:
    """Unlike `node_of`, this does not touch the node: see `walk.MAX_DEPTH`."""
    try:
        return not tensor.is_leaf
    except RuntimeError:
        return False


def _names_by_node(found: Walk, named: Sequence[Named]) -> Mapping[Any, list[Name]]:
    leaves = {id(node.variable): node for node in found.edges if is_leaf(node)}
    names: dict[Any, list[Name]] = {}
    for path, tensor in named:
        node = leaves.get(id(tensor)) or node_of(tensor)
        if node in found.edges:
            known = names.setdefault(node, [])
            name = Name(tensor.output_nr, path)
            if name not in known and sum(n.output == name.output for n in known) < MAX_NAMES:
                known.append(name)
    return names


def inputs_first(found: Walk) -> list[Any]:
    """The order of creation, except where sequence numbers from two threads contradict it."""
    order: list[Any] = []
    entered: set[Any] = set()
    for start in sorted(found.edges, key=torch_internals.sequence_of):
        pending = [(start, False)]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                order.append(node)
            elif node not in entered and node in found.edges:
                entered.add(node)
                pending.append((node, True))
                pending += [(child, False) for child, _ in reversed(found.edges[node])]
    return order


def names_of_leaves(node: Any, named: Sequence[Named]) -> tuple[str, ...]:
    """Of the nearest leaves under a node."""
    leaves = {id(each.variable) for each in walk([node], 12).edges if is_leaf(each)}
    return tuple(path for path, tensor in named if id(tensor) in leaves)
