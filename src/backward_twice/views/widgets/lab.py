"""The fix lab: versions of one loop side by side, judged by their gradients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from backward_twice.analysis.verdicts import Result
from backward_twice.model.lines import Source
from backward_twice.model.runs import Trial
from backward_twice.views import text
from backward_twice.views.graph.rows import LEGEND
from backward_twice.views.html.changes import changes_html
from backward_twice.views.html.errors import brief_error_html
from backward_twice.views.widgets import outcome
from backward_twice.views.widgets.controls import Control, State
from backward_twice.views.widgets.widget import Widget, table


@dataclass(frozen=True)
class Version:
    source: Source
    trial: Trial
    other: str = outcome.OTHER  # what it computes, if it is meant to differ


class Comparison(Widget, Mapping[str, Result]):
    """The widget that `compare` returns. It is also a mapping from each name to its `Result`."""

    kind = "lab"
    title = "Fix lab"
    sheets = ("rows", "widget")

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
            f"{name}: {self._label(name)} ({each.error or each.doubt or ', '.join(self._costs(name))})"
            for name, each in self.items()
        )
        return "\n".join(map(text.printable, lines))

    def _is_reference(self, name: str) -> bool:
        return name == self._reference and self[name].verdict == "same"

    def _label(self, name: str) -> str:
        return outcome.label_of(self[name], self._versions[name].other)

    def _costs(self, name: str) -> list[str]:
        """No time: at these sizes, equal work can differ by half from one run to the next."""
        result = self[name]
        if result.error:
            return ["–"] * 2
        nodes = (
            f"{'over ' if self._versions[name].trial.hit_limit else ''}{result.nodes_run:,} nodes"
        )
        return [each.replace(" ", "\xa0") for each in (text.size(result.peak_bytes), nodes)]

    def header(self) -> str:
        rows = []
        for name, result in self.items():
            mark = outcome.badge(outcome.style_of(result), self._label(name))
            if self._is_reference(name):
                mark = outcome.badge("same", "✓ the reference")
            rows.append(("", [text.prose(name), mark, *self._costs(name)]))
        return table(["Version", "Verdict", "Peak memory", "Backward ran"], rows)

    def frame(self, state: State) -> str:
        name, first = list(self)[state[0]], next(iter(self))
        result, version = self[name], self._versions[name]
        failing_line = version.source.line_of(result.error.site) if result.error else None
        has_table = result.matches and name != self._reference
        return "\n".join(
            [
                self._banner(name),
                brief_error_html(result.error) if result.error else "",
                '<div class="bt-pair"><div>',
                changes_html(version.source, self._versions[first].source, first, failing_line),
                _parameters(result) if has_table else "",
                "</div><div>",
                outcome.graphs_of(version.trial, version.source),
                "</div></div>",
                LEGEND,
            ]
        )

    def _banner(self, name: str) -> str:
        result = self[name]
        if self._is_reference(name):
            cost = outcome.describe_waste(result, result.waste) if result.waste else ""
            said = f"The other versions are measured against its gradients. {cost}"
            return outcome.banner("same", "This is the reference.", said)
        words = outcome.verdict_words(result, f"“{self._reference}”", self._versions[name].other)
        return outcome.banner(outcome.style_of(result), *words)


def _parameters(result: Result) -> str:
    rows = []
    for name, match in sorted(result.matches.items(), key=lambda item: item[1].status == "same"):
        style = (
            outcome.style_of(result) if match.status in ("different", "missing") else match.status
        )
        mark = outcome.badge(style, "not used" if match.is_stray else match.status)
        rows.append(
            (
                "",
                [
                    f"<code>{text.escape(result.variable(name))}</code>",
                    mark,
                    outcome.describe_match(match),
                ],
            )
        )
    head = ["Parameter", "Gradient", "Against the reference"]
    return (
        f"<details><summary>The gradient of each parameter</summary>{table(head, rows)}</details>"
    )
