"""The ipywidgets side of a widget, using only what both 7.7 (Colab) and 8 have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets

from backward_twice.views import text
from backward_twice.views.widget import UNANSWERED, Control, State, Widget


def _wide() -> Any:
    return ipywidgets.Layout(width="auto")


def _build(control: Control) -> tuple[Any, Any]:
    """The widget that holds the value, and the one to show."""
    label = control.label.replace("`", "")
    if control.kind == "switch":
        box = ipywidgets.Checkbox(
            bool(control.initial),
            description=text.escape(label) if "<" in label else label,
            indent=False,
            layout=_wide(),
        )
        return box, box
    if control.kind == "steps":
        last = len(control.options) - 1
        slider = ipywidgets.IntSlider(control.initial, 0, last, readout=False)
        slider.layout.flex = "1"
        back, forth = ipywidgets.Button(description="Back"), ipywidgets.Button(description="Next")
        back.on_click(lambda _: setattr(slider, "value", slider.value - 1))
        forth.on_click(lambda _: setattr(slider, "value", slider.value + 1))
        back.layout.width = forth.layout.width = "70px"
        return slider, ipywidgets.HBox([back, forth, slider])
    radios = ipywidgets.RadioButtons(
        options=[(option.replace("`", ""), index) for index, option in enumerate(control.options)],
        value=None if control.initial == UNANSWERED else control.initial,
        layout=_wide(),
    )
    heading = ipywidgets.HTML(f'<div class="bt"><b>{text.prose(control.label)}</b></div>')
    return radios, ipywidgets.VBox([heading, radios])


def live_box(
    kind: str, top: str, controls: Sequence[Control], frame: Callable[[State], str]
) -> Any:
    built = [_build(control) for control in controls]
    output = ipywidgets.HTML()

    def update(_: object = None) -> None:
        values = (holder.value for holder, _ in built)
        output.value = frame(tuple(UNANSWERED if each is None else int(each) for each in values))

    for holder, _ in built:
        holder.observe(update, "value")
    update()
    box = ipywidgets.VBox([ipywidgets.HTML(top), *(shown for _, shown in built), output])
    return box.add_class("bt-live").add_class(f"bt-live-{kind}")


def rerun_box(
    experiment: Callable[..., Widget], values: Mapping[str, Sequence[Any]], first: Widget
) -> Any:
    sliders = {
        name: ipywidgets.SelectionSlider(
            options=list(options), description=name, continuous_update=False
        )
        for name, options in values.items()
    }
    status = ipywidgets.HTML()
    result = ipywidgets.VBox([first.live()])

    def run_again(_: object) -> None:
        status.value = "Running…"
        chosen = {name: slider.value for name, slider in sliders.items()}
        try:
            result.children = [experiment(**chosen).live()]
        except Exception as error:  # an error in a callback would otherwise go unseen
            status.value = text.escape(f"{type(error).__name__}: {error}")
        else:
            status.value = text.escape(
                "Ran with " + ", ".join(f"{k}={v}" for k, v in chosen.items())
            )

    for slider in sliders.values():
        slider.observe(run_again, "value")
    return ipywidgets.VBox([*sliders.values(), status, result]).add_class("bt-rerun")
