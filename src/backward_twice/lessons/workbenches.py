"""The workbench: one loop with switches in its code, and what each combination really does."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from backward_twice.adapters.api.judging import judge
from backward_twice.analysis.verdicts import Result
from backward_twice.capture.runs.bookkeeper import ledger_of
from backward_twice.capture.runs.running import Function, Setup
from backward_twice.capture.runs.setup_leaves import starting_alike
from backward_twice.lessons.switched_code import Edits, SwitchedCode
from backward_twice.model.lines import Source
from backward_twice.model.runs import Trial
from backward_twice.model.training import Link
from backward_twice.repair.links import links_of
from backward_twice.views import text, trains
from backward_twice.views.graph.rows import LEGEND
from backward_twice.views.html.errors import brief_error_html
from backward_twice.views.html.listing import code_row, listing, without_verdict
from backward_twice.views.widgets import outcome
from backward_twice.views.widgets.controls import PIECE_BREAK, Control, State
from backward_twice.views.widgets.widget import Widget, table

MAX_SWITCHES = 4
REFERENCE = "the reference"
Setting = tuple[bool, ...]


@dataclass(frozen=True)
class Combination:
    name: str
    source: Source
    trial: Trial
    result: Result
    other: str
    links: list[Link]  # none if it raises


class Workbench(Widget):
    """`bench["one label", "another"]` is the `Result` with those switches on, and `bench[()]` with none."""

    kind = "workbench"
    title = "Workbench: tick a box to edit the loop"
    sheets = ("rows", "widget", "trains")
    has_controls_in_code = True

    def __init__(
        self,
        code: SwitchedCode,
        labels: list[str],
        combinations: dict[Setting, Combination],
        reference_is: str,
    ) -> None:
        self._code, self._labels, self._reference_is = code, labels, reference_is
        self._combinations = combinations
        self._order = sorted(range(len(labels)), key=code.place_of)  # as they stand in the code
        self.controls = []
        for switch in self._order:
            line = code.rows[code.place_of(switch)].text
            depth = len(line) - len(line.lstrip())
            self.controls.append(Control("switch", labels[switch], depth=depth))

    def __getitem__(self, labels: str | tuple[str, ...]) -> Result:
        chosen = {labels} if isinstance(labels, str) else set(labels)
        if unknown := chosen.difference(self._labels):
            raise KeyError(f"There is no switch {min(unknown)!r}. There are: {self._labels}.")
        return self._combinations[tuple(each in chosen for each in self._labels)].result

    def __str__(self) -> str:
        lines = (
            f"{each.name}: {outcome.label_of(each.result, each.other)}"
            for each in self._combinations.values()
        )
        return "\n".join(map(text.printable, lines))

    def _setting(self, state: State) -> Setting:
        return tuple(bool(state[self._order.index(n)]) for n in range(len(state)))

    def _code_pieces(self, setting: Setting) -> list[str]:
        """The code, cut where each switch stands."""
        shown = self._combinations[setting]
        failing = shown.source.line_of(shown.result.error.site) if shown.result.error else None
        numbers, rows = itertools.count(1), []
        for row in self._code.rows:
            line = row.under(setting)
            if line is None:
                rows.append(code_row("−", row.text, "removed") if row.added_by is None else "")
                continue
            number, is_edited = next(numbers), row.added_by is not None or line != row.text
            style = "fails" if number == failing else "added" * is_edited
            rows.append(code_row(f"{'+' * is_edited}{number}", without_verdict(line), style))
        cuts = [0, *map(self._code.place_of, self._order), len(rows)]
        pieces = (list(filter(None, rows[a:b])) for a, b in itertools.pairwise(cuts))
        return [listing(each) if each else "" for each in pieces]

    def _outcome(self, shown: Combination) -> str:
        result = shown.result
        headline, explanation = outcome.verdict_words(result, REFERENCE, shown.other, shown.links)
        if result.error and (line := shown.source.line_of(result.error.site)):
            failure = result.error.failure
            turn = failure.call.repetition if failure else 1
            headline = f"Line {line} raises an error{f' in iteration {turn}' * (turn > 2)}."
        banner = outcome.banner(outcome.style_of(result), headline, explanation)
        graphs = outcome.graphs_of(shown.trial, shown.source)
        if result.error:
            return "\n".join([banner, brief_error_html(result.error), graphs])
        folded = f"<details><summary>The graph of each backward</summary>\n{graphs}\n</details>"
        return "\n".join([banner, trains.figure(shown.links), folded])

    def frame(self, state: State) -> str:
        setting = self._setting(state)
        pieces = [*self._code_pieces(setting), self._outcome(self._combinations[setting])]
        return f"\n{PIECE_BREAK}\n".join(pieces)

    def footer(self) -> str:
        said = f"PyTorch has run every combination. The reference is {self._reference_is}."
        return f'{LEGEND}<p class="bt-remark">{text.prose(said)}</p>'

    def poster(self) -> str:
        """The loop as it is, and what each switch does alone."""
        rows = [
            ("", [text.prose(each.name), _badge(each)])
            for setting, each in self._combinations.items()
            if sum(setting) <= 1 or each.result.verdict == "same"
        ]
        code = "".join(self._code_pieces((False,) * len(self._labels)))
        return code + table(["Edit", "Outcome"], rows)


def _badge(shown: Combination) -> str:
    return outcome.badge(
        outcome.style_of(shown.result), outcome.label_of(shown.result, shown.other)
    )


def workbench(
    function: Function,
    switches: Mapping[str, Edits],
    *,
    setup: Setup,
    reference: Function,
    reference_is: str,
    other_objective: Mapping[str, str] | None = None,
) -> Workbench:
    """Show the body of `function` with switches in it, and run and judge every combination.

    `switches` maps each label to its edits, as `{old text: new text}`. The old text must be in the
    body once. The new text may have several lines, or be empty to remove a line.

    `setup` is as in `compare`, and `reference_is` ends the sentence "The reference is ...".
    `other_objective` maps a switch that is meant to change the gradient to what it then computes,
    such as "a truncated gradient".
    """
    labels, others = list(switches), other_objective or {}
    if not 1 <= len(labels) <= MAX_SWITCHES or not all(switches.values()):
        raise ValueError(f"A workbench takes 1 to {MAX_SWITCHES} switches, each with an edit.")
    if unknown := set(others).difference(labels):
        raise ValueError(f"{min(unknown)!r} is not one of the switches.")
    code = SwitchedCode(function, list(switches.values()))
    settings = sorted(itertools.product((True, False), repeat=len(labels)), key=sum)
    names = {each: " + ".join(itertools.compress(labels, each)) or "No edit" for each in settings}
    compiled = {each: code.compiled(each) for each in settings}
    meant = {
        names[each]: others[label]
        for each in settings
        for label in itertools.compress(labels, each)
        if label in others
    }
    functions = {names[each]: run for each, (run, _) in compiled.items()} | {REFERENCE: reference}
    setup = starting_alike(setup)
    judged = judge(functions, setup, REFERENCE, meant)
    wanted = ledger_of(reference, setup)
    combinations = {}
    for setting, name in names.items():
        run, other = judged[name], meant.get(name, outcome.OTHER)
        edited, source = compiled[setting]
        # A right loop may take another way than the reference, and then no link is a mistake.
        against = wanted if run.result.verdict in ("wrong", "different") else None
        links = [] if run.result.error else links_of(ledger_of(edited, setup), against)
        combinations[setting] = Combination(name, source, run.trial, run.result, other, links)
    return Workbench(code, labels, combinations, reference_is)
