"""Compares a run with the journal of a reference, update by update, while it runs.

Two right loops round differently, and training makes that gap grow until it looks like a mistake.
So whatever agrees with the reference within rounding is replaced by the reference's own numbers.
Each update then starts level, and only a real difference can last.
The values at the end are compared too, so a change that no update accounts for still counts.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from backward_twice.model.journal import (
    Array,
    Entry,
    History,
    Journal,
    Kink,
    Reading,
    are_equal,
    length,
)

Status = Literal["same", "different", "missing", "unknown"]
NOISE = 8  # roundings of the largest gradient so far: a difference below that means nothing
DRIFT = 0.01  # of all that a tensor has moved: rounding may grow to this if nothing levels it
# A gradient may have come and been cleared, so this does not say that there was none.
NOT_TRAINED = "is not trained"
ONLY_ZEROS = "gets a gradient of zero"
TOO_COARSE = "this run computes in a type too coarse to tell that from rounding"
TOO_LONG = "the run is too long to keep all of the reference's gradients"
AT_A_KINK = (
    "rounding has put a value on the other side of a kink, such as a ReLU's zero, where the "
    "gradient jumps. Try float64, or other data"
)
ENDS_OTHERWISE = "it ends with other values"


@dataclass(frozen=True)
class Match:
    status: Status
    difference: float  # the largest over all updates, relative to the reference's norm
    detail: str = ""
    first_step: int = 0  # the update at which it differs, from 0
    updates: int = 0  # that were compared
    is_stray: bool = False  # a gradient that nothing uses, and so no reason to call a run wrong


def tolerance(epsilon: float, is_on_gpu: bool) -> float:
    """Relative. A GPU gets more room, because cuDNN computes float32 with fewer bits."""
    if epsilon < 1e-10:
        return 1e-8
    if epsilon < 1e-5:
        return 2e-3 if is_on_gpu else 1e-4
    return max(4 * epsilon, 5e-3)


@dataclass(frozen=True)
class _Gap:
    status: Status
    relative: float
    doubt: str = ""
    wanted: Array | None = None  # set if it is near enough to take the reference's place


@dataclass
class _Progress:
    position: int = 0  # of the reference's next update
    updates: int = 0
    extra: int = 0  # updates past the reference's last
    worst: float = 0.0
    has_gradient: bool = False
    leftover: Reading | None = None
    is_last_word: bool = False
    by_hand: bool = False
    crossings: int = 0  # the run's count when this tensor was last level with the reference
    end: _Gap | None = None
    problems: list[Match] = field(default_factory=list)


def _doubted(gap: _Gap, doubt: str) -> _Gap:
    return _Gap("unknown", gap.relative, doubt)


def _entries(history: History) -> list[Entry]:
    return [*history.gradients, *filter(None, [history.leftover])]


def has_any_gradient(journal: Journal) -> bool:
    return any(
        each.norm != 0 for history in journal.histories.values() for each in _entries(history)
    )


def is_finite(journal: Journal) -> bool:
    histories = journal.histories.values()
    return all(math.isfinite(each.norm) for history in histories for each in _entries(history))


class Follower:
    """The audience of a run that is being judged. `matches` gives the result afterwards."""

    def __init__(self, reference: Journal) -> None:
        self._journal = reference
        self._progress: defaultdict[str, _Progress] = defaultdict(_Progress)
        norms = ([each.norm for each in _entries(one)] for one in reference.histories.values())
        totals = (math.hypot(*each) for each in itertools.zip_longest(*norms, fillvalue=0.0))
        self._scales = list(itertools.accumulate(totals, max))
        self._crossings = 0  # kinks at which this run and the reference took different sides
        self._has_unseen_changes = reference.has_unseen_changes

    def _history(self, name: str) -> History:
        return self._journal.histories.get(name) or History()

    def _gap(self, mine: Reading, theirs: Entry, size: float, noise: float) -> _Gap:
        """`size` is what the difference is relative to, and `noise` a difference that is none."""
        wanted = self._journal.read(theirs)
        if wanted is None:
            return _Gap("unknown", 0.0, TOO_LONG)
        if wanted.shape != mine.values.shape:
            return _Gap("different", math.inf)
        if are_equal(mine.values, wanted):
            return _Gap("same", 0.0)
        with np.errstate(invalid="ignore", over="ignore"):
            distance = length(mine.values - wanted)
        if distance <= noise:
            return _Gap("same", 0.0, wanted=wanted)
        relative = distance / size if size and math.isfinite(distance) else math.inf
        precision = theirs.precision
        if relative <= tolerance(precision.epsilon, precision.is_on_gpu):
            return _Gap("same", relative, wanted=wanted)
        coarsest = max(precision.coarsest, mine.precision.coarsest)
        if relative <= tolerance(coarsest, precision.is_on_gpu):
            return _Gap("unknown", relative, TOO_COARSE, wanted)
        return _Gap("different", relative)

    def _excused(self, progress: _Progress, gap: _Gap, theirs: Entry) -> _Gap:
        """A difference that follows the crossing of a kink may come from that alone."""
        has_crossed = self._crossings > progress.crossings
        if gap.status == "different" and has_crossed and math.isfinite(gap.relative):
            return _Gap("unknown", gap.relative, AT_A_KINK, self._journal.read(theirs))
        return gap

    def _moved(self, earlier: Entry | None, later: Entry) -> float:
        before, now = earlier and self._journal.read(earlier), self._journal.read(later)
        if isinstance(before, np.ndarray) and now is not None and before.shape == now.shape:
            return 0.0 if are_equal(now, before) else length(now - before)
        return 0.0

    def _gradient_gap(self, mine: Reading, theirs: Entry, position: int) -> _Gap:
        # A gradient that is zero in theory, or nearly converged, is rounding noise in practice.
        noise = NOISE * min(theirs.precision.coarsest, 1e-4) * self._scales[position]
        return self._gap(mine, theirs, theirs.norm, noise)

    def _next_gradient(self, name: str, mine: Reading) -> tuple[int, _Gap | None]:
        """The reference's next update. One with a gradient of zeros may be left out."""
        wanted = self._history(name).gradients
        for position in range(self._progress[name].position, len(wanted)):
            gap = self._gradient_gap(mine, wanted[position], position)
            if gap.status != "different" or wanted[position].norm or not self._more(name, position):
                return position, self._excused(self._progress[name], gap, wanted[position])
        return len(wanted), None

    def _more(self, name: str, position: int) -> bool:
        return any(each.norm for each in self._history(name).gradients[position:])

    def _values_gap(self, name: str, mine: Reading) -> tuple[_Gap, bool] | None:
        """How far the tensor is from the reference's, and whether that one changed it by hand."""
        position, values = self._progress[name].position, self._history(name).values
        if (theirs := values.get(position)) is None:
            return None
        moved = self._moved(values.get(position - 1) or self._history(name).start, theirs)
        gap = self._gap(mine, theirs, moved, 2 * theirs.precision.epsilon * theirs.norm)
        return self._excused(self._progress[name], gap, theirs), theirs.by_hand

    def recognise(self, start: Reading, taken: Container[str]) -> str | None:
        norm = length(start.values)
        for name, history in self._journal.histories.items():
            if name not in taken and history.start and history.start.norm == norm:
                theirs = self._journal.read(history.start)
                if theirs is not None and are_equal(theirs, start.values):
                    return name
        return None

    def hear_start(self, name: str, reading: Reading) -> None:
        """A different start shows in the gradients, or at the end."""

    def hear_unseen_change(self) -> None:
        self._has_unseen_changes = True

    def hear_kinks(self, kinks: Iterable[Kink]) -> None:
        for mine in kinks:
            known = self._journal.kinks.get(mine.column, ())
            if mine not in known:
                sides = {each.side for each in known if abs(each.mark - mine.mark) <= mine.near}
                self._crossings += bool(sides) and mine.side not in sides

    def hear_end(self, name: str, reading: Reading, *, is_trained: bool) -> None:
        progress, history = self._progress[name], self._history(name)
        if (theirs := history.end) is None:
            return
        moved = self._moved(history.start, theirs)
        is_trained |= history.is_trained
        if not (is_trained or moved):
            return
        gap = self._gap(reading, theirs, moved, 2 * theirs.precision.epsilon * theirs.norm)
        was_levelled = 0 < progress.updates == len(history.gradients)
        if gap.status != "different":
            progress.end = replace(gap, wanted=None)
        elif reading.is_guess or theirs.is_guess:
            progress.end = _doubted(gap, f"the last update of `{name}` could not be read")
        elif not is_trained:
            progress.end = _doubted(gap, f"`{name}` gets no gradient, but ends with other values")
        elif gap.relative < DRIFT and not was_levelled:
            progress.end = _doubted(gap, f"`{name}` ends nearly the same, which may be rounding")
        else:
            progress.end = replace(self._excused(progress, gap, theirs), wanted=None)

    def steer_gradient(self, name: str, gradient: Reading) -> Array | None:
        _, gap = self._next_gradient(name, gradient)
        return gap.wanted if gap else None

    def steer_values(self, name: str, reading: Reading) -> Array | None:
        found = self._values_gap(name, reading)
        return found[0].wanted if found else None

    def hear_update(self, name: str, gradient: Reading) -> None:
        progress, wanted = self._progress[name], self._history(name).gradients
        is_zero = not gradient.values.any()
        progress.has_gradient |= not is_zero
        progress.updates += 1
        position, gap = self._next_gradient(name, gradient)
        if gap is None:
            progress.extra += not is_zero
            return
        progress.position = position + 1
        # Where `autograd.grad` gave it, only the change of the tensor shows what was used.
        if not (gradient.is_guess or wanted[position].is_guess):
            when = f"from step {position + 1}" if len(wanted) > 1 else ""
            self._note(progress, gap, when, position)

    def hear_values(self, name: str, reading: Reading) -> None:
        progress, found = self._progress[name], self._values_gap(name, reading)
        progress.by_hand |= reading.by_hand
        if found is None or progress.extra or not progress.position:
            return
        gap, is_theirs_by_hand = found
        detail = f"update {progress.position} changes it by another amount"
        if not (reading.by_hand or is_theirs_by_hand):
            detail = f"optimizer step {progress.position} moves it by another amount"
        if all(each.status != "different" for each in progress.problems):
            self._note(progress, gap, detail, progress.position - 1)
        if not progress.problems:
            progress.crossings = self._crossings

    def hear_leftover(self, name: str, gradient: Reading, *, is_last_word: bool) -> None:
        progress = self._progress[name]
        progress.leftover, progress.is_last_word = gradient, is_last_word

    def _note(self, progress: _Progress, gap: _Gap, detail: str, position: int) -> None:
        progress.worst = max(progress.worst, gap.relative)
        if gap.status != "same" and all(each.status != gap.status for each in progress.problems):
            progress.problems.append(Match(gap.status, gap.relative, gap.doubt or detail, position))

    def matches(self) -> dict[str, Match]:
        names = {**self._journal.histories, **self._progress}
        found = {name: self._match(self._progress[name], self._history(name)) for name in names}
        return {name: match for name, match in found.items() if match}

    def _match(self, progress: _Progress, history: History) -> Match | None:
        match, end = self._match_updates(progress, history), progress.end
        if end is None:
            return match
        last = max(progress.position - 1, 0)
        ended = Match(end.status, end.relative, end.doubt, last, progress.updates)
        if end.status == "different":
            ended = replace(ended, detail=ENDS_OTHERWISE)
        if self._has_unseen_changes and progress.updates != len(history.gradients):
            # The updates cannot be paired, so only the values at the end say anything.
            doubts = (each for each in progress.problems if each.status == "unknown")
            if end.status != "different":
                return next(doubts, ended)
        if end.status == "same" or (match and match.status != "same" and not match.is_stray):
            return match
        return ended

    def _match_updates(self, progress: _Progress, history: History) -> Match | None:
        # Of a tensor that trains, a last gradient counts only if no optimizer steps after it.
        trains = bool(progress.updates or history.gradients)
        mine = progress.leftover if progress.is_last_word or not trains else None
        theirs = history.leftover if history.is_last_word or not trains else None
        has_mine = progress.has_gradient or bool(mine and mine.values.any())
        has_theirs = any(each.norm for each in (*history.gradients, *filter(None, [theirs])))
        if not (has_mine or has_theirs):
            return None
        if not has_mine and not (progress.updates or mine):
            return Match("missing", 1.0, NOT_TRAINED)
        if not has_theirs and not (history.gradients or theirs):
            is_stray = not trains and not progress.is_last_word
            return Match("different", math.inf, "the reference gives it none", is_stray=is_stray)
        if progress.extra or any(each.norm for each in history.gradients[progress.position :]):
            by_hand = progress.by_hand or any(each.by_hand for each in history.values.values())
            noun = "update" if by_hand or not progress.updates else "optimizer step"
            counts = f"{progress.updates} {noun}{'s' * (progress.updates != 1)}"
            return Match("different", math.inf, f"{counts}, not {len(history.gradients)}")
        self._compare_leftovers(progress, mine, theirs, len(history.gradients))
        if not progress.problems:
            return Match("same", progress.worst, updates=progress.updates)
        first = min(progress.problems, key=lambda each: each.status != "different")
        if first.status == "different" and not has_mine:
            return Match("missing", 1.0, ONLY_ZEROS)
        return Match(first.status, progress.worst, first.detail, first.first_step, progress.updates)

    def _compare_leftovers(
        self, progress: _Progress, mine: Reading | None, theirs: Entry | None, position: int
    ) -> None:
        if mine and theirs:
            gap = self._excused(progress, self._gradient_gap(mine, theirs, position), theirs)
        elif (mine and mine.values.any()) or (theirs and theirs.norm):
            gap = _Gap("different", math.inf)
        else:
            return
        self._note(progress, gap, "after the last update" if position else "", position)
