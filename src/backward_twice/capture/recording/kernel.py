"""What a live kernel adds to the evidence: its cells, its models, and the crash before this one."""

from __future__ import annotations

from dataclasses import replace

import torch

from backward_twice.capture import torch_internals
from backward_twice.capture.frames import cells, names
from backward_twice.capture.frames.files import text_of
from backward_twice.capture.frames.owners import label_of
from backward_twice.model.evidence import Crash, Evidence

MAX_CELLS = 300  # the latest
_latest: list[Evidence] = []


def in_a_kernel(evidence: Evidence) -> Evidence:
    if evidence.crash is None and not evidence.symptoms:
        return evidence
    evidence = as_it_is_now(evidence)
    if evidence.crash is None or evidence.crash.graph is None:
        return evidence
    if _latest and _operations(_latest[0]) & _operations(evidence):
        return replace(evidence, earlier=as_it_is_now(_latest[0]))
    _latest[:] = [evidence]
    return evidence


def forget_crash() -> None:
    _latest.clear()


def as_it_is_now(evidence: Evidence) -> Evidence:
    """A cell gets a new number whenever it runs, and more cells may have run."""
    ran = {file: text_of(file) for file in cells.files_of_kernel()[-MAX_CELLS:]}
    if evidence.crash:
        _renumber(evidence.crash)
    models, classes, leaves = set(), set(), set()
    with torch_internals.unobserved():
        for path, value in names.search(names.visible(cells.shell().user_ns.items()), set()):
            kind = type(value)
            classes |= {vars(type)["__name__"].__get__(each) for each in names.bases_of(kind)}
            is_leaf = issubclass(kind, torch.Tensor) and value.is_leaf and value.requires_grad
            leaves |= {id(value)} if is_leaf else set()
            if is_leaf or issubclass(kind, (torch.nn.Module, torch.optim.Optimizer)):
                models.add(path.partition(".")[0].partition("[")[0])
    return replace(
        evidence,
        sources={file: ran.get(file, text) for file, text in evidence.sources.items()},
        cells=ran,
        models=frozenset(models),
        classes=frozenset(classes),
        leaves=frozenset(leaves),
        earlier=evidence.earlier and as_it_is_now(evidence.earlier),
    )


def _operations(evidence: Evidence) -> set[int]:
    graph = evidence.crash.graph if evidence.crash else None
    return {node.id for node in (graph.nodes if graph else ()) if not node.leaf}


def _renumber(crash: Crash) -> None:
    """A stack keeps its lines, and their cell may have run again since."""
    steps = (each.last_step for each in crash.optimizers)
    nodes = crash.graph.nodes if crash.graph else ()
    sites = {each.site for each in (crash, *steps, *crash.calls) if each}
    for site in sites.union(*(each.sites for each in nodes)):
        for line in site.stack:
            line.relabel(label_of(line.file))
