"""A question's answer is out of sight until the reader chooses, asks, prints or follows a link."""

import nbformat
import pytest
from nbformat import v4
from playwright.sync_api import expect

from backward_twice import lessons
from tests.browser import jupyterlab
from tools.book.chapters import all_chapters

CASE = "notebooks/03-fed-back-output.html"
QUESTION = 'lessons.predict("Does it run?", {"It runs.": "Wrong.", "It fails.": "It is freed."}, answer="It fails.")'


def error_of(page):
    return page.locator("#the-loop .bt-error")


@pytest.mark.parametrize("way", ["choice", "request", "no scripts", "print"])
def test_the_site_shows_what_happens_only_after(browser, site, way):
    with browser.new_context(java_script_enabled=way != "no scripts") as context:
        page = context.new_page()
        page.goto((site / CASE).as_uri())
        expect(page.locator("#the-short-answer .highlight-diff").first).to_be_visible()
        assert page.locator("details.answer section").count() == 0
        expect(error_of(page)).to_be_attached()
        expect(error_of(page)).to_be_hidden()
        if way == "choice":
            page.locator("#the-loop").get_by_role("radio").first.click()
        elif way == "print":
            page.emulate_media(media="print")
        else:
            page.locator("#the-loop .answer > summary").press("Enter")
        assert error_of(page).evaluate("(each) => each.checkVisibility()")


def test_a_link_to_a_section_opens_its_answer_and_no_other(browser, site):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{(site / CASE).as_uri()}#the-loop")
        expect(error_of(page)).to_be_visible()
        expect(page.locator("details.answer[open]")).to_have_count(1)


@pytest.mark.parametrize("way", ["request", "print"])
def test_a_poster_shows_the_options_and_keeps_the_reasons_for_later(browser, way):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.set_content(eval(QUESTION, {"lessons": lessons})._repr_html_())
        poster = page.locator(".bt-poster")
        assert "It fails." in poster.inner_text()
        assert "It is freed." not in poster.inner_text()
        if way == "print":
            page.emulate_media(media="print")
        else:
            poster.locator("summary").click()
        assert "It is freed." in poster.inner_text()


@pytest.mark.thorough
def test_after_run_all_the_next_output_waits_for_a_choice_or_a_request(page, tmp_path):
    sources = ["from backward_twice import lessons", *[QUESTION, "print(6 * 7)"] * 2]
    notebook = all_chapters()[0].notebook([*map(v4.new_code_cell, sources)])
    (tmp_path / "notebooks").mkdir()
    nbformat.write(notebook, tmp_path / "notebooks" / "ask.ipynb")
    with jupyterlab.serve(tmp_path / "notebooks", tmp_path / "home") as address_of:
        page.goto(address_of("ask.ipynb"))
        expect(page.get_by_text("| Idle")).to_be_visible(timeout=60_000)
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        questions = page.locator(".bt-live-question")
        outputs = page.locator(".jp-OutputArea pre", has_text="42")
        expect(outputs).to_have_count(2)
        expect(outputs.locator("visible=true")).to_have_count(0)
        questions.first.get_by_role("radio").first.click()
        expect(outputs.first).to_be_visible()
        expect(outputs.last).to_be_hidden()
        questions.last.get_by_text("Show the answer").click()
        expect(outputs.last).to_be_visible()
