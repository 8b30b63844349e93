"""The figure "What trains what": losses on the left, parts on the right, and links between them.

It is a table in which words carry the meaning, since an untrusted notebook drops styles and SVG.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from backward_twice.analysis.wording import joined
from backward_twice.model.training import Fate, Link
from backward_twice.views import text

TITLE = "What trains what"
NO_LOSS = "no loss"
_WORDS: dict[Fate, str] = {
    "trains": "trains",
    "read": "a gradient that your code reads",
    "unused": "a gradient that nothing uses",
    "zero": "a gradient of zero",
    "failed": "backward fails on the way",
    "none": "no gradient",
}
_CHANGES = {"cut": "In the reference: trains", "added": "In the reference: does not train"}


def _words(link: Link) -> str:
    return f"{_WORDS[link.delivery.fate]} {joined(link.delivery.users)}".strip()


def first_change(links: Sequence[Link], reference: str) -> str:
    """A sentence on the first link that differs from the reference, if there is one."""
    link = next((each for each in links if each.change), None)
    if link is None:
        return ""
    loss = link.loss[:1].upper() + link.loss[1:]
    if link.change == "added":
        return f"{loss} trains {link.part}, which it does not in {reference}."
    if not link.loss:
        return f"No gradient reaches {link.part}, which {reference} trains."
    if link.delivery.fate == "none":
        return f"{loss} gives {link.part} no gradient. In {reference}, it gives one."
    if link.delivery.fate == "read":
        return (
            f"The code reads the gradient of {link.part}, but never goes on with an update of it."
        )
    return f"{loss} gives {link.part} {_WORDS[link.delivery.fate]}, but {reference} trains it."


def _row(link: Link, head: str) -> str:
    change = f"<br><b>{_CHANGES[link.change]}</b>" if link.change else ""
    words = f'<span class="bt-wire">{text.prose(_words(link))}</span>{change}'
    return (
        f'<tr class="bt-fate-{link.delivery.fate}{" bt-differs" * bool(link.change)}">{head}'
        f'<td class="bt-link">{words}</td><td class="bt-end">{_box(link.part)}</td></tr>'
    )


def _box(words: str) -> str:
    return f"<span>{text.prose(words).replace('.', '<wbr>.')}</span>"


def figure(links: Sequence[Link]) -> str:
    rows = []
    for loss, group in itertools.groupby(links, key=lambda link: link.loss):
        first, *others = group
        name = _box(loss) if loss else NO_LOSS
        head = f'<th scope="row" rowspan="{1 + len(others)}" class="bt-end">{name}</th>'
        rows += [_row(first, head), *(_row(each, "") for each in others)]
    opening = f'<table class="bt-trains"><caption>{TITLE}</caption><tbody>'
    return "\n".join([opening, *rows, "</tbody></table>"]) if rows else ""


def as_html(links: Sequence[Link], notes: Sequence[str]) -> str:
    remarks = "".join(f'<p class="bt-remark">{text.prose(each)}</p>' for each in notes)
    return text.styled(figure(links) + remarks, "trains")


def as_text(links: Sequence[Link], notes: Sequence[str]) -> str:
    lines, width = [TITLE], max((text.columns(_words(each)) for each in links), default=0)
    for loss, group in itertools.groupby(links, key=lambda link: link.loss):
        lines.append(f"  {loss or NO_LOSS}")
        for link in group:
            words, fate = _words(link), link.delivery.fate
            wire = "=" if fate == "trains" else "-"
            tip = "x" if fate in ("none", "failed") else ">"
            rest = wire * (2 + width - text.columns(words))
            lines.append(f"    {wire * 2} {words} {rest}{tip} {link.part}")
    return "\n".join([*map(text.printable, lines), *map(text.wrap, notes)])
