"""Tells what happened at a boundary: a label, a headline, the lines, and a word on retaining.

The label chooses only the headline and the chapter. No fix depends on it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from backward_twice.analysis.chapters import LESSONS
from backward_twice.analysis.source.paths import last_name, whole_of
from backward_twice.analysis.source.stores import written_by
from backward_twice.analysis.source.syntax import FUNCTIONS, Statement
from backward_twice.analysis.wording import listed
from backward_twice.model.evidence import IN_PLACE
from backward_twice.model.findings import SHOWN, Finding, Mark, Retain, marks
from backward_twice.model.live import STAND_IN
from backward_twice.repair.behaviours import Behaviour
from backward_twice.repair.boundary import Age, Boundary
from backward_twice.repair.moves.base import Problem
from backward_twice.repair.moves.caches import cache_of
from backward_twice.repair.naming import Names
from backward_twice.repair.question import question_and_fixes

MAX_NAMES = 8
# After these, the gradient that goes into the old graph may be zero.
_OVERWRITING = ("Copy", "IndexPut", "CompiledFunction", "Fill", "Zero")
_BY_MOVE = {
    "non_reentrant": "reentrant_checkpoint",
    "skip_cache": "memoized_with_graph",
    "cut_and_resume": "shared_between_steps",
    "drop_call": "duplicate_backward",
}
_STORIES = {
    "accumulated_loss": "is a total that still includes a loss whose backward has already run",
    "carried_state": "carries the graph of an earlier iteration into this one",
    "constant_with_graph": "was computed earlier, and still has the graph from then",
    "derived_once": "was computed once, and every backward runs through that one graph again",
    "duplicate_backward": "is given to backward twice, with no new forward pass in between",
    "grad_call_freed_graph": "has a graph that an `autograd.grad` call freed, and that a later call still needs",
    "memoized_with_graph": "is kept together with its graph, and is not computed again",
    "nested_backward": "has a graph that a backward inside a custom backward frees, and that is needed again",
    "optimized_non_leaf": "is updated with its own gradient, but it is not a leaf, so it keeps its old graph",
    "reentrant_checkpoint": "comes from outside a reentrant checkpoint, whose own backward runs through its graph",
    "repeated_grad_one_forward": "comes from one forward pass, of which you take several gradients",
    "shared_between_losses": "goes into two losses, and each has a backward of its own",
    "shared_between_steps": "is computed once, and the backward of each iteration runs through its graph again",
    "stale_forward": "comes from a forward pass that ran once, while backward runs again",
    "step_before_backward": "was computed from parameters that a step has changed since",
}  # fmt: skip


def finding_on(problem: Problem, behaviours: Sequence[Behaviour]) -> Finding:
    causes = list(dict.fromkeys(_label(problem, each.move.id) for each in behaviours))
    causes, cache = causes or [_label(problem, "")], cache_of(problem.boundary)
    names = _names(problem, cache)
    subject = f"`{whole_of(names[0])}`" if names else "A tensor"
    question, fixes = question_and_fixes(problem, behaviours) if behaviours else ("", ())
    verdict, reason = _retaining(problem, behaviours)
    return Finding(
        "inplace_version" if IN_PLACE in problem.boundary.crash.message else "second_backward",
        causes[0],
        LESSONS[causes[0]],
        f"{subject} {_STORIES[causes[0]]}.",
        names,
        _marks(problem, names, cache),
        fixes,
        verdict,
        reason,
        is_certain=problem.boundary.carriers[0].node.made_after is not None,
        remarks=_remarks(problem),
        other_causes=tuple(causes[1:]),
        question=question,
        trains=Names(problem).training(problem.training.effect().trains),
    )


def _names(problem: Problem, cache: Statement | None) -> tuple[str, ...]:
    """The best name of each carrier, and then the others. A cached result goes by its function."""
    lists = problem.flow.names
    function = filter(None, [getattr(cache and cache.node, "name", None)])
    ordered = (
        *function,
        *(each[0] for each in lists if each),
        *(n for each in lists for n in each),
    )
    return tuple(dict.fromkeys(ordered))[:MAX_NAMES]


def _label(problem: Problem, move: str) -> str:
    boundary = problem.boundary
    if move == "keep_as_leaf":
        return "optimized_non_leaf" if boundary.age is Age.CARRIED else "constant_with_graph"
    if move in _BY_MOVE:
        return _BY_MOVE[move]
    if move in ("retain", "create_graph") and boundary.call.nested:
        return "nested_backward"
    if move in ("retain", "create_graph") and boundary.earlier.kind == "grad":
        return (
            "repeated_grad_one_forward" if boundary.call.kind == "grad" else "grad_call_freed_graph"
        )
    if _is_a_running_total(boundary):
        return "accumulated_loss"
    if boundary.age is Age.CARRIED:
        is_trained = boundary.old_leaves & problem.training.failing.used
        return "carried_state" if is_trained else "constant_with_graph"
    if boundary.age is Age.SHARED:
        if IN_PLACE in boundary.crash.message:
            return "step_before_backward"
        return "stale_forward" if boundary.is_one_loss else "shared_between_losses"
    if cache_of(problem.boundary):
        return "memoized_with_graph"
    if move.startswith("detach"):
        return "shared_between_losses" if problem.is_for_another_loss else "constant_with_graph"
    if move == "sum_losses":
        return "shared_between_losses" if boundary.losses_came_first else "shared_between_steps"
    if move == "retain":
        return "repeated_grad_one_forward"
    is_whole = boundary.takes_data or not any(each.consumers for each in boundary.carriers)
    return "stale_forward" if is_whole and not boundary.new_leaves else "derived_once"


def _is_a_running_total(boundary: Boundary) -> bool:
    carrier = boundary.carriers[0]
    is_added = any(boundary.graph.by_id[each].op == "Add" for each in carrier.consumers)
    return is_added and carrier.node.id in boundary.earlier_losses and boundary.age is not Age.ONCE


def _marks(problem: Problem, names: Sequence[str], cache: Statement | None) -> dict[str, Mark]:
    boundary, program, wanted = problem.boundary, problem.program, set(map(last_name, names[:1]))
    earlier, call, carrier = boundary.earlier, boundary.call, boundary.carriers[0]
    is_counted = boundary.is_one_line and not call.nested and not _ran_twice(boundary)
    first, now = (f" in iteration {each.repetition}" * is_counted for each in (earlier, call))
    # Of the frames, those say most that have the tensor's name in them.
    making, using = program.frames(carrier.node.site), program.frames(boundary.uses(carrier)[0])
    naming = [each.line for each in making if wanted & set(map(last_name, written_by(each)))]
    if making and isinstance(making[-1].node, FUNCTIONS):  # compiled code has only its `def`
        naming += [each.statement.line for each in problem.flow.stores if not each.is_initial]
    reading = [each.line for each in using if wanted & set(map(last_name, each.reads))]
    used = next(iter(reading), boundary.uses(carrier)[0].place) if carrier.consumers else None
    pair = program.parting(earlier.site, call.site)
    callers = (
        [each.line for each in pair]
        if pair and pair[1] not in boundary.calling[-1:]
        else [None, None]
    )
    # In the graph's order, because the keys are addresses and differ from run to run.
    write = next((w for key, w in boundary.writes.items() if w and key in boundary.outdated), None)
    verb = "used by backward" if IN_PLACE in boundary.crash.message else "freed"
    found = marks(
        created=(naming[-1] if naming else carrier.node.place, "made here"),
        cached=(cache.file.line(cache.first, cache.scope.name) if cache else None, "kept by this"),
        first_caller=(callers[0], "the first backward starts here"),
        second_caller=(callers[1], "the second backward starts here"),
        reused=(used, f"used here{'' if boundary.losses_came_first else now}"),
        freed=(earlier.site.place, f"{verb} here{first}"),
        changed=(write.site.place if write else None, "the parameters behind it change here"),
        failed=(call.site.place, f"needed again here{now}"),
    )
    stacks = {
        "created": carrier.node.site,
        "reused": boundary.uses(carrier)[0],
        "freed": earlier.site,
        "changed": write.site if write else None,
        "failed": call.site,
    }
    for role in found.keys() & stacks.keys():
        own = [each.line for each in program.frames(stacks[role]) if not each.file.package]
        if own and (file := program.files.get(found[role].place.file)) and file.package:
            found[role] = replace(found[role], caller=own[-1])
    return found


def _retaining(problem: Problem, behaviours: Sequence[Behaviour]) -> tuple[Retain, str]:
    """A verdict must never be wrong, so it is "unproven" unless the recording shows more."""
    boundary = problem.boundary
    sound = [each.move.id for each in behaviours if each.is_sound]
    if sound == ["retain"] or (
        sound == ["retain", "create_graph"] and not boundary.crash.optimizers
    ):
        return (
            "needed",
            "these are several gradients of one forward pass, and nothing changes in between.",
        )
    if IN_PLACE in boundary.crash.message:
        return "harmful", "it only lets backward reach saved tensors that have changed since."
    old = boundary.old_nodes
    near = (
        boundary.graph.by_id[n]
        for each in boundary.carriers
        for n in (each.node.id, *each.consumers)
    )
    is_overwritten = any(each.op.startswith(_OVERWRITING) for each in near)
    leaves, versions = [each.leaf for each in old if each.leaf], boundary.earlier.leaf_versions
    noticed = {
        each.address for each in leaves if versions.get(each.key, each.version) != each.version
    }
    change = f"your program has changed {Names(problem).parts(boundary.outdated)} since that graph was built"
    is_saved = any(saved.address in noticed - {0} for each in old for saved in each.saved)
    if is_saved and boundary.call.kind == "backward":
        return "harmful", f"{change}, so you would get an in-place error."
    if boundary.outdated & problem.training.failing.used and not is_overwritten:
        return "harmful", f"{change}, so the gradient would be out of date."
    if _is_a_running_total(boundary) and any(each.has_grad for each in leaves):
        return (
            "harmful",
            "the gradient of the earlier loss is in `.grad` already, and would be added a second time.",
        )
    if any(move.id == "retain" for each in behaviours for move in each.fallbacks):
        return (
            "unproven",
            "it should run too, but it keeps the saved tensors and repeats their backward.",
        )
    if boundary.age is Age.CARRIED:
        return (
            "unproven",
            "each backward would run through all earlier iterations, so time and memory would grow.",
        )
    return (
        "unproven",
        "it would repeat the old graph's backward, and is wrong once its parameters change.",
    )


def agreeing(finding: Finding) -> Finding:
    """A report never warns against the flag that one of its own answers uses."""
    shown = [each for each in finding.fixes if each.changes and each.check.outcome != "rejected"][
        :SHOWN
    ]
    added = (
        line for fix in shown for each in fix.changes for line in each.hunks() if line[0] == "+"
    )
    if finding.retain_graph == "needed" or not any("retain_graph=True" in each for each in added):
        return finding
    return replace(
        finding, retain_graph="unproven", retain_reason="use it only as an answer above does."
    )


def _ran_twice(boundary: Boundary) -> bool:
    """The turns of a line are counted anew for each run of a cell."""
    call = boundary.call
    return call.site.starts_in_a_cell and boundary.is_one_line and not call.previous


def _remarks(problem: Problem) -> tuple[str, ...]:
    boundary, said = problem.boundary, []
    site = boundary.carriers[0].node.site
    if site and site.library:
        said.append(
            f"The tensor is made inside a library, on line {site.library.line} of {site.library.label}."
        )
    if _ran_twice(boundary):
        said.append(
            f"This happened because {boundary.call.site.stack[-1].label} ran a second time. Its first "
            "run freed this graph, and nothing has built it again."
        )
    if boundary.carriers[0].node.op == STAND_IN:
        said.append(
            f"The graph behind {problem.subject} is from before the earlier crash, so only the line "
            "that assigns it is known."
        )
    if boundary.call.retains and not boundary.earlier.retains:
        said.append(
            "The failing call has `retain_graph=True`, but that is too late: an earlier call freed the tensors."
        )
    if others := listed(whole_of(each.names[0]) for each in boundary.others if each.names):
        said.append(
            f"An old graph also comes in through {others}. `backward-twice fix` repairs both."
        )
    return tuple(said)
