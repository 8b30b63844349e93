"""A picture: captioned panels with a legend, as HTML or as one SVG file."""

from __future__ import annotations

import itertools
import os
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from backward_twice.model.lines import SourceLine
from backward_twice.views import text
from backward_twice.views.display import Shown
from backward_twice.views.graph.layout import MissingToolError
from backward_twice.views.graph.scene import MARKS, Scene
from backward_twice.views.graph.torchviz_view import on_one_layout, svg_of
from backward_twice.views.html.listing import by_file, cited_lines

DIRECTION = "Arrows follow the forward pass; backward runs against them."
_SWITCH = (
    '<form class="bt-views" autocomplete="off"><fieldset><legend>Drawn by</legend>'
    '<label><input type="radio" name="view" value="torchviz" checked> torchviz</label>'
    '<label><input type="radio" name="view" value="compact"> this book, with fewer boxes</label>'
    "</fieldset></form>"
)
_TORCHVIZ_LEGEND = (
    '<p class="bt-legend"><span>Grey boxes are nodes, blue ones are leaves, and green is where '
    "backward starts. Orange boxes are saved tensors. torchviz cannot show that one is freed, so "
    "we have added that mark. {}</span></p>"
)
_ON_DEMAND = (
    "A tensor that is saved “on demand” is computed again or fetched when backward needs it, "
    "as in checkpointing."
)
_MEANINGS = {
    "held": "held for backward",
    "freed": "freed",
    "changed": "changed in place",
    "packed": "on demand",
    "unknown": "cannot be read",
}


@dataclass(frozen=True)
class Panel:
    title: str
    caption: str
    scene: Scene
    moment: int = 0
    dot: Any = None  # torchviz's graph of the same moment


def scrolling(content: str, label: str) -> str:
    """A wide picture scrolls, also by keyboard, instead of shrinking to dust."""
    attributes = f'class="bt-scroll" tabindex="0" role="group" aria-label="{text.escape(label)}"'
    return f"<div {attributes}>\n{content}\n</div>"


def _legend_items(scenes: Iterable[Scene]) -> list[tuple[str, str]]:
    cards = [card for scene in scenes for cards in scene.cards for card in cards if card]
    rows = [row for card in cards for row in card.rows]
    used = {row.style for row in rows} | {word for card in cards for word in card.style.split()}
    items = [(key, f"{MARKS[key]} {meaning}") for key, meaning in _MEANINGS.items() if key in used]
    if used & {"leaves", "leaf"}:
        items.append(("leaves", "parameter or other leaf"))
    if "carrier" in used:
        items.append(("carrier", "carries the old graph"))
    if "packed" in used:
        items.append(("", _ON_DEMAND))
    if any(row.aside == "shared" for row in rows):
        items.append(("plain", "shared: it uses the memory of another tensor."))
    return items


def legend(scenes: Iterable[Scene]) -> str:
    keys = (
        f'<span class="bt-key-{key}">{label}</span> ' if key else f"<span>{label}</span> "
        for key, label in _legend_items(scenes)
    )
    return f'<p class="bt-legend">{"".join(keys)}<span>{DIRECTION}</span></p>'


class Picture(Shown):
    """An autograd graph in one or more states. A notebook shows it; elsewhere, `save` it."""

    def __init__(
        self, panels: Sequence[Panel], places: Sequence[SourceLine] = (), notes: Sequence[str] = ()
    ) -> None:
        self._panels = panels
        self._calls = places
        self._places = [*places, *(place for panel in panels for place in panel.scene.cited)]
        self._notes = notes

    def __str__(self) -> str:
        lines = []
        for panel in self._panels:
            lines += [f"{panel.title}. {panel.caption}", f"  {panel.scene.describe(panel.moment)}"]
        return "\n".join(map(text.printable, [*lines, *self._notes]))

    @property
    def torchviz(self) -> list[Any]:
        """For each panel, torchviz's `Digraph` with our marks on it, or None if it has none."""
        return [panel.dot for panel in self._panels]

    def figure(self) -> str:
        try:
            views = self._view(by_torchviz=False) + legend(panel.scene for panel in self._panels)
            views += cited_lines(self._places)
            if any(self.torchviz):
                places = self._calls if all(self.torchviz) else self._places
                items = _legend_items(panel.scene for panel in self._panels)
                more = [label for key, label in items if not key]
                key = _TORCHVIZ_LEGEND.format(" ".join([*more, DIRECTION]))
                views = (
                    f'{_SWITCH}<div class="bt-view-torchviz">{self._view(by_torchviz=True)}'
                    f'{key}{cited_lines(places)}</div><div class="bt-view-compact">{views}</div>'
                )
        except MissingToolError as error:
            return f'<p class="bt-missing">{text.prose(str(error))}</p>'
        notes = "".join(f'<p class="bt-remark">{text.prose(note)}</p>' for note in self._notes)
        return f'<div class="bt-picture">{views}{notes}</div>'

    def _dots(self) -> list[Any]:
        """Panels that share a scene are moments of one graph, so torchviz's share a layout too."""
        dots = []
        for _, panels in itertools.groupby(self._panels, key=lambda panel: id(panel.scene)):
            moments = [panel.dot for panel in panels]
            dots += on_one_layout(moments) if all(moments) else moments
        return dots

    def _view(self, *, by_torchviz: bool) -> str:
        parts = []
        for panel, dot in zip(self._panels, self._dots(), strict=True):
            if by_torchviz and dot:
                drawing = svg_of(dot, f"torchviz's graph: {panel.scene.describe(panel.moment)}")
            else:
                drawing = panel.scene.svg(panel.moment)
            parts.append(
                f'<div class="bt-panel"><p class="bt-heading">{text.escape(panel.title)}</p>'
                f'<p class="bt-caption">{text.prose(panel.caption)}</p>'
                f"{scrolling(drawing, panel.title)}</div>"
            )
        return f'<div class="bt-panels">{"".join(parts)}</div>'

    def _repr_html_(self) -> str:
        return text.styled(self.figure(), "graph")

    @cached_property
    def svg(self) -> str:
        """Our own drawing as the text of an SVG file, which follows light and dark mode."""
        parts, left, bottom = [], 14.0, 0.0
        widths = [max(panel.scene.size[0], 230) for panel in self._panels]
        captions = [
            textwrap.wrap(panel.caption.replace("`", ""), int(width / 6.3))
            for panel, width in zip(self._panels, widths, strict=True)
        ]
        top = 44 + 16 * max(map(len, captions))
        for panel, width, caption in zip(self._panels, widths, captions, strict=True):
            parts.append(_svg_text("bt-heading", left, 26, panel.title))
            parts += [_svg_text("bt-caption", left, 44 + 16 * n, s) for n, s in enumerate(caption)]
            shapes = panel.scene.shapes(panel.moment)
            parts.append(f'<g transform="translate({left:.0f} {top})">\n{shapes}\n</g>')
            left += width + 24
            bottom = max(bottom, top + panel.scene.size[1])
        keys = [label for _, label in _legend_items(panel.scene for panel in self._panels)]
        key_line = "   ".join(keys).replace("parameter or", "blue: parameter or")
        key_line = key_line.replace("carries the", "red: carries the")
        for footer in (key_line, DIRECTION, *self._notes):
            for line in textwrap.wrap(footer.replace("`", ""), int((left - 38) / 6.3)):
                bottom += 17
                parts.append(_svg_text("bt-caption", 14, bottom, line))
        for heading, lines in by_file(self._places):
            bottom += 24
            parts.append(_svg_text("bt-caption", 14, bottom, heading))
            for number, source in lines:
                bottom += 15
                line = text.shorten(f"{number:3}  {source}", int((left - 38) / 6.7))
                parts.append(_svg_text("bt-code", 14, bottom, line))
        size = f'width="{left - 10:.0f}" height="{bottom + 14:.0f}"'
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" class="bt-graph bt-alone" role="img" {size}'
            f' viewBox="0 0 {left - 10:.0f} {bottom + 14:.0f}">\n'
            f"<title>Autograd graph</title><desc>{text.escape_lines(str(self))}</desc>\n"
            f"<style>{text.asset('graph.css')}</style>\n"
            f'<rect class="bt-paper" {size}/>\n' + "\n".join(parts) + "\n</svg>\n"
        )

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the picture to a `.svg` or `.html` file, and return its path."""
        target = Path(path)
        if target.suffix.lower() not in (".svg", ".html"):
            raise ValueError(
                f"Cannot save as {target.name!r}: use a name that ends in .svg or .html."
            )
        content = self.svg  # first, so that a missing Graphviz leaves the file alone
        if target.suffix.lower() == ".html":
            head = (
                '<!doctype html><html lang="en"><meta charset="utf-8"><title>Autograd graph</title>'
            )
            content = (
                f'{head}<body style="font-family:sans-serif">{self._repr_html_()}</body></html>'
            )
        target.write_text(content, encoding="utf-8", newline="\n")
        return target


def _svg_text(style: str, x: float, y: float, content: str) -> str:
    return f'<text class="{style}" x="{x:.0f}" y="{y:.0f}" xml:space="preserve">{text.escape(content)}</text>'
