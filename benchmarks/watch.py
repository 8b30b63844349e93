"""`watch` beside plain torch and `detect_anomaly`: time for a run of training steps, and memory."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timing import side_by_side, verdict
from torch import nn

import backward_twice as bt

Workload = tuple[nn.Module, Callable[[], torch.Tensor]]


def transformer() -> Workload:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model, tokens = nn.TransformerEncoder(layer, 4), torch.randn(8, 64, 128)
    return model, lambda: model(tokens).square().mean()


def gru_loop() -> Workload:
    cell, sequence = nn.GRUCell(32, 64), torch.randn(50, 32, 32)

    def loss() -> torch.Tensor:
        state = None
        for item in sequence:
            state = cell(item, state)
        return state.square().mean()

    return cell, loss


def mlp() -> Workload:
    model = nn.Sequential(nn.Linear(60, 200), nn.ReLU(), nn.Linear(200, 10))
    data, labels = torch.randn(32, 60), torch.randint(10, (32,))
    return model, lambda: F.cross_entropy(model(data), labels)


def train(workload: Workload, steps: int, context: Callable[[], Any], at_step: Any = None) -> float:
    """The whole block is timed, with the costlier first steps of `watch`."""
    model, loss = workload
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    start = time.perf_counter()
    with context():
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            if at_step:
                at_step(step)
    return time.perf_counter() - start


def report_time() -> None:
    contexts = {
        "plain": contextlib.nullcontext,
        "watch": bt.watch,
        "detect_anomaly": functools.partial(torch.autograd.detect_anomaly, check_nan=False),
    }
    runs = ((transformer, 50, 5, 1.10), (gru_loop, 200, 11, 1.5), (mlp, 2000, 15, 2.2))
    for build, steps, rounds, target in runs:
        workload = build()
        rivals = {
            name: functools.partial(train, workload, steps, each) for name, each in contexts.items()
        }
        results = side_by_side(rivals, rounds)
        ratio = results["watch"][1]
        print(
            f"{build.__name__:12} {steps:5} steps  plain {1000 * results['plain'][0] / steps:6.2f} ms a step"
            f"  watch {ratio:.2f}x  detect_anomaly {results['detect_anomaly'][1]:.2f}x"
            f"  target {target}x {verdict(ratio <= target)}"
        )


def report_memory() -> None:
    held = {}

    def measure(step: int) -> None:
        if step in (1_000, 10_000):
            gc.collect()
            # CPython keeps up to 4,096 attribute names that torch looks up: a cache, slow to fill.
            sys._clear_type_cache()
            held[step] = tracemalloc.get_traced_memory()[0] / 1024

    tracemalloc.start()
    train(mlp(), 10_000, bt.watch, measure)
    tracemalloc.stop()
    ratio = held[10_000] / held[1_000]
    print(
        f"Python memory under watch: {held[1_000]:.0f} KiB at step 1,000, {held[10_000]:.0f} KiB at"
        f" step 10,000: {ratio:.2f}x, flat {verdict(ratio < 1.1)}"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    report_time()
    report_memory()
