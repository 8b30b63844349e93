# ---
# jupyter:
#   chapter:
#     description: Why "Trying to backward through the graph a second time" appears in
#       Lightning, transformers, diffusers, gradient checkpointing and torch.compile, with a
#       proven fix for each.
#     minutes: 30
#     rule: A library may call backward for you, nest it, or merge your nodes into one. Find who
#       owns each call, and pass `use_reentrant=False` to `checkpoint`.
#     objectives:
#     - Find the backward calls that a library makes for you.
#     - Repair a shared graph in a real BERT and a carried one in a real UNet.
#     - Explain how checkpointing and compiling can break a loop that ran without them.
#     misconceptions:
#     - Freezing a model, or toggling its optimizer, cuts its graph. A graph that is already
#       recorded stays as it is.
#     - One call of backward cannot be a second backward. Reentrant checkpointing makes a call
#       of its own for each segment.
#     - Compiling leaves the graph as it was. A compiled region is one node, whose outputs share
#       all its saved tensors.
# ---

# %% [markdown]
# # Inside libraries
#
# A library does not change autograd's rules. It changes what you can see: it calls
# backward for you, returns tensors that share a graph, or rearranges the nodes. The
# models here are the real classes at a tiny size, with random weights, so nothing is
# downloaded. After the set-up, each section stands alone.

# %% [markdown] tags=["slide"]
# | In | Look for | The fix |
# |---|---|---|
# | Lightning | Your own backward in `training_step` | Return the loss and no more |
# | Lightning, manual | `toggle_optimizer` in place of `detach` | Detach |
# | transformers | Hidden states that feed two losses | Detach them for one |
# | diffusers | Optimized embeddings that are no leaf | Make them a leaf once |
# | Checkpointing | A captured tensor with a graph | `use_reentrant=False` |
# | `torch.compile` | Outputs of one region, used apart | One backward on the sum |

# %% [markdown] tags=["teacher"]
# The first four rows are bugs from earlier chapters under other names. The last two
# are new, since the loop is right until the feature is switched on.

# %% tags=["setup"]
import logging
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# Each fix is compared with a reference. `assert_same` prints the relative difference, and
# asserts that it is no more than rounding.


# %% tags=["hide-input"]
def assert_same(name, found, wanted):
    found = torch.cat([gradient.flatten() for gradient in found])
    wanted = torch.cat([gradient.flatten() for gradient in wanted])
    difference = ((found - wanted).norm() / wanted.norm()).item()
    print(f"{name}: differs from the reference by {difference:.0e}")
    assert difference < (1e-2 if found.is_cuda else 1e-4)


# %% [markdown]
# ## Lightning
#
# By default, Lightning calls `zero_grad`, `backward` and `step` for you. This `fit`
# is a `Trainer` with its logs, progress bars and checkpoint files switched off.

# %%
import lightning

# Lightning places the model itself, and is asked for CUDA or the CPU.
accelerator = "cuda" if device.type == "cuda" else "cpu"
for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)


def fit(module, batches):
    with warnings.catch_warnings(action="ignore"):  # advice for real runs
        trainer = lightning.Trainer(
            accelerator=accelerator,
            devices=1,
            max_epochs=1,
            barebones=True,
        )
        trainer.fit(module, iter(batches))


def setup_lightning():
    generator = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(accelerator)
    critic = nn.Linear(4, 1).to(accelerator)
    batches = list(torch.randn(2, 16, 4).to(accelerator))
    return {"generator": generator, "critic": critic, "batches": batches}


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)


# %% [markdown]
# When you move a loop into `training_step`, it is easy to bring its backward call
# along. Yours runs first and works. Lightning's is the second, so the traceback ends
# in code that you did not write.


# %% tags=["shows-lightning-calls-backward"]
class Automatic(lightning.LightningModule):
    def __init__(self, generator, own_backward):
        super().__init__()
        self.generator, self.own_backward = generator, own_backward

    def training_step(self, batch):
        loss = F.mse_loss(self.generator(batch), batch)
        if self.own_backward:
            loss.backward()  # the bug
        return loss

    def configure_optimizers(self):
        return sgd(self.generator)


def automatic(generator, batches, own_backward=False):
    fit(Automatic(generator, own_backward), batches)


generator, _, batches = setup_lightning().values()
with bt.expect_error("second time"):
    automatic(generator, batches, own_backward=True)

# %% [markdown]
# Delete your call, and the gradients are those of a plain loop.


# %% tags=["shows-lightning-return-the-loss"]
def plain(generator, batches):
    optimizer = sgd(generator)
    for batch in batches:
        optimizer.zero_grad()
        F.mse_loss(generator(batch), batch).backward()
        optimizer.step()


versions = {"return the loss": automatic, "plain loop": plain}
lab = bt.compare(versions, setup=setup_lightning, reference="plain loop")
print("gradients:", lab["return the loss"].verdict)
assert lab["return the loss"].verdict == "same"

# %% [markdown]
# With two optimizers, say for a generator and its discriminator (here `critic`), you switch to
# manual optimization and make the calls yourself. `toggle_optimizer` sets `requires_grad` to
# `False` on the other optimizer's parameters, so it looks as if it keeps the two models apart.


# %%
class Adversarial(lightning.LightningModule):
    def __init__(self, generator, critic, detach):
        super().__init__()
        self.generator, self.critic, self.detach = generator, critic, detach
        self.automatic_optimization = False

    def training_step(self, batch):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(batch)

        self.toggle_optimizer(for_critic)
        judged = fake.detach() if self.detach else fake
        self.update(for_critic, self.critic(judged) - self.critic(batch))

        self.toggle_optimizer(for_generator)
        self.update(for_generator, -self.critic(fake))

    def update(self, optimizer, scores):
        optimizer.zero_grad()
        self.manual_backward(F.softplus(scores).mean())
        optimizer.step()
        self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return sgd(self.generator), sgd(self.critic)


def adversarial(generator, critic, batches, detach=False):
    fit(Adversarial(generator, critic, detach), batches)


# %%
lessons.predict(
    "`fake` is not detached, but the generator is toggled off during the "
    "critic's backward. Does that backward free the generator's saved tensors?",
    {
        "No, the generator is frozen": "It is frozen after its forward pass. "
        "The nodes are already there, and backward runs them.",
        "Yes": "`requires_grad` decides what is recorded from now on. It does "
        "not cut a graph that exists.",
    },
    answer="Yes",
)

# %% tags=["shows-toggling-cuts-no-graph"]
with bt.expect_error("second time"):
    adversarial(**setup_lightning())

# %% [markdown]
# Detach `fake` for the critic. The reference is a plain loop that runs the generator
# afresh for each loss.


# %% tags=["shows-lightning-detach"]
def two_forwards(generator, critic, batches):
    for batch in batches:
        critic.zero_grad()
        F.softplus(critic(generator(batch)) - critic(batch)).mean().backward()
        sgd(critic).step()
        generator.zero_grad()
        F.softplus(-critic(generator(batch))).mean().backward()
        sgd(generator).step()


versions = {"detach": partial(adversarial, detach=True), "plain": two_forwards}
lab = bt.compare(versions, setup=setup_lightning, reference="plain")
print("gradients:", lab["detach"].verdict)
assert lab["detach"].verdict == "same"

# %% [markdown]
# A `LightningModule` also lives across batches, so any tensor that `training_step`
# stores on `self` can be a carrier: see [Graphs that hide](08-graphs-that-hide.ipynb).
#
# ## transformers
#
# This is the forum question of
# [the generator and the discriminator](05-generator-discriminator.ipynb), on a real
# `BertModel`. BERT embeds sentences in two languages. A discriminator learns to tell
# the languages apart, and BERT learns to fool it while it solves a task. Dropout is
# off, so that a second forward pass can serve as the reference.

# %%
from transformers import BertConfig, BertModel


def setup_bert():
    config = BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    bert = BertModel(config, add_pooling_layer=False).to(device)
    task, discriminator = nn.Linear(16, 2).to(device), nn.Linear(16, 2).to(device)
    tokens = torch.randint(1, 50, (2, 8, 6)).to(device)
    return dict(bert=bert, task=task, discriminator=discriminator, batches=tokens)


def train(bert, task, discriminator, batches, first_backward):
    generator = nn.ModuleList([bert, task])
    for_generator = torch.optim.SGD(generator.parameters(), lr=0.1)
    for_discriminator = torch.optim.SGD(discriminator.parameters(), lr=0.1)
    languages = torch.arange(8, device=device) % 2
    for tokens in batches:
        embed = partial(first_token, bert, tokens)
        embeddings = embed()

        for_discriminator.zero_grad()
        first_backward(discriminator, embeddings, languages, embed)
        for_discriminator.step()

        loss = F.cross_entropy(task(embeddings), tokens[:, 0] % 2)
        loss = loss + F.cross_entropy(discriminator(embeddings), 1 - languages)
        for_generator.zero_grad()
        loss.backward()
        for_generator.step()


def first_token(bert, tokens):
    return bert(tokens).last_hidden_state[:, 0]


# %% [markdown]
# `last_hidden_state` is an ordinary tensor with all of BERT's graph behind it. The
# discriminator's backward runs that graph and frees its saved tensors.


# %% tags=["shows-bert-shared-embeddings-fail"]
def as_written(discriminator, embeddings, languages, embed):
    F.cross_entropy(discriminator(embeddings), languages).backward()


with bt.expect_error("second time"):
    train(**setup_bert(), first_backward=as_written)

# %% [markdown]
# Only that first backward needs to change. Here are three ways, and the reference.


# %% tags=["shows-bert-fixes"]
def retained(discriminator, embeddings, languages, embed):
    loss = F.cross_entropy(discriminator(embeddings), languages)
    loss.backward(retain_graph=True)


def detached(discriminator, embeddings, languages, embed):
    F.cross_entropy(discriminator(embeddings.detach()), languages).backward()


def with_inputs(discriminator, embeddings, languages, embed):
    loss = F.cross_entropy(discriminator(embeddings), languages)
    loss.backward(inputs=list(discriminator.parameters()))


def embedded_again(discriminator, embeddings, languages, embed):
    F.cross_entropy(discriminator(embed()), languages).backward()


versions = {
    way.__name__: partial(train, first_backward=way)
    for way in (retained, detached, with_inputs, embedded_again)
}
lab = bt.compare(versions, setup=setup_bert, reference="embedded_again")
print(f"{'':16}{'gradients':11}nodes run")
for name in versions:
    print(f"{name:16}{lab[name].verdict:11}{lab[name].nodes_run:9}")
    assert lab[name].verdict == "same"
for name in ("detached", "with_inputs"):
    assert lab[name].nodes_run < 0.7 * lab["retained"].nodes_run

# %% [markdown]
# All three are right. But retaining goes back through BERT twice for each batch, and
# `zero_grad` throws the first result away. Detach, or name the `inputs`.
#
# One more trap: `from_pretrained` returns a model in `eval()` mode, and that mode does
# not stop recording. Vectors that you compute once, say for a list of labels, still
# have BERT's graph unless you use `torch.no_grad()`.

# %% tags=["shows-bert-eval-records"]
bert, task, _, batches = setup_bert().values()
label_vectors = first_token(bert.eval(), batches[0])
task(label_vectors).sum().backward()
with bt.expect_error("second time"):
    task(label_vectors).sum().backward()

with torch.no_grad():
    label_vectors = first_token(bert, batches[0])
for iteration in range(2):
    task(label_vectors).sum().backward()

# %% [markdown]
# ## diffusers
#
# This is the forum question of
# [the error or out of memory](07-error-or-out-of-memory.ipynb), on a real
# `UNet2DConditionModel`. You tune text embeddings so that the denoised image gets a
# better score. The question does not show where its embeddings came from. We infer a
# text encoder that ran once before the loop, and an image processor that cuts the
# graph. The encoder, the processor and the score are small stand-ins. The score's gradient crosses
# the cut as the argument of `image.backward`.

# %%
from diffusers import DDIMScheduler, UNet2DConditionModel


def setup_unet():
    unet = UNet2DConditionModel(
        block_out_channels=(16, 16),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=1,
    )
    text_encoder = nn.Sequential(nn.Embedding(50, 8), nn.Tanh())
    return {
        "unet": unet.requires_grad_(False).to(device),
        "text_encoder": text_encoder.to(device),
        "tokens": torch.randint(50, (8, 4)).to(device),
        "noise": torch.randn(8, 4, 32, 32).to(device),
    }


def denoise(unet, latents, embeddings):
    scheduler = DDIMScheduler(num_train_timesteps=100, clip_sample=False)
    scheduler.set_timesteps(3)
    for time in scheduler.timesteps.tolist():
        predicted = unet(latents, time, embeddings).sample
        latents = scheduler.step(predicted, time, latents).prev_sample
    return latents


def score(pixels):
    return (pixels - 0.5).square().mean()


def pixel_gradient(image):
    pixels = image.detach().requires_grad_()  # the processor cuts the graph
    return torch.autograd.grad(score(pixels), pixels)[0]


# %% [markdown]
# Each iteration builds a new graph through the UNet. But the updated `embeddings` are
# computed from the old ones, so they lead back into the text encoder's graph, whose
# saved tensors the first iteration freed.


# %% tags=["shows-unet-embeddings-fail"]
def carried(unet, text_encoder, tokens, noise, retain=False):
    embeddings = text_encoder(tokens)
    for iteration in range(2):
        embeddings.retain_grad()
        image = denoise(unet, noise, embeddings)
        image.backward(pixel_gradient(image), retain_graph=retain)
        embeddings = embeddings - 100 * embeddings.grad


with bt.expect_error("second time"):
    carried(**setup_unet())

# %% [markdown]
# The fix makes the embeddings a leaf, once, and lets an optimizer update them. The
# reference differentiates the score in one uncut graph, from a new leaf each time.


# %% tags=["shows-unet-leaf-matches"]
def as_leaf(unet, text_encoder, tokens, noise):
    embeddings = text_encoder(tokens).detach().requires_grad_()
    optimizer = torch.optim.SGD([embeddings], lr=100)
    for iteration in range(2):
        optimizer.zero_grad()
        image = denoise(unet, noise, embeddings)
        image.backward(pixel_gradient(image))
        optimizer.step()
    return embeddings.grad


def uncut(unet, text_encoder, tokens, noise):
    embeddings = text_encoder(tokens)
    for iteration in range(2):
        leaf = embeddings.detach().requires_grad_()
        [gradient] = torch.autograd.grad(score(denoise(unet, noise, leaf)), leaf)
        embeddings = leaf - 100 * gradient
    return gradient


things = setup_unet()
assert_same("as a leaf", as_leaf(**things), uncut(**things))

# %%
lessons.predict(
    "You pass `retain_graph=True` instead. The UNet is frozen. What happens to "
    "peak memory in the second iteration?",
    {
        "It nearly doubles": "The old `image` holds its saved tensors until "
        "the new one is assigned, after the next forward pass.",
        "It rises by the text encoder's graph": "That is all you needed, but "
        "the flag retains everything that the backward runs.",
        "Nothing, since a frozen model saves no tensors": "The gradient must "
        "pass through the UNet to reach the embeddings, so it saves tensors.",
    },
    answer="It nearly doubles",
)

# %% tags=["shows-unet-out-of-memory", "slide"]
versions = {"retain_graph": partial(carried, retain=True), "as a leaf": as_leaf}
report = lessons.under_cap(versions, setup=setup_unet, mib=96)
retaining, fixed = report["retain_graph"], report["as a leaf"]
assert not retaining.fits and fixed.fits
assert max(retaining.peaks) > 1.7 * max(fixed.peaks)
report

# %% [markdown] tags=["teacher"]
# Ask which graph needed retaining, and which graph was retained. The first is an
# embedding and a tanh. The second is three passes through the UNet.

# %% [markdown]
# To keep the text encoder's few saved tensors, the flag kept those of every denoising
# step. With a leaf, there is nothing to keep. If even one iteration does not fit,
# checkpointing is the next thing to try.
#
# ## Checkpointing
#
# `checkpoint` drops a segment's saved tensors and computes them again during
# backward. It has two implementations. With `use_reentrant=True`, each segment makes
# *a backward call of its own* inside yours. Below, both segments use `gate`, which
# they capture from outside. You call backward once.


# %% tags=["shows-reentrant-checkpoint-fails"]
layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]).to(device)
gate_logits = torch.zeros(4, device=device, requires_grad=True)
inputs = torch.randn(8, 4).to(device).requires_grad_()
weights = [gate_logits, *layers.parameters()]


def gradients(run_segment, retain=False):
    gate = gate_logits.sigmoid()
    hidden = inputs
    for layer in layers:
        hidden = run_segment(layer, hidden, gate)
    for weight in weights:
        weight.grad = None
    hidden.square().sum().backward(retain_graph=retain)
    return [weight.grad for weight in weights]


def captured(layer, hidden, gate, reentrant=True):
    def segment(hidden):
        return gate * layer(hidden).tanh()

    return checkpoint(segment, hidden, use_reentrant=reentrant)


with bt.expect_error("second time"):
    gradients(captured)

# %% [markdown]
# An inner call stops at the segment's arguments. `gate` is not one of them, so the last
# segment's call goes on into the sigmoid and frees its saved tensor. The other
# segment's call is the second. Your flag does not reach the inner calls:

# %% tags=["shows-reentrant-ignores-retain"]
with bt.expect_error("second time"):
    gradients(captured, retain=True)

# %% [markdown]
# Pass `use_reentrant=False`, which makes no inner call. If a library leaves you no
# choice, make the tensor an argument of the segment. The reference does no
# checkpointing.


# %% tags=["shows-checkpoint-fixes"]
def direct(layer, hidden, gate):
    return gate * layer(hidden).tanh()


def as_argument(layer, hidden, gate):
    return checkpoint(direct, layer, hidden, gate, use_reentrant=True)


not_reentrant = partial(captured, reentrant=False)
assert_same("not reentrant", gradients(not_reentrant), gradients(direct))
assert_same("as an argument", gradients(as_argument), gradients(direct))

# %% [markdown]
# Checkpointing can compute saved tensors again, but that does not buy you a second
# backward. Unless the first backward retains, the second raises as usual.

# %% tags=["shows-checkpoint-allows-no-second-backward"]
loss = checkpoint(torch.tanh, inputs, use_reentrant=False).sum()
loss.backward()
with bt.expect_error("second time"):
    loss.backward()

# %% [markdown]
# ## torch.compile
#
# A compiled region becomes *one node*, which holds the saved tensors of everything in
# it. (A function with graph breaks has several regions.)
# The backend `aot_eager` builds that node as the default backend does, and needs
# no C++ compiler. This function computes two losses that have nothing in common.


# %%
left = torch.randn(4, 4).to(device).requires_grad_()
right = torch.randn(4, 4).to(device).requires_grad_()


def two_losses(left, right):
    return (left @ left).sin().sum(), (right @ right).cos().sum()


compiled = torch.compile(two_losses, backend="aot_eager")

# %%
lessons.predict(
    "Without compiling, you can call backward on each loss in turn. And compiled?",
    {
        "The same, since the losses share nothing": "They share no operation, "
        "but they are now two outputs of one node.",
        "The first call fails": "Nothing has been freed yet.",
        "The second call fails": "The first call runs the one node, and frees "
        "the saved tensors of both losses.",
    },
    answer="The second call fails",
)

# %% tags=["shows-compiled-outputs-share-a-node", "slide"]
first, second = compiled(left, right)
assert first.grad_fn is second.grad_fn
first.backward()
assert not right.grad.any()  # the node ran for both losses, and gave zeros here
bt.draw(first, second)

# %% [markdown] tags=["teacher"]
# Have students draw the uncompiled graph first, which is two separate chains. Then
# ask where those chains are in this picture.

# %% tags=["shows-compiled-second-loss-fails"]
with bt.expect_error("second time"):
    second.backward()

# %% [markdown]
# Here the tempting flag gives another error. The backward was compiled at its first call, which did
# not retain. So it is built to reuse the memory of saved intermediate results, such as the two
# products.

# %% tags=["shows-compiled-refuses-retain"]
first, second = compiled(left, right)
with bt.expect_error("donated buffers"):
    first.backward(retain_graph=True)

# %% [markdown]
# Call backward once, on the sum. If the calls must stay apart, compile the two parts
# separately. The reference is the uncompiled function, with a call for each loss.

# %% tags=["shows-compiled-sum-matches"]
left.grad = right.grad = None
for loss in two_losses(left, right):
    loss.backward()
wanted = [left.grad, right.grad]

left.grad = right.grad = None
sum(compiled(left, right)).backward()
assert_same("one backward", [left.grad, right.grad], wanted)

# %% [markdown]
# For the same reason, a running statistic that never feeds the loss can become a
# carrier. It goes into this iteration's node and came out of the last one's, so
# backward follows it.


# %% tags=["shows-compiled-statistic-carries"]
def loss_and_average(weight, average):
    activity = weight.sin()
    return activity.square().sum(), 0.9 * average + 0.1 * activity


def loop(forward, detach=False):
    left.grad = None
    average = torch.zeros(4, 4, device=device)
    for iteration in range(2):
        loss, average = forward(left, average.detach() if detach else average)
        loss.backward()
    return left.grad


compiled = torch.compile(loss_and_average, backend="aot_eager")
with bt.expect_error("second time"):
    loop(compiled)
assert_same("detached", loop(compiled, detach=True), loop(loss_and_average))

# %% [markdown]
# Uncompiled, that loop runs without the `detach`, while `average` quietly collects
# every iteration's graph. Compiling only brought the bug to light.

# %% [markdown] tags=["slide"]
# ## Key points
#
# - Count the library's backward calls as well as your own.
# - Toggling an optimizer does not cut a graph, and `eval()` does not stop recording.
# - Retaining applies to every node that the call runs. In BERT it cost a wasted pass, and in the
#   UNet nearly twice the memory.
# - Reentrant checkpointing calls backward for each segment. Prefer
#   `use_reentrant=False`.
# - All outputs of a compiled region share one node and its saved tensors.

# %% [markdown] tags=["teacher"]
# End with a method. Switch off compiling, then checkpointing, then take one batch
# through a plain loop. The change that makes the error go names the section to read.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### One backward, and still twice
# Each of these blocks is conditioned on a trained `prompt`, and is checkpointed to
# save memory. Repair the loop so that the blocks and the prompt get the right
# gradients. Tensor memory must stay under 5 MiB, so the checkpoints have to stay.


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
# How many backward calls reach the `tanh`? A default value is not one of the
# arguments that `checkpoint` sees.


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
# Now there is one backward call. It adds up every block's gradient for `condition`,
# and then runs the `tanh` node once. Passing `condition` to `checkpoint` as an argument
# works too. Detaching it would run, with a wrong gradient for the prompt.
