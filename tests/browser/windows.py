"""The few steps that a test needs, alike in Chromium and in the system's Firefox.

Playwright cannot open a page in a stock Firefox, so Selenium drives that one.
"""

import contextlib
import shutil
import time

from tests.support.skipping import require
from tools.book.chapters import ROOT


class Window:
    def wait_until(self, expression, seconds=60):
        deadline = time.monotonic() + seconds
        while not self.value_of(f"Boolean({expression})"):
            assert time.monotonic() < deadline, f"Never true: {expression}"
            time.sleep(0.2)


class Chromium(Window):
    def __init__(self, page):
        self._page = page

    def open(self, address, width=1280):
        self._page.set_viewport_size({"width": width, "height": 800})
        self._page.goto(address)

    def value_of(self, expression):
        return self._page.evaluate(expression)

    def click(self, selector):
        self._page.locator(f"{selector} >> visible=true").first.click()


class Firefox(Window):
    def __init__(self, driver):
        self._driver = driver

    def open(self, address, width=1280):
        frame = self.value_of("outerWidth - innerWidth")
        self._driver.set_window_size(width + frame, 900)
        self._driver.get(address)

    def value_of(self, expression):
        return self._driver.execute_script(f"return {expression}")

    def click(self, selector):
        found = self._driver.find_elements("css selector", selector)
        element = next(each for each in found if each.is_displayed())
        self._driver.execute_script(
            "arguments[0].scrollIntoView({block: 'center', behavior: 'instant'})", element
        )
        element.click()


@contextlib.contextmanager
def firefox():
    from selenium import webdriver

    program = shutil.which("firefox-esr") or shutil.which("firefox")
    installed_by_ci = ROOT / "_build" / "geckodriver" / "bin"
    geckodriver = shutil.which("geckodriver") or shutil.which("geckodriver", path=installed_by_ci)
    require(program and geckodriver, "Firefox or geckodriver is missing: see .ci/run.")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("-headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(geckodriver)) as driver:
        yield Firefox(driver)
