"""Whose a source file is: the user's, a library's, or one that reports leave out."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path

from backward_twice.capture.frames import cells

OWN = "BACKWARD_TWICE_OWN"


class Owner(Enum):
    USER = 1
    LIBRARY = 2
    HIDDEN = 3  # torch, this package, the standard library, generated code
    LAUNCHER = 4  # nothing further out belongs to the user's program


def _folder(path: str | Path) -> str:
    return os.path.join(os.path.realpath(path), "")


_OURS = _folder(Path(__file__).parents[2])
_STANDARD = _folder(Path(os.__file__).parent)
_SCRIPTS = _folder(sysconfig.get_path("scripts"))
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\](.*)")
_GENERATED = re.compile(r"<frozen |<eval_with_key|.*torchinductor_")
_LAUNCHERS = re.compile(
    r".*(IPython.core.interactiveshell|_pytest.python|adapters.commands.(script|notebook|ranks))\.py$"
)

known: dict[str, Owner] = {}
# A trial runs in a copy of the user's folder, and sets this to what gives a file's own path.
original_of: Callable[[str], str] = str


def claim(file: str) -> None:
    """Count a file as the user's own, wherever it is installed."""
    known[file] = Owner.USER


def claim_packages(names: Sequence[str]) -> None:
    """Through the environment, so that it holds in child processes too."""
    for name in names:
        if not (name.isidentifier() and importlib.util.find_spec(name)):
            raise ValueError(f"There is no package to import under the name {name!r}.")
    os.environ[OWN] = ",".join(filter(None, [os.environ.get(OWN), *names]))
    for file in [file for file, owner in known.items() if owner is Owner.LIBRARY]:
        del known[file]


def owner_of(file: str) -> Owner:
    if file not in known:
        known[file] = _classify(file)
    return known[file]


def _classify(file: str) -> Owner:
    if _GENERATED.match(file):
        return Owner.HIDDEN
    if file.startswith("<"):
        return Owner.USER
    path = _real(file)
    if _LAUNCHERS.match(path) and (path.startswith(_OURS) or _INSTALLED.match(path)):
        return Owner.LAUNCHER
    if path.startswith((_OURS, *map(_folder, getattr(sys.modules.get("torch"), "__path__", ())))):
        return Owner.HIDDEN
    if package := package_of(path):
        return Owner.USER if package in os.environ.get(OWN, "").split(",") else Owner.LIBRARY
    return Owner.HIDDEN if path.startswith((_STANDARD, _SCRIPTS)) else Owner.USER


def package_of(file: str) -> str:
    """The name under which an installed file's package is imported."""
    installed = _INSTALLED.match(file)
    return re.split(r"[/\\.]", installed[1])[0] if installed else ""


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # it is installed under another name
        return str(getattr(sys.modules.get(package), "__version__", ""))


@functools.cache
def is_ours(file: str) -> bool:
    return _real(file).startswith(_OURS)


def _real(file: str) -> str:
    """The working folder may have been deleted, so a relative name is left as it is."""
    return os.path.realpath(file) if os.path.isabs(file) else file


def label_of(file: str) -> str:
    """A short name for a file that gives away no folder of this machine."""
    if (number := cells.number_of(file)) is not None:
        return f"cell {number}"
    if file.startswith("<edited "):
        return "the edited code"
    if match := _INSTALLED.match(file):
        return match[1].replace("\\", "/")
    return os.path.basename(file)
