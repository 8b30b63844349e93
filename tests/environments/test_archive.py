"""A learner's set-up: the archive's requirements, in an environment that has nothing else."""

import shutil

import pytest

from tests.environments.creating import Environment
from tests.support.running import run_notebook
from tools.book.chapters import tags_of

pytestmark = pytest.mark.environments


@pytest.fixture
def learner(archive):
    folder = archive / ".venv"
    yield Environment(folder, "-r", "requirements.txt", start=archive)
    shutil.rmtree(folder)


def test_the_doctor_is_content_and_a_student_notebook_runs_with_no_network(archive, learner):
    said = learner.run("-m", "backward_twice", "doctor").stdout.splitlines()
    assert [line.split()[0] for line in said] == ["ok"] * 6
    assert learner.run("-m", "jupyterlab", "--version").stdout

    start = run_notebook(archive / "student" / "00-start.ipynb", python=learner.python)
    assert start.cells[1].outputs[-1].text.splitlines()[-1] == "Ready"

    path = archive / "student" / "03-fed-back-output.ipynb"
    offline = {"PIP_NO_INDEX": "1"}
    ran = run_notebook(path, folder=path.parent, python=learner.python, environment=offline)
    assert "Installing" not in str(ran.cells[0].outputs)
    checks = [c.outputs[-1].data["text/plain"] for c in ran.cells if "starter" in tags_of(c)]
    assert checks[0].startswith("Not yet.")
    assert "bt-torchviz" in str(ran.cells)
