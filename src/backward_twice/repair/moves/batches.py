"""Build again behind a loader: the model then runs on each batch, and not on all the data at once."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator

from backward_twice.analysis.source import calls, editing
from backward_twice.analysis.source.editing import Edits, NoSafeEditError, need
from backward_twice.analysis.source.stores import Store, stores_of
from backward_twice.analysis.source.syntax import LOOPS, Statement
from backward_twice.repair.moves.base import Move, Problem


def for_each_batch(problem: Problem) -> Iterator[Move]:
    """Of `features = adapter(backbone(images))`, the modules that train move into the loop."""
    boundary = problem.boundary
    trained = boundary.old_leaves & problem.training.failing.used or boundary.old_leaves
    needed = boundary.graph.above(
        *(n.id for n in boundary.old_nodes if n.leaf and n.leaf.key in trained)
    )
    with contextlib.suppress(NoSafeEditError):
        patches = need(problem.patches(_into_the_loop(problem, trained)))
        severed = problem.training.severed(lambda _, n: n.id in boundary.old and n.id not in needed)
        deed = f"Compute {problem.subject} inside the loop, for each batch."
        yield Move("recompute", deed, patches, severed)


def _into_the_loop(problem: Problem, trained: frozenset[int]) -> Edits:
    boundary, lookup, loop = problem.boundary, problem.lookup, need(problem.boundary.loop)
    need(boundary.is_one_line and len(boundary.carriers) == 1 and isinstance(loop.node, ast.For))
    carrier = boundary.carriers[0]
    stores = (pair for each in boundary.making for pair in problem.flow.stored_by(each, carrier))
    store, value = need(next(stores, None))
    need(_only_feeds_the_loop(problem, store, value.key))
    statement, whole = store.statement, need(store.value)
    inner, code = whole, "{}"
    while trained:
        call = need(inner if isinstance(inner, ast.Call) else None)
        module = need(lookup.values(call.func, statement.scope))[0]
        need("Module" in module.thing.classes and len(call.args) == 1 and not call.keywords)
        code = code.format(f"{need(lookup.path_to(module.key, loop.scope))}({{}})")
        inner, trained = call.args[0], trained - module.contents()
    rest = statement.file.text_of(inner) + ".detach()" * isinstance(inner, ast.Call)
    yield editing.replace(statement, whole, rest)
    name = _batch_variable(problem)
    yield editing.insert_before(loop.inside()[1], f"{name} = {code.format(name)}")


def _only_feeds_the_loop(problem: Problem, store: Store, key: int) -> bool:
    """Any other reader would get the data in place of the features. A length stays the same."""
    pending, scope = [store.path], store.statement.scope
    for path in pending:
        for each in problem.program.readers(path, scope):
            counted = {call.args[0] for call in calls.calls_of(each, "len") if call.args}
            if each is problem.boundary.loop or counted.issuperset(each.reads.get(path, ())):
                continue
            holding = [
                wrapper.path
                for wrapper in stores_of(each)
                if any(key in v.contents() for v in problem.lookup.values(wrapper.target, scope))
            ]
            if not (holding or _has_run_before(each, store, path)):
                return False
            pending += (each for each in holding if each not in pending)
    return True


def _has_run_before(reader: Statement, store: Store, path: str) -> bool:
    """Then it read an earlier value of that variable."""
    statement = store.statement
    is_own = path.isidentifier() and reader.scope is statement.scope is reader.scope.resolve(path)
    loops = (each for each in statement.ancestors() if isinstance(each.node, LOOPS))
    return is_own and reader < statement and not any(each.contains(reader) for each in loops)


def _batch_variable(problem: Problem) -> str:
    """The one variable of the loop that has held a piece of the carrier."""
    boundary, loop = problem.boundary, need(problem.boundary.loop)
    pieces = boundary.graph.above(boundary.carriers[0].node.id)
    names = {
        name.id
        for name in loop.names
        if isinstance(name.ctx, ast.Store)
        and any(each.thing.node in pieces for each in problem.lookup.values(name, loop.scope))
    }
    return need(names.pop() if len(names) == 1 else None)
