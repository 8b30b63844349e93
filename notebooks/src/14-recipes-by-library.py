# ---
# jupyter:
#   chapter:
#     description: Short fixes for "Trying to backward through the graph a second time" in
#       snnTorch, GPyTorch, DeepXDE, PyTorch Geometric and PEFT, and with prune, weight_norm,
#       parametrize.cached and torch.distributions.
#     minutes: 25
#     rule: A library's object can keep a tensor with a graph. Reset it, compute it again in
#       each iteration, or make it under `torch.no_grad()`.
#     objectives:
#     - Find the tensor that a library keeps from one iteration to the next.
#     - Fix the error in your own code, without a change to the library.
#     misconceptions:
#     - belief: If my loop keeps no tensor, then each iteration has a new graph.
#       truth: A layer, a cache or a distribution can keep one for you.
#     - belief: A frozen model records no graph.
#       truth: It records one whenever its input requires a gradient.
# ---

# %% [markdown]
# # Recipes by library
#
# A backward call frees the [saved tensors](../book/glossary.md#saved-tensor) that it uses. If a
# library keeps a tensor from one iteration to the next, that tensor brings its old
# [graph](../book/glossary.md#graph) along, and you get "Trying to backward through the graph a second
# time". Find your library in the table, and read only that section.
#
# | You use | Look for | The fix |
# |---|---|---|
# | [snnTorch](#snntorch) | Neurons with `init_hidden=True` | Reset them for each batch |
# | [GPyTorch](#gpytorch) | A variational model in `eval()` mode | Make the first prediction without a graph |
# | [DeepXDE](#deepxde) | A value computed from a `dde.Variable` | Compute it inside the equation |
# | [PyTorch Geometric](#pytorch-geometric) | `TGNMemory` with learned messages | Detach the messages that it stores |
# | [PEFT](#peft) | Targets from `disable_adapter()` | Compute them without a graph |
# | [`prune`](#pruning-with-prune) | A pruned `out_proj` in an attention layer | Apply the mask in each iteration |
# | [`weight_norm`](#weight_norm) | A layer whose `weight` you read directly | Use the newer `weight_norm` |
# | [`parametrize.cached`](#parametrizecached) | A cache around the whole loop | Put it around one forward pass |
# | [`torch.distributions`](#torchdistributions) | A distribution that is made before the loop | Make it in each iteration |
#
# For Lightning, transformers, diffusers, checkpointing and `torch.compile`, see
# [Inside libraries](10-inside-libraries.ipynb).
#
# Every recipe runs the real library on a tiny model. In a notebook, run the imports first. After
# that, each section runs by itself.

# %% tags=["setup"]
import contextlib
import io
import os
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## snnTorch
#
# **Call `utils.reset(net)` at the start of every batch.** In a spiking network, a neuron with
# `init_hidden=True` keeps its membrane potential in its attribute `mem`. Your loop never sees that
# state ([a report of this](https://github.com/jeshraghian/snntorch/issues/250)).

# %%
import snntorch as snn
from snntorch import utils


def train_spiking(net, batches):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for sequence, target in batches:
        spikes = sum(net(item) for item in sequence)
        loss = F.mse_loss(spikes, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %% tags=["folded", "shows-snntorch-keeps-its-state"]
# Train one layer of leaky neurons
def setup_spiking():
    net = nn.Sequential(nn.Linear(4, 3), snn.Leaky(beta=0.9, init_hidden=True))
    sequences, targets = 3 * torch.randn(3, 2, 8, 4), torch.rand(3, 8, 3)
    batches = list(zip(sequences.to(device), targets.to(device)))
    return dict(net=net.to(device), batches=batches)


with bt.expect_error("second time", brief=True):
    train_spiking(**setup_spiking())

# %% tags=["folded"]
# Draw the neurons' state after one batch
net, batches = setup_spiking().values()
with bt.watch():
    train_spiking(net, batches[:1])
bt.draw(net[1].mem)

# %% [markdown]
# After the first batch, `mem` still has a graph, and backward has freed its saved tensors. The second
# batch starts from this `mem`. Reset it, so that each batch starts from zero:
#
# ```diff reset-the-neurons
#  for sequence, target in batches:
# +    utils.reset(net)
#      spikes = sum(net(item) for item in sequence)
# ```
#
# `utils.reset` looks for neurons only among the direct children of the module that you give it. If
# all your neurons are deeper, as in a `Sequential` inside your own class, the error stays. Give it
# that `Sequential`, or reset each neuron yourself:
#
# ```diff reset-each-neuron
#  for sequence, target in batches:
# +    for module in net.modules():
# +        if isinstance(module, snn.Leaky):
# +            module.reset_mem()
#      spikes = sum(net(item) for item in sequence)
# ```


# %% tags=["check", "shows-snntorch-reset"]
# Check both fixes against a neuron whose state the loop passes by hand
def state_by_hand(net, batches):
    neuron = snn.Leaky(beta=0.9).to(device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for sequence, target in batches:
        spikes, mem = 0, torch.zeros_like(target)
        for item in sequence:
            spike, mem = neuron(net[0](item), mem)
            spikes = spikes + spike
        optimizer.zero_grad()
        F.mse_loss(spikes, target).backward()
        optimizer.step()


reset = lessons.patched(train_spiking, "{{reset-the-neurons}}")
reset_each = lessons.patched(train_spiking, "{{reset-each-neuron}}")
versions = {
    "reset": reset,
    "reset, nested": lambda net, batches: reset(nn.Sequential(net), batches),
    "each, nested": lambda net, batches: reset_each(nn.Sequential(net), batches),
    "by hand": state_by_hand,
}
lab = bt.compare(versions, setup=setup_spiking, reference="by hand")
assert lab["reset"].verdict == lab["each, nested"].verdict == "same"
assert "second time" in lab["reset, nested"].error.message

utils.reset(net)
assert net[1].mem.grad_fn is None and not net[1].mem.any()

# %% [markdown]
# ## GPyTorch
#
# **After `eval()`, make the first prediction under `torch.no_grad()`.** In `eval()` mode, a variational
# Gaussian process computes a Cholesky factor in its first prediction, and keeps it in a cache
# ([a report of this](https://github.com/cornellius-gp/gpytorch/issues/2689)). This loop looks for the
# input with the highest prediction, as in Bayesian optimization.


# %%
def find_maximum(gp, candidate):
    optimizer = torch.optim.SGD([candidate], lr=0.1)
    gp.eval()
    for iteration in range(3):
        loss = -gp(candidate).mean.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %% tags=["folded", "shows-gpytorch-caches-a-graph"]
# Make a variational Gaussian process and run the loop
import gpytorch
from gpytorch import variational


class GP(gpytorch.models.ApproximateGP):
    def __init__(self, points):
        values = variational.CholeskyVariationalDistribution(len(points))
        super().__init__(variational.VariationalStrategy(self, points, values))
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.RBFKernel()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def setup_gp():
    gp = GP(torch.linspace(-2, 2, 4)[:, None])
    gp.variational_strategy.variational_params_initialized.fill_(1)
    with torch.no_grad():  # stands in for training
        for parameter in gp.parameters():
            parameter += 0.3 * torch.randn(parameter.shape)
    return dict(gp=gp.to(device), candidate=torch.randn(1, 1).to(device).requires_grad_())


with bt.expect_error("second time", brief=True):
    find_maximum(**setup_gp())

# %% tags=["folded"]
# Draw the cached factor after one backward
gp, candidate = setup_gp().values()
with bt.watch():
    gp.eval()(candidate).mean.sum().backward()
cached_factor = gp.variational_strategy._memoize_cache["cholesky_factor"].to_dense()
bt.draw(cached_factor, params=gp)

# %% [markdown]
# The cached factor has a graph, and the first backward has freed its saved tensors. Every later
# prediction uses this same factor. Fill the cache before the loop, without a graph:
#
# ```diff fill-the-cache
#  gp.eval()
# +with torch.no_grad():
# +    gp(candidate)
#  for iteration in range(3):
# ```
#
# The value of the factor does not depend on `candidate`, so `candidate` still gets the right gradient.
# It is not enough to freeze the model with `gp.requires_grad_(False)`.
#
# Use this fix only to optimize an input, because the kernel's parameters no longer get their whole
# gradient. To train the model itself, call `gp.train()`. In that mode, each call computes the factor again.

# %% tags=["check", "shows-gpytorch-fill-the-cache"]
# Check the fix against training mode, which computes the factor again
filled, uncached = [], []
for diff, gradients in [("{{fill-the-cache}}", filled), ("-gp.eval()\n+gp.train()", uncached)]:
    torch.manual_seed(1)
    gp, candidate = setup_gp().values()
    lessons.patched(find_maximum, diff)(gp, candidate)
    gradients += [candidate.grad, gp.kernel.raw_lengthscale.grad]
assert_close(filled[0], uncached[0], rtol=2e-3, atol=0)
assert not torch.allclose(filled[1], uncached[1], rtol=0.01)

gp, candidate = setup_gp().values()
with bt.expect_error("second time", brief=True):
    find_maximum(gp.requires_grad_(False), candidate)

# %% [markdown]
# ## DeepXDE
#
# **Compute everything that depends on a `dde.Variable` inside the function of your equation.** In an
# inverse problem, a physics-informed neural network (PINN) also learns a constant of the equation. Here
# it learns the logarithm of a decay rate, so that the rate stays positive.

# %% tags=["folded"]
# Import DeepXDE with its PyTorch backend
os.environ["DDE_BACKEND"] = "pytorch"
with contextlib.redirect_stderr(io.StringIO()):  # its list of other backends
    import deepxde as dde

# The import makes a GPU the default device, for the other sections too. Undo
# that. This section runs on the CPU.
torch.set_default_device(None)


# %%
def find_rate(net, log_rate, measured):
    rate = torch.exp(log_rate)

    def decay(t, y):
        return dde.grad.jacobian(y, t) + rate * y

    times = dde.geometry.TimeDomain(0, 1)
    data = dde.data.PDE(times, decay, [measured], anchors=measured.points)
    model = dde.Model(data, net)
    model.compile("adam", lr=0.01, external_trainable_variables=log_rate, verbose=0)
    model.train(iterations=3, verbose=0)


# %% tags=["folded", "shows-deepxde-derived-once"]
# Fit it to eight measurements
def setup_decay():
    t = torch.linspace(0, 1, 8)[:, None]
    return dict(
        net=dde.nn.FNN([1, 4, 1], "tanh", "Glorot normal"),
        log_rate=dde.Variable(0.0),
        measured=dde.icbc.PointSetBC(t.numpy(), torch.exp(-2 * t).numpy()),
    )


with bt.expect_error("second time", brief=True):
    find_rate(**setup_decay())

# %% tags=["folded"]
# Draw the rate after one backward
log_rate = dde.Variable(0.0)
with bt.watch():
    rate = torch.exp(log_rate)
rate.backward()
bt.draw(rate)

# %% [markdown]
# DeepXDE calls `decay` and then backward in every iteration, but `rate` is computed only once. The first
# backward frees the saved tensor of `exp`, and the second one needs it. Move the line into the function:
#
# ```diff rate-in-the-equation
# -rate = torch.exp(log_rate)
# -
#  def decay(t, y):
# +    rate = torch.exp(log_rate)
#      return dde.grad.jacobian(y, t) + rate * y
# ```
#
# Do not detach `rate`. The error would go away, but `log_rate` would never change.


# %% tags=["check", "shows-deepxde-rate-in-the-equation"]
# Check the fix against a plain PyTorch loop
def plain_pinn(net, log_rate, measured):
    optimizer = torch.optim.Adam([*net.parameters(), log_rate], lr=0.01)
    for iteration in range(3):
        t = torch.tensor(measured.points, requires_grad=True)
        y = net(t)
        (slope,) = torch.autograd.grad(y.sum(), t, create_graph=True)
        residual = slope + log_rate.exp() * y
        optimizer.zero_grad()
        (residual.square().mean() + F.mse_loss(y, measured.values)).backward()
        optimizer.step()


versions = {"fixed": lessons.patched(find_rate, "{{rate-in-the-equation}}"), "plain": plain_pinn}
assert bt.compare(versions, setup=setup_decay, reference="plain")["fixed"].verdict == "same"

things = setup_decay()
detach = "-rate = torch.exp(log_rate)\n+rate = torch.exp(log_rate).detach()"
lessons.patched(find_rate, detach)(**things)
assert things["log_rate"].item() == 0

# %% [markdown]
# ## PyTorch Geometric
#
# **Detach the messages that you give to `update_state`, and call `memory.detach()` after each step.**
# `TGNMemory`, in the package `torch_geometric` (PyG), is the memory of a temporal graph network. It keeps
# two things between batches: a state for each vertex, and the latest messages. In this loop, the messages
# come from an encoder that also trains.


# %%
def train_links(memory, encoder, batches):
    optimizer = torch.optim.SGD([*memory.parameters(), *encoder.parameters()], lr=0.1)
    memory.reset_state()
    for source, destination, time, features in batches:
        message = encoder(features)
        states, _ = memory(torch.cat([source, destination]))
        left, right = states.chunk(2)
        loss = F.softplus(-(left * right * message).sum(1)).mean()
        memory.update_state(source, destination, time, message)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        memory.detach()


# %% tags=["folded", "shows-tgn-stores-messages"]
# Make a memory for four vertices and run the loop
from torch_geometric.nn.models import tgn


def setup_links():
    memory = tgn.TGNMemory(4, 3, 3, 2, tgn.IdentityMessage(3, 3, 2), tgn.LastAggregator())
    source, destination = torch.tensor([[0, 1], [2, 3]]).to(device)
    features = torch.randn(4, 2, 2).to(device)
    return dict(
        memory=memory.to(device),
        encoder=nn.Sequential(nn.Linear(2, 3), nn.Tanh()).to(device),
        batches=[(source, destination, source + 2 * n, features[n]) for n in range(4)],
    )


with bt.expect_error("second time", brief=True):
    train_links(**setup_links())

# %% tags=["folded"]
# Draw a stored message after one batch
memory, encoder, batches = setup_links().values()
with bt.watch():
    train_links(memory, encoder, batches[:1])
stored_message = memory.msg_s_store[0][-1]
bt.draw(stored_message)

# %% [markdown]
# `memory.detach()` detaches the states, but not the messages. A stored message still leads back into the
# encoder, and the next batch reads it. [Detach](../book/glossary.md#detach) it where you store it:
#
# ```diff detach-the-message
# -memory.update_state(source, destination, time, message)
# +memory.update_state(source, destination, time, message.detach())
# ```
#
# The encoder still learns from the loss of its own batch. It gets no gradient through the memory, so this
# is a truncated gradient. Keep `memory.detach()` too. Without it, this loop fails with another error:
# "modified by an inplace operation".

# %% tags=["check", "shows-tgn-detach-the-message"]
# Check the fix against a memory that is updated without a graph
values_only = """
-memory.update_state(source, destination, time, message)
+with torch.no_grad():
+    memory.update_state(source, destination, time, encoder(features))
 ...
-memory.detach()
"""
versions = {
    "fixed": lessons.patched(train_links, "{{detach-the-message}}"),
    "values only": lessons.patched(train_links, values_only),
}
versions["states attached"] = lessons.patched(versions["fixed"], "-memory.detach()")
lab = bt.compare(versions, setup=setup_links, reference="values only")
assert lab["fixed"].verdict == "same"
assert "modified by an inplace operation" in lab["states attached"].error.message

# %% [markdown]
# ## PEFT
#
# **Use `torch.no_grad()` together with `disable_adapter()`.** This loop trains a LoRA adapter, and keeps
# the model's outputs close to those of the original model. It computes the original outputs once, with the
# adapter switched off. It also calls `enable_input_require_grads()`, as many scripts do for gradient
# checkpointing.


# %%
def tune_adapter(model, tokens):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.enable_input_require_grads()
    with model.disable_adapter():
        original = model(tokens).logits
    for epoch in range(3):
        output = model(tokens, labels=tokens)
        loss = output.loss + F.mse_loss(output.logits, original)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %% tags=["folded", "shows-peft-frozen-model-records"]
# Add an adapter to a tiny Llama and run the loop
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM


def setup_adapter():
    config = LlamaConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,
        use_cache=False,
    )
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=2))
    return dict(model=model.to(device), tokens=torch.randint(20, (4, 6)).to(device))


with bt.expect_error("second time", brief=True):
    tune_adapter(**setup_adapter())

# %% tags=["folded"]
# Draw the original outputs after one backward
model, tokens = setup_adapter().values()
model.enable_input_require_grads()
with bt.watch(), model.disable_adapter():
    original = model(tokens).logits
original.sum().backward()
bt.draw(original)

# %% [markdown]
# The original model is frozen, but `original` has a graph. That is because
# `enable_input_require_grads()` makes the token embeddings require a gradient. Every epoch goes back
# through this one graph. `original` is only a target, so compute it without one:
#
# ```diff original-without-a-graph
# -with model.disable_adapter():
# +with torch.no_grad(), model.disable_adapter():
#      original = model(tokens).logits
# ```

# %% tags=["check", "shows-peft-targets-without-a-graph"]
# Check the fix against a loop whose embeddings require no gradient
versions = {
    "fixed": lessons.patched(tune_adapter, "{{original-without-a-graph}}"),
    "frozen": lessons.patched(tune_adapter, "-model.enable_input_require_grads()"),
}
assert bt.compare(versions, setup=setup_adapter, reference="frozen")["fixed"].verdict == "same"

# %% [markdown]
# ## Pruning with prune
#
# **If a pruned layer is never called, apply its mask yourself in each iteration.**
# `torch.nn.utils.prune` computes `weight` from `weight_orig` and `weight_mask` each time that the layer is
# called. But `nn.MultiheadAttention` does not call its `out_proj`. It only reads that layer's `weight`
# ([a report of this](https://github.com/pytorch/pytorch/issues/69353)).

# %%
from torch.nn.utils import prune


def train_pruned(attention, batches):
    layer = attention.out_proj
    prune.l1_unstructured(layer, "weight", amount=0.5)
    optimizer = torch.optim.SGD(attention.parameters(), lr=0.1)
    for x in batches:
        loss = F.mse_loss(attention(x, x, x)[0], x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %% tags=["folded", "shows-pruned-weight-is-made-once"]
# Train a pruned attention layer
def setup_attention():
    attention = nn.MultiheadAttention(4, 2).to(device)
    return dict(attention=attention, batches=torch.randn(3, 5, 2, 4).to(device))


with bt.expect_error("second time", brief=True):
    train_pruned(**setup_attention())

# %% tags=["folded"]
# Draw the pruned weight after one batch
attention, batches = setup_attention().values()
with bt.watch():
    train_pruned(attention, batches[:1])
bt.draw(attention.out_proj.weight, params=attention)

# %% [markdown]
# This product was computed once, when you pruned the layer, and the first backward freed its saved
# tensor. Compute it again before each forward pass:
#
# ```diff mask-in-the-loop
#  for x in batches:
# +    layer.weight = layer.weight_orig * layer.weight_mask
#      loss = F.mse_loss(attention(x, x, x)[0], x)
# ```
#
# Run that line before you evaluate the model, too. Otherwise `weight` is one step behind.


# %% tags=["check", "shows-prune-mask-in-the-loop"]
# Check the fix against a plain layer whose weight and gradient are masked by hand
def masked_by_hand(attention, batches):
    weight = attention.out_proj.weight
    mask = weight.abs() > weight.abs().median()
    with torch.no_grad():
        weight *= mask
    optimizer = torch.optim.SGD(attention.parameters(), lr=0.1)
    for x in batches:
        optimizer.zero_grad()
        F.mse_loss(attention(x, x, x)[0], x).backward()
        weight.grad *= mask
        optimizer.step()


gradients = []
for train in (masked_by_hand, lessons.patched(train_pruned, "{{mask-in-the-loop}}")):
    torch.manual_seed(0)
    attention, batches = setup_attention().values()
    train(attention, batches)
    named = attention.named_parameters()
    gradients.append({name.removesuffix("_orig"): each.grad for name, each in named})
assert_close(*gradients)
layer = attention.out_proj
assert not torch.equal(layer.weight, layer.weight_orig * layer.weight_mask)

# %% [markdown]
# ## weight_norm
#
# **Use `nn.utils.parametrizations.weight_norm` in place of `nn.utils.weight_norm`.** The older function
# computes `weight` again only when the layer is called. This loop keeps a vector for each class in an
# `nn.Embedding`. It reads all of them at once, and never calls the layer.


# %%
def train_classes(classes, batches):
    nn.utils.weight_norm(classes)
    optimizer = torch.optim.SGD(classes.parameters(), lr=0.1)
    for features, labels in batches:
        loss = F.cross_entropy(features @ classes.weight.T, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %% tags=["folded", "shows-old-weight-norm-is-made-once"]
# Train the vectors of three classes
def setup_classes():
    features, labels = torch.randn(3, 8, 4).to(device), torch.randint(3, (3, 8)).to(device)
    return dict(classes=nn.Embedding(3, 4).to(device), batches=list(zip(features, labels)))


warnings.filterwarnings("ignore", ".*weight_norm` is deprecated")
with bt.expect_error("second time", brief=True):
    train_classes(**setup_classes())

# %% tags=["folded"]
# Draw the normalized weight after one batch
classes, batches = setup_classes().values()
with bt.watch():
    train_classes(classes, batches[:1])
bt.draw(classes.weight, params=classes)

# %% [markdown]
# `weight` was computed once, from a length `weight_g` and a direction `weight_v`, and every iteration
# goes back through that one node. The newer function computes `weight` each time that you read it:
#
# ```diff newer-weight-norm
# -nn.utils.weight_norm(classes)
# +nn.utils.parametrizations.weight_norm(classes)
# ```

# %% tags=["check", "shows-newer-weight-norm"]
# Check the fix against the formula
classes, batches = setup_classes().values()
direction = classes.weight.detach().clone().requires_grad_()
length = direction.detach().norm(dim=1, keepdim=True).requires_grad_()
optimizer = torch.optim.SGD([length, direction], lr=0.1)
for features, labels in batches:
    optimizer.zero_grad()
    F.cross_entropy(features @ (length * F.normalize(direction)).T, labels).backward()
    optimizer.step()

lessons.patched(train_classes, "{{newer-weight-norm}}")(classes, batches)
assert_close([each.grad for each in classes.parameters()], [length.grad, direction.grad])

# %% [markdown]
# ## parametrize.cached
#
# **Put `parametrize.cached()` around one forward pass, and not around the loop.** A parametrization, such
# as `orthogonal`, `spectral_norm` or `weight_norm`, computes a weight each time that it is read. Inside
# `parametrize.cached()`, it computes the weight only once
# ([a discussion of this](https://github.com/pytorch/pytorch/issues/71062)).

# %%
from torch.nn.utils import parametrize


def train_cached(layer, batches):
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    with parametrize.cached():
        for x in batches:
            loss = F.mse_loss(layer(layer(x)), x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


# %% tags=["folded", "shows-cached-weight-is-made-once"]
# Train a layer that is used twice in each forward pass
def setup_cached():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4, bias=False))
    return dict(layer=layer.to(device), batches=torch.randn(3, 8, 4).to(device))


with bt.expect_error("second time", brief=True):
    train_cached(**setup_cached())

# %% tags=["folded"]
# Draw the cached weight after one backward
layer, batches = setup_cached().values()
with bt.watch(), parametrize.cached():
    layer(batches[0]).sum().backward()
    cached_weight = layer.weight
bt.draw(cached_weight, params=layer)

# %% [markdown]
# After a backward, the cache still gives you the same tensor, whose saved tensors have been freed. The
# cache is emptied at the end of the `with` block, so let that block end in every iteration:
#
# ```diff cache-one-forward-pass
# -with parametrize.cached():
# -    for x in batches:
# +for x in batches:
# +    with parametrize.cached():
#          loss = F.mse_loss(layer(layer(x)), x)
# -        optimizer.zero_grad()
# -        loss.backward()
# -        optimizer.step()
# +    optimizer.zero_grad()
# +    loss.backward()
# +    optimizer.step()
# ```

# %% tags=["check", "shows-cache-one-forward-pass"]
# Check the fix against a loop with no cache
no_cache = "-with parametrize.cached():\n+with contextlib.nullcontext():"
versions = {
    "fixed": lessons.patched(train_cached, "{{cache-one-forward-pass}}"),
    "no cache": lessons.patched(train_cached, no_cache),
}
assert bt.compare(versions, setup=setup_cached, reference="no cache")["fixed"].verdict == "same"

# %% [markdown]
# ## torch.distributions
#
# **Make the distribution again in each iteration.** An object from `torch.distributions` can compute new
# tensors from its arguments, and keep them. For example, `Categorical` normalizes its logits when you make
# it ([a report of this](https://github.com/pytorch/pytorch/issues/114417)).

# %%
from torch.distributions import Categorical


def fit_choices(logits, batches):
    optimizer = torch.optim.SGD([logits], lr=0.1)
    distribution = Categorical(logits=logits)
    for choices in batches:
        loss = -distribution.log_prob(choices).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %% tags=["folded", "shows-distribution-keeps-a-graph"]
# Fit the probabilities of three choices
def setup_choices():
    logits = torch.randn(3).to(device).requires_grad_()
    return dict(logits=logits, batches=torch.randint(3, (3, 8)).to(device))


with bt.expect_error("second time", brief=True):
    fit_choices(**setup_choices())

# %% tags=["folded"]
# Draw the distribution's logits after one backward
logits, batches = setup_choices().values()
with bt.watch():
    distribution = Categorical(logits=logits)
distribution.log_prob(batches[0]).mean().backward()
bt.draw(distribution.logits)

# %% [markdown]
# `distribution.logits` is not your `logits`. It was computed from them, once, and the first backward freed
# the saved tensors of that computation. Keep the parameter, and make a new distribution from it:
#
# ```diff distribution-in-the-loop
# -distribution = Categorical(logits=logits)
#  for choices in batches:
# +    distribution = Categorical(logits=logits)
#      loss = -distribution.log_prob(choices).mean()
# ```


# %% tags=["check", "shows-distribution-in-the-loop"]
# Check the fix against the cross entropy
def with_cross_entropy(logits, batches):
    optimizer = torch.optim.SGD([logits], lr=0.1)
    for choices in batches:
        optimizer.zero_grad()
        F.cross_entropy(logits.expand(len(choices), -1), choices).backward()
        optimizer.step()


versions = {
    "fixed": lessons.patched(fit_choices, "{{distribution-in-the-loop}}"),
    "plain": with_cross_entropy,
}
assert bt.compare(versions, setup=setup_choices, reference="plain")["fixed"].verdict == "same"

# %% [markdown]
# ## Key points
#
# - A library's object can keep a tensor with a graph: a state, a cache, a message or a weight.
# - If it is left over from an earlier batch, reset it or detach it.
# - If it comes from a parameter that should train, compute it again in each iteration.
# - If it is only a constant or a target, make it under `torch.no_grad()`.

# %% [markdown]
# ## Going further
#
# - If your library is not here, [find the tensor in your own code](12-diagnose-your-code.ipynb#ask-the-library).
# - [Graphs that hide](08-graphs-that-hide.ipynb) shows the same causes in plain PyTorch.
