# ---
# jupyter:
#   chapter:
#     description: You train on precomputed features, call backward once, and PyTorch still says
#       "Trying to backward through the graph a second time", even with retain_graph=True. Your
#       dataset still has a graph.
#     minutes: 25
#     rule: Print the `grad_fn` of a batch's inputs and targets. If the model that made them has
#       finished training, make them under `torch.no_grad()`. If it should train, call it in the loop.
#     objectives:
#     - Test whether the inputs or the targets of a batch still have a graph.
#     - Explain why `retain_graph=True` cannot help the call that fails.
#     - Use the batch on which a loop fails to find where the old graph comes from.
#     - Choose between precomputed features and an encoder that trains.
#     misconceptions:
#     - belief: "\"A second time\" means that my loop has two backward lines."
#       truth: The first backward may be in another cell, or it may be the same line, one batch
#         earlier.
#     - belief: A dataset holds only numbers.
#       truth: It holds tensors, and a tensor keeps its graph when you index it, stack it or
#         move it.
#     - belief: The call that fails needs `retain_graph=True`.
#       truth: That only helps later calls, and it cannot bring back what was already freed.
# ---

# %% [markdown]
# # Precomputed features: one backward, and it still fails

# %% [markdown]
# ## The short answer
#
# > RuntimeError: Trying to backward through the graph a second time
#
# Your loop calls `backward` only once, and it fails, perhaps even with `retain_graph=True`. If a
# model made your data, the data may still have that model's [graph](../book/glossary.md#graph).
# Here that model is `encoder`. If it has finished training, compute the data again under
# `torch.no_grad()`, which records no graph. Do this before you make the dataset and the loader, and
# remove `retain_graph=True` if you added it:
#
# ```diff short-answer
# +with torch.no_grad():
# +    features = encoder(images)
#  dataset = TensorDataset(features, labels)
#  ...
# -        loss.backward(retain_graph=True)
# +        loss.backward()
# ```
#
# **Should the encoder train too?** Then do not use `no_grad`, which would stop its training with no
# error. [Call the encoder inside the loop](#if-the-encoder-should-train) instead.

# %% [markdown]
# To see whether this is your case, look at the inputs **and** the targets of one batch:
#
# ```python print-grad-fn
# inputs, targets = next(iter(loader))
# print(inputs.grad_fn, targets.grad_fn)
# ```
#
# If the first value is not `None`, your inputs have a graph. If the second is not `None`, your
# [targets have one](#targets-that-came-from-a-model). If both are `None`, this is not your case, so
# see [Which of these is your loop?](../book/index.md#which-of-these-is-your-loop)

# %% tags=["setup"]
import copy
import multiprocessing
import sys
import warnings

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## The loop
#
# A forum question shows a small classifier and an ordinary training loop, which fails with this
# error. The question does not show how the data was made, and nobody found the cause. So **the
# cause on this page is inferred**, and not confirmed. We have one clue: the classifier's input is
# called a bottleneck, which is the name for the middle of an autoencoder.
#
# An autoencoder has two parts. The *encoder* turns an image into a few numbers, called *features*,
# and the *decoder* rebuilds the image from them. Here is one that learns handwritten digits.

# %% tags=["folded"]
# Load the digits, and keep some of them for testing
torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.target))
all_images = (torch.tensor(digits.data).float() / 16)[order].to(device)
all_labels = torch.tensor(digits.target).long()[order].to(device)
images, test_images = all_images[:1280], all_images[1280:]
labels, test_labels = all_labels[:1280], all_labels[1280:]

# %%
encoder = nn.Sequential(nn.Linear(64, 8), nn.Tanh()).to(device)
decoder = nn.Linear(8, 64).to(device)
adam = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=0.01)

for _ in range(500):
    features = encoder(images)
    adam.zero_grad()
    F.mse_loss(decoder(features), images).backward()
    adam.step()

# %% tags=["folded"]
# Draw some digits, and what the decoder rebuilds
examples = torch.stack([images[labels == digit][0] for digit in range(10)])
with torch.no_grad():
    rebuilt = decoder(encoder(examples)).clamp(0, 1)

with lessons.plot("The digits 0 to 9, above their blurred copies", size=(6, 1.5)) as axes:
    tiles = F.pad(torch.stack([examples, rebuilt]).cpu().view(2, 10, 8, 8), (1, 1, 1, 1))
    axes.imshow(tiles.permute(0, 2, 1, 3).reshape(20, 100))
    axes.set_xticks(range(5, 100, 10), range(10))
    axes.set_yticks([5, 15], ["image", "rebuilt"])

# %% [markdown]
# Each image in the top row has 64 pixels, and the copy below it is rebuilt from only 8 features.
# The features keep much of a digit's shape, so you decide to train a classifier on them. The
# variable `features` still holds the result of the last [iteration](../book/glossary.md#iteration)
# of the loop above, and you put it into a dataset.


# %%
def broken(classifier, features, labels, epochs=10):
    dataset = TensorDataset(features, labels)
    loader = DataLoader(dataset, batch_size=64)
    optimizer = torch.optim.SGD(classifier.parameters(), lr=0.5)
    for epoch in range(epochs):
        for inputs, targets in loader:
            loss = F.cross_entropy(classifier(inputs), targets)
            optimizer.zero_grad()
            loss.backward(retain_graph=True)
            optimizer.step()


# %%
lessons.predict(
    "This loop has one `backward`, with `retain_graph=True`. What happens on these features?",
    {
        "It runs": "`retain_graph=True` stops this call from freeing saved tensors. It cannot "
        "bring back the ones that the autoencoder's backward has already freed.",
        "It fails on the first batch": "The features still have the encoder's graph, and the "
        "autoencoder's last backward has already freed that graph's saved tensors.",
        "It fails on the second batch": "It does not get that far. The encoder's saved tensors "
        "were freed before this loop began.",
    },
    answer="It fails on the first batch",
)

# %% tags=["folded"]
# Run the loop
classifier = nn.Linear(8, 10).to(device)
untrained = copy.deepcopy(classifier)

with bt.expect_error("second time"):
    broken(classifier, features, labels)

# %% tags=["check", "shows-freed-features-fail-on-the-first-batch"]
# Check that the loop failed before its first step
assert torch.equal(classifier.weight, untrained.weight)

# %% [markdown]
# The message advises `retain_graph=True`, which is already there. A reply on the forum ran the same
# loop on random numbers, and it worked. So the cause is probably in the data.
#
# ## The graph
#
# PyTorch records how each tensor was computed. This record is the graph, and each operation in it
# is a [node](../book/glossary.md#node). A tensor's [`grad_fn`](../book/glossary.md#grad-fn) is the
# node that made it. Here is the `grad_fn` of one batch's inputs and targets, for two datasets:

# %% tags=["folded"]
# Print the grad_fn of a batch's inputs and targets
noise = torch.randn(1280, 8).to(device)

for name, rows in [("Random numbers:", noise), ("The features:  ", features)]:
    loader = DataLoader(TensorDataset(rows, labels), batch_size=64)
    inputs, targets = next(iter(loader))
    print(name, inputs.grad_fn, targets.grad_fn)


# %% tags=["check", "shows-a-batch-has-a-graph"]
# Check the short answer's way of printing grad_fn
def printed_for(*tensors):
    printed = []
    names = {"loader": DataLoader(TensorDataset(*tensors), batch_size=64)}
    exec("{{print-grad-fn}}", names | {"print": lambda *values: printed.extend(values)})
    return printed


assert printed_for(noise, labels) == [None, None]
of_inputs, of_targets = printed_for(features, labels)
assert of_inputs is not None and of_targets is None

# %% tags=["check", "shows-random-data-works"]
# Check that the loop works on random data, with and without retain_graph=True
no_retaining = lessons.patched(broken, "-loss.backward(retain_graph=True)\n+loss.backward()")
for loop in (broken, no_retaining):
    classifier = copy.deepcopy(untrained)
    loop(classifier, noise, labels, epochs=1)
    assert not torch.equal(classifier.weight, untrained.weight)

# %% [markdown]
# The loader selects rows of `features` and stacks them into a batch. PyTorch records that too, so
# every batch leads back to the encoder. The next figure shows a tiny version. Pictures 1 and 2 show
# the autoencoder's backward, and picture 3 shows the classifier's.


# %% tags=["folded"]
# Draw the graph of a tiny version
def two_models(encoder, decoder, classifier, images, labels):
    features = encoder(images)
    loss = F.mse_loss(decoder(features), images)
    loss.backward()
    outputs = classifier(features[:1])
    loss = F.cross_entropy(outputs, labels[:1])
    loss.backward(retain_graph=True)


def tiny():
    encoder = nn.Sequential(nn.Linear(64, 8, bias=False), nn.Tanh()).to(device)
    classifier = nn.Linear(8, 10, bias=False).to(device)
    return {
        "encoder": encoder,
        "decoder": nn.Linear(8, 64, bias=False).to(device),
        "classifier": classifier,
        "optimizer": torch.optim.SGD(classifier.parameters(), lr=0.5),
        "images": images[:2].clone(),
        "labels": labels[:2].clone(),
    }


lessons.three_states(two_models, setup=tiny)

# %% [markdown]
# In each picture, find `TanhBackward0`, the node of the encoder's `Tanh`. To compute its gradient,
# it needs a value from the forward pass, called a [saved tensor](../book/glossary.md#saved-tensor).
# The autoencoder's backward uses that value and [frees](../book/glossary.md#freed) it. Later, the
# classifier's backward goes through `features` and reaches the same node. That is the "second
# time".
#
# Would it help to compute the features again, without `no_grad`? These *fresh* features have a new
# graph that no backward has used, so you also remove `retain_graph=True`:
#
# ```diff fresh-features
# +features = encoder(images)
#  dataset = TensorDataset(features, labels)
#  ...
# -        loss.backward(retain_graph=True)
# +        loss.backward()
# ```

# %%
lessons.predict(
    "The features are fresh, and no image is in two batches. How far does the loop get?",
    {
        "It runs to the end": "The batches have different rows, but one call of the encoder made "
        "all the rows. So all the batches share the encoder's nodes.",
        "It fails on the first batch": "Nothing has freed the encoder's saved tensors yet.",
        "It fails on the second batch": "The first batch's backward runs the encoder's nodes, "
        "and frees what they saved for all the rows.",
    },
    answer="It fails on the second batch",
)


# %% tags=["folded"]
# Step through two batches of one image each
def tiny_loop(encoder, classifier, optimizer, images, labels):
    features = encoder(images)
    dataset = TensorDataset(features, labels)
    for inputs, targets in DataLoader(dataset):
        outputs = classifier(inputs)
        loss = F.cross_entropy(outputs, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


stepper = bt.replay(tiny_loop, setup=tiny)
stepper

# %% tags=["check", "shows-fresh-features-raise"]
# Check that fresh features raise the same error, after exactly one step
assert "second time" in stepper.error.message

classifier, after_one_step = copy.deepcopy(untrained), copy.deepcopy(untrained)
with bt.expect_error("second time", brief=True):
    lessons.patched(broken, "{{fresh-features}}")(classifier, features, labels)
broken(after_one_step, encoder(images[:64]).detach(), labels[:64], epochs=1)
assert torch.allclose(classifier.weight, after_one_step.weight, atol=1e-4)

# %% [markdown]
# Press **Next** in the figure above to follow a tiny loop with two batches. Each batch gets new
# nodes for the classifier, but all batches share the encoder's nodes. The first batch frees their
# saved tensors, and the second batch fails.
#
# ## The fix
#
# First decide whether the encoder should learn from this loss.
#
# ### If the encoder has finished training
#
# Then the features are only data, and they need no graph. Under `torch.no_grad()`, PyTorch does
# not record one. In a notebook, remember to make the dataset and the loader again, or they will
# still hold the old features.


# %%
def repaired(encoder, classifier, images, labels, epochs=10):
    with torch.no_grad():
        features = encoder(images)
    dataset = TensorDataset(features, labels)
    loader = DataLoader(dataset, batch_size=64)
    optimizer = torch.optim.SGD(classifier.parameters(), lr=0.5)
    for epoch in range(epochs):
        for inputs, targets in loader:
            loss = F.cross_entropy(classifier(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


# %% [markdown]
# If your encoder has dropout or batch normalization, also call `encoder.eval()` before you compute
# the features. `no_grad` does not switch those layers out of training mode.
#
# ### If the encoder should train
#
# Then you cannot compute the features in advance, because each optimizer
# [step](../book/glossary.md#step) changes the encoder. Make three changes to the loop above. Put
# the images in the dataset, give both models to the optimizer, and encode each batch inside the loop:
#
# ```diff in-the-loop
# -with torch.no_grad():
# -    features = encoder(images)
# -dataset = TensorDataset(features, labels)
# +dataset = TensorDataset(images, labels)
#  loader = DataLoader(dataset, batch_size=64)
# -optimizer = torch.optim.SGD(classifier.parameters(), lr=0.5)
# +parameters = [*encoder.parameters(), *classifier.parameters()]
# +optimizer = torch.optim.SGD(parameters, lr=0.5)
#  ...
# -        loss = F.cross_entropy(classifier(inputs), targets)
# +        loss = F.cross_entropy(classifier(encoder(inputs)), targets)
# ```
#
# ### How well each fix learns
#
# Each plot shows the right fix as a solid line, and a tempting fix as a dashed line.


# %% tags=["folded"]
# Train each version, and plot its accuracy
def setup(samples=1280, epochs=1):
    return {
        "encoder": copy.deepcopy(encoder),
        "classifier": copy.deepcopy(untrained),
        "features": features[:samples],
        "images": images[:samples],
        "labels": labels[:samples],
        "epochs": epochs,
    }


@torch.no_grad()
def accuracy(model):
    return (model(test_images).argmax(dim=1) == test_labels).float().mean().item()


def learning_curve(train):
    model = copy.deepcopy(nn.Sequential(encoder, untrained))
    curve = [accuracy(model)]
    for epoch in range(10):
        train(model[0], model[1], images, labels, epochs=1)
        curve.append(accuracy(model))
    return curve


RETAIN = """
-with torch.no_grad():
-    features = encoder(images)
+features = encoder(images)
 ...
-loss.backward()
+loss.backward(retain_graph=True)
"""
OPTIMIZE_BOTH = """
-optimizer = torch.optim.SGD(classifier.parameters(), lr=0.5)
+parameters = [*encoder.parameters(), *classifier.parameters()]
+optimizer = torch.optim.SGD(parameters, lr=0.5)
"""
retaining = lessons.patched(repaired, RETAIN)
in_the_loop = lessons.patched(repaired, "{{in-the-loop}}")
no_grad_for_both = lessons.patched(repaired, OPTIMIZE_BOTH)

curves = {
    "The encoder has finished training": {
        "no_grad": learning_curve(repaired),
        "retain_graph=True, fresh features": learning_curve(retaining),
    },
    "The encoder should train": {
        "encoder inside the loop": learning_curve(in_the_loop),
        "no_grad": learning_curve(no_grad_for_both),
    },
}
description = "Accuracy by epoch. Only the encoder inside the loop does better than the others."
with lessons.plot(description, panels=2) as panels:
    for axes, (title, lines) in zip(panels, curves.items()):
        for name, curve in lines.items():
            axes.plot(curve, label=name)
        axes.set(title=title, xlabel="epoch", ylabel="accuracy on test digits", ylim=(0, 1))
        axes.legend(loc="lower right", fontsize="small")

# %% tags=["check", "shows-both-repairs-learn"]
# Check what the text says about the curves
(stored, retained), (trained, stopped) = (lines.values() for lines in curves.values())
assert stored[0] < 0.3 and stored[-1] > 0.7
assert trained[-1] > 0.85 and trained[-1] > stopped[-1] + 0.05
for curve in (retained, stopped):
    assert max(abs(mine - theirs) for mine, theirs in zip(curve, stored)) < 0.01


# %% tags=["check", "shows-the-short-answer-is-right"]
# Check the short answer against features that went through a Python list
def from_a_list(encoder, classifier, images, labels, epochs):
    numbers = torch.tensor(encoder(images).tolist()).to(device)
    optimizer = torch.optim.SGD(classifier.parameters(), lr=0.5)
    for rows, targets in list(zip(numbers.split(64), labels.split(64))) * epochs:
        optimizer.zero_grad()
        F.cross_entropy(classifier(rows), targets).backward()
        optimizer.step()


advised = lessons.patched(broken, "{{short-answer}}")
checked = bt.compare(
    {"broken": broken, "advised": advised, "repaired": repaired, "list": from_a_list},
    setup=setup,
    reference="list",
)
assert "second time" in checked["broken"].error.message
assert checked["advised"].verdict == checked["repaired"].verdict == "same"


# %% tags=["check", "shows-no-grad-does-not-turn-dropout-off"]
# Check that an encoder with dropout needs eval() too
def with_dropout(encoder, classifier, images, labels):
    repaired(nn.Sequential(encoder, nn.Dropout()), classifier, images, labels, epochs=1)


def with_eval(encoder, classifier, images, labels):
    encoder = nn.Sequential(encoder, nn.Dropout())
    encoder.eval()
    repaired(encoder, classifier, images, labels, epochs=1)


checked = bt.compare(
    {"dropout": with_dropout, "eval": with_eval, "list": from_a_list},
    setup=lambda: setup(samples=128),
    reference="list",
)
assert (checked["dropout"].verdict, checked["eval"].verdict) == ("wrong", "same")


# %% tags=["check", "shows-the-diff-for-a-training-encoder-is-right"]
# Check the encoder inside the loop against encoding every image before each step
def encode_everything(encoder, classifier, images, labels):
    optimizer = torch.optim.SGD(nn.Sequential(encoder, classifier).parameters(), lr=0.5)
    for rows in torch.arange(len(images)).to(device).split(64):
        optimizer.zero_grad()
        F.cross_entropy(classifier(encoder(images)[rows]), labels[rows]).backward()
        optimizer.step()


checked = bt.compare(
    {"advised": in_the_loop, "everything": encode_everything},
    setup=lambda: setup(samples=256),
    reference="everything",
)
assert checked["advised"].verdict == "same"

# %% [markdown]
# In the first plot, the encoder has finished training, and the two curves overlap. On fresh
# features, `retain_graph=True` trains the classifier exactly as `no_grad` does, but with more work.
#
# In the second plot, the encoder should train too. With `no_grad` the accuracy still rises, but it
# stays lower, because the encoder never changes. No error warns you.
#
# ## The tempting fixes
#
# Start with an encoder that has finished training. Here is the tiny loop on fresh features, with
# four edits to try. Each result is compared with a [reference](../book/glossary.md#reference),
# which is a loop whose gradients are known to be right.


# %% tags=["folded"]
# Build the workbench
def plain_numbers(encoder, classifier, optimizer, images, labels):
    numbers = torch.tensor(encoder(images).tolist()).to(device)
    for row, target in zip(numbers.split(1), labels.split(1)):
        optimizer.zero_grad()
        F.cross_entropy(classifier(row), target).backward()
        optimizer.step()


NO_GRAD, DETACH = "Encode under `no_grad`", "Detach the features"
FREEZE, KEEP = "Freeze the encoder afterwards", "Add `retain_graph=True`"
bench = lessons.workbench(
    tiny_loop,
    {
        NO_GRAD: {
            "features = encoder(images)": "with torch.no_grad():\n    features = encoder(images)"
        },
        FREEZE: {"dataset = ": "encoder.eval().requires_grad_(False)\ndataset = "},
        DETACH: {"dataset = ": "features = features.detach()\ndataset = "},
        KEEP: {"loss.backward()": "loss.backward(retain_graph=True)"},
    },
    setup=tiny,
    reference=plain_numbers,
    reference_is="a loop whose features were copied through a Python list, so they have no graph",
)
bench

# %% tags=["check", "shows-no-grad-and-detach-match-the-reference"]
# Check the verdict on each edit
for label in (NO_GRAD, DETACH):
    assert bench[label].verdict == "same" and not bench[label].waste
assert "second time" in bench[FREEZE].error.message
assert bench[KEEP].verdict == "same" and bench[KEEP].waste.kind == "stray gradients"
assert bench[KEEP].nodes_run > 1.3 * bench[NO_GRAD].nodes_run

# %% [markdown]
# - **[Detaching](../book/glossary.md#detach) the features is right.** It gives the same gradients
#   as `no_grad`. Use it when you already have the features and do not want to compute them again.
# - **Freezing the encoder afterwards still fails.** To *freeze* a model is to call
#   `requires_grad_(False)` on it. But the graph was recorded when the encoder ran, and neither that
#   call nor `eval()` removes it.
# - **`retain_graph=True` is wasteful.** On fresh features, the classifier gets the right gradients.
#   But every batch also [runs backward through the encoder](#the-cost-of-retaining-the-graph), and
#   nothing uses the result.
#
# Now suppose that the encoder should train. In the next figure, the optimizer holds both
# models, and the reference encodes all the images again before every step.


# %% tags=["folded"]
# Compare the gradients when the encoder should train
def encode_all_again(encoder, classifier, optimizer, images, labels):
    for row in (0, 1):
        features = encoder(images)
        outputs = classifier(features[row])
        loss = F.cross_entropy(outputs, labels[row])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def tiny_with_both():
    things = tiny()
    things["optimizer"].add_param_group({"params": things["encoder"].parameters()})
    return things


edits = {
    "no_grad": """
-features = encoder(images)
+with torch.no_grad():
+    features = encoder(images)
""",
    "retain_graph=True": """
-loss.backward()
+loss.backward(retain_graph=True)
""",
    "encoder inside the loop": """
-features = encoder(images)
-dataset = TensorDataset(features, labels)
+dataset = TensorDataset(images, labels)
 ...
-outputs = classifier(inputs)
+outputs = classifier(encoder(inputs))
""",
}
versions = {name: lessons.patched(tiny_loop, diff) for name, diff in edits.items()}
lab = bt.compare(
    {"no edit": tiny_loop, **versions, "encode all again": encode_all_again},
    setup=tiny_with_both,
    reference="encode all again",
)
lab

# %% tags=["check", "shows-only-encoding-in-the-loop-trains-the-encoder"]
# Check that only the encoder inside the loop gets the right gradients
assert lab["encoder inside the loop"].verdict == "same"
assert lab["no_grad"].verdict == lab["retain_graph=True"].verdict == "wrong"
assert lab["no_grad"].gradients["encoder.0.weight"] == "missing"
assert lab["retain_graph=True"].gradients["encoder.0.weight"] == "different"

# %% [markdown]
# This time `no_grad` is wrong, because the encoder gets no gradient. `retain_graph=True` is wrong
# too, because every batch uses features from before the first step. If the encoder has more than
# one linear layer, `retain_graph=True` raises
# [the in-place error](02-what-retain-graph-costs.ipynb#the-in-place-error) instead. The right edit
# is to call the encoder inside the loop.

# %% tags=["check", "shows-retaining-with-a-deeper-encoder-raises"]
# Check that a deeper encoder raises the in-place error
deeper = nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 8)).to(device)
with bt.expect_error("modified by an inplace operation", brief=True):
    lessons.patched(no_grad_for_both, RETAIN)(deeper, copy.deepcopy(untrained), images, labels)

# %% [markdown]
# ## Key points
#
# - A model's output keeps its graph, even inside a dataset and a loader.
# - If your loop works on random data, print the `grad_fn` of a real batch's inputs and targets.
# - If the very first batch fails, an earlier backward has freed the saved tensors, perhaps in
#   another cell. `retain_graph=True` cannot bring them back.
# - If the encoder has finished training, compute the features under `torch.no_grad()`.
# - If the encoder should train, call it inside the loop. `no_grad` would silently stop its training.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Predict the failing batch
#
# Here, 96 images go through the encoder in three chunks of 32. The loader does not shuffle, so each
# batch holds exactly one chunk.
#
# ```python
# features = torch.cat([encoder(chunk) for chunk in images.split(32)])
# loader = DataLoader(TensorDataset(features, labels), batch_size=32)
# for epoch in range(2):
#     for inputs, targets in loader:
#         F.cross_entropy(classifier(inputs), targets).backward()
# ```
#
# The loop would call `backward` six times. Which call is the first to fail? Answer with a number
# from 1 to 6, or with 0 if none fails.

# %% tags=["starter"]
answer = None

lessons.check("04-failing-batch", answer)

# %% [markdown] tags=["hint"]
# Sketch the first batch's graph. Which node do its rows come from, and what are that node's inputs?

# %% tags=["solution"]
answer = 2

lessons.check("04-failing-batch", answer)

# %% [markdown] tags=["solution"]
# `torch.cat` joins the three graphs at one node. The first batch's backward runs that node, and
# then the encoder's nodes for all three chunks. Two chunks only get a gradient of zeros, but their
# saved tensors are freed too. So the second call fails.

# %% [markdown] tags=["exercise"]
# ### Train one part of the encoder
#
# This encoder has two parts. `backbone` has finished training, and should get no gradient.
# `adapter` should train together with `classifier`, and `optimizer` holds the parameters of both.
# Repair the function, and keep the size and the order of the batches.


# %% tags=["starter"]
def fine_tune(backbone, adapter, classifier, optimizer, images, labels):
    features = adapter(backbone(images))
    loader = DataLoader(TensorDataset(features, labels), batch_size=8)
    for inputs, targets in loader:
        loss = F.cross_entropy(classifier(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("04-half-trained", fine_tune)

# %% [markdown] tags=["hint"]
# Imagine that you run both parts again after a step. Which part gives the same output as before?


# %% tags=["solution"]
def fine_tune(backbone, adapter, classifier, optimizer, images, labels):
    with torch.no_grad():
        features = backbone(images)
    loader = DataLoader(TensorDataset(features, labels), batch_size=8)
    for inputs, targets in loader:
        loss = F.cross_entropy(classifier(adapter(inputs)), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("04-half-trained", fine_tune)

# %% [markdown] tags=["solution"]
# The backbone's output never changes, so you can store it without a graph. The adapter's output
# changes with each step, so you must compute it inside the loop.

# %% [markdown]
# ## Going further
#
# ### Targets that came from a model
#
# The targets can have a graph too. In knowledge distillation, for example, a *student* model learns
# to copy the predictions of a trained *teacher* model. Here is the `grad_fn` of one batch's inputs
# and targets in that case, and the error that training raises:


# %% tags=["folded"]
# Train a student on a teacher's predictions
def distill(teacher, student, optimizer, images):
    predictions = teacher(images).softmax(dim=1)
    dataset = TensorDataset(images, predictions)
    for inputs, targets in DataLoader(dataset, batch_size=64):
        loss = F.cross_entropy(student(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


teacher = copy.deepcopy(nn.Sequential(encoder, untrained))
repaired(teacher[0], teacher[1], images, labels, epochs=2)
teacher.zero_grad()


def classroom():
    student = nn.Linear(64, 10).to(device)
    return {
        "teacher": copy.deepcopy(teacher),
        "student": student,
        "optimizer": torch.optim.SGD(student.parameters(), lr=0.5),
        "images": images[:128],
    }


loader = DataLoader(TensorDataset(images, teacher(images).softmax(dim=1)), batch_size=64)
inputs, targets = next(iter(loader))
print(inputs.grad_fn, targets.grad_fn)

with bt.expect_error("second time", brief=True):
    distill(**classroom())

# %% [markdown]
# The inputs are plain images, so you would miss the bug if you looked only at them. The teacher has
# finished training, so the fix is the same:
#
# ```diff teacher-under-no-grad
# -predictions = teacher(images).softmax(dim=1)
# +with torch.no_grad():
# +    predictions = teacher(images).softmax(dim=1)
#  dataset = TensorDataset(images, predictions)
# ```


# %% tags=["check", "shows-targets-can-have-a-graph"]
# Check that printing finds the targets' graph, and that the fix is right
def frozen_teacher(teacher, student, optimizer, images):
    teacher.requires_grad_(False)
    for rows in images.split(64):
        optimizer.zero_grad()
        F.cross_entropy(student(rows), teacher(rows).softmax(dim=1)).backward()
        optimizer.step()


of_inputs, of_targets = printed_for(*loader.dataset.tensors)
assert of_inputs is None and of_targets is not None
advised = lessons.patched(distill, "{{teacher-under-no-grad}}")
checked = bt.compare(
    {"advised": advised, "frozen": frozen_teacher}, setup=classroom, reference="frozen"
)
assert checked["advised"].verdict == "same"

# %% [markdown]
# ### Failing on the first batch, the second batch or the second epoch
#
# The batch on which your loop fails tells you how the features were made. The table shows where two
# epochs of training fail, on three kinds of features, without and with `retain_graph=True`.


# %% tags=["folded"]
# Find the first batch that fails
def first_failure(rows, retain):
    classifier = copy.deepcopy(untrained)
    optimizer = torch.optim.SGD(classifier.parameters(), lr=0.5)
    loader = DataLoader(list(zip(rows, labels)), batch_size=4)
    for epoch in (1, 2):
        for number, (inputs, targets) in enumerate(loader, start=1):
            optimizer.zero_grad()
            try:
                F.cross_entropy(classifier(inputs), targets).backward(retain_graph=retain)
            except RuntimeError as error:
                if "second time" not in str(error):
                    raise
                return f"epoch {epoch}, batch {number}"
            optimizer.step()
    return "no error"


sources = {
    "left over from training": lambda: features[:16],
    "fresh, one encoder call": lambda: encoder(images[:16]),
    "fresh, one call per image": lambda: [encoder(image) for image in images[:16]],
}
failures = {
    name: (first_failure(make(), retain=False), first_failure(make(), retain=True))
    for name, make in sources.items()
}
print(f"{'The features are':28}{'backward()':19}retain_graph=True")
for name, (plain, retained) in failures.items():
    print(f"{name:28}{plain:19}{retained}")

# %% tags=["check", "shows-when-each-dataset-fails"]
# Check the table
assert list(failures.values()) == [
    ("epoch 1, batch 1", "epoch 1, batch 1"),
    ("epoch 1, batch 2", "no error"),
    ("epoch 2, batch 1", "no error"),
]

# %% [markdown]
# In the last row, each image has a graph of its own. So no node runs twice until the images come
# back in the second epoch.
#
# In a notebook, even fresh features can fail on the first batch. Suppose that your loop fails, so
# you add `retain_graph=True` and run only that cell again. It is too late, because the first try
# has already freed the saved tensors:

# %% tags=["folded"]
# Try twice with the same features
rows = encoder(images[:16])
tries = first_failure(rows, retain=False), first_failure(rows, retain=True)
print("The first try fails in", tries[0])
print("The second try, with retain_graph=True, fails in", tries[1])

# %% tags=["check", "shows-adding-the-flag-afterwards-is-too-late"]
# Check that the second try fails earlier
assert tries == ("epoch 1, batch 2", "epoch 1, batch 1")

# %% [markdown]
# ### Errors in DataLoader workers
#
# With `num_workers=1` or more, the loader makes its batches in other processes, called *workers*.
# Then a dataset whose tensors still have a graph fails before you reach `backward`. The message
# depends on how Python starts the worker processes.
#
# On Linux, up to Python 3.13, the default method is `fork`. The worker stacks each batch directly
# into shared memory, and PyTorch cannot record that operation in a graph:


# %% tags=["folded", "shows-a-forked-worker-cannot-stack"]
# Load batches with a worker that is started by fork
def fetch_with_worker(features, start_method):
    # A forked worker cannot use CUDA tensors. Moving a tensor to the CPU keeps its graph.
    loader = DataLoader(
        TensorDataset(features.cpu()),
        batch_size=4,
        num_workers=1,
        multiprocessing_context=start_method,
        timeout=60,
    )
    with warnings.catch_warnings():
        # Python 3.12 and later warn about any fork of a process with threads.
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        return list(loader)


if sys.platform == "linux":
    with bt.expect_error("functions with out=... arguments don't support"):
        fetch_with_worker(encoder(images[:8]), "fork")
else:
    print("Not run: fork is missing on Windows, and unsafe on macOS.")

# %% [markdown]
# The default is `spawn` on macOS and Windows, and `forkserver` on Linux from Python 3.14. Both
# methods send a copy of the dataset to the worker, and PyTorch refuses to send a tensor that has a
# graph. The message calls it a "non-[leaf](../book/glossary.md#leaf) tensor":

# %% tags=["folded"]
# Load batches with a worker that is started by spawn
with bt.expect_error("Cowardly refusing to serialize non-leaf"):
    fetch_with_worker(encoder(images[:8]), "spawn")

# %% tags=["check", "shows-a-spawned-worker-cannot-receive-a-graph"]
# Check both methods that send a copy
for method in {"spawn", "forkserver"}.intersection(multiprocessing.get_all_start_methods()):
    with bt.expect_error("Cowardly refusing to serialize non-leaf", brief=True):
        fetch_with_worker(encoder(images[:8]), method)

# %% [markdown]
# If you turn the workers off, you get the "second time" error instead. All three messages have the
# same cause and [the same fix](#the-fix). If you use workers with a GPU, also keep the dataset on
# the CPU, and move each batch to the GPU inside the loop.

# %% tags=["check", "shows-a-worker-loads-features-without-a-graph"]
# Check that a worker delivers features that were made under no_grad
if sys.platform == "linux":
    with torch.no_grad():
        rows = encoder(images[:8])
    delivered = torch.cat([batch for (batch,) in fetch_with_worker(rows, "fork")])
    assert torch.equal(delivered, rows.cpu())

# %% [markdown]
# ### The cost of retaining the graph
#
# One call of the encoder made the features of the whole dataset. So with `retain_graph=True`, each
# small batch sends a gradient for the *whole dataset* back through the encoder. That takes work
# and memory in every iteration.

# %% tags=["folded"]
# Measure the memory for several sizes of the dataset
sizes = [128, 256, 512]
peaks = [
    lessons.explore_memory(
        {"no_grad": repaired, "retain_graph=True": retaining},
        setup=lambda size=size: setup(samples=size),
    ).peaks
    for size in sizes
]
with lessons.plot("Memory grows faster with the dataset when the graph is retained") as axes:
    for name in ("no_grad", "retain_graph=True"):
        axes.plot(sizes, [each[name][-1] / 1024 for each in peaks], marker="o", label=name)
    axes.set(xlabel="images in the dataset", ylabel="peak tensor memory (KiB)", ylim=0)
    axes.legend()

# %% [markdown]
# The plot shows the most [tensor memory](../book/glossary.md#tensor-memory) that the last iteration
# needs. Both loops, with `no_grad` and with `retain_graph=True`, store the features, so both lines
# rise. The batch size is always the same, but with `retain_graph=True` the gradients grow with the
# dataset too.

# %% tags=["check", "shows-retaining-needs-more-memory"]
# Check that retaining needs more memory, and that the gap grows with the dataset
assert min(peaks[-1]["retain_graph=True"]) > 1.3 * peaks[-1]["no_grad"][-1]
gaps = [each["retain_graph=True"][-1] - each["no_grad"][-1] for each in peaks]
assert gaps[-1] > 2 * gaps[0] > 0

# %% tags=["check", "shows-retaining-runs-the-whole-dataset-for-each-batch"]
# Check the size of the gradient that each batch sends into the encoder
rows, shapes = encoder(images[:256]), []
rows.register_hook(lambda gradient: shapes.append(tuple(gradient.shape)))
broken(copy.deepcopy(untrained), rows, labels[:256], epochs=1)
assert shapes == [(256, 8)] * 4

# %% [markdown]
# ### A ReLU before cross-entropy
#
# The classifier in the forum question has a second problem, which has nothing to do with the graph.
# Its last layer gives one score for each digit, called a *logit*. These logits go through a ReLU
# before they reach the cross-entropy loss. Here is a classifier like that, for the pixels of the digits.


# %%
class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(64, 200)
        self.last = nn.Linear(200, 10)

    def forward(self, images):
        hidden = F.relu(self.hidden(images))
        return F.relu(self.last(hidden))


# %%
lessons.predict(
    "What does the ReLU on the last line do to training?",
    {
        "Some digits are never learned": "A ReLU passes no gradient to a negative logit. If a "
        "digit's logit is negative on all its images, none of them can make it larger.",
        "Nothing, because the largest logit still wins": "That is true for a prediction, if some "
        "logit is positive. But training also needs gradients for the negative logits.",
        "It raises an error": "Any real numbers are valid logits, so there is no error.",
    },
    answer="Some digits are never learned",
)


# %% tags=["folded"]
# Train with and without the last ReLU, from four random starts
def fit(kind, seed, rate):
    torch.manual_seed(seed)
    model = kind().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for epoch in range(10):
        for inputs, targets in zip(images.split(64), labels.split(64)):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    return model


def dead_digits(model):
    own_logit = model(images).gather(1, labels[:, None])[:, 0]
    return sorted(set(range(10)) - set(labels[own_logit > 0].tolist()))


WithoutRelu = lessons.patched(Classifier, "{{remove-the-relu}}")
pairs = [(fit(WithoutRelu, seed, 0.1), fit(Classifier, seed, 0.1)) for seed in range(4)]
print("Accuracy on test digits")
print("no ReLU   with ReLU   dead digits")
for plain, clipped in pairs:
    dead = ", ".join(map(str, dead_digits(clipped))) or "none"
    print(f"{accuracy(plain):<10.2f}{accuracy(clipped):<12.2f}{dead}")

# %% tags=["check", "shows-relu-on-logits-kills-classes"]
# Check the table, and the repaired classifier's gradient against the formula
gaps = [accuracy(plain) - accuracy(clipped) for plain, clipped in pairs]
assert sum(gaps) / len(gaps) > 0.05
assert any(dead_digits(clipped) for _, clipped in pairs)
assert not any(dead_digits(plain) for plain, _ in pairs)

for kind, is_right in [(WithoutRelu, True), (Classifier, False)]:
    model = kind().to(device)
    F.cross_entropy(model(images), labels).backward()
    chances = model.last(model.hidden(images).relu()).softmax(dim=1)
    wanted = (chances - torch.eye(10).to(device)[labels]).mean(dim=0)
    assert bool((model.last.bias.grad - wanted).norm() < 0.01 * wanted.norm()) == is_right

# %% [markdown]
# Each row starts from different random weights. We call a digit, such as 4, *dead* if the logit for
# 4 is negative on every image of a 4. The ReLU passes no gradient to a negative logit, so those
# images can no longer teach the model. Remove that ReLU:
#
# ```diff remove-the-relu
# -return F.relu(self.last(hidden))
# +return self.last(hidden)
# ```
#
# The table uses a learning rate of 0.1. The question's rate of 0.001 hides this bug, because after
# ten epochs neither model has learned much:

# %% tags=["folded"]
# Train both with the small learning rate
plain, clipped = fit(WithoutRelu, 0, 0.001), fit(Classifier, 0, 0.001)
print(f"Accuracy: {accuracy(plain):.2f} with no ReLU, {accuracy(clipped):.2f} with it")

# %% tags=["check", "shows-a-small-learning-rate-hides-the-relu"]
# Check that both are poor, and alike
assert accuracy(plain) < 0.4 and abs(accuracy(plain) - accuracy(clipped)) < 0.1

# %% [markdown]
# ### Further reading
#
# - [`torch.no_grad`](https://docs.pytorch.org/docs/stable/generated/torch.no_grad.html) and
#   [`Tensor.detach`](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.detach.html) in
#   PyTorch's documentation.
# - [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) explains how
#   `no_grad`, `requires_grad` and `eval()` differ.
# - [`torch.utils.data`](https://docs.pytorch.org/docs/stable/data.html) explains how a
#   `DataLoader` makes batches and starts its workers.
