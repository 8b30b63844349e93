"""Phrases that the causes and the fixes share."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from backward_twice.analysis.source.paths import first_name, steps_of
from backward_twice.model.lines import CallStack, SourceLine

RECORD = "To see the lines, run the program again under `bt.watch()` or `backward-twice run`."


def line_of(stack: CallStack | None) -> SourceLine | None:
    return stack.place if stack else None


def at(
    line: SourceLine | None,
    viewpoint: SourceLine | None,
    otherwise: str = "a line that was not recorded",
) -> str:
    """A line in the same file as `viewpoint` needs no file name."""
    if line is None:
        return otherwise
    is_near = viewpoint and viewpoint.file == line.file
    return f"line {line.line}" + ("" if is_near else f" of {line.label}")


def quoted(names: Sequence[str], otherwise: str) -> str:
    return f"`{names[0]}`" if names else otherwise


def listed(names: Iterable[str], limit: int = 4) -> str:
    words = [f"`{each}`" for each in dict.fromkeys(names)]
    if words[limit:]:
        words[limit:] = [f"{len(words) - limit} more"]
    return joined(words)


def joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def owner_of(parameters: Sequence[str], otherwise: str) -> str:
    """The smallest module that holds all these parameters, or else the first few that hold some."""
    owners = [steps_of(name.rpartition(".")[0] or name) for name in parameters]
    if shared := os.path.commonprefix(owners):
        return f"`{''.join(shared)}`"
    return listed(map(first_name, parameters), 2) or otherwise
