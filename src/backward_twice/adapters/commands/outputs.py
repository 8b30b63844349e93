"""The files that a command writes its report to."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from backward_twice.adapters.commands.importing import OwnImports
from backward_twice.adapters.commands.target import Target, UsageError
from backward_twice.model.evidence import fault_note
from backward_twice.views import text

if TYPE_CHECKING:
    from backward_twice.views.report import Report

USAGE_ERROR, INTERRUPTED = 2, 130


def refuse(error: Exception | str) -> int:
    print(f"backward-twice: {text.printable(str(error))}", file=sys.stderr)
    return USAGE_ERROR


class Outputs:
    """The paths are tried at once, without harm to an existing file, so that no long run is wasted."""

    def __init__(self, target: Target, forms: dict[str, Path | None], is_verbose: bool) -> None:
        self.is_verbose = is_verbose
        self._folder = os.getcwd()  # the script may change it
        self.imports = OwnImports(target)
        self._files = {
            _writable(path, target.name, form): form for form, path in forms.items() if path
        }
        if len(self._files) < len(given := [f"--{form.lower()}" for form in forms if forms[form]]):
            raise UsageError(f"{text.listing(given)} name the same file")

    def write(self, report: Report) -> None:
        for path, form in self._files.items():
            with self.imports.only():
                content = self._content(report, form)
            try:
                path.write_text(content + "\n", encoding="utf-8", errors="backslashreplace")
            except OSError as error:
                refuse(f"cannot write {path}: {error.strerror}")

    def write_no_findings(self) -> None:
        """A report needs torch, so none is made unless a file waits for it."""
        if self._files:
            with contextlib.suppress(ImportError), self.imports.only():
                from backward_twice.views.report import Report

                self.write(Report([]))

    def _content(self, report: Report, form: str) -> str:
        from backward_twice.views.report import Report

        if form == "Markdown":
            return report.to_markdown()
        convert = Report.to_json if form == "JSON" else Report.to_html
        try:
            return convert(report, self._folder)
        except Exception as fault:  # whoever waits for the file still gets one
            return convert(Report([], [fault_note(fault)]), self._folder)


def _writable(path: Path, script_path: str, form: str) -> Path:
    """It makes no file, since several ranks may ask at once."""
    path = path.absolute()
    if path.exists() and os.path.exists(script_path) and path.samefile(script_path):
        raise UsageError(f"--{form.lower()} {path} would overwrite the script")
    try:
        with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise UsageError(f"cannot write the {form} to {path}: {error.strerror}") from None
    return path
