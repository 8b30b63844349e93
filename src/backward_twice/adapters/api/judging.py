"""Runs versions of a loop against a reference. The lab, the workbench and the exercises use it."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from backward_twice.analysis.gradients import Follower, Match, has_any_gradient, is_finite
from backward_twice.analysis.verdicts import Result, verdict_of, waste_of
from backward_twice.capture.runs.running import Function, Setup
from backward_twice.capture.runs.trial import run_trial
from backward_twice.model.journal import Journal
from backward_twice.model.runs import Trial

NOT_REPEATABLE = (
    "the reference gives other gradients each time that it runs. It may draw random numbers from "
    "a generator of its own, or keep something from one run to the next"
)


@dataclass(frozen=True)
class Judged:
    trial: Trial
    result: Result


def judge(
    functions: Mapping[str, Function],
    setup: Setup,
    reference: str,
    other_objective: Container[str] = (),
) -> dict[str, Judged]:
    """`reference` is one of the functions' names."""
    with contextlib.closing(Journal()) as journal:
        wanted = _run_reference(functions[reference], setup, journal, reference)
        runs = {
            name: _follow(function, setup, journal)
            for name, function in functions.items()
            if name != reference
        }
        # A version that matches has shown that the reference repeats. Else it must show that itself.
        agreeing = (found for trial, found in runs.values() if _agree(trial, found))
        again = next(agreeing, None)
        repeats = again is not None
        if again is None:
            trial, again = _follow(functions[reference], setup, journal)
            repeats = verdict_of(trial.error, again, False) in ("same", "unknown")
    own = {
        name: Match("same", 0.0, updates=m.updates) for name, m in again.items() if not m.is_stray
    }
    runs[reference] = (wanted, own)
    right = {name: trial for name, (trial, found) in runs.items() if _agree(trial, found)}
    judged = {}
    for name in functions:
        trial, matches = runs[name]
        if not repeats:
            matches = dict.fromkeys(matches, Match("unknown", 0.0, NOT_REPEATABLE))
        verdict = verdict_of(trial.error, matches, name in other_objective)
        result = Result(verdict, trial.error, matches, trial.peak_bytes, trial.nodes_run, None)
        result = replace(result, variables=trial.variables | wanted.variables)
        if verdict == "unknown":
            doubt = next(each.detail for each in matches.values() if each.status == "unknown")
            result = replace(result, doubt=doubt)
        elif verdict == "same":
            result = replace(result, waste=waste_of(trial, matches, right))
        judged[name] = Judged(trial, result)
    return judged


def _agree(trial: Trial, matches: Mapping[str, Match]) -> bool:
    return verdict_of(trial.error, matches, False) == "same"


def _follow(function: Function, setup: Setup, journal: Journal) -> tuple[Trial, dict[str, Match]]:
    follower = Follower(journal)
    trial = run_trial(function, setup, follower)
    return trial, {} if trial.error else follower.matches()


def _run_reference(function: Function, setup: Setup, journal: Journal, name: str) -> Trial:
    trial = run_trial(function, setup, journal)
    if trial.error:
        raise ValueError(f"The reference {name!r} must run, but it raised {trial.error}")
    if not has_any_gradient(journal):
        raise ValueError(
            f"Nothing to compare: {name!r} made no update with a gradient, and left no "
            ".grad on a leaf that setup() returned."
        )
    if not is_finite(journal):
        raise ValueError(f"Nothing to compare with: the gradients of {name!r} are not finite.")
    return trial
