"""What running one version of a loop leaves behind."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from backward_twice.model.graphs import Call, Failure, Graph, Node
from backward_twice.model.lines import CallStack, Source, SourceLine

Kind = Literal["setup", "line", "backward", "step"]


@dataclass(frozen=True)
class Raised:
    """An exception as plain data: the exception itself would keep its frames' tensors alive."""

    kind: str
    message: str
    site: CallStack
    failure: Failure | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@dataclass(frozen=True)
class Trial:
    error: Raised | None
    nodes_run: int
    hit_limit: bool  # `nodes_run` is then a lower bound
    layers_run: int  # forward operations that used a parameter
    retains: bool
    calls: int
    iteration: int  # how often the first backward line was called
    peaks: tuple[int, ...]  # tensor memory, for each iteration
    allocator_peaks: tuple[int, ...]  # the same from CUDA's allocator, if asked for
    graphs: tuple[tuple[Call, Graph], ...]  # for each backward line, as its second call found it
    # The reader's names for the trained tensors that the function made, which we only number.
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def peak_bytes(self) -> int:
        return max(self.peaks, default=0)


@dataclass(frozen=True)
class Event:
    kind: Kind
    lines: tuple[SourceLine, ...]  # from the replayed function inwards
    iteration: int
    nodes: dict[int, Node]  # those alive afterwards; for a backward that fails, as it began
    ran: frozenset[int] = frozenset()
    failed: bool = False
    graphless: frozenset[str] = frozenset()  # the names of tensors that have no node


@dataclass(frozen=True)
class Timeline:
    events: tuple[Event, ...]
    sources: dict[tuple[str, str], Source]  # by file and function
    error: Raised | None
    hit_limit: bool
