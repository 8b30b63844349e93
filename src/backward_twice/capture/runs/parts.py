"""Knows the tensors that may get a gradient, under the reader's names, and keeps none alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from backward_twice.capture.frames.call_stacks import frames_from
from backward_twice.capture.frames.names import Named, search, tensors_among, values_in_reach
from backward_twice.capture.recording.recorder import parameters_of
from backward_twice.model.training import Delivery

NO_NAME = "a tensor with no name"
_OPTIMIZER = "an optimizer"


@dataclass(eq=False)
class Route:
    """From one loss to the tensors of one name."""

    has_arrived: bool = False
    is_nonzero: bool = False
    was_read: bool = False
    has_failed: bool = False
    users: dict[str, None] = field(default_factory=dict)

    @property
    def delivery(self) -> Delivery | None:
        if not self.is_nonzero and self.has_failed:
            return Delivery("failed")
        if not self.is_nonzero:
            return Delivery("zero") if self.has_arrived else None
        if self.users:
            return Delivery("trains", tuple(self.users))
        return Delivery("read" if self.was_read else "unused")


@dataclass(eq=False)
class Part:
    reference: weakref.ref[torch.Tensor]
    name: str
    in_grad: set[Route] = field(default_factory=set)  # unless `.grad` has been cleared since
    in_hand: set[Route] = field(default_factory=set)  # the program has read these


class Parts:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.listed: dict[str, None] = {}
        self.modules: set[str] = set()
        self.unnamed = {NO_NAME}
        self._parts: dict[int, Part] = {}
        self._optimizers = weakref.WeakKeyDictionary[torch.optim.Optimizer, str]()
        values = list(search(given.items(), set()))
        self._learn(values, [each for _, each in values if isinstance(each, torch.nn.Parameter)])

    def get(self, tensor: object) -> Part | None:
        return self._parts.get(id(tensor))

    def forget(self, tensor: object) -> None:
        self._parts.pop(id(tensor), None)

    def close(self) -> None:
        self._parts.clear()

    def look_for(self, tensors: Iterable[torch.Tensor], frame: FrameType) -> None:
        if unknown := [each for each in tensors if not self.get(each)]:
            self._learn(values_in_reach(frames_from(frame)), unknown)

    def name_of(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> str:
        """Its parameters are listed from now on, whether they get a gradient or not."""
        if optimizer not in self._optimizers:
            values = values_in_reach(frames_from(frame))
            paths = (f"`{path}`" for path, each in values if each is optimizer)
            name = self._optimizers[optimizer] = next(paths, _OPTIMIZER)
            self.unnamed.add(fallback := f"a tensor in {name}")
            self._learn(values, parameters_of(optimizer), fallback)
        return self._optimizers[optimizer]

    def _learn(
        self, values: list[Named], wanted: list[torch.Tensor], fallback: str = NO_NAME
    ) -> None:
        """The other parameters of their models come with them."""
        named = tensors_among(values)
        paths = {id(each): path for path, each in reversed(named)}
        modules = {path for path, each in values if issubclass(type(each), torch.nn.Module)}
        own = [paths[id(each)] for each in wanted if id(each) in paths and not self.get(each)]
        prefixes = {path[: n + 1] for path in own for n, char in enumerate(path) if char in ".["}
        models = tuple(each for each in prefixes if each[:-1] in modules)
        self.modules.update(each[:-1] for each in models)
        self.modules.update(each for each in modules if each.startswith(models))
        others = [
            each
            for path, each in named
            if issubclass(type(each), torch.nn.Parameter) and path.startswith(models)
        ]
        for tensor in (*others, *wanted):
            self._add(tensor, paths.get(id(tensor), fallback))

    def _add(self, tensor: torch.Tensor, name: str) -> None:
        key, parts = id(tensor), self._parts
        if key not in parts:
            parts[key] = Part(weakref.ref(tensor, lambda _: parts.pop(key, None)), name)
            self.listed[name] = None
