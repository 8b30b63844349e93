"""A diagnosis as text, as HTML with its picture, and as JSON."""

from __future__ import annotations

import json
import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

from backward_twice.model.evidence import FileText
from backward_twice.model.findings import Finding
from backward_twice.model.graphs import Failure
from backward_twice.model.lines import SourceLine
from backward_twice.views import fixes, next_cell, text, upstream
from backward_twice.views.display import Shown
from backward_twice.views.graph import figures
from backward_twice.views.html import page

FORMAT = 1
_ROW = text.WIDTH - 14  # the room for a line of source with its note beside it
_NOT_CHECKED = "These edits are predicted from the recorded graph, and have not been run."
_HOW_TO_CHECK = " `backward-twice fix` runs each of them."
_IN_THE_PACKAGE = "The package itself could give the first answer, with this edit of its source:"
_ADVICE = {
    "harmful": "Do not use `retain_graph=True`:",
    "wasteful": "`retain_graph=True` would work, but waste time:",
    "needed": "`retain_graph=True` is right here:",
    "unproven": "About `retain_graph=True`:",
}


def _site() -> str:
    """The book's address, which a wheel knows if the published site built it."""
    address = resources.files(__package__).joinpath("assets", "site.txt")
    return address.read_text(encoding="utf-8").strip() if address.is_file() else ""


def _excerpt(finding: Finding) -> list[tuple[SourceLine, str, str]]:
    """Each marked line with its dedented source and its notes, by file and in order."""
    notes: dict[SourceLine, list[str]] = {}
    for mark in finding.marks.values():
        notes.setdefault(mark.place, []).append(mark.note)
    for caller in (each.caller for each in finding.marks.values() if each.caller):
        notes.setdefault(caller, ["this calls the package"])
    rows = []
    for file in dict.fromkeys(place.file for place in notes):
        lines = sorted((place for place in notes if place.file == file), key=lambda p: p.line)
        sources = textwrap.dedent("\n".join(text.printable(p.source) for p in lines)).split("\n")
        for place, source in zip(lines, sources, strict=True):
            rows.append(
                (
                    place,
                    text.shorten(source, fixes.MAX_CODE) or "(no source)",
                    "; ".join(notes[place]),
                )
            )
    return rows


def _remarks(finding: Finding) -> tuple[str, ...]:
    is_unchecked = not finding.trials and any(fix.changes for fix in finding.fixes)
    unchecked = _NOT_CHECKED + _HOW_TO_CHECK * (not finding.cell)
    return (*finding.remarks, *[unchecked] * is_unchecked, *filter(None, [finding.trials]))


def _headline(finding: Finding) -> str:
    return " ".join([finding.headline, *upstream.where(finding)])


def _upstream_diff(finding: Finding) -> list[str]:
    fix = upstream.fix_for_its_authors(finding)
    return [line for each in (fix.upstream if fix else ()) for line in fixes.diff_of(each)]


def _reading(finding: Finding) -> str:
    lesson = finding.lesson
    return f'chapter {lesson.chapter[:2]}, "{lesson.title}", under "{lesson.section}"'


def _as_text(finding: Finding, *, is_verbose: bool) -> str:
    lines, file = [text.wrap(_headline(finding)), ""], None
    rows = _excerpt(finding)
    width = max((len(source) for _, source, note in rows if len(source + note) < _ROW), default=0)
    for place, source, note in rows:
        if place.file != file:
            lines.append(f"  {text.printable(place.label)}")
            file = place.file
        if max(width, len(source)) + len(note) < _ROW:
            lines.append(f"{place.line:>6} | {source.ljust(width)}   <- {note}")
        else:
            indent = " " * (len(source) - len(source.lstrip()))
            lines += [f"{place.line:>6} | {source}", f"       | {indent}^ {note}"]
    lines += ["", *fixes.as_text(finding, is_verbose=is_verbose)]
    if diff := _upstream_diff(finding):
        lines += [_IN_THE_PACKAGE, *(f"       {each}" for each in diff)]
        lines += [text.wrap(upstream.HOW_TO_SEND), ""]
    lines += [text.wrap(f"{_ADVICE[finding.retain_graph]} {finding.retain_reason}")]
    lines += [
        *map(text.wrap, _remarks(finding)),
        text.wrap(f"More in Backward Twice, {_reading(finding)}."),
    ]
    return "\n".join([*lines, _site() + finding.lesson.page] if _site() else lines)


def _as_html(finding: Finding, *, has_buttons: bool) -> str:
    rows, file = [], None
    for place, source, note in _excerpt(finding):
        if place.file != file:
            rows.append(f'<div class="bt-file">{text.escape(place.label)}</div>')
            file = place.file
        rows.append(f"<div><span>{place.line}</span><code>{text.escape(source)}</code></div>")
        rows.append(f'<div class="bt-mark"><span></span>↑ {text.escape(note)}</div>')
    diff, sending = _upstream_diff(finding), text.prose(upstream.HOW_TO_SEND)
    in_the_package = f"<p>{_IN_THE_PACKAGE}</p>{fixes.diff_as_html(diff)}<p>{sending}</p>"
    reading = text.escape(_reading(finding))
    if _site():
        reading = f'<a href="{text.escape(_site() + finding.lesson.page)}">{reading}</a>'
    return (
        f'<p class="bt-headline">{text.prose(_headline(finding))}</p>'
        f'<div class="bt-source">{"".join(rows)}</div>'
        f"{fixes.as_html(finding, has_buttons=has_buttons and bool(finding.cell))}"
        f"{in_the_package if diff else ''}"
        f"<p><b>{text.prose(_ADVICE[finding.retain_graph])}</b> {text.prose(finding.retain_reason)}</p>"
        + "".join(f"<p>{text.prose(remark)}</p>" for remark in _remarks(finding))
        + f"<p>More in {reading}.</p>"
    )


class Report(Shown):
    """A diagnosis. `findings` lists what was found, the explanation of the crash first."""

    def __init__(
        self,
        findings: Sequence[Finding],
        notes: Sequence[str] = (),
        failure: Failure | None = None,
        sources: Mapping[str, FileText] | None = None,
    ) -> None:
        self.findings = list(findings)
        self._notes = notes
        self._failure = failure
        self._sources = sources or {}

    @classmethod
    def of_ranks(cls, reports: Mapping[int, Report]) -> Report:
        """One report for the processes of a launch. What several of them found stands once."""
        found: dict[object, tuple[Finding, list[str]]] = {}
        for rank, report in sorted(reports.items()):
            for each in report.findings:
                found.setdefault(each.story, (each, []))[1].append(str(rank))
        findings = [
            replace(
                each,
                remarks=(
                    *each.remarks,
                    f"Seen in {'ranks' if ranks[1:] else 'rank'} {text.listing(ranks, 8)}.",
                ),
            )
            for each, ranks in found.values()
        ]
        ordered = [reports[rank] for rank in sorted(reports)]
        notes = dict.fromkeys(note for each in ordered for note in each._notes)
        failure = next((each._failure for each in ordered if each.findings), None)
        sources = {file: source for each in ordered for file, source in each._sources.items()}
        return cls(findings, [*notes], failure, sources)

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, *, verbose: bool = False) -> str:
        """With `verbose`, also what trains what, what each check found, and the rejected edits."""
        parts = (_as_text(each, is_verbose=verbose) for each in self.findings)
        notes = (*self._notes, *self._what_next(has_buttons=False))
        return "\n\n".join([*parts, *map(text.wrap, notes)]) or "Nothing found."

    def _what_next(self, *, has_buttons: bool) -> list[str]:
        return [
            next_cell.what_next(each, fixes.numbered(each), has_buttons=has_buttons)
            for each in self.findings[:1]
            if each.cell
        ]

    def __repr__(self) -> str:
        return f"<Report with {text.count(len(self.findings), 'finding')}>"

    @property
    def is_empty(self) -> bool:
        return not (self.findings or self._notes)

    def to_json(self, folder: str | None = None) -> str:
        """The findings as JSON, as `backward-twice run --json` writes them.

        The names in its patches start from `folder`, or else from the working folder.
        """
        findings = [finding.as_dict(folder) for finding in self.findings]
        return json.dumps(
            {"format": FORMAT, "findings": findings, "notes": list(self._notes)}, indent=1
        )

    def to_html(self, folder: str | None = None) -> str:
        """One page that needs no other file: the picture, the source, the patches and the versions."""
        return page.page_of(self._html(is_live=False), self.findings, self._sources, folder)

    def to_markdown(self) -> str:
        """For the authors of an installed package that holds the old graph. It has none of your code or data."""
        return upstream.markdown(self.findings)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the report to an `.html`, `.json`, `.md` or `.txt` file, and return its path."""
        target = Path(path)
        forms = {
            ".html": self.to_html,
            ".json": self.to_json,
            ".txt": self.__str__,
            ".md": self.to_markdown,
        }
        if (form := forms.get(target.suffix.lower())) is None:
            raise ValueError(
                f"Cannot save as {target.name!r}: use a name that ends in .html, .json, .md or .txt."
            )
        target.write_text(form() + "\n", encoding="utf-8", errors="backslashreplace")
        return target

    def _repr_html_(self) -> str:
        return self._html(is_live=True)

    def _html(self, *, is_live: bool) -> str:
        parts = [_as_html(finding, has_buttons=is_live) for finding in self.findings]
        if parts and self._failure and self._failure.raiser is not None:
            try:
                figure = figures.failure_picture(self._failure, with_history=False).figure()
                # Folded where there are buttons, so that what to do next stays close to them.
                folded = f"<details><summary>The picture of the graph</summary>{figure}</details>"
                parts[0] += folded if is_live and self.findings[0].cell else figure
            except Exception as fault:  # the words are worth having without the picture
                parts[0] += f"<p>No picture: {text.escape(str(fault))}</p>"
        parts += [f"<p>{text.prose(note)}</p>" for note in self._notes]
        for words in self._what_next(has_buttons=True) if is_live else ():
            parts[-1] += f'<p class="bt-next">{text.prose(words)}</p>'
        body = "".join(
            f'<div class="bt-report">{part}</div>' for part in parts or ["Nothing found."]
        )
        return text.styled(body, "graph", "report")
