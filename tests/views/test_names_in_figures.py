"""A figure calls a thing by one name, which is true and which its reader can find."""

import re

import pytest
import torch
from torch import nn

import backward_twice as bt
from backward_twice.capture.torch_internals import must_unpack
from backward_twice.model.lines import CallStack, SourceLine
from backward_twice.views.display import STATIC_VARIABLE
from backward_twice.views.graph.cards import line_label
from backward_twice.views.html.errors import error_html
from backward_twice.views.html.listing import cited_lines


@pytest.mark.skipif(must_unpack(), reason="this torch cannot read a packed slot")
@pytest.mark.parametrize(
    ("product", "words"),
    [
        (lambda layer, x: layer(x), "input, weight"),
        (lambda layer, x: x @ layer.weight, "weight, input"),
        (lambda layer, x: x @ layer.weight.exp(), "matrix, input"),
        (lambda layer, x: layer.weight.t() @ x.detach(), "matrix"),
    ],
)
def test_a_saved_copy_is_called_the_weight_only_if_it_is(product, words):
    def copies(layer):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
            product(layer, layer.bias.expand(2, 2) + 1).sum().backward()

    lab = bt.compare({"a": copies}, setup=lambda: {"layer": nn.Linear(2, 2)}, reference="a")
    assert re.findall(r'on demand<span class="bt-which">: (.*?)<', lab.frame((0,)))[-1] == words


def test_a_lab_spells_a_part_in_one_way_and_keeps_its_keys():
    def setup():
        heads = nn.ModuleDict({"a": nn.Linear(2, 1, bias=False)})
        return {"net": nn.Sequential(nn.Linear(2, 2, bias=False)), "heads": heads}

    def right(net, heads):
        heads["a"](net(torch.ones(1, 2))).sum().backward()

    def wrong(net, heads):
        heads["a"](net(torch.ones(2, 2))).sum().backward()

    lab = bt.compare({"right": right, "wrong": wrong}, setup=setup, reference="right")
    assert set(lab["wrong"].gradients) == {"net.0.weight", "heads.a.weight"}
    assert lab["wrong"].variable("heads.a.weight") == "heads['a'].weight"
    frame = lab.frame((1,))
    assert "<b>net[0]</b>" in frame and "<code>net[0].weight</code>" in frame
    assert "net.0" not in frame and "heads.a" not in frame


@pytest.mark.parametrize(("static", "label"), [("", "cell 5"), ("1", "notebook")])
def test_the_site_cites_no_cell_number(monkeypatch, static, label):
    monkeypatch.setenv(STATIC_VARIABLE, static)
    cell = SourceLine("<cell 5>", 2, "<module>", "loss.backward()", "cell 5")
    script = SourceLine("train.py", 3, "<module>", "run()", "train.py")
    shown = error_html("RuntimeError", "Stop.", CallStack((cell, script)))
    assert f"{label}, line 2" in shown and "train.py, line 3" in shown
    assert line_label(cell, script) == f"{label}, line 2"
    assert f">{label}<" in cited_lines([cell])
