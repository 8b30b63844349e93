"""Finds the expressions by which the user's code reaches its tensors.

The search is bounded, and runs none of the user's code: no property, `__getattr__` or `__iter__`.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from backward_twice.capture.frames.owners import Owner, owner_of
from backward_twice.model.scenes import IN_CLOSURE

MAX_VISITS = 12_000  # for each frame
MAX_DEPTH = 9
MAX_LIBRARY_FRAMES = 6  # the innermost ones
EDGE_ITEMS = 24  # of a long list, this many from each end
MAX_KEYS = 400
MAX_KEY_LENGTH = 1_000

_HISTORY = re.compile(r"_+|_\d+|_i+\d*|_[dio]h|__\w+__|In|Out|exit|quit|get_ipython|@py_.*|\.\d+")
_ATTRIBUTE = re.compile(r"\.\w+$")
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
# Even hashing a class, or asking for its members, can run the code of its metaclass.
_ATOMS = frozenset(map(id, (int, float, bool, str, bytes, complex, type(None))))
bases_of = vars(type)["__mro__"].__get__
members_of = vars(type)["__dict__"].__get__
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_OPAQUE = (types.ModuleType, types.FrameType, BaseException)
_NUMBERED = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ParameterList)
_KEYED = (torch.nn.ModuleDict, torch.nn.ParameterDict)

Named = tuple[str, Any]


def locals_of(frame: types.FrameType) -> list[Named]:
    snapshot = frame.f_locals
    items = list(snapshot.items())
    code = frame.f_code
    # Up to Python 3.12 the frame keeps this copy, and with it tensors that the user lets go.
    # It stays if someone else holds it, or if a debugger would write it back to the frame.
    if (
        type(snapshot) is dict
        and code.co_flags & inspect.CO_OPTIMIZED
        and sys.getrefcount(snapshot) <= 3
        and not inspect.isroutine(frame.f_trace)
    ):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return items


def _first_items(table: Any) -> list[tuple[Any, Any]]:
    items = dict.items(table) if issubclass(type(table), dict) else table.items()
    return list(itertools.islice(items, MAX_KEYS))


def _attributes(value: Any) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for kind in reversed(bases_of(type(value))):
        members = members_of(kind)
        if type(members.get("__dict__")) in _DESCRIPTORS:
            found.update(_first_items(members["__dict__"].__get__(value)))
        if "__slots__" in members:
            for name, member in members.items():
                if type(member) is types.MemberDescriptorType:
                    try:
                        found[name] = member.__get__(value)
                    except AttributeError:  # an empty slot
                        continue
    return found


def _module_children(module: torch.nn.Module) -> Iterator[Named]:
    attributes = _attributes(module)
    kind = type(module)
    for table in ("_parameters", "_buffers", "_modules"):
        entries = attributes.get(table)
        for name, child in _first_items(entries) if issubclass(type(entries), dict) else ():
            if issubclass(kind, _NUMBERED) and name.isdigit():
                yield f"[{name}]", child
            elif issubclass(kind, _KEYED):
                yield f"[{name!r}]", child
            else:  # torch.compile's wrapper passes attributes through
                yield ("" if name == "_orig_mod" else f".{name}"), child
    for name, child in attributes.items():
        if name not in _MODULE_INTERNALS:
            yield f".{name}", child


def _sequence_children(value: Any, base: Any) -> Iterator[Named]:
    length = base.__len__(value)
    fields = members_of(type(value)).get("_fields")
    fields = fields if base is tuple and type(fields) is tuple else ()
    ends = itertools.chain(range(EDGE_ITEMS), range(length - EDGE_ITEMS, length))
    for index in range(length) if length <= 2 * EDGE_ITEMS else ends:
        step = f".{fields[index]}" if index < len(fields) else f"[{index}]"
        yield step, base.__getitem__(value, index)


def _captured(function: types.FunctionType) -> Iterator[Named]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield IN_CLOSURE + name, cell.cell_contents


def _children(value: Any) -> Iterator[Named]:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        yield from _module_children(value)
        return
    if issubclass(kind, torch.optim.Optimizer):  # its own tables would misname the parameters
        wrapped = _attributes(value)
        yield from ((f".{name}", wrapped.get(name)) for name in ("optimizer", "_optimizer"))
        return
    for base in (list, tuple, deque):
        if issubclass(kind, base):
            yield from _sequence_children(value, base)
            return
    if kind is types.FunctionType and owner_of(value.__code__.co_filename) is Owner.USER:
        yield from _captured(value)
    if not issubclass(kind, _OPAQUE):
        for name, child in _attributes(value).items():
            if type(name) is str and not name.startswith("__"):
                yield f".{name}", child
    if issubclass(kind, dict):
        for key, child in _first_items(value):
            yield f"[{key_text(key)}]", child


def members(value: Any) -> Iterator[Named]:
    """What an object holds, each with the step that leads to it, such as `.cell` or `[0]`."""
    return (each for each in _children(value) if id(type(each[1])) not in _ATOMS)


def is_atom(value: Any) -> bool:
    return id(type(value)) in _ATOMS


def is_searched(value: Any, depth: int) -> bool:
    return depth < MAX_DEPTH and not (depth and issubclass(type(value), type))


def key_text(key: Any) -> str:
    """As it is written, or `...` if it cannot be. It is never cut, because patches use it."""
    is_long = issubclass(type(key), (str, bytes)) and is_atom(key) and len(key) > MAX_KEY_LENGTH
    if not is_atom(key) or is_long or (type(key) is int and key.bit_length() > 128):
        return "..."
    return repr(key)


def visible(scope: Iterable[Named]) -> Iterator[Named]:
    """Without the variables of Python, IPython and pytest."""
    return (item for item in scope if type(item[0]) is str and not _HISTORY.fullmatch(item[0]))


def search(scope: Iterable[Named], seen: set[int]) -> Iterator[Named]:
    """Every tensor, module and container in reach, shortest expression first."""
    pending = deque((name, value, 0) for name, value in scope)
    for _ in range(MAX_VISITS):
        if not pending:
            return
        path, value, depth = pending.popleft()
        if issubclass(type(value), torch.Tensor):
            yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            yield path, value
            if is_searched(value, depth) and len(pending) < MAX_VISITS:
                pending.extend(
                    (step[1:] if step[:1] == IN_CLOSURE else path + step, member, depth + 1)
                    for step, member in members(value)
                )


def values_in_reach(frames: Iterable[types.FrameType]) -> list[Named]:
    """Search the user's frames, given innermost first.

    The outermost frame is searched first, since its names last longest and say most:
    `model.layers[1].mem`, not `self.mem` or `x`.
    """
    own: list[types.FrameType] = []
    library: list[types.FrameType] = []
    for frame in frames:
        owner = owner_of(frame.f_code.co_filename)
        if owner is Owner.USER:
            own.append(frame)
        elif owner is Owner.LIBRARY and not own and len(library) < MAX_LIBRARY_FRAMES:
            library.append(frame)
    own = own[:12] + own[12:][-4:]
    scopes = [locals_of(frame) for frame in reversed(own)]
    searched = {id(frame.f_globals) for frame in own if frame.f_code.co_name == "<module>"}
    for frame in own:
        if id(frame.f_globals) not in searched:
            searched.add(id(frame.f_globals))
            scopes.append(list(frame.f_globals.items()))
    scopes += [locals_of(frame) for frame in reversed(library)]
    seen: set[int] = set()
    found: list[Named] = []
    for scope in scopes:
        found += search(visible(scope), seen)
    return found


def tensors_among(values: Iterable[Named]) -> list[Named]:
    """A parameter's place in its module comes before a loop variable that was left on it."""
    tensors = [item for item in values if issubclass(type(item[1]), torch.Tensor)]
    return sorted(
        tensors,
        key=lambda item: (
            issubclass(type(item[1]), torch.nn.Parameter) and not _ATTRIBUTE.search(item[0])
        ),
    )


def tensors_in_reach(frames: Iterable[types.FrameType]) -> list[Named]:
    return tensors_among(values_in_reach(frames))
