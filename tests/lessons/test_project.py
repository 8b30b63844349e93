"""Chapter 13's project, as a learner uses it."""

import subprocess
import sys

import pytest

from backward_twice import lessons
from tests.attempts import river
from tests.support.forking import fix


def write(folder, edits=()):
    lessons.write_project(folder)
    for name, old, new in edits:
        source = (folder / name).read_text(encoding="utf-8")
        assert source.count(old) == 1, old
        (folder / name).write_text(source.replace(old, new), encoding="utf-8")


def contents(folder):
    return {each: each.is_file() and each.read_bytes() for each in folder.rglob("*")}


def train(folder, *options):
    command = [sys.executable, "train.py", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def test_writing_again_keeps_edits_and_brings_back_a_deleted_file(tmp_path, capsys):
    write(tmp_path, river.SOLVED)
    before = contents(tmp_path)
    (tmp_path / "data.py").unlink()
    lessons.write_project(tmp_path)
    assert contents(tmp_path) == before
    assert "Kept your model.py, train.py and trainer.py" in capsys.readouterr().out


def test_a_check_with_no_folder_says_how_to_get_it_and_writes_nothing(tmp_path):
    assert "lessons.write_project(" in lessons.check("13-river", tmp_path / "river").reason
    assert not contents(tmp_path)


@pytest.mark.parametrize("attempt", [None, 3, [[]], print])
def test_a_strange_attempt_is_refused_without_raising(attempt):
    assert "folder" in lessons.check("13-river", attempt).reason


@pytest.mark.slow
def test_a_repaired_project_learns_and_resumes_and_the_check_leaves_its_files_alone(tmp_path):
    write(tmp_path, river.ANOTHER_RIGHT_ANSWER)
    first, later = train(tmp_path, "--epochs", "1"), train(tmp_path, "--resume")
    assert later.startswith("epoch 2:")
    assert float(later.split()[-1]) < float(first.split()[-1])
    before = contents(tmp_path)
    assert tmp_path / "checkpoints" / "last.pt" in before
    feedback = lessons.check("13-river", tmp_path)
    assert feedback.passed, feedback.reason
    assert contents(tmp_path) == before


@pytest.mark.thorough
@pytest.mark.parametrize("words", river.REFUSED)
def test_a_refusal_points_to_the_mistake_that_was_made(words, tmp_path):
    write(tmp_path, river.REFUSED[words])
    feedback = lessons.check("13-river", tmp_path)
    assert not feedback.passed
    assert [each for each in river.REFUSED if each in feedback.reason] == [words], feedback.reason


@pytest.mark.thorough
def test_fix_repairs_both_bugs_and_tells_each_with_its_own_cost(tmp_path):
    write(tmp_path)
    outcome = fix("--write", "--choose", "1", "train.py", folder=tmp_path)
    feedback = lessons.check("13-river", tmp_path)
    assert feedback.passed, feedback.reason
    assert len(outcome.passed) == 2
    assert (
        "Which of these do you mean? 1. Compute `model.influence` every time, and do not keep it. "
        "That takes the time which the cache saved. There is another problem. `trainer.emphasis` "
        "carries the graph of an earlier iteration into this one. Detach `trainer.emphasis` where "
        "it is stored. No gradient then reaches an earlier iteration."
    ) in " ".join(outcome.err.split())
    assert "Detach `trainer.emphasis`" in outcome.passed[0]["text"]
