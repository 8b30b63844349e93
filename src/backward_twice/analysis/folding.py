"""Groups a long run of nodes into a few boxes.

Only neighbours in an order where inputs come first are grouped, so folding makes no cycle.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from backward_twice.capture.data import Node

MAX_PERIOD = 2_000
PERIODS_TRIED = 24


@dataclass(frozen=True)
class Stretch:
    nodes: tuple[Node, ...]
    repeats: int = 1  # how many times one sequence of operations repeats in it
    is_kept: bool = False


def fold(nodes: Sequence[Node], keep: set[int], limit: int) -> list[Stretch]:
    """Fold `nodes` into about `limit` stretches. Those in `keep` stand alone."""
    stretches = [Stretch((node,), is_kept=node.id in keep) for node in nodes]
    if len(stretches) > limit:
        stretches = _fold_repeats(stretches)
    if len(stretches) > limit:
        stretches = _join_neighbours(stretches, limit, by_line=True)
    if len(stretches) > limit:
        stretches = _join_neighbours(stretches, limit, by_line=False)
    return stretches


def _fold_repeats(singles: list[Stretch]) -> list[Stretch]:
    codes: dict[Hashable, int] = {}
    tokens = [
        -1 - index if single.is_kept else codes.setdefault((node.op, node.place), len(codes))
        for index, single in enumerate(singles)
        for node in single.nodes
    ]
    positions: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index in range(len(tokens)):
        positions[tuple(tokens[index : index + 2])].append(index)

    folded, start = [], 0
    while start < len(tokens):
        later = positions[tuple(tokens[start : start + 2])]
        first = bisect.bisect_right(later, start)
        periods = [each - start for each in later[first : first + PERIODS_TRIED]]
        period, repeats = _best_repeat(tokens, start, periods)
        if repeats > 1 and period * repeats >= 4:
            run = singles[start : start + period * repeats]
            folded.append(Stretch(tuple(single.nodes[0] for single in run), repeats))
            start += period * repeats
        else:
            folded.append(singles[start])
            start += 1
    return folded


def _best_repeat(tokens: list[int], start: int, periods: list[int]) -> tuple[int, int]:
    best = (1, 1)
    for period in periods:
        if period > MAX_PERIOD or (
            best[1] > 1 and period % best[0] == 0 and period < math.prod(best)
        ):
            continue
        end = start + period
        while end < len(tokens) and tokens[end] == tokens[end - period]:
            end += 1
        repeats = (end - start) // period
        if repeats > 1 and period * repeats > math.prod(best):
            best = (period, repeats)
    return best


def _join_neighbours(stretches: list[Stretch], limit: int, *, by_line: bool) -> list[Stretch]:
    """Join what one line made; failing that, join everything but the largest repeats."""
    by_size = sorted((s for s in stretches if s.repeats > 1), key=lambda s: -len(s.nodes))
    large = [each for each in by_size if len(each.nodes) * 8 >= len(by_size[0].nodes)]
    alone = {id(each) for each in (large if by_line else large[: max(1, limit // 4)])}
    runs: list[list[Stretch]] = []
    is_open = False
    for stretch in stretches:
        stands_alone = stretch.is_kept or id(stretch) in alone
        place = stretch.nodes[0].place
        fits = is_open and (not by_line or (place and place == runs[-1][-1].nodes[-1].place))
        if fits and not stands_alone:
            runs[-1].append(stretch)
        else:
            runs.append([stretch])
        is_open = not stands_alone
    return [
        run[0] if len(run) == 1 else Stretch(tuple(node for each in run for node in each.nodes))
        for run in runs
    ]
