"""Every figure of a loop tells the same story as a trace that uses nothing of the library."""

import ast
import inspect
import re
import sys
import textwrap
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

import backward_twice as bt
from backward_twice import lessons
from backward_twice.capture.runs.running import source_of
from backward_twice.capture.runs.trial import run_trial
from backward_twice.views.graph import figures
from tests.support.case_loops import CASE_LOOPS, case_loop
from tools.book import first_page


@dataclass
class Run:
    """One run of one line."""

    line: int
    iteration: int  # how often the loop round the backward has come to its `for` line
    is_in_loop: bool
    first: int  # autograd numbers its nodes as it makes them
    stop: int = sys.maxsize
    names: dict | None = None  # afterwards: the number of each variable's `grad_fn`


def lines_of_the_loop(function):
    lines, first = inspect.getsourcelines(function)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    loops = [each for each in ast.walk(tree) if isinstance(each, ast.For)]
    loops = [each for each in loops if ".backward(" in ast.unparse(each)]
    return range(loops[-1].lineno, loops[-1].end_lineno + 1) if loops else range(0)


def traced(function, run):
    runs, loop = [], lines_of_the_loop(function)

    def trace(frame, event, _):
        if frame.f_code is not function.__code__:
            return None
        now = torch.autograd._get_sequence_nr()
        if runs and runs[-1].names is None:
            with torch._C.DisableTorchFunction():
                nodes = {k: getattr(v, "grad_fn", None) for k, v in frame.f_locals.items()}
            runs[-1].names = {name: node._sequence_nr() for name, node in nodes.items() if node}
            runs[-1].stop = now
        if event == "line":
            line = frame.f_lineno
            begun = (runs[-1].iteration if runs else 0) + (line in loop[:1])
            runs.append(Run(line, begun, line in loop, now))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return run(), runs
    finally:
        sys.settrace(before)


def maker(node, runs):
    return next((run for run in runs if run.first <= node.sequence < run.stop), None)


def check_parts(nodes, label_of, runs):
    for node in (each for each in nodes if not each.leaf):
        run, label = maker(node, runs), label_of(node.id)
        iteration = run.iteration if run else 0
        where = f"{node.op} of {run} stands under {label!r}"
        if found := re.fullmatch(r"(?:made in )?iteration (\d+)", label):
            assert run.is_in_loop and iteration == int(found[1]), where
        elif found := re.fullmatch(r"made before iteration (\d+)", label):
            assert iteration < int(found[1]), where
        elif found := re.fullmatch(r"used by iteration (\d+)", label):
            assert iteration <= int(found[1]), where
        elif label.startswith("made before"):
            assert not (run and run.is_in_loop), where
        else:
            assert "iteration" not in label, where


def check_figures(function, setup):
    stepper, runs = traced(function, lambda: bt.replay(function, setup=setup))
    source = stepper._source
    for index, line in enumerate(stepper._lines):
        rows = stepper._graph(index)
        nodes = [node for node in rows.moment.nodes.values() if not node.leaf]
        check_parts(nodes, lambda key, r=rows: r.labels.get(r.groups[key], ""), runs)
        if line is None:
            continue
        said = re.search(r"iteration (\d+)", stepper._heading(index))
        run = next(r for r in runs if r.line == line and (not said or r.iteration == int(said[1])))
        assert bool(said) == run.is_in_loop
        for node in nodes:
            made = maker(node, runs)
            assert source.line_of(node.site) == (made.line if made else None)
            for name in (each.path for each in node.live_names if each.path.isidentifier()):
                assert run.names.get(name) == node.sequence, f"{name} in frame {index + 1}"

    failure = stepper.error.failure
    rows = figures.failing_graph(failure, source)
    check_parts(failure.graph.nodes, lambda key: rows.labels[rows.groups[key]], runs)
    scene = figures.failure_picture(failure, with_history=True)._panels[-1].scene
    boxes = [box for box in scene.outline.boxes if box.kind in ("operation", "fold")]
    labels = {key: scene.labels[box.group] for box in boxes for key in box.nodes}
    check_parts(map(failure.graph.by_id.get, labels), labels.get, runs)

    carriers = [(each.node.id, each.names[0]) for each in rows.carriers]
    assert carriers == [(each.node.id, each.names[0]) for each in rows_of_last(stepper).carriers]
    assert carriers == [(b.nodes[0], b.label) for b in scene.outline.boxes if b.kind == "carrier"]
    for key, name in carriers:
        # The variable held that very node while the failing iteration ran.
        held = [run.names.get(name) for run in runs if run.iteration == runs[-1].iteration]
        began = [run.names.get(name) for run in runs if run.iteration < runs[-1].iteration][-1:]
        assert failure.graph.by_id[key].sequence in held + began


def rows_of_last(stepper):
    return stepper._graph(len(stepper._lines) - 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASE_LOOPS)
def test_the_case_chapters(name, tmp_path):
    check_figures(*case_loop(name, tmp_path))


def updates_after_backward(weight):
    state = weight.exp()
    for _ in range(2):
        loss = state.sin().sum()
        loss.backward()
        state = state * 0.5 + 1


def prepares_the_next_input(weight):
    state, extra = weight.exp(), 0
    for _ in range(2):
        loss = (state + extra).sum()
        loss.backward()
        extra = weight.cos()


def shares_a_node_that_saves_nothing(weight):
    state, shifted = weight.exp(), weight + 1
    for _ in range(2):
        loss = (state * shifted).sum()
        loss.backward()


@pytest.mark.parametrize(
    "function", [updates_after_backward, prepares_the_next_input, shares_a_node_that_saves_nothing]
)
def test_a_node_belongs_to_the_iteration_that_made_it(function):
    check_figures(function, lambda: {"weight": torch.ones(2, requires_grad=True)})


def checked_in_place_figure(function, setup):
    trial, runs = traced(function, lambda: run_trial(function, setup))
    assert "modified by an inplace operation" in trial.error.message
    # A late error is run twice, and the figure is of the second run.
    starts = [n for n, run in enumerate(runs) if run.line == runs[0].line]
    before = runs[starts[-1]].iteration - runs[0].iteration
    runs = [replace(run, iteration=run.iteration - before) for run in runs[starts[-1] :]]
    failure = trial.error.failure
    rows = figures.failing_graph(failure, source_of(function))
    check_parts(failure.graph.nodes, lambda key: rows.labels.get(rows.groups.get(key), ""), runs)
    return rows


def retains(cell, optimizer, data):
    state = torch.zeros(8, 4)
    for x in data:
        state = cell(x, state)
        loss = state.square().mean()
        loss.backward(retain_graph=True)
        optimizer.step()


def retains_and_steps_late(cell, optimizer, data):
    state = torch.zeros(8, 4)
    for n in range(9):
        state = cell(data[0], state)
        state.sum().backward(retain_graph=True)
        if n == 4:
            optimizer.step()


def retains_what_follows_backward(cell, optimizer, data):
    state = cell(data[0]).exp()
    for x in data:
        loss = state.sin().sum()
        loss.backward(retain_graph=True)
        state = cell(x, state)
        optimizer.step()


def steps_between_two_losses(cell, optimizer, data):
    for x in data:
        state = cell(x, cell(x))
        state.sum().backward(retain_graph=True)
        optimizer.step()
        state.exp().sum().backward()


def overwrites_a_new_result(cell, optimizer, data):
    for x in data:
        state = cell(x)
        state += 1
        state.sum().backward()


@pytest.mark.parametrize(
    ("function", "headings", "carriers"),
    [
        (retains, ["used by iteration 1", "iteration 2", "iteration 3"], ["state"]),
        (
            retains_and_steps_late,
            ["made before iteration 5", "iteration 5", "iteration 6"],
            [],  # the recorder reads names only at a few turns
        ),
        (retains_what_follows_backward, ["made before iteration 2", "iteration 2"], ["state"]),
        (
            steps_between_two_losses,
            ["shared with an earlier backward", "only in this backward"],
            ["state"],
        ),
        (overwrites_a_new_result, [], []),
    ],
)
def test_the_in_place_error_has_true_headings(function, headings, carriers):
    rows = checked_in_place_figure(function, first_page.setup)
    shown = rows.html()
    assert re.findall(r'bt-part"><b>(.*?)</b>', shown) == headings
    assert [each.names[0] for each in rows.carriers] == carriers
    names = re.findall(r'bt-name">→ (.*?)<', shown)
    assert len(names) == len(set(names))
    if function is retains:
        assert names == ["earlier state #1", "earlier state #2", "state", "loss"]


@pytest.mark.slow
def test_the_books_loops_with_only_the_graph_retained(tmp_path):
    broken, two_items = case_loop("03", tmp_path)
    for loop, setup in [
        (first_page.train, first_page.setup),
        (broken, partial(two_items, length=3)),
    ]:
        retaining = lessons.patched(loop, "-loss.backward()\n+loss.backward(retain_graph=True)")
        labels = checked_in_place_figure(retaining, setup).labels
        assert [*labels.values()] == ["used by iteration 1", "iteration 2", "iteration 3"]
