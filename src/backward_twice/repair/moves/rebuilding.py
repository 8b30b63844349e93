"""Build again: give each backward a graph of its own."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from backward_twice.analysis.carriers import crossings
from backward_twice.analysis.source import calls, editing
from backward_twice.analysis.source.editing import Edits, NoSafeEditError, need
from backward_twice.analysis.source.stores import stores_of, written_by
from backward_twice.analysis.source.syntax import LOOPS, Statement
from backward_twice.model.graphs import Node
from backward_twice.model.lines import CallStack
from backward_twice.repair.boundary import Age, Boundary
from backward_twice.repair.moves import outside, severing
from backward_twice.repair.moves.base import Move, Problem
from backward_twice.repair.moves.batches import for_each_batch
from backward_twice.repair.moves.caches import without_cache
from backward_twice.repair.moves.copying import Copy, why_it_stays
from backward_twice.repair.moves.cutting import Reads, detached_reads
from backward_twice.repair.moves.slicing import slice_of


def rebuilds(problem: Problem) -> Iterator[Move]:
    boundary, subject = problem.boundary, problem.subject
    if patches := problem.patches(
        without_cache(boundary),
        *outside.clearing_the_cache(problem),
        outside.entering_each_time(problem),
    ):
        yield Move("skip_cache", f"Compute {subject} every time, and do not keep it.", patches)
    if boundary.age is Age.CARRIED:
        return
    if patches := problem.patches(_as_parameter(problem)):
        yield Move("make_parameter", f"Make {subject} itself the parameter.", patches)
    if patches := problem.patches(_once_more_as_data(problem)):
        deed = f"Compute {subject} once more, with no graph, when the first loop has ended."
        yield Move("detach_anew", deed, patches, severing.once_old(problem))
    yield from for_each_batch(problem)
    second = f"for the loss of {problem.at(boundary.call.site.place)}"
    deed = f"Compute {subject} again {'in each iteration' if boundary.age is Age.ONCE else second}."
    # A term that trains nothing even as it is written may have been given a detached tensor.
    for revives in dict.fromkeys([bool(problem.training.effect().idle_terms), False]):
        with contextlib.suppress(NoSafeEditError):
            both = f"{deed[:-1]}, and detach from each loss what it does not train."
            yield Move(
                "recompute",
                both,
                need(problem.patches(*_separating(problem, revives))),
                revives=revives,
            )
        patches = problem.patches(
            *_copies(problem, boundary.old, {}, revives),
            _as_property(problem),
            *outside.running_the_hooks(problem),
        )
        if patches or not revives:
            yield Move("recompute", deed, patches, revives=revives)


def _once_more_as_data(problem: Problem) -> Edits:
    """The last turn of a finished loop has left the tensor behind, from before its last update."""
    boundary = problem.boundary
    first, second = need(problem.program.parting(boundary.earlier.site, boundary.call.site))
    loop, nodes = first.beside(second), [each for each in boundary.old_nodes if not each.leaf]
    need(boundary.outdated and first < second and isinstance(loop.node, LOOPS))
    statements = slice_of(problem, nodes, second, {first, second, *boundary.using})
    # What depends on the turn, such as its batch, or on chance, would be something else now.
    turning = (written_by(loop) | loop.scope.turning) - written_by(*statements)
    for each in statements:
        need(loop.contains(each) and turning.isdisjoint(each.reads))
        need(not any(why_it_stays(each, call) for call in each.calls))
    header = f"with {editing.torch_in(loop.scope)}.no_grad()"
    codes = map(editing.code_of, statements)
    yield editing.insert_after(loop, editing.under(header, codes, loop.file))


def _separating(problem: Problem, revives: bool) -> list[Edits]:
    """Only what both losses train through is built twice. Each is cut off from what it does not train."""
    boundary, earlier = problem.boundary, need(problem.training.earlier)
    inner = {each.id: each.site for each in boundary.old_nodes if not each.leaf}
    not_first = (inner.keys() & earlier.graph.by_id.keys()) - earlier.needed
    not_second = set() if revives else inner.keys() - problem.training.failing.needed
    # A line is repeated whole, with the nodes that only turn a weight round.
    lines = {inner[each] for each in inner.keys() - not_first - not_second}
    twice = {each for each, site in inner.items() if site in lines}
    not_first, not_second = not_first - twice, not_second - twice
    need(boundary.age is Age.SHARED and twice and (not_first or not_second))
    first = detached_reads(problem, crossings(earlier.graph, not_first, not_first), True)
    second = detached_reads(problem, crossings(boundary.graph, not_second, not_second), False)
    cuts = [editing.replace(*read, text) for read, text in first.items()]
    return [itertools.chain(cuts, each) for each in _copies(problem, twice, second, revives)]


def _outdated(boundary: Boundary, old: set[int]) -> list[Node]:
    """These nodes, and the other ones that were made before the earlier call and must be made anew."""
    graph = boundary.graph
    above = graph.above(*old)
    if boundary.is_one_line:  # `w + 1` saves nothing, so it raises no error, and is just as old
        carried = graph.under(*(each.node.id for each in boundary.others))
        above |= {each.id for each in graph.nodes if each.used_by and each.id not in carried}
    early = {each for each in above if (graph.by_id[each].made_after or 0) < boundary.earlier.index}
    return [each for each in graph.nodes if not each.leaf and (each.id in old or each.id in early)]


def _copies(problem: Problem, old: set[int], detached: Reads, revives: bool) -> Iterator[Edits]:
    boundary = problem.boundary
    nodes = _outdated(boundary, old)
    ids = {each.id for each in nodes}
    uses = [site for each in crossings(boundary.graph, ids, ids) for site in boundary.uses(each)]
    busy = set(problem.program.running([*uses, boundary.call.site, boundary.earlier.site]))

    def copy(place: Statement) -> Edits:
        statements = slice_of(problem, nodes, place, busy)
        yield from Copy(problem, statements, place).edits(detached, revives=revives)

    return map(copy, _places(problem, uses, nodes))


def _places(problem: Problem, uses: list[CallStack], nodes: list[Node]) -> list[Statement]:
    """Just before the first use, in each function that runs once for every failing call."""
    boundary, program, places = problem.boundary, problem.program, []
    frames, making = program.running(uses[:1]), program.running(each.site for each in nodes)
    if boundary.age is Age.SHARED:
        common = program.frames(boundary.earlier.site)
    elif boundary.loop and not any(map(boundary.loop.contains, making)):
        common = [each for each in frames if not boundary.loop.contains(each)]
    else:  # a library repeats the call, as L-BFGS does with its closure
        common = [each for each in frames if any(each.scope is s.scope for s in making)]
    for frame in itertools.dropwhile(common.__contains__, frames):
        first = min(each for each in program.running(uses) if each.scope is frame.scope)
        call = next((each for each in boundary.calling if each.scope is frame.scope), None)
        if first is not boundary.loop and not problem.repeats_backward(frame):
            places.append(first.beside(call) if call else [*first.ancestors()][-1])
    # What a constructor computed belongs in a method of the same class.
    owners = {each.scope.method_of for each in making if each.scope.name == "__init__"}
    return sorted(places, key=lambda each: each.scope.method_of not in owners)


def _as_property(problem: Problem) -> Edits:
    """What a constructor computed is then computed whenever it is read, on every object of the class."""
    nodes = (each for each in problem.boundary.old_nodes if not each.leaf)
    for statement in {need(problem.program.frames(each.site))[-1] for each in nodes}:
        scope, store = statement.scope, need(list(stores_of(statement)))[0]
        own, _, name = store.path.partition(".")
        need(scope.name == "__init__" and scope.parameters[:1] == [own] and name.isidentifier())
        need(
            len(problem.program.stores(store.path)) == 1
            and not any(why_it_stays(statement, each) for each in statement.calls)
        )
        given = {n: f"{own}.{n.id}" for n in statement.names if n.id != own and n.id in scope.bound}
        code = editing.code_of(statement, dict(given.items())).partition("=")[2].strip()
        kept = dict.fromkeys(f"{path} = {n.id}" for n, path in given.items())
        yield editing.rewrite(statement, *kept) if kept else editing.delete(statement)
        method = editing.under(f"def {name}({own})", [f"return {code}"], statement.file)
        yield editing.insert_before(need(scope.definition), "@property", method, "")


def _as_parameter(problem: Problem) -> Edits:
    """`nn.Parameter(start) * 0.1` is no parameter, and nothing holds the one inside it."""
    for carrier in problem.boundary.carriers:
        statement = need(problem.program.frames(carrier.node.site))[-1]
        value = need(need(list(stores_of(statement)))[0].value)
        wrapper = need(calls.calls_of(statement, "Parameter"))[0]
        start = editing.operand(statement, need(wrapper.args)[0])
        code = editing.code_of(statement, {wrapper: start}).partition("=")[2].strip()
        yield editing.replace(statement, value, f"{statement.file.text_of(wrapper.func)}({code})")
