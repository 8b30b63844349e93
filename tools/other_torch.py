"""Runs the library's tests on other versions of torch: those named, or else all that it claims.

Each gets an environment of its own under _build, with several GB of torch in it.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from tools.book.chapters import ROOT

VERSIONS = ("2.6", "2.8", "2.11", "2.14")
TESTS = ("tests/capture", "tests/analysis", "tests/fixing", "tests/adapters", "tests/places")
NEEDS = (
    *("pytest", "pytest-xdist", "nbval", "nbclient", "jupytext", "coverage", "ruff"),
    *("ipywidgets", "pygraphviz", "matplotlib", "scikit-learn"),
    *("lightning", "transformers", "accelerate", "snntorch", "hydra-core", "h5py"),
    *("gpytorch", "deepxde", "torch-geometric", "peft"),
)


def prepare(version: str) -> Path:
    """Installs torch first, as a user has it, and checks that the library leaves it in place."""
    folder = ROOT / "_build" / f"torch-{version}"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = folder / "bin" / "python"
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, f"torch=={version}.*", *NEEDS], check=True)
    subprocess.run([*install, "-e", ROOT], check=True)
    check = f"import torch; assert torch.__version__.startswith('{version}.'), torch.__version__"
    subprocess.run([python, "-c", check], check=True)
    return python


def passes(version: str) -> bool:
    print(f"Testing with torch {version}", flush=True)
    python = prepare(version)
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    command = [python, "-m", "pytest", "-q", "-n", "2", "-m", "not thorough", *TESTS]
    environment = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


if __name__ == "__main__":
    failed = [each for each in sys.argv[1:] or VERSIONS if not passes(each)]
    sys.exit(f"Tests failed with torch {', '.join(failed)}." if failed else 0)
