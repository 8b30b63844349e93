"""Chapter 01's model with one weight."""

import textwrap

from markupsafe import Markup, escape

import backward_twice as bt
from backward_twice import lessons
from tools.workshop import showing
from tools.workshop.running import ChapterCode, ChapterExercise

chapter = ChapterCode("01")
weight, inputs, target, distance = (
    f"{getattr(chapter, name).item():g}" for name in ("weight", "inputs", "target", "distance")
)
_lines = chapter.cell("loss").split("\n\n")[-1]
forward = showing.code(_lines)

_whole = "\n".join([*(each.partition("  #")[0] for each in _lines.split("\n")), "loss.backward()"])
_one_loss = chapter.run(f"def one_loss():\n{textwrap.indent(_whole, '    ')}", "one_loss")
_replay = bt.replay(_one_loss)
before_backward = showing.code(_whole, "loss =")
at_backward = showing.code(_whole, "backward")
graph_before = showing.graph(_replay, "loss =")
graph_after = showing.graph(_replay, "backward")
assert (graph_before.count("● held"), graph_after.count("○ freed")) == (2, 2)


def _gradient_of(loop: showing.Loop) -> str:
    chapter.weight.grad = None
    loop()
    return f"{chapter.weight.grad.item():g}"


gradient = _gradient_of(_one_loss)
assert float(gradient) == 2 * float(distance) * float(inputs)

two_losses = showing.code(chapter.two_losses)
two_losses_failing = showing.code(chapter.two_losses, "penalty.backward")
error = showing.error(chapter.two_losses, {})
graph_failing = showing.graph(bt.replay(chapter.two_losses), "penalty.backward")

_advice = "Specify retain_graph=True"
_message = escape(showing.message(chapter.two_losses, {}))
assert _advice in _message
whole_error = Markup('<div class="error">{}</div>').format(
    _message.replace(_advice, Markup(f"<mark>{_advice}</mark>"))
)

_retaining = lessons.patched(
    chapter.two_losses, "-loss.backward()\n+loss.backward(retain_graph=True)"
)
retaining = showing.code(_retaining, "retain_graph")
graph_retained = showing.graph(bt.replay(_retaining), "retain_graph")
gradient_of_both = _gradient_of(_retaining)
assert float(gradient_of_both) == float(gradient) + float(inputs)
assert "freed" not in graph_retained

assert lessons.check("01-what-is-freed", {"exp", "sin", "tanh"}).passed

_exercise = ChapterExercise.find("01-two-losses")
_starter = _exercise.defined("train", is_solved=False)
_again = lessons.patched(_starter, "+outputs = model(inputs)\n outputs.abs().mean().backward()")
assert lessons.check("01-two-losses", _again).passed
forward_again = showing.edit(_starter, _again)
