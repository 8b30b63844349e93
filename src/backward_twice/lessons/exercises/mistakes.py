"""Finds out which mistake gave an attempt its wrong gradients, by running it again."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from backward_twice.adapters.api.judging import judge
from backward_twice.capture.runs.running import Function, Setup, bind
from backward_twice.capture.runs.trial import run_trial


def find_mistake(
    function: Function, setup: Setup, reference: Function, known: Mapping[str, Function]
) -> str:
    """A sentence, or nothing if the runs prove no one mistake. `known` has loops that make one."""
    with contextlib.redirect_stdout(io.StringIO()):
        return (
            _about_steps(function, setup, reference)
            or _about_clearing(function, setup, reference)
            or _same_as(function, setup, known)
        )


def _steps(function: Function, setup: Setup) -> tuple[list[bool], bool]:
    """Whether each step found a gradient, and whether a backward ever stored one."""
    found: list[bool] = []
    stored: list[bool] = []

    def note(optimizer: Optimizer, *_: object) -> None:
        found.append(any(each.grad is not None for each in _parameters(optimizer)))

    def watched(**things: Any) -> None:
        for optimizer in _optimizers(things):
            for each in _parameters(optimizer):
                if each.requires_grad:
                    each.register_post_accumulate_grad_hook(lambda _: stored.append(True))
        with register_optimizer_step_pre_hook(note):
            bind(function, things)()

    run_trial(watched, setup)
    return found, bool(stored)


def _optimizers(things: Mapping[str, Any]) -> list[Optimizer]:
    return [each for each in things.values() if isinstance(each, Optimizer)]


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _about_steps(function: Function, setup: Setup, reference: Function) -> str:
    (mine, has_stored), (theirs, _) = _steps(function, setup), _steps(reference, setup)
    if not theirs:
        return ""
    if not mine:
        return "It never calls the optimizer's `step()`."
    if has_stored and not any(mine):
        return (
            "Backward computes gradients, but every step finds none. "
            "The order is `zero_grad()`, `backward()`, and then `step()`."
        )
    return ""


def _about_clearing(function: Function, setup: Setup, reference: Function) -> str:
    def clearing(**things: Any) -> None:
        for optimizer in _optimizers(things):
            optimizer.register_step_post_hook(lambda stepped, *_: stepped.zero_grad())
        bind(function, things)()

    judged = judge({"reference": reference, "clearing": clearing}, setup, "reference")
    if judged["clearing"].result.verdict != "same":
        return ""
    return (
        "Each step also uses the gradients of the steps before it. Clear them with `zero_grad()`."
    )


def _same_as(function: Function, setup: Setup, known: Mapping[str, Function]) -> str:
    if not known:
        return ""
    try:
        judged = judge({"attempt": function, **known}, setup, "attempt")
    except ValueError:  # It has no gradients that could be compared.
        return ""
    return next((each for each in known if judged[each].result.verdict == "same"), "")
