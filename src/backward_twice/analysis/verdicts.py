"""What a fix lab concludes about each version of a loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from backward_twice.analysis.gradients import Match, Status
from backward_twice.model.runs import Raised, Trial

Verdict = Literal["same", "wrong", "different", "error", "unknown"]
Shape = Literal["flat", "jumps once", "grows"]
ABOUT_EQUAL, CLEARLY_MORE = 1.1, 1.2
FEW_BYTES = 64 * 1024  # in a small model, one more variable can double the peak


@dataclass(frozen=True)
class Waste:
    """What a right version spends for nothing, and the version that shows it."""

    kind: Literal["stray gradients", "nodes", "layers", "memory", "retaining"]
    rival: str = ""
    spent: int = 0
    needed: int = 0


@dataclass(frozen=True)
class Result:
    """What one function did.

    `verdict` is "same" if its gradients and trained tensors match the reference's, "wrong" if they
    do not, "different" if they do not and it is meant as another objective, and "error" if it raised.
    It is "unknown" if they could not be compared, and `doubt` then says why.

    `waste` is set if the gradients are right, but another version gets them for less.
    """

    verdict: Verdict
    error: Raised | None
    matches: dict[str, Match]
    peak_bytes: int
    nodes_run: int
    seconds: float | None
    doubt: str = ""
    waste: Waste | None = None
    variables: dict[str, str] = field(default_factory=dict, repr=False)

    def variable(self, name: str) -> str:
        """A key of `matches` as the reader's code spells it, such as `net[0].weight`."""
        return self.variables.get(name, name)

    @property
    def gradients(self) -> dict[str, Status]:
        """For each parameter: "same", "different", "missing" or "unknown"."""
        return {name: match.status for name, match in self.matches.items()}


def verdict_of(error: Raised | None, matches: Mapping[str, Match], is_other: bool) -> Verdict:
    if error:
        return "error"
    statuses = {match.status for match in matches.values() if not match.is_stray}
    if statuses & {"different", "missing"}:
        return "different" if is_other else "wrong"
    return "unknown" if "unknown" in statuses else "same"


def waste_of(
    trial: Trial, matches: Mapping[str, Match], right_ones: Mapping[str, Trial]
) -> Waste | None:
    """A version that spends more of one thing and less of another is a trade, and no waste."""
    if any(match.is_stray for match in matches.values()):
        return Waste("stray gradients")
    found = []
    for name, rival in right_ones.items():
        costs = [
            Waste("nodes", name, trial.nodes_run, rival.nodes_run),
            Waste("layers", name, trial.layers_run, rival.layers_run),
        ]
        if abs(trial.peak_bytes - rival.peak_bytes) > FEW_BYTES:
            costs.append(Waste("memory", name, trial.peak_bytes, rival.peak_bytes))
        if all(each.needed <= ABOUT_EQUAL * each.spent for each in costs):
            found += [each for each in costs if each.spent > CLEARLY_MORE * each.needed]
            found += [Waste("retaining", name)] if trial.retains and not rival.retains else []
    return max(found, key=lambda each: each.spent / max(each.needed, 1), default=None)


def memory_shape(peaks: Sequence[int]) -> Shape:
    """Growth must still go on in the second half. The margins allow for an optimizer's state."""
    middle = max(peaks[: len(peaks) // 2 + 1])
    if len(peaks) >= 4 and peaks[-1] > 1.05 * middle:
        return "grows"
    return "jumps once" if max(peaks) > 1.3 * peaks[0] else "flat"
