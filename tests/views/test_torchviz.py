"""The torchviz view is torchviz's own graph, its marks are true, and making it changes nothing."""

import contextlib
import json
import re
import sys
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchviz import make_dot

import backward_twice as bt
from backward_twice import lessons
from backward_twice.views.graph.layout import run_graphviz
from tests.support import loops
from tests.support.helpers import leaf, no_collector
from tests.support.programs import Program, Square, live_nodes

pytestmark = pytest.mark.filterwarnings("ignore:distutils")
MARK = re.compile(r"\n(freed|on demand|backward raises here)$")


def as_graphviz_reads_it(dot):
    """Labels in their order, and each edge with its style."""
    read = json.loads(run_graphviz(dot.source.replace('label="\n ', 'label=" '), "dot_json"))
    edges = [(each["tail"], each["head"], each.get("style")) for each in read["edges"]]
    return [each["label"] for each in read["objects"]], edges


def structure(dot):
    labels, edges = as_graphviz_reads_it(dot)
    return [MARK.sub("", each) for each in labels], Counter(each[:2] for each in edges)


@pytest.mark.parametrize(
    "layer", [nn.Tanh(), nn.BatchNorm1d(3), nn.RNNCell(3, 3), nn.Dropout(), nn.GRUCell(3, 3)]
)
def test_it_has_the_nodes_and_edges_of_make_dot(layer):
    model = nn.Sequential(nn.Linear(3, 3), layer)
    loss = Square.apply(model(torch.ones(2, 3))).sum()
    params = dict(model.named_parameters(), loss=loss)
    theirs = make_dot(loss, params=params, show_saved=True)
    before, after = bt.before_after(loss, params=params).torchviz
    assert as_graphviz_reads_it(before) == as_graphviz_reads_it(theirs)
    assert structure(after) == structure(theirs)
    assert "freed" not in before.source


def saved_by_torch(loss):
    """For each kind of node, how many saved tensors torch gives, and whether it refuses any."""
    counts, refused = Counter(), set()
    for node in live_nodes(loss):
        for name in (each for each in dir(node) if each.startswith("_raw_saved_")):
            try:
                counts[node] += getattr(node, name.removeprefix("_raw")) is not None
            except RuntimeError:
                refused.add(node)
    return counts, refused


def test_the_freed_marks_agree_with_torch():
    seen = set()
    for seed in range(25):
        draw = Program(seed).random
        leaves = [leaf() for _ in range(3)]
        values = list(leaves)
        for _ in range(8):
            a, b = draw.choices(values, k=2)
            values.append(draw.choice([a * b, a.tanh(), a + b, a.sin()]))
        loss = sum(values[3:]).sum()
        counts, _ = saved_by_torch(loss)
        options = draw.choice([{}, {"retain_graph": True}, {"inputs": leaves[:1]}])
        labels, edges = as_graphviz_reads_it(bt.before_after(loss, **options).torchviz[1])
        _, refused = saved_by_torch(loss)
        wanted = Counter(node.name() for node in refused for _ in range(counts[node]))
        assert Counter(labels[tail] for tail, _, style in edges if style == "dashed") == wanted
        seen.add(len(refused) / sum(map(bool, counts.values())))
    assert {0, 1} < seen


def run_once(backward, is_checkpointed):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Tanh())
    data = torch.randn(4, 3)
    hidden = checkpoint(model, data, use_reentrant=False) if is_checkpointed else model(data)
    storage, loss = weakref.ref(hidden.untyped_storage()), hidden.sin().sum()
    del hidden
    with no_collector():
        result = backward(loss)
        is_freed, alive = storage() is None, weakref.ref(loss)
        del loss
        lifetimes = is_freed, alive() is None
    tensors = [*(p.grad for p in model.parameters()), *model.buffers(), torch.get_rng_state()]
    return result, (lifetimes, [each.tolist() for each in tensors])


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_it_changes_no_gradient_buffer_or_lifetime(is_checkpointed):
    picture, observed = run_once(bt.before_after, is_checkpointed)
    assert observed == run_once(torch.Tensor.backward, is_checkpointed)[1]
    assert observed[0] == (True, True)
    assert ("on demand" in picture.torchviz[0].source) == is_checkpointed


def test_the_failing_backward_is_plain_make_dot_with_our_saved_boxes():
    kept = []

    def broken(encoder, head, data):
        code = encoder(data).tanh()
        for _ in range(2):
            loss = head(code).sum()
            kept[:] = [make_dot(loss)]
            loss.backward()

    picture = lessons.three_states(broken, setup=loops.setup)
    labels, edges = as_graphviz_reads_it(picture.torchviz[2])
    theirs, their_edges = as_graphviz_reads_it(kept[0])
    nodes = [MARK.sub("", each) for each in labels if "Backward" in each]
    assert nodes == [each for each in theirs if "Backward" in each]
    assert {each[:2] for each in their_edges} < {each[:2] for each in edges}
    assert {"TanhBackward0\nbackward raises here", "result\n (4, 3)\nfreed"} <= set(labels)
    assert 'label=" code"' in picture.torchviz[2].source
    assert picture._repr_html_().count('<svg class="bt-torchviz"') == 3


def deep():
    value = leaf()
    for _ in range(1_000):
        value = value.sin()
    return value.sum()


def freed_function():
    loss = Square.apply(leaf()).sum()
    loss.backward()
    return loss


@pytest.mark.parametrize(("make", "reason"), [(deep, "more than 150"), (freed_function, "custom")])
def test_where_torchviz_cannot_cope_the_figure_says_so(make, reason, capsys):
    with contextlib.suppress(RuntimeError):
        page = bt.before_after(make())._repr_html_()
        assert 'class="bt-graph"' in page
        assert 'class="bt-torchviz"' not in page
    assert re.search(f"our own drawing, not torchviz's: .*{reason}", capsys.readouterr().err)


def test_without_torchviz_our_drawing_is_shown(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchviz", None)
    picture = bt.before_after(leaf().exp().sum())
    assert picture.torchviz == [None, None]
    assert "pip install torchviz" in str(picture)
    assert 'class="bt-graph"' in picture._repr_html_()


@pytest.mark.parametrize(
    "name", ['"><img src=x>', "a\\", "\\N &amp;", "\x1b\n\ud800", "12345678901"]
)
def test_a_name_stays_text(name):
    from bs4 import BeautifulSoup

    weight = leaf()
    page = bt.before_after(weight.exp().sum(), params={name: weight})._repr_html_()
    drawn = BeautifulSoup(page, "html.parser").select_one(".bt-torchviz")
    visible = name if name.isprintable() else ascii(name)[1:-1]
    assert visible in [each.text for each in drawn.select("text")]
    assert not drawn.select("img")
