"""`run` and `fix` on an `.ipynb`, with magics and shell lines as people write them."""

import json
import shutil
import sys

import nbformat
import pytest
from nbformat import v4

from tests.support.cases import TESTS
from tests.support.forking import command, diagnose, fix
from tests.support.running import run_notebook

pytestmark = pytest.mark.slow

LOOP = """\
%%time

for x in data:  # größer
    state = cell(x, state)
    optimizer.zero_grad()
    state.sum().backward()
    optimizer.step()
%env FINISHED=yes"""
CELLS = [
    "%matplotlib inline\n%load_ext autoreload\n!echo hello \\\n  there >> log.txt\nimport torch",
    f"%%{'cmd' if sys.platform == 'win32' else 'bash'}\necho again >> log.txt",
    "words = !echo one\ncell = torch.nn.RNNCell(2, 2)\n%time data = torch.randn(4, 3, 2)",
    "",
    "optimizer = torch.optim.SGD(cell.parameters(), 0.1)\nstate = torch.zeros(3, 2)",
    LOOP,
]


@pytest.fixture
def notebook(tmp_path):
    cells = [v4.new_markdown_cell("# Title"), *map(v4.new_code_cell, CELLS)]
    cells[1].outputs = [v4.new_output("display_data", {"application/json": {"source": ["x"]}})]
    nbformat.write(v4.new_notebook(cells=cells), tmp_path / "my notes.ipynb")
    return tmp_path / "my notes.ipynb"


def test_run_names_the_cell_and_the_line_as_they_were_typed(notebook):
    outcome = diagnose(notebook)
    assert (outcome.code, outcome.first["carried_by"]) == (1, ["state"])
    assert outcome.first["created"]["line"] == 4
    assert "  cell 6\n" in outcome.err
    logged = (notebook.parent / "log.txt").read_text().splitlines()
    # cmd.exe keeps the spaces that a POSIX shell drops.
    assert [line.split() for line in logged] == [["hello", "there"], ["again"]]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: json.dumps(json.loads(text), separators=(",", ":")).encode(),
    ],
    ids=["jupyter", "windows", "one line"],
)
def test_write_adds_one_line_to_one_cell_and_changes_no_other_byte(notebook, saved):
    before = saved(notebook.read_text(encoding="utf-8"))
    notebook.write_bytes(before)
    assert fix("--write", "--choose", 1, notebook).code == 0
    after, added = notebook.read_bytes(), b'"    state = state.detach()\\n",'
    head, _, tail = after.partition(added)
    assert head + tail.lstrip() == before
    assert notebook.with_suffix(".ipynb.orig").read_bytes() == before
    assert not (notebook.parent / "log.txt").exists()


@pytest.mark.thorough
def test_the_written_notebook_runs_in_a_real_kernel(notebook):
    fix("--write", "--choose", 1, notebook)
    ran = run_notebook(notebook, folder=notebook.parent)
    assert "FINISHED=yes" in str(ran.cells[-1].outputs)


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"worksheets": []}', b"\xff\xfe"])
def test_a_file_that_is_no_notebook_is_refused(notebook, content):
    notebook.write_bytes(content)
    outcome = command("run", notebook)
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert "not a Jupyter notebook" in outcome.err


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["await", "indented", "later", "pip"])
def test_whatever_ipython_runs_is_repaired(name, tmp_path):
    path = shutil.copy(TESTS / "cases" / "notebooks" / f"{name}.ipynb", tmp_path)
    assert fix("--write", "--choose", 1, path).code == 0
    loop = next(each for each in nbformat.read(path, 4).cells if "backward" in each.source)
    step, detach = loop.source.rstrip().split("\n")[-2:]
    assert detach == step.replace("opt.step()", "h = h.detach()")
