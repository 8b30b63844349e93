"""The switchboard: one loop under every setting of a few flags."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from backward_twice.adapters.experiments import picture_of
from backward_twice.capture.running import Function, Raised, Setup
from backward_twice.capture.trial import run_trial
from backward_twice.views import text
from backward_twice.views.errors import error_html
from backward_twice.views.lab import badge
from backward_twice.views.picture import Picture
from backward_twice.views.widget import Control, State, Widget, table

MAX_SWITCHES = 4


@dataclass(frozen=True)
class Outcome:
    error: Raised | None
    iteration: int
    picture: Picture | None

    @property
    def line(self) -> str:
        """The source of the line that raised; empty if the loop ran."""
        place = self.error.site.place if self.error else None
        return place.source.strip() if place else ""

    def __str__(self) -> str:
        call = self.line.partition("(")[0]
        return f"fails in iteration {self.iteration}, at `{call}`" if self.error else "runs"


class Switchboard(Widget):
    kind = "switchboard"
    title = "Switchboard"
    sheets = ("graph", "widget")

    def __init__(self, labels: list[str], outcomes: dict[tuple[bool, ...], Outcome]) -> None:
        self.outcomes = outcomes
        self.controls = [Control("switch", label) for label in labels]

    def __str__(self) -> str:
        return "\n".join(f"{setting}: {outcome}" for setting, outcome in self.outcomes.items())

    def _table(self, chosen: tuple[bool, ...] | None) -> str:
        rows = []
        for setting, outcome in self.outcomes.items():
            words = text.prose(str(outcome)) if outcome.error else badge("same", "runs")
            cells = [*("yes" if is_on else "no" for is_on in setting), words]
            rows.append(("bt-chosen" if setting == chosen else "", cells))
        return table([*(text.prose(each.label) for each in self.controls), "Outcome"], rows)

    def frame(self, state: State) -> str:
        setting = tuple(map(bool, state))
        outcome = self.outcomes[setting]
        error = outcome.error
        return "\n".join(
            [
                f'<p class="bt-status bt-verdict"><b>It {text.prose(str(outcome))}.</b></p>',
                self._table(setting),
                error_html(error.kind, error.message, error.site) if error else "",
                outcome.picture.figure() if outcome.picture else "",
            ]
        )

    def poster(self) -> str:
        return self._table(None)


def switchboard(
    function: Function, switches: Mapping[str, str], *, setup: Setup | None = None
) -> Switchboard:
    """Run `function` with every setting of some flags, given as keyword names and their labels.

    The widget's `outcomes` maps each tuple of booleans, in that order, to what happened.
    """
    if not 1 <= len(switches) <= MAX_SWITCHES:
        raise ValueError(f"A switchboard takes 1 to {MAX_SWITCHES} switches, not {len(switches)}.")
    outcomes = {}
    for setting in itertools.product((False, True), repeat=len(switches)):
        flags = dict(zip(switches, setting, strict=True))
        trial = run_trial(functools.partial(function, **flags), setup)
        outcomes[setting] = Outcome(trial.error, trial.iteration, picture_of(trial))
    return Switchboard(list(switches.values()), outcomes)
