"""What a diagnosis says."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from backward_twice.model.edits import FileChange, patch_of
from backward_twice.model.lines import SourceLine
from backward_twice.model.live import NextCell, Operation

SHOWN = 3  # of the patches, unless a report is verbose
ROLES = ("created", "reused", "freed", "failed", "changed")
Retain = Literal["harmful", "wasteful", "needed", "unproven"]
# Against the gradient that the program asks for as it is written:
#   same       it is that gradient
#   truncated  it stops at the edge of an iteration
#   stopped    it no longer passes through one tensor
#   changed    something else is computed, such as a value from newer parameters
Gradient = Literal["same", "truncated", "stopped", "changed"]


@dataclass(frozen=True)
class Lesson:
    """Where the book teaches a cause."""

    chapter: str
    title: str
    section: str

    @property
    def page(self) -> str:
        anchor = self.section.lower().replace(" ", "-").translate(str.maketrans("", "", ".,?"))
        return f"notebooks/{self.chapter}.html#{anchor}"


@dataclass(frozen=True)
class Check:
    """What came of running a patch. Until it has run, the harm is what the recorded graph predicts."""

    outcome: Literal["passed", "rejected", "not_run"] = "not_run"
    found: tuple[str, ...] = ()  # of a rejected patch, the reason
    harm: tuple[str, ...] = ()  # what no longer gets a gradient
    stops_training: bool = False  # and some of that was being trained
    gradients: Literal["same", "different", "not_compared"] = "not_compared"  # before the crash
    calls: int = 0  # of backward, in its run

    def as_dict(self) -> dict[str, Any]:
        return {**vars(self), "found": list(self.found), "harm": list(self.harm)}


@dataclass(frozen=True)
class Package:
    """An installed one, inside which the old graph is kept or used."""

    name: str
    version: str
    attribute: str  # with its class, if one keeps the tensor
    line: SourceLine
    files: frozenset[str]

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}".strip()

    def as_dict(self, marks: dict[str, Mark]) -> dict[str, Any]:
        def written(place: SourceLine) -> dict[str, Any]:
            return {"file": place.label, "line": place.line}

        own = {role: each.place for role, each in marks.items() if each.place.file in self.files}
        lines = {role: written(own[role]) if role in own else None for role in ROLES}
        named = {"name": self.name, "version": self.version, "attribute": self.attribute}
        return {**named, **written(self.line), **lines}


@dataclass(frozen=True, eq=False)
class Fix:
    kind: str
    text: str
    cost: str  # what it gives up
    id: str = ""  # one kind covers several edits
    gradient: Gradient = "changed"
    changes: tuple[FileChange, ...] = ()  # none if no safe edit is known
    other_ways: tuple[Fix, ...] = ()  # to write the same behaviour
    upstream: tuple[FileChange, ...] = ()  # the same behaviour as an edit of an installed package
    effect: str = ""  # of that edit, in words that name nothing of the user's
    sequel: str = ""  # the later problems that the patch also repairs, each with its edit and cost
    answer: str = ""  # to the finding's question
    trains: tuple[str, ...] = ()  # what trains what afterwards, as sentences
    trained: frozenset[int] = frozenset()  # the leaves that the failing loss then trains
    asks: bool = False  # it is never applied unasked, as when it takes a leaf out of a loss
    changes_the_past: bool = False  # the updates before the crash are not the same
    check: Check = Check()
    # What a running notebook needs to know:
    watched: frozenset[int] = frozenset()  # the leaves that the failing loop then trains
    old_nodes: frozenset[int] = frozenset()  # of the failing graph
    uses_old_graph: bool = False  # a backward still goes through what those nodes' lines make
    cut: frozenset[Operation] = frozenset()  # whose old results are then only data
    cell: NextCell | None = None

    def as_dict(self, folder: str | None = None) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "answer": self.answer,
            "text": f"{self.text} {self.sequel}".strip(),
            "gives_up": self.cost,
            "id": self.id,
            "gradient": self.gradient,
            "trains": list(self.trains),
            "patch": patch_of(self.changes, folder) or None,
            "upstream_patch": patch_of([replace(each, stored=None) for each in self.upstream])
            or None,
            "run_again": list(self.cell.taken_from if self.cell else ()),
            "cell": self.cell.text if self.cell else None,
            "check": self.check.as_dict(),
        }


@dataclass(frozen=True)
class Mark:
    """A line, and its part in the story."""

    place: SourceLine
    note: str
    caller: SourceLine | None = None  # if that is in a package: the user's line that led there


@dataclass(frozen=True)
class Finding:
    kind: str
    cause: str
    lesson: Lesson
    headline: str
    carried_by: tuple[str, ...] = ()
    marks: dict[str, Mark] = field(default_factory=dict)  # by role
    fixes: tuple[Fix, ...] = ()
    retain_graph: Retain = "unproven"
    retain_reason: str = "it has no effect on this."
    is_certain: bool = True  # about the tensor and the lines; the cause is always an inference
    remarks: tuple[str, ...] = ()
    other_causes: tuple[str, ...] = ()  # that also fit, the likeliest first
    question: str = ""  # what only the author knows. Empty if one fix alone is sound
    trains: tuple[str, ...] = ()  # what trains what in the program as it is written
    trials: str = ""  # how its fixes were tried, if they were
    package: Package | None = None
    cell: str = ""  # in a running notebook, the label of the cell in which it showed
    wants_recording: bool = False  # and one more run of that cell would tell more

    @property
    def story(self) -> tuple[object, ...]:
        """Equal for findings that name the same cause at the same lines."""
        return self.kind, self.cause, *((role, each.place) for role, each in self.marks.items())

    @property
    def is_a_crash(self) -> bool:
        return self.kind in ("second_backward", "inplace_version", "no_grad_fn", "grad_none")

    @property
    def needs_a_fix(self) -> bool:
        return not (self.kind == "retained_graph" and self.retain_graph == "needed")

    def as_dict(self, folder: str | None = None) -> dict[str, Any]:
        lines = {
            role: {"file": place.file, "line": place.line}
            for role, each in self.marks.items()
            for place in [each.caller or each.place]
        }
        return {
            "kind": self.kind,
            "cause": self.cause,
            "other_causes": list(self.other_causes),
            "summary": self.headline,
            "certain": self.is_certain,
            "carried_by": list(self.carried_by),
            **{role: lines.get(role) for role in ROLES},
            "retain_graph": self.retain_graph,
            "retain_graph_reason": self.retain_reason,
            "question": self.question or None,
            "trains": list(self.trains),
            "fixes": [fix.as_dict(folder) for fix in self.fixes],
            "package": self.package.as_dict(self.marks) if self.package else None,
            "remarks": list(self.remarks),
            "chapter": self.lesson.page,
        }


def marks(**given: tuple[SourceLine | None, str]) -> dict[str, Mark]:
    return {role: Mark(place, note) for role, (place, note) in given.items() if place}
