import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser import windows
from tests.support.skipping import require
from tools.browser import MISSING, find_browser

SHOW_ANSWERS = """addEventListener("DOMContentLoaded", () =>
    document.querySelectorAll("details.answer").forEach((each) => { each.open = true; }))"""


@pytest.fixture(scope="module")
def browser():
    require(find_browser(), MISSING)
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_browser())


@pytest.fixture
def page(browser):
    """As for a reader who has answered every question."""
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.add_init_script(SHOW_ANSWERS)
        yield context.new_page()


@pytest.fixture(params=["chromium", pytest.param("firefox", marks=pytest.mark.thorough)])
def window(request):
    if request.param == "chromium":
        yield windows.Chromium(request.getfixturevalue("page"))
    else:
        with windows.firefox() as window:
            yield window
