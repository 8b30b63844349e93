"""What all moves share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from backward_twice.analysis.source import calls, options
from backward_twice.analysis.source.editing import NoSafeEditError, need
from backward_twice.analysis.source.paths import last_name, whole_of
from backward_twice.analysis.source.stores import written_by
from backward_twice.analysis.source.syntax import Statement
from backward_twice.analysis.wording import at, listed
from backward_twice.model.edits import FileChange, SourceEdit
from backward_twice.model.lines import SourceLine
from backward_twice.repair.boundary import Boundary
from backward_twice.repair.effects import Severed, Training
from backward_twice.repair.flow import Flow
from backward_twice.repair.moves import overriding
from backward_twice.repair.schedule import Schedule

Patch = tuple[FileChange, ...]


@dataclass(frozen=True)
class Move:
    id: str  # a key of `behaviours.KINDS`
    deed: str  # what to do, as a sentence
    patches: tuple[Patch, ...]  # the ways to write it, the best first. None if no edit is safe
    severed: Severed = frozenset()
    merges: bool = False  # each step then uses both losses
    reaches_others: bool = False  # it also cuts for the losses that had not run by the crash
    revives: bool = False  # it takes out a `detach()` that kept a term from training anything
    upstream: Patch = ()  # a way to write it that edits an installed package
    copy: Patch = ()  # the same edit, in a copy of that package's function in the user's file


class Problem:
    """One boundary, with all that the stages before the moves have found."""

    def __init__(self, boundary: Boundary) -> None:
        self.boundary, self.program = boundary, boundary.program
        self.flow = Flow(boundary)
        self.lookup = self.flow.lookup
        self.schedule = Schedule(boundary, self.lookup)
        self.training = Training(boundary, self.schedule)
        firsts = [whole_of(each[0]) for each in self.flow.names if each]
        kept = {each.name for each in self.flow.keepers}
        self.subject = (
            listed([n for n in firsts if last_name(n) in kept] or firsts, 2) or "the tensor"
        )

    @property
    def is_for_another_loss(self) -> bool:
        """A later step waits for the old graph's leaves, and this loss has leaves of its own."""
        old, awaited = self.boundary.old_leaves, self.schedule.stepped_after(self.boundary.call)
        is_own = (
            self.training.earlier not in self.training.losses and old & self.training.failing.used
        )
        return bool(old & awaited) and old.isdisjoint(self.boundary.new_leaves) and not is_own

    def at(self, line: SourceLine | None) -> str:
        return at(line, self.boundary.call.site.place)

    def patches(self, *ways: Iterable[SourceEdit], keeps_flags: bool = False) -> tuple[Patch, ...]:
        """Each way that is safe. A `retain_graph=True` that it makes needless goes with it."""
        boundary, found = self.boundary, []
        others = {node for each in self.training.others for node in each.graph.by_id}
        is_needed = any(n.id in others and not n.leaf for n in boundary.graph.nodes)
        retaining = [each.site.place for each in (boundary.earlier, boundary.call) if each.retains]
        lines = [] if keeps_flags or is_needed else retaining
        flags = list(options.without_retaining(self.program, lines))
        for way in ways:
            with contextlib.suppress(NoSafeEditError):
                edits = need(list(way))
                found.append(self.program.attempt([*edits, *flags]))
                found.append(self.program.attempt(edits) if flags else ())
                # A statement of a library that is no longer needed does no harm if it stays.
                if (own := [each for each in edits if not self.is_installed(each.file)]) != edits:
                    is_enough = all(each.text in ("", "pass") for each in edits if each not in own)
                    found.append(
                        self.program.attempt(own) if is_enough and any(n.text for n in own) else ()
                    )
        return tuple(dict.fromkeys(filter(None, found)))

    def is_installed(self, file: str) -> bool:
        return bool(self.program.files[file].package)

    def on_the_callers_side(self, move: Move) -> Move:
        """No patch ever touches an installed package."""
        own = [each for each in move.patches if not any(self.is_installed(n.file) for n in each)]
        theirs = [each for each in move.patches if all(self.is_installed(n.file) for n in each)]
        entry = next((each for each in self.boundary.calling if not each.file.package), None)
        copies = (overriding.replacing(self.program, each, entry) for each in theirs if entry)
        copy = self.program.attempt(*copies)
        return replace(move, patches=tuple(own), upstream=next(iter(theirs), ()), copy=copy)

    def in_the_loop(self, frames: list[Statement]) -> list[Statement]:
        """The frames of a stack from the loop's own inwards."""
        loop = self.boundary.loop
        return frames[next((n for n, s in enumerate(frames) if loop and loop.contains(s)), 0) :]

    def repeats_backward(self, statement: Statement) -> bool:
        """`trainer.fit()` and `optimizer.step(closure)` each call backward many times."""
        calling = self.boundary.calling
        is_a_librarys = statement in calling[-1:] and not calls.backward_calls(statement)
        is_whole_loop = is_a_librarys and statement in (*self.boundary.making, *self.boundary.using)
        return is_whole_loop or (statement in calling and self.schedule.is_a_step(statement))

    def ends_of_iteration(self) -> Iterator[Statement]:
        """In each frame inside the loop: the last statement that trains, or stores into a keeper."""
        boundary, kept = self.boundary, {each.name for each in self.flow.keepers}
        frames, using = self.in_the_loop(boundary.calling), {s.scope for s in boundary.using}
        if not frames or self.repeats_backward(frames[-1]):
            return
        for frame in sorted(reversed(frames), key=lambda each: each.scope not in using):
            around = (
                s for s in frame.ancestors() if not (boundary.loop and s.contains(boundary.loop))
            )
            later = (each for outer in around for each in outer.later_siblings())
            storing = (each for each in later if kept & set(map(last_name, written_by(each))))
            yield max([frame, *filter(self.trains, frame.later_siblings()), *storing])

    def trains(self, statement: Statement) -> bool:
        """It steps, or calls backward."""
        sites = (self.boundary.call.site, self.boundary.earlier.site)
        return (
            bool(self.schedule.stepped_in(statement))
            or any(map(calls.backward_calls, statement.inside()))
            or any(self.program.runs_in(each, statement) for each in sites)
        )
