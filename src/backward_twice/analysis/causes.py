"""From a situation to its likely cause, its fixes, and the verdict on `retain_graph=True`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from backward_twice.analysis.findings import Finding, Fix, Mark, Retain, at, marks, quoted
from backward_twice.analysis.fixes import Fixes
from backward_twice.analysis.program import Program, last_name
from backward_twice.analysis.situation import Situation, Timing


@dataclass(frozen=True)
class Cause:
    name: str
    story: str  # what the carrier does, as the rest of a sentence
    fixes: tuple[Fix, ...]


Rule = Callable[[Situation, Fixes], Cause | None]


def _nested(situation: Situation, fix: Fixes) -> Cause | None:
    if not situation.crash.is_nested:
        return None
    if situation.is_whole_loss and situation.timing is not Timing.EACH_ITERATION:
        story = (
            "has a graph that a backward inside a custom backward frees, and that is needed again"
        )
        return Cause("nested_backward", story, (fix.retain(), fix.recompute()))
    if situation.crash.call_kind == "backward" and not (situation.stepped or situation.changed):
        story = (
            "comes from outside a reentrant checkpoint, whose own backward runs through its graph"
        )
        return Cause(
            "reentrant_checkpoint",
            story,
            (fix.non_reentrant(), fix.cut_and_resume(), fix.as_data()),
        )
    return None


def _optimized_input(situation: Situation, fix: Fixes) -> Cause | None:
    loops = fix.program.loops_around(situation.crash.site)
    for store in fix.program.assignments(fix.plain) if situation.names and loops else ():
        is_update = store.reads_itself and store.target in fix.program.grads_read_at(store.place)
        if is_update and loops[0].holds(store.place):
            story = "is updated by its own gradient but is no leaf, so it keeps its old graph"
            return Cause("optimized_non_leaf", story, (fix.make_leaf(), fix.detach_state()))
    return None


def _running_total(situation: Situation, fix: Fixes) -> Cause | None:
    if not situation.is_summed_loss or situation.freed_by_grad:
        return None
    story = "is a total that still includes a loss whose backward has already run"
    return Cause("accumulated_loss", story, (fix.restart_total(), fix.backward_after_total()))


def _carried_state(situation: Situation, fix: Fixes) -> Cause | None:
    if situation.timing is not Timing.EACH_ITERATION:
        return None
    stores = fix.program.assignments(fix.plain) if situation.names else []
    # A statistic is kept on an object and never passed in; a recurrent state may be worth training through.
    is_kept_on_object = any("." in each.target and each.reads_itself for each in stores)
    others = (fix.as_data(), fix.one_backward_for_many_iterations())
    story = "carries an earlier iteration's graph into this one"
    return Cause(
        "carried_state",
        story,
        (fix.detach_state(), *(others if is_kept_on_object else others[::-1])),
    )


def _one_forward(situation: Situation, fix: Fixes) -> Cause | None:
    is_stale = situation.changed or (situation.stepped and situation.is_same_line)
    both_grad = situation.freed_by_grad and situation.crash.call_kind == "grad"
    if both_grad and not is_stale and (situation.is_whole_loss or not situation.new_leaves):
        story = "comes from one forward pass, of which you take several gradients"
        return Cause("repeated_grad_one_forward", story, (fix.retain(), fix.create_graph()))
    if situation.freed_by_grad and not situation.is_same_line and not is_stale:
        story = "has a graph that an `autograd.grad` call freed, and a later call still needs"
        unneeded = fix.retain("If that gradient is only read, and not trained through")
        return Cause("grad_call_freed_graph", story, (fix.create_graph(), unneeded))
    if not situation.is_whole_loss:
        return None
    if situation.timing is Timing.SAME_ITERATION and not situation.is_same_line:
        story = "is given to backward twice, with no new forward pass between"
        apart = fix.recompute() if is_stale else fix.retain("If you want both gradients")
        return Cause("duplicate_backward", story, (fix.drop_one_call(), apart, fix.sum_losses()))
    if is_stale or not fix.program.loops_around(situation.crash.site):
        story = "comes from a forward pass that ran once, while backward runs again"
        return Cause(
            "stale_forward",
            story,
            (fix.recompute(), fix.retain("If you want several gradients of it")),
        )
    story = "comes from one forward pass, of which you take several gradients"
    summed = fix.sum_losses("If you need only their sum")
    return Cause("repeated_grad_one_forward", story, (fix.retain(), summed, fix.recompute()))


def _two_losses(situation: Situation, fix: Fixes) -> Cause | None:
    if situation.timing is not Timing.SAME_ITERATION:
        return None
    story = "goes into two losses, and the first backward has freed its graph"
    involved = [
        o
        for o in situation.crash.optimizers
        if o.leaves & (situation.old_keys | situation.new_leaves)
    ]
    if len({each.leaves for each in (*involved, *situation.stepped)}) > 1 or (
        involved and not situation.owners
    ):
        both = fix.sum_losses(f"If both should train {fix.source}")
        second = both if situation.owners else fix.as_data()
        return Cause(
            "shared_between_losses", story, (fix.detach_for_other_model(), second, fix.recompute())
        )
    apart = (
        fix.recompute("To keep two steps")
        if situation.stepped
        else fix.retain("To keep the gradients apart")
    )
    return Cause(
        "shared_between_losses", story, (fix.sum_losses(), apart, fix.detach_for_other_model())
    )


def _steps_after_loop(situation: Situation, fix: Fixes) -> bool:
    """Does an optimizer of the old part step after the loop, and not in it?"""
    site = situation.crash.site
    loops = fix.program.loops_around(site)
    if not loops or any(each in situation.stepped for each in situation.owners):
        return False
    names = {last_name(each.name) for each in situation.owners if each.name}
    blocks = filter(None, (fix.program.function_of(place) for place in site.stack))
    steps = [
        place
        for block in blocks
        for on, place in fix.program.calls(block, "step")
        if last_name(on) in names
    ]
    after = [
        each for each in steps if each.file == loops[0].file and each.line > loops[0].last_line
    ]
    return bool(after) and not any(map(loops[0].holds, steps))


def _made_once(situation: Situation, fix: Fixes) -> Cause:
    if _steps_after_loop(situation, fix):
        story = "is computed once, and each iteration's backward runs through its graph again"
        summed = fix.sum_losses("If nothing has to step inside the loop")
        second = (fix.recompute(), summed) if situation.stepped else (summed, fix.recompute())
        return Cause("shared_between_steps", story, (fix.cut_and_resume(), *second))
    trains_here = any(o.leaves & situation.new_leaves for o in situation.owners) or (
        (situation.is_same_line or not situation.new_leaves)
        and bool(situation.changed or set(situation.owners) & set(situation.stepped))
    )
    # With no other leaf in sight, the old ones are what this loop is after.
    trains_here = trains_here or not situation.new_leaves or not situation.crash.optimizers
    if situation.timing is Timing.ON_FIRST_USE:
        story = "is cached together with its graph, which the first backward freed"
        ranked = (fix.skip_cache(), fix.as_data())
        return Cause("memoized_with_graph", story, ranked if trains_here else ranked[::-1])
    if trains_here and not situation.new_leaves and not situation.is_same_line:
        story = "is left over from an earlier forward pass, whose graph has been used"
        return Cause("stale_forward", story, (fix.recompute(), fix.as_data()))
    if trains_here:
        story = f"is computed once from {fix.source}, and every backward needs that one graph"
        return Cause("derived_once", story, (fix.recompute(), fix.as_data(), fix.cut_and_resume()))
    if _is_lost_parameter(situation):
        story = "is computed once from a parameter that no module and no optimizer holds"
        register = fix.recompute(
            "To train it, keep the `nn.Parameter` itself as the attribute, and"
        )
        text = register.text.replace("and, ", "and ")
        return Cause(
            "derived_once", story, (Fix(register.kind, text, register.cost), fix.as_data())
        )
    story = "is used as data, but still has the graph of the model that made it"
    return Cause("constant_with_graph", story, (fix.no_grad(), fix.recompute_if_trained()))


def _is_lost_parameter(situation: Situation) -> bool:
    """As in `self.scale = nn.Parameter(...).exp()`."""
    created = situation.created
    return (
        created is not None
        and "Parameter(" in created.source
        and not any(n.name for n in situation.old_leaves)
    )


RULES: tuple[Rule, ...] = (
    _nested,
    _optimized_input,
    _running_total,
    _carried_state,
    _one_forward,
    _two_losses,
)


def _retain_verdict(situation: Situation, cause: Cause) -> tuple[Retain, str]:
    home = situation.crash.site.place
    leaf = quoted(tuple(each.name for each in situation.changed if each.name), "a leaf")
    change = f"{at(situation.changed_at, home, 'your code')} has changed {leaf} since that graph was built"
    if situation.saved_changed:
        return (
            "harmful",
            f"{change}, and the graph had saved it. You would get an in-place error, or wrong gradients.",
        )
    # In these the extra gradient may be zero, or be thrown away before any step.
    may_be_harmless = situation.may_be_overwritten or cause.name in (
        "shared_between_losses",
        "constant_with_graph",
        "duplicate_backward",
    )
    if situation.changed and not may_be_harmless:
        return "harmful", f"{change}, so backward would run through values that are out of date."
    is_several = cause.name == "repeated_grad_one_forward" and situation.crash.call_kind == "grad"
    if is_several or cause.name == "nested_backward":
        return "needed", "these are several gradients of one forward pass."
    was_discarded = not any(node.leaf and node.leaf.has_grad for node in situation.old_leaves)
    if (
        cause.name == "shared_between_losses"
        and situation.is_recorded
        and situation.stepped
        and was_discarded
        and not situation.changed
    ):
        return (
            "wasteful",
            "the first backward would still compute gradients for the shared part, which you then clear.",
        )
    if not situation.is_recorded and set(situation.owners) & set(situation.stepped):
        return "unproven", "the loop steps parameters of that graph, which usually makes it wrong."
    if cause.name in ("carried_state", "accumulated_loss", "optimized_non_leaf"):
        return (
            "unproven",
            "each backward would run through all earlier iterations, so time and memory would grow.",
        )
    if cause.fixes[0].kind in ("retain_graph_is_right", "create_graph"):
        return (
            "unproven",
            "it is right if no leaf changes between the calls, and no gradient goes into a loss.",
        )
    return (
        "unproven",
        "it may run, but repeats that part's backward each time, and is wrong once its leaves change.",
    )


def _marks(situation: Situation) -> dict[str, Mark]:
    first, now = (
        (f" in iteration {turn}" for turn in situation.turns) if situation.turns else ("", "")
    )
    failure = situation.crash.failure
    verb = "first used" if "inplace" in situation.crash.message and failure else "freed"
    return marks(
        created=(situation.created, "made here"),
        reused=(situation.reused, f"used again here{now}"),
        freed=(situation.freed, f"its saved tensors are {verb} here{first}"),
        changed=(situation.changed_at, "leaves under it are changed here"),
        failed=(situation.crash.site.place, f"backward needs them here{now}, and raises"),
    )


def _remarks(situation: Situation, kind: str) -> tuple[str, ...]:
    remarks = []
    home, created, library = situation.crash.site.place, situation.created, situation.library
    if not situation.is_recorded:
        others = ", ".join(f"`{name}`" for name in situation.names[1:])
        remarks.append(
            "This is a guess from the source and the variables, since the graph was not recorded."
            + (f" Other suspects: {others}." if others else "")
            + " To be certain, run all of it again under `bt.watch()` or `backward-twice run`."
        )
    if library:
        remarks.append(
            f"The tensor is made inside a library: {library.label}, line {library.line}."
        )
    if kind == "inplace_version":
        remarks.append(
            "The in-place error is the second-backward error in disguise: after the fix, drop `retain_graph=True`."
        )
    elif situation.crash.retains:
        remarks.append(
            "The failing call retains its graph, but too late: the flag concerns the call that freed it."
        )
    if created and home and created.file != home.file and created.label.startswith("cell "):
        remarks.append(
            f"After the fix, run {created.label} again: the old tensor lives on until you do."
        )
    elif (
        created is None
        and home
        and home.label.startswith("cell ")
        and situation.timing is Timing.BEFORE_LOOP
    ):
        remarks.append(
            "After the fix, run the cell that made it again: the old tensor lives on until you do."
        )
    return tuple(remarks)


def explain_reuse(situation: Situation, program: Program, kind: str) -> Finding:
    fix = Fixes(situation, program)
    cause = next(filter(None, (rule(situation, fix) for rule in RULES)), None) or _made_once(
        situation, fix
    )
    verdict, reason = _retain_verdict(situation, cause)
    if kind == "inplace_version":
        verdict, reason = (
            "harmful",
            "it let backward reach an old graph, whose saved tensors have changed since.",
        )
    subject = quoted(situation.names, "A tensor" if situation.is_recorded else "a tensor")
    return Finding(
        kind=kind,
        cause=cause.name,
        headline=f"{'' if situation.is_recorded else 'Most likely, '}{subject} {cause.story}.",
        carried_by=situation.names,
        marks=_marks(situation),
        fixes=tuple(
            f for f in cause.fixes if verdict != "harmful" or f.kind != "retain_graph_is_right"
        ),
        retain_graph=verdict,
        retain_reason=reason,
        is_certain=situation.is_recorded,
        remarks=_remarks(situation, kind),
    )
