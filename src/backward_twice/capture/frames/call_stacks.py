"""Finds the user's own lines in a stack of frames."""

from __future__ import annotations

import linecache
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

from backward_twice.capture import torch_internals
from backward_twice.capture.frames import cells, owners
from backward_twice.capture.frames.owners import Owner, label_of, owner_of
from backward_twice.model.lines import CallStack, SourceLine

MAX_STACK = 12  # of the user's own lines
MAX_FRAMES = 80
MAX_SITES = 20_000


_sites: dict[tuple[tuple[str, int], ...], CallStack] = {}
_by_instructions: dict[tuple[int, ...], tuple[CallStack, list[CodeType]]] = {}


# The frame of each thread that is waiting for its backward call. On a GPU the engine has a
# thread of its own, whose stack holds none of the user's loop.
waiting: dict[int, FrameType] = {}


def _caller_of_engine() -> FrameType | None:
    is_engine = (
        waiting and threading.get_ident() not in waiting and torch_internals.graph_task() != -1
    )
    return next(reversed([*waiting.values()]), None) if is_engine else None


def place_at(file: str, line: int, function: str) -> SourceLine:
    file, line = cells.in_its_cell(owners.original_of(file), line, function)
    return SourceLine(file, line, function, linecache.getline(file, line).rstrip(), label_of(file))


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of the user's program, innermost first."""
    for each in (frame, frame and _caller_of_engine()):
        while each is not None:
            if owner_of(each.f_code.co_filename) is Owner.LAUNCHER:
                return
            yield each
            each = each.f_back


def site_of(frame: FrameType | None) -> CallStack:
    """The site of a running frame. Called for every operation, so it is written for speed.

    Python works a line number out on each request, so it looks up the instructions instead.
    """
    instructions: list[int] = []
    found: list[FrameType] = []
    by_file, user, library, launcher = owners.known, Owner.USER, Owner.LIBRARY, Owner.LAUNCHER
    caller = _caller_of_engine() if waiting else None
    while frame is not None:
        code = frame.f_code
        owner = by_file.get(code.co_filename) or owner_of(code.co_filename)
        if owner is user or owner is library:
            instructions += (id(code), frame.f_lasti)
            found.append(frame)
            if len(found) == MAX_FRAMES:
                break
        elif owner is launcher:
            break
        frame = frame.f_back
        if caller and frame is None:
            frame, caller = caller, None
    key = tuple(instructions)
    known = _by_instructions.get(key)
    if known is None:
        if len(_by_instructions) >= MAX_SITES:
            forget_sites()
        # Holding the code keeps its id from being used again.
        known = _by_instructions[key] = _interned(found), [each.f_code for each in found]
    return known[0]


def _interned(frames: list[FrameType]) -> CallStack:
    lines = tuple((each.f_code.co_filename, each.f_lineno) for each in frames)
    site = _sites.get(lines)
    if site is None:
        site = _sites[lines] = site_from((each, each.f_lineno) for each in frames)
    return site


def site_from(lines: Iterable[tuple[FrameType, int]]) -> CallStack:
    """A site from frames and their lines, innermost first."""
    stack: list[SourceLine] = []
    whole: list[SourceLine] = []
    library = None
    for frame, line in lines:
        code = frame.f_code
        if (owner := owner_of(code.co_filename)) in (Owner.USER, Owner.LIBRARY):
            whole.append(place_at(code.co_filename, line or 0, code.co_name))
        if owner is Owner.USER:
            stack.append(whole[-1])
        elif owner is Owner.LIBRARY and len(whole) == 1:
            library = whole[0]
    return CallStack(tuple(stack[:MAX_STACK]), library, tuple(whole) if whole != stack else ())


def forget_sites() -> None:
    """Sites keep their source text and cell number, which go stale between runs."""
    _sites.clear()
    _by_instructions.clear()
