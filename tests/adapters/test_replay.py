"""The stepper's steps, and the truth of what it says about them."""

import re
from functools import partial

import pytest
import torch
from torch import nn

import backward_twice as bt
from backward_twice.capture.recording import timeline
from backward_twice.views.graph.rows import MAX_ROWS
from tests.support import loops
from tests.support.helpers import cited, leaf, printed
from tests.support.models import unroll

DETACHED = "no longer leads into the older graph"


def setup():
    cell = nn.RNNCell(2, 2)
    return {"cell": cell, "optimizer": torch.optim.SGD(cell.parameters(), lr=0.1)}


def train(cell, optimizer, cut=True, iterations=2):
    state = torch.zeros(1, 2)
    for _ in range(iterations):
        state = cell(torch.ones(1, 2), state)
        loss = state.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if cut:
            state = state.detach()


def steps_of(stepper):
    """Each step's lit line of source, and what is said about it."""
    stepper._repr_html_()
    said = (line.partition(". ")[2] for line in str(stepper).splitlines())
    source = stepper._source
    lines = (n and source.lines[n - source.first].strip() for n in stepper._lines)
    return list(zip(lines, said, strict=False))


def test_saved_tensors_appear_and_are_freed():
    def once():
        hidden = leaf(4).exp()
        loss = hidden.sum()
        loss.backward()

    assert steps_of(bt.replay(once)) == [
        ("hidden = leaf(4).exp()", "The forward pass adds 1 node. Saved tensors now hold 16 B."),
        ("loss = hidden.sum()", "The forward pass adds 1 node. Saved tensors now hold 16 B."),
        (
            "loss.backward()",
            "Backward runs 2 nodes and frees their saved tensors. Saved tensors now hold 0 B.",
        ),
    ]


def test_a_broken_loop_ends_at_the_node_that_raises():
    stepper = bt.replay(partial(train, cut=False), setup=setup)
    assert "second time" in stepper.error.message
    line, words = steps_of(stepper)[-1]
    assert line == "loss.backward()"
    assert words.startswith("Backward raises the error. `state` leads back")
    assert "backward raises here" in stepper.poster()
    assert "backward raises here" not in stepper.frame((0,))
    assert DETACHED not in str(stepper)


def test_a_detach_is_narrated_on_its_own_line():
    steps = steps_of(bt.replay(train, setup=setup))
    assert {line for line, words in steps if DETACHED in words} == {"state = state.detach()"}
    assert [line for line, words in steps if "clears" in words] == ["optimizer.zero_grad()"]
    assert [line for line, words in steps if "in place" in words] == ["optimizer.step()"] * 2


def deleted():
    hidden = leaf().exp()
    loss = hidden.sum()
    del hidden
    loss.backward()


def deleted_later():
    hidden = leaf().exp()
    loss = hidden.sum()
    other = loss * 2
    del hidden
    other.backward()


def returned():
    def forward():
        hidden = leaf().exp()
        return hidden.sin()

    forward().sum().backward()


def overwritten():
    hidden = leaf().exp()
    hidden = hidden.sin()
    hidden += 1
    hidden.sum().backward()


def collected():
    losses = []
    for _ in range(2):
        loss = leaf().exp().sum()
        losses.append(loss * 2)
    sum(losses).backward()


@pytest.mark.parametrize("function", [deleted, deleted_later, returned, overwritten, collected])
def test_no_detach_is_claimed_where_there_is_none(function):
    assert DETACHED not in str(bt.replay(function))


def test_a_retaining_backward_frees_nothing():
    said = str(bt.replay(loops.retain, setup=loops.setup))
    assert said.count("frees nothing") == loops.STEPS
    assert "frees their" not in said


def test_a_step_that_edits_a_saved_parameter():
    def run(cell, optimizer):
        loss = cell(leaf(1, 2)).sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        loss.backward()

    stepper = bt.replay(run, setup=setup)
    assert "A graph that is still held had saved one of them" in steps_of(stepper)[-2][1]
    assert "inplace operation" in stepper.error.message
    assert "backward raises here" in stepper.poster()


def test_only_the_last_backward_frees():
    def twice():
        loss = leaf().exp().sum()
        loss.backward(retain_graph=True)
        loss.backward()

    steps = steps_of(bt.replay(twice))
    assert ["frees nothing" in words for _, words in steps] == [False, True, False]


def test_a_long_loop_is_cut_and_runs_on():
    ended = []

    def long(cell, optimizer):
        train(cell, optimizer, iterations=20)
        ended.append(True)

    said = str(bt.replay(long, setup=setup))
    assert ended
    assert "iteration 3" in said
    assert "iteration 4" not in said
    assert "The replay is cut here" in said


def test_a_graph_that_is_too_large_is_cut_or_refused(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_NODES", 50)
    stepper = bt.replay(lambda cell: unroll(cell, None, 30).sum().backward(), setup=setup)
    assert "The forward pass adds" in str(stepper)
    assert "The replay is cut here" in stepper.poster()
    with pytest.raises(ValueError, match="too large to replay"):
        bt.replay(lambda: nn.RNN(2, 2)(torch.ones(60, 1, 2)))


def test_a_function_that_delegates_shows_the_loop():
    delegating = bt.replay(lambda cell, optimizer: train(cell, optimizer), setup=setup)
    assert steps_of(delegating) == steps_of(bt.replay(train, setup=setup))


def test_an_error_after_the_cut_gets_the_last_step():
    def late(cell, optimizer):
        train(cell, optimizer, iterations=5)
        train(cell, optimizer, cut=False)

    stepper = bt.replay(late, setup=setup)
    assert "Backward raises" not in str(stepper)
    assert "the function raises an error" in stepper.poster()
    assert "backward raises here" in stepper.poster()
    steps_of(stepper)


@pytest.mark.parametrize("function", [lambda: 1 / 0, lambda: leaf().exp().sum().item() / 0])
def test_an_error_outside_backward(function):
    stepper = bt.replay(function)
    assert stepper.error.kind == "ZeroDivisionError"
    assert "division by zero" in stepper._repr_html_()


def test_a_graph_from_setup():
    def twice(hidden):
        for _ in range(2):
            hidden.sum().backward()

    stepper = bt.replay(twice, setup=lambda: {"hidden": leaf().exp()})
    steps = steps_of(stepper)
    assert steps[0][1].startswith("The set-up has made 1 node")
    assert "`hidden` leads back" in steps[-1][1]


def test_a_backward_that_fails_inside_a_closure():
    def run(cell, optimizer):
        loss = cell(torch.ones(1, 2)).sum()
        for _ in range(2):
            optimizer.step(loss.backward)

    assert "backward raises here" in bt.replay(run, setup=setup).poster()


def test_an_error_that_the_function_catches():
    def run():
        hidden = leaf().exp()
        hidden.sum().backward()
        loss = hidden.tanh().sum()
        with pytest.raises(RuntimeError):
            loss.backward()
        return loss + 1

    stepper = bt.replay(run)
    assert stepper.error is None
    (_, failing), (_, last) = steps_of(stepper)[-2:]
    assert failing.startswith("Backward raises, and the function catches the error")
    assert failing.endswith("hold 12 B.")
    assert last.endswith("hold 0 B.")


def test_code_with_no_source():
    function = eval("lambda: leaf().exp().sum().backward()")
    assert "has not kept the source" in bt.replay(function)._repr_html_()


def test_no_graph():
    with pytest.raises(ValueError, match="builds no autograd graph"):
        bt.replay(lambda: torch.ones(2) + 1)
    with pytest.raises(TypeError, match="Expected a function"):
        bt.replay(None)


def test_the_failing_frame_is_the_moment_at_which_that_backward_begins():
    def run(cell):
        hidden = leaf(1, 2).exp()
        hidden.sum().backward()
        cell(hidden).sum().backward()

    frame = bt.replay(run, setup=setup).poster()
    assert re.search(r"<b>cell</b>[^\n]*\.grad is None", frame)
    assert re.search(r"<b>Tanh</b>[^\n]*● held", frame)


def test_it_counts_nodes_as_the_lab_does():
    once = partial(train, iterations=1)
    counted = bt.compare({"a": once}, setup=setup, reference="a")["a"].nodes_run
    assert f"Backward runs {counted} nodes (2 transposes not drawn)" in str(
        bt.replay(once, setup=setup)
    )


def nested(encoder, head, data):
    for _ in range(1):
        code = encoder(data).tanh()
        cut = code.detach().requires_grad_()
        for _ in range(2):
            head(cut).tanh().sum().backward()
        code.backward(cut.grad)


def test_phases_follow_the_loops_of_the_source():
    stepper = bt.replay(nested, setup=loops.setup)
    assert re.findall(r"of \d: (.*), line", str(stepper)) == [
        "before the inner loop",
        "iteration 1",
        "iteration 2",
        "after the inner loop",
    ]
    held = [re.search(r"inner loop</b><small>holds (\d+)", stepper.frame((n,))) for n in range(4)]
    assert [int(each[1]) for each in held] == [192, 192, 192, 0]


@pytest.mark.parametrize("function", [nested, loops.broken, loops.resume, loops.detach])
def test_every_frame_has_a_graph_and_cites_only_printed_lines(function):
    stepper = bt.replay(function, setup=loops.setup)
    for index in range(len(stepper.controls[0].options)):
        frame = stepper.frame((index,))
        assert 'class="bt-row ' in frame or "No graph exists now" in frame
        assert cited(frame) <= printed(frame)


def test_a_large_graph_is_folded_until_its_rows_fit():
    def deep(model):
        for _ in range(3):
            model(leaf(1, 2)).sum().backward()

    layers = [each for _ in range(6) for each in (nn.Linear(2, 2), nn.Tanh())]
    stepper = bt.replay(deep, setup=lambda: {"model": nn.Sequential(*layers)})
    frames = [stepper.frame((n,)) for n in range(len(stepper.controls[0].options))]
    assert max(frame.count('class="bt-row ') for frame in frames) <= MAX_ROWS
