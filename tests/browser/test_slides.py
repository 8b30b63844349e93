"""Both decks, from the unpacked archive, as a teacher gives them."""

import re
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

from tools.workshop import outline, plans

pytestmark = pytest.mark.xdist_group("workshop")
MEASURE = Path(__file__).with_name("measure_slide.js").read_text()
SMALLEST = {"prose": 0.03, "figure": 0.022}  # the median text, over the screen's height
FORWARD = ("ArrowRight", "PageDown", "ArrowDown")
both_plans = pytest.mark.parametrize("plan", plans.PLANS, ids=lambda plan: plan.name)


def opened(page, path):
    page.goto(path.as_uri())
    page.wait_for_function("Reveal.isReady()")
    return page.locator("section.present")


def number_of(slide):
    return int(slide.locator("footer span").last.inner_text())


def faults(page):
    seen = page.evaluate(MEASURE)
    small = [
        f"{kind} at {seen[kind]:.2%}"
        for kind, least in SMALLEST.items()
        if (seen[kind] or 1) < least
    ]
    return [*small, *(f"cut off: {each}" for each in seen["cutOff"][:2])]


def every_state(page, slide):
    """Clicks through the widget, if there is one, and leaves the focus where a click does."""
    yield
    if (slider := slide.get_by_role("slider")).count():
        for _ in range(int(slider.get_attribute("max"))):
            slide.get_by_role("button", name="Next").click()
            yield
        assert slider.input_value() == slider.get_attribute("max")
    for label in slide.locator("label:has([type=radio])").all():
        label.click()
        expect(label.locator("input")).to_be_checked()
        yield
    switches = slide.locator("label:has([type=checkbox])").all()
    for step in range(1, 2 ** len(switches)):  # a Gray code, which reaches every combination
        switches[(step & -step).bit_length() - 1].click()
        yield


@both_plans
@pytest.mark.parametrize(
    "size", [(1280, 720), pytest.param((1920, 1080), marks=pytest.mark.thorough)], ids=str
)
def test_every_slide_can_be_read_in_every_state_and_the_keys_turn_it(page, archive, plan, size):
    problems = []
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    slide = opened(page, archive / plan.file)
    for number in range(1, page.evaluate("Reveal.getTotalSlides()") + 1):
        assert number_of(slide) == number
        found = {each for _ in every_state(page, slide) for each in faults(page)}
        problems += [f"slide {number}: {each}" for each in sorted(found)]
        assert not slide.locator("aside").is_visible()
        page.keyboard.press(FORWARD[number % len(FORWARD)])
    assert problems == []


def test_the_measure_notices_small_and_cut_off_text(page, archive):
    slide = opened(page, archive / plans.SHORT.file)
    slide.locator(".stage").evaluate(
        "stage => stage.style.cssText = 'font-size:12px;padding-top:900px'"
    )
    assert {each.split()[0] for each in faults(page)} == {"prose", "cut"}


def test_a_vote_works_by_keyboard_alone_and_never_keeps_the_arrow_keys(page, archive):
    slide = opened(page, archive / plans.SHORT.file)
    while not slide.get_by_role("radio").count():
        page.keyboard.press("ArrowRight")
    vote = number_of(slide)
    page.keyboard.press("2")
    expect(slide.get_by_role("radio").nth(1)).to_be_checked()
    page.keyboard.press("Tab")
    expect(slide.get_by_role("radio").nth(1)).to_be_focused()
    page.keyboard.press("ArrowDown")
    assert number_of(slide) == vote + 1
    page.keyboard.press("PageUp")
    expect(slide.get_by_role("radio").nth(1)).to_be_checked()


def test_the_speaker_view_has_the_notes_and_a_clock_and_follows(page, archive):
    slide = opened(page, archive / plans.SHORT.file)
    with page.expect_popup() as popup:
        page.keyboard.press("s")
    notes = popup.value.locator(".speaker-controls-notes .value")
    expect(notes).to_contain_text("Ask who has met this error")
    expect(popup.value.locator(".timer")).to_be_visible()
    page.keyboard.press("ArrowRight")
    expect(notes).to_contain_text(slide.locator("aside").text_content().strip())


@both_plans
def test_the_deck_is_the_plan_and_the_teaching_page_has_its_numbers(archive, plan):
    def read(name):
        return BeautifulSoup((archive / name).read_text(encoding="utf-8"), "html.parser")

    slides = read(plan.file).select(".slides > section")
    minutes = sum(int(each["data-timing"]) for each in slides) / 60
    assert minutes == pytest.approx(90 if plan is plans.SHORT else 240, abs=0.5)
    assert all(each.aside.text.strip() for each in slides)
    assert all(each.select("pre") for each in slides if "vote" in each["class"])
    assert any(each.select("[data-kind=workbench]") for each in slides)
    assert any("backward-twice fix" in each.text and "Warning" in each.text for each in slides)

    table = read("site/book/teaching.html").select("table:-soup-contains('Minutes') tbody")
    rows = table[plans.PLANS.index(plan)].select("tr")
    for section, row in zip(outline.sections(plan)[1:], rows[1:], strict=True):
        numbers, what = (each.text for each in row.select("td")[2:])
        first = slides[int(numbers.split("–")[0]) - 1]
        if isinstance(section.slot, plans.Break):
            assert (first.h1.text, first.p.text) == ("Break", f"{section.slot.minutes} minutes")
            continue
        assert what.startswith(first.h1.text)
        if section.slot.work:
            work = slides[int(re.search(r"Slide (\d+)", what)[1]) - 1]
            assert f"{section.slot.work} minutes" in work.h2.text
            assert (archive / "student" / work.code.text).exists()
            assert len(work.select(".stage strong")) == section.slot.exercises
