"""Runs the command line for a chapter, in a folder of its own."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from backward_twice.adapters.trials import fence
from backward_twice.views import text
from backward_twice.views.display import Snippet


class Transcript(Snippet):
    """What a command printed, its `exit_code`, and the `files` that were in its folder afterwards."""

    def __init__(self, printed: str, exit_code: int, files: dict[str, str]) -> None:
        shown = (
            f'<pre class="bt-terminal">{"<br>".join(map(text.escape, printed.splitlines()))}</pre>'
        )
        super().__init__(printed, text.styled(shown))
        self.exit_code, self.files = exit_code, files


def child_environment() -> dict[str, str]:
    # A notebook's first cell may have put the library on the path by hand.
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "CUDA_VISIBLE_DEVICES": "-1",
    }


def terminal(command: str, files: Mapping[str, str]) -> Transcript:
    """Run a `backward-twice` command on the CPU, in a temporary folder that holds these files."""
    program, *arguments = shlex.split(command) or [""]
    if program != "backward-twice":
        raise ValueError(f"terminal() runs only backward-twice, and not {program!r}.")
    if arguments[:1] == ["fix"] and not fence.is_available():
        arguments.insert(1, "--unprotected")  # a notebook cannot answer its question
        command = shlex.join([program, *arguments])
    with tempfile.TemporaryDirectory() as folder:
        for name, source in files.items():
            Path(folder, name).write_text(source, encoding="utf-8")
        done = subprocess.run(
            [sys.executable, "-m", "backward_twice", *arguments],
            cwd=folder,
            env=child_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        left = {
            p.name: p.read_text(encoding="utf-8") for p in Path(folder).iterdir() if p.is_file()
        }
    return Transcript(f"$ {command}\n{done.stdout.rstrip()}", done.returncode, left)
