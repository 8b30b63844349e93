# ---
# jupyter:
#   chapter:
#     description: Why generator_loss.backward() raises "Trying to backward through the graph
#       a second time" in a GAN or an adversarial loop, and where the detach belongs.
#     minutes: 30
#     rule: Give the discriminator's loss `embeddings.detach()`, and run the discriminator
#       again on `embeddings` for the generator's loss.
#     objectives:
#     - Find the part of the graph that two losses share.
#     - Stop a backward at the discriminator, with `detach()` or with `inputs=`.
#     - Tell a fix from a change of objective, such as gradient reversal.
#     - Recognize a loss term that has no graph and trains nothing.
#     misconceptions:
#     - An optimizer limits backward to its own parameters. Backward knows nothing of
#       optimizers, and goes to every leaf that requires grad.
#     - Detaching stops the generator from learning. It learns from the other loss, which
#       uses the embeddings with their graph.
#     - Gradient reversal is flipped labels in one pass. It is another objective, whose
#       gradient fades as the discriminator grows confident.
#     - A term that changes the loss changes the gradient. Not if it went through NumPy.
# ---

# %% [markdown]
# # A generator and a discriminator

# %% [markdown] tags=["slide"]
# ## The short answer
#
# `generator_loss.backward()` raises "Trying to backward through the graph a second time".
# The discriminator's backward ran on into the generator and freed its saved tensors. Detach
# the generator's output in the discriminator's loss, and only there:
#
# ```diff
#   embeddings = generator(sentences)
# - discriminator_loss = bce(discriminator(embeddings), languages)
# + discriminator_loss = bce(discriminator(embeddings.detach()), languages)
#   ...
#   generator_loss = bce(discriminator(embeddings), 1 - languages)
# ```
#
# The same holds for a GAN's fake images. If your loop looks different, see
# [which of these is your loop?](../book/index.md#which-of-these-is-your-loop)

# %% [markdown] tags=["teacher"]
# Ask why the last line has no detach. Collect answers, and come back to them at the lab,
# where detaching both lines runs without an error and gives wrong gradients.

# %% tags=["setup"]
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torchviz import make_dot

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## The situation
#
# A forum question, left unanswered, trains three models on two languages. A *generator*
# turns sentences into embeddings. A *classifier* reads a label from them, but only the source
# language has labels. A *discriminator* guesses each embedding's language. The generator
# learns to fool it, so that the classifier works on the target language too.
#
# Here a sentence is two numbers. Its topic moves the first, and its language moves both. The
# question runs the generator once for each language; one batch that holds both keeps our
# pictures small.


# %%
UNLABELLED = -100  # the label that cross_entropy skips


def make_batch(size=64, hide_target_topics=True):
    topics = torch.arange(size) % 2
    is_source = torch.arange(size) < size // 2
    languages = is_source.float().unsqueeze(1)  # source 1, target 0
    sentences = 0.3 * torch.randn(size, 2) + 1.5 - 3 * languages
    sentences[:, 0] += 2 * topics - 1
    if hide_target_topics:
        topics[~is_source] = UNLABELLED
    return sentences.to(device), topics.to(device), languages.to(device)


def setup(iterations=2, depth=1, width=8):
    generator = nn.Sequential(nn.Linear(2, width), nn.Tanh())
    for _ in range(depth - 1):
        generator.extend([nn.Linear(width, width), nn.Tanh()])
    generator.to(device)
    classifier = nn.Linear(width, 2).to(device)
    discriminator = nn.Linear(width, 1).to(device)
    task_parameters = [*generator.parameters(), *classifier.parameters()]
    return {
        "generator": generator,
        "classifier": classifier,
        "discriminator": discriminator,
        "g_optimizer": torch.optim.SGD(task_parameters, lr=0.2),
        "d_optimizer": torch.optim.SGD(discriminator.parameters(), lr=0.5),
        "batches": [make_batch() for _ in range(iterations)],
    }


# %% [markdown]
# Each iteration steps the discriminator on the true languages. Then it steps the generator
# and the classifier on the task plus the *flipped* languages. Names that start with `d_` are
# the discriminator's, and those with `g_` the generator's.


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
    "Each loss has its own optimizer and one backward call. Where does it fail?",
    {
        "At `d_loss.backward()`, in iteration 2": (
            "That takes a graph left from iteration 1. Here each iteration makes "
            "new embeddings, and the loop does not get that far."
        ),
        "At `g_loss.backward()`, in iteration 1": (
            "Both losses lead back through `embeddings` into one forward pass of "
            "the generator, and the first backward has been there."
        ),
        "Nowhere: each backward stays within its optimizer's parameters": (
            "Backward knows nothing of optimizers. It goes to every leaf that requires grad."
        ),
    },
    answer="At `g_loss.backward()`, in iteration 1",
)

# %% tags=["shows-generator-backward-fails"]
with bt.expect_error("second time"):
    broken(**setup(iterations=1))

# %% [markdown]
# ## Where the discriminator's backward goes
#
# Draw the discriminator's loss alone. Its graph does not end at the discriminator: the
# generator's weights are leaves of it too.

# %%
torch.manual_seed(0)
models = setup()
generator, discriminator = models["generator"], models["discriminator"]
sentences, topics, languages = models["batches"][0]

d_loss = bce(discriminator(generator(sentences)), languages)
names = dict(generator.named_parameters("generator"))
names |= dict(discriminator.named_parameters("discriminator"))
lessons.show_dot(make_dot(d_loss, params=names))

# %% [markdown]
# So its backward computes gradients for the generator, which nobody asked for.

# %% tags=["shows-discriminator-backward-reaches-generator"]
d_loss.backward()
for name, parameter in names.items():
    print(f"{name:22} gradient norm {parameter.grad.norm().item():.3f}")
assert generator[0].weight.grad.norm() > 0

# %% [markdown]
# On the way it frees the generator's saved tensors. The generator's loss has two branches that no
# backward has run yet: the classifier, and the second call of the discriminator. Both lead into the
# generator's old nodes through `embeddings`, the carrier.

# %% tags=["slide"]
lessons.three_states(broken, setup=setup)

# %% [markdown] tags=["teacher"]
# Point to the tensor that tanh saved: held, then freed, then needed. The discriminator ran a
# second time, so its nodes are new. The generator ran once, so its nodes are shared.

# %% [markdown]
# Step through the loop, and stop after `d_loss.backward()` to see what is freed and what the
# task loss still holds.

# %% tags=["shows-replay-ends-in-error"]
replay = bt.replay(broken, setup=setup)
assert "second time" in replay.error.message
replay

# %% [markdown]
# ## Five ways to make it run
#
# The first is the reference. It runs the generator once for each loss, so the two graphs
# share no saved tensor. The generator's weights do not change in between, so both runs give
# the same embeddings.


# %%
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


# %% [markdown]
# The second follows the message's advice. The asker tried it, and found it too slow.


# %%
def retain(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        embeddings = generator(sentences)
        task_loss = F.cross_entropy(classifier(embeddings), topics)

        d_loss = bce(discriminator(embeddings), languages)
        d_optimizer.zero_grad()
        d_loss.backward(retain_graph=True)  # changed
        d_optimizer.step()

        g_loss = task_loss + bce(discriminator(embeddings), 1 - languages)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()


# %% [markdown]
# The third gives the discriminator's loss the embeddings' values without their graph.


# %%
def detach(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        embeddings = generator(sentences)
        task_loss = F.cross_entropy(classifier(embeddings), topics)

        d_loss = bce(discriminator(embeddings.detach()), languages)  # changed
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()

        g_loss = task_loss + bce(discriminator(embeddings), 1 - languages)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()


# %% [markdown]
# The fourth leaves the graph whole, and tells backward which leaves you want.


# %%
def name_inputs(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        embeddings = generator(sentences)
        task_loss = F.cross_entropy(classifier(embeddings), topics)

        d_loss = bce(discriminator(embeddings), languages)
        d_optimizer.zero_grad()
        d_loss.backward(inputs=list(discriminator.parameters()))  # changed
        d_optimizer.step()

        g_loss = task_loss + bce(discriminator(embeddings), 1 - languages)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()


# %% [markdown]
# The fifth detaches every time the discriminator runs.


# %%
def detach_both(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        embeddings = generator(sentences)
        task_loss = F.cross_entropy(classifier(embeddings), topics)
        embeddings = embeddings.detach()  # changed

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
    "All of them run. Which one gives the generator wrong gradients?",
    {
        "`retain`": (
            "Its first backward does put a stray gradient on the generator, but "
            "`g_optimizer.zero_grad()` comes after that and clears it."
        ),
        "`detach`": (
            "`detach()` returns a new tensor. `embeddings` keeps its graph, and "
            "the generator's loss uses `embeddings`."
        ),
        "`name_inputs`": (
            "`inputs=` limits that one call. The generator's own backward is as before."
        ),
        "`detach_both`": (
            "The flipped labels no longer reach the generator. It still gets the "
            "task's gradient, so nothing complains."
        ),
    },
    answer="`detach_both`",
)

# %% tags=["slide", "shows-detaching-both-is-wrong"]
loops = [broken, retain, detach, name_inputs, detach_both, recompute]
lab = bt.compare(
    {loop.__name__: loop for loop in loops},
    setup=setup,
    reference="recompute",
)
assert lab["detach_both"].verdict == "wrong"
assert lab["detach_both"].gradients["generator.0.weight"] == "different"
lab

# %% [markdown] tags=["teacher"]
# Read the verdicts first and the nodes second. Retaining is right here, and wasteful.
# Detaching both is wrong. The absence of an error tells you neither.

# %% [markdown]
# ### Retaining is right, and wasteful
#
# `retain` backpropagates through the generator twice in each iteration, and throws the first
# result away. `detach` gets the same gradients from one backward pass through it.

# %% tags=["shows-retaining-is-right-but-wasteful"]
for name in ("retain", "detach"):
    print(f"{name:7} backward ran {lab[name].nodes_run} nodes")
assert lab["retain"].verdict == "same"
assert lab["retain"].nodes_run > lab["detach"].nodes_run

# %% [markdown]
# The waste grows with the generator. With a deep one, `retain` runs nearly twice the nodes.


# %% tags=["slide", "shows-detach-saves-the-generator-pass"]
def cost(depth):
    return bt.compare(
        {"retain": retain, "detach": detach, "name_inputs": name_inputs},
        setup=lambda: setup(iterations=1, depth=depth, width=128),
        reference="retain",
    )


costs = lessons.rerun(cost, depth=[12, 18, 24])
assert lab["detach"].verdict == costs.result["detach"].verdict == "same"
assert costs.result["retain"].nodes_run > 1.6 * costs.result["detach"].nodes_run
costs

# %% [markdown] tags=["teacher"]
# Ask what the ratio of nodes tends to as the depth grows: two. The ratio of times tends to
# less, because every version pays for the same forward pass. At this size, times are noisy.

# %% [markdown]
# At full size the extra pass shows in the time: [The same code on a GPU](11-cpu-and-gpu.ipynb) has
# measurements with BERT-base.
#
# Retaining is also fragile. It is right only because `g_optimizer.zero_grad()` comes between
# the two backward calls. Many loops clear all gradients at the top instead. Then the
# discriminator's loss leaks into the generator's step, and pulls it the opposite way.


# %% tags=["shows-retaining-depends-on-zero-grad-order"]
def clear_first(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        g_optimizer.zero_grad()  # moved up
        embeddings = generator(sentences)
        task_loss = F.cross_entropy(classifier(embeddings), topics)

        d_loss = bce(discriminator(embeddings), languages)
        d_optimizer.zero_grad()
        d_loss.backward(retain_graph=True)
        d_optimizer.step()

        g_loss = task_loss + bce(discriminator(embeddings), 1 - languages)
        g_loss.backward()
        g_optimizer.step()


order = bt.compare(
    {"retain": retain, "clear_first": clear_first},
    setup=setup,
    reference="retain",
)
difference = order["clear_first"].matches["generator.0.weight"].difference
print(f"No error, and the generator's gradient is {difference:.0%} off.")
assert order["clear_first"].verdict == "wrong"

# %% [markdown]
# ### `inputs=` stops backward without a cut
#
# With `inputs=`, backward runs only the nodes that lie between the loss and the leaves you name. A
# node that does not run frees nothing. In the picture, the discriminator's saved tensors are freed
# and the generator's are still held.

# %% tags=["shows-inputs-neither-runs-nor-frees-generator"]
models = setup()
generator, discriminator = models["generator"], models["discriminator"]
with bt.watch():
    embeddings = generator(sentences)
    d_loss = bce(discriminator(embeddings), languages)

ran = []
embeddings.grad_fn.register_prehook(lambda gradients: ran.append("generator"))
bt.before_after(d_loss, inputs=list(discriminator.parameters()))
assert not ran and generator[0].weight.grad is None

embeddings.sum().backward()  # would raise if the generator's tensors were freed
assert ran and lab["name_inputs"].verdict == "same"

# %% [markdown]
# Use `inputs=` when code that you cannot edit builds the loss. Otherwise `detach()` shows the
# intent where the models meet.
#
# ## The repaired loop
#
# Step through `detach`. The discriminator's graph now ends at the discriminator, and each
# saved tensor is needed by one backward.

# %% tags=["shows-repaired-replay-runs"]
replay = bt.replay(detach, setup=setup)
assert replay.error is None
replay

# %% [markdown]
# Does it learn? Train for longer, then test the classifier on both languages. It has never
# seen a label in the target language. `detach_both` shows how it does when the generator gets
# no gradient from the discriminator.


# %% tags=["shows-repaired-loop-learns-target-language"]
def accuracies(loop):
    torch.manual_seed(0)
    models = setup(iterations=200)
    loop(**models)
    sentences, topics, _ = make_batch(1000, hide_target_topics=False)
    with torch.no_grad():
        scores = models["classifier"](models["generator"](sentences))
    is_right = (scores.argmax(dim=1) == topics).float()
    return [half.mean().item() for half in is_right.chunk(2)]


accuracy = {loop.__name__: accuracies(loop) for loop in (detach, detach_both)}
print(f"{'accuracy':12} {'source':>7} {'target':>7}")
for name, (source, target) in accuracy.items():
    print(f"{name:12} {source:7.2f} {target:7.2f}")
assert min(accuracy["detach"]) > 0.9
assert accuracy["detach"][1] > accuracy["detach_both"][1] + 0.05

# %% [markdown]
# ## One backward, with gradient reversal
#
# You can also avoid the second backward altogether. A *gradient-reversal layer* passes values
# forward unchanged, and negates the gradient on the way back. From one loss, the discriminator
# then descends and the generator climbs.


# %%
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.view_as(values)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def reversal(generator, classifier, discriminator, g_optimizer, d_optimizer, batches):
    for sentences, topics, languages in batches:
        embeddings = generator(sentences)
        task_loss = F.cross_entropy(classifier(embeddings), topics)

        d_loss = bce(discriminator(Reverse.apply(embeddings)), languages)
        d_optimizer.zero_grad()
        g_optimizer.zero_grad()
        (task_loss + d_loss).backward()
        d_optimizer.step()
        g_optimizer.step()


# %% tags=["shows-reversal-is-another-objective"]
objectives = bt.compare(
    {"detach": detach, "reversal": reversal},
    setup=lambda: setup(iterations=1),
    reference="detach",
    other_objective=["reversal"],
)
assert objectives["reversal"].verdict == "different"
assert objectives["reversal"].gradients["discriminator.weight"] == "same"
assert objectives["reversal"].gradients["generator.0.weight"] == "different"
objectives

# %% [markdown]
# It runs, and the discriminator's gradient is the same. The generator's is not, for two
# reasons. The generator faces the discriminator as it was before that model's step. And climbing
# the loss on the true labels is not the same as descending it on the flipped ones. To see the
# second reason alone, give both objectives the same discriminator.

# %%
lessons.predict(
    "The discriminator is right, and sure of it. Which objective pushes the generator harder?",
    {
        "Flipped labels": (
            "On the flipped labels the discriminator is badly wrong, so that loss "
            "is steep. On the true labels its loss is almost flat."
        ),
        "Reversal": (
            "Reversal negates the gradient of a loss that is already near its "
            "minimum. There is little to negate."
        ),
        "Neither: they are equal": (
            "They agree where the discriminator says fifty-fifty, and part as it grows sure."
        ),
    },
    answer="Flipped labels",
)

# %% tags=["shows-reversal-fades-against-confident-discriminator"]
torch.manual_seed(0)
models = setup(width=32)
generator, discriminator = models["generator"], models["discriminator"]
sentences, topics, languages = models["batches"][0]


def push(loss):
    return torch.autograd.grad(loss, generator[0].weight)[0].norm().item()


def pushes():
    flipped = push(bce(discriminator(generator(sentences)), 1 - languages))
    embeddings = Reverse.apply(generator(sentences))
    reverse = push(bce(discriminator(embeddings), languages))
    return flipped, reverse, flipped / reverse


untrained = pushes()
for _ in range(200):  # train the discriminator alone
    models["d_optimizer"].zero_grad()
    bce(discriminator(generator(sentences).detach()), languages).backward()
    models["d_optimizer"].step()
confident = pushes()

print(f"{'discriminator':14} {'flipped':>8} {'reversal':>9} {'ratio':>7}")
for name, row in [("untrained", untrained), ("confident", confident)]:
    print("{:14} {:8.4f} {:9.4f} {:7.1f}".format(name, *row))
assert 1 / 3 < untrained[-1] < 3 and confident[-1] > 30

# %% [markdown]
# The table gives the size of the generator's gradient. Say the discriminator gives the true
# language the probability *p*. The gradient at its score then has size *p* with flipped labels,
# and 1 − *p* with reversal. An untrained discriminator has *p* near one half, so a quick test
# on fresh models hides the difference. Choose reversal as an
# objective, not as a way round the error.
#
# ## A second bug, with no error
#
# The question's task loss has one more term: a contrastive loss, which should pull embeddings
# of one topic together. It is computed from `.cpu().detach().numpy()`. The question does not
# show that function, so this one is a stand-in.


# %%
def contrastive_numpy(embeddings, topics, temperature=0.5):
    values, topics = embeddings.cpu().detach().numpy(), topics.cpu().numpy()
    unit = values / np.linalg.norm(values, axis=1, keepdims=True)
    is_self = np.eye(len(topics), dtype=bool)
    scores = np.where(is_self, -np.inf, unit @ unit.T / temperature)
    log_shares = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    is_pair = (topics[:, None] == topics) & ~is_self
    return float(-log_shares[is_pair].mean())


# %%
lessons.predict(
    "You add this term to the cross-entropy and call backward. What happens?",
    {
        "It raises: the term does not require grad": (
            "The cross-entropy requires grad, so the sum does too."
        ),
        "The loss changes, and the gradient does not": (
            "To autograd the term is a constant, like adding 3."
        ),
        "Both change": "NumPy records no graph, so no gradient can come from it.",
    },
    answer="The loss changes, and the gradient does not",
)

# %% tags=["shows-numpy-term-trains-nothing"]
is_labelled = topics != UNLABELLED
sentences, topics = sentences[is_labelled], topics[is_labelled]


def task_gradient(name, extra_term):
    embeddings = generator(sentences)
    loss = F.cross_entropy(models["classifier"](embeddings), topics)
    loss = loss + extra_term(embeddings, topics)
    (gradient,) = torch.autograd.grad(loss, generator[0].weight)
    print(f"{name:11} loss {loss.item():.4f}   gradient {gradient.norm().item():.4f}")
    return gradient


without = task_gradient("no term", lambda embeddings, topics: 0)
with_numpy = task_gradient("NumPy term", contrastive_numpy)
assert (with_numpy - without).norm() < 1e-5 * without.norm()

# %% [markdown]
# The term shows in the loss that you log, and trains nothing. Write it in torch, and it has
# the same value and a gradient. `gradcheck` compares that gradient with finite differences.


# %% tags=["shows-torch-term-has-the-right-gradient"]
def contrastive(embeddings, topics, temperature=0.5):
    unit = F.normalize(embeddings, dim=1)
    is_self = torch.eye(len(topics), dtype=torch.bool, device=topics.device)
    scores = (unit @ unit.T / temperature).masked_fill(is_self, -torch.inf)
    is_pair = (topics[:, None] == topics) & ~is_self
    return -scores.log_softmax(dim=1)[is_pair].mean()


with_torch = task_gradient("torch term", contrastive)
assert (with_torch - without).norm() > 0.01 * without.norm()

few = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
labels = torch.arange(6) % 2
assert abs(contrastive(few, labels).item() - contrastive_numpy(few, labels)) < 1e-9
assert torch.autograd.gradcheck(contrastive, (few, labels))

# %% [markdown] tags=["slide"]
# ## Key points
#
# - Backward goes to every leaf that requires grad, whichever optimizer owns it.
# - Detach the generator's output in the discriminator's loss, or pass `inputs=`. Never detach
#   it in the generator's loss.
# - `retain_graph=True` costs a wasted pass through the generator, and is right only if you
#   clear the generator's gradients after that pass.
# - Gradient reversal needs one backward, but it is another objective.
# - A loss term that went through NumPy is a constant.

# %% [markdown] tags=["teacher"]
# The same operation, detach, is the fix in one line and a silent bug in two others. For each
# loss, ask which parameters it should train, and cut only the paths to the rest.

# %% [markdown]
# A discriminator with a gradient penalty does need two passes through one graph. That is in
# [When twice is right](09-when-twice-is-right.ipynb).
#
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Repair a GAN that scores its fakes once
#
# This GAN saves a forward pass by using `fake_scores` in both losses. Repair it without
# retaining. The discriminator steps first, and the generator must face the *updated*
# discriminator.


# %% tags=["starter"]
def train(generator, discriminator, g_optimizer, d_optimizer, batches):
    for real, noise in batches:
        ones = torch.ones(len(real), 1, device=device)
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


lessons.check("05-gan-shared-scores", train)

# %% [markdown] tags=["hint"]
# The two losses share the generator's nodes and the discriminator's too. One detach cannot
# separate both.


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
# The detach keeps the first backward out of the generator. The second call to the
# discriminator makes new nodes from its new weights. Retaining cannot replace that call: the
# old nodes saved weights that the step has since changed in place.

# %% [markdown] tags=["exercise"]
# ### Who gets a gradient?
#
# Four fresh `nn.Linear` models run this once. Which of them have a `.grad` afterwards? Answer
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
# A parameter needs two things: a path from the loss, and a place in `inputs`.

# %% tags=["solution"]
answer = {"generator", "discriminator"}

lessons.check("05-who-gets-a-gradient", answer)

# %% [markdown] tags=["solution"]
# Backward passes through the classifier to reach the generator, but gives its parameters
# nothing, since they are not in `inputs`. The detach cuts off the discriminator's input, not its
# weights. The projector is in `inputs`, but `.item()` left no path to it.
