"""What a slide can show: code, edits, graphs, errors, tables and charts, all sized for a room."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import io
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bs4 import BeautifulSoup
from markupsafe import Markup, escape
from matplotlib import rc_context, rcsetup
from matplotlib.figure import Figure

import backward_twice as bt
from backward_twice.capture.runs.bookkeeper import ledger_of
from backward_twice.capture.runs.running import Setup, bind
from backward_twice.repair.links import links_of
from backward_twice.views.trains import figure as trains_figure
from backward_twice.views.widgets.stepper import Stepper
from tools.workshop import pages

Loop = Callable[..., Any]
_CHART_STYLE: Any = {
    "axes.prop_cycle": rcsetup.cycler(
        color=["#1f6fd0", "#d9622b", "#1f9560"], linestyle=["-", "--", ":"]
    ),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 18,
    "image.cmap": "gray",
    "image.interpolation": "none",
    "legend.frameon": False,
    "lines.linewidth": 4,
    "svg.fonttype": "none",
}


def body(code: Loop | str) -> str:
    """A function without its first line, or code that is text already."""
    source = code if isinstance(code, str) else textwrap.dedent(inspect.getsource(code))
    if source.startswith("def "):
        source = textwrap.dedent(source.partition("\n")[2])
    return source.replace("  # the fix", "").strip("\n")


def _listing(rows: Sequence[tuple[str, str]]) -> Markup:
    """Each row is a style and a line. The style sheet makes it as large as its size allows."""
    coloured = pages.highlighted("\n".join(line for _, line in rows), "python").split("\n")
    lines = (
        f'<div class="{style}">{line or " "}</div>'
        for (style, _), line in zip(rows, coloured, strict=False)
    )
    size = f"--rows:{len(rows)};--columns:{max(len(line) for _, line in rows) + 2}"
    return Markup(f'<pre class="listing" style="{size}">{"".join(lines)}</pre>')


def code(source: Loop | str, *marked: str) -> Markup:
    """The lines that hold any of the `marked` words get a pointer."""
    lines = body(source).split("\n")
    if absent := [words for words in marked if not any(words in line for line in lines)]:
        raise ValueError(f"No line of this code holds {absent[0]!r}.")
    return _listing([("now" * any(each in line for each in marked), line) for line in lines])


def edit(before: Loop | str, after: Loop | str, context: int = 99) -> Markup:
    old, new = (body(each).split("\n") for each in (before, after))
    diff = list(difflib.unified_diff(old, new, n=context, lineterm=""))[3:]
    styles = {"+": "added", "-": "removed", " ": "", "@": ""}
    return _listing([(styles[line[0]], "..." if line[0] == "@" else line[1:]) for line in diff])


def passage(printed: object, start: str, end: str = "") -> str:
    """Of printed text, from the line that holds some words up to the one that holds some others."""
    text = str(printed)
    at = text.rfind("\n", 0, text.index(start)) + 1
    stop = text.rfind("\n", 0, text.index(end, at)) if end else len(text)
    return textwrap.dedent(text[at:stop]).strip("\n")


def output(printed: str, width: int = 84) -> Markup:
    """What a program printed. Its prose is wrapped for a terminal, which is wider than a slide."""
    lines = []
    for paragraph in re.sub(r"(?m)^(.{85,})\n *(?=[\w`(].*(?<!:)$)", r"\1 ", printed).split("\n"):
        hang = " " * len(re.findall(r"^ *(?:\d\. )?", paragraph)[0])
        lines += textwrap.wrap(paragraph, width, subsequent_indent=hang) or [""]
    rows = "\n".join(lines)
    return Markup(f'<pre class="output">{escape(rows)}</pre>')


def graph(stepper: Stepper, line: str, iteration: int | None = None) -> Markup:
    """The graph of a replay, just after the line that holds these words has run or failed."""
    for moment in range(len(stepper.controls[0].options)):
        frame = BeautifulSoup(stepper.frame((moment,)), "html.parser")
        heading, running, rows = (
            frame.select(each)[0] for each in (".bt-narration b", ".bt-now", ".bt-rows")
        )
        if line in running.text and (not iteration or f"iteration {iteration}," in heading.text):
            for detail in rows.select("small, .bt-which, .bt-leaves .bt-end"):
                detail.decompose()
            for leaf in rows.select(".bt-leaves b"):
                if re.search(r"\b_|\['", leaf.text):
                    raise ValueError(f"The graph names a leaf as no slide's code does: {leaf.text}")
            return Markup(f'<figure class="graph"><div class="bt">{rows}</div></figure>')
    raise ValueError(f"The replay has no moment for {line!r} in iteration {iteration}.")


def message(loop: Loop, things: Mapping[str, Any], words: str = "second time") -> str:
    """Runs a loop that must fail with these words."""
    with bt.expect_error(words, quiet=True) as caught:
        bind(loop, things)()
    return f"RuntimeError: {caught.message}"


def error(loop: Loop, things: Mapping[str, Any], words: str = "second time") -> Markup:
    """The message, up to the end of the words."""
    said = message(loop, things, words).partition(words)[0]
    return Markup(f'<div class="error">{escape(said + words)} …</div>')


def trains(loop: Loop, setup: Setup) -> Markup:
    found = trains_figure(links_of(ledger_of(loop, setup)))
    return Markup(f'<figure class="trains"><div class="bt">{found}</div></figure>')


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """Cells are Markdown."""
    return Markup(pages.markdown(pages.markdown_table(head, rows)))


def chart(
    description: str, draw: Callable[[Any], object], size: tuple[float, float] = (10.5, 4.4)
) -> Markup:
    """`draw` gets matplotlib's axes. The size is in inches, of which a slide has 13 by 7."""
    with rc_context(_CHART_STYLE):
        figure, file = Figure(figsize=size, layout="constrained"), io.StringIO()
        draw(figure.subplots())
        figure.savefig(file, format="svg")
    svg = re.sub(r"(?s)^.*?(?=<svg)|<(style|metadata).*?</\1>", "", file.getvalue())
    return Markup(
        f'<figure class="chart" role="img" aria-label="{escape(description)}">{svg}</figure>'
    )


def quietly() -> contextlib.AbstractContextManager[object]:
    """Outside a notebook, the chapters' figures describe themselves on the terminal."""
    stack = contextlib.ExitStack()
    stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
    stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
    return stack
