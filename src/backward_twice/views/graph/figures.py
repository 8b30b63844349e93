"""The standard pictures: one graph, before and after backward, and the backward that fails."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from backward_twice.analysis.carriers import Carrier, Split, split_graph
from backward_twice.analysis.pictures.iterations import (
    SHARED,
    UNSHARED,
    label_before,
    parts_by_age,
    split_by_iteration,
)
from backward_twice.analysis.pictures.outline import outline, owner_of
from backward_twice.analysis.pictures.unfolding import MAX_UNFOLDED, operations_to_open
from backward_twice.capture.torch_internals import compatibility_note
from backward_twice.model.graphs import Call, Failure, Graph, TorchvizGraph
from backward_twice.model.lines import Source, SourceLine
from backward_twice.views import text
from backward_twice.views.graph.cards import Moment, held_bytes, line_label
from backward_twice.views.graph.rows import RowGraph
from backward_twice.views.graph.scene import Scene
from backward_twice.views.graph.torchviz_view import marked
from backward_twice.views.picture import Panel, Picture

OLD, NEW = 0, 1


def graph_picture(
    graph: Graph, viewpoint: SourceLine | None, unfold: bool | str = False
) -> Picture:
    asked = operations_to_open(graph, unfold)
    keep = asked[-MAX_UNFOLDED:]
    freed = [node.id for node in graph.nodes if node.is_freed]
    # Where only a part is freed, its edge is what the reader is looking for.
    split = split_graph(graph, None, None) if freed and _has_state(graph, "held") else None
    if split and any(carrier.consumers for carrier in split.carriers):
        labels = {OLD: "already used", NEW: "newer"}
        scene = _split_scene(graph, split, viewpoint, None, labels, keep)
    else:
        scene = Scene(outline(graph, keep=keep), [Moment(graph.by_id)], viewpoint)
    notes = [f"Only the newest {MAX_UNFOLDED} operations are unfolded."] * (asked != keep)
    if not unfold and any(box.kind == "fold" for box in scene.outline.boxes):
        module = next(filter(None, (owner_of(node) for node in graph.nodes if node.leaf)), "")
        example = f", or the name of one module, such as `unfold={module!r}`" if module else ""
        notes.append(f"A thick box stands for many nodes. To open it, pass `unfold=True`{example}.")
    return _picture([Panel("The graph now", _state_caption(graph), scene)], [graph], notes=notes)


def before_after_picture(before: Graph, after: Graph, viewpoint: SourceLine | None) -> Picture:
    return _picture(_before_after(before, after, viewpoint, ("", "")), [before])


def failure_picture(failure: Failure, *, with_history: bool) -> Picture:
    """The failing backward as it begins: by the time it raises it has freed the new nodes too."""
    call, graph, raiser = failure.call, failure.graph, failure.raiser
    viewpoint = call.site.place
    panels, graphs = [], [graph]
    if with_history and failure.earlier:
        panels = _before_after(*failure.earlier, viewpoint, ("1. ", "2. "))
        graphs.insert(0, failure.earlier[0])
    title = f"{'3. ' if panels else ''}The backward that fails"
    keep = [] if raiser is None else [raiser]
    freed_at = None
    if split := split_by_iteration(failure):
        scene = _split_scene(graph, split, viewpoint, raiser, part_labels(graph, split, call), keep)
        freed_at = split.freed_by.site.place if split.freed_by else None
        # Two cells with the same text are one file, so that line may be another cell's.
        is_rerun = freed_at == viewpoint and not (call.previous or call.nested)
        where = "an earlier run of this line" if is_rerun else line_label(freed_at, viewpoint)
        if (
            split.freed_by
            and split.freed_by.site is call.site
            and call.previous
            and not call.nested
        ):
            where += f" in iteration {split.freed_by.repetition}"
        caption = carrier_caption(split, where if freed_at else "")
    else:
        scene = Scene(outline(graph, keep=keep), [Moment(graph.by_id, raiser)], viewpoint)
        caption = "A saved tensor was changed in place." if keep else _state_caption(graph)
    dot = _dot(graph, graph, raiser, split.carriers if split else ())
    return _picture([*panels, Panel(title, caption, scene, dot=dot)], graphs, [viewpoint, freed_at])


def failing_graph(failure: Failure, source: Source) -> RowGraph:
    """The graph that the failing backward found, as rows that stand beside `source`."""
    graph, moment = failure.graph, Moment(failure.graph.by_id, failure.raiser)
    if (split := split_by_iteration(failure)) is None:
        parts = parts_by_age(failure)
        return RowGraph(moment, source, parts.groups, parts.labels, parts.carriers)
    labels = part_labels(graph, split, failure.call)
    return RowGraph(moment, source, parts_of(graph, split), labels, split.carriers)


def _dot(
    drawn: Graph, state: Graph, raiser: int | None = None, carriers: Sequence[Carrier] = ()
) -> Any:
    if not isinstance(drawn.torchviz, TorchvizGraph):
        return None
    return marked(drawn.torchviz, state, raiser, carriers)


def carrier_caption(split: Split, freed_at: str) -> str:
    who = f"the backward on {freed_at}" if freed_at else "an earlier backward"
    names = [f"`{each.names[0]}`" for each in split.carriers if each.names]
    subject = text.listing(names) or "A tensor"
    if not any(each.consumers for each in split.carriers):
        return f"{subject} itself needs saved tensors that {who} freed."
    verb = "lead" if len(set(names)) > 1 else "leads"
    return f"{subject} {verb} back to saved tensors that {who} freed."


def parts_of(graph: Graph, split: Split) -> dict[int, int]:
    return {node.id: OLD if node.id in split.old else NEW for node in graph.nodes}


def part_labels(graph: Graph, split: Split, call: Call) -> dict[int, str]:
    earlier = split.freed_by
    if earlier is None or earlier.site is not call.site:
        return {OLD: SHARED, NEW: UNSHARED}
    return {OLD: label_before(graph, split.old, earlier, call), NEW: f"iteration {call.repetition}"}


def _split_scene(
    graph: Graph,
    split: Split,
    viewpoint: SourceLine | None,
    raiser: int | None,
    labels: dict[int, str],
    keep: Sequence[int],
) -> Scene:
    boxes = outline(graph, groups=parts_of(graph, split), carriers=split.carriers, keep=keep)
    used = {box.group for box in boxes.boxes}
    labels = {group: label for group, label in labels.items() if group in used}
    return Scene(boxes, [Moment(graph.by_id, raiser)], viewpoint, labels, frozenset({OLD}))


def _before_after(
    before: Graph, after: Graph, viewpoint: SourceLine | None, numbers: tuple[str, str]
) -> list[Panel]:
    scene = Scene(outline(before), [Moment(before.by_id), Moment(after.by_id)], viewpoint)
    if not any(node.saved for node in before.nodes):
        outcome = "The same nodes. There was nothing to free."
    elif not any(node.is_freed for node in after.nodes):
        outcome = f"The same nodes. {_state_caption(after)}"
    elif _has_state(after, "held"):
        outcome = "The same nodes. Those that ran have lost their saved tensors."
    else:
        outcome = "The same nodes. Their saved tensors are gone."
    return [
        Panel(
            f"{numbers[0]}Before backward", _state_caption(before), scene, 0, _dot(before, before)
        ),
        Panel(f"{numbers[1]}After backward", outcome, scene, 1, _dot(before, after)),
    ]


def _has_state(graph: Graph, *states: str) -> bool:
    return any(saved.state in states for node in graph.nodes for saved in node.saved)


def _state_caption(graph: Graph) -> str:
    held = held_bytes(graph.nodes, graph.nodes)
    holding = f"The graph holds {text.size(held)} of saved tensors."
    if not held and _has_state(graph, "held"):
        holding = "The graph has saved only its own leaves."
    elif not held and _has_state(graph, "packed"):
        holding = "Its saved tensors are made on demand, so their size is not known."
    if _has_state(graph, "freed"):
        if _has_state(graph, "held", "changed", "packed"):
            return f"{holding} Others have been freed."
        return "Its saved tensors have been freed."
    if _has_state(graph, "unknown") and not _has_state(graph, "held"):
        return "What this graph has saved is unknown."
    return holding if any(node.saved for node in graph.nodes) else "This graph saved no tensors."


def _picture(
    panels: Sequence[Panel],
    graphs: Sequence[Graph],
    calls: Iterable[SourceLine | None] = (),
    notes: Iterable[str] = (),
) -> Picture:
    notes = [*notes, *filter(None, [compatibility_note()])]
    reasons = (graph.torchviz for graph in graphs if isinstance(graph.torchviz, str))
    which = "One of these graphs is" if any(panel.dot for panel in panels) else "This graph is"
    notes += [
        f"{which} our own drawing, not torchviz's: {each}." for each in dict.fromkeys(reasons)
    ]
    if cut := next((graph for graph in graphs if graph.ends_early), None):
        notes.append(
            f"This graph is too large to read whole: it is cut after its newest {len(cut.nodes):,} nodes."
        )
    if not any(node.place for graph in graphs for node in graph.nodes):
        notes.append("Lines are known for code that ran inside `with bt.watch():`.")
    return Picture(panels, list(filter(None, calls)), notes)
