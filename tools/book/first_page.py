"""The programs behind the first page's diffs, and the figures that the page makes from them."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.nn.functional as F

from backward_twice import lessons
from backward_twice.capture.frames.cells import show_as
from backward_twice.capture.runs.running import attempt
from backward_twice.lessons.patching import apply_diff
from backward_twice.model.lines import CallStack
from backward_twice.views.html.errors import error_snippet
from tools.book import advice
from tools.book.chapters import ROOT

PAGE = ROOT / "book" / "index.md"
PROGRAMS = ROOT / "book" / "programs"


def blocks() -> dict[str, str]:
    return advice.named_blocks(PAGE.read_text(encoding="utf-8"))


def program(name: str) -> str:
    return (PROGRAMS / f"{name}.py").read_text(encoding="utf-8")


def edited(name: str, diff: str | None = None) -> str:
    """A program after one of the page's diffs: by default its fix, which has the program's name."""
    return apply_diff(program(name), blocks()[diff or name])


def pasted(block: str, source: str) -> str:
    """A program with one of the page's blocks of Python below its imports."""
    imports, _, rest = source.partition("\n\n")
    return f"{imports}\n\n{blocks()[block]}{rest}"


def printing_graphs() -> str:
    return pasted("print-graphs", edited("first", "print-grad-fn"))


def folded_program(name: str) -> str:
    """Markdown for a repaired program, with the lines that the fix wrote marked."""
    old, new = program(name).splitlines(), edited(name).splitlines()
    marked = ",".join(str(number) for number, line in enumerate(new, 1) if line not in old)
    return (
        "<details>\n<summary>A complete program with this fix</summary>\n\n"
        f"```{{code-block}} python\n:emphasize-lines: {marked}\n\n{edited(name)}```\n\n</details>"
    )


def run(source: str) -> dict[str, Any]:
    """Run a program as the file `train.py`, and return its variables."""
    show_as("train.py", source)
    names: dict[str, Any] = {}
    exec(compile(source, "train.py", "exec", dont_inherit=True), names)
    return names


def end_of_anomaly_warning(name: str = "first") -> str:
    """What anomaly mode adds to a program's error, without the frames above the program."""
    source = pasted("anomaly-mode", program(name))
    # Leaving the block switches the mode off again.
    with warnings.catch_warnings(record=True) as seen, torch.autograd.set_detect_anomaly(False):
        warnings.simplefilter("always")
        try:
            run(source)
        except RuntimeError:
            first, *frames = str(seen[0].message).split("\n")
            at = next(n for n, line in enumerate(frames) if 'File "train.py"' in line)
            return "\n".join([first, "  ...", *frames[at : at + 2], "  ..."])
    raise AssertionError(f"The program {name} now runs.")


def show_error(source: str, brief: bool = False) -> None:
    """Show the program's real error, without the lines of this file that ran it."""
    error = attempt(lambda: run(source))
    if error is None or "a second time" not in error.message:
        raise AssertionError(f"Expected the second-backward error, not: {error}")
    error_snippet(error.kind, error.message, CallStack(error.site.stack[:1]), brief).show()


def setup() -> dict[str, Any]:
    names = run(program("first").partition("\nstate = ")[0])
    return {name: names[name] for name in ("cell", "optimizer", "data")}


def train(cell: Any, optimizer: Any, data: Any) -> None:
    state = torch.zeros(8, 4)
    for x in data:
        state = cell(x, state)
        loss = F.mse_loss(state, x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def with_plain_numbers(cell: Any, optimizer: Any, data: Any) -> None:
    numbers = [[0.0] * 4] * 8
    for x in data:
        state = cell(x, torch.tensor(numbers))
        optimizer.zero_grad()
        F.mse_loss(state, x).backward()
        optimizer.step()
        numbers = state.tolist()


def workbench() -> Any:
    return lessons.workbench(
        train,
        {
            "Start from zeros every time": {
                "state = cell(": "state = torch.zeros(8, 4)\nstate = cell("
            },
            "Retain the graph": {"backward()": "backward(retain_graph=True)"},
            "Detach the state": {"optimizer.step()": "optimizer.step()\nstate = state.detach()"},
        },
        setup=setup,
        reference=with_plain_numbers,
        reference_is="a loop that passes the state on as plain numbers",
    )
