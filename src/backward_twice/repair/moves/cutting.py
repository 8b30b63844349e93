"""Cut the graph: once it is old, where it is stored, where it is made, or where one loss uses it.

Every place along the flow is offered. Their effects tell the good places from the bad.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator, Sequence

from backward_twice.analysis.carriers import Carrier, crossings
from backward_twice.analysis.source import calls, editing
from backward_twice.analysis.source.editing import Edits, NoSafeEditError, need
from backward_twice.analysis.source.stores import Store
from backward_twice.analysis.source.syntax import Statement
from backward_twice.model.edits import SourceEdit
from backward_twice.model.graphs import Node
from backward_twice.repair.boundary import Age
from backward_twice.repair.effects import Severed
from backward_twice.repair.flow import Holder, a_few_of_each
from backward_twice.repair.lookup import Value
from backward_twice.repair.moves import holding, outside, severing
from backward_twice.repair.moves.base import Move, Problem

Cut = tuple[list[SourceEdit], Severed]
Way = Callable[[Problem], Cut]
Reads = dict[tuple[Statement, ast.expr], str]  # each with the text that takes its place


def cuts(problem: Problem) -> Iterator[Move]:
    if any(is_optimized(problem, each) for each in problem.flow.keepers):
        again = ", and again after each update" * (problem.boundary.age is Age.CARRIED)
        deed = f"Make {problem.subject} a leaf before the loop{again}."
        patches = problem.patches(*(_as_leaf(problem, end) for end in problem.ends_of_iteration()))
        yield Move("keep_as_leaf", deed, patches, severing.for_everyone(problem))
    elif problem.boundary.age is Age.CARRIED:
        yield from _of_a_state(problem)
    else:
        yield from _of_a_result(problem)
    if any(each.file.package for each in problem.boundary.making):
        kind = "detach_state" if problem.boundary.age is Age.CARRIED else "detach_data"
        with contextlib.suppress(NoSafeEditError):
            edits, severed = _at_arguments(problem)
            deed = "Detach what you give to the package."
            yield Move(kind, deed, need(problem.patches(edits)), severed)


def _of_a_state(problem: Problem) -> Iterator[Move]:
    kind, reads = "detach_state", _at_reads(problem.boundary.carriers)
    stored = list(_moves(problem, kind, "where it is stored", _at_store))
    made = list(_moves(problem, kind, "where it is made", _at_source, _without_recording))
    if any(
        each.appends for each in problem.flow.stores
    ):  # better entry by entry than all each time
        yield from stored + made
    ways = (
        way(problem, end) for end in problem.ends_of_iteration() for way in (_by_method, _after)
    )
    keepers = problem.flow.keepers
    hooks = outside.hooks(problem, "detach_the_state", lambda at: _detaching(problem, keepers, at))
    deed = f"Detach {problem.subject} after each backward."
    yield Move(kind, deed, problem.patches(*ways), severing.once_old(problem))
    yield from [
        *stored,
        *_moves(problem, kind, "where it is used again", reads, _before_use),
        *made,
    ]
    # Last, because a line in the user's own class is plainer than a hook.
    if patches := problem.patches(*hooks):
        yield Move(kind, deed, patches, severing.once_old(problem))


def _of_a_result(problem: Problem) -> Iterator[Move]:
    boundary = problem.boundary
    is_data = boundary.age is Age.ONCE and not problem.is_for_another_loss
    kind = "detach_data" if is_data else "detach_for_one_loss"
    first, second = (
        f"in the loss of {problem.at(c.site.place)}" for c in (boundary.earlier, boundary.call)
    )
    yield from _moves(problem, "detach_data", "where it is made", _at_source, _without_recording)
    if boundary.age is Age.ONCE:
        yield from _moves(problem, "detach_data", "where it is stored", _at_store)
        if patches := problem.patches(outside.filling_the_cache(problem)):
            deed = f"Let the package compute {problem.subject} before the loop, with no graph."
            yield Move("detach_data", deed, patches, severing.for_everyone(problem))
    elif boundary.sample:
        inner = {each.id for each in boundary.old_nodes if not each.leaf}
        shared = crossings(boundary.sample.graph, boundary.old, inner)
        yield from _moves(problem, kind, first, *(_at_reads(shared, True, n) for n in (0, -1)))
    yield from _moves(
        problem, kind, second, *(_at_reads(boundary.carriers, False, n) for n in (0, -1))
    )
    severed = (severing.for_everyone if boundary.is_one_line else severing.once_old)(problem)
    patches = problem.patches(_between_the_calls(problem))
    yield Move(kind, f"Detach {problem.subject} {second}.", patches, severed)


def _moves(problem: Problem, kind: str, where: str, *ways: Way) -> Iterator[Move]:
    where = where.replace("it is", "they are") if " and " in problem.subject else where
    for way in ways:
        with contextlib.suppress(NoSafeEditError):
            edits, severed = way(problem)
            is_for_all = kind != "detach_state" and way in (
                _at_store,
                _at_source,
                _without_recording,
            )
            deed, patches = f"Detach {problem.subject} {where}.", need(problem.patches(edits))
            yield Move(kind, deed, patches, severed, reaches_others=is_for_all)


def is_optimized(problem: Problem, holder: Holder) -> bool:
    """The program asks for the gradient of this tensor itself, so it must go on requiring one."""
    boundary = problem.boundary
    is_asked = any(
        holder.value.key in each.inputs for each in (*boundary.crash.calls, boundary.call)
    )
    inside = boundary.loop.inside() if boundary.loop else []
    inputs = (each for s in inside for call in calls.grad_calls(s) for each in call.args[1:2])
    is_named = any(getattr(n, "id", "") == holder.name for each in inputs for n in ast.walk(each))
    return boundary.age is not Age.SHARED and (
        holder.value.thing.retains_grad or is_asked or is_named
    )


def _detaching(problem: Problem, holders: Sequence[Holder], place: Statement) -> list[str]:
    def code(path: str, holder: Holder) -> list[str]:
        if is_optimized(problem, holder):
            return [
                f"{path} = {holding.detached(path, holder.value, '{}.detach().requires_grad_()')}"
            ]
        return holding.detaching(
            path, holder.value, can_assign=holding.can_assign(holder, place.scope)
        )

    return holding.for_each(problem, holders, place, code)


def _after(problem: Problem, end: Statement) -> Edits:
    codes = _detaching(problem, problem.flow.keepers, end)
    yield editing.insert_after(end, *holding.under_same_conditions(problem, codes, end))


def _by_method(problem: Problem, end: Statement) -> Edits:
    codes = holding.own_methods(problem, end, detaches=True)
    yield editing.insert_after(end, *holding.under_same_conditions(problem, codes, end))


def _as_leaf(problem: Problem, end: Statement) -> Edits:
    loop = need(problem.boundary.loop)
    optimized = [each for each in problem.flow.keepers if is_optimized(problem, each)]
    yield editing.insert_before(loop, *_detaching(problem, optimized, loop))
    yield from _after(problem, end) if problem.boundary.age is Age.CARRIED else ()


def _between_the_calls(problem: Problem) -> Edits:
    """Once the earlier loss has had its backward, or its whole loop."""
    boundary, flow = problem.boundary, problem.flow
    first, second = need(problem.program.parting(boundary.earlier.site, boundary.call.site))
    need(first < second and not boundary.losses_came_first)
    end = first.beside(second)
    holders = {each: None for carrier in boundary.carriers for each in flow.holders_of(carrier)}
    # What is built from the tensor later gets the detached one by itself.
    early = (
        h for h in holders if any(not end.inside()[-1] < s.statement for s in flow.stores_into(h))
    )
    named = [each for each in early if flow.spelled(each, end.scope)]
    yield editing.insert_after(end, *_detaching(problem, named, end))


def detached_reads(
    problem: Problem, carriers: Sequence[Carrier], of_earlier: bool, frame: int = 0
) -> Reads:
    """For each use: the carrier's expressions in the outermost frame that has one, or the innermost."""
    found: Reads = {}
    for carrier in a_few_of_each(carriers):
        for site in problem.boundary.uses(carrier, of_earlier):
            frames = ((s, problem.flow.reads(s, carrier)) for s in problem.program.frames(site))
            statement, reads = need([each for each in frames if each[1]])[frame]
            for read, value in reads.items():
                found[statement, read] = holding.detached(editing.operand(statement, read), value)
    return found


def _at_reads(carriers: Sequence[Carrier], of_earlier: bool = False, frame: int = 0) -> Way:
    def cut(problem: Problem) -> Cut:
        need(problem.boundary.age is not Age.CARRIED or _starts_as_a_tensor(problem))
        reads = detached_reads(problem, carriers, of_earlier, frame)
        edits = [editing.replace(*place, text) for place, text in reads.items()]
        return edits, severing.when_read_by(problem, {each for each, _ in reads}, carriers)

    return cut


def _starts_as_a_tensor(problem: Problem) -> bool:
    """The first turn reads the first value, which may be None or a number."""
    firsts = [s.value for s in problem.flow.stores if s.statement not in problem.boundary.making]
    return any(isinstance(each, ast.Call) for each in firsts) and not _first_constants(problem)


def _first_constants(problem: Problem) -> set[object]:
    return {s.value.value for s in problem.flow.stores if isinstance(s.value, ast.Constant)}


def _before_use(problem: Problem) -> Cut:
    """In the outermost function that can name the attributes, which suits a library's loop."""
    boundary, flow, constants = problem.boundary, problem.flow, _first_constants(problem)
    holders = [each for each in flow.keepers if each.owner is not None]
    inner = (each.scope for each in boundary.using if each not in boundary.calling)
    scope = need([each for each in inner if all(flow.spelled(h, each) for h in holders)])[0]
    around = min(each for each in boundary.using if each.scope is scope).ancestors()
    first = need([s for s in around if not any(map(s.contains, boundary.calling))])[-1]

    def code(path: str, holder: Holder) -> list[str]:
        codes = holding.detaching(path, holder.value)
        test = f"{path} is not None" if constants <= {None} else f'hasattr({path}, "detach")'
        return (
            codes
            if _starts_as_a_tensor(problem)
            else [editing.under(f"if {test}", codes, first.file)]
        )

    edit = editing.insert_before(first, *holding.for_each(problem, holders, first, code))
    return [edit], severing.once_old(problem)


def _detaching_store(store: Store, value: Value) -> Edits:
    statement, written, is_tensor = store.statement, store.value, value.thing.kind == "tensor"
    adds_many = isinstance(statement.node, ast.AugAssign) or calls.calls_of(statement, "extend")
    if store.is_in_place and not (is_tensor or adds_many):
        value = value.member(next(iter(value.thing.members)))  # it stores one entry
    if written is None or not (is_tensor or store.is_in_place or isinstance(written, ast.Name)):
        need(not store.is_in_place)
        yield editing.insert_after(statement, *holding.detaching(store.path, value))
        return
    need(value.thing.kind == "tensor" or not isinstance(written, ast.Call))  # it would run twice
    parts = [(written, value)]
    if isinstance(written, ast.Tuple) and value.thing.kind == "tuple":
        need(len(written.elts) == value.thing.length)
        parts = [
            (written.elts[int(step[1:-1])], value.member(step)) for step in value.thing.members
        ]
    for part, inner in parts:
        yield editing.replace(
            statement, part, holding.detached(editing.operand(statement, part), inner)
        )


def _at_store(problem: Problem) -> Cut:
    flow, making, edits, stores = problem.flow, set(problem.boundary.making), list[SourceEdit](), []
    for holder in {(each.name, each.classes): each for each in flow.keepers}.values():
        for store in need(
            [s for s in flow.stores_into(holder) if s.statement in making or _hands_on(s)]
        ):
            edits += _detaching_store(store, holder.value)
            stores.append(store)
    storing = {each.statement for each in stores}
    readers = {each for s in stores for each in problem.program.readers(s.path, s.statement.scope)}
    severed = severing.when_handed_on(problem, storing & making, readers - storing)
    return edits, severed | severing.once_old(problem)


def _hands_on(store: Store) -> bool:
    """It stores what was computed elsewhere, and is no first value such as `None` or `zeros(3)`."""
    parts = getattr(store.value, "elts", [store.value])
    is_plain = bool(parts) and all(isinstance(each, (ast.Name, ast.Subscript)) for each in parts)
    is_added = store.builds_on_itself and not isinstance(store.value, ast.Constant)
    return not store.is_initial and (is_plain or is_added)


def _at_source(problem: Problem) -> Cut:
    """In the outermost statement that gives the carrier a name, or else in its own."""
    edits, statements = list[SourceEdit](), set()
    for carrier in a_few_of_each(problem.boundary.carriers):
        frames = need(problem.program.frames(carrier.node.site))
        named = (pair for each in frames for pair in problem.flow.stored_by(each, carrier))
        if pair := next(named, None):
            edits += _detaching_store(*pair)
        else:
            need(need(carrier.node.place).function != "<lambda>")  # its statement only defines it
            need(
                frames[-1] not in problem.boundary.using
            )  # then its result is more than the carrier
            result = _only_result(frames[-1].node)
            need(calls.last_word(frames[-1], result) not in problem.program.classes)
            edits.append(editing.call_method(frames[-1], result, "detach()"))
        statement = pair[0].statement if pair else frames[-1]
        # A call that runs a library's loop gives its result only after that loop.
        is_a_librarys = frames[-1].file.package or need(carrier.node.site).library
        need(not (is_a_librarys and statement in problem.boundary.calling))
        statements.add(statement)
    return edits, severing.when_handed_on(problem, statements, set())


def _at_arguments(problem: Problem) -> Cut:
    """The old graph goes through a tensor that the user's own code has passed in."""
    boundary, program = problem.boundary, problem.program
    frames = program.frames(boundary.carriers[0].node.site)
    statement = need([each for each in frames if not each.file.package])[-1]

    def is_inside(node: Node | None) -> bool:
        own = program.frames(node.site) if node else []
        return statement in own[:-1] and bool(own[own.index(statement) + 1].file.package)

    severed = problem.training.severed(lambda user, maker: is_inside(user) and not is_inside(maker))
    passed = {n.site for n in boundary.old_nodes if any(n.id == maker for _, maker in severed)}
    edits = []
    arguments = [
        each for call in statement.calls for each in (*call.args, *(k.value for k in call.keywords))
    ]
    for each in arguments:
        for value in problem.lookup.values(each, statement.scope)[:1]:
            entries = (value.scene.things[key] for key in value.scene.entries(value.key))
            if any(thing.node is not None and thing.site in passed for thing in entries):
                code = holding.detached(editing.operand(statement, each), value)
                edits.append(editing.replace(statement, each, code))
    if not edits and len(arguments) == 1 and any(statement in program.frames(n) for n in passed):
        edits.append(editing.call_method(statement, arguments[0], "detach()"))
    return need(edits), severed


def _only_result(node: ast.stmt) -> ast.expr:
    is_one = isinstance(node, ast.Assign) and not isinstance(node.targets[0], ast.Tuple)
    value = getattr(node, "value", None) if is_one or isinstance(node, ast.Return) else None
    return need(
        value if isinstance(value, (ast.Call, ast.BinOp, ast.UnaryOp, ast.Subscript)) else None
    )


def _without_recording(problem: Problem) -> Cut:
    """`no_grad` suits a result of any shape, such as a data set that holds the tensors."""
    boundary, program, edits = problem.boundary, problem.program, []
    busy = {*boundary.calling, *boundary.using, *program.frames(boundary.earlier.site)}
    stacks = (program.frames(each.node.site) for each in boundary.carriers)
    statements = {need([each for each in frames if each not in busy])[0] for frames in stacks}
    for each in statements:
        need(not problem.trains(each) and not hasattr(each.node, "body"))
        header = f"with {editing.torch_in(each.scope)}.no_grad()"
        edits.append(
            editing.rewrite(each, editing.under(header, [editing.code_of(each)], each.file))
        )
    return edits, severing.when_unrecorded(problem, statements)
