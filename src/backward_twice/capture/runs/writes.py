"""Recognises the operations of which an update by hand is made."""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch

from backward_twice.capture.recording.listener import SET_DATA, SET_FLAG, Arguments
from backward_twice.capture.recording.recorder import tensors_in
from backward_twice.capture.runs.successors import storage_of

STARTS_TRAINING = (torch.Tensor.requires_grad_, SET_FLAG, torch.Tensor.retain_grad)


def is_torchs(caller: FrameType) -> bool:
    """torch reads `.grad` to clear it or to clip it, which is no sign of an update by hand."""
    while caller.f_code.co_name == "__torch_function__" and caller.f_back:
        caller = caller.f_back
    return str(caller.f_globals.get("__name__")).startswith("torch.")


def targets_of(func: Any, args: Arguments, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that an operation writes to."""
    name = getattr(func, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_", "detach_"))
    if is_in_place or name in ("__setitem__", "__iadd__", "__isub__") or func == SET_DATA:
        return list(tensors_in(args[:1]))
    return list(tensors_in([kwargs["out"]])) if "out" in kwargs else []


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Parameters can be slices of one buffer, as those of `nn.LSTM` are on a GPU."""
    if storage_of(one) is not storage_of(other):
        return False
    first, second = sorted((one, other), key=torch.Tensor.data_ptr)
    return second.data_ptr() < first.data_ptr() + first.nbytes
