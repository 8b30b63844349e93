"""The plain data that describes graphs and backward calls."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from backward_twice.model.lines import CallStack, SourceLine
from backward_twice.model.scenes import Scene

# "changed": held, but edited in place since. "packed": left to a hook, as checkpointing does.
State = Literal["held", "changed", "packed", "freed", "unknown"]


@dataclass(frozen=True, slots=True)
class Saved:
    """A tensor that a node saved for backward."""

    name: str
    state: State
    shape: tuple[int, ...] | None = None
    nbytes: int = 0
    address: int = 0  # equal for slots that share memory; 0 if unknown
    is_parameter: bool = False  # or a view of one, which costs the graph no memory


@dataclass(frozen=True)
class Leaf:
    """A tensor whose `.grad` backward fills."""

    key: int
    shape: tuple[int, ...]
    has_grad: bool
    is_parameter: bool
    version: int
    address: int


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """One call of `backward` or `autograd.grad`."""

    index: int  # rises with every recorded call in this process
    site: CallStack
    repetition: int  # 1 the first time that this site calls
    previous: int  # the index of this site's last call; 0 if there was none
    kind: Literal["backward", "grad"]
    retains: bool
    nested: bool
    root_ids: tuple[int, ...]
    leaf_versions: dict[int, int]  # of the leaves under the roots, by `Leaf.key`
    creates_graph: bool = False
    inputs: frozenset[int] = frozenset()  # the ids of the only tensors whose gradient it asks for


class Edge(NamedTuple):
    """One output of one node."""

    node: int
    output: int


class Name(NamedTuple):
    """An expression, such as `model.layers[1].mem`, that held one output of a node."""

    output: int
    path: str


@dataclass(frozen=True)
class Reuse:
    """An operation that took a tensor made before the latest backward call."""

    site: CallStack
    names: tuple[Name, ...]
    scene: Scene | None = None


@dataclass(frozen=True, slots=True)
class Node:
    id: int
    op: str
    sequence: int
    inputs: tuple[Edge, ...] = ()
    saved: tuple[Saved, ...] = ()
    leaf: Leaf | None = None
    site: CallStack | None = None
    made_after: int | None = None  # the index of the latest call before the node was made
    names: tuple[Name, ...] = ()  # as first seen
    live_names: tuple[Name, ...] = ()  # when the graph was read
    reuse: Reuse | None = None
    used_by: Call | None = None  # the first call that ran it
    freed_by: Call | None = None  # the first call that ran it without retaining
    is_scalar: bool = False  # its result is one number

    @property
    def is_freed(self) -> bool:
        return any(saved.state == "freed" for saved in self.saved)

    @property
    def place(self) -> SourceLine | None:
        return self.site.place if self.site else None

    @property
    def sites(self) -> list[CallStack]:
        """Where it was made, used again, run and freed, as far as that was recorded."""
        events = (self, self.reuse, self.used_by, self.freed_by)
        return [each.site for each in events if each and each.site]

    @property
    def name(self) -> str | None:
        known = self.live_names or self.names
        return known[0].path if known else None


@dataclass(frozen=True)
class TorchvizGraph:
    """What `make_dot` returned for a live graph. Its `Digraph` holds only text."""

    dot: Any
    boxes: dict[int, str]  # the name in `dot` of each node, by its id
    shows_saved: bool


@dataclass(frozen=True)
class Graph:
    """An autograd graph at one moment. Every node stands after its inputs."""

    nodes: tuple[Node, ...]
    roots: tuple[Edge, ...]
    ends_early: frozenset[int] = frozenset()  # nodes with inputs that were not read
    torchviz: TorchvizGraph | str | None = None  # if it was asked for: that, or why there is none

    @cached_property
    def by_id(self) -> dict[int, Node]:
        return {node.id: node for node in self.nodes}

    def consumers(self, node: int | None) -> list[Node]:
        """The nodes that take an output of this one."""
        return [each for each in self.nodes if any(edge.node == node for edge in each.inputs)]

    def above(self, *ids: int) -> set[int]:
        """These nodes and all from which backward would reach one of them."""
        reaching = set(ids)
        for node in self.nodes:
            if any(edge.node in reaching for edge in node.inputs):
                reaching.add(node.id)
        return reaching

    def under(self, *ids: int) -> set[int]:
        """These nodes and all that backward would reach from them."""
        reached, pending = set(ids), list(ids)
        while pending:
            for edge in self.by_id[pending.pop()].inputs:
                if edge.node not in reached:
                    reached.add(edge.node)
                    pending.append(edge.node)
        return reached


@dataclass(frozen=True)
class Sample:
    """A backward call that was read in detail: its graph before it ran, and the variables after."""

    call: Call
    graph: Graph
    scene: Scene


@dataclass(frozen=True)
class Failure:
    """A recorded backward call that raised."""

    call: Call
    graph: Graph
    read_before: bool  # else the graph was read afterwards, when the call had freed what it ran
    raiser: int | None
    earlier: tuple[Graph, Graph] | None  # before and after the call that freed the raiser
