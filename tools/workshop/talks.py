"""Reads a talk from its Markdown source. No code runs here, so the book's build can list the plans."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml
from markdown_it import MarkdownIt

from tools.book.chapters import ROOT

SOURCES = ROOT / "workshop"
DECKS = {"90-minutes": "slides-90-minutes.html", "half-day": "slides.html"}
_OPTION = re.compile(r"^- \[([ x])\] (.+)\n((?:  .+\n)*)", re.MULTILINE)
VOTE = re.compile(f"(?:{_OPTION.pattern})+", re.MULTILINE)
_KINDS = ("point", "title", "answer", "break")


class TalkError(ValueError):
    """The message says what to change in a talk's source."""


@dataclass(frozen=True)
class Option:
    text: str
    is_right: bool
    reason: str  # why it is right, or what someone who chooses it believes


@dataclass(frozen=True)
class Slide:
    heading: str
    body: str
    notes: str
    minutes: float
    kind: str = "point"  # one of _KINDS, or "vote" or "work"
    drop: bool = False  # when the teacher is late
    exercises: list[str] = field(default_factory=list)

    @property
    def options(self) -> list[Option]:
        found = _OPTION.findall(self.body)
        return [Option(text, mark == "x", " ".join(why.split())) for mark, text, why in found]

    @property
    def task(self) -> str:
        """The name of its exercises' notebook, as in "Your turn: Two losses"."""
        return self.heading.rpartition(": ")[2]


@dataclass(frozen=True)
class Part:
    title: str
    slides: tuple[Slide, ...]


@dataclass(frozen=True)
class Talk:
    name: str  # of its source
    title: str
    minutes: int  # with the free ones
    parts: tuple[Part, ...]

    @property
    def slides(self) -> list[Slide]:
        return [slide for part in self.parts for slide in part.slides]

    @property
    def starts(self) -> list[float]:
        """The minute at which each slide begins, and then the one at which the last ends."""
        return list(itertools.accumulate((each.minutes for each in self.slides), initial=0))

    @property
    def free_minutes(self) -> float:
        return self.minutes - self.starts[-1]

    @property
    def working_minutes(self) -> float:
        return sum(each.minutes for each in self.slides if each.kind == "work")


def clock(minutes: float) -> str:
    whole = int(minutes + 0.5)
    return f"{whole // 60}:{whole % 60:02}"


def _sections(text: str, tag: str) -> Iterator[tuple[str, str]]:
    """Each heading of one level, and the text below it. A comment in a listing is no heading."""
    lines = text.split("\n")
    tokens = MarkdownIt("commonmark").disable("lheading").parse(text)
    starts = [t.map[0] for t in tokens if t.type == "heading_open" and t.tag == tag and t.map]
    for start, stop in itertools.pairwise([*starts, len(lines)]):
        yield lines[start].lstrip("# "), "\n".join(lines[start + 1 : stop]) + "\n"


def _settings(text: str, where: str, needed: set[str], allowed: set[str]) -> dict[str, Any]:
    try:
        found = yaml.safe_load(text)
    except yaml.YAMLError:
        found = None
    if not isinstance(found, dict) or not needed <= found.keys() <= needed | allowed:
        first = " and ".join(f"`{each}:`" for each in sorted(needed))
        others = ", ".join(f"`{each}:`" for each in sorted(allowed)) or "none"
        raise TalkError(
            f"{where} must start with {first}, and then a blank line. Other settings: {others}."
        )
    if "minutes" in found and not (
        isinstance(found["minutes"], int | float) and found["minutes"] > 0
    ):
        raise TalkError(f"{where} has `minutes: {found['minutes']}`. Write a number above 0.")
    return found


def _slide(heading: str, text: str) -> Slide:
    where = f"The slide “{heading}”"
    top, _, rest = text.lstrip("\n").partition("\n\n")
    settings = _settings(top, where, {"minutes"}, {"kind", "drop", "exercises"})
    if settings.get("kind", "point") not in _KINDS:
        raise TalkError(f"{where} has an unknown kind. There are: {', '.join(_KINDS)}.")
    if not isinstance(settings.get("exercises", []), list):
        raise TalkError(f"{where} must list its exercises in brackets, as in `[03-lstm-state]`.")
    body, _, notes = f"\n{rest}".partition("\nNotes:")
    if options := _OPTION.findall(body):
        settings["kind"] = "vote"
        if [mark for mark, _, _ in options].count("x") != 1 or not all(why for *_, why in options):
            raise TalkError(f"{where} needs one `[x]`, and an indented reason below each choice.")
    elif "exercises" in settings:
        settings["kind"] = "work"
    return Slide(heading, body, notes.strip(), **settings)


def _part(title: str, text: str) -> Part:
    if slides := tuple(itertools.starmap(_slide, _sections(text, "h2"))):
        return Part(title, slides)
    lender = _settings(text, f"The part “{title}” has no slides, so it", {"from"}, set())["from"]
    parts = dict(_sections(_source(lender), "h1"))
    if "\n## " not in "\n" + parts.get(title, ""):
        raise TalkError(f"{lender}.md has no slides in a part named “{title}”.")
    return _part(title, parts[title])


def _source(name: str) -> str:
    if name not in DECKS:
        raise TalkError(f"There is no talk {name!r}. There are: {', '.join(DECKS)}.")
    return (SOURCES / f"{name}.md").read_text(encoding="utf-8-sig")


def read_talk(name: str) -> Talk:
    top, _, text = _source(name).partition("\n\n")
    settings = _settings(top, f"{name}.md", {"title", "minutes"}, set())
    parts = tuple(itertools.starmap(_part, _sections(text, "h1")))
    talk = Talk(name, str(settings["title"]), settings["minutes"], parts)
    if talk.free_minutes < 0:
        raise TalkError(
            f"The slides of {name}.md take {talk.starts[-1]:g} of {talk.minutes} minutes."
        )
    return talk


def all_talks() -> list[Talk]:
    return list(map(read_talk, DECKS))
