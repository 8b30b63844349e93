"""Finds the system's Chromium, and prints with it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

VARIABLE = "BACKWARD_TWICE_BROWSER"
MISSING = f"No browser: install Chromium or Chrome, or set {VARIABLE} to its path."
_USUAL = (
    "chromium-headless-shell",  # It has no window to prepare, so a page opens in half the time.
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    r"C:\Program Files\Google\Chrome\Application\chrome.exe",
)


def find_browser() -> str | None:
    names = [os.environ[VARIABLE]] if VARIABLE in os.environ else _USUAL
    return next(filter(None, map(shutil.which, names)), None)


def print_to_pdf(page_html: str, target: Path) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_browser()).new_page()
        page.set_content(page_html)
        page.pdf(path=target, format="A4", prefer_css_page_size=True)
