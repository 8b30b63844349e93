"""Copies what the user's frames hold into a `Scene`. Like `names`, it runs none of their code."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.frames import names
from backward_twice.capture.frames.call_stacks import place_at
from backward_twice.capture.frames.owners import Owner, owner_of
from backward_twice.capture.graph.snapshot import collector_paused, node_of
from backward_twice.capture.graph.stamps import stamp_of
from backward_twice.model.scenes import Frame, Kind, Scene, Thing

MAX_OBJECTS = 3 * names.MAX_VISITS
MAX_FRAMES = 16
_CONTAINERS: dict[Any, Kind] = {tuple: "tuple", list: "list", deque: "list", dict: "dict"}
_numbers = itertools.count(-1, -1)  # no address is negative
_numbered: dict[int, tuple[int, weakref.ref[Any]]] = {}  # the living objects, by address


@collector_paused()
def read_scene(frames: Iterable[FrameType], earlier_nodes: Mapping[int, Any]) -> Scene:
    """`earlier_nodes` has the node of each tensor that an operation may just have changed in place."""
    owners = [(each, owner_of(each.f_code.co_filename)) for each in frames]
    theirs = [each for each, owner in owners if owner is Owner.LIBRARY][: names.MAX_LIBRARY_FRAMES]
    mine = [each for each, owner in owners if owner is Owner.USER][:MAX_FRAMES]
    own = [each for each, _ in reversed(owners) if each in mine or each in theirs]
    scopes = [_variables(each, is_installed=each in theirs) for each in own]
    objects, members = _explore(value for scope in scopes for value in scope.values())
    kept = _leading_somewhere(objects, members)
    keys = {address: _key_of(each) for address, each in objects.items() if address in kept}
    things = {}
    for address, key in keys.items():
        steps = {step: keys[member] for step, member in members[address].items() if member in kept}
        things[key] = _describe(objects[address], steps, earlier_nodes.get(address))
    return Scene(
        tuple(_frame(frame, scope, keys) for frame, scope in zip(own, scopes, strict=True)), things
    )


def _key_of(value: Any) -> int:
    """A new object often gets a dead one's address, and two scenes must not take them for one."""
    address = id(value)
    if issubclass(type(value), (torch.Tensor, torch.optim.Optimizer)):
        return address  # by which the rest of the evidence knows it
    if address not in _numbered:
        forget = _numbered.pop  # the module's variables may be gone when Python exits
        try:
            reference = weakref.ref(value, lambda _: forget(address, None))
        except TypeError:  # such as a list or a tuple
            return address
        _numbered[address] = next(_numbers), reference
    return _numbered[address][0]


def _variables(frame: FrameType, *, is_installed: bool) -> dict[str, Any]:
    """Of a library's global variables, only plain containers and tensors are worth the search."""
    kinds = (*_CONTAINERS, torch.Tensor) if is_installed else (object,)
    shared = [item for item in frame.f_globals.items() if issubclass(type(item[1]), kinds)]
    return dict(names.visible([*shared, *names.locals_of(frame)]))


def _frame(frame: FrameType, scope: dict[str, Any], keys: dict[int, int]) -> Frame:
    code = frame.f_code
    return Frame(
        place_at(code.co_filename, frame.f_lineno, code.co_name),
        {name: keys[id(value)] for name, value in scope.items() if id(value) in keys},
        {name: names.key_text(value) for name, value in scope.items() if names.is_atom(value)},
        owner_of(code.co_filename) is Owner.LIBRARY,
    )


def _explore(roots: Iterable[Any]) -> tuple[dict[int, Any], dict[int, dict[str, int]]]:
    objects = {id(each): each for each in roots if not names.is_atom(each)}
    members: dict[int, dict[str, int]] = defaultdict(dict)
    pending = deque((each, 0) for each in objects.values())
    while pending and len(objects) < MAX_OBJECTS:
        value, depth = pending.popleft()
        if issubclass(type(value), torch.Tensor) or not names.is_searched(value, depth):
            continue
        for step, member in names.members(value):
            members[id(value)][step] = id(member)
            if id(member) not in objects:
                objects[id(member)] = member
                pending.append((member, depth + 1))
    return objects, members


def _leading_somewhere(objects: dict[int, Any], members: dict[int, dict[str, int]]) -> set[int]:
    parents = defaultdict(list)
    for key, steps in members.items():
        for member in steps.values():
            parents[member].append(key)
    kept = {
        key
        for key, each in objects.items()
        if issubclass(type(each), torch.optim.Optimizer)
        or (issubclass(type(each), torch.Tensor) and each.requires_grad)
    }
    pending = list(kept)
    while pending:
        new = set(parents[pending.pop()]) - kept
        kept |= new
        pending += new
    return kept


def _describe(value: Any, steps: dict[str, int], earlier_node: Any) -> Thing:
    kind = type(value)
    classes = tuple(vars(type)["__name__"].__get__(each) for each in names.bases_of(kind))
    if issubclass(kind, torch.Tensor):
        node = earlier_node or node_of(value)
        if node is None:
            return Thing("tensor", classes)
        stamp = stamp_of(node)
        return Thing(
            "tensor",
            classes,
            {},
            0,
            True,
            stamp.id,
            value.output_nr,
            stamp.site,
            value.retains_grad,
        )
    for base, name in _CONTAINERS.items():
        if issubclass(kind, base):
            entries = dict.values(value) if base is dict else base.__iter__(value)
            types = {
                id(type(each)) for each, _ in zip(entries, range(names.MAX_KEYS), strict=False)
            }
            is_named = base is tuple and "_fields" in names.members_of(kind)
            length = base.__len__(value)
            return Thing("namedtuple" if is_named else name, classes, steps, length, len(types) < 2)
    is_frozen = getattr(names.members_of(kind).get("__dataclass_params__"), "frozen", False)
    has_hooks = issubclass(kind, torch.nn.Module) and torch_internals.has_forward_pre_hooks(value)
    return Thing("frozen" if is_frozen else "object", classes, steps, 0, False, has_hooks=has_hooks)
