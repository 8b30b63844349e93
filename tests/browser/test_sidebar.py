"""Hiding the list of chapters, at the widths of common laptops."""

import pytest

SIDEBAR = "document.querySelector('.bd-sidebar-primary')"
ARTICLE = "document.querySelector('.bd-article').getBoundingClientRect()"


@pytest.mark.parametrize("width", [1280, 1366, 1440])
def test_hiding_the_sidebar_keeps_every_line_on_the_screen(window, site, width):
    window.open((site / "book/index.html").as_uri(), width)
    assert window.value_of("innerWidth") == width
    for visibility in ("hidden", "visible"):
        window.click(".primary-toggle")
        window.wait_until(
            f"getComputedStyle({SIDEBAR}).visibility == '{visibility}'"
            f" && !{SIDEBAR}.getAnimations().length"
        )
        assert window.value_of(f"{ARTICLE}.left") >= 0
        assert window.value_of("document.documentElement.scrollWidth") <= width
