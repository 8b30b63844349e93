"""Turns evidence into findings, the one that explains the crash first."""

from __future__ import annotations

from dataclasses import replace

from backward_twice.analysis.chapters import LESSONS
from backward_twice.analysis.neighbours import quiet
from backward_twice.analysis.neighbours.in_place import changed_in_place
from backward_twice.analysis.neighbours.no_gradient import error_about_none
from backward_twice.analysis.neighbours.no_graph import loss_without_graph
from backward_twice.analysis.neighbours.overwriting import overwriting
from backward_twice.analysis.source.program import Program
from backward_twice.analysis.unrecorded import unrecorded
from backward_twice.analysis.wording import quoted
from backward_twice.model.evidence import IN_PLACE, NO_GRAPH, SECOND_TIME, Crash, Evidence
from backward_twice.model.findings import Finding, Fix, marks
from backward_twice.repair import packages, story
from backward_twice.repair.behaviours import behaviours_of, moves_of
from backward_twice.repair.boundary import boundary_of
from backward_twice.repair.live import history
from backward_twice.repair.live.cells import with_cells
from backward_twice.repair.moves.base import Problem

_CRASHED_AGAIN = "The cell has crashed again on the same graph, so these are the same answers."


def diagnose(evidence: Evidence) -> list[Finding]:
    if not (evidence.crash or evidence.symptoms):
        return []
    earlier = evidence.earlier
    if earlier and _is_the_same_code(evidence, earlier) and (first := diagnose(earlier)):
        return [replace(first[0], remarks=(_CRASHED_AGAIN, *first[0].remarks))]
    texts = history.texts_of(evidence)
    program, evidence = Program(texts), history.without_old_losses(evidence, texts)
    crash = evidence.crash
    on_crash = (
        (_left_over(crash, earlier) or _on_crash(crash, program, evidence)) if crash else None
    )
    findings = [on_crash] if on_crash else []
    for finding in (quiet.finding_on(each, program) for each in evidence.symptoms):
        # Until the crash is repaired, a term that looks idle may only be waiting for its step.
        is_early = finding.kind == "silent_wrong" and on_crash is not None and on_crash.trains
        if not is_early and not any(_is_same_story(finding, each) for each in findings):
            findings.append(finding)
    return [*(with_cells(each, evidence, program) for each in findings[:1]), *findings[1:]]


def _on_crash(crash: Crash, program: Program, evidence: Evidence) -> Finding | None:
    if NO_GRAPH in crash.message:
        return loss_without_graph(crash, program)
    if SECOND_TIME not in crash.message and IN_PLACE not in crash.message:
        return error_about_none(crash, program)
    if boundary := boundary_of(crash, program):
        problem = Problem(boundary)
        moves, package = moves_of(problem), None
        if inner := packages.seen_from_inside(problem, evidence):
            moves = [*moves_of(inner), *(each for each in moves if each.patches)]
            problem, package = inner, packages.package_of(inner, evidence)
        finding = story.finding_on(problem, behaviours_of(problem, moves))
        return story.agreeing(replace(finding, package=package))
    if IN_PLACE in crash.message:
        return changed_in_place(overwriting(crash, program))
    return unrecorded(crash, program)


def _is_same_story(one: Finding, other: Finding) -> bool:
    return bool(set(one.carried_by[:1]) & set(other.carried_by)) or (
        one.kind == other.kind and one.marks == other.marks
    )


def _is_the_same_code(evidence: Evidence, earlier: Evidence) -> bool:
    stacks = {each.crash and each.crash.site.stack for each in (evidence, earlier)}
    return len(stacks) == 1 and not history.redefined(earlier)


def _left_over(crash: Crash, earlier: Evidence | None) -> Finding | None:
    """In a notebook, edited code can still meet the graph of the crash before this one."""
    first = next(iter(diagnose(earlier)), None) if earlier else None
    if first is None or not first.is_certain:
        return None
    text = "Drop that graph, and run your edited code."
    cost = "If your edit is not enough, you then get a new report."
    old = frozenset().union(*(each.old_nodes for each in first.fixes))
    return Finding(
        "second_backward",
        "left_from_crash",
        LESSONS["left_from_crash"],
        f"{quoted(first.carried_by, 'A variable')} still holds the graph from the crash before this "
        "one, because an edit does not change the objects that exist.",
        first.carried_by,
        marks(failed=(crash.site.place, "backward reaches that old graph here")),
        (Fix("detach_carried_state", text, cost, "run_again", old_nodes=old),),
        retain_reason="it cannot bring back saved tensors that are freed already.",
    )
