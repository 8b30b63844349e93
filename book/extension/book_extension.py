"""The Sphinx extension: derived passages, page descriptions, Colab copies and the wheel."""

from __future__ import annotations

import html
import os
import sys
from pathlib import Path
from typing import Any

import answers
import nbformat
import search_index
from docutils import nodes
from jupyter_client import KernelManager
from sphinx.application import Sphinx

sys.path.insert(0, str(Path(__file__).parents[2]))

from backward_twice.views.display import STATIC_VARIABLE
from tools.book import gpu_notebook, passages
from tools.book.address import Address
from tools.book.chapters import all_chapters
from tools.book.standalone import write_colab_copy
from tools.book.wheel import build_wheel

CHAPTERS = {f"notebooks/{chapter.name}": chapter for chapter in all_chapters()}


def run_two_at_a_time(app: Sphinx, environment: Any, pages: list[str]) -> None:
    """Sphinx gives each process a run of the list, so the chapters are spread over both halves."""
    pages[:] = pages[::2] + pages[1::2]
    # It does not say so itself, and it only numbers the pages once all have been read.
    app.extensions["sphinx_multitoc_numbering"].parallel_read_safe = True
    app.parallel = 2 if sys.platform == "linux" else 1  # it forks, which is unsafe on macOS


def write_one_at_a_time(app: Sphinx, environment: Any) -> None:
    app.parallel = 1


def expand_passages(app: Sphinx, page: str, source: list[str]) -> None:
    source[0] = CHAPTERS[page].site_text() if page in CHAPTERS else passages.expand(source[0])


def add_run_links(app: Sphinx, tree: nodes.document, page: str) -> None:
    if page not in CHAPTERS:
        return
    copy, address = f"colab/{CHAPTERS[page].path.name}", Address.find()
    links = [f'<a class="colab" href="{address.colab(copy)}">Open in Colab</a>'] if address else []
    links.append(f'<a href="../{copy}" download>Download the notebook</a>')
    links.append("<span>It installs what it needs by itself.</span>")
    markup = f'<p class="run-links">{" ".join(links)}</p>'
    next(tree.findall(nodes.section)).insert(1, nodes.raw("", markup, format="html"))


def finish_page(app: Sphinx, page: str, template: str, context: dict[str, Any], tree: Any) -> None:
    # Thebe is off, yet its scripts are added twice, and the second copy throws on every page.
    for files in ("script_files", "css_files"):
        context[files][:] = [each for each in context[files] if not _is_thebe(each)]
    if page == "search":
        for script in (search_index.FILE_NAME, "search.js"):
            app.add_js_file(script, loading_method="defer")
    about = CHAPTERS[page].about if page in CHAPTERS else context.get("meta") or {}
    if description := about.get("description"):
        content = html.escape(description.replace("`", ""))
        context["metatags"] += f'\n<meta name="description" content="{content}">'


def _is_thebe(asset: Any) -> bool:
    return "thebe" in f"{asset.filename} {asset.attributes.get('body', '')}".lower()


def write_downloads(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        site = Path(app.outdir)
        wheel = build_wheel(site)
        for chapter in CHAPTERS.values():
            write_colab_copy(chapter, wheel, Address.find(), site / "colab")
        for_a_gpu = gpu_notebook.gpu_notebook([*CHAPTERS.values()], wheel, Address.find())
        nbformat.write(for_a_gpu, site / "colab" / gpu_notebook.NAME)
        search_index.write(app)
        (site / ".nojekyll").touch()


def setup(app: Sphinx) -> dict[str, Any]:
    os.environ[STATIC_VARIABLE] = "1"
    # Else every kernel warns that it is unencrypted, and jupyter-book has no option for it.
    KernelManager.transport_encryption.default_value = "auto"
    app.connect("env-before-read-docs", run_two_at_a_time)
    app.connect("env-updated", write_one_at_a_time)
    app.connect("source-read", expand_passages)
    app.connect("doctree-resolved", add_run_links)
    app.connect("doctree-resolved", answers.fold)
    app.connect("html-page-context", finish_page, priority=900)
    app.connect("build-finished", write_downloads)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
