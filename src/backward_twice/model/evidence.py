"""The plain data from which a diagnosis is made."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from backward_twice.model.edits import StoredFile
from backward_twice.model.graphs import Call, Failure, Graph, Sample
from backward_twice.model.lines import CallStack
from backward_twice.model.scenes import Scene

SECOND_TIME = "Trying to backward through the graph a second time"
IN_PLACE = "modified by an inplace operation"
NO_GRAPH = "does not require grad and does not have a grad_fn"
FROZEN = "requires_grad"  # the operation of a cut that froze parameters
_WENT_ON = "This error did not end your program, because it was caught or came in another thread."


def root_cause(error: BaseException) -> BaseException:
    """Frameworks wrap errors: find the one about autograd, if there is one."""
    current: BaseException | None = error
    for _ in range(10):
        if current is None:
            break
        if is_autograds(current):
            return current
        inner = current.exceptions[0] if isinstance(current, BaseExceptionGroup) else None
        current = inner or current.__cause__ or current.__context__
    return error


def is_autograds(error: BaseException) -> bool:
    messages = (SECOND_TIME, IN_PLACE, NO_GRAPH)
    return isinstance(error, RuntimeError) and any(each in str(error) for each in messages)


def is_explainable(error: BaseException) -> bool:
    """A quick test. An error about None may come from a missing `.grad`."""
    is_about_none = isinstance(error, (AttributeError, TypeError)) and "NoneType" in str(error)
    return is_about_none or is_autograds(root_cause(error))


def fault_note(fault: Exception) -> str:
    return f"backward_twice could not explain this, because of a fault of its own: {fault!r}"


@dataclass(frozen=True)
class InPlaceWrite:
    """An in-place change of the memory from `start` to `stop`."""

    site: CallStack
    when: int  # the index of the latest backward call before it
    start: int = 0
    stop: int = 0
    version: int | None = None  # of the tensor afterwards


@dataclass(frozen=True)
class Optimizer:
    key: int  # its `id`
    name: str | None
    leaves: frozenset[int]  # by `Leaf.key`
    last_step: InPlaceWrite | None


@dataclass(frozen=True)
class ReachableTensor:
    """A tensor that the user's code could reach at the crash."""

    path: str
    is_leaf: bool
    requires_grad: bool
    is_scalar: bool
    node: int | None = None
    site: CallStack | None = None
    is_on_module: bool = False  # an attribute of an `nn.Module`
    shares: frozenset[int] = frozenset()  # for another loss: its nodes in the failing graph
    has_grad: bool = False
    leaf_names: tuple[str, ...] = ()  # what it was computed from; read only for an error about None


@dataclass(frozen=True)
class Cut:
    """An operation that took a tensor with a graph, and gave a value without one."""

    site: CallStack
    operation: str
    was_grad_enabled: bool
    leaves: frozenset[int]  # those that were under the tensor
    scalar_node: int | None = None  # of the tensor, if it was one number


@dataclass(frozen=True)
class Symptom:
    """Something wrong that raised no error."""

    kind: Literal["chain", "list", "unused", "retained", "non_leaf", "idle_term", "idle_model"]
    names: tuple[str, ...]
    made: CallStack | None
    seen: CallStack | None
    count: int = 0
    cut: Cut | None = None
    leaf_names: tuple[str, ...] = ()  # what a tensor that is not a leaf was computed from


@dataclass(frozen=True)
class FileText:
    text: str
    label: str
    stored: StoredFile | None = None
    package: str = ""  # if it is installed


@dataclass(frozen=True)
class Crash:
    kind: str
    message: str
    site: CallStack
    failure: Failure | None = None  # if it was recorded
    graph: Graph | None = None  # of the backward call that raised, if one did
    call_kind: str = "backward"
    retains: bool = False
    is_nested: bool = False
    holdings: tuple[ReachableTensor, ...] = ()
    optimizers: tuple[Optimizer, ...] = ()
    edits: tuple[InPlaceWrite, ...] = ()  # oldest first
    last_made: dict[CallStack, int] = field(default_factory=dict)  # when each line made a node
    cuts: tuple[Cut, ...] = ()  # why the loss has no graph: one for each way into it
    gradient_in_loss: bool = False  # the loss uses a gradient that was taken without a graph
    scene: Scene | None = None  # if it was recorded
    calls: tuple[Call, ...] = ()  # the latest ones that ended well
    samples: tuple[Sample, ...] = ()  # the latest of each line that calls backward


@dataclass(frozen=True)
class Evidence:
    crash: Crash | None = None
    symptoms: tuple[Symptom, ...] = ()
    sources: dict[str, FileText] = field(default_factory=dict)
    faults: tuple[str, ...] = ()  # of ours, which are worth telling even with no finding
    limits: tuple[str, ...] = ()  # of this version of torch
    installed: dict[str, FileText] = field(default_factory=dict)  # libraries' files that ran
    versions: dict[str, str] = field(default_factory=dict)  # of their packages
    cells: dict[str, FileText] = field(default_factory=dict)  # of a live kernel, as they last ran
    models: frozenset[str] = frozenset()  # its variables that hold a module, an optimizer or a leaf
    classes: frozenset[str] = frozenset()  # of the objects that its variables lead to
    leaves: frozenset[int] = frozenset()  # that its variables lead to
    earlier: Evidence | None = None  # the crash before this one, if its graph is still in use
    was_caught: bool = False  # by the program, or by Python at the top of a thread

    @property
    def notes(self) -> tuple[str, ...]:
        return (*[_WENT_ON] * self.was_caught, *self.faults, *self.limits)
