# ---
# jupyter:
#   chapter:
#     description: Why an RNN, GRU or LSTM loop that feeds its hidden state or output back in
#       raises "Trying to backward through the graph a second time", and where to detach it.
#     minutes: 35
#     rule: Detach what you feed back, after the optimizer's step, as in
#       `output = output.detach()`. For an LSTM, detach both tensors of the state.
#     objectives:
#     - Find the tensor that joins one iteration's graph to the next.
#     - Detach a hidden state in the right place, also for an LSTM.
#     - Tell a truncated gradient from the full gradient, and choose a window.
#     - Predict whether `retain_graph=True` raises another error or makes memory grow.
#     misconceptions:
#     - belief: The data is used twice, so the data is the cause.
#       truth: Data that has no graph can be used any number of times.
#     - belief: Calling `zero_grad()` or `step()` starts a new graph.
#       truth: They change the gradients and the weights, and they leave the graph as it is.
#     - belief: Detaching erases the model's memory.
#       truth: The values still go forward, and only the gradient stops.
#     - belief: Every loop that runs learns the same thing.
#       truth: How often you detach decides how far back the gradient goes.
# ---

# %% [markdown]
# # RNN and LSTM: a state that is fed back

# %% [markdown]
# ## The short answer
#
# > RuntimeError: Trying to backward through the graph a second time
#
# If you feed an output or a hidden state back into the model, as in `output = model(item, output)`,
# that tensor still has the previous iteration's [graph](../book/glossary.md#graph).
# [Detach](../book/glossary.md#detach) the tensor after the optimizer's step:
#
# ```diff detach-the-output
#      optimizer.step()
# +    output = output.detach()
# ```
#
# If you call `output, state = rnn(features, state)`, detach `state`. For `nn.LSTM`, the state is a
# pair `(h, c)`, and you must detach both parts:
#
# ```diff detach-the-pair
#      optimizer.step()
# +    state = tuple(part.detach() for part in state)
# ```

# %% [markdown]
# For `nn.RNN` and `nn.GRU`, the state is one tensor:
#
# ```diff detach-the-state
#      optimizer.step()
# +    state = state.detach()
# ```
#
# The model still gets the same values, but the gradient no longer goes back into earlier
# iterations. If your model must learn to remember things from earlier iterations,
# [detach less often](#truncated-backpropagation-through-time). If your code feeds nothing back,
# see [which of these is your loop?](../book/index.md#which-of-these-is-your-loop)

# %% tags=["setup"]
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## The loop
#
# In a question on the PyTorch forum, every batch is a sequence, and the model reads it one item at
# a time. The model takes the item and its own previous output. This output is the model's *hidden
# state*. The question does not show the model, so here is a small one. Its job is to smooth a noisy
# signal: each target is a moving average of the items so far.


# %%
class Smoother(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(2 * width, width, bias=False)

    def forward(self, item, previous):
        both = torch.cat([item, previous], dim=-1)
        return torch.tanh(self.layer(both))


# %% tags=["folded"]
# Make the model, the optimizer and the batches
def noisy_batch(length, batch_size, width):
    """The data and the targets both have the shape (length, batch_size, width)."""
    data = torch.randn(length, batch_size, width)
    average, targets = 0, []
    for item in data:
        average = 0.8 * average + 0.2 * item
        targets.append(average)
    return data, torch.stack(targets)


def setup(length=3, count=2, batch_size=16, width=4, kind=Smoother, device=device):
    model = kind(width).to(device)
    batches = [noisy_batch(length, batch_size, width) for _ in range(count)]
    return dict(
        model=model,
        criterion=nn.MSELoss(),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        batches=[(data.to(device), targets.to(device)) for data, targets in batches],
    )


# %% [markdown]
# The outer loop resets `output` to zeros for each batch. Each iteration of the inner loop reads one
# item, computes a new loss, and calls backward once on that loss.


# %%
def broken(model, criterion, optimizer, batches):
    for data, targets in batches:
        output = torch.zeros_like(data[0])
        for i in range(len(data)):
            optimizer.zero_grad()
            target = targets[i]
            output = model(data[i], output)
            loss = criterion(output, target)
            loss.backward()
            optimizer.step()


# %%
lessons.predict(
    "Where does this loop fail?",
    {
        "At the first item of the first batch.": "There `output` is plain zeros, so the whole "
        "graph is new.",
        "At the second item of the first batch.": "The second item is the first one to use an "
        "`output` that has already been through a backward.",
        "At the first item of the second batch.": "It does not get that far. A new batch would "
        "be safe, because it starts from new zeros.",
    },
    answer="At the second item of the first batch.",
)

# %% tags=["folded"]
# Run the loop
with bt.expect_error("second time"):
    broken(**setup())

# %% tags=["check", "shows-fed-back-output-fails-in-iteration-two"]
# Check that the second item fails, and that a new batch does not
broken(**setup(length=1, count=3))

things, calls = setup(), []
things["model"].register_forward_hook(lambda *_: calls.append(None))
with bt.expect_error("second time", brief=True):
    broken(**things)
assert len(calls) == 2

# %% [markdown]
# ## The graph
#
# Besides its values, `output` has a [graph](../book/glossary.md#graph): PyTorch's record of how it
# was computed. Each operation is a [node](../book/glossary.md#node) in that graph. Many nodes keep
# [saved tensors](../book/glossary.md#saved-tensor), which they need to compute a gradient, and
# backward frees those tensors after it has used them.

# %% tags=["folded"]
# Draw the graph before the first backward, after it, and at the error
two_items = partial(setup, length=2, count=1)
lessons.three_states(broken, setup=two_items)

# %% [markdown]
# The first backward frees the result that `tanh` saved. Iteration 2 then uses the old `output` as
# an input, which joins the new graph to the old one. So the second backward arrives at the old
# `tanh` node, and its saved result is gone. You called backward once on each *loss*, but it
# reached that *node* twice.
#
# Press **Next** to run the loop line by line. Notice that `zero_grad()` and `step()` do not remove
# the old graph.

# %% tags=["folded"]
# Go through the loop line by line
stepper = bt.replay(broken, setup=two_items)
stepper

# %% tags=["check", "shows-replay-of-fed-back-loop-fails", "shows-second-loss-leads-to-first-output"]
# Check that the second loss leads to the first output
assert "second time" in stepper.error.message

things = two_items()
model, ((data, targets),) = things["model"], things["batches"]
first = model(data[0], torch.zeros_like(data[0]))
for previous, is_joined in [(first, True), (first.detach(), False)]:
    loss = F.mse_loss(model(data[1], previous), targets[1])
    (gradient,) = torch.autograd.grad(loss, first, allow_unused=True)
    assert (gradient is not None) == is_joined

# %% [markdown]
# ## The fix
#
# [`detach()`](../book/glossary.md#detach) returns a tensor with the same values and no graph. The
# model gets the same input as before, and backward cannot go on into the previous iteration.


# %%
def repaired(model, criterion, optimizer, batches):
    for data, targets in batches:
        output = torch.zeros_like(data[0])
        for i in range(len(data)):
            optimizer.zero_grad()
            target = targets[i]
            output = model(data[i], output)
            loss = criterion(output, target)
            loss.backward()
            optimizer.step()
            output = output.detach()  # the fix


# %% tags=["folded"]
# Train with the fix, and with zeros in every iteration
always_zeros = lessons.patched(
    repaired, "-output = output.detach()  # the fix\n+output = torch.zeros_like(output)"
)


def losses_by_batch(loop):
    torch.manual_seed(0)
    things, losses = setup(length=12, count=30), []
    things["criterion"].register_forward_hook(lambda _, __, loss: losses.append(loss.item()))
    loop(**things)
    return torch.tensor(losses).view(30, 12).mean(dim=1)


curves = {"detach": losses_by_batch(repaired), "zeros every time": losses_by_batch(always_zeros)}
with lessons.plot("The loss keeps falling with detach, and soon stops falling with zeros.") as axes:
    for name, curve in curves.items():
        axes.plot(range(1, 31), curve, label=name)
    axes.set(xlabel="batch", ylabel="loss", ylim=(0, None))
    axes.legend()

# %% [markdown]
# With `detach()`, the loss falls almost to zero. The dashed line shows a tempting fix, which resets
# `output` to zeros in every iteration. That also removes the error, but the model no longer sees
# the past, so it cannot learn an average.

# %% tags=["check", "shows-detached-loop-learns", "shows-replay-of-detached-loop-runs"]
# Check that the repaired loop runs and learns, and that the one with zeros does not learn
assert bt.replay(repaired, setup=two_items).error is None
assert curves["detach"][-5:].mean() < curves["detach"][0] / 20
assert curves["zeros every time"][-5:].mean() > 10 * curves["detach"][-5:].mean()

# %% tags=["check", "shows-the-short-answer-is-right-for-rnn-gru-and-lstm"]
# Check the short answer with nn.RNN, nn.GRU and nn.LSTM


def rnn_setup(kind):
    rnn = kind(4, 4, num_layers=2).to(device)
    chunks = [[part.to(device) for part in noisy_batch(2, 2, 4)] for _ in range(2)]
    return dict(rnn=rnn, optimizer=torch.optim.SGD(rnn.parameters(), lr=0.5), chunks=chunks)


def rnn_loop(rnn, optimizer, chunks):
    state = None
    for features, target in chunks:
        optimizer.zero_grad()
        output, state = rnn(features, state)
        F.mse_loss(output, target).backward()
        optimizer.step()


def rnn_reference(rnn, optimizer, chunks):
    """The next state comes from a second forward pass, which builds no graph."""
    state = None
    for features, target in chunks:
        optimizer.zero_grad()
        F.mse_loss(rnn(features, state)[0], target).backward()
        with torch.no_grad():
            _, state = rnn(features, state)
        optimizer.step()


one_tensor = lessons.patched(rnn_loop, "{{detach-the-state}}")
pair = lessons.patched(rnn_loop, "{{detach-the-pair}}")
output_only = lessons.patched(rnn_loop, "{{detach-the-output}}")
for kind, advised in [(nn.RNN, one_tensor), (nn.GRU, one_tensor), (nn.LSTM, pair)]:
    loops = {"advised": advised, "plain": rnn_reference}
    checked = bt.compare(loops, setup=partial(rnn_setup, kind), reference="plain")
    assert checked["advised"].verdict == "same"
    for unrepaired in (rnn_loop, output_only):
        with bt.expect_error("second time", brief=True):
            unrepaired(**rnn_setup(kind))

with bt.expect_error("'tuple' object has no attribute 'detach'"):
    one_tensor(**rnn_setup(nn.LSTM))

# %% [markdown]
# ### Truncated backpropagation through time
#
# The *full gradient* of a loss goes back through the whole sequence. A
# [truncated gradient](../book/glossary.md#truncated-gradient) stops at the most recent
# `detach()`. Recurrent networks are usually trained with a truncated gradient, on purpose, because
# it needs less memory.
#
# The items between one `detach()` and the next are a [window](../book/glossary.md#window). The
# repaired loop has a window of one item.
# For a longer window, collect the losses and call backward once for all of them:
#
# ```diff in-windows
# -def repaired(model, criterion, optimizer, batches):
# +def in_windows(model, criterion, optimizer, batches, window):
# +    losses = []
#      ...
# -            loss.backward()
# -            optimizer.step()
# -            output = output.detach()  # the fix
# +            losses.append(loss)
# +            if len(losses) == window or i == len(data) - 1:
# +                torch.stack(losses).mean().backward()
# +                optimizer.step()
# +                output = output.detach()
# +                losses = []
# ```
#
# The window matters when a model must learn *what* to remember. In the next task, an RNN reads 24
# random bits. After each one, it must name (output) the bit that it read six items earlier.

# %% tags=["folded"]
# Draw how far back the gradient of the last loss goes
in_windows = lessons.patched(repaired, "{{in-windows}}")
LENGTH, DELAY, WINDOWS = 24, 6, (1, 12, 24)


def reached_by_last_loss(window):
    """Which items get a gradient, if only the last loss counts?"""
    things = setup(length=LENGTH, count=1)
    data, _ = things["batches"][0]
    data.requires_grad_()
    counts = [0] * (LENGTH - 1) + [1]
    things.update(batches=[(data, counts)], criterion=lambda output, count: count * output.sum())
    in_windows(**things, window=window)
    return data.grad.cpu().flatten(1).any(dim=1)


reached = {window: reached_by_last_loss(window) for window in WINDOWS}
items = torch.arange(1, LENGTH + 1)
with lessons.plot("The last loss reaches only the items of its window.", size=(4.4, 2.2)) as axes:
    for row, (window, has_gradient) in enumerate(reached.items()):
        rows = torch.full((LENGTH,), row)
        (line,) = axes.plot(items[has_gradient], rows[has_gradient], "o-", markersize=6)
        style = dict(linestyle="", color=line.get_color())
        axes.plot(items, rows, marker="o", markersize=4, fillstyle="none", mew=0.7, **style)
        cuts = torch.arange(window, LENGTH, window)
        axes.plot(cuts + 0.5, rows[cuts], marker="|", markersize=16, **style)
    for words, item, side in [
        ("bit to name", LENGTH - DELAY, "right"),
        ("last loss", LENGTH, "center"),
    ]:
        axes.text(item + 0.5 * (side == "right"), -0.75, words, ha=side)
        axes.text(item, -0.35, "↓", ha="center")
    axes.set(xlabel="item", xticks=[1, 6, 12, 18, 24], ylabel="window", ylim=(2.5, -1.1))
    axes.set_yticks(range(len(WINDOWS)), WINDOWS)

# %% [markdown]
# Each vertical bar is a `detach()`, and the filled dots are the items that get a gradient from the
# last loss. A window of 24 covers the sequence, so it gives the full gradient.

# %% tags=["check", "shows-no-gradient-crosses-a-cut"]
# Check that the gradient reaches the items of the last window, and no others
for window, has_gradient in reached.items():
    assert has_gradient.tolist() == [False] * (LENGTH - window) + [True] * window

# %%
lessons.predict(
    "With which windows does the RNN learn to name the bit from six items earlier?",
    {
        "With 1, 12 and 24.": "The state could hold the bit. But with a window of 1, no gradient "
        "tells the RNN to put it there.",
        "With 12 and 24.": "In both, the gradient can go back from a loss to the item where the "
        "RNN read the bit.",
        "Only with 24.": "You do not need the full gradient. A window of 12 also reaches the bit.",
    },
    answer="With 12 and 24.",
)


# %% tags=["folded"]
# Train an RNN to name the bit, once with each window
class Recaller(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.RNNCell(1, 16), nn.Linear(16, 1)

    def forward(self, item, previous):
        return self.cell(item[:, :1], previous)


def recall_accuracy(window, delay=DELAY, count=60, seed=0):
    """The share of right answers in each batch. Every batch has new random bits."""
    torch.manual_seed(seed)
    model, scores, batches = Recaller().to(device), [], []
    for bits in torch.randint(2, (count, LENGTH, 64, 1)).float().to(device):
        data = (2 * bits - 1).expand(-1, -1, 16)  # the loop gives its zeros the shape of an item
        batches.append((data, [None] * delay + list(bits[:-delay])))

    def criterion(state, bit):
        logits = model.head(state)
        if bit is None:  # there is no bit to name yet
            return 0 * logits.sum()
        scores.append(((logits > 0) == bit).float().mean())
        return F.binary_cross_entropy_with_logits(logits, bit)

    in_windows(model, criterion, torch.optim.Adam(model.parameters(), lr=0.01), batches, window)
    return torch.stack(scores).view(count, -1).mean(dim=1).cpu()


accuracy = {window: recall_accuracy(window) for window in WINDOWS}
with lessons.plot("Windows of 12 and 24 learn the task. A window of 1 does not.") as axes:
    for window, curve in accuracy.items():
        axes.plot(range(1, len(curve) + 1), curve, label=f"window of {window}")
    axes.set(xlabel="batch", ylabel="share of bits named correctly")
    axes.legend(loc="center right", bbox_to_anchor=(1, 0.62))

# %% [markdown]
# Random guesses would score 0.5. With a window of 1, the RNN stays close to that score, and no
# error warns you. `Smoother` learned well with a window of 1, because its target, the average, is
# also the value that it must remember.
#
# **If your model must remember something for six items, choose a window well above six.** If you
# pass several items to `nn.LSTM` in each iteration, those items already form your window.

# %% tags=["check", "shows-recall-needs-a-window"]
# Check that only the longer windows learn the task
assert accuracy[1][-10:].mean() < 0.75
assert min(accuracy[12][-10:].mean(), accuracy[24][-10:].mean()) > 0.95

# %% [markdown]
# ## The tempting fixes
#
# Here are four edits that people try. Tick a box to apply one, and see what PyTorch does. An edit
# is *right* if it gives the same gradients as the [reference](../book/glossary.md#reference), a loop
# whose gradients we trust. Here the reference has a window of 1.


# %% tags=["folded"]
# The reference, and the workbench
def plain_numbers(model, criterion, optimizer, batches):
    for data, targets in batches:
        output = torch.zeros_like(data[0])
        for i in range(len(data)):
            optimizer.zero_grad()
            target = targets[i]
            output = model(data[i], output)
            loss = criterion(output, target)
            loss.backward()
            optimizer.step()
            output = torch.tensor(output.tolist(), device=device)


bench = lessons.workbench(
    broken,
    {
        "Start from zeros every time": {
            "optimizer.zero_grad()": "optimizer.zero_grad()\noutput = torch.zeros_like(output)"
        },
        "Detach before the loss": {"loss = crit": "output = output.detach()\nloss = crit"},
        "Retain the graph": {"backward()": "backward(retain_graph=True)"},
        "Detach after the step": {"optimizer.step()": "optimizer.step()\noutput = output.detach()"},
    },
    setup=setup,
    reference=plain_numbers,
    reference_is="a loop that passes the output on as a Python list, which cannot have a graph",
)
bench

# %% tags=["check", "shows-only-detaching-after-the-loss-repairs-the-loop"]
# Check what each edit does alone
assert bench["Detach after the step"].verdict == "same"
assert bench["Start from zeros every time"].verdict == "wrong"
assert "modified by an inplace operation" in bench["Retain the graph"].error.message
assert "does not require grad" in bench["Detach before the loss"].error.message

# %% [markdown]
# - **Starting from zeros** runs, but the model forgets all the earlier items.
# - **Detaching before the loss** leaves the loss with no graph, so backward raises an error.
# - **`retain_graph=True`**, which the message suggests, leaves the graphs joined. You get
#   [another error](#retaining-the-graph-gives-the-in-place-error), or
#   [memory that keeps growing](#memory-grows-in-every-iteration).
#
# The accepted answer on the forum was `output.detach_()`, with an underscore. The
# [fix lab](../book/glossary.md#lab) below shows that it is right here too. Prefer
# `output = output.detach()`, because the underscore form
# [raises an error for some tensors](#detaching-a-view-in-place).

# %% tags=["folded"]
# Compare both ways to detach with the reference
in_place = lessons.patched(repaired, "-output = output.detach()  # the fix\n+output.detach_()")
lab = bt.compare(
    {"broken": broken, "Python list": plain_numbers, "detach()": repaired, "detach_()": in_place},
    setup=setup,
    reference="Python list",
)
lab

# %% tags=["check", "shows-detaching-matches-the-reference-and-windows-differ"]
# Check each way to detach against a reference that has no detach


def plain_windows(model, criterion, optimizer, batches, window):
    for data, targets in batches:
        output = torch.zeros_like(data[0])
        for items, wanted in zip(data.split(window), targets.split(window)):
            outputs = [output := model(item, output) for item in items]
            optimizer.zero_grad()
            criterion(torch.stack(outputs), wanted).backward()
            optimizer.step()
            output = torch.tensor(output.tolist(), device=device)


assert lab["detach_()"].verdict == lab["detach()"].verdict == "same"
advised = lessons.patched(broken, "{{detach-the-output}}")
for window in (1, 2, 3):  # of three items: 2 leaves one over, and 3 gives the full gradient
    loops = {
        "advised": advised,
        "windows": partial(in_windows, window=window),
        "plain": partial(plain_windows, window=window),
    }
    checked = bt.compare(loops, setup=setup, reference="plain", other_objective=["advised"])
    assert checked["windows"].verdict == "same"
    assert checked["advised"].verdict == ("same" if window == 1 else "different")

# %% tags=["check", "shows-detaching-before-the-loss-raises"]
# Check that detach_() before the loss fails too
too_early = lessons.patched(broken, " output = model(data[i], output)\n+output.detach_()")
with bt.expect_error("does not require grad"):
    too_early(**setup())

# %% [markdown]
# ## Key points
#
# - An output or a hidden state that is fed back joins each new graph to the previous one.
# - Detach it after the optimizer's step. For an LSTM, detach both `h` and `c`.
# - Detaching keeps the values and truncates the gradient. If the model must learn to remember,
#   call backward, step and detach once for each window of items.
# - `retain_graph=True` is not the fix here, because the graphs stay joined.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Repair the LSTM loop
#
# This loop trains an LSTM on one long sequence, one window at a time. It has a `detach()`, and it
# still fails. Repair it. The values of the state must pass from each window to the next, and the
# gradient must stop there.


# %% tags=["starter"]
def train(lstm, head, optimizer, windows):
    state = None
    for features, target in windows:
        optimizer.zero_grad()
        outputs, state = lstm(features, state)
        F.mse_loss(head(outputs), target).backward()
        optimizer.step()
        state = (state[0].detach(), state[1])


lessons.check("03-lstm-state", train)

# %% [markdown] tags=["hint"]
# How many tensors go from one window into the next? Which of them have a `grad_fn`?


# %% tags=["solution"]
def train(lstm, head, optimizer, windows):
    state = None
    for features, target in windows:
        optimizer.zero_grad()
        outputs, state = lstm(features, state)
        F.mse_loss(head(outputs), target).backward()
        optimizer.step()
        state = tuple(part.detach() for part in state)


lessons.check("03-lstm-state", train)

# %% [markdown] tags=["solution"]
# An LSTM's state is a pair: the hidden state `h` and the cell state `c`. The loop detached only
# `h`, so `c` still joined the new graph to the old one. Resetting `state` to `None` also runs, but
# then the LSTM forgets everything at the start of each window.

# %% [markdown] tags=["exercise"]
# ### Predict which lines remove the error
#
# Imagine that you add one of these lines to the inner loop of `broken`, after `optimizer.step()`.
# Which of them let the loop run to its end? Answer with a set of letters, such as `{"a", "b"}`.
#
# | Letter | Line |
# |---|---|
# | a | `output.detach()` |
# | b | `output = output.clone()` |
# | c | `output = output.detach().requires_grad_()` |
# | d | `loss = loss.detach()` |
# | e | `with torch.no_grad(): output = output * 1` |

# %% tags=["starter"]
answer = None

lessons.check("03-which-lines-cut", answer)

# %% [markdown] tags=["hint"]
# After the line has run, does the tensor that is named `output` have a `grad_fn`?

# %% tags=["solution"]
answer = {"c", "e"}

lessons.check("03-which-lines-cut", answer)

# %% [markdown] tags=["solution"]
# Line c makes a new [leaf](../book/glossary.md#leaf), and backward stops at a leaf. Line e computes
# a new tensor while PyTorch records no graph. Line a throws its result away. Line b makes a copy
# that still leads into the old graph. Line d detaches a tensor that is not fed back.

# %% [markdown] tags=["exercise"]
# ### Meet a memory budget
#
# This loop detaches the state after each window, and takes one optimizer step for the whole
# sequence. It runs, and its gradients are right, but its memory grows with the length of the
# sequence. Change it so that it takes the same single step and needs at most 1.5 MiB of
# [tensor memory](../book/glossary.md#tensor-memory).


# %% tags=["starter"]
def train(cell, optimizer, windows):
    optimizer.zero_grad()
    state, total = None, 0
    for window in windows:
        for features, target in window:
            state = cell(features, state)
            total = total + F.mse_loss(state, target)
        state = state.detach()
    total.backward()
    optimizer.step()


lessons.check("03-memory-budget", train)

# %% [markdown] tags=["hint"]
# Which other tensor passes from one window to the next? Also, each backward adds to `.grad`, so
# you can call backward several times before one step.


# %% tags=["solution"]
def train(cell, optimizer, windows):
    optimizer.zero_grad()
    state = None
    for window in windows:
        total = 0
        for features, target in window:
            state = cell(features, state)
            total = total + F.mse_loss(state, target)
        total.backward()
        state = state.detach()
    optimizer.step()


lessons.check("03-memory-budget", train)

# %% [markdown] tags=["solution"]
# `total` kept the graph of every window in memory until the single backward at the end. The
# gradient of a sum is the sum of the gradients, so you can call backward for each window and let
# `.grad` add them up. Reset `total` for each window, or it joins the new graph to the old one.

# %% [markdown]
# ## Going further
#
# ### Retaining the graph gives the in-place error
#
# The error message suggests this edit to the broken loop:
#
# ```diff retain
# -    loss.backward()
# +    loss.backward(retain_graph=True)
#      optimizer.step()
# ```

# %% tags=["folded"]
# Run the loop with retain_graph=True
retaining = lessons.patched(broken, "{{retain}}")
with bt.expect_error("modified by an inplace operation") as caught:
    retaining(**setup())

# %% tags=["check", "shows-retaining-across-a-step-raises-in-place-error"]
# Check that the step is the cause
assert "modified by an inplace operation" in caught.message
lessons.patched(retaining, "-optimizer.step()")(**setup())

# %% [markdown]
# Now nothing is freed, and backward runs through the earlier iterations too. To pass a gradient
# back to the previous output, the layer needs the weight that it used in that forward pass. But
# `optimizer.step()` has overwritten that weight [in place](../book/glossary.md#in-place). PyTorch
# notices the change, and raises
# [the in-place error](02-what-retain-graph-costs.ipynb#the-in-place-error).
#
# ### Memory grows in every iteration
#
# The forum question does not mention the in-place error. With `retain_graph=True`, its loop used so
# much memory that training was impossible. We cannot see the model, but we infer that its graph
# saved none of the weights that the optimizer changed. Here is such a model. It adds the previous
# output *after* the layer, so backward does not need the layer's weight.


# %%
class Accumulator(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, item, previous):
        return torch.tanh(self.layer(item) + previous)


# %%
lessons.predict(
    "With `retain_graph=True`, what happens to the memory during one long sequence?",
    {
        "It grows in every iteration.": "`output` leads to every earlier iteration, and each of "
        "them still holds its saved tensors.",
        "It jumps once, then stays flat.": "That happens when only the previous graph stays "
        "in memory. Here each graph leads into the one before it, so they all stay.",
        "It stays flat, because `output` is overwritten.": "The graph of the new `output` "
        "contains the graph of the old one, and keeps it in memory.",
    },
    answer="It grows in every iteration.",
)


# %% tags=["folded"]
# Measure the memory of both loops
def memory(length, batch_size):
    return lessons.explore_memory(
        {"retain_graph=True": retaining, "detach": repaired},
        setup=partial(setup, length, 1, batch_size, width=32, kind=Accumulator),
    )


explorer = lessons.rerun(memory, length=[30, 60, 120], batch_size=[512, 1024, 2048])
explorer

# %% tags=["check", "shows-retained-memory-grows-and-detached-is-flat"]
# Check the shapes of the two lines
assert explorer.result.shapes["retain_graph=True"] == "grows"
assert explorer.result.shapes["detach"] == "flat"

# %% [markdown]
# With `detach()`, the memory stays flat. With `retain_graph=True`, it grows until the sequence
# ends. Retaining also takes more and more work, because the tenth backward runs through ten
# iterations, and the twentieth runs through twenty.

# %% tags=["folded"]
# Measure the memory and the work for three lengths
costs = {
    length: bt.compare(
        {"retain": retaining, "detach": repaired},
        setup=partial(setup, length, 1, batch_size=256, width=32, kind=Accumulator),
        reference="detach",
        other_objective=["retain"],
    )
    for length in (5, 10, 20)
}
print("loop    items  peak MiB  nodes run")
for name in ("retain", "detach"):
    for length, runs in costs.items():
        print(f"{name}{length:7}{runs[name].peak_bytes / 2**20:10.2f}{runs[name].nodes_run:11,}")

# %% [markdown]
# When you retain the graph, a sequence that is twice as long makes backward run nearly four times
# as many nodes. If your memory jumps once and then stays flat, you have
# [a different problem](07-error-or-out-of-memory.ipynb#the-short-answer).

# %% tags=["check", "shows-retaining-costs-linear-memory-and-quadratic-work"]
# Check that the memory is linear in the length, and the work nearly quadratic
kept, cut = ([runs[name] for runs in costs.values()] for name in ("retain", "detach"))
short, middle, long = (run.peak_bytes for run in kept)
assert 1.8 < (long - middle) / (middle - short) < 2.2
assert kept[2].nodes_run > 3.4 * kept[1].nodes_run
assert cut[2].peak_bytes < 1.05 * cut[0].peak_bytes
assert cut[2].nodes_run == 2 * cut[1].nodes_run

# %% [markdown]
# ### Fused Adam hides the in-place error
#
# PyTorch notices a changed weight by its [version](../book/glossary.md#version), a counter that
# goes up with each change. `Adam(fused=True)`, a faster form of Adam, changes the weights but not
# that counter. The lab below trains `Smoother` with `retain_graph=True`, using each kind of Adam.
# In the reference, the nodes save copies of their tensors, which no step can change.


# %% tags=["folded"]
# Compare Adam and fused Adam with a loop that saves copies
def adam(model, criterion, batches):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    retaining(model, criterion, optimizer, batches)


def fused_adam(model, criterion, batches):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, fused=True)
    retaining(model, criterion, optimizer, batches)


def saved_copies(model, criterion, batches):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    hooks = torch.autograd.graph.saved_tensors_hooks
    with hooks(lambda saved: saved.detach().clone(), lambda copy: copy):
        retaining(model, criterion, optimizer, batches)


adam_lab = bt.compare(
    {"fused Adam": fused_adam, "Adam": adam, "saved copies": saved_copies},
    setup=partial(setup, length=8, count=1, device="cpu"),  # not every device has a fused Adam
    reference="saved copies",
)
adam_lab

# %% tags=["check", "shows-fused-adam-is-silently-wrong"]
# Check that fused Adam runs, with wrong gradients
assert "modified by an inplace operation" in adam_lab["Adam"].error.message
assert adam_lab["fused Adam"].verdict == "wrong"
assert adam_lab["fused Adam"].matches["model.layer.weight"].difference > 0.01
assert adam_lab["fused Adam"].matches["model.layer.weight"].detail == "from step 3"

# %% [markdown]
# With fused Adam there is no error, and the gradients are wrong. Backward combines the old outputs
# with the new weights, and no forward pass ever used those together. The lab draws iteration 2, and
# the gradients go wrong one iteration later. The backward is inside `retaining`, and "on demand" marks a saved copy.
#
# ### Detaching a view in place
#
# `detach_()`, with an underscore, changes the tensor itself. It does not work on a
# [view](../book/glossary.md#view), which is a tensor that shares its memory with another one. You
# can have a view without knowing it. For example, this linear layer returns one:

# %%
layer = nn.Linear(4, 4).to(device)
output = layer(torch.ones(2, 3, 4, device=device))

# %% tags=["folded", "shows-in-place-detach-refuses-a-view"]
# Call output.detach_()
with bt.expect_error("Can't detach views in-place"):
    output.detach_()

# %% [markdown]
# The same layer returns no view if its input has two dimensions, or if it has no bias. You do not
# need to remember such details: `output = output.detach()` works in all of these cases.

# %% tags=["check", "shows-which-linear-outputs-are-views"]
# Check when nn.Linear returns a view
for bias in (True, False):
    for shape in [(4,), (2, 4), (2, 3, 4), (2, 2, 3, 4)]:
        output = nn.Linear(4, 4, bias=bias).to(device)(torch.ones(shape, device=device))
        assert output.detach().grad_fn is None
        if bias and len(shape) != 2:
            with bt.expect_error("Can't detach views in-place", brief=True):
                output.detach_()
        else:
            assert output.detach_().grad_fn is None

# %% [markdown]
# ### Is it the data?
#
# Every iteration reads from the same `data` tensor, so one reply on the forum suggested this:
#
# ```diff freeze-the-data
#  for data, targets in batches:
# +    data.requires_grad = False
# ```

# %% tags=["folded"]
# Run the loop with that line
with bt.expect_error("second time", brief=True) as caught:
    lessons.patched(broken, "{{freeze-the-data}}")(**setup())

# %% tags=["check", "shows-freezing-the-data-changes-nothing"]
# Check that the data needed no gradient before, either
assert not any(data.requires_grad for data, _ in setup()["batches"])
assert "second time" in caught.message

# %% [markdown]
# The error is the same, because `requires_grad` was already `False`. Data that has no graph can be
# used any number of times. You should still check your data, because data that came out of a model
# [does have a graph](04-backward-only-once.ipynb#the-short-answer).
#
# ### An easy test can hide a window that is too short
#
# Here is [the task with the bits](#truncated-backpropagation-through-time) again, with a window of
# one item. This time the RNN must name the bit from only two items earlier. The three scores come
# from three random seeds.

# %% tags=["folded"]
# Train with a window of 1 and a delay of 2
easy = [recall_accuracy(1, delay=2, count=20, seed=seed)[-1].item() for seed in range(3)]
print("share of bits named correctly:")
print(*(f"{score:.2f}" for score in easy))

# %% tags=["check", "shows-a-short-delay-hides-the-cost"]
# Check that a short delay can give a good score
assert max(easy) > 0.8

# %% [markdown]
# The score can be good, although no gradient reaches the item where the bit was read. The likely
# reason is that a hidden state keeps traces of the last few inputs even without training. So test
# your window on the longest delay that your model must handle.
#
# ### Further reading
#
# - [`Tensor.detach`](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.detach.html)
#   describes what the detached tensor shares with the original.
# - [`nn.LSTM`](https://docs.pytorch.org/docs/stable/generated/torch.nn.LSTM.html) gives the shapes
#   of `h` and `c`.
# - [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) explains saved
#   tensors, and the check for changes in place.
# - [PyTorch's FAQ](https://docs.pytorch.org/docs/stable/notes/faq.html) lists other reasons why a
#   training loop runs out of memory.
