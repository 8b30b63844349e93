"""Copies what an exception's frames, and a watcher if there was one, can tell."""

from __future__ import annotations

import dataclasses
import itertools
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.frames import call_stacks, cells, owners
from backward_twice.capture.frames.files import notebooks, text_of
from backward_twice.capture.frames.names import (
    Named,
    bases_of,
    locals_of,
    members_of,
    tensors_among,
    values_in_reach,
)
from backward_twice.capture.graph.scenes import read_scene
from backward_twice.capture.graph.snapshot import copy_walk, names_of_leaves, node_of
from backward_twice.capture.graph.stamps import stamp_of
from backward_twice.capture.graph.walk import root_edges, walk
from backward_twice.capture.recording.attachments import attach, attached
from backward_twice.capture.recording.kernel import in_a_kernel
from backward_twice.capture.recording.recorder import WATCH_DEPTH, failure_of, parameters_of
from backward_twice.model.evidence import (
    Crash,
    Evidence,
    FileText,
    Optimizer,
    ReachableTensor,
    root_cause,
)
from backward_twice.model.graphs import Graph
from backward_twice.model.lines import CallStack

if TYPE_CHECKING:
    from backward_twice.capture.recording.watcher import Watcher

MAX_OTHER_LOSSES = 8


@dataclasses.dataclass
class CaughtError:
    """An error that may never get to the top of the program. It holds no frame and no tensor."""

    evidence: Evidence
    words: str  # its type and message
    is_explained: bool = False


def keep(error: BaseException, watcher: Watcher) -> CaughtError:
    """Read an error now, since the program may catch it and go on."""
    error = root_cause(error)
    caught = attached(error, CaughtError)
    if caught is None:
        evidence = dataclasses.replace(gather(error, watcher), was_caught=True)
        attach(error, caught := CaughtError(evidence, f"{type(error).__name__}: {error}"))
    return caught


def mark_as_explained(error: BaseException) -> None:
    if caught := attached(root_cause(error), CaughtError):
        caught.is_explained = True


def gather(error: BaseException | None, watcher: Watcher | None = None) -> Evidence:
    """An error's evidence is read once, and then stays on it: its frames may be cleared."""
    error = root_cause(error) if error is not None else None
    if error is not None and (known := attached(error, Evidence)):
        return known
    with torch_internals.unobserved():
        crash, files = _read_crash(error, watcher) if error is not None else (None, [])
        symptoms = watcher.symptoms if watcher else ()
    files += _files_of(site for each in symptoms for site in (each.made, each.seen))
    files += notebooks
    sources = {
        file: text_of(file)
        for file in dict.fromkeys(files)
        if owners.owner_of(file) is owners.Owner.USER
    }
    faults = tuple(
        f"The recording is incomplete, because of a fault of ours: {each}"
        for each in (watcher.faults[:1] if watcher else ())
    )
    limits = tuple(filter(None, [torch_internals.compatibility_note()]))
    installed = _installed(crash, files) if crash and crash.failure else {}
    versions = {name: owners.version_of(name) for name in {n.package for n in installed.values()}}
    evidence = Evidence(crash, symptoms, sources, faults, limits, installed, versions)
    if cells.shell() is not None and not notebooks:
        evidence = in_a_kernel(evidence)
    if error is not None:
        attach(error, evidence)
    return evidence


def _installed(crash: Crash, files: list[str]) -> dict[str, FileText]:
    """Those of these files whose packages have computed a part of the failing graph."""
    lines = (n.site.library for n in (crash.graph.nodes if crash.graph else ()) if n.site)
    packages = {owners.package_of(each.file) for each in lines if each}
    return {
        file: dataclasses.replace(text_of(file), stored=None, package=owners.package_of(file))
        for file in dict.fromkeys(files)
        if owners.package_of(file) in packages and owners.owner_of(file) is owners.Owner.LIBRARY
    }


def _files_of(sites: Iterable[CallStack | None]) -> list[str]:
    return [place.file for site in sites if site for place in site.whole or site.stack]


def _is_launcher(frame: FrameType) -> bool:
    return owners.owner_of(frame.f_code.co_filename) is owners.Owner.LAUNCHER


def _read_crash(error: BaseException, watcher: Watcher | None) -> tuple[Crash, list[str]]:
    lines = list(traceback.walk_tb(error.__traceback__))[::-1]
    if lines:
        lines += [(frame, frame.f_lineno) for frame in call_stacks.frames_from(lines[-1][0].f_back)]
    # Whatever started the program is no part of it, even if the error has got that far.
    lines = list(itertools.takewhile(lambda each: not _is_launcher(each[0]), lines))
    frames = [frame for frame, _ in lines]
    failure = failure_of(error)
    site = failure.call.site if failure else call_stacks.site_from(lines)
    values = values_in_reach(frames)
    tensors = tensors_among(values)
    calls = list(_engine_calls(frames))
    outputs, retains, is_backward = calls[0] if calls else ((), False, True)
    graph = failure.graph if failure else None
    if graph is None and (roots := root_edges(outputs)):
        graph = copy_walk(walk((node for node, _ in roots), WATCH_DEPTH), roots, tensors)
    optimizers = _optimizers(values, watcher)
    trained = {leaf for each in optimizers for leaf in each.leaves}
    bare = (each for each in outputs if torch.is_tensor(each) and not each.requires_grad)
    cuts = next((watcher.cuts.ends_of(each, trained) for each in bare if watcher), ())
    crash = Crash(
        kind=type(error).__name__,
        message=str(error),
        site=site,
        failure=failure,
        graph=graph,
        call_kind="backward" if is_backward else "grad",
        retains=retains,
        is_nested=len(calls) > 1,
        holdings=_holdings(values, None if failure else graph, "NoneType" in str(error)),
        optimizers=optimizers,
        cuts=cuts,
    )
    if watcher:
        crash = dataclasses.replace(
            crash,
            edits=tuple(watcher.edits),
            last_made=watcher.last_made.copy(),  # other threads go on adding to it
            scene=read_scene(frames, {}) if failure else None,
            gradient_in_loss=graph is not None and watcher.cuts.has_gradient_in(graph),
            calls=tuple(watcher.recent_calls),
            samples=tuple(watcher.samples.copy().values()),
        )
    sites: list[CallStack | None] = [site, *(each.site for each in cuts)]
    sites += [each.last_step.site for each in optimizers if each.last_step]
    sites += [each.site for each in crash.calls]
    graphs = (graph, *(each.graph for each in crash.samples))
    sites += [node.site for each in graphs if each for node in each.nodes]
    return crash, _files_of(dict.fromkeys(sites)) + list(_defining_files(values))


def _engine_calls(frames: list[FrameType]) -> Iterator[tuple[Any, bool, bool]]:
    """The outputs of each backward call on the stack, whether it retains, and if it fills `.grad`."""
    for frame in frames:
        if frame.f_code.co_name == torch_internals.ENGINE:
            found = dict(locals_of(frame))
            if {"t_outputs", "args", "kwargs"} <= found.keys():
                is_backward = bool(found["kwargs"].get("accumulate_grad"))
                yield found["t_outputs"], bool(found["args"][1]), is_backward


def _holdings(
    values: list[Named], unrecorded: Graph | None, is_about_none: bool
) -> tuple[ReachableTensor, ...]:
    modules = {path for path, each in values if issubclass(type(each), torch.nn.Module)}
    holdings, walks = [], 0
    tensors = tensors_among(values)
    for path, tensor in tensors:
        node = node_of(tensor)
        has_grad = (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None
        holding = ReachableTensor(
            path, node is None, tensor.requires_grad, tensor.numel() == 1, has_grad=has_grad
        )
        if node is not None:
            stamp, shares = stamp_of(node), frozenset[int]()
            is_another_loss = unrecorded and holding.is_scalar and stamp.id not in unrecorded.by_id
            if unrecorded and is_another_loss and walks < MAX_OTHER_LOSSES:
                walks += 1
                below = (stamp_of(each).id for each in walk([node], 1_000).edges)
                shares = frozenset(below) & unrecorded.by_id.keys()
            holding = dataclasses.replace(
                holding,
                node=stamp.id,
                site=stamp.site,
                is_on_module=path.rpartition(".")[0] in modules,
                shares=frozenset(shares),
                leaf_names=names_of_leaves(node, tensors) if is_about_none else (),
            )
        holdings.append(holding)
    return tuple(holdings)


def _optimizers(values: list[Named], watcher: Watcher | None) -> tuple[Optimizer, ...]:
    steps = {id(each): (each, seen.last) for each, seen in watcher.steps.items()} if watcher else {}
    named = {
        id(each): (path, each)
        for path, each in values
        if issubclass(type(each), torch.optim.Optimizer)
    }
    found = []
    for key in {**steps, **named}:
        name, optimizer = named.get(key) or (None, steps[key][0])
        if leaves := frozenset(map(id, parameters_of(optimizer))):
            found.append(Optimizer(key, name, leaves, steps[key][1] if key in steps else None))
    return tuple(found)


def _defining_files(values: list[Named]) -> Iterator[str]:
    """Where the classes of the objects in reach were written: in a notebook, other cells."""
    for kind in dict.fromkeys(type(value) for _, value in values):
        for base in bases_of(kind):
            functions = (each for each in members_of(base).values() if type(each) is FunctionType)
            yield from (owners.original_of(each.__code__.co_filename) for each in functions)
