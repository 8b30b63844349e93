"""Draws the README's picture from the loop on the book's first page."""

from __future__ import annotations

import re
from typing import Any

from tools.chapters import ROOT

TARGET = ROOT / "docs" / "before-after.svg"


def main() -> None:
    page = (ROOT / "book" / "index.md").read_text(encoding="utf-8")
    imports, loop, picture = re.findall(
        r"(?s)```\{code-cell\} ipython3\n(?::tags:.*?\n)?(.*?)```", page
    )
    namespace: dict[str, Any] = {}
    exec(imports, namespace)
    exec(loop.partition("\n\n\n")[0], namespace)
    eval(picture, namespace).save(TARGET)


if __name__ == "__main__":
    main()
