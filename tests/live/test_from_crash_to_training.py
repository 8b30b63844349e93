"""The five threads and the notebooks that went wrong once, repaired in a real kernel."""

import ast
import re

import pytest

from backward_twice.model.notebooks import cells_in
from tests.fixing.test_the_books_programs import program
from tests.support.case_notebooks import cells_of
from tests.support.cases import TESTS

pytestmark = pytest.mark.slow
NOTEBOOKS = TESTS / "cases" / "notebooks"
BOTH_WAYS = pytest.mark.parametrize("has_extension", [True, False], ids=["recorded", "unrecorded"])

# Every model, optimizer and tensor of data that a variable holds, and the values of the weights.
REMEMBER = """
import copy as _copy, torch as _torch
def _things():
    found = {**globals(), **globals().get("things", {})}
    return {k: v for k, v in found.items() if k[0] != "_"}
_kinds = (_torch.nn.Module, _torch.optim.Optimizer, _torch.utils.data.DataLoader)
_kept = {k: v for k, v in _things().items() if isinstance(v, _kinds)}
_weights = {p: p.detach().clone() for v in _kept.values() if hasattr(v, "parameters") for p in v.parameters()}
"""
SAME_WEIGHTS = "assert _weights and all(_torch.equal(p, value) for p, value in _weights.items())"
SAME_OBJECTS = "assert all(_things()[k] is v for k, v in _kept.items())"


def statements_of(source):
    source = re.sub(r"(?m)^ *[%!].*|^pip .*", "", source).replace("await ", "")
    nodes = ast.parse(re.sub(f"(?m)^{re.match(' *', source)[0]}", "", source)).body
    kinds = (ast.FunctionDef, ast.ClassDef, ast.Import)
    return {ast.unparse(each) for each in nodes if not isinstance(each, kinds)}


def repair(kernel, cells, has_extension, *, before_training=""):
    """From the crash to the end of the repaired run, which is returned."""
    crashed = kernel.crash(cells, has_extension=has_extension)
    if not has_extension:
        kernel.check(REMEMBER)
        said = kernel.run("import backward_twice as bt\nbt.fix()").text
        assert f"run cell {crashed.number} again, and no other cell" in said
        assert "detach" not in said
        kernel.check(SAME_WEIGHTS)
        crashed = kernel.run(cells[-1])
    assert crashed.text.endswith("Then run the new cell that you get."), crashed
    kernel.check(REMEMBER + before_training)
    cell = kernel.choose()
    preparing = re.match(r"(?s).*?resume\(.*?\)", cell)[0]
    assert not kernel.run(preparing, is_typed=False).error
    kernel.check(SAME_WEIGHTS)
    ran = kernel.run(cell)
    assert not ran.error and "As predicted" in ran.text, (cell, ran)
    kernel.check(SAME_OBJECTS)
    assert not any(statements_of(each) & statements_of(cell) for each in cells[:-1]), cell
    return ran


THREADS = {
    "03-thread": "setup()",
    "04-thread": "dict(classifier=nn.Linear(8, 10), labels=labels, epochs=1)",
    "05-thread": "setup(iterations=4)",
    "06-thread": "setup(queries_each=4)",
    "07-thread-leaf": "setup(iterations=4)",
}
AGREE = """
_pairs = [(v, _twins[k]) for k, v in things.items() if isinstance(v, nn.Module)]
for _one, _other in _pairs:
    _torch.testing.assert_close(_one.state_dict(), _other.state_dict())
if "seen" in globals():
    _torch.testing.assert_close(_torch.tensor(seen[-8:-4]), _torch.tensor(seen[-4:]))
else:
    assert not all(_torch.equal(p, value) for p, value in _weights.items())
"""


@BOTH_WAYS
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.thorough] * (n != "04-thread")) for n in THREADS]
)
def test_a_thread_goes_on_as_the_books_own_fix_would(kernel, name, has_extension):
    broken, fixed, _ = program(name)
    *cells, call = cells_of(broken)
    features = ", features=features" * (name == "04-thread")
    if "things" in call:
        cells += call.rsplit("\n", 2)[:2]
    else:
        cells += filter(None, [call.rpartition("broken(")[0].strip()])
        cells += [f"things = {THREADS[name]}", f"broken(**things{features})"]
    repair(kernel, cells, has_extension, before_training="_twins = _copy.deepcopy(things)")
    (right,) = (each for each in cells_of(fixed) if each.startswith("def broken("))
    # Nothing recorded that the encoder changed after it made the features, so those are kept.
    right = right if has_extension else right.replace("features = encoder(images)", "pass")
    kernel.check(f"{right}\nbroken(**_twins{features})\n{AGREE}")


def cells_of_file(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = [source for kind, source in cells_in(text) if kind == "code"]
        # Nothing is to be installed, and a reader never gets to the cell after the crash.
        return [each for each in cells if "pip install" not in each and "TODO" not in each]
    cells = text.replace("%load_ext backward_twice\n", "").split("# %%\n")
    return [each.strip() for each in cells if each.strip()]


@pytest.mark.thorough
@BOTH_WAYS
@pytest.mark.parametrize("path", sorted(NOTEBOOKS.iterdir()), ids=lambda each: each.name)
def test_a_notebook_trains_on_with_what_it_has(kernel, path, has_extension):
    cells = cells_of_file(path)
    if is_loaded := path.stem == "loaded_checkpoint":
        save = (
            "torch.save({k: v * 0 + 0.25 for k, v in LSTM().state_dict().items()}, 'pretrained.pt')"
        )
        cells.insert(2, save)
    repair(kernel, cells, has_extension)
    kernel.check("assert not any(_torch.equal(p, value) for p, value in _weights.items())")
    if is_loaded:  # 42 steps of at most 1e-5
        kernel.check("assert all((p - 0.25).abs().max() < 1e-3 for p in model.parameters())")
        kernel.check("assert all(each['step'] > 40 for each in optimizer.state.values())")
