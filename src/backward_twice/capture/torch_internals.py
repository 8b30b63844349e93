"""torch's private names, looked up once, with a stand-in for each that has moved."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch

from backward_twice.capture.torch_version import TORCH_RELEASE

Function = TypeVar("Function", bound=Callable[..., Any])
_SHOWS_SAVED_TENSORS = (2, 10)

ENGINE = "_engine_run_backward"
SLOT_PREFIX = "_raw_saved_"
VALUE_PREFIX = "_saved_"

_SEQUENCE = "backward_twice_sequence"
_moved: list[str] = []
_has_renumbered = False


def _find(path: str, stand_in: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        note_moved(f"torch.{path}")
        return stand_in


def note_moved(name: str) -> None:
    if name not in _moved:
        _moved.append(name)


next_sequence: Callable[[], int] = _find("autograd._get_sequence_nr", lambda: 0)
graph_task: Callable[[], int] = _find("_C._current_graph_task_id", lambda: -1)
# Reading a tensor must not run the user's subclasses or modes, nor ours.
unobserved: Callable[[], Any] = _find("_C.DisableTorchFunction", contextlib.nullcontext)
undispatched: Callable[[], Any] = _find("_C._DisableTorchDispatch", contextlib.nullcontext)
mode_count: Callable[[], int] = _find("_C._len_torch_function_stack", lambda: 0)
_pop_mode: Callable[[], Any] = _find("_C._pop_torch_function_stack", None)
_push_mode: Callable[[Any], None] = _find("_C._push_on_torch_function_stack", None)
_find(f"autograd.{ENGINE}", None)
_is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing", bool)
_dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", int)
_get_mode: Callable[[Any], Any] = _find("_C._get_dispatch_mode", lambda _: None)
_PROXY = _find("_C._TorchDispatchModeKey.PROXY", None)
_frames = _find("_C._dynamo.eval_frame", None)


def _skip_code(code: CodeType) -> None:
    if hasattr(_frames, "set_code_exec_strategy"):
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(skip, skip))
    elif hasattr(_frames, "skip_code"):  # torch 2.6
        _frames.skip_code(code)


_can_edit_modes = None not in (_pop_mode, _push_mode)


@contextlib.contextmanager
def mode_stack() -> Iterator[list[Any]]:
    """This thread's function modes as a list to edit. None is active inside the block."""
    modes = [_pop_mode() for _ in range(mode_count() if _can_edit_modes else 0)][::-1]
    try:
        yield modes
    finally:
        for mode in modes:
            _push_mode(mode)


def lift_mode(mode: Any) -> bool:
    """Take a mode off this thread's stack, if it is the only one there."""
    if not _can_edit_modes or mode_count() != 1:
        return False
    top = _pop_mode()
    if top is not mode:
        _push_mode(top)
    return top is mode


def restore_mode(mode: Any) -> bool:
    """Undo `lift_mode`, unless a mode has come since: it expects its own place when it leaves."""
    if mode_count():
        return False
    _push_mode(mode)
    return True


def optimizer_stepping_in(frame: FrameType) -> torch.optim.Optimizer | None:
    """The optimizer, if this frame is the wrapper from which torch calls a step and its hooks."""
    is_wrapper = frame.f_code.co_qualname.startswith("Optimizer.profile_hook_step.")
    return frame.f_locals.get("self") if is_wrapper else None


def has_hook_after_gradient(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_post_accumulate_grad_hooks", None))


def renumber(node: Any, sequence: int) -> None:
    """For us alone: torch goes on using the node's own number."""
    global _has_renumbered
    node.metadata[_SEQUENCE], _has_renumbered = sequence, True


def sequence_of(node: Any) -> int:
    if _has_renumbered and _SEQUENCE in node.metadata:
        return node.metadata[_SEQUENCE]  # type: ignore[no-any-return]
    try:
        return node._sequence_nr()  # type: ignore[no-any-return]
    except AttributeError:
        note_moved("Node._sequence_nr")
        return -1


def sequences_of(nodes: list[Any]) -> list[int]:
    try:
        return [node._sequence_nr() for node in nodes]
    except AttributeError:
        return list(map(sequence_of, nodes))


def version_of(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # a tensor made in inference mode has none
        return 0


@functools.cache
def slots_are_readable() -> bool:
    # Asked of a class, since making a node would use up one of the user's sequence numbers.
    node_class = _find("_C._functions.ExpBackward0", None)
    saved_class = _find("_C._autograd.SavedTensor", None)
    readable = hasattr(node_class, f"{SLOT_PREFIX}result") and all(
        hasattr(saved_class, name) for name in ("data", "unpack_hook")
    )
    if not readable and TORCH_RELEASE >= _SHOWS_SAVED_TENSORS:
        note_moved(f"Node.{SLOT_PREFIX}*")
    return readable


def must_unpack() -> bool:
    """Is this a version that shows a saved tensor in no other way? See `graph.packing`."""
    return TORCH_RELEASE < _SHOWS_SAVED_TENSORS


def saving_hook_points() -> list[tuple[Any, str]]:
    private = torch._C._autograd
    return [(private, "_pop_saved_tensors_default_hooks"), (private.SavedTensor, "register_hooks")]


def are_saving_hooks_active() -> bool:
    """torch refuses to forbid these hooks while some are in use."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def compatibility_note() -> str | None:
    """What to tell the user if this torch lacks a name that we read."""
    is_readable = slots_are_readable()
    if _moved:
        return (
            f"torch {torch.__version__} has moved {', '.join(_moved)}. "
            "What depends on that is marked as unknown."
        )
    if is_readable:
        return None
    return (
        "Before version 2.10, torch cannot show a saved tensor without the risk of running your code again. "
        "So those that were not recorded, or that came before a checkpoint or other hooks, are marked as unknown."
    )


def is_tracing() -> bool:
    """What we read from a tensor would then become a part of the trace."""
    return _is_jit_tracing() or (_dispatch_modes() > 0 and _get_mode(_PROXY) is not None)


def never_compile(function: Function) -> Function:
    """Under `torch.compile`, every function that is called would be compiled, and so would ours."""
    _skip_code(function.__code__)
    return function


def gives_one_number(node: Any) -> bool:
    try:
        return all(size == 1 for each in node._input_metadata for size in each.shape)
    except (AttributeError, RuntimeError):  # an older torch, or a nested tensor
        return False


def drop_graph(tensor: torch.Tensor) -> None:
    """Detach in place, also a view, which `detach_` refuses."""
    if tensor.retains_grad:  # its hook forbids the swap, so it moves to a node that then dies
        tensor.mul_(1).detach_()
    torch._C._swap_tensor_impl(tensor, tensor.detach())


def has_forward_pre_hooks(module: torch.nn.Module) -> bool:
    return bool(object.__getattribute__(module, "__dict__").get("_forward_pre_hooks"))
