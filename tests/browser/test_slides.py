"""Both decks, from the unpacked archive, as a teacher gives them."""

import difflib
import re
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

from tools.workshop.running import ChapterExercise
from tools.workshop.talks import DECKS, all_talks

pytestmark = pytest.mark.xdist_group("workshop")
MEASURE = Path(__file__).with_name("measure_slide.js").read_text()
SMALLEST = 22  # pixels, on a slide that is 720 high
SHORT = DECKS["90-minutes"]
both_talks = pytest.mark.parametrize("talk", all_talks(), ids=lambda talk: talk.name)


def opened(page, path):
    page.goto(path.as_uri())
    page.wait_for_function("Reveal.isReady()")
    return page.locator("section.present")


def read(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def number_of(slide):
    return int(slide.locator("footer span").last.inner_text())


def faults(page):
    seen = page.evaluate(MEASURE)
    small = [f"small: {seen['smallest']}"] * (round(seen["smallest"]["size"], 1) < SMALLEST)
    return [*small, *(f"cut off: {each}" for each in seen["cutOff"][:2])]


def go_to(page, number):
    for key in ("g", *str(number), "Enter"):
        page.keyboard.press(key)


@both_talks
@pytest.mark.parametrize(
    "size", [(1280, 720), pytest.param((1920, 1080), marks=pytest.mark.thorough)], ids=str
)
def test_one_arrow_key_shows_everything_and_all_of_it_can_be_read(page, archive, talk, size):
    problems = []
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    slide = opened(page, archive / DECKS[talk.name])
    for number, source in enumerate(talk.slides, 1):
        clicks = len(re.findall(r"(?m)^(---|\. \. \.)$", source.body))
        looks = set()
        for _ in range(1 + clicks):
            assert number_of(slide) == number
            problems += [f"slide {number}: {each}" for each in faults(page)]
            looks.add(slide.evaluate("s => s.innerText + s.querySelectorAll('.visible').length"))
            page.keyboard.press("ArrowRight")
        assert len(looks) == 1 + clicks
    assert problems == []


def test_the_measure_notices_one_small_word_and_cut_off_text(page, archive):
    slide = opened(page, archive / SHORT)
    slide.locator("mark").evaluate("mark => mark.style.fontSize = '21px'")
    slide.locator(".stage p").evaluate("p => p.style.marginTop = '400px'")
    assert {each.split()[0] for each in faults(page)} == {"small:", "cut"}


@pytest.mark.parametrize("keys", [("PageDown", "PageUp"), ("ArrowDown", "ArrowUp")], ids=str)
def test_a_clicker_reveals_a_votes_answer_and_hides_it_again(page, archive, keys):
    slide = opened(page, archive / SHORT)
    number = 1 + [each.kind for each in all_talks()[0].slides].index("vote")
    go_to(page, number)

    def is_revealed():
        colours = slide.locator(".choices li").evaluate_all(
            "all => all.map(each => getComputedStyle(each).backgroundColor)"
        )
        assert number_of(slide) == number
        assert slide.locator(".graph").is_visible() == (len(set(colours)) > 1)
        return len(set(colours)) > 1

    assert not is_revealed()
    page.keyboard.press(keys[0])
    assert is_revealed()
    page.keyboard.press(keys[1])
    assert not is_revealed()


def test_the_speaker_view_leaves_the_slide_and_says_whether_the_teacher_is_on_time(page, archive):
    slide = opened(page, archive / SHORT)
    go_to(page, 5)
    with page.expect_popup() as opening:
        page.keyboard.press("s")
    view = opening.value
    notes = view.locator(".speaker-controls-notes .value")

    def expect_pace(words):
        said = "getComputedStyle(document.querySelector('.pacing'), '::before').content"
        view.wait_for_function(f"{said}.includes('{words}')")

    expect(notes).to_contain_text("B is the answer.")
    expect_pace("Early")
    view.locator(".timer").click()
    expect_pace("On time")
    view.wait_for_timeout(1000)  # its own copy of the deck reports back after half a second
    assert number_of(slide) == 5
    page.keyboard.press("ArrowLeft")
    expect_pace("Late")
    expect(notes).to_contain_text(slide.locator("aside p").first.text_content())


@both_talks
def test_the_deck_and_the_teaching_page_have_the_talks_minutes(archive, talk):
    slides = read(archive / DECKS[talk.name]).select(".slides > section")
    assert sum(int(each["data-timing"]) for each in slides) == 60 * (
        talk.minutes - talk.free_minutes
    )
    for slide in slides:
        for letter, choice in zip("ABCDEF", slide.select(".choices li"), strict=False):
            verdict = "is the answer" if "right" in choice["class"] else "is wrong"
            assert f"{letter} {verdict}." in slide.aside.text
    assert "bt.fix()" in slides[-1].text
    assert (archive / slides[-1].a["href"]).exists() or slides[-1].a["href"].startswith("https:")

    tables = read(archive / "site/book/teaching.html").select("table:-soup-contains('Minutes')")
    table = tables[list(DECKS).index(talk.name)]
    assert sum(float(row.select("td")[1].text) for row in table.select("tbody tr")) == talk.minutes
    turns = re.findall(r"Slide (\d+) gives learners (\d+) minutes", table.text)
    assert len(turns) == sum(each.kind == "work" for each in talk.slides)
    for number, minutes in turns:
        assert f"You have {minutes} minutes" in slides[int(number) - 1].text


@both_talks
def test_no_slide_shows_the_solution_of_an_exercise_that_is_still_to_come(archive, talk):
    slides = read(archive / DECKS[talk.name]).select(".slides > section")
    shown = [{row.text.strip() for row in each.select(".listing > div")} for each in slides]
    discussed = 0
    for number, slide in enumerate(talk.slides):
        for exercise in map(ChapterExercise.find, slide.exercises):
            diff = difflib.ndiff(exercise.starter.split("\n"), exercise.solution.split("\n"))
            new = {each[2:].strip() for each in diff if each[0] == "+"}
            telling = {each for each in new if len(each) > 20}  # not `total = 0`
            before = shown[: number + 1]
            assert not any(new <= each or telling & each for each in before), exercise.name
            discussed += any(new <= each for each in shown[number + 1 :])
    assert discussed >= 4  # so this search can find a solution
