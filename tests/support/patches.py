"""Applies a patch as a user would, with git, and runs the result as plain PyTorch."""

import math
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support.forking import in_child


@dataclass
class Trained:
    numbers: list[float]  # that it printed
    parameters: list[torch.Tensor]  # of every optimizer that stepped
    moved: list[torch.Tensor] = field(default_factory=list)  # those that a step had a gradient for


def added_lines(patch):
    return [
        line[1:].strip() for line in patch.splitlines() if line[:1] == "+" and line[:3] != "+++"
    ]


def patched_copy(folder, patch, destination):
    shutil.copytree(folder, destination, ignore=shutil.ignore_patterns("__pycache__"))
    if patch:
        subprocess.run(["git", "apply"], input=patch.encode(), cwd=destination, check=True)
    return destination


def unknown_names(folder, patches):
    """By ruff, which also reports what does not compile."""
    with tempfile.TemporaryDirectory() as scratch:
        for number, patch in enumerate(patches):
            patched_copy(folder, patch, Path(scratch, str(number)))
        options = [
            "--isolated",
            "--quiet",
            "--no-cache",
            "--select=F821",
            "--output-format=concise",
        ]
        done = subprocess.run(
            [sys.executable, "-m", "ruff", "check", *options, scratch],
            capture_output=True,
            text=True,
        )
        assert done.returncode < 2, done.stderr
        return done.stdout.splitlines()


def _train(script, arguments, saved):
    stepped, moved = {}, {}

    def note(optimizer, *_):
        for each in (each for group in optimizer.param_groups for each in group["params"]):
            stepped[id(each)] = each
            if each.grad is not None and each.grad.norm() > 1e-6:
                moved[id(each)] = each

    register_optimizer_step_post_hook(note)
    sys.argv, sys.path[0] = [script, *arguments], str(Path.cwd())
    torch.manual_seed(0)
    runpy.run_path(script, run_name="__main__")
    torch.save([[each.detach() for each in kept.values()] for kept in (stepped, moved)], saved)


def outcome_of(folder, script, patch=None, arguments=()):
    """None if the program fails."""
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "parameters.pt")
        copy = patched_copy(folder, patch, Path(scratch, "copy"))
        done = in_child(_train, script, arguments, saved, folder=copy)
        if done.code or not saved.exists():
            return None
        numbers = re.findall(r"-?\d+\.?\d*(?:e[-+]?\d+)?", done.out)
        return Trained([*map(float, numbers)], *torch.load(saved))


def edited(source, edits):
    for old, new in edits.items():
        assert old in source, old
        source = source.replace(old, new)
    return source


def edited_outcome(script, edits, arguments=()):
    """Of a right program, which is written down as the replacements that lead to it."""
    with tempfile.TemporaryDirectory() as scratch:
        source = edited(script.read_text(encoding="utf-8"), edits)
        Path(scratch, script.name).write_text(source, encoding="utf-8")
        wanted = outcome_of(Path(scratch), script.name, arguments=arguments)
    assert wanted, "the right program fails"
    assert wanted.numbers or wanted.parameters, "the right program shows nothing to compare"
    return wanted


def fixed_outcome(folder):
    """Of a case. The numbers are left out if it prints timings."""
    wanted = outcome_of(folder, "fixed.py")
    is_repeatable = outcome_of(folder, "fixed.py").numbers == wanted.numbers
    return wanted if is_repeatable else Trained([], wanted.parameters, wanted.moved)


def agree(got, wanted):
    def is_close(one, other):
        return one.shape == other.shape and (one - other).norm() <= 2e-5 * other.norm() + 1e-7

    if got is None or (wanted.numbers and len(got.numbers) != len(wanted.numbers)):
        return False
    numbers = zip(got.numbers, wanted.numbers, strict=False)
    return all(math.isclose(*pair, rel_tol=1e-3, abs_tol=1.5e-4) for pair in numbers) and all(
        any(is_close(each, parameter) for each in got.parameters) for parameter in wanted.parameters
    )
