# ---
# jupyter:
#   chapter:
#     description: Find the tensor and the line behind "Trying to backward through the graph a
#       second time" in your own code, by printing grad_fn, with PyTorch's anomaly mode, or with
#       a library that explains the error.
#     minutes: 20
#     rule: Print the `grad_fn` of each tensor that an iteration starts with. Then try
#       `torch.autograd.set_detect_anomaly(True)`. In a notebook, `bt.fix()` finds and repairs
#       the bug.
#     objectives:
#     - Find the tensor that has an old graph, by printing `grad_fn`.
#     - Find the line that made it, with PyTorch's anomaly mode.
#     - Read a report from the book's library, and answer its question.
#     - Repair a running notebook with `bt.fix()`, and a script with `backward-twice fix`.
#     - Recognise the errors that a wrong fix causes.
#     misconceptions:
#     - belief: The line in the traceback is the line with the bug.
#       truth: It is only where the old graph was needed. The bug is where a tensor was kept or
#         used again.
#     - belief: A tool can know the right fix.
#       truth: It sees only what the code does, and only you know what should train.
# ---

# %% [markdown]
# # Diagnose your code
#
# The error "Trying to backward through the graph a second time" points at `loss.backward()`, but
# the bug is usually somewhere else. Some tensor still leads into a
# [graph](../book/glossary.md#graph) that an earlier backward has used. There are three ways to find
# that tensor. Try them in this order.
#
# | Try | It tells you | You install |
# |---|---|---|
# | 1. [Print `grad_fn`](#print-grad_fn) | Which tensor has an old graph | Nothing |
# | 2. [Anomaly mode](#anomaly-mode) | A line that made the old graph | Nothing |
# | 3. [The book's library](#ask-the-library) | The tensor, the lines, and the fixes as diffs | `backward_twice` |

# %% tags=["setup"]
import contextlib
import io
import linecache
import re
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import backward_twice as bt
from backward_twice import lessons

device = bt.device()
warnings.filterwarnings("ignore", "The .grad attribute")  # the report says the same

# %% tags=["site-only"]
# The page has no cell numbers, and its reader runs no cells, so its reports name none.
from unittest import mock

for module in ("frames.call_stacks", "frames.files", "recording.kernel"):
    mock.patch(f"backward_twice.capture.{module}.label_of", lambda _: "the code above").start()
mock.patch("backward_twice.capture.frames.cells.files_of_kernel", list).start()

# %% [markdown]
# ## A loop with a hidden bug
#
# We try all three ways on this program. The loop looks like any other, and it fails in its second
# [iteration](../book/glossary.md#iteration).


# %%
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, inputs):
        hidden = self.layer(inputs).tanh()
        self.centre = 0.9 * self.centre + 0.1 * hidden.mean(0)
        return hidden - self.centre


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()


# %% tags=["folded"]
# Make some data and run the loop
torch.manual_seed(0)
batches = torch.randn(3, 2, 8, 4).to(device)

with bt.expect_error("second time"):
    train(Model().to(device), batches)

# %% [markdown]
# ## Print `grad_fn`
#
# A tensor's [`grad_fn`](../book/glossary.md#grad-fn) is `None` if the tensor has no graph behind
# it. At the start of an iteration, print it for every tensor that the iteration uses but does not
# compute. Include the inputs, **the targets**, any hidden state, and tensors that are stored on
# the model. For [the loop above](#a-loop-with-a-hidden-bug), that is:
#
# ```diff print-grad-fn
#      for inputs, targets in batches:
# +        print("inputs: ", inputs.grad_fn)
# +        print("targets:", targets.grad_fn)
# +        print("centre: ", model.centre.grad_fn)
#          optimizer.zero_grad()
# ```

# %% tags=["folded"]
# Run the loop with these lines, until it fails
printing = lessons.patched(train, "{{print-grad-fn}}")
with contextlib.suppress(RuntimeError):
    printing(Model().to(device), batches)

# %% tags=["check", "shows-grad-fn-finds-the-tensor"]
# Check that only the centre of the second iteration has a grad_fn
with bt.expect_error("second time", brief=True), contextlib.redirect_stdout(io.StringIO()) as out:
    printing(Model().to(device), batches)
lines = out.getvalue().splitlines()
assert [line.endswith("None") for line in lines] == [True] * 5 + [False]
assert lines[-1].startswith("centre")

# %% [markdown]
# The first three lines come from the first iteration, and all say `None`. In the second iteration,
# `centre` has a `grad_fn`. It still has the graph of the first iteration, whose
# [saved tensors](../book/glossary.md#saved-tensor) the first backward has freed.
#
# Now decide whether anything should learn through that old graph. Here nothing should, because the
# old centre is only a record of earlier batches. So [detach](../book/glossary.md#detach) it:
#
# ```diff detach-the-centre
#      optimizer.step()
# +    model.centre = model.centre.detach()
# ```
#
# Do not detach a tensor only because it has a `grad_fn`. If a model should learn through the tensor,
# detaching stops that without any error.
# [Which of these is your loop?](../book/index.md#which-of-these-is-your-loop) helps you to choose.
#
# If everything prints `None`, look for two backward calls in the same iteration, or go on to
# [anomaly mode](#anomaly-mode).


# %% tags=["check", "shows-detaching-the-centre-is-right"]
# Check the fix against a centre that is kept as plain numbers
def setup():
    return dict(model=Model().to(device), batches=batches)


def plain_numbers(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    numbers = [0.0] * 4
    for inputs, targets in batches:
        optimizer.zero_grad()
        hidden = model.layer(inputs).tanh()
        centre = 0.9 * torch.tensor(numbers).to(device) + 0.1 * hidden.mean(0)
        F.mse_loss(hidden - centre, targets).backward()
        optimizer.step()
        numbers = centre.tolist()


fixed = lessons.patched(train, "{{detach-the-centre}}")
lab = bt.compare({"fixed": fixed, "plain": plain_numbers}, setup=setup, reference="plain")
assert lab["fixed"].verdict == "same"

# %% [markdown]
# ## Anomaly mode
#
# PyTorch can tell you which line of the forward pass made the part of the graph that failed. You
# do not need to install anything. Put this line at the top of your program, and run it again:
#
# ```python anomaly-mode
# torch.autograd.set_detect_anomaly(True)
# ```
#
# You get the same error, but a long warning comes before it. Here is that warning for
# [the loop with a hidden bug](#a-loop-with-a-hidden-bug). We left out the lines that are inside
# Python, Jupyter and PyTorch, and shortened the file names.

# %% tags=["folded"]
# Run the loop in anomaly mode, and shorten the warning
exec("{{anomaly-mode}}")
try:
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(Model().to(device), batches)
except RuntimeError as error:
    message = str(error)
finally:
    torch.autograd.set_detect_anomaly(False)

[warning] = [str(each.message) for each in caught if "Error detected" in str(each.message)]
frames = re.findall(r'File "(.*)", (line \d+, in .*)\n +(.*)', warning)
own_frames = [each[1:] for each in frames if each[0] == train.__code__.co_filename]

print("UserWarning:", warning.splitlines()[0].replace(". ", ".\n"))
for place, code in own_frames:
    print(f'  ...\n  File "...", {place}\n    {code}')

# %% tags=["check", "shows-anomaly-mode-names-the-line"]
# Check that the warning ends at the line that stores the centre
assert "second time" in message
assert own_frames[-1][1].startswith("self.centre = ")
assert not torch.is_anomaly_enabled()

# %% [markdown]
# Find the words "Traceback of forward call", and read **the last line of your own code** in that
# traceback. Here it is the line that computes `self.centre`. An earlier backward has already gone
# through this line's part of the graph, and the failing backward reached that part again.
#
# The line itself may be correct. So follow its result forward, and find where it is kept or used a
# second time. Here `self.centre` keeps it until the next iteration, and
# [the fix is to detach it](#print-grad_fn).
#
# - Switch anomaly mode on before the *forward* pass. It is too late just before `backward()`.
# - Remove the line when you have found the bug, because it makes training much slower.

# %% tags=["check"]
# Check that anomaly mode knows no line if it starts after the forward pass
loss = torch.ones(3, requires_grad=True).tanh().sum()
loss.backward()
with (
    warnings.catch_warnings(record=True, action="always") as caught,
    bt.expect_error("second time", brief=True),
    torch.autograd.set_detect_anomaly(True),
):
    loss.backward()
assert any("No forward pass information" in str(each.message) for each in caught)

# %% [markdown]
# ## Ask the library
#
# This book comes with a library that records a run of your code, and reads the tensor, the lines and
# the fixes from it. The [first page](../book/index.md#find-it-in-your-own-code) shows how to install
# it. Then import it with `import backward_twice as bt`.
#
# | Your situation | Use |
# |---|---|
# | A cell of your notebook has just crashed | [`bt.fix()`](#in-a-notebook) |
# | You only want to look, and change nothing | `bt.explain()` |
# | You want to record one block of code | `with bt.watch():` |
# | You want to record every cell of a notebook | `%load_ext backward_twice` |
# | The code is a script | `backward-twice run train.py` |
# | You want a patch for a script that has been run | [`backward-twice fix train.py`](#let-it-try-the-fixes) |
#
# ### After the crash
#
# You can call `bt.explain()` in the cell after a crash, or in an `except` block, with nothing set up
# before. Here [the loop with a hidden bug](#a-loop-with-a-hidden-bug) crashes again:

# %% tags=["folded"]
# Run the loop
with bt.expect_error("second time", brief=True):
    train(Model().to(device), batches)

# %%
report = bt.explain()

# %% tags=["check", "shows-explain-names-the-carrier-after-a-crash"]
# Check that the report names the centre, and gives no cause and no diff
finding = report.findings[0]
assert finding.carried_by[0] == "model.centre"
assert finding.cause == "unknown" and not finding.is_certain
assert not any(fix.changes for fix in finding.fixes)

# %% [markdown]
# The report names `model.centre`, but it gives no cause and no fix. After the crash, the old part of
# the graph looks just like the new part, and a guessed `detach()` could stop your model from learning.
#
# ### With a recording
#
# To get the fixes, run the code again inside `with bt.watch():`. The library then records which line
# makes each part of the graph, and which backward call frees its saved tensors. Your gradients and
# random numbers stay the same.
#
# In your own code, leave out `bt.expect_error(...)`. It only lets this page go on after the error.

# %%
with bt.expect_error("second time", brief=True), bt.watch() as watched:
    train(Model().to(device), batches)

# %% tags=["check", "shows-watch-is-certain-of-the-lines"]
# Check the report
finding = watched.report.findings[0]
assert finding.is_certain
assert "self.centre = " in finding.marks["created"].place.source
assert "`model.centre`" in finding.question
first, second = finding.fixes[:2]
assert (first.answer, first.id) == ("Yes.", "detach_state")
assert (second.answer, second.id) == ("No.", "start_afresh")
assert first.trains and first.check.outcome == "not_run"
assert finding.retain_graph == "harmful"


# %% tags=["check", "shows-watching-changes-nothing"]
# Check that watching changes neither gradients nor random numbers
def gradient():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    model(torch.randn(16, 4)).square().mean().backward()
    return model[0].weight.grad, torch.get_rng_state()


plain = gradient()
with bt.watch():
    observed = gradient()
assert all(map(torch.equal, plain, observed))

# %% [markdown]
# Read the report from the top:
#
# 1. **The tensor and the lines** were recorded, so you can trust them.
# 2. **The question** is about what you meant, which no run can show. Here the centre is a moving
#    average, so your answer is yes. Where the fix is clear, the report asks nothing.
# 3. **Each answer** has its diff, and says what it costs. A warning says what would stop training,
#    or what else would change. These edits are *predicted* from the graph, and have not been run.
# 4. **What trains what** opens when you click it. It says which loss trains which part of your
#    model, before and after each fix.
# 5. **The advice on `retain_graph=True`** says whether it would be harmful, wasteful or right.
# 6. **The picture** shows the graphs of both iterations. The red arrows lead from the old graph,
#    through `model.centre`, into the new one.
#
# ### In a notebook
#
# In a notebook, a correct edit often seems not to work. You change the code, run the cell again,
# and get the same error. The reason is that your variables outlive the crash, so `model.centre`
# still has its old graph. Building the model again would help, but you would lose its weights.
#
# `bt.fix()` repairs the notebook as it is. Suppose that cells 1 to 3 of your notebook define the
# code above and build the model, and that cell 4 crashes. Nothing was set up before. Run this next:
#
# ```python fix-the-notebook
# import backward_twice as bt
#
# bt.fix()
# ```

# %% tags=["folded"]
# Run such a notebook in a process of its own, and show its cell 5
imports = "import torch\nimport torch.nn.functional as F\nfrom torch import nn"
code = "".join(linecache.getlines(train.__code__.co_filename))  # of the cell that defines `Model`
building = "model = Model()\nbatches = torch.randn(3, 2, 8, 4)"
failing = "train(model, batches)"
steps = lessons.session(
    [imports, code, building, failing, "{{fix-the-notebook}}", failing, "bt.fix(1)", None]
)
steps[4]

# %% [markdown]
# Run the failing cell again, and no other cell. It crashes again, and now the report with its
# question appears below it. Click **Use answer 1**, or run `bt.fix(1)`. Either one gives you a new
# cell, and nothing runs until you run it:

# %% tags=["folded"]
# Show the new cell, and what it printed
steps[7]

# %% tags=["check", "shows-an-edit-leaves-the-old-graph-in-place"]
# Check that the edit alone is not enough, and that the new cell keeps the model and trains it
model = Model().to(device)
with contextlib.suppress(RuntimeError):
    train(model, batches)
with bt.expect_error("second time", brief=True):
    lessons.patched(train, "{{detach-the-centre}}")(model, batches)

assert "run cell 4 again" in " ".join(str(steps[4]).split())
assert "Should each iteration go on" in str(steps[5])
assert "model.centre = model.centre.detach()" in str(steps[7]) and "Model()" not in str(steps[7])
assert "As predicted, 3 backward calls trained `model.layer`" in str(steps[7])

# %% [markdown]
# The new cell has your code with the edit. It goes on with the weights and the data that you have,
# and with your optimizer if you made that before the loop's function ran. `bt.resume` drops the old graphs.
# The library then watches the first
# steps of your own run, on whichever device you use. One line says whether they train what was
# predicted, and it is red if they do not.
#
# When the run works, make the same edit in your own cell, and delete the new one. In Colab, the new
# cell opens in the scratch pane. If no cell appears, click "Show the cell, to copy it" in the report.
#
# ### From the command line
#
# For a script, write `backward-twice run train.py` in place of `python train.py`. The script runs as
# usual, and the same report is printed at the end. Add `--verbose` before the script's name to see
# what trains what. The [API page](../book/api.md#the-command-line) lists the options.
#
# ## Let it try the fixes
#
# `backward-twice fix` prints the same predicted edits, and then *checks* each one by running it. It
# takes a script, or a notebook that is not running. This script, `train.py`, fails in its second iteration:
#
# ```python train-script
# import torch
#
# torch.manual_seed(0)
# inputs = torch.randn(16, 4)
# targets = 3 * inputs.sum(1)
#
# weight = torch.randn(4, requires_grad=True)
# log_scale = torch.zeros(1, requires_grad=True)
# optimizer = torch.optim.SGD([weight, log_scale], lr=0.01)
#
# scale = log_scale.exp()
# for iteration in range(20):
#     optimizer.zero_grad()
#     loss = (scale * (inputs @ weight) - targets).square().mean()
#     loss.backward()
#     optimizer.step()
# ```

# %% tags=["folded"]
# Run `backward-twice fix train.py`
files = {"train.py": "{{train-script}}".lstrip()}
tried = lessons.terminal("backward-twice fix train.py", files)
tried

# %% tags=["check", "shows-fix-warns-of-the-edits-that-only-hide-the-error"]
# Check the warnings, and the written patch against gradients that are worked out by hand
said = " ".join(str(tried).split())
assert (tried.exit_code, tried.files) == (0, files)
assert "1. Compute `scale` again" in said
assert "No loss then trains `log_scale`" in said and "Do not use `retain_graph=True`" in said

written = lessons.terminal("backward-twice fix --write train.py", files).files
assert written["train.py.orig"] == files["train.py"]
after, start = {}, {}
exec(written["train.py"], after)
exec(files["train.py"].partition("\nscale =")[0], start)
w, s = start["weight"].detach(), start["log_scale"].detach()
for _ in range(20):
    predicted = s.exp() * (start["inputs"] @ w)
    slope = 2 * (predicted - start["targets"]) / 16
    w, s = w - 0.01 * s.exp() * (slope @ start["inputs"]), s - 0.01 * (slope @ predicted)
assert_close((after["weight"], after["log_scale"]), (w, s), rtol=1e-3, atol=1e-4)

# %% [markdown]
# The report asks no question here, because only the first edit keeps everything training. With
# `detach()`, `log_scale` gets no gradient. With `retain_graph=True`, `scale` keeps its first value.
#
# Each edit runs in a copy of your folder, for a few backward calls past the crash. The command checks
# that the error is gone, and that the predicted parts get a gradient. It also compares the updates
# before the crash with those of your unedited program, and warns you if they differ.
#
# - **To apply a patch,** add `--write` before the script's name. The old file is kept as
#   `train.py.orig`.
# - **If the report has a question,** `--write` asks you. You can also answer with `--choose 1`.
# - **If you have already added `retain_graph=True`,** the same command measures whether it is
#   right, wasteful or wrong in your program.
#
# Your script runs several times, so read the [API page](../book/api.md#your-files-during-fix) first
# if it writes to a database or uses a network.
#
# ## Other errors, and bugs with no error
#
# A wrong fix often replaces this error with another problem. Each section below shows one such
# problem, the report that `bt.watch()` gives for it, and the fix. The examples use one linear
# `layer` and a batch of `inputs`. `bt.expect_error` only lets this page go on after an error.

# %% tags=["folded"]
# Make the layer and the inputs
torch.manual_seed(0)
layer = nn.Linear(4, 4).to(device)
inputs = torch.randn(8, 4).to(device)
labels = torch.randint(4, (8,)).to(device)


# %% tags=["check"]
# Compare the layer's gradient with one that is worked out by hand
def check_gradient(function, for_output):
    """`for_output` is the gradient of the loss for the layer's output."""
    layer.zero_grad()
    function()
    assert_close(layer.weight.grad, for_output.T @ inputs, rtol=1e-3, atol=1e-4)


output = layer(inputs).detach()

# %% [markdown]
# ### A saved tensor was changed in place
#
# The message is "one of the variables needed for gradient computation has been modified by an
# inplace operation". Backward needs a [saved tensor](../book/glossary.md#saved-tensor) from the
# forward pass, but something has overwritten it. Here `tanh` saves its result, and `+=` changes
# that result [in place](../book/glossary.md#in-place).


# %%
def add_the_inputs():
    hidden = layer(inputs).tanh()
    hidden += inputs
    hidden.sum().backward()


# %%
with bt.expect_error("modified by an inplace operation"), bt.watch() as watched:
    add_the_inputs()

# %% [markdown]
# Make a new tensor instead:
#
# ```diff not-in-place
# -    hidden += inputs
# +    hidden = hidden + inputs
# ```
#
# `optimizer.step()` also works in place: it overwrites the weights. So you get this error too if
# a step comes between a forward pass and its backward. If the error began when you added
# `retain_graph=True`, your first bug is probably still there. See
# [The in-place error](02-what-retain-graph-costs.ipynb#the-in-place-error).

# %% tags=["check", "shows-in-place-change-is-located"]
# Check the report and the fix
assert "+=" in watched.report.findings[0].marks["changed"].place.source
check_gradient(lessons.patched(add_the_inputs, "{{not-in-place}}"), 1 - output.tanh() ** 2)

# %% [markdown]
# ### The loss has no graph
#
# The message is "element 0 of tensors does not require grad and does not have a grad_fn". No
# [graph](../book/glossary.md#graph) leads from the loss back to a parameter. Here `argmax` ends the
# graph, because it gives whole numbers, which have no gradient.


# %%
def classify():
    scores = layer(inputs)
    loss = (scores.argmax(1) - labels).float().abs().mean()
    loss.backward()


# %%
with bt.expect_error("does not have a grad_fn"), bt.watch() as watched:
    classify()

# %% [markdown]
# Compute the loss from the scores themselves:
#
# ```diff loss-from-the-scores
# -    loss = (scores.argmax(1) - labels).float().abs().mean()
# +    loss = F.cross_entropy(scores, labels)
# ```
#
# **Do not call `loss.requires_grad_()`.** The error goes away, but the model gets no gradient and
# never learns. If your code has no `argmax`, look for one of these:
#
# - A `detach()` or a `torch.no_grad()` block between the parameters and the loss.
# - Parameters that are all frozen.
# - An update by hand that replaced a parameter with a tensor that needs no gradient.
# - A loss that is made from a gradient, which was computed without `create_graph=True`.

# %% tags=["check", "shows-the-cut-before-the-loss-is-located"]
# Check the report, the fix, and that requires_grad_() trains nothing
assert "argmax" in watched.report.findings[0].marks["created"].place.source
by_hand = (output.softmax(1) - torch.eye(4).to(device)[labels]) / len(labels)
check_gradient(lessons.patched(classify, "{{loss-from-the-scores}}"), by_hand)

layer.zero_grad()
lessons.patched(classify, "-loss.backward()\n+loss.requires_grad_().backward()")()
assert layer.weight.grad is None

# %% [markdown]
# ### The gradient is None
#
# Backward fills in `.grad` only for a [leaf](../book/glossary.md#leaf): a tensor with no
# graph behind it. Here `.double()` makes a copy of the leaf, so `point` is not a
# leaf. [A move to a GPU](11-cpu-and-gpu.ipynb#a-tensor-that-is-moved-is-not-a-leaf) does the same.


# %%
def gradient_at_a_point():
    point = torch.ones(3, requires_grad=True).double()
    point.square().sum().backward()
    return point.grad


# %%
with bt.watch() as watched:
    print("point.grad is", gradient_at_a_point())

# %% [markdown]
# Change the type first, and ask for the gradient last:
#
# ```diff cast-first
# -    point = torch.ones(3, requires_grad=True).double()
# +    point = torch.ones(3).double().requires_grad_()
# ```
#
# A leaf's `.grad` is also `None` if no backward has reached it. Check that the loss really uses
# that tensor, and that you read `.grad` after `backward()` and before `zero_grad()`.

# %% tags=["check", "shows-a-non-leaf-has-no-grad"]
# Check the report and the fix
assert watched.report.findings[0].cause == "non_leaf"
assert lessons.patched(gradient_at_a_point, "{{cast-first}}")().tolist() == [2, 2, 2]

# %% [markdown]
# ### A graph that grows
#
# This loop raises no error, but it uses more memory in every iteration. `total` is a tensor, so it
# keeps the [graph](../book/glossary.md#graph) of every loss that you add to it.


# %%
def add_up_the_losses():
    total = 0
    for iteration in range(20):
        loss = layer(inputs).square().mean()
        loss.backward()
        total += loss
    return total


# %%
with bt.watch() as watched:
    total = add_up_the_losses()

# %% [markdown]
# If you only want to print or log the total, add plain numbers:
#
# ```diff add-numbers
# -    total += loss
# +    total += loss.item()
# ```

# %% tags=["check", "shows-a-growing-total-is-noticed"]
# Check the report and the fix
finding = watched.report.findings[0]
assert (finding.kind, finding.carried_by[0]) == ("memory_growth", "total")
fixed = lessons.patched(add_up_the_losses, "{{add-numbers}}")
assert isinstance(fixed(), float)
check_gradient(fixed, 20 * 2 * output / output.numel())

# %% [markdown]
# ### A term that trains nothing
#
# A [`detach()`](../book/glossary.md#detach) in the wrong place often gives no error at all. Here
# the penalty is part of the loss that you would print, but it adds nothing to the gradient.


# %%
def fit_with_a_penalty():
    output = layer(inputs)
    penalty = output.detach().square().mean()
    loss = F.mse_loss(output, inputs) + penalty
    loss.backward()


# %%
with bt.watch() as watched:
    fit_with_a_penalty()

# %% [markdown]
# If the penalty should train the layer, remove the `detach()`:
#
# ```diff keep-the-graph
# -    penalty = output.detach().square().mean()
# +    penalty = output.square().mean()
# ```

# %% tags=["check", "shows-an-idle-term-is-noticed"]
# Check the report, and the gradient before and after the fix
finding = watched.report.findings[0]
assert finding.kind == "silent_wrong"
assert "detach" in finding.marks["created"].place.source

from_error, from_penalty = 2 * (output - inputs) / output.numel(), 2 * output / output.numel()
check_gradient(fit_with_a_penalty, from_error)
check_gradient(lessons.patched(fit_with_a_penalty, "{{keep-the-graph}}"), from_error + from_penalty)

# %% [markdown]
# ## What it cannot know
#
# A report from [the book's library](#ask-the-library) can be incomplete, and the fix that it
# suggests can be wrong for you.
#
# - **It does not know what you want to train.** That is why it asks. The first answer is only the
#   likeliest one, and a patch that passes its check may still not be what you meant.
#   [`bt.compare`](../book/api.md#experimenting) compares its gradients with those of a version that
#   you trust.
# - **A check is not a proof.** `backward-twice fix` runs only a few backward calls past the crash.
# - **It knows only the lines that it recorded.** It cannot name the lines of a graph that was made before
#   `bt.watch()` began, or in another process. It cannot see inside code that
#   `torch.compile` has compiled.
# - **Without a recording, it only lists tensors to look at.** The right one is missing if the variable
#   that held the old graph was overwritten before the crash.
# - **It misses some bugs that give no error.** It looks for a wrong `detach()` only during the first few
#   backward calls, and it needs several iterations to see a graph grow. So your code can have a bug
#   even if you get no report.
#
# If the report does not help you, try [anomaly mode](#anomaly-mode), or start from your symptom in
# the [decision guide](../book/decision-guide.md).

# %% [markdown]
# ## Key points
#
# - Print `grad_fn` at the start of an iteration. A tensor that has one may bring an old graph.
# - Anomaly mode shows a line of the forward pass that made the old graph.
# - In a notebook, `bt.fix()` names the tensor and the lines, and gives you a cell with the fix.
# - The right fix depends on what should train, and only you know that. So the report asks you.
# - When the error is gone, check what still trains. The library checks that for each fix.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Choose between two fixes
#
# This classifier compares each query with one *prototype* for each class: the mean embedding of
# that class's examples. The loop fails in its second iteration. You could detach `prototypes`, or
# you could compute them again, and both would stop the error. Repair the loop so that `embed`
# learns through the prototypes as well as through the queries.


# %% tags=["starter"]
def train(embed, optimizer, examples, batches):
    prototypes = embed(examples).mean(1)
    for queries, labels in batches:
        optimizer.zero_grad()
        scores = embed(queries) @ prototypes.T
        F.cross_entropy(scores, labels).backward()
        optimizer.step()


lessons.check("12-prototypes", train)

# %% [markdown] tags=["hint"]
# After an optimizer step, would `embed(examples)` still give the same prototypes?


# %% tags=["solution"]
def train(embed, optimizer, examples, batches):
    for queries, labels in batches:
        optimizer.zero_grad()
        prototypes = embed(examples).mean(1)
        scores = embed(queries) @ prototypes.T
        F.cross_entropy(scores, labels).backward()
        optimizer.step()


lessons.check("12-prototypes", train)

# %% [markdown] tags=["solution"]
# The prototypes depend on weights that every step changes, so they belong inside the loop. If you
# detach them instead, the loop runs, but it always uses the prototypes of the untrained model.

# %% [markdown]
# ## Going further
#
# - Practise on loops whose bug you do not know yet, in the [bug hunts](13-bug-hunts.ipynb).
# - PyTorch describes anomaly mode on its page about
#   [`torch.autograd`](https://docs.pytorch.org/docs/stable/autograd.html).
# - [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) explains saved
#   tensors and operations in place.
