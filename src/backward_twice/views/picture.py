"""A picture: captioned panels with a legend, as HTML or as one SVG file."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from backward_twice.capture.data import Place
from backward_twice.views import text
from backward_twice.views.display import Shown
from backward_twice.views.layout import MissingToolError
from backward_twice.views.scene import MARKS, Scene

MAX_LINES = 12
DIRECTION = "Arrows follow the forward pass; backward runs against them."
_MEANINGS = {
    "held": "held for backward",
    "freed": "freed",
    "changed": "changed in place",
    "packed": "packed: made again or fetched on demand",
    "unknown": "cannot be read",
}


@dataclass(frozen=True)
class Panel:
    title: str
    caption: str
    scene: Scene
    moment: int = 0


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
    if any(row.aside == "shared" for row in rows):
        items.append(("plain", "shared: a leaf's memory, or counted above."))
    return items


def legend(scenes: Iterable[Scene]) -> str:
    keys = (f'<span class="bt-key-{key}">{label}</span> ' for key, label in _legend_items(scenes))
    return f'<p class="bt-legend">{"".join(keys)}<span>{DIRECTION}</span></p>'


def source_lines(places: Iterable[Place]) -> str:
    """The lines that a picture refers to, since notebooks show no line numbers."""
    known = list(dict.fromkeys(place for place in places if place.source))[:MAX_LINES]
    blocks = []
    for file in dict.fromkeys(place.file for place in known):
        lines = sorted((place for place in known if place.file == file), key=lambda p: p.line)
        sources = textwrap.dedent("\n".join(text.printable(p.source) for p in lines)).split("\n")
        functions = [p.function for p in lines if not p.function.startswith("<")]
        blocks.append(
            f'<div class="bt-file">{text.escape(text.listing(functions) or lines[0].label)}</div>'
        )
        blocks += [
            f"<div><span>{place.line}</span><code>{text.escape(text.shorten(source, 200))}</code></div>"
            for place, source in zip(lines, sources, strict=True)
        ]
    return f'<div class="bt-source">{"".join(blocks)}</div>' if blocks else ""


class Picture(Shown):
    """An autograd graph in one or more states. A notebook shows it; elsewhere, `save` it."""

    def __init__(
        self, panels: Sequence[Panel], places: Sequence[Place] = (), notes: Sequence[str] = ()
    ) -> None:
        self._panels = panels
        self._places = places
        self._notes = notes

    def __str__(self) -> str:
        lines = []
        for panel in self._panels:
            lines += [f"{panel.title}. {panel.caption}", f"  {panel.scene.describe(panel.moment)}"]
        return "\n".join(map(text.printable, [*lines, *self._notes]))

    def figure(self) -> str:
        try:
            panels = "".join(
                f'<div class="bt-panel"><p class="bt-heading">{text.escape(panel.title)}</p>'
                f'<p class="bt-caption">{text.prose(panel.caption)}</p>'
                f"{scrolling(panel.scene.svg(panel.moment), panel.title)}</div>"
                for panel in self._panels
            )
        except MissingToolError as error:
            return f'<p class="bt-missing">{text.prose(str(error))}</p>'
        notes = "".join(f'<p class="bt-remark">{text.prose(note)}</p>' for note in self._notes)
        scenes = (panel.scene for panel in self._panels)
        return (
            f'<div class="bt-picture"><div class="bt-panels">{panels}</div>'
            f"{legend(scenes)}{notes}{source_lines(self._places)}</div>"
        )

    def _repr_html_(self) -> str:
        return text.styled(self.figure(), "graph")

    @cached_property
    def svg(self) -> str:
        """The whole picture as the text of an SVG file, which follows light and dark mode."""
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
