"""Runs the chapters' own code for a talk, but only the cells that a figure needs."""

from __future__ import annotations

import functools
import itertools
import re
import symtable
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from nbformat import NotebookNode

from backward_twice.capture.frames.cells import show_as
from backward_twice.lessons.exercises import all_exercises
from tools.book import advice
from tools.book.chapters import SOURCES, Chapter, tags_of
from tools.workshop.talks import TalkError

_files = itertools.count(1)


@functools.cache
def _chapter(number: str) -> Chapter:
    return Chapter.read(next(SOURCES.glob(f"{number}-*.py")))


def _run(source: str, names: dict[str, Any]) -> None:
    file = f"<talk {next(_files)}>"
    show_as(file, f"{source}\n")
    exec(compile(source, file, "exec", dont_inherit=True), names)


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced())
    for child in table.get_children():
        yield from _globals_read(child)


class ChapterCode:
    """`ChapterCode("03").broken` is what the chapter first calls `broken`."""

    def __init__(self, number: str) -> None:
        self._chapter = _chapter(number)
        self._blocks = advice.named_blocks(self._chapter.prose)
        cells = (each for each in self._chapter.source.cells if each.cell_type == "code")
        lessons = (each for each in cells if "check" not in tags_of(each))
        self._cells = [advice.filled_in(each.source, self._blocks) for each in lessons]
        self._tables = [symtable.symtable(each, "<cell>", "exec") for each in self._cells]
        self._done: set[int] = set()
        # The library looks into no module for names, so graphs say `weight`, and not a path to it.
        self._module = ModuleType("__main__")
        self._run_cell(0)  # the imports

    def __getattr__(self, name: str) -> Any:
        if (index := self._maker(name)) is None:
            raise AttributeError(f"No cell of chapter {self._chapter.number} defines `{name}`.")
        self._run_cell(index)
        return vars(self._module)[name]

    def run(self, source: str, name: str) -> Any:
        """Runs more code after the chapter's, and returns what it gives this name."""
        _run(source, vars(self._module))
        return vars(self._module)[name]

    def cell(self, name: str) -> str:
        """The code of the cell that defines a name."""
        getattr(self, name)
        return self._cells[self._maker(name) or 0]

    def diff(self, name: str) -> str:
        return self._blocks[name]

    def _maker(self, name: str) -> int | None:
        for index, table in enumerate(self._tables):
            if name in table.get_identifiers() and table.lookup(name).is_local():
                return index
        return None

    def _run_cell(self, index: int) -> None:
        if index in self._done:
            return
        self._done.add(index)
        makers = set(map(self._maker, _globals_read(self._tables[index])))
        for earlier in sorted(each for each in makers if each is not None and each < index):
            self._run_cell(earlier)
        _run(self._cells[index], vars(self._module))


@dataclass(frozen=True)
class ChapterExercise:
    """An exercise's cells, from its description to the end of its solution."""

    name: str  # of its check, such as "03-lstm-state"
    chapter: Chapter
    cells: list[NotebookNode]

    @classmethod
    def find(cls, name: str) -> ChapterExercise:
        if name not in all_exercises():
            raise TalkError(
                f"There is no exercise {name!r}. There are: {', '.join(all_exercises())}."
            )
        chapter, groups = _chapter(name[:2]), []
        for cell in chapter.source.cells:
            if "exercise" in tags_of(cell):
                groups.append([cell])
            elif {"starter", "hint", "solution"}.intersection(tags_of(cell)):
                groups[-1].append(cell)
        return cls(
            name, chapter, next(each for each in groups if f'check("{name}"' in each[1].source)
        )

    def _code(self, tag: str) -> str:
        cell = next(c for c in self.cells if c.cell_type == "code" and tag in tags_of(c))
        return str(cell.source.rpartition("lessons.check(")[0].strip())

    @property
    def starter(self) -> str:
        return self._code("starter")

    @property
    def solution(self) -> str:
        return self._code("solution")

    @property
    def listing(self) -> str:
        """The code that its description asks about."""
        return str(re.findall(r"(?s)```python\n(.*?)```", self.cells[0].source)[0])

    def defined(self, name: str, is_solved: bool = True) -> Any:
        """Runs the solution or the starter, and returns what it gives this name."""
        return ChapterCode(self.chapter.number).run(
            self.solution if is_solved else self.starter, name
        )
