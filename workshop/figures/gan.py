"""Chapter 05's loop from the forum, and its GAN that draws digits."""

from typing import Any

import torch

import backward_twice as bt
from backward_twice import lessons
from tools.workshop import showing
from tools.workshop.running import ChapterCode, ChapterExercise

chapter = ChapterCode("05")
_broken, _repaired = chapter.broken, chapter.repaired
loop = showing.code(_broken)
assert "g_loss.backward" in bt.replay(_broken, setup=chapter.setup).error.site.place.source

fix = showing.edit(_broken, _repaired, context=3)
trains = showing.trains(_repaired, chapter.setup)
_retaining = lessons.patched(_broken, chapter.diff("retain"))
_lab = bt.compare(
    {"reference": chapter.recompute, "detach": _repaired, "retain": _retaining},
    setup=chapter.setup,
    reference="reference",
)
assert _lab["detach"].verdict == _lab["retain"].verdict == "same"
assert _lab["retain"].nodes_run > _lab["detach"].nodes_run

_solved = ChapterExercise.find("05-gan-shared-scores").defined("train")
_too_much = lessons.patched(_solved, chapter.diff("detach-both"))
too_much = showing.edit(_solved, _too_much, context=0)
_images = {
    "as solved": chapter.images_at_each_stage(_solved),
    "one more detach": chapter.images_at_each_stage(_too_much),
}
assert torch.allclose(_images["one more detach"][0], _images["one more detach"][-1], atol=1e-5)
iterations = chapter.STAGES[-1]


def _draw(axes: Any) -> None:
    rows = [chapter.digits, *(stages[-1] for stages in _images.values())]
    chapter.draw_rows(axes, rows, ["real", *_images], columns=10)
    axes.set_ylabel("")


digits = showing.chart(
    "The solved loop draws digits, and the other grey squares.", _draw, (11, 3.2)
)
