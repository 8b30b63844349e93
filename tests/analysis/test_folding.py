"""Large graphs fit one screen, and the part that explains an error stays open."""

import graphlib
import random
import re
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import backward_twice as bt
from backward_twice import lessons
from backward_twice.analysis.pictures.outline import outline
from backward_twice.capture.graph.snapshot import read_graph
from tests.support.helpers import watching
from tests.support.models import ResNet, transformer, unroll
from tests.support.programs import Program


def assert_fits_a_screen(picture, width=700):
    root = ElementTree.fromstring(picture.svg)
    # The lines of source that the boxes cite follow below the legend.
    legend = next(each for each in root.iterfind("{*}text") if each.text.startswith("Arrows"))
    assert int(legend.get("y")) <= 900
    assert int(root.get("width")) <= width


def test_a_transformer_is_one_box_of_twelve():
    model = transformer()
    picture = bt.draw(model(torch.ones(2, 4, 8)).square().mean())
    assert re.search(r"12 modules \([^;]*model\.layers\[0…11\]", str(picture))
    assert_fits_a_screen(picture)


def test_each_stage_of_a_resnet_is_one_box():
    model = ResNet()
    with watching():
        picture = bt.draw(model(torch.ones(2, 3, 6, 6)).square().mean())
    stages = re.findall(r"(\d) modules \([^;]*model\.stages\[(\d)\]", str(picture))
    assert stages == [("3", "0"), ("4", "1"), ("6", "2"), ("3", "3")]
    assert_fits_a_screen(picture)


def test_the_steps_of_an_rnn_are_counted():
    cell = nn.RNNCell(2, 2)
    picture = bt.draw(unroll(cell, torch.zeros(1, 2), 5_000).sum())
    assert re.search(r"(5,000|4,999) repeats of \d nodes", str(picture))
    assert "cut here" not in str(picture)
    assert_fits_a_screen(picture)


def test_modules_that_run_at_every_step_fold_as_steps():
    layers = nn.ModuleList(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(3))
    state = torch.ones(1, 2)
    for _ in range(40):
        for layer in layers:
            state = layer(state)
    assert "120 repeats of 2 nodes" in str(bt.draw(state.sum()))


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell])
def test_a_long_failing_rnn_keeps_its_carrier_and_raiser_open(kind):
    def broken():
        cell, state = kind(2, 2), torch.zeros(1, 2)
        for _ in range(2):
            state = unroll(cell, state, 150)
            state.sum().backward()

    picture = lessons.three_states(broken)
    failing = str(picture).partition("The backward that fails")[2]
    assert "`state` leads back" in failing
    assert "carried by state" in failing
    assert re.search(r"; (Tanh|Add|Mul) \([^;]*freed[^;]*backward raises here", failing)
    assert_fits_a_screen(picture, width=1200)


def test_a_crowd_of_leaves_is_one_box():
    weights = [torch.ones(1, requires_grad=True) for _ in range(40)]
    picture = bt.draw(torch.cat(weights))
    assert "weights[0…39] (40 leaves" in str(picture)
    assert_fits_a_screen(picture)


def test_repeats_by_chance_get_no_box():
    chain, choose = torch.ones(1, requires_grad=True), random.Random(0).choice
    for _ in range(3_000):
        chain = choose([torch.sin, torch.cos, torch.tanh])(chain)
    assert "2,999 nodes" in str(bt.draw(chain))


def test_folding_loses_no_node_and_makes_no_cycle():
    for seed in range(25):
        program = Program(seed)
        graph = read_graph([sum(program.grow() for _ in range(25))])
        operations = [node.id for node in graph.nodes if not node.leaf]
        kept = program.random.choice(operations)
        drawn = outline(graph, keep=[kept])
        boxes = [box for box in drawn.boxes if box.kind in ("operation", "fold")]
        assert [each for box in boxes for each in box.nodes] == operations
        assert (kept,) in [box.nodes for box in boxes]
        assert len(boxes) <= 18
        order = graphlib.TopologicalSorter()
        for tail, head in drawn.arrows:
            order.add(head, tail)
        order.prepare()


def test_a_folded_module_can_be_opened():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 4)
    loss = model(torch.ones(1, 2, 8)).sum()
    assert "pass `unfold=True`" in str(bt.draw(loss))
    assert "NativeLayerNorm (" not in str(bt.draw(loss))
    for name in ("layers[2]", "model.layers.2"):
        opened = bt.draw(loss, unfold=name)
        assert re.findall(r"layers\[(\d)\]\.norm\d \(", str(opened)) == ["2", "2"]
        assert opened.svg
    assert str(bt.draw(loss, unfold=True)).count("NativeLayerNorm (") == 8
    with pytest.raises(ValueError, match=r"no module 'layers\[9\]'"):
        bt.draw(loss, unfold="layers[9]")


def test_unfolding_a_huge_graph_is_a_marked_cut():
    chain = torch.ones(1, requires_grad=True)
    for _ in range(1_000):
        chain = chain.sin()
    said = str(bt.draw(chain, unfold=True))
    assert said.count("Sin (") == 200
    assert "Only the newest 200 operations are unfolded" in said
