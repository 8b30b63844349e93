"""What each box of a picture says at one moment."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from backward_twice.analysis.pictures.outline import Box, owner_of, split_name
from backward_twice.model.graphs import Name, Node, Saved
from backward_twice.model.lines import SourceLine
from backward_twice.model.live import STAND_IN
from backward_twice.views import text
from backward_twice.views.display import file_label

MAX_ROWS = 4
MAX_NAME = 30
FROM_BEFORE = "graph from before the crash"
_STATE_WORDS = {"packed": "on demand"}
_PLAIN_WORDS = {
    "self": "input",
    "mat1": "input",
    "mat2": "matrix",
    "tensors": "saved",
    "result0": "result",
}


@dataclass(frozen=True)
class Moment:
    """The nodes that exist at one moment, and the marks on them."""

    nodes: Mapping[int, Node]
    raiser: int | None = None
    lit: frozenset[int] = frozenset()
    only_live_names: bool = False


@dataclass(frozen=True)
class Row:
    style: str
    text: str
    aside: str = ""


@dataclass(frozen=True)
class Card:
    style: str
    title: str
    aside: str = ""
    rows: tuple[Row, ...] = ()
    tooltip: str = ""


def line_label(place: SourceLine | None, viewpoint: SourceLine | None) -> str:
    """`viewpoint` is where the picture was asked for; a line elsewhere also names its function."""
    if place is None:
        return "line unknown"
    if viewpoint is None or place.file == viewpoint.file:
        return f"line {place.line}"
    where = file_label(place) if place.function.startswith("<") else place.function
    return f"{text.shorten(where, 14)}, line {place.line}"


def state_word(state: str) -> str:
    """What a figure calls the state of a saved tensor."""
    return _STATE_WORDS.get(state, state)


def _title(node: Node) -> str:
    return FROM_BEFORE if node.op == STAND_IN else node.op


def _is_result(saved: Saved) -> bool:
    """A node's own result is the graph's memory, also after a leaf was detached from it."""
    return saved.name.startswith("result")


def held_bytes(nodes: Iterable[Node], leaves: Iterable[Node]) -> int:
    """Memory that two nodes share counts once, and that of the leaves not at all."""
    own = {node.leaf.address for node in leaves if node.leaf} - {0}
    sizes: dict[object, int] = {}
    for node in nodes:
        for saved in node.saved:
            is_leafs = saved.is_parameter or (saved.address in own and not _is_result(saved))
            if saved.state in ("held", "changed") and not is_leafs:
                key = saved.address or (node.id, saved.name)
                sizes[key] = max(saved.nbytes, sizes.get(key, 0))
    return sum(sizes.values())


def _first_paths(names: Sequence[Name]) -> list[str]:
    """One name for each output."""
    return [*{name.output: name.path for name in reversed(names)}.values()]


def _earlier_names(nodes: Collection[Node]) -> dict[int, str]:
    """Names for the nodes whose variable now holds another. Namesakes are numbered, oldest first."""
    live = {name.path for node in nodes for name in node.live_names}
    namesakes: dict[str, list[int]] = defaultdict(list)
    for node in sorted(nodes, key=lambda each: each.sequence):
        if not (node.leaf or node.live_names) and live.intersection(_first_paths(node.names)):
            namesakes[node.names[0].path].append(node.id)
    found = {}
    for path, keys in namesakes.items():
        for number, key in enumerate(keys, 1):
            mark = f" #{number}" * (len(keys) > 1)
            found[key] = text.shorten(f"earlier {path}", MAX_NAME - len(mark)) + mark
    return found


class CardWriter:
    """Writes the cards of one moment, in the order of the forward pass."""

    def __init__(self, moment: Moment, viewpoint: SourceLine | None, tagged: set[int]) -> None:
        self.moment = moment
        self.viewpoint = viewpoint
        self.tagged = tagged  # nodes whose name stands in a box of its own
        self.leaves = {
            n.leaf.address: n for n in moment.nodes.values() if n.leaf and n.leaf.address
        }
        self.earlier_names = _earlier_names(moment.nodes.values())
        self.counted: set[int] = set()

    def card(self, box: Box) -> Card | None:
        if box.kind == "cut":
            return Card("cut", "cut here", rows=(Row("note", "older nodes were not read"),))
        nodes = [self.moment.nodes[each] for each in box.nodes if each in self.moment.nodes]
        if not nodes:
            return None
        if box.kind == "leaves":
            return self._leaves(nodes)
        if box.kind in ("root", "carrier"):
            unnamed = "unnamed" if box.kind == "root" else "name unknown"
            return Card(box.kind, text.shorten(box.label, MAX_NAME) or unnamed, tooltip=box.label)
        card = self._operation(nodes[0]) if box.kind == "operation" else self._fold(box, nodes)
        style, rows = card.style, card.rows
        if self.moment.raiser in box.nodes:
            style, rows = "op raiser", (*rows, Row("raises", "backward raises here"))
        elif self.moment.lit.intersection(box.nodes):
            style += " lit"
        return Card(style, card.title, card.aside, rows, card.tooltip)

    def _leaves(self, nodes: list[Node]) -> Card:
        owner = owner_of(nodes[0])
        leaves = [node.leaf for node in nodes if node.leaf]
        title = owner or nodes[0].name or "unnamed leaf"
        if len({owner_of(node) or node.id for node in nodes}) > 1:
            title, detail = _family_name(nodes), text.count(len(nodes), "leaf", "leaves")
        elif owner:
            detail = ", ".join(sorted((split_name(n.name)[1] for n in nodes), reverse=True))
        else:
            detail = text.shape(leaves[0].shape)
        states = {leaf.has_grad for leaf in leaves}
        grad = "partly set" if len(states) > 1 else "is set" if True in states else "is None"
        rows = (Row("plain", text.shorten(detail, 20)), Row("note", f".grad {grad}"))
        shapes = (f"{n.name or 'leaf'}: {text.shape(n.leaf.shape)}" for n in nodes if n.leaf)
        tooltip = text.shorten("; ".join(shapes), 400)
        return Card("leaves", text.shorten(title, 24), rows=rows, tooltip=tooltip)

    def _operation(self, node: Node) -> Card:
        rows = [self._saved_row(node, saved) for saved in node.saved]
        if len(rows) > MAX_ROWS:
            rows[MAX_ROWS - 1 :] = [Row("note", f"and {len(rows) - MAX_ROWS + 1} more")]
        place = node.place
        return Card(
            "op spent" if node.is_freed else "op",
            text.shorten(_title(node), MAX_NAME),
            line_label(place, self.viewpoint),
            (*rows, *self._name_rows(node)),
            place.source.strip() if place else "",
        )

    def _name_rows(self, node: Node) -> list[Row]:
        names = node.live_names or (() if self.moment.only_live_names else node.names)
        if not names or (node.id in self.tagged and not self.moment.only_live_names):
            return []
        own = text.shorten(", ".join(_first_paths(names)), MAX_NAME)
        return [Row("name", "→ " + self.earlier_names.get(node.id, own))]

    def _weight_of(self, node: Node) -> Node | None:
        """The leaf that is a matrix product's second factor, by the edges: a hook hides its memory."""
        # The first factor is saved only if the second needs a gradient, and so has the last edge.
        if not any(s.name in ("self", "mat1") and s.state != "freed" for s in node.saved):
            return None
        factor = self._last_input(node)
        if factor and factor.op == "T":
            factor = self._last_input(factor)
        return factor if factor and factor.leaf else None

    def _last_input(self, node: Node) -> Node | None:
        return self.moment.nodes.get(node.inputs[-1].node) if node.inputs else None

    def _saved_row(self, node: Node, saved: Saved) -> Row:
        label = re.sub(r"^\w+", lambda match: _PLAIN_WORDS.get(match[0], match[0]), saved.name)
        leaf = None if _is_result(saved) else self.leaves.get(saved.address)
        named = leaf or (self._weight_of(node) if saved.name == "mat2" else None)
        if named and named.name:
            label = split_name(named.name)[1]
        elif saved.is_parameter:
            label = "parameter"
        label = text.shorten(label, 16)
        if saved.shape is not None:
            label += f" {text.shape(saved.shape)}"
        if saved.state == "held":
            is_shared = leaf is not None or saved.is_parameter or saved.address in self.counted
            self.counted.add(saved.address or -1)
            return Row("held", label, "shared" if is_shared else text.size(saved.nbytes))
        return Row(saved.state, label, state_word(saved.state))

    def _fold(self, box: Box, nodes: list[Node]) -> Card:
        ops = [op for op, _ in Counter(map(_title, nodes)).most_common()]
        states = Counter(saved.state for node in nodes for saved in node.saved)
        fit = next((n for n in (3, 2) if len(", ".join(ops[:n])) <= 28), 1)
        rows = [Row("note", text.shorten(", ".join(ops[:fit]), 28) + (", …" if ops[fit:] else ""))]
        leaves = [self.moment.nodes[each] for each in box.leaves if each in self.moment.nodes]
        if leaves:
            rows.append(Row("leaf", text.shorten(_family_name(leaves), MAX_NAME)))
        for state, number in sorted(states.items()):
            held = text.size(held_bytes(nodes, self.leaves.values()))
            rows.append(
                Row(
                    state,
                    text.count(number, "tensor"),
                    held if state == "held" else state_word(state),
                )
            )
        lines = list(dict.fromkeys(node.place for node in nodes))
        title = text.count(len(nodes), "node")
        if box.repeats > 1 and len(nodes) == len(box.nodes):
            title = f"{box.repeats:,} repeats of {text.count(len(nodes) // box.repeats, 'node')}"
        elif box.modules and len(nodes) == len(box.nodes):
            title = text.count(box.modules, "module")
        aside = line_label(lines[0], self.viewpoint) + (" …" if lines[1:] else "")
        style = "op fold spent" if states["freed"] else "op fold"
        return Card(style, title, aside, (*rows, *self._name_rows(nodes[-1])), ", ".join(ops))


def _family_name(leaves: list[Node]) -> str:
    """`model.layers[0…11]` for the parameters of twelve layers."""
    names = [leaf.name or "" for leaf in leaves]
    steps = [re.findall(r"\[[^]]*\]|\.?[^.[]+", name) for name in names]
    shared = os.path.commonprefix(steps)
    following = [each[len(shared)] for each in steps if len(each) > len(shared)]
    path = "".join(shared)
    if len(following) == len(names) and all(re.fullmatch(r"\[\d+\]", s) for s in following):
        numbers = [int(step[1:-1]) for step in following]
        path += f"[{min(numbers)}…{max(numbers)}]"
    return path or text.count(len(leaves), "leaf", "leaves")
