# ---
# jupyter:
#   chapter:
#     description: Why "Trying to backward through the graph a second time" appears in
#       Lightning, transformers, diffusers, gradient checkpointing and torch.compile, and how
#       to fix it in each.
#     minutes: 30
#     rule: A library may call backward for you, so count its calls too. Pass
#       `use_reentrant=False` to `checkpoint`. Add up the losses of a compiled function, and
#       call backward once.
#     objectives:
#     - Find the backward calls that a library makes for you.
#     - Fix the error in a real BERT and in a real UNet.
#     - Explain how checkpointing and compiling can break a loop that ran without them.
#     misconceptions:
#     - belief: Freezing a model, or toggling its optimizer, cuts its graph.
#       truth: A graph that is already recorded stays as it is.
#     - belief: If I call backward once, there is no second backward.
#       truth: Reentrant checkpointing calls backward for each segment.
#     - belief: Compiling leaves the graph as it was.
#       truth: Compiled code becomes one node, and all its outputs share the saved tensors of
#         that node.
# ---

# %% [markdown]
# # Inside libraries
#
# A backward call frees the [saved tensors](../book/glossary.md#saved-tensor) that it uses: the
# values that PyTorch kept from the forward pass. If another backward call needs them, you get
# "Trying to backward through the graph a second time". A library may make one of the two calls for you,
# or it may build a graph that both calls go through. Find your library in the table, and read only that
# section.
#
# | You use | Look for | The fix |
# |---|---|---|
# | [Lightning](#lightning) | `loss.backward()` in `training_step` | Delete that line |
# | [Lightning, for a GAN](#a-gan-with-manual-optimization) | `fake` in two losses | Detach it for the discriminator |
# | [transformers](#transformers) | Hidden states in two losses | Detach them for the discriminator |
# | [diffusers](#diffusers) | Embeddings that you optimize | Make them a leaf before the loop |
# | [Checkpointing](#checkpointing) | `use_reentrant=True` | Pass `use_reentrant=False` |
# | [`torch.compile`](#torchcompile) | A backward call for each output | Call backward once, on the sum |
# | snnTorch, GPyTorch, DeepXDE, PyTorch Geometric or PEFT | A kept tensor | [Its recipe](14-recipes-by-library.ipynb) |
#
# The models on this page are the libraries' real classes, at a tiny size and with random weights.
# In a notebook, run the imports first. After that, each library's section runs by itself.

# %% tags=["setup"]
import logging
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## Lightning
#
# **Do not call `loss.backward()` in `training_step`.** Lightning calls `zero_grad`, `backward` and
# `step` for you. When you move a plain loop into Lightning, it is easy to copy the backward call by
# mistake:

# %%
import lightning


class Autoencoder(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        loss = F.mse_loss(self.model(batch), batch)
        loss.backward()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)


# %% tags=["folded", "shows-lightning-calls-backward"]
# Train it with a Lightning Trainer
accelerator = "cuda" if device.type == "cuda" else "cpu"
for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)


def fit(module, batches):
    with warnings.catch_warnings(action="ignore"):  # tips for longer runs
        trainer = lightning.Trainer(
            accelerator=accelerator, devices=1, max_epochs=1, barebones=True
        )
        trainer.fit(module, iter(batches))


def setup_autoencoder():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(accelerator)
    return dict(model=model, batches=torch.randn(2, 16, 4).to(accelerator))


model, batches = setup_autoencoder().values()
with bt.expect_error("second time"):
    fit(Autoencoder(model), batches)

# %% [markdown]
# Your backward call runs first, and it frees the [saved tensors](../book/glossary.md#saved-tensor).
# Lightning's call is the second one, so the error comes from inside `trainer.fit`. Delete your call:
#
# ```diff return-the-loss
#      loss = F.mse_loss(self.model(batch), batch)
# -    loss.backward()
#      return loss
# ```
#
# The model now gets the same gradients as in a plain PyTorch loop.

# %% tags=["check", "shows-lightning-return-the-loss"]
# Check the fix against a plain loop
FixedAutoencoder = lessons.patched(Autoencoder, "{{return-the-loss}}")


def in_lightning(model, batches):
    fit(FixedAutoencoder(model), batches)


def plain(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        F.mse_loss(model(batch), batch).backward()
        optimizer.step()


versions = {"fixed": in_lightning, "plain": plain}
lab = bt.compare(versions, setup=setup_autoencoder, reference="plain")
assert lab["fixed"].verdict == "same"

# %% [markdown]
# If your `training_step` has no backward call, look for a tensor that it stores on `self` and uses
# again in the next batch. [Graphs that hide](08-graphs-that-hide.ipynb#moving-averages-and-queues)
# shows how to fix that.
#
# ### A GAN with manual optimization
#
# A GAN has two optimizers, so in Lightning you call `manual_backward` and `step` yourself.
# `toggle_optimizer` freezes the parameters of the *other* optimizer: it sets their `requires_grad`
# to `False`. So you might expect that the discriminator's backward cannot reach the generator.


# %%
class GAN(lightning.LightningModule):
    def __init__(self, generator, discriminator):
        super().__init__()
        self.generator, self.discriminator = generator, discriminator
        self.automatic_optimization = False

    def training_step(self, batch):
        noise, real = batch
        g_optimizer, d_optimizer = self.optimizers()
        fake = self.generator(noise)

        self.toggle_optimizer(d_optimizer)
        real_loss = F.softplus(-self.discriminator(real))
        fake_loss = F.softplus(self.discriminator(fake))
        self.update(d_optimizer, real_loss + fake_loss)
        self.untoggle_optimizer(d_optimizer)

        self.toggle_optimizer(g_optimizer)
        self.update(g_optimizer, F.softplus(-self.discriminator(fake)))
        self.untoggle_optimizer(g_optimizer)

    def update(self, optimizer, losses):
        optimizer.zero_grad()
        self.manual_backward(losses.mean())
        optimizer.step()

    def configure_optimizers(self):
        models = [self.generator, self.discriminator]
        return [torch.optim.SGD(m.parameters(), lr=0.1) for m in models]


# %%
lessons.predict(
    "The generator is frozen during the discriminator's backward. What does that "
    "backward do with the generator's saved tensors?",
    {
        "It keeps them, because the generator is frozen": "It was frozen after its forward "
        "pass. Its graph was already recorded, and backward goes through it.",
        "It frees them": "`requires_grad` decides what is recorded from now on. It does "
        "not cut a graph that already exists.",
    },
    answer="It frees them",
)


# %% tags=["folded", "shows-toggling-cuts-no-graph"]
# Train the GAN
def setup_gan():
    return dict(
        generator=nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(accelerator),
        discriminator=nn.Linear(4, 1).to(accelerator),
        batches=torch.randn(2, 2, 16, 4).to(accelerator),
    )


generator, discriminator, batches = setup_gan().values()
with bt.expect_error("second time", brief=True):
    fit(GAN(generator, discriminator), batches)

# %% [markdown]
# `fake` was computed before the generator was frozen, so it has a [graph](../book/glossary.md#graph).
# The discriminator's backward goes through that graph and frees its saved tensors. Then the
# generator's backward needs them. [Detach](../book/glossary.md#detach) `fake` in the
# discriminator's loss:
#
# ```diff detach-the-fake
#      real_loss = F.softplus(-self.discriminator(real))
# -    fake_loss = F.softplus(self.discriminator(fake))
# +    fake_loss = F.softplus(self.discriminator(fake.detach()))
# ```
#
# Do not detach `fake` in the generator's loss, because the generator learns through it. Both models
# now get the same gradients as in a plain loop that runs the generator again for each loss.

# %% tags=["check", "shows-lightning-detach"]
# Check the fix against a plain loop with two forward passes
FixedGAN = lessons.patched(GAN, "{{detach-the-fake}}")


def in_lightning(generator, discriminator, batches):
    fit(FixedGAN(generator, discriminator), batches)


def two_forwards(generator, discriminator, batches):
    g_optimizer = torch.optim.SGD(generator.parameters(), lr=0.1)
    d_optimizer = torch.optim.SGD(discriminator.parameters(), lr=0.1)
    for noise, real in batches:
        d_optimizer.zero_grad()
        fake_loss = F.softplus(discriminator(generator(noise)))
        (F.softplus(-discriminator(real)) + fake_loss).mean().backward()
        d_optimizer.step()
        g_optimizer.zero_grad()
        F.softplus(-discriminator(generator(noise))).mean().backward()
        g_optimizer.step()


versions = {"fixed": in_lightning, "plain": two_forwards}
lab = bt.compare(versions, setup=setup_gan, reference="plain")
assert lab["fixed"].verdict == "same"

# %% [markdown]
# ## transformers
#
# **The output of a Hugging Face model has the whole model's [graph](../book/glossary.md#graph)
# behind it.** If two losses use `last_hidden_state`, and each has its own backward call, the second
# call fails.
#
# In this loop, BERT turns sentences in two languages into embeddings. A discriminator learns to
# tell the languages apart. BERT learns to fool the discriminator, while it also learns a task. It
# is [the GAN pattern](05-generator-discriminator.ipynb#the-short-answer), with a real `BertModel`.


# %%
def train_bert(bert, head, discriminator, batches):
    g_optimizer = torch.optim.SGD([*bert.parameters(), *head.parameters()], lr=0.1)
    d_optimizer = torch.optim.SGD(discriminator.parameters(), lr=0.1)
    for tokens, labels, languages in batches:
        embeddings = bert(tokens).last_hidden_state[:, 0]

        d_optimizer.zero_grad()
        guesses = discriminator(embeddings)
        d_loss = F.cross_entropy(guesses, languages)
        d_loss.backward()
        d_optimizer.step()

        g_optimizer.zero_grad()
        task_loss = F.cross_entropy(head(embeddings), labels)
        fool_loss = F.cross_entropy(discriminator(embeddings), 1 - languages)
        (task_loss + fool_loss).backward()
        g_optimizer.step()


# %% tags=["folded", "shows-bert-shared-embeddings-fail"]
# Make a tiny BERT and run the loop
from transformers import BertConfig, BertModel


def setup_bert():
    config = BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        hidden_dropout_prob=0.0,  # so that a second forward pass is the same
        attention_probs_dropout_prob=0.0,
    )
    languages = torch.arange(8).to(device) % 2
    sentences = torch.randint(1, 50, (2, 8, 6)).to(device)
    return dict(
        bert=BertModel(config, add_pooling_layer=False).to(device),
        head=nn.Linear(16, 2).to(device),
        discriminator=nn.Linear(16, 2).to(device),
        batches=[(tokens, tokens[:, 0] % 2, languages) for tokens in sentences],
    )


with bt.expect_error("second time", brief=True):
    train_bert(**setup_bert())

# %% [markdown]
# `d_loss.backward()` goes back through all of BERT, and frees its
# [saved tensors](../book/glossary.md#saved-tensor). But `d_loss` should train only the
# discriminator. So [detach](../book/glossary.md#detach) the embeddings for that loss:
#
# ```diff detach-the-embeddings
# -    guesses = discriminator(embeddings)
# +    guesses = discriminator(embeddings.detach())
# ```
#
# Or tell backward which parameters you want gradients for:
#
# ```diff name-the-inputs
# -    d_loss.backward()
# +    d_loss.backward(inputs=list(discriminator.parameters()))
# ```
#
# The error message suggests a third way:
#
# ```diff retain-bert
# -    d_loss.backward()
# +    d_loss.backward(retain_graph=True)
# ```
#
# The table compares each fix with a loop that runs BERT again for each loss. It also counts the
# [nodes](../book/glossary.md#node) that backward runs, as a measure of the work.

# %% tags=["folded"]
# Compare the three fixes
run_bert_again = """
-guesses = discriminator(embeddings)
+guesses = discriminator(bert(tokens).last_hidden_state[:, 0])
"""
fixes = {
    "detach()": lessons.patched(train_bert, "{{detach-the-embeddings}}"),
    "inputs=": lessons.patched(train_bert, "{{name-the-inputs}}"),
    "retain_graph=True": lessons.patched(train_bert, "{{retain-bert}}"),
}
versions = {**fixes, "again": lessons.patched(train_bert, run_bert_again)}
lab = bt.compare(versions, setup=setup_bert, reference="again")

print(f"{'fix':19}{'gradients':11}nodes run")
for name in fixes:
    print(f"{name:19}{lab[name].verdict:11}{lab[name].nodes_run:9}")

# %% tags=["check", "shows-bert-fixes"]
# Check that all three are right, and that retaining does more work
assert all(lab[name].verdict == "same" for name in fixes)
for name in ("detach()", "inputs="):
    assert lab[name].nodes_run < 0.7 * lab["retain_graph=True"].nodes_run

# %% [markdown]
# All three give the right gradients, but `retain_graph=True` is wasteful. It goes back through BERT
# twice for each batch, and `g_optimizer.zero_grad()` throws the first result away.
#
# ### `eval()` does not stop the graph
#
# `from_pretrained` gives you a model in `eval()` mode. That mode switches off dropout, but PyTorch
# still records a [graph](../book/glossary.md#graph). Here BERT computes features once, and only a
# small head trains on them.


# %%
def train_head(bert, head, tokens, labels):
    optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
    bert.eval()
    features = bert(tokens).last_hidden_state[:, 0]
    for epoch in range(2):
        optimizer.zero_grad()
        F.cross_entropy(head(features), labels).backward()
        optimizer.step()


# %% tags=["folded"]
# Run the loop
def setup_head():
    bert, head, _, batches = setup_bert().values()
    tokens, labels, _ = batches[0]
    return dict(bert=bert, head=head, tokens=tokens, labels=labels)


with bt.expect_error("second time", brief=True):
    train_head(**setup_head())

# %% [markdown]
# Both epochs go back through the same graph of BERT. If BERT should not train, compute the features
# without a graph:
#
# ```diff features-without-a-graph
# -    features = bert(tokens).last_hidden_state[:, 0]
# +    with torch.no_grad():
# +        features = bert(tokens).last_hidden_state[:, 0]
# ```
#
# If BERT should train, this is the wrong fix, because BERT would get no gradient. See
# [Derived once](08-graphs-that-hide.ipynb#derived-once) instead.


# %% tags=["check", "shows-bert-eval-records"]
# Check the fix against a frozen BERT
def frozen(bert, head, tokens, labels):
    train_head(bert.requires_grad_(False), head, tokens, labels)


fixed = lessons.patched(train_head, "{{features-without-a-graph}}")
lab = bt.compare({"fixed": fixed, "frozen": frozen}, setup=setup_head, reference="frozen")
assert lab["fixed"].verdict == "same"

# %% [markdown]
# ## diffusers
#
# **If you optimize text embeddings, make them a [leaf](../book/glossary.md#leaf) before the loop.**
# A leaf is a tensor with no graph behind it, so backward stops there.
#
# This loop tunes the embeddings of a prompt, so that the image gets a lower loss. It
# [optimizes an input](07-error-or-out-of-memory.ipynb#the-short-answer) of a real
# `UNet2DConditionModel`. The UNet is the network that removes noise from an image. Its weights are
# frozen, and our helper `denoise` calls it three times.


# %%
def tune(unet, text_encoder, tokens, noise):
    embeddings = text_encoder(tokens)
    for iteration in range(2):
        embeddings.retain_grad()
        image = denoise(unet, noise, embeddings)
        image_loss(image).backward()
        embeddings = embeddings - 100 * embeddings.grad
    return embeddings


# %% tags=["folded", "shows-unet-embeddings-fail"]
# Make a tiny UNet and run the loop
from diffusers import DDIMScheduler, UNet2DConditionModel


def setup_unet(images=8):
    unet = UNet2DConditionModel(
        block_out_channels=(16, 16),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=1,
    )
    return dict(
        unet=unet.requires_grad_(False).to(device),
        text_encoder=nn.Sequential(nn.Embedding(50, 8), nn.Tanh()).to(device),
        tokens=torch.randint(50, (images, 4)).to(device),
        noise=torch.randn(images, 4, 32, 32).to(device),
    )


def denoise(unet, latents, embeddings):
    scheduler = DDIMScheduler(num_train_timesteps=100, clip_sample=False)
    scheduler.set_timesteps(3)
    for time in scheduler.timesteps.tolist():
        predicted = unet(latents, time, embeddings).sample
        latents = scheduler.step(predicted, time, latents).prev_sample
    return latents


def image_loss(image):
    return (image - 0.5).square().mean()


with bt.expect_error("second time", brief=True):
    tune(**setup_unet(images=1))

# %% [markdown]
# The new `embeddings` are computed from the old ones, and those came from the text encoder. So each
# backward goes on into the text encoder's graph. The first one frees the
# [saved tensors](../book/glossary.md#saved-tensor) there, and the second one fails. Make the
# embeddings a leaf, and let an optimizer update them:
#
# ```diff make-a-leaf
# -    embeddings = text_encoder(tokens)
# +    embeddings = text_encoder(tokens).detach().requires_grad_()
# +    optimizer = torch.optim.SGD([embeddings], lr=100)
#      for iteration in range(2):
# -        embeddings.retain_grad()
# +        optimizer.zero_grad()
#          image = denoise(unet, noise, embeddings)
#          image_loss(image).backward()
# -        embeddings = embeddings - 100 * embeddings.grad
# +        optimizer.step()
# ```
#
# This trains the embeddings, and not the text encoder.

# %% tags=["check", "shows-unet-leaf-matches"]
# Check the fix against updates by hand, with autograd.grad
torch.manual_seed(0)
unet, text_encoder, tokens, noise = setup_unet(images=1).values()
start = by_hand = text_encoder(tokens)
for iteration in range(2):
    loss = image_loss(denoise(unet, noise, by_hand))
    [gradient] = torch.autograd.grad(loss, by_hand)
    by_hand = by_hand - 100 * gradient

tuned = lessons.patched(tune, "{{make-a-leaf}}")(unet, text_encoder, tokens, noise)
tolerance = 2e-2 if tuned.is_cuda else 1e-3
assert (tuned.grad - gradient).norm() < tolerance * gradient.norm()
assert (tuned - by_hand).norm() < tolerance * (by_hand - start).norm()

# %% [markdown]
# ### Out of memory with `retain_graph=True`
#
# You could follow the error message instead, and change only one line of
# [the broken loop](#diffusers):
#
# ```diff retain-the-unet
# -    image_loss(image).backward()
# +    image_loss(image).backward(retain_graph=True)
# ```

# %%
lessons.predict(
    "With `retain_graph=True` and a frozen UNet, what happens to the peak "
    "memory in the second iteration?",
    {
        "It nearly doubles": "The old `image` keeps its saved tensors until "
        "the next forward pass has finished, so two sets exist at once.",
        "It rises a little, for the text encoder": "You needed only that part, "
        "but `retain_graph=True` keeps the UNet's saved tensors too.",
        "Nothing, because a frozen model saves no tensors": "The gradient must "
        "pass through the UNet to reach the embeddings, so it saves tensors.",
    },
    answer="It nearly doubles",
)

# %% tags=["folded"]
# Run both versions with a limit on memory
versions = {
    "`retain_graph=True`": lessons.patched(tune, "{{retain-the-unet}}"),
    "A leaf": lessons.patched(tune, "{{make-a-leaf}}"),
}
report = lessons.under_cap(versions, setup=setup_unet, mib=96)
report

# %% tags=["check", "shows-unet-out-of-memory"]
# Check that only the leaf fits
retaining, leaf = report["`retain_graph=True`"], report["A leaf"]
assert not retaining.fits and leaf.fits
assert max(retaining.peaks) > 1.7 * max(leaf.peaks)

# %% [markdown]
# You needed only the text encoder's few saved tensors, but `retain_graph=True` also kept those of
# all three UNet calls. With a leaf, nothing has to be kept for the next iteration.
#
# ## Checkpointing
#
# **Pass `use_reentrant=False` to `checkpoint`.** With `use_reentrant=True`, you can get the error
# although you call backward only once.
#
# Gradient checkpointing saves memory. It does not keep the
# [saved tensors](../book/glossary.md#saved-tensor) of a part of your model, called a *segment*.
# It computes them again during backward. The code below runs two layers, and each is a segment. Both
# use `gate`, which is computed outside them.


# %%
def run_layers(layers, gate_logits, hidden):
    gate = gate_logits.sigmoid()

    def segment(layer, hidden):
        return gate * layer(hidden).tanh()

    for layer in layers:
        hidden = checkpoint(segment, layer, hidden, use_reentrant=True)
    hidden.square().sum().backward()


# %% tags=["folded", "shows-reentrant-checkpoint-fails"]
# Run it
def setup_layers():
    return dict(
        layers=nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]).to(device),
        gate_logits=torch.randn(4).to(device).requires_grad_(),
        hidden=torch.randn(8, 4).to(device).requires_grad_(),
    )


with bt.expect_error("second time", brief=True):
    run_layers(**setup_layers())

# %% [markdown]
# "Reentrant" means that each segment makes *its own backward call*, inside yours. That inner call
# stops at the segment's arguments, but `gate` is not an argument. So both inner calls go on into
# the `sigmoid`. The first frees its saved tensor, and the second fails.
#
# `retain_graph=True` does not help, because your call does not pass it on to the inner calls. With
# `use_reentrant=False` there are no inner calls:
#
# ```diff not-reentrant
# -    hidden = checkpoint(segment, layer, hidden, use_reentrant=True)
# +    hidden = checkpoint(segment, layer, hidden, use_reentrant=False)
# ```
#
# If you must keep `use_reentrant=True`, make `gate` an argument of the segment:
#
# ```diff gate-as-an-argument
# -    def segment(layer, hidden):
# +    def segment(layer, hidden, gate):
#          return gate * layer(hidden).tanh()
#
#      for layer in layers:
# -        hidden = checkpoint(segment, layer, hidden, use_reentrant=True)
# +        hidden = checkpoint(segment, layer, hidden, gate, use_reentrant=True)
# ```
#
# Both fixes give the same gradients as the code without checkpointing.

# %% tags=["check", "shows-reentrant-ignores-retain"]
# Check that retain_graph=True does not help
retain = """
-hidden.square().sum().backward()
+hidden.square().sum().backward(retain_graph=True)
"""
with bt.expect_error("second time", brief=True):
    lessons.patched(run_layers, retain)(**setup_layers())

# %% tags=["check", "shows-checkpoint-fixes"]
# Check both fixes against no checkpointing
no_checkpoint = """
-hidden = checkpoint(segment, layer, hidden, use_reentrant=True)
+hidden = segment(layer, hidden)
"""


def gradients_after(diff):
    torch.manual_seed(0)
    layers, gate_logits, hidden = setup_layers().values()
    lessons.patched(run_layers, diff)(layers, gate_logits, hidden)
    return [each.grad for each in (*layers.parameters(), gate_logits, hidden)]


wanted = gradients_after(no_checkpoint)
assert_close(gradients_after("{{not-reentrant}}"), wanted)
assert_close(gradients_after("{{gate-as-an-argument}}"), wanted)

# %% [markdown]
# Checkpointing does not let you call backward twice on one loss, even though it can compute the
# saved tensors again. The second call fails as usual.

# %% tags=["check", "shows-checkpoint-allows-no-second-backward"]
# Check that a second backward still fails
loss = checkpoint(torch.tanh, setup_layers()["hidden"], use_reentrant=False).sum()
loss.backward()
with bt.expect_error("second time", brief=True):
    loss.backward()

# %% [markdown]
# ## torch.compile
#
# **Add up the losses that a compiled function returns, and call backward once.** If your message
# mentions "donated buffers", go to [the donated buffers error](#the-donated-buffers-error).
#
# This function computes two losses that have nothing in common. We compile it with the backend
# `aot_eager`, which needs no C++ compiler. The default backend gives the same errors.


# %%
def two_losses(left, right):
    return (left @ left).sin().sum(), (right @ right).cos().sum()


compiled = torch.compile(two_losses, backend="aot_eager")


def get_gradients(left, right):
    first, second = compiled(left, right)
    first.backward()
    second.backward()


# %%
lessons.predict(
    "A function returns two losses that share nothing, and you call backward "
    "on each in turn. That works. What happens if you compile the function?",
    {
        "It still works": "The losses share no operation, but they are now "
        "two outputs of one node.",
        "The first call fails": "Nothing has been freed before the first call.",
        "The second call fails": "The first call runs the one compiled node, "
        "and frees the saved tensors of both losses.",
    },
    answer="The second call fails",
)


# %% tags=["folded", "shows-compiled-second-loss-fails"]
# Run it
def two_leaves():
    torch.manual_seed(0)
    return [torch.randn(4, 4).to(device).requires_grad_() for _ in range(2)]


with bt.expect_error("second time", brief=True):
    get_gradients(*two_leaves())

# %% [markdown]
# Without compiling, each operation has its own [node](../book/glossary.md#node) in the graph. With
# compiling, the whole function becomes *one node*. (If PyTorch has to compile it in several parts,
# each part is one node.) Here is the graph after `first.backward()`.

# %% tags=["folded"]
# Draw the graph after the first backward
left, right = two_leaves()
first, second = compiled(left, right)
first.backward()
bt.draw(first, second)

# %% tags=["check", "shows-compiled-outputs-share-a-node"]
# Check that the two losses have one node
assert first.grad_fn is second.grad_fn
assert not right.grad.any()  # the node ran for both losses, and gave zeros here

# %% [markdown]
# Both losses come from the same node, and the first call has freed all its
# [saved tensors](../book/glossary.md#saved-tensor). That node runs for both losses, so `right.grad`
# is set too, to zeros. Run that node only once:
#
# ```diff add-the-losses
# -    first.backward()
# -    second.backward()
# +    (first + second).backward()
# ```
#
# The gradients are the same as those of the two backward calls without compiling. But do not add
# losses that must train different models, as in a GAN. For those, see
# [the GAN pattern](05-generator-discriminator.ipynb#the-short-answer).


# %% tags=["check", "shows-compiled-sum-matches"]
# Check the fix against two backward calls without compiling
def gradients_of(function):
    leaves = two_leaves()
    function(*leaves)
    return [leaf.grad for leaf in leaves]


def not_compiled(left, right):
    for loss in two_losses(left, right):
        loss.backward()


summed = lessons.patched(get_gradients, "{{add-the-losses}}")
assert_close(gradients_of(summed), gradients_of(not_compiled))

# %% [markdown]
# ### The donated buffers error
#
# Sometimes you need two backward calls through [one compiled function](#torchcompile), so you add
# `retain_graph=True` to the first:
#
# ```diff retain-the-first
# -    first.backward()
# +    first.backward(retain_graph=True)
#      second.backward()
# ```
#
# If the compiled function has already had a backward call without `retain_graph=True`, you get a new error:

# %% tags=["folded", "shows-compiled-refuses-retain"]
# Run it with retain_graph=True
retaining = lessons.patched(get_gradients, "{{retain-the-first}}")
with bt.expect_error("donated buffers"):
    retaining(*two_leaves())

# %% [markdown]
# PyTorch compiles the backward at the first backward call. If that call does not retain the graph,
# the compiled code is allowed to overwrite the saved tensors, to save memory. These are the
# "donated buffers". Such code cannot run twice on one graph.
#
# **The message suggests `donated_buffer=False`, but that setting alone is not safe.** We tried that in
# a separate script, with torch 2.13 and the default backend on a CPU. PyTorch used the old compiled
# code again, even after a restart, and the second backward gave a wrong gradient with no error.
#
# A compiled backward *can* retain the graph, if you **pass `retain_graph=True` from the very first
# call**. So keep the change above, and make PyTorch compile again. Run these lines once, before you
# call the compiled function:
#
# ```python compile-again
# torch.compiler.reset()
# torch.compiler.config.force_disable_caches = True
# ```
#
# The first line makes PyTorch forget the code that it has compiled. The default backend also keeps
# that code on disk, and the second line tells it not to use that copy. Compiling then takes longer,
# and PyTorch may warn you that caches are disabled. Now both backward calls run:

# %% tags=["folded"]
# Compile again, and compare with the function that is not compiled
warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
exec("{{compile-again}}")

left, right = two_leaves()
retaining(left, right)
wanted = torch.autograd.grad(sum(two_losses(left, right)), [left, right])
for name, leaf, gradient in zip(["left", "right"], [left, right], wanted):
    is_same = torch.allclose(leaf.grad, gradient, atol=1e-5)
    print(f"{name}.grad is the same as without compiling: {is_same}")

# %% tags=["check", "shows-compiled-retains-from-the-first-call"]
# Check the gradients, also in a later iteration
assert_close([left.grad, right.grad], list(wanted))
assert_close(gradients_of(retaining), gradients_of(not_compiled))

# %% [markdown]
# If you compile for inputs of changing size, as with `dynamic=True`, the error can stay. PyTorch
# then compiles the backward early, before it sees your call. In that case, **keep the two lines
# above**, and add these:
#
# ```python no-donated-buffers
# import torch._functorch.config
#
# torch._functorch.config.donated_buffer = False
# ```

# %% tags=["check", "shows-compiled-dynamic-needs-the-setting"]
# Check the setting with dynamic sizes, and put PyTorch's settings back
compiled = torch.compile(two_losses, backend="aot_eager", dynamic=True)
exec("{{compile-again}}")
with bt.expect_error("donated buffers", brief=True):
    retaining(*two_leaves())

exec("{{compile-again}}")
exec("{{no-donated-buffers}}")
assert_close(gradients_of(retaining), gradients_of(not_compiled))

torch._functorch.config.donated_buffer = True
torch.compiler.config.force_disable_caches = False
torch.compiler.reset()
compiled = torch.compile(two_losses, backend="aot_eager")

# %% [markdown]
# ### A running average in a compiled function
#
# This loop has one backward call in each iteration, and the loss does not use `average`. It runs if
# `forward` is the plain function `loss_and_average`. It fails if `forward` is the compiled one.


# %%
def loss_and_average(weight, average):
    activity = weight.sin()
    return activity.square().sum(), 0.9 * average + 0.1 * activity


def track_average(forward, weight):
    average = torch.zeros_like(weight)
    for iteration in range(2):
        loss, average = forward(weight, average)
        loss.backward()


# %% tags=["folded"]
# Run it with the compiled function
forward = torch.compile(loss_and_average, backend="aot_eager")
with bt.expect_error("second time", brief=True):
    track_average(forward, two_leaves()[0])

# %% [markdown]
# The compiled function is one [node](../book/glossary.md#node), and backward follows *every* input
# of a node. One input is `average`, which came from the node of the previous iteration.
# [Detach](../book/glossary.md#detach) it:
#
# ```diff detach-the-average
#      loss, average = forward(weight, average)
# +    average = average.detach()
# ```
#
# This is also right without compiling, where `average` would keep the graph of every iteration in
# memory.

# %% tags=["check", "shows-compiled-statistic-carries"]
# Check the fix against the loop that is not compiled
found, wanted = two_leaves()[0], two_leaves()[0]
lessons.patched(track_average, "{{detach-the-average}}")(forward, found)
track_average(loss_and_average, wanted)
assert_close(found.grad, wanted.grad)

# %% [markdown]
# ## Key points
#
# - Count the library's backward calls as well as your own.
# - Freezing a model does not cut a graph that already exists, and `eval()` does not stop PyTorch
#   from recording one.
# - `retain_graph=True` keeps every saved tensor of that backward call. In this chapter, it cost an extra
#   pass through BERT, and nearly twice the memory in the UNet.
# - Reentrant checkpointing calls backward for each segment. Pass `use_reentrant=False`.
# - A compiled function is one node. Call backward once on the sum of its losses, or pass
#   `retain_graph=True` from the very first call.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Repair a checkpointed loop
# This loop calls backward once for each batch, and it still fails. Every block uses `prompt`, which is
# a trained parameter, and every block is checkpointed to save memory. Repair the loop so that the
# blocks and the prompt get the right gradients. Keep the checkpoints, because the loop's tensors must
# fit in 5 MiB.


# %% tags=["starter"]
def train(blocks, prompt, optimizer, batches):
    for inputs in batches:
        condition = prompt.tanh()
        hidden = inputs + condition
        for block in blocks:

            def segment(hidden, block=block, condition=condition):
                return hidden + block(hidden * condition)

            hidden = checkpoint(segment, hidden, use_reentrant=True)
        optimizer.zero_grad()
        hidden.square().mean().backward()
        optimizer.step()


lessons.check("10-captured-condition", train)

# %% [markdown] tags=["hint"]
# How many backward calls reach `prompt.tanh()`? `condition` is only a default value of `segment`,
# so it is not one of the arguments that `checkpoint` sees.


# %% tags=["solution"]
def train(blocks, prompt, optimizer, batches):
    for inputs in batches:
        condition = prompt.tanh()
        hidden = inputs + condition
        for block in blocks:

            def segment(hidden, block=block, condition=condition):
                return hidden + block(hidden * condition)

            hidden = checkpoint(segment, hidden, use_reentrant=False)
        optimizer.zero_grad()
        hidden.square().mean().backward()
        optimizer.step()


lessons.check("10-captured-condition", train)

# %% [markdown] tags=["solution"]
# Now there is only one backward call. It adds up the gradients that all the blocks give to
# `condition`, and then runs the `tanh` node once. You could also pass `condition` to `checkpoint`
# as an argument. If you detach it instead, the loop runs, but the prompt gets a wrong gradient.

# %% [markdown]
# ## Going further
#
# - PyTorch's page on [checkpointing](https://docs.pytorch.org/docs/stable/checkpoint.html) lists
#   all the differences that `use_reentrant` makes.
# - The page on [`torch.compile`](https://docs.pytorch.org/docs/stable/generated/torch.compile.html)
#   describes `backend` and `dynamic`.
# - [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) explains how
#   `requires_grad`, `no_grad` and `eval()` differ.
