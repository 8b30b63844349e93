"""What a notebook needs that the site does not: its own anchors, quiet checks and folded answers."""

import re

import nbformat
import pytest
from markdown_it import MarkdownIt

import backward_twice as bt
from tools.book import standalone
from tools.book.chapters import all_chapters, tags_of

CHAPTERS = all_chapters()
SECTION_LINK = re.compile(r"\]\(([\w-]+\.ipynb)?#((?:[^()\s]|\([^()\s]*\))+)\)")
COPIES = {
    "colab": ("reader", lambda target: None),
    "student": ("student", lambda target: None if target.startswith("../") else target),
    "instructor": ("instructor", lambda target: None if target.startswith("../") else target),
}


def prose_of(notebook):
    return "\n\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")


def ids_in(prose):
    """JupyterLab takes a heading's text, with a hyphen for each space."""
    tokens = MarkdownIt().parse(prose)
    return [
        "".join(piece.content for piece in tokens[index + 1].children).replace(" ", "-")
        for index, token in enumerate(tokens)
        if token.type == "heading_open"
    ]


@pytest.mark.parametrize("kind", ["committed", *COPIES])
def test_every_link_to_a_section_lands_in_jupyterlab(kind, tmp_path):
    wheel = tmp_path / "empty.whl"
    wheel.touch()

    def written(chapter):
        if kind == "committed":
            return chapter.committed_text()
        audience, relink = COPIES[kind]
        return standalone.write_copy(chapter, audience, wheel, relink, tmp_path).read_text("utf-8")

    prose = {each.path.name: prose_of(nbformat.reads(written(each), 4)) for each in CHAPTERS}
    ids = {name: ids_in(text) for name, text in prose.items()}
    links = [
        (name, target or name, anchor)
        for name, text in prose.items()
        for target, anchor in SECTION_LINK.findall(text)
    ]
    assert len(links) > 100
    assert [link for link in links if ids[link[1]].count(link[2]) != 1] == []
    # A browser would escape any other character, and JupyterLab does not undo that.
    assert [link for link in links if not re.fullmatch(r"[\w\-.,:;=?!'()/+]+", link[2], re.A)] == []


def test_a_check_cell_shows_no_error(capsys):
    checks = [c.source for each in CHAPTERS for c in each.cells("reader") if "check" in tags_of(c)]
    code = "\n".join(checks)
    assert code.count("expect_error(") == code.count("quiet=True") > 0
    with bt.expect_error("division", quiet=True) as caught:
        _ = 1 / 0
    assert caught.message == "division by zero"
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda chapter: chapter.name)
def test_the_prose_after_a_question_is_folded_but_never_the_short_answer(chapter):
    section, is_waiting = "", False
    for cell in chapter.cells("reader"):
        if "lessons.ask(" in cell.source:
            assert section != "The short answer"
            is_waiting = True
        elif cell.cell_type == "markdown":
            assert not is_waiting or cell.source.startswith(("#", "<details>"))
            assert "answer" not in tags_of(cell) or not ids_in(cell.source)
            section, is_waiting = [section, *re.findall(r"(?m)^## (.+)", cell.source)][-1], False
    assert not any("answer" in tags_of(cell) for cell in chapter.cells("instructor"))
