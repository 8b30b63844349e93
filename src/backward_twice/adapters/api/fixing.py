"""`fix` and `resume`, which repair a running notebook."""

from __future__ import annotations

import functools
from typing import Any

from backward_twice.adapters import frontends, ipython
from backward_twice.adapters.api import latest
from backward_twice.adapters.api.explaining import latest_evidence, report_on
from backward_twice.analysis.source.program import Program
from backward_twice.analysis.wording import listed
from backward_twice.capture.frames import cells
from backward_twice.capture.live import definitions, stale_graphs
from backward_twice.capture.recording import kernel
from backward_twice.model.evidence import Evidence
from backward_twice.model.live import NextCell
from backward_twice.repair.live import history
from backward_twice.repair.live.cells import entry_of
from backward_twice.views import next_cell
from backward_twice.views.display import Shown
from backward_twice.views.fixes import numbered


def _shell(function: str) -> Any:
    if (shell := cells.shell()) is None:
        raise RuntimeError(
            f"bt.{function}() works in a notebook. For a script, run `backward-twice fix train.py`."
        )
    return shell


def fix(answer: int | None = None) -> Shown:
    """Repair the latest crash of a notebook, and keep your weights, your optimizer and your data.

    `bt.fix()` shows the question, and each answer with its diff and a button. `bt.fix(1)` does what
    the first button does: it gives you a new cell with the edited code. Nothing runs until you run
    that cell. Its first steps are watched, and one line says whether they train what was predicted.

    If nothing recorded the crash, `bt.fix()` clears what it left and turns recording on. Run the
    failing cell again, and the answers appear below it.
    """
    shell = _shell("fix")
    if answer is not None and type(answer) is not int:
        raise TypeError(f"fix() takes the number of an answer, or nothing, and not {answer!r}.")
    evidence = latest_evidence()
    report = report_on(evidence)
    finding = report.findings[0] if report.findings else None
    shown: Shown = report
    if finding is None or finding.wants_recording:
        shown = _start_recording(shell, evidence if finding else None)
    elif answer is not None:
        answers = numbered(finding)
        if not 0 < answer <= len(answers):
            raise ValueError(f"There is no answer {answer}. Run bt.fix() to see the answers.")
        cell = answers[answer - 1].cell
        shown = (
            next_cell.handed_over(cell, frontends.hand_over(shell, cell.text))
            if cell
            else next_cell.notice(next_cell.NO_CELL, is_good=False)
        )
    shown.show()
    return shown


def _start_recording(shell: Any, evidence: Evidence | None) -> Shown:
    if evidence is None and (latest.unseen_error() is None or ipython.is_recording()):
        return next_cell.notice("There is no crash to repair. Call `bt.fix()` after the error.")
    # A later error may have replaced the crash before we could see it. Its graphs are still here.
    evidence = evidence or kernel.as_it_is_now(Evidence())
    graph = evidence.crash.graph if evidence.crash else None
    leaves = {each.leaf.key for each in graph.nodes if each.leaf} if graph else set()
    program = Program(history.texts_of(evidence) if evidence.crash else evidence.cells)
    locate = functools.partial(history.site_in_source, program)
    stale_graphs.undo_unfinished_step(leaves, ())
    permit, names = stale_graphs.clear(shell.user_ns, (), locate)
    ipython.follow(shell, permit, None)
    entry = entry_of(evidence)
    said = [
        "The crash was not recorded, so its cause is not known yet."
        if entry
        else "The latest error is not about autograd, and no earlier crash was recorded.",
        f"What the crash left in {listed(names)} is now cleared." * bool(names),
        "Recording is on, and your weights are as they were.",
        f"Next, run {entry.label if entry else 'the cell that crashed'} again, and no other cell.",
        "The cause and the fixes then appear below it.",
    ]
    own = history.top_level(program, [entry.file] if entry else [])
    if built := sorted({name for each in own for name in history.binds(each)} & evidence.models):
        said.append(f"That cell makes {listed(built)} anew, so first save what you want to keep.")
    return next_cell.notice(" ".join(filter(None, said)))


def resume(token: str) -> None:
    """Prepare the notebook for the rest of a cell that `fix` has written. You never type this yourself.

    It drops the graphs and the unfinished gradients that the crash left, gives edited classes and
    functions to the objects that exist, and starts the check of the next steps.
    """
    shell = _shell("resume")
    cell: NextCell | None = latest.offered(token)
    if cell is None:
        raise RuntimeError(
            "This cell repairs a crash from before the kernel was restarted. Make its edit in your "
            "own cells and delete it, or run bt.fix() after the next crash."
        )
    definitions.bring_up_to_date(shell.user_ns, cell.definitions, cell.modules)
    stale_graphs.undo_unfinished_step(cell.unfinished, cell.trainable)
    permit, _ = stale_graphs.clear(shell.user_ns, cell.cut, lambda _: None)
    kernel.forget_crash()
    ipython.follow(shell, permit, cell)
