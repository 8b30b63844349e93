# ---
# jupyter:
#   chapter:
#     description: What changes on a GPU for "Trying to backward through the graph a second time"
#       and its fixes, from CUDA out of memory to autocast and timing.
#     minutes: 25
#     rule: Move and cast first, then call `requires_grad_()`. Keep `autocast` round the forward
#       pass only.
#     objectives:
#     - Tell allocated memory from reserved memory.
#     - Get back the memory that an exception keeps.
#     - Make a leaf that is still a leaf on a GPU.
#     - Avoid three silent mistakes in half precision.
#     - Time a loop on a GPU.
#     misconceptions:
#     - Calling `empty_cache()` frees a graph. It returns only blocks that no tensor uses.
#     - Moving a tensor with `.to(device)` changes only its place. A real move makes a new tensor,
#       with a node that leads back to the old one.
#     - Code that runs under `autocast` without an error is training. With the optimizer step
#       inside, the forward pass keeps using the first weights.
# ---

# %% [markdown]
# # The same code on a GPU
#
# Autograd's rules do not depend on the device. Backward frees the same way, and the same fixes
# work. What changes is around them: how memory is counted, what `.to(device)` returns, how many
# bits a number has, and what a clock measures.
#
# Every cell here runs on a CPU or on a GPU, and a CPU can show most of these effects. Figures
# marked **Measured elsewhere** are not this notebook's output. They come from stand-alone versions
# of the book's loops, with random weights, on an NVIDIA H200 with torch 2.11.

# %% tags=["setup"]
import time
import traceback
import weakref
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## What is the same
#
# `bt.device()` is CUDA if there is one, and otherwise the CPU. On either, a second backward through
# `tanh` finds its saved result freed.

# %% tags=["shows-same-error-on-either-device"]
on_gpu = device.type == "cuda"
print("This run is on:", torch.cuda.get_device_name() if on_gpu else device)

torch.manual_seed(0)
layer = nn.Linear(4, 4).to(device)
hidden = torch.tanh(layer(torch.randn(2, 4).to(device)))
hidden.sum().backward()

with bt.expect_error("second time"):
    hidden.mean().backward()

# %% [markdown]
# **Measured elsewhere.** The broken loops of all five forum questions raised the same error on the
# H200 as on a CPU. The gradients of the [generator's fixes](05-generator-discriminator.ipynb) by
# `detach()` and by `inputs=`, and of [cut and resume](06-expensive-encoder.ipynb), held there too.
# These details did differ:
#
# | Detail | On the H200 | So |
# |---|---|---|
# | Nodes of one `GRUCell` | 5, not 16 | Do not rely on node names |
# | In-place error of a retained `GRUCell` loop | Iteration 2, not 3 | Match the message only |
# | One seed | Other numbers | Make data on the CPU, then move it |
# | Reruns of a convolution or an embedding | Gradients up to 4e-6 apart | Use a tolerance |
# | float32 convolution against float64 | 5e-4 apart, with TF32 | Allow more on a GPU |
# | `torch.set_rng_state` | Does not replay dropout | Use `torch.random.fork_rng` |

# %% [markdown] tags=["slide"]
# ## Allocated and reserved memory
#
# Asking CUDA for memory is slow, so PyTorch keeps the blocks that tensors have finished with, and
# uses them again. That gives two numbers.
#
# | | Counts | Falls when |
# |---|---|---|
# | `memory_allocated()` | Blocks in use | A tensor's last reference goes |
# | `memory_reserved()` | Those, and the spare blocks | You call `empty_cache()` |
#
# `nvidia-smi` shows the reserved memory, and CUDA's own overhead on top. To find out whether a
# graph is holding memory, read the *allocated* number.

# %% [markdown] tags=["teacher"]
# Ask who has called `empty_cache()` to cure an out-of-memory error. Then ask which of the two
# numbers a retained graph counts towards. It counts towards both, and that call cannot touch it.

# %% [markdown]
# The next cell makes a graph that holds one large saved tensor, and tries three ways to get rid of
# it. A weak reference tells, on any device, whether that tensor's memory is still in use. On a GPU
# the cell prints the two counters as well.

# %%
lessons.predict(
    "A graph has saved `hidden`. Which of these first frees that tensor's memory?",
    {
        "`del hidden`": "That removes your name for it. The graph still refers to it.",
        "`torch.cuda.empty_cache()`": "That returns spare blocks only, and this one is in use.",
        "`loss.backward()`": "Backward frees the saved tensors, and with them the last "
        "reference. Deleting `loss` would also do it.",
    },
    answer="`loss.backward()`",
)


# %% tags=["shows-only-backward-frees-a-saved-tensor"]
def is_held(after):
    line = f"after {after:14}{'freed' if memory() is None else 'held':6}"
    if on_gpu:
        line += f"{torch.cuda.memory_allocated() / 2**20:5.0f} MiB allocated"
        line += f"{torch.cuda.memory_reserved() / 2**20:5.0f} MiB reserved"
    print(line)
    return memory() is not None


scale = torch.ones(1, device=device, requires_grad=True)
hidden = torch.tanh(scale.expand(2**23))
memory = weakref.ref(hidden.untyped_storage())
loss = hidden.sum()

del hidden
assert is_held(after="del hidden")
torch.cuda.empty_cache()  # does nothing without a GPU
assert is_held(after="empty_cache()")
loss.backward()
assert not is_held(after="backward()")

# %% [markdown]
# The book's charts count *tensor memory*: the bytes of the tensors that a loop makes. On a GPU,
# `lessons.explore_memory` reads the allocator too.
#
# **Measured elsewhere.** Tensor memory equalled the allocator's count for an MLP and a transformer.
# It was 20% lower for convolutions. The first matrix product and the first backward each allocated
# a workspace of 32 MiB, so warm up before you take a baseline, or that will look like a leak.
#
# ## Out of memory, and the exception that keeps it
#
# A full GPU raises `torch.OutOfMemoryError`, which is a kind of `RuntimeError`. A CPU's allocator
# raises too when it is refused, although the operating system may swap, or end the process, first.
#
# **Measured elsewhere.** The loop of
# [The error, or out of memory](07-error-or-out-of-memory.ipynb), with a UNet of 859 million
# parameters in float16, peaked at 11.3, 18.3 and 18.3 GiB in three iterations that retained the
# graph. Under a cap of 15 GiB it ran out of memory in iteration 2. The repaired loop ran in 11.9
# GiB, and in 7.9 GiB with the models frozen.
#
# After such an error the memory often seems stuck. To see why, ask for more than any machine has,
# in the middle of a forward pass.


# %% tags=["shows-a-kept-exception-keeps-memory"]
def too_big():
    global memory
    hidden = torch.tanh(scale.expand(2**23))
    memory = weakref.ref(hidden.untyped_storage())
    return torch.empty(2**50, dtype=torch.uint8, device=device)


try:
    too_big()
except RuntimeError as error:
    kept = error

assert "memory" in str(kept).lower()
assert is_held(after="the error")
traceback.clear_frames(kept.__traceback__)
assert not is_held(after="clear_frames")

# %% [markdown]
# The function has ended, but the exception refers to its traceback, the traceback to the function's
# frame, and the frame to `hidden`. Whoever keeps the exception keeps every local tensor, and every
# graph behind those.
#
# - An `except` block keeps it until the block ends. Retry with a smaller batch *after* the block.
# - A notebook keeps the last uncaught exception, for its debugger. Call
#   `traceback.clear_frames(sys.last_traceback)`, and delete any global names that hold a graph.
#
# **Measured elsewhere.** A kept exception held 448 MiB, and `clear_frames` gave it back. An
# uncaught one in a notebook kept its memory too.
#
# ## `.to(device)` and leaves
#
# This line makes a leaf on a CPU, and does not on a GPU:
#
# ```python
# prompt = torch.zeros(3, requires_grad=True).to(device)
# ```
#
# If a tensor is already on the device, `.to` returns that same tensor. Otherwise it makes a copy,
# and autograd records the copy as it records any operation. With `copy=True` you can see the second
# case on a CPU too.

# %% tags=["shows-a-moved-tensor-is-no-leaf"]
original = torch.zeros(3, requires_grad=True)
stayed = original.to("cpu")
moved = original.to(device, copy=True)

print("stayed: is_leaf =", stayed.is_leaf)
print("moved:  is_leaf =", moved.is_leaf)
assert stayed is original and not moved.is_leaf

# %% [markdown]
# Backward fills in `.grad` for leaves. The gradient passes through `moved`, and lands on the
# original, for which the one-line version has no name. `moved.grad` stays `None`, and an optimizer
# refuses it.

# %% tags=["shows-the-gradient-lands-on-the-original"]
moved.sum().backward()
print("original.grad =", original.grad.tolist())
assert original.grad.tolist() == [1, 1, 1]

with bt.expect_error("non-leaf"):
    torch.optim.SGD([moved], lr=0.1)

# %% [markdown]
# Inside a module the same mistake is silent. A moved `nn.Parameter` is a plain tensor, so the
# module does not register it, and no optimizer hears of it. Move first, and make the leaf last.
# Calling `.to` on a whole *module* is safe: it keeps its parameters as leaves.

# %% tags=["shows-a-moved-parameter-is-not-registered"]
module = nn.Module()
module.moved_last = nn.Parameter(torch.zeros(3)).to(device, copy=True)
module.moved_first = nn.Parameter(torch.zeros(3).to(device, copy=True))

registered = [name for name, _ in module.named_parameters()]
print("Parameters:", registered)
assert registered == ["moved_first"]

# %% [markdown]
# ## Half precision
#
# Under `torch.autocast`, matrix products run in a 16-bit type while the weights stay in float32. It
# is mostly used on GPUs, but it exists on a CPU, and so do these three mistakes. None of them
# raises.
#
# ### Cut and resume needs a float32 leaf
#
# [Cut and resume](06-expensive-encoder.ipynb) adds up many gradients in `leaf.grad`, which has the
# leaf's type. Under autocast to bfloat16, the encoding has that type, and so does a leaf made from
# it. That type has eight significant bits: once a sum is large enough, a small term no longer
# changes it.

# %% tags=["shows-bfloat16-drops-small-terms"]
total = torch.tensor(256.0, dtype=torch.bfloat16).to(device)
print("256 + 1 =", (total + 1).item())
assert total + 1 == total

# %% [markdown]
# Here is the encoder's gradient after an inner loop, for a leaf of each type. The reference is the
# same loop in float32 throughout. `steps` counts the inner iterations. The head's weights stay
# fixed, so that rounding is the only difference.

# %%
where = device if on_gpu else torch.device("cpu")  # autocast differs by backend


def autocast(enabled=True):
    return torch.autocast(where.type, dtype=torch.bfloat16, enabled=enabled)


def encoder_gradient(steps, leaf_type, half=True):
    torch.manual_seed(0)
    encoder, head = nn.Linear(8, 8).to(where), nn.Linear(8, 1).to(where)
    context = torch.randn(16, 8).to(where)
    with autocast(half):
        encoding = encoder(context)
    leaf = encoding.detach().to(leaf_type).requires_grad_()
    for query in torch.rand(steps, 16, 8).to(where):
        with autocast(half):
            loss = (head(leaf * query).float() - 1).square().mean()
        loss.backward()
    encoding.backward(leaf.grad)
    return encoder.weight.grad


# %% tags=["slide", "shows-a-bfloat16-leaf-loses-the-gradient"]
print("steps   bfloat16 leaf   float32 leaf")
for steps in (10, 100, 1000):
    reference = encoder_gradient(steps, torch.float32, half=False)
    narrow, wide = (
        (encoder_gradient(steps, leaf_type) - reference).norm() / reference.norm()
        for leaf_type in (torch.bfloat16, torch.float32)
    )
    print(f"{steps:5}{narrow:12.1%} off{wide:11.1%} off")

assert narrow > 0.2 and wide < 0.02

# %% [markdown] tags=["teacher"]
# The table is the error in the encoder's gradient. A short test passes with either leaf: ask why
# the error needs many steps to appear, and go back to 256 + 1.

# %% [markdown]
# A short test would pass with either leaf. In half precision, write the cut as
# `encoding.detach().float().requires_grad_()`. The cast comes before `requires_grad_()`, for the
# same reason as a move does.
#
# **Measured elsewhere.** Over 1,000 steps, a bfloat16 leaf's gradient was 45% off, and a float32
# leaf's 0.2%.
#
# ### Autocast goes round the forward pass only
#
# It is tempting to indent the whole training loop under one `with`.


# %%
def train(round_the_loop):
    torch.manual_seed(0)
    model = nn.Linear(8, 1).to(where)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs = torch.randn(64, 8).to(where)
    targets, losses = inputs.sum(1, keepdim=True), []
    with autocast() if round_the_loop else nullcontext():
        for _ in range(30):
            with nullcontext() if round_the_loop else autocast():
                loss = F.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses


# %%
lessons.predict(
    "What happens with one `autocast` block round the whole loop?",
    {
        "The loss never changes": "Autocast casts each weight once, and reuses that copy "
        "until the block ends. The steps change the float32 weights, and not the copies.",
        "The second backward raises": "Every iteration does reach the same old cast, but "
        "a cast saves no tensor, so there is nothing to find freed.",
        "It trains as usual": "The optimizer does step. But which weights does the next "
        "forward pass read?",
    },
    answer="The loss never changes",
)

# %% tags=["slide", "shows-autocast-round-the-loop-trains-nothing"]
stuck, learning = train(round_the_loop=True), train(round_the_loop=False)
print("autocast round     first loss   last loss")
print(f"the whole loop   {stuck[0]:12.3f}{stuck[-1]:12.3f}")
print(f"the forward pass {learning[0]:12.3f}{learning[-1]:12.3f}")

assert max(stuck) - min(stuck) < 1e-3 * stuck[0]
assert learning[-1] < 0.1 * learning[0]

# %% [markdown] tags=["teacher"]
# This is the book's usual bug without its error: a result from before the step is used after it.
# Ask what the carrier is. It is autocast's cached copy of the weight, which has no name in your
# code.

# %% [markdown]
# The cached copy of the weight is a carrier that you never named. Autocast drops its copies when
# the outermost block ends, so leave the block before each step.
#
# ### A float16 sum overflows
#
# The other 16-bit type, float16, has more precision than bfloat16, and far less range. Outside
# autocast, a sum of float16 values is float16 too, and one grey image is enough to overflow it. Ask
# for a float32 result.

# %% tags=["shows-a-float16-sum-overflows"]
image = torch.full((3, 224, 224), 0.5, dtype=torch.float16).to(device)
print("largest float16:", torch.finfo(torch.float16).max)
print("float16 sum:    ", image.sum().item())
print("float32 sum:    ", image.sum(dtype=torch.float32).item())

assert image.sum().isinf()
assert image.sum(dtype=torch.float32).item() == image.numel() / 2

# %% [markdown]
# ## Timing
#
# On a GPU, a line of Python only puts work in a queue, and returns. A clock that does not wait for
# the queue measures how fast you filled it. The first call also pays for set-up. So warm up, and
# synchronize before each reading of the clock. `bt.compare` synchronizes too.


# %%
def clock():
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(function):
    function()  # warm up
    start = clock()
    function()
    return 1000 * (clock() - start)


# %% [markdown]
# Here it times two fixes for [an expensive encoder](06-expensive-encoder.ipynb). Times change from
# run to run and from machine to machine. The count of backward passes through the encoder does not.

# %% tags=["shows-counts-do-not-depend-on-the-clock"]
encoder = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8))).to(device)
context = torch.randn(128, 128).to(device)
queries = torch.randn(20, 128, 128).to(device)
passes = []
encoder[0].weight.register_hook(lambda _: passes.append(1))


def retain():
    encoding = encoder(context)
    for query in queries:
        F.mse_loss(encoding, query).backward(retain_graph=True)


def cut_and_resume():
    encoding = encoder(context)
    leaf = encoding.detach().requires_grad_()
    for query in queries:
        F.mse_loss(leaf, query).backward()
    encoding.backward(leaf.grad)


print(f"{'':14}{'time':>11}   encoder backward passes")
for loop, expected in [(retain, 20), (cut_and_resume, 1)]:
    elapsed = milliseconds(loop)
    passes.clear()
    loop()
    print(f"{loop.__name__:14}{elapsed:8.1f} ms   {len(passes)}")
    assert len(passes) == expected

# %% [markdown]
# A toy model cannot keep a GPU busy, so it can hide most of a real gain.
#
# **Measured elsewhere.** On a small model, cut and resume was only twice as fast as retaining. With
# BERT-base as the encoder, 32 sequences of 128 tokens and 100 steps of the head, the gap was wider:
#
# | Version | Time on the H200 |
# |---|---|
# | Recompute the encoding | 5.7 s |
# | `retain_graph=True` | 3.8 s |
# | Cut and resume | 0.23 s |
#
# For [a generator and a discriminator](05-generator-discriminator.ipynb), with BERT-base and two
# batches of that size in float32, an iteration took 193 ms and 7.0 GiB with `retain_graph=True`.
# With `detach()` or `inputs=` it took 118 ms and 6.5 GiB.
#
# ## Has this book run on a GPU?
#
# The H200 figures above come from stand-alone loops, so they do not answer that. Nor does a run on
# a CPU, which skips every line that needs CUDA. The next cell shows the record of the notebooks'
# own run on a GPU, or says that there is none yet.

# %%
lessons.gpu_record()

# %% [markdown]
# To check for yourself, run any chapter on a machine with CUDA. It picks the GPU without a change,
# and its cells assert what they show.

# %% [markdown] tags=["slide"]
# ## Key points
#
# - The error, its causes and its fixes are the same on a GPU.
# - Watch allocated memory. `empty_cache()` cannot free what a graph holds.
# - A kept exception keeps its frames' tensors. `traceback.clear_frames` lets them go.
# - Move and cast first, then call `requires_grad_()`.
# - In half precision, add up in float32, and keep the optimizer's step outside `autocast`.
# - Warm up and synchronize before you read a clock.

# %% [markdown] tags=["teacher"]
# Ask which of these mistakes a test on a laptop would catch. The moved leaf is the one to dwell on:
# on a CPU, `.to(device)` does nothing, so the test passes.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Which of these can you train?
#
# On a machine with a GPU, `encoding` is an encoder's bfloat16 output. Which of these seven are
# leaves, so that backward fills in their `.grad`? Answer with a set of letters, such as
# `{"a", "b"}`. The check makes every move a real copy, so it gives a GPU's answer on a CPU too.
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
# Read each line from left to right. A move or a cast is recorded if its input requires a gradient
# at that moment.

# %% tags=["solution"]
answer = {"b", "d", "f"}

lessons.check("11-which-are-leaves", answer)

# %% [markdown] tags=["solution"]
# In `a`, `c` and `e` a leaf is made and then copied, and you keep the copy. In `g` nothing is
# detached: the tensor already requires a gradient, so `requires_grad_()` changes nothing. The other
# three make the leaf last.
