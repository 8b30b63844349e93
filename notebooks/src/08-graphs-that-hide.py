# ---
# jupyter:
#   chapter:
#     description: Nine places where an old graph hides and PyTorch says "Trying to backward
#       through the graph a second time", from caches and moving averages to closures and
#       notebook cells.
#     minutes: 35
#     rule: If a tensor outlives its iteration, compute it again when it should train, and make
#       it under `torch.no_grad()` when it should not.
#     objectives:
#     - Find the carrier in a cache, a buffer, a total, a closure or a hook.
#     - Decide whether a carrier should be computed again or cut from its graph.
#     - Tell a log that holds saved tensors from one that holds only nodes.
#     misconceptions:
#     - A tensor computed from a parameter follows that parameter. It is computed once, and
#       keeps that value and that graph.
#     - Detaching is always the fix. If the carrier leads to something that should train,
#       detaching silently stops that training.
#     - Logging a loss always keeps its activations. Backward frees them; it is the loss that
#       never sees backward that keeps them.
# ---

# %% [markdown]
# # Graphs that hide
#
# The tensor that leads a new graph into an old one, the *carrier*, is often
# nowhere near the line that fails. This chapter is a field guide to its hiding
# places. Run the set-up below, then go to the section that looks like your code.

# %% [markdown] tags=["slide"]
# | Your code has | Section | The fix |
# |---|---|---|
# | A value made from a parameter before the loop | Derived once | Compute it in the loop |
# | A memoized result | Caches | Clear the cache after each step |
# | A buffer that each batch updates | Moving averages and queues | Detach what goes in |
# | A rollout used for several epochs | Targets and advantages | Make it under `no_grad` |
# | Backward on a total | Running losses | Reset the total |
# | No error, and memory that grows | Logging with the graph | Log `loss.item()` |
# | A closure or a hook | A stale forward pass | Use this iteration's forward |
# | A helper that also calls backward | One loss and two backward calls | Remove one call |
# | A cell that worked once | Running a cell again | Run the forward again too |

# %% [markdown] tags=["teacher"]
# Do not teach all nine. Take "Derived once" and "Targets and advantages", whose
# fixes are opposites, and give each of the other sections to a pair of students.

# %% tags=["setup"]
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# Most sections train this model on four batches.


# %%
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
        self.head = nn.Linear(8, 1)

    def forward(self, inputs):
        return self.head(self.encoder(inputs))


def setup(rows=16, count=4):
    model = Model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.randn(count, rows, 4).to(device)
    batches = [(inputs, inputs[:, :1].sin()) for inputs in data]
    return {"model": model, "optimizer": optimizer, "batches": batches}


def step(optimizer):
    optimizer.step()
    optimizer.zero_grad()


# %% [markdown]
# A loop that stops failing is not yet right. So each section has a *reference*,
# which gets the intended gradients in another way than the fix. `judge` runs
# `bt.compare`, and says in one line how each version's gradients compare with the
# reference's over all steps.


# %% tags=["hide-input"]
def outcome(result):
    if result.error:
        is_in_place = "modified by an inplace" in result.error.message
        return "in-place error" if is_in_place else result.error.message
    return f"{result.verdict} gradients"


def judge(versions, reference, setup=setup):
    everything = {**versions, "reference": reference}
    lab = bt.compare(everything, setup=setup, reference="reference")
    found = {name: outcome(lab[name]) for name in versions}
    for name, text in found.items():
        print(f"{name:24}{text}")
    return found


# %% [markdown]
# ## Derived once
#
# A scale must stay positive, so you train its logarithm and take `exp`. It reads
# like a definition, so you put it above the loop.


# %% tags=["shows-derived-once-fails"]
def setup_scale():
    log_scale = torch.zeros(1, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([log_scale], lr=0.1)
    return dict(log_scale=log_scale, optimizer=optimizer, batches=setup()["batches"])


def derived_once(log_scale, optimizer, batches, retain=False):
    scale = log_scale.exp()
    for inputs, targets in batches:
        loss = F.mse_loss(scale * inputs[:, :1], targets)
        loss.backward(retain_graph=retain)
        step(optimizer)


with bt.expect_error("second time"):
    derived_once(**setup_scale())

# %% tags=["slide"]
lessons.three_states(derived_once, setup=setup_scale)

# %% [markdown] tags=["teacher"]
# Ask how many times `exp` has run, and how many losses lead into its node. Then
# ask what `scale` holds after the first step.

# %% [markdown]
# `exp` ran once, so there is one node for it, and every loss leads into that node
# through `scale`. The first backward freed its saved tensor.

# %%
lessons.predict(
    "You pass `retain_graph=True`. What happens to `scale` as the loop runs?",
    {
        "It follows `log_scale`": "A tensor is a value, not a formula. Nothing runs `exp` again.",
        "It keeps its first value": "`log_scale` gets gradients and moves, "
        "and the loss never sees it move.",
        "The step causes an in-place error": "`exp` saves its result, not "
        "`log_scale`, and the step does not change that result.",
    },
    answer="It keeps its first value",
)

# %% [markdown]
# The fix is to derive the value in each iteration. The reference applies the chain
# rule by hand.


# %% tags=["shows-derived-once-fixes"]
def derived_each_time(log_scale, optimizer, batches):
    for inputs, targets in batches:
        scale = log_scale.exp()
        F.mse_loss(scale * inputs[:, :1], targets).backward()
        step(optimizer)


@torch.no_grad()
def chain_rule(log_scale, optimizer, batches):
    for inputs, targets in batches:
        outputs = log_scale.exp() * inputs[:, :1]
        log_scale.grad = (2 * (outputs - targets) * outputs).mean(0)
        step(optimizer)


versions = {
    "retain_graph": partial(derived_once, retain=True),
    "in the loop": derived_each_time,
}
assert judge(versions, chain_rule, setup_scale) == {
    "retain_graph": "wrong gradients",
    "in the loop": "same gradients",
}

# %% [markdown]
# Detaching is no better: with `scale.detach()`, nothing leads to `log_scale`.
#
# The same line hides well in `__init__`, which also runs once. So does a
# distribution that is built once, because its constructor may compute something.


# %% tags=["shows-derived-in-a-constructor"]
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(1, device=device))
        self.scale = self.log_scale.exp()  # belongs in forward


logits = torch.zeros(3, device=device, requires_grad=True)
choice = torch.distributions.Categorical(logits=logits)
suspects = {"Scaled().scale": Scaled().scale, "choice.logits": choice.logits}
for name, tensor in suspects.items():
    print(f"{name:18}{tensor.grad_fn.name()}")
    assert not tensor.is_leaf

# %% [markdown]
# That is the test for a suspect: a tensor that is made before the loop, and goes into every loss,
# should have no `grad_fn`. If it has one and its source is not meant to train, see
# [Backward only once](04-backward-only-once.ipynb). If it is too costly to compute again, see
# [One expensive encoding](06-expensive-encoder.ipynb).
#
# ## Caches
#
# A cache is "derived once" with a delay. This one keeps a table of positions for
# each sequence length, and the table's frequencies are trained. The loop fails at
# the first cache hit, which may be far into training.


# %% tags=["shows-cache-fails-at-first-hit"]
def setup_positions():
    frequencies = torch.rand(4).to(device).requires_grad_()
    optimizer = torch.optim.SGD([frequencies], lr=0.1)
    sequences = [torch.randn(length, 4).to(device) for length in (3, 5, 4, 3)]
    return dict(frequencies=frequencies, optimizer=optimizer, sequences=sequences)


def table(frequencies, length):
    return torch.outer(torch.arange(length, device=device), frequencies).sin()


def cached(frequencies, optimizer, sequences, retain=False, clear=False):
    positions = cache(partial(table, frequencies))
    for sequence in sequences:
        loss = F.mse_loss(positions(len(sequence)), sequence)
        loss.backward(retain_graph=retain)
        step(optimizer)
        if clear:
            positions.cache_clear()


things = setup_positions()
cached(**things | {"sequences": things["sequences"][:3]})  # no length repeats
with bt.expect_error("second time"):
    cached(**things)

# %% [markdown]
# A cached result depends on the parameters as well as on its key, so it is out of
# date after every step. Clear the cache there, or drop it. The reference has none.


# %% tags=["shows-cache-fixes"]
def uncached(frequencies, optimizer, sequences):
    for sequence in sequences:
        F.mse_loss(table(frequencies, len(sequence)), sequence).backward()
        step(optimizer)


versions = {
    "retain_graph": partial(cached, retain=True),
    "clear after each step": partial(cached, clear=True),
}
assert judge(versions, uncached, setup_positions) == {
    "retain_graph": "wrong gradients",
    "clear after each step": "same gradients",
}

# %% [markdown]
# Retaining trains on an old table, with no error. If you call backward several times
# for each step, clear the cache after each backward. A cache can last only if
# nothing behind it trains: then fill it under `torch.no_grad()`.
#
# ## Moving averages and queues
#
# This loop centers its features with a moving average. The average is meant as a
# statistic, but it is computed from `features`, so it has their graph.


# %% tags=["shows-moving-average-fails"]
def centered(model, optimizer, batches, retain=False, detach=False):
    center = torch.zeros(8, device=device)
    for inputs, targets in batches:
        features = model.encoder(inputs)
        loss = F.mse_loss(model.head(features - center), targets)
        loss.backward(retain_graph=retain)
        step(optimizer)
        mean = features.mean(0)
        center = 0.9 * center + 0.1 * (mean.detach() if detach else mean)


with bt.expect_error("second time"):
    centered(**setup())

# %% [markdown]
# Detach what goes into the average. The reference keeps its average in Python
# numbers, which cannot have a graph.


# %% tags=["shows-moving-average-fixes"]
def centered_by_numbers(model, optimizer, batches):
    numbers = [0.0] * 8
    for inputs, targets in batches:
        features = model.encoder(inputs)
        center = torch.tensor(numbers, device=device)
        F.mse_loss(model.head(features - center), targets).backward()
        step(optimizer)
        means = features.mean(0).tolist()
        numbers = [0.9 * old + 0.1 * new for old, new in zip(numbers, means)]


versions = {
    "retain_graph": partial(centered, retain=True),
    "detach the mean": partial(centered, detach=True),
}
assert judge(versions, centered_by_numbers) == {
    "retain_graph": "wrong gradients",
    "detach the mean": "same gradients",
}

# %% [markdown]
# Retaining sends each gradient back through every earlier batch.
#
# A queue of past features, as in contrastive learning, is the same bug written in
# place. One write gives the *whole* buffer a graph, and overwriting that row does
# not take it away. `register_buffer` is no protection either.

# %% tags=["shows-queue-keeps-its-graph"]
model, optimizer, batches = setup().values()
model.register_buffer("queue", torch.zeros(4, 8, device=device))
features = model.encoder(batches[0][0])

model.queue[0] = features[0]  # the bug
features.sum().backward()
model.queue[0] = features[0].detach()  # right, but too late

with bt.expect_error("second time"):
    model.queue[3].sum().backward()  # a row that was never written

# %% [markdown]
# Detach from the first write on, and build the model again after you fix the line.
#
# ## Targets and advantages
#
# In reinforcement learning you collect a rollout, work out advantages with the
# critic, and then train on the rollout for several epochs. The advantages are meant
# as fixed weights for the actor's loss. They carry the critic's graph.


# %% tags=["shows-advantages-fail"]
def setup_rollout():
    actor = nn.Linear(4, 2).to(device)
    critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.SGD([*actor.parameters(), *critic.parameters()], 0.1)
    rollout = torch.randn(16, 4), torch.randint(2, (16, 1)), torch.randn(16, 1)
    rollout = [tensor.to(device) for tensor in rollout]
    return dict(actor=actor, critic=critic, optimizer=optimizer, rollout=rollout)


def agent_loss(actor, critic, rollout, advantages):
    states, actions, returns = rollout
    chosen = actor(states).log_softmax(1).gather(1, actions)
    return F.mse_loss(critic(states), returns) - (advantages * chosen).mean()


def reused(actor, critic, optimizer, rollout, retain=False):
    states, _, returns = rollout
    advantages = returns - critic(states)
    for epoch in range(3):
        loss = agent_loss(actor, critic, rollout, advantages)
        loss.backward(retain_graph=retain)
        step(optimizer)


with bt.expect_error("second time"):
    reused(**setup_rollout())

# %%
lessons.predict(
    "This looks like “Derived once”. What if you move `advantages` into the loop?",
    {
        "It is fixed": "The error goes, but the actor's loss still has a path into the critic.",
        "The same error": "Each epoch now builds all of its own graph.",
        "It runs, with wrong gradients": "The actor's loss now trains the "
        "critic too, and the advantages drift from epoch to epoch.",
    },
    answer="It runs, with wrong gradients",
)


# %% tags=["shows-advantages-fixes", "slide"]
def recomputed(actor, critic, optimizer, rollout):
    states, _, returns = rollout
    for epoch in range(3):
        advantages = returns - critic(states)
        agent_loss(actor, critic, rollout, advantages).backward()
        step(optimizer)


def constant(actor, critic, optimizer, rollout):
    states, _, returns = rollout
    with torch.no_grad():
        advantages = returns - critic(states)
    for epoch in range(3):
        agent_loss(actor, critic, rollout, advantages).backward()
        step(optimizer)


def from_numbers(actor, critic, optimizer, rollout):
    states, _, returns = rollout
    numbers = (returns - critic(states)).tolist()
    for epoch in range(3):
        advantages = torch.tensor(numbers, device=device)
        agent_loss(actor, critic, rollout, advantages).backward()
        step(optimizer)


versions = {
    "as written": reused,
    "retain_graph": partial(reused, retain=True),
    "in the loop": recomputed,
    "no_grad": constant,
    "plain numbers": from_numbers,
}
lab = bt.compare(versions, setup=setup_rollout, reference="plain numbers")
assert outcome(lab["retain_graph"]) == "in-place error"
assert lab["in the loop"].gradients["critic.2.weight"] == "different"
assert lab["no_grad"].verdict == "same"
lab

# %% [markdown] tags=["teacher"]
# The graph has the same shape as in "Derived once", and the fix from there is wrong
# here. The graph cannot tell you which is right. Only the intent can.

# %% [markdown]
# Retaining fails here, because the step changes a weight that the critic's old graph
# saved. Make everything that you store with a rollout under `no_grad`: values, old log
# probabilities, bootstrapped targets and sampled actions.
#
# ## Running losses
#
# To take one step for every two batches, this loop adds up their losses. It never
# resets the total, so the second backward reaches the first two batches again. With no step between
# the calls, the flag would [count them twice, in silence](02-what-retain-graph-costs.ipynb).


# %% tags=["shows-running-total-fails"]
def accumulated(model, optimizer, batches, retain=False, reset=False):
    total = 0
    for number, (inputs, targets) in enumerate(batches, 1):
        total = total + F.mse_loss(model(inputs), targets) / 2
        if number % 2 == 0:
            total.backward(retain_graph=retain)
            step(optimizer)
            if reset:
                total = 0


with bt.expect_error("second time"):
    accumulated(**setup())

# %% [markdown]
# `zero_grad` resets the gradients, and knows nothing of your total. Reset it
# yourself. The reference joins each pair of batches into one.


# %% tags=["shows-running-total-fixes"]
def joined(model, optimizer, batches):
    for pair in zip(batches[::2], batches[1::2]):
        inputs, targets = map(torch.cat, zip(*pair))
        F.mse_loss(model(inputs), targets).backward()
        step(optimizer)


versions = {
    "retain_graph": partial(accumulated, retain=True),
    "reset the total": partial(accumulated, reset=True),
}
assert judge(versions, joined) == {
    "retain_graph": "in-place error",
    "reset the total": "same gradients",
}

# %% [markdown]
# You can also do without the total. Call backward on each halved loss and step
# after every second one: `.grad` does the adding, and only one batch's saved tensors
# are held at a time.
#
# ## Logging with the graph
#
# A loss that you keep only to print it causes no error, since no backward goes
# through it again. But it keeps its graph. This loop can log a training loss or a
# validation loss, as a tensor or as a number. The first batch stands in for a
# validation set.


# %%
def loss_on(model, inputs, targets):
    return (model(inputs) - targets).square().mean()


def logged(model, optimizer, batches, keep):
    history = []
    for inputs, targets in batches:
        loss = loss_on(model, inputs, targets)
        loss.backward()
        step(optimizer)
        history.append(keep(loss, loss_on(model, *batches[0])))
    return history


logs = {
    "loss": lambda loss, validation: loss,
    "validation": lambda loss, validation: validation,
    "validation.item()": lambda loss, validation: validation.item(),
}

# %%
lessons.predict(
    "Which log holds on to the model's activations?",
    {
        "`validation` alone": "No backward ever runs on it, so its saved tensors are never freed.",
        "`loss` alone": "Backward has already freed the tensors that this graph saved.",
        "Both tensors": "Both keep their nodes. Only one of them still has saved tensors.",
    },
    answer="`validation` alone",
)

# %% tags=["shows-logging-grows"]
versions = {name: partial(logged, keep=keep) for name, keep in logs.items()}
memory = lessons.explore_memory(versions, setup=partial(setup, rows=4096, count=8))
assert memory.shapes["validation"] == "grows"
assert memory.shapes["loss"] == memory.shapes["validation.item()"] == "flat"
memory

# %% [markdown]
# The chart counts tensor memory. A logged training loss also keeps its nodes, which
# are small and are not counted, but add up over a long run. The same goes for
# `total += loss`.
#
# Log `loss.item()`, or `loss.detach()` if you do not want to wait for the GPU, and
# validate under `torch.no_grad()`. The tempting `model.eval()` does not stop
# recording.

# %% tags=["shows-eval-still-records"]
model, optimizer, batches = setup().values()
history = logged(model.eval(), optimizer, batches, keep=logs["validation"])
history[-1].backward()  # it runs, so the saved tensors were still held
print("logged in eval mode:", history[0].grad_fn.name())
assert all(each.grad_fn for each in history)

# %% [markdown]
# ## A stale forward pass
#
# Sometimes the loss is new and the forward pass behind it is not. L-BFGS calls its
# closure several times in one step, and expects a new forward pass each time.


# %% tags=["shows-stale-closure-fails"]
def outside_closure(model, batches, retain=False):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    inputs, targets = batches[0]
    outputs = model(inputs)

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(outputs, targets)
        loss.backward(retain_graph=retain)
        return loss

    optimizer.step(closure)


model, _, batches = setup().values()
with bt.expect_error("second time"):
    outside_closure(model, batches)

# %% [markdown]
# Retaining does not help, since L-BFGS moves the weights between the calls.

# %% tags=["shows-stale-closure-retained"]
with bt.expect_error("modified by an inplace operation"):
    outside_closure(model, batches, retain=True)

# %% [markdown]
# Move the model's call into the closure. The reference gives L-BFGS gradients
# that are worked out by hand, and both must arrive at the same weights.


# %% tags=["shows-stale-closure-fixes"]
def inside_closure(model, batches):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    inputs, targets = batches[0]

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        return loss

    optimizer.step(closure)


def by_hand(model, batches):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    inputs, targets = batches[0]
    layer, head = model.encoder[0], model.head

    @torch.no_grad()
    def closure():
        features = layer(inputs).tanh()
        errors = head(features) - targets
        upper = 2 * errors / len(errors)
        lower = upper @ head.weight * (1 - features**2)
        head.weight.grad, head.bias.grad = upper.T @ features, upper.sum(0)
        layer.weight.grad, layer.bias.grad = lower.T @ inputs, lower.sum(0)
        return errors.square().mean()

    optimizer.step(closure)


def weights_after(function):
    torch.manual_seed(0)
    model, _, batches = setup().values()
    function(model, batches)
    return nn.utils.parameters_to_vector(model.parameters())


found, wanted = weights_after(inside_closure), weights_after(by_hand)
difference = ((found - wanted).norm() / wanted.norm()).item()
print(f"The trained weights differ by {difference:.0e}.")
assert difference < 1e-3

# %% [markdown]
# A forward hook can serve you an old pass too. This one appends the encoder's output
# to a list that nobody empties, so `captured[0]` is always the first iteration's. A
# hook that was removed, or that sits on another copy of the model, has the same
# effect: what it stored last stays there.


# %% tags=["shows-stale-hook-fails"]
def hooked(model, optimizer, batches, retain=False, pop=False):
    captured = []
    model.encoder.register_forward_hook(lambda _, __, out: captured.append(out))
    for inputs, targets in batches:
        loss = F.mse_loss(model(inputs), targets)
        features = captured.pop() if pop else captured[0]
        (loss + features.square().mean()).backward(retain_graph=retain)
        step(optimizer)


with bt.expect_error("second time"):
    hooked(**setup())

# %% [markdown]
# Take the tensor out as you read it. If the hook ever fails to fire, you then get
# an error about an empty list, and not an old tensor. The reference uses no hook.


# %% tags=["shows-stale-hook-fixes"]
def unhooked(model, optimizer, batches):
    for inputs, targets in batches:
        features = model.encoder(inputs)
        loss = F.mse_loss(model.head(features), targets)
        (loss + features.square().mean()).backward()
        step(optimizer)


versions = {
    "retain_graph": partial(hooked, retain=True),
    "pop the features": partial(hooked, pop=True),
}
assert judge(versions, unhooked) == {
    "retain_graph": "wrong gradients",
    "pop the features": "same gradients",
}

# %% [markdown]
# ## One loss and two backward calls
#
# Here there is no carrier: backward really is called twice on one loss, and one of
# the calls is out of sight. It may be in a helper, a callback or a
# [training library](10-inside-libraries.ipynb). The loop fails in its first iteration.


# %% tags=["shows-duplicate-backward-fails"]
def update(loss, optimizer):  # imagine this in another file
    loss.backward()
    step(optimizer)


def twice(model, optimizer, batches, retain=False):
    for inputs, targets in batches:
        loss = F.mse_loss(model(inputs), targets)
        loss.backward(retain_graph=retain)
        update(loss, optimizer)


with bt.expect_error("second time"):
    twice(**setup())

# %% [markdown]
# Remove one call. The reference takes its gradients from `torch.autograd.grad`.


# %% tags=["shows-duplicate-backward-fixes"]
def once(model, optimizer, batches):
    for inputs, targets in batches:
        update(F.mse_loss(model(inputs), targets), optimizer)


def assigned(model, optimizer, batches):
    weights = list(model.parameters())
    for inputs, targets in batches:
        loss = F.mse_loss(model(inputs), targets)
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights)):
            weight.grad = gradient
        step(optimizer)


versions = {"retain_graph": partial(twice, retain=True), "one call": once}
assert judge(versions, assigned) == {
    "retain_graph": "wrong gradients",
    "one call": "same gradients",
}

# %% [markdown]
# With the flag, both calls add to `.grad`, so each step uses twice the gradient.
#
# `torch.autograd.grad` frees saved tensors just as `backward` does, so it counts as a
# call. If you use it only to log a gradient's norm, read `.grad` after backward
# instead. If you need both, see [When twice is right](09-when-twice-is-right.ipynb).
#
# ## Running a cell again
#
# In a notebook, you are the loop. The forward pass is in one cell:

# %%
model, optimizer, batches = setup().values()
inputs, targets = batches[0]
loss = F.mse_loss(model(inputs), targets)

# %% [markdown]
# Backward is in the next, and it works.

# %%
loss.backward()
first = model.head.weight.grad.clone()

# %% [markdown]
# You run that cell again, and it fails. You add the flag, as the message advises,
# and it still fails. The flag tells a backward not to free saved tensors. It cannot
# bring back those that the first run freed.

# %% tags=["shows-cell-again-fails-even-retained"]
with bt.expect_error("second time"):
    loss.backward(retain_graph=True)

# %% [markdown]
# With the flag there from the start, each run of the cell would add the same
# gradient to `.grad` once more. Keep `zero_grad`, the forward pass and backward in one
# cell instead, and every run gives what the first did.

# %% tags=["shows-cell-again-fixes"]
loss = F.mse_loss(model(inputs), targets)
optimizer.zero_grad()
for run in (1, 2):
    loss.backward(retain_graph=True)
    ratio = (model.head.weight.grad.norm() / first.norm()).item()
    print(f"retain_graph, run {run}: {ratio:.1f} times the first gradient")
    assert abs(ratio - run) < 1e-3

for run in (1, 2):
    optimizer.zero_grad()
    F.mse_loss(model(inputs), targets).backward()
    ratio = (model.head.weight.grad.norm() / first.norm()).item()
    print(f"one cell,     run {run}: {ratio:.1f} times the first gradient")
    assert (model.head.weight.grad - first).norm() < 1e-3 * first.norm()

# %% [markdown]
# A carrier outlives your fix, too: a queue or a cache that the broken code filled
# still has its graph. If a repaired cell keeps failing, restart the kernel and run
# from the top. If you cannot find the carrier, go on to
# [Diagnose your code](12-diagnose-your-code.ipynb).

# %% [markdown] tags=["slide"]
# ## Key points
#
# - Look for a tensor that has a `grad_fn` and outlives its iteration.
# - If this loss should train what made it, compute it again in each iteration.
# - If it is a statistic or a target, detach it or make it under `no_grad`.
# - With no such tensor, look for a second backward call on the same loss.
# - `retain_graph=True` repaired none of these loops. It gave an error, or wrong gradients and no
#   error.

# %% [markdown] tags=["teacher"]
# Have students sort the sections into "compute again", "cut" and "neither". Then ask
# which outcome of the flag is worse: the in-place error or the silent one.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Two carriers, two fixes
# This classifier compares features with trained `prototypes`, scaled to length one.
# It centers the features with a moving average, which is only a statistic. Repair the
# loop so that both the encoder and the prototypes get the right gradients.


# %% tags=["starter"]
def train(encoder, prototypes, optimizer, batches):
    directions = F.normalize(prototypes, dim=1)
    center = torch.zeros(8, device=device)
    for inputs, labels in batches:
        features = encoder(inputs)
        loss = F.cross_entropy((features - center) @ directions.T, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        center = 0.9 * center + 0.1 * features.mean(0)


lessons.check("08-two-carriers", train)

# %% [markdown] tags=["hint"]
# Two tensors outlive an iteration. For each, ask whether a gradient should flow
# through it.


# %% tags=["solution"]
def train(encoder, prototypes, optimizer, batches):
    center = torch.zeros(8, device=device)
    for inputs, labels in batches:
        directions = F.normalize(prototypes, dim=1)
        features = encoder(inputs)
        loss = F.cross_entropy((features - center) @ directions.T, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        center = 0.9 * center + 0.1 * features.detach().mean(0)


lessons.check("08-two-carriers", train)

# %% [markdown] tags=["solution"]
# `directions` is the only path to the prototypes, so it is computed again. `center`
# should pass no gradient, so what goes into it is detached.

# %% [markdown] tags=["exercise"]
# ### Which lines fail?
# `weight` is a trained vector of four numbers. Each of these is run once, before a loop:
#
# ```python
# a = weight.exp()
# b = weight + 1
# c = weight.detach().exp()
# d = weight * weight
# e = weight.view(2, 2)
# ```
#
# Five loops each use one of them as `value`, and run
# `(value.sum() * weight.sum()).backward()` twice, with no optimizer. Which loops raise
# the second-backward error? Answer with a set of letters, such as `{"c", "e"}`.

# %% tags=["starter"]
answer = None

lessons.check("08-which-lines-fail", answer)

# %% [markdown] tags=["hint"]
# Backward frees saved tensors, not nodes. Which derivatives need a tensor?

# %% tags=["solution"]
answer = {"a", "d"}

lessons.check("08-which-lines-fail", answer)

# %% [markdown] tags=["solution"]
# `exp` saves its result, and a product saves its factors. An addition and a view save
# no tensor, so backward can pass through them again. That makes `b` the dangerous one:
# it raises no error, and it would keep its first value while `weight` trained.
