"""The search and the contents list, opened from file://."""

import re

import pytest
from playwright.sync_api import expect

from tools.book.chapters import ROOT, all_chapters, tags_of

MESSAGES = re.findall(
    r"(?s)```text\n(.*?)\n```", (ROOT / "book" / "error-messages.md").read_text(encoding="utf-8")
)
TRACEBACK = """Traceback (most recent call last):
  File "/home/someone/project/main.py", line 212, in <module>
    critic_loss.backward()
  File "/usr/lib/python3/torch/autograd/graph.py", line 825, in _engine_run_backward
    return Variable._execution_engine.run_backward(  # Calls into the C++ engine
"""
CASE = "notebooks/03-fed-back-output.html"


def search(page, site, query):
    page.goto((site / "search.html").as_uri())
    page.locator("main input[name=q]").fill(query)
    page.keyboard.press("Enter")
    expect(page.locator("#search-results h2")).to_have_text("Search results")
    return page.locator("#search-results li")


@pytest.mark.thorough
def test_a_pasted_message_leads_to_the_section_that_quotes_it(page, site):
    assert len(MESSAGES) > 12
    for message in MESSAGES:
        pasted = TRACEBACK + re.sub(r"\d+", "97", message).replace("AsStrided", "TBackward0")
        best = search(page, site, pasted).first
        expect(best.locator(".context")).not_to_be_empty()
        best.get_by_role("link").click()
        assert "error-messages.html#" in page.url, message
        expect(page.locator(":target")).to_contain_text(message.split("\n")[-1][:40])


@pytest.mark.parametrize("word", ["LSTM", "GAN", "precomputed features", "gradient penalty"])
def test_a_word_that_people_search_for_finds_a_heading_with_it(page, site, word):
    expect(search(page, site, word).first.get_by_role("link")).to_contain_text(
        word, ignore_case=True
    )


@pytest.mark.parametrize("word", ["retain_graph", "retain_graph=True", "LSTM", "GAN", "detach"])
def test_an_explanation_comes_before_the_exercises_and_the_teachers_page(page, site, word):
    exercises = [
        cell.source.split("\n")[0].lstrip("# ").replace("`", "")
        for chapter in all_chapters()
        for cell in chapter.source.cells
        if "exercise" in tags_of(cell)
    ]
    for title in search(page, site, word).get_by_role("link").all_inner_texts()[:3]:
        assert not title.startswith("Teach it")
        assert title.split(" › ")[-1] not in exercises


@pytest.mark.parametrize(
    "name", ["snnTorch", "GPyTorch", "DeepXDE", "PEFT", "prune", "weight_norm"]
)
def test_the_name_of_a_library_leads_to_its_recipe(page, site, name):
    search(page, site, name).first.get_by_role("link").click()
    assert "/14-" in page.url
    expect(page.locator(":target > h2")).to_contain_text(name)


def test_a_query_with_no_match_says_so_and_stays_text(page, site):
    expect(search(page, site, "<zzxq>qqzx</zzxq>")).to_have_count(0)
    expect(page.locator("#search-results")).to_contain_text("No page has these words.")


@pytest.mark.parametrize("width", [390, 800, 1000, 1200, 1280, 1499, 1920])
def test_the_contents_list_leads_to_a_section_and_gets_out_of_the_way(page, site, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto((site / CASE).as_uri())
    if width < 1200:
        page.locator(".secondary-toggle:visible").click()
    page.locator(".page-toc").get_by_role("link", name="Key points").click()
    expect(page.locator("dialog[open]")).to_have_count(0)
    expect(page.locator("#key-points h2")).to_be_in_viewport()
