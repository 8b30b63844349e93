# ---
# jupyter:
#   chapter:
#     description: You call backward once, retain_graph=True does not help, and PyTorch still says
#       "Trying to backward through the graph a second time". The graph is in your dataset.
#     minutes: 25
#     rule: If a batch has a `grad_fn`, the dataset carries a graph. Make features under
#       `torch.no_grad()`, or run the encoder in the loop.
#     objectives:
#     - Test whether a batch brings a graph into the loop.
#     - Explain why `retain_graph=True` cannot help the call that fails.
#     - Tell from the failing iteration where the old graph comes from.
#     - Choose between fixed features and an encoder that trains.
#     misconceptions:
#     - A second time means two backward lines in my loop. The first backward may be in another
#       cell, or be the same line one batch earlier.
#     - A dataset holds only numbers. It holds tensors, and a tensor keeps its graph through
#       indexing, stacking and moving.
#     - The flag belongs on the call that fails. It helps only later calls, and brings back
#       nothing that was freed.
# ---

# %% [markdown]
# # Backward only once, and it still fails

# %% [markdown] tags=["slide"]
# ## The short answer
#
# > RuntimeError: Trying to backward through the graph a second time
#
# Your loop has one `backward`, and it may fail even with `retain_graph=True`. Print a batch's
# `grad_fn`. If it is not `None`, your data still leads into a graph, usually that of the model
# which made it.
#
# ```diff
# - features = encoder(images)
# + with torch.no_grad():
# +     features = encoder(images)
#   loader = DataLoader(TensorDataset(features, labels), batch_size=64)
# ```
#
# If the encoder should train too, call it inside the loop instead.
# Not your case? See [which of these is your loop?](../book/index.md#which-of-these-is-your-loop)

# %% [markdown] tags=["teacher"]
# Point out that the diff does not touch the training loop. Ask who has ever saved one model's
# outputs to train another on them.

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
from torchviz import make_dot

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## A loop with nothing wrong in it
#
# A forum question shows a small classifier and a textbook training loop. It fails with this error,
# even with `retain_graph=True`. Here is such a loop.


# %%
def train(classifier, optimizer, loader, retain=False):
    for batch, targets in loader:
        loss = F.cross_entropy(classifier(batch), targets)
        optimizer.zero_grad()
        loss.backward(retain_graph=retain)
        optimizer.step()


def new_classifier():
    classifier = nn.Linear(32, 10).to(device)
    return classifier, torch.optim.SGD(classifier.parameters(), lr=0.5)


# %% [markdown]
# The reply runs the same loop on random numbers, and it works.

# %% tags=["shows-random-data-works"]
torch.manual_seed(0)
noise = torch.randn(40, 32).to(device)
guesses = torch.randint(10, (40,)).to(device)
classifier, optimizer = new_classifier()
before = classifier.weight.detach().clone()

train(classifier, optimizer, DataLoader(TensorDataset(noise, guesses), 4))

assert not torch.equal(classifier.weight, before)
print("The loop ran, and the weights moved.")

# %% [markdown]
# The discussion ends there, with no cause found. But the reply has narrowed it down: the model and
# the loop are the same, so look at the data.
#
# The question does not show how its data was made, so **the cause below is inferred**. The clue is
# that the classifier's input size is named after a bottleneck, which suggests that the inputs come
# from an autoencoder.
#
# ## The cell that was not posted
#
# Take scikit-learn's digits, which are 8 by 8 pixels, and keep some aside for testing.

# %%
digits = load_digits()
order = torch.randperm(len(digits.target))
all_images = (torch.tensor(digits.data).float() / 16)[order].to(device)
all_labels = torch.tensor(digits.target).long()[order].to(device)
images, test_images = all_images[:1280], all_images[1280:]
labels, test_labels = all_labels[:1280], all_labels[1280:]

# %% [markdown]
# Train an autoencoder to squeeze each image into 32 features. When it is done, the variable
# `features` is right there, so it goes into a dataset.

# %%
encoder = nn.Sequential(nn.Linear(64, 32), nn.Tanh()).to(device)
decoder = nn.Linear(32, 64).to(device)
adam = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 0.01)

for _ in range(100):
    features = encoder(images)
    adam.zero_grad()
    F.mse_loss(decoder(features), images).backward()
    adam.step()

loader = DataLoader(TensorDataset(features, labels), batch_size=64)

# %%
lessons.predict(
    "You train a new classifier on this loader, with `retain_graph=True`. What happens?",
    {
        "It runs": "The flag keeps a call from freeing saved tensors. It cannot bring back "
        "those that the autoencoder's backward has freed.",
        "It fails on the first batch": "The batch leads into the encoder's graph, and the "
        "autoencoder's last backward has already freed that graph's saved tensors.",
        "It fails on the second batch": "That would need this loop to do the freeing. The "
        "saved tensors were gone before it began.",
    },
    answer="It fails on the first batch",
)

# %% tags=["shows-freed-features-fail-on-the-first-batch"]
classifier, optimizer = new_classifier()
before = classifier.weight.detach().clone()

with bt.expect_error("second time"):
    train(classifier, optimizer, loader, retain=True)

assert torch.equal(classifier.weight, before)  # not one step was taken

# %% [markdown]
# That is the asker's symptom: the message advises a flag that is already there.
#
# ## The graph in the dataset
#
# One line finds it. Plain data has no `grad_fn`.

# %% tags=["shows-a-batch-has-a-graph"]
batch, targets = next(iter(loader))
assert batch.grad_fn is not None and noise.grad_fn is None
print("random data:", noise.grad_fn)
print("this batch: ", batch.grad_fn.name())

# %% [markdown]
# A `DataLoader` picks rows and stacks them. Autograd records both, as it does any other operation.
# Here is the graph of the loss for a batch of two.

# %%
batch, targets = next(iter(DataLoader(loader.dataset, batch_size=2)))
loss = F.cross_entropy(classifier(batch), targets)
both = nn.ModuleDict({"encoder": encoder, "classifier": classifier})
lessons.show_dot(make_dot(loss, params=dict(both.named_parameters())))

# %% [markdown]
# The loop never calls the encoder, yet the encoder's parameters are in its graph. Backward does not
# stop at the classifier's input, and does not know what the optimizer holds. It goes on through the
# stack and the two selected rows, into nodes that were made in another cell.
#
# To see what is freed, shrink the story to one backward for the autoencoder and one for the
# classifier. `setup` gives each experiment its own models and a few images.


# %%
def setup(samples=16):
    own_encoder = copy.deepcopy(encoder)
    own_encoder.zero_grad()
    classifier, optimizer = new_classifier()
    return {
        "encoder": own_encoder,
        "decoder": copy.deepcopy(decoder),
        "classifier": classifier,
        "optimizer": optimizer,
        "images": images[:samples],
        "labels": labels[:samples],
    }


def two_cells(encoder, decoder, classifier, images, labels):
    features = encoder(images)
    F.mse_loss(decoder(features), images).backward()

    loss = F.cross_entropy(classifier(features[:2]), labels[:2])
    loss.backward(retain_graph=True)


# %% tags=["slide"]
lessons.three_states(two_cells, setup=setup)

# %% [markdown] tags=["teacher"]
# Have the class find the tanh node in all three pictures. Ask which call freed its saved tensor,
# and which call has the flag. They are different calls.

# %% [markdown]
# The tanh node saved its result, and the autoencoder's backward
# [freed it](01-what-backward-frees.ipynb). The carrier is `features`: through it, the classifier's
# new graph leads to that same node. "A second time" is about that node, however few `backward`
# calls your loop has.
#
# ## Fresh features fail too
#
# Suppose that you encode the images again after the autoencoder's training. No backward has been
# through this graph.


# %%
def fresh(encoder, classifier, optimizer, images, labels):
    features = encoder(images)
    loader = DataLoader(TensorDataset(features, labels), batch_size=2)
    for batch, targets in loader:
        loss = F.cross_entropy(classifier(batch), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
lessons.predict(
    "No image is in two batches. How far does `fresh` get?",
    {
        "To the end": "The rows differ, but one call of the encoder made them all, so they "
        "share its nodes.",
        "It fails on the first batch": "Nothing has freed the encoder's saved tensors yet.",
        "It fails on the second batch": "The first batch's backward runs the encoder's nodes, "
        "and frees what they saved for all the rows.",
    },
    answer="It fails on the second batch",
)

# %% tags=["slide", "shows-fresh-features-raise"]
stepper = bt.replay(fresh, setup=setup)
assert "second time" in stepper.error.message
stepper

# %% [markdown] tags=["teacher"]
# Stop just after the first backward. Ask which nodes the next batch will make anew, and which it
# will share with this one.

# %% [markdown]
# So the batch on which the loop fails tells you something about the data. This helper trains for
# two epochs of four batches, and reports the first batch that fails.


# %%
def first_failure(rows, retain):
    classifier, optimizer = new_classifier()
    loader = DataLoader(list(zip(rows, labels)), batch_size=4)
    for epoch in (1, 2):
        for number, pair in enumerate(loader, start=1):
            try:
                train(classifier, optimizer, [pair], retain)
            except RuntimeError as error:
                assert "second time" in str(error)
                return f"epoch {epoch}, batch {number}"
    return "runs"


# %% tags=["shows-when-each-dataset-fails"]
sources = {
    "left over from training": lambda: features[:16],
    "one fresh encoder call": lambda: encoder(images[:16]),
    "one call for each image": lambda: [encoder(one) for one in images[:16]],
}
outcomes = []
print(f"{'features':26}{'no flag':19}retain_graph=True")
for name, make in sources.items():
    plain, retained = first_failure(make(), False), first_failure(make(), True)
    outcomes.append((plain, retained))
    print(f"{name:26}{plain:19}{retained}")

assert outcomes == [
    ("epoch 1, batch 1", "epoch 1, batch 1"),
    ("epoch 1, batch 2", "runs"),
    ("epoch 2, batch 1", "runs"),
]

# %% [markdown]
# With a graph for each image, nothing is visited twice until the second epoch.
#
# In a notebook there is a second way to the asker's symptom. You run the loop on fresh features and
# it fails. You add the flag, and run only the loop's cell again. But the first attempt has already
# freed the saved tensors.

# %% tags=["shows-adding-the-flag-afterwards-is-too-late"]
rows = encoder(images[:16])
first_try = first_failure(rows, retain=False)
second_try = first_failure(rows, retain=True)

assert (first_try, second_try) == ("epoch 1, batch 2", "epoch 1, batch 1")
print("first try, no flag:  ", first_try)
print("again, with the flag:", second_try)

# %% [markdown]
# ## The same bug with worker processes
#
# With `num_workers=1`, you do not get as far as backward. The message depends on how Python starts
# the worker. This dataset stays on the CPU, since a forked worker cannot use CUDA tensors; `.cpu()`
# keeps the graph.


# %%
def fetch_with_worker(features, start_method):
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


# %% [markdown]
# `fork` is the default on Linux up to Python 3.13. The worker inherits the dataset, and stacks each
# batch straight into shared memory with `out=`, which autograd does not support.

# %% tags=["shows-a-forked-worker-cannot-stack"]
if sys.platform == "linux":
    with bt.expect_error("functions with out=... arguments don't support"):
        fetch_with_worker(encoder(images[:8]), "fork")
else:
    print("Not run: fork is missing on Windows, and unsafe on macOS.")

# %% [markdown]
# `spawn` is the default on macOS and Windows, and `forkserver` on Linux from Python 3.14. Both
# pickle the dataset to send it to the worker. A graph cannot be sent, so the error comes from your
# own process, before the worker starts.

# %% tags=["shows-a-spawned-worker-cannot-receive-a-graph"]
for method in ("spawn", "forkserver"):
    if method in multiprocessing.get_all_start_methods():
        print(f"With {method}:")
        with bt.expect_error("Cowardly refusing to serialize non-leaf"):
            fetch_with_worker(encoder(images[:8]), method)

# %% [markdown]
# Setting `num_workers=0` only brings the first error back. All three messages have one cause.
#
# ## The fixes
#
# First decide whether the encoder should train.
#
# ### If the encoder is finished
#
# Then the features are data, and need no graph. Here are four things that you might try, on fresh
# features. The reference takes the features through a Python list, where no graph can follow.


# %%
def batches(inputs, labels, size=8):
    return DataLoader(TensorDataset(inputs, labels), batch_size=size)


def retain(encoder, classifier, optimizer, images, labels):
    features = encoder(images)
    train(classifier, optimizer, batches(features, labels), retain=True)


def freeze_afterwards(encoder, classifier, optimizer, images, labels):
    features = encoder(images)
    encoder.eval().requires_grad_(False)
    train(classifier, optimizer, batches(features, labels))


def detach(encoder, classifier, optimizer, images, labels):
    features = encoder(images).detach()
    train(classifier, optimizer, batches(features, labels))


def no_grad(encoder, classifier, optimizer, images, labels):
    with torch.no_grad():
        features = encoder(images)
    train(classifier, optimizer, batches(features, labels))


def plain_numbers(encoder, classifier, optimizer, images, labels):
    features = torch.tensor(encoder(images).tolist()).to(device)
    train(classifier, optimizer, batches(features, labels))


# %% tags=["slide", "shows-no-grad-and-detach-match-the-reference"]
lab = bt.compare(
    {
        "retain_graph=True": retain,
        "freeze afterwards": freeze_afterwards,
        "detach": detach,
        "no_grad": no_grad,
        "plain numbers": plain_numbers,
    },
    setup=setup,
    reference="plain numbers",
)
assert lab["no_grad"].verdict == lab["detach"].verdict == "same"
assert "second time" in lab["freeze afterwards"].error.message
retained = lab["retain_graph=True"]
assert retained.gradients["classifier.weight"] == "same"
assert retained.gradients["encoder.0.weight"] == "different"
assert retained.nodes_run > 2 * lab["no_grad"].nodes_run
lab

# %% [markdown] tags=["teacher"]
# Take a vote on freezing before you show it. Then open the flag's result: the classifier's
# gradients are right, so the loss curve would never give it away.

# %% [markdown]
# - **`no_grad`** is the fix: it builds no graph. **`detach`** builds one and lets it go, with the
#   same gradients. Use `detach` when the features already exist.
# - **Freezing afterwards** is too late. The graph was recorded when the encoder ran, and `eval()`
#   never turns recording off.
# - **`retain_graph=True`**, there from the start, hides the error. The classifier's gradients are
#   right, but gradients also pile up in an encoder that nothing steps.
#
# The flag has a cost too. The encoder's nodes were made for the whole dataset, so each small batch
# runs a backward pass of the dataset's size.

# %% tags=["shows-retaining-runs-the-whole-dataset-for-each-batch"]
rows = encoder(images[:64])
shapes = []
rows.register_hook(lambda gradient: shapes.append(tuple(gradient.shape)))
train(*new_classifier(), batches(rows, labels[:64], size=16), retain=True)

assert shapes == [(64, 32)] * 4
print("gradients entering the encoder, for batches of 16:", *shapes)

# %% [markdown]
# Those gradients take memory, in every iteration.

# %% tags=["shows-retaining-needs-more-memory"]
memory = lessons.rerun(
    lambda samples: lessons.explore_memory(
        {"retain_graph=True": retain, "no_grad": no_grad},
        setup=lambda: setup(samples),
    ),
    samples=[128, 320, 640, 1280],
)
peaks = memory.result.peaks
assert min(peaks["retain_graph=True"]) > 1.3 * peaks["no_grad"][-1]
memory

# %% [markdown]
# ### If the encoder should train
#
# Then features cannot be stored, because each step changes what they should be. Keep the images in
# the dataset, and encode each batch inside the loop. Every iteration now has a graph of its own.


# %%
def setup_both():
    things = setup()
    parameters = things["encoder"].parameters()
    things["optimizer"].add_param_group({"params": parameters})
    return things


def in_the_loop(encoder, classifier, optimizer, images, labels):
    for batch, targets in batches(images, labels):
        loss = F.cross_entropy(classifier(encoder(batch)), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


bt.replay(in_the_loop, setup=setup_both)

# %% [markdown]
# Compare it with the earlier versions, now that the optimizer holds both models. The reference
# encodes all the images anew before every step.


# %% tags=["shows-only-encoding-in-the-loop-trains-the-encoder"]
def encode_all_again(encoder, classifier, optimizer, images, labels):
    for rows in (slice(0, 8), slice(8, 16)):
        train(classifier, optimizer, [(encoder(images)[rows], labels[rows])])


lab = bt.compare(
    {
        "retain_graph=True": retain,
        "no_grad": no_grad,
        "in the loop": in_the_loop,
        "encode all again": encode_all_again,
    },
    setup=setup_both,
    reference="encode all again",
)
assert lab["in the loop"].verdict == "same"
assert lab["no_grad"].gradients["encoder.0.weight"] == "missing"
assert lab["retain_graph=True"].verdict == "wrong"
lab

# %% [markdown]
# Now `no_grad` is wrong: the encoder gets no gradient. The flag is wrong as well, since every batch
# after the first uses features from before the encoder's steps. It is silent here because this
# one-layer encoder's graph saved no weight. When a saved weight changes, you get
# [the in-place error](02-what-retain-graph-costs.ipynb) instead.
#
# ### Both repairs learn


# %% tags=["shows-both-repairs-learn"]
@torch.no_grad()
def accuracy(model):
    is_right = model(test_images).argmax(dim=1) == test_labels
    return is_right.float().mean().item()


for repair, make in [(no_grad, setup), (in_the_loop, setup_both)]:
    things = make() | {"images": images, "labels": labels}
    del things["decoder"]
    model = nn.Sequential(things["encoder"], things["classifier"])
    untrained = accuracy(model)
    for epoch in range(2):
        repair(**things)
    assert accuracy(model) > 0.8 > 2 * untrained
    print(f"{repair.__name__:12} accuracy {untrained:.2f} -> {accuracy(model):.2f}")

# %% [markdown]
# ## A second bug, with no error
#
# The classifier in the question also has a ReLU after its last layer, so `cross_entropy` never sees
# a negative logit. Try a classifier of that shape on the pixels, with and without it.


# %%
def fit(last_layer, seed, rate):
    torch.manual_seed(seed)
    layers = nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 10), last_layer
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for epoch in range(10):
        train(model, optimizer, zip(images.split(64), labels.split(64)))
    return model


def dead_classes(model):
    """The digits whose logit is positive for none of their own images."""
    own_logit = model(images).gather(1, labels[:, None])[:, 0]
    return sorted(set(range(10)) - set(labels[own_logit > 0].tolist()))


# %%
lessons.predict(
    "What does a ReLU on the logits do to training?",
    {
        "Some digits are never learned": "A negative logit gets no gradient through the "
        "ReLU. If a digit's logit is negative on all its images, none of them can raise it.",
        "Nothing, since the largest logit still wins": "That holds for a prediction with a "
        "positive logit. Training also needs gradients for the negative ones.",
        "It raises an error": "Any real numbers are valid logits, so nothing complains.",
    },
    answer="Some digits are never learned",
)

# %% tags=["shows-relu-on-logits-kills-classes"]
gaps, dead = [], []
print("seed   accuracy   with ReLU   dead classes")
for seed in range(4):
    plain, clipped = fit(nn.Identity(), seed, 0.1), fit(nn.ReLU(), seed, 0.1)
    gaps.append(accuracy(plain) - accuracy(clipped))
    dead.append(dead_classes(clipped))
    assert not dead_classes(plain)
    print(f"{seed:4}{accuracy(plain):11.2f}{accuracy(clipped):12.2f}  ", dead[-1])

assert sum(gaps) / len(gaps) > 0.05 and any(dead)

# %% [markdown]
# The ReLU passes no gradient to a negative logit. Once a digit's logit is negative on all of its
# own images, those images can no longer push it up. Give `cross_entropy` the last linear layer's
# output as it is.
#
# The question's learning rate of 0.001 would hide this bug. After ten epochs on these digits,
# both models have learned so little that their accuracies are close.

# %% tags=["shows-a-small-learning-rate-hides-the-relu"]
plain, clipped = fit(nn.Identity(), 0, 0.001), fit(nn.ReLU(), 0, 0.001)
assert accuracy(plain) < 0.4 and abs(accuracy(plain) - accuracy(clipped)) < 0.1
print(f"accuracy {accuracy(plain):.2f}, with ReLU {accuracy(clipped):.2f}")

# %% [markdown] tags=["slide"]
# ## Key points
#
# - If the loop works on random data, print the real batch's `grad_fn`.
# - A tensor keeps its graph through a dataset and a loader. With workers, that gives other errors.
# - A failure on the very first batch means that an earlier backward did the freeing, perhaps in
#   another cell. `retain_graph=True` cannot undo it.
# - If the encoder is finished, make the features under `torch.no_grad()`.
# - If it should train, call it inside the loop.

# %% [markdown] tags=["teacher"]
# Name three moments of failure: the first batch, the second batch, the second epoch. For each, ask
# the class how the features were made.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Predict the failing batch
#
# To save memory, 96 images go through the encoder in three chunks. The loader does not shuffle.
#
# ```python
# features = torch.cat([encoder(chunk) for chunk in images.split(32)])
# loader = DataLoader(TensorDataset(features, labels), batch_size=32)
# for epoch in range(2):
#     train(classifier, optimizer, loader)
# ```
#
# That makes six backward calls. Which is the first to fail? Answer from 1 to 6, or 0 if none does.

# %% tags=["starter"]
answer = None

lessons.check("04-failing-batch", answer)

# %% [markdown] tags=["hint"]
# Sketch the first batch's graph. Which node do its rows come from, and what are that node's inputs?

# %% tags=["solution"]
answer = 2

lessons.check("04-failing-batch", answer)

# %% [markdown] tags=["solution"]
# `torch.cat` joins the three graphs under one node. The first batch's backward runs that node and
# everything behind it. Two chunks get a gradient of zeros, and their saved tensors are freed all
# the same.

# %% [markdown] tags=["exercise"]
# ### Repair a half-trained pipeline
#
# `backbone` is finished and should get no gradient. `adapter` and `classifier` should both train,
# and `optimizer` holds both. Keep the batches as they are.


# %% tags=["starter"]
def fine_tune(backbone, adapter, classifier, optimizer, images, labels):
    features = adapter(backbone(images))
    for batch, targets in DataLoader(TensorDataset(features, labels), 8):
        loss = F.cross_entropy(classifier(batch), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("04-half-trained", fine_tune)

# %% [markdown] tags=["hint"]
# Which of the two outputs would be the same if you computed it again after a step?


# %% tags=["solution"]
def fine_tune(backbone, adapter, classifier, optimizer, images, labels):
    with torch.no_grad():
        features = backbone(images)
    for batch, targets in DataLoader(TensorDataset(features, labels), 8):
        loss = F.cross_entropy(classifier(adapter(batch)), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("04-half-trained", fine_tune)

# %% [markdown] tags=["solution"]
# The backbone's output never changes, so it is stored without a graph. The adapter's output changes
# with each step, so it is computed in the loop.
