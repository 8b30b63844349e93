"""Notes on a fix what a running notebook needs to know: what to cut, to build again and to watch."""

from __future__ import annotations

from dataclasses import replace

from backward_twice.model.findings import Fix
from backward_twice.model.live import Operation
from backward_twice.repair.behaviours import KINDS
from backward_twice.repair.boundary import Age
from backward_twice.repair.effects import Effect, Loss
from backward_twice.repair.moves.base import Move, Problem


def with_needs(fix: Fix, problem: Problem, move: Move, effect: Effect) -> Fix:
    uses_old_graph, losses = _uses_old_graph(problem, move), _in_the_loop(problem)
    is_a_cut = KINDS[move.id].family in ("cut", "reset") and not uses_old_graph
    return replace(
        fix,
        watched=frozenset(each.leaf for each in effect.trains if each.loss in losses),
        old_nodes=frozenset(problem.boundary.old),
        uses_old_graph=uses_old_graph,
        cut=_cut(problem, move) if is_a_cut else frozenset(),
    )


def _in_the_loop(problem: Problem) -> list[Loss | None]:
    boundary, training = problem.boundary, problem.training
    is_repeated = boundary.loop and problem.program.runs_in(boundary.earlier.site, boundary.loop)
    return [
        training.failing,
        *[training.earlier] * bool(is_repeated and boundary.age is Age.SHARED),
    ]


def _uses_old_graph(problem: Problem, move: Move) -> bool:
    if KINDS[move.id].family in ("merge", "keep"):
        return True
    is_shared = problem.boundary.age is Age.SHARED
    return move.id == "detach_for_one_loss" or (is_shared and move.id == "recompute")


def _cut(problem: Problem, move: Move) -> frozenset[Operation]:
    makers = {maker for _, maker in move.severed} | {c.node.id for c in problem.boundary.carriers}
    nodes = (each for each in problem.boundary.graph.nodes if each.id in makers)
    return frozenset((each.site.stack, each.op) for each in nodes if each.site)
