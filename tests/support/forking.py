"""Runs the command line in forked children, which need not import torch again."""

import importlib
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

# A server that has run no backward is safe to fork, whatever the tests before have done.
_can_fork = "forkserver" in multiprocessing.get_all_start_methods()  # Windows cannot
_context = multiprocessing.get_context("forkserver" if _can_fork else "spawn")
if _can_fork:
    _context.set_forkserver_preload(
        [
            "torch._dynamo",
            "backward_twice.adapters.commands.fix",
            "backward_twice.adapters.commands.run",
            "backward_twice.adapters.api.fixing",
            "lightning",
            "transformers.trainer",
            "pytest",
        ]
    )


@dataclass
class Outcome:
    code: int
    out: str
    err: str
    findings: list[dict] | None = None

    @property
    def first(self):
        return (self.findings or [{}])[0]

    @property
    def passed(self):
        return [
            each for each in self.first.get("fixes", ()) if each["check"]["outcome"] == "passed"
        ]


def _child(work, arguments, folder, logs):
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(logs, name), os.O_WRONLY | os.O_CREAT), number)
    os.chdir(folder)
    sys.dont_write_bytecode = True
    work(*arguments)


def in_child(work, *arguments, folder=None):
    with tempfile.TemporaryDirectory() as logs:
        process = _context.Process(target=_child, args=(work, arguments, folder or logs, logs))
        process.start()
        process.join(300)
        if process.is_alive():
            process.kill()
        out, err = (Path(logs, name).read_text(encoding="utf-8") for name in ("out", "err"))
        return Outcome(process.exitcode, out, err)


def run_command(prelude, *arguments):
    if prelude:
        importlib.import_module(f"tests.kernels.{prelude}").start()
    sys.argv = ["backward_twice", *arguments]
    runpy.run_module("backward_twice", run_name="__main__", alter_sys=True)


def command(*arguments, folder=None, prelude=None):
    """`prelude` names a module of tests/kernels to start first."""
    return in_child(run_command, prelude, *map(str, arguments), folder=folder)


def fix(*arguments, **options):
    return _with_findings("fix", arguments, options)


def diagnose(*arguments, **options):
    return _with_findings("run", arguments, options)


def _with_findings(name, arguments, options):
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        outcome = command(name, "--json", report, *arguments, **options)
        assert report.exists(), outcome.err
        outcome.findings = json.loads(report.read_text(encoding="utf-8"))["findings"]
        return outcome


def python(*arguments, folder=None, **environment):
    """A fresh interpreter, for what a fork would not show."""
    done = subprocess.run(
        [sys.executable, "-B", *map(str, arguments)],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)
