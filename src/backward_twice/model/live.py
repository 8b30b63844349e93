"""A running notebook, the cell that repairs it, and what that cell's run showed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from backward_twice.model.lines import SourceLine

STAND_IN = "EarlierGraph"  # the operation that takes the place of a graph which a crash has spent
Operation = tuple[tuple[SourceLine, ...], str]  # equal for the nodes that it makes in all turns


@dataclass(frozen=True)
class NextCell:
    """The reader runs it in place of the cell that failed."""

    text: str
    token: str  # by which `resume` finds this
    taken_from: tuple[str, ...]  # the labels of the cells whose code it has
    edited: tuple[str, ...]  # the labels of the cells and files to edit for good
    definitions: Mapping[str, str]  # each class and function that it replaces, with the old file
    modules: Mapping[str, str]  # the edited text of each imported file
    cut: frozenset[Operation]  # what these have made is only data from now on
    unfinished: frozenset[int]  # the leaves to which the crash may have added part of a gradient
    trainable: frozenset[int]  # those that the loop has trained, and may have frozen for a moment
    expected: Mapping[int, str]  # the leaves that should train, with their names
    held: frozenset[int]  # those of them that an optimizer should update
    crash_turn: int  # how often the failing line had called backward
    rebuilds: bool  # its code makes those leaves anew, as the failing cell did


@dataclass
class Progress:
    """A leaf is listed by its id and by its name, since the run may have made it anew."""

    calls: int = 0
    turns: int = 0  # of the line that has called backward most often
    steps: int = 0
    reached: set[int | str] = field(default_factory=set)
    stepped: set[int | str] = field(default_factory=set)
    stand_ins: set[str] = field(default_factory=set)  # that a line passed in its latest turn
