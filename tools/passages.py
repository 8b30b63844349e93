"""Markdown that the book's pages take from the chapters, at a line `<!-- derived: name -->`."""

from __future__ import annotations

import re

from tools.address import Address
from tools.chapters import Chapter, all_chapters, tags_of
from tools.wheel import WHEEL_NAME


def install_line(address: Address | None) -> str:
    """`--no-deps` leaves the reader's torch alone, and `%pip` raises nothing that would replace the crash."""
    return (
        f"%pip install -q --no-deps {address.site if address else ''}{WHEEL_NAME} torchviz graphviz"
    )


def _link(chapter: Chapter) -> str:
    return f"[{chapter.number} {chapter.title}](../notebooks/{chapter.path.name})"


def _install() -> str:
    address = Address.find()
    wheel = f'<a href="../{WHEEL_NAME}" download>the library\'s wheel</a>'
    lead = (
        "Run this in a new cell"
        if address
        else f"Save {wheel} beside your notebook, and run this in a new cell"
    )
    return f"{lead}, without restarting the kernel:\n\n```ipython3\n{install_line(address)}\n```"


def rules() -> list[tuple[Chapter, str]]:
    return [
        (chapter, chapter.about["rule"]) for chapter in all_chapters() if chapter.about.get("rule")
    ]


def _rules() -> str:
    rows = (f"| {_link(chapter)} | {rule} |" for chapter, rule in rules())
    return "\n".join(["| Chapter | Remember |", "|---|---|", *rows])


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
        if about.get("misconceptions"):
            parts.append("Misconceptions to expect:")
            parts.append("\n".join(f"- {each}" for each in about["misconceptions"]))
    return "\n\n".join(parts)


def expand(page: str) -> str:
    passages = {"install": _install, "rules": _rules, "teaching notes": _teaching_notes}
    return re.sub(r"<!-- derived: ([a-z ]+) -->", lambda match: passages[match[1]](), page)
