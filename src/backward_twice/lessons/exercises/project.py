"""The files of chapter 13's project, and a run of a learner's version of them."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from backward_twice.lessons.patching import apply_diff
from backward_twice.lessons.terminal import child_environment
from backward_twice.views import text

SHIPPED = Path(__file__).with_name("river")
PROBE = Path(__file__).with_name("probe.py")
SECONDS = 120

Tensors = dict[str, torch.Tensor]


class CannotRunError(Exception):
    """The message is for the learner."""


@dataclass(frozen=True)
class Run:
    start: Tensors  # the model's parameters before the first step
    steps: list[Tensors]  # the gradients that each optimizer step used
    retains: str  # the line that retains a graph
    error: tuple[str, str] | None  # its line and its message


def project_files(edits: Mapping[str, str] | None = None) -> dict[str, str]:
    """The text of each file of chapter 13's project. `edits` has a diff for each file to change."""
    files = {each.stem: each.read_text(encoding="utf-8") for each in sorted(SHIPPED.glob("*.txt"))}
    return files | {name: apply_diff(files[name], diff) for name, diff in (edits or {}).items()}


def write_project(folder: str | os.PathLike[str]) -> None:
    """Write the files of chapter 13's project into a folder. A file that is there stays as it is."""
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    written, kept = [], []
    for name, source in project_files().items():
        try:
            with open(path / name, "x", encoding="utf-8") as file:
                file.write(source)
            written.append(name)
        except FileExistsError:
            kept.append(name)
    if written:
        print(f"Wrote {text.listing(written, len(written))} into {path.resolve()}.")
    if kept:
        names = text.listing(kept, len(kept))
        print(f"Kept your {names}. To start a file again, delete it and repeat this call.")


def sources_of(attempt: object) -> dict[str, bytes]:
    """The Python files of a folder, or of what `project_files` gave."""
    if isinstance(attempt, Mapping):
        return {str(name): str(source).encode() for name, source in attempt.items()}
    if not isinstance(attempt, str | os.PathLike):
        raise CannotRunError('Give the name of the project\'s folder, such as `"river"`.')
    folder = Path(attempt).expanduser()
    if not (folder / "train.py").is_file():
        raise CannotRunError(
            f"There is no `train.py` in `{folder.resolve()}`. "
            f"To get the files, run `lessons.write_project({os.fspath(attempt)!r})`."
        )
    sources = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".") and not Path(parent, name, "pyvenv.cfg").exists()
        ]
        for file in (Path(parent, name) for name in names if name.endswith(".py")):
            if file.is_file():
                sources[str(file.relative_to(folder))] = file.read_bytes()
    return sources


def run_project(sources: Mapping[str, bytes], arguments: Sequence[str]) -> Run:
    """Runs a copy in a new process, so no checkpoint is touched and no module is out of date."""
    with tempfile.TemporaryDirectory() as scratch:
        copy, record = Path(scratch, "project"), Path(scratch, "record.pt")
        copy.mkdir()
        for name, source in sources.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(source)
        try:
            done = subprocess.run(
                [sys.executable, "-P", str(PROBE), str(record), *arguments],
                cwd=copy,
                env=child_environment(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise CannotRunError(f"`train.py` did not end within {SECONDS} seconds.") from None
        if done.returncode or not record.exists():
            last = done.stderr.strip().rpartition("\n")[2]
            command = " ".join(["python train.py", *arguments])
            raise CannotRunError(f"`{command}` ends with exit code {done.returncode}. {last}")
        return Run(**torch.load(record, weights_only=True))
