"""Draws the moments of one graph as SVG, on a single layout so that nodes stay in place."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from backward_twice.analysis.pictures.outline import Outline
from backward_twice.model.lines import SourceLine
from backward_twice.views import text
from backward_twice.views.graph.cards import Card, CardWriter, Moment, Row
from backward_twice.views.graph.fitting import fitted
from backward_twice.views.graph.layout import Layout, Point, lay_out

# Rows are set in a monospaced font, so that their width is known without measuring.
CHAR, TITLE_CHAR, ASIDE_CHAR = 6.7, 7.6, 5.6
ROW, TITLE, PAD, MARGIN = 17, 22, 7, 3
MARKS = {"held": "●", "changed": "◆", "packed": "◐", "freed": "○", "unknown": "?"}


@dataclass
class Scene:
    outline: Outline
    moments: Sequence[Moment]
    viewpoint: SourceLine | None = None
    labels: Mapping[int, str] = field(default_factory=dict)  # of the groups that get a frame
    shaded: frozenset[int] = frozenset()

    @cached_property
    def cards(self) -> list[list[Card | None]]:
        """For each moment, the card of each box, or None where the box does not exist."""
        boxes = self.outline.boxes
        tagged = {box.nodes[0] for box in boxes if box.kind in ("root", "carrier")}
        writers = (CardWriter(moment, self.viewpoint, tagged) for moment in self.moments)
        cards = [[writer.card(box) for box in boxes] for writer in writers]
        for shown in cards:
            heads = {tail for tail, head in self.outline.arrows if shown[head]}
            for index, box in enumerate(boxes):
                if box.kind in ("carrier", "leaves", "cut") and index not in heads:
                    shown[index] = None
        return cards

    @cached_property
    def _sizes(self) -> list[Point]:
        sizes = []
        for versions in zip(*self.cards, strict=True):
            measured = [_measure(card) for card in versions if card] or [(1, 1)]
            sizes.append((max(w for w, _ in measured), max(h for _, h in measured)))
        return sizes

    @cached_property
    def _layout(self) -> Layout:
        widths = {group: text.columns(label) * 6.2 for group, label in self.labels.items()}
        return lay_out(self.outline, self._sizes, widths)

    @property
    def size(self) -> Point:
        return round(self._layout.width + 2 * MARGIN), round(self._layout.height + 2 * MARGIN)

    @property
    def cited(self) -> list[SourceLine]:
        """The lines that the boxes refer to."""
        firsts = (box.nodes[0] for box in self.outline.boxes if box.kind in ("operation", "fold"))
        nodes = self.moments[0].nodes
        return [place for each in firsts if (place := nodes[each].place)]

    def describe(self, moment: int) -> str:
        """The text alternative: the boxes in the order of the forward pass."""
        parts = []
        for box, card in zip(self.outline.boxes, self.cards[moment], strict=True):
            if card:
                kind = {"carrier": "carried by ", "root": "ends in "}.get(box.kind, "")
                rows = ", ".join(_row_in_words(row) for row in card.rows)
                parts.append(f"{kind}{card.title}" + (f" ({rows})" if rows else ""))
        return "; ".join(parts) or "No graph exists"

    def shapes(self, moment: int) -> str:
        """One element on each line: widgets store a line that frames share only once."""
        layout, cards, boxes = self._layout, self.cards[moment], self.outline.boxes
        present = {box.group for box, card in zip(boxes, cards, strict=True) if card}
        lines = [self._frame(group) for group in layout.frames if group in present]
        for (tail, head), points in layout.arrows.items():
            if cards[tail] and cards[head]:
                carries = "carrier" in (boxes[tail].kind, boxes[head].kind)
                lines.append(_arrow(points, "arrow carries" if carries else "arrow"))
        for index, card in enumerate(cards):
            if card:
                lines.append(_card(card, layout.centres[index], self._sizes[index]))
        return "\n".join(lines)

    def svg(self, moment: int) -> str:
        width, height = self.size
        return (
            f'<svg class="bt-graph" role="img" aria-label="{text.escape(self.describe(moment))}"\n'
            f' viewBox="{-MARGIN} {-MARGIN} {width} {height}" width="{width}" height="{height}"'
            f" {fitted(width, self._raiser_span(moment))}>\n{self.shapes(moment)}\n</svg>"
        )

    def _raiser_span(self, moment: int) -> tuple[float, float] | None:
        for index, card in enumerate(self.cards[moment]):
            if card and "raiser" in card.style:
                middle, half = self._layout.centres[index][0] + MARGIN, self._sizes[index][0] / 2
                return middle - half, middle + half
        return None

    def _frame(self, group: int) -> str:
        left, top, right, bottom = self._layout.frames[group]
        y = bottom - 9 if group in self._layout.labelled_below else top + 16
        return (
            f'<g class="bt-part{" bt-old" if group in self.shaded else ""}">'
            f'<rect x="{left:.0f}" y="{top:.0f}" width="{right - left:.0f}"'
            f' height="{bottom - top:.0f}" rx="9"/>'
            f'<text x="{left + 9:.0f}" y="{y:.0f}">{text.escape(self.labels[group])}</text></g>'
        )


def _row_in_words(row: Row) -> str:
    state = "held, " if row.style == "held" else ""
    return f"{row.text} {state}{row.aside}".strip().replace("→", "named")


def _classes(style: str) -> str:
    return " ".join(f"bt-{each}" for each in style.split())


def _measure(card: Card) -> Point:
    aside = ASIDE_CHAR * text.columns(card.aside) + 10 if card.aside else 0
    widths = [TITLE_CHAR * text.columns(text.printable(card.title)) + aside]
    for row in card.rows:
        extra = (2 if row.style in MARKS else 0) + (len(row.aside) + 1 if row.aside else 0)
        widths.append(CHAR * (text.columns(text.printable(row.text)) + extra))
    height = TITLE + ROW * len(card.rows) + (4 if card.rows else 2)
    return max(math.ceil(max(widths)) + 2 * PAD, 52), height


def _card(card: Card, centre: Point, size: Point) -> str:
    width, height = size
    is_tag = card.style in ("root", "carrier")
    parts = [
        f'<g class="{_classes(card.style)}" transform="translate('
        f'{centre[0] - width / 2:.0f} {centre[1] - height / 2:.0f})">',
        f"<title>{text.escape(card.tooltip)}</title>" if card.tooltip else "",
        f'<rect class="bt-box" width="{width}" height="{height}" rx="{12 if is_tag else 5}"/>',
        f'<text class="bt-title" x="{width // 2 if is_tag else PAD}" y="16">',
        f"{text.escape(card.title)}</text>",
    ]
    if card.aside:
        parts.append(
            f'<text class="bt-line" x="{width - PAD}" y="16">{text.escape(card.aside)}</text>'
        )
    for number, row in enumerate(card.rows):
        parts.append(_row(row, TITLE + ROW * number, width))
    return "".join(parts) + "</g>"


def _row(row: Row, top: float, width: float) -> str:
    has_band = row.style in ("held", "changed", "raises", "leaf")
    band = (
        f'<rect x="3" y="{top}" width="{width - 6}" height="{ROW - 1}" rx="2"/>' if has_band else ""
    )
    mark = f"{MARKS[row.style]} " if row.style in MARKS else ""
    label = f'<text x="{PAD}" y="{top + 12}">{mark}<tspan>{text.escape(row.text)}</tspan></text>'
    if row.aside:
        label += f'<text class="bt-end" x="{width - PAD}" y="{top + 12}">{row.aside}</text>'
    return f'<g class="bt-{row.style}">{band}{label}</g>'


def _arrow(points: tuple[Point, ...], style: str) -> str:
    *curve, tip = points
    (x, y), (dx, dy) = curve[-1], (tip[0] - curve[-1][0], tip[1] - curve[-1][1])
    head = [tip, (x - dy * 0.55, y + dx * 0.55), (x + dy * 0.55, y - dx * 0.55)]
    start, *rest = (f"{px:.0f},{py:.0f}" for px, py in curve)
    corners = " ".join(f"{px:.1f},{py:.1f}" for px, py in head)
    return (
        f'<g class="{_classes(style)}"><path d="M{start}C{" ".join(rest)}"/>'
        f'<polygon points="{corners}"/></g>'
    )
