"""A report as one page, for someone who does not have the program."""

from __future__ import annotations

import importlib.metadata
import itertools
import platform
from collections.abc import Iterator, Mapping, Sequence

from backward_twice.model.edits import patch_of
from backward_twice.model.evidence import FileText
from backward_twice.model.findings import Finding
from backward_twice.version import __version__
from backward_twice.views import text

CONTEXT_LINES = 8  # and no more, since the rest of a file may be private
_STYLE = (
    ":root{color-scheme:light dark}body{max-width:60rem;margin:auto;padding:1rem;font-family:system-ui,sans-serif}"
    "h1{font-size:1.4rem}h2{font-size:1.1rem;margin-top:1.6rem}"
    "pre{overflow:auto;padding:8px;background:rgba(128,128,128,.1);user-select:all}"
)


def _row(number: int, line: str, *, is_marked: bool) -> str:
    style = "bt-removed" * is_marked
    return f'<div class="{style}"><span>{number}</span><code>{text.escape(line)}</code></div>'


def _source(findings: Sequence[Finding], sources: Mapping[str, FileText]) -> Iterator[str]:
    places = [mark.place for each in findings for mark in each.marks.values()]
    for file, source in sources.items():
        marked = {each.line for each in places if each.file == file}
        lines = enumerate(source.text.removesuffix("\n").split("\n"), 1)
        for is_near, group in itertools.groupby(
            lines, key=lambda pair: any(abs(pair[0] - each) <= CONTEXT_LINES for each in marked)
        ):
            rows = (_row(number, line, is_marked=number in marked) for number, line in group)
            if is_near:
                yield f'<div class="bt-source"><div class="bt-file">{text.escape(source.label)}</div>{"".join(rows)}</div>'


def _patches(findings: Sequence[Finding], folder: str | None) -> Iterator[str]:
    for fix in (fix for each in findings for fix in each.fixes):
        if fix.changes and fix.check.outcome != "rejected":
            patch = text.escape_lines(patch_of(fix.changes, folder).replace("\r\n", "\n"))
            summary = text.prose(" ".join([*fix.check.harm, fix.text]))
            yield f'<details><summary>{summary}</summary><pre tabindex="0">{patch}</pre></details>'


def versions() -> str:
    torch = importlib.metadata.version("torch")
    return f"torch {torch}, Python {platform.python_version()}, {platform.system()}, backward_twice {__version__}"


def page_of(
    report: str, findings: Sequence[Finding], sources: Mapping[str, FileText], folder: str | None
) -> str:
    sections = {
        "The source near the marked lines": "".join(_source(findings, sources)),
        "The patches, as <code>git apply</code> takes them": "".join(_patches(findings, folder)),
        "Versions": f"<p>{text.escape(versions())}</p>",
    }
    rest = "".join(f"<h2>{title}</h2>{body}" for title, body in sections.items() if body)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>Backward Twice: a report</title><style>{_STYLE}</style>"
        f'<main><h1>A report from Backward Twice</h1>{report}<div class="bt">{rest}</div></main></html>'
    )
