"""Bugs whose code is in an installed package: the diagnosis, the caller's patch, and the report to send."""

import subprocess

import pytest

from tests.support import installing, kernels
from tests.support.cases import copy_of, folder_of
from tests.support.forking import command, diagnose, fix
from tests.support.patches import added_lines, agree, fixed_outcome, outcome_of

pytestmark = pytest.mark.slow

PACKAGE = """\
import functools

import torch


class Neuron(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.charge = torch.zeros(2)

    def forward(self, x):
        self.charge = (self.charge + super().forward(x)).tanh()
        return self.charge

    def reset(self):
        self.zero_grad()
{method}

class Scaled(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.table = dict()

    {cache}

    def forward(self, x):
        return super().forward(x) * self.scale{call}


def fit(model, data, note=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in data:
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
"""
CACHES = {
    "cache_clear()": (
        "@functools.cache\n    def scale(self):\n        return self.bias.exp()",
        "()",
    ),
    "del model.scale": (
        "@functools.cached_property\n    def scale(self):\n        return self.bias.exp()",
        "",
    ),
    "model.table.clear()": (
        "def scale(self):\n        if 1 not in self.table:\n"
        "            self.table[1] = self.bias.exp()\n        return self.table[1]",
        "()",
    ),
}
START = "import torch\nfrom layers import Neuron, Scaled, fit\n\nprivate_data = torch.randn(4, 2)\n"
NETWORK = "model = torch.nn.Sequential(*(Neuron() for _ in range(200)))\n"
OWN_LOOP = """\
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in private_data:
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
"""
THEIR_LOOP = "fit(model, private_data)\n"
LOOPS = pytest.mark.parametrize("loop", [OWN_LOOP, THEIR_LOOP], ids=["own loop", "their loop"])


def project(parent, script, *, method="", cache="cache_clear()", edit=("", "")):
    source = PACKAGE.format(method=method, cache=CACHES[cache][0], call=CACHES[cache][1])
    parent.mkdir(exist_ok=True)
    path = installing.install(parent, "layers", source.replace(*edit))
    (parent / "project").mkdir()
    (parent / "project" / "train.py").write_text(path + START + script)
    return parent / "project"


def trains_as(folder, patch, right):
    wanted = outcome_of(right, "train.py")
    return wanted.parameters and agree(outcome_of(folder, "train.py", patch), wanted)


@LOOPS
def test_one_edit_detaches_hundreds_of_states_and_the_package_stays_as_it_is(loop, tmp_path):
    folder = project(tmp_path / "one", NETWORK + loop)
    right = project(
        tmp_path / "two", NETWORK + loop, edit=("(self.charge +", "(self.charge.detach() +")
    )
    package = folder.parent / "site-packages" / "layers" / "__init__.py"
    before, found = package.read_bytes(), diagnose("train.py", folder=folder).first
    place = {"file": "layers/__init__.py", "line": 12}
    named = {"name": "layers", "version": "1.2", "attribute": "Neuron.charge", "created": place}
    assert found["package"].items() >= (named | place).items()
    assert found["created"]["file"].endswith("train.py")
    (patch,) = (
        n["patch"] for n in found["fixes"] if n["id"] == "detach_state" and not n["check"]["harm"]
    )
    assert len(added_lines(patch)) < 12 and "backward_twice" not in patch
    assert trains_as(folder, patch, right)
    assert fix("--write", "--choose", 1, "train.py", folder=folder).code == 0
    assert [each.name for each in package.parent.iterdir()] == ["__init__.py"]
    assert package.read_bytes() == before


@pytest.mark.thorough
@LOOPS
def test_the_packages_own_reset_is_found_by_what_it_does(loop, tmp_path):
    method = "\n    def rest(self):\n        self.charge = torch.zeros(2)\n"
    folder = project(tmp_path / "one", NETWORK + loop, method=method)
    right = project(tmp_path / "two", NETWORK + loop, edit=("(self.charge +", "(0 +"))
    first = fix("train.py", folder=folder).passed[0]
    assert "module.rest()" in added_lines(first["patch"]) and first["upstream_patch"] is None
    assert trains_as(folder, first["patch"], right)


@pytest.mark.thorough
@LOOPS
@pytest.mark.parametrize("cache", CACHES)
def test_a_packages_cache_is_cleared_from_outside(cache, loop, tmp_path):
    script = f"model = Scaled()\n{loop}"
    folder = project(tmp_path / "one", script, cache=cache)
    right = project(tmp_path / "two", script, edit=("* self.scale()", "* self.bias.exp()"))
    patch = fix("train.py", folder=folder).passed[0]["patch"]
    assert cache in patch and trains_as(folder, patch, right)


# The edit of `fit` that calls for each kind of hook, and what `fit` is then given.
ITS_OPTIMIZER = "):\n    optimizer = torch.optim.SGD(model.parameters(), 0.1)"
HOOKS = {
    "register_optimizer_step_post_hook": (("", ""), ""),
    "optimizer.register_step_post_hook": ((ITS_OPTIMIZER, ", optimizer=None):"), ", optimizer"),
    "model.register_forward_pre_hook": (("optimizer", "# optimizer"), ""),
}
INTERRUPTED = """\
from torch.optim.optimizer import _global_optimizer_post_hooks

model, other = Neuron(), Neuron()
optimizer = torch.optim.SGD({held}.parameters(), 0.1)

def batches():
    yield from private_data
    assert len(hooks()) == 1
    raise KeyboardInterrupt

def hooks():
    tables = _global_optimizer_post_hooks, optimizer._optimizer_step_post_hooks, model._forward_pre_hooks
    return [hook for each in tables for hook in each.values() if hook.__module__ == "__main__"]
"""
CALL = """\
fit(
    model,  # a comment

    batches(), '''two
lines'''{given}
)  # another
"""


def interrupted(parent, hook):
    """A project that has the package, and the statement that calls it."""
    edit, given = HOOKS[hook]
    script = INTERRUPTED.format(held="model" if given else "other")
    return project(parent, script, edit=edit), CALL.format(given=given)


@pytest.mark.parametrize("start", ["", "return "])
@pytest.mark.parametrize("hook", HOOKS)
def test_no_hook_is_left_when_the_packages_loop_is_interrupted(hook, start, tmp_path):
    folder, call = interrupted(tmp_path, hook)
    with (folder / "train.py").open("a") as script:
        script.write(f"def main():\n    {start}{call}")
        script.write("try:\n    main()\nexcept KeyboardInterrupt:\n    print(len(hooks()))\n")
    patch = diagnose("train.py", folder=folder).first["fixes"][0]["patch"]
    assert f"with {hook}(detach_the_state):" in added_lines(patch)
    assert "# a comment" in patch and "+lines" not in patch and "-lines" not in patch
    assert outcome_of(folder, "train.py", patch).numbers == [0]


@pytest.mark.parametrize("hook", HOOKS)
def test_no_hook_is_left_in_a_notebook(hook, tmp_path):
    folder, call = interrupted(tmp_path, hook)
    with kernels.started(folder) as kernel:
        kernel.crash([(folder / "train.py").read_text(), call])
        cell = kernel.choose()
        assert f"with {hook}(detach_the_state):" in cell and "two\nlines" in cell
        ran = kernel.run(cell)
        assert not ran.error, ran  # an interrupt has no message
        kernel.check("import sys; assert sys.last_type is KeyboardInterrupt and not hooks()")


@pytest.mark.parametrize("warming", ["", "idle.step()\n"], ids=["never", "earlier"])
@pytest.mark.parametrize("steps", ["True", "n % 2"], ids=["each turn", "every other turn"])
def test_no_hook_is_put_on_an_optimizer_that_does_not_step_in_time(warming, steps, tmp_path):
    script = (
        "model = Neuron()\n"
        "idle, optimizer = (torch.optim.SGD(model.parameters(), 0.1) for _ in range(2))\n"
        f"{warming}fit(model, private_data, None, optimizer)\n"
    )
    right = project(tmp_path / "two", script, edit=("(self.charge +", "(self.charge.detach() +"))
    folder = project(tmp_path / "one", script)
    for each in (folder, right):
        package = each.parent / "site-packages" / "layers" / "__init__.py"
        source = package.read_text().replace(ITS_OPTIMIZER, ", optimizer=None):")
        source = source.replace("x in data", "n, x in enumerate(data)")
        package.write_text(source.replace("optimizer.step()", f"if {steps}: optimizer.step()"))
    patch = diagnose("train.py", folder=folder).first["fixes"][0]["patch"]
    hook = "optimizer.register_step_post" if steps == "True" else "model.register_forward_pre"
    assert hook in patch and trains_as(folder, patch, right)


def test_the_report_to_send_has_a_diff_that_works_and_nothing_of_the_users(tmp_path):
    script = f"secret_model = Neuron()\n{THEIR_LOOP.replace('model', 'secret_model')}"
    folder = project(tmp_path / "one", script)
    right = project(tmp_path / "two", script, edit=("(self.charge +", "(self.charge.detach() +"))
    said = command("run", "--markdown", "report.md", "train.py", folder=folder).err
    assert "with this edit of its source" in said
    report = (folder / "report.md").read_text(encoding="utf-8")
    assert "layers 1.2, torch " in report and "layers/__init__.py:12: self.charge =" in report
    assert not any(
        each in report for each in ("secret", "private", "train.py", str(tmp_path), "site-packages")
    )
    patch = report.partition("```diff\n")[2].partition("```")[0]
    subprocess.run(
        ["git", "apply"], input=patch.encode(), cwd=folder.parent / "site-packages", check=True
    )
    assert trains_as(folder, None, right)


def test_a_result_of_a_library_that_the_user_keeps_is_not_blamed_on_it(tmp_path):
    script = f"private_data = Neuron()(private_data)\nmodel = torch.nn.Linear(2, 1)\n{OWN_LOOP}"
    found = diagnose("train.py", folder=project(tmp_path, script)).first
    assert found["package"] is None and found["created"]["file"].endswith("train.py")


# These have a right patch while their classes are the user's own, and none on the caller's side.
MISSES = {
    "gp_kernel_lengthscale",
    "patches/force_field_geometry_search",
    "patches/pinn_cached_start",
    "patches/reversible_decoder_context",
    "patches/table_synthesizer",
    "wrapped_function_gradcheck",
}
OTHER_NAMES = {"patches/flow_on_codes", "patches/pinn_cached_start"}


@pytest.mark.thorough
@pytest.mark.parametrize("slug", installing.cases_with_classes())
def test_a_case_whose_classes_are_installed_is_named_and_repaired(slug, tmp_path):
    def is_repaired(outcome, folder):
        outcomes = (outcome_of(folder, "broken.py", each["patch"]) for each in outcome.passed[:3])
        return any(agree(each, wanted) for each in outcomes)

    wanted, own = fixed_outcome(folder_of(slug)), copy_of(slug, tmp_path / "own")
    folder = installing.installed_copy(slug, tmp_path)
    outcome = fix("broken.py", folder=folder)
    names = [each.first["carried_by"][:1] for each in (outcome, diagnose("broken.py", folder=own))]
    assert (names[0] != names[1]) == (slug in OTHER_NAMES), names
    is_lost = not is_repaired(outcome, folder) and is_repaired(fix("broken.py", folder=own), own)
    assert is_lost == (slug in MISSES), outcome.err
