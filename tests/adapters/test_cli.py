"""`backward-twice run` behaves as `python` does, and adds a report."""

import json

import pytest

from backward_twice.adapters import cli
from backward_twice.adapters.commands import doctor
from tests.support.forking import command, diagnose, python

BROKEN = """\
import torch
weight = torch.ones(2, requires_grad=True)
state = torch.ones(2)
for _ in range(2):
    state = (state * weight).tanh()
    state.sum().backward()
"""
SECOND_TIME = "RuntimeError: Trying to backward through the graph a second time"
RUN = ("-m", "backward_twice", "run")
both_modes = pytest.mark.parametrize("flags", [[], ["--no-record"]], ids=["recorded", "unrecorded"])


@pytest.fixture
def script(tmp_path):
    def write(source, name="train.py"):
        path = tmp_path / name
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        return path

    return write


@pytest.mark.slow
@both_modes
def test_a_crash_keeps_its_traceback_and_gets_a_report(script, flags):
    outcome = diagnose(*flags, script(BROKEN))
    trace, _, report = outcome.err.partition("-- backward-twice")
    assert (outcome.code, outcome.out) == (1, "")
    assert SECOND_TIME in trace
    assert "adapters" not in trace
    assert "`state`" in report
    assert outcome.first["certain"] == (not flags) == ("+ state = state.detach()" in report)
    assert ("was not recorded" in " ".join(report.split())) == bool(flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "code", "err"),
    [("", 0, ""), ("sys.exit()", 0, ""), ("sys.exit(7)", 7, ""), ("sys.exit('no')", 1, "no\n")],
)
def test_output_and_exit_code_are_the_scripts_own(script, ending, code, err):
    outcome = diagnose(script(f"import sys\nprint(__name__)\n{ending}\n"))
    assert vars(outcome) == {"code": code, "out": "__main__\n", "err": err, "findings": []}


def test_a_foreign_error_gets_no_report(script):
    outcome = diagnose(script("1 / 0\n"))
    assert (outcome.code, outcome.findings) == (1, [])
    assert outcome.err.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize(
    "arguments",
    [["--json", "x", "--no-record"], ["--", "-x"], ["a", "--", "b"], ["-m", "y"], ["--help"], [""]],
)
@pytest.mark.parametrize("target", [["train.py"], ["--", "train.py"], ["-m", "train"]], ids=str)
def test_arguments_reach_the_program_untouched(script, tmp_path, target, arguments):
    script("import sys\nprint(sys.argv[1:])\n")
    outcome = diagnose(*target, *arguments, folder=tmp_path)
    assert outcome.out == f"{arguments}\n", outcome.err


def test_a_script_imports_its_neighbours_and_may_change_directory(script, tmp_path):
    script(BROKEN, "helper.py")
    (tmp_path / "elsewhere").mkdir()
    script("import os\nos.chdir('elsewhere')\nimport helper\n")
    command("run", "--json", "out.json", "train.py", folder=tmp_path)
    (finding,) = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert finding["freed"]["file"].endswith("helper.py")


@pytest.mark.parametrize("target", [["project"], ["-m", "project"]], ids=str)
def test_a_folder_runs_its_main_file(script, tmp_path, target):
    (tmp_path / "project").mkdir()
    script(BROKEN, "project/__main__.py")
    assert diagnose(*target, folder=tmp_path).first["carried_by"] == ["state"]


@pytest.mark.parametrize("stream", ["None", "type('Log', (), {'write': print})()"])
def test_a_script_may_replace_its_output(script, stream):
    outcome = diagnose(script(f"import sys\nsys.stdout = {stream}\n{BROKEN}"))
    assert outcome.first["kind"] == "second_backward"
    assert SECOND_TIME in outcome.err


def test_a_module_is_diagnosed(script, tmp_path):
    script(BROKEN)
    assert diagnose("-m", "train", folder=tmp_path).first["carried_by"] == ["state"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "cannot read the script absent.py"),
        (["."], "cannot read the script ."),
        (["-m", "absent"], "no module named absent"),
        (["-m", "json.absent"], "no module named json.absent"),
        (["-m", "train.absent"], "no module named train.absent"),
        (["-m", "email"], "no module named email.__main__"),
        ([], "name a script"),
        (["--json", "absent/out.json", "train.py"], "cannot write the JSON"),
        (["--json", "train.py", "train.py"], "would overwrite the script"),
    ],
)
def test_a_usage_error_is_one_line_before_anything_runs(script, tmp_path, arguments, message):
    script("print('ran')\n")
    outcome = command("run", *arguments, folder=tmp_path)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err


def test_a_syntax_error_is_pythons_own(script):
    outcome = diagnose(script("print('ran')\nfor\n"))
    assert (outcome.code, outcome.out, outcome.findings) == (1, "", [])
    assert "SyntaxError" in outcome.err
    assert "Traceback" not in outcome.err


ACCENTED = BROKEN.replace("state", "état")


@both_modes
@pytest.mark.parametrize(
    "source",
    [
        f"#\n{ACCENTED}".encode("utf-8-sig"),
        f"#\n{ACCENTED}".replace("\n", "\r\n").encode(),
        f"# coding: latin-1\n{ACCENTED}".encode("latin-1"),
        f"# \f\u2028\n{ACCENTED.rstrip()}".replace("    ", "\t").encode(),
    ],
    ids=["bom", "crlf", "latin-1", "tabs-and-odd-breaks"],
)
def test_any_source_that_python_reads_is_read(script, source, flags):
    outcome = diagnose(*flags, script(source))
    assert (outcome.first["carried_by"][0], outcome.first["failed"]["line"]) == ("état", 7)
    assert "7 | état.sum().backward()" in outcome.err
    if not flags:
        assert outcome.first["created"]["line"] == 6
        assert "6 | état = (état * weight).tanh() " in outcome.err


def test_terminal_escapes_stay_text(script):
    source = BROKEN.replace(".tanh()", ".tanh()  # \x1b[2J\x07")
    report = diagnose(script(source, "\x1b[31m.py")).err.partition("-- backward-twice")[2]
    assert r"\x1b[2J" in report
    assert not {"\x1b", "\x07"} & set(report)


@both_modes
def test_a_script_whose_source_is_gone_is_still_explained(script, flags):
    outcome = diagnose(*flags, script(f"import os\nos.remove(__file__)\n{BROKEN}"))
    assert (outcome.code, outcome.first["kind"]) == (1, "second_backward")


@pytest.mark.thorough
def test_ctrl_c_still_reports_what_was_seen(script):
    source = """\
import signal, torch
weight, total = torch.ones(2, requires_grad=True), 0
for _ in range(12):
    loss = weight.exp().sum()
    loss.backward()
    total += loss
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.raise_signal(signal.SIGINT)
"""
    plain, outcome = (
        python(*each, script(source)) for each in ([], ["-m", "backward_twice", "run"])
    )
    assert outcome.code == plain.code != 0
    assert outcome.err.count("KeyboardInterrupt") == 1
    assert "`total`" in outcome.err


@pytest.mark.parametrize(
    "victim",
    [
        "adapters.api.explaining.gather",
        "adapters.api.explaining.diagnose",
        "capture.recording.recorder.copy_walk",
        "views.report._as_text",
        "model.findings.Finding.as_dict",
    ],
)
def test_a_fault_of_ours_never_replaces_the_users_error(script, victim):
    outcome = diagnose(script(f"import backward_twice\nbackward_twice.{victim} = None\n{BROKEN}"))
    assert (outcome.code, outcome.err.count("Traceback")) == (1, 1)
    assert SECOND_TIME in outcome.err


@pytest.mark.slow
@both_modes
def test_a_script_may_set_variables_before_it_imports_torch(script, flags):
    source = """\
import importlib.util, os, sys
assert importlib.util.find_spec("torch") and not {"torch", "numpy"} & sys.modules.keys()
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
import torch
print(torch.get_num_threads(), type(torch.__spec__.loader).__name__)
print([each for each in sys.meta_path if "backward_twice" in repr(each)])
"""
    outcome = python(*RUN, *flags, script(source + BROKEN), OMP_NUM_THREADS="2")
    assert (outcome.code, outcome.out) == (1, "1 SourceFileLoader\n[]\n"), outcome.err
    assert "`state`" in outcome.err
    assert ("+ state = state.detach()" in outcome.err) == (not flags)


@pytest.mark.slow
def test_a_script_that_never_imports_torch_still_gets_its_file(script, tmp_path):
    outcome = python(*RUN, "--json", "out.json", script("print('ran')\n"), folder=tmp_path)
    assert (outcome.code, outcome.out, outcome.err) == (0, "ran\n", "")
    assert json.loads((tmp_path / "out.json").read_text())["findings"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "start", "out"),
    [
        (["project/train.py"], "", ""),
        (["-m", "project.train"], "import graphviz\n", "graphviz ran\n"),
    ],
    ids=["unused", "imported by the script"],
)
def test_our_imports_never_run_a_file_of_the_users(script, tmp_path, target, start, out):
    (tmp_path / "project").mkdir()
    for name in ("graphviz", "pygraphviz", "html"):
        for folder in (".", "project"):
            script(f"print('{name} ran')\n", f"{folder}/{name}.py")
    script(start + BROKEN, "project/train.py")
    outcome = python(*RUN, "--html", "page.html", *target, folder=tmp_path)
    assert (outcome.code, outcome.out) == (1, out), outcome.err
    assert "<svg" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_doctor_passes_here(capsys):
    assert cli.main(["doctor"]) == 0
    assert capsys.readouterr().out.count("ok  ") == len(doctor.CHECKS)


@pytest.mark.parametrize(
    "arguments", [["doctor"], ["run", "train.py"], ["fix", "train.py"]], ids=str
)
def test_a_torch_that_is_too_old_gets_one_clear_message(script, tmp_path, arguments):
    script("__version__ = '2.5.1+cpu'", "torch.py")
    script(BROKEN)
    outcome = python("-m", "backward_twice", *arguments, folder=tmp_path)
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert "needs torch 2.6 or later, and this is torch 2.5.1" in outcome.err
