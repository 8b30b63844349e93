"""Takes the graphs that a crash has spent off the tensors that still exist.

The tensors are changed in place, which reaches every list, closure and data set that holds one.
To detach them all would silently stop whatever trained through one. So a tensor that the fix does
not cut gets a *stand-in*: one node that leads to the same leaves. The first turn of a loop may pass
it, which is all that a state needs. After that it raises the error again, and now on record.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.frames import names
from backward_twice.capture.graph.deep_graphs import add_relays
from backward_twice.capture.graph.saved import may_save, read_saved
from backward_twice.capture.graph.snapshot import inputs_first, node_of, operation_name
from backward_twice.capture.graph.stamps import KEY, stamp_of
from backward_twice.capture.graph.walk import Walk, is_leaf, walk
from backward_twice.capture.recording.recorder import Clock
from backward_twice.model.evidence import SECOND_TIME
from backward_twice.model.lines import CallStack
from backward_twice.model.live import STAND_IN, Operation


@dataclass
class Permit:
    """Shared by the stand-ins of one clearing."""

    is_open: bool = True


class EarlierGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.save_for_backward(torch.zeros((), device="cpu"))
        ctx.zeros = [each.new_zeros(()).expand(each.shape) for each in sources]
        return tensor

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.is_refused or not ctx.permit.is_open:
            raise RuntimeError(
                f"{SECOND_TIME}. The graph of `{ctx.path}` is from before the crash."
            )
        ctx.saved_tensors  # noqa: B018  It raises once a backward has freed them.
        return None, *ctx.zeros


def is_stand_in(node: Any) -> bool:
    return operation_name(node) == STAND_IN


def _existing(kind: type[Any]) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def undo_unfinished_step(unfinished: Collection[int], trainable: Collection[int]) -> None:
    """The crash may have left part of a gradient, or a model that was frozen for one loss."""
    with torch_internals.unobserved():
        for each in _existing(torch.Tensor):
            if id(each) in unfinished and each.is_leaf:
                each.grad = None
            if id(each) in trainable and isinstance(each, torch.nn.Parameter):
                each.requires_grad_()
        # It calls backward in the middle of its step, and cannot go on from half of a first one.
        for optimizer in _existing(torch.optim.LBFGS):
            if any("prev_flat_grad" not in each for each in optimizer.state.values()):
                optimizer.state.clear()


def clear(
    variables: Mapping[str, Any],
    cut: Collection[Operation],
    locate: Callable[[str], CallStack | None],
) -> tuple[Permit, list[str]]:
    """Returns the names of the changed tensors too. `locate` finds the line of an unrecorded one."""
    permit, changed = Permit(), list[torch.Tensor]()
    with torch_internals.unobserved(), torch.enable_grad():
        named = names.tensors_among(names.search(names.visible(variables.items()), set()))
        paths = {id(each): path for path, each in reversed(named)}
        tensors = _existing(torch.Tensor)
        graphs = [each for each in tensors if node_of(each) is not None]
        # A walk has a limit, and a long list of logged results must not use it up.
        first = [
            each for each in graphs if paths.get(id(each), "[")[-1] != "]" and id(each) in paths
        ]
        spent, edges = set[Any](), dict[Any, Any]()
        for group in (first, graphs):
            found = walk(map(node_of, group))
            add_relays(found)
            edges |= found.edges
            _add_spent(found, cut, spent)
        held = {(node, t.output_nr): t for t in graphs if (node := node_of(t)) in spent}
        changed = [
            each
            for each in graphs
            if node_of(each) in spent and not (each.retains_grad and each._is_view())
        ]
        changed.sort(key=lambda each: torch_internals.sequence_of(node_of(each)))
        plans = [(t, stamp_of(node_of(t)).site, _sources(t, edges, held, cut)) for t in changed]
        retaining = {id(each) for each in changed if each.retains_grad}
        for each in changed:
            torch_internals.drop_graph(each)
        for each, site, sources in plans:
            path = paths.get(id(each), "a tensor")
            if sources := [source for source in sources if source.requires_grad]:
                node = EarlierGraph.apply(each, *sources).grad_fn
                node.permit, node.path, node.is_refused = permit, path, False
                stamp = stamp_of(node)
                stamp.site, stamp.made_after = site or locate(path), Clock.now
                if id(each) in retaining:
                    each.retain_grad()
    return permit, [paths[id(each)] for each in changed if id(each) in paths]


def _is_cut(node: Any, cut: Collection[Operation]) -> bool:
    site = stamp_of(node).site if cut else None
    return site is not None and (site.stack, operation_name(node)) in cut


def _add_spent(found: Walk, cut: Collection[Operation], spent: set[Any]) -> None:
    for node in inputs_first(found):
        if any(child in spent for child, _ in found.edges[node]) or _is_cut(node, cut):
            spent.add(node)
        elif may_save(node) and node not in spent:
            states = {each.state for each in read_saved(node, None)}
            was_freed = "unknown" in states and KEY in node.metadata and stamp_of(node).freed_by
            if states & {"freed", "changed"} or was_freed or is_stand_in(node):
                spent.add(node)


def _sources(
    tensor: torch.Tensor,
    edges: Mapping[Any, Iterable[tuple[Any, int]]],
    held: Mapping[tuple[Any, int], torch.Tensor],
    cut: Collection[Operation],
) -> list[torch.Tensor]:
    """The leaves and the other spent tensors that it was computed from, apart from what is cut."""
    pending, found = [node_of(tensor)], dict[int, torch.Tensor]()
    seen = set(pending)
    while pending:
        node = pending.pop()
        for edge in () if _is_cut(node, cut) else edges.get(node, ()):
            child = edge[0]
            source = child.variable if is_leaf(child) else held.get(edge)
            if source is not None:
                found[id(source)] = source
            elif child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
    return list(found.values())
