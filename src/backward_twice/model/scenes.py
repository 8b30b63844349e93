"""What the program's variables held at one moment, as plain data."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from backward_twice.model.lines import CallStack, SourceLine

Kind = Literal["tensor", "tuple", "namedtuple", "list", "dict", "frozen", "object"]
IN_CLOSURE = "@"  # starts the step from a function to a variable that it has captured


@dataclass(frozen=True, slots=True)
class Thing:
    """One object. It has the same key in every scene. A tensor's key is also that of its leaf."""

    kind: Kind
    classes: tuple[str, ...]  # the names of its class and of the bases
    members: Mapping[str, int] = field(default_factory=dict)  # by steps such as ".cell" or "[0]"
    length: int = 0
    is_uniform: bool = True  # all its entries have one type
    node: int | None = None  # of a tensor with a graph
    output: int = 0
    site: CallStack | None = None
    retains_grad: bool = False
    has_hooks: bool = False  # of a module: some run before each call


@dataclass(frozen=True)
class Frame:
    line: SourceLine
    variables: Mapping[str, int]  # the global ones too
    indices: Mapping[str, str]  # the whole numbers and texts among them, as they are written
    is_installed: bool = False


@dataclass(frozen=True, eq=False)
class Scene:
    """It has only the objects that lead to an optimizer, or to a tensor that needs a gradient."""

    frames: tuple[Frame, ...]  # outermost first
    things: Mapping[int, Thing]

    @cached_property
    def parents(self) -> Mapping[int, list[tuple[int, str]]]:
        found = defaultdict(list)
        for key, thing in self.things.items():
            for step, member in thing.members.items():
                found[member].append((key, step))
        return found

    def within(self, files: Collection[str]) -> Scene:
        """What the code of these files can see."""
        frames = tuple(
            each for each in self.frames if each.line.file in files or not each.is_installed
        )
        if len(frames) == len(self.frames):
            return self
        pending = [key for each in frames for key in each.variables.values()]
        kept = set(pending)
        while pending:
            new = set(self.things[pending.pop()].members.values()) - kept
            kept |= new
            pending += new
        return Scene(frames, {key: each for key, each in self.things.items() if key in kept})

    def paths_from(
        self, variables: Mapping[str, int], skipping: str = IN_CLOSURE
    ) -> dict[int, str]:
        """The shortest expression for everything that these variables lead to."""
        paths: dict[int, str] = {}
        pending = deque(variables.items())
        while pending:
            path, key = pending.popleft()
            if key not in paths:
                paths[key] = path
                pending += (
                    (path + step, member)
                    for step, member in self.things[key].members.items()
                    if not step.startswith((IN_CLOSURE, "[...]", skipping))
                )
        return paths

    def entries(self, key: int) -> set[int]:
        """The object itself and, if it is a container, all that is in it, however deep."""
        found, pending = {key}, [key]
        while pending:
            thing = self.things[pending.pop()]
            new = set(thing.members.values()) - found if thing.kind != "object" else set()
            found |= new
            pending += new
        return found

    @cached_property
    def tensors(self) -> Mapping[tuple[object, int], list[int]]:
        """Those with a graph, by their node and output, and also by their site and output."""
        found: dict[tuple[object, int], list[int]] = defaultdict(list)
        for key, thing in self.things.items():
            for mark in (thing.node, thing.site) if thing.node is not None else ():
                found[mark, thing.output].append(key)
        return found
