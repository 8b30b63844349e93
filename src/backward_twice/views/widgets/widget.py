"""One mechanism for every widget: controls that choose a frame of HTML.

With a kernel the controls are ipywidgets. Without one, a few lines of script switch between
frames that were computed in advance. Printed, or with scripts off, a poster stands in.
"""

from __future__ import annotations

import importlib.util
import itertools
import json
import uuid
from collections.abc import Sequence
from typing import Any

from backward_twice.views import text
from backward_twice.views.display import Shown, in_notebook, is_for_site
from backward_twice.views.graph.layout import MissingToolError
from backward_twice.views.widgets.controls import PIECE_BREAK, Control, State, static_control

VIEW_TYPE = "application/vnd.jupyter.widget-view+json"
_NO_KERNEL = "If this figure does not respond, run its cell again."


def can_be_live() -> bool:
    # The site's pages would otherwise store every frame a second time.
    is_wanted = in_notebook() and not is_for_site()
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
    # If so, a frame is the pieces of code around the controls, and then what stands beside them.
    has_controls_in_code = False

    def header(self) -> str:
        """What stands above the controls."""
        return ""

    def footer(self) -> str:
        """What stands below every frame."""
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
        return text.styled(
            f'<div class="bt-widget" data-kind="{self.kind}">{self._top()}'
            f'{self._static_body()}<div class="bt-poster">{poster}</div>{self.footer()}'
            f'<script type="application/json">{frames}</script></div>'
            f"<script>{text.asset('widget.js')}</script>",
            *self.sheets,
        )

    def _static_body(self) -> str:
        inputs = [static_control(n, control) for n, control in enumerate(self.controls)]
        form, frame = (
            '<form class="bt-controls" autocomplete="off">',
            '<div class="bt-frame"></div>',
        )
        if not self.has_controls_in_code:
            return f"{form}{''.join(inputs)}</form>{frame}"
        code = '<div class="bt-piece"></div>'.join(["", *inputs, ""])
        return f'<div class="bt-pair bt-bench">{form}{code}</form>{frame}</div>'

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
        from backward_twice.views.widgets.live import live_box

        top = text.styled(self._top(), *self.sheets)
        footer = f'<div class="bt">{self.footer()}</div>'
        return live_box(
            self.kind, (top, footer), self.controls, self._live_pieces, self.has_controls_in_code
        )

    def _live_pieces(self, state: State) -> list[str]:
        try:
            *code, frame = self.frame(state).split(PIECE_BREAK)
        except MissingToolError as error:
            return [text.prose(str(error))]
        pieces = (f'<div class="bt bt-piece">{each}</div>' for each in code)
        return [*pieces, f'<div class="bt bt-frame">{frame}</div>']

    def _bundles(self) -> list[dict[str, Any]]:
        """With a kernel: the live widget, and then a copy that shows only when that one cannot.

        JupyterLab does not fall back on a bundle's HTML once the widget's model is gone. So the
        copy is an output of its own, and a style inside the live widget hides it.
        """
        (static,) = super()._bundles()
        if not can_be_live():
            return [static]
        from backward_twice.views.widgets.live import with_style

        name = f"bt-copy-{uuid.uuid4().hex}"
        model = with_style(self.live(), f".{name}{{display:none}}").model_id
        view = {"model_id": model, "version_major": 2, "version_minor": 0}
        note = f'<div class="bt"><p class="bt-remark">{_NO_KERNEL}</p></div>'
        static["text/html"] = f'<div class="bt-copy {name}">{static["text/html"]}{note}</div>'
        return [{VIEW_TYPE: view, "text/plain": ""}, static]
