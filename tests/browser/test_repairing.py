"""From the crash to training by clicks, in a real JupyterLab, and the same page without its kernel."""

import nbformat
import pytest
from nbformat import v4
from playwright.sync_api import expect

from tests.browser import jupyterlab
from tests.live.test_as_people_use_them import STATE

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("repairing")]


def run(page, command):
    page.evaluate(f"jupyterapp.commands.execute('{command}').then(() => null)")


def test_a_button_gives_the_cell_and_its_run_is_checked(page, tmp_path):
    cells = [*map(v4.new_code_cell, [*STATE, "bt.fix()"])]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "mine.ipynb")
    shown = page.locator(".jp-Notebook .jp-CodeCell")

    def run_cell(number):
        shown.nth(number).locator(".cm-content").click(position={"x": 4, "y": 4})
        run(page, "notebook:run-cell")

    with jupyterlab.serve(tmp_path, tmp_path / "first") as address_of:
        page.goto(address_of("mine.ipynb"))
        expect(page.get_by_text("| Idle")).to_be_visible(timeout=60_000)
        for number in range(len(cells)):
            run_cell(number)
        expect(shown.nth(5)).to_contain_text("Next, run cell 5 again")
        run_cell(4)
        shown.nth(4).get_by_role("button", name="Use answer 1").click()
        expect(shown).to_have_count(len(cells) + 1)
        expect(shown.nth(5).locator(".cm-content")).to_contain_text(
            "    model.state = model.state.detach()"
        )
        expect(shown.nth(5).locator(".jp-OutputArea-child")).to_have_count(0)
        shown.nth(4).get_by_text("Show the cell").first.click()
        shown.nth(4).get_by_role("button", name="Copy the cell").first.click()
        expect(shown.nth(4).get_by_role("button", name="Copied")).to_be_visible()
        run_cell(5)
        expect(shown.nth(5).locator(".bt-right")).to_contain_text("trained model.cell")
        run(page, "docmanager:save")
    with jupyterlab.serve(tmp_path, tmp_path / "second") as address_of:
        page.goto(address_of("mine.ipynb"))
        expect(shown.nth(4).locator(".bt-added").first).to_be_visible(timeout=60_000)
        shown.nth(4).get_by_text("Show the cell").last.click()
        expect(shown.nth(4).locator(".bt-cell pre").last).to_contain_text("zeros_like")
