"""What a finding says about an installed package, and a report for that package's authors."""

from __future__ import annotations

import re
from collections.abc import Sequence

from backward_twice.model.edits import FileChange
from backward_twice.model.evidence import IN_PLACE, SECOND_TIME
from backward_twice.model.findings import Finding, Fix
from backward_twice.views import text
from backward_twice.views.html.page import versions

HOW_TO_SEND = (
    "This edit has not been run, and nothing is ever written into the package. To tell its authors, "
    'save a report with `--markdown report.md`, or with `bt.explain().save("report.md")`.'
)


def where(finding: Finding) -> list[str]:
    if (package := finding.package) is None:
        return []
    what = f"keeps it as `{package.attribute}`" if package.attribute else "computes with it"
    place = f"line {package.line.line} of {package.line.label}"
    return [f"The installed package {package.title} {what}, on {place}."]


def fix_for_its_authors(finding: Finding) -> Fix | None:
    return next((each for each in finding.fixes[:1] if each.upstream), None)


def _fenced(kind: str, lines: Sequence[str]) -> str:
    body = "\n".join(map(text.printable, lines))
    fence = "`" * max([3, *(len(each) + 1 for each in re.findall("`+", body))])
    return f"{fence}{kind}\n{body}\n{fence}"


def _diff(change: FileChange) -> list[str]:
    return [f"--- a/{change.label}", f"+++ b/{change.label}", *change.hunks()]


def markdown(findings: Sequence[Finding]) -> str:
    """It quotes only the package. The user's lines, names, paths and values stay out."""
    finding = next((each for each in findings if each.package), None)
    if finding is None or (package := finding.package) is None:
        return "No installed package was found to hold the old graph, so there is nothing to send."
    message = SECOND_TIME if finding.kind == "second_backward" else IN_PLACE
    subject = f"`{package.attribute}`" if package.attribute else "A tensor"
    marks = [each for each in finding.marks.values() if each.place.file in package.files]
    places = {package.line: "the package has it here"} | {n.place: n.note for n in marks}
    lines = [f"{n.label}:{n.line}: {n.source.strip()}  # {note}" for n, note in places.items()]
    parts = [
        f'# {package.name}: "{message}"',
        f"{subject} keeps a graph that one backward call has used, and a later call needs it again.",
        _fenced("text", lines),
    ]
    if fix := fix_for_its_authors(finding):
        parts += [
            "## A possible edit",
            f"It was worked out from one recorded run, and has not been run. {fix.effect}",
            _fenced("diff", [line for each in fix.upstream for line in _diff(each)]),
        ]
    return "\n\n".join([*parts, "## Versions", f"{package.title}, {versions()}"])
