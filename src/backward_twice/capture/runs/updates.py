"""Notices each update of a trained tensor, by an optimizer or by hand, and tells an audience.

An update by hand is a write to a tensor whose new gradient the program has looked at. We hear
no operation inside a hook or in NumPy, so a tensor with a new gradient is also compared with a copy.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.frames.call_stacks import frames_from
from backward_twice.capture.frames.names import tensors_in_reach
from backward_twice.capture.recording.recorder import parameters_of
from backward_twice.capture.runs.setup_leaves import handed_over, named_leaves
from backward_twice.capture.runs.successors import Successors, storage_of
from backward_twice.capture.runs.writes import overlap
from backward_twice.model.journal import Array, Audience, Precision, Reading, are_equal

MAX_SEARCHES = 8  # for the variables that hold tensors which the function has made


@dataclass(eq=False)
class _Track:
    """One tensor under one name. A tensor that the function makes is named at its first update."""

    reference: weakref.ref[torch.Tensor]
    name: str | None = None
    kept: torch.Tensor | None = None  # a named tensor is read at the end, so it must last
    gradient_at: int | None = None  # when it got a gradient that no update has used yet
    looked_at: Reading | None = None  # that gradient, as the program last read it
    seen: Reading | None = None  # its values, for as long as that gradient is unused
    successor: Reading | None = None  # the latest result that may take its place
    was_updated: bool = False
    values_are_due: bool = True
    by_hand: bool = False
    is_replaced: bool = False  # each update makes a new tensor that takes its place


class UpdateTracker:
    def __init__(self, things: Mapping[str, Any], audience: Audience) -> None:
        self.coarsest = 0.0
        self.variables: dict[str, str] = {}
        self._things, self._audience = things, audience
        self._tracks: dict[int, _Track] = {}
        self._by_storage: dict[int, dict[_Track, None]] = {}
        self._successors = Successors[_Track]()
        self._clock = self._updated_at = 0
        self._waiting: dict[_Track, torch.Tensor | None] = {}  # those that have a `seen`
        self._open_steps: Counter[int] = Counter()  # `super().step()` is no second step
        self._in_step: dict[_Track, Reading | None] = {}
        self._optimized = {
            id(tensor)
            for thing in things.values()
            if isinstance(thing, torch.optim.Optimizer)
            for tensor in _held_by(thing)
        }
        self._given = dict(named_leaves(things).values())
        self._names = set(self._given)
        loose = handed_over(things)
        self._state = {name for name, each in self._given.items() if id(each) not in loose}
        self._trainable = {name for name, each in self._given.items() if each.requires_grad}
        for name, tensor in self._given.items():
            track = self._track(tensor)
            track.name, track.kept = name, tensor
            if _is_readable(tensor):
                audience.hear_start(name, self._read(tensor, tensor))

    @property
    def is_in_step(self) -> bool:
        return bool(self._open_steps)

    def before_backward(self, tensors: Iterable[torch.Tensor]) -> None:
        """These tensors are about to get a gradient."""
        self._clock += 1
        for tensor in tensors:
            self.adopt(tensor)
            if track := self._known(tensor):
                self._tell_values(track, tensor)
            self._note_gradient(tensor)
        self._successors.clear()
        self.hold_shared()

    def _note_gradient(self, tensor: torch.Tensor) -> None:
        track = self._track(tensor)
        track.gradient_at = self._clock
        self._await_update(track, tensor)

    def _await_update(self, track: _Track, tensor: torch.Tensor) -> None:
        self._index(track, tensor)
        if track.seen is None and tensor.is_leaf and _is_readable(tensor):
            track.seen, self._waiting[track] = self._read(tensor, tensor), None

    def hold_shared(self) -> None:
        """A tensor that shares its memory with NumPy must last until we have looked at it again."""
        for track in self._waiting:
            if (tensor := track.reference()) is not None:
                storage = storage_of(tensor)
                self._waiting[track] = None if storage is None or storage.resizable() else tensor

    def find_unheard(self, *, in_backward: bool) -> None:
        """Look for changes that no operation has told us of. Inside backward, a hook made them."""
        if self.is_in_step:
            return
        for track in [*self._waiting]:
            tensor, before = track.reference(), track.seen
            if tensor is None or before is None:
                self._stop_waiting(track)
            elif not are_equal((now := self._read(tensor, tensor)).values, before.values):
                self._audience.hear_unseen_change()
                if in_backward and not track.looked_at:
                    # The gradient may be gone, so the change stands in for it.
                    is_alike = now.values.shape == before.values.shape
                    change = before.values - now.values if is_alike else now.values
                    self._update(track, tensor, Reading(change, now.precision, is_guess=True))
                self.note_written(tensor)
            elif not in_backward:
                self._waiting[track] = None

    def _stop_waiting(self, track: _Track) -> None:
        self._waiting.pop(track, None)
        track.seen = None

    def after_backward(self) -> None:
        """A closure computes the gradients during the step."""
        for track in self._in_step:
            if track.gradient_at == self._clock and (tensor := track.reference()) is not None:
                self._in_step[track] = self._steered_grad(track, tensor)

    def note_grad_set(self, tensor: torch.Tensor) -> None:
        self._clock += 1
        self._note_gradient(tensor)

    def note_grad_read(self, tensor: torch.Tensor, gradient: torch.Tensor) -> None:
        track = self._track(tensor)
        if self.is_in_step or (tensor.is_leaf and track.gradient_at is None):
            return
        self._look(track, tensor, gradient, self._steered_grad(track, tensor))

    def note_grad_returned(self, tensor: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """`autograd.grad` or a hook is given this gradient. Returns the one that the program gets."""
        track, reading = self._track(tensor), self._read(gradient, tensor)
        self._await_update(track, tensor)
        may_steer = not gradient.requires_grad and gradient.layout is torch.strided
        steered = self._audience.steer_gradient(self._likely_name(track), reading)
        if may_steer and steered is not None:
            gradient = torch.empty_like(gradient).copy_(torch.from_numpy(steered))
        self._look(track, tensor, gradient, replace(reading, is_guess=True))
        return gradient

    def _look(
        self, track: _Track, tensor: torch.Tensor, gradient: torch.Tensor, reading: Reading | None
    ) -> None:
        if reading and (track.looked_at is None or reading.values.any()):
            track.looked_at = reading
        self._tell_values(track, tensor)
        self._index(track, tensor)
        if id(tensor) not in self._optimized:
            self._successors.start(track, tensor, gradient)

    def follow(self, inputs: Iterable[torch.Tensor], result: torch.Tensor) -> None:
        track = self._successors.follow(inputs, result) if self._successors else None
        if track and track.is_replaced and _is_readable(result):
            track.successor = replace(self._read(result, result), is_guess=True)

    def adopt(self, tensor: torch.Tensor) -> None:
        """If this tensor was computed from another and its gradient, it now trains instead."""
        track = self._successors.take(tensor)
        if track is None or track.looked_at is None:
            return
        self._tracks.pop(id(track.reference()), None)
        track.reference, track.kept = weakref.ref(tensor), tensor
        self._tracks[id(tensor)], track.is_replaced = track, True
        self._update(track, tensor, track.looked_at)
        self._written(track, tensor)

    def written_by(self, targets: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """The trained tensors that a write to these would change."""
        if self.is_in_step:
            return []
        return [
            tensor
            for target in targets
            for track in self._by_storage.get(id(storage_of(target)), ())
            if (tensor := track.reference()) is not None and overlap(tensor, target)
        ]

    def note_written(self, tensor: torch.Tensor) -> None:
        track = self._track(tensor)
        if track.looked_at:
            self._update(track, tensor, track.looked_at)
        elif track.seen is not None:  # A hook may have given the program this gradient.
            self._audience.hear_unseen_change()
            track.seen = self._read(tensor, tensor)
        self._written(track, tensor)

    def _written(self, track: _Track, tensor: torch.Tensor) -> None:
        track.by_hand = True
        self._index(track, tensor)
        self._steer_values(track, tensor)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._open_steps[id(optimizer)] += 1
        # A scaler leaves unscaling, and skipping a step that overflowed, to a fused optimizer.
        if getattr(optimizer, "found_inf", None):
            return
        scale = getattr(optimizer, "grad_scale", None)
        for tensor in _held_by(optimizer):
            self._optimized.add(id(tensor))
            track = self._track(tensor)
            self._name(track, tensor)
            self._tell_values(track, tensor)
            self._in_step[track] = self._steered_grad(track, tensor, float(scale or 1))

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._open_steps -= Counter({id(optimizer): 1})
        if self.is_in_step:
            return
        stepped, self._in_step = self._in_step, {}
        for track, gradient in stepped.items():
            if gradient and track.kept is not None:
                self._update(track, track.kept, gradient)
                self._steer_values(track, track.kept)

    def step_failed(self, optimizer: torch.optim.Optimizer) -> None:
        """It has updated only the tensors that it changed before it raised."""
        for track in self._in_step:
            tensor, before = track.kept, track.seen
            if tensor is None or before is None or are_equal(_copied(tensor), before.values):
                self._in_step[track] = None
        self.after_step(optimizer)

    def finish(self) -> None:
        self.find_unheard(in_backward=False)
        found = dict(named_leaves(self._things).values())
        for tensor in found.values():
            self.adopt(tensor)
        for track in self._tracks.values():
            if track.name is None or (tensor := track.kept) is None:
                continue
            if track.is_replaced and track.looked_at and track in self._successors.combined:
                # No later backward has shown which result was the last replacement.
                self._update(track, tensor, track.looked_at)
                if track.successor:
                    self._audience.hear_end(track.name, track.successor, is_trained=True)
                continue
            self._tell_values(track, tensor)
            # The program may have put another tensor in its place, in a module or a list.
            last = found.get(track.name, tensor)
            self._tell_end(
                track, track.name, tensor if last is self._given.get(track.name) else last
            )
            if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
                is_last_word = (track.gradient_at or 0) > self._updated_at
                gradient = self._read(tensor.grad, tensor)
                self._audience.hear_leftover(track.name, gradient, is_last_word=is_last_word)

    def _tell_end(self, track: _Track, name: str, tensor: torch.Tensor) -> None:
        is_weight = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        is_trained = is_weight or track.was_updated or name in self._trainable
        if _is_readable(tensor) and (is_trained or name not in self._state):
            self._audience.hear_end(name, self._read(tensor, tensor), is_trained=is_trained)

    def release(self, tensor: torch.Tensor) -> None:
        """Drop the weak reference, which `swap_tensors` refuses."""
        if track := self._known(tensor):
            track.reference = lambda: tensor  # type: ignore[assignment]

    def _known(self, tensor: torch.Tensor) -> _Track | None:
        track = self._tracks.get(id(tensor))
        return track if track and track.reference() is tensor else None

    def _track(self, tensor: torch.Tensor) -> _Track:
        if (track := self._known(tensor)) is None:
            track = self._tracks[id(tensor)] = _Track(weakref.ref(tensor))
        return track

    def _index(self, track: _Track, tensor: torch.Tensor) -> None:
        if (storage := storage_of(tensor)) is not None:
            sharing = self._by_storage.get(id(storage), {})
            alive = (each for each in (*sharing, track) if each.reference() is not None)
            self._by_storage[id(storage)] = dict.fromkeys(alive)

    def _likely_name(self, track: _Track) -> str:
        """Two versions may update their own tensors in different orders, so first values go first."""
        known = track.name or (track.seen and self._audience.recognise(track.seen, self._names))
        numbered = (f"optimized tensor {n}" for n in itertools.count(1))
        return known or next(each for each in numbered if each not in self._names)

    def _name(self, track: _Track, tensor: torch.Tensor) -> str:
        name = self._likely_name(track)
        if track.name is None and _is_readable(tensor):
            self._audience.hear_start(name, track.seen or self._read(tensor, tensor))
        if track.name is None and len(self.variables) < MAX_SEARCHES:
            found = tensors_in_reach(frames_from(sys._getframe()))
            self.variables[name] = next((path for path, each in found if each is tensor), name)
        self._names.add(name)
        track.name, track.kept = name, tensor
        return name

    def _update(self, track: _Track, tensor: torch.Tensor, gradient: Reading) -> None:
        self._audience.hear_update(self._name(track, tensor), gradient)
        self._clock = self._updated_at = self._clock + 1
        track.gradient_at = track.looked_at = None
        track.values_are_due = track.was_updated = True
        self._stop_waiting(track)
        self._index(track, tensor)

    def _tell_values(self, track: _Track, tensor: torch.Tensor) -> None:
        is_trained = tensor.requires_grad or track.by_hand or id(tensor) in self._optimized
        if track.name and track.values_are_due and is_trained and _is_readable(tensor):
            reading = replace(self._read(tensor, tensor), by_hand=track.by_hand)
            self._audience.hear_values(track.name, reading)
            track.values_are_due = track.by_hand = False

    def _steer_values(self, track: _Track, tensor: torch.Tensor) -> None:
        if track.name and track.values_are_due and tensor.layout is torch.strided:
            steered = self._audience.steer_values(track.name, self._read(tensor, tensor))
            if steered is not None:
                tensor.data.copy_(torch.from_numpy(steered))

    def _steered_grad(
        self, track: _Track, tensor: torch.Tensor, scale: float = 1
    ) -> Reading | None:
        if (gradient := tensor.grad) is None:
            return None
        reading = self._read(gradient, tensor)
        if scale != 1:
            reading = replace(reading, values=reading.values / scale)
        steered = self._audience.steer_gradient(self._likely_name(track), reading)
        if steered is not None:
            values = torch.from_numpy(steered) * scale
            if gradient.layout is torch.strided:
                gradient.data.copy_(values)
            elif gradient.is_sparse:
                tensor.grad = values.to(gradient).sparse_mask(gradient.coalesce())
        return reading

    def _read(self, source: torch.Tensor, tensor: torch.Tensor) -> Reading:
        epsilon = torch.finfo(tensor.dtype).eps
        precision = Precision(epsilon, max(epsilon, self.coarsest), tensor.is_cuda)
        return Reading(_copied(source), precision)


def _copied(tensor: torch.Tensor) -> Array:
    """torch makes the copy, since `numpy()` marks the memory that it is called on as shared."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    with torch_internals.undispatched() if is_plain else contextlib.nullcontext():  # for speed
        wide = torch.promote_types(tensor.dtype, torch.float32)  # numpy has no bfloat16
        return tensor.detach().to_dense().resolve_conj().to("cpu", wide, copy=True).numpy()


def _is_readable(tensor: torch.Tensor) -> bool:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return is_inexact and not (
        torch.nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.is_meta
    )


def _held_by(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (
        each for each in parameters_of(optimizer) if each.is_floating_point() or each.is_complex()
    )
