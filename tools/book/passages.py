"""Markdown that the book's pages take from the chapters, at a line `<!-- derived: name -->`."""

from __future__ import annotations

import re

from backward_twice.analysis.pictures import outline, unfolding
from backward_twice.capture.frames import names
from backward_twice.capture.graph import torchviz_graph, walk
from backward_twice.capture.recording import recorder, timeline, watcher
from backward_twice.model import journal
from backward_twice.views.text import listing
from tools.book import advice, first_page, gpu_notebook
from tools.book.address import Address
from tools.book.chapters import Chapter, all_chapters, tags_of
from tools.book.wheel import WHEEL_NAME
from tools.workshop.pages import markdown_table
from tools.workshop.talks import Part, clock, read_talk


def install_line(address: Address | None) -> str:
    """`--no-deps` leaves the reader's torch alone, and `%pip` raises nothing that would replace the crash.

    NumPy is named because torch does not bring it. pip keeps a NumPy that is already there.
    """
    wheel = f"{address.site if address else ''}{WHEEL_NAME}"
    return f"%pip install -q --no-deps {wheel} numpy torchviz graphviz"


def _link(chapter: Chapter) -> str:
    return f"[{chapter.number} {chapter.title}](../notebooks/{chapter.path.name})"


def _install() -> str:
    address = Address.find()
    wheel = f'<a href="../{WHEEL_NAME}" download>the library, which is one file,</a>'
    lead = (
        "Run this in a new cell"
        if address
        else f"Save {wheel} beside your notebook, and run this in a new cell"
    )
    return f"{lead}, without restarting the kernel:\n\n```ipython3\n{install_line(address)}\n```"


def _gpu_notebook() -> str:
    address, copy = Address.find(), f"colab/{gpu_notebook.NAME}"
    links = [f'<a class="colab" href="{address.colab(copy)}">Open in Colab</a>'] if address else []
    links.append(f'<a href="../{copy}" download>Download the notebook</a>')
    return f'<p class="run-links">{" ".join(links)}</p>'


def rules() -> list[tuple[Chapter, str]]:
    return [
        (chapter, chapter.about["rule"]) for chapter in all_chapters() if chapter.about.get("rule")
    ]


def _rules() -> str:
    rows = ((_link(chapter), rule) for chapter, rule in rules())
    return markdown_table(["Chapter", "Remember"], rows)


def _misconceptions(chapter: Chapter) -> str:
    return "\n".join(
        f"- **Learners may believe:** {each['belief']}\\\n  **In fact:** {each['truth']}"
        for each in chapter.about.get("misconceptions", ())
    )


def _teaching_notes() -> str:
    parts = []
    for chapter in all_chapters():
        about = chapter.about
        exercises = sum("starter" in tags_of(cell) for cell in chapter.source.cells)
        parts.append(f"### {chapter.number} {chapter.title}")
        parts.append(
            f"[The chapter](../notebooks/{chapter.path.name}) takes an estimated {about['minutes']} "
            f"minutes in full. Exercises: {exercises}. Afterwards, learners can:"
        )
        parts.append("\n".join(f"- {each}" for each in about["objectives"]))
        parts += ["Misconceptions to expect:", _misconceptions(chapter)]
    return "\n\n".join(parts)


def _activities(part: Part, first: int) -> str:
    numbered = list(enumerate(part.slides, first))
    said = [f"**{part.title}**"]
    said += (
        f"Slide {number} gives learners {each.minutes:g} minutes for *{each.task}*."
        for number, each in numbered
        if each.kind == "work"
    )
    return "<br>".join(said)


def _plan(name: str) -> str:
    talk, first = read_talk(name), 1
    rows = []
    for part in talk.parts:
        last = first + len(part.slides) - 1
        start, minutes = talk.starts[first - 1], sum(each.minutes for each in part.slides)
        numbers = f"{first}–{last}" if last > first else last
        rows.append([clock(start), f"{minutes:g}", numbers, _activities(part, first)])
        first = last + 1
    rows.append(
        [clock(talk.starts[-1]), f"{talk.free_minutes:g}", "", "Free, for questions and delays"]
    )
    dropped = {number: each.minutes for number, each in enumerate(talk.slides, 1) if each.drop}
    advice_on_time = (
        f"Learners work for {talk.working_minutes:g} of the {talk.minutes} minutes. If the free "
        f"minutes are not enough, drop slides {listing(map(str, dropped), len(dropped))}. That saves "
        f"{sum(dropped.values()):g} minutes, and no later slide needs them."
    )
    return f"{markdown_table(['From', 'Minutes', 'Slides', 'What'], rows)}\n\n{advice_on_time}"


def _limits() -> str:
    return f"""| Limit | Past it |
|---|---|
| `draw` reads to a depth of {walk.MAX_DEPTH:,}, and {walk.MAX_NODES:,} nodes | The picture marks the cut |
| A picture shows {outline.MAX_OPEN} operations one by one | They are folded into boxes with a count |
| `draw` unfolds {unfolding.MAX_UNFOLDED} operations | The older ones stay folded, and the picture says so |
| torchviz draws {torchviz_graph.MAX_NODES} nodes | The picture says so, and shows our own drawing |
| `compare` keeps up to {journal.MAX_BYTES // 2**30} GiB of gradients and weights on disk | The rest is "unknown" |
| `watch` reads a graph to a depth of {recorder.WATCH_DEPTH:,} | Older nodes have no lines |
| `watch` follows detached values for {watcher.TRACKED_CALLS} backward calls | A later cut goes unnoticed |
| Names are sought among {names.MAX_VISITS:,} values a frame | The tensor has no name |
| Of a long list, {names.EDGE_ITEMS} items at each end are searched | The tensor has no name |
| `replay` records {timeline.MAX_ITERATIONS} iterations, and {timeline.MAX_NODES:,} nodes | It marks the cut |"""


def expand(page: str) -> str:
    passages = {
        "gpu notebook": _gpu_notebook,
        "install": _install,
        "limits": _limits,
        "long plan": lambda: _plan("half-day"),
        "rules": _rules,
        "short plan": lambda: _plan("90-minutes"),
        "teaching notes": _teaching_notes,
    }
    page = advice.without_names(page)
    page = re.sub(r"<!-- program: (\w+) -->", lambda m: first_page.folded_program(m[1]), page)
    return re.sub(r"<!-- derived: ([a-z ]+) -->", lambda match: passages[match[1]](), page)
