"""Edits on the caller's side, for a loop or a cache that is in a library and cannot be edited."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterator

from backward_twice.analysis.source import calls, editing
from backward_twice.analysis.source.editing import Edits, need
from backward_twice.analysis.source.stores import written_by
from backward_twice.analysis.source.syntax import Statement
from backward_twice.model.edits import SourceEdit
from backward_twice.repair.boundary import Age
from backward_twice.repair.flow import Holder
from backward_twice.repair.lookup import Value
from backward_twice.repair.moves import holding
from backward_twice.repair.moves.base import Problem
from backward_twice.repair.moves.caches import cache_of

Code = Callable[[Statement], list[str]]  # statements that can stand at this place


def entry_of(problem: Problem) -> Statement:
    """The user's statement inside which a library runs the loop."""
    loop, calling = problem.boundary.loop, problem.boundary.calling
    if loop and loop.file.package:
        calling = list(itertools.takewhile(lambda each: not loop.contains(each), calling))
    else:  # the library's own lines are not in sight
        need(calling and problem.repeats_backward(calling[-1]))
    return need([each for each in calling if not each.file.package])[-1]


def hooks(problem: Problem, name: str, code: Code) -> list[Edits]:
    """The ways to run some code once in each iteration of a library's loop."""
    return [_in_a_hook(problem, name, code, each) for each in (_after_each_step, _before_each_call)]


def _in_a_hook(
    problem: Problem,
    wish: str,
    code: Code,
    register: Callable[[Problem, Statement, str], list[str]],
) -> Edits:
    entry = entry_of(problem)
    need(all(each.owner is not None for each in problem.flow.keepers))
    name = editing.unused_name(wish, entry.scope)
    definition = editing.under(f"def {name}(*_)", code(entry), entry.file)
    *before, call = register(problem, entry, name)
    yield editing.insert_before(entry, *before, definition, "")
    # The handle removes its hook however the block ends, also by an error or an interrupt.
    yield from editing.put_under(f"with {call}", entry)


def _after_each_step(problem: Problem, entry: Statement, name: str) -> list[str]:
    """Only a step between the two backward calls would have run the hook in time."""
    boundary, used = problem.boundary, problem.training.failing.used
    stepped = {
        each.key: each.last_step.when
        for each in boundary.crash.optimizers
        if each.leaves & used and each.last_step and each.last_step.when >= boundary.earlier.index
    }
    path = problem.lookup.path_to(max(need(stepped), key=stepped.__getitem__), entry.scope) or ""
    if path.isidentifier():
        return [f"{path}.register_step_post_hook({name})"]
    # The library may make its optimizer only during that call.
    function = "register_optimizer_step_post_hook"
    return [f"from torch.optim.optimizer import {function}", "", f"{function}({name})"]


def _before_each_call(problem: Problem, entry: Statement, name: str) -> list[str]:
    """Of the outermost module that holds all the keepers."""
    keepers = need(problem.flow.keepers)
    scene, owners = keepers[0].value.scene, {each.owner for each in keepers}
    modules = (Value(scene, key) for key, each in scene.things.items() if "Module" in each.classes)
    around = need([each for each in modules if owners <= each.contents()])
    path = problem.lookup.path_to(
        max(around, key=lambda each: len(each.contents())).key, entry.scope
    )
    return [f"{need(path)}.register_forward_pre_hook({name})"]


def everywhere(problem: Problem, name: str, code: Code) -> list[Edits]:
    """At the end of the user's own iteration, or else in a hook."""

    def after(end: Statement) -> Iterator[SourceEdit]:
        yield editing.insert_after(end, *code(end))

    return [*map(after, problem.ends_of_iteration()), *hooks(problem, name, code)]


def _is_a_packages_cache(problem: Problem) -> bool:
    """Only the first iteration made the tensor, inside a package."""
    boundary = problem.boundary
    is_inside = any(each.file.package for each in boundary.making)
    return is_inside and boundary.age is Age.ONCE and boundary.is_made_in_the_loop


def filling_the_cache(problem: Problem) -> Edits:
    loop = need(problem.boundary.loop)
    need(_is_a_packages_cache(problem) and not loop.file.package)
    statement = need([each for each in problem.boundary.making if loop.contains(each)])[0]
    modules = (
        call
        for call in statement.calls
        if any("Module" in n.thing.classes for n in problem.lookup.values(call.func, loop.scope))
    )
    call = need(next(modules, None))
    names = {each.id for each in ast.walk(call) if isinstance(each, ast.Name)}
    need(names.isdisjoint(written_by(loop) | loop.scope.turning))
    header = f"with {editing.torch_in(loop.scope)}.no_grad()"
    yield editing.insert_before(
        loop, editing.under(header, [statement.file.text_of(call)], loop.file)
    )


def clearing_the_cache(problem: Problem) -> list[Edits]:
    def code(place: Statement) -> list[str]:
        need(_is_a_packages_cache(problem))
        cache = cache_of(problem.boundary)
        if cache is None or (decorator := calls.caching_decorator(cache)) is None:
            return holding.for_each(
                problem, _tables(problem), place, lambda at, _: [f"{at}.clear()"]
            )
        if calls.last_word(cache, decorator) == "cached_property":
            return holding.for_each(
                problem, problem.flow.keepers, place, lambda at, _: [f"del {at}"]
            )
        return [f"{_function_at(cache, place)}.cache_clear()"]

    return everywhere(problem, "clear_the_cache", code)


def _tables(problem: Problem) -> list[Holder]:
    """The dictionaries that hold the tensors, perhaps inside objects of their own."""
    holders = list(problem.flow.keepers)
    for each in holders:
        if (
            each.owner is not None
            and each.value.thing.kind != "dict"
            and "Module" not in each.classes
        ):
            outer = problem.flow.holding(Value(each.value.scene, each.owner))
            holders += (n for n in outer if n not in holders and n.owner is not None)
    return [each for each in holders if each.value.thing.kind == "dict"]


def _function_at(definition: Statement, place: Statement) -> str:
    """How the user's file can write a function or a method of the package."""
    outer = (
        definition.scope.name if definition.scope.is_class else getattr(definition.node, "name", "")
    )
    imports = place.scope.resolve(outer).imports
    name = need(next((n for n, dotted in imports.items() if dotted.endswith(f".{outer}")), None))
    return f"{name}.{getattr(definition.node, 'name', '')}" if definition.scope.is_class else name


def running_the_hooks(problem: Problem) -> list[Edits]:
    """Pruning and the old weight norm compute a weight in a hook, which runs only if its layer is called."""

    def code(place: Statement) -> list[str]:
        def run(path: str, _: object) -> list[str]:
            layer, hook = path.rpartition(".")[0], editing.unused_name("hook", place.scope)
            header = f"for {hook} in {layer}._forward_pre_hooks.values()"
            return [editing.under(header, [f"{hook}({layer}, ())"], place.file)]

        keepers = [each for each in problem.flow.keepers if each.owner is not None]
        need(not problem.flow.stores)
        need(all(each.value.scene.things[need(each.owner)].has_hooks for each in keepers))
        return holding.for_each(problem, keepers, place, run)

    return everywhere(problem, "compute_the_weights", code)


def entering_each_time(problem: Problem) -> Edits:
    """Only the first iteration made the tensor, and no code in sight kept it. A block round the loop may have."""
    boundary, loop = problem.boundary, need(problem.boundary.loop)
    block = need(loop.parent)
    need(isinstance(block.node, ast.With) and loop.block == [loop])
    need(boundary.is_made_in_the_loop and not (problem.flow.stores or cache_of(boundary)))
    need(not any(each.optional_vars for each in getattr(block.node, "items", ())))
    need(loop.first == block.first + 1 and loop.inside()[1].first == loop.first + 1)
    outer, inner = (block.file.lines[each.first - 1] for each in (block, loop))
    swapped = (
        f"{editing.margin_of(block)}{inner.lstrip()}\n{editing.margin_of(loop)}{outer.lstrip()}\n"
    )
    lines = editing.delete_lines(block.file, block.first, loop.first)
    yield SourceEdit(lines.file, lines.start, lines.stop, swapped)
