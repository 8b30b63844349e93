"""`expect_error`."""

from __future__ import annotations

import re
import traceback
from types import TracebackType

from backward_twice.adapters.api.explaining import evidence_of
from backward_twice.adapters.api.latest import remember
from backward_twice.capture.runs.running import site_of_error
from backward_twice.views.html.errors import error_snippet


class expect_error:  # noqa: N801  Used like a function, as contextlib.suppress is.
    """Run a block that must fail, and show its real error.

    `match` is text that the error's type or message must contain, or a compiled regular
    expression. Any other error goes on, and a block that raises nothing is an `AssertionError`.
    After the block, `message` holds the error's message. The error itself is let go, and with it
    the tensors of the functions that it passed through.

    With `brief`, only the failing line and the message's first sentence are shown. With `quiet`,
    nothing is shown.
    """

    def __init__(
        self, match: str | re.Pattern[str], *, brief: bool = False, quiet: bool = False
    ) -> None:
        if not isinstance(match, (str, re.Pattern)):
            raise TypeError(f"expect_error() needs a part of the message as text, not {match!r}.")
        self._match, self._brief, self._quiet = match, brief, quiet
        self.message = ""

    def __enter__(self) -> expect_error:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        match = self._match
        if error is None:
            wanted = match if isinstance(match, str) else match.pattern
            raise AssertionError(
                f"Expected an error with {wanted!r}, but this now runs: remove the wrapper."
            )
        full_text = f"{type(error).__name__}: {error}"
        is_expected = match in full_text if isinstance(match, str) else match.search(full_text)
        if not isinstance(error, Exception) or not is_expected:
            return False
        self.message = str(error)
        if not self._quiet:
            site = site_of_error(error)
            error_snippet(type(error).__name__, self.message, site, self._brief).show()
        remember(evidence_of(error))
        traceback.clear_frames(trace)
        return True
