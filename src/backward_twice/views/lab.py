"""The fix lab: versions of one loop side by side, judged by their gradients."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from backward_twice.analysis.gradients import Match
from backward_twice.analysis.verdicts import Result
from backward_twice.views import text
from backward_twice.views.errors import error_html
from backward_twice.views.picture import Picture
from backward_twice.views.widget import Control, State, Widget, table

MAX_PARAMETERS = 8
LABELS = {
    "same": "✓ right",
    "wrong": "✗ runs, and is wrong",
    "different": "≠ another objective",
    "error": "raises",
}


@dataclass(frozen=True)
class Version:
    source: str
    picture: Picture | None
    was_cut: bool


def _style(result: Result) -> str:
    return "failed" if result.error else result.verdict


def badge(style: str, label: str) -> str:
    return f'<span class="bt-badge bt-{style}">{label}</span>'


def describe_match(match: Match) -> str:
    if match.status == "same":
        return f"within {match.difference:.0e}" if match.difference else "to rounding"
    is_measured = match.status == "different" and math.isfinite(match.difference)
    share = f"{match.difference:,.0%}" if match.difference >= 0.01 else f"{match.difference:.2%}"
    return ", ".join(filter(None, [f"off by up to {share}" if is_measured else "", match.detail]))


class Comparison(Widget, Mapping[str, Result]):
    """The widget that `compare` returns. It is also a mapping from each name to its `Result`."""

    kind = "lab"
    title = "Fix lab"
    sheets = ("graph", "widget")

    def __init__(
        self, results: dict[str, Result], versions: dict[str, Version], reference: str
    ) -> None:
        self._results, self._versions, self._reference = results, versions, reference
        verdicts = [result.verdict for result in results.values()]
        initial = verdicts.index("wrong") if "wrong" in verdicts else len(verdicts) - 1
        self.controls = [Control("choice", "Look at one version", list(results), initial)]

    def __getitem__(self, name: str) -> Result:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __str__(self) -> str:
        lines = (
            f"{name}: {LABELS[result.verdict]} ({result.error or ', '.join(self._costs(name))})"
            for name, result in self.items()
        )
        return "\n".join(map(text.printable, lines))

    def _costs(self, name: str) -> list[str]:
        result = self[name]
        if result.seconds is None:
            return ["–"] * 3
        nodes = f"{'over ' if self._versions[name].was_cut else ''}{result.nodes_run:,} nodes"
        milliseconds = 1000 * result.seconds
        time = f"{milliseconds:,.{0 if milliseconds >= 10 else 1}f} ms"
        return [each.replace(" ", "\xa0") for each in (text.size(result.peak_bytes), nodes, time)]

    def header(self) -> str:
        rows = []
        for name, result in self.items():
            label = "✓ reference" if name == self._reference else LABELS[result.verdict]
            rows.append(("", [text.prose(name), badge(_style(result), label), *self._costs(name)]))
        return table(["Version", "Gradients", "Peak tensor memory", "Backward ran", "Time"], rows)

    def frame(self, state: State) -> str:
        name = list(self)[state[0]]
        result, picture = self[name], self._versions[name].picture
        error = result.error
        style = _style(result)
        outcome = (
            error_html(error.kind, error.message, error.site) if error else _parameters(result)
        )
        return "\n".join(
            [
                f'<p class="bt-status bt-verdict bt-{style}">{self._verdict(name)}</p>',
                self._diff(name),
                outcome if name != self._reference else "",
                picture.figure() if picture else "",
            ]
        )

    def _verdict(self, name: str) -> str:
        result, reference = self[name], f"“{text.escape(self._reference)}”"
        if name == self._reference:
            return "<b>The reference.</b> The other versions are measured against its gradients."
        if result.error:
            return "<b>It raises.</b>"
        if result.verdict == "same":
            return f"<b>Right.</b> Every gradient matches {reference}, at every step."
        misses = sum(match.status != "same" for match in result.matches.values())
        share = f"{misses} of {text.count(len(result.matches), 'gradient')}"
        if result.verdict == "different":
            return f"<b>Runs, with another objective.</b> It differs from {reference} in {share}."
        return f"<b>Runs, and is wrong.</b> No error, but it differs from {reference} in {share}."

    def _diff(self, name: str) -> str:
        first = next(iter(self))
        old, new = (self._versions[each].source for each in (first, name))
        if not new:
            return '<p class="bt-remark">Python has not kept the source of this function.</p>'
        # Every version has a name of its own, which is no part of the fix.
        if own_name := re.search(r"^def \w+", new, re.MULTILINE):
            old = re.sub(r"^def \w+", own_name[0], old, count=1, flags=re.MULTILINE)
        styles = {"+": ' class="bt-added"', "-": ' class="bt-removed"', " ": ""}
        before, after = (old or new).split("\n"), new.split("\n")
        changes = list(difflib.unified_diff(before, after, n=len(before) + len(after)))[3:]
        rows = [
            f"<div{styles[line[0]]}><span>{line[0].replace('-', '−')}</span>"
            f"<code>{text.escape(line[1:])}</code></div>"
            for line in changes or [f" {line}" for line in after]
        ]
        against = f"Changes against “{text.escape(first)}”" if changes else "The code"
        return (
            f'<div class="bt-source"><div class="bt-file">{against}</div>\n'
            + "\n".join(rows)
            + "\n</div><br>"
        )


def _parameters(result: Result) -> str:
    ranked = sorted(result.matches.items(), key=lambda item: item[1].status == "same")
    mismatch = "different" if result.verdict == "different" else "wrong"
    rows = [
        (
            "",
            [
                f"<code>{text.escape(name)}</code>",
                badge("same" if match.status == "same" else mismatch, match.status),
                describe_match(match),
            ],
        )
        for name, match in ranked
    ]
    head = ["Parameter", "Gradient", "Against the reference"]
    if len(rows) <= MAX_PARAMETERS:
        return table(head, rows)
    rest = f"<details><summary>{len(rows) - MAX_PARAMETERS} more</summary>"
    return (
        f"{table(head, rows[:MAX_PARAMETERS])}{rest}{table(head, rows[MAX_PARAMETERS:])}</details>"
    )
