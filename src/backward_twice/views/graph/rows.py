"""A graph as a list, with one row for each node and the edges in the margin.

It is narrow and low, so it can stand beside code, and it fits a phone whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from backward_twice.analysis.carriers import Carrier
from backward_twice.analysis.pictures.outline import Box, Outline, outline
from backward_twice.model.graphs import Graph, Node
from backward_twice.model.lines import Source
from backward_twice.views import text
from backward_twice.views.graph.cards import Card, CardWriter, Moment, held_bytes, state_word
from backward_twice.views.graph.scene import MARKS

ROW, DOT_X, LANE, MAX_LANES = 21, 36, 8, 4
MAX_ROWS = 22
FOLDINGS = (None, 6, 4, 2, 1)  # boxes for each part of the graph, tried in turn until it fits
LEGEND = (
    '<p class="bt-legend"><span class="bt-key-held">● saved tensors are held</span> '
    '<span class="bt-key-plain">○ they are freed</span> '
    '<span class="bt-key-plain">◆ changed after they were saved</span> '
    '<span class="bt-key-plain">◐ on demand, from a hook</span> '
    '<span class="bt-key-leaves">■ a leaf or parameter, at each use</span> '
    '<span class="bt-key-plain">→ the variable that holds the result</span><br>'
    "Each row is a node, named after its operation: Addmm and Mm are linear layers. "
    "Arrows follow the forward pass, and backward runs against them.</p>"
)


@dataclass(frozen=True)
class RowGraph:
    moment: Moment
    source: Source | None = None  # the code that stands beside it: no other line is cited
    groups: Mapping[int, int] = field(default_factory=dict)  # of the nodes, oldest first
    labels: Mapping[int, str] = field(default_factory=dict)  # of the groups
    carriers: Sequence[Carrier] = ()

    def html(self) -> str:
        shape, order = self._fitted()
        if not order:
            return (
                '<p class="bt-no-graph">No graph exists now, because no tensor refers to one.</p>'
            )
        writer = CardWriter(self.moment, None, set())
        cards = [writer.card(box) for box in shape.boxes]
        rows: list[str] = []
        position: dict[int, int] = {}
        group = None
        for index in order:
            box, card = shape.boxes[index], cards[index]
            if box.group is not None and box.group in self.labels and box.group != group:
                group = box.group
                rows.append(self._heading(box.group))
            if card:
                position[index] = len(rows)
                rows += self._rows(box, card)
        edges = _edges(shape, position, len(rows))
        return '<div class="bt-rows">\n' + "\n".join([*edges, *rows]) + "\n</div>"

    def _fitted(self) -> tuple[Outline, list[int]]:
        graph = Graph(tuple(self.moment.nodes.values()), ())
        keep = [] if self.moment.raiser is None else [self.moment.raiser]
        for per_part in FOLDINGS:
            shape = outline(
                graph, groups=self.groups, carriers=self.carriers, keep=keep, per_part=per_part
            )
            parts = {box.group for box in shape.boxes} & self.labels.keys()
            if len(shape.boxes) + len(parts) + len(keep) <= MAX_ROWS:
                break
        return shape, _reading_order(shape)

    def _heading(self, group: int) -> str:
        nodes = self.moment.nodes
        own = [node for node in nodes.values() if self.groups.get(node.id) == group]
        held = text.size(held_bytes(own, nodes.values()))
        label = text.escape(self.labels[group])
        return f'<div class="bt-row bt-part"><b>{label}</b><small>holds {held}</small></div>'

    def _rows(self, box: Box, card: Card) -> list[str]:
        nodes = [self.moment.nodes[each] for each in box.nodes]
        styles = card.style.split()
        if self.moment.lit.intersection(box.nodes):
            styles = [*dict.fromkeys([*styles, "lit"])]
        is_repeated = box.repeats > 1 and box.kind == "fold"
        title = f"{box.repeats:,} × ({card.rows[0].text})" if is_repeated else card.title
        parts = [f"<b>{text.escape(title)}</b>"]
        if box.kind == "carrier":
            parts.append("<span>carries the old graph</span>")
        elif box.kind == "leaves":
            parts.append(f'<span class="bt-end">{card.rows[-1].text}</span>')
        else:
            named = (row.text for row in card.rows if row.style == "name")
            parts += [f'<span class="bt-name">{text.escape(each)}</span>' for each in named]
            parts.append(f'<span class="bt-end">{_saved(card)}</span>')
            parts.append(f"<small>{self._line(nodes)}</small>")
        classes = " ".join(f"bt-{each}" for each in styles)
        rows = [
            f'<div class="bt-row {classes}" title="{text.escape(card.title)}">{"".join(parts)}</div>'
        ]
        if "raiser" in styles:
            rows.append('<div class="bt-row bt-raises"><b>↑ backward raises here</b></div>')
        return rows

    def _line(self, nodes: list[Node]) -> str:
        lines = sorted(
            {n for node in nodes if self.source and (n := self.source.line_of(node.site))}
        )
        return f"line {lines[0]}{'…' * (len(lines) > 1)}" if lines else ""


def _saved(card: Card) -> str:
    """The state of the saved tensors, and where there is room their names."""
    chips = []
    for state, mark in MARKS.items():
        rows = [row for row in card.rows if row.style == state]
        names = (row.text if "fold" in card.style else row.text.split()[0] for row in rows)
        if rows:
            style = "bt-which" * (state != "changed")  # a narrow page hides those names
            which = f'<span class="{style}">: {text.escape(", ".join(names))}</span>'
            chips.append(f'<span class="bt-{state}">{mark} {state_word(state)}{which}</span>')
    return "".join(chips)


def _reading_order(shape: Outline) -> list[int]:
    """A leaf stands just before its first use, and a carrier at the end of the part it leaves.

    A carrier that stays in one part follows the node that made it.
    """
    boxes = shape.boxes
    operations = [index for index, box in enumerate(boxes) if box.kind in ("operation", "fold")]
    last_of = {boxes[index].group: index for index in operations}
    places = {index: (index, 0) for index in operations}
    for tail, head in sorted(shape.arrows, reverse=True):
        if boxes[tail].kind == "leaves":
            places[tail] = (head, -1)
        elif boxes[head].kind == "carrier":
            end = last_of[boxes[tail].group]
            is_used_in_it = any(start == head and user <= end for start, user in shape.arrows)
            places[head] = (tail if is_used_in_it else end, 1)
    return sorted(places, key=places.__getitem__)


def _edges(shape: Outline, position: Mapping[int, int], count: int) -> list[str]:
    def y(row: int) -> float:
        return ROW * (row + 0.5)

    rows = sorted(position.values())
    following = dict(itertools.pairwise(rows))
    arrows = [(t, h) for t, h in shape.arrows if t in position and h in position]
    lanes: list[list[tuple[int, int, int]]] = [[] for _ in range(MAX_LANES)]
    parts = []
    for tail, head in sorted(arrows, key=lambda each: abs(position[each[1]] - position[each[0]])):
        start, end = position[tail], position[head]
        if following.get(start) == end:
            path = f"M{DOT_X} {y(start) + 4}V{y(end) - 8}"
            tip = f"M{DOT_X} {y(end) - 4}l-3 -6h6z"
        else:
            x = DOT_X - 3 - LANE * (1 + _take_lane(lanes, tail, start, end))
            down = 6 if end > start else -6
            path = (
                f"M{DOT_X - 4} {y(start) + 2}H{x + 5}q-5 0 -5 {down}"
                f"V{y(end) - down}q0 {down} 5 {down}H{DOT_X - 8}"
            )
            tip = f"M{DOT_X - 4} {y(end)}l-6 -3v6z"
        carries = "carrier" in (shape.boxes[tail].kind, shape.boxes[head].kind)
        style = "bt-arrow bt-carries" if carries else "bt-arrow"
        parts.append(f'<g class="{style}"><path d="{path}"/><path class="bt-tip" d="{tip}"/></g>')
    for index, row in position.items():
        radius = 0 if shape.boxes[index].kind == "leaves" else 4
        box = f'x="{DOT_X - 3.5}" y="{y(row) - 3.5}" width="7" height="7" rx="{radius}"'
        parts.append(f'<rect class="bt-{shape.boxes[index].kind}" {box}/>')
    return [
        f'<svg aria-hidden="true" width="{DOT_X + 6}" height="{ROW * count}">',
        *parts,
        "</svg>",
    ]


def _take_lane(lanes: list[list[tuple[int, int, int]]], tail: int, start: int, end: int) -> int:
    """The innermost lane that is free between two rows. Edges from one node share a lane."""
    for number, taken in enumerate(lanes):
        if all(other == tail or stop < start or end < first for other, first, stop in taken):
            taken.append((tail, start, end))
            return number
    return len(lanes) - 1
