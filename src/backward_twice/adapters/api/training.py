"""`trains`."""

from __future__ import annotations

import contextlib
from typing import Self

from backward_twice.capture.runs.bookkeeper import Bookkeeper
from backward_twice.model.training import Link
from backward_twice.repair.links import links_of
from backward_twice.views import trains as view
from backward_twice.views.display import Shown

_NOT_ENTERED = "Nothing is recorded yet. Write `with bt.trains():` above your loop, and indent it."
_NO_BACKWARD = "No backward call in the block gave a tensor a gradient."
_CRASHED = "The block ended with an error. A gradient may be unused because its step never came."
_INCOMPLETE = "A part of this run could not be recorded, so some links may be missing."


class trains(Shown):  # noqa: N801  Used like a function, as `watch` is.
    """Record a block of code, and show which loss trains which part of your model.

    Write `with bt.trains() as table:` above your loop. A few iterations are enough. The figure is
    shown when the block ends, even if it raises an error, and `str(table)` then gives it as text.
    The block runs as it would have, with the same gradients, random state and exception.
    """

    def __init__(self) -> None:
        self._bookkeeper: Bookkeeper | None = None
        self._links: list[Link] = []
        self._notes = [_NOT_ENTERED]

    def __enter__(self) -> Self:
        self._bookkeeper = (self._bookkeeper or Bookkeeper()).__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        bookkeeper, self._bookkeeper = self._bookkeeper, None
        if bookkeeper is None:
            return
        bookkeeper.__exit__()
        self._links, self._notes = [], [_INCOMPLETE]
        with contextlib.suppress(Exception):  # our own fault must not replace the user's error
            ledger = bookkeeper.ledger
            self._links = links_of(ledger)
            notes = {
                _NO_BACKWARD: not self._links,
                _CRASHED: error is not None and bool(self._links),
                _INCOMPLETE: not ledger.is_complete,
            }
            self._notes = [note for note, holds in notes.items() if holds]
        with contextlib.suppress(Exception):
            self.show()

    def __str__(self) -> str:
        return view.as_text(self._links, self._notes)

    def _repr_html_(self) -> str:
        return view.as_html(self._links, self._notes)
