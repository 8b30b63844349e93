"""Chapter 07's loop, which optimizes an input."""

from functools import partial
from typing import Any

import torch

import backward_twice as bt
from backward_twice import lessons
from tools.workshop import showing
from tools.workshop.running import ChapterCode, ChapterExercise

chapter = ChapterCode("07")
_broken, _repaired = chapter.broken, chapter.repaired
loop = showing.code(_broken)
first_loss = showing.code(_broken, "image = ", "pixels = ", "loss = ", "loss.backward")
second_loss = showing.code(_broken, "target = ", "loss2", "embeddings - RATE")
useless = showing.code(_broken, "loss2 = ")
_error = bt.replay(_broken, setup=chapter.setup).error
assert "loss2.backward" in _error.site.place.source and _error.failure.call.repetition == 2

_retaining = lessons.patched(_broken, chapter.diff("retain"))
retaining = showing.edit(_broken, _retaining, context=0)
_memory = lessons.explore_memory({"": _retaining}, setup=partial(chapter.large_setup, iterations=3))
_peaks = _memory.peaks[""]
assert _peaks[1] > 1.7 * _peaks[0]
memory = showing.table(
    ["Iteration", *"123"], [["Peak memory", *(f"{each / 2**20:.0f} MiB" for each in _peaks)]]
)

fix = showing.code(
    _repaired, "embeddings = encoder", "optimizer = ", "zero_grad", "pixels = ", "optimizer.step"
)
_STEPS = [0, 1, 10, 20, 40]
_example = chapter.setup()
_images = {
    name: _example["generator"](chapter.history(each, iterations=41))[_STEPS].cpu()
    for name, each in {"the asker's loop": _retaining, "the fix": _repaired}.items()
}
_first, _retained, _fixed = (
    (chapter.processor(image[None]) - _example["goal"]).square().mean()
    for image in (_images["the fix"][0], *(each[-1] for each in _images.values()))
)
assert _retained > _first > 10 * _fixed
_goal = torch.nn.functional.interpolate(_example["goal"], size=8, mode="nearest-exact")
_goal = (_goal * chapter.STD + chapter.MEAN).cpu()
assert torch.allclose(chapter.processor(_goal), _example["goal"].cpu(), atol=1e-5)


def _draw(axes: Any) -> None:
    rows = torch.stack([torch.cat([each, _goal]) for each in _images.values()])
    tiles = torch.nn.functional.pad(rows[:, :, 0], (1, 1, 1, 1), value=0.5)
    axes.imshow(tiles.permute(0, 2, 1, 3).reshape(20, -1), vmin=0, vmax=1)
    axes.set_yticks([4.5, 14.5], list(_images))
    axes.set_xticks([10 * n + 4.5 for n in range(rows.shape[1])], [*_STEPS, "goal"])
    axes.set_xlabel("iterations")


film = showing.chart("With the fix a 0 turns into a 3. With retaining it turns white.", _draw)

_starter = ChapterExercise.find("07-fit-the-budget").defined("steer", is_solved=False)
_one_call = lessons.patched(
    _starter,
    """
-image.backward(judge(image), retain_graph=True)
 penalty = image.square().mean()
-penalty.backward(retain_graph=True)
+torch.autograd.backward([image, penalty], [judge(image), None])
""",
)
assert lessons.check("07-fit-the-budget", _one_call).passed
one_call = showing.edit(_starter, _one_call)
