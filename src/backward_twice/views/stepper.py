"""The stepper: a loop line by line, with its graph beside it."""

from __future__ import annotations

import dataclasses
import os
from functools import cached_property

from backward_twice.analysis.carriers import Split, split_graph
from backward_twice.analysis.outline import leaf_behind, outline
from backward_twice.capture.data import Graph, Node, Place
from backward_twice.capture.timeline import MAX_ITERATIONS, MAX_NODES, Event, Timeline
from backward_twice.views import figures, text
from backward_twice.views.cards import Moment, held_bytes
from backward_twice.views.errors import error_html
from backward_twice.views.picture import legend, scrolling
from backward_twice.views.scene import Scene
from backward_twice.views.widget import Control, State, Widget

MAX_SOURCE_LINES = 30


class Stepper(Widget):
    """The widget that `replay` returns. `error` is what the function raised, or None."""

    kind = "stepper"
    title = "Step through it"
    sheets = ("graph", "widget")

    def __init__(self, timeline: Timeline) -> None:
        self.error = timeline.error
        self._timeline = timeline
        self._failure = timeline.error.failure if timeline.error else None
        self._depth = _shown_depth(timeline.events)
        self._events = _merge(timeline.events, self._depth)
        # An error that comes after the cut, or outside backward, gets a frame of its own.
        self._ends_in_backward = bool(self._failure and self._events and not timeline.was_cut)
        if self.error is None and not any(event.nodes for event in self._events):
            raise ValueError(
                f"This graph is too large to replay: it has over {MAX_NODES:,} nodes. Use a smaller model."
                if timeline.was_cut
                else "This function builds no autograd graph, so there is nothing to replay."
            )
        total = len(self._events) + (self.error is not None and not self._ends_in_backward)
        self.controls = [Control("steps", "Step", [str(n + 1) for n in range(total)])]

    def __str__(self) -> str:
        steps = (f"{self._heading(n)}. {self._narration(n)}" for n in range(len(self._events)))
        lines = [*steps, *([str(self.error)] if self.error else []), *self._cut_note()]
        return "\n".join(map(text.printable, lines))

    def _place(self, event: Event) -> Place | None:
        return event.lines[self._depth] if len(event.lines) > self._depth else None

    @cached_property
    def _home(self) -> Place | None:
        calls = (event for event in self._events if event.kind == "backward")
        return next(filter(None, map(self._place, (*calls, *self._events))), None)

    @cached_property
    def _split(self) -> Split | None:
        failure = self._failure
        if not (failure and self._ends_in_backward and failure.raiser is not None):
            return None
        if any(each.state == "changed" for each in failure.graph.by_id[failure.raiser].saved):
            return None
        return split_graph(failure.graph, failure.call, failure.raiser)

    @cached_property
    def _iterations(self) -> list[int]:
        """Each event's iteration; 0 for the lines that ran before the loop."""
        events = self._events
        again = {self._place(event) for event in events if event.iteration == 2} - {None}
        start = next((n for n, event in enumerate(events) if self._place(event) in again), 0)
        return [0 if n < start or e.kind == "setup" else e.iteration for n, e in enumerate(events)]

    @cached_property
    def _scene(self) -> Scene:
        nodes: dict[int, Node] = {}
        groups: dict[int, int] = {}
        moments = []
        for event, iteration in zip(self._events, self._iterations, strict=True):
            lit = event.ran or frozenset(event.nodes.keys() - nodes.keys())
            nodes.update(event.nodes)
            groups = dict.fromkeys(event.nodes, iteration) | groups
            moments.append(Moment(event.nodes, lit=lit, only_live_names=True))
        raiser = self._failure.raiser if self._failure and self._ends_in_backward else None
        if raiser in nodes:
            moments[-1] = dataclasses.replace(moments[-1], raiser=raiser)
        carriers = [c for c in self._split.carriers if c.node.id in nodes] if self._split else []
        union = Graph(tuple(nodes.values()), ())
        keep = [] if raiser is None else [raiser]
        boxes = outline(union, groups=groups, carriers=carriers, keep=keep)
        used = sorted({box.group for box in boxes.boxes if box.group is not None})
        labels = {each: f"iteration {each}" if each else "before the loop" for each in used}
        return Scene(boxes, moments, self._home, labels if len(used) > 1 else {})

    def _heading(self, index: int) -> str:
        event, iteration = self._events[index], self._iterations[index]
        place = self._place(event)
        when = f"iteration {iteration}" if iteration else "before the loop"
        where = f", line {place.line}" if place else ""
        return f"Step {index + 1} of {len(self.controls[0].options)}: {when}{where}"

    def _narration(self, index: int) -> str:
        event = self._events[index]
        if self._ends_in_backward and index == len(self._events) - 1:
            reason = figures.carrier_caption(self._split, self._home) if self._split else ""
            return f"Backward raises. {reason}".strip()
        held = held_bytes(event.nodes.values(), event.nodes.values())
        before = self._events[index - 1].nodes if index else {}
        return " ".join([*_changes(before, event), f"Saved tensors now hold {text.size(held)}."])

    def _cut_note(self) -> list[str]:
        if not self._timeline.was_cut:
            return []
        return [
            f"The replay is cut here, after at most {MAX_ITERATIONS} iterations or "
            f"{MAX_NODES:,} nodes; the function ran on."
        ]

    def _source(self, now: Place | None) -> str:
        home = self._home
        first, source = self._timeline.sources[home.file, home.function] if home else (0, "")
        if not source:
            return '<p class="bt-remark">Python has not kept the source of this function.</p>'
        lines = list(enumerate(source.split("\n"), first))
        lit = now.line if now and home and now.file == home.file else None
        start = min((lit or first) - first - MAX_SOURCE_LINES // 2, len(lines) - MAX_SOURCE_LINES)
        rows = [
            ('<div class="bt-now" aria-current="step">' if number == lit else "<div>")
            + f"<span>{number}</span><code>{text.escape(line)}</code></div>"
            for number, line in lines[max(start, 0) :][:MAX_SOURCE_LINES]
        ]
        return '<div class="bt-source">\n' + "\n".join(rows) + "\n</div>"

    def frame(self, state: State) -> str:
        (index,) = state
        error = (
            error_html(self.error.kind, self.error.message, self.error.site) if self.error else ""
        )
        if index == len(self._events):
            picture = self._failure and figures.failure_picture(self._failure, with_history=False)
            heading = '<p class="bt-status"><b>The last step: the function raises.</b></p>'
            return heading + error + (picture.figure() if picture else "")
        is_last = index == len(self._events) - 1
        notes = "".join(f'<p class="bt-remark">{note}</p>' for note in self._cut_note() if is_last)
        return "\n".join(
            [
                f'<p class="bt-status bt-narration"><b>{self._heading(index)}.</b><br>'
                f"{text.prose(self._narration(index))}</p>",
                '<div class="bt-pair"><div>',
                self._source(self._place(self._events[index])),
                f"{notes}</div>",
                scrolling(self._scene.svg(index), "The graph"),
                "</div>",
                legend([self._scene]),
                error if is_last and self._ends_in_backward else "",
            ]
        )

    def poster(self) -> str:
        """The error; or else the last backward, since the graph is gone at the very end."""
        calls = [n for n, event in enumerate(self._events) if event.kind == "backward"]
        last = len(self.controls[0].options) - 1
        return self.frame((last if self.error or not calls else calls[-1],))


def _shown_depth(events: tuple[Event, ...]) -> int:
    """Show the innermost function from which all the backward calls come."""
    calls = [event.lines for event in events if event.kind in ("backward", "step")]
    stacks = [[(place.file, place.function) for place in lines] for lines in calls]
    return max(len(os.path.commonprefix(stacks)) - 1, 0)


def _merge(events: tuple[Event, ...], depth: int) -> list[Event]:
    """One step for each run of a line that changes something."""
    merged: list[Event] = []
    for event in events:
        last = merged[-1] if merged else None
        is_same_run = (
            last and last.kind == event.kind == "line" and last.iteration == event.iteration
        )
        if last and is_same_run and last.lines[: depth + 1] == event.lines[: depth + 1]:
            merged.pop()
        before = merged[-1].nodes if merged else {}
        is_return = event is events[-1] and not event.nodes
        if event.kind in ("backward", "step") or (_changes(before, event) and not is_return):
            merged.append(event)
    return merged


def _operations(nodes: dict[int, Node]) -> set[int]:
    return nodes.keys() - leaf_behind(Graph(tuple(nodes.values()), ())).keys()


def _detached_names(before: dict[int, Node], event: Event) -> list[str]:
    """Variables that have left a node which lives on, for a tensor with no graph."""
    return [
        name.path
        for node in before.values()
        if node.id in event.nodes and not node.leaf
        for name in node.live_names
        if name.path in event.graphless
    ]


def _changes(before: dict[int, Node], event: Event) -> list[str]:
    after = event.nodes
    old, new = _operations(before), _operations(after)
    said = []
    if made := new - old - before.keys():
        who = "Setup has made" if event.kind == "setup" else "The forward pass adds"
        said.append(f"{who} {text.count(len(made), 'node')}.")
    if event.failed:
        said.append("Backward raises, and the function catches the error.")
    elif event.kind == "backward":
        ran = [after[each] for each in event.ran & new]
        is_freeing = any(node.is_freed for node in ran)
        effect = "frees their saved tensors" if is_freeing else "frees nothing"
        said.append(f"Backward runs {text.count(len(ran), 'node')} and {effect}.")
    elif event.kind == "step":
        said.append("The optimizer changes the parameters in place.")
        if any(each.state == "changed" for node in after.values() for each in node.saved):
            said.append("A graph that is still held had saved one of them.")
    both = [(before[key], after[key]) for key in after if key in before]
    if any(a.leaf and b.leaf and a.leaf.has_grad and not b.leaf.has_grad for a, b in both):
        said.append("The gradients are cleared.")
    if lost := _detached_names(before, event):
        names = text.listing(f"`{each}`" for each in lost)
        said.append(f"{names} no longer {'lead' if lost[1:] else 'leads'} into the older graph.")
    if gone := old - after.keys():
        said.append(
            f"{text.count(len(gone), 'node')} that nothing refers to {'is' if len(gone) == 1 else 'are'} gone."
        )
    return said
