"""`explain`, `watch` and the IPython extension."""

import gc
import subprocess
import sys
import weakref

import nbformat
import pytest
import torch

import backward_twice as bt
from backward_twice.adapters.api import explaining, latest
from tests.support.running import run_notebook


@pytest.fixture(autouse=True)
def no_earlier_error(monkeypatch):
    monkeypatch.setattr(latest, "_latest", latest._Latest())
    monkeypatch.delattr(sys, "last_value", raising=False)


def broken(references=None):
    weight, state = torch.ones(2, requires_grad=True), torch.ones(2)
    for _ in range(2):
        state = (state * weight).tanh()
        if references is not None:
            references += [weakref.ref(state), weakref.ref(weight)]
        state.sum().backward()


def story(report):
    return [(each.cause, each.carried_by[0]) for each in report.findings]


def test_in_an_except_block_and_with_the_error_later(capsys):
    try:
        broken()
    except RuntimeError as error:
        report, kept = bt.explain(), error
    assert story(report) == story(bt.explain(kept)) == [("unknown", "state")]
    assert not report.findings[0].is_certain
    assert str(report) in capsys.readouterr().err


def test_an_error_that_a_framework_has_wrapped():
    with pytest.raises(ValueError, match="step") as caught:
        try:
            broken()
        except RuntimeError as error:
            raise ValueError("the step failed") from error
    assert story(bt.explain(caught.value)) == [("unknown", "state")]


def test_after_expect_error_with_no_tensor_kept_alive():
    references = []
    with bt.expect_error("second time"):
        broken(references)
    gc.collect()
    assert [each() for each in references] == [None] * 4
    assert story(bt.explain()) == [("unknown", "state")]


def test_a_watch_that_is_never_entered_says_that_it_records_nothing():
    with pytest.warns(UserWarning, match="records nothing"):
        bt.watch()


def test_with_no_error():
    report = bt.explain()
    assert not report.findings
    assert "no error to explain" in str(report)


def test_with_a_foreign_error():
    report = bt.explain(KeyError("lr"))
    assert not report.findings
    assert "KeyError" in str(report)


def test_with_something_that_is_no_error():
    with pytest.raises(TypeError, match="takes an exception"):
        bt.explain("Trying to backward through the graph a second time")


def test_watch_lets_the_error_through_and_is_certain():
    with pytest.raises(RuntimeError, match="second time"), bt.watch() as watching:
        broken()
    assert story(watching.report) == [("carried_state", "state")]
    assert watching.report.findings[0].is_certain


@pytest.mark.parametrize("victim", ["gather", "diagnose"])
def test_a_fault_of_ours_never_replaces_the_users_error(monkeypatch, victim):
    monkeypatch.setattr(explaining, victim, None)
    with pytest.raises(RuntimeError, match="second time"), bt.watch() as watching:
        broken()
    assert "a fault of its own" in str(watching.report)


def test_markup_in_names_and_source_stays_text():
    weight, states = torch.ones(2, requires_grad=True), {"<img src=x>\x1b": torch.ones(2)}
    with pytest.raises(RuntimeError), bt.watch() as watching:
        for key in [*states] * 2:
            states[key] = (states[key] * weight).tanh()  # <script>
            states[key].sum().backward()
    page = watching.report._repr_html_()
    assert "&lt;img" in page
    assert "&lt;script" in page
    assert not any(each in page for each in ("<img src=x", "<script>", "\x1b"))


def test_importing_installs_no_hook_and_a_repl_is_explained():
    typed = """\
import sys, torch
from torch.optim import optimizer
def hooks():
    return (
        sys.excepthook, sys.gettrace(), sys.getprofile(), torch.Tensor.backward,
        torch.autograd._engine_run_backward, torch.overrides.has_torch_function,
        torch._C._len_torch_function_stack(), len(optimizer._global_optimizer_post_hooks),
    )

before = hooks()
weight = torch.ones(2, requires_grad=True)
scale = weight.exp()
for _ in range(2):
    (scale * torch.ones(2)).sum().backward()

import backward_twice as bt
print(hooks() == before, bt.explain().findings[0].carried_by[0])
"""
    done = subprocess.run([sys.executable, "-i"], input=typed, text=True, capture_output=True)
    assert done.stdout.strip() == "True scale", done.stderr


@pytest.mark.slow
def test_the_extension_in_a_real_kernel():
    loop = "for _ in range(2):\n    (model(features) - 1).square().sum().backward()\n    optimizer.step()"
    setup = (
        "encoder, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "features = encoder(torch.ones(2)).tanh()"
    )
    sources = [
        "%load_ext backward_twice\nimport torch, backward_twice as bt",
        setup,
        loop,
        loop,
        "bt.explain()",
        setup + ".detach()",
        loop,
        "%unload_ext backward_twice",
        "print(torch._C._len_torch_function_stack())",
    ]
    tags = {"tags": ["raises-exception"]}
    cells = [nbformat.v4.new_code_cell(each, metadata=tags) for each in sources]
    cells = run_notebook(nbformat.v4.new_notebook(cells=cells)).cells
    reports = [[each.data for each in cell.outputs if "data" in each] for cell in cells]
    assert [len(each) for each in reports] == [0, 0, 1, 1, 1, 0, 0, 0, 0]
    for (report,) in reports[2:5]:
        words = " ".join(report["text/plain"].split())
        assert words.startswith("`features` was computed earlier"), words
        assert words.endswith("Then run the new cell that you get.")
        assert "<svg" in report["text/html"]
    assert not cells[6].outputs
    assert cells[-1].outputs[0].text == "0\n"
