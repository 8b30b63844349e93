"""A finding's question and its answers, as text and as HTML."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from backward_twice.model.edits import FileChange, opcodes
from backward_twice.model.findings import SHOWN, Finding, Fix
from backward_twice.views import next_cell, text
from backward_twice.views.html.listing import row_attributes

MAX_CODE = 200


def diff_of(change: FileChange) -> Iterator[str]:
    """The changed lines under their place, with the line above them if nothing is taken out."""
    old, new = (each.split("\n") for each in (change.before, change.after))
    rows: list[tuple[str, str]] = []
    for tag, start, stop, first, last in opcodes(old, new):
        if tag != "equal":
            context = [
                (" ", each)
                for each in old[max(start - 1, 0) : start]
                if tag == "insert" and each.strip()
            ]
            rows += [("@", f"{change.label}, line {start + 1 - len(context)}:"), *context]
            rows += [
                *(("-", each) for each in old[start:stop]),
                *(("+", each) for each in new[first:last]),
            ]
    code = [line for sign, line in rows if sign != "@" and line.strip()]
    margin = min((len(line) - len(line.lstrip(" \t")) for line in code), default=0)
    for sign, line in rows:
        shown = text.printable(line if sign == "@" else line[margin:].expandtabs(4))
        yield shown if sign == "@" else f"{sign} {text.shorten(shown, MAX_CODE)}"


def _parts(fix: Fix, *, is_verbose: bool) -> tuple[str, list[str], str]:
    """What stands above the diff, the diff, and what stands below. Any harm comes first."""
    check, diff = fix.check, [line for each in fix.changes for line in diff_of(each)]
    if check.outcome == "rejected":
        return f"Rejected: {fix.text} {fix.sequel}".strip(), diff, " ".join(check.found)
    warning = ["Warning:", *check.harm] if check.harm else []
    details = [*fix.trains, *check.found] if is_verbose else []
    above = " ".join(filter(None, [fix.answer, *warning, fix.text, fix.cost, fix.sequel]))
    return above, diff, " ".join(details)


def _listed(finding: Finding, *, is_verbose: bool) -> Iterator[tuple[str, Fix]]:
    """Each fix with its label. A number is one that `--choose` takes."""
    numbers = itertools.count(1)
    is_checked = any(each.check.outcome != "not_run" for each in finding.fixes)
    usable = [
        each
        for each in finding.fixes
        if each.check.outcome == "passed" or ((each.changes or each.cell) and not is_checked)
    ]
    # As in the checks, a third place is not given to a patch that stops some training.
    usable = [
        each
        for n, each in enumerate(usable)
        if n < SHOWN - 1 or is_checked or is_verbose or not each.check.stops_training
    ]
    in_words = [each for each in finding.fixes[:SHOWN] if not each.changes]
    for fix in finding.fixes:
        label = f"{next(numbers)}." if fix in usable else "-"
        if is_verbose or fix in usable[:SHOWN] or fix in in_words or not usable:
            yield label, fix


def numbered(finding: Finding) -> list[Fix]:
    return [fix for label, fix in _listed(finding, is_verbose=False) if label != "-"]


def as_text(finding: Finding, *, is_verbose: bool = False) -> list[str]:
    lines = (
        [text.wrap(f"As it is written: {' '.join(finding.trains)}"), ""]
        if is_verbose and finding.trains
        else []
    )
    lines += [text.wrap(finding.question), ""] if finding.question else []
    for label, fix in _listed(finding, is_verbose=is_verbose):
        above, diff, below = _parts(fix, is_verbose=is_verbose)
        lines.append(text.wrap(above, f"  {label}".ljust(5), "     "))
        lines += [f"       {line}".rstrip() for line in diff]
        below += next_cell.NO_CELL * bool(finding.cell and label != "-" and not fix.cell)
        lines += [text.wrap(below, "     ", "     ")] if below else []
    return [*lines, ""] if lines else []


def diff_as_html(diff: list[str]) -> str:
    styles = {"+": "added", "-": "removed", " ": ""}
    rows = "".join(
        f"<div{row_attributes(styles[line[0]])}><span>{line[0]}</span><code>{text.escape(line[2:])}</code></div>"
        if line[:2] in ("+ ", "- ", "  ")
        else f'<div class="bt-file">{text.escape(line)}</div>'
        for line in diff
    )
    return f'<div class="bt-source">{rows}</div>'


def _item(label: str, fix: Fix, *, is_verbose: bool, has_button: bool = False) -> str:
    above, diff, below = _parts(fix, is_verbose=is_verbose)
    middle = diff_as_html(diff) if diff else " "
    number = 'style="list-style-type:disc"' if label == "-" else f'value="{label[:-1]}"'
    button = next_cell.button(int(label[:-1]), fix) if has_button and label != "-" else ""
    return f"<li {number}>{text.prose(above)}{middle}{text.prose(below)}{button}</li>"


def as_html(finding: Finding, *, has_buttons: bool) -> str:
    shown = list(_listed(finding, is_verbose=False))
    if not shown:
        return ""
    heading = finding.question or ("The fixes" if shown[1:] else "The fix")
    items = "".join(_item(*each, is_verbose=False, has_button=has_buttons) for each in shown)
    details = [f"<p><b>As it is written:</b> {text.prose(' '.join(finding.trains))}</p>"] * bool(
        finding.trains
    )
    for label, fix in shown:
        if said := " ".join([*fix.trains, *fix.check.found]):
            details.append(
                f"<p><b>{'In words' if label == '-' else f'With fix {label[:-1]}'}:</b> {text.prose(said)}</p>"
            )
    others = [each for each in _listed(finding, is_verbose=True) if each not in shown]
    details += [f"<ol>{''.join(_item(*each, is_verbose=True) for each in others)}</ol>"] * bool(
        others
    )
    more = f"<details><summary>What trains what{', and other edits' * bool(others)}</summary>{''.join(details)}</details>"
    return f'<p class="bt-heading">{text.prose(heading)}</p><ol>{items}</ol>{more * bool(details)}'
