# ---
# jupyter:
#   chapter:
#     description: What changes on a GPU for "Trying to backward through the graph a second time"
#       and its fixes, from "can't optimize a non-leaf Tensor" to CUDA out of memory and mixed
#       precision.
#     minutes: 25
#     rule: The error and its causes are the same on a GPU. Move a tensor and change its type
#       first, and call `requires_grad_()` last.
#     objectives:
#     - Make a leaf that is still a leaf on a GPU.
#     - Explain why `empty_cache()` cannot free the memory of a retained graph.
#     - Keep the gradient of cut and resume accurate in mixed precision.
#     misconceptions:
#     - belief: Moving a tensor with `.to(device)` changes only its place.
#       truth: A move makes a new tensor, whose graph leads back to the old one.
#     - belief: Calling `empty_cache()` frees the saved tensors.
#       truth: It gives back only memory that no tensor uses.
#     - belief: A fix that is right in float32 is right in bfloat16.
#       truth: A long sum of gradients in bfloat16 loses its small terms.
# ---

# %% [markdown]
# # The same code on a GPU
#
# "Trying to backward through the graph a second time" has the same causes on a GPU as on a CPU, and
# [the same fixes](../book/index.md#which-of-these-is-your-loop), except that
# [cuDNN's RNNs have no double backward](#the-error-is-the-same). Three more things can surprise you
# when you apply a fix there:
#
# - `.grad` is `None`, or you get "can't optimize a non-leaf Tensor". See
#   [A tensor that is moved is not a leaf](#a-tensor-that-is-moved-is-not-a-leaf).
# - Memory runs out after you add `retain_graph=True`. See [CUDA out of memory](#cuda-out-of-memory).
# - Gradients become inaccurate under `autocast`, which computes with 16-bit numbers. See
#   [Cut and resume in mixed precision](#cut-and-resume-in-mixed-precision).
#
# You do not need a GPU for this page, because a CPU can show the cause of all three. Numbers that
# are marked **Measured separately** are not output of this notebook. They come from separate
# scripts, with loops like the book's and random weights, on an NVIDIA H200 GPU with torch 2.11.

# %% tags=["setup"]
import sys
import time
import traceback
import weakref

import torch
import torch.nn.functional as F
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()
on_gpu = device.type == "cuda"

# %% [markdown]
# ## The error is the same
#
# On this page, `device` is a CUDA GPU if there is one, and otherwise the CPU. On both, the first
# backward frees the [saved tensors](../book/glossary.md#saved-tensor), and the second one fails.


# %%
def two_backward_calls():
    layer = nn.Linear(4, 4).to(device)
    hidden = layer(torch.randn(2, 4).to(device)).tanh()
    hidden.sum().backward()
    hidden.mean().backward()


# %% tags=["folded", "shows-same-error-on-either-device"]
# Run it
print("This run is on:", torch.cuda.get_device_name() if on_gpu else device)
with bt.expect_error("second time"):
    two_backward_calls()

# %% [markdown]
# **Measured separately, on an H200 GPU.** Broken loops like those of chapters 3 to 7 raised the same
# error as on a CPU. One fix has a limit there. `create_graph=True` needs a *double backward*, which is
# a backward through a gradient, and the RNNs of NVIDIA's cuDNN library have none. `nn.GRU` refused
# it. `nn.LSTM` and `nn.RNN` use cuDNN too. For a gradient penalty through such a layer, write a loop
# over a cell, such as `nn.GRUCell`.
#
# ## A tensor that is moved is not a leaf
#
# **Move the tensor first, and call `requires_grad_()` last.** Backward fills in `.grad` only for a
# [leaf](../book/glossary.md#leaf), which is a tensor with no graph behind it. If you move a leaf to
# a GPU, you get a copy, and the copy has a graph that leads back to the original.
#
# On a CPU, `.to(device)` has nothing to move, and it returns the same tensor. So this bug appears
# only when you change to a GPU. Here we pass `copy=True`, so that a CPU makes a copy too.


# %%
def train_prompt(target):
    prompt = torch.zeros(3, requires_grad=True).to(device, copy=True)
    optimizer = torch.optim.SGD([prompt], lr=0.1)
    (prompt - target).square().sum().backward()
    optimizer.step()
    return prompt


# %% tags=["folded"]
# Run it
target = torch.tensor([1.0, 2.0, 3.0]).to(device)
with bt.expect_error("non-leaf"):
    train_prompt(target)

# %% tags=["check", "shows-a-moved-tensor-is-no-leaf"]
# Check that only a real copy is not a leaf
original = torch.zeros(3, requires_grad=True)
moved = original.to(device, copy=True)
assert original.to("cpu") is original
assert not moved.is_leaf

# %% tags=["check", "shows-the-gradient-lands-on-the-original"]
# Check where the gradient goes
import warnings

moved.sum().backward()
assert original.grad.tolist() == [1, 1, 1]
with warnings.catch_warnings(action="ignore"):
    assert moved.grad is None
with bt.expect_error("non-leaf"):
    torch.optim.SGD([moved], lr=0.1)

# %% [markdown]
# `prompt` is the copy, so the optimizer refuses it. Without an optimizer you get no error here, but
# `prompt.grad` stays `None`: the gradient goes to the original on the CPU. Move the tensor before you
# call `requires_grad_()`:
#
# ```diff move-first
# -    prompt = torch.zeros(3, requires_grad=True).to(device, copy=True)
# +    prompt = torch.zeros(3).to(device).requires_grad_()
# ```

# %% tags=["check", "shows-moving-first-makes-a-leaf"]
# Check the fix against the gradient and the step by hand
prompt = lessons.patched(train_prompt, "{{move-first}}")(target)
assert torch.allclose(prompt.grad, -2 * target)
assert torch.allclose(prompt.detach(), 0.2 * target)

# %% [markdown]
# Inside a module, the same mistake gives no error. A moved `nn.Parameter` is a plain tensor, so it
# is missing from `module.parameters()`, and it never trains.

# %%
module = nn.Module()
module.wrong = nn.Parameter(torch.zeros(3)).to(device, copy=True)
module.right = nn.Parameter(torch.zeros(3).to(device))

print("Parameters:", [name for name, _ in module.named_parameters()])

# %% [markdown]
# Moving a whole module with `module.to(device)` is safe. Its parameters stay leaves.

# %% tags=["check", "shows-a-moved-parameter-is-not-registered"]
# Check which tensors are parameters
assert [name for name, _ in module.named_parameters()] == ["right"]
(module.to(device).right * target).sum().backward()
assert module.right.is_leaf and torch.equal(module.right.grad, target)

# %% [markdown]
# ## CUDA out of memory
#
# **If you ran out of memory after you added `retain_graph=True`, remove it and
# [fix the loop](../book/index.md#which-of-these-is-your-loop).** Retaining keeps the
# [saved tensors](../book/glossary.md#saved-tensor) of one iteration while the next iteration makes
# its own, and a GPU often has no room for both.
#
# Many people try `torch.cuda.empty_cache()` first. Below, `tanh` saves its large result, `hidden`.
# Our helper `show` prints whether that memory is still in use. It looks through a weak reference
# (`weakref`), which does not keep the memory alive.


# %% tags=["folded"]
# Define `show`, which prints whether the memory is in use
def show(moment, memory):
    line = f"after {moment + ':':19}{'freed' if memory() is None else 'in use':7}"
    if on_gpu:
        line += f"{torch.cuda.memory_allocated() / 2**20:5.0f} MiB allocated"
        line += f"{torch.cuda.memory_reserved() / 2**20:5.0f} MiB reserved"
    print(line)
    in_use[moment] = memory() is not None


in_use = {}


# %%
def try_to_free():
    scale = torch.ones(1, device=device, requires_grad=True)
    hidden = scale.expand(2**23).tanh()
    memory = weakref.ref(hidden.untyped_storage())
    loss = hidden.sum()
    loss.backward(retain_graph=True)

    del hidden
    show("del hidden", memory)
    torch.cuda.empty_cache()
    show("empty_cache()", memory)
    del loss
    show("del loss", memory)


# %%
lessons.predict(
    "After which of these lines is the memory of `hidden` free?",
    {
        "`del hidden`": "That removes your name for the tensor. The graph still holds it.",
        "`torch.cuda.empty_cache()`": "That gives back only unused memory, and this is in use.",
        "`del loss`": "`loss` was the last tensor that led to the graph. The graph "
        "goes away with it, and so do the saved tensors.",
    },
    answer="`del loss`",
)

# %% tags=["folded"]
# Run it
try_to_free()

# %% tags=["check", "shows-only-backward-frees-a-saved-tensor"]
# Check when the memory is freed, and that a plain backward frees it at once
assert list(in_use.values()) == [True, True, False]
lessons.patched(try_to_free, "-loss.backward(retain_graph=True)\n+loss.backward()")()
assert not any(in_use.values())

# %% [markdown]
# The memory stays in use for as long as `loss` leads to the retained graph. Without
# `retain_graph=True`, backward frees the saved tensor, and `del hidden` is enough.
#
# `empty_cache()` has another job. PyTorch keeps the GPU memory of deleted tensors in a cache, to
# use it again, and `empty_cache()` gives back only that. So there are two numbers:
#
# | Function in `torch.cuda` | What it counts |
# |---|---|
# | `memory_allocated()` | The memory that tensors use, including saved tensors |
# | `memory_reserved()` | That memory, and the cache. `nvidia-smi` also counts the cache |
#
# To find out whether a graph holds memory, read the *allocated* number.
#
# **Measured separately, on an H200 GPU.** We ran a loop that
# [optimizes an input](07-error-or-out-of-memory.ipynb#the-short-answer) of a UNet with 859
# million parameters, in float16. With a limit of 15 GiB, the first version in this table ran out of
# memory in its second iteration. The table shows the peaks without that limit.
#
# | Version | Peak memory on the H200 |
# |---|---|
# | `retain_graph=True` | 11.3 GiB in the first iteration, then 18.3 GiB |
# | The repaired loop | 11.9 GiB |
# | The repaired loop, with the models frozen | 7.9 GiB |
#
# ## Cut and resume in mixed precision
#
# **Under `torch.autocast`, make the leaf of cut and resume a float32 tensor.**
# [Cut and resume](06-expensive-encoder.ipynb#the-short-answer) is the fix for one expensive encoding
# that many losses use. Their gradients add up in the `.grad` of a detached
# [leaf](../book/glossary.md#leaf). Then one backward sends the sum through the encoder.
#
# On a GPU, people often train with `autocast`, which computes layers in a 16-bit type such as
# bfloat16. The encoding then has that type, and so do the leaf and its `.grad`.


# %%
def cut_and_resume(encoder, head, context, queries):
    autocast = torch.autocast(context.device.type, dtype=torch.bfloat16)
    with autocast:
        encoding = encoder(context)
    leaf = encoding.detach().requires_grad_()
    for query in queries:
        with autocast:
            loss = (head(leaf * query).float() - 1).square().mean()
        loss.backward()
    encoding.backward(leaf.grad)


# %% [markdown]
# A bfloat16 number has only two or three correct digits. When a sum has grown large, a small term no
# longer changes it:

# %%
total = torch.tensor(256.0, dtype=torch.bfloat16)
print("256 + 1 =", (total + 1).item())

# %% tags=["check", "shows-bfloat16-drops-small-terms"]
# Check that the 1 is lost on this device too
assert total.to(device) + 1 == total.to(device)

# %% [markdown]
# The same happens to the sum in `leaf.grad`, with no error message. Add `.float()` before
# `requires_grad_()`:
#
# ```diff float32-leaf
# -    leaf = encoding.detach().requires_grad_()
# +    leaf = encoding.detach().float().requires_grad_()
# ```

# %% tags=["folded"]
# Compare both versions with one backward in float32
where = device if on_gpu else torch.device("cpu")  # autocast differs by backend


def in_float32(encoder, head, context, queries):
    (head(encoder(context) * queries) - 1).square().mean((1, 2)).sum().backward()


def encoder_gradient(loop, count):
    torch.manual_seed(0)
    encoder, head = nn.Linear(8, 8).to(where), nn.Linear(8, 1).to(where)
    loop(encoder, head, torch.randn(16, 8).to(where), torch.rand(count, 16, 8).to(where))
    return encoder.weight.grad


def percent_off(loop, count):
    wanted = encoder_gradient(in_float32, count)
    return 100 * ((encoder_gradient(loop, count) - wanted).norm() / wanted.norm()).item()


counts = [10, 30, 100, 300, 1000]
loops = {
    "bfloat16 leaf": cut_and_resume,
    "float32 leaf": lessons.patched(cut_and_resume, "{{float32-leaf}}"),
}
errors = {name: [percent_off(loop, count) for count in counts] for name, loop in loops.items()}

with lessons.plot("The error grows with a bfloat16 leaf, and not with a float32 leaf") as axes:
    for name in loops:
        axes.plot(counts, errors[name], marker="o", label=name)
    axes.set(xscale="log", xlabel="number of queries", ylabel="error in the gradient (%)")
    axes.set_xticks(counts, map(str, counts))
    axes.legend()

# %% tags=["check", "shows-a-bfloat16-leaf-loses-the-gradient"]
# Check the errors of both versions
assert errors["bfloat16 leaf"][0] < 2 and errors["bfloat16 leaf"][-1] > 20
assert max(errors["float32 leaf"]) < 2

# %% [markdown]
# The picture shows how far the encoder's gradient is from the one that float32 gives. Each query adds
# one term to the sum. With a few queries, both leaves give an accurate gradient, so a short test does
# not find the problem. With many queries, only the float32 leaf does.
#
# **Measured separately, on an H200 GPU.** After 1,000 backward calls, the gradient was 45% off with a bfloat16
# leaf, and 0.2% off with a float32 leaf.
#
# ## How much time the fixes save
#
# Sometimes `retain_graph=True` gives the right gradients, and only wastes time. The book's small
# models can hide how much, because they cannot keep a GPU busy.
#
# **Measured separately, on an H200 GPU.** These times are for BERT-base, with batches of 32
# sequences of 128 tokens. The first two rows are one iteration with
# [a generator and a discriminator](05-generator-discriminator.ipynb#the-short-answer). The others
# are 100 steps of a small head on [one expensive encoding](06-expensive-encoder.ipynb#the-short-answer).
#
# | Case | Version | Time on the H200 |
# |---|---|---|
# | Generator and discriminator | `retain_graph=True` | 193 ms |
# | Generator and discriminator | `detach()` or `inputs=` | 118 ms |
# | Expensive encoding | Compute the encoding again | 5.7 s |
# | Expensive encoding | `retain_graph=True` | 3.8 s |
# | Expensive encoding | Cut and resume | 0.23 s |
#
# To measure your own loop, see [Timing code on a GPU](#timing-code-on-a-gpu).
#
# ## Has this book run on a GPU?
#
# The output below gives the answer. If the book's tests are run on a GPU, they leave a record of what
# passed and what failed. With no record, the notebooks have been tested only on a CPU. The H200 numbers
# on this page are not part of such a record, because they come from separate scripts.

# %% tags=["folded"]
# Show the record
lessons.gpu_record()

# %% [markdown]
# To check for yourself, download a chapter and run it on a machine with CUDA. It is written to choose
# the GPU by itself, and it stops with an error if one of its checks fails. The page
# [Run the book](../book/running.md#on-a-gpu) has one notebook that runs all the chapters on your GPU,
# and gives you such a record.

# %% [markdown]
# ## Key points
#
# - The error, its causes and its fixes are the same on a GPU, but cuDNN's RNNs have no double backward.
# - A tensor that is moved is not a leaf. Move it first, and call `requires_grad_()` last.
# - `empty_cache()` cannot free the saved tensors of a retained graph.
# - In mixed precision, let gradients add up in a float32 leaf.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Which of these can you train?
#
# Your machine has a GPU, and `encoding` is the bfloat16 output of an encoder that trains. Which of
# these seven tensors are leaves, so that backward fills in their `.grad`? Answer with a set of
# letters, such as `{"a", "b"}`. You do not need a GPU to check your answer.
#
# ```python
# a = torch.zeros(3, requires_grad=True).to("cuda")
# b = torch.zeros(3).to("cuda").requires_grad_()
# c = nn.Parameter(torch.zeros(3)).to("cuda")
# d = nn.Parameter(torch.zeros(3).to("cuda"))
# e = encoding.detach().requires_grad_().float()
# f = encoding.float().detach().requires_grad_()
# g = encoding.float().requires_grad_()
# ```

# %% tags=["starter"]
answer = None

lessons.check("11-which-are-leaves", answer)

# %% [markdown] tags=["hint"]
# Read each line from left to right. A move or a change of type adds to the graph only if the tensor
# already requires a gradient at that moment.

# %% tags=["solution"]
answer = {"b", "d", "f"}

lessons.check("11-which-are-leaves", answer)

# %% [markdown] tags=["solution"]
# In `a`, `c` and `e`, you make a leaf, copy it, and keep the copy. In `g`, nothing is detached, so
# the tensor still has the encoder's graph. In the other three lines, the last operation makes the leaf.

# %% [markdown]
# ## Going further
#
# These topics are not about the error itself, but you may meet them when you train on a GPU.
#
# ### Memory stays full after an error
#
# An exception keeps the local variables of every function that it passed through, so that you can
# debug them. That includes tensors and their graphs. A notebook keeps the last exception that you
# did not catch, so the GPU can stay full after "out of memory". To free those tensors without a
# restart, run this:
#
# ```python clear-frames
# import sys
# import traceback
#
# traceback.clear_frames(sys.last_traceback)
# for frame, _ in traceback.walk_tb(sys.last_traceback):
#     frame.f_locals
# ```
#
# The loop seems to do nothing, but Python 3.11 and 3.12 need it. When the notebook prints an error,
# it reads `f_locals`, and that makes a copy of each function's variables. Reading it again empties
# the copy.
#
# Here a function makes a large tensor, and then runs out of memory. The output shows what happens
# to the memory of that tensor.


# %% tags=["folded"]
# Keep the error as a notebook does, and then clear it
def run_out_of_memory(references):
    hidden = torch.ones(2**23, device=device)
    references.append(weakref.ref(hidden.untyped_storage()))
    return torch.empty(2**50, dtype=torch.uint8, device=device)


references = []
try:
    run_out_of_memory(references)
except RuntimeError as error:
    message, sys.last_traceback = str(error), error.__traceback__
for frame, _ in traceback.walk_tb(sys.last_traceback):
    frame.f_locals  # A notebook reads this when it prints the error.

show("the error", references[0])
exec("{{clear-frames}}")
show("clear_frames", references[0])
del sys.last_traceback

# %% tags=["check", "shows-a-kept-exception-keeps-memory"]
# Check that the error kept the tensor
assert "memory" in message.lower()
assert in_use["the error"] and not in_use["clear_frames"]

# %% [markdown]
# An `except` block also keeps its exception until the block ends. So if you want to try again with
# a smaller batch, do that after the block.
#
# ### Autocast around the whole loop
#
# Only the forward pass and the loss belong inside `torch.autocast`. This loop has everything inside.


# %%
def train(model, inputs, targets):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    with torch.autocast(inputs.device.type, dtype=torch.bfloat16):
        for iteration in range(30):
            loss = F.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


# %%
lessons.predict(
    "What happens with one `autocast` block around the whole loop?",
    {
        "The loss never changes": "Autocast makes a 16-bit copy of each weight once, and uses "
        "it until the block ends. The optimizer changes the weights, but not the copies.",
        "The second backward fails": "Every iteration does go back through the same old copy. "
        "But copying saves no tensor, so nothing is missing.",
        "It trains as usual": "The optimizer does change the weights. But the next forward "
        "pass still uses 16-bit copies of the old ones.",
    },
    answer="The loss never changes",
)

# %% [markdown]
# Autocast makes a 16-bit copy of each weight, and keeps that copy until the block ends. So the
# forward pass never sees the optimizer's updates. Move the block inside the loop:
#
# ```diff autocast-the-forward-pass
# -    with torch.autocast(inputs.device.type, dtype=torch.bfloat16):
# -        for iteration in range(30):
# +    for iteration in range(30):
# +        with torch.autocast(inputs.device.type, dtype=torch.bfloat16):
#              loss = F.mse_loss(model(inputs), targets)
# -            optimizer.zero_grad()
# -            loss.backward()
# -            optimizer.step()
# -            losses.append(loss.item())
# +        optimizer.zero_grad()
# +        loss.backward()
# +        optimizer.step()
# +        losses.append(loss.item())
# ```

# %% tags=["folded"]
# Train with both versions
where = device if on_gpu else torch.device("cpu")  # autocast differs by backend


def setup():
    torch.manual_seed(0)
    model, inputs = nn.Linear(8, 1).to(where), torch.randn(64, 8).to(where)
    return model, inputs, inputs.sum(1, keepdim=True)


repaired = lessons.patched(train, "{{autocast-the-forward-pass}}")
stuck, learning = train(*setup()), repaired(*setup())

with lessons.plot("The loss falls only if autocast is around the forward pass alone") as axes:
    axes.plot(range(1, 31), stuck, label="around the whole loop")
    axes.plot(range(1, 31), learning, label="around the forward pass")
    axes.set(xlabel="iteration", ylabel="loss")
    axes.legend(title="autocast")

# %% [markdown]
# With `autocast` around the whole loop, the loss is a flat line, and there is no error to warn you.
# After the change, the model learns.

# %% tags=["check", "shows-autocast-round-the-loop-trains-nothing"]
# Check both curves, and the fix against gradient descent by hand in float32
assert max(stuck) - min(stuck) < 1e-3 * stuck[0]
assert learning[-1] < 0.1 * learning[0]

model, inputs, targets = setup()
weight, bias = model.weight.detach().clone(), model.bias.detach().clone()
for iteration in range(30):
    slope = 2 * (inputs @ weight.T + bias - targets) / len(inputs)
    weight, bias = weight - 0.1 * slope.T @ inputs, bias - 0.1 * slope.sum(0)
repaired(model, inputs, targets)
assert (model.weight - weight).norm() < 0.02 * weight.norm()

# %% [markdown]
# ### A float16 sum overflows
#
# The other 16-bit type, float16, cannot hold large numbers. Outside `autocast`, the sum of one grey
# image is already too large for it. Ask for the sum in float32.

# %%
image = torch.full((3, 224, 224), 0.5, dtype=torch.float16).to(device)

print("largest float16:", torch.finfo(torch.float16).max)
print("float16 sum:    ", image.sum().item())
print("float32 sum:    ", image.sum(dtype=torch.float32).item())

# %% tags=["check", "shows-a-float16-sum-overflows"]
# Check both sums
assert image.sum().isinf()
assert image.sum(dtype=torch.float32).item() == image.numel() / 2

# %% [markdown]
# ### Timing code on a GPU
#
# A line of Python only puts work in the GPU's queue, and does not wait for the result. So wait for
# the GPU before you read the clock. Also run the code once before you time it, because the first
# run is slower.


# %%
def clock():
    if device.type == "cuda":
        torch.cuda.synchronize()  # wait for the GPU
    return time.perf_counter()


def milliseconds(function):
    function()  # warm up
    start = clock()
    function()
    return 1000 * (clock() - start)


# %% [markdown]
# Here are the times of two fixes for
# [an expensive encoder](06-expensive-encoder.ipynb#the-short-answer), on the machine that ran this
# page. Times change from run to run. The number of backward passes through the encoder does not.

# %% tags=["folded"]
# Time two loops
encoder = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8))).to(device)
context = torch.randn(128, 128).to(device)
queries = torch.randn(20, 128, 128).to(device)
calls = []
encoder[0].weight.register_hook(lambda _: calls.append(1))


def retain():
    encoding = encoder(context)
    for query in queries:
        F.mse_loss(encoding, query).backward(retain_graph=True)


def cut():
    encoding = encoder(context)
    leaf = encoding.detach().requires_grad_()
    for query in queries:
        F.mse_loss(leaf, query).backward()
    encoding.backward(leaf.grad)


passes = {}
print(f"{'':17}{'time':>11}   passes")
for name, loop in {"retain_graph=True": retain, "cut and resume": cut}.items():
    elapsed = milliseconds(loop)
    calls.clear()
    loop()
    passes[name] = len(calls)
    print(f"{name:17}{elapsed:8.1f} ms{passes[name]:9}")

# %% tags=["check", "shows-counts-do-not-depend-on-the-clock"]
# Check the number of passes
assert passes == {"retain_graph=True": 20, "cut and resume": 1}

# %% [markdown]
# ### Why your numbers differ from a CPU's
#
# **Measured separately, on an H200 GPU.** If you compare a run on a GPU with a run on a CPU, expect
# small differences like these.
#
# | What you compare | On the H200 |
# |---|---|
# | Random numbers from one seed | They differ from the CPU's. The book makes its data on the CPU, and then moves it |
# | Two runs of a convolution or an embedding | The gradients differ by up to 4e-6 |
# | A float32 convolution and a float64 one | They differ by 5e-4, because the GPU uses the less precise TF32 format |
# | The [nodes](../book/glossary.md#node) of one `GRUCell` | There are 5, and a CPU has 16 |
# | A `GRUCell` loop with `retain_graph=True` | The in-place error comes in iteration 2, and on a CPU in iteration 3 |
# | Dropout after `torch.set_rng_state` | The mask does not repeat. With `torch.random.fork_rng` it does |
# | Allocated memory at the start | The first matrix product and the first backward each add 32 MiB. This is not a leak |
#
# The book's memory charts count [tensor memory](../book/glossary.md#tensor-memory). On the H200,
# that was equal to the allocated memory for an MLP and a transformer, and 20% lower for convolutions.
#
# ### Further reading
#
# - [CUDA semantics](https://docs.pytorch.org/docs/stable/notes/cuda.html) explains the memory cache,
#   the queue and TF32.
# - [Automatic mixed precision](https://docs.pytorch.org/docs/stable/amp.html) describes `autocast`.
# - [Frequently asked questions](https://docs.pytorch.org/docs/stable/notes/faq.html) has more causes
#   of "out of memory".
