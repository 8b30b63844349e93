"""Placement only: a pass here is no GPU run."""

import pytest
from nbclient.exceptions import CellExecutionError
from nbformat import v4

from tests.running import run_notebook
from tools.chapters import all_chapters


@pytest.mark.parametrize("chapter", all_chapters(), ids=lambda chapter: chapter.name)
def test_no_tensor_is_left_on_the_cpu(chapter):
    solved = chapter.notebook(chapter.cells("instructor"))
    ran = run_notebook(solved, prelude="second_device", environment={"BACKWARD_TWICE_STATIC": "1"})
    for cell in ran.cells:
        if cell.cell_type == "code" and "solution" in cell.metadata.get("tags", ()):
            assert "Solved" in cell.outputs[-1].data["text/plain"]


def test_the_simulation_catches_a_forgotten_tensor():
    code = (
        "import torch, backward_twice as bt\n"
        "layer = torch.nn.Linear(2, 2).to(bt.device())\n"
        "layer(torch.ones(2, device=bt.device())).sum().backward()\n"
        "layer(torch.ones(2))"
    )
    with pytest.raises(CellExecutionError, match=r"(?s)--> 4 .*same device"):
        run_notebook(v4.new_notebook(cells=[v4.new_code_cell(code)]), prelude="second_device")
