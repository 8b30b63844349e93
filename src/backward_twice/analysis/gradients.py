"""Compares the gradients of one run with those of a reference."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from backward_twice.capture.trial import Gradient

Gradients = Mapping[str, Sequence[Gradient]]
Status = Literal["same", "different", "missing"]


@dataclass(frozen=True)
class Match:
    status: Status
    difference: float  # the largest over all steps, relative to the reference's norm
    detail: str = ""
    first_step: int = 0  # at which it differs, from 0


def tolerance(gradient: Gradient) -> float:
    """Relative. A GPU gets more room, because cuDNN computes float32 with fewer bits."""
    if gradient.epsilon < 1e-10:
        return 1e-8
    if gradient.epsilon < 1e-5:
        return 2e-3 if gradient.is_on_gpu else 1e-4
    return 8 * gradient.epsilon


def _norm(gradient: Gradient) -> float:
    return 0.0 if gradient.values is None else _length(gradient.values)


def _length(values: np.ndarray) -> float:
    return float(np.linalg.norm(np.abs(values).astype(np.float64).ravel()))


def has_any(gradients: Gradients) -> bool:
    return any(_norm(each) != 0 for copies in gradients.values() for each in copies)


def compare_gradients(found: Gradients, reference: Gradients) -> dict[str, Match]:
    norms = [[_norm(each) for each in copies] for copies in reference.values()]
    totals = [math.hypot(*step) for step in itertools.zip_longest(*norms, fillvalue=0.0)]
    return {
        name: _match(found.get(name, ()), reference.get(name, ()), totals)
        for name in {**reference, **found}
        if has_any({name: [*found.get(name, ()), *reference.get(name, ())]})
    }


def _match(found: Sequence[Gradient], wanted: Sequence[Gradient], totals: list[float]) -> Match:
    if not has_any({"": wanted}) and len(found) != len(wanted):
        return Match("different", math.inf, "the reference gives it none")
    steps, wanted_steps = (sum(each.at_step for each in copies) for copies in (found, wanted))
    if steps != wanted_steps and has_any({"": found}):
        return Match("different", math.inf, f"{steps} optimizer steps, not {wanted_steps}")
    if len(found) != len(wanted):
        return Match("missing", 1.0, "gets no gradient")
    worst, first_miss = 0.0, None
    for step, (mine, theirs) in enumerate(zip(found, wanted, strict=True)):
        distance, norm = _distance(mine, theirs), _norm(theirs)
        # A gradient that is zero in theory is rounding noise in practice.
        noise = min(theirs.epsilon, 1e-4) * totals[step] if math.isfinite(totals[step]) else 0.0
        if distance <= noise and (mine.values is not None or norm == 0):
            continue
        relative = distance / norm if norm and math.isfinite(distance) else math.inf
        worst = max(worst, relative)
        if first_miss is None and not relative <= tolerance(theirs):
            first_miss = step
    if first_miss is None:
        return Match("same", worst)
    if not has_any({"": found}):
        return Match("missing", 1.0, "gets no gradient")
    if not has_any({"": wanted}):
        return Match("different", math.inf, "the reference gives it none")
    return Match(
        "different", worst, f"from step {first_miss + 1}" if len(wanted) > 1 else "", first_miss
    )


def _distance(mine: Gradient, theirs: Gradient) -> float:
    if mine.values is None or theirs.values is None:
        return _norm(mine) + _norm(theirs)
    if mine.values.shape != theirs.values.shape:
        return math.inf
    with np.errstate(invalid="ignore"):
        return _length(mine.values - theirs.values)
