"""The learners' notebooks: one for each turn at the keyboard, and a first one that links to them."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

import jupytext
import nbformat
from nbformat import NotebookNode, v4

from backward_twice import lessons
from tools.book.chapters import Audience, Chapter, all_chapters, fold_away, tags_of
from tools.book.standalone import LOCAL_LINK, needs_of, set_up_cell
from tools.workshop import pages, showing
from tools.workshop.running import ChapterCode, ChapterExercise
from tools.workshop.talks import SOURCES, Slide, Talk

START = "00-start.ipynb"
_CHECK = """# The set-up check: click this line, and press Shift+Enter
import subprocess
import sys

doctor = [sys.executable, "-m", "backward_twice", "doctor"]
done = subprocess.run(doctor, capture_output=True, text=True)
print(done.stdout or done.stderr)
print("Not ready. Show these lines to your teacher." if done.returncode else "Ready")"""
_SCRIPT_START = """import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
images, labels = torch.rand(16, 64), torch.randint(10, (16,))
encoder = nn.Sequential(nn.Linear(64, 8), nn.Tanh())
classifier = nn.Linear(8, 10)
optimizer = torch.optim.SGD([*encoder.parameters(), *classifier.parameters()], lr=0.05)
"""


def _slug(slide: Slide) -> str:
    return re.sub(r"\W+", "-", slide.task.lower()).strip("-")


def path_of(slide: Slide) -> str:
    """From the folder of the notebooks."""
    return f"exercises/{_slug(slide)}.ipynb"


def turns_of(talk: Talk) -> list[Slide]:
    return [each for each in talk.slides if each.kind == "work"]


def _cells(slide: Slide, found: list[ChapterExercise]) -> list[NotebookNode]:
    """The cells of `workshop/exercises/NAME.py`, if there is one, stand in place of the starter's check and hint."""
    own = SOURCES / "exercises" / f"{_slug(slide)}.py"
    cells = [cell for exercise in found for cell in exercise.cells]
    if not own.exists():
        return cells
    (exercise,) = found
    starter = v4.new_code_cell(exercise.starter)
    solution = (each for each in cells if "solution" in tags_of(each))
    return [cells[0], starter, *jupytext.read(own, fmt="py:percent").cells, *solution]


def _notebook(slide: Slide, audience: Audience, wheel: Path) -> NotebookNode:
    found = [ChapterExercise.find(name) for name in slide.exercises]
    setups = [
        c.source for each in found for c in each.chapter.source.cells if "setup" in tags_of(c)
    ]
    imports = "\n".join(dict.fromkeys(filter(None, "\n".join(setups).split("\n"))))
    opening = (
        f"# {slide.task}\n\nFirst choose *Run > Run All Cells*. Then work on each exercise, and run "
        "its cell again with Shift+Enter, until its check says *Solved*."
    )
    cells = [v4.new_markdown_cell(opening), v4.new_code_cell(imports, metadata={"tags": ["setup"]})]
    sheet = Chapter(_slug(slide), v4.new_notebook(cells=[*cells, *_cells(slide, found)]))
    title, *rest = sheet.cells(audience)
    for cell in rest:
        if cell.cell_type == "markdown":  # it has to make sense alone, with no chapter round it
            cell.source = re.sub(r"(?s)\s+See also\s.*", "", cell.source)
            cell.source = re.sub(r"(?m)^### (\d\. )?", "## ", LOCAL_LINK.sub(r"\1", cell.source))
    return sheet.notebook([title, set_up_cell(wheel, needs_of(imports)), *rest])


def _start(talks: list[Talk]) -> NotebookNode:
    links = ([f"[{each.task}]({path_of(each)})" for each in turns_of(talk)] for talk in talks)
    lengths = [talk.title.rpartition(": ")[2] for talk in talks]
    table = pages.markdown_table(lengths, itertools.zip_longest(*links, fillvalue=""))
    cells = [
        v4.new_markdown_cell(
            "# Start here\n\nRun the cell below. Its last line should be **Ready**."
        ),
        fold_away(v4.new_code_cell(_CHECK)),
        v4.new_markdown_cell(
            f"## The exercises\n\nClick one when your teacher says so.\n\n{table}"
        ),
    ]
    return all_chapters()[0].notebook(cells)


def script() -> str:
    """`train.py`: the slides' loop with the encoder and the classifier, as a whole program."""
    return f"{_SCRIPT_START}\n{showing.body(ChapterCode('04').tiny_loop)}\n"


def write_exercises(talks: list[Talk], audience: Audience, wheel: Path, folder: Path) -> None:
    with showing.quietly():
        lessons.write_project(folder / "exercises" / "river")
    (folder / "train.py").write_text(script(), encoding="utf-8")
    nbformat.write(_start(talks), folder / START)
    for path, slide in {path_of(each): each for talk in talks for each in turns_of(talk)}.items():
        nbformat.write(_notebook(slide, audience, wheel), folder / path)
