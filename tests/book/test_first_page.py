"""Applies each diff of the first page to its program, and judges the result by a reference."""

import inspect
import re
import textwrap

import pytest
import torch
from nbformat import v4

from tests.book import first_page_references as references
from tests.support import kernels
from tests.support.running import run_notebook
from tests.support.workbenches import check_every_combination
from tools.book import advice, first_page

NAMES = sorted(path.stem for path in first_page.PROGRAMS.glob("*.py"))
WAYS_TO_FIND_IT = {"print-graphs", "print-grad-fn", "anomaly-mode", "fix"}
# The first line of each loop's body, and what a reader would print there. The last has the old graph.
READS = {
    "closure": ("optimizer.zero_grad()", "target=target, output=output"),
    "derived": ("loss = ", "x=x, scale=scale"),
    "encoder": ("loss = ", "query=query, encoding=encoding"),
    "features": ("loss = ", "target=target, batch=batch"),
    "first": ("state = cell", "x=x, state=state"),
    "jacobian": ("(row,) = ", "x=x, output=output"),
    "lstm_state": ("output, state = ", "x=x, state=state"),
    "optimized_input": ("latent.retain_grad()", "goal=goal, latent=latent"),
    "reset_state": ("for x in sequence:", "sequence=sequence, state=model.state"),
    "rnn_state": ("output, state = ", "x=x, state=state"),
    "running_total": ("for x in episode:", "episode=episode, losses=losses"),
    "stored_value": ("loss = ", "x=x, average=model.average"),
}
FAIL_IN_THE_FIRST_ITERATION = {"gan", "penalty", "two_losses"}


def seeded_run(source):
    torch.manual_seed(0)
    return first_page.run(source)


def before_training(source):
    """A program's last paragraph is the one that trains."""
    return seeded_run(source.rpartition("\n\n")[0])


def trained(names):
    optimizers = [each for each in names.values() if isinstance(each, torch.optim.Optimizer)]
    weights = [weight for each in optimizers for weight in each.param_groups[0]["params"]]
    return weights or list(names.get("rows") or [names["latent"]])


def expected(name, source):
    names, reference = before_training(source), getattr(references, name)
    return reference(*(names[each] for each in inspect.signature(reference).parameters))


def agree(got, wanted):
    return all(torch.allclose(a, b, atol=1e-5) for a, b in zip(got, wanted, strict=True))


def test_every_block_on_the_page_is_tested_here():
    page = first_page.PAGE.read_text(encoding="utf-8")
    assert {block["name"] for block in advice.BLOCK.finditer(page)} == {*NAMES, *WAYS_TO_FIND_IT}
    assert [name for name in NAMES if f"<!-- program: {name} -->" not in page] == ["first"]


@pytest.mark.parametrize("name", NAMES)
def test_a_program_fails_and_its_fix_trains_like_the_reference(name):
    with pytest.raises(RuntimeError, match="a second time"):
        seeded_run(first_page.program(name))
    source = first_page.edited(name)
    assert agree(trained(seeded_run(source)), expected(name, source))


@pytest.mark.parametrize(
    ("name", "layer"), [("rnn_state", "RNN"), ("rnn_state", "GRU"), ("lstm_state", "LSTM")]
)
def test_the_state_is_detached_rightly_for_each_recurrent_layer(name, layer):
    source = first_page.edited(name).replace("nn.GRU", f"nn.{layer}")
    names = seeded_run(source)
    assert type(names["rnn"]).__name__ == layer
    assert agree(trained(names), expected(name, source))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("derived", "log_scale.exp()", "log_scale.exp().detach()"),
        ("gan", "discriminator(fake), ones", "discriminator(fake.detach()), ones"),
        ("penalty", "create_graph", "retain_graph"),
        ("stored_value", "output - average", "output - self.average"),
    ],
)
def test_the_mistakes_that_the_page_warns_of_run_and_are_wrong(name, old, new):
    source = first_page.edited(name)
    assert not agree(trained(seeded_run(source.replace(old, new))), expected(name, source))


def test_the_workbench_shows_the_first_program_and_what_it_really_does():
    body = textwrap.dedent(inspect.getsource(first_page.train).partition("\n")[2])
    assert first_page.program("first").endswith(body)
    seen = check_every_combination(
        first_page.workbench(), first_page.train, first_page.setup, first_page.with_plain_numbers
    )
    assert {"same", "wrong", "failed"} <= seen


def test_printing_grad_fn_points_to_the_state(capsys):
    with pytest.raises(RuntimeError, match="a second time"):
        first_page.run(first_page.printing_graphs())
    first, second = capsys.readouterr().out.splitlines()
    assert first.split() == ["x", "None", "state", "None"]
    assert second.startswith("x None   state <TanhBackward")


@pytest.mark.parametrize("name", sorted(set(NAMES) - FAIL_IN_THE_FIRST_ITERATION))
def test_printing_grad_fn_points_to_the_old_tensor_of_each_program(name, capsys):
    line, arguments = READS[name]
    call = rf"\1print_graphs({arguments})\n\g<0>"
    source = re.sub(rf"(?m)^( +){re.escape(line)}", call, first_page.program(name))
    with pytest.raises(RuntimeError, match="a second time"):
        first_page.run(first_page.pasted("print-graphs", source))
    data, old = capsys.readouterr().out.splitlines()[-1].strip().split("   ")
    assert data.endswith(" None")
    assert "Backward" in old and "None" not in old


@pytest.mark.parametrize("name", NAMES)
def test_anomaly_mode_points_to_a_line_of_each_program(name):
    line = first_page.end_of_anomaly_warning(name).splitlines()[-2].strip()
    assert line in first_page.program(name) and "backward()" not in line


@pytest.mark.slow
@pytest.mark.thorough
def test_the_library_repairs_each_program_in_a_notebook(tmp_path):
    with kernels.started(tmp_path) as kernel:
        for name in NAMES:
            cells = [first_page.program(name)]
            kernel.crash(cells, has_extension=False)
            asked = kernel.run(first_page.blocks()["fix"])
            assert not asked.error and " again" in asked.text, (name, asked)
            kernel.crash(cells, has_extension=False)
            ran = kernel.run(kernel.choose())
            assert not ran.error, (name, ran)


def test_anomaly_mode_points_to_the_line_that_made_the_state():
    assert "state = cell(x, state)" in first_page.end_of_anomaly_warning()
    assert not torch.is_anomaly_enabled()


def test_the_library_asks_for_one_more_run_and_then_gives_the_fix():
    def crash():
        return v4.new_code_cell(
            first_page.program("first"), metadata={"tags": ["raises-exception"]}
        )

    def shown(cell):
        texts = (each.data["text/plain"] for each in cell.outputs if "data" in each)
        return " ".join(" ".join(texts).split())

    advised = [first_page.blocks()["fix"], "bt.fix(1)"]
    fix, choose = map(v4.new_code_cell, advised)
    cells = run_notebook(v4.new_notebook(cells=[crash(), fix, crash(), choose])).cells
    assert "Next, run cell 1 again" in shown(cells[1])
    assert "+ state = state.detach()" in shown(cells[2])
    assert "bt.resume(" in shown(cells[3])
