"""The text of each section, for the search in static/search.js."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx

FILE_NAME = "sections.js"
# They repeat the words of the sections that explain a thing, and explain nothing themselves.
SIDE_PAGES, SIDE_SECTIONS = {"book/teaching"}, {"Exercises", "Further reading"}
SIDE_WEIGHT = 0.4


def _weight(page: str, section: nodes.Element) -> float:
    titles = {each[0].astext() for each in (section, section.parent)}
    return SIDE_WEIGHT if page in SIDE_PAGES or titles & SIDE_SECTIONS else 1


def _own_texts(element: nodes.Element) -> Iterator[str]:
    """Paragraphs and quoted code, without subsections and without what notebook cells hold."""
    for child in element.children:
        if isinstance(child, (nodes.paragraph, nodes.literal_block, nodes.term)):
            yield " ".join(child.astext().split())
        elif isinstance(child, nodes.Element) and not isinstance(child, (nodes.section, nodes.raw)):
            yield from () if child.get("nb_element") else _own_texts(child)


def write(app: Sphinx) -> None:
    """As a script, because a page that is opened from a file may not fetch data."""
    sections = [
        {
            "page": app.env.titles[page].astext(),
            "title": section[0].astext(),
            "address": f"{page}.html#{section['ids'][0]}",
            "texts": texts,
            "weight": _weight(page, section),
        }
        for page in sorted(app.env.found_docs)
        for section in app.env.get_doctree(page).findall(nodes.section)
        if (texts := list(_own_texts(section)))
    ]
    script = f"const SECTIONS = {json.dumps(sections)};\n"
    Path(app.outdir, "_static", FILE_NAME).write_text(script, encoding="utf-8")
