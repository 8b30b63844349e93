# ---
# jupyter:
#   chapter:
#     description: Why the generator's backward raises "Trying to backward through the graph
#       a second time" in a GAN or another adversarial loop, and where to put detach().
#     minutes: 30
#     rule: Give the discriminator's loss `fake.detach()`. After the discriminator's step, call
#       `discriminator(fake)` again, without detach, for the generator's loss.
#     objectives:
#     - Find the part of the graph that two losses share.
#     - Keep the discriminator's backward out of the generator, with `detach()` or `inputs=`.
#     - Explain why the generator stops learning if you detach for both losses.
#     - Recognize a loss term that has no graph and trains nothing.
#     misconceptions:
#     - belief: An optimizer limits backward to its own parameters.
#       truth: Backward does not know about optimizers, and goes to every parameter that the
#         loss depends on.
#     - belief: Any detach stops the generator from learning.
#       truth: The generator learns from its own loss, which uses its output without detach.
#     - belief: Gradient reversal is the same as flipping the labels.
#       truth: It gives the generator another gradient, which becomes very small when the
#         discriminator is confident.
#     - belief: A term that changes the loss also changes the gradient.
#       truth: A term that is computed in NumPy does not.
# ---

# %% [markdown]
# # GAN: two losses share one forward pass

# %% [markdown]
# ## The short answer
#
# The generator's backward raises "Trying to backward through the graph a second time", because the
# discriminator's backward has already gone through the generator. Make two edits:
#
# 1. [Detach](../book/glossary.md#detach) the generator's output for the discriminator's loss, and
#    only for that loss.
# 2. For the generator's loss, call the discriminator again, *after* the discriminator's optimizer
#    [step](../book/glossary.md#step).
#
# ```diff fix-the-gan
#  fake = generator(noise)
# -fake_scores = discriminator(fake)
# +fake_scores = discriminator(fake.detach())
#  ...
#  d_loss.backward()
#  d_optimizer.step()
#
# -g_loss = bce(fake_scores, ones)
# +g_loss = bce(discriminator(fake), ones)
# ```

# %% [markdown]
# Here `bce` is binary cross-entropy. Many loops already call the discriminator again after its
# step, and need only the first edit. One example is this chapter's loop, whose generator turns
# sentences into vectors, called `embeddings`:
#
# ```diff detach
# -d_loss = bce(discriminator(embeddings), languages)
# +d_loss = bce(discriminator(embeddings.detach()), languages)
# ```
#
# If the discriminator gets several outputs of the generator,
# [detach each one](#calling-the-generator-twice). The same detach works if you
# [train the generator first](#training-the-generator-first). If you have no discriminator, see
# [which of these is your loop?](../book/index.md#which-of-these-is-your-loop)

# %% tags=["setup"]
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.utils.flop_counter import FlopCounterMode

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## The loop
#
# This loop comes from a forum question. It trains a text classifier for two languages, and only the
# first language has topic labels. There are three models:
#
# - The **generator** turns each sentence into a vector, called an embedding.
# - The **classifier** predicts the sentence's topic from the embedding.
# - The **discriminator** guesses the sentence's language from the embedding.
#
# `languages` holds a label of 0 or 1 for each sentence. As in a GAN, the generator learns to fool
# the discriminator, so its loss uses the flipped labels, `1 - languages`. The embeddings of the two
# languages then look alike, and the classifier works for both.
#
# Our models are tiny, and we use two numbers in place of each sentence. `d_optimizer` trains the
# discriminator. `g_optimizer` trains the generator and the classifier.

# %% tags=["folded"]
# The models and the data
UNLABELLED = -100  # the label that cross_entropy skips


def make_batch(size=64, hide_topics=True):
    """The first half is in the first language. The second half has no labels."""
    topics = torch.arange(size) % 2
    is_first = torch.arange(size) < size // 2
    languages = is_first.float().unsqueeze(1)
    sentences = 0.3 * torch.randn(size, 2) + 1.5 - 3 * languages
    sentences[:, 0] += 2 * topics - 1
    if hide_topics:
        topics[~is_first] = UNLABELLED
    return sentences.to(device), topics.to(device), languages.to(device)


def setup(iterations=2, depth=1, width=8, bias=False):
    generator = nn.Sequential(nn.Linear(2, width, bias=bias), nn.Tanh())
    for _ in range(depth - 1):
        layer = nn.Linear(width, width, bias=bias)
        nn.init.xavier_normal_(layer.weight)  # keeps a deep generator's gradients from vanishing
        generator.extend([layer, nn.Tanh()])
    generator.to(device)
    classifier = nn.Linear(width, 2, bias=bias).to(device)
    discriminator = nn.Linear(width, 1, bias=bias).to(device)
    return {
        "generator": generator,
        "classifier": classifier,
        "discriminator": discriminator,
        "g_optimizer": torch.optim.SGD([*generator.parameters(), *classifier.parameters()], lr=0.2),
        "d_optimizer": torch.optim.SGD(discriminator.parameters(), lr=0.5),
        "batches": [make_batch() for _ in range(iterations)],
    }


# %%
def broken(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        embeddings = generator(sentences)
        task_loss = F.cross_entropy(classifier(embeddings), topics)

        d_loss = bce(discriminator(embeddings), languages)
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()

        g_loss = task_loss + bce(discriminator(embeddings), 1 - languages)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()


# %%
lessons.predict(
    "Each loss has its own optimizer and one backward call. Where does the loop fail?",
    {
        "At `d_loss.backward()`, in iteration 2": (
            "That would need a graph that is left over from iteration 1. But each iteration "
            "makes new embeddings, and the loop does not get that far."
        ),
        "At `g_loss.backward()`, in iteration 1": (
            "Both losses come from `embeddings`, so both backward calls go through the same "
            "forward pass of the generator."
        ),
        "Nowhere, because each backward stays inside its own model": (
            "Backward does not know about models or optimizers. It goes to every parameter "
            "that the loss depends on."
        ),
    },
    answer="At `g_loss.backward()`, in iteration 1",
)

# %% tags=["folded", "shows-generator-backward-fails"]
# Run the loop
with bt.expect_error("second time"):
    broken(**setup(iterations=1))

# %% [markdown]
# ## The graph
#
# PyTorch records each operation as a [node](../book/glossary.md#node) in a
# [graph](../book/glossary.md#graph). Many nodes keep a value that they need for the gradient, called a
# [saved tensor](../book/glossary.md#saved-tensor). Backward frees the saved tensors of each node that
# it runs. In the pictures, `MmBackward0` (matrix multiply) is the node of a linear layer.

# %% tags=["folded"]
# Draw the graph before backward, after it, and at the error
lessons.three_states(broken, setup=setup)

# %% tags=["check", "shows-discriminator-backward-reaches-generator"]
# Check that the discriminator's backward gives the generator a gradient
models = setup()
sentences, topics, languages = models["batches"][0]
bce(models["discriminator"](models["generator"](sentences)), languages).backward()
assert models["generator"][0].weight.grad.norm() > 0
assert models["classifier"].weight.grad is None

# %% [markdown]
# The graph of `d_loss` does not end at the discriminator. It goes on through `embeddings` into the
# generator, so `d_loss.backward()` frees the generator's saved tensors too. Then `g_loss.backward()`
# needs those same tensors, and they are gone. Press **Next** to see this happen line by line.

# %% tags=["folded"]
# Step through the broken loop
replay = bt.replay(broken, setup=setup)
replay

# %% tags=["check", "shows-replay-ends-in-error"]
# Check that the stepper ends in the error
assert "second time" in replay.error.message

# %% [markdown]
# ## The fix
#
# [`detach()`](../book/glossary.md#detach) returns a tensor with the same values and no graph, so the
# discriminator's backward stops there. `embeddings` itself keeps its graph, and the generator still
# learns from `g_loss`. (The forum's code also has [a second bug](#a-loss-computed-in-numpy-trains-nothing),
# which raises no error.)


# %%
def repaired(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        embeddings = generator(sentences)
        task_loss = F.cross_entropy(classifier(embeddings), topics)

        d_loss = bce(discriminator(embeddings.detach()), languages)  # the fix
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()

        g_loss = task_loss + bce(discriminator(embeddings), 1 - languages)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()


# %% tags=["check", "shows-repaired-replay-runs"]
# Check that the stepper runs the repaired loop to its end
assert bt.replay(repaired, setup=setup).error is None

# %% [markdown]
# ### The same fix in an image GAN
#
# Here the generator turns random noise into a `fake` image, and the discriminator tells fake images
# from `real` ones. We train this loop for a few seconds on 8×8 images of the digits 0 to 3.


# %%
def train_gan(generator, discriminator, g_optimizer, d_optimizer, batches):
    for real, noise in batches:
        ones = torch.ones(len(real), 1, device=real.device)  # 1 means "real"
        fake = generator(noise)
        fake_scores = discriminator(fake.detach())
        d_loss = bce(discriminator(real), ones) + bce(fake_scores, 1 - ones)
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()

        g_loss = bce(discriminator(fake), ones)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()


# %% tags=["folded"]
# Make the GAN, train it, and draw its images
digits = torch.tensor(load_digits(n_class=4).data, dtype=torch.float32) / 8 - 1
test_noise = torch.randn(200, 16, generator=torch.Generator().manual_seed(1)).to(device)
STAGES = [0, 50, 150, 600]


def digit_batches(iterations):
    return [
        (digits[torch.randint(len(digits), (64,))].to(device), torch.randn(64, 16).to(device))
        for _ in range(iterations)
    ]


def setup_gan():
    generator = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh())
    discriminator = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
    return {
        "generator": generator.to(device),
        "discriminator": discriminator.to(device),
        "g_optimizer": torch.optim.Adam(generator.parameters(), lr=0.003, betas=(0.5, 0.99)),
        "d_optimizer": torch.optim.Adam(discriminator.parameters(), lr=0.003, betas=(0.5, 0.99)),
        "batches": digit_batches(3),
    }


def images_at_each_stage(loop):
    torch.manual_seed(0)
    gan, images, done = setup_gan(), [], 0
    for stage in STAGES:
        loop(**gan | {"batches": digit_batches(stage - done)})
        images.append(gan["generator"](test_noise).detach().cpu())
        done = stage
    return images


def draw_rows(axes, rows, labels, columns):
    tiles = torch.stack([row[:columns] for row in rows]).view(len(rows), columns, 8, 8)
    tiles = F.pad(tiles, (1, 1, 1, 1), value=-1)
    axes.imshow(tiles.permute(0, 2, 1, 3).reshape(10 * len(rows), -1), vmin=-1, vmax=1)
    axes.set_yticks([10 * row + 4.5 for row in range(len(rows))], labels)
    axes.set(xticks=[], ylabel="iterations")


made = images_at_each_stage(train_gan)
with lessons.plot("The GAN's images turn from grey noise into digits", size=(5.4, 2.5)) as axes:
    draw_rows(axes, [*made, digits], [*STAGES, "real"], columns=10)

# %% [markdown]
# Each column shows what the generator makes from the same noise as training goes on. It starts with
# grey squares and ends with rough digits. The last row has real images, for comparison.


# %% tags=["check", "shows-the-short-answer-fixes-an-image-gan"]
# Check the short answer on an image GAN, against a loop that has no detach
def broken_gan(generator, discriminator, g_optimizer, d_optimizer, batches):
    for real, noise in batches:
        ones = torch.ones(len(real), 1, device=real.device)
        fake = generator(noise)
        fake_scores = discriminator(fake)
        d_loss = bce(discriminator(real), ones) + bce(fake_scores, 1 - ones)
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()

        g_loss = bce(fake_scores, ones)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def generate_twice(generator, discriminator, g_optimizer, d_optimizer, batches):
    for real, noise in batches:
        on_real = F.softplus(-discriminator(real)).mean()
        update(d_optimizer, on_real + F.softplus(discriminator(generator(noise))).mean())
        update(g_optimizer, F.softplus(-discriminator(generator(noise))).mean())


def gradients_at_each_step(loop, setup):
    torch.manual_seed(0)
    things, seen = setup(), {}

    def record(optimizer, *_):
        parameters = optimizer.param_groups[0]["params"]
        seen.setdefault(optimizer, []).append(torch.cat([p.grad.flatten() for p in parameters]))

    for name in ("g_optimizer", "d_optimizer"):
        things[name].register_step_pre_hook(record)
    loop(**things)
    return seen[things["g_optimizer"]] + seen[things["d_optimizer"]]


def has_gradients_of(loop, reference, setup=setup):
    got, wanted = (gradients_at_each_step(each, setup) for each in (loop, reference))
    return all((a - b).norm() < 2e-3 * b.norm() for a, b in zip(got, wanted, strict=True))


with bt.expect_error("second time", brief=True):
    broken_gan(**setup_gan())
assert has_gradients_of(lessons.patched(broken_gan, "{{fix-the-gan}}"), generate_twice, setup_gan)
assert has_gradients_of(train_gan, generate_twice, setup_gan)

# %% tags=["check", "shows-repaired-gan-learns-digits"]
# Check that the fakes come close to real digits, and that they are not all the same digit
before, after = (torch.cdist(images, digits) for images in (made[0], made[-1]))
assert after.amin(dim=1).mean() < 0.7 * before.amin(dim=1).mean()
assert after.amin(dim=0).mean() < 0.7 * before.amin(dim=0).mean()

# %% [markdown]
# ## The tempting fixes
#
# Other edits also remove the error, and some of them harm training without any warning. Try them on
# the loop from the forum. Each result is compared with a
# [reference](../book/glossary.md#reference), a loop whose gradients are known to be right. Can you
# find two edits that together remove the error, but give wrong gradients?


# %% tags=["folded"]
# The reference, and the workbench
def recompute(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        d_loss = bce(discriminator(generator(sentences)), languages)
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()

        embeddings = generator(sentences)
        task_loss = F.cross_entropy(classifier(embeddings), topics)
        g_loss = task_loss + bce(discriminator(embeddings), 1 - languages)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()


DETACH_D, DETACH_G = "Detach for the discriminator's loss", "Detach for the generator's loss"
RETAIN, STEP_LATE = "Retain the graph", "Move `d_optimizer.step()` here"
bench = lessons.workbench(
    broken,
    {
        DETACH_D: {"(embeddings), languages": "(embeddings.detach()), languages"},
        RETAIN: {"d_loss.backward()": "d_loss.backward(retain_graph=True)"},
        DETACH_G: {"(embeddings), 1 - languages": "(embeddings.detach()), 1 - languages"},
        STEP_LATE: {
            "d_optimizer.step()": "",
            "g_optimizer.zero_grad()": "d_optimizer.step()\ng_optimizer.zero_grad()",
        },
    },
    setup=lambda: setup(iterations=1),
    reference=recompute,
    reference_is="a loop that runs the generator once for each loss",
)
bench

# %% tags=["check", "shows-detaching-both-is-wrong"]
# Check that detaching for both losses gives the generator wrong gradients
assert bench[DETACH_D].verdict == "same"
assert bench[DETACH_D, DETACH_G].verdict == "wrong"
assert bench[DETACH_D, DETACH_G].gradients["generator.0.weight"] == "different"

# %% [markdown]
# ### Detaching for both losses: the generator does not learn
#
# In the image GAN, it looks simpler to detach once, where the image is made. This edit is wrong:
#
# ```diff detach-both
# -fake = generator(noise)
# +fake = generator(noise).detach()
# ```

# %% tags=["folded"]
# Train the image GAN with this edit
gan_detach_both = lessons.patched(train_gan, "{{detach-both}}")
made_detached = images_at_each_stage(gan_detach_both)
with lessons.plot(
    "With the fix the GAN makes digits. With both losses detached its images stay grey.",
    panels=2,
    size=(3.3, 2.0),
) as (left, right):
    draw_rows(left, made, STAGES, columns=6)
    draw_rows(right, made_detached, STAGES, columns=6)
    left.set_title("Detached for d_loss only")
    right.set_title("Detached for both losses")

# %% tags=["check", "shows-detaching-both-never-trains-the-gan"]
# Check that this generator gets no gradient, and that its images do not change
gan = setup_gan()
gan_detach_both(**gan)
assert all(each.grad is None for each in gan["generator"].parameters())
assert all(each.grad is not None for each in gan["discriminator"].parameters())
assert torch.allclose(made_detached[0], made_detached[-1], atol=1e-5)

# %% [markdown]
# There is no error, because `g_loss` still depends on the discriminator's weights. But no gradient
# reaches the generator, so its images never change.
#
# In the forum's loop this mistake is harder to notice, because the generator still learns from
# `task_loss`. You see it when you test the classifier on the second language, which has no topic
# labels. The row "detach both" detaches `embeddings` in both calls of the discriminator:

# %% tags=["folded"]
# Train the forum's loop in both ways, and test the classifier
detach_both = lessons.patched(
    repaired,
    """
-g_loss = task_loss + bce(discriminator(embeddings), 1 - languages)
+g_loss = task_loss + bce(discriminator(embeddings.detach()), 1 - languages)
""",
)


def accuracies(loop):
    torch.manual_seed(0)
    models = setup(iterations=200, bias=True)
    loop(**models)
    sentences, topics, _ = make_batch(1000, hide_topics=False)
    guesses = models["classifier"](models["generator"](sentences)).argmax(dim=1)
    return [half.mean().item() for half in (guesses == topics).float().chunk(2)]


accuracy = {"the fix": accuracies(repaired), "detach both": accuracies(detach_both)}
print(f"{'accuracy':11} {'language 1':>11} {'language 2':>11}")
for name, (first, second) in accuracy.items():
    print(f"{name:11} {first:11.0%} {second:11.0%}")

# %% tags=["check", "shows-repaired-loop-learns-target-language"]
# Check that only the repaired loop learns the second language well
assert min(accuracy["the fix"]) > 0.9 and accuracy["detach both"][0] > 0.9
assert accuracy["the fix"][1] > accuracy["detach both"][1] + 0.05

# %% [markdown]
# ### Retaining the graph: right, but slow
#
# The error message suggests this edit. The person who asked tried it, and training became too slow.
#
# ```diff retain
# -d_loss.backward()
# +d_loss.backward(retain_graph=True)
# ```
#
# Backward now goes through the generator twice, and `g_optimizer.zero_grad()` throws the first result
# away. That costs little in a tiny model, so we now give the generator 24 layers. Compare how many
# nodes backward runs for “detach” and for “retain”.

# %% tags=["folded"]
# Compare one iteration of each version, with a deep generator
retain = lessons.patched(broken, "{{retain}}")
detach = lessons.patched(broken, "{{detach}}")


def setup_deep():
    return setup(iterations=1, depth=24, width=256)


lab = bt.compare(
    {"broken": broken, "run the generator twice": recompute, "detach": detach, "retain": retain},
    setup=setup_deep,
    reference="run the generator twice",
)
lab

# %% [markdown]
# With `retain_graph=True`, backward runs almost twice as many nodes. The forward pass is the same
# in both versions, so the work of a whole iteration grows by less than that:

# %% tags=["folded"]
# Count the arithmetic in one whole iteration
operations = {}
for name, loop in {"detach": detach, "retain": retain}.items():
    models = setup_deep()
    with FlopCounterMode(display=False) as counter:
        loop(**models)
    operations[name] = counter.get_total_flops()
    print(f"{name}: {operations[name] / 1e6:,.0f} million operations")
print(f"Retaining does {operations['retain'] / operations['detach'] - 1:.0%} more work.")

# %% tags=["check", "shows-retaining-is-right-but-wasteful"]
# Check that retaining has the reference's gradients, at a needless cost
assert bench[RETAIN].verdict == lab["retain"].verdict == "same"
assert bench[RETAIN].nodes_run > bench[DETACH_D].nodes_run
assert lab["retain"].waste

# %% tags=["check", "shows-detach-saves-the-generator-pass"]
# Check that the short answer is right, and that it saves a pass through the generator
assert has_gradients_of(detach, recompute) and has_gradients_of(repaired, recompute)
assert lab["detach"].verdict == "same"
assert lab["retain"].nodes_run > 1.6 * lab["detach"].nodes_run
assert operations["retain"] > 1.5 * operations["detach"]

# %% [markdown]
# The gradients are the same, so the extra work is wasted. We also timed a separate script on an
# NVIDIA H200 GPU, with the language model BERT-base as the generator. An iteration took 193 ms with
# `retain_graph=True`, and 118 ms with `detach()`. `retain_graph=True` can also
# [give wrong gradients](#when-retaining-gives-wrong-gradients), if you call `zero_grad()` too
# early.

# %% [markdown]
# ## Key points
#
# - Backward goes to every parameter that the loss depends on, whichever optimizer owns it.
# - Detach the generator's output for the discriminator's loss.
# - Do not detach it for the generator's loss. There is no error, but that loss no longer trains the
#   generator.
# - For the generator's loss, call the discriminator again after the discriminator's step.
# - `retain_graph=True` costs an extra backward pass through the generator.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Repair a GAN that scores its fakes once
#
# This GAN computes both losses first, from the same `fake_scores`. Repair it without
# `retain_graph=True`. The discriminator must step first, and the generator's loss must use the
# *updated* discriminator.


# %% tags=["starter"]
def train(generator, discriminator, g_optimizer, d_optimizer, batches):
    for real, noise in batches:
        ones = torch.ones(len(real), 1, device=device)
        fake_scores = discriminator(generator(noise))
        d_loss = bce(discriminator(real), ones) + bce(fake_scores, 1 - ones)
        g_loss = bce(fake_scores, ones)

        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()

        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()


lessons.check("05-gan-shared-scores", train)

# %% [markdown] tags=["hint"]
# The two losses share the nodes of the generator and also those of the discriminator, so one detach
# is not enough. Give the generator's output a name. Where must the line with `g_loss` go?


# %% tags=["solution"]
def train(generator, discriminator, g_optimizer, d_optimizer, batches):
    for real, noise in batches:
        ones = torch.ones(len(real), 1, device=device)
        fake = generator(noise)
        fake_scores = discriminator(fake.detach())
        d_loss = bce(discriminator(real), ones) + bce(fake_scores, 1 - ones)

        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()

        g_loss = bce(discriminator(fake), ones)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()


lessons.check("05-gan-shared-scores", train)

# %% [markdown] tags=["solution"]
# The detach keeps the first backward out of the generator. The second call of the discriminator makes
# new nodes. It must come after `d_optimizer.step()`, because those nodes save the discriminator's
# weights, and the step changes them.

# %% [markdown] tags=["exercise"]
# ### Who gets a gradient?
#
# `generator`, `classifier`, `discriminator` and `projector` are four new `nn.Linear` layers. Which of
# them have a `.grad` after this code has run once? The argument
# [`inputs=`](#stopping-backward-with-inputs) lists the parameters whose gradients you want. Answer
# with a set of names, such as `{"generator", "projector"}`.
#
# ```python
# embeddings = generator(sentences)
# task_loss = F.cross_entropy(classifier(embeddings), topics)
# d_loss = bce(discriminator(embeddings.detach()), languages)
# spread = projector(embeddings).std().item()
#
# wanted = nn.ModuleList([generator, discriminator, projector])
# (task_loss + d_loss + spread).backward(inputs=list(wanted.parameters()))
# ```

# %% tags=["starter"]
answer = None

lessons.check("05-who-gets-a-gradient", answer)

# %% [markdown] tags=["hint"]
# A parameter gets a gradient only if the graph leads from the loss to it, and it is in `inputs`.

# %% tags=["solution"]
answer = {"generator", "discriminator"}

lessons.check("05-who-gets-a-gradient", answer)

# %% [markdown] tags=["solution"]
# Backward passes through the classifier to reach the generator. The classifier gets no gradient,
# because it is not in `inputs`. The discriminator's weights get a gradient, because the detach only
# stops backward from going on into the generator. The projector is in `inputs`, but `.item()`
# returns a Python number, which has no graph.

# %% [markdown]
# ## Going further
#
# ### The in-place error in a GAN
#
# Suppose that you add the detach, but compute `g_loss` before the discriminator's step:
#
# ```diff loss-before-step
# +g_loss = bce(discriminator(fake), ones)
#  d_optimizer.step()
#
# -g_loss = bce(discriminator(fake), ones)
# ```

# %% tags=["folded", "shows-loss-before-step-raises-in-place-error"]
# Run the image GAN with this edit
loss_before_step = lessons.patched(train_gan, "{{loss-before-step}}")
with bt.expect_error("modified by an inplace operation"):
    loss_before_step(**setup_gan())

# %% tags=["check", "shows-retaining-does-not-cure-the-order"]
# Check that the forum's loop does the same, and that retaining does not help
for switches in [(DETACH_D, STEP_LATE), (RETAIN, STEP_LATE), (DETACH_D, RETAIN, STEP_LATE)]:
    assert "modified by an inplace operation" in bench[switches].error.message

# %% [markdown]
# The nodes of `g_loss` saved the discriminator's weights. The step then overwrote those weights
# [in place](../book/glossary.md#in-place), and backward refuses to use them. `retain_graph=True` does
# not help. Move the line back below `d_optimizer.step()`.
# [The in-place error](02-what-retain-graph-costs.ipynb#the-in-place-error) explains how PyTorch notices the change.
#
# ### Training the generator first
#
# Many GANs update the generator first and the discriminator second. Without a detach, it is then
# `d_loss.backward()` that fails. The detach still belongs in the discriminator's loss:


# %%
def generator_first(generator, discriminator, g_optimizer, d_optimizer, batches):
    for real, noise in batches:
        ones = torch.ones(len(real), 1, device=real.device)
        fake = generator(noise)
        g_loss = bce(discriminator(fake), ones)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()

        fake_scores = discriminator(fake.detach())
        d_loss = bce(discriminator(real), ones) + bce(fake_scores, 1 - ones)
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()


# %% [markdown]
# Keep `d_optimizer.zero_grad()` after `g_loss.backward()`. That backward also leaves gradients on the
# discriminator, and the discriminator's step must not use them.


# %% tags=["check", "shows-detach-works-with-generator-first"]
# Check this order against a loop that has no detach
def both_gradients_first(generator, discriminator, g_optimizer, d_optimizer, batches):
    for real, noise in batches:
        g_loss = F.softplus(-discriminator(generator(noise))).mean()
        d_loss = F.softplus(-discriminator(real)).mean()
        d_loss = d_loss + F.softplus(discriminator(generator(noise))).mean()
        for model, loss in [(generator, g_loss), (discriminator, d_loss)]:
            parameters = list(model.parameters())
            for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters)):
                parameter.grad = gradient
        g_optimizer.step()
        d_optimizer.step()


no_detach = "-fake_scores = discriminator(fake.detach())\n+fake_scores = discriminator(fake)"
clear_early = "-d_optimizer.zero_grad()\n ...\n+d_optimizer.zero_grad()\n g_loss.backward()"
assert has_gradients_of(generator_first, both_gradients_first, setup_gan)
cleared_early = lessons.patched(generator_first, clear_early)
assert not has_gradients_of(cleared_early, both_gradients_first, setup_gan)
with bt.expect_error("second time", brief=True):
    lessons.patched(generator_first, no_detach)(**setup_gan())

# %% [markdown]
# ### Calling the generator twice
#
# Our loop puts both languages in one batch. The forum's code calls the generator once for each
# language, so it has two outputs, `source` and `target`. Detach both of them. If you detach only one,
# you get the same error as before.
#
# ```diff detach-each
# -source_scores = discriminator(source)
# -target_scores = discriminator(target)
# +source_scores = discriminator(source.detach())
# +target_scores = discriminator(target.detach())
#  d_loss = bce(source_scores, ones) + bce(target_scores, zeros)
# ```


# %% tags=["check", "shows-each-generator-output-needs-its-detach"]
# Check the loop with one call of the generator for each language
def two_calls(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        ones, zeros = languages.chunk(2)
        source = generator(sentences.chunk(2)[0])
        task_loss = F.cross_entropy(classifier(source), topics.chunk(2)[0])
        target = generator(sentences.chunk(2)[1])

        source_scores = discriminator(source)
        target_scores = discriminator(target)
        d_loss = bce(source_scores, ones) + bce(target_scores, zeros)
        update(d_optimizer, d_loss)

        g_loss = bce(discriminator(source), zeros) + bce(discriminator(target), ones)
        update(g_optimizer, g_loss + task_loss)


def one_batch(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        update(d_optimizer, 2 * bce(discriminator(generator(sentences)), languages))
        embeddings = generator(sentences)
        task_loss = F.cross_entropy(classifier(embeddings), topics)
        update(g_optimizer, task_loss + 2 * bce(discriminator(embeddings), 1 - languages))


only_one = "-source_scores = discriminator(source)\n+source_scores = discriminator(source.detach())"
for loop in (two_calls, lessons.patched(two_calls, only_one)):
    with bt.expect_error("second time", brief=True):
        loop(**setup())
assert has_gradients_of(lessons.patched(two_calls, "{{detach-each}}"), one_batch)

# %% [markdown]
# ### Stopping backward with inputs
#
# Sometimes `d_loss` comes from code that you cannot edit, so you cannot add a detach. You can repair
# the forum's loop in another way, by telling backward which parameters you want gradients for:
#
# ```diff name-inputs
# -d_loss.backward()
# +d_loss.backward(inputs=list(discriminator.parameters()))
# ```

# %% tags=["folded"]
# Draw the graph before and after this backward
models = setup()
generator, discriminator = models["generator"], models["discriminator"]
sentences, topics, languages = models["batches"][0]
with bt.watch():
    embeddings = generator(sentences)
    d_loss = bce(discriminator(embeddings), languages)

ran = []
embeddings.grad_fn.register_prehook(lambda gradients: ran.append("generator"))
bt.before_after(d_loss, inputs=list(discriminator.parameters()))

# %% tags=["check", "shows-inputs-neither-runs-nor-frees-generator"]
# Check that the generator's nodes were neither run nor freed, and that the gradients are right
assert not ran and generator[0].weight.grad is None
embeddings.sum().backward()  # would raise if the generator's saved tensors were freed
assert ran

assert has_gradients_of(lessons.patched(broken, "{{name-inputs}}"), recompute)

# %% [markdown]
# Backward now runs only the nodes between the loss and those parameters. The generator's nodes do not
# run, so they still hold their saved tensors. The gradients are the same as with `detach()`.
#
# ### When retaining gives wrong gradients
#
# With `retain_graph=True`, the first backward leaves an unwanted gradient on the generator. The loop
# is right only because `g_optimizer.zero_grad()` comes afterwards and clears it. Many loops clear their
# gradients at the top instead, and then retaining is wrong:
#
# ```diff clear-first
# +g_optimizer.zero_grad()
#  embeddings = generator(sentences)
#  ...
#  d_loss.backward(retain_graph=True)
#  ...
# -g_optimizer.zero_grad()
#  g_loss.backward()
# ```

# %% tags=["folded"]
# Compare the generator's gradient with the reference's
clear_first = lessons.patched(retain, "{{clear-first}}")


def first_gradient(loop):
    torch.manual_seed(0)
    models = setup(iterations=1)
    loop(**models)
    return models["generator"][0].weight.grad


wanted = first_gradient(recompute)
difference = ((first_gradient(clear_first) - wanted).norm() / wanted.norm()).item()
print(f"There is no error, but the generator's gradient is off by {difference:.0%}.")

# %% tags=["check", "shows-retaining-depends-on-zero-grad-order"]
# Check that this order is wrong with retaining, and right with detach
assert difference > 0.1 and not has_gradients_of(clear_first, recompute)
with_detach = lessons.patched(
    lessons.patched(clear_first, "{{detach}}"),
    "-d_loss.backward(retain_graph=True)\n+d_loss.backward()",
)
assert has_gradients_of(with_detach, recompute)

# %% [markdown]
# The generator's step now includes the gradient of `d_loss`, so it partly *helps* the
# discriminator. With `detach()` instead of `retain_graph=True`, that gradient never reaches the
# generator, and this order is right too.
#
# ### Gradient reversal
#
# A *gradient reversal layer* lets you train both models with one backward. In the forward pass it
# changes nothing. In the backward pass it flips the sign of the gradient.


# %%
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.view_as(values)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


# %% [markdown]
# Put it between the two models. The discriminator then learns to make `d_loss` smaller, and the
# generator learns to make it larger:
#
# ```diff reverse
# -d_loss = bce(discriminator(embeddings), languages)
# +d_loss = bce(discriminator(Reverse.apply(embeddings)), languages)
#  d_optimizer.zero_grad()
# -d_loss.backward()
# -d_optimizer.step()
#
# -g_loss = task_loss + bce(discriminator(embeddings), 1 - languages)
#  g_optimizer.zero_grad()
# -g_loss.backward()
# +(task_loss + d_loss).backward()
# +d_optimizer.step()
#  g_optimizer.step()
# ```
#
# This runs. In the first iteration, the discriminator's gradient is the same as in the repaired
# loop. The generator's gradient is different, for two reasons. First, it uses the discriminator's
# weights from before `d_optimizer.step()`. Second, the repaired loop lowers the loss on the
# *flipped* labels. That is not the same as raising the loss on the true labels.

# %% tags=["check", "shows-reversal-is-another-objective"]
# Check reversal against the earlier loop, and against two gradients that are computed apart
reversal = lessons.patched(broken, "{{reverse}}")
(g_new, d_new), (g_old, d_old) = (
    gradients_at_each_step(loop, lambda: setup(iterations=1)) for loop in (reversal, detach)
)
assert (d_new - d_old).norm() < 1e-4 * d_old.norm()
assert (g_new - g_old).norm() > 0.02 * g_old.norm()


def lower_and_raise(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        task_loss = F.cross_entropy(classifier(generator(sentences)), topics)
        g_optimizer.zero_grad()
        (task_loss - bce(discriminator(generator(sentences)), languages)).backward()
        update(d_optimizer, bce(discriminator(generator(sentences).detach()), languages))
        g_optimizer.step()


assert has_gradients_of(reversal, lower_and_raise)

# %%
lessons.predict(
    "The discriminator is right, and very confident. Which method gives the generator a larger gradient?",
    {
        "Flipped labels": (
            "On the flipped labels the discriminator is very wrong, so that loss is steep. "
            "On the true labels its loss is almost flat."
        ),
        "Gradient reversal": (
            "The loss on the true labels is already near its minimum, so its gradient is tiny. "
            "Flipping the sign does not make it larger."
        ),
        "They are equal": (
            "They are equal only when the discriminator gives both languages the same probability."
        ),
    },
    answer="Flipped labels",
)

# %% tags=["folded"]
# Train only the discriminator, and measure both gradients as it improves
torch.manual_seed(0)
models = setup(width=32, bias=True)
generator, discriminator = models["generator"], models["discriminator"]
sentences, topics, languages = models["batches"][0]


def gradient_size(loss):
    return torch.autograd.grad(loss, generator[0].weight)[0].norm().item()


flipped, reverse = [], []
for _ in range(200):
    flipped.append(gradient_size(bce(discriminator(generator(sentences)), 1 - languages)))
    reverse.append(
        gradient_size(bce(discriminator(Reverse.apply(generator(sentences))), languages))
    )
    models["d_optimizer"].zero_grad()
    bce(discriminator(generator(sentences).detach()), languages).backward()
    models["d_optimizer"].step()

with lessons.plot(
    "The gradient from reversal shrinks, and the one from flipped labels grows"
) as axes:
    axes.plot(flipped, label="flipped labels")
    axes.plot(reverse, label="gradient reversal")
    axes.set(xlabel="steps of the discriminator", ylabel="size of the generator's gradient")
    axes.set_yscale("log")
    axes.legend()

# %% tags=["check", "shows-reversal-fades-against-confident-discriminator"]
# Check that the two start alike and end far apart
assert 1 / 3 < flipped[0] / reverse[0] < 3
assert flipped[-1] / reverse[-1] > 30

# %% [markdown]
# With an untrained discriminator the two gradients have a similar size, so a quick test hides the
# difference. As the discriminator becomes confident, the gradient from reversal almost vanishes. So
# gradient reversal changes what the generator learns. Do not use it just to remove the error.
#
# ### A loss computed in NumPy trains nothing
#
# The forum's code has a second bug, which raises no error. Its task loss includes a *contrastive
# loss*, which should pull embeddings of the same topic together. That term is computed from a NumPy
# copy of the embeddings. The question does not show the function, so we wrote one like it:


# %%
def contrastive_numpy(embeddings, topics, temperature=0.5):
    values, topics = embeddings.cpu().detach().numpy(), topics.cpu().numpy()
    unit = values / np.linalg.norm(values, axis=1, keepdims=True)
    is_self = np.eye(len(topics), dtype=bool)
    scores = np.where(is_self, -np.inf, unit @ unit.T / temperature)
    log_shares = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    is_pair = (topics[:, None] == topics) & ~is_self
    return float(-log_shares[is_pair].mean())


# %% [markdown]
# NumPy records no graph. For PyTorch this term is a constant, as if you had added 3 to the loss. To
# repair it, write the same function with tensors. Give it the embeddings of the labelled sentences,
# and do not detach them:


# %%
def contrastive(embeddings, topics, temperature=0.5):
    unit = F.normalize(embeddings, dim=1)
    is_self = torch.eye(len(topics), dtype=torch.bool, device=topics.device)
    scores = (unit @ unit.T / temperature).masked_fill(is_self, -torch.inf)
    is_pair = (topics[:, None] == topics) & ~is_self
    return -scores.log_softmax(dim=1)[is_pair].mean()


# %% tags=["folded"]
# Add each term to the task loss, and measure the generator's gradient
is_labelled = topics != UNLABELLED
terms = {"none": lambda *_: 0, "in NumPy": contrastive_numpy, "in PyTorch": contrastive}
losses, gradients = {}, {}
print(f"{'extra term':10} {'loss':>7} {'gradient size':>14}")
for name, term in terms.items():
    embeddings, labels = generator(sentences[is_labelled]), topics[is_labelled]
    loss = F.cross_entropy(models["classifier"](embeddings), labels) + term(embeddings, labels)
    losses[name], gradients[name] = loss.item(), torch.autograd.grad(loss, generator[0].weight)[0]
    print(f"{name:10} {losses[name]:7.4f} {gradients[name].norm().item():14.4f}")

# %% tags=["check", "shows-numpy-term-trains-nothing"]
# Check that the NumPy term changes the loss and not the gradient
assert losses["in NumPy"] > losses["none"] + 1
assert (gradients["in NumPy"] - gradients["none"]).norm() < 1e-5 * gradients["none"].norm()

# %% tags=["check", "shows-torch-term-has-the-right-gradient"]
# Check the PyTorch term's value against NumPy, and its gradient against finite differences
assert (gradients["in PyTorch"] - gradients["none"]).norm() > 0.01 * gradients["none"].norm()
few = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
labels = torch.arange(6) % 2
assert abs(contrastive(few, labels).item() - contrastive_numpy(few, labels)) < 1e-9
assert torch.autograd.gradcheck(contrastive, (few, labels))

# %% [markdown]
# Both versions add the same amount to the loss, so the loss that you print does not show the bug.
# But the NumPy term leaves the gradient as it was. Only the PyTorch term trains the generator.
#
# ### Further reading
#
# - A discriminator with a [gradient penalty](09-when-twice-is-right.ipynb#gradient-penalty), as in
#   WGAN-GP, really does need to go through one graph twice.
# - PyTorch's [DCGAN tutorial](https://docs.pytorch.org/tutorials/beginner/dcgan_faces_tutorial.html)
#   trains a larger image GAN with the same detach.
# - PyTorch documents [`detach`](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.detach.html)
#   and the `inputs` argument of
#   [`backward`](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.backward.html).
