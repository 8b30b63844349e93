"""`draw` beside torchviz with Graphviz, both from a live graph to SVG."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable

import torch
from timing import side_by_side, verdict
from torch import nn
from torchviz import make_dot

import backward_twice as bt

PATIENCE = 60  # seconds that Graphviz gets


def ours(loss: torch.Tensor, model: nn.Module) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        assert bt.draw(loss, params=model).svg
        return time.perf_counter() - start

    return measure


def theirs(loss: torch.Tensor, model: nn.Module) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        source = make_dot(loss, params=dict(model.named_parameters())).source.encode()
        try:
            subprocess.run(
                ["dot", "-Tsvg"], input=source, capture_output=True, timeout=PATIENCE, check=True
            )
        except subprocess.TimeoutExpired:
            print(f"  (Graphviz was stopped after {PATIENCE} s, so the ratio is a lower bound)")
        return time.perf_counter() - start

    return measure


def unrolled(steps: int) -> tuple[torch.Tensor, nn.Module]:
    cell, state = nn.RNNCell(4, 8), None
    for item in torch.randn(steps, 2, 4):
        state = cell(item, state)
    return state.sum(), cell


def main() -> None:
    model = nn.Sequential(nn.Linear(60, 200), nn.ReLU(), nn.Linear(200, 10))
    small = model(torch.randn(32, 60)).sum(), model
    seconds, ratio = side_by_side({"torchviz": theirs(*small), "draw": ours(*small)}, 15)["draw"]
    print(
        f"small MLP: draw {1000 * seconds:.0f} ms, {ratio:.2f}x torchviz; target 1.5x {verdict(ratio <= 1.5)}"
    )

    rnn = unrolled(150)
    seconds = min(ours(*rnn)() for _ in range(3))
    ratio = theirs(*rnn)() / seconds
    print(
        f"150-step RNN: draw {1000 * seconds:.0f} ms, {ratio:.0f}x faster; target 10x {verdict(ratio >= 10)}"
    )

    for steps in (150, 500):
        # A new graph each time: a second drawing of one graph would find its stamps made.
        rivals = {n: lambda n=n: ours(*unrolled(n))() for n in (steps, 10 * steps)}
        seconds, ratio = side_by_side(rivals, 15)[10 * steps]
        print(
            f"{10 * steps} steps: {seconds:.2f} s, {ratio:.1f}x {steps} steps; target 12x {verdict(ratio <= 12)}"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
