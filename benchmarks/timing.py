"""Times rivals in turn, so that a busy machine slows all of them alike."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping


def side_by_side(
    rivals: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, tuple[float, float]]:
    """Each rival's median seconds, and the median of its ratios to the first within a round."""
    for measure in rivals.values():
        measure()
    times = [{name: measure() for name, measure in rivals.items()} for _ in range(rounds)]
    first = next(iter(rivals))
    return {
        name: (
            statistics.median(each[name] for each in times),
            statistics.median(each[name] / each[first] for each in times),
        )
        for name in rivals
    }


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"
