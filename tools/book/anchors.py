"""Links to sections. The sources use the site's anchors, and JupyterLab makes other ones."""

from __future__ import annotations

import re
from collections.abc import Callable

_FENCED = re.compile(r"(?ms)^```.*?^```")
_SECTION_LINK = re.compile(r"\]\((?:(\d\d-[\w-]+)\.ipynb)?#([^)\s]+)\)")


def headings(prose: str) -> list[str]:
    """As they read on the page."""
    return [each.replace("`", "") for each in re.findall(r"(?m)^#+ (.+)", _FENCED.sub("", prose))]


def in_jupyterlab(heading: str) -> str:
    return heading.replace(" ", "-")


def _on_the_site(heading: str) -> tuple[str, str]:
    """MyST's anchor and Sphinx's. They differ in what becomes of punctuation."""
    words = heading.lower()
    return (
        re.sub(r"[^\w\- ]", "", words).replace(" ", "-"),
        re.sub(r"[^a-z0-9]+", "-", words).strip("-"),
    )


def _heading_at(anchor: str, prose: str) -> str | None:
    return next((each for each in headings(prose) if anchor in _on_the_site(each)), None)


def for_jupyterlab(text: str, own_prose: str, prose_of: Callable[[str], str]) -> str:
    """`prose_of` takes the name of another chapter."""

    def replace(link: re.Match[str]) -> str:
        chapter, anchor = link.groups()
        heading = _heading_at(anchor, prose_of(chapter) if chapter else own_prose)
        return link[0].replace(f"#{anchor}", f"#{in_jupyterlab(heading)}") if heading else link[0]

    return _SECTION_LINK.sub(replace, text)
