import pytest
from playwright.sync_api import expect

from tests.browser.operating import CHAPTER, OPERATIONS, workbench
from tools.book.chapters import all_chapters

CASES = [each.name for each in all_chapters() if "03" <= each.number <= "07"]
MAIN_POINTS = {
    "stepper": "backward raises here",
    "lab": "reference",
    "memory": "jumps once",
    "switchboard": "fails in iteration 2",
    "question": "Yes.",
}


@pytest.fixture
def address(site):
    return (site / "notebooks" / f"{CHAPTER}.html").as_uri()


@pytest.mark.parametrize("kind", OPERATIONS)
def test_a_widget_works_with_no_kernel(page, address, kind):
    page.goto(address)
    OPERATIONS[kind](page.locator(f".bt-widget[data-kind={kind}]").first)
    assert page.url == address


def test_arrow_keys_move_between_options_and_do_not_turn_the_page(page, address):
    page.goto(address)
    options = page.locator(".bt-widget[data-kind=memory]").first.get_by_role("radio")
    options.first.press("ArrowRight")
    expect(options.nth(1)).to_be_checked()
    assert page.url == address


@pytest.mark.parametrize("way", ["printed", "scripts off"])
def test_each_widget_still_shows_its_main_point(browser, address, way):
    with browser.new_context(java_script_enabled=way == "printed") as context:
        page = context.new_page()
        page.goto(address)
        page.emulate_media(media="print" if way == "printed" else "screen")
        if way == "scripts off":
            page.locator("details.answer, .bt-reasons").evaluate_all(
                "(all) => all.forEach((each) => each.open = true)"
            )
        for kind, point in MAIN_POINTS.items():
            widget = page.locator(f".bt-widget[data-kind={kind}]").first
            expect(widget.locator(".bt-controls")).to_be_hidden()
            assert point in widget.inner_text()


def test_the_workbench_works_with_no_kernel(page, site):
    page.goto((site / "notebooks" / "03-fed-back-output.html").as_uri())
    workbench(page.locator(".bt-widget[data-kind=workbench]").first)


def test_a_phone_shows_the_numbers_that_tell_namesakes_apart(page, site):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((site / "notebooks" / "03-fed-back-output.html").as_uri())
    widget = page.locator(".bt-widget[data-kind=workbench]").first
    widget.get_by_role("checkbox", name="Retain").click()
    names = widget.locator(".bt-frame .bt-name", has_text="#")
    assert names.evaluate_all("(all) => all.map((n) => n.scrollWidth - n.clientWidth)") == [0, 0]


@pytest.mark.parametrize("chapter", CASES)
def test_a_case_switches_between_torchviz_and_our_drawing(page, site, chapter):
    page.goto((site / "notebooks" / f"{chapter}.html").as_uri())
    picture = page.locator(".bt-picture:has(.bt-views)").first
    expect(picture.locator(".bt-torchviz:visible")).to_have_count(3)
    expect(picture.locator(".bt-torchviz").nth(1)).to_contain_text("freed")
    expect(picture.locator(".bt-graph:visible")).to_have_count(0)
    picture.get_by_role("radio").last.click()
    expect(picture.locator(".bt-graph:visible")).to_have_count(3)
    expect(picture.locator(".bt-torchviz:visible")).to_have_count(0)


OUT_OF_VIEW = """(widget) => [...widget.querySelectorAll(
    '.bt-steps, .bt-frame :is(.bt-narration, .bt-now, .bt-row, .bt-row > *, .bt-no-graph)')]
  .filter((each) => !each.matches('.bt-pair .bt-now') || innerWidth > 700)
  .filter((each) => {
    const box = each.getBoundingClientRect();
    return box.top < 0 || box.bottom > innerHeight || box.right > innerWidth;
  }).map((each) => each.textContent)"""


@pytest.mark.parametrize("width", [1280, 390])
@pytest.mark.parametrize("chapter", CASES)
def test_each_press_of_next_shows_its_change_without_scrolling(page, site, chapter, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto((site / "notebooks" / f"{chapter}.html").as_uri())
    steppers = page.locator(".bt-widget[data-kind=stepper]").all()
    assert steppers
    for stepper in steppers:
        # Just below the page's header.
        stepper.evaluate(
            "(each) => scrollBy({top: each.getBoundingClientRect().top - 56, behavior: 'instant'})"
        )
        top = page.evaluate("scrollY")
        for _ in range(int(stepper.get_by_role("slider").get_attribute("max"))):
            stepper.get_by_role("button", name="Next").click()
            assert stepper.evaluate(OUT_OF_VIEW) == []
            expect(stepper.locator(".bt-frame .bt-now:visible").first).to_be_in_viewport(ratio=1)
        assert page.evaluate("scrollY") == top
