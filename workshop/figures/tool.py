"""The library at work in a notebook, on the RNN's loop that the room has seen."""

from backward_twice import lessons
from tools.workshop import showing
from workshop.figures import state

_loop = showing.body(state.chapter.broken)
_models = [state.chapter.cell(name) for name in ("nn", "Smoother", "setup")]
_set_up = "\n".join([*_models, "model, criterion, optimizer, batches = setup().values()"])
_ASK, _CHOOSE = "import backward_twice as bt\nbt.fix()", "bt.fix(1)"
_, _, _asked, _report, _, _ran = lessons.session([_set_up, _loop, _ASK, _loop, _CHOOSE, None])

ask = showing.code(_ASK)
recording = showing.output(showing.passage(_asked, "The crash was not"))
finding = showing.output(showing.passage(_report, "carries the graph", "Should each"))
question = showing.output(showing.passage(_report, "Should each", "Do not use"))
choose = showing.code(_CHOOSE)
confirmed = showing.output(showing.passage(_ran, "As predicted"))
