"""Chapter 03's loop, which feeds its output back."""

from functools import partial

import backward_twice as bt
from backward_twice import lessons
from tools.workshop import showing
from tools.workshop.running import ChapterCode

chapter = ChapterCode("03")
_setup = partial(chapter.setup, length=2, count=1)
_broken, _repaired = chapter.broken, chapter.repaired

loop = showing.code(_broken, "output = model")
at_backward = showing.code(_broken, "loss.backward")
error = showing.error(_broken, _setup())
_replay = bt.replay(_broken, setup=_setup)
first_forward = showing.graph(_replay, "output = model", 1)
first_backward = showing.graph(_replay, "loss.backward", 1)
second_forward = showing.graph(_replay, "output = model", 2)
second_backward = showing.graph(_replay, "loss.backward", 2)
assert "raises here" in second_backward

_retaining = lessons.patched(_broken, "-loss.backward()\n+loss.backward(retain_graph=True)")
retaining = showing.code(_retaining, "retain_graph", "optimizer.step")
in_place_error = showing.error(_retaining, chapter.setup(), "modified by an inplace operation")

fix = showing.edit(_broken, _repaired)
graph_repaired = showing.graph(bt.replay(_repaired, setup=_setup), "criterion(output", 2)
assert "freed" not in graph_repaired
