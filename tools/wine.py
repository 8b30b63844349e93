"""Sets up a Windows build of Python and torch under Wine, for `make test-wine`.

It needs Wine and micromamba on an x86-64 Linux machine, and keeps everything in _build/.wine.
"""

from __future__ import annotations

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

# Hidden, because its drive Z: links to the root, and the book's build follows links in other folders.
FOLDER = Path(__file__).parents[1] / "_build" / ".wine"
PYTHON = FOLDER / "python" / "python.exe"
PYTHON_VERSION = "3.12"
_PACKAGES = PYTHON.parent / "Lib" / "site-packages"
# pip would resolve torch's dependencies for Linux, CUDA included, so they are listed here.
_TORCH = (
    *("torch", "filelock", "fsspec", "jinja2", "markupsafe", "mpmath", "networkx", "setuptools"),
    *("sympy", "typing-extensions"),
)
_FOR_THE_LIBRARY = ("numpy", "torchviz", "graphviz", "pygraphviz", "ipywidgets")
_IPYTHON = ("ipython", "colorama")  # it needs colorama only on Windows
# torch needs Microsoft's own C runtime, which conda-forge ships, in place of Wine's.
_NATIVE = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait,vcomp140"
# Wine would offer to download the first two. The third crashes in Python's `platform` module.
_ABSENT = "mscoree,mshtml,wbemprox"


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def environment() -> dict[str, str]:
    """The variables under which `wine` can run this Python."""
    folders = (PYTHON.parent, PYTHON.parent / "Library" / "bin")
    # Settings such as PYTHONPATH and PYTHONUNBUFFERED are meant for the Python outside Wine.
    inherited = {name: each for name, each in os.environ.items() if not name.startswith("PYTHON")}
    return inherited | {
        "WINEPREFIX": str(FOLDER / "prefix"),
        "WINEPATH": ";".join(map(windows_path, folders)),
        "WINEDLLOVERRIDES": f"{_ABSENT}=;{_NATIVE}=n,b",
        "WINEDEBUG": "-all",
        "KMP_AFFINITY": "disabled",  # OpenMP asks for a processor layout that Wine cannot give
    }


def install(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    command += ["--platform", "win_amd64", "--python-version", PYTHON_VERSION]
    command += ["--only-binary", ":all:", "--upgrade"]
    subprocess.run([*command, "--target", _PACKAGES, *arguments], check=True)


def prepare() -> None:
    """Installs the versions that this environment has, unless they are there already."""
    pins = [
        f"{name}=={importlib.metadata.version(name).partition('+')[0]}"
        for name in (*_TORCH, *_FOR_THE_LIBRARY)
    ]
    stamp, wanted = FOLDER / "installed.txt", "\n".join([PYTHON_VERSION, *pins, *_IPYTHON])
    is_ready = stamp.exists() and stamp.read_text() == wanted
    for program in ("wine",) if is_ready else ("wine", "micromamba"):
        if not shutil.which(program):
            sys.exit(f"`make test-wine` needs `{program}`. Install it, and run the command again.")
    if is_ready:
        return
    print("Installing Python and torch for Windows into _build/.wine.", flush=True)
    shutil.rmtree(FOLDER, ignore_errors=True)
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
    create += ["--platform", "win-64", f"python={PYTHON_VERSION}"]
    subprocess.run([*create, "--prefix", PYTHON.parent], check=True)
    install("--no-deps", *pins)
    install(*_IPYTHON)
    # Wine 8 lacks CopyFile2. Without that name, `shutil.copy2` copies as it does on other systems.
    (_PACKAGES / "wine.pth").write_text("import _winapi; vars(_winapi).pop('CopyFile2', None)\n")
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=environment(), check=True)
    stamp.write_text(wanted)


if __name__ == "__main__":
    prepare()
