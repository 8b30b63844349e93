"""Gives edited classes and functions to the objects that were made from the old ones."""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from backward_twice.capture.frames import cells
from backward_twice.capture.frames.names import members_of


def bring_up_to_date(
    variables: Mapping[str, Any], definitions: Mapping[str, str], modules: Mapping[str, str]
) -> None:
    """`definitions` has the old file of each name that `variables` now has anew."""
    if not (definitions or modules):
        return
    everything = gc.get_objects()
    functions = [each for each in everything if type(each) is FunctionType]
    for file, text in modules.items():
        _replace_code(functions, file, [compile(text, file, "exec", dont_inherit=True)])
        cells.show_as(file, text)
    for name, file in definitions.items():
        new = variables.get(name)
        if isinstance(new, type):
            olds = [c for c in everything if _is_older(c, new) and file in _files_of(c)]
            _move_objects(everything, olds, new)
        # A hook or a callback may hold an old function itself, or one that it has made.
        if files := sorted(_files_of(new) - {file}, key=lambda f: cells.number_of(f) or 0):
            codes = (each.__code__ for each in functions if each.__code__.co_filename == files[-1])
            own = [each for each in codes if each.co_qualname.partition(".")[0] == name]
            _replace_code(functions, file, own)


def _files_of(definition: Any) -> set[str]:
    members = members_of(definition).values() if isinstance(definition, type) else [definition]
    inner = (getattr(each, "__wrapped__", each) for each in members if callable(each))
    return {each.__code__.co_filename for each in inner if type(each) is FunctionType}


def _is_older(thing: Any, new: type) -> bool:
    is_a_class = issubclass(type(thing), type) and thing is not new
    return is_a_class and (thing.__qualname__, thing.__module__) == (
        new.__qualname__,
        new.__module__,
    )


def _move_objects(everything: list[Any], olds: list[type], new: type) -> None:
    keys = set(map(id, olds))
    for each in everything:
        if id(type(each)) in keys:
            object.__setattr__(each, "__class__", new)
    for old in olds:
        children: list[type] = type.__subclasses__(old)
        for child in children:
            child.__bases__ = tuple(new if each is old else each for each in child.__bases__)
        for method in (each for each in members_of(old).values() if type(each) is FunctionType):
            captured = dict(zip(method.__code__.co_freevars, method.__closure__ or (), strict=True))
            if "__class__" in captured:  # which `super()` reads
                captured["__class__"].cell_contents = new


def _with_inner(codes: Iterable[CodeType]) -> Iterator[CodeType]:
    for code in codes:
        yield code
        yield from _with_inner(each for each in code.co_consts if isinstance(each, CodeType))


def _replace_code(functions: list[FunctionType], file: str, codes: Iterable[CodeType]) -> None:
    every = set(_with_inner(codes))
    counts = Counter(each.co_qualname for each in every)  # lambdas cannot be told apart
    by_name = {each.co_qualname: each for each in every if counts[each.co_qualname] == 1}
    for function in (each for each in functions if each.__code__.co_filename == file):
        with contextlib.suppress(KeyError):
            if by_name[function.__code__.co_qualname].co_freevars == function.__code__.co_freevars:
                function.__code__ = by_name[function.__code__.co_qualname]
