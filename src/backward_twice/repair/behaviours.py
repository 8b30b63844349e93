"""The fifth stage: moves with the same effect are one behaviour, and behaviours have one order.

1. Every part that trained still trains, and no term of a loss is left with nothing to train.
2. What had worked stays as it was: the updates before the crash are the same.
3. Each step uses the terms that the program was written to use. None is lost, and none is added.
4. The values that are computed stay the same.
5. Time and memory for each step stay flat, and the diff is small.

A breach demotes a behaviour, and never hides it: the author may want exactly that.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from backward_twice.model.findings import Gradient
from backward_twice.repair import signs
from backward_twice.repair.boundary import Age
from backward_twice.repair.effects import Effect
from backward_twice.repair.moves.base import Move, Problem
from backward_twice.repair.moves.caches import cache_of
from backward_twice.repair.moves.cutting import cuts, is_optimized
from backward_twice.repair.moves.keeping import goes_out_of_date, keeps
from backward_twice.repair.moves.merging import merges
from backward_twice.repair.moves.rebuilding import rebuilds
from backward_twice.repair.moves.resetting import resets

Family = Literal["cut", "reset", "rebuild", "merge", "keep"]


class Kind(NamedTuple):
    family: Family
    name: str  # in the JSON
    gradient: Gradient
    cost: str


_AFRESH = "No value then goes from one iteration into the next."
_LONGER = "The graph of every turn then stays in memory until that backward."
# In order of cost. Of the moves that make one behaviour, the earliest here is shown.
KINDS = {
    "non_reentrant": Kind("keep", "non_reentrant_checkpoint", "same", "This costs nothing."),
    "keep_as_leaf": Kind("cut", "no_grad_or_detach_constant", "stopped", "What it was computed from is then not optimized."),
    "detach_state": Kind("cut", "detach_carried_state", "truncated", "No gradient then reaches an earlier iteration."),
    "detach_data": Kind("cut", "no_grad_or_detach_constant", "stopped", "No gradient then passes through it."),
    "detach_anew": Kind("cut", "no_grad_or_detach_constant", "stopped", "The values are then those of the trained model."),
    "detach_for_one_loss": Kind("cut", "detach_for_other_model", "stopped", "That loss then sends no gradient through it."),
    "drop_call": Kind("merge", "remove_duplicate_backward", "changed", "Its gradient is then counted once."),
    "sum_losses": Kind("merge", "sum_losses", "same", "The gradients are then added, and cannot be read apart."),
    "sum_iterations": Kind("merge", "sum_losses", "same", _LONGER),
    "cut_and_resume": Kind("merge", "cut_and_resume", "same", "The first graph then stays in memory during the loop."),
    "skip_cache": Kind("rebuild", "recompute_in_loop", "changed", "That takes the time which the cache saved."),
    "clone_view": Kind("reset", "out_of_place", "changed", "One more tensor is then in memory."),
    "empty_list": Kind("reset", "detach_carried_state", "changed", "Each entry is then used only once."),
    "own_reset": Kind("reset", "detach_carried_state", "changed", _AFRESH),
    "start_afresh": Kind("reset", "detach_carried_state", "changed", _AFRESH),
    "create_graph": Kind("keep", "create_graph", "changed", "That backward pass is then recorded too, which takes memory."),
    "retain": Kind("keep", "retain_graph_is_right", "same", "The saved tensors then stay in memory for longer."),
    "recompute": Kind("rebuild", "recompute_in_loop", "changed", "That takes one more forward pass."),
    "make_parameter": Kind("rebuild", "make_leaf", "changed", "It then trains freely, from the same first value."),
    "step_later_apart": Kind("merge", "reorder_step", "same", "Both losses then see the parameters from before the steps."),
    "one_step": Kind("merge", "sum_losses", "changed", _LONGER),
}  # fmt: skip

_ONE_OF_A_KIND = (
    "create_graph",
    "detach_anew",
    "make_parameter",
    "step_later_apart",
    "one_step",
    "sum_iterations",
)


@dataclass(frozen=True)
class Behaviour:
    move: Move
    effect: Effect
    values: str  # what it computes differently. Empty if nothing
    changes_the_past: bool
    fallbacks: tuple[Move, ...] = ()  # dearer moves with the same effect
    is_favoured: bool = False  # the graph has a sign that the author meant it

    @property
    def kind(self) -> Kind:
        return KINDS[self.move.id]

    @property
    def stops_training(self) -> bool:
        return bool(self.effect.stopped or self.effect.idle_terms)

    @property
    def changes_a_link(self) -> bool:
        return bool(self.effect.lost or self.effect.added or self.effect.weakens)

    @property
    def is_sound(self) -> bool:
        return not (self.stops_training or self.changes_the_past or self.changes_a_link)

    @property
    def rank(self) -> tuple[object, ...]:
        breaches = (
            self.changes_the_past,
            self.changes_a_link,
            bool(self.values),
        )
        return self.stops_training, not self.is_favoured, *breaches, [*KINDS].index(self.move.id)


def moves_of(problem: Problem) -> list[Move]:
    is_leaf = any(is_optimized(problem, each) for each in problem.flow.keepers)
    families = (
        [cuts]
        if is_leaf and problem.boundary.age is Age.CARRIED
        else [cuts, resets, rebuilds, merges, keeps]
    )
    return [problem.on_the_callers_side(each) for family in families for each in family(problem)]


def behaviours_of(problem: Problem, moves: list[Move]) -> list[Behaviour]:
    """The best first."""
    found: dict[object, Behaviour] = {}
    for move in sorted(moves, key=lambda each: (not each.patches, [*KINDS].index(each.id))):
        is_a_cut = move.id.startswith("detach")  # the others give the loss something in its place
        if is_a_cut and not problem.training.can_run(move.severed):
            continue
        new = _behaviour(problem, move)
        key = (
            new.effect.trains,
            new.effect.stopped,
            new.effect.weakens,
            new.effect.changes_the_past,
            new.values,
        )
        if first := found.get(key):
            is_favoured = first.is_favoured or new.is_favoured
            new = replace(first, fallbacks=(*first.fallbacks, move), is_favoured=is_favoured)
        found[key] = new
    return sorted(found.values(), key=lambda each: each.rank)


def _behaviour(problem: Problem, move: Move) -> Behaviour:
    boundary, training = problem.boundary, problem.training
    effect = training.effect(move.severed, merges=move.merges, reaches_others=move.reaches_others)
    if move.revives or KINDS[move.id].family == "reset":
        effect = replace(effect, idle_terms=frozenset())
    # A step between the calls now waits for the second loss, which reaches its leaves too.
    is_delayed = move.merges and bool(
        (boundary.old_leaves | boundary.new_leaves) & boundary.writes.keys()
    )
    changes_the_past = effect.changes_the_past or is_delayed or move.id == "one_step"
    behaviour = Behaviour(move, effect, _values(problem, move, is_delayed), changes_the_past)
    return replace(behaviour, is_favoured=signs.favour(problem, move, effect))


def _values(problem: Problem, move: Move, is_delayed: bool) -> str:
    boundary, family = problem.boundary, KINDS[move.id].family
    if move.id == "drop_call":  # the two calls may scale the loss differently
        return (
            move.id if set(boundary.call.root_ids) == set(boundary.earlier.root_ids) else move.deed
        )
    if family == "keep" and boundary.age is Age.CARRIED:  # the gradients of one sum
        return "sum_iterations" if move.id == "retain" else move.id
    if move.revives:
        return "revived"
    if is_delayed or move.id in _ONE_OF_A_KIND:
        return move.id
    if family == "reset":
        return "renewed" if boundary.age is Age.ONCE and cache_of(boundary) else "afresh"
    is_unused = (
        boundary.age is not Age.SHARED and not boundary.old_leaves & problem.training.failing.used
    )
    is_new = cache_of(boundary) or is_unused or goes_out_of_date(problem)
    return "renewed" if family == "rebuild" and is_new else ""
