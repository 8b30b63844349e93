"""The stepper: a loop line by line, with its graph beside it."""

from __future__ import annotations

import dataclasses
import itertools
import os
from functools import cached_property

from backward_twice.analysis.carriers import Split
from backward_twice.analysis.pictures.iterations import split_by_iteration
from backward_twice.analysis.pictures.phases import phases
from backward_twice.capture.recording.timeline import MAX_ITERATIONS, MAX_NODES
from backward_twice.model.lines import Source
from backward_twice.model.runs import Event, Timeline
from backward_twice.views import text
from backward_twice.views.graph import figures
from backward_twice.views.graph.cards import Moment
from backward_twice.views.graph.rows import LEGEND, RowGraph
from backward_twice.views.html.errors import brief_error_html
from backward_twice.views.html.listing import NO_SOURCE, code_row, listing, shown_lines
from backward_twice.views.widgets import narration
from backward_twice.views.widgets.controls import Control, State
from backward_twice.views.widgets.widget import Widget

MAX_SOURCE_LINES = 26


class Stepper(Widget):
    """The widget that `replay` returns. `error` is what the function raised, or None."""

    kind = "stepper"
    title = "Follow the loop line by line"
    sheets = ("rows", "widget")

    def __init__(self, timeline: Timeline) -> None:
        self.error = timeline.error
        self._timeline = timeline
        self._failure = timeline.error.failure if timeline.error else None
        self._depth = _shown_depth(timeline.events)
        self._events = _merge(timeline.events, self._depth)
        # An error that comes after the cut, or outside backward, gets a frame of its own.
        self._ends_in_backward = bool(self._failure and self._events and not timeline.hit_limit)
        if self.error is None and not any(event.nodes for event in self._events):
            raise ValueError(
                f"This graph is too large to replay: it has over {MAX_NODES:,} nodes. Use a smaller model."
                if timeline.hit_limit
                else "This function builds no autograd graph, so there is nothing to replay."
            )
        self._total = len(self._events) + (self.error is not None and not self._ends_in_backward)
        self.controls = [Control("steps", "Moment", [str(n + 1) for n in range(self._total)])]

    def __str__(self) -> str:
        steps = (f"{self._heading(n)}. {self._narration(n)}" for n in range(len(self._events)))
        lines = [*steps, *([str(self.error)] if self.error else []), *self._cut_note()]
        return "\n".join(map(text.printable, lines))

    @cached_property
    def _source(self) -> Source:
        calls = (event for event in self._events if event.kind == "backward")
        for event in (*calls, *self._events):
            for place in event.lines[self._depth :][:1]:
                return self._timeline.sources[place.file, place.function]
        return Source()

    @cached_property
    def _lines(self) -> list[int | None]:
        """Each event's line in the function that is shown."""
        places = (event.lines[self._depth :][:1] for event in self._events)
        return [each[0].line if each and self._source.has(each[0]) else None for each in places]

    @cached_property
    def _phases(self) -> list[str]:
        if not self._source.lines:
            return [""] * len(self._events)
        return phases(self._events, self._lines, self._source)

    @cached_property
    def _groups(self) -> tuple[dict[int, int], dict[int, str]]:
        """Each node belongs to the phase that made it. Gives those numbers, and their labels."""
        groups: dict[int, int] = {}
        labels = {}
        runs = itertools.groupby(zip(self._phases, self._events, strict=True), lambda pair: pair[0])
        for number, (phase, run) in enumerate(runs):
            labels[number] = f"made {'in ' * phase.startswith('iteration')}{phase}"
            for _, event in run:
                groups = dict.fromkeys(event.nodes, number) | groups
        return groups, labels if len(labels) > 1 else {}

    @cached_property
    def _split(self) -> Split | None:
        return (
            split_by_iteration(self._failure) if self._failure and self._ends_in_backward else None
        )

    def _fails_at(self, index: int) -> bool:
        return self._ends_in_backward and index == len(self._events) - 1

    def _graph(self, index: int) -> RowGraph:
        event = self._events[index]
        before = self._events[index - 1].nodes if index else {}
        moment = Moment(event.nodes, lit=narration.touched(before, event), only_live_names=True)
        carriers = []
        if self._failure and self._fails_at(index):
            raiser = self._failure.raiser if self._failure.raiser in event.nodes else None
            # The function's variables are gone by now, so new leaves take the recorded names.
            recorded = self._failure.graph.by_id
            leaves = {
                key: dataclasses.replace(node, names=recorded[key].names)
                for key, node in event.nodes.items()
                if node.leaf and not node.name and key in recorded
            }
            moment = Moment(event.nodes | leaves, raiser, only_live_names=True)
            carriers = [*self._split.carriers] if self._split else []
        return RowGraph(moment, self._source, *self._groups, carriers)

    def _heading(self, index: int) -> str:
        line = self._lines[index]
        where = ", ".join(filter(None, [self._phases[index], f"line {line}" if line else ""]))
        return f"{index + 1} of {self._total}" + (f": {where}" if where else "")

    def _narration(self, index: int) -> str:
        if self._fails_at(index):
            split, reason = self._split, ""
            if split:
                line = self._source.line_of(split.freed_by.site) if split.freed_by else None
                reason = figures.carrier_caption(split, f"line {line}" if line else "")
            return f"Backward raises the error. {reason}".strip()
        event, before = self._events[index], self._events[index - 1].nodes if index else {}
        said = narration.changes(before, event)
        # Where the graph has several parts, each gives its own figure.
        return " ".join(said if self._groups[1] else [*said, narration.holdings(event)])

    def _cut_note(self) -> list[str]:
        if not self._timeline.hit_limit:
            return []
        return [
            f"The replay is cut here, after at most {MAX_ITERATIONS} iterations or "
            f"{MAX_NODES:,} nodes; the function ran on."
        ]

    def _listing(self, now: int | None) -> tuple[str, str]:
        """The function, and its running line alone, which a phone shows above the graph."""
        source = self._source
        if not source.lines:
            return NO_SOURCE, ""
        numbered = list(enumerate(shown_lines(source), source.first))
        rows = [code_row(n, line, "now" if n == now else "") for n, line in numbered]
        alone = [code_row(n, line.strip(), "now") for n, line in numbered if n == now]
        is_long = " bt-long" * (len(rows) > MAX_SOURCE_LINES)
        return listing(rows), f'<div class="bt-running{is_long}">{listing(alone)}</div>' * bool(
            alone
        )

    def frame(self, state: State) -> str:
        (index,) = state
        error = brief_error_html(self.error) if self.error else ""
        if self.error and index == len(self._events):
            heading = f"{self._total} of {self._total}: the function raises an error"
            said, line = "", self._source.line_of(self.error.site)
            graph = (
                figures.failing_graph(self._failure, self._source).html() if self._failure else ""
            )
        else:
            heading, said, line = self._heading(index), self._narration(index), self._lines[index]
            graph = self._graph(index).html()
            error *= self._fails_at(index)
        code, running = self._listing(line)
        notes = self._cut_note() if index == len(self._events) - 1 else []
        return "\n".join(
            [
                f'<p class="bt-status bt-narration"><b>{heading}.</b><br>{text.prose(said)}</p>',
                running,
                '<div class="bt-pair bt-graph-first"><div>',
                code,
                error,
                *(f'<p class="bt-remark">{note}</p>' for note in notes),
                "</div><div>",
                graph,
                "</div></div>",
                LEGEND,
            ]
        )

    def poster(self) -> str:
        """The error; or else the last backward, since the graph is gone at the very end."""
        calls = [n for n, event in enumerate(self._events) if event.kind == "backward"]
        return self.frame((self._total - 1 if self.error or not calls else calls[-1],))


def _shown_depth(events: tuple[Event, ...]) -> int:
    """Show the innermost function from which all the backward calls come."""
    calls = [event.lines for event in events if event.kind in ("backward", "step")]
    stacks = [[(place.file, place.function) for place in lines] for lines in calls]
    return max(len(os.path.commonprefix(stacks)) - 1, 0)


def _merge(events: tuple[Event, ...], depth: int) -> list[Event]:
    """One frame for each run of a line that changes something."""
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
        if event.kind in ("backward", "step") or (
            narration.changes(before, event) and not is_return
        ):
            merged.append(event)
    return merged
