"""The exercises of "Bug hunts". The references give the answers away."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.optim import SGD, Optimizer

from backward_twice.adapters.api.devices import device
from backward_twice.lessons.exercises.kinds import Exercise, Repair
from backward_twice.lessons.exercises.river_check import River

Batches = list[tuple[Tensor, ...]]
ROWS = 8


def _random(*shape: int) -> Tensor:
    return torch.randn(ROWS, *shape).to(device())


def _pairs(first: int, second: int) -> Batches:
    return [(_random(first), _random(second)) for _ in range(4)]


def _network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs)).to(device())


def _step(optimizer: Optimizer, loss: Tensor) -> None:
    """Step on this loss's gradient alone, whatever `.grad` held before."""
    parameters = optimizer.param_groups[0]["params"]
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = gradient
    optimizer.step()


def _matching_loss(scores: Tensor) -> Tensor:
    return -scores.log_softmax(dim=1).diagonal().mean()


def _captions() -> dict[str, Any]:
    pictures, captions = nn.Linear(6, 4).to(device()), nn.Linear(5, 4).to(device())
    log_scale = nn.Parameter(torch.tensor(1.0).to(device()))
    return {
        "picture_model": pictures,
        "caption_model": captions,
        "log_scale": log_scale,
        "optimizer": SGD([*pictures.parameters(), *captions.parameters(), log_scale], lr=0.1),
        "batches": _pairs(6, 5),
    }


def _match_captions(
    picture_model: nn.Module,
    caption_model: nn.Module,
    log_scale: Tensor,
    optimizer: Optimizer,
    batches: Batches,
) -> None:
    for pictures, captions in batches:
        left, right = picture_model(pictures), caption_model(captions)
        cosines = F.cosine_similarity(left[:, None], right[None], dim=2)
        _step(optimizer, _matching_loss(cosines * log_scale.exp()))


def _weather() -> dict[str, Any]:
    body, head = nn.Linear(5, 8).to(device()), nn.Linear(8, 1).to(device())
    optimizer = SGD([*body.parameters(), *head.parameters()], lr=0.1)
    return {"body": body, "head": head, "optimizer": optimizer, "batches": _pairs(5, 1)}


def _forecast(body: nn.Module, head: nn.Module, optimizer: Optimizer, batches: Batches) -> None:
    level = torch.zeros(8).to(device())
    for readings, temperatures in batches:
        features = body(readings).tanh()
        _step(optimizer, F.mse_loss(head(features - level), temperatures))
        with torch.no_grad():
            level = level.lerp(features.mean(dim=0), 0.1)


def _maze() -> dict[str, Any]:
    network = _network(5, 4)
    rounds = [
        (_random(5), torch.randint(4, (ROWS,)).to(device()), _random(), _random(5))
        for _ in range(2)
    ]
    return {"network": network, "optimizer": SGD(network.parameters(), lr=0.1), "rounds": rounds}


def _fit_values(network: nn.Module, optimizer: Optimizer, rounds: Batches) -> None:
    for states, moves, rewards, next_states in rounds:
        best = torch.tensor([max(row) for row in network(next_states).tolist()]).to(device())
        for _ in range(3):
            values = network(states)[torch.arange(ROWS).to(device()), moves]
            _step(optimizer, F.smooth_l1_loss(values, rewards + 0.9 * best))


def _forgery() -> dict[str, Any]:
    forger, judge = _network(3, 2), _network(2, 1)
    return {
        "forger": forger,
        "judge": judge,
        "forger_optimizer": SGD(forger.parameters(), lr=0.1),
        "judge_optimizer": SGD(judge.parameters(), lr=0.1),
        # Far from the first forgeries, so that the judge's two terms do not nearly cancel.
        "batches": [(noise, real + 2) for noise, real in _pairs(3, 2)],
    }


def _forge_and_judge(
    forger: nn.Module,
    judge: nn.Module,
    forger_optimizer: Optimizer,
    judge_optimizer: Optimizer,
    batches: Batches,
) -> None:
    for noise, real in batches:
        with torch.no_grad():
            forged = forger(noise)
        _step(forger_optimizer, F.softplus(-judge(forger(noise))).mean())
        _step(judge_optimizer, F.softplus(-judge(real)).mean() + F.softplus(judge(forged)).mean())


def _birdsong() -> dict[str, Any]:
    encoder = _network(6, 4)
    optimizer = SGD(encoder.parameters(), lr=0.1)
    return {"encoder": encoder, "optimizer": optimizer, "batches": _pairs(6, 6)}


def _match_clips(encoder: nn.Module, optimizer: Optimizer, batches: Batches) -> None:
    start = parameters_to_vector(encoder.parameters()).detach()
    earlier: list[Tensor] = []
    for first_clips, second_clips in batches:
        candidates = torch.cat([F.normalize(encoder(second_clips)), *earlier[-2:]])
        with torch.no_grad():
            earlier.append(F.normalize(encoder(second_clips)))
        scores = F.normalize(encoder(first_clips)) @ candidates.T
        drift = parameters_to_vector(encoder.parameters()) - start
        _step(optimizer, _matching_loss(5 * scores) + drift @ drift)


EXERCISES: dict[str, Exercise] = {
    "13-hunt-1": Repair(_captions, _match_captions),
    "13-hunt-2": Repair(_weather, _forecast),
    "13-hunt-3": Repair(_maze, _fit_values),
    "13-hunt-4": Repair(_forgery, _forge_and_judge),
    "13-hunt-5": Repair(_birdsong, _match_clips),
    "13-river": River(),
}
