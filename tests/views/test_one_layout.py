"""Before and after are one picture that changes, and its labels need no guessing."""

import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import backward_twice as bt
from backward_twice import lessons
from backward_twice.capture.runs.running import source_of
from backward_twice.model.graphs import Edge, Graph, Node
from backward_twice.model.lines import CallStack, SourceLine
from backward_twice.model.live import STAND_IN
from backward_twice.views.graph.figures import graph_picture
from backward_twice.views.html.changes import changes_html
from backward_twice.views.html.errors import error_html
from tests.support.case_loops import CASE_LOOPS, case_loop
from tests.support.helpers import leaf

pytestmark = pytest.mark.filterwarnings("ignore:distutils")
PLACES = r' (?:viewBox|points|d|transform)="([^"]+)"'


def assert_one_layout(picture):
    for view in ("bt-torchviz", "bt-graph"):
        before, after, *_ = re.findall(f'(?s)<svg class="{view}".*?</svg>', picture.figure())
        assert "freed" in after and "freed" not in before
        assert re.findall(PLACES, before) == re.findall(PLACES, after)


def saves_its_leaves():
    weight = leaf()
    return (weight * weight * leaf()).sum()


def normalised():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())(torch.ones(2, 3)).sum()


def checkpointed():
    return checkpoint(torch.sin, leaf(), use_reentrant=False).exp().sum()


@pytest.mark.parametrize("loss", [saves_its_leaves, normalised, checkpointed])
def test_before_after_moves_nothing(loss):
    assert_one_layout(bt.before_after(loss()))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASE_LOOPS)
def test_three_states_moves_nothing(name, tmp_path):
    function, setup = case_loop(name, tmp_path)
    assert_one_layout(lessons.three_states(function, setup=setup))


def test_a_freed_box_is_no_wider_than_its_words():
    figure = bt.before_after(leaf().exp().sum()).figure()
    assert float(re.search(r'class="bt-torchviz"[^>]* width="(\d+)"', figure)[1]) < 220


def broken(loss):
    loss.backward()


def test_an_edited_version_is_not_called_broken():
    edited = lessons.patched(broken, "-loss.backward()\n+loss.sum().backward()")
    old, new = source_of(broken), source_of(edited)
    assert "def this_version(" in changes_html(new, old, "as written", None)
    assert "def broken(" in changes_html(old, old, "as written", None)


@pytest.mark.parametrize(("call", "is_shown"), [("broken(**setup())", False), ("broken(x)", True)])
def test_a_traceback_leaves_out_the_line_that_only_starts_the_loop(call, is_shown):
    inner = SourceLine("<edited 1>", 2, "broken", "loss.backward()", "the edited code")
    site = CallStack((inner, SourceLine("cell", 1, "<module>", call, "cell 5")))
    shown = error_html("RuntimeError", "Stop.", site)
    assert "loss.backward()" in shown
    assert ("broken" in shown) == is_shown


def test_a_stand_in_says_what_it_stands_for():
    picture = graph_picture(Graph((Node(0, STAND_IN, 0),), (Edge(0, 0),)), None)
    assert "graph from before the crash" in str(picture)
