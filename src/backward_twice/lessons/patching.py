"""Applies a diff of the book to the code that it is about, so that the advice can be run."""

from __future__ import annotations

import ast
import inspect
import itertools
import linecache
import re
import textwrap
from typing import Any

from backward_twice.capture.frames.cells import show_as

_GAP = re.compile(r"^ +\.\.\.\n", re.MULTILINE)
_files = itertools.count(1)


def apply_diff(source: str, diff: str) -> str:
    """`source` after `diff`, as a reader would make the edit.

    A line of `...` stands for lines that the diff leaves out. Each part between such lines must
    fit exactly one place, at any indentation.
    """
    lines = source.split("\n")
    for part in _GAP.split(diff):
        marked = [(line[:1] or " ", line[1:]) for line in part.strip("\n").split("\n")]
        if strange := [mark + text for mark, text in marked if mark not in " +-"]:
            raise ValueError(f"A line of a diff starts with +, - or a space: {strange[0]!r}")
        texts = textwrap.dedent("\n".join(text for _, text in marked)).split("\n")
        old, new = (
            [text for (mark, _), text in zip(marked, texts, strict=True) if mark != other]
            for other in "+-"
        )
        start, indent = _only_place(old, lines)
        lines[start : start + len(old)] = _indented(new, indent)
    return "\n".join(lines)


def _indented(lines: list[str], indent: int) -> list[str]:
    return [" " * indent + line if line else "" for line in lines]


def _only_place(old: list[str], lines: list[str]) -> tuple[int, int]:
    """The index of the first line, and how much deeper the code is indented than the diff."""
    places = [
        (start, indent)
        for start, line in enumerate(lines)
        if old and (indent := len(line) - len(old[0])) >= 0
        if lines[start : start + len(old)] == _indented(old, indent)
    ]
    if len(places) != 1:
        wanted = "\n".join(old)
        raise ValueError(f"A diff must fit one place, and this fits {len(places)}:\n{wanted}")
    return places[0]


def _definition(original: Any) -> tuple[str, dict[str, Any]]:
    """The source of a function or a class, and the names that it sees."""
    if not inspect.isclass(original):
        return inspect.getsource(original), inspect.unwrap(original).__globals__
    # `inspect` cannot find a class of a notebook, but the class's methods know their cell.
    members = (getattr(each, "__func__", each) for each in vars(original).values())
    method = next(filter(inspect.isfunction, members))
    cell = linecache.getlines(method.__code__.co_filename)
    (found,) = (
        each
        for each in ast.walk(ast.parse("".join(cell)))
        if isinstance(each, ast.ClassDef) and each.name == original.__name__
    )
    return "".join(cell[found.lineno - 1 : found.end_lineno]), method.__globals__


def patched(original: Any, diff: str) -> Any:
    """A new function or class: `original`, with `diff` applied to its source.

    The lines of `diff` start with `+`, `-` or a space, and `...` stands for lines left out.
    """
    source, names = _definition(original)
    edited = apply_diff(textwrap.dedent(source), diff)
    file = f"<edited {next(_files)}>"
    show_as(file, edited)
    defined: dict[str, Any] = {}
    exec(compile(edited, file, "exec", dont_inherit=True), names, defined)
    (result,) = defined.values()
    return result
