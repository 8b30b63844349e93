# ---
# jupyter:
#   chapter:
#     description: >-
#       Should you specify retain_graph=True? Four small loops in which it is right, wasteful, an
#       in-place error, and silently wrong.
#     minutes: 20
#     rule: >-
#       Use `retain_graph=True` only if you can name the later backward that needs the same nodes,
#       and put it on the earlier call.
#     objectives:
#     - Put `retain_graph=True` on the call that needs it.
#     - Tell its four outcomes apart by comparing gradients with a reference.
#     - Distinguish `retain_graph` from `create_graph` and `retain_grad`.
#     misconceptions:
#     - The flag goes on the call that raises. It goes on the earlier call, which does the freeing.
#     - If the error is gone, the loop is right. The flag can turn the error into wrong gradients.
#     - A retained graph follows the weights. It describes the forward pass that built it.
# ---

# %% [markdown]
# # What retain_graph costs
#
# The error message advises `retain_graph=True`. This book calls that *the flag*. It does one thing:
# the backward call that gets it does not [free its saved tensors](01-what-backward-frees.ipynb).
# Whether that repairs your loop depends on why a second backward reached them.

# %% [markdown] tags=["slide"]
# ## One flag, four outcomes
#
# | Outcome | An example of when |
# |---|---|
# | Right | You need two separate gradients from one forward pass |
# | Wasteful | One backward call could have done the work of several |
# | An in-place error | An optimizer step comes between the two calls |
# | Silently wrong | An old loss is part of the new one by mistake |

# %% [markdown] tags=["teacher"]
# Ask who has added the flag because the message said so, and how they knew that it worked. In three
# of these four rows the loop runs to the end, so "it runs" cannot tell them apart.

# %% tags=["setup"]
import torch
import torch.nn.functional as F
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# To tell them apart you need a **reference**: a version of the loop that is plainly right, however
# slow. `bt.compare` runs each version on a fresh copy of what `setup` builds, and compares its
# gradients with the reference's. The result is a *lab*, with a row for each version. In its
# pictures, `Addmm` is the node of an `nn.Linear`.


# %%
def setup(depth=1):
    layers = []
    for _ in range(depth):
        layers += [nn.Linear(8, 8), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Linear(8, 8)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.randn(3, 512, 8).to(device)
    batches = [(inputs, inputs.sin()) for inputs in data]
    return {"model": model, "optimizer": optimizer, "batches": batches}


# %% [markdown]
# ## Right: two gradients from one forward pass
#
# You have a penalty on large outputs, and a main loss. You want to clip the penalty's gradient, and
# then add the main loss's gradient unclipped. Adding the losses cannot do that, so you need two
# backward calls. Without the flag, the second one raises.

# %%
lessons.predict(
    "The second backward call raises. Which call needs `retain_graph=True`?",
    {
        "The first": "The first call does the freeing, so it is the one that must be told not to.",
        "The second": "By then the saved tensors are freed, and the flag cannot bring them back.",
        "Both": "That runs, but nothing comes after the second call, so it "
        "has no reason to retain.",
    },
    answer="The first",
)


# %%
def flag_on_second(model, batches):
    inputs, targets = batches[0]
    outputs = model(inputs)
    outputs.square().mean().backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    F.mse_loss(outputs, targets).backward(retain_graph=True)


def flag_on_first(model, batches):
    inputs, targets = batches[0]
    outputs = model(inputs)
    outputs.square().mean().backward(retain_graph=True)
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    F.mse_loss(outputs, targets).backward()


def two_forwards(model, batches):
    inputs, targets = batches[0]
    model(inputs).square().mean().backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    F.mse_loss(model(inputs), targets).backward()


# %% tags=["slide", "shows-retain-is-right-on-the-earlier-call"]
lab = bt.compare(
    {
        "flag on the second": flag_on_second,
        "two forward passes": two_forwards,
        "flag on the first": flag_on_first,
    },
    setup=setup,
    reference="two forward passes",
)
assert "second time" in lab["flag on the second"].error.message
assert lab["flag on the first"].verdict == "same"
lab

# %% [markdown] tags=["teacher"]
# Select "flag on the second": the line that raises has the flag on it. A traceback points to the
# call that found the saved tensors freed, not to the earlier call that freed them.

# %% [markdown]
# **The flag belongs on the earlier call**, not on the one in the traceback. There it gives the
# reference's gradients and saves a forward pass. The last call has no flag, and frees the model's
# saved tensors as usual. [When twice is right](09-when-twice-is-right.ipynb) has more cases like
# this.
#
# ## Wasteful: the same gradients for more work
#
# Now a deeper model has one loss for each of its eight outputs. You only want their total gradient,
# but you call backward on each, and add the flag to stop the error.


# %%
def retain_each(model, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        losses = (model(inputs) - targets).square().mean(dim=0)
        for loss in losses:
            loss.backward(retain_graph=True)
        optimizer.step()


def add_first(model, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        losses = (model(inputs) - targets).square().mean(dim=0)
        losses.sum().backward()
        optimizer.step()


# %% tags=["slide", "shows-retain-wastes-work-and-memory"]
lab = bt.compare(
    {"add the losses": add_first, "retain each": retain_each},
    setup=lambda: setup(depth=16),
    reference="add the losses",
)
retained, added = lab["retain each"], lab["add the losses"]
assert retained.verdict == "same"
assert retained.nodes_run > 7 * added.nodes_run
assert retained.peak_bytes > 1.3 * added.peak_bytes
lab

# %% [markdown] tags=["teacher"]
# Both rows are right, so read the costs. Ask which variables still lead to the old graph while the
# next forward pass runs: `losses` and `loss`. That makes two graphs at the peak, not a growing
# pile.

# %% [markdown]
# The gradients are right, and you pay for them twice:
#
# - **Work.** Each of the eight calls goes back through the whole model.
# - **Memory.** The last call retains too, so the saved tensors stay held for as long as any tensor
#   leads to them. `losses` and `loss` still do while the next forward pass builds its graph.
#
# The flag copies nothing, and is no leak by itself: once those variables are overwritten, the old
# graph goes. But holding two graphs can be enough to
# [run out of memory](07-error-or-out-of-memory.ipynb).
#
# ## An in-place error: the weights have moved on
#
# Back to two losses. This time you take an optimizer step after each.


# %%
def retain_across_step(model, optimizer, batches):
    inputs, targets = batches[0]
    outputs = model(inputs)
    outputs.square().mean().backward(retain_graph=True)
    optimizer.step()
    optimizer.zero_grad()
    F.mse_loss(outputs, targets).backward()
    optimizer.step()


def forward_after_step(model, optimizer, batches):
    inputs, targets = batches[0]
    outputs = model(inputs)
    outputs.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    outputs = model(inputs)
    F.mse_loss(outputs, targets).backward()
    optimizer.step()


# %% tags=["slide", "shows-retain-across-a-step-raises-in-place-error"]
lab = bt.compare(
    {"forward again": forward_after_step, "retain": retain_across_step},
    setup=setup,
    reference="forward again",
)
assert "modified by an inplace operation" in lab["retain"].error.message
lab

# %% [markdown] tags=["teacher"]
# Ask where the in-place operation is. Learners look for `+=` or `inplace=True`, and it is
# `optimizer.step()`. Point to the changed saved tensor: it is the last layer's weight.

# %% [markdown]
# You have traded one error for another. The last layer's node saved that layer's weight: a view of
# it, not a copy. `optimizer.step()` then changed it in place. The graph now holds old activations
# beside a new weight, and PyTorch refuses to mix them. It can tell because each tensor has a
# *version*, which counts its changes in place.
#
# A retained graph describes the forward pass that built it. For gradients at the new weights, run
# the forward pass again. Do not count on this error to warn you: some optimizers
# [slip past the check](03-fed-back-output.ipynb).
#
# ## Silently wrong: old losses count again
#
# You want to add up the gradients of three batches, and take one step. You also keep a running
# total of the loss, and call backward on that. It raises on the second batch, so you add the flag.


# %%
def retain_total(model, optimizer, batches):
    total = 0
    for inputs, targets in batches:
        loss = F.mse_loss(model(inputs), targets)
        total = total + loss
        total.backward(retain_graph=True)
    optimizer.step()


# %%
lessons.predict(
    "With the flag, this runs. How often is the first batch's gradient added to `.grad`?",
    {
        "Once": "Backward does not skip a node that has run before, and "
        "`total` still leads to the first loss.",
        "Never": "Nothing clears `.grad` between the calls. Each call adds to it.",
        "Three times": "The first loss is part of all three totals, and the second is part of two.",
    },
    answer="Three times",
)

# %% [markdown]
# The repair calls backward on `loss`, and keeps the total as a plain number. The reference adds the
# three losses, and calls backward once.


# %%
def each_loss_once(model, optimizer, batches):
    total = 0
    for inputs, targets in batches:
        loss = F.mse_loss(model(inputs), targets)
        total = total + loss.item()
        loss.backward()
    optimizer.step()


def one_backward(model, optimizer, batches):
    losses = [F.mse_loss(model(inputs), targets) for inputs, targets in batches]
    sum(losses).backward()
    optimizer.step()


# %% tags=["slide", "shows-retain-gives-wrong-gradients-silently"]
lab = bt.compare(
    {
        "each loss once": each_loss_once,
        "retain the total": retain_total,
        "one backward": one_backward,
    },
    setup=setup,
    reference="one backward",
)
assert lab["retain the total"].verdict == "wrong"
assert lab["each loss once"].verdict == "same"
lab

# %% [markdown] tags=["teacher"]
# Write the three totals on the board and count: the batches are weighted 3, 2 and 1. Nothing
# raises, and the step may even lower the loss. Only the reference shows that it is another
# gradient.

# %% [markdown]
# No error, no warning, and the wrong gradients. They are exactly those of a loss that counts the
# first batch three times and the second twice:


# %% tags=["shows-retained-total-weights-batches-three-two-one"]
def weighted(model, optimizer, batches):
    losses = [F.mse_loss(model(inputs), targets) for inputs, targets in batches]
    (3 * losses[0] + 2 * losses[1] + losses[2]).backward()
    optimizer.step()


lab = bt.compare(
    {"weighted": weighted, "retain the total": retain_total},
    setup=setup,
    reference="weighted",
)
assert lab["retain the total"].verdict == "same"
print(lab["retain the total"].gradients)

# %% [markdown]
# The error was reporting a real bug, with `total` as the carrier. The flag silenced the report and
# kept the bug.
#
# ## Two names that sound alike
#
# | You write | It gives you | Are saved tensors freed? |
# |---|---|---|
# | `retain_graph=True` | Another backward through the same nodes | No |
# | `create_graph=True` | A gradient that you can differentiate again | No, by default |
# | `tensor.retain_grad()` | A `.grad` on a tensor that is not a leaf | Yes |
#
# `create_graph=True` makes the error go away only because it turns on `retain_graph`. It also
# builds a graph for the gradient. Use it when you want to differentiate a gradient:

# %% tags=["shows-create-graph-differentiates-and-retains"]
weight = torch.tensor(2.0, device=device, requires_grad=True)
loss = weight**3

(slope,) = torch.autograd.grad(loss, weight, create_graph=True)
(curvature,) = torch.autograd.grad(slope, weight)
(plain,) = torch.autograd.grad(loss, weight, retain_graph=True)  # runs again

print("create_graph: has a graph?", slope.requires_grad)
print("retain_graph: has a graph?", plain.requires_grad)
assert slope.requires_grad and not plain.requires_grad
assert torch.allclose(curvature, 6 * weight)

# %% [markdown]
# `retain_grad()` keeps a gradient, and does nothing for saved tensors:

# %% tags=["shows-retain-grad-does-not-retain-the-graph"]
hidden = weight.tanh()
hidden.retain_grad()
loss = 3 * hidden
loss.backward()

print("hidden.grad", hidden.grad.item())
assert hidden.grad.item() == 3
with bt.expect_error("second time"):
    loss.backward()

# %% [markdown] tags=["slide"]
# ## Key points
#
# - `retain_graph=True` stops one backward call from freeing. It goes on the earlier call.
# - Use it when you can name the later backward that needs the same nodes, and no step in between
#   changes the weights behind them.
# - Elsewhere it costs work and memory, trades the error for another, or hides wrong gradients.
# - A loop is repaired when its gradients match a reference, not when it runs.
# - `create_graph` is for derivatives of gradients. `retain_grad` is for `.grad` on a non-leaf.

# %% [markdown] tags=["teacher"]
# Leave the class with one question for code review: "which later backward is this flag for?" If
# nobody can point to the line, take the flag out and find the carrier.

# %% [markdown]
# The next five chapters each take apart a real loop, starting with
# [an output that is fed back](03-fed-back-output.ipynb). To go straight to yours, see
# [which of these is your loop?](../book/index.md#which-of-these-is-your-loop)
#
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Place the flags
#
# Which calls need `retain_graph=True` for all four to run? Answer with the smallest set of their
# numbers, such as `{1, 2}`.
#
# ```python
# left = weight.tanh()
# right = weight.exp()
# left.sum().backward()  # 1
# right.sum().backward()  # 2
# left.square().sum().backward()  # 3
# left.abs().sum().backward()  # 4
# ```

# %% tags=["starter"]
answer = None

lessons.check("02-place-the-flags", answer)

# %% [markdown] tags=["hint"]
# For each call, ask whether a *later* call runs one of the same nodes.

# %% tags=["solution"]
answer = {1, 3}

lessons.check("02-place-the-flags", answer)

# %% [markdown] tags=["solution"]
# Calls 1, 3 and 4 all run the `tanh` node, so all but the last must retain. The flag covers one
# call only. Call 2 shares just the leaf, which has nothing to free.

# %% [markdown] tags=["exercise"]
# ### What is still held?
#
# Which of the operations `"exp"`, `"sin"` and `"cos"` still hold their saved tensors after the last
# line? Answer with a set.
#
# ```python
# shared = weight.exp()
# first = shared.sin().sum()
# second = shared.cos().sum()
# first.backward(retain_graph=True)
# second.backward()
# ```

# %% tags=["starter"]
answer = None

lessons.check("02-still-held", answer)

# %% [markdown] tags=["hint"]
# Only the second call frees anything. Which nodes does it run?

# %% tags=["solution"]
answer = {"sin"}

lessons.check("02-still-held", answer)

# %% [markdown] tags=["solution"]
# The second call frees `cos` and `exp`, and never reaches `sin`. That node holds its saved tensor
# until `first` is deleted or overwritten.

# %% [markdown] tags=["exercise"]
# ### Take the flag out
#
# This loop learns a model and a scale for its outputs. It raised, someone added the flag, and now
# it runs with wrong gradients. Repair it, so that each step has the gradients at the current values
# of the model's parameters and of `log_scale`.


# %% tags=["starter"]
def train(model, log_scale, optimizer, batches):
    scale = log_scale.exp()
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss = F.mse_loss(scale * model(inputs), targets)
        loss.backward(retain_graph=True)
        optimizer.step()


lessons.check("02-stale-scale", train)

# %% [markdown] tags=["hint"]
# Find the carrier: which tensor with a graph is made once, and used in every iteration?


# %% tags=["solution"]
def train(model, log_scale, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        scale = log_scale.exp()
        loss = F.mse_loss(scale * model(inputs), targets)
        loss.backward()
        optimizer.step()


lessons.check("02-stale-scale", train)

# %% [markdown] tags=["solution"]
# `scale` kept its first value however far `log_scale` moved. There was no in-place error, because
# `exp` saves its result, and the optimizer changes only its input. Computed inside the loop,
# `scale` is up to date and has a new node for each backward.
