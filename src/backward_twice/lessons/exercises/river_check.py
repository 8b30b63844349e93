"""The check of chapter 13's project. The reference gives the answers away."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from backward_twice.lessons.exercises.kinds import Feedback, about_message
from backward_twice.lessons.exercises.project import (
    CannotRunError,
    Run,
    Tensors,
    project_files,
    run_project,
    sources_of,
)
from backward_twice.views import text

EPOCHS, BATCHES, RATE, PENALTY = 3, 6, 0.1, 0.1
OPTIONS = f"--epochs {EPOCHS} --lr {RATE} --penalty {PENALTY} --checkpoint checkpoints/check.pt"
SHAPES = {
    "links": (4, 4),
    "encoder.weight": (8, 6),
    "encoder.bias": (8,),
    "head.weight": (1, 16),
    "head.bias": (1,),
}
# `_gradients` can make each of these. One is named only if it gives the learner's own gradients.
MISTAKES = {
    "no penalty": "The penalty trains nothing: it is left out of the loss, or it is detached.",
    "no errors": "Only the penalty trains: the errors are left out of the loss, or are detached.",
    "no emphasis": "Every gauge counts the same. `emphasis` must follow the last epoch's errors.",
    "last batch": "`emphasis` comes from the last batch alone, and not from the whole epoch.",
    "this batch": "`emphasis` comes from the current batch, and not from the epoch before.",
    "own detached": "The encoder gets no gradient through `upstream`: too much is detached.",
    "not cleared": "The gradients of earlier steps are still in `.grad`. Clear them in each iteration.",
}


def _gradients(start: Tensors, mistake: str = "") -> list[Tensors]:
    """What each step should use. Only plain numbers go from one step to the next."""
    data: dict[str, Any] = {}
    exec(project_files()["data.py"], data)
    batches = [[each.double() for each in pair] for pair in data["load"](BATCHES, seed=1)]
    weights = {name: each.double() for name, each in start.items()}
    emphasis = [1.0] * len(weights["links"])
    steps: list[Tensors] = []
    for _ in range(EPOCHS):
        seen = []
        for history, tomorrow in batches:
            leaves = {name: each.clone().requires_grad_() for name, each in weights.items()}
            change = _change(leaves, history, mistake)
            errors = ((history[:, :, -1] + change - tomorrow) ** 2).mean(0)
            seen.append(errors.tolist())
            if mistake == "this batch":
                emphasis = _shares(seen[-1:])
            loss = errors @ errors.new_tensor(emphasis) / len(emphasis) * (mistake != "no errors")
            loss = loss + PENALTY * (change**2).mean() * (mistake != "no penalty")
            step = dict(zip(leaves, torch.autograd.grad(loss, [*leaves.values()]), strict=True))
            if mistake == "not cleared" and steps:
                step = {name: each + steps[-1][name] for name, each in step.items()}
            steps.append(step)
            weights = {name: each - RATE * step[name] for name, each in weights.items()}
        if mistake != "no emphasis":
            emphasis = _shares(seen[-1:] if mistake == "last batch" else seen)
    return steps


def _change(weights: Tensors, history: Tensor, mistake: str) -> Tensor:
    own = (history @ weights["encoder.weight"].T + weights["encoder.bias"]).tanh()
    strengths = weights["links"].exp().tril()
    heard = own.detach() if mistake == "own detached" else own
    upstream = strengths @ heard / strengths.sum(1, keepdim=True)
    for_own, for_upstream = weights["head.weight"][0].chunk(2)
    return own @ for_own + upstream @ for_upstream + weights["head.bias"]


def _shares(errors: Sequence[Sequence[float]]) -> list[float]:
    totals = [sum(gauge) for gauge in zip(*errors, strict=True)]
    return [len(totals) * each / sum(totals) for each in totals]


def _differing(got: Tensors, wanted: Tensors) -> list[str]:
    return [
        name
        for name, each in wanted.items()
        if name not in got or not (got[name] - each).norm() <= 1e-3 * each.norm() + 1e-6
    ]


def _when(step: int) -> str:
    return f"batch {step % BATCHES + 1} of epoch {step // BATCHES + 1}"


def _about_gradients(run: Run) -> str:
    """The first step that is wrong, among those that the run took."""
    if not run.steps:
        return ""
    if {name: tuple(each.shape) for name, each in run.start.items()} != SHAPES:
        names = text.listing([f"`{name}`" for name in SHAPES], len(SHAPES))
        return f"The model must keep its parameters and their sizes: {names}."
    for step, (got, wanted) in enumerate(zip(run.steps, _gradients(run.start), strict=False)):
        if not (differing := _differing(got, wanted)):
            continue
        if missing := [f"`{name}`" for name in differing if name not in got or not got[name].any()]:
            return (
                f"In {_when(step)}, no gradient reaches {text.listing(missing)}. Something that "
                "should train is detached or frozen, or was computed under `torch.no_grad()`."
            )
        found = f"In {_when(step)}, the gradient of `{differing[0]}` is not the reference's."
        for mistake, reason in MISTAKES.items():
            if not any(map(_differing, run.steps[: step + 1], _gradients(run.start, mistake))):
                return f"{found} {reason}"
        return f"{found} Compare the loss of that batch with the description."
    return ""


def _problem(run: Run) -> str:
    if run.retains:
        return (
            f"{run.retains} retains its graph. That can hide the error, but the old graph is still "
            "part of the next loss. This program needs no `retain_graph=True`."
        )
    if problem := _about_gradients(run):
        return problem
    taken = len(run.steps)
    if run.error:
        so_far = f" That is in {_when(taken)}, and every gradient before it is right."
        is_in_backward = taken and "backward" in run.error[0]
        return about_message(*run.error) + (so_far if is_in_backward else "")
    if taken != EPOCHS * BATCHES:
        return (
            f"It takes {taken} optimizer steps in {EPOCHS} epochs, and should take "
            f"{EPOCHS * BATCHES}: one for each batch."
        )
    return ""


class River:
    """Repair the project, so that `train.py` has the reference's gradients at every step."""

    def check(self, attempt: Any) -> Feedback:
        try:
            run = run_project(sources_of(attempt), OPTIONS.split())
        except CannotRunError as error:
            return Feedback(False, str(error))
        with torch.enable_grad(), torch.device("cpu"):
            problem = _problem(run)
        solved = f"Every gradient matches the reference, in all {len(run.steps)} steps."
        return Feedback(not problem, problem or solved)
