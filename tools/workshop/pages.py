"""Plain HTML pages, from Markdown."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from pathlib import Path

from markdown_it import MarkdownIt
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

ASSETS = Path(__file__).with_name("assets")


def highlighted(code: str, language: str, _: str = "") -> str:
    return str(highlight(code, get_lexer_by_name(language or "text"), HtmlFormatter(nowrap=True)))


_MARKDOWN = MarkdownIt("commonmark", {"highlight": highlighted}).enable("table")


def markdown(source: str) -> str:
    return str(_MARKDOWN.render(source))


def inline_markdown(source: str) -> str:
    return str(_MARKDOWN.renderInline(source))


def markdown_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, each))} |" for each in lines)


def asset(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def document(title: str, body: str, *sheets: str, head: str = "") -> str:
    styles = HtmlFormatter().get_token_style_defs("pre") + [asset(name) for name in sheets]
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(title)}</title>'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">{head}'
        f"<style>{''.join(styles)}</style><body>{body}</body></html>"
    )


def page(title: str, source: str) -> str:
    return document(title, f"<main>{markdown(source)}</main>", "paper.css")
