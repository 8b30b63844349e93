"""The Colab copies, alone in an empty folder, under Colab's versions of the notebook stack.

This is not Colab itself, and its Python and torch are those of the other tests.
"""

import json
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError
from nbformat import v4

from backward_twice import lessons
from backward_twice.views.widgets.widget import VIEW_TYPE
from tests.environments.creating import Environment, pinned
from tests.live import test_from_crash_to_training as live
from tests.support import kernels
from tests.support.running import run_notebook
from tools.book import first_page, gpu_notebook
from tools.book.address import Address
from tools.book.chapters import Chapter, all_chapters
from tools.book.wheel import WHEEL_NAME
from tools.record import listed_behaviours

pytestmark = [pytest.mark.environments, pytest.mark.xdist_group("colab")]
COLAB = Path(__file__).with_name("colab.txt").read_text(encoding="utf-8").split()
ALSO_THERE = (
    "torch",
    "graphviz",
    "cloudpickle",
    "matplotlib",
    "scikit-learn",
    "transformers",
    "diffusers",
    "accelerate",
)


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colab")
    environment = Environment(folder, *COLAB, *pinned(*ALSO_THERE))
    # Colab's images hold packages that disagree. Here it is one that torch needs.
    environment.pip("install", "--no-deps", "sympy==1.13.1")
    assert "torch" in environment.run("-m", "pip", "check", check=False).stdout
    yield environment
    shutil.rmtree(folder)


@pytest.mark.parametrize("chapter", all_chapters(), ids=lambda chapter: chapter.name)
def test_the_file_behind_a_button_runs_alone_and_upgrades_nothing(colab, site, chapter, tmp_path):
    button = (Address.find() or Address("owner", "repository")).colab(f"colab/{chapter.path.name}")
    colab.pip("uninstall", "--yes", "torchviz")
    before = colab.versions()
    assert not any(each.startswith(("backward", "torchviz")) for each in before)

    # The root of the gh-pages branch is the built site.
    copy = site / button.partition("/blob/gh-pages/")[2]
    ran = run_notebook(copy, folder=tmp_path, python=colab.python)

    outputs = [output for cell in ran.cells for output in cell.get("outputs", ())]
    assert "Ready: torch" in "".join(output.text for output in ran.cells[0].outputs)
    assert [each.text for each in outputs if each.get("name") == "stderr"] == []
    html = [each.data for each in outputs if "text/html" in each.get("data", {})]
    assert not any('class="bt-missing"' in each["text/html"] for each in html)
    views = sum(VIEW_TYPE in each.get("data", {}) for each in outputs)
    assert views == sum('class="bt-widget"' in each["text/html"] for each in html)
    has_torchviz = any('class="bt-torchviz"' in each["text/html"] for each in html)
    assert has_torchviz or not "03" <= chapter.number <= "07"
    assert before <= colab.versions()


@pytest.mark.parametrize("name", ["gan_with_helpers.py", "state_on_module.py"])
def test_a_crash_is_repaired_in_colabs_ipython(colab, name, tmp_path):
    with kernels.started(tmp_path, colab.python) as kernel:
        live.repair(kernel, live.cells_of_file(live.NOTEBOOKS / name), has_extension=False)


def test_both_commands_work_in_a_copy(colab, site, tmp_path):
    copy = nbformat.read(site / "colab" / all_chapters()[0].path.name, as_version=4)
    (tmp_path / "train.py").write_text(first_page.program("first"), encoding="utf-8")
    lines = [
        "!backward-twice run train.py",
        f"!{colab.python} -m backward_twice fix --unprotected train.py",
    ]
    copy.cells[1:] = map(v4.new_code_cell, lines)
    for cell in run_notebook(copy, folder=tmp_path, python=colab.python).cells[1:]:
        assert "state = state.detach()" in "".join(each.text for each in cell.outputs)


def test_the_notebook_for_a_gpu_writes_a_record_of_what_passed(colab, site, tmp_path, monkeypatch):
    failing = v4.new_code_cell("assert 1 == 2", metadata={"tags": ["shows-nonsense"]})
    cells = [failing, v4.new_code_cell("1 / 0")]
    chapters = [all_chapters()[0], Chapter("99-wrong", v4.new_notebook(cells=cells))]
    notebook = gpu_notebook.gpu_notebook(chapters, site / WHEEL_NAME, None)
    on_the_cpu = {"BACKWARD_TWICE_DEVICE": "cpu"}
    run_notebook(notebook, folder=tmp_path, python=colab.python, environment=on_the_cpu)

    assert [each.name for each in tmp_path.iterdir()] == ["cpu-record.json"]
    written = json.loads((tmp_path / "cpu-record.json").read_bytes())
    passing = [name for name in listed_behaviours() if name.startswith("01/")]
    assert written["behaviours"] == dict.fromkeys(passing, "passed") | {
        "99/shows-nonsense": "failed",
        "99/other-cells": "failed",
    }
    monkeypatch.setattr(lessons.record, "GPU_RECORD", tmp_path / "cpu-record.json")
    assert re.match(r"On cpu .* 2 failed", str(lessons.gpu_record()))


def test_the_notebook_for_a_gpu_stops_where_there_is_none(colab, site, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "-1", "BACKWARD_TWICE_DEVICE": ""}
    copy = site / "colab" / gpu_notebook.NAME
    with pytest.raises(CellExecutionError, match=r"RuntimeError.*There is no GPU here"):
        run_notebook(copy, folder=tmp_path, python=colab.python, environment=hidden)
    assert list(tmp_path.iterdir()) == []
