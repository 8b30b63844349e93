"""Folds what follows a question, up to the next heading. A choice opens it: see static/book.js."""

from __future__ import annotations

import itertools

from docutils import nodes
from sphinx.application import Sphinx

_OPENING = (
    '<details class="answer">'
    "<summary>Choose an answer above to go on, or click here to see what happens.</summary>"
)


def _is_question(node: nodes.Node) -> bool:
    return isinstance(node, nodes.container) and any(
        'data-kind="question"' in each.astext() for each in node.findall(nodes.raw)
    )


def fold(app: Sphinx, tree: nodes.document, page: str) -> None:
    """No heading is folded, so every link to a section still lands."""
    for question in [each for each in tree.findall(_is_question) if "cell" in each["classes"]]:
        section = question.parent
        start = section.index(question) + 1
        answer = list(
            itertools.takewhile(lambda each: not isinstance(each, nodes.section), section[start:])
        )
        if answer:
            section.insert(start + len(answer), nodes.raw("", "</details>", format="html"))
            section.insert(start, nodes.raw("", _OPENING, format="html"))
