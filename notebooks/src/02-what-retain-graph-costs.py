# ---
# jupyter:
#   chapter:
#     description: >-
#       Should you specify retain_graph=True? Four small examples in which it is right, wastes
#       memory, causes "modified by an inplace operation", and gives wrong gradients with no error.
#     minutes: 20
#     rule: >-
#       Use `retain_graph=True` only if you can point to the later backward that needs the same
#       nodes, and put it on the earlier call.
#     objectives:
#     - Put `retain_graph=True` on the call that needs it.
#     - Find out whether it was the right fix, by comparing gradients with a reference.
#     - Say how `retain_graph` differs from `create_graph` and `retain_grad`.
#     misconceptions:
#     - belief: "`retain_graph=True` belongs on the call that fails."
#       truth: It belongs on the earlier call, which frees the saved tensors.
#     - belief: The loop is right once the error is gone.
#       truth: The gradients can now be wrong.
#     - belief: A retained graph follows the weights.
#       truth: It describes only the forward pass that built it.
# ---

# %% [markdown]
# # What retain_graph costs
#
# The message "Trying to backward through the graph a second time" tells you to specify
# `retain_graph=True`. That does one thing: it stops one backward call from freeing its
# [saved tensors](../book/glossary.md#saved-tensor). It is the right fix when you really need two
# backward calls through one forward pass, and then it belongs on the *earlier* call. If you use it
# for any other reason, it wastes time and memory, causes another error, or gives you wrong
# gradients with no warning.
#
# This chapter has one small example of each outcome. If you only want to repair your code, go to
# [Which of these is your loop?](../book/index.md#which-of-these-is-your-loop)

# %% [markdown]
# ## Four outcomes of retain_graph=True
#
# | Your situation | The outcome |
# |---|---|
# | You need two separate gradients from one forward pass | It is right |
# | One backward call could do the work of several | It wastes time and memory |
# | An optimizer step comes between the two calls | You get an in-place error |
# | An old loss is part of the new loss by mistake | The gradients are wrong |

# %% tags=["setup"]
import torch
import torch.nn.functional as F
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# In three of these four cases the code runs with no error, so running it does not tell you which
# case you have. You need a [reference](../book/glossary.md#reference): a version that is clearly
# right, even if it is slow. A fix is right if it gives the same gradients. Every example below is
# tested in this way, on a small network with random data.


# %% tags=["folded"]
# The model and the data
def setup(depth=1, count=3):
    layers = []
    for _ in range(depth):
        layers += [nn.Linear(8, 8), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Linear(8, 8)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.randn(count, 512, 8).to(device)
    batches = [(inputs, inputs.sin()) for inputs in data]
    return {"model": model, "optimizer": optimizer, "batches": batches}


# %% [markdown]
# ## When retain_graph=True is right
#
# You have a main loss, and a penalty on large outputs. You want to clip the penalty's gradient, which
# means to limit its size. The main loss's gradient must stay as it is. Adding the two losses cannot
# do that, so you need two backward calls.


# %%
def clip_the_penalty(model, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        outputs = model(inputs)
        penalty = outputs.square().mean()
        penalty.backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        loss = F.mse_loss(outputs, targets)
        loss.backward()
        optimizer.step()


# %% [markdown]
# Both losses come from `outputs`, so the second call fails:

# %% tags=["folded"]
# Run the loop
with bt.expect_error("second time"):
    clip_the_penalty(**setup())

# %%
lessons.predict(
    "`loss.backward()` raises the error. Which call needs `retain_graph=True`?",
    {
        "`penalty.backward()`": "This call frees the saved tensors, so it is the one "
        "that you must tell to keep them.",
        "`loss.backward()`": "By then the saved tensors are freed, and nothing can bring them back.",
        "Both": "That runs, but no later call needs this graph. The second call has no "
        "reason to keep anything.",
    },
    answer="`penalty.backward()`",
)

# %% [markdown]
# The figure below is a [fix lab](../book/glossary.md#lab). It runs several versions of the loop,
# and compares their gradients with the reference's. Here the reference calls the model again for
# the second loss. Choose a version to see its code and its [graph](../book/glossary.md#graph). The
# last column counts the [nodes](../book/glossary.md#node) that backward ran. A node is PyTorch's
# record of one operation.

# %% tags=["folded"]
# Try retain_graph=True on each call
on_the_first = lessons.patched(clip_the_penalty, "{{retain-on-the-first}}")
on_the_second = lessons.patched(
    clip_the_penalty, "-loss.backward()\n+loss.backward(retain_graph=True)"
)
two_forwards = lessons.patched(
    clip_the_penalty, "+outputs = model(inputs)\n loss = F.mse_loss(outputs, targets)"
)
lab = bt.compare(
    {
        "no change": clip_the_penalty,
        "two forward passes": two_forwards,
        "retain on the second call": on_the_second,
        "retain on the first call": on_the_first,
    },
    setup=setup,
    reference="two forward passes",
)
lab

# %% tags=["check", "shows-retain-is-right-on-the-earlier-call"]
# Check that only retaining on the first call works
assert "second time" in lab["retain on the second call"].error.message
assert lab["retain on the first call"].verdict == "same"
assert lab["retain on the first call"].waste is None

# %% [markdown]
# **`retain_graph=True` belongs on the earlier call**, and not on the one in the traceback:
#
# ```diff retain-on-the-first
#      penalty = outputs.square().mean()
# -    penalty.backward()
# +    penalty.backward(retain_graph=True)
# ```
#
# Leave the last call as it is, so that it frees the model's saved tensors. `retain_graph=True` is
# also right when you want
# [a separate gradient for each output](09-when-twice-is-right.ipynb#jacobian-rows) of a model.
#
# ## When it wastes time and memory
#
# Now a deeper model has one loss for each of its eight outputs. You only want their total gradient.
# But you call backward on each loss, and add `retain_graph=True` to stop the error.


# %%
def retain_each(model, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        losses = (model(inputs) - targets).square().mean(dim=0)
        for loss in losses:
            loss.backward(retain_graph=True)
        optimizer.step()


# %% [markdown]
# One backward on the sum of the losses gives the same gradients:
#
# ```diff add-the-losses
# -    for loss in losses:
# -        loss.backward(retain_graph=True)
# +    losses.sum().backward()
# ```


# %% tags=["folded"]
# Measure the work and the memory of both versions
def deep_setup():
    return setup(depth=16, count=6)


add_first = lessons.patched(retain_each, "{{add-the-losses}}")
versions = {"add the losses": add_first, "retain each loss": retain_each}
lab = bt.compare(versions, setup=deep_setup, reference="add the losses")
peaks = {
    name: lessons.explore_memory({name: versions[name]}, setup=deep_setup, every=calls).peaks[name]
    for name, calls in zip(versions, (1, 8))
}

with lessons.plot(
    "Retaining runs many times more nodes. Its memory rises in the second iteration, and stays there.",
    panels=2,
) as (work, memory):
    for name in versions:
        work.bar_label(work.bar(name, lab[name].nodes_run), fmt="{:,.0f}")
        memory.plot(range(1, 7), [each / 1024 for each in peaks[name]], label=name)
    work.set(title="Work", ylabel="nodes that backward ran")
    work.margins(y=0.15)
    memory.set(title="Memory", xlabel="iteration", ylabel="peak tensor memory (KiB)")
    memory.set(xticks=range(1, 7), ylim=(0, 1.1 * memory.get_ylim()[1]))
    memory.legend(loc="lower right")

# %% tags=["check", "shows-retain-wastes-work-and-memory"]
# Check the gradients, the work and the memory
retained, added = lab["retain each loss"], lab["add the losses"]
assert retained.verdict == "same"
assert retained.nodes_run > 7 * added.nodes_run
assert retained.peak_bytes > 1.3 * added.peak_bytes
first, second, *later = peaks["retain each loss"]
assert second > 1.3 * first and max(later) < 1.05 * second

# %% [markdown]
# Both versions are right, but the plots show that `retain_graph=True` costs more in two ways.
#
# - **Work.** Each of the eight calls goes back through all the [nodes](../book/glossary.md#node) of
#   the model.
# - **Memory.** No call frees the saved tensors. They stay for as long as a variable leads to them.
#   While the next forward pass runs, `losses` and `loss` still lead to the old graph. So from the
#   second iteration on, you hold the saved tensors of two graphs.
#
# The memory does not keep growing here, because the old graph is deleted when those variables get
# new values. But two graphs can be enough to
# [run out of memory](07-error-or-out-of-memory.ipynb#the-short-answer).
#
# ## The in-place error
#
# If `retain_graph=True` gives you "modified by an inplace operation", look for an optimizer
# [step](../book/glossary.md#step) between your two backward calls. This loop has two losses from one
# forward pass, and takes a step after each of them.


# %%
def step_after_each(model, optimizer, batches):
    for inputs, targets in batches:
        outputs = model(inputs)
        optimizer.zero_grad()
        outputs.square().mean().backward(retain_graph=True)
        optimizer.step()
        optimizer.zero_grad()
        F.mse_loss(outputs, targets).backward()
        optimizer.step()


# %% tags=["folded", "shows-retain-across-a-step-raises-in-place-error"]
# Run the loop
with bt.expect_error("modified by an inplace operation"):
    step_after_each(**setup())

# %% [markdown]
# You have exchanged one error for another. An operation [in place](../book/glossary.md#in-place)
# overwrites the values of a tensor. You wrote no `+=` here, but **`optimizer.step()` changes the
# weights in place.**
#
# 1. In the forward pass, the last layer's node saves that layer's weight. It does not make a copy.
# 2. The step overwrites the weight.
# 3. The second backward would now mix the new weight with values that came from the old one. That
#    would give a wrong gradient, so PyTorch stops.
#
# PyTorch notices because each tensor has a [version](../book/glossary.md#version), which counts its
# changes in place. The message gives the weight's version now, and its version when it was saved.
#
# To get gradients for the new weights, run the forward pass again after the step. Then you no
# longer need `retain_graph=True`:
#
# ```diff forward-after-the-step
# -    outputs.square().mean().backward(retain_graph=True)
# +    outputs.square().mean().backward()
#      optimizer.step()
#      optimizer.zero_grad()
# +    outputs = model(inputs)
#      F.mse_loss(outputs, targets).backward()
# ```


# %% tags=["check", "shows-forward-after-the-step-is-right"]
# Check the fix, and that the changed tensor is the last layer's weight
def one_loss_at_a_time(model, optimizer, batches):
    for inputs, targets in batches:
        for goal in (torch.zeros_like(targets), targets):
            gradients = torch.autograd.grad(F.mse_loss(model(inputs), goal), model.parameters())
            for parameter, gradient in zip(model.parameters(), gradients):
                parameter.grad = gradient
            optimizer.step()


forward_again = lessons.patched(step_after_each, "{{forward-after-the-step}}")
checked = bt.compare(
    {"fix": forward_again, "plain": one_loss_at_a_time}, setup=setup, reference="plain"
)
assert checked["fix"].verdict == "same"

made = setup()
last_layer = made["model"][-1]
result = made["model"](made["batches"][0][0])
assert result.grad_fn._saved_mat2.data_ptr() == last_layer.weight.data_ptr()
result.sum().backward(retain_graph=True)
version = last_layer.weight._version
made["optimizer"].step()
assert last_layer.weight._version > version

# %% [markdown]
# Do not rely on this error to warn you. PyTorch raises it only when the changed tensor is one that
# a node has saved. [The last exercise](#repair-a-loop-that-retains-its-graph) changes a tensor that
# no node saved. That loop runs, and its gradients are wrong.
#
# If you get this message and you never wrote `retain_graph=True`, see
# [A saved tensor was changed in place](12-diagnose-your-code.ipynb#a-saved-tensor-was-changed-in-place).
#
# ## When it gives wrong gradients with no error
#
# You want to add up the gradients of three batches, and then take one step. You keep a running total
# of the loss, and you call backward on that total. The second batch raises the error, so you add
# `retain_graph=True`.


# %%
def retain_total(model, optimizer, batches):
    optimizer.zero_grad()
    total = 0
    for inputs, targets in batches:
        loss = F.mse_loss(model(inputs), targets)
        total = total + loss
        total.backward(retain_graph=True)
    optimizer.step()


# %%
lessons.predict(
    "This runs, on three batches. How often is the first batch's gradient added to `.grad`?",
    {
        "Once": "Backward does not skip a node that has run before, and "
        "`total` still leads to the first loss.",
        "Twice": "Count the totals. The first loss is also a part of the third one.",
        "Three times": "The first loss is a part of all three totals, and each call adds to `.grad`.",
    },
    answer="Three times",
)


# %% tags=["folded"]
# Measure how often each batch is counted
def times_counted(loop):
    """Write the loop's gradient as a weighted sum of the gradients of the batches."""
    torch.manual_seed(0)
    made = setup()
    model, flat = made["model"], nn.utils.parameters_to_vector
    losses = [F.mse_loss(model(inputs), targets) for inputs, targets in made["batches"]]
    each = torch.stack([flat(torch.autograd.grad(loss, model.parameters())) for loss in losses])
    loop(**made)
    found = flat([parameter.grad for parameter in model.parameters()])
    return (found.cpu().double() @ each.cpu().double().pinverse()).tolist()


each_loss_once = lessons.patched(retain_total, "{{backward-on-the-loss}}")
counts = {
    "backward on each loss": times_counted(each_loss_once),
    "backward on the retained total": times_counted(retain_total),
}
with lessons.plot(
    "With the retained total, the batches count 3, 2 and 1 times. They should each count once."
) as axes:
    for shift, hatch, (name, found) in zip((-0.2, 0.2), ("", "//"), counts.items()):
        axes.bar([batch + shift for batch in (1, 2, 3)], found, 0.4, label=name, hatch=hatch)
    axes.set(xlabel="batch", ylabel="times in the gradient", xticks=[1, 2, 3], yticks=range(4))
    axes.set_ylim(0, 4.2)
    axes.legend()

# %% [markdown]
# Each batch should count once. With `total.backward(retain_graph=True)` (the striped bars), the
# first batch counts three times and the second twice. The error was pointing at a real bug: `total`
# leads back to all the earlier losses. `retain_graph=True` removed the message, and left the bug.
#
# The fix is to call backward on each batch's own loss, and to keep the total as a plain number:
#
# ```diff backward-on-the-loss
# -    total = total + loss
# -    total.backward(retain_graph=True)
# +    total = total + loss.item()
# +    loss.backward()
# ```


# %% tags=["check", "shows-retain-gives-wrong-gradients-silently"]
# Check both versions against one backward on the sum of the losses
def weighted(*weights):
    def loop(model, optimizer, batches):
        losses = [F.mse_loss(model(inputs), targets) for inputs, targets in batches]
        sum(weight * loss for weight, loss in zip(weights, losses)).backward()
        optimizer.step()

    return loop


not_retained = lessons.patched(
    retain_total, "-total.backward(retain_graph=True)\n+total.backward()"
)
tried = {"fix": each_loss_once, "retained": retain_total, "not retained": not_retained}
checked = bt.compare(tried | {"sum": weighted(1, 1, 1)}, setup=setup, reference="sum")
assert checked["fix"].verdict == "same"
assert checked["retained"].verdict == "wrong"
assert "second time" in checked["not retained"].error.message

# %% tags=["check", "shows-retained-total-weights-batches-three-two-one"]
# Check that the batches count 3, 2 and 1 times
checked = bt.compare(
    {"retained": retain_total, "weighted": weighted(3, 2, 1)}, setup=setup, reference="weighted"
)
assert checked["retained"].verdict == "same"
assert [[round(each, 1) for each in found] for found in counts.values()] == [[1, 1, 1], [3, 2, 1]]

# %% [markdown]
# ## Key points
#
# - `retain_graph=True` stops one backward call from freeing its saved tensors. It belongs on the
#   earlier call.
# - Use it only if you can point to the later backward that needs the same nodes. If a step changes
#   the weights in between, run the forward pass again instead.
# - In other loops it wastes time and memory, causes the in-place error, or gives wrong gradients.
# - A loop is repaired when its gradients match a reference. It is not enough that it runs.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Which calls need retain_graph=True?
#
# `weight` is a vector that requires a gradient. All four backward calls must run. Which of them need
# `retain_graph=True`? Answer with the smallest set of their numbers, such as `{1, 2}`.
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
# Calls 1, 3 and 4 all run the `tanh` node. `retain_graph=True` works for one call only, so both 1
# and 3 need it. Call 2 has only `weight` in common with the others, and `weight` has no saved
# tensors.

# %% [markdown] tags=["exercise"]
# ### Which saved tensors are still held?
#
# After the last line, which of the operations `"exp"`, `"sin"` and `"cos"` still have their saved
# tensors? Answer with a set.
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
# The second call runs `cos` and `exp`, and frees their saved tensors. It never reaches `sin`. That
# node keeps its saved tensor until you delete `first`, or give it a new value.

# %% [markdown] tags=["exercise"]
# ### Repair a loop that retains its graph
#
# This loop learns a model, and a scale for the model's outputs. It raised the error, so someone added
# `retain_graph=True`. Now it runs, but its gradients are wrong. Repair it, so that each step uses the
# gradients for the current values of the model's parameters and of `log_scale`.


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
# Which tensor has a `grad_fn`, is made before the first backward, and is used again after it?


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
# `scale` kept its first value, while the optimizer went on changing `log_scale`. There was no
# in-place error, because `exp` saves its result, `scale`, and the optimizer changes only
# `log_scale`. Inside the loop, `scale` gets a new value and a new node in every iteration.


# %% tags=["check"]
# Check that the loop of the last exercise runs, and has the wrong gradients
def stale_scale(model, log_scale, optimizer, batches):
    scale = log_scale.exp()
    for inputs, targets in batches:
        optimizer.zero_grad()
        F.mse_loss(scale * model(inputs), targets).backward(retain_graph=True)
        optimizer.step()


assert lessons.check("02-stale-scale", stale_scale).reason.startswith("It runs, but the gradient")

# %% [markdown]
# ## Going further
#
# ### retain_graph, create_graph and retain_grad
#
# These three names look alike, and they do different jobs.
#
# | You write | It is for | Does it allow a second backward? |
# |---|---|---|
# | `retain_graph=True` | Keeping the saved tensors | Yes |
# | `create_graph=True` | Computing the gradient of a gradient | Yes, because it also retains the graph |
# | `hidden.retain_grad()` | Seeing the gradient of `hidden` | No, it has no effect on saved tensors |
#
# `create_graph=True` records a graph for the gradient itself. Do not use it only to stop the error.
# Use it when you need a second derivative, as here, or for a
# [gradient penalty](09-when-twice-is-right.ipynb#gradient-penalty):

# %%
weight = torch.tensor(3.0, device=device, requires_grad=True)
loss = weight**3

(slope,) = torch.autograd.grad(loss, weight, create_graph=True)
(curvature,) = torch.autograd.grad(slope, weight)

print("first derivative, 3 * weight**2:", slope.item())
print("second derivative, 6 * weight:  ", curvature.item())

# %% tags=["check", "shows-create-graph-differentiates-and-retains"]
# Check both derivatives, and that create_graph retained the graph
assert (round(slope.item(), 3), round(curvature.item(), 3)) == (27, 18)
(plain,) = torch.autograd.grad(loss, weight, retain_graph=True)
assert torch.allclose(plain, slope)
assert slope.requires_grad and not plain.requires_grad

# %% [markdown]
# Normally, backward fills `.grad` only for [leaves](../book/glossary.md#leaf), such as parameters.
# `retain_grad()` asks it to fill the `.grad` of one more tensor, which helps with debugging:

# %%
hidden = weight.tanh()
hidden.retain_grad()
loss = 3 * hidden
loss.backward()

print("hidden.grad:", hidden.grad.item())

# %% [markdown]
# That is all that it does. Backward has freed the saved tensors as usual, so a second call fails:

# %% tags=["folded"]
# Call backward a second time
with bt.expect_error("second time", brief=True) as caught:
    loss.backward()

# %% tags=["check", "shows-retain-grad-does-not-retain-the-graph"]
# Check that retain_grad keeps a gradient, and neither frees nor keeps saved tensors
assert hidden.grad.item() == 3
assert "second time" in caught.message

hidden = weight.tanh()
hidden.retain_grad()
hidden.backward(retain_graph=True)
assert torch.equal(hidden.grad_fn._saved_result, hidden)

# %% [markdown]
# ### Further reading
#
# - [`Tensor.backward`](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.backward.html)
#   describes `retain_graph` and `create_graph`.
# - [`Tensor.retain_grad`](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.retain_grad.html)
#   describes how to keep the gradient of a tensor that is not a leaf.
# - [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) explains how
#   PyTorch checks for changes in place.
#
# Each of the next five chapters repairs a real training loop. The first is
# [an RNN whose output is fed back](03-fed-back-output.ipynb#the-short-answer).
