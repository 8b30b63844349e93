"""What the stepper says about each moment of a loop."""

from __future__ import annotations

from backward_twice.analysis.pictures.outline import leaf_behind
from backward_twice.model.graphs import Graph, Node
from backward_twice.model.runs import Event
from backward_twice.views import text
from backward_twice.views.graph.cards import held_bytes

Nodes = dict[int, Node]


def _drawn(nodes: Nodes) -> set[int]:
    return nodes.keys() - leaf_behind(Graph(tuple(nodes.values()), ())).keys()


def _counted(ids: set[int], nodes: Nodes) -> str:
    """Nodes are counted as the lab counts them, with the transposes that pictures leave out."""
    operations = {each for each in ids if not nodes[each].leaf}
    hidden = len(operations - _drawn(nodes))
    aside = f" ({text.count(hidden, 'transpose')} not drawn)" if hidden else ""
    return text.count(len(operations), "node") + aside


def _parts(leaves: list[Node], otherwise: str) -> str:
    """By the modules that hold them."""
    names = (each.name.rpartition(".")[0] or each.name for each in leaves if each.name)
    return text.listing((f"`{each}`" for each in names), 2) or otherwise


def _detached_names(before: Nodes, event: Event) -> list[str]:
    """Variables that have left a node which lives on, for a tensor with no graph."""
    return [
        name.path
        for node in before.values()
        if node.id in event.nodes and not node.leaf
        for name in node.live_names
        if name.path in event.graphless
    ]


def touched(before: Nodes, event: Event) -> frozenset[int]:
    """The nodes that this moment has made, run or changed."""

    def looks(node: Node) -> object:
        if node.leaf:
            return node.leaf.has_grad, node.leaf.version
        return [each.state for each in node.saved], node.live_names[:1]

    return event.ran | {
        key
        for key, node in event.nodes.items()
        if key not in before or looks(before[key]) != looks(node)
    }


def changes(before: Nodes, event: Event) -> list[str]:
    after = event.nodes
    said = []
    if _drawn(after) - before.keys():
        who = "The set-up has made" if event.kind == "setup" else "The forward pass adds"
        said.append(f"{who} {_counted(after.keys() - before.keys(), after)}.")
    both = [(before[key].leaf, after[key].leaf, after[key]) for key in after if key in before]
    leaves = [(old, new, node) for old, new, node in both if old and new]
    changed = [node for old, new, node in leaves if old.version != new.version]
    if event.failed:
        said.append("Backward raises, and the function catches the error.")
    elif event.kind == "backward":
        ran = after.keys() & event.ran
        is_freeing = any(after[each].is_freed for each in ran)
        whose = "its" if len(ran) == 1 else "their"
        effect = f"frees {whose} saved tensors" if is_freeing else "frees nothing"
        said.append(f"Backward runs {_counted(ran, after)} and {effect}.")
    elif event.kind == "step":
        said.append(f"The optimizer changes {_parts(changed, 'its parameters')} in place.")
    elif changed:
        said.append("This line changes a leaf in place.")
    if _changed(after) - _changed(before):
        said.append("A graph that is still held had saved one of them.")
    if cleared := [node for old, new, node in leaves if old.has_grad and not new.has_grad]:
        said.append(f"This clears the gradients of {_parts(cleared, 'some leaves')}.")
    if lost := _detached_names(before, event):
        names = text.listing(f"`{each}`" for each in lost)
        said.append(f"{names} no longer {'lead' if lost[1:] else 'leads'} into the older graph.")
    if _drawn(before) - after.keys():
        gone = _counted(before.keys() - after.keys(), before)
        said.append(f"Nothing refers to some older nodes now, so they are gone: {gone}.")
    return said


def _changed(nodes: Nodes) -> set[int]:
    return {key for key, node in nodes.items() if any(s.state == "changed" for s in node.saved)}


def holdings(event: Event) -> str:
    held = held_bytes(event.nodes.values(), event.nodes.values())
    return f"Saved tensors now hold {text.size(held)}."
