"""The cells of a notebook as source files: those of a live kernel, and those of an `.ipynb`."""

from __future__ import annotations

import functools
import io
import linecache
import re
import sys
from typing import Any

from backward_twice.model.notebooks import margin_of

TIMED = ("<timed exec>", "<timed eval>")  # IPython's names for the code under `%%time`
_NUMBERED = re.compile(r"(?:^<ipython-input-|^<cell |\.ipynb#cell-)(\d+)")
_WITH_PYTHON_BODY = re.compile(r"\A(\s*)(%%(?:time|capture|prun)\b)")
_TIMED_LINE = re.compile(r"(?m)^([ \t]*)%time +(?=[^-\s])")
_CONTINUED = re.compile(r"(?m)^[ \t]*(?:\w+ *= *)?[!%](?:.*\\\n)+.*")


def shell() -> Any:
    """The running IPython shell, if there is one. IPython is never imported for this."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _numbers() -> dict[str, int]:
    history = getattr(getattr(shell(), "history_manager", None), "input_hist_parsed", ())
    return _numbers_at(len(history), len(linecache.cache)) if history else {}


@functools.lru_cache(maxsize=1)
def _numbers_at(*_: int) -> dict[str, int]:
    """Colab's IPython has no table of cell numbers, so each cell's file is found by its text."""
    history = shell().history_manager.input_hist_parsed
    numbers = {text.strip(): number for number, text in enumerate(history) if text.strip()}
    entries: dict[str, Any] = linecache.cache.copy()
    texts = ((file, "".join(each[2]).strip()) for file, each in entries.items() if each[2:])
    return {file: numbers[text] for file, text in texts if text in numbers}


def number_of(file: str) -> int | None:
    match = _NUMBERED.search(file)
    return int(match[1]) if match else _numbers().get(file)


def show_as(file: str, text: str) -> None:
    """Make tracebacks and `inspect` read this text for the file."""
    linecache.cache[file] = (len(text), None, io.StringIO(text).readlines(), file)


def as_python(cell: str) -> str:
    """Magics and shell lines become calls, and every line keeps its number."""
    from IPython.core.inputtransformer2 import TransformerManager

    cell = re.sub(f"(?m)^{margin_of(cell)}", "", cell)
    text = _TIMED_LINE.sub(r"\1", _WITH_PYTHON_BODY.sub(r"\1# \2", cell))
    if text.lstrip().startswith("%%"):
        return str(TransformerManager().transform_cell(text))
    text = _CONTINUED.sub(lambda m: m[0].replace("\\\n", " ") + "\n" * m[0].count("\n"), text)
    # IPython drops blank lines at the start, unless something stands above them.
    return str(TransformerManager().transform_cell(f"#\n{text}")).removeprefix("#\n")


def _typed(number: int) -> str:
    history = shell().history_manager.input_hist_raw
    return str(history[number]) if number < len(history) else ""


def _file_of_body(number: int) -> str:
    file = f"<cell {number}>"
    show_as(file, as_python(_typed(number)))
    return file


def in_its_cell(file: str, line: int, function: str) -> tuple[str, int]:
    """Code under `%%time` has no file, so it is taken to come from the latest such cell."""
    wanted = "" if function.startswith("<") else f"def {function}"
    for number in sorted(_numbers().values(), reverse=True) if file in TIMED else ():
        if "%time" in (typed := _typed(number)) and wanted in typed:
            head = re.match(r"\s*%%time\b.*\n(?:[ \t]*\n)*", typed)
            return (_file_of_body(number), line + head[0].count("\n")) if head else (file, line)
    return file, line


def files_of_kernel() -> list[str]:
    """The cells that have run, in the order in which each last ran."""
    return [
        _file_of_body(number) if _WITH_PYTHON_BODY.match(_typed(number)) else file
        for file, number in sorted(_numbers().items(), key=lambda item: item[1])
    ]
