"""The two workshop plans. The decks of slides and the teaching page are derived from them."""

from __future__ import annotations

from typing import NamedTuple


class Lesson(NamedTuple):
    """A chapter's slides, and then time for the learners' own work."""

    chapter: str
    minutes: int  # in all
    work: int = 0  # how many of those minutes the learners work
    exercises: int = 0  # how many of the chapter's exercises they do, from its first
    task: str = ""  # what they do besides
    highlight: str = ""  # what the teaching page mentions of the slides


class Break(NamedTuple):
    minutes: int


class Plan(NamedTuple):
    file: str
    name: str
    slots: tuple[Lesson | Break, ...]


WELCOME = 5  # minutes, before the first slot
_WORKBENCH, _FIX = "the workbench", "`backward-twice fix`"
_HUNT = "Work in pairs: one of you types, and the other predicts. Use the cheat sheet."

SHORT = Plan(
    "slides-90-minutes.html",
    "90 minutes",
    (
        Lesson("01", 14, work=4, exercises=1),
        Lesson("02", 10),
        Lesson("03", 19, work=7, exercises=1, highlight=_WORKBENCH),
        Break(5),
        Lesson("05", 16, work=6, exercises=1, highlight=_WORKBENCH),
        Lesson("12", 9, highlight=_FIX),
        Lesson("13", 12, work=8, exercises=1, task=_HUNT),
    ),
)
LONG = Plan(
    "slides.html",
    "half a day",
    (
        Lesson("01", 20, work=8, exercises=2),
        Lesson("02", 15, work=4, exercises=1),
        Lesson("03", 25, work=12, exercises=2, highlight=_WORKBENCH),
        Lesson("04", 15, work=4, exercises=1, highlight=_WORKBENCH),
        Break(10),
        Lesson("05", 20, work=8, exercises=1, highlight=_WORKBENCH),
        Lesson("06", 20, work=9, exercises=1),
        Lesson("07", 10),
        Break(10),
        Lesson(
            "08",
            17,
            work=10,
            task="In pairs, read one section that the slides left out. Then tell the room its fix.",
        ),
        Lesson("09", 15, work=8, exercises=1),
        Lesson("10", 7),
        Lesson("11", 6),
        Lesson(
            "12",
            18,
            work=9,
            task="Run `backward-twice fix` on your own script, or on the chapter's `train.py`.",
            highlight=_FIX,
        ),
        Lesson("13", 25, work=20, exercises=3, task=_HUNT),
        Lesson("14", 2),
    ),
)
PLANS = (SHORT, LONG)
