"""What a fix lab concludes about each version of a loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from backward_twice.analysis.gradients import Match, Status
from backward_twice.capture.running import Raised

Verdict = Literal["same", "wrong", "different", "error"]
Shape = Literal["flat", "jumps once", "grows"]


@dataclass(frozen=True)
class Result:
    """What one function did.

    `verdict` is "same" if its gradients match the reference's, "wrong" if they do not,
    "different" if they do not and it is meant as another objective, and "error" if it raised.
    """

    verdict: Verdict
    error: Raised | None
    matches: dict[str, Match]
    peak_bytes: int
    nodes_run: int
    seconds: float | None

    @property
    def gradients(self) -> dict[str, Status]:
        """For each parameter: "same", "different" or "missing"."""
        return {name: match.status for name, match in self.matches.items()}


def verdict_of(error: Raised | None, matches: dict[str, Match], is_other: bool) -> Verdict:
    if error:
        return "error"
    if all(match.status == "same" for match in matches.values()):
        return "same"
    return "different" if is_other else "wrong"


def memory_shape(peaks: Sequence[int]) -> Shape:
    """Growth must still go on in the second half. The margins allow for an optimizer's state."""
    middle = max(peaks[: len(peaks) // 2 + 1])
    if len(peaks) >= 4 and peaks[-1] > 1.05 * middle:
        return "grows"
    return "jumps once" if max(peaks) > 1.3 * peaks[0] else "flat"
