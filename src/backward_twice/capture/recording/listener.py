"""The points at which we listen to torch. All are removed when the last listener leaves."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, Self

import torch
import torch.fx.traceback
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from backward_twice.capture import torch_internals
from backward_twice.capture.frames import call_stacks
from backward_twice.capture.graph import packing
from backward_twice.capture.recording import warning_lines
from backward_twice.capture.torch_internals import is_tracing, never_compile

Arguments = tuple[Any, ...]
_Tensor: Any = torch.Tensor
# The operations that we hear when an attribute of a tensor is read or assigned.
GET_GRAD, SET_GRAD = _Tensor.grad.__get__, _Tensor.grad.__set__
SET_DATA, SET_FLAG = _Tensor.data.__set__, _Tensor.requires_grad.__set__

_lock = threading.Lock()
_listeners: list[Listener] = []
_undo: list[Callable[[], object]] = []
_is_compiling = torch.compiler.is_compiling
_ATTENTION = ("torch.nn.modules.activation", "torch.nn.modules.transformer")


class Listener:
    """Hears one thread's operations, backward calls and optimizer steps inside a `with` block.

    Of nested listeners only the innermost hears.
    """

    hears_inside_optimizers = True

    def __init__(self) -> None:
        self.faults: list[str] = []
        self.backward_depth = 0
        self._mode = _Mode(self)
        self._thread: int | None = None

    def operation(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def backward(self, engine: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        return engine(*args, **kwargs)

    def before_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        """Called before `optimizer.step`, and so before its closure."""

    def after_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        """Called after `optimizer.step`."""

    def step_failed(self, optimizer: torch.optim.Optimizer) -> None:
        """Called instead of `after_step` if the step raises. The program may catch that."""

    def release(self, tensor: torch.Tensor) -> None:
        """Called when no weak reference to this tensor may remain."""

    def resume(self) -> None:
        """Called when a nested listener has left, which heard everything in between."""

    def safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do our own work, whose faults must never reach the user's program."""
        try:
            with torch_internals.unobserved():
                return work(*args)
        except Exception as fault:
            self.note_fault(fault)
            return None

    def note_fault(self, fault: Exception) -> None:
        if len(self.faults) < 10:
            self.faults.append(f"{type(fault).__name__}: {fault}")

    def __enter__(self) -> Self:
        if self._thread is not None:
            raise RuntimeError("This recorder is already running. Start another for a new block.")
        with _lock:
            if not _listeners:
                _install()
            if outer := active():
                outer._mode.is_deaf = True
            self._thread = threading.get_ident()
            _listeners.append(self)
        self._mode.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        # Not necessarily on top: a notebook cell can enter a mode and leave it entered.
        with torch_internals.mode_stack() as modes:
            is_removed = self._mode in modes
            modes[:] = [mode for mode in modes if mode is not self._mode]
        if not (is_removed or self._mode.is_lifted) and torch_internals.compatibility_note():
            self._mode.__exit__(None, None, None)
        self._mode.is_lifted = False
        with _lock:
            _listeners.remove(self)
            self._thread = None
            if outer := active():
                outer._mode.is_deaf = False
                outer.resume()
            while _undo and not _listeners:
                _undo.pop()()


def active() -> Listener | None:
    thread = threading.get_ident()
    for listener in reversed(_listeners):
        if listener._thread == thread:
            return listener
    if (
        torch_internals.graph_task() != -1
    ):  # on a GPU the engine calls back from a thread of its own
        return next((each for each in reversed(_listeners) if each.backward_depth), None)
    return None


class _Mode(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener
        self.is_deaf = False
        self.is_lifted = False

    @never_compile
    def __torch_function__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if _is_compiling() or self.is_deaf or is_tracing():
            return func(*args, **(kwargs or {}))
        return self.listener.operation(func, args, kwargs or {})


def _replace(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(owner, name, None)
    if original is None:
        torch_internals.note_moved(f"{owner.__name__}.{name}")
        return
    setattr(owner, name, functools.wraps(original)(wrap(original)))
    _undo.append(lambda: setattr(owner, name, original))


def _tap_engine(engine: Any) -> Any:
    @never_compile
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        listener = None if _is_compiling() or is_tracing() else active()
        if listener is None:
            return engine(*args, **kwargs)
        if listener.backward_depth:
            return listener.backward(engine, args, kwargs)
        thread = threading.get_ident()
        call_stacks.waiting[thread] = sys._getframe(1)
        try:
            return listener.backward(engine, args, kwargs)
        finally:
            call_stacks.waiting.pop(thread, None)

    return run_backward


@never_compile
def _has_other_torch_function(tensors: Any) -> bool:
    with torch_internals.mode_stack() as modes:
        others = [mode for mode in modes if not isinstance(mode, _Mode)]
        return bool(others or vars(torch.overrides)["has_torch_function"](tensors))


class _Overrides(ModuleType):
    """Attention layers leave their fast path, and change their output, if they see any mode.

    So ours is hidden from them. Everyone else must get torch's own function, because
    `torch.compile` and `torch.jit` recognise it by its identity.
    """

    @property
    @never_compile
    def has_torch_function(self) -> Any:
        if sys._getframe(1).f_globals.get("__name__") in _ATTENTION:
            return _has_other_torch_function
        return vars(self)["has_torch_function"]

    @has_torch_function.setter
    def has_torch_function(self, function: Any) -> None:
        vars(self)["has_torch_function"] = function


def _only_updates(optimizer: torch.optim.Optimizer, args: Arguments, kwargs: Any) -> bool:
    """Without a closure, torch's own optimizers run none of the user's model and make no node."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    has_closure = len(args) > 1 or bool(kwargs)
    return is_torchs and not has_closure and not optimizer.defaults.get("differentiable")


@never_compile
def _before_step(optimizer: torch.optim.Optimizer, args: Arguments, kwargs: Any) -> None:
    """A step makes many small calls, and even a mode that ignores them makes each slower."""
    if not _is_compiling() and (listener := active()):
        listener.safely(listener.before_step, optimizer, sys._getframe(1))
        may_lift = not (listener.hears_inside_optimizers or listener.backward_depth)
        if may_lift and _only_updates(optimizer, args, kwargs):
            listener._mode.is_lifted |= torch_internals.lift_mode(listener._mode)


def _listen_again(listener: Listener) -> None:
    if listener._mode.is_lifted and not listener.backward_depth:
        listener._mode.is_lifted = not torch_internals.restore_mode(listener._mode)


@never_compile
def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not _is_compiling() and (listener := active()):
        _listen_again(listener)
        listener.safely(listener.after_step, optimizer, sys._getframe(1))


def _tap_label_exit(leave: Any) -> Any:
    """A step that raises calls no hook, but it does leave the profiler's label for that step."""

    @never_compile
    def left(label: Any, kind: Any, error: Any, trace: Any) -> Any:
        if kind is not None and (listener := active()):
            optimizer = torch_internals.optimizer_stepping_in(sys._getframe(1))
            if optimizer is not None:
                _listen_again(listener)
                listener.safely(listener.step_failed, optimizer)
        return leave(label, kind, error, trace)

    return left


def _tap_zero_grad(zero_grad: Any) -> Any:
    """By default it only sets each `.grad` to None, which takes two calls through the mode."""

    @never_compile
    def lifted(*args: Any, **kwargs: Any) -> Any:
        listener = None if _is_compiling() else active()
        edits_in_place = not all((*args[1:], *kwargs.values()))  # set_to_none=False
        if not listener or listener.hears_inside_optimizers or edits_in_place:
            return zero_grad(*args, **kwargs)
        is_lifted = torch_internals.lift_mode(listener._mode)
        try:
            return zero_grad(*args, **kwargs)
        finally:
            if is_lifted:
                torch_internals.restore_mode(listener._mode)

    return lifted


def _tap_swap(swap: Any) -> Any:
    """torch refuses to swap a tensor that has a weak reference."""

    def released(*args: Any, **kwargs: Any) -> Any:
        for listener in tuple(_listeners):
            for tensor in (*args, *kwargs.values()):
                listener.safely(listener.release, tensor)
        return swap(*args, **kwargs)

    return released


def _install() -> None:
    _replace(warnings, warning_lines.SHOW, warning_lines.tap_warnings)
    _replace(warnings, warning_lines.ADD_FILTER, warning_lines.tap_add_filter)
    _undo.append(warning_lines.put_filter_first())
    _replace(torch.fx.traceback, "format_stack", warning_lines.tap_format_stack)
    _replace(torch.autograd.profiler.record_function, "__exit__", _tap_label_exit)
    _replace(torch.utils, "swap_tensors", _tap_swap)
    _replace(torch.autograd, torch_internals.ENGINE, _tap_engine)
    _replace(torch.optim.Optimizer, "zero_grad", _tap_zero_grad)
    if torch_internals.must_unpack():
        for owner, name in torch_internals.saving_hook_points():
            _replace(owner, name, packing.tap_hooks)
        _undo.append(packing.note_end_of_listening)
    _undo.append(functools.partial(setattr, torch.overrides, "__class__", type(torch.overrides)))
    torch.overrides.__class__ = _Overrides
    _undo.append(register_optimizer_step_pre_hook(_before_step).remove)
    _undo.append(register_optimizer_step_post_hook(_after_step).remove)
