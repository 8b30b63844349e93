"""Links to sections, and diffs, in a real JupyterLab. The notebooks are not trusted there."""

import json

import nbformat
import pytest
from nbformat import v4

from backward_twice.views import fixes, text
from backward_twice.views.html.listing import code_row, listing
from tests.book.test_notebook_copies import SECTION_LINK, prose_of
from tests.browser import jupyterlab
from tools.book.chapters import all_chapters

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("section links")]

SHOWN = ".jp-NotebookPanel:not(.lm-mod-hidden)"
IN_VIEW = """[...document.querySelectorAll('{} :is(h1, h2, h3, h4)')].some((each) => {{
    const top = each.getBoundingClientRect().top;
    return each.dataset.jupyterId == {} && top > 0 && top < innerHeight;
}})"""


@pytest.fixture
def address_of(tmp_path):
    (tmp_path / "notebooks").mkdir()
    with jupyterlab.serve(tmp_path / "notebooks", tmp_path / "home") as address_of:
        yield address_of


def test_a_link_lands_on_its_section_here_and_in_another_chapter(window, address_of, tmp_path):
    texts = {each.path.name: each.committed_text() for each in all_chapters()}
    for name, notebook in texts.items():
        (tmp_path / "notebooks" / name).write_text(notebook, encoding="utf-8")
    name = next(each for each in texts if each.startswith("06"))
    links = SECTION_LINK.findall(prose_of(nbformat.reads(texts[name], 4)))
    here = [link for link in links if not link[0] and "-" in link[1]]
    elsewhere = [link for link in links if link[0]]
    window.open(address_of(name))
    for chapter, anchor in [here[0], here[-1], elsewhere[0]]:
        link = f'{SHOWN} .jp-MarkdownOutput a[href{"$" if chapter else ""}="#{anchor}"]'
        window.wait_until(f"document.querySelector({json.dumps(link)})")
        window.value_of("document.querySelectorAll('details').forEach((d) => d.open = true)")
        window.click(link)
        window.wait_until(IN_VIEW.format(SHOWN, json.dumps(anchor)), seconds=30)


def test_a_diff_keeps_its_colours_when_its_style_sheet_is_stripped(page, address_of, tmp_path):
    rows = listing([code_row("+", "new", "added"), code_row("−", "old", "removed")])
    markup = text.styled(rows + fixes.diff_as_html(["+ new", "- old"]))
    cell = v4.new_code_cell(outputs=[v4.new_output("display_data", {"text/html": markup})])
    notebook = all_chapters()[0].notebook([cell])
    nbformat.write(notebook, tmp_path / "notebooks" / "diff.ipynb")
    page.goto(address_of("diff.ipynb"))
    page.locator(".bt-added").first.wait_for(timeout=60_000)
    assert page.locator(".jp-OutputArea style").count() == 0
    colours = page.locator(".bt-added, .bt-removed").evaluate_all(
        "(rows) => rows.map((row) => getComputedStyle(row).backgroundColor)"
    )
    # They are translucent, so they suit the light theme and the dark one.
    assert colours == ["rgba(28, 160, 80, 0.2)", "rgba(209, 53, 43, 0.16)"] * 2
