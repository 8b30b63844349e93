import pytest
from playwright.sync_api import expect

from tests.browser.operating import CHAPTER, OPERATIONS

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
        for kind, point in MAIN_POINTS.items():
            widget = page.locator(f".bt-widget[data-kind={kind}]").first
            expect(widget.locator(".bt-controls")).to_be_hidden()
            assert point in widget.inner_text()
