"""Moves the classes of a labelled case into an installed package."""

import json

from tests.analysis.rewrites import a_second_file
from tests.support.cases import TESTS, copy_of


def _split(folder):
    return a_second_file((folder / "broken.py").read_text(encoding="utf-8"), only_classes=True)


def cases_with_classes():
    labels = sorted(
        each for one in ("*", "patches/*") for each in TESTS.glob(f"cases/{one}/case.json")
    )
    return [
        each.parent.relative_to(TESTS / "cases").as_posix()
        for each in labels
        if json.loads(each.read_bytes())["symptom"] == "second_backward"
        and "\nclass " in _split(each.parent)[1]
    ]


def install(parent, name, source, version="1.2"):
    """Returns the lines that put the package on a script's path."""
    packages = parent / "site-packages"
    (packages / name).mkdir(parents=True)
    (packages / name / "__init__.py").write_text(
        f"{source}__version__ = {version!r}\n", encoding="utf-8"
    )
    return f"import sys; sys.path.append({str(packages)!r})\n"


def installed_copy(slug, parent):
    folder = copy_of(slug, parent / "project")
    script, package = _split(folder)
    (folder / "broken.py").write_text(install(parent, "parts", package) + script, encoding="utf-8")
    return folder
