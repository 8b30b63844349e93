"""Runs a reader's notebook for a chapter, in an IPython of its own, so that its cells count from 1."""

from __future__ import annotations

import contextlib
import io
import json
import subprocess
import sys
from collections.abc import Sequence

from backward_twice.lessons.terminal import child_environment
from backward_twice.views import text
from backward_twice.views.display import STATIC_VARIABLE, Snippet


def session(cells: Sequence[str | None]) -> list[Snippet]:
    """Run these cells on the CPU, and return each one with its output. `None` runs the cell that `fix` gave."""
    done = subprocess.run(
        [sys.executable, "-c", f"import {__name__} as sessions; sessions._run()"],
        input=json.dumps(list(cells)),
        env=child_environment() | {STATIC_VARIABLE: ""},  # these cells do show their numbers
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
    )
    return [_shown(number, *each) for number, each in enumerate(json.loads(done.stdout), 1)]


def _shown(number: int, source: str, output: str) -> Snippet:
    code, printed = (
        f'<pre class="bt-terminal">{"<br>".join(map(text.escape, each.splitlines()))}</pre>'
        for each in (source, output)
    )
    body = f'<p class="bt-file">cell {number}</p>{code}<p class="bt-file">its output</p>{printed}'
    return Snippet(f"[{number}] {source}\n\n{output}", text.styled(body))


def _run() -> None:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    vars(shell)["_showtraceback"] = lambda kind, error, _: print(
        f"{kind.__name__}: {str(error)[:50]} ..."
    )
    vars(shell.displayhook)["quiet"] = lambda: True  # the library shows its own results
    results = []
    for cell in json.load(sys.stdin):
        source = (cell or shell.rl_next_input or "").strip()
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
            shell.run_cell(source, store_history=True)
        results.append((source, out.getvalue().strip()))
    print(json.dumps(results))
