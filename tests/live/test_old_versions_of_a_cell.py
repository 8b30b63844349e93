"""A cell that ran before in another version is no part of the program."""

import pytest

from backward_twice import lessons

pytestmark = pytest.mark.slow

SETUP = """\
import copy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import backward_twice as bt

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(64, 8), nn.Tanh())
classifier = nn.Linear(8, 10)
optimizer = torch.optim.SGD([*encoder.parameters(), *classifier.parameters()], 0.1)
images, labels = torch.randn(6, 64), torch.randint(10, (6,))"""
LOOP = """\
features = encoder(images)
dataset = TensorDataset(features, labels)
for inputs, targets in DataLoader(dataset):
    outputs = classifier(inputs)
    loss = F.cross_entropy(outputs, targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()"""
TWIN = "twin = copy.deepcopy(nn.Sequential(encoder, classifier))"
REFERENCE = """\
for image, label in zip(images, labels):
    wanted = torch.autograd.grad(F.cross_entropy(twin(image), label), [*twin.parameters()])
    for weight, gradient in zip(twin.parameters(), wanted):
        weight.data -= 0.1 * gradient
trained = [*encoder.parameters(), *classifier.parameters()]
torch.testing.assert_close([each.grad for each in trained], list(wanted))
torch.testing.assert_close(trained, [*twin.parameters()])
print("They agree.")"""
RIGHT = "1. Compute `features` inside the loop, for each batch."
WARNING = "Warning: No loss then trains `encoder`."


@pytest.mark.thorough
def test_a_shell_that_gives_each_run_its_own_file():
    shown = lessons.session([SETUP, LOOP, "bt.fix()", LOOP, TWIN, "bt.fix(1)", None, REFERENCE])
    assert RIGHT in str(shown[3]) and str(shown[-1]).endswith("They agree.")


@pytest.mark.parametrize("has_extension", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_a_cell_that_was_edited_after_its_crash(kernel, has_extension):
    kernel.crash([SETUP, LOOP], has_extension=has_extension)
    if not has_extension:
        kernel.run("bt.fix()")
    said = kernel.run(f"# Once more.\n{LOOP}").text
    assert RIGHT in said and WARNING in said, said
    kernel.check(TWIN)
    assert "As predicted" in kernel.run(kernel.choose()).text
    kernel.check(REFERENCE)


@pytest.mark.thorough
def test_an_old_version_that_also_built_the_model(kernel):
    kernel.crash([f"{SETUP}\n{LOOP}"])
    assert RIGHT in kernel.run(LOOP).text
    kernel.check(TWIN)
    assert "As predicted" in kernel.run(kernel.choose()).text
    kernel.check(REFERENCE)


def test_the_last_line_puts_a_fix_in_words_before_one_that_stops_training(kernel):
    # Another reader of the features leaves no safe way to move the encoder into the loop.
    crashed = kernel.crash([SETUP, f"{LOOP}\nprint(features.mean())"])
    assert f"1. {WARNING}" in crashed.text
    assert crashed.text.endswith(
        f"Next, make this change in your own code, and run cell {crashed.number} again. "
        "Compute `features` again in each iteration. "
        "Run `bt.fix(1)` only if you want what its warning says."
    )
