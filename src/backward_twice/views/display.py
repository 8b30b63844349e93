"""Shows an object in a notebook, or as text where there is no notebook."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any

from backward_twice.capture.frames.cells import shell
from backward_twice.model.lines import SourceLine, is_cell

STATIC_VARIABLE = "BACKWARD_TWICE_STATIC"  # set by the book's build


def is_for_site() -> bool:
    return bool(os.environ.get(STATIC_VARIABLE))


def file_label(place: SourceLine) -> str:
    """What a figure calls a line's file. The site's pages print no cell numbers."""
    return "notebook" if is_cell(place.label) and is_for_site() else place.label


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")


def show(thing: object) -> None:
    if in_notebook():
        from IPython.display import display

        display(thing)
    else:
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        print(str(thing).encode(encoding, "backslashreplace").decode(encoding), file=sys.stderr)


class Shown:
    """HTML for notebooks and text for terminals."""

    _shown_in_cell: int | None = None

    def _repr_html_(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self)

    def show(self) -> None:
        """Show it now. As the value of the same cell it is then not shown a second time."""
        self._shown_in_cell = None
        show(self)
        self._shown_in_cell = getattr(shell(), "execution_count", None)

    def _bundles(self) -> list[dict[str, Any]]:
        return [{"text/plain": str(self), "text/html": self._repr_html_()}]

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if self._shown_in_cell != shell().execution_count:
            display(*self._bundles(), raw=True)


@dataclass(repr=False)
class Snippet(Shown):
    text: str
    html: str

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html
