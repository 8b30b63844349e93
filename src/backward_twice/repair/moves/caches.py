"""Finds what kept a carrier's line from running again, and takes it out."""

from __future__ import annotations

import ast

from backward_twice.analysis.source import calls, editing
from backward_twice.analysis.source.editing import Edits, need
from backward_twice.analysis.source.paths import last_name
from backward_twice.analysis.source.stores import written_by
from backward_twice.analysis.source.syntax import Statement
from backward_twice.repair.boundary import Age, Boundary


def cache_of(boundary: Boundary) -> Statement | None:
    """A function under a caching decorator, or an `if`."""
    frames = boundary.program.frames(boundary.carriers[0].node.site)
    if frames and written_by(frames[0]) and not boundary.is_made_in_the_loop:
        frames = [each for each in frames if not each.file.package]  # the user keeps its result
    for frame in reversed(frames):
        if (definition := frame.scope.definition) and calls.caching_decorator(definition):
            return definition
        returning = (s for s in frame.above() if isinstance(s.inside()[-1].node, ast.Return))
        guards = (
            each for each in (*frame.ancestors(), *returning) if isinstance(each.node, ast.If)
        )
        for guard in guards if frame not in boundary.calling else ():
            if not any(map(guard.contains, boundary.calling)) and _skips(boundary, guard, frame):
                return guard
    return None


def _skips(boundary: Boundary, guard: Statement, maker: Statement) -> bool:
    """The `if` tests what it has stored, or else it lets only some iterations compute the carrier."""
    stored = written_by(guard) if guard.contains(maker) else written_by(*guard.later_siblings())
    texts = (str(each.value) for each in guard.parts if isinstance(each, ast.Constant))
    is_a_cache = bool({*map(last_name, stored)} & {*map(last_name, guard.reads), *texts})
    if boundary.age is not Age.ONCE:  # a state is tested for None too, but it is used in that place
        is_used_there = any(each.scope is guard.scope for each in boundary.using)
        return boundary.age is Age.CARRIED and is_a_cache and not is_used_there
    has_choice = _has_two_sides(guard) or maker.scope.name == "__init__"
    return is_a_cache or (boundary.is_made_in_the_loop and not has_choice)


def _has_two_sides(guard: Statement) -> bool:
    """After a body that leaves, the next statements are an `else`. Without the `if`, one side is lost."""
    leaves = (ast.Return, ast.Continue, ast.Break)
    return bool(getattr(guard.node, "orelse", None)) or any(
        isinstance(each.node, leaves) for each in guard.inside()
    )


def without_cache(boundary: Boundary) -> Edits:
    statement = need(cache_of(boundary))
    if isinstance(node := statement.node, ast.If):
        need(statement.file.text_of(node).startswith("if"))  # and not `elif`
        body, other = (editing.children(statement, each) for each in (node.body, node.orelse))
        is_in_body = any(each.contains(maker) for each in body for maker in boundary.making)
        yield editing.unwrap(statement, body if is_in_body else other)
    elif (
        calls.last_word(statement, cache := need(calls.caching_decorator(statement)))
        == "cached_property"
    ):
        yield editing.replace(statement, cache, "property")
    else:
        yield editing.delete_lines(statement.file, cache.lineno, need(cache.end_lineno))
