"""Predict first: a question before a reveal."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping

from backward_twice.views import text
from backward_twice.views.widgets.controls import UNANSWERED, Control, State
from backward_twice.views.widgets.widget import Widget

# After "Run All", the output that answers a question would stand right below it. In JupyterLab this
# hides that output, until a choice replaces the frame that holds the style, or the reader asks.
_NEXT_OUTPUT = (
    ".jp-Cell:has(.bt-waiting:not([open]))+.jp-CodeCell .jp-OutputArea,"
    ".jp-Cell:has(.bt-waiting:not([open]))+.jp-MarkdownCell+.jp-CodeCell .jp-OutputArea"
)
_WAITING = (
    f"<style>:is({_NEXT_OUTPUT})>*{{display:none}}"
    f":is({_NEXT_OUTPUT}):not(:empty)::before{{display:block;padding:8px 80px;font-style:italic;"
    'content:"Answer the question above to see this output."}</style>'
)


class Question(Widget):
    kind = "question"
    title = "Predict first"

    def __init__(self, question: str, options: Mapping[str, str], answer: str) -> None:
        self.question, self.options, self.answer = question, dict(options), answer
        self.controls = [Control("answer", question, list(options), UNANSWERED)]

    def __str__(self) -> str:
        return "\n".join([self.question, *(f"  - {option}" for option in self.options)])

    def frame(self, state: State) -> str:
        if state[0] == UNANSWERED:
            return '<p class="bt-remark">Choose an answer to see whether it holds, and why.</p>'
        option = list(self.options)[state[0]]
        style, word = ("bt-right", "Yes.") if option == self.answer else ("", "No.")
        reason = text.prose(self.options[option])
        return f'<div class="bt-notice bt-status {style}"><b>{word}</b> {reason}</div>'

    def poster(self) -> str:
        options = "".join(f"<li>{text.prose(option)}</li>" for option in self.options)
        return (
            f'<p class="bt-heading">{text.prose(self.question)}</p>'
            f'<ul class="bt-options">{options}</ul>{self._on_request("bt-reasons")}'
        )

    def _live_pieces(self, state: State) -> list[str]:
        (frame,) = super()._live_pieces(state)
        if state[0] == UNANSWERED:
            frame += f'<div class="bt">{_WAITING}{self._on_request("bt-waiting")}</div>'
        return [frame]

    def _on_request(self, style: str) -> str:
        items = "".join(
            f"<li>{text.prose(option)} <b>{'Yes' if option == self.answer else 'No'}.</b> "
            f"{text.prose(reason)}</li>"
            for option, reason in self.options.items()
        )
        return (
            f'<details class="{style}"><summary>Show the answer</summary><ul>{items}</ul></details>'
        )


def predict(question: str, options: Mapping[str, str], *, answer: str) -> Question:
    """Ask a question. `options` maps each answer to the reason why it is right or wrong."""
    if answer not in options:
        raise ValueError(f"The answer {answer!r} is not one of the options.")
    if len(options) < 2 or not all(options.values()):
        raise ValueError("A question needs two or more options, each with a reason.")
    return Question(question, options, answer)


def seal(options: Mapping[str, str], answer: str) -> str:
    """The options and the answer, in a form that cannot be read by accident."""
    return base64.b64encode(json.dumps([options, answer]).encode()).decode()


def ask(question: str, sealed: str) -> Question:
    """Ask a question whose answer is sealed, so that opening its cell gives nothing away.

    The chapters' sources call `predict`, and the notebooks that are derived from them call this.
    """
    options, answer = json.loads(base64.b64decode(sealed))
    return predict(question, options, answer=answer)
