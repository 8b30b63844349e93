"""The cell that repairs a running notebook: its button, its text to copy, and what to do next."""

from __future__ import annotations

import html
import json
from collections.abc import Sequence

from backward_twice.model.findings import SHOWN, Finding, Fix
from backward_twice.model.live import NextCell
from backward_twice.views import text
from backward_twice.views.display import Snippet

COLAB_CALLBACK = "backward_twice.choose"  # as in `choose.js`
NO_CELL = (
    "The objects that exist cannot take this edit, because it changes how they are built or an "
    "earlier training. Save your weights, make the edit, and run your cells again from there."
)
_COPY = (
    "getSelection().selectAllChildren(this.nextElementSibling);"
    "this.textContent=document.execCommand('copy')?'Copied':'Now press Ctrl+C'"
)


def _to_copy(cell: NextCell) -> str:
    code = "\n".join(map(text.escape, cell.text.expandtabs(4).split("\n")))
    return (
        '<details class="bt-cell"><summary>Show the cell, to copy it</summary>'
        f'<button type="button" onclick="{_COPY}">Copy the cell</button>'
        f'<pre class="bt-terminal" tabindex="0">{code}</pre></details>'
    )


def _command(name: str, **arguments: str) -> str:
    given = html.escape(json.dumps(arguments))
    return f'<span hidden data-commandlinker-command="{name}" data-commandlinker-args="{given}"></span>'


def button(number: int, fix: Fix) -> str:
    if fix.cell is None:
        return f"<p>{text.prose(NO_CELL)}</p>"
    script = html.escape(text.asset("choose.js"))
    return (
        f'<div><button type="button" class="bt-choose" value="{fix.cell.token}" onclick="{script}">'
        f"Use answer {number}</button>{_to_copy(fix.cell)}{_command('notebook:insert-cell-below')}"
        f"{_command('notebook:replace-selection', text=fix.cell.text)}</div>"
    )


def _better_by_hand(finding: Finding, answers: Sequence[Fix]) -> str:
    """What to do first, if each cell would stop some training that another fix keeps."""
    keeping = (each for each in finding.fixes[:SHOWN] if not each.check.stops_training)
    better = next(keeping, None)
    if better is None or not all(each.check.stops_training for each in answers if each.cell):
        return ""
    if better in answers:
        return f"Next, make the edit of answer {answers.index(better) + 1} yourself."
    return f"Next, make this change in your own code, and run {finding.cell} again. {better.text}"


def what_next(finding: Finding, answers: Sequence[Fix], *, has_buttons: bool) -> str:
    """The last sentence of a report in a notebook."""
    numbers = [number for number, each in enumerate(answers, 1) if each.cell]
    if finding.wants_recording:
        return f"Next, run `bt.fix()`. It turns recording on, and asks you to run {finding.cell} again."
    if not numbers:
        return f"Next, make the change in your own code, and run {finding.cell} again."
    typed = text.listing((f"`bt.fix({each})`" for each in numbers), 9).replace(" and ", " or ")
    if better := _better_by_hand(finding, answers):
        return f"{better} Run {typed} only if you want what its warning says."
    clicking = "click the button of your answer, or " * has_buttons
    by_hand = [str(number) for number, each in enumerate(answers, 1) if not each.cell]
    which = f"answer{'s' * (len(by_hand) > 1)} {text.listing(by_hand)}"
    others = f" For {which}, make the edit yourself." * bool(by_hand)
    return f"Next, {clicking}run {typed}. Then run the new cell that you get.{others}"


def notice(words: str, *, is_good: bool | None = None) -> Snippet:
    style = {True: "bt-notice bt-right", False: "bt-error", None: "bt-notice"}[is_good]
    body = f"<b>{text.prose(words)}</b>" if is_good is False else text.prose(words)
    return Snippet(text.wrap(words), text.styled(f'<div class="{style}">{body}</div>'))


def handed_over(cell: NextCell, place: str) -> Snippet:
    words = (
        f"Next, run the new cell {place}. If no cell has appeared, copy this one into a new cell."
    )
    shown = f'<div class="bt-report"><p>{text.prose(words)}</p>{_to_copy(cell)}</div>'
    code = "\n".join(map(text.printable, cell.text.split("\n")))
    return Snippet(f"{text.wrap(words)}\n\n{code}", text.styled(shown, "report"))
