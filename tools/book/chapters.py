"""Reads a chapter's text source, and writes the notebooks that are committed beside it."""

from __future__ import annotations

import ast
import copy
import functools
import json
import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jupytext
import nbformat
from nbformat import NotebookNode, v4

from backward_twice.lessons.questions import seal
from tools.book import advice, anchors, appendix

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "notebooks" / "src"
KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}
Audience = Literal["site", "reader", "student", "instructor"]

NEEDS_PACKAGE = """# @title Check that the book's library is installed
import importlib.util

if importlib.util.find_spec("backward_twice") is None:
    raise ModuleNotFoundError(
        "This notebook needs the book's library, backward_twice. In a copy of the repository, run "
        "`make lab`, or `pip install '.[notebook]'`. For Colab, download the self-contained "
        "notebook from this chapter's page in the book: it brings the library with it."
    )"""


def tags_of(cell: NotebookNode) -> list[str]:
    return list(cell.metadata.get("tags", []))


def fold_away(cell: NotebookNode, on_the_site: str = "remove-input") -> NotebookNode:
    """Fold a cell's code in JupyterLab and in Colab, and tag it with what the site does to it."""
    cell.metadata.update(cellView="form", jupyter={"source_hidden": True})
    cell.metadata["tags"] = [*tags_of(cell), on_the_site]
    return cell


def _fold_under_its_title(cell: NotebookNode, audience: Audience) -> NotebookNode:
    """The comment on a cell's first line is all that shows of it while it is folded."""
    if "setup" in tags_of(cell):
        cell.source = f"# The imports\n{cell.source}"
    first, _, code = cell.source.partition("\n")
    if not first.startswith("# "):
        raise ValueError(f"A folded cell starts with its title, as a comment, not with: {first}")
    title = first.removeprefix("# ")
    cell.source = code.lstrip("\n") if audience == "site" else f"# @title {title}\n{code}"
    if "check" in tags_of(cell):
        return fold_away(cell, "remove-cell")
    if audience == "site":
        prompt = f"{title.replace('`', '')} (code)"
        cell.metadata["mystnb"] = {"code_prompt_show": prompt, "code_prompt_hide": prompt}
    return fold_away(cell, "hide-input")


def sealed_question(source: str) -> str:
    """A click on a folded cell opens it, so the cell must not hold the answer in plain text."""
    call: Any = ast.parse(source, mode="eval").body
    question, options, answer = map(ast.literal_eval, [*call.args, call.keywords[0].value])
    parts = (
        textwrap.wrap(each, 88, drop_whitespace=False) for each in (question, seal(options, answer))
    )
    arguments = ("\n".join(f"    {json.dumps(line)}" for line in part) + ",\n" for part in parts)
    return f"# @title Run this cell for a question\nlessons.ask(\n{''.join(arguments)})"


def _with_quiet_errors(source: str) -> str:
    """A check cell is folded, so an error that it expects would look like one in the lesson."""
    lines = source.encode().split(b"\n")  # ast counts columns in bytes
    for call in ast.walk(ast.parse(source)):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "bt.expect_error":
            last: Any = [*call.args, *call.keywords][-1]
            row, column = last.end_lineno - 1, last.end_col_offset
            lines[row] = lines[row][:column] + b", quiet=True" + lines[row][column:]
    return b"\n".join(lines).decode()


def _with_folded_answers(cells: list[NotebookNode]) -> list[NotebookNode]:
    """Fold the prose after a question, up to the first that explains an output, or to a heading."""
    result: list[NotebookNode] = []
    is_answer = has_output = False
    for cell in cells:
        if cell.cell_type == "code":
            is_question = "\nlessons.ask(" in cell.source
            is_answer |= is_question
            has_output = not is_question and (has_output or "check" not in tags_of(cell))
        elif is_answer:
            answer, *rest = re.split(r"(?m)^(?=##+ )", cell.source, maxsplit=1)
            is_answer = not (rest or has_output)
            if answer:
                result.append(_folded("Show the explanation", answer.strip(), "answer"))
                result += map(v4.new_markdown_cell, rest)
                continue
        result.append(cell)
    return result


@functools.cache
def _prose_of(name: str) -> str:
    return Chapter.read(SOURCES / f"{name}.py").prose


def with_appendix(cells: list[NotebookNode]) -> list[NotebookNode]:
    """For a notebook that cannot link to the site."""
    prose = [cell for cell in cells if cell.cell_type == "markdown"]
    last = v4.new_markdown_cell(appendix.appendix("\n".join(cell.source for cell in prose)))
    for cell in prose:
        cell.source = appendix.relinked(cell.source)
    return [*cells, last]


def _folded(summary: str, body: str, tag: str) -> NotebookNode:
    source = f"<details>\n<summary>{summary}</summary>\n\n{body}\n\n</details>"
    return v4.new_markdown_cell(source, metadata={"tags": [tag]})


@dataclass(frozen=True)
class Chapter:
    name: str  # such as "03-fed-back-output"
    source: NotebookNode

    @classmethod
    def read(cls, path: Path) -> Chapter:
        return cls(path.stem, jupytext.read(path, fmt="py:percent"))

    @property
    def number(self) -> str:
        return self.name[:2]

    @property
    def title(self) -> str:
        return str(self.source.cells[0].source.split("\n")[0].removeprefix("# "))

    @property
    def about(self) -> dict[str, Any]:
        return dict(self.source.metadata["chapter"])

    @property
    def path(self) -> Path:
        return ROOT / "notebooks" / f"{self.name}.ipynb"

    @property
    def prose(self) -> str:
        return "\n\n".join(
            each.source for each in self.source.cells if each.cell_type == "markdown"
        )

    def derived(self, original: NotebookNode, audience: Audience) -> NotebookNode:
        """One cell of the source, as an audience gets it."""
        cell, tags = copy.deepcopy(original), tags_of(original)
        cell.metadata = nbformat.from_dict({"tags": tags} if tags else {})
        if cell.cell_type == "markdown":
            cell.source = advice.without_names(cell.source)
            return _folded("Hint", cell.source, "hint") if "hint" in tags else cell
        if cell.source.startswith("lessons.predict("):
            cell.source = sealed_question(cell.source)
            return fold_away(cell)
        cell.source = advice.filled_in(cell.source, advice.named_blocks(self.prose))
        if "check" in tags and audience != "site" and "bt.expect_error(" in cell.source:
            cell.source = _with_quiet_errors(cell.source)
        if {"setup", "folded", "check"}.intersection(tags):
            return _fold_under_its_title(cell, audience)
        if "site-only" in tags:
            cell.metadata["tags"].append("remove-cell")
        if "starter" in tags:
            cell.metadata["tags"].append("remove-output")
        return cell

    def cells(self, audience: Audience) -> list[NotebookNode]:
        cells: list[NotebookNode] = []
        for cell in (self.derived(each, audience) for each in self.source.cells):
            if "solution" in tags_of(cell):
                _add_solution(cells, cell, audience)
            elif audience == "site" or "site-only" not in tags_of(cell):
                cells.append(cell)
        return _with_folded_answers(cells) if audience in ("reader", "student") else cells

    def with_notebook_anchors(self, cells: list[NotebookNode]) -> list[NotebookNode]:
        """Links to the site are left as they are."""
        for cell in cells:
            if cell.cell_type == "markdown":
                cell.source = anchors.for_jupyterlab(cell.source, self.prose, _prose_of)
        return cells

    def notebook(self, cells: list[NotebookNode]) -> NotebookNode:
        for number, cell in enumerate(cells):
            cell["id"] = f"cell-{number}"
        language = {"name": "python", "pygments_lexer": "ipython3"}
        metadata = {"kernelspec": KERNEL, "language_info": language}
        return v4.new_notebook(cells=cells, metadata=metadata)

    def site_text(self) -> str:
        return str(nbformat.writes(self.notebook(self.cells("site"))))

    def committed_text(self) -> str:
        guard = fold_away(v4.new_code_cell(NEEDS_PACKAGE), "remove-cell")
        title, *rest = with_appendix(self.with_notebook_anchors(self.cells("reader")))
        return str(nbformat.writes(self.notebook([title, guard, *rest]))) + "\n"


def _add_solution(cells: list[NotebookNode], cell: NotebookNode, audience: Audience) -> None:
    """It is open for instructors, absent for students, and folded for everyone else."""
    if audience == "instructor":
        if cell.cell_type == "code":
            cells.append(v4.new_markdown_cell("**Solution**"))
        cells.append(cell)
    elif audience != "student":
        if cell.cell_type == "code":
            cells.append(_folded("Solution", f"```python\n{cell.source}\n```", "solution"))
        else:
            cells[-1].source = cells[-1].source.removesuffix("</details>")
            cells[-1].source += f"{cell.source}\n\n</details>"


def all_chapters() -> list[Chapter]:
    return [Chapter.read(path) for path in sorted(SOURCES.glob("[0-9][0-9]-*.py"))]


def main(numbers: list[str]) -> None:
    for path in sorted(SOURCES.glob("[0-9][0-9]-*.py")):
        if not numbers or path.name[:2] in numbers:
            chapter = Chapter.read(path)
            chapter.path.write_text(chapter.committed_text(), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
