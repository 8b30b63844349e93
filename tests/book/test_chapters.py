"""What must hold for every chapter's source, and for what is derived from it."""

import json
import re

import pytest
import yaml
from nbclient.exceptions import CellExecutionError

from backward_twice import lessons
from tests.support.running import run_notebook
from tools import record
from tools.book import advice
from tools.book.chapters import NEEDS_PACKAGE, ROOT, all_chapters, tags_of

CHAPTERS = all_chapters()
CASES = [chapter for chapter in CHAPTERS if "03" <= chapter.number <= "07"]

CASE_SECTIONS = [
    "The short answer",
    "The loop",
    "The graph",
    "The fix",
    "The tempting fixes",
    "Key points",
    "Exercises",
    "Going further",
]


def each(chapters):
    return pytest.mark.parametrize("chapter", chapters, ids=lambda chapter: chapter.name)


def text_of(cells, kind):
    return "\n".join(cell.source for cell in cells if cell.cell_type == kind)


@each(CHAPTERS)
def test_the_committed_notebook_equals_its_source(chapter):
    assert chapter.path.read_text(encoding="utf-8") == chapter.committed_text(), (
        "run: make notebooks"
    )


def test_every_notebook_has_a_source_and_a_place_in_the_book():
    parts = yaml.safe_load((ROOT / "_toc.yml").read_text())["parts"]
    listed = [page["file"] for part in parts for page in part["chapters"]]
    names = [f"notebooks/{chapter.name}" for chapter in CHAPTERS]
    assert [page for page in listed if page.startswith("notebooks/")] == names
    assert sorted((ROOT / "notebooks").glob("*.ipynb")) == [chapter.path for chapter in CHAPTERS]


def test_the_tagged_cells_are_the_listed_behaviours_and_each_asserts():
    tagged = [
        (f"{chapter.number}/{tag}", cell)
        for chapter in CHAPTERS
        for cell in chapter.source.cells
        for tag in tags_of(cell)
        if tag.startswith("shows-")
    ]
    assert sorted(name for name, _ in tagged) == sorted(record.listed_behaviours())
    assert [
        name for name, cell in tagged if not re.search(r"assert|expect_error\(", cell.source)
    ] == []


@each(CASES)
def test_a_case_fails_when_retaining_is_forced_from_outside(chapter):
    with pytest.raises(CellExecutionError, match=r"this now runs|inplace operation"):
        run_notebook(chapter.path, prelude="forced_retain")


@each(CASES)
def test_a_case_has_the_shape_of_a_case(chapter):
    code, prose = (text_of(chapter.source.cells, kind) for kind in ("code", "markdown"))
    headings = re.findall(r"(?m)^## (.+)", prose)
    assert headings == CASE_SECTIONS
    assert "index.md#which-of-these-is-your-loop" in prose
    assert "```diff " in prose.partition("## The loop")[0]
    assert "https://docs.pytorch.org/" in prose.partition("## Going further")[2]
    for call in ("three_states", "replay", "workbench", "compare", "predict", "plot"):
        assert f".{call}(" in code


@each(CHAPTERS)
def test_every_block_of_advice_is_run_by_a_cell(chapter):
    lessons_only = [cell for cell in chapter.source.cells if "exercise" not in tags_of(cell)]
    blocks = list(advice.BLOCK.finditer(text_of(lessons_only, "markdown")))
    used = advice.USE.findall(text_of(chapter.source.cells, "code"))
    assert [block["text"] for block in blocks if block["name"] not in used] == []


@each(CHAPTERS)
def test_the_code_on_the_cheat_sheet_is_code_that_the_chapter_runs(chapter):
    code = text_of(chapter.cells("reader"), "code")
    quoted = re.findall(r"`([^`]+)`", chapter.about.get("rule", ""))
    assert [each for each in quoted if each not in code] == []


@each(CHAPTERS)
def test_assertions_are_in_check_cells_and_the_glossary_is_linked(chapter):
    seen = [cell for cell in chapter.source.cells if "check" not in tags_of(cell)]
    assert re.findall(r".*\bassert\b.*", "\n".join(cell.source for cell in seen)) == []
    assert "../book/glossary.md#" in chapter.prose


@each(CHAPTERS)
def test_a_lone_notebook_needs_no_sphinx_and_nothing_private(chapter):
    cells = chapter.cells("reader")
    assert not re.search(r"```\{|^:::|\{\w+\}`|\$\$", text_of(cells, "markdown"), re.MULTILINE)
    assert not re.search(r"(from|import) backward_twice\.(?!lessons)", text_of(cells, "code"))
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text_of(cells, "markdown")):
        assert (ROOT / "notebooks" / target).exists()


def test_a_notebook_without_the_package_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="make lab"):
        exec(NEEDS_PACKAGE)


@each(CHAPTERS)
def test_every_exercise_has_a_folded_hint_and_solution(chapter):
    cells = chapter.cells("reader")
    for index, cell in enumerate(cells):
        if "starter" in tags_of(cell):
            assert cells[index + 1].source.startswith("<details>\n<summary>Hint")
            assert cells[index + 2].source.startswith("<details>\n<summary>Solution")


def test_a_record_keeps_earlier_outcomes_only_for_the_same_card(tmp_path):
    first, second, third, *_ = record.listed_behaviours()
    path = tmp_path / "record.json"

    def outcomes():
        return [json.loads(path.read_text())["behaviours"][name] for name in (first, second, third)]

    record.write_record(path, "one card", {first: "passed"})
    record.write_record(path, "one card", {second: "failed"})
    assert outcomes() == ["passed", "failed", "not run"]
    record.write_record(path, "another card", {third: "passed"})
    assert outcomes() == ["not run", "not run", "passed"]


def test_the_book_shows_a_gpu_record_or_says_that_there_is_none(tmp_path, monkeypatch):
    monkeypatch.setattr(lessons.record, "GPU_RECORD", tmp_path / "record.json")
    assert "have not been run on CUDA" in str(lessons.gpu_record())
    record.write_record(
        tmp_path / "record.json", "a card", {record.listed_behaviours()[0]: "failed"}
    )
    assert re.search("On a card with torch .* 1 failed", str(lessons.gpu_record()))


@each(CHAPTERS)
def test_opening_a_questions_cell_gives_no_answer_away(chapter):
    asked = [c.source for c in chapter.source.cells if c.source.startswith("lessons.predict(")]
    sealed = [c.source for c in chapter.cells("reader") if "lessons.ask(" in c.source]
    assert "lessons.predict(" not in chapter.committed_text()
    for plain, hidden in zip(asked, sealed, strict=True):
        question = eval(plain, {"lessons": lessons})
        assert eval(hidden, {"lessons": lessons}).poster() == question.poster()
        assert not any(reason[:30] in hidden for reason in question.options.values())
