"""The fix lab's verdicts and counts."""

import random
import re
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import backward_twice as bt
from backward_twice.capture.runs.running import seeded
from backward_twice.capture.runs.trial import run_trial
from backward_twice.model.journal import Journal
from tests.support import loops
from tests.support.helpers import cited, leaf, printed, watching
from tests.support.programs import Program, live_nodes

VERSIONS = {
    "broken": loops.broken,
    "retain": loops.retain,
    "detach": loops.detach,
    "resume": loops.resume,
    "slightly off": partial(loops.resume, scale=1.0001),
    "not finite": partial(loops.resume, scale=float("nan")),
}


@pytest.fixture(scope="module")
def lab():
    return bt.compare(VERSIONS, setup=loops.setup, reference="retain")


def finite_differences():
    with seeded(), torch.no_grad():
        encoder, head, _, data = loops.setup().values()
        found = {}
        for name, parameter in (
            *encoder.named_parameters("encoder"),
            *head.named_parameters("head"),
        ):
            found[name] = np.zeros(parameter.shape)
            for index in np.ndindex(parameter.shape):
                for shift, sign in ((1e-6, 1), (-2e-6, -1), (1e-6, 0)):
                    parameter[index] += shift
                    code = encoder(data).tanh()
                    total = sum(loops.loss_of(head, code, step) for step in range(loops.STEPS))
                    found[name][index] += sign * total.item() / 2e-6
    return found


@pytest.mark.parametrize("version", list(VERSIONS)[1:])
def test_verdicts_agree_with_finite_differences(lab, version):
    journal, truth = Journal(), finite_differences()
    run_trial(VERSIONS[version], loops.setup, journal)
    expected = {}
    for name, wanted in truth.items():
        values = next(map(journal.read, journal.histories[name].gradients), None)
        is_same = values is not None and np.allclose(values, wanted, rtol=1e-6, atol=1e-8)
        expected[name] = "same" if is_same else "missing" if values is None else "different"
    assert lab[version].gradients == expected
    assert lab[version].verdict == ("same" if version in ("retain", "resume") else "wrong")


def test_plain_detach_is_caught_though_the_loop_ends_with_zero_grad(lab):
    assert lab["detach"].gradients["encoder.weight"] == "missing"
    assert "detach: ✗ runs, and is wrong" in str(lab)
    assert "It runs, and is wrong" in lab.poster()


def test_an_exception_is_a_result(lab):
    result = lab["broken"]
    assert (result.verdict, result.seconds, result.error.kind) == ("error", None, "RuntimeError")
    assert "second time" in result.error.message
    assert "backward raises here" in lab.frame((0,))


def test_the_diff_is_against_the_first_function(lab):
    frame = lab.frame((1,))
    assert frame.count('class="bt-added"') == frame.count('class="bt-removed"') == 1


@pytest.mark.parametrize("others", ["detach", ["detach", "retain"]])
def test_another_objective_is_different_and_not_wrong(others):
    functions = {"retain": loops.retain, "detach": loops.detach}
    lab = bt.compare(functions, setup=loops.setup, reference="retain", other_objective=others)
    assert [each.verdict for each in lab.values()] == ["same", "different"]


def descend(weight, steps=2, clear=True):
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(steps):
        if clear:
            optimizer.zero_grad()
        weight.exp().sum().backward()
        optimizer.step()


def with_closure(weight):
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(2):
        optimizer.step(lambda: optimizer.zero_grad() or weight.exp().sum().backward())


def test_every_step_counts():
    functions = {
        "plain": descend,
        "closure": with_closure,
        "never cleared": partial(descend, clear=False),
        "longer": partial(descend, steps=3),
        "idle": lambda: None,
    }
    lab = bt.compare(functions, setup=lambda: {"weight": leaf()}, reference="plain")
    assert [(each.gradients["weight"], each.matches["weight"].detail) for each in lab.values()] == [
        ("same", ""),
        ("same", ""),
        ("different", "from step 2"),
        ("different", "3 optimizer steps, not 2"),
        ("missing", "is not trained"),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64])
def test_leaves_without_an_optimizer_are_compared_at_the_end(dtype):
    def run(weight, scale=1):
        (weight.abs().sum() * scale).backward()

    functions = {"a": run, "b": run, "c": partial(run, scale=2)}
    lab = bt.compare(functions, setup=lambda: {"weight": leaf(dtype=dtype)}, reference="a")
    assert [each.verdict for each in lab.values()] == ["same", "same", "wrong"]


def test_sparse_gradients():
    def run(table, row=0):
        table(torch.tensor([row])).sum().backward()

    def setup():
        return {"table": torch.nn.Embedding(3, 2, sparse=True)}

    lab = bt.compare({"a": run, "b": partial(run, row=1)}, setup=setup, reference="a")
    assert [each.verdict for each in lab.values()] == ["same", "wrong"]


@pytest.mark.skipif(
    not hasattr(TorchDispatchMode, "ignore_compile_internals"),
    reason="This torch compiles nothing while a dispatch mode measures memory.",
)
def test_a_compiled_version_is_really_compiled():
    graphs = []
    compiled = torch.compile(
        lambda weight: weight.sin().sum(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    functions = {
        "eager": lambda weight: weight.sin().sum().backward(),
        "compiled": lambda weight: compiled(weight).backward(),
    }
    lab = bt.compare(functions, setup=lambda: {"weight": leaf()}, reference="eager")
    assert lab["compiled"].verdict == "same"
    assert graphs


def test_nodes_run_agrees_with_hooks_on_the_nodes():
    def run(seed, fired):
        program = Program(seed)
        loss = sum(program.grow() for _ in range(4))
        for node in live_nodes(loss):
            if not hasattr(node, "variable"):
                node.register_hook(lambda *_: fired.append(None))
        program.backward(loss)

    for seed in range(40):
        fired = []
        assert run_trial(partial(run, seed, fired), None).nodes_run == len(fired), f"seed {seed}"


def test_each_run_has_the_same_seed_and_the_random_state_is_restored():
    def noisy(weight):
        (weight * torch.rand(3) * random.random() * np.random.rand()).sum().backward()

    def state():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = state()
    with watching():
        lab = bt.compare({"a": noisy, "b": noisy}, setup=lambda: {"weight": leaf()}, reference="a")
    assert lab["b"].verdict == "same"
    assert state() == before


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"functions": {}}, TypeError, "dict of names"),
        ({"functions": [loops.retain]}, TypeError, "dict of names"),
        ({"functions": {"a": loops.retain, "b": None}}, TypeError, r"without \(\)"),
        ({"functions": {"a": loops.retain, 2: loops.retain}}, TypeError, "a string"),
        ({"functions": {"a": lambda model: None}}, TypeError, "'model'; setup gives: encoder"),
        ({"functions": {"a": loops.broken}}, ValueError, "must run, but it raised RuntimeError"),
        ({"functions": {"a": lambda: None}}, ValueError, "Nothing to compare"),
        ({"functions": {"a": VERSIONS["not finite"]}}, ValueError, "not finite"),
        ({"reference": "b"}, ValueError, "'b' is not one of the names: 'a'"),
        ({"other_objective": ["b"]}, ValueError, "'b' is not one of the names"),
        ({"setup": {}}, TypeError, "setup must be a function"),
        ({"setup": lambda: (1, 2)}, TypeError, "must return a dict"),
    ],
)
def test_bad_arguments(changes, kind, message):
    arguments = {"functions": {"a": loops.retain}, "setup": loops.setup, "reference": "a"}
    with pytest.raises(kind, match=message):
        bt.compare(**arguments | changes)


def test_names_stay_text():
    name = "<img src=x></script>\x1b[31m"
    lab = bt.compare({name: loops.retain, "b": loops.detach}, setup=loops.setup, reference=name)
    page = lab._repr_html_()
    assert "<img" not in page
    assert page.count("</script>") == 2
    assert "\x1b" not in page + str(lab)


def test_the_middle_of_a_long_list_is_compared():
    def run(weights, skipped=None):
        sum(each.exp().sum() for n, each in enumerate(weights) if n != skipped).backward()

    def setup():
        return {"weights": [leaf() for _ in range(100)]}

    lab = bt.compare({"a": run, "b": partial(run, skipped=50)}, setup=setup, reference="a")
    assert (lab["b"].verdict, lab["b"].gradients["weights[50]"]) == ("wrong", "missing")


def test_a_step_that_calls_its_parents_is_one_step():
    class Halving(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].grad /= 2
            super().step()

    def run(weight, kind=torch.optim.SGD, scale=0.5):
        counter = torch.nn.Parameter(torch.tensor(0), requires_grad=False)
        optimizer = kind([weight, counter], lr=0.1)
        (weight.exp().sum() * scale).backward()
        optimizer.step()

    functions = {"a": run, "b": partial(run, kind=Halving, scale=1)}
    lab = bt.compare(functions, setup=lambda: {"weight": leaf()}, reference="a")
    assert lab["b"].verdict == "same"


def test_a_setup_that_returns_a_used_leaf_is_refused():
    things = {"weight": leaf()}
    with pytest.raises(ValueError, match="returned the same weight again"):
        bt.compare({"a": descend, "b": descend}, setup=lambda: things, reference="a")


def test_runs_may_share_a_teacher_that_none_steps():
    teacher = leaf()

    def run(weight, teacher, cut=torch.Tensor.detach):
        (weight * cut(teacher)).sum().backward()

    functions = {"a": run, "leaky": partial(run, cut=torch.Tensor.clone), "b": run}
    lab = bt.compare(functions, setup=lambda: {"weight": leaf(), "teacher": teacher}, reference="a")
    assert [each.verdict for each in lab.values()] == ["same", "wrong", "same"]


def test_a_diff_shows_only_lines_that_exist_and_looks_into_a_function_argument():
    def double(value):
        return value * 2

    def triple(value):
        return value * 3

    def run(weight, change, times=1):
        (change(weight) * times).sum().backward()

    functions = {"a": partial(run, change=double), "b": partial(run, change=triple, times=2)}
    frame = bt.compare(functions, setup=lambda: {"weight": leaf()}, reference="a").frame((1,))
    changed = re.findall(r'class="bt-(added|removed)".*?<code[^>]*> *(.*?)</code>', frame)
    assert changed == [("removed", "return value * 2"), ("added", "return value * 3")]
    assert "called with <code>times=2</code>" in frame


def test_every_cited_line_is_printed(lab):
    for index in range(len(lab)):
        assert set() < cited(lab.frame((index,))) <= printed(lab.frame((index,)))


def test_a_late_in_place_error_marks_the_node_that_raises():
    def late(weight):
        for turn in range(4):
            hidden = weight.exp()
            loss = hidden.sum()
            if turn == 3:
                hidden += 1
            loss.backward()

    lab = bt.compare({"a": descend, "b": late}, setup=lambda: {"weight": leaf()}, reference="a")
    assert re.search(r"bt-raiser[^\n]*Exp[^\n]*changed", lab.frame((1,)))
