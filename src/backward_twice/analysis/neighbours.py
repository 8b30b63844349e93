"""The errors that people meet next, and the mistakes that raise none."""

from __future__ import annotations

import re

from backward_twice.analysis.findings import Finding, Fix, at, marks, quoted
from backward_twice.analysis.fixes import STOPS_AT_EDGE
from backward_twice.analysis.program import Program, last_name
from backward_twice.analysis.situation import last_edit
from backward_twice.capture.data import Node, Place, Site
from backward_twice.capture.evidence import Crash, Cut, Symptom

NO_HELP = "it has no effect on this."
RECORD = "For the lines, run it again under `bt.watch()` or `backward-twice run`."
_HARD_CHOICE = (
    "a hard choice has no gradient. Give the loss the scores themselves, or pass the gradient "
    "straight through: `x + (chosen - x).detach()`"
)
_INSTEAD = {
    "detach": "remove the `.detach()` and stay in torch. Detach only for a loss that should not train that part",
    "item": "use the tensor itself: `.item()` gives a plain number, which is only for logging",
    "tensor": "`torch.tensor` copies the values without their graph. Use the tensors, with `torch.stack` for a list",
    "argmax": _HARD_CHOICE,
    "argmin": _HARD_CHOICE,
}


def _place(site: Site | None) -> Place | None:
    return site.place if site else None


def changed_node(crash: Crash) -> Node | None:
    """Backward takes the newest node first, and frees none that raises."""
    if crash.graph is None:
        return None
    if crash.failure and crash.failure.raiser is not None:
        return crash.graph.by_id[crash.failure.raiser]
    changed = (n for n in crash.graph.nodes if any(each.state == "changed" for each in n.saved))
    return max(changed, key=lambda node: node.sequence, default=None)


def in_place(crash: Crash) -> Finding:
    home, node = crash.site.place, changed_node(crash)
    saved = [each for each in node.saved if each.state == "changed"] if node else []
    address = saved[0].address if saved else 0
    nodes = crash.graph.nodes if crash.graph else ()
    leaf = next((n for n in nodes if n.leaf and address and n.leaf.address == address), None)
    key = leaf.leaf.key if leaf and leaf.leaf else None
    edit = last_edit(crash, address, key) if address else None
    changed, created = _place(edit.site if edit else None), node.place if node else None
    names = tuple(each.path for each in (*leaf.live_names, *leaf.names)[:1]) if leaf else ()
    if node and not leaf:  # an edit in place moves the name to a node above, or leaves it below
        near = (n for n in nodes if n is node or any(edge.node == node.id for edge in n.inputs))
        is_result = bool(saved) and saved[0].name.startswith("result")
        names = tuple(n.name for n in near if n.name and is_result)[:1]
    where, saver = (
        at(changed, home, "the line that changes it"),
        f"`{node.op}`" if node else "a node",
    )
    cause, fixes = (
        "inplace_on_saved",
        [
            Fix(
                "out_of_place",
                f"On {where}, make a new tensor: `x = x + y` for `x += y`, no `inplace=True`, or `clone()` first.",
                "One more tensor in memory.",
            )
        ],
    )
    if any(key in each.leaves for each in crash.optimizers):
        cause, fixes = (
            "step_before_backward",
            [
                Fix(
                    "reorder_step",
                    f"Move the step on {where} to after the backward on {at(home, home)}.",
                    "Both losses then see the parameters from before the step.",
                ),
                Fix(
                    "recompute_in_loop",
                    "Run the forward pass again after that step.",
                    "One more forward pass.",
                ),
                Fix(
                    "detach_for_other_model",
                    "If this loss should not reach that model at all, detach the model's output.",
                    "This loss then sends it no gradient.",
                ),
            ],
        )
    return Finding(
        kind="inplace_version",
        cause=cause,
        headline=f"{quoted(names, 'A tensor')} was saved for backward by {saver}, and then changed in place.",
        carried_by=names,
        marks=marks(
            created=(created, "saved here"),
            changed=(changed, "changed in place here"),
            failed=(home, "backward needs the old values here, and raises"),
        ),
        fixes=tuple(fixes),
        retain_reason="if an earlier call passes it, that may be what lets backward reach an old graph.",
        is_certain=changed is not None,
        remarks=() if changed else (RECORD,),
    )


def _keep_the_graph(cut: Cut, home: Place | None) -> Fix:
    advice = _INSTEAD.get(
        cut.operation,
        f"`{cut.operation}` passes no gradient. Compute with the tensor itself, in differentiable torch operations",
    )
    if not cut.was_grad_enabled:
        advice = "recording is switched off. Move it out of the `no_grad` block"
    text = f"On {at(cut.site.place, home)}, {advice}."
    return Fix("keep_the_graph", text, "That part's graph stays in memory until backward.")


def no_graph(crash: Crash, program: Program) -> Finding:
    home, cut = crash.site.place, crash.cut
    function = program.function_of(home) if home else None
    calls = program.calls(function, "backward") if function else []
    losses = [on for on, place in calls if place == home]
    names = tuple(each for each in losses if re.fullmatch(r"[\w.]+", each))
    loss = quoted(names, "The loss")
    stores = [
        s.place
        for name in names
        for s in program.assignments(name)
        if home and s.place.function == home.function
    ]
    switch = program.grad_mode_switch(cut.site if cut else crash.site)
    made = (
        _place(cut.site)
        if cut
        else next((s for s in reversed(stores) if home and s.line <= home.line), None)
    )
    if made and not cut and not switch:
        switch = program.grad_mode_switch(Site((made,)))
    if (cut and not cut.was_grad_enabled) or (switch and not cut):
        cause, headline = (
            "grad_mode_off",
            f"{loss} has no graph, because recording was switched off.",
        )
        off = at(switch, home, "the no_grad block")
        text = f"Run the forward pass under `with torch.enable_grad():`, or where {off} does not apply."
        fix = Fix("enable_grad", text, "Its saved tensors then take memory.")
        lines = marks(
            created=(made, "computed here, with no graph"),
            changed=(switch, "recording is switched off here"),
        )
    elif cut:
        cause, headline = "graph_cut", f"{loss} has no graph, because `{cut.operation}` cut it off."
        fix, lines = _keep_the_graph(cut, home), marks(created=(made, "the graph ends here"))
    else:
        cause = "nothing_requires_grad"
        headline = f"{loss} has no graph: its inputs are frozen, or a `detach`, `item` or `argmax` cut it off."
        text = "Check that the parameters require grad, and print `.grad_fn` along the forward pass to see where it ends."
        fix, lines = (
            Fix("keep_the_graph", text, "Nothing."),
            marks(created=(made, "computed here, with no graph")),
        )
    return Finding(
        kind="no_grad_fn",
        cause=cause,
        headline=headline,
        carried_by=names,
        marks=lines | marks(failed=(home, "backward has nothing to start from")),
        fixes=(fix,),
        retain_reason=NO_HELP,
        is_certain=cut is not None,
        remarks=("Setting `requires_grad` on the loss hides the error and trains nothing.",),
    )


def _non_leaf(names: tuple[str, ...], made: Place | None, read: Place | None) -> Finding:
    name = quoted(names, "the tensor")
    plain, where = names[0] if names else "x", at(made, read, "the line that makes it")
    return Finding(
        kind="grad_none",
        cause="non_leaf",
        headline=f"The `.grad` of {name} is None, because it is the result of an operation and no leaf.",
        carried_by=names,
        marks=marks(
            created=(made, "computed here, so it is no leaf"),
            failed=(read, "its .grad is read here"),
        ),
        fixes=(
            Fix(
                "make_leaf",
                f"Make it a leaf: after {where}, add `{plain} = {plain}.detach().requires_grad_()`.",
                "No gradient reaches what it was computed from.",
            ),
            Fix(
                "retain_grad",
                "To only look at it, call `.retain_grad()` on it before backward.",
                "One more gradient in memory.",
            ),
        ),
        retain_reason="it keeps saved tensors, not gradients: you may be thinking of `retain_grad()`.",
    )


def missing_grad(crash: Crash, program: Program) -> Finding | None:
    """An error about None, on a line that reads a `.grad`."""
    home = crash.site.place
    if home is None or "NoneType" not in crash.message:
        return None
    for expression in program.grads_read_at(home):
        held = next((h for h in crash.holdings if h.path == expression), None)
        held = held or next(
            (h for h in crash.holdings if last_name(h.path) == last_name(expression)), None
        )
        if held is None:
            continue
        stores = program.assignments(expression)
        made = _place(held.site) or (stores[-1].place if stores else None)
        if not held.is_leaf:
            return _non_leaf((expression,), made, home)
        reason = (
            "no backward has reached it since it was made or cleared"
            if held.requires_grad
            else "it does not require grad"
        )
        text = (
            "Call backward first, on a loss that is computed from it with no `detach` between."
            if held.requires_grad
            else "Call `.requires_grad_()` on it before each forward pass that uses a new one."
        )
        return Finding(
            kind="grad_none",
            cause="not_reached",
            headline=f"Most likely, the `.grad` of `{expression}` is None because {reason}.",
            carried_by=(expression,),
            marks=marks(created=(made, "made here"), failed=(home, "its .grad is read here")),
            fixes=(Fix("keep_the_graph", text, "Nothing."),),
            retain_reason=NO_HELP,
            is_certain=False,
        )
    return None


def _growth(symptom: Symptom, program: Program) -> Finding:
    made, seen = _place(symptom.made), _place(symptom.seen)
    name = quoted(symptom.names, "A tensor")
    if symptom.kind == "retained":
        text = f"Drop `retain_graph=True`, and detach {quoted(symptom.names, 'the state')} after each backward."
        return Finding(
            kind="memory_growth",
            cause="carried_state",
            headline=f"{name} ties each iteration's graph to the last, so each backward is longer than the one before.",
            carried_by=symptom.names,
            marks=marks(
                created=(made, "made here"), reused=(seen, "used again here, in the next iteration")
            ),
            fixes=(Fix("detach_carried_state", text, STOPS_AT_EDGE),),
            retain_graph="harmful",
            retain_reason=f"it is what lets the graph grow: one backward ran through {symptom.count} earlier iterations.",
        )
    if symptom.kind == "list" or seen is None:
        stores = [each.place for each in program.assignments(symptom.names[0]) if each.is_in_place]
        seen = stores[-1] if stores else None
    text = f"On {at(seen, seen, 'the line that stores it')}, keep `.item()` or `.detach()` of the new value."
    story = f"keeps the graphs of finished iterations alive: at least {symptom.count} of them"
    if symptom.kind == "unused":
        story = "keeps many graphs alive, saved tensors and all, that no backward ever used"
        text += " If that loop only evaluates, run all of it under `with torch.no_grad():`."
    return Finding(
        kind="memory_growth",
        cause="logged_with_graph",
        headline=f"{name} {story}.",
        carried_by=symptom.names,
        marks=marks(
            created=(None if made == seen else made, "made here"),
            reused=(seen, "kept here, graph and all"),
        ),
        fixes=(Fix("item_for_logging", text, "No backward can start from it then."),),
        retain_reason="it would keep the saved tensors of all those graphs too.",
    )


def quiet_mistake(symptom: Symptom, program: Program) -> Finding:
    made, seen = _place(symptom.made), _place(symptom.seen)
    if symptom.kind == "non_leaf":
        return _non_leaf(symptom.names, made, seen)
    if symptom.cut is None:
        return _growth(symptom, program)
    if symptom.kind == "idle_model":
        headline = f"{quoted(symptom.names, 'Part of a model')} is in an optimizer and feeds the loss, but gets no gradient."
        use = "this step leaves it as it is"
    else:
        term = f"The term `{symptom.names[0]}`" if symptom.names else "A term of the loss"
        headline, use = (
            f"{term} trains nothing, because its input was cut from the graph.",
            "it goes into the loss here",
        )
    return Finding(
        kind="silent_wrong",
        cause="graph_cut",
        headline=headline,
        carried_by=symptom.names,
        marks=marks(created=(made, "the graph is cut here"), reused=(seen, use)),
        fixes=(_keep_the_graph(symptom.cut, made),),
        retain_reason=NO_HELP,
        is_certain=False,
        remarks=("If that is what you meant, ignore this.",),
    )
