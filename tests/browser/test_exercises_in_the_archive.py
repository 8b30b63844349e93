"""What the slides tell a learner to do, done in the unpacked archive."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

from tests.browser import jupyterlab
from tests.support import kernels
from tests.support.running import run_notebook
from tools.book.chapters import ROOT, tags_of
from tools.workshop.exercises import START, path_of, turns_of
from tools.workshop.talks import DECKS, all_talks

pytestmark = pytest.mark.xdist_group("workshop")
TURNS = {path_of(each): each for talk in all_talks() for each in turns_of(talk)}
COMMANDS = sorted(
    {
        command
        for talk in all_talks()
        for slide in talk.slides
        for command in re.findall(r"(?m)^\$ (.+)", slide.body)
    }
)
STARTS_JUPYTERLAB = "jupyter lab student"


@pytest.fixture
def copy(archive, tmp_path):
    """Of the parts that a learner's work can change."""
    shutil.copytree(archive / "student", tmp_path / "archive" / "student")
    return tmp_path / "archive"


def verdicts(notebook):
    said = (
        o.get("data", {}).get("text/plain", "")
        for c in notebook.cells
        for o in c.get("outputs", ())
    )
    return re.findall(r"(?m)^(?:Not yet|✓ Solved)", "\n".join(said))


def test_every_link_and_every_file_that_a_slide_names_is_in_the_archive(archive):
    start = nbformat.read(archive / "student" / START, as_version=4).cells[-1].source
    folders = [archive, archive / "student", archive / "student" / "exercises" / "river"]
    for deck in DECKS.values():
        page = BeautifulSoup((archive / deck).read_text(encoding="utf-8"), "html.parser")
        for link in (slide.a for slide in page.select("section.work")):
            path = link["href"].partition("/lab/tree/")[2]
            assert f"[{link.text}]({path})" in start
            assert (archive / "student" / path).exists()
        names = {each.text for each in page.select("p code, td code")}
        files = [each for each in names if re.search(r"\.(py|ipynb|html|pdf)$|/", each)]
        assert len(files) > 5
        assert [n for n in files if not any((each / n).exists() for each in folders)] == []


@pytest.mark.parametrize("path", TURNS)
def test_a_learners_notebook_holds_its_exercises_and_no_solution(archive, path):
    cells = nbformat.read(archive / "student" / path, as_version=4).cells
    checked = re.findall(r'lessons\.check\("([\w-]+)"', "\n".join(each.source for each in cells))
    assert checked == TURNS[path].exercises
    assert not any("solution" in tags_of(each) for each in cells)
    assert not any("](" in each.source for each in cells if each.cell_type == "markdown")


@pytest.mark.thorough
@pytest.mark.parametrize("path", TURNS)
def test_each_starter_is_refused_and_each_solution_passes_with_no_network(archive, path):
    notebook = nbformat.read(archive / "instructor" / path, as_version=4)
    for cell in notebook.cells:
        if cell.source.startswith("train("):  # the crash that learners repair with the library
            cell.metadata.tags = ["raises-exception"]
    offline = {"PIP_NO_INDEX": "1"}
    ran = run_notebook(notebook, folder=archive / "instructor" / "exercises", environment=offline)
    assert verdicts(ran) == ["Not yet", "✓ Solved"] * len(TURNS[path].exercises)


@pytest.mark.thorough
def test_the_steps_for_your_own_code_end_in_solved(copy):
    cells = nbformat.read(copy / "student/exercises/your-own-code.ipynb", as_version=4).cells
    *before, crashing, _, check = (each.source for each in cells if each.cell_type == "code")
    (advice,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "book/cheat-sheet.md").read_text())
    with kernels.started(copy) as kernel:
        kernel.crash([*before, crashing], has_extension=False)
        assert "again, and no other cell" in kernel.run(advice).text
        report = kernel.run(crashing).text
        assert "1. Yes. Detach `model.level`" in report
        assert re.search(r"2\. No\..*`model.level`.*afresh", report), report
        assert "As predicted" in kernel.run(kernel.choose(1)).text
        assert "Solved" in kernel.run(check).text


@pytest.mark.thorough
@pytest.mark.parametrize("command", [each for each in COMMANDS if each != STARTS_JUPYTERLAB])
def test_a_command_on_a_slide_runs(copy, command):
    program, *arguments = shlex.split(command)
    before = {each: each.read_bytes() for each in copy.rglob("*.py")}
    done = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments],
        cwd=copy,
        capture_output=True,
        text=True,
    )
    if program == "python":  # the program that learners repair
        assert "through the graph a second time" in done.stderr.splitlines()[-1]
    else:
        assert done.returncode == 0, done.stdout + done.stderr
        assert re.search(r"(?m)^ +1\. ", done.stdout + done.stderr)
    assert before == {each: each.read_bytes() for each in copy.rglob("*.py")}


@pytest.mark.thorough
def test_the_first_command_leads_to_ready_and_one_click_to_an_exercise(page, copy, tmp_path):
    assert STARTS_JUPYTERLAB in COMMANDS
    with jupyterlab.serve(copy, tmp_path / "home", *STARTS_JUPYTERLAB.split()[2:]) as address_of:
        page.goto(address_of(START))
        expect(page.get_by_text("| Idle")).to_be_visible(timeout=60_000)
        page.get_by_text("The set-up check: click").click()
        page.keyboard.press("Shift+Enter")
        expect(page.locator(".jp-OutputArea")).to_have_text(
            re.compile(r"\sReady\s*$"), timeout=60_000
        )
        page.get_by_role("link", name="Two losses").first.click()
        expect(page.get_by_role("heading", name="Repair a loop with two losses")).to_be_attached()
