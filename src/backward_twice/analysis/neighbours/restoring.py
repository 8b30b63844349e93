"""The fixes that bring back a graph which was cut, or was never recorded."""

from __future__ import annotations

import ast

from backward_twice.analysis.source import calls, editing, options
from backward_twice.analysis.source.editing import Edits, need
from backward_twice.analysis.source.program import Program
from backward_twice.analysis.source.stores import stores_of
from backward_twice.analysis.source.syntax import FUNCTIONS, Statement
from backward_twice.analysis.wording import at
from backward_twice.model.edits import SourceEdit
from backward_twice.model.evidence import Cut
from backward_twice.model.findings import Fix
from backward_twice.model.lines import CallStack, SourceLine

COST = "The graph of that part then stays in memory until backward."
_HARD_CHOICE = (
    "a hard choice has no gradient. Give the loss the scores themselves, or their softmax"
)
_INSTEAD = {
    "detach": "remove the `.detach()`. Detach only for a loss that should not train that part",
    "data": "use the tensor itself and not its `.data`, which has no graph",
    "item": "use the tensor itself. `.item()` gives a plain number, which is only for logging",
    "tensor": "`torch.tensor` copies the values without their graph. Use the tensors, with `torch.stack` for a list",
    "argmax": _HARD_CHOICE,
    "argmin": _HARD_CHOICE,
}


def keep_the_graph(program: Program, cut: Cut, viewpoint: SourceLine | None) -> Fix:
    advice = _INSTEAD.get(
        cut.operation,
        f"`{cut.operation}` passes no gradient. Compute with the tensor itself, in torch operations that have one",
    )
    if cut.site.place and cut.operation not in cut.site.place.source:
        advice = f"a function that you call there uses `{cut.operation}`. Take the tensors with their graph instead"
    if (statement := program.statement_at(cut.site.place)) and _takes_a_state_dict(statement):
        advice = "pass `keep_vars=True` to `state_dict`, which otherwise detaches the parameters"
    text = f"On {at(cut.site.place, viewpoint)}, {advice}."
    return Fix(
        "keep_the_graph",
        text,
        COST,
        "keep_the_graph",
        "changed",
        program.attempt(_undoing(program, cut)),
    )


def _undoing(program: Program, cut: Cut) -> Edits:
    statement = need(program.statement_at(cut.site.place))
    cutting = [
        each for part in statement.parts if (each := _undone(statement, part, cut.operation))
    ]
    need(len(cutting) == 1)
    yield cutting[0]
    stored = {each.path for each in stores_of(statement)}
    for later in (inner for each in statement.later_siblings() for inner in each.inside()):
        # The program was written round the cut: these lines raise an error once there is a graph.
        node = later.node
        if isinstance(node, ast.Assign) and ast.unparse(node).endswith(".requires_grad = True"):
            if ast.unparse(node.targets[0]).rpartition(".")[0] in stored:
                yield editing.delete(later)
        elif isinstance(node, ast.Assign) and not stored.isdisjoint(later.reads):
            for call in calls.calls_of(later, "numpy"):
                if calls.receiver(call).removesuffix(".cpu()") in stored and isinstance(
                    call.func, ast.Attribute
                ):
                    yield editing.call_method(later, call.func.value, "detach()")
            stored |= {each.path for each in stores_of(later)}


def _undone(statement: Statement, part: ast.AST, operation: str) -> SourceEdit | None:
    if operation == "data" and isinstance(part, ast.Attribute) and part.attr == operation:
        return editing.replace(statement, part, editing.operand(statement, part.value))
    method = "state_dict" if operation == "detach" and _takes_a_state_dict(statement) else operation
    if not isinstance(part, ast.Call) or getattr(part.func, "attr", "") != method:
        return None
    if method != operation:
        return editing.set_keyword(statement, part, "keep_vars", "True")
    holder = getattr(part.func, "value", part)
    if operation in ("detach", "item"):
        return editing.replace(statement, part, editing.operand(statement, holder))
    if operation == "tensor" and part.args:
        module, values = (statement.file.text_of(each) for each in (holder, part.args[0]))
        return editing.replace(statement, part, f"{module}.stack({values})")
    return None


def _takes_a_state_dict(statement: Statement) -> bool:
    return bool(calls.calls_of(statement, "state_dict")) and not calls.calls_of(statement, "detach")


def recording_switch(program: Program, stack: CallStack) -> SourceLine | None:
    """The line that switches the recording of graphs off for this stack."""
    for frame in reversed(program.frames(stack)):
        for each in (*frame.ancestors(), *filter(None, [frame.scope.definition])):
            heads = [item.context_expr for item in getattr(each.node, "items", ())]
            for head in (*heads, *getattr(each.node, "decorator_list", ())):
                if calls.switches_recording_off(each, head):
                    return each.file.line(head.lineno, frame.scope.name)
        earlier = [
            (each, call)
            for each in frame.scope.statements
            if each < frame and isinstance(each.node, ast.Expr)
            for call in calls.calls_of(each, "set_grad_enabled")
        ]
        if earlier and calls.switches_recording_off(*earlier[-1]):
            return earlier[-1][0].line
    return None


def enable_grad(
    program: Program, text: str, switch: SourceLine | None, failed: SourceLine | None
) -> Fix:
    """`failed` is the backward call, if recording is off for that too."""
    changes = program.attempt(
        _for_the_function(program, switch, failed), _without_switch(program, switch)
    )
    return Fix(
        "enable_grad",
        text,
        "Its saved tensors then take memory.",
        "enable_grad",
        "changed",
        changes,
    )


def _for_the_function(
    program: Program, switch: SourceLine | None, failed: SourceLine | None
) -> Edits:
    """A caller has switched it off, and may need that for the rest of its work."""
    definition = need(need(program.statement_at(failed)).scope.definition)
    need(not (switch and definition.holds(switch)))
    torch = editing.torch_in(definition.scope)
    # A decorator runs when the function is defined, which may be before the import.
    earlier = (each.node for each in definition.file.statements if each.last < definition.first)
    aliases = (alias for each in earlier if isinstance(each, ast.Import) for alias in each.names)
    need(any((each.asname or each.name.partition(".")[0]) == torch for each in aliases))
    yield editing.insert_before(definition, f"@{torch}.enable_grad()")


def _without_switch(program: Program, switch: SourceLine | None) -> Edits:
    statement = need(program.statement_at(switch))
    node = statement.node
    if isinstance(node, FUNCTIONS):
        off = need(
            [each for each in node.decorator_list if calls.switches_recording_off(statement, each)]
        )[0]
        yield editing.delete_lines(statement.file, off.lineno, need(off.end_lineno))
    else:
        need(isinstance(node, ast.With) and len(node.items) == 1)
        yield editing.unwrap(statement, editing.children(statement, getattr(node, "body", ())))


def create_graph(program: Program, line: SourceLine | None, viewpoint: SourceLine | None) -> Fix:
    where = at(line, viewpoint, "the call that computes the gradient")
    cost = "That backward pass is then recorded too, which takes memory."
    changes = program.attempt(options.switching_on(program, line, "create_graph"))
    text = f"Pass `create_graph=True` on {where}."
    return Fix("create_graph", text, cost, "create_graph", "changed", changes)


def non_reentrant(program: Program) -> Fix:
    text = "Pass `use_reentrant=False` to `checkpoint`."
    cost = "The gradients are then those of the plain model."
    changes = program.attempt(options.without_reentry(program))
    return Fix("non_reentrant_checkpoint", text, cost, "non_reentrant", "same", changes)
