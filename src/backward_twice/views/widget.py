"""One mechanism for every widget: controls that choose a frame of HTML.

With a kernel the controls are ipywidgets. Without one, a few lines of script switch between
frames that were computed in advance. Printed, or with scripts off, a poster stands in.
"""

from __future__ import annotations

import importlib.util
import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from backward_twice.views import text
from backward_twice.views.display import Shown, in_notebook
from backward_twice.views.layout import MissingToolError

# Set by the book's build, whose pages would otherwise store every frame a second time.
STATIC_VARIABLE = "BACKWARD_TWICE_STATIC"
VIEW_TYPE = "application/vnd.jupyter.widget-view+json"
UNANSWERED = -1
State = tuple[int, ...]


@dataclass(frozen=True)
class Control:
    kind: Literal["choice", "answer", "switch", "steps"]
    label: str
    options: Sequence[str] = ("off", "on")
    initial: int = 0


def can_be_live() -> bool:
    is_wanted = in_notebook() and not os.environ.get(STATIC_VARIABLE)
    return is_wanted and importlib.util.find_spec("ipywidgets") is not None


def table(head: Sequence[str], rows: Sequence[tuple[str, Sequence[str]]]) -> str:
    """Each row is a style and its cells, as HTML. The first cell heads the row."""
    lines = ["".join(f'<th scope="col">{cell}</th>' for cell in head) + "</tr></thead><tbody>"]
    for style, (first, *others) in rows:
        cells = "".join(f"<td>{cell}</td>" for cell in others)
        lines.append(f'<tr class="{style}"><th scope="row">{first}</th>{cells}</tr>')
    opening = (
        '<div class="bt-scroll" tabindex="0" role="group" aria-label="Table"><table><thead><tr>'
    )
    return opening + "\n".join(lines) + "\n</tbody></table></div>"


class Widget(Shown):
    kind = ""  # names it in the markup
    title = ""
    sheets: tuple[str, ...] = ("widget",)
    controls: Sequence[Control] = ()

    def header(self) -> str:
        """What stands above the controls."""
        return ""

    def frame(self, state: State) -> str:
        raise NotImplementedError

    def poster(self) -> str:
        return self.frame(self.initial)

    @property
    def initial(self) -> State:
        return tuple(control.initial for control in self.controls)

    def _top(self) -> str:
        return f'<p class="bt-kind">{text.escape(self.title)}</p>{self.header()}'

    def _repr_html_(self) -> str:
        try:
            frames, poster = self._packed_frames(), self.poster()
        except MissingToolError as error:
            plain = text.escape_lines(str(self))
            return text.styled(f'<p>{text.prose(str(error))}</p><p class="bt-message">{plain}</p>')
        inputs = "".join(_static_control(n, control) for n, control in enumerate(self.controls))
        return text.styled(
            f'<div class="bt-widget" data-kind="{self.kind}">{self._top()}'
            f'<form class="bt-controls" autocomplete="off">{inputs}</form>'
            f'<div class="bt-frame"></div><div class="bt-poster">{poster}</div>'
            f'<script type="application/json">{frames}</script></div>'
            f"<script>{text.asset('widget.js')}</script>",
            *self.sheets,
        )

    def _packed_frames(self) -> str:
        """Frames as lists of line numbers, so that what they share is stored once."""
        lines: dict[str, int] = {}
        states = {self.initial, *itertools.product(*(range(len(c.options)) for c in self.controls))}
        frames = {
            ",".join(map(str, state)): [
                lines.setdefault(line, len(lines)) for line in self.frame(state).split("\n")
            ]
            for state in sorted(states)
        }
        packed = json.dumps([list(lines), frames], separators=(",", ":"), ensure_ascii=False)
        return packed.replace("</", "<\\/").replace("<!", "\\u003c!")

    def live(self) -> Any:
        """This widget as an ipywidgets box."""
        from backward_twice.views.live import live_box

        top = text.styled(self._top(), *self.sheets)
        return live_box(self.kind, top, self.controls, self._live_frame)

    def _live_frame(self, state: State) -> str:
        try:
            return f'<div class="bt bt-frame">{self.frame(state)}</div>'
        except MissingToolError as error:
            return text.prose(str(error))

    def _bundle(self) -> dict[str, Any]:
        bundle = super()._bundle()
        if can_be_live():
            view = {"model_id": self.live().model_id, "version_major": 2, "version_minor": 0}
            bundle[VIEW_TYPE] = view
        return bundle


def _static_control(number: int, control: Control) -> str:
    # JupyterLab swallows the arrow keys of an input without this attribute.
    name, label = f'name="{number}" data-lm-suppress-shortcuts', text.prose(control.label)
    if control.kind == "steps":
        return (
            '<div class="bt-steps"><button type="button" data-by="-1">Back</button>'
            '<button type="button" data-by="1">Next</button>'
            f'<input type="range" {name} aria-label="{text.escape(control.label)}" min="0"'
            f' max="{len(control.options) - 1}" value="{control.initial}"></div>'
        )
    if control.kind == "switch":
        checked = " checked" if control.initial else ""
        return f'<label><input type="checkbox" {name}{checked}><span>{label}</span></label>'
    options = "".join(
        f'<label><input type="radio" {name} value="{index}"'
        f"{' checked' if index == control.initial else ''}><span>{text.prose(option)}</span></label>"
        for index, option in enumerate(control.options)
    )
    return f'<fieldset class="bt-{control.kind}"><legend>{label}</legend>{options}</fieldset>'
