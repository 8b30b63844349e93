import ast
import importlib
import re

import pytest

from backward_twice import lessons
from backward_twice.lessons.exercises import all_exercises
from backward_twice.lessons.exercises.kinds import Repair
from tests.attempts.chapter_03 import LSTM_MISTAKES, carrying
from tools.book.chapters import all_chapters, tags_of

CHEATS = ("retain_graph", "detach everything", "drop a loss")


def exercise_cells():
    found = {}
    for chapter in all_chapters():
        code = [cell for cell in chapter.source.cells if cell.cell_type == "code"]
        setup = next(cell.source for cell in code if "setup" in tags_of(cell))
        for cell in code:
            for role in {"starter", "solution"}.intersection(tags_of(cell)):
                name = re.search(r'lessons\.check\(\s*"([^"]+)"', cell.source)[1]
                found.setdefault(name, {"setup": setup})[role] = cell.source
    return found


CELLS = exercise_cells()
REPAIRS = [name for name, exercise in all_exercises().items() if isinstance(exercise, Repair)]


def run_cell(name, role):
    namespace = {}
    exec(CELLS[name]["setup"], namespace)
    tree = ast.parse(CELLS[name][role])
    check = ast.Expression(tree.body.pop().value)
    exec(compile(tree, "<cell>", "exec"), namespace)
    return eval(compile(check, "<cell>", "eval"), namespace)


def attempts(name):
    return importlib.import_module(f"tests.attempts.chapter_{name[:2]}").ATTEMPTS[name]


def test_every_check_has_its_exercise_and_there_are_enough():
    assert set(CELLS) == set(all_exercises())
    assert len(CELLS) >= 25
    assert sum(name < "08" for name in CELLS) >= 14


@pytest.mark.slow
@pytest.mark.parametrize("name", CELLS)
def test_the_starter_fails_and_the_solution_passes(name):
    starter, solution = run_cell(name, "starter"), run_cell(name, "solution")
    assert not starter.passed
    # A typo in the starter would fail too, but not with one of the errors that the book teaches.
    is_taught = re.search("second time|freed|in place|inplace|no graph|grad_fn", starter.reason)
    assert is_taught or not re.search(r"Error\b|raise", starter.reason), starter.reason
    assert solution.passed, solution.reason


@pytest.mark.parametrize("name", REPAIRS)
def test_another_right_answer_passes(name):
    feedback = lessons.check(name, attempts(name)["another right answer"])
    assert feedback.passed, feedback.reason


@pytest.mark.slow
@pytest.mark.parametrize("name", REPAIRS)
def test_each_cheat_is_refused_with_a_reason(name):
    cheats = {label: each for label, each in attempts(name).items() if "right" not in label}
    assert set(CHEATS) <= set(cheats)
    tried = {label: cheat for label, cheat in cheats.items() if callable(cheat)}
    assert tried
    for label, cheat in tried.items():
        feedback = lessons.check(name, cheat)
        assert not feedback.passed, label
        assert re.search("gradient|does not train|freed|in place|no graph", feedback.reason), (
            feedback.reason
        )


@pytest.mark.parametrize("words", LSTM_MISTAKES)
def test_a_refusal_points_to_the_mistake_that_was_made_and_to_no_other(words):
    feedback = lessons.check("03-lstm-state", LSTM_MISTAKES[words])
    assert not feedback.passed
    assert [each for each in LSTM_MISTAKES if each in feedback.reason] == [words], feedback.reason


def test_a_hunt_does_not_name_the_tensor_to_hunt_for():
    assert run_cell("13-hunt-1", "starter").reason.endswith("has freed.")


def test_no_mistake_is_named_if_the_runs_prove_none():
    halved = carrying(lambda h, c: (h.detach() / 2, c.detach() / 2))
    assert lessons.check("03-lstm-state", halved).reason.endswith("from step 2.")


@pytest.mark.parametrize("attempt", [None, "text", 3, [[]], lambda wrong_name: None])
@pytest.mark.parametrize("name", [REPAIRS[0], min(set(all_exercises()) - set(REPAIRS))])
def test_a_strange_attempt_is_refused_without_raising(name, attempt):
    assert not lessons.check(name, attempt).passed
