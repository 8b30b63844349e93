"""`bt.fix()` in a notebook. Run it as `python -m benchmarks.notebooks [time | recorded | unrecorded]`.

A case counts if one of its answers is the intended one, and that answer's cell runs to the end of the
notebook, keeps every model, is confirmed by the check, and trains parameters of the same shapes as the
fixed program does.
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support import kernels
from tests.support.case_notebooks import repaired
from tests.support.cases import TESTS

MODEL = """\
import resource, torch
import backward_twice as bt
model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(100)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
state = torch.ones(8, 1000)"""
LOOP = """\
for _ in range(4):
    state = model(state).tanh()
    optimizer.zero_grad()
    state.square().mean().backward()
    optimizer.step()"""
PEAK = "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)"


def time_to_the_answers() -> None:
    with tempfile.TemporaryDirectory() as folder, kernels.started(folder) as kernel:
        kernel.crash([MODEL, LOOP])
        before, start = int(kernel.check(PEAK)), time.perf_counter()
        shown = kernel.run("bt.fix()")
        seconds, growth = time.perf_counter() - start, int(kernel.check(PEAK)) - before
    if "Use answer 1" not in shown.html:
        raise RuntimeError(shown)
    print(f"100M parameters: the answers took {seconds:.2f} s (target 2 s).")
    print(f"The peak memory grew by {growth} MiB, and the weights take 382 MiB.")


def score(*, has_extension: bool) -> None:
    labels = (each for one in ("*", "patches/*") for each in TESTS.glob(f"cases/{one}/case.json"))
    folders = sorted(
        each.parent
        for each in labels
        if json.loads(each.read_bytes())["symptom"] == "second_backward"
    )
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda each: repaired(each, has_extension)[0], folders))
    for folder, result in zip(folders, results, strict=True):
        if isinstance(result, str):
            print(f"  {folder.name}: {result}")
    hits = sum(isinstance(each, int) for each in results)
    print(
        f"{hits} of {len(results)} repaired, {results.count(1)} with the first answer (target 80%)."
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("time", "recorded", "unrecorded"):
        print(f"{part}:")
        time_to_the_answers() if part == "time" else score(has_extension=part == "recorded")
