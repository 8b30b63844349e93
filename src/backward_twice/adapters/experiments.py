"""`replay` and `compare`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from backward_twice.analysis.gradients import compare_gradients, has_any
from backward_twice.analysis.verdicts import Result, verdict_of
from backward_twice.capture.leaves import starting_alike
from backward_twice.capture.running import Function, Setup, source_of
from backward_twice.capture.timeline import record_timeline
from backward_twice.capture.trial import Trial, run_trial, time_run
from backward_twice.views import figures
from backward_twice.views.lab import Comparison, Version
from backward_twice.views.picture import Picture
from backward_twice.views.stepper import Stepper


def replay(function: Function, *, setup: Setup | None = None) -> Stepper:
    """Run a loop, and return a widget that steps through it with the graph beside each line.

    `setup` is as in `compare`. An error becomes the last step, and the widget's `error`.
    The first three iterations are recorded; a longer run is marked as cut.
    """
    return Stepper(record_timeline(function, setup))


def compare(
    functions: Mapping[str, Function],
    *,
    setup: Setup,
    reference: str,
    other_objective: Iterable[str] = (),
) -> Comparison:
    """Run several versions of a loop, and judge each by its gradients.

    `setup()` returns a dict of modules, optimizers and tensors. It is called afresh, from one
    seed, for each run, and a function takes what it needs from it as keyword arguments.

    Gradients are copied before every optimizer step, and at the end for leaves that no optimizer
    stepped. They are compared with those of the function that `reference` names. A mismatch is
    "wrong", unless `other_objective` names that function: then it is "different". An exception is
    a result too. Diffs are against the first function, and times come from unobserved runs.

    A gradient is "same" within 1e-4 of its own norm in float32 (2e-3 on a GPU), or within rounding
    of all gradients together: 1e-7 of their norm. Use float64 to judge one that is smaller still.
    """
    if not isinstance(functions, Mapping) or not functions:
        raise TypeError('compare() needs a dict of names and functions: {"broken": broken, ...}.')
    for name, function in functions.items():
        if not (isinstance(name, str) and callable(function)):
            raise TypeError(
                f"compare() needs a string and a function for each version, not {name!r} and "
                f"{type(function).__name__}. Pass the function itself, without ()."
            )
    others = {other_objective} if isinstance(other_objective, str) else set(other_objective)
    for name in (reference, *others):
        if not isinstance(name, str) or name not in functions:
            raise ValueError(
                f"{name!r} is not one of the names: {', '.join(map(repr, functions))}."
            )
    setup = starting_alike(setup)
    wanted = run_reference(functions[reference], setup, reference)
    results, versions = {}, {}
    for name, function in functions.items():
        trial = wanted if name == reference else run_trial(function, setup)
        matches = {} if trial.error else compare_gradients(trial.gradients, wanted.gradients)
        results[name] = Result(
            verdict=verdict_of(trial.error, matches, name in others),
            error=trial.error,
            matches=matches,
            peak_bytes=trial.peak_bytes,
            nodes_run=trial.nodes_run,
            seconds=None if trial.error else time_run(function, setup),
        )
        versions[name] = Version(source_of(function)[1], picture_of(trial), trial.was_cut)
    return Comparison(results, versions, reference)


def run_reference(function: Function, setup: Setup, name: str) -> Trial:
    trial = run_trial(function, setup)
    if trial.error:
        raise ValueError(f"The reference {name!r} must run, but it raised {trial.error}")
    if not has_any(trial.gradients):
        raise ValueError(
            f"Nothing to compare: {name!r} took no optimizer step with a gradient, and left no "
            ".grad on a leaf that setup() returned."
        )
    if any(
        m.status != "same" for m in compare_gradients(trial.gradients, trial.gradients).values()
    ):
        raise ValueError(f"Nothing to compare with: the gradients of {name!r} are not finite.")
    return trial


def picture_of(trial: Trial) -> Picture | None:
    if trial.error and trial.error.failure and trial.error.failure.graph.nodes:
        return figures.failure_picture(trial.error.failure, with_history=False)
    return figures.calls_picture(trial.graphs) if trial.graphs else None
