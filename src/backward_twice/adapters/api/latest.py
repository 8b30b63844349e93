"""The latest crash, which stays until a run succeeds, and the cells that were offered for it."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from backward_twice.model.evidence import Evidence
from backward_twice.model.findings import Finding
from backward_twice.model.graphs import Call
from backward_twice.model.live import NextCell

MAX_CELLS = 100


@dataclass
class _Latest:
    """Plain data, which keeps no frame and no tensor alive."""

    evidence: Evidence | None = None
    seen_error: tuple[int, int] | None = None  # what `sys.last_value` was when we last looked
    cells: dict[str, NextCell] = field(default_factory=dict)


_latest = _Latest()


def _error_identity() -> tuple[int, int]:
    return id(getattr(sys, "last_value", None)), id(getattr(sys, "last_traceback", None))


def unseen_error() -> BaseException | None:
    """The latest error of a notebook or a REPL, unless it is older than what is remembered."""
    return None if _latest.seen_error == _error_identity() else getattr(sys, "last_value", None)


def remembered() -> Evidence | None:
    return _latest.evidence


def remember(evidence: Evidence | None) -> None:
    _latest.evidence, _latest.seen_error = evidence, _error_identity()


def is_settled_by(calls: Iterable[Call]) -> bool:
    """Whether calls that ended well are those of the program that crashed, and not of another."""
    crash = _latest.evidence.crash if _latest.evidence else None
    if crash is None or crash.graph is None:
        return any(True for _ in calls)
    leaves = {each.leaf.key for each in crash.graph.nodes if each.leaf}
    line = crash.site.place.source.strip() if crash.site.place else None
    return any(
        leaves & each.leaf_versions.keys()
        or (each.site.place and each.site.place.source.strip() == line)
        for each in calls
    )


def offer(findings: Iterable[Finding]) -> None:
    new = {fix.cell.token: fix.cell for each in findings for fix in each.fixes if fix.cell}
    older = [item for item in _latest.cells.items() if item[0] not in new]
    _latest.cells = dict(older[-MAX_CELLS:]) | new


def offered(token: str) -> NextCell | None:
    return _latest.cells.get(token)
