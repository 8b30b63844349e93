"""The broken loops that the five case chapters draw, taken from the chapters' sources."""

import linecache

from tests.fixing.test_the_books_programs import CHAPTERS, script_for

CASE_LOOPS = {
    "03": "broken, two_items",
    "04": "tiny_loop, tiny",
    "04-two-models": "two_models, tiny",
    "05": "broken, setup",
    "06": "broken, tiny",
    "07": "broken, setup",
}


def case_loop(name, folder):
    """The function and its set-up."""
    path = folder / f"chapter_{name[:2]}.py"
    code = script_for(CHAPTERS[name[:2]], f"found = {CASE_LOOPS[name]}")
    path.write_text(code, encoding="utf-8")
    linecache.checkcache(str(path))
    names = {"__name__": "chapter"}
    exec(compile(code, str(path), "exec"), names)
    return names["found"]
