# ---
# jupyter:
#   chapter:
#     description: A loop that optimizes an input, such as text embeddings, raises "Trying to
#       backward through the graph a second time", and runs out of memory with retain_graph=True.
#       Here is the fix for both.
#     minutes: 30
#     rule: To optimize a tensor that a model computed, make it a leaf once with
#       `.detach().requires_grad_()`, and give it to an optimizer.
#     objectives:
#     - Optimize an input as a leaf, without `retain_graph=True`.
#     - Explain why `retain_graph=True` runs out of memory in the second iteration.
#     - Name the variables that keep a graph alive.
#     - Check that the gradient of a loss really reaches the input.
#     misconceptions:
#     - belief: With two backward calls in a loop, the first one must have freed the saved
#         tensors.
#       truth: It can be the second one, an iteration earlier.
#     - belief: Running out of memory with `retain_graph=True` means that there is a leak.
#       truth: Two graphs exist at the same time here, so the peak rises only once.
#     - belief: Deleting the loss releases a retained graph.
#       truth: Any tensor that leads to the graph keeps it alive.
#     - belief: A loss that is built from a gradient passes that gradient on.
#       truth: In a plain sum that gradient is a constant, and has no effect.
# ---

# %% [markdown]
# # Optimizing an input: the error, or out of memory

# %% [markdown]
# ## The short answer
#
# A model computes an input, such as text embeddings, *before* your loop, and the loop optimizes that input.
# You get "Trying to backward through the graph a second time". With `retain_graph=True`, you run
# out of memory instead.
#
# Make the input a [leaf](../book/glossary.md#leaf), a tensor with no graph behind it, and give it
# to an optimizer. Then use only PyTorch operations between the input and the loss, so that one
# backward is enough. Here, that means resizing and normalizing the image in PyTorch.
#
# ```diff the-fix
# -embeddings = encoder(prompt)
# +embeddings = encoder(prompt).detach().requires_grad_()
# +optimizer = torch.optim.SGD([embeddings], lr=RATE)
#  for _ in range(iterations):
# -    embeddings.retain_grad()
# +    optimizer.zero_grad()
#      image = generator(embeddings)
# -    pixels = processor(image)  # in NumPy
# +    pixels = (upsample(image) - MEAN) / STD
#      loss = F.mse_loss(pixels, goal)
#      loss.backward()
# -    target = pixels - RATE * pixels.grad
# -    loss2 = (target - upsample(image)).sum()
# -    loss2.backward()
# -    embeddings = embeddings - RATE * embeddings.grad
# +    optimizer.step()
# ```
#
# If your loop does not look like this one, see
# [which of these is your loop?](../book/index.md#which-of-these-is-your-loop)

# %% tags=["setup"]
import warnings
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## The loop
#
# This loop comes from a forum question. Its author, whom we call the asker, changes text embeddings to
# control what an image generator draws. Each iteration generates an image, passes it through an image
# processor, and computes a loss from the pixels that come out. A first backward gives the gradient of
# those pixels. A second loss, `loss2`, is meant to pass that gradient on to the embeddings.
#
# Our small version starts from the embeddings of a handwritten 0, and its `goal` is a picture of a
# 3. The generator is frozen, so its weights do not train. It draws 8 by 8 pixels. As in the question,
# `upsample` makes an image 3.5 times larger. The `processor` does the same in NumPy, and then
# normalizes the pixels with `MEAN` and `STD`. `RATE` is the learning rate.

# %% tags=["folded"]
# The encoder, the generator, the processor and the goal
RATE = 10.0
MEAN, STD = 0.3, 0.4
upsample = nn.Upsample(scale_factor=3.5, mode="nearest")

# A digit's embeddings are its first 32 principal components, so nothing needs training.
DIGITS = torch.tensor(load_digits().data, dtype=torch.float32) / 16
LOGITS = torch.logit(DIGITS, eps=0.03)
AVERAGE = LOGITS.mean(0)
COMPONENTS = torch.linalg.svd(LOGITS - AVERAGE, full_matrices=False).Vh[:32].T


def processor(image):
    """Resize and normalize outside PyTorch, as many image processors do."""
    nearest = np.arange(28) * 8 // 28
    large = image.detach().cpu().numpy().take(nearest, axis=2).take(nearest, axis=3)
    return torch.from_numpy((large - MEAN) / STD).to(image.device).requires_grad_()


def setup(iterations=2, start=0, end=3):
    encoder = nn.Embedding.from_pretrained((LOGITS[:30] - AVERAGE) @ COMPONENTS, freeze=False)
    generator = nn.Sequential(nn.Linear(32, 64), nn.Sigmoid(), nn.Unflatten(1, (1, 8, 8)))
    generator[0].load_state_dict({"weight": COMPONENTS, "bias": AVERAGE})
    return {
        "encoder": encoder.to(device),
        "generator": generator.requires_grad_(False).to(device),
        "prompt": torch.tensor([start]).to(device),
        "goal": processor(DIGITS[end].view(1, 1, 8, 8)).detach().to(device),
        "iterations": iterations,
    }


# %% [markdown]
# The question does not show all of its code, so we inferred two things from
# [what the asker reports](#which-backward-call-must-retain-the-graph). First, the embeddings come from
# an encoder that runs once, and [`retain_grad()`](../book/glossary.md#retain) gives them a `.grad`.
# Second, the processor [cuts](../book/glossary.md#cut) the graph, so `pixels` is a new leaf.


# %%
def broken(encoder, generator, prompt, goal, iterations):
    embeddings = encoder(prompt)
    for _ in range(iterations):
        embeddings.retain_grad()
        image = generator(embeddings)
        pixels = processor(image)  # in NumPy
        loss = F.mse_loss(pixels, goal)
        loss.backward()
        target = pixels - RATE * pixels.grad
        loss2 = (target - upsample(image)).sum()
        loss2.backward()
        embeddings = embeddings - RATE * embeddings.grad


# %%
lessons.predict(
    "Which backward call raises the error?",
    {
        "`loss2.backward()`, in iteration 1": (
            "That would happen if `loss.backward()` had run through the generator. "
            "But it stops at `pixels`, which is a leaf."
        ),
        "`loss.backward()`, in iteration 2": (
            "Its graph goes back only to `pixels`, so all of it is new in each iteration."
        ),
        "`loss2.backward()`, in iteration 2": (
            "It follows `embeddings` back into the encoder. "
            "The same line already ran through the encoder in iteration 1."
        ),
    },
    answer="`loss2.backward()`, in iteration 2",
)

# %% tags=["folded", "shows-guidance-loop-fails"]
# Run the loop
with bt.expect_error("second time"):
    broken(**setup())

# %% [markdown]
# ## The graph
#
# PyTorch records each operation as a [node](../book/glossary.md#node) in a
# [graph](../book/glossary.md#graph). Some nodes keep
# [saved tensors](../book/glossary.md#saved-tensor), which they need to compute a gradient. Backward
# frees the saved tensors of every node that it runs. Here is the graph of `loss2`. The node named
# `EmbeddingBackward0` is the encoder.

# %% tags=["folded"]
# Draw the graph before backward, after it, and at the error
lessons.three_states(broken, setup=setup)

# %% [markdown]
# The generator's nodes are new in each iteration, but the encoder's node is made only once. The last
# line computes the new embeddings from the old ones, so they still lead back to that node. In
# iteration 2, backward reaches it again, and its saved tensor is freed.
#
# Step through the loop, and watch where each of the two backward calls stops. The `target` that
# `MseLoss` saves is PyTorch's name for its second argument, which is `goal` here.

# %% tags=["folded"]
# Step through the loop
bt.replay(broken, setup=setup)

# %% tags=["check", "shows-replay-of-guidance-loop-fails"]
# Check that the replay ends in the error
assert "second time" in bt.replay(broken, setup=setup).error.message

# %% [markdown]
# ## The fix
#
# The loop has two bugs, and only the first one raises an error.
#
# 1. **The embeddings lead back to the encoder.** `detach()` gives you their values without the
#    graph, and `requires_grad_()` asks for their gradient. The optimizer changes them
#    [in place](../book/glossary.md#in-place), so they stay a leaf.
# 2. **The goal has no effect on the embeddings.** `loss` stops at the processor, and
#    [`loss2` does not pass its gradient on](#why-the-second-loss-ignores-the-goal). Do the
#    processor's work in PyTorch, with the same sizes, mean and standard deviation. Then
#    `loss.backward()` reaches the embeddings by itself.


# %%
def repaired(encoder, generator, prompt, goal, iterations):
    embeddings = encoder(prompt).detach().requires_grad_()
    optimizer = torch.optim.SGD([embeddings], lr=RATE)
    for _ in range(iterations):
        optimizer.zero_grad()
        image = generator(embeddings)
        pixels = (upsample(image) - MEAN) / STD
        loss = F.mse_loss(pixels, goal)
        loss.backward()
        optimizer.step()


# %% [markdown]
# Here it is at work, beside the broken loop with `loss2.backward(retain_graph=True)`.

# %% tags=["folded"]
# Run both loops, and draw their images and losses
retaining = lessons.patched(broken, "{{retain}}")


def history(loop, **options):
    """The embeddings that the generator is given in each iteration, as the rows of one tensor."""
    things, seen = setup(**options), []
    things["generator"].register_forward_pre_hook(lambda _, x: seen.append(x[0].detach().clone()))
    loop(**things)
    return torch.cat(seen)


example = setup()
loops = {"the fix": repaired, "retain_graph=True": retaining}
images = {name: example["generator"](history(loop, iterations=41)) for name, loop in loops.items()}
losses = {
    name: (processor(each) - example["goal"]).square().mean((1, 2, 3)).tolist()
    for name, each in images.items()
}

with lessons.plot(
    "With the fix, a 0 turns into a 3 and the loss falls to almost zero. "
    "With retain_graph=True, the image turns white and the loss rises.",
    panels=2,
) as (film, curves):
    film.set_axis_off()
    for bottom, name in zip((0.58, 0.08), loops):
        film.text(0, bottom + 0.3, name)
        for column, step in enumerate((0, 1, 10, 20, 40)):
            frame = film.inset_axes((column / 5, bottom, 0.185, 0.27))
            frame.imshow(images[name][step, 0].cpu(), vmin=0, vmax=1)
            frame.set(xticks=[], yticks=[], xlabel=f"step {step}")
            frame.spines[:].set_visible(True)
        curves.plot(losses[name], label=name)
    curves.set(xlabel="step", ylabel="loss (distance from the goal)", ylim=(0, None))
    curves.legend()
del film, frame, curves

# %% [markdown]
# With the fix, the 0 turns into a 3, and the loss falls to almost zero. With `retain_graph=True`
# the second bug remains: the image turns white, and the loss *rises*.

# %% tags=["check", "shows-repaired-guidance-learns"]
# Check that only the fix learns
assert losses["the fix"][-1] < 0.1 * losses["the fix"][0]
assert losses["retain_graph=True"][-1] > 2 * losses["retain_graph=True"][0]
assert images["retain_graph=True"][-1].mean() > 0.7 > 0.4 > images["the fix"][-1].mean()


# %% tags=["check", "shows-the-short-answer-is-right", "shows-replay-of-repaired-loop-runs"]
# Check the short answer against gradients that are measured without autograd
def distance(image):
    return (processor(image) - example["goal"]).square().mean((1, 2, 3)).detach()


def brightness(image):
    return (processor(image) * STD + MEAN).sum((1, 2, 3)).detach()


def measured(score, embeddings):
    """The gradient of `score`, found by moving each number of the embeddings a little."""
    generator, nudges = setup()["generator"].double(), 1e-4 * torch.eye(32).double().to(device)
    above, below = (score(generator(embeddings.double() + each)) for each in (nudges, -nudges))
    return ((above - below) / 2e-4).float()


def close(found, wanted):
    return (found - wanted).norm() < 5e-3 * wanted.norm()


def follows(loop, score, iterations=3):
    """Whether each update of `loop` is a step down the measured gradient of `score`."""
    seen = history(loop, iterations=iterations + 1)
    return all(close((a - b) / RATE, measured(score, a)) for a, b in pairwise(seen))


advised = lessons.patched(broken, "{{the-fix}}")
assert follows(advised, distance) and follows(repaired, distance)
assert not follows(retaining, distance)
assert bt.replay(repaired, setup=setup).error is None

# %% [markdown]
# ## The tempting fixes
#
# Try some edits yourself. The line `embeddings = encoder(prompt)` has already run, and this is the
# rest of the broken loop. Two of the four edits together make it right. Each of the other two, alone,
# removes the error, but the loop then does not learn. Without `loss2`, its retain box does nothing.


# %% tags=["folded"]
# The workbench
def encoded():
    things = setup()
    return things | {"embeddings": things["encoder"](things["prompt"])}


def without_optimizer(embeddings, generator, goal, iterations):
    embeddings = embeddings.detach().requires_grad_()
    for _ in range(iterations):
        image = generator(embeddings)
        pixels = processor(image)
        (gradient,) = torch.autograd.grad(F.mse_loss(pixels, goal), pixels)
        ((upsample(image) - MEAN) / STD).backward(gradient)
        with torch.no_grad():
            embeddings -= RATE * embeddings.grad
        embeddings.grad = None


rest_of_broken = lessons.patched(
    broken,
    "-def broken(encoder, generator, prompt, goal, iterations):\n"
    "-    embeddings = encoder(prompt)\n"
    "+def broken(embeddings, encoder, generator, prompt, goal, iterations):",
)
LEAF, ENCODE = "Make a leaf, and use an optimizer", "Run the encoder in each iteration"
ONE_LOSS, RETAIN = "Stay in PyTorch, and remove `loss2`", "Add `retain_graph=True` to `loss2`"
bench = lessons.workbench(
    rest_of_broken,
    {
        LEAF: {
            "for _ in range(iterations):": (
                "embeddings = embeddings.detach().requires_grad_()\n"
                "optimizer = torch.optim.SGD([embeddings], lr=RATE)\n"
                "for _ in range(iterations):"
            ),
            "embeddings.retain_grad()": "optimizer.zero_grad()",
            "embeddings = embeddings - RATE * embeddings.grad": "optimizer.step()",
        },
        ENCODE: {
            "embeddings.retain_grad()": "embeddings = encoder(prompt)\nembeddings.retain_grad()"
        },
        ONE_LOSS: {
            "processor(image)  # in NumPy": "(upsample(image) - MEAN) / STD",
            "target = pixels - RATE * pixels.grad": "",
            "loss2 = (target - upsample(image)).sum()": "",
            "loss2.backward()": "",
        },
        RETAIN: {"loss2.backward()": "loss2.backward(retain_graph=True)"},
    },
    setup=encoded,
    reference=without_optimizer,
    reference_is="a loop that passes the gradient of `pixels` back to the embeddings by hand",
)
bench

# %% tags=["check", "shows-only-both-edits-are-right"]
# Check what the text says about the workbench
assert bench[LEAF, ONE_LOSS].verdict == "same" and not bench[LEAF, ONE_LOSS].waste
for edits in ((), ONE_LOSS):
    assert "second time" in bench[edits].error.message
for edits in (LEAF, RETAIN, ENCODE, (ENCODE, ONE_LOSS), (LEAF, ENCODE, ONE_LOSS)):
    assert bench[edits].verdict == "wrong", edits
del bench  # the later figures search every variable for tensors, and this one is large

# %% [markdown]
# Running the encoder in each iteration is the right fix when you train the encoder. Here it throws
# your last update away, so every iteration starts from the same picture of a 0. If you also make a
# leaf, the optimizer still holds that first `embeddings`, which no loss uses any more.
#
# ### Out of memory in the second iteration
#
# The asker did what the error message suggests:
#
# ```diff retain
# -loss2.backward()
# +loss2.backward(retain_graph=True)
# ```
#
# To see what that costs, we use a much deeper generator and a batch of images. We also limit the
# memory, so that there is room for one graph of the generator, but not for two.


# %% tags=["folded"]
# Run each version with a limit on memory
def large_setup(iterations=2, depth=60, batch=128):
    generator = nn.Sequential(nn.Linear(32, 1024), nn.Unflatten(1, (64, 16)), nn.Flatten(0, 1))
    for _ in range(depth):
        generator.extend([nn.Linear(16, 16), nn.Tanh()])
        nn.init.orthogonal_(generator[-2].weight)
    generator.extend([nn.Linear(16, 1), nn.Flatten(0), nn.Unflatten(0, (batch, 1, 8, 8))])
    return {
        "encoder": nn.Embedding(batch, 32).to(device),
        "generator": generator.requires_grad_(False).to(device),
        "prompt": torch.arange(batch).to(device),
        "goal": torch.zeros(batch, 1, 28, 28).to(device),
        "iterations": iterations,
    }


versions = {
    "`retain_graph=True`": retaining,
    "the same, with `del loss, loss2`": lessons.patched(retaining, "{{delete-the-losses}}"),
    "the same, with `del loss2, image`": lessons.patched(retaining, "{{delete-the-image}}"),
    "the fix": repaired,
    "the fix, with no optimizer": lessons.patched(repaired, "{{update-in-place}}"),
}
capped = lessons.under_cap(versions, setup=large_setup, mib=50)
capped

# %% tags=["check", "shows-retaining-runs-out-of-memory", "shows-leaf-fits-under-same-cap"]
# Check that retaining runs out of memory, and that the fix does not
assert not capped["`retain_graph=True`"].fits and capped["`retain_graph=True`"].iteration == 2
assert capped["the fix"].fits and capped["the fix, with no optimizer"].fits

# %% [markdown]
# Only the encoder's saved tensor was needed again, but `retain_graph=True` keeps the generator's
# saved tensors too. They are still there while iteration 2 runs the generator, because `image` and
# `loss2` still lead to the old graph. So you need room for two graphs, unless you
# [delete both variables](#how-to-release-the-memory-after-backward). On a GPU, the message begins
# with "CUDA out of memory".
#
# ### Other ways to get past the processor
#
# Suppose that you have made the embeddings a leaf, but you want to keep the processor. The gradient
# of the loss is then in `pixels.grad`, and you must pass it on to `image` yourself. The table below
# tries four ways to do that, and compares their gradients with those of the fix.

# %% tags=["folded"]
# Compare the gradients of each version
with_leaf = lessons.patched(
    repaired,
    """
-pixels = (upsample(image) - MEAN) / STD
+pixels = processor(image)  # in NumPy
 loss = F.mse_loss(pixels, goal)
 loss.backward()
+target = pixels - RATE * pixels.grad
+loss2 = (target - upsample(image)).sum()
+loss2.backward()
""",
)
NO_LOSS2 = """
-target = pixels - RATE * pixels.grad
-loss2 = (target - upsample(image)).sum()
-loss2.backward()
"""
ways = {
    "keep loss2": with_leaf,
    "square the differences": lessons.patched(
        with_leaf,
        "-loss2 = (target - upsample(image)).sum()\n"
        "+loss2 = (target - upsample(image)).square().sum()",
    ),
    "redo only the resizing": lessons.patched(
        with_leaf, NO_LOSS2 + "+upsample(image).backward(pixels.grad)"
    ),
    "redo all the processing": lessons.patched(
        with_leaf,
        NO_LOSS2 + "+again = (upsample(image) - MEAN) / STD\n+again.backward(pixels.grad)",
    ),
    "the fix": repaired,
}
lab = bt.compare(ways, setup=setup, reference="the fix")
lab

# %% tags=["check", "shows-pixel-gradient-exact-only-through-processor"]
# Check the verdicts, and that leaving out the normalizing changes only the size
assert [lab[name].verdict for name in ways] == ["wrong"] * 3 + ["same"] * 2
assert follows(ways["redo all the processing"], distance)
assert follows(ways["redo only the resizing"], lambda image: STD * distance(image))
del lab

# %% [markdown]
# The two "redo" versions repeat the processor's work in PyTorch, and call `.backward(pixels.grad)` on
# the result. That continues the chain rule from `pixels`, as in
# [cut and resume](06-expensive-encoder.ipynb#the-fix). The update is right only if the gradient goes
# back through *all* the operations of the processor. If you redo only the resizing, the gradient is
# wrong by a factor of `STD`. Squaring the differences in `loss2` is worse:
# [the gradient can point the wrong way](#why-the-second-loss-ignores-the-goal).

# %% [markdown]
# ## Key points
#
# - If a model computed a tensor before the loop, every backward goes through that tensor into the
#   model's old graph.
# - To optimize such a tensor, make it a leaf once, and let an optimizer update it in place.
# - With `retain_graph=True`, the old graph's saved tensors are still in memory during the next
#   forward pass. That is why memory runs out in the second iteration.
# - No gradient goes back through NumPy. Do the resizing and the normalizing in PyTorch.
# - A loop that runs with no error can still ignore its loss. Check that the loss falls.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Fit the budget
#
# `judge(image)` scores an image, and returns the gradient of that score with respect to `image`.
# You cannot see inside it. This loop also adds a penalty on extreme values. Its gradients are
# right, but it needs too much memory. Change it so that it has the same gradients, uses at most
# 3 MiB of [tensor memory](../book/glossary.md#tensor-memory), and has no `retain_graph=True`.


# %% tags=["starter"]
def steer(generator, judge, embeddings, optimizer, noise):
    for _ in range(3):
        optimizer.zero_grad()
        image = generator(noise + embeddings)
        image.backward(judge(image), retain_graph=True)
        penalty = image.square().mean()
        penalty.backward(retain_graph=True)
        optimizer.step()


lessons.check("07-fit-the-budget", steer)

# %% [markdown] tags=["hint"]
# You can simply remove the second `retain_graph=True`. To remove the first one too, call backward
# only once. Which loss has `judge(image)` as its gradient with respect to `image`?


# %% tags=["solution"]
def steer(generator, judge, embeddings, optimizer, noise):
    for _ in range(3):
        optimizer.zero_grad()
        image = generator(noise + embeddings)
        guided = (image * judge(image)).sum()
        penalty = image.square().mean()
        (guided + penalty).backward()
        optimizer.step()


lessons.check("07-fit-the-budget", steer)

# %% [markdown] tags=["solution"]
# `judge(image)` is a constant, like `pixels.grad` in `loss2`. But here it *multiplies* the image, so
# it is exactly the gradient of `guided`. One backward on the sum of both losses frees the
# generator's saved tensors before the next forward pass.

# %% [markdown] tags=["exercise"]
# ### Who keeps the graph alive?
#
# These lines assign seven variables. `embeddings` is a leaf, and this time no processor cuts the
# graph. Which variables must you delete to release the generator's saved tensors? Answer with a set
# of names, such as `{"score", "preview"}`.
#
# ```python
# image = generator(noise + embeddings)
# preview = image.detach()
# brightness = image.mean()
# pixels = (image - 0.5) / 0.25
# loss = pixels.square().mean()
# (guidance,) = torch.autograd.grad(loss, pixels)
# score = loss.item()
# ```

# %% tags=["starter"]
answer = None

lessons.check("07-who-keeps-the-graph", answer)

# %% [markdown] tags=["hint"]
# How far back does `torch.autograd.grad` run? And which of the seven variables have a `grad_fn`?

# %% tags=["solution"]
answer = {"image", "brightness", "pixels", "loss"}

lessons.check("07-who-keeps-the-graph", answer)

# %% [markdown] tags=["solution"]
# `torch.autograd.grad` stopped at `pixels`, so the generator's saved tensors were never freed. Each
# of these four variables leads to the generator's nodes. Even `loss` does, because backward frees
# saved tensors and leaves the nodes connected. `preview` has the values of the image, but no graph.

# %% [markdown]
# ## Going further
#
# ### Is it a memory leak?
#
# With a leak, memory keeps growing. Here is the peak in each iteration, with no limit.

# %%
lessons.predict(
    "With `retain_graph=True` on `loss2`, what does the peak of memory do over six iterations?",
    {
        "It grows in every iteration": (
            "Then something would have to keep every old graph alive. The new `embeddings` lead "
            "to the old ones and to the encoder, but not to the generator's nodes."
        ),
        "It nearly doubles in iteration 2, and stays there": (
            "The old graph is still alive while the next one is built. It goes away when "
            "`image` and `loss2` both have new values, so there are never three graphs."
        ),
        "It stays flat": (
            "Python runs `generator(embeddings)` before it assigns the result to `image`. "
            "During that time, the old graph and its saved tensors are still alive."
        ),
    },
    answer="It nearly doubles in iteration 2, and stays there",
)


# %% tags=["folded"]
# Measure the memory of each iteration
def memory(depth, iterations):
    both = {"retain_graph=True": retaining, "the fix": repaired}
    return lessons.explore_memory(both, setup=partial(large_setup, iterations, depth, batch=16))


explorer = lessons.rerun(memory, depth=[60, 80, 100], iterations=[6, 12, 24])
explorer

# %% tags=["check", "shows-retained-peak-jumps-once"]
# Check that the peak nearly doubles, and only once
peaks = explorer.result.peaks["retain_graph=True"]
assert explorer.result.shapes == {"retain_graph=True": "jumps once", "the fix": "flat"}
assert 1.7 < peaks[1] / peaks[0] < 2.1 and peaks[-1] < 1.02 * peaks[1]
del explorer

# %% [markdown]
# The peak rises once and then stays level, so this is not a leak. For a loop whose memory does keep
# growing, see [a state that is fed back](03-fed-back-output.ipynb#memory-grows-in-every-iteration).
#
# ### How to release the memory after backward
#
# The asker wanted to release a retained graph. It goes away when no variable leads to it any more.
# You might try to delete the losses after each iteration:
#
# ```diff delete-the-losses
#  embeddings = embeddings - RATE * embeddings.grad
# +del loss, loss2
# ```
#
# But `image` leads to the generator's nodes too, and `loss` does not. So you need this instead:
#
# ```diff delete-the-image
#  embeddings = embeddings - RATE * embeddings.grad
# +del loss2, image
# ```

# %% tags=["check", "shows-deleting-losses-alone-does-not-release"]
# Check that only the second fits, and that neither changes the updates
losses_only, with_image = (name for name in versions if "del" in name)
assert capped[losses_only].iteration == 2 and capped[with_image].fits
for loop in (versions[losses_only], versions[with_image]):
    assert close(history(loop, iterations=3), history(retaining, iterations=3))

# %% [markdown]
# In [the table above](#out-of-memory-in-the-second-iteration), `del loss2, image` fits and
# `del loss, loss2` does not. But the version that fits is easy to break, because one more variable that
# is computed from `image` would keep the graph alive again. It also still uses `loss2`, so it still
# does not learn.
#
# ### Why the second loss ignores the goal
#
# `loss2` is the sum of `target - upsample(image)`. The goal enters only through `target`, and
# `target` has no graph that leads to the embeddings. So for the embeddings, `loss2` is a constant
# minus the sum of all pixels. The way to make that smaller is to make every pixel white, whatever
# the goal is.
#
# Squaring the differences does not help. `target` is normalized and `upsample(image)` is not, so
# their difference comes mostly from the normalizing. Here is the first update of each version, for
# 20 different starting digits. It goes *uphill* if it points more than 90 degrees away from the
# update that the fix makes.


# %% tags=["folded"]
# Count the updates that go uphill
def first_update(loop, **options):
    before, after = history(loop, **options)
    return after - before


right = {start: first_update(repaired, start=start) for start in range(10, 30)}
uphill = {}
for name in ("keep loss2", "square the differences", "redo all the processing"):
    uphill[name] = sum(int(first_update(ways[name], start=n) @ right[n] < 0) for n in right)
    print(f"{name:24} uphill for {uphill[name]:2} of 20")

# %% tags=["check", "shows-squared-error-can-point-uphill"]
# Check the counts, and that the goal hardly matters to the squared differences
assert uphill["square the differences"] >= 10 and uphill["redo all the processing"] == 0
one, other = (first_update(ways["square the differences"], end=end) for end in (3, 7))
assert (one - other).norm() < 0.2 * one.norm()

# %% tags=["check", "shows-sum-of-differences-ignores-guidance"]
# Check that the goal has no effect on loss2, with or without the cut
NO_CUT = """
-pixels = processor(image)  # in NumPy
+pixels = (upsample(image) - MEAN) / STD
+pixels.retain_grad()
"""
ONLY_LOSS2 = "-loss.backward()\n+(pixels.grad,) = torch.autograd.grad(loss, pixels)"
uncut = lessons.patched(lessons.patched(with_leaf, NO_CUT), ONLY_LOSS2)
for loop in (with_leaf, uncut):
    assert close(first_update(loop, end=3), first_update(loop, end=7))
assert not close(first_update(repaired, end=3), first_update(repaired, end=7))
assert follows(with_leaf, lambda image: -brightness(image), iterations=1)

# %% [markdown]
# ### Which backward call must retain the graph?
#
# The asker found something strange. With `retain_graph=True` on `loss` alone, the error stayed. With
# it on `loss2` alone, the error went away. The person who replied on the forum expected the opposite.
# They assumed one connected graph, with no cut at the processor.
#
# Try to get the asker's two results below. Do you need to tick "The processor cuts the graph"?


# %% tags=["folded"]
# Run the loop with every setting of three switches
def switched(encoder, generator, prompt, goal, first, second, cut):
    embeddings = encoder(prompt)
    for _ in range(2):
        embeddings.retain_grad()
        image = generator(embeddings)
        if cut:
            pixels = processor(image)
        else:
            pixels = (upsample(image) - MEAN) / STD
            pixels.retain_grad()
        loss = F.mse_loss(pixels, goal)
        loss.backward(retain_graph=first)
        target = pixels - RATE * pixels.grad
        loss2 = (target - upsample(image)).sum()
        loss2.backward(retain_graph=second)
        embeddings = embeddings - RATE * embeddings.grad


switches = {
    "first": "Retain on `loss`",
    "second": "Retain on `loss2`",
    "cut": "The processor cuts the graph",
}
board = lessons.switchboard(switched, switches, setup=setup)
board


# %% tags=["check", "shows-connected-graph-needs-both-flags"]
# Check the four outcomes without the cut
def failure(first, second, cut):
    outcome = board.outcomes[first, second, cut]
    if outcome.error is None:
        return None
    assert "second time" in outcome.error.message
    return outcome.iteration, outcome.line.partition(".")[0]


assert failure(first=False, second=False, cut=False) == (1, "loss2")
assert failure(first=True, second=False, cut=False) == (2, "loss")
assert failure(first=False, second=True, cut=False) == (1, "loss2")
assert failure(first=True, second=True, cut=False) is None

# %% tags=["check", "shows-cut-graph-needs-only-second-flag"]
# Check the four outcomes with the cut
assert failure(first=False, second=False, cut=True) == (2, "loss2")
assert failure(first=True, second=False, cut=True) == (2, "loss2")
assert failure(first=False, second=True, cut=True) is None
assert failure(first=True, second=True, cut=True) is None

# %% [markdown]
# Without the cut, each backward call frees what the next one needs, so both calls must retain. With
# the cut, only the call on `loss2` matters. That is what the asker saw, and it is why we inferred
# the cut and the encoder. If only the first call retains, the red label marks the *earlier* `embeddings`, from which
# the update computed the present one.
#
# The reply's advice, to retain on `loss` alone, does remove the error if there is no cut and the
# embeddings are a leaf. But the embeddings then get the gradients of both losses added together,
# which is wrong.

# %% tags=["check", "shows-first-flag-suffices-with-leaf"]
# Check that this runs, and that the embeddings get the gradients of both losses
first_retains = lessons.patched(
    lessons.patched(with_leaf, NO_CUT), "-loss.backward()\n+loss.backward(retain_graph=True)"
)
gain = 1 / STD - 1  # without the cut, both terms of loss2 depend on the image
assert follows(first_retains, lambda image: distance(image) + gain * brightness(image), 1)
assert close(first_update(first_retains) - first_update(uncut), first_update(repaired))
assert not follows(first_retains, distance)

# %% [markdown]
# ### Why not sum the two losses?
#
# The reply on the forum also suggests one backward on the sum of the losses. That is good advice when
# [both losses exist before any backward](08-graphs-that-hide.ipynb#one-loss-and-two-backward-calls).
# Here, `loss2` is built from `pixels.grad`, which is `None` until a backward has run.
#
# ```diff sum-the-losses
# -loss.backward()
#  target = pixels - RATE * pixels.grad
#  loss2 = (target - upsample(image)).sum()
# -loss2.backward()
# +(loss + loss2).backward()
# ```

# %% tags=["folded", "shows-summing-losses-has-no-pixel-gradient"]
# Run the loop with the sum
with bt.expect_error("NoneType", brief=True):
    lessons.patched(broken, "{{sum-the-losses}}")(**setup())

# %% [markdown]
# You can get the gradient from `torch.autograd.grad` instead. But that is a backward pass too. It
# frees the saved tensors between `loss` and `pixels`, and the sum then needs them again.
#
# ```diff ask-for-the-gradient
# -target = pixels - RATE * pixels.grad
# +(gradient,) = torch.autograd.grad(loss, pixels)
# +target = pixels - RATE * gradient
# ```

# %% tags=["folded", "shows-sum-after-autograd-grad-fails"]
# Run one iteration with both changes
summing = lessons.patched(broken, "{{sum-the-losses}}")
summing = lessons.patched(summing, "{{ask-for-the-gradient}}")
with bt.expect_error("second time", brief=True):
    summing(**setup(iterations=1))

# %% [markdown]
# If you then call backward on `loss2` alone, and the embeddings are a leaf, there is no error. But
# `loss2` still ignores the goal.

# %% tags=["check", "shows-autograd-grad-then-second-loss-needs-leaf"]
# Check that backward on loss2 alone needs a leaf, and gives the gradient of loss2
alone = lessons.patched(with_leaf, "-loss.backward()")
alone = lessons.patched(alone, "{{ask-for-the-gradient}}")
assert follows(alone, lambda image: -brightness(image), 1)
assert follows(lessons.patched(alone, NO_CUT), lambda image: gain * brightness(image), 1)
with bt.expect_error("second time", brief=True):
    lessons.patched(summing, "-(loss + loss2).backward()\n+loss2.backward()")(**setup())

# %% [markdown]
# ### Updating an input without an optimizer
#
# You may prefer to write the update yourself, as the asker did. This is the wrong way:
#
# ```diff assign
# -optimizer.step()
# +embeddings = embeddings - RATE * embeddings.grad
# ```

# %% tags=["folded", "shows-reassigned-leaf-loses-its-grad"]
# Run the loop with the assignment
assigning = lessons.patched(repaired, "{{assign}}")
with warnings.catch_warnings(), bt.expect_error("NoneType", brief=True):
    warnings.simplefilter("ignore")  # PyTorch also warns about this mistake
    assigning(**setup())

# %% [markdown]
# After the assignment, `embeddings` is the result of a subtraction, so it is not a leaf any more.
# Backward fills `.grad` only for leaves, and in iteration 2 `embeddings.grad` is `None`. The broken
# loop hid this mistake by calling `retain_grad()` in every iteration.
#
# Change the leaf in place instead, and clear its gradient afterwards. This makes the same updates
# as the optimizer:
#
# ```diff update-in-place
# -optimizer = torch.optim.SGD([embeddings], lr=RATE)
#  for _ in range(iterations):
# -    optimizer.zero_grad()
#      ...
#      loss.backward()
# -    optimizer.step()
# +    with torch.no_grad():
# +        embeddings -= RATE * embeddings.grad
# +    embeddings.grad = None
# ```

# %% tags=["check", "shows-leaf-gives-same-embeddings-without-flag"]
# Check the update in place, and that a leaf alone keeps the updates of the loop that retains
assigning(**setup(iterations=1))  # the assignment fails only in iteration 2
assert follows(versions["the fix, with no optimizer"], distance)
for loop in (
    with_leaf,
    lessons.patched(with_leaf, "{{update-in-place}}".replace("loss.", "loss2.")),
):
    assert close(history(loop, iterations=3), history(retaining, iterations=3))

# %% [markdown]
# ### Further reading
#
# - [Understanding leaf and non-leaf tensors](https://docs.pytorch.org/tutorials/beginner/understanding_leaf_vs_nonleaf_tutorial.html),
#   a PyTorch tutorial, explains which tensors get a `.grad`.
# - [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) describes saved
#   tensors, and how to freeze a model.
# - [PyTorch's FAQ](https://docs.pytorch.org/docs/stable/notes/faq.html) lists other reasons for
#   running out of memory.
