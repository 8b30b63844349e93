# ---
# jupyter:
#   chapter:
#     description: Nine places where an old graph hides and PyTorch says "Trying to backward
#       through the graph a second time", from caches and moving averages to closures and
#       notebook cells.
#     minutes: 35
#     rule: Find the tensor that is made before one backward and used after it. If the loss should
#       train what made it, compute it again. If not, use `detach()` or `torch.no_grad()`.
#     objectives:
#     - Find a tensor with an old graph in a cache, a buffer, a total, a closure or a hook.
#     - Decide whether to compute that tensor again or to detach it.
#     - Log a loss without keeping its graph in memory.
#     misconceptions:
#     - belief: A tensor that is computed from a parameter changes when the parameter changes.
#       truth: It keeps its first value and its first graph.
#     - belief: Detaching is always the fix.
#       truth: It can stop a parameter from learning, with no error.
#     - belief: Logging a loss always keeps its saved tensors.
#       truth: Backward frees them, so only a loss with no backward, such as a validation loss,
#         keeps them.
# ---

# %% [markdown]
# # Graphs that hide
#
# The line that causes "Trying to backward through the graph a second time" is often far from the
# line that fails. Choose the section that matches your code. You can read each section on its own.
#
# - [Derived once](#derived-once): you compute a value from a parameter before the loop.
# - [Caches](#caches): you store a result and use it again later.
# - [Moving averages and queues](#moving-averages-and-queues): each batch updates a buffer.
# - [Targets and advantages](#targets-and-advantages): you reuse data in reinforcement learning.
# - [Running losses](#running-losses): you add losses up and call backward on the total.
# - [Logging with the graph](#logging-with-the-graph): there is no error, but memory grows.
# - [A stale forward pass](#a-stale-forward-pass): you use an L-BFGS closure or a forward hook.
# - [One loss and two backward calls](#one-loss-and-two-backward-calls): the first iteration fails.
# - [Running a cell again](#running-a-cell-again): a notebook cell works only once.

# %% [markdown]
# If you are in a notebook, run the setup cells at the top before you go to your section.

# %% tags=["setup"]
import functools

import torch
import torch.nn.functional as F
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()


# %% tags=["folded"]
# The small model and the data that most sections use
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
        self.head = nn.Linear(8, 1)

    def forward(self, inputs):
        return self.head(self.encoder(inputs))


def setup(rows=16, count=4):
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.randn(count, rows, 4).to(device)
    batches = [(inputs, inputs[:, :1].sin()) for inputs in data]
    return dict(model=model, optimizer=optimizer, batches=batches)


# %% tags=["check"]
# The tools that the checks use
def judge(function, reference, setup=setup):
    versions = {"tried": function, "reference": reference}
    return bt.compare(versions, setup=setup, reference="reference")["tried"]


def retaining(function, name="loss"):
    return lessons.patched(function, f"-{name}.backward()\n+{name}.backward(retain_graph=True)")


def step(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except RuntimeError as error:
        return str(error)
    return ""


# %% [markdown]
# ## Derived once
#
# **You compute a value from a parameter above the loop, and every loss uses that value.** It may
# be a normalized weight, a masked weight or a softmax. Here it is a scale that must stay positive,
# so you train its logarithm and take `exp`.


# %%
def train_scale(log_scale, bias, optimizer, batches):
    scale = log_scale.exp()
    for inputs, targets in batches:
        loss = F.mse_loss(scale * inputs + bias, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
lessons.predict(
    "This loop fails in its second iteration. What happens if you add `.detach()` after `exp()`?",
    {
        "The loop is fixed": "The error goes away, but no gradient reaches `log_scale` any more.",
        "It fails with another error": "The loss still depends on `bias`, so backward runs.",
        "It runs, but the scale never changes": "`detach()` cuts the only path from the loss "
        "to `log_scale`.",
    },
    answer="It runs, but the scale never changes",
)


# %% tags=["folded", "shows-derived-once-fails"]
# Make data whose true scale is 3, and run the loop
def setup_scale(count=4):
    log_scale = torch.zeros(1, device=device, requires_grad=True)
    bias = torch.zeros(1, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([log_scale, bias], lr=0.03)
    inputs = torch.linspace(-1.5, 1.5, 16).to(device)
    batches = [(inputs, 3 * inputs + 2)] * count
    return dict(log_scale=log_scale, bias=bias, optimizer=optimizer, batches=batches)


with bt.expect_error("second time"):
    train_scale(**setup_scale())

# %% [markdown]
# `exp` runs once, so the [graph](../book/glossary.md#graph) has only one
# [node](../book/glossary.md#node) for it. That node keeps a
# [saved tensor](../book/glossary.md#saved-tensor), a value that it needs to compute its gradient.
# The first backward frees that tensor, and the second backward needs it again.
#
# **The fix is to compute the value inside the loop.** Then each iteration has its own node.
#
# ```diff derive-in-the-loop
# -scale = log_scale.exp()
#  for inputs, targets in batches:
# +    scale = log_scale.exp()
#      loss = F.mse_loss(scale * inputs + bias, targets)
# ```
#
# If you [detach](../book/glossary.md#detach) `scale` or pass `retain_graph=True` instead, the error
# goes away, but `scale` keeps its first value forever.

# %% tags=["folded"]
# Train with the fix and with `detach()`, and plot both
in_the_loop = lessons.patched(train_scale, "{{derive-in-the-loop}}")
detached = lessons.patched(
    train_scale, "-scale = log_scale.exp()\n+scale = log_scale.exp().detach()"
)


def scales_and_losses(loop):
    report = " optimizer.step()\n+yield scale.item(), loss.item()"
    return list(zip(*lessons.patched(loop, report)(**setup_scale(count=60))))


curves = {
    "computed in the loop": scales_and_losses(in_the_loop),
    "detached": scales_and_losses(detached),
}
with lessons.plot(
    "Computed in the loop, the scale reaches 3 and the loss reaches 0. "
    "Detached, the scale stays at 1 and the loss stops half way.",
    panels=2,
) as (left, right):
    for label, (scales, losses) in curves.items():
        left.plot(scales, label=label)
        right.plot(losses, label=label)
    left.set(title="The scale (it should reach 3)", xlabel="step", ylabel="scale", ylim=(0, 3.3))
    right.set(title="The loss", xlabel="step", ylabel="loss")
    left.legend(loc="center right")
    right.legend()

# %% [markdown]
# With the fix, the scale reaches its true value. The detached scale never moves. That is easy to
# miss, because `bias` still learns and so the loss still falls.
#
# If the value comes from a model that you do not want to train, see
# [the chapter on precomputed features](04-backward-only-once.ipynb#the-short-answer). If it is too
# slow to compute again, see [the chapter on an expensive encoder](06-expensive-encoder.ipynb#the-short-answer).
#
# The next figure shows why `train_scale` fails without the fix. The first backward frees the saved
# tensor of the `Exp` node, and the second loss leads to that same node.

# %% tags=["folded"]
# Draw the graph of the broken loop
lessons.three_states(train_scale, setup=setup_scale)


# %% tags=["check", "shows-derived-once-fixes"]
# Check the fix and both tempting fixes against the chain rule
@torch.no_grad()
def chain_rule(log_scale, bias, optimizer, batches):
    for inputs, targets in batches:
        scaled = log_scale.exp() * inputs
        errors = 2 * (scaled + bias - targets)
        log_scale.grad = (errors * scaled).mean(0, keepdim=True)
        bias.grad = errors.mean(0, keepdim=True)
        step(optimizer)


assert error_of(train_scale, **setup_scale(count=1)) == ""
assert "second time" in error_of(train_scale, **setup_scale(count=2))
assert judge(in_the_loop, chain_rule, setup_scale).verdict == "same"
assert judge(retaining(train_scale), chain_rule, setup_scale).verdict == "wrong"
assert judge(detached, chain_rule, setup_scale).gradients["log_scale"] == "missing"
assert set(scales_and_losses(retaining(train_scale))[0]) == set(curves["detached"][0]) == {1.0}
assert abs(curves["computed in the loop"][0][-1] - 3) < 0.05
assert 0.3 < curves["detached"][1][-1] / curves["detached"][1][0] < 0.7

# %% [markdown]
# ### A value that is computed in the constructor
#
# `__init__` also runs only once, so this module has the same bug.


# %%
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(1, device=device))
        self.scale = self.log_scale.exp()

    def forward(self, inputs):
        return self.scale * inputs


# %% tags=["folded"]
# Run the module for two iterations
module = Scaled()
with bt.expect_error("second time", brief=True):
    for iteration in range(2):
        loss = module(torch.ones(2, device=device)).sum()
        loss.backward()

# %% [markdown]
# **The fix is to keep the parameter in `__init__`, and to move the calculation to `forward`.**
#
# ```diff derive-in-forward
#      self.log_scale = nn.Parameter(torch.zeros(1, device=device))
# -    self.scale = self.log_scale.exp()
#
#  def forward(self, inputs):
# -    return self.scale * inputs
# +    return self.log_scale.exp() * inputs
# ```
#
# If you detach `self.scale` instead, `log_scale` gets no gradient and never learns.
#
# A distribution can hide the same calculation. `Categorical(logits=logits)` normalizes the logits
# in its constructor, so make the distribution inside the loop too.

# %% tags=["check", "shows-derived-in-a-constructor"]
# Check the module and the distribution against their derivatives
inputs = torch.ones(2, device=device)
module = lessons.patched(Scaled, "{{derive-in-forward}}")()
optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
for _ in range(3):
    module(inputs).sum().backward()
    assert (module.log_scale.grad - 2 * module.log_scale.exp()).abs() < 1e-4
    step(optimizer)

module = lessons.patched(
    Scaled, "-self.scale = self.log_scale.exp()\n+self.scale = self.log_scale.exp().detach()"
)()
module(inputs.requires_grad_()).sum().backward()
assert module.log_scale.grad is None

logits = torch.tensor([0.5, -1.0, 2.0], device=device, requires_grad=True)
action = torch.tensor(0, device=device)
for _ in range(2):
    logits.grad = None
    choice = torch.distributions.Categorical(logits=logits)
    choice.log_prob(action).backward()
    assert (logits.grad - (torch.eye(3, device=device)[0] - logits.softmax(0))).norm() < 1e-4
assert "second time" in error_of(choice.log_prob(action).backward)

# %% [markdown]
# ## Caches
#
# **You store a result in a dictionary or with `functools.cache`, and that result depends on a
# trained parameter.** The loop runs until it uses a stored result again, which may be long after
# the start. This one stores a table of positions for each sequence length, and it trains the
# table's `frequencies`.


# %%
def train_positions(frequencies, optimizer, sequences):
    @functools.cache
    def table(length):
        positions = torch.arange(length, device=device)
        return torch.outer(positions, frequencies).sin()

    for sequence in sequences:
        loss = F.mse_loss(table(len(sequence)), sequence)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %% tags=["folded"]
# Run the loop on sequences of length 3, 5, 4 and 3
def setup_positions(lengths=(3, 5, 4, 3)):
    torch.manual_seed(0)
    frequencies = torch.rand(4).to(device).requires_grad_()
    optimizer = torch.optim.SGD([frequencies], lr=0.1)
    sequences = [torch.randn(length, 4).to(device) for length in lengths]
    return dict(frequencies=frequencies, optimizer=optimizer, sequences=sequences)


with bt.expect_error("second time", brief=True):
    train_positions(**setup_positions())

# %% tags=["check", "shows-cache-fails-at-first-hit"]
# Check that the loop runs until a length repeats
assert error_of(train_positions, **setup_positions((3, 5, 4))) == ""
assert "second time" in error_of(train_positions, **setup_positions((3, 5, 4, 3)))

# %% [markdown]
# The fourth sequence has the same length as the first, so it gets the first table, together with
# that table's [graph](../book/glossary.md#graph). Backward has already been through that graph.
#
# **The fix is to empty the cache at the start of each iteration**, or to remove the cache.
#
# ```diff clear-the-cache
#  for sequence in sequences:
# +    table.cache_clear()
#      loss = F.mse_loss(table(len(sequence)), sequence)
# ```
#
# With `retain_graph=True` instead, there is no error, but you train on a table that was computed
# from old frequencies, so the gradients are wrong. Do not [detach](../book/glossary.md#detach) the
# table either, because then no gradient reaches `frequencies`.


# %% tags=["check", "shows-cache-fixes"]
# Check both fixes and `retain_graph=True` against the chain rule
@torch.no_grad()
def frequencies_by_hand(frequencies, optimizer, sequences):
    for sequence in sequences:
        positions = torch.arange(len(sequence), device=device)[:, None]
        angles = positions * frequencies
        slopes = 2 * (angles.sin() - sequence) * angles.cos() * positions
        frequencies.grad = slopes.sum(0) / sequence.numel()
        step(optimizer)


for diff in ("{{clear-the-cache}}", "-@functools.cache\n def table(length):"):
    fixed = lessons.patched(train_positions, diff)
    assert judge(fixed, frequencies_by_hand, setup_positions).verdict == "same"
assert judge(retaining(train_positions), frequencies_by_hand, setup_positions).verdict == "wrong"
line = "return torch.outer(positions, frequencies).sin()"
detaches = lessons.patched(train_positions, f"-{line}\n+{line}.detach()")
assert "does not require grad" in error_of(detaches, **setup_positions())

# %% [markdown]
# ## Moving averages and queues
#
# **Each batch updates a statistic, such as a running mean or a class center, and a later loss uses
# it.** This loop keeps an exponential moving average (EMA) of its features, and subtracts it from
# the features of the next batch.


# %%
def train_centered(model, optimizer, batches):
    center = torch.zeros(8, device=device)
    for inputs, targets in batches:
        features = model.encoder(inputs)
        loss = F.mse_loss(model.head(features - center), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        center = 0.9 * center + 0.1 * features.mean(0)


# %% tags=["folded", "shows-moving-average-fails"]
# Run the loop
with bt.expect_error("second time", brief=True):
    train_centered(**setup())

# %% [markdown]
# You want only the numbers in `center`. But it is computed from `features`, so it also brings the
# [graph](../book/glossary.md#graph) of the previous batch into the new loss.
#
# **The fix is to [detach](../book/glossary.md#detach) what goes into the average.** The encoder
# still learns, because the loss uses the `features` that are not detached.
#
# ```diff detach-the-average
#  optimizer.step()
# -center = 0.9 * center + 0.1 * features.mean(0)
# +center = 0.9 * center + 0.1 * features.detach().mean(0)
# ```
#
# With `retain_graph=True` instead, this loop runs, but each backward goes through all the earlier
# batches too, so the gradients are wrong.


# %% tags=["check", "shows-moving-average-fixes"]
# Check the fix and `retain_graph=True` against an average in Python numbers
def centered_by_numbers(model, optimizer, batches):
    numbers = [0.0] * 8
    for inputs, targets in batches:
        features = model.encoder(inputs)
        center = torch.tensor(numbers, device=device)
        F.mse_loss(model.head(features - center), targets).backward()
        step(optimizer)
        means = features.mean(0).tolist()
        numbers = [0.9 * old + 0.1 * new for old, new in zip(numbers, means)]


fixed = lessons.patched(train_centered, "{{detach-the-average}}")
assert judge(fixed, centered_by_numbers).verdict == "same"
assert judge(retaining(train_centered), centered_by_numbers).verdict == "wrong"

# %% [markdown]
# ### A queue or a memory bank
#
# Contrastive learning often compares new features with a queue of old ones. Here `model.queue` was
# made with `register_buffer`, but a buffer can get a graph like any other tensor.


# %%
def train_with_queue(model, optimizer, batches):
    for row, (inputs, targets) in enumerate(batches):
        features = model.encoder(inputs)
        loss = F.mse_loss(model.head(features), targets)
        loss = loss + (features @ model.queue.T).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        model.queue[row] = features[0]


# %% tags=["folded"]
# Give the model an empty queue, and run the loop
def setup_queue():
    things = setup()
    things["model"].register_buffer("queue", torch.zeros(4, 8, device=device))
    return things


with bt.expect_error("second time", brief=True):
    train_with_queue(**setup_queue())

# %% [markdown]
# **The fix is to detach what goes into the queue.**
#
# ```diff detach-the-queue
# -model.queue[row] = features[0]
# +model.queue[row] = features[0].detach()
# ```
#
# If the broken loop has already run, make the model again.
# One write without `detach()` gives the *whole* queue a graph, and the
# graph stays even if you overwrite that row.
#
# With `retain_graph=True` instead, this loop runs, but each backward also goes through the old
# batches in the queue, so the gradients are wrong.


# %% tags=["check", "shows-queue-keeps-its-graph"]
# Check the fix against a queue of Python numbers, and that the old queue stays broken
def queue_of_numbers(model, optimizer, batches):
    numbers = [[0.0] * 8] * 4
    for row, (inputs, targets) in enumerate(batches):
        features = model.encoder(inputs)
        similarity = features @ torch.tensor(numbers, device=device).T
        (F.mse_loss(model.head(features), targets) + similarity.square().mean()).backward()
        step(optimizer)
        numbers[row] = features[0].tolist()


fixed = lessons.patched(train_with_queue, "{{detach-the-queue}}")
assert judge(fixed, queue_of_numbers, setup_queue).verdict == "same"
assert judge(retaining(train_with_queue), queue_of_numbers, setup_queue).verdict == "wrong"

things = setup_queue()
train_with_queue(**things | {"batches": things["batches"][:1]})
things["model"].queue[0] = torch.ones(8, device=device)
assert "second time" in error_of(things["model"].queue[3].sum().backward)
assert "second time" in error_of(fixed, **things)

# %% [markdown]
# ## Targets and advantages
#
# **In reinforcement learning, as in PPO, you collect some experience and then train on it for
# several epochs.** The *actor* is the model that chooses actions. The *critic* predicts the *return* of
# each state, which is the total reward that follows it. An *advantage* is the real return minus that
# prediction, and it tells the actor how good its action was.


# %%
def train_agent(actor, critic, optimizer, states, actions, returns, epochs):
    advantages = returns - critic(states)
    for epoch in range(epochs):
        log_probs = actor(states).log_softmax(1).gather(1, actions)
        actor_loss = -(advantages * log_probs).mean()
        critic_loss = F.mse_loss(critic(states), returns)
        loss = actor_loss + critic_loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
lessons.predict(
    "This loop fails in its second epoch. What happens if you compute `advantages` inside the loop?",
    {
        "It runs, and it is right": "The error goes away, but the actor's loss still sends a gradient "
        "into the critic.",
        "It fails with the same error": "Each epoch now has a graph of its own, so nothing fails.",
        "It runs, with wrong gradients": "The actor's loss trains the critic too, and the "
        "advantages change from epoch to epoch.",
    },
    answer="It runs, with wrong gradients",
)


# %% tags=["folded", "shows-advantages-fail"]
# Make an actor, a critic and some experience, and run the loop
def setup_agent(epochs=3):
    torch.manual_seed(0)
    actor = nn.Linear(4, 4).to(device)
    critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.SGD([*actor.parameters(), *critic.parameters()], lr=0.05)
    states, actions = torch.randn(64, 4).to(device), torch.randint(4, (64, 1)).to(device)
    experience = dict(states=states, actions=actions, returns=1 + 0.3 * states[:, :1])
    return dict(actor=actor, critic=critic, optimizer=optimizer, epochs=epochs, **experience)


with bt.expect_error("second time", brief=True):
    train_agent(**setup_agent())

# %% [markdown]
# The advantages should be fixed numbers. But they come from the critic, so they bring the critic's
# old [graph](../book/glossary.md#graph) into every epoch.
#
# **The fix is to compute them under `torch.no_grad()`**, which records no graph. Do the same for
# other targets that you store, such as the old log probabilities in PPO.
#
# ```diff advantages-without-a-graph
# -advantages = returns - critic(states)
# +with torch.no_grad():
# +    advantages = returns - critic(states)
#  for epoch in range(epochs):
# ```
#
# The critic still learns, because `critic_loss` calls the critic again in each epoch. Do not compute
# the critic's loss from `advantages`. They now have no graph, so the critic would stop learning.
#
# With `retain_graph=True` instead, you get
# [the in-place error](02-what-retain-graph-costs.ipynb#the-in-place-error). If you compute `advantages`
# inside the loop, with a graph, there is no error, but the critic learns the wrong values.

# %% tags=["folded"]
# Train with the fix and with the line moved into the loop, and plot both
without_graph = lessons.patched(train_agent, "{{advantages-without-a-graph}}")
moved_in = lessons.patched(
    train_agent,
    "-advantages = returns - critic(states)\n"
    " for epoch in range(epochs):\n"
    "+    advantages = returns - critic(states)",
)


def critic_errors(loop):
    report = "+yield (critic(states) - returns).mean().item()\n optimizer.step()"
    return list(lessons.patched(loop, report)(**setup_agent(epochs=30)))


misses = {"under no_grad": critic_errors(without_graph), "in the loop": critic_errors(moved_in)}
with lessons.plot(
    "With advantages under no_grad, the critic's mean error goes to zero. "
    "With advantages in the loop, the critic predicts too much."
) as axes:
    for label, values in misses.items():
        axes.plot(values, label=f"advantages {label}")
    axes.set(title="The critic's error (it should reach 0)", xlabel="epoch")
    axes.set(ylabel="mean of prediction − return")
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower right")

# %% [markdown]
# With the fix, the critic's mean error goes to zero. With `advantages` in the loop, the actor's loss
# also trains the critic, and it pushes the predictions too high.


# %% tags=["check", "shows-advantages-fixes"]
# Check the fix and the tempting fixes against advantages in Python numbers
def from_numbers(actor, critic, optimizer, states, actions, returns, epochs):
    numbers = (returns - critic(states)).flatten().tolist()
    for epoch in range(epochs):
        surprises = F.cross_entropy(actor(states), actions.flatten(), reduction="none")
        (torch.tensor(numbers, device=device) * surprises).mean().backward()
        F.mse_loss(critic(states), returns).backward()
        step(optimizer)


squared = lessons.patched(
    without_graph,
    "-critic_loss = F.mse_loss(critic(states), returns)\n+critic_loss = advantages.square().mean()",
)
assert judge(without_graph, from_numbers, setup_agent).verdict == "same"
assert judge(moved_in, from_numbers, setup_agent).gradients["critic.2.weight"] == "different"
assert judge(squared, from_numbers, setup_agent).gradients["critic.2.weight"] == "missing"
assert "modified by an inplace operation" in error_of(retaining(train_agent), **setup_agent())
assert abs(misses["under no_grad"][-1]) < 0.1
assert misses["in the loop"][-1] > 0.4

# %% [markdown]
# ## Running losses
#
# **You add losses up, call backward on the total, and then go on adding to the same total.** This
# loop wants one optimizer step for every two batches, which is called gradient accumulation.


# %%
def train_on_totals(model, optimizer, batches):
    total = 0
    for number, (inputs, targets) in enumerate(batches, start=1):
        total = total + F.mse_loss(model(inputs), targets) / 2
        if number % 2 == 0:
            total.backward()
            optimizer.step()
            optimizer.zero_grad()


# %% tags=["folded", "shows-running-total-fails"]
# Run the loop
with bt.expect_error("second time", brief=True):
    train_on_totals(**setup())

# %% [markdown]
# `zero_grad()` resets the gradients, but it does not reset `total`. At the second backward, `total`
# still contains the first two losses, and backward has already been through their
# [graphs](../book/glossary.md#graph).
#
# **The fix is to start the total again from zero after each backward.**
#
# ```diff reset-the-total
#  total.backward()
# +total = 0
#  optimizer.step()
# ```
#
# With `retain_graph=True` instead, you get
# [the in-place error](02-what-retain-graph-costs.ipynb#the-in-place-error), because the step has
# changed weights that the old losses need.
#
# You can also remove the total, because each backward adds to `.grad` anyway. This gives the same
# gradients, and it needs less memory.
#
# ```diff backward-on-each-loss
# -total = 0
#  for number, (inputs, targets) in enumerate(batches, start=1):
# -    total = total + F.mse_loss(model(inputs), targets) / 2
# +    loss = F.mse_loss(model(inputs), targets) / 2
# +    loss.backward()
#      if number % 2 == 0:
# -        total.backward()
#          optimizer.step()
# ```


# %% tags=["check", "shows-running-total-fixes"]
# Check both fixes against batches that are joined in pairs
def joined(model, optimizer, batches):
    for pair in zip(batches[::2], batches[1::2]):
        inputs, targets = map(torch.cat, zip(*pair))
        F.mse_loss(model(inputs), targets).backward()
        step(optimizer)


reset, no_total = (
    judge(lessons.patched(train_on_totals, diff), joined, lambda: setup(rows=1024))
    for diff in ("{{reset-the-total}}", "{{backward-on-each-loss}}")
)
assert reset.verdict == no_total.verdict == "same"
assert no_total.peak_bytes < reset.peak_bytes
message = error_of(retaining(train_on_totals, "total"), **setup())
assert "modified by an inplace operation" in message

# %% [markdown]
# ## Logging with the graph
#
# **There is no error, but memory grows in every iteration, and you keep losses in a list or a sum
# to print them later.** This loop records a validation loss after each step.


# %%
def train_and_log(model, optimizer, batches, val_inputs, val_targets):
    history = []
    for inputs, targets in batches:
        loss = (model(inputs) - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        val_loss = (model(val_inputs) - val_targets).square().mean()
        history.append(val_loss)
    return history


# %% [markdown]
# Each `val_loss` looks like one number, but it keeps its whole [graph](../book/glossary.md#graph).
# That includes the [saved tensors](../book/glossary.md#saved-tensor), the values from the forward
# pass that a backward would need. No backward runs on `val_loss`, so nothing frees them.
#
# **The fix is to validate under `torch.no_grad()`, and to store a plain number with `item()`.**
#
# ```diff log-a-number
# -val_loss = (model(val_inputs) - val_targets).square().mean()
# -history.append(val_loss)
# +with torch.no_grad():
# +    val_loss = (model(val_inputs) - val_targets).square().mean()
# +history.append(val_loss.item())
# ```
#
# Calling `model.eval()` instead does not help, because PyTorch still records a graph in that mode.


# %% tags=["folded"]
# Measure the memory of three ways to log
def setup_logging():
    things = setup(rows=4096, count=9)
    val_inputs, val_targets = things["batches"].pop()
    return dict(things, val_inputs=val_inputs, val_targets=val_targets)


logs_a_number = lessons.patched(train_and_log, "{{log-a-number}}")
logs_the_loss = lessons.patched(logs_a_number, " optimizer.step()\n+history.append(loss)")
memory = lessons.explore_memory(
    {"store val_loss": train_and_log, "store loss": logs_the_loss, "the fix": logs_a_number},
    setup=setup_logging,
)
memory

# %% [markdown]
# Memory grows when you store `val_loss`, and it stays flat with the fix. It also stays flat when you
# store the training `loss`, because backward has already freed its saved tensors. But that loss
# still keeps its [nodes](../book/glossary.md#node), which the chart does not count, so store
# `loss.item()` there too.


# %% tags=["check", "shows-logging-grows"]
# Check the memory, and that the fix changes neither the gradients nor the log
def never_logs(model, optimizer, batches):
    for inputs, targets in batches:
        F.mse_loss(model(inputs), targets).backward()
        step(optimizer)


assert memory.shapes == {"store val_loss": "grows", "store loss": "flat", "the fix": "flat"}
assert all(each.grad_fn.next_functions for each in logs_the_loss(**setup_logging())[::2])
logs_an_item = lessons.patched(logs_the_loss, "-history.append(loss)\n+history.append(loss.item())")
for fixed, before in [(logs_a_number, train_and_log), (logs_an_item, logs_the_loss)]:
    assert judge(fixed, never_logs, setup_logging).verdict == "same"
    pairs = zip(fixed(**setup_logging()), before(**setup_logging()), strict=True)
    assert all(isinstance(new, float) and abs(new - old) < 1e-4 for new, old in pairs)

# %% tags=["check", "shows-eval-still-records"]
# Check that a loss from eval mode still has its graph and its saved tensors
things = setup_logging()
things["model"].eval()
history = train_and_log(**things)
assert all(each.grad_fn for each in history)
assert error_of(history[-1].backward) == ""

# %% [markdown]
# ## A stale forward pass
#
# **You compute a new loss each time, but from an old output of the model.** This happens easily
# with the L-BFGS optimizer, and with [a forward hook](#a-forward-hook).
#
# ### An L-BFGS closure
#
# `torch.optim.LBFGS` takes a function, called a closure, and calls it several times in one step.


# %%
def fit(model, optimizer, inputs, targets):
    outputs = model(inputs)

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(outputs, targets)
        loss.backward()
        return loss

    optimizer.step(closure)


# %% tags=["folded", "shows-stale-closure-fails"]
# Make an L-BFGS optimizer, and run one step
def setup_lbfgs():
    model, _, batches = setup().values()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    return dict(model=model, optimizer=optimizer, inputs=batches[0][0], targets=batches[0][1])


with bt.expect_error("second time", brief=True):
    fit(**setup_lbfgs())

# %% [markdown]
# The model runs only once, so every call of the closure goes back through the same
# [graph](../book/glossary.md#graph).
#
# **The fix is to call the model inside the closure.**
#
# ```diff forward-in-the-closure
# -outputs = model(inputs)
# -
#  def closure():
#      optimizer.zero_grad()
# +    outputs = model(inputs)
#      loss = F.mse_loss(outputs, targets)
# ```
#
# With `retain_graph=True` instead, you get
# [the in-place error](02-what-retain-graph-costs.ipynb#the-in-place-error), because L-BFGS changes
# the weights between the calls.


# %% tags=["check", "shows-stale-closure-fixes"]
# Check the gradients of every call of the closure against the chain rule
def fit_by_hand(model, optimizer, inputs, targets):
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


def gradients_of_each_call(function):
    things, seen = setup_lbfgs(), []
    real_step = things["optimizer"].step

    def watched(closure):
        loss = closure()
        seen.append(torch.cat([each.grad.flatten() for each in things["model"].parameters()]))
        return loss

    things["optimizer"].step = lambda closure: real_step(lambda: watched(closure))
    function(**things)
    return seen


found = gradients_of_each_call(lessons.patched(fit, "{{forward-in-the-closure}}"))
assert len(found) > 1
for one, wanted in zip(found, gradients_of_each_call(fit_by_hand), strict=True):
    assert (one - wanted).norm() < 1e-3 * wanted.norm()

# %% tags=["check", "shows-stale-closure-retained"]
# Check what `retain_graph=True` does in the closure
assert "modified by an inplace operation" in error_of(retaining(fit), **setup_lbfgs())

# %% [markdown]
# ### A forward hook
#
# A forward hook is a function that PyTorch calls each time that a layer runs. This one puts the
# encoder's output in a list, so that the loss can use it.


# %%
def train_with_hook(model, optimizer, batches):
    captured = []

    def capture(module, args, output):
        captured.append(output)

    hook = model.encoder.register_forward_hook(capture)
    for inputs, targets in batches:
        loss = F.mse_loss(model(inputs), targets)
        loss = loss + captured[0].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    hook.remove()


# %% tags=["folded", "shows-stale-hook-fails"]
# Run the loop
with bt.expect_error("second time", brief=True):
    train_with_hook(**setup())

# %% [markdown]
# Nothing empties the list, so `captured[0]` is always the output of the first iteration.
#
# **The fix is to empty the list before each forward pass.**
#
# ```diff empty-the-list
#  for inputs, targets in batches:
# +    captured.clear()
#      loss = F.mse_loss(model(inputs), targets)
# ```
#
# If you [detach](../book/glossary.md#detach) the output in the hook or pass `retain_graph=True`
# instead, the error goes away, but the extra loss never sees a new batch and the gradients are wrong.


# %% tags=["check", "shows-stale-hook-fixes"]
# Check the fix and both tempting fixes against a loop with no hook
def unhooked(model, optimizer, batches):
    for inputs, targets in batches:
        features = model.encoder(inputs)
        loss = F.mse_loss(model.head(features), targets)
        (loss + features.square().mean()).backward()
        step(optimizer)


detaches = lessons.patched(
    train_with_hook, "-captured.append(output)\n+captured.append(output.detach())"
)
assert judge(lessons.patched(train_with_hook, "{{empty-the-list}}"), unhooked).verdict == "same"
assert judge(retaining(train_with_hook), unhooked).verdict == "wrong"
assert judge(detaches, unhooked).verdict == "wrong"

# %% [markdown]
# ## One loss and two backward calls
#
# **The loop fails in its first iteration, although you see only one `backward()`.** The other call
# may be in a helper function, in a callback or in
# [a training library](10-inside-libraries.ipynb).


# %%
def update(loss, optimizer):  # Imagine that this is in another file.
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train_with_helper(model, optimizer, batches):
    for inputs, targets in batches:
        loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        update(loss, optimizer)


# %% tags=["folded", "shows-duplicate-backward-fails"]
# Run the loop
with bt.expect_error("second time", brief=True):
    train_with_helper(**setup())

# %% [markdown]
# The loop's own call frees the [saved tensors](../book/glossary.md#saved-tensor), the values that
# backward needs. Then `update` calls backward on the same loss.
#
# **The fix is to remove one of the two calls.**
#
# ```diff remove-one-call
#  loss = F.mse_loss(model(inputs), targets)
# -loss.backward()
#  update(loss, optimizer)
# ```
#
# With `retain_graph=True` instead, there is no error, but both calls add to `.grad`, so every step
# uses twice the gradient.
#
# `torch.autograd.grad` also counts as a backward call. If your code has one, see
# [Logging a gradient](09-when-twice-is-right.ipynb#logging-a-gradient) or
# [Gradient penalty](09-when-twice-is-right.ipynb#gradient-penalty).


# %% tags=["check", "shows-duplicate-backward-fixes"]
# Check the fix and `retain_graph=True` against `torch.autograd.grad`
def assigned(times):
    def train(model, optimizer, batches):
        weights = list(model.parameters())
        for inputs, targets in batches:
            loss = F.mse_loss(model(inputs), targets)
            for weight, gradient in zip(weights, torch.autograd.grad(loss, weights)):
                weight.grad = times * gradient
            step(optimizer)

    return train


fixed = lessons.patched(train_with_helper, "{{remove-one-call}}")
assert "second time" in error_of(train_with_helper, **setup(count=1))
assert judge(fixed, assigned(1)).verdict == "same"
assert judge(retaining(train_with_helper), assigned(1)).verdict == "wrong"
assert judge(retaining(train_with_helper), assigned(2)).verdict == "same"

# %% [markdown]
# ## Running a cell again
#
# **In Jupyter or Colab, a cell works the first time and fails when you run it again.**

# %% tags=["folded"]
# Make a model and one batch
model, optimizer, batches = setup().values()
inputs, targets = batches[0]

# %% [markdown]
# The forward pass is in one cell:

# %%
loss = F.mse_loss(model(inputs), targets)

# %% [markdown]
# Backward is in the next cell:

# %%
loss.backward()

# %% [markdown]
# When you run only that second cell again, it fails.

# %% tags=["folded"]
# Run backward again
with bt.expect_error("second time", brief=True):
    loss.backward()

# %% [markdown]
# `loss` is still the old tensor, and the first run freed its
# [saved tensors](../book/glossary.md#saved-tensor), the values that backward needs.
#
# **The fix is to put `zero_grad()`, the forward pass and backward in the same cell.** Then every run
# gives the same gradients.
#
# ```diff one-cell
# +optimizer.zero_grad()
# +loss = F.mse_loss(model(inputs), targets)
#  loss.backward()
# ```
#
# Adding `retain_graph=True` now does not help, because it cannot bring back what is already freed.
# If it is there from the first run, the cell works, but each run adds the same gradient to `.grad`
# once more.
#
# If a repaired cell still fails, a variable such as a queue or a cache may hold a graph from before
# your fix. Restart the kernel, and run the notebook from the top.

# %% tags=["check", "shows-cell-again-fails-even-retained"]
# Check that `retain_graph=True` comes too late
assert "second time" in error_of(loss.backward, retain_graph=True)


# %% tags=["check", "shows-cell-again-fixes"]
# Check two runs of the repaired cell, and two runs with `retain_graph=True`
def cell(loss):
    loss.backward()


weights = list(model.parameters())
wanted = torch.autograd.grad((model(inputs) - targets).square().mean(), weights)


def has_gradients(times):
    pairs = zip(weights, wanted)
    return all((each.grad - times * one).norm() < 1e-3 * one.norm() for each, one in pairs)


for run in (1, 2):
    lessons.patched(cell, "{{one-cell}}")(loss)
    assert has_gradients(1)

optimizer.zero_grad()
loss = F.mse_loss(model(inputs), targets)
for run in (1, 2):
    retaining(cell)(loss)
    assert has_gradients(run)

# %% [markdown]
# ## Key points
#
# - Look for a tensor that has a [`grad_fn`](../book/glossary.md#grad-fn), is made before one
#   backward, and is used after it.
# - If the new loss should train the parameters behind that tensor, compute the tensor again in each
#   iteration.
# - If it is only a statistic or a target, detach it, or make it under `torch.no_grad()`.
# - If there is no such tensor, look for a second backward call on the same loss.
# - `retain_graph=True` repaired none of these loops. It gave an error, or wrong gradients with
#   no error.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Two old tensors, two different fixes
#
# This classifier compares features with `prototypes`, one trained vector for each class. It also
# subtracts a moving average from the features, and that average is only a statistic. Repair the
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
# Two tensors are made before one backward and used after it. For each of them, ask whether the new
# loss should train what made it.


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
# The prototypes get their gradient only through `directions`, so you compute it again in each
# iteration. No gradient should go through `center`, so you detach what goes into it.

# %% [markdown] tags=["exercise"]
# ### Which lines fail?
#
# `weight` is a parameter with four numbers. You run each of these lines once:
#
# ```python
# a = weight.exp()
# b = weight + 1
# c = weight.detach().exp()
# d = weight * weight
# e = weight.view(2, 2)
# ```
#
# Then you choose one of the five as `value`, and run `(value.sum() * weight.sum()).backward()`
# twice, with no optimizer step. For which choices does the second run fail?
# Answer with a set of letters, such as `{"c", "e"}`.

# %% tags=["starter"]
answer = None

lessons.check("08-which-lines-fail", answer)

# %% [markdown] tags=["hint"]
# Backward frees saved tensors, and not nodes. Which of these operations must save a tensor in order
# to compute its gradient?

# %% tags=["solution"]
answer = {"a", "d"}

lessons.check("08-which-lines-fail", answer)

# %% [markdown] tags=["solution"]
# `exp` saves its result, and a product saves its factors. An addition and a view save
# no tensor, so backward can pass through them again. So `b` is the dangerous one:
# it raises no error, but it keeps its first value while `weight` learns. The view `e` shares the memory
# of `weight`, so it stays up to date.

# %% [markdown]
# ## Further reading
#
# If no section fits your code, [Diagnose your code](12-diagnose-your-code.ipynb) helps you to find
# the old tensor. These pages are in PyTorch's own documentation:
#
# - [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) explains saved
#   tensors, and how `no_grad` differs from `eval()`.
# - [The parametrizations tutorial](https://docs.pytorch.org/tutorials/intermediate/parametrizations.html)
#   shows how a module can compute a weight from a parameter each time that it is used.
# - [`Tensor.detach`](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.detach.html) says
#   what a detached tensor shares with the original.
