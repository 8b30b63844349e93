"""Start afresh: give the holders their first value again in each iteration."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from backward_twice.analysis.source import calls, editing
from backward_twice.analysis.source.editing import Edits, need
from backward_twice.analysis.source.paths import last_name
from backward_twice.analysis.source.stores import stores_of, written_by
from backward_twice.analysis.source.syntax import Statement
from backward_twice.model.edits import SourceEdit
from backward_twice.repair.boundary import Age, has_successor
from backward_twice.repair.flow import Holder
from backward_twice.repair.lookup import Value
from backward_twice.repair.moves import holding, outside, severing
from backward_twice.repair.moves.base import Move, Problem

# torch's own methods of a module or an optimizer, none of which resets a state.
_NO_RESET = {"train", "eval", "zero_grad", "to", "cuda", "cpu", "step", "print", "load_state_dict"}


def resets(problem: Problem) -> Iterator[Move]:
    boundary, subject = problem.boundary, problem.subject
    if boundary.age is Age.SHARED:
        if patches := problem.patches(_between_the_calls(problem)):
            yield Move("start_afresh", f"Start {subject} afresh for the second loss.", patches)
        return
    is_state = boundary.age is Age.CARRIED
    if not (is_state or boundary.is_made_in_the_loop):
        return
    starts, ends = list(_starts_of_iteration(problem)), list(problem.ends_of_iteration())
    ways = {
        "clone_view": [_copying_the_view(problem)],
        "empty_list": [_emptying(problem, each) for each in ends],
        "own_reset": [
            _moving_the_reset(problem),
            *(_by_method(problem, each) for each in starts),
            *outside.hooks(
                problem,
                "reset_the_state",
                lambda at: holding.own_methods(problem, at, detaches=False),
            ),
        ],
        "start_afresh": [
            _moving_the_start(problem),
            *(_first_values(problem, s) for s in starts),
            *outside.hooks(problem, "reset_the_state", lambda at: _starting(problem, at)),
        ],
    }
    deeds = {
        "clone_view": f"Write into a copy, so that {subject} stays as it is.",
        "empty_list": f"Empty {subject} after each backward.",
    }
    for kind, edits in ways.items():
        # A state can always start afresh, so that answer is given even if only in words.
        if (patches := problem.patches(*edits)) or (kind == "start_afresh" and is_state):
            deed = deeds.get(kind, f"Start {subject} afresh in each iteration.")
            severs = is_state or kind == "start_afresh"
            yield Move(kind, deed, patches, severing.once_old(problem) if severs else frozenset())


def _between_the_calls(problem: Problem) -> Edits:
    boundary = problem.boundary
    need(has_successor(boundary.carriers[0], boundary.graph))
    use, call = need(problem.program.parting(boundary.use_sites[0], boundary.call.site))
    yield from _first_values(problem, use.beside(call))


def _starts_of_iteration(problem: Problem) -> Iterator[Statement]:
    """The first statement of the loop, and that of the function in which the forward pass starts."""
    boundary = problem.boundary
    if boundary.loop and any(problem.ends_of_iteration()):
        yield from boundary.loop.inside()[1:2]
    frames = problem.in_the_loop(problem.program.frames(boundary.use_sites[0]))
    inner = (
        s for s in frames[bool(boundary.loop) :] if s not in boundary.calling and s.scope.definition
    )
    for body in [each.scope.statements for each in inner][:1]:
        yield body[isinstance(getattr(body[0].node, "value", None), ast.Constant)]  # the docstring


def _inserting(problem: Problem, start: Statement, codes: list[str]) -> SourceEdit:
    """Where only some turns call backward, the others must go on collecting."""
    if _is_conditional(problem):
        return editing.insert_after(need(list(problem.ends_of_iteration()))[0], *codes)
    return editing.insert_before(start, *codes)


def _is_conditional(problem: Problem) -> bool:
    loop = problem.boundary.loop
    around = (each for frame in problem.boundary.calling for each in frame.ancestors())
    return any(isinstance(each.node, ast.If) and loop and loop.contains(each) for each in around)


def _into_the_loop(problem: Problem, statements: list[Statement]) -> Edits:
    loop = need(problem.boundary.loop)
    yield _inserting(problem, need(loop.inside()[1:])[0], list(map(editing.code_of, statements)))
    for moved in () if _is_conditional(problem) else statements:
        readers = (
            s for path in written_by(moved) for s in problem.program.readers(path, moved.scope)
        )
        if not any(moved < each and not loop < each for each in readers if each not in statements):
            yield editing.delete(moved)


def _moving_the_start(problem: Problem) -> Edits:
    above, starts = need(problem.boundary.loop).above(), set()
    for holder in need(problem.flow.keepers):
        stores = (each for each in problem.flow.stores_into(holder) if each.statement in above)
        latest = need(max(stores, key=lambda each: each.statement, default=None))
        need(not latest.builds_on_itself)
        starts.add(latest.statement)
    yield from _into_the_loop(problem, sorted(starts))


def _moving_the_reset(problem: Problem) -> Edits:
    """A call just above an inner loop that is given the holders' owner, as `reset(model)` is."""
    owners, loop = {each.owner for each in need(problem.flow.keepers)}, need(problem.boundary.loop)

    def is_a_reset(statement: Statement) -> bool:
        call = statement.node.value if isinstance(statement.node, ast.Expr) else None
        if not isinstance(call, ast.Call) or calls.last_word(statement, call) in _NO_RESET:
            return False
        given = (getattr(call.func, "value", call), *call.args)
        values = (each for part in given for each in problem.lookup.values(part, statement.scope))
        return any(owners <= each.contents() for each in values) and not problem.trains(statement)

    near = (each for each in loop.above() if each.block is loop.block and loop.parent)
    yield from _into_the_loop(problem, need(list(filter(is_a_reset, near)))[:1])


def _by_method(problem: Problem, start: Statement) -> Edits:
    yield _inserting(problem, start, holding.own_methods(problem, start, detaches=False))


def _first_values(problem: Problem, start: Statement) -> Edits:
    codes = _starting(problem, start)
    if problem.boundary.age is Age.CARRIED:
        codes = holding.under_same_conditions(problem, codes, start)
    yield _inserting(problem, start, codes)


def _starting(problem: Problem, start: Statement) -> list[str]:
    boundary, node = problem.boundary, problem.boundary.carriers[0].node

    def code(path: str, holder: Holder) -> list[str]:
        need(holding.can_assign(holder, start.scope))
        stores = (each for each in problem.flow.stores_into(holder) if not each.builds_on_itself)
        first = min(stores, key=lambda each: not each.is_initial, default=None)
        # A total starts at zero. So does a term that only some iterations compute.
        if first is None or (first.statement in boundary.making and node.is_scalar):
            need(
                node.is_scalar and (boundary.age is Age.ONCE or node.id in boundary.earlier_losses)
            )
            return [f"{path} = 0"]
        parts = ast.walk(first.value or start.node)
        names = {first.statement.scope.dotted_name(n) for n in parts if isinstance(n, ast.Name)}
        # `zeros_like` keeps the device, but not the first shape of a tensor that grows.
        if names and _makes_zeros(problem, first.statement) and node.op != "Cat":
            zeros = f"{editing.torch_in(start.scope)}.zeros_like({{}})"
            return [f"{path} = {holding.detached(path, holder.value, zeros)}"]
        need(names <= {"torch"})
        return [f"{path} = {ast.unparse(need(first.value))}"]

    return holding.for_each(problem, problem.flow.keepers, start, code)


def _makes_zeros(problem: Problem, statement: Statement) -> bool:
    """By itself, or through a function such as `init_hidden`."""
    words = (calls.last_word(statement, each) for each in statement.calls)
    called = (scope for each in words for scope in problem.program.functions.get(each, ()))
    statements = (statement, *(each for scope in called for each in scope.statements))
    return any(
        calls.calls_of(each, "zeros", "zeros_like", "new_zeros", "zero_") for each in statements
    )


def _emptying(problem: Problem, end: Statement) -> Edits:
    flow = problem.flow
    # An entry may be an object of its own, with the tensor as an attribute.
    records = (h for h in flow.keepers if h.owner is not None and "Module" not in h.classes)
    outer = (each for h in records for each in flow.holding(Value(h.value.scene, need(h.owner))))
    holders = dict.fromkeys([*flow.keepers, *outer])
    lists = [each for each in holders if any(s.appends for s in flow.stores_into(each))]
    names = {each.name for each in lists}
    reading = (
        s
        for s in end.later_siblings()
        if any(names & {*map(last_name, n.reads)} for n in s.inside())
    )
    end = max([end, *reading])  # what logs the last entry must still find it
    codes = holding.for_each(problem, lists, end, lambda path, _: [f"{path}.clear()"])
    codes = list(
        dict.fromkeys([*codes, *(f"{each}.clear()" for each in _companions(problem, end))])
    )
    yield editing.insert_after(end, *holding.under_same_conditions(problem, codes, end))


def _companions(problem: Problem, end: Statement) -> Iterator[str]:
    """The other growing lists that the same loss is computed from, such as an episode's rewards."""
    boundary, program, loop = problem.boundary, problem.program, problem.boundary.loop or end
    scope = program.frames(boundary.use_sites[0])[-1].scope
    stop = next((each for each in boundary.calling if each.scope is scope), scope.statements[-1])
    near = (s for s in (loop.inside() if scope is loop.scope else scope.statements) if not stop < s)
    for statement in (*boundary.using, *near):
        is_filling, scope = any(each.appends for each in stores_of(statement)), statement.scope
        for path, (read, *_) in () if is_filling else statement.reads.items():
            stores = program.stores(path, scope)
            is_renewed = any(loop.contains(s.statement) for s in stores if not s.is_in_place)
            if is_renewed or not any(each.appends for each in stores):
                continue
            if isinstance(read, ast.Attribute):
                owners = problem.lookup.values(read.value, scope)[:1]
                wholes = (problem.lookup.path_to(each.key, end.scope) for each in owners)
                yield from (f"{each}.{read.attr}" for each in wholes if each)
            elif scope.resolve(path) is end.scope.resolve(path) is loop.scope.resolve(path):
                yield from [path] * path.isidentifier()


def _copying_the_view(problem: Problem) -> Edits:
    """A write to a view has given its base a graph, although no statement stores into that base."""
    for carrier in problem.boundary.carriers:
        writer = need(problem.program.frames(carrier.node.site))[-1]
        need(carrier.node.op == "CopySlices" and not any(problem.flow.stored_by(writer, carrier)))
        path = need([each for each in stores_of(writer) if each.is_in_place])[0].path
        stores = problem.program.stores(path, writer.scope)
        view = need([each for each in stores if not each.is_in_place and each.statement < writer])[
            -1
        ]
        yield editing.call_method(view.statement, need(view.value), "clone()")
