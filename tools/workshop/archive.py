"""Writes the workshop's archive from the built site and the chapters."""

from __future__ import annotations

import re
import shutil
import sys
import tempfile
from pathlib import Path

from bs4 import BeautifulSoup

from tools import browser
from tools.book import passages
from tools.book.address import Address
from tools.book.chapters import ROOT, all_chapters
from tools.book.standalone import LOCAL_LINK, NEEDED_IF_IMPORTED, page_of, write_copy
from tools.book.wheel import WHEEL_NAME
from tools.workshop import exercises, pages, slides
from tools.workshop.talks import TalkError, all_talks

NAME = "backward-twice-workshop"
SITE = ROOT / "_build" / "html"
FOR_LEARNERS = {"torch", "pygraphviz", "ipywidgets", "jupyterlab", "matplotlib"}
FOR_LEARNERS.update(NEEDED_IF_IMPORTED.values())
TEXTS = Path(__file__).with_name("texts")


def _relink(target: str) -> str | None:
    """Chapters lie side by side. JupyterLab cannot leave its folder, so other links lead to the appendix."""
    return target if page_of(target).startswith("notebooks/") else None


def _requirements() -> str:
    pins = re.findall(r"(?m)^([\w-]+)(==\S+)", (ROOT / "requirements.txt").read_text())
    return (
        "".join(f"{name}{pin}\n" for name, pin in pins if name in FOR_LEARNERS)
        + f"./{WHEEL_NAME}\n"
    )


def _cheat_sheet() -> str:
    page = passages.expand((ROOT / "book" / "cheat-sheet.md").read_text(encoding="utf-8"))
    text = LOCAL_LINK.sub(r"**\1**", page.split("---\n", 2)[2])
    text = text.replace("# Cheat sheet", "# Backward Twice: the cheat sheet")
    address = Address.find()
    book = f"at {address.site}" if address else "`site/book/index.html`, in the workshop's folder"
    return pages.page("Cheat sheet", f"{text}\n\n**The book is** {book}.")


def _text(name: str) -> str:
    torch = re.findall(r"(?m)^torch==.*", _requirements())[0]
    return (TEXTS / f"{name}.md").read_text(encoding="utf-8").replace("@TORCH@", torch)


def _address_the_holder(path: Path) -> None:
    """Replaces what a page of the site says to someone who has the repository and no archive."""
    page = BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")
    (passage,) = page.select(".without-the-archive")
    passage.replace_with(BeautifulSoup(pages.markdown(_text(path.stem)), "html.parser"))
    path.write_text(str(page), encoding="utf-8")


def write_archive(target: Path) -> Path:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, NAME)
        shutil.copytree(
            SITE, folder / "site", ignore=shutil.ignore_patterns("reports", ".buildinfo")
        )
        wheel = Path(shutil.copy(SITE / WHEEL_NAME, folder))
        for name in ("teaching", "running"):
            _address_the_holder(folder / "site" / "book" / f"{name}.html")
        slides.write_decks(folder)
        for audience in ("student", "instructor"):
            exercises.write_exercises(all_talks(), audience, wheel, folder / audience)
            for chapter in all_chapters():
                write_copy(chapter, audience, wheel, _relink, folder / audience)
        texts = {
            "START.html": pages.page("Backward Twice", _text("START")),
            "SETUP.html": pages.page("Set up for the workshop", _text("SETUP")),
            "requirements.txt": _requirements(),
        }
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
        browser.print_to_pdf(_cheat_sheet(), folder / "cheat-sheet.pdf")
        return Path(shutil.make_archive(str(target / NAME), "zip", temporary, NAME))


if __name__ == "__main__":
    if browser.find_browser() is None:
        raise SystemExit(browser.MISSING)
    folder = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "_build"
    try:
        print(f"Wrote {write_archive(folder)}")
    except TalkError as error:
        raise SystemExit(str(error)) from None
