"""The workshop's archive, unpacked elsewhere."""

import re

import nbformat
import pytest
from bs4 import BeautifulSoup

from tests.support.running import run_notebook
from tools.book.chapters import all_chapters, tags_of

pytestmark = pytest.mark.xdist_group("workshop")


def sources(path, kind=None):
    cells = nbformat.read(path, as_version=4).cells
    return [cell.source for cell in cells if kind in (None, cell.cell_type)]


@pytest.mark.parametrize("chapter", all_chapters(), ids=lambda chapter: chapter.name)
def test_a_student_copy_holds_no_solution(archive, site, chapter):
    student, instructor = (archive / each / chapter.path.name for each in ("student", "instructor"))
    for cell in chapter.source.cells:
        if "solution" in tags_of(cell):
            telling = (
                cell.source
                if cell.cell_type == "code"
                else cell.source.split("\n")[0].partition("[")[0]
            )
            assert not any(telling in each for each in sources(student))
            assert any(telling in each for each in sources(instructor))
    # So "Run all" on it is what the tests of the Colab copies run.
    assert sources(student, "code") == sources(site / "colab" / chapter.path.name, "code")


def test_run_all_reaches_the_end_of_an_untouched_student_copy_with_no_package_index(archive):
    path = archive / "student" / "13-bug-hunts.ipynb"
    ran = run_notebook(path, folder=path.parent, environment={"PIP_NO_INDEX": "1"})
    checks = [
        cell.outputs[-1].data["text/plain"] for cell in ran.cells if "starter" in tags_of(cell)
    ]
    assert len(checks) >= 5
    assert all(each.startswith("Not yet.") for each in checks)


def test_the_cheat_sheet_is_one_page(archive):
    assert len(re.findall(rb"/Type\s*/Page\b", (archive / "cheat-sheet.pdf").read_bytes())) == 1


@pytest.mark.parametrize(
    ("name", "leads_to"),
    [
        ("START.html", "SETUP.html"),
        ("SETUP.html", "START.html"),
        ("site/book/teaching.html", "slides-90-minutes.html"),
        ("site/book/running.html", "SETUP.html"),
    ],
)
def test_a_page_speaks_to_the_holder_of_the_archive(archive, name, leads_to):
    path = archive / name
    text = BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser").select_one(
        "article, main:not([id])"
    )
    links = (each["href"].partition("#")[0] for each in text.select("a[href]:not([href^=http])"))
    targets = {(path.parent / each).resolve() for each in links}
    assert archive / leads_to in targets
    assert all(each.exists() for each in targets)
    assert not re.search(r"make (workshop|lab)|@", text.text)


def test_the_archive_has_the_licence_of_its_slide_library(archive):
    assert "Permission is hereby granted" in (archive / "reveal.js" / "LICENSE").read_text()


def test_offline_a_page_says_where_its_notebook_is_and_has_no_link_to_raw_json(page, archive):
    page.goto((archive / "site" / "notebooks" / "03-fed-back-output.html").as_uri())
    assert not page.locator("a[href$='.ipynb']:not(.colab)").count()
    assert nbformat.read(page.locator(".run-links code").inner_text(), as_version=4).cells


def test_the_set_up_check_does_not_say_ready_if_something_is_missing(archive, tmp_path):
    path = archive / "student" / "00-start.ipynb"
    ran = run_notebook(path, folder=tmp_path, environment={"BACKWARD_TWICE_DEVICE": "abacus"})
    assert ran.cells[1].outputs[-1].text.splitlines()[-1].startswith("Not ready.")
