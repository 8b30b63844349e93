"""The plugin, under real pytest."""

import sys

import pytest

from tests.support.forking import in_child, python

pytestmark = pytest.mark.slow

TESTS = """\
import pytest
import torch


@pytest.fixture
def scale():
    return torch.ones(2, requires_grad=True).exp()


def test_twice(scale):
    for _ in range(2):
        (scale * 2).sum().backward()


def test_other():
    assert None.grad


def test_expected(scale):
    with pytest.raises(RuntimeError):
        test_twice(scale)


def test_growing():
    weight, total = torch.ones(2, requires_grad=True), 0
    for _ in range(12):
        loss = weight.exp().sum()
        loss.backward()
        total += loss
"""
QUIET = ("-q", "-p", "no:cacheprovider")


def _pytest(*arguments):
    sys.exit(pytest.main([*QUIET, *arguments]))


def output(folder, *flags):
    (folder / "test_model.py").write_text(TESTS)
    outcome = in_child(_pytest, *flags, folder=folder)
    assert "2 failed, 2 passed" in outcome.out, outcome.out + outcome.err
    return outcome.out


def test_only_a_test_that_fails_with_our_error_gets_a_report(tmp_path):
    said = output(tmp_path)
    assert said.count("- backward-twice") == 1
    assert "look first at `scale`" in " ".join(said.split())
    assert ".detach()" not in said


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["-n", "1"], marks=pytest.mark.thorough)], ids=str
)
def test_the_flag_records_fixtures_too_and_finds_quiet_mistakes(tmp_path, flags):
    said = output(tmp_path, "--backward-twice", *flags)
    assert "was not recorded" not in " ".join(said.split())
    assert " made here" in said
    assert "`total`" in said.partition("backward-twice: test_model.py::test_growing")[2]


def test_the_flag_reports_a_caught_error_only_if_the_test_fails(tmp_path):
    (tmp_path / "test_model.py").write_text(
        f"{TESTS}\n\ndef test_hidden(scale):\n    test_expected(scale)\n    assert False\n"
    )
    flags = ("--backward-twice", "-k", "expected or hidden")
    said = in_child(_pytest, *flags, folder=tmp_path).out
    assert "1 failed, 1 passed" in said
    assert said.count("- backward-twice") == said.count("it was caught") == 1


def test_the_flag_refuses_a_torch_that_is_too_old(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.5.1+cpu'")
    (tmp_path / "test_plain.py").write_text("def test_nothing(): pass\n")
    outcome = python("-m", "pytest", *QUIET, "--backward-twice", folder=tmp_path)
    assert outcome.code == pytest.ExitCode.USAGE_ERROR
    assert "needs torch 2.6 or later, and this is torch 2.5.1" in outcome.err


def test_unused_it_imports_no_torch(tmp_path):
    (tmp_path / "test_plain.py").write_text(
        "import sys\n"
        "def test_fails(): None.grad\n"
        "def test_light():\n"
        "    assert 'backward_twice.adapters.pytest_plugin' in sys.modules and 'torch' not in sys.modules\n"
    )
    assert "1 failed, 1 passed" in python("-m", "pytest", *QUIET, folder=tmp_path).out
