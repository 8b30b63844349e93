"""Shows an exception as the reader's own lines and the whole message."""

from __future__ import annotations

import dataclasses
import re

from backward_twice.model.lines import CallStack
from backward_twice.model.runs import Raised
from backward_twice.views import text
from backward_twice.views.display import Snippet, file_label
from backward_twice.views.html.listing import is_edited

MAX_FRAMES = 4
_LAUNCH = re.compile(r"(\w+ = )?\w+\(\*\*\w+(\(.*\))?\)")  # as in `broken(**setup())`
_INNER_TRACEBACK = re.compile(r'^ +File ".*", line \d+.*\n(?:    .*\n)*', re.MULTILINE)


def plain_message(message: str) -> str:
    """A worker process sends its traceback inside the message: keep the words, drop the frames."""
    if "Traceback (most recent call last):" in message:
        message = re.sub(r"(Original )?Traceback \(most recent call last\):\n", "", message)
        message = _INNER_TRACEBACK.sub("", message)
    return message.strip()


def _first_sentence(message: str) -> str:
    first, *rest = re.split(r"(?<=\.) (?=[A-Z])", plain_message(message), maxsplit=1)
    return first + " …" * len(rest)


def _frames(site: CallStack) -> list[tuple[str, str]]:
    frames = []
    stack = site.stack
    # The line that only starts a loop with its set-up says nothing about the error.
    if (
        stack[1:]
        and stack[-1].function == "<module>"
        and _LAUNCH.fullmatch(stack[-1].source.strip())
    ):
        stack = stack[:-1]
    for place in reversed(stack[:MAX_FRAMES]):
        is_nameless = place.function.startswith("<") or is_edited(place.file)
        function = "" if is_nameless else f", in {place.function}"
        frames.append((f"{file_label(place)}, line {place.line}{function}", place.source.strip()))
    return frames


def error_html(kind: str, message: str, site: CallStack) -> str:
    frames = "".join(
        f'<div class="bt-file">{text.escape(where)}</div><div><code>{text.escape(code)}</code></div>'
        for where, code in _frames(site)
    )
    words = f"<b>{text.escape(kind)}</b>: {text.escape_lines(plain_message(message))}"
    return f'<div class="bt-error">{frames}<p class="bt-message">{words}</p></div>'


def brief_error_html(error: Raised) -> str:
    """The first sentence, for a figure whose code already marks the line."""
    words = f"<b>{text.escape(error.kind)}</b>: {text.escape_lines(_first_sentence(error.message))}"
    return f'<div class="bt-error"><p class="bt-message">{words}</p></div>'


def error_snippet(kind: str, message: str, site: CallStack, is_brief: bool = False) -> Snippet:
    if is_brief:
        message, site = _first_sentence(message), dataclasses.replace(site, stack=site.stack[:1])
    frames = "".join(f"{where}\n    {code}\n" for where, code in _frames(site))
    lines = f"{frames}{kind}: {plain_message(message)}".split("\n")
    return Snippet(
        "\n".join(map(text.printable, lines)), text.styled(error_html(kind, message, site))
    )
