"""Checks a workbench against plain PyTorch, using only what is on its screen."""

import html
import itertools
import re
import traceback

import torch

from backward_twice.capture.runs.running import bind, seeded

_LINE = re.compile(r"<span>\+?\d+</span><code[^>]*>(.*?)</code>")


def code_on_screen(frame):
    return "\n".join(html.unescape(each.replace("<wbr>", "")) for each in _LINE.findall(frame))


def trained_by(run, setup):
    """Every trainable tensor after a run, with nothing of ours watching."""
    with seeded():
        things = dict(setup())
        run(things)
    modules = [each for each in things.values() if isinstance(each, torch.nn.Module)]
    leaves = [each for each in things.values() if torch.is_tensor(each) and each.requires_grad]
    return [*leaves, *(each for module in modules for each in module.parameters())]


def owners_of(setup):
    """The name in `setup` of each tensor that `trained_by` returns."""
    things = setup().items()
    leaves = [name for name, each in things if torch.is_tensor(each) and each.requires_grad]
    modules = [(name, each) for name, each in things if isinstance(each, torch.nn.Module)]
    # A loop may train a copy of a tensor with a graph, under the same name.
    own = [name if dict(things)[name].is_leaf else None for name in leaves]
    return [*own, *(name for name, each in modules for _ in each.parameters())]


def drawn_as_trained(frame):
    parts = re.findall(r'<tr class="bt-fate-trains.*<td class="bt-end">(.*)', frame)
    return set(re.findall(r"<code>(\w+)", "".join(parts)))


def check_every_combination(bench, function, setup, reference):
    """Returns the verdicts that were seen."""
    with seeded():
        start = trained_by(lambda things: None, setup)
    wanted = trained_by(lambda things: bind(reference, things)(), setup)
    owners = owners_of(setup)
    seen = set()
    for state in itertools.product((0, 1), repeat=len(bench.controls)):
        frame = bench.frame(state)
        code = compile(code_on_screen(frame), "<on screen>", "exec")
        shown = re.search(r"bt-verdict bt-(\w+)", frame)[1]
        seen.add(shown)
        try:
            got = trained_by(lambda things: exec(code, function.__globals__ | things), setup)  # noqa: B023
        except Exception as error:
            lines = traceback.extract_tb(error.__traceback__)
            line = [each.lineno for each in lines if each.filename == "<on screen>"][-1]
            assert f"Line {line} raises an error" in frame, state
            assert f"<b>{type(error).__name__}</b>: {html.escape(str(error)[:40])}" in frame, state
            continue
        is_right = all(
            (mine - theirs).norm() <= 1e-3 * (theirs - first).norm() + 1e-6
            for mine, theirs, first in zip(got, wanted, start, strict=True)
        )
        assert shown in (("same", "wasteful") if is_right else ("wrong", "different")), state
        moved = {name for name, a, b in zip(owners, got, start, strict=True) if not a.equal(b)}
        assert moved - {None} == drawn_as_trained(frame) & set(owners), state
    return seen
