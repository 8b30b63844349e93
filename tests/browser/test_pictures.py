"""The graph pictures on a phone."""

import pytest

from backward_twice import lessons
from tests.support.case_loops import CASE_LOOPS, case_loop

pytestmark = pytest.mark.filterwarnings("ignore:distutils")
RAISERS = {"torchviz": 'polygon[fill="#ffd9d6"]', "compact": ".bt-raiser"}


@pytest.mark.parametrize("name", CASE_LOOPS)
def test_the_failing_node_is_in_view_on_a_phone(page, name, tmp_path):
    function, setup = case_loop(name, tmp_path)
    picture = lessons.three_states(function, setup=setup)
    page.set_viewport_size({"width": 390, "height": 800})
    page.set_content(f'<!doctype html><body style="margin:16px">{picture._repr_html_()}')
    for view, raiser in RAISERS.items():
        page.check(f"[value={view}]")
        box = page.locator(f".bt-view-{view} {raiser}").bounding_box()
        assert 15 <= box["x"] <= 375 - box["width"], view
        assert page.evaluate("document.documentElement.scrollWidth") == 390
