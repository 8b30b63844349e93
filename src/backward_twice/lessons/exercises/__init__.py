"""The checks of the book's exercises. `chapter_03.EXERCISES` holds those named "03-..."."""

from __future__ import annotations

import importlib
import pkgutil

from backward_twice.lessons.exercises.kinds import Exercise, Feedback


def all_exercises() -> dict[str, Exercise]:
    found: dict[str, Exercise] = {}
    for module in pkgutil.iter_modules(__path__):
        if module.name.startswith("chapter_"):
            found.update(importlib.import_module(f"{__name__}.{module.name}").EXERCISES)
    return found


def check(exercise: str, attempt: object) -> Feedback:
    """Check your attempt at an exercise, and say what is wrong with it.

    A wrong attempt raises nothing, so that "Run all" goes on. The result has `passed` and `reason`.
    """
    exercises = all_exercises()
    if exercise not in exercises:
        raise ValueError(f"There is no exercise {exercise!r}. There are: {', '.join(exercises)}.")
    return exercises[exercise].check(attempt)
