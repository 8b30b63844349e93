"""Copies of a chapter that run alone in an empty folder, as in Colab."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable
from pathlib import Path

import nbformat
from nbformat import NotebookNode, v4

from tools.book import appendix
from tools.book.address import Address
from tools.book.chapters import Audience, Chapter, fold_away, with_appendix

ALWAYS_NEEDED = {
    name: name
    for name in ("torch", "torchviz", "graphviz", "ipywidgets", "cloudpickle", "matplotlib")
}
NEEDED_IF_IMPORTED = {
    "sklearn": "scikit-learn",
    "lightning": "lightning",
    "transformers": "transformers",
    "diffusers": "diffusers",
    "accelerate": "accelerate",
    "snntorch": "snntorch",
    "gpytorch": "gpytorch",
    "deepxde": "deepxde",
    "torch_geometric": "torch-geometric",
    "peft": "peft",
}
LOCAL_LINK = re.compile(r"\[([^\]]+)\]\((?![a-z]+:|#)([^)#]+)(#[^)]*)?\)")
Relink = Callable[[str], str | None]


def page_of(target: str) -> str:
    """The page on the site for a link in a chapter."""
    folder = "" if target.startswith("../") else "notebooks/"
    return folder + re.sub(r"\.(md|ipynb)$", ".html", target.removeprefix("../"))


def needs_of(code: str) -> dict[str, str]:
    """The packages that some code needs, by the names that it imports."""
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", code, re.MULTILINE))
    return ALWAYS_NEEDED | {k: v for k, v in NEEDED_IF_IMPORTED.items() if k in imported}


def set_up_cell(wheel: Path, needs: dict[str, str]) -> NotebookNode:
    payload = base64.b64encode(wheel.read_bytes()).decode()
    source = Path(__file__).with_name("first_cell.py").read_text(encoding="utf-8")
    call = (
        f'\n\n# The long text is the library\'s wheel.\n_set_up(needs={needs}, wheel="{payload}")'
    )
    return fold_away(v4.new_code_cell(source + call))


def write_copy(
    chapter: Chapter, audience: Audience, wheel: Path, relink: Relink, folder: Path
) -> Path:
    """`relink` gives a link's new target, or None if this copy cannot reach it."""

    def replace(link: re.Match[str]) -> str:
        target = relink(link[2])
        if target:
            return f"[{link[1]}]({target}{link[3] or ''})"
        is_for_the_appendix = link[2].startswith("../")
        return link[0] if is_for_the_appendix else f"*{link[1]}* (chapter {link[2][:2]})"

    cells = chapter.cells(audience)
    for cell in cells:
        if cell.cell_type == "markdown":
            cell.source = LOCAL_LINK.sub(replace, cell.source)
    cells = chapter.with_notebook_anchors(cells)
    if any(appendix.BOOK_LINK.search(cell.source) for cell in cells):
        cells = with_appendix(cells)
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    notebook = chapter.notebook([set_up_cell(wheel, needs_of(code)), *cells])
    notebook.metadata["colab"] = {"name": chapter.path.name, "toc_visible": True}
    folder.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, folder / chapter.path.name)
    return folder / chapter.path.name


def write_colab_copy(chapter: Chapter, wheel: Path, address: Address | None, folder: Path) -> Path:
    def relink(target: str) -> str | None:
        return address.site + page_of(target) if address else None

    return write_copy(chapter, "reader", wheel, relink, folder)
