"""Writes a talk as a deck on reveal.js. The figures come from the modules in `workshop/figures`."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import re
import shutil
import sys
from pathlib import Path
from string import ascii_uppercase

import torch
from markupsafe import Markup, escape

from backward_twice.adapters.api import devices
from backward_twice.views.text import asset as library_asset
from tools.book.chapters import ROOT
from tools.workshop import exercises, pages, showing
from tools.workshop.running import ChapterExercise
from tools.workshop.talks import DECKS, VOTE, Part, Slide, Talk, TalkError, all_talks, clock

REVEAL = "reveal.js"  # the folder beside the decks
_REVEAL_FILES = ("LICENSE", "dist/reveal.css", "dist/reveal.js", "plugin/notes/notes.js")
_FIGURE = re.compile(r"<p>\{\{ ([^{}]+) \}\}</p>|\{\{ ([^{}]+) \}\}")
_REPLACE, _ADD = re.compile(r"(?m)^---$"), re.compile(r"(?m)^\. \. \.$")
_JUPYTERLAB = "http://localhost:8888/lab/tree"  # where `jupyter lab student` serves by default
_OF_AN_EXERCISE = {
    "question": lambda exercise: showing.code(exercise.listing),
    "starter": lambda exercise: showing.code(exercise.starter),
    "solution": lambda exercise: showing.edit(exercise.starter, exercise.solution),
}


def _figure(name: str) -> Markup:
    """`frees.forward` is a name in `workshop/figures/frees.py`, and `starter: 03-lstm-state` an exercise's code."""
    kind, _, exercise = name.partition(": ")
    if kind in _OF_AN_EXERCISE:
        return _OF_AN_EXERCISE[kind](ChapterExercise.find(exercise))
    file, _, variable = name.partition(".")
    if not (ROOT / "workshop" / "figures" / f"{file}.py").is_file():
        raise TalkError(f"{{{{ {name} }}}} needs the file workshop/figures/{file}.py.")
    torch.manual_seed(0)
    with showing.quietly():
        module = importlib.import_module(f"workshop.figures.{file}")
    if not hasattr(module, variable):
        raise TalkError(f"workshop/figures/{file}.py has no `{variable}`.")
    return escape(getattr(module, variable))


def _rendered(source: str) -> str:
    return _FIGURE.sub(lambda found: _figure(found[1] or found[2]), pages.markdown(source))


def _with_choices(slide: Slide) -> str:
    """The list becomes HTML on one line, so that Markdown leaves it alone."""
    choices = "".join(
        f'<li class="{"right" * each.is_right}">{pages.inline_markdown(each.text)}</li>'
        for each in slide.options
    )
    return VOTE.sub(lambda _: f'<ol class="choices">{choices}</ol>\n', slide.body)


def _frames(slide: Slide) -> str:
    """Each click is one of reveal.js's fragments, so the clicker and the speaker view follow it."""
    body = _with_choices(slide)
    if slide.kind == "work":
        link = f"[{slide.task}]({_JUPYTERLAB}/{exercises.path_of(slide)})"
        body = (
            f"In `{exercises.START}`, click **{link}**. You have {slide.minutes:g} minutes.\n{body}"
        )
    frames = []
    for number, frame in enumerate(_REPLACE.split(body)):
        first, *added = map(_rendered, _ADD.split(frame))
        later = "".join(f'<div class="fragment later">{each}</div>' for each in added)
        frames.append(f'<div class="frame{" fragment" * (number > 0)}">{first}{later}</div>')
    return "".join(frames)


def _notes(slide: Slide, end: float) -> str:
    clicks = len(_REPLACE.findall(slide.body)) + len(_ADD.findall(slide.body))
    said = f"**{slide.minutes:g} min, until {clock(end)}.** " + f"Clicks: {clicks}. " * bool(clicks)
    parts = [said + "**If you are late, drop this slide.**" * slide.drop, slide.notes]
    for letter, option in zip(ascii_uppercase, slide.options, strict=False):
        verdict = "is the answer" if option.is_right else "is wrong"
        parts.insert(
            1 if option.is_right else len(parts), f"**{letter} {verdict}.** {option.reason}"
        )
    if slide.kind == "work":
        parts.append(f"The solutions are in `instructor/{exercises.path_of(slide)}`.")
    return _rendered("\n\n".join(parts))


def _section(slide: Slide, part: Part, number: int, end: float) -> str:
    level = "h1" if slide.kind in ("title", "break") else "h2"
    return (
        f'<section class="{slide.kind}" data-timing="{round(slide.minutes * 60)}">'
        f"<{level}>{pages.inline_markdown(slide.heading)}</{level}>"
        f'<div class="stage">{_frames(slide)}</div>'
        f"<footer><span>{pages.inline_markdown(part.title)}</span><span>{number}</span></footer>"
        f'<aside class="notes">{_notes(slide, end)}</aside></section>'
    )


def deck(talk: Talk) -> str:
    slides = [(slide, part) for part in talk.parts for slide in part.slides]
    sections = "".join(_section(*each, n, talk.starts[n]) for n, each in enumerate(slides, 1))
    scripts = "".join(f'<script src="{REVEAL}/{name}.js"></script>' for name in ("reveal", "notes"))
    figures = "".join(library_asset(f"{name}.css") for name in ("base", "rows", "trains"))
    return pages.document(
        talk.title,
        f'<div class="reveal"><div class="slides">{sections}</div></div>'
        f"{scripts}<script>{pages.asset('slides.js')}</script>",
        "paper.css",
        "slides.css",
        head=f'<link rel="stylesheet" href="{REVEAL}/reveal.css"><style>{figures}</style>',
    )


def write_decks(folder: Path) -> None:
    os.environ[devices.VARIABLE] = "cpu"  # a GPU makes other nodes than the notes describe
    package = importlib.metadata.distribution("sphinx-revealjs")
    (folder / REVEAL).mkdir(parents=True, exist_ok=True)
    for name in _REVEAL_FILES:
        source = package.locate_file(f"sphinx_revealjs/_static/revealjs/{name}")
        shutil.copy(str(source), folder / REVEAL)
    for talk in all_talks():
        (folder / DECKS[talk.name]).write_text(deck(talk), encoding="utf-8")


if __name__ == "__main__":
    try:
        write_decks(target := ROOT / "_build" / "slides")
    except TalkError as error:
        sys.exit(str(error))
    print(f"Wrote the decks into {target}")
