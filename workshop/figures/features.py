"""Chapter 04's small loop, with features that are computed once."""

from typing import Any

import torch

from backward_twice import lessons
from tools.workshop import showing
from tools.workshop.running import ChapterCode

chapter = ChapterCode("04")
broken = chapter.tiny_loop


def _setup() -> dict[str, Any]:
    return {name: each for name, each in chapter.tiny_with_both().items() if name != "decoder"}


loop = showing.code(broken)
error = showing.error(broken, _setup())

_detached = lessons.patched(
    broken, "-features = encoder(images)\n+features = encoder(images).detach()"
)
detached = showing.edit(broken, _detached)
detached_trains = showing.trains(_detached, _setup)
assert "no gradient" in detached_trains

_inside = lessons.patched(broken, chapter.edits["encoder inside the loop"])
inside = showing.edit(broken, _inside)
inside_trains = showing.trains(_inside, _setup)
assert "no gradient" not in inside_trains


def _accuracies(train: showing.Loop) -> list[float]:
    torch.manual_seed(0)
    things = _setup()
    for group in things["optimizer"].param_groups:
        group["lr"] = 0.05
    model = torch.nn.Sequential(things["encoder"], things["classifier"])
    curve = [chapter.accuracy(model)]
    for images, labels in zip(chapter.images.split(128), chapter.labels.split(128), strict=True):
        train(**things | {"images": images, "labels": labels})
        curve.append(chapter.accuracy(model))
    return curve


_curves = {"encoder inside the loop": _accuracies(_inside), "detached": _accuracies(_detached)}
assert _curves["encoder inside the loop"][-1] > _curves["detached"][-1] + 0.15
assert _curves["detached"][-1] > _curves["detached"][0] + 0.15


def _draw(axes: Any) -> None:
    for name, curve in _curves.items():
        axes.plot(range(0, 128 * len(curve), 128), curve, label=name)
    axes.set(xlabel="images trained on", ylabel="accuracy", ylim=(0, 1))
    axes.legend(loc="lower right")


learning = showing.chart("Both accuracies rise, but the detached one stays lower.", _draw)
