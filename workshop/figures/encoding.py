"""Chapter 06's expensive encoder, whose one encoding feeds many steps."""

import backward_twice as bt
from backward_twice import lessons
from tools.workshop import showing
from tools.workshop.running import ChapterCode

chapter = ChapterCode("06")
_broken = chapter.broken
loop = showing.code(_broken)
error = showing.error(_broken, chapter.tiny())
fix = showing.edit(_broken, chapter.cut_and_resume)

_loops = {
    "Detach `encoding`": lessons.patched(_broken, chapter.diff("detach")),
    "Encode for each query": lessons.patched(_broken, chapter.diff("recompute")),
    "`retain_graph=True`": lessons.patched(_broken, chapter.diff("retain")),
    "Cut and resume": chapter.cut_and_resume,
}
_lab = bt.compare(_loops, setup=chapter.tiny, reference="Encode for each query")
assert [_lab[name].verdict for name in _loops] == ["wrong", "same", "same", "same"]

queries = len(chapter.setup(count=1)["examples"][0][1])
_rows = [
    [name, "right" if _lab[name].verdict == "same" else "**wrong**", *chapter.encoder_passes(each)]
    for name, each in _loops.items()
]
_head = ["Edit", "Gradients", "Encoder forward", "Encoder backward"]
three_costs, four_costs = showing.table(_head, _rows[:3]), showing.table(_head, _rows)
