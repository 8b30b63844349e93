"""What became of each loss's gradients in one run, and the links that are drawn from that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from backward_twice.model.graphs import Call, Graph

# "read": the program read it, and no update followed. "failed": backward raised on the way there.
Fate = Literal["trains", "read", "unused", "zero", "failed", "none"]
Change = Literal["cut", "added", ""]  # against a reference
BY_HAND = "by hand"


@dataclass(frozen=True)
class Delivery:
    """What became of one loss's gradient for one tensor, over the whole run."""

    fate: Fate
    users: tuple[str, ...] = ()  # as words, such as "through `optimizer`"


@dataclass(frozen=True)
class Turn:
    """A backward call whose graph was copied."""

    call: Call
    graph: Graph
    tensors: dict[int, str]  # the name of each leaf, by its key
    silent: frozenset[int]  # the nodes of single numbers that got a gradient of zero


@dataclass(frozen=True)
class Account:
    """One loss. Its calls share the line of the backward and the line that made the loss."""

    turns: tuple[Turn, ...]
    deliveries: dict[str, Delivery]  # by the tensor's name


@dataclass(frozen=True)
class Ledger:
    accounts: tuple[Account, ...] = ()
    tensors: tuple[str, ...] = ()  # also those that no loss reaches
    modules: frozenset[str] = frozenset()
    unnamed: frozenset[str] = frozenset()  # the tensors whose name is words, and not an expression
    is_complete: bool = True


@dataclass(frozen=True)
class Link:
    """A line of the figure. In the words, backticks mark code."""

    loss: str  # empty if no loss reaches the part
    part: str
    delivery: Delivery
    change: Change = ""
