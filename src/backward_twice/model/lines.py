"""Lines of the user's source, and the stacks of them at which something ran."""

from __future__ import annotations

import re
from dataclasses import dataclass, field


def is_cell(label: str) -> bool:
    return re.fullmatch(r"cell \d+", label) is not None


@dataclass(frozen=True)
class SourceLine:
    """One line of source."""

    file: str
    line: int
    function: str = field(compare=False)
    source: str = field(compare=False)
    label: str = field(compare=False)  # "train.py" or "cell 7": what a reader calls the file

    def relabel(self, label: str) -> None:
        """A cell gets a new number each time that it runs, and its lines stay the same."""
        object.__setattr__(self, "label", label)


@dataclass(frozen=True, eq=False)
class CallStack:
    """Where something ran. Equal stacks are one object."""

    stack: tuple[SourceLine, ...] = ()  # the user's own lines, innermost first
    library: SourceLine | None = None  # the line of another library that did it for them
    whole: tuple[SourceLine, ...] = ()  # if a library was running: its lines among the user's

    @property
    def place(self) -> SourceLine | None:
        return self.stack[0] if self.stack else None

    @property
    def starts_in_a_cell(self) -> bool:
        return bool(self.stack) and is_cell(self.stack[-1].label)


@dataclass(frozen=True)
class Source:
    """The text of a function. It has no lines if Python has not kept them."""

    file: str = ""
    first: int = 0
    lines: tuple[str, ...] = ()
    arguments: str = ""  # that a `partial` adds
    helpers: dict[str, Source] = field(default_factory=dict)  # the functions among those

    def has(self, place: SourceLine) -> bool:
        return place.file == self.file and 0 <= place.line - self.first < len(self.lines)

    def line_of(self, site: CallStack | None) -> int | None:
        """The line of this function that was running at a site."""
        return next((each.line for each in (site.stack if site else ()) if self.has(each)), None)
