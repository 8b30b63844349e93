"""Splits a labelled case into cells, and repairs it in IPython as its author would."""

import ast
import itertools
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import backward_twice as bt
from backward_twice.views.fixes import numbered
from tests.support.forking import in_child
from tests.support.patches import agree, fixed_outcome, outcome_of


def cells_of(source):
    """A new cell starts at each statement that has an empty line above it."""
    lines = source.split("\n")
    firsts = (
        min(part.lineno for part in (each, *getattr(each, "decorator_list", ())))
        for each in ast.parse(source).body[1:]
    )
    starts = [0, *(n - 1 for n in firsts if not lines[n - 2].strip()), len(lines)]
    return ["\n".join(lines[a:b]).strip() + "\n" for a, b in itertools.pairwise(starts)]


class Reader:
    def __init__(self, has_extension):
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        self.shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        self.cells = cells_of(Path("broken.py").read_text(encoding="utf-8"))
        self.shell.user_ns["__file__"] = os.path.abspath("broken.py")
        sys.argv, sys.path[0] = ["broken.py"], os.getcwd()
        torch.manual_seed(0)
        if has_extension:
            self.runs("%load_ext backward_twice")
        self.failing = next(n for n, each in enumerate(self.cells) if not self.runs(each))
        if not has_extension:
            bt.fix()
            # A cell that calls backward only once says that it must run once more.
            all(self.runs(self.cells[self.failing]) for _ in range(2))
        findings = getattr(bt.fix(), "findings", None)
        self.answers = numbered(findings[0]) if findings else []

    def runs(self, source):
        return self.shell.run_cell(source, store_history=True).success


def _write_answers(has_extension, parent):
    """For each answer, the program with its edit made for good."""
    reader = Reader(has_extension)
    for number, fix in enumerate(reader.answers, 1):
        folder = shutil.copytree(".", Path(parent, str(number)))
        after = {each.before: each.after for each in fix.changes}
        script = "\n".join(after.get(each, each) for each in reader.cells)
        (folder / "broken.py").write_text(script, encoding="utf-8")
        for each in (each for each in fix.changes if each.stored and "ipython" not in each.file):
            (folder / os.path.relpath(each.file)).write_text(each.after, encoding="utf-8")


def _run_answer(has_extension, number, saved):
    moved = {}

    def note(optimizer, *_):
        for each in (each for group in optimizer.param_groups for each in group["params"]):
            if each.grad is not None and each.grad.norm() > 1e-6:
                moved[id(each)] = each

    register_optimizer_step_post_hook(note)
    reader = Reader(has_extension)
    if reader.answers[number - 1].cell is None:
        sys.exit("no cell")
    bt.fix(number)
    variables = reader.shell.user_ns
    models = {k: v for k, v in variables.items() if isinstance(v, torch.nn.Module) and k[0] != "_"}
    before = [*moved.values()]
    moved.clear()
    print("THE REPAIR", file=sys.stderr)
    for cell in [reader.shell.rl_next_input, *reader.cells[reader.failing + 1 :]]:
        # A second problem gets a question of its own.
        if not (reader.runs(cell) or (bt.fix(1) and reader.runs(reader.shell.rl_next_input))):
            sys.exit("the cell fails")
    lost = [k for k, v in models.items() if [*v.parameters()] and variables[k] is not v]
    Path(saved).write_bytes(
        pickle.dumps((lost, {each.shape for each in (*before, *moved.values())}))
    )


def _outcome(folder):
    """If the edited program meets a second problem, that gets its first answer."""
    if outcome := outcome_of(folder, "broken.py"):
        return outcome
    with tempfile.TemporaryDirectory() as scratch:
        in_child(_write_answers, True, scratch, folder=folder)
        return outcome_of(Path(scratch, "1"), "broken.py") if Path(scratch, "1").exists() else None


def repaired(folder, has_extension=True):
    """The number of the intended answer if its cell works, or else why not; and what was printed."""
    with tempfile.TemporaryDirectory() as scratch:
        own = shutil.copytree(folder, Path(scratch, "own"), copy_function=shutil.copyfile)
        own.chmod(0o755)
        done = in_child(_write_answers, has_extension, scratch, folder=own)
        wanted, printed = fixed_outcome(folder), done.out + done.err
        edited = sorted(Path(scratch).glob("[1-9]"))
        right = (int(each.name) for each in edited if agree(_outcome(each), wanted))
        if (number := next(right, None)) is None:
            return "no answer is the intended one" if edited else "no answer", printed
        saved = Path(scratch, "saved")
        done = in_child(_run_answer, has_extension, number, saved, folder=own)
        printed = done.out + done.err
        if done.code:
            return done.err.strip().splitlines()[-1], printed
        lost, shapes = pickle.loads(saved.read_bytes())
    said = done.err.partition("THE REPAIR")[2]
    if lost:
        return "a model was built anew", printed
    if "As predicted" not in said and "with no error" not in said:
        return "the check does not confirm it", printed
    if shapes != {each.shape for each in wanted.moved}:
        return "it trains other parameters", printed
    return number, printed
