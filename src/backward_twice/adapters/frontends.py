"""Puts a new cell before the reader, in the way that their front end has for it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from backward_twice.views.next_cell import COLAB_CALLBACK


def _is_colab() -> bool:
    return "google.colab" in sys.modules


def _scratch_cell(code: str) -> None:
    """As Colab's `create_scratch_cell` does, but without waiting for the reader to confirm it."""
    request = {"content": code, "openInBottomPane": False}
    importlib.import_module("google.colab._message").send_request("add_scratch_cell", request)


def hand_over(shell: Any, code: str) -> str:
    """Returns where the reader finds the cell."""
    if _is_colab():
        _scratch_cell(code)
        return "in the scratch pane"
    shell.set_next_input(code)
    return "below"


def serve_buttons(code_of: Callable[[str], str]) -> None:
    """In Colab a button asks the kernel for its cell. JupyterLab adds the cell by itself."""
    if _is_colab():
        output = importlib.import_module("google.colab.output")
        output.register_callback(COLAB_CALLBACK, lambda token: _scratch_cell(code_of(token)))
