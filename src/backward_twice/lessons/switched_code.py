"""A function's body, with switches that edit it."""

from __future__ import annotations

import ast
import inspect
import itertools
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from backward_twice.capture.frames.cells import show_as
from backward_twice.capture.runs.running import Function
from backward_twice.model.lines import Source

Edits = Mapping[str, str]
_files = itertools.count(1)


@dataclass(frozen=True)
class Row:
    """A line of the body, or one that a switch adds."""

    text: str
    added_by: int | None = None
    edits: tuple[tuple[int, str, str], ...] = ()  # the switch, the old text and the new

    def under(self, setting: Sequence[bool]) -> str | None:
        if self.added_by is not None and not setting[self.added_by]:
            return None
        line = self.text
        for switch, old, new in self.edits:
            line = line.replace(old, new) if setting[switch] else line
        return line if line.strip() or not self.text.strip() else None


class SwitchedCode:
    def __init__(self, function: Any, switches: Sequence[Edits]) -> None:
        self._function = function
        body = _body_of(function)
        added: list[list[Row]] = [[] for _ in range(len(body) + 1)]  # before each line
        edits: list[list[tuple[int, str, str]]] = [[] for _ in body]
        for switch, changes in enumerate(switches):
            for old, new in changes.items():
                index = _only_line_with(old, body)
                line = body[index]
                indent = line[: len(line) - len(line.lstrip())]
                first, *rest = line.replace(old, new).split("\n")
                lines = [first, *(indent + each for each in rest)]
                if not rest:
                    edits[index].append((switch, old, new))
                elif line in lines:
                    at = lines.index(line)
                    added[index] += [Row(each, switch) for each in lines[:at]]
                    added[index + 1] += [Row(each, switch) for each in lines[at + 1 :]]
                else:
                    edits[index].append((switch, line, ""))
                    added[index + 1] += [Row(each, switch) for each in lines]
        self.rows = added[0]
        for line, own, following in zip(body, edits, added[1:], strict=True):
            self.rows += [Row(line, edits=tuple(own)), *following]

    def place_of(self, switch: int) -> int:
        """The row above which a switch stands: the first that it adds, or else edits."""
        adding = (n for n, row in enumerate(self.rows) if row.added_by == switch)
        editing = (n for n, row in enumerate(self.rows) if any(e[0] == switch for e in row.edits))
        return next(itertools.chain(adding, editing))

    def compiled(self, setting: Sequence[bool]) -> tuple[Function, Source]:
        """The function with the edited body, whose lines are numbered from 1."""
        lines = [line for row in self.rows if (line := row.under(setting)) is not None]
        file = f"<workbench {next(_files)}>"
        show_as(file, "".join(f"{line}\n" for line in lines))
        names = ", ".join(inspect.signature(self._function).parameters)
        module: Any = ast.parse(f"def {self._function.__name__}({names}): pass")
        module.body[0].body = ast.parse("\n".join(lines), file).body
        (code,) = filter(inspect.iscode, compile(module, file, "exec").co_consts)
        function = FunctionType(code, self._function.__globals__, None, self._function.__defaults__)
        return function, Source(file, 1, tuple(lines))


def _body_of(function: Any) -> list[str]:
    if not inspect.isfunction(function) or function.__closure__ or function.__name__ == "<lambda>":
        raise TypeError(
            "A workbench needs a function that is defined with `def`, at the top level."
        )
    source = textwrap.dedent(inspect.getsource(function))
    definition: Any = ast.parse(source).body[0]
    lines = source.splitlines()[definition.body[0].lineno - 1 :]
    return textwrap.dedent("\n".join(lines)).split("\n")


def _only_line_with(old: str, body: list[str]) -> int:
    if (times := sum(line.count(old) for line in body)) != 1:
        raise ValueError(
            f"A switch edits {old!r}, which must be in the code once, not {times} times."
        )
    return next(index for index, line in enumerate(body) if old in line)
