"""Runs the code cells of an `.ipynb` in order, as "Run all" would, in this process."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from backward_twice.adapters.commands.target import Trial, UsageError
from backward_twice.capture.frames import cells, files, owners
from backward_twice.model.notebooks import StoredCell, StoredNotebook, cells_in

_INSTALLING = ("pip", "conda", "mamba", "micromamba", "uv", "sx", "system")
_MAY_AWAIT = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_SCRIPTS = ("bash", "sh", "script", "sx", "system", "!")


def _read(path: str) -> StoredNotebook:
    if not importlib.util.find_spec("IPython"):
        raise UsageError("a notebook needs IPython to run. Run `pip install ipython`")
    file = os.path.abspath(path)
    try:
        text = Path(file).read_bytes().decode("utf-8")
        code = [(n, source) for n, (kind, source) in enumerate(cells_in(text)) if kind == "code"]
    except OSError as error:
        raise UsageError(f"cannot read the notebook {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is not a Jupyter notebook of format 4") from None
    typed = ((index, source.replace("\r\n", "\n")) for index, source in code)
    found = (
        StoredCell(f"{file}#cell-{number}", index, source, cells.as_python(source))
        for number, (index, source) in enumerate(typed, 1)
    )
    return StoredNotebook(file, text, "utf-8", tuple(found))


def prepare_notebook(path: str, trial: Trial | None) -> Callable[[], dict[str, Any]]:
    notebook = _read(os.path.join(trial.home if trial else "", path))
    texts = trial.texts if trial else {}
    sys.excepthook = traceback.print_exception  # Python's own looks for each line in a file
    for cell in notebook.cells:
        files.notebooks[cell.file] = notebook
        cells.show_as(cell.file, texts.get(cell.file, cell.python))
        owners.claim(cell.file)

    def run() -> dict[str, Any]:
        os.chdir(os.path.dirname(trial.moved(notebook.path) if trial else notebook.path))
        sys.argv, sys.path[0] = [path], os.getcwd()
        shell = _shell(runs_programs=trial is None)
        variables: dict[str, Any] = shell.user_ns
        for cell in notebook.cells:
            text = texts.get(cell.file, cell.python)
            # A lone line such as `pip install x` is a magic, unless a variable has that name by now.
            if text.strip() == cell.typed.strip() and "\n" not in text.strip():
                text = shell.transform_cell(text.strip())
            try:
                code = compile(text, cell.file, "exec", _MAY_AWAIT, dont_inherit=True)
            except SyntaxError:
                if texts:  # Run All ends at such a cell, and that says nothing against a patch
                    break
                raise
            if (awaited := eval(code, variables)) is not None:
                shell.loop_runner(awaited)
        return variables

    return run


def _shell(*, runs_programs: bool) -> Any:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    def skip(*_: object, **__: object) -> list[str]:
        return []

    os.environ["MPLBACKEND"] = "Agg"
    shell: Any = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    magics = shell.magics_manager.magics
    magics["line"]["matplotlib"] = skip  # there is no page to draw on
    if not runs_programs:
        shell.system = shell.getoutput = skip
        magics["line"].update(dict.fromkeys(_INSTALLING, skip))
        magics["cell"].update(dict.fromkeys(_SCRIPTS, skip))
    return shell
