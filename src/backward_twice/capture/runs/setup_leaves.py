"""The leaves that a `setup` function builds."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.frames.names import Named, search, tensors_among
from backward_twice.capture.recording.recorder import parameters_of
from backward_twice.capture.runs.running import Setup, build


def _all_tensors(path: str, value: Any, seen: set[int]) -> Iterator[Named]:
    """`search` skips the middle of a long list, and a verdict may skip nothing."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, (torch.nn.Module, list, tuple, dict)) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, torch.nn.Module):
            yield from ((f"{path}.{name}", each) for name, each in value.named_parameters())
            return
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _all_tensors(f"{path}[{key!r}]", each, seen)


def named_leaves(things: Mapping[str, Any]) -> dict[int, Named]:
    leaves: dict[int, Named] = {}
    seen: set[int] = set()
    for item in things.items():
        for found in search([item], set()):
            for name, tensor in _all_tensors(*found, seen):
                if tensor.is_leaf:
                    leaves.setdefault(id(tensor), (name, tensor))
    return leaves


def spellings(things: Mapping[str, Any]) -> dict[str, str]:
    """Each leaf's name as code and graphs spell it: `net[0].weight` for `net.0.weight`."""
    found = tensors_among(search(things.items(), set()))
    paths = {id(tensor): path for path, tensor in reversed(found)}
    return {name: paths.get(key, name) for key, (name, _) in named_leaves(things).items()}


def handed_over(things: Mapping[str, Any]) -> set[int]:
    """The ids of parameters and of loose tensors, but not of state such as a running mean."""
    return {id(each) for _, each in _all_tensors("", dict(things), set())}


def _trainable(things: Mapping[str, Any]) -> list[Named]:
    found = list(named_leaves(things).values())
    for name, thing in things.items():
        if isinstance(thing, torch.optim.Optimizer):
            found += [(f"parameter of {name}", each) for each in parameters_of(thing)]
    return [
        (name, leaf)
        for name, leaf in found
        if leaf.requires_grad and not torch.nn.parameter.is_lazy(leaf)
    ]


def _fingerprint(leaf: torch.Tensor) -> int:
    values = leaf.detach().to_dense().resolve_conj().cpu().contiguous()
    return hash(values.reshape(-1).view(torch.uint8).numpy().tobytes())


def starting_alike(setup: Setup) -> Setup:
    """A leaf that runs share, such as a teacher's, must reach each of them as it reached the first."""
    first: dict[int, tuple[weakref.ref[torch.Tensor], int, bool]] = {}

    def check(name: str, leaf: torch.Tensor) -> None:
        reference, values, had_grad = first.get(id(leaf), (lambda: None, 0, False))
        if reference() is not leaf:
            first[id(leaf)] = (weakref.ref(leaf), _fingerprint(leaf), leaf.grad is not None)
        elif _fingerprint(leaf) != values:
            raise ValueError(
                f"setup() returned the same {name} again, and an earlier run has changed it. "
                "Build the models and optimizers inside setup()."
            )
        elif not had_grad:
            leaf.grad = None

    def checked() -> Mapping[str, Any]:
        things = build(setup)
        with torch_internals.unobserved():
            for name, leaf in _trainable(things):
                check(name, leaf)
        return things

    return checked
