"""Says whether the reader's own run of a repair trains what was predicted."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from backward_twice.analysis.wording import joined, listed
from backward_twice.model.live import NextCell, Progress

MIN_TURNS = 3
PATIENCE = 100  # more turns for a part that only some iterations train


class Verdict(NamedTuple):
    is_good: bool
    text: str


def verdict_on(cell: NextCell | None, progress: Progress, *, has_ended: bool) -> Verdict | None:
    """None while it is too early to say. With no `cell`, the reader has run their own code again."""
    if has_ended and progress.stand_ins:
        return Verdict(
            False,
            f"This run is not right yet. No gradient went through {listed(sorted(progress.stand_ins))}, "
            "whose graph is from before the crash. Run this cell once more, to get the answers.",
        )
    if cell is None:
        return None
    enough = max(MIN_TURNS, cell.crash_turn + 1)
    if not has_ended and progress.turns < enough:
        return None
    span = f"{progress.calls:,} backward call{'s' * (progress.calls != 1)}"
    unreached = _missing(cell, cell.expected, progress.reached)
    unstepped = _missing(cell, cell.held, progress.stepped)
    if (unreached or unstepped) and not (has_ended or progress.turns >= enough + PATIENCE):
        return None
    if unreached:
        return Verdict(
            False, f"This does NOT train as predicted. In {span}, {unreached} got no gradient."
        )
    if unstepped and progress.steps:
        return Verdict(
            False, f"This does NOT train as predicted. In {span}, no optimizer updated {unstepped}."
        )
    if not cell.expected:
        said = f"It ran for {span} with no error. What it trains was not predicted."
    else:
        parts = _parts(cell.expected.values())
        steps = (
            "No optimizer has stepped yet."
            if unstepped
            else ""
            if cell.held
            else "No optimizer holds that."
        )
        verb = "gave a gradient to" if steps else "trained"
        said = f"As predicted, {span} {verb} {parts}. {steps}".rstrip()
    keeping = f" To keep the fix, make the same edit in {joined(cell.edited)}."
    return Verdict(True, said + keeping * bool(cell.edited))


def _missing(cell: NextCell, wanted: Iterable[int], seen: set[int | str]) -> str:
    return _parts(
        cell.expected[key] for key in wanted if seen.isdisjoint((key, cell.expected[key]))
    )


def _parts(names: Iterable[str]) -> str:
    """A layer's name says enough of its weight and its bias."""
    layers = (
        whole if whole and last.startswith(("weight", "bias")) else name
        for name in sorted(names)
        for whole, _, last in [name.rpartition(".")]
    )
    return listed(layers)
