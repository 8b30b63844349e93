"""Every workbench of the book, against plain PyTorch: its verdicts, and what it draws as trained."""

import pytest
from nbformat import v4

from tests.support.running import run_notebook
from tools.book.chapters import ROOT, all_chapters

CHECKING = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from backward_twice import lessons
from tests.support.workbenches import check_every_combination

def _checked(function, switches, *, make=lessons.workbench, **options):
    bench = make(function, switches, **options)
    seen = check_every_combination(bench, function, options["setup"], options["reference"])
    print("checked:", *sorted(seen))
    return bench

lessons.workbench = _checked
"""
CHAPTERS = [each for each in all_chapters() if "lessons.workbench(" in each.committed_text()]


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda chapter: chapter.name)
def test_the_code_on_screen_does_what_is_shown(chapter):
    cells = chapter.cells("site")
    benches = [n for n, cell in enumerate(cells) if "lessons.workbench(" in cell.source]
    ran = run_notebook(chapter.notebook([v4.new_code_cell(CHECKING), *cells[: benches[-1] + 1]]))
    for index in benches:
        seen = set(ran.cells[index + 1].outputs[0].text.split())
        assert {"checked:", "same", "failed"} < seen
