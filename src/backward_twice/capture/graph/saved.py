"""Reads whether a node's saved tensors are held or freed, without running any hook."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.graph import packing
from backward_twice.capture.graph.custom_functions import (
    asks_for_saved_tensors,
    is_custom,
    is_read_once,
)
from backward_twice.model.graphs import Saved, State

ANY_SAVED = "anything saved"
_UNKNOWN = (Saved("saved tensors", "unknown"),)
_slots_by_class: dict[type, tuple[str, ...]] = {}


def _slot_names(node: Any) -> tuple[str, ...]:
    if is_custom(node):  # not cached: these classes come and go
        return ("tensors",)
    kind, prefix = type(node), torch_internals.SLOT_PREFIX
    if kind not in _slots_by_class:
        names = (name.removeprefix(prefix) for name in dir(kind) if name.startswith(prefix))
        _slots_by_class[kind] = tuple(names)
    return _slots_by_class[kind]


def _is_opaque(node: Any) -> bool:
    """Nodes that show no slots and can still hold tensors."""
    name = type(node).__name__
    if name in ("CopySlices", "CppFunction") or name.startswith("Foreach"):
        return True
    if torch_internals.must_unpack():
        return bool(_slot_names(node)) and not packing.is_plain(node)
    return not torch_internals.slots_are_readable() and name != "AccumulateGrad"


def may_save(node: Any) -> bool:
    return bool(_slot_names(node)) or _is_opaque(node)


def address_of(tensor: torch.Tensor) -> int:
    try:
        return tensor.data_ptr()
    except RuntimeError:  # sparse tensors and wrappers have no storage of their own
        return 0


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(int(size) for size in tensor.shape)


def _bytes_of(tensor: torch.Tensor) -> int:
    if tensor.layout is torch.sparse_coo:
        return tensor._values().nbytes + tensor._indices().nbytes
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = tensor.detach()
        return parts.values().nbytes + parts.crow_indices().nbytes + parts.col_indices().nbytes
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return _bytes_of(tensor.detach().transpose(-2, -1))
    size = tensor.numel() * tensor.element_size()
    # An expanded tensor is larger than the memory behind it.
    return min(size, tensor.untyped_storage().nbytes()) if address_of(tensor) else size


def _unpacked(node: Any, slot: str) -> tuple[State, Any]:
    name = "saved_tensors" if is_custom(node) else torch_internals.VALUE_PREFIX + slot
    try:
        return "held", getattr(node, name)
    except RuntimeError as error:
        if "inplace operation" in str(error):
            return "changed", None
        return "freed" if "second time" in str(error) else "unknown", None


def _described(name: str, state: State, data: torch.Tensor) -> Saved:
    is_parameter = any(isinstance(each, torch.nn.Parameter) for each in (data, data._base))
    shape = None if data.is_nested else shape_of(data)
    return Saved(name, state, shape, _bytes_of(data), address_of(data), is_parameter)


def _read_by_unpacking(node: Any, slot: str) -> list[Saved]:
    state, value = _unpacked(node, slot)
    if state != "held":
        return [Saved(ANY_SAVED if is_custom(node) else slot, state)]
    is_list = isinstance(value, (tuple, list))
    tensors = [each for each in (value if is_list else [value]) if each is not None]
    return [
        _described(f"{slot}[{n}]" if is_list else slot, state, each)
        for n, each in enumerate(tensors)
    ]


def _read_slot(node: Any, slot: str) -> list[Saved]:
    if torch_internals.must_unpack():
        return _read_by_unpacking(node, slot)
    try:
        raw = getattr(node, torch_internals.SLOT_PREFIX + slot)
    except RuntimeError:  # lists and custom Functions refuse once they are freed
        return [Saved(ANY_SAVED if is_custom(node) else slot, "freed")]
    is_list = isinstance(raw, (tuple, list))
    entries = [entry for entry in (raw if is_list else [raw]) if entry is not None]
    # Reading the value of a packed slot would run the checkpointed forward again.
    has_packed = any(entry.unpack_hook is not None for entry in entries)
    state = "held" if has_packed or is_read_once(node) else _unpacked(node, slot)[0]
    if state == "changed" and len(entries) > 1:
        state = "unknown"  # torch does not say which of the list it was
    found = []
    for index, entry in enumerate(entries):
        name = f"{slot}[{index}]" if is_list else slot
        if entry.unpack_hook is not None:
            found.append(Saved(name, "packed"))
        elif (data := entry.data) is not None:
            found.append(_described(name, state, data))
        elif state == "freed":
            found.append(Saved(name, "freed"))
    return found


def as_freed(saved: tuple[Saved, ...]) -> tuple[Saved, ...]:
    if saved == _UNKNOWN:
        return saved
    return tuple(dataclasses.replace(each, state="freed") for each in saved)


def read_saved(node: Any, remembered: tuple[Saved, ...] | None) -> tuple[Saved, ...]:
    """A freed slot has lost its shape, so it is taken from `remembered`, an earlier reading."""
    if is_custom(node) and getattr(node, "is_refused", False):  # see `live/stale_graphs.py`
        return (Saved(ANY_SAVED, "freed"),)
    if _is_opaque(node):
        return _UNKNOWN
    found = tuple(saved for slot in _slot_names(node) for saved in _read_slot(node, slot))
    if not any(saved.state == "freed" for saved in found):
        return found
    if remembered or not is_custom(node):
        return found if remembered is None else as_freed(remembered)
    # Freed with nothing saved, a custom Function raises only if its backward asks all the same.
    asks = asks_for_saved_tensors(node)
    return _UNKNOWN if asks is None else found if asks else ()
