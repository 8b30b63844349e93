# ---
# jupyter:
#   chapter:
#     description: Find the tensor and the lines behind "Trying to backward through the graph a
#       second time" in your own code, and the autograd errors that people meet next.
#     minutes: 20
#     rule: After a crash, call `bt.explain()`. To be certain, run it again under
#       `with bt.watch():` or `backward-twice run train.py`.
#     objectives:
#     - Get a diagnosis after a crash, and a certain one from a recording.
#     - Read a report's lines, fixes and verdict on `retain_graph=True`.
#     - Recognise the errors that follow a hasty fix.
#     misconceptions:
#     - The line in the traceback is the line with the bug. It is only where the old graph was
#       needed; the bug is where the carrier was made or reused.
#     - A tool can know the right fix. It sees what the code does, and only you know what should
#       train.
# ---

# %% [markdown]
# # Diagnose your code

# %% [markdown] tags=["slide"]
# ## Four ways to ask
#
# PyTorch's message names no variable and no line. The book's library names both.
#
# | When | Use |
# |---|---|
# | It has just crashed, in a notebook, a REPL or an `except` block | `bt.explain()` |
# | You can run it again | `with bt.watch():` |
# | For every cell of a notebook | `%load_ext backward_twice` |
# | For a script | `backward-twice run train.py --your-arguments` |

# %% [markdown] tags=["teacher"]
# Only the first needs nothing set up before the crash, and only the first has to guess. Ask who
# has a run that takes an hour to reach its error.

# %% [markdown]
# The [first page](../book/index.md#not-sure-ask-about-your-own-code) has a line that installs the
# library into a running kernel, without losing the crash.

# %% tags=["setup"]
import torch
import torch.nn.functional as F
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## After the crash
#
# This loop looks like any other. The carrier is inside the model.


# %%
class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, features):
        hidden = self.layer(features).tanh()
        self.centre = self.centre + hidden.mean(0)
        return hidden - self.centre


def train(iterations=3):
    model = Centred().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for features in torch.randn(iterations, 8, 4).to(device):
        loss = F.mse_loss(model(features), features)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


with bt.expect_error("second time"):
    train()

# %% [markdown]
# `expect_error` is here only so that the notebook goes on. In your own code, let it crash, and
# then ask:

# %% tags=["shows-explain-names-the-carrier-after-a-crash"]
finding = bt.explain().findings[0]

assert finding.carried_by[0] == "model.centre"
assert finding.cause == "carried_state"
assert not finding.is_certain

# %% [markdown]
# The report calls itself a guess. By now the failed backward has freed the new nodes too, so
# nothing marks the old ones. What is left is the variables in the traceback, and your source.
#
# ## With a recording
#
# Under `watch`, each node is noted with its line, and with the backward call that freed it.

# %% tags=["slide", "shows-watch-is-certain-of-the-lines"]
with bt.expect_error("second time"), bt.watch() as watched:
    train()

finding = watched.report.findings[0]
assert finding.is_certain
assert "self.centre = " in finding.marks["created"].place.source
assert finding.fixes[0].kind == "detach_carried_state"
assert finding.retain_graph == "harmful"

# %% [markdown] tags=["teacher"]
# Read it from the top: the carrier, its lines, the fixes. Ask which of the fixes is right for a
# running centre, and what the report would need to know to choose.

# %% [markdown]
# The tensor and the lines are facts. The cause is an inference, and the fixes are ranked by it:
# the same code needs `no_grad` if a tensor is data, and recomputing if its source should train.
# Each fix says what it gives up, so that you can choose. The verdict on `retain_graph=True` is one
# of four:
#
# | Verdict | Means |
# |---|---|
# | `harmful` | A leaf under the old graph has changed: you would get another error, or wrong gradients |
# | `wasteful` | The gradients would be right, and a cheaper fix exists |
# | `needed` | You want several gradients of one forward pass |
# | `unproven` | The evidence does not settle it |
#
# Watching changes neither gradients nor random numbers:


# %% tags=["shows-watching-changes-nothing"]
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
# ## From the command line
#
# ```text
# backward-twice run train.py --epochs 3
# python -m backward_twice run -m package.train
# backward-twice run --no-record --json report.json train.py
# ```
#
# The script keeps its own output and exit code, and the report goes to standard error.
# `--no-record` leaves the run alone and only explains a crash. The
# [API page](../book/api.md#the-command-line) describes the JSON.
#
# ## The errors that come next
#
# A hasty fix often trades this error for another. The diagnoser knows those too.
#
# ### A saved tensor was changed in place
#
# `tanh` saves its result, and `+=` overwrites it.

# %% tags=["shows-in-place-change-is-located"]
layer = nn.Linear(4, 4).to(device)
features = torch.randn(8, 4).to(device)

with bt.expect_error("modified by an inplace operation"), bt.watch() as watched:
    hidden = layer(features).tanh()
    hidden += features
    hidden.sum().backward()

assert "+=" in watched.report.findings[0].marks["changed"].place.source

# %% [markdown]
# An optimizer step is a change in place too. If this error began when you added
# `retain_graph=True`, it is the [first error in disguise](02-what-retain-graph-costs.ipynb), and
# the report names the carrier.
#
# ### The loss has no graph
#
# Something between the parameters and the loss was detached, ran under `no_grad`, or has no
# derivative. Or nothing under the loss requires grad: the parameters are frozen, an update replaced
# a leaf with a plain tensor, or a gradient was taken without `create_graph=True`.

# %% tags=["shows-the-cut-before-the-loss-is-located"]
with bt.expect_error("does not have a grad_fn"), bt.watch() as watched:
    guesses = layer(features).argmax(1)
    loss = guesses.float().mean()
    loss.backward()

assert "argmax" in watched.report.findings[0].marks["created"].place.source

# %% [markdown]
# ### The gradient is None
#
# Backward fills `.grad` only on leaves. A cast, or a move to another device, makes a new tensor
# that is no leaf.

# %% tags=["shows-a-non-leaf-has-no-grad"]
import warnings

with warnings.catch_warnings(action="ignore"), bt.watch() as watched:
    point = torch.ones(3, requires_grad=True).double()
    point.square().sum().backward()
    print(point.grad)

assert watched.report.findings[0].cause == "non_leaf"

# %% [markdown]
# ### A graph that grows
#
# This one raises nothing, so only a recording can see it.

# %% tags=["shows-a-growing-total-is-noticed"]
total = 0
with bt.watch() as watched:
    for iteration in range(20):
        loss = layer(features).square().mean()
        loss.backward()
        total += loss

finding = watched.report.findings[0]
assert (finding.kind, finding.carried_by[0]) == ("memory_growth", "total")

# %% [markdown]
# ### A term that trains nothing
#
# The worst outcome of a stray `detach()` is that everything runs.

# %% tags=["slide", "shows-an-idle-term-is-noticed"]
with bt.watch() as watched:
    output = layer(features)
    penalty = output.detach().square().mean()
    loss = F.mse_loss(output, features) + penalty
    loss.backward()

finding = watched.report.findings[0]
assert finding.kind == "silent_wrong"
assert "detach" in finding.marks["created"].place.source

# %% [markdown] tags=["teacher"]
# The printed loss includes the penalty, and the gradient does not. Ask how else one would notice:
# by comparing gradients with the term and without it.

# %% [markdown]
# ## What it cannot know
#
# - **What you meant.** An optimizer that holds a parameter is evidence that it should train, not
#   proof. Check a fix by its gradients, with [`bt.compare`](../book/api.md).
# - **What it did not record.** A graph from before `watch`, or from another thread or process,
#   has no lines. Inside `torch.compile`, a whole region is one node.
# - **A variable that was overwritten**, when nothing was recorded. You get suspects, and the
#   cause may be wrong.
# - **Every quiet mistake.** It follows detached values for the first few backward calls only, and
#   needs several iterations with a backward to see growth. Only `backward-twice run` also looks at
#   what a script's variables hold at its end. No report does not mean no bug.

# %% [markdown] tags=["slide"]
# ## Key points
#
# - `bt.explain()` works after the crash, and says that it guesses.
# - `bt.watch()` and `backward-twice run` are certain of the tensor and the lines.
# - The fix depends on what should train, and only you know that.
# - An error that goes away is not yet a fix: compare gradients.

# %% [markdown] tags=["teacher"]
# If learners brought their own code, run it now with `backward-twice run`. Otherwise go on to the
# bug hunts, and allow the diagnoser only after a first guess.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Choose between the report's fixes
#
# This loop fails in its second iteration. The report will offer to detach `prototypes`, and to
# compute them again. Both stop the error. The classifier is meant to learn through its prototypes
# as well as through its queries: repair it so that it does.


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
# After an optimizer step, are the prototypes still what `embed` would make of the examples?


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
# The prototypes depend on weights that every step changes, so they belong inside the loop.
# Detaching them would run, and would compare each query with prototypes from the untrained model.
