"""An `.ipynb` file, in which an edit changes the source of some cells and no other byte."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from backward_twice.model.edits import FileChange, StoredFile, opcodes


class StoredCell(NamedTuple):
    file: str  # the name under which it runs
    position: int  # among all cells
    typed: str
    python: str  # line for line what was typed, with calls in place of magics


def margin_of(cell: str) -> str:
    """IPython takes the first line's indentation off every line."""
    first = next((each for each in cell.split("\n") if each.strip()), "")
    return first[: len(first) - len(first.lstrip(" \t"))]


def cells_in(text: str) -> list[tuple[str, str]]:
    """The type and the source of each cell."""
    cells = json.loads(text.removeprefix("\ufeff"))["cells"]
    return [(each["cell_type"], "".join(each["source"])) for each in cells]


@dataclass(frozen=True)
class StoredNotebook(StoredFile):
    cells: tuple[StoredCell, ...]

    def source_of(self, file: str) -> str:
        return next(each.python for each in self.cells if each.file == file)

    def edited(self, changes: Sequence[FileChange]) -> str:
        after, spans, text = {each.file: each.after for each in changes}, self._spans(), self.text
        for cell in reversed([each for each in self.cells if each.file in after]):
            start, stop = spans[cell.position]
            typed = "".join(json.loads(text[start:stop]))
            source = _with_magics(typed, cell.python, after[cell.file])
            text = text[:start] + self._written_like(text[start:stop], source) + text[stop:]
        return text

    def _spans(self) -> list[tuple[int, int]]:
        """Where the source of each cell stands. Metadata and outputs may have such a key too."""
        sources, decoder = [source for _, source in cells_in(self.text)], json.JSONDecoder()
        spans: list[tuple[int, int]] = []
        for key in re.finditer(r'(?<!\\)"source"\s*:\s*', self.text):
            value, stop = decoder.raw_decode(self.text, key.end())
            text = "".join(map(str, value)) if isinstance(value, list) else value
            if [text] == sources[len(spans) :][:1]:
                spans.append((key.end(), stop))
        return spans

    def _written_like(self, old: str, source: str) -> str:
        is_ascii = self.text.isascii()
        if not (layout := re.fullmatch(r'(?s)\[(\s*)".*"(\s*)\]', old)):
            return json.dumps(source, ensure_ascii=is_ascii)
        lines = (json.dumps(each, ensure_ascii=is_ascii) for each in re.findall(r".*\n|.+", source))
        return f"[{layout[1]}{f',{layout[1]}'.join(lines)}{layout[2]}]"


def _with_magics(typed: str, before: str, after: str) -> str:
    """Lines that the edit leaves alone are taken as they were typed."""
    own, old, new = (each.removesuffix("\n").split("\n") for each in (typed, before, after))
    indented = [each and margin_of(typed) + each for each in new]
    lines = [
        line
        for tag, start, stop, first, last in opcodes(old, new)
        for line in (own[start:stop] if tag == "equal" else indented[first:last])
    ]
    return "\n".join(lines) + "\n" * typed.endswith("\n")
