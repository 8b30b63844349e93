"""What one run of a loop came to, in words and as a graph. Labs and workbenches share it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from backward_twice.analysis.gradients import NOT_TRAINED, ONLY_ZEROS, Match
from backward_twice.analysis.verdicts import Result, Waste
from backward_twice.model.lines import Source
from backward_twice.model.runs import Trial
from backward_twice.model.training import Link
from backward_twice.views import text, trains
from backward_twice.views.graph import figures
from backward_twice.views.graph.cards import Moment
from backward_twice.views.graph.rows import RowGraph

OTHER = "another gradient"


def style_of(result: Result) -> str:
    return "failed" if result.error else "wasteful" if result.waste else result.verdict


def label_of(result: Result, other: str = OTHER) -> str:
    """`other` names what a version that is meant to differ computes, such as "a truncated gradient"."""
    return {
        "same": "✓ right",
        "wasteful": "✓ right, but wasteful",
        "different": f"≠ {other}",
        "wrong": "✗ runs, and is wrong",
        "unknown": "? cannot tell",
        "failed": "raises an error",
    }[style_of(result)]


def badge(style: str, label: str) -> str:
    return f'<span class="bt-badge bt-{style}">{text.escape(label)}</span>'


def banner(style: str, headline: str, explanation: str) -> str:
    words = f"<b>{text.prose(headline)}</b> {text.prose(explanation)}".strip()
    return f'<p class="bt-status bt-verdict bt-{style}">{words}</p>'


def verdict_words(
    result: Result, reference: str, other: str = OTHER, links: Sequence[Link] = ()
) -> tuple[str, str]:
    """A headline, and the sentences that explain it. `reference` names it in a sentence."""
    if result.error:
        return "It raises an error.", ""
    if result.verdict == "unknown":
        return "It runs, but we cannot tell whether it is right.", f"The reason: {result.doubt}."
    if result.verdict == "same":
        compared = _what_was_compared(result, reference)
        if result.waste:
            return "Right, but wasteful.", f"{compared} {describe_waste(result, result.waste)}"
        return "Right.", compared
    reason = trains.first_change(links, reference) or _measured_difference(result, reference)
    if result.verdict == "different":
        return f"It runs, and computes {other}.", reason
    return "It runs, and is wrong.", reason


def _what_was_compared(result: Result, reference: str) -> str:
    matches = {name: each for name, each in result.matches.items() if not each.is_stray}
    if not any(each.updates for each in matches.values()):
        return f"It updates nothing. The gradients left at the end match those of {reference}."
    return f"It has the same gradients and the same updates as {reference}."


def describe_waste(result: Result, waste: Waste) -> str:
    rival = f"“{waste.rival}”"
    if waste.kind == "stray gradients":
        stray = (f"`{result.variable(n)}`" for n, each in result.matches.items() if each.is_stray)
        return f"It also computes gradients for {text.listing(stray, 2)}, which nothing uses."
    if waste.kind == "retaining":
        return f"It does not need to retain the graph: {rival} is right without that."
    if waste.kind == "memory":
        spent, needed = text.size(waste.spent), text.size(waste.needed)
        return f"Its memory peaks at {spent}, and {rival} needs only {needed}."
    what = "backward runs {:,} nodes" if waste.kind == "nodes" else "it calls a layer {:,} times"
    return (
        f"Over the whole run, {what.format(waste.spent)}, and {rival} needs only {waste.needed:,}."
    )


def _measured_difference(result: Result, reference: str) -> str:
    """What the comparison of the updates shows. It does not know how a gradient got lost."""
    matches = [(f"`{result.variable(n)}`", m) for n, m in result.matches.items() if not m.is_stray]
    if missing := [name for name, each in matches if each.detail == NOT_TRAINED]:
        return f"It does not train {text.listing(missing, 2)}, which {reference} trains."
    if zero := [name for name, each in matches if each.detail == ONLY_ZEROS]:
        return f"The gradient of {text.listing(zero, 2)} is zero, but not in {reference}."
    misses = [item for item in matches if item[1].status == "different"]
    name, match = min(misses, key=lambda item: (not item[1].updates, item[1].first_step))
    return f"{'The gradient of ' * bool(match.updates)}{name} differs from {reference}: {describe_match(match)}."


def describe_match(match: Match) -> str:
    if match.status == "same":
        size = f"within {match.difference:.0e}" if match.difference else "only rounding errors"
    elif match.status != "missing" and 0 < match.difference < math.inf:
        size = f"off by up to {match.difference:,.{0 if match.difference >= 0.01 else 2}%}"
    else:
        size = ""
    return ", ".join(filter(None, [size, match.detail])) or "not the same"


def graphs_of(trial: Trial, source: Source) -> str:
    """The graph that the failing backward found, or else the one that each backward line found."""
    failure = trial.error.failure if trial.error else None
    if failure and failure.graph.nodes:
        return _titled(
            "The graph when the failing backward starts", figures.failing_graph(failure, source)
        )
    if trial.error:
        return '<p class="bt-no-graph">No node raises this error, so there is no graph to show.</p>'
    parts = []
    for call, graph in trial.graphs:
        line = source.line_of(call.site)
        where = f" on line {line}" if line else ""
        title = f"The graph just before the backward{where}"
        title += ", when it runs for the second time" * (call.repetition == 2)
        parts.append(_titled(title, RowGraph(Moment(graph.by_id), source)))
    return "\n".join(parts)


def _titled(title: str, graph: RowGraph) -> str:
    return f'<p class="bt-heading">{title}</p>\n{graph.html()}'
