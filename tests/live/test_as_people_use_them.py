"""Cells that run twice or out of order, typos, edits by hand, and runs that go wrong."""

import json

import pytest

import backward_twice as bt
from backward_twice import lessons

pytestmark = pytest.mark.slow

DATA = """\
import torch
from torch import nn
import backward_twice as bt

torch.manual_seed(0)
data = torch.randn(4, 3, 2)"""
STATEFUL = """\
class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(2, 2)
        self.state = torch.zeros(3, 2)

    def forward(self, x):
        self.state = self.cell(x, self.state)
        return self.state.sum()"""
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), 0.1)"
LOOP = """\
for x in data:
    loss = {}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()"""
STATE = [DATA, STATEFUL, "model = Stateful()", OPTIMIZER, LOOP.format("model(x)")]
SCALE = [
    DATA,
    "model = nn.Linear(2, 1)\nlog_scale = torch.zeros(1, requires_grad=True)",
    "optimizer = torch.optim.SGD([*model.parameters(), log_scale], 0.1)",
    "scale = log_scale.exp()",
    LOOP.format("(scale * model(x)).square().mean()"),
]


def test_the_answers_outlive_a_typo_and_a_second_crash_but_not_a_run_that_works(kernel):
    answer = "model.state = model.state.detach()"
    assert answer in kernel.crash(STATE).text
    assert "not defined" in kernel.run("modle").error
    assert answer in kernel.run("bt.explain()").text
    again = kernel.run(STATE[-1])
    assert answer in again.text and f"cell {again.number}, line 5" in again.text
    kernel.run("nn.Linear(1, 1)(torch.ones(1)).backward()")  # another program's run
    ran = kernel.run(kernel.choose())
    assert (
        f"trained `model.cell`. To keep the fix, make the same edit in cell {again.number}."
        in ran.text
    )
    assert "no crash to repair" in kernel.run("bt.fix()").text
    assert "no error to explain" in kernel.run("bt.explain()").text


@pytest.mark.thorough
def test_a_typo_before_the_library_is_imported_loses_nothing_and_recording_ends_again(kernel):
    kernel.crash(STATE, has_extension=False)
    kernel.run("modle")
    assert "run the cell that crashed again" in kernel.run("bt.fix()").text
    assert "Should each iteration go on" in kernel.run(STATE[-1]).text
    assert "As predicted" in kernel.run(kernel.choose()).text
    assert kernel.check("print(torch._C._len_torch_function_stack())") == "0"


@pytest.mark.thorough
def test_an_unrecorded_value_from_another_cell_is_not_silently_frozen(kernel):
    kernel.crash(SCALE, has_extension=False)
    assert "Next, run `bt.fix()`" in kernel.run("bt.explain()").text
    kernel.run("bt.fix()")
    assert "1. Compute `scale` again" in kernel.run(SCALE[-1]).text
    kernel.check("start = log_scale.item()")
    assert "trained `log_scale` and `model`" in kernel.run(kernel.choose()).text
    kernel.check("assert log_scale.item() != start")


@pytest.mark.thorough
def test_a_second_problem_gets_its_own_question_and_is_not_cleared_away(kernel):
    cells = [*STATE[:3], SCALE[1].partition("\n")[2], *SCALE[2:4], LOOP.format("scale * model(x)")]
    kernel.crash(cells)
    assert "a second time" in kernel.run(kernel.choose()).error
    assert "trained `log_scale` and `model.cell`" in kernel.run(kernel.choose()).text


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("log_scale.exp()", "log_scale.exp().detach()", "`log_scale` got no gradient"),
        (
            "optimizer.step()",
            "torch.optim.SGD([log_scale], 0.1).step()",
            "no optimizer updated `model`",
        ),
    ],
)
def test_a_run_that_trains_something_else_is_said_loudly(kernel, old, new, said):
    kernel.crash(SCALE)
    ran = kernel.run(kernel.choose().replace(old, new))
    assert f"This does NOT train as predicted. In 4 backward calls, {said}." in ran.text
    assert "bt-error" in ran.html


@pytest.mark.thorough
def test_an_edit_by_hand_reaches_the_model_that_exists(kernel):
    kernel.crash(STATE)
    kernel.check("weight = model.cell.weight_ih")
    kernel.run(STATEFUL.replace("(x, self.state)", "(x, self.state.detach())"))
    said = kernel.run(STATE[-1]).text
    assert "still holds the graph from the crash before" in said
    assert "`Stateful` was defined again in cell 7" in said
    assert "with no error" in kernel.run(kernel.choose()).text
    kernel.check("assert type(model) is Stateful and model.cell.weight_ih is weight")


@pytest.mark.thorough
def test_an_edited_method_reaches_subclasses_and_bound_methods(kernel, tmp_path):
    library = "import torch\n\ndef fit(step, optimizer):\n    for _ in range(4):\n        step().backward()\n"
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "fitting.py").write_text(f"{library}        optimizer.step()\n")
    cells = [
        f"{DATA}\nimport sys\nsys.path.append('site-packages')\nimport fitting",
        STATEFUL.replace("        return", "        super().train()\n        return"),
        "class Child(Stateful):\n    pass",
        f"import functools\nmodel = Child()\nstep = functools.partial(model.forward, data[0])\n{OPTIMIZER}",
        "fitting.fit(step, optimizer)",
    ]
    kernel.crash(cells)
    cell = kernel.choose()
    assert "class Stateful" in cell
    assert "As predicted" in kernel.run(cell).text
    kernel.check("assert isinstance(model, Stateful)")


@pytest.mark.thorough
def test_an_edit_of_an_imported_file_is_made_in_memory_only(kernel, tmp_path):
    source = """\
def fit(cell, data, optimizer, state=None):
    for x in data:
        state = cell(x, state)
        state.sum().backward()
        optimizer.step()
"""
    (tmp_path / "training.py").write_text(source)
    kernel.crash(
        [
            DATA,
            f"from training import fit\nmodel = nn.RNNCell(2, 2)\n{OPTIMIZER}",
            "fit(model, data, optimizer)",
        ]
    )
    assert "make the same edit in training.py" in kernel.run(kernel.choose()).text
    assert (tmp_path / "training.py").read_text() == source


@pytest.mark.thorough
def test_a_cell_that_ran_twice_is_named_as_the_cause_and_by_its_new_number(kernel):
    cells = [*SCALE[:3], "loss = model(data[0]).tanh().sum()", "loss.backward()", "loss.backward()"]
    crashed = kernel.crash(cells)
    assert f"cell {crashed.number} ran a second time" in crashed.text
    assert "iteration 1" not in crashed.text
    assert "As predicted" in kernel.run(kernel.choose()).text
    kernel.check(
        "x = data[0]\ntorch.testing.assert_close(model.bias.grad, (1 - model(x).tanh() ** 2).sum(0))"
    )


@pytest.mark.thorough
def test_two_backward_calls_in_two_cells_give_the_gradient_of_both(kernel):
    forward = "hidden = model(data[0]).tanh()\nfirst = hidden.sum()\nsecond = hidden.square().sum()"
    kernel.crash([*SCALE[:2], forward, "first.backward()", "second.backward()"])
    assert not kernel.run(kernel.choose()).error
    kernel.check(
        "h = model(data[0]).tanh().detach()\n"
        "torch.testing.assert_close(model.bias.grad, ((1 + 2 * h) * (1 - h**2)).sum(0))"
    )


@pytest.mark.thorough
def test_an_unrecorded_cell_with_one_backward_never_passes_for_right(kernel):
    cells = [*SCALE[:3], "loss = model(data[0]).tanh().sum()", "loss.backward()", "loss.backward()"]
    kernel.crash(cells, has_extension=False)
    kernel.run("bt.fix()")
    assert "No gradient went through `loss`" in kernel.run(cells[-1]).text
    assert "`bt.fix(1)`" in kernel.run(cells[-1]).text


@pytest.mark.thorough
def test_a_second_before_after_blames_the_earlier_call(kernel):
    for each in (*SCALE[:2], "loss = model(data[0]).tanh().sum()", "bt.before_after(loss)"):
        first = kernel.run(each)
    assert (
        f"on cell {first.number}, line 1 freed" in kernel.run("print()\nbt.before_after(loss)").text
    )
    assert "on an earlier run of this line freed" in kernel.run("bt.before_after(loss)").text


@pytest.mark.thorough
def test_an_edit_of_a_constructor_is_not_offered_as_a_cell(kernel, tmp_path):
    scaled = STATEFUL.replace("torch.zeros(3, 2)", "nn.Parameter(torch.ones(3, 2)).exp()")
    scaled = scaled.replace(
        "self.state = self.cell(x, self.state)\n        return self.state",
        "return self.cell(x, self.state)",
    )
    said = kernel.crash([DATA, scaled, *STATE[2:]]).text
    assert "The objects that exist cannot take this edit" in said
    assert said.endswith("For answers 1 and 3, make the edit yourself.")
    assert kernel.run("bt.fix(1)").new_cells == []
    kernel.check("bt.explain().save('report.json')")
    fixes = json.loads((tmp_path / "report.json").read_bytes())["findings"][0]["fixes"]
    assert [bool(each["cell"]) for each in fixes][:2] == [False, True]
    assert "There is no answer 7" in kernel.run("bt.fix(7)").error
    assert "before the kernel was restarted" in kernel.run("bt.resume('000000')").error


@pytest.mark.thorough
def test_the_last_line_puts_an_edit_by_hand_before_a_cell_that_stops_training(kernel):
    derived = (
        "self.raw = nn.Parameter(torch.ones(3, 2))\n"
        "        factor = 2\n"  # only the constructor has it, so the fix must store it
        "        self.state = (factor * self.raw).exp()"
    )
    scaled = STATEFUL.replace("self.state = torch.zeros(3, 2)", derived).replace(
        "self.state = self.cell(x, self.state)\n        return self.state",
        "return self.cell(x, self.state)",
    )
    said = kernel.crash([DATA, scaled, *STATE[2:]]).text
    assert "Warning: No loss then trains `model.raw`." in said
    assert said.endswith(
        "Next, make the edit of answer 1 yourself. "
        "Run `bt.fix(2)` only if you want what its warning says."
    ), said


@pytest.mark.thorough
def test_colab_gets_a_scratch_cell_from_a_button_and_from_a_call(kernel):
    kernel.check(
        "import sys, unittest.mock\ncolab = unittest.mock.MagicMock()\n"
        "sys.modules.update(dict.fromkeys(['google.colab', 'google.colab._message', 'google.colab.output'], colab))"
    )
    token = kernel.crash(STATE).html.partition('class="bt-choose" value="')[2][:6]
    assert "in the scratch pane" in kernel.run("bt.fix(1)").text
    kernel.check(f"colab.register_callback.call_args.args[1]({token!r})")
    kernel.check(
        "one, other = colab.send_request.call_args_list\n"
        "assert one == other and one.args[0] == 'add_scratch_cell'"
    )
    assert "As predicted" in kernel.run("exec(one.args[1]['content'])").text


def test_outside_a_notebook_it_names_the_command():
    with pytest.raises(RuntimeError, match="backward-twice fix"):
        bt.fix()


def test_the_error_of_an_exercises_check_is_the_one_to_explain():
    def train(embed, optimizer, examples, batches):
        prototypes = embed(examples).mean(1)
        for queries, _ in batches:
            (embed(queries) @ prototypes.T).sum().backward()
            optimizer.step()

    lessons.check("12-prototypes", train)
    assert bt.explain().findings[0].carried_by[0] == "prototypes"
