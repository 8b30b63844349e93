"""A version's code, with its changes against another version marked."""

from __future__ import annotations

import difflib
import itertools

from backward_twice.model.lines import Source
from backward_twice.views.html.listing import NO_SOURCE, code_row, heading_row, listing, shown_lines

MIN_LIKENESS = 0.5  # below this, two functions are two programs, and a diff would mislead


def changes_html(new: Source, old: Source, old_name: str, failing_line: int | None) -> str:
    if not new.lines:
        return NO_SOURCE
    rows = _rows(new, old, failing_line)
    for keyword, helper in new.helpers.items():
        earlier = old.helpers.get(keyword, helper)
        rows += [
            heading_row(f"`{keyword}` is this function"),
            *_rows(helper, earlier, is_helper=True),
        ]
    has_changes = any('class="bt-added"' in row or 'class="bt-removed"' in row for row in rows)
    heading = f"The code, with its changes against “{old_name}”" if has_changes else "The code"
    called = [heading_row(f"It is called with `{new.arguments}`")] if new.arguments else []
    return listing([heading_row(heading), *called, *rows])


def _body_start(source: Source) -> int:
    """Every version has a name of its own, which is no part of the fix."""
    ends = (n for n, line in enumerate(source.lines, 1) if line.partition("  #")[0].endswith(":"))
    return next(ends, 0)


def _rows(
    new: Source, old: Source, failing_line: int | None = None, *, is_helper: bool = False
) -> list[str]:
    start = _body_start(new)
    before, after = old.lines[_body_start(old) :], new.lines[start:]
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
    old_words, new_words = (" ".join(lines).split() for lines in (before, after))
    if not is_helper and difflib.SequenceMatcher(None, old_words, new_words).ratio() < MIN_LIKENESS:
        matcher.set_seq1(after)
    numbers = itertools.count(new.first)

    def row(line: str, style: str = "") -> str:
        number = next(numbers)
        label = f"{'+' * (style == 'added')}{'' if is_helper else number}"
        return code_row(label, line, "fails" if number == failing_line else style)

    rows = [row(line) for line in shown_lines(new)[:start]]
    for tag, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        if tag != "equal":
            rows += [code_row("−", line, "removed") for line in before[old_start:old_stop]]
        rows += [row(line, "" if tag == "equal" else "added") for line in after[new_start:new_stop]]
    return rows
