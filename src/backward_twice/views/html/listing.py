"""Source code in a figure. It wraps between words, and never inside a name."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable

from backward_twice.model.lines import Source, SourceLine
from backward_twice.views import text
from backward_twice.views.display import file_label

NO_SOURCE = '<p class="bt-remark">Python has not kept the source of this function.</p>'
_VERDICT = re.compile(r"(?<=^def )(broken|repaired)\w*")


def is_edited(file: str) -> bool:
    """Code that a lesson made by applying a diff. It keeps the name of the function it came from."""
    return file.startswith("<edited ")


def without_verdict(line: str) -> str:
    """A variant of `broken` may be right, and one of `repaired` wrong, so it loses that name."""
    return _VERDICT.sub("this_version", line)


def shown_lines(source: Source) -> tuple[str, ...]:
    """The lines of a function. Only the one that was written under its name keeps a verdict there."""
    is_variant = is_edited(source.file) or source.arguments
    return tuple(map(without_verdict, source.lines)) if is_variant else source.lines


def row_attributes(style: str) -> str:
    """A diff's colours are inline, because JupyterLab strips an untrusted notebook's style sheets."""
    fills = {"added": "rgba(28,160,80,0.2)", "removed": "rgba(209,53,43,0.16)"}
    fill = f' style="background-color:{fills[style]}"' if style in fills else ""
    return f' class="bt-{style}"{fill}' if style else ""


def code_row(label: object, source: str, style: str = "") -> str:
    """One line. What wraps hangs a little deeper than the line's own indentation."""
    words = source.lstrip(" ")
    depth = len(source) - len(words)
    pieces = re.split(r"(?<=[(\[])(?![)\]])|(?<=\))(?=\.)", text.shorten(words, 400))
    attributes = row_attributes(style)
    code = " " * depth + "<wbr>".join(map(text.escape, pieces))
    return f'<div{attributes}><span>{label}</span><code style="--hang:{depth + 2}ch">{code}</code></div>'


def heading_row(heading: str) -> str:
    return f'<div class="bt-file">{text.prose(heading)}</div>'


def listing(rows: Iterable[str]) -> str:
    return '<div class="bt-source">\n' + "\n".join(rows) + "\n</div>"


def by_file(places: Iterable[SourceLine]) -> list[tuple[str, list[tuple[int, str]]]]:
    """For each file or cell: a heading, and the numbers and text of its lines."""
    known = list(dict.fromkeys(place for place in places if place.source))
    blocks = []
    for file in dict.fromkeys(place.file for place in known):
        lines = sorted((place for place in known if place.file == file), key=lambda p: p.line)
        sources = textwrap.dedent("\n".join(text.printable(p.source) for p in lines)).split("\n")
        names = [
            file_label(p) if p.function.startswith("<") or is_edited(file) else p.function
            for p in lines
        ]
        numbered = [(place.line, each) for place, each in zip(lines, sources, strict=True)]
        blocks.append((text.listing(names, limit=len(names)), numbered))
    return blocks


def cited_lines(places: Iterable[SourceLine]) -> str:
    """The lines that a picture refers to, since notebooks show no line numbers."""
    rows = []
    for heading, lines in by_file(places):
        rows += [heading_row(heading), *(code_row(number, source) for number, source in lines)]
    return listing(rows) if rows else ""
