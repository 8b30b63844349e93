# ---
# jupyter:
#   chapter:
#     description: >-
#       What "Trying to backward through the graph a second time" means, in pictures of a three-node
#       graph before and after backward.
#     minutes: 15
#     rule: >-
#       Backward frees saved tensors, not the graph. Give each `backward()` its own forward pass, or
#       add the losses and call it once.
#     objectives:
#     - Point to the nodes, leaves and saved tensors of a graph.
#     - Say what backward frees and what it leaves.
#     - Predict whether a second backward raises, and at which node.
#     misconceptions:
#     - Backward deletes the graph. The nodes stay, and only their saved tensors are freed.
#     - The error means that one loss was used twice. A new loss raises too, if it leads back to a
#       freed saved tensor.
#     - A second backward always raises. A graph that saved nothing runs again, and adds to the
#       gradients again.
# ---

# %% [markdown]
# # What backward frees
#
# "Trying to backward through the graph a second time" has one cause: a backward call needs a tensor
# that an earlier backward call has freed. In this chapter you watch that happen to a graph of three
# nodes.

# %% tags=["setup"]
import re

import torch
import torch.nn.functional as F
from torchviz import make_dot

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## The forward pass builds a graph
#
# Multiply, squash, add up. `bt.watch` notes which line does what, and `bt.draw` shows what PyTorch
# has recorded. Neither changes the computation.

# %% tags=["slide", "shows-forward-saves-tensors"]
inputs = torch.tensor([0.5, 1.0, 1.5], device=device)
weight = torch.ones(3, device=device, requires_grad=True)

with bt.watch():
    scaled = weight * inputs
    hidden = scaled.tanh()
    loss = hidden.sum()

assert weight.is_leaf and weight.grad_fn is None
assert torch.equal(scaled.grad_fn._saved_other, inputs)
assert torch.equal(hidden.grad_fn._saved_result, hidden)
bt.draw(loss)

# %% [markdown] tags=["teacher"]
# The code is `loss = (weight * inputs).tanh().sum()`. Have the class find the leaf, the three nodes
# and the two saved tensors. Then ask for each derivative on the board: which values from the
# forward pass appear in it? Those are the saved tensors.

# %% [markdown]
# This record is the **graph**. The arrows follow the forward pass, and backward walks against them.
# It has three kinds of part:
#
# - A **leaf** is a tensor that no node made, so the graph starts from it. If it requires grad,
#   backward adds its gradient to its `.grad`. Here that is `weight`; in a model, the parameters.
# - A **node** stands for one operation, and computes that operation's derivative. A tensor's
#   `grad_fn` is the node that made it.
# - A **saved tensor** is a value from the forward pass that a node needs for its derivative. While
#   the node has it, it is **held** (●).
#
# | Operation | Its derivative | So the node saves |
# |---|---|---|
# | `weight * inputs` | `inputs` | `inputs`, which it calls `other` |
# | `scaled.tanh()` | `1 - hidden**2` | `hidden`, which it calls `result` |
# | `hidden.sum()` | `1` | No tensor |
#
# In the picture, `● result (3,)` is a held tensor and its shape, and `→ hidden` names the node's
# output.
#
# ## What is left after backward

# %%
lessons.predict(
    "You call `loss.backward()`. What is left of the graph?",
    {
        "Nothing": "The nodes stay for as long as a tensor, such as `loss`, leads to them.",
        "The nodes, without their saved tensors": "Each node lets go of its "
        "saved tensors as soon as it has run.",
        "All of it": "That takes `retain_graph=True`. By default, each node "
        "lets go of its saved tensors.",
    },
    answer="The nodes, without their saved tensors",
)

# %% [markdown]
# `bt.before_after(loss)` calls `loss.backward()`, and draws the graph on both sides of the call.

# %% tags=["slide"]
picture = bt.before_after(loss)

# %% [markdown] tags=["teacher"]
# Ask for the differences between the two pictures. No box and no arrow has gone: only the saved
# tensors have. Say "backward frees saved tensors" from here on, and correct "backward frees the
# graph" when you hear it.

# %% [markdown]
# Every node is still there, and both saved tensors are **freed** (○). In a real network, saved
# tensors include the activations of every layer, so PyTorch lets go of them as early as it can.
#
# Freed means that the *node* has let go. The memory is returned once nothing else refers to the
# tensor, so your own variables keep their values:

# %% tags=["shows-nodes-and-values-outlive-backward"]
print("loss.grad_fn ", loss.grad_fn.name())
print("hidden       ", hidden.detach().cpu())
print("weight.grad  ", weight.grad.cpu())

assert loss.grad_fn.next_functions[0][0] is hidden.grad_fn
assert torch.allclose(hidden, inputs.tanh())
assert torch.allclose(weight.grad, (1 - hidden**2) * inputs)

# %% [markdown]
# ## The second backward
#
# Call backward again, and it walks the same nodes. The sum needs no saved tensor, and runs. The
# `tanh` node reaches for its `result`, and raises. (`bt.expect_error` shows the error and lets the
# notebook go on.)

# %% tags=["shows-second-backward-raises"]
with bt.expect_error("backward through the graph a second time"):
    loss.backward()

# %% [markdown]
# Few people write `loss.backward()` twice in a row. Real code looks more like this: it computes a
# *new* loss from a tensor that it already has.

# %%
lessons.predict(
    "`penalty = hidden.abs().sum()` is a new loss. What does its first `backward()` do?",
    {
        "It runs, because the loss is new": "Its own two nodes are new, but "
        "the way from them to `weight` is through the old `tanh` node.",
        "It runs, because `hidden` still has its values": "Your variable has "
        "them. The node has let go of them, and does not look them up again.",
        "It raises the same error": "`hidden` leads back to the `tanh` node, "
        "whose saved tensor is freed.",
    },
    answer="It raises the same error",
)

# %% tags=["slide", "shows-new-loss-on-old-tensor-raises"]
with bt.watch(), bt.expect_error("second time"):
    penalty = hidden.abs().sum()
    bt.before_after(penalty)

# %% [markdown] tags=["teacher"]
# This was the first backward call on `penalty`. Trace the picture from the bottom: two new nodes,
# the red edge, then the node that raises. The case chapters show this picture again, with other
# carriers.

# %% [markdown]
# Follow the red edge. `hidden` is the **carrier**: the tensor through which a new graph leads into
# an old one. "A second time" is about the node, not about the loss. Unless one loss really went
# through backward twice, debugging this error means finding the carrier.
#
# Here there are two fixes. Run the forward pass again, which builds new nodes with new saved
# tensors. Or add the losses, and call backward once. Since backward *adds* to `.grad`, both give
# the same gradient:

# %% tags=["shows-two-forwards-equal-one-summed-backward"]
weight.grad = None
(weight * inputs).tanh().sum().backward()
(weight * inputs).tanh().abs().sum().backward()
from_two_forwards = weight.grad

weight.grad = None
hidden = (weight * inputs).tanh()
(hidden.sum() + hidden.abs().sum()).backward()

print("two forward passes", from_two_forwards.cpu())
print("one backward      ", weight.grad.cpu())
assert torch.allclose(weight.grad, from_two_forwards)

# %% [markdown]
# The two forward passes share `weight`, and that is fine: a leaf has nothing to free. This is why
# an ordinary training loop can call backward in every iteration.
#
# ## Why sums run twice
#
# The derivative of an addition or a sum is 1, whatever the values were. These nodes save no tensor,
# so backward has nothing to free.

# %% tags=["slide"]
weight.grad = None
with bt.watch():
    total = (weight + inputs).sum()

picture = bt.before_after(total)

# %% [markdown] tags=["teacher"]
# Ask what a second `total.backward()` does. It runs, and doubles the gradient. PyTorch does not
# count backward calls: it only notices a missing saved tensor. A loop that runs can still be wrong.

# %% tags=["shows-sums-run-twice-and-double-the-gradient"]
print("after one backward", weight.grad.cpu())
total.backward()
print("after two         ", weight.grad.cpu())

assert weight.grad.tolist() == [2, 2, 2]

# %% [markdown]
# No error, and the gradient has doubled. PyTorch does not count your backward calls. It only
# notices when a saved tensor is missing, so a test case made of sums can hide the error that your
# model raises.
#
# ## Why torchviz alone cannot show it
#
# torchviz's `make_dot` is the usual way to draw a graph. It draws the nodes, and backward leaves
# the nodes as they were. So you get the same picture before and after:

# %% tags=["shows-torchviz-is-the-same-before-and-after"]
loss = (weight * inputs).tanh().sum()
before = make_dot(loss, params={"weight": weight})
loss.backward()
after = make_dot(loss, params={"weight": weight})

address = re.compile(r"\d{8,}")  # torchviz names each box by its address
assert address.sub("", before.source) == address.sub("", after.source)
lessons.show_dot(after)

# %% [markdown]
# `AccumulateGrad` is the node that adds to `weight.grad`; this book's pictures draw it as the leaf.
#
# With `show_saved=True`, torchviz draws saved tensors too. To do so it reads them, which works
# before backward. Afterwards, it raises the very error that you wanted to look at:

# %% tags=["shows-torchviz-show-saved-raises-once-freed"]
loss = (weight * inputs).tanh().sum()
assert "result" in make_dot(loss, show_saved=True).source
loss.backward()

with bt.expect_error("second time"):
    make_dot(loss, show_saved=True)

# %% [markdown]
# That is the other half of the message: "or directly access saved tensors after they have already
# been freed". Use `make_dot` to see what is connected, and `bt.draw` to see what is held or freed.

# %% [markdown] tags=["slide"]
# ## Key points
#
# - The forward pass builds a graph of nodes. Some nodes save tensors for their derivatives.
# - Backward frees the saved tensors of the nodes that it runs. The nodes stay.
# - The error comes when a backward reaches a freed saved tensor, from the same loss or a new one.
# - The tensor that leads from the new graph into the old one is the carrier. Look for it first.
# - A graph that saved nothing runs twice without an error, and adds its gradient twice.

# %% [markdown] tags=["teacher"]
# Ask someone to restate the error without the word "graph". A good answer: "this node needs a
# tensor that an earlier backward freed". If anyone proposes `retain_graph=True`, that is the next
# chapter.

# %% [markdown]
# The message itself suggests a third fix, `retain_graph=True`.
# [The next chapter](02-what-retain-graph-costs.ipynb) shows what that does.
#
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Which ones run twice?
#
# You build each of these losses and call `backward()` on it twice. Answer with the set of those
# that raise no error, such as `{"a", "b"}`.
#
# ```python
# a = weight.exp().sum()
# b = (weight - inputs).sum()
# c = (weight * weight).sum()
# d = torch.cat([weight, weight]).sum()
# e = weight.relu().sum()
# ```

# %% tags=["starter"]
answer = None

lessons.check("01-runs-twice", answer)

# %% [markdown] tags=["hint"]
# Write down each derivative. Does a value from the forward pass appear in it?

# %% tags=["solution"]
answer = {"b", "d"}

lessons.check("01-runs-twice", answer)

# %% [markdown] tags=["solution"]
# Subtracting and joining pass a gradient on without looking at any value. `exp` and `relu` save
# their results, and the product saves its factors.

# %% [markdown] tags=["exercise"]
# ### What is freed?
#
# This graph forks. Which of the operations `"exp"`, `"sin"`, `"cos"` and `"tanh"` have lost their
# saved tensors after the last line? Answer with a set.
#
# ```python
# shared = weight.exp()
# left = shared.sin().tanh().sum()
# right = shared.cos().sum()
# left.backward()
# ```

# %% tags=["starter"]
answer = None

lessons.check("01-what-is-freed", answer)

# %% [markdown] tags=["hint"]
# All four save a tensor. Which of them lie between `left` and `weight`?

# %% tags=["solution"]
answer = {"exp", "sin", "tanh"}

lessons.check("01-what-is-freed", answer)

# %% [markdown] tags=["solution"]
# Backward frees only the nodes that it runs, and it never reaches `cos`. A call of
# `right.backward()` would get through `cos`, and raise at `exp`. Run the code, then
# `bt.draw(left, right)`, to see it.

# %% [markdown] tags=["exercise"]
# ### Repair the two losses
#
# This loop raises in its first iteration. Repair it without `retain_graph`, so that each optimizer
# step uses the gradients of both losses.


# %% tags=["starter"]
def train(model, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        outputs = model(inputs)
        F.mse_loss(outputs, targets).backward()
        outputs.abs().mean().backward()
        optimizer.step()


lessons.check("01-two-losses", train)

# %% [markdown] tags=["hint"]
# The carrier is `outputs`. The gradient of a sum is the sum of the gradients.


# %% tags=["solution"]
def train(model, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        outputs = model(inputs)
        loss = F.mse_loss(outputs, targets) + outputs.abs().mean()
        loss.backward()
        optimizer.step()


lessons.check("01-two-losses", train)

# %% [markdown] tags=["solution"]
# One backward runs each of the model's nodes once, for both losses together. Calling the model
# again for the second loss is right too, and does the model's work twice.
