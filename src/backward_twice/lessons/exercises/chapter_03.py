"""The checks of chapter 03's exercises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backward_twice.adapters.api.devices import device
from backward_twice.lessons.exercises.kinds import Exercise, Prediction, Repair

Pairs = Sequence[tuple[Tensor, Tensor]]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape).to(device())


def _lstm_setup() -> dict[str, Any]:
    lstm, head = nn.LSTM(3, 8).to(device()), nn.Linear(8, 1).to(device())
    return {
        "lstm": lstm,
        "head": head,
        "optimizer": torch.optim.SGD([*lstm.parameters(), *head.parameters()], lr=0.1),
        "windows": [(_random(5, 4, 3), _random(5, 4, 1)) for _ in range(3)],
    }


def _lstm_reference(
    lstm: nn.LSTM, head: nn.Linear, optimizer: torch.optim.Optimizer, windows: Pairs
) -> None:
    """The next state comes from a second forward, which builds no graph."""
    state = None
    for features, target in windows:
        optimizer.zero_grad()
        F.mse_loss(head(lstm(features, state)[0]), target).backward()
        with torch.no_grad():
            _, state = lstm(features, state)
        optimizer.step()


def _lstm_passing(
    carry: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    lstm: nn.LSTM,
    head: nn.Linear,
    optimizer: torch.optim.Optimizer,
    windows: Pairs,
) -> None:
    state = None
    for features, target in windows:
        optimizer.zero_grad()
        outputs, (hidden, cell) = lstm(features, state)
        F.mse_loss(head(outputs), target).backward()
        optimizer.step()
        state = carry(hidden.detach(), cell.detach())


_WRONG_STATES: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "Each window starts from zeros, so the LSTM forgets the windows before it.": (
        lambda h, c: (0 * h, 0 * c)
    ),
    "The hidden state `h` goes on, but the cell state `c` starts from zeros in each window.": (
        lambda h, c: (h, 0 * c)
    ),
    "The cell state `c` goes on, but the hidden state `h` starts from zeros in each window.": (
        lambda h, c: (0 * h, c)
    ),
    "The two parts of the state have changed places. Their order is `(h, c)`.": lambda h, c: (c, h),
    "The hidden state `h` is passed on twice, and the cell state `c` is lost.": lambda h, c: (h, h),
    "The cell state `c` is passed on twice, and the hidden state `h` is lost.": lambda h, c: (c, c),
}


def _budget_setup() -> dict[str, Any]:
    cell = nn.RNNCell(4, 32).to(device())
    return {
        "cell": cell,
        "optimizer": torch.optim.SGD(cell.parameters(), lr=0.01),
        "windows": [[(_random(512, 4), _random(512, 32)) for _ in range(4)] for _ in range(10)],
    }


def _budget_reference(
    cell: nn.RNNCell, optimizer: torch.optim.Optimizer, windows: Sequence[Pairs]
) -> None:
    """Each window starts from a state that was computed beforehand, with no graph."""
    starts: list[Tensor | None] = []
    state = None
    with torch.no_grad():
        for window in windows:
            starts.append(state)
            for features, _ in window:
                state = cell(features, state)
    losses = []
    for state, window in zip(starts, windows, strict=True):
        for features, target in window:
            state = cell(features, state)
            losses.append(F.mse_loss(state, target))
    torch.stack(losses).sum().backward()
    optimizer.step()


def _discard_detached(output: Tensor, loss: Tensor) -> Tensor:
    output.detach()
    return output


def _detach_loss(output: Tensor, loss: Tensor) -> Tensor:
    loss = loss.detach()
    return output


def _multiply_unrecorded(output: Tensor, loss: Tensor) -> Tensor:
    with torch.no_grad():
        return output * 1


def _runs_with(last_line: Callable[[Tensor, Tensor], Tensor]) -> bool:
    layer = nn.Linear(4, 2).to(device())
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    output = torch.zeros(3, 2, device=device())
    for features in _random(3, 3, 2):
        optimizer.zero_grad()
        output = torch.tanh(layer(torch.cat([features, output], dim=-1)))
        loss = F.mse_loss(output, features)
        try:
            loss.backward()
        except RuntimeError as error:
            if "second time" not in str(error):
                raise
            return False
        optimizer.step()
        output = last_line(output, loss)
    return True


def _lines_that_cut() -> set[str]:
    lines: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "a": _discard_detached,
        "b": lambda output, _: output.clone(),
        "c": lambda output, _: output.detach().requires_grad_(),
        "d": _detach_loss,
        "e": _multiply_unrecorded,
    }
    return {letter for letter, line in lines.items() if _runs_with(line)}


EXERCISES: dict[str, Exercise] = {
    "03-lstm-state": Repair(
        _lstm_setup,
        _lstm_reference,
        mistakes={reason: partial(_lstm_passing, carry) for reason, carry in _WRONG_STATES.items()},
        names_carriers=True,
    ),
    "03-which-lines-cut": Prediction(
        _lines_that_cut,
        {
            "a": "`detach()` returns a new tensor, and leaves `output` as it was.",
            "b": "`clone()` is recorded, so the copy leads into the old graph.",
            "c": "A tensor can require a gradient and still be a leaf, with no graph behind it.",
            "d": "The next forward uses `output`, not `loss`.",
            "e": "What is computed while nothing is recorded has no `grad_fn`.",
        },
        otherwise="Use the letters `'a'` to `'e'`.",
    ),
    "03-memory-budget": Repair(_budget_setup, _budget_reference, max_mib=1.5),
}
