# ---
# jupyter:
#   chapter:
#     description: Fix "Trying to backward through the graph a second time" when you reuse one
#       model's output for many training steps of another. You need no retain_graph=True, and the
#       encoder still learns.
#     minutes: 30
#     rule: If one encoding feeds many steps, write `leaf = encoding.detach().requires_grad_()`
#       before the inner loop, and use `leaf` in it.
#       After the inner loop, call `encoding.backward(leaf.grad)` once.
#     objectives:
#     - Find the part of the graph that all the losses of an inner loop use.
#     - Cut a graph at a leaf, and resume backward from that leaf's gradient.
#     - Explain why `retain_graph=True` is slow here, and why it needs more memory.
#     - Save memory by running the encoder twice, also when it has dropout.
#     misconceptions:
#     - belief: You must either retain the graph or give up the encoder's gradient.
#       truth: Cut and resume retains nothing, and the encoder gets its whole gradient.
#     - belief: If the loop runs after `detach()`, it is repaired.
#       truth: The encoder has stopped learning, and no error tells you.
#     - belief: Retaining the graph leaks memory in this loop.
#       truth: The peak rises only once, because two encoder graphs exist at the same time.
# ---

# %% [markdown]
# # An expensive encoder: one encoding, many steps

# %% [markdown]
# ## The short answer
#
# > RuntimeError: Trying to backward through the graph a second time
#
# You run a model (here, `encoder`) once, and use its output in many losses. The first `backward()`
# frees tensors that the second one needs. Collect the gradients on a
# [detached](../book/glossary.md#detach) copy of the output (here, `leaf`), and send their sum back
# through the encoder once:
#
# ```diff cut-and-resume
#  encoding = encoder(context)
# +leaf = encoding.detach().requires_grad_()
#  for query, target in queries:
# -    loss = F.mse_loss(head(encoding, query), target)
# +    loss = F.mse_loss(head(leaf, query), target)
#      loss.backward()
#      head_optimizer.step()
#      head_optimizer.zero_grad()
# +encoding.backward(leaf.grad)
#  encoder_optimizer.step()
# ```
#
# Do not leave out `encoding.backward(leaf.grad)`. Without it the loop runs, but the encoder never
# learns. If your code looks different, see
# [which of these is your loop?](../book/index.md#which-of-these-is-your-loop)

# %% tags=["setup"]
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint  # noqa: F401 (a diff below uses it)

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## The loop
#
# A forum question describes two models, where the output of the first is an input of the second.
# The first is very slow, so it runs only once for each example. We call it the *encoder*, and its
# output the *encoding*. The second model, the *head*, is quick. It uses the same encoding many
# times, each time with another input.
#
# Think of an encoder that reads a long text (the `context`), and a head that answers a hundred
# `queries` about it. The head should take an optimizer [step](../book/glossary.md#step) after every
# query. The encoder should accumulate its gradients over all the queries, and then take one step.


# %% tags=["folded"]
# The models and the data: a deep encoder, a small head, and random examples
def tanh_layers(count, width):
    layers = []
    for _ in range(count):
        layers += [nn.Linear(width, width, bias=False), nn.Tanh()]
        nn.init.orthogonal_(layers[-2].weight)  # helps a deep model to learn
    return layers


class Head(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        self.hidden = nn.Sequential(*tanh_layers(depth - 1, width))
        self.out = nn.Linear(width, 1, bias=False)

    def forward(self, features, query):
        return self.out(self.hidden(features * query))


def make_examples(count, queries_each, rows, width):
    """Each target depends on the query, and on facts that are hidden in the context."""
    secret = 4 * torch.randn(width, width) / width**0.5
    examples = []
    for context in torch.randn(count, rows, width):
        facts = torch.sigmoid(context @ secret)
        queries = torch.randn(queries_each, rows, width)
        targets = (facts * queries).sum(2, keepdim=True) / width**0.5
        pairs = list(zip(queries.to(device), targets.to(device)))
        examples.append((context.to(device), pairs))
    return examples


def setup(depths=(12, 1), count=2, queries_each=100, rows=128, width=32, extra=None):
    """`depths` counts the layers of the encoder and of the head, and `count` the examples."""
    encoder = nn.Sequential(*tanh_layers(depths[0], width))
    encoder[-1] = nn.Sigmoid()
    if extra:
        encoder.insert(1, extra())
    head = Head(depths[1], width)
    return {
        "encoder": encoder.to(device),
        "head": head.to(device),
        "encoder_optimizer": torch.optim.SGD(encoder.parameters(), lr=0.2),
        "head_optimizer": torch.optim.SGD(head.parameters(), lr=0.05),
        "examples": make_examples(count, queries_each, rows, width),
    }


tiny = partial(setup, depths=(1, 1), count=1, queries_each=2, rows=4, width=3)


# %%
def broken(encoder, head, encoder_optimizer, head_optimizer, examples):
    for context, queries in examples:
        encoding = encoder(context)
        for query, target in queries:
            loss = F.mse_loss(head(encoding, query), target)
            loss.backward()
            head_optimizer.step()
            head_optimizer.zero_grad()
        encoder_optimizer.step()
        encoder_optimizer.zero_grad()


# %%
lessons.predict(
    "The inner loop computes a new loss for every query. When does this code fail?",
    {
        "On the first query": "No backward has run before this one, so nothing has been freed yet.",
        "On the second query": "The loss is new, but `encoding` is not. The first backward "
        "has already gone through the encoder, and freed the tensors that it saved.",
        "On the second example": "The second example would get a new encoding, but the loop "
        "does not get that far.",
    },
    answer="On the second query",
)

# %% tags=["folded"]
# Run the loop, and count the queries that it reaches
things, head_calls = setup(), []
things["head"].register_forward_hook(lambda *_: head_calls.append(1))

with bt.expect_error("second time") as caught:
    broken(**things)

print(f"The loop stopped at query {len(head_calls)}.")
del things

# %% tags=["check", "shows-shared-encoding-fails-on-second-query"]
# Check that the second query fails
assert "second time" in caught.message
assert len(head_calls) == 2

# %% [markdown]
# ## The graph
#
# PyTorch records each operation as a [node](../book/glossary.md#node) of a
# [graph](../book/glossary.md#graph). Many nodes keep a
# [saved tensor](../book/glossary.md#saved-tensor), a value that they need to compute their
# gradient. Backward frees these tensors as it goes.
#
# To keep the pictures small, each model has only one layer here. `Mm` is a layer's matrix
# multiplication. The encoder ends with `Sigmoid`. The head starts with `Mul`, which multiplies the
# encoding by the query.

# %% tags=["folded"]
# Draw the graph before the first backward, after it, and at the error
lessons.three_states(broken, setup=tiny)

# %% [markdown]
# The first backward does not stop at the head. It goes on through the encoder, and frees the
# encoder's saved tensors too. The second query makes new nodes for the head, but `encoding` still
# leads to the encoder's old nodes. There, `Sigmoid` needs its saved result, which is gone.
#
# Press **Next** to follow the loop, and watch for the line that frees that result.

# %% tags=["folded"]
# Follow the broken loop line by line
replay = bt.replay(broken, setup=tiny)
replay

# %% tags=["check", "shows-replay-ends-in-the-error"]
# Check that the replay ends in the error
assert "second time" in replay.error.message

# %% [markdown]
# ## The fix
#
# The encoder needs only one thing from each query: the gradient of the loss with respect to
# `encoding`. You can add up these gradients first, and send their sum through the encoder once. We
# call this [cut and resume](../book/glossary.md#cut-and-resume).


# %%
def cut_and_resume(encoder, head, encoder_optimizer, head_optimizer, examples):
    for context, queries in examples:
        encoding = encoder(context)
        leaf = encoding.detach().requires_grad_()  # cut
        for query, target in queries:
            loss = F.mse_loss(head(leaf, query), target)
            loss.backward()
            head_optimizer.step()
            head_optimizer.zero_grad()
        encoding.backward(leaf.grad)  # resume
        encoder_optimizer.step()
        encoder_optimizer.zero_grad()


# %% [markdown]
# 1. **Cut.** [`detach()`](../book/glossary.md#detach) gives a tensor with the same values and no
#    graph behind it. Such a tensor is a [leaf](../book/glossary.md#leaf), and backward stops there.
#    `requires_grad_()` tells PyTorch to keep the gradient that arrives.
# 2. **Collect.** Each `loss.backward()` runs through the head only, and adds to `leaf.grad`. The
#    leaf belongs to no optimizer, so `zero_grad()` does not clear this sum.
# 3. **Resume.** `encoding.backward(leaf.grad)` starts a backward at `encoding`, and passes the
#    sum on to the encoder. Its saved tensors are still there, because no backward has used them.
#
# The encoder gets the same gradient as if you had sent each query's gradient through it separately.
# That is because backward is linear: if the encoder's backward multiplies a gradient by 3, then
# 3a + 3b is the same as 3(a + b). There is one condition: the inner loop
# [must not change the encoder's weights](#if-the-two-models-share-a-layer).
#
# Does it learn? We train the models twice from the same start: once with this fix, and once with
# only a plain `detach()` on the encoding.

# %% tags=["folded"]
# Train with cut and resume and with a plain detach(), and plot both
only_detach = lessons.patched(broken, "{{detach}}")


def learning_curves(loop):
    torch.manual_seed(0)
    things = setup(count=101, queries_each=10, rows=64, width=8)
    encoder, head = things["encoder"], things["head"]
    (context, queries), *examples = things.pop("examples")
    start = nn.utils.parameters_to_vector(encoder.parameters()).detach()
    losses, moved = [], []
    for next_examples in [[], *([each] for each in examples)]:
        loop(**things, examples=next_examples)
        with torch.no_grad():
            encoding = encoder(context)
            errors = [F.mse_loss(head(encoding, query), target) for query, target in queries]
            weights = nn.utils.parameters_to_vector(encoder.parameters())
        losses.append(torch.stack(errors).mean().item())
        moved.append((weights - start).norm().item())
    return losses, moved


curves = {
    "cut and resume": learning_curves(cut_and_resume),
    "plain detach()": learning_curves(only_detach),
}
with lessons.plot(
    "With cut and resume, the loss keeps falling and the encoder's weights move. "
    "With a plain detach, the loss soon stops falling and the encoder's weights never move.",
    panels=2,
) as (left, right):
    for name, (losses, moved) in curves.items():
        left.plot(losses, label=name)
        right.plot(moved, label=name)
    left.set(title="Loss on an unseen example", xlabel="examples trained on", ylabel="loss")
    left.set_ylim(bottom=0)
    right.set(
        title="Change in the encoder's weights",
        xlabel="examples trained on",
        ylabel="distance from the start",
    )
    left.legend()
    right.legend()
del left, right  # later figures search every variable for tensors, and these are large

# %% tags=["check", "shows-repaired-model-learns"]
# Check that both losses fall, and that only cut and resume trains the encoder
(repaired, repaired_moved), (detached, detached_moved) = curves.values()
assert repaired[-1] < 0.2 * repaired[0] and repaired[-1] < 0.5 * detached[-1]
assert detached[10] < 0.7 * detached[0] and detached[-1] > 0.8 * detached[10]
assert max(detached_moved) == 0 and repaired_moved[-1] > 0.5

# %% [markdown]
# The plots show the loss, and how far the encoder's weights have moved. Both losses fall at first,
# because the head learns in both loops. That makes the plain `detach()` look like a fix. But its
# encoder never changes, so its loss soon stops falling.
#
# ## The tempting fixes
#
# Three other edits also make the error go away. The reply on the forum offers the first two.
#
# **Retain the graph**, as the error message advises. Backward then frees nothing.
#
# ```diff retain
# -loss.backward()
# +loss.backward(retain_graph=True)
# ```
#
# **Detach the encoding**, and do nothing else. This is the dashed line in the pictures above.
#
# ```diff detach
# -encoding = encoder(context)
# +encoding = encoder(context).detach()
# ```
#
# **Recompute the encoding** for every query, which is what the forum user wanted to avoid. Each
# loss then has a whole graph of its own, so its gradients are certainly right. We use this loop as
# the [reference](../book/glossary.md#reference) for the others.
#
# ```diff recompute
# -encoding = encoder(context)
#  for query, target in queries:
# +    encoding = encoder(context)
# ```

# %%
lessons.predict(
    "Which loops give the same gradients as the reference?",
    {
        "Only cut and resume": "Retaining the graph is right too. It adds up the same "
        "gradients, but it does much more work.",
        "Retaining, and cut and resume": "They add up the same gradients. They differ in how "
        "often backward runs through the encoder.",
        "Retaining, detaching, and cut and resume": "After a plain `detach()`, no path leads "
        "from a loss to the encoder.",
    },
    answer="Retaining, and cut and resume",
)

# %% [markdown]
# Tick a box to edit the loop, and see which nodes backward reaches. With **Detach the encoding**,
# look for the encoder in the graph: it is not there.

# %% tags=["folded"]
# Run the loop with every combination of three edits
retain = lessons.patched(broken, "{{retain}}")
recompute = lessons.patched(broken, "{{recompute}}")

bench = lessons.workbench(
    broken,
    {
        "Detach the encoding": {"encoder(context)": "encoder(context).detach()"},
        "Cut and resume": {
            "for query, target in queries:": "leaf = encoding.detach().requires_grad_()\n"
            "for query, target in queries:",
            "head(encoding, query)": "head(leaf, query)",
            "encoder_optimizer.step()": "encoding.backward(leaf.grad)\nencoder_optimizer.step()",
        },
        "Retain the graph": {"loss.backward()": "loss.backward(retain_graph=True)"},
    },
    setup=tiny,
    reference=recompute,
    reference_is="the loop that recomputes the encoding for every query",
)
bench

# %% tags=["check", "shows-cutting-without-resuming-is-wrong"]
# Check that a cut is right only together with the resume
assert bench["Cut and resume"].verdict == "same"
only_cut = lessons.patched(cut_and_resume, "-encoding.backward(leaf.grad)  # resume")
checked = bt.compare({"cut": only_cut, "recompute": recompute}, setup=tiny, reference="recompute")
for result in (checked["cut"], bench["Detach the encoding"]):
    assert result.verdict == "wrong" and result.gradients["encoder.0.weight"] == "missing"
assert "does not require grad" in bench["Detach the encoding", "Cut and resume"].error.message

# %% [markdown]
# If you tick **Detach the encoding** and **Cut and resume** together, you get
# [another error](12-diagnose-your-code.ipynb#the-loss-has-no-graph). You have detached `encoding`
# itself, so there is no graph to resume. In cut and resume, `encoding` keeps its graph and only
# `leaf` has none.
#
# To see what each fix costs, we need a larger model. In the next figure the encoder has twelve
# layers, and there are two examples with 25 queries each. The last column counts the nodes that
# backward ran.

# %% tags=["folded"]
# Compare the gradients and the costs of all five loops
lab = bt.compare(
    {
        "broken": broken,
        "retain": retain,
        "detach": only_detach,
        "recompute": recompute,
        "cut and resume": cut_and_resume,
    },
    setup=partial(setup, queries_each=25),
    reference="recompute",
)
lab

# %% [markdown]
# **Detaching is wrong**, unless you [want a frozen encoder](#if-the-encoder-should-not-train). The
# encoder gets no gradient, and its optimizer skips such parameters with no error and no warning.
#
# **Retaining is right, but wasteful.** It runs the encoder forward only once, but it still runs it
# backward for every query. It also
# [needs more memory](#why-retaining-the-graph-needs-more-memory).
#
# Here is how often each loop runs the encoder for one example with a hundred queries. The times in
# seconds come from a model with wider layers, and they will be different on your computer.


# %% tags=["folded"]
# Count the passes through the encoder, and time two of the loops
def encoder_passes(loop):
    things, passes = setup(count=1), []
    first_layer = things["encoder"][0]
    first_layer.register_forward_hook(lambda *_: passes.append("forward"))
    first_layer.weight.register_hook(lambda _: passes.append("backward"))
    loop(**things)
    return passes.count("forward"), passes.count("backward")


def best_seconds(loop):
    things, times = setup(count=1, width=192), []
    for _ in range(2):
        start = time.perf_counter()
        loop(**things)
        things["encoder"][0].weight.sum().item()  # waits until a GPU has finished
        times.append(time.perf_counter() - start)
    return min(times)


passes = {}
print("Encoder runs:  forward backward")
for name, loop in [
    ("recompute", recompute),
    ("retain", retain),
    ("cut and resume", cut_and_resume),
]:
    forward, backward = passes[name] = encoder_passes(loop)
    print(f"{name:14}{forward:8}{backward:9}")

slow, fast = best_seconds(retain), best_seconds(cut_and_resume)
print(f"\nTime with retain:         {slow:.2f} s\nTime with cut and resume: {fast:.2f} s")

# %% tags=["check", "shows-recompute-encodes-for-every-query"]
# Check that recomputing runs the encoder both ways for every query
assert passes["recompute"] == (100, 100)

# %% tags=["check", "shows-retaining-is-right-and-repeats-the-encoder-backward"]
# Check that retaining is right, and runs the encoder backward for every query
assert lab["retain"].verdict == "same" and lab["retain"].waste
assert passes["retain"] == (1, 100)

# %% tags=["check", "shows-detach-silently-starves-the-encoder"]
# Check that after a plain detach() no encoder parameter gets a gradient
statuses = lab["detach"].gradients
assert lab["detach"].error is None and lab["detach"].verdict == "wrong"
assert {statuses[name] for name in statuses if name.startswith("encoder.")} == {"missing"}

# %% tags=["check", "shows-cut-and-resume-matches-with-one-encoder-backward"]
# Check that cut and resume is right and cheap, both as printed and as the short answer's diff
assert lab["cut and resume"].verdict == "same"
assert passes["cut and resume"] == (1, 1)
assert lab["retain"].nodes_run > 5 * lab["cut and resume"].nodes_run

advised = lessons.patched(broken, "{{cut-and-resume}}")
checked = bt.compare(
    {"advised": advised, "recompute": recompute},
    setup=partial(setup, depths=(2, 1), queries_each=3),
    reference="recompute",
)
assert checked["advised"].verdict == "same"

# %% [markdown]
# ## Key points
#
# - Losses that use the same encoding all lead to the same encoder nodes. The first backward frees
#   the tensors that those nodes saved.
# - To fix it, write `leaf = encoding.detach().requires_grad_()` before the inner loop, and compute
#   the losses from `leaf`. After that loop, call `encoding.backward(leaf.grad)` once.
# - A plain `detach()` removes the error, but the encoder stops learning.
# - `retain_graph=True` gives the right gradients here. But it runs backward through the encoder for
#   every query, and it needs more memory.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### An encoder with two outputs
#
# This encoder returns two tensors, `scale` and `shift`. Both come from the same deep stack of
# layers. The loop below has the right gradients, but it is slow. Rewrite it so that it gets the same
# gradients without `retain_graph=True`. Backward may run at most 300 nodes in total.


# %% tags=["starter"]
def train(encoder, head, encoder_optimizer, head_optimizer, examples):
    for context, queries in examples:
        scale, shift = encoder(context)
        for query, target in queries:
            loss = F.mse_loss(head(scale * query + shift), target)
            loss.backward(retain_graph=True)
            head_optimizer.step()
            head_optimizer.zero_grad()
        encoder_optimizer.step()
        encoder_optimizer.zero_grad()


lessons.check("06-two-outputs", train)

# %% [markdown] tags=["hint"]
# You need two leaves, but you can resume only once: a second call would go through the same layers
# again. `torch.autograd.backward` takes a list of tensors and a list of their gradients.


# %% tags=["solution"]
def train(encoder, head, encoder_optimizer, head_optimizer, examples):
    for context, queries in examples:
        outputs = encoder(context)
        scale, shift = (each.detach().requires_grad_() for each in outputs)
        for query, target in queries:
            loss = F.mse_loss(head(scale * query + shift), target)
            loss.backward()
            head_optimizer.step()
            head_optimizer.zero_grad()
        torch.autograd.backward(outputs, [scale.grad, shift.grad])
        encoder_optimizer.step()
        encoder_optimizer.zero_grad()


lessons.check("06-two-outputs", train)

# %% [markdown] tags=["solution"]
# You must cut every path from the loss to the encoder, so each output gets its own leaf. One
# backward then starts from both outputs. It adds their gradients where the two paths meet, and runs
# the encoder's layers only once.

# %% [markdown] tags=["exercise"]
# ### Four pages, and memory for only one
#
# Now the context is a list of four pages, and the encoding is the sum of the four pages' encodings.
# The loop already cuts and resumes, but it keeps four encoder graphs in memory at once. Rewrite it
# so that it gets the same gradients with at most 1.5 MiB of
# [tensor memory](../book/glossary.md#tensor-memory). The encoder has no dropout and no batch norm.


# %% tags=["starter"]
def train(encoder, head, encoder_optimizer, head_optimizer, examples):
    for pages, queries in examples:
        encoding = sum(encoder(page) for page in pages)
        leaf = encoding.detach().requires_grad_()
        for query, target in queries:
            F.mse_loss(head(leaf * query), target).backward()
            head_optimizer.step()
            head_optimizer.zero_grad()
        encoding.backward(leaf.grad)
        encoder_optimizer.step()
        encoder_optimizer.zero_grad()


lessons.check("06-four-pages", train)

# %% [markdown] tags=["hint"]
# [Encode twice](#encode-twice-to-save-more-memory): first under `torch.no_grad()`, and again after
# the inner loop. The second time, you can take one page at a time. Which gradient does a sum pass to
# each of its terms?


# %% tags=["solution"]
def train(encoder, head, encoder_optimizer, head_optimizer, examples):
    for pages, queries in examples:
        with torch.no_grad():
            leaf = sum(encoder(page) for page in pages)
        leaf.requires_grad_()
        for query, target in queries:
            F.mse_loss(head(leaf * query), target).backward()
            head_optimizer.step()
            head_optimizer.zero_grad()
        for page in pages:
            encoder(page).backward(leaf.grad)
        encoder_optimizer.step()
        encoder_optimizer.zero_grad()


lessons.check("06-four-pages", train)

# %% [markdown] tags=["solution"]
# A sum passes its gradient unchanged to each term, so every page resumes from `leaf.grad`. Each
# backward frees one page's saved tensors before the next page is encoded, and the encoder's `.grad`
# adds up the four results.

# %% [markdown]
# ## Going further
#
# ### The repaired loop, line by line
#
# Follow the repaired loop, and watch the result that `Sigmoid` saved. It is still held after both
# queries, and only `encoding.backward(leaf.grad)` frees it. There is only one `leaf`, made before
# the inner loop. Like a parameter, it is drawn in each iteration that uses it.

# %% tags=["folded"]
# Follow the repaired loop line by line
repaired_replay = bt.replay(cut_and_resume, setup=tiny)
repaired_replay

# %% tags=["check", "shows-fixed-replay-runs"]
# Check that this replay ends without an error
assert repaired_replay.error is None

# %% [markdown]
# ### If the encoder should not train
#
# If your encoder is pretrained and should stay as it is (it is *frozen*), you have nothing to
# resume. Change the broken loop so that it encodes under `torch.no_grad()`. PyTorch then builds no
# graph for the encoder, and only the head learns.
#
# ```diff frozen
# -encoding = encoder(context)
# +with torch.no_grad():
# +    encoding = encoder(context)
# ```


# %% tags=["check", "shows-no-grad-trains-the-head-alone"]
# Check the head's gradients against recomputing with an encoder that takes no step
def head_alone(encoder, head, head_optimizer, examples):
    no_step = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    recompute(encoder.requires_grad_(False), head, no_step, head_optimizer, examples)


checked = bt.compare(
    {"frozen": lessons.patched(broken, "{{frozen}}"), "head alone": head_alone},
    setup=partial(setup, depths=(2, 1), queries_each=3),
    reference="head alone",
)
assert checked["frozen"].verdict == "same"
assert checked["frozen"].gradients["head.out.weight"] == "same"

# %% [markdown]
# ### If the two models share a layer
#
# Cut and resume needs the encoder's weights to stay the same until you resume. If the head uses one
# of the encoder's layers (*tied weights*), the head's steps change that layer too early. When the
# encoder's graph has saved that weight, `encoding.backward(leaf.grad)` raises
# [the in-place error](02-what-retain-graph-costs.ipynb#the-in-place-error). When the graph has not
# saved that weight, you get no error, but the gradients differ from the reference's. So do not use
# cut and resume with tied weights. Here is the error:


# %% tags=["folded"]
# Give the head one of the encoder's layers, and run the repaired loop
def tied(layer):
    things = setup(depths=(2, 2), count=1, queries_each=2, rows=4, width=3)
    things["head"].hidden[0] = things["encoder"][layer]
    things["head_optimizer"] = torch.optim.SGD(things["head"].parameters(), lr=0.05)
    return things


with bt.expect_error("modified by an inplace operation", brief=True) as caught:
    cut_and_resume(**tied(2))

# %% tags=["check", "shows-a-shared-layer-breaks-resuming"]
# Check the error, and that a tied first layer, whose weight is not saved, goes wrong silently
assert "modified by an inplace operation" in caught.message
checked = bt.compare(
    {"cut and resume": cut_and_resume, "recompute": recompute},
    setup=partial(tied, 0),
    reference="recompute",
)
assert checked["cut and resume"].verdict == "wrong"

# %% [markdown]
# ### Why retaining the graph needs more memory
#
# The forum user's loop did run with `retain_graph=True`, but it used much more memory.

# %%
lessons.predict(
    "With `retain_graph=True`, how does the peak memory change from one example to the next?",
    {
        "It stays flat": "`encoding` and `loss` still hold the old graph while the encoder "
        "runs on the next example.",
        "It jumps once, then stays flat": "The old encoder graph still exists while the next "
        "one is built. After that it is released, so there are never three.",
        "It grows with every example": "For that, each graph would have to lead to the one "
        "before it. These examples do not depend on each other.",
    },
    answer="It jumps once, then stays flat",
)


# %% tags=["folded"]
# Measure the peak memory over five examples
def memory_by_example(encoder_layers, queries_each):
    return lessons.explore_memory(
        {"retain": retain, "cut and resume": cut_and_resume},
        setup=partial(
            setup, depths=(encoder_layers, 1), count=5, queries_each=queries_each, rows=512
        ),
        every=queries_each,
        unit="example",
    )


explorer = lessons.rerun(memory_by_example, encoder_layers=[16, 24, 32], queries_each=[2, 4, 8])
explorer

# %% [markdown]
# In `encoding = encoder(context)`, Python runs the right side first. Until that has finished,
# `encoding` and `loss` still hold the previous example's graph, with all its saved tensors. So from
# the second example on, two encoder graphs are in memory at once. In
# [the next chapter](07-error-or-out-of-memory.ipynb#the-short-answer), the same jump makes a loop
# run out of memory.
#
# The forum user solved this by releasing the retained graph, but did not post the final code. We
# guess that it was one of these two edits to the loop that retains the graph. The first, "free on
# last", lets the last backward free the saved tensors:
#
# ```diff free-on-last
# -for query, target in queries:
# +for number, (query, target) in enumerate(queries, start=1):
#      loss = F.mse_loss(head(encoding, query), target)
# -    loss.backward(retain_graph=True)
# +    loss.backward(retain_graph=number < len(queries))
# ```
#
# The second, "delete both", deletes the two variables that hold the graph:
#
# ```diff delete-variables
# +del loss, encoding
#  encoder_optimizer.step()
# ```

# %% tags=["folded"]
# Compare both edits with plain retaining
free_on_last = lessons.patched(retain, "{{free-on-last}}")
delete_variables = lessons.patched(retain, "{{delete-variables}}")

loops = {"retain": retain, "free on last": free_on_last, "delete both": delete_variables}
released = bt.compare(
    loops | {"recompute": recompute},
    setup=partial(setup, depths=(10, 1), queries_each=2, rows=512),
    reference="recompute",
)
print(f"{'':12} peak, KiB  nodes run")
for name in loops:
    print(f"{name:12}{released[name].peak_bytes // 1024:10,}{released[name].nodes_run:11,}")

# %% tags=["check", "shows-retained-peak-jumps-once"]
# Check that the peak jumps once with plain retaining, and not with the other loops
assert explorer.result.shapes == {"retain": "jumps once", "cut and resume": "flat"}
freeing = lessons.explore_memory(
    {"free on last": free_on_last},
    setup=partial(setup, depths=(10, 1), count=4, queries_each=2, rows=512),
    every=2,
)
assert freeing.shapes == {"free on last": "flat"}

# %% tags=["check", "shows-releasing-cures-memory-not-work"]
# Check that both edits are right, lower the peak, and save no work
for name in ("free on last", "delete both"):
    assert released[name].verdict == "same"
    assert released[name].peak_bytes < 0.8 * released["retain"].peak_bytes
    assert released[name].nodes_run == released["retain"].nodes_run

# %% [markdown]
# Both edits give the right gradients, and both lower the peak. But they save no work, because
# backward still runs through the encoder for every query.
#
# ### Encode twice to save more memory
#
# Cut and resume keeps the encoder's saved tensors during the whole inner loop, although nothing uses
# them there. If memory is short, change the repaired loop: encode without a graph first, and encode
# again when `leaf.grad` is ready. This costs one more forward pass for each example.
#
# ```diff encode-twice
# -encoding = encoder(context)
# +with torch.no_grad():
# +    encoding = encoder(context)
#  ...
# -encoding.backward(leaf.grad)  # resume
# +encoder(context).backward(leaf.grad)  # resume
# ```
#
# If your encoder has dropout, this edit alone gives wrong gradients, so read
# [the next section](#encoding-twice-with-dropout) too. How much memory you save depends on how many
# layers each model has. The plots compare three cases.

# %% tags=["folded"]
# Measure the peak memory of four loops, with twelve layers split in three ways
encode_twice = lessons.patched(cut_and_resume, "{{encode-twice}}")

loops = {
    "retain": retain,
    "free on last": free_on_last,
    "cut and resume": cut_and_resume,
    "encode twice": encode_twice,
}
splits = {"Deep encoder": (10, 2), "Equal depth": (6, 6), "Deep head": (2, 10)}
peak = {}
for split, depths in splits.items():
    sized = partial(setup, depths=depths, queries_each=2, rows=512)
    peaks = lessons.explore_memory(loops, setup=sized).peaks
    peak[split] = {name: max(values) / 2**20 for name, values in peaks.items()}

with lessons.plot(
    "Peak memory of four loops, for a deep encoder, equal depths and a deep head. "
    "Retaining always needs the most, and encoding twice the least.",
    panels=3,
    size=(3.3, 1.8),
) as panels:
    for axes, (split, row) in zip(panels, peak.items()):
        axes.bar_label(axes.barh(list(row), list(row.values())), fmt="%.1f", padding=3)
        axes.invert_yaxis()
        axes.set(title=split, xlabel="peak memory, MiB", xlim=(0, 1.2 * max(row.values())))
del panels, axes

# %% tags=["check", "shows-encoding-twice-needs-least-memory"]
# Check that encoding twice is right, needs the least memory, and gains most at equal depth
checked = bt.compare(
    {"encode twice": encode_twice, "recompute": recompute},
    setup=partial(setup, depths=(2, 1), queries_each=2),
    reference="recompute",
)
assert checked["encode twice"].verdict == "same"
assert all(row["encode twice"] == min(row.values()) for row in peak.values())
assert all(row["retain"] == max(row.values()) for row in peak.values())
kept = {split: row["encode twice"] / row["cut and resume"] for split, row in peak.items()}
assert kept["Equal depth"] == min(kept.values()) < 0.8

# %% tags=["check", "shows-retaining-also-overlaps-head-graphs"]
# Check that with a deep head, freeing on the last query hardly helps
row = peak["Deep head"]
assert row["free on last"] > 0.9 * row["retain"]
assert row["cut and resume"] < 0.7 * row["free on last"]

# %% [markdown]
# Encoding twice never holds the saved tensors of both models at once. So, compared with cut and
# resume, it helps most when the two models are equally deep. If one model is much deeper than the
# other, it saves little.
#
# With a deep head, the edit "free on last" from the previous section saves little memory. There,
# each retained `loss` keeps the *head's* saved tensors while the next query runs, so two head
# graphs are in memory at once.
#
# ### Encoding twice with dropout
#
# Dropout sets some values to zero at random. The pattern of zeros is the *mask*, and every forward
# pass chooses a new one. If you encode twice, you collect the gradient for one mask, and then send
# it through another. No error appears, but the encoder's gradients are wrong.
#
# The safest way to encode twice is PyTorch's `checkpoint`, from `torch.utils.checkpoint`. It does
# not keep the encoder's inner results. When backward needs them, it runs the encoder again with the
# same random numbers. Make only this one change to the repaired loop of [The fix](#the-fix):
#
# ```diff checkpoint
# -encoding = encoder(context)
# +encoding = checkpoint(encoder, context, use_reentrant=False)
# ```
#
# Or you can keep the edit with `torch.no_grad()`, and add to it. `torch.random.fork_rng` puts the
# random state back when its block ends, so the second pass gets the same mask. This works only if
# the inner loop uses no random numbers, so the head must have no dropout.
#
# ```diff fork-rng
# -with torch.no_grad():
# +gpus = [context.device] if context.is_cuda else []
# +with torch.no_grad(), torch.random.fork_rng(gpus):
#      encoding = encoder(context)
# ```
#
# To check these loops, we need a reference that uses the same masks, one for each example. So here
# the reference is the loop with `retain_graph=True`. The loop that recomputes the encoding has a
# new mask for each query. That is a valid way to train, but we cannot compare its gradients.

# %% tags=["folded"]
# Compare the loops on an encoder with dropout
checkpointed = lessons.patched(cut_and_resume, "{{checkpoint}}")
forked = lessons.patched(encode_twice, "{{fork-rng}}")

small = partial(setup, depths=(2, 1), queries_each=2, width=8)
with_dropout = partial(small, extra=partial(nn.Dropout, 0.3))
loops = {
    "cut and resume": cut_and_resume,
    "encode twice": encode_twice,
    "checkpoint": checkpointed,
    "fork_rng": forked,
}
dropout_lab = bt.compare(loops | {"retain": retain}, setup=with_dropout, reference="retain")
for name in loops:
    result = dropout_lab[name]
    off = result.matches["encoder.0.weight"].difference
    print(f"{name:16}{'right' if result.verdict == 'same' else f'wrong, {off:.0%} off'}")

# %% tags=["check", "shows-dropout-needs-the-random-state-replayed"]
# Check that encoding twice needs the same mask, and that recomputing draws other masks
assert dropout_lab["encode twice"].verdict == "wrong"
assert dropout_lab["encode twice"].matches["encoder.0.weight"].difference > 0.1
for name in ("cut and resume", "checkpoint", "fork_rng"):
    assert dropout_lab[name].verdict == "same"


def first_two_encodings(loop, things):
    seen = []
    things["encoder"].register_forward_hook(lambda _, __, output: seen.append(output.detach()))
    loop(**things)
    return seen[:2]


assert torch.allclose(*first_two_encodings(forked, with_dropout()))
assert not torch.allclose(*first_two_encodings(recompute, with_dropout()))


# %% tags=["check", "shows-checkpoint-also-suits-a-head-with-dropout"]
# Check that dropout in the head defeats fork_rng and not checkpoint, which also saves memory
def dropout_in_both():
    things = with_dropout()
    things["head"].hidden.append(nn.Dropout(0.3))
    return things


assert not torch.allclose(*first_two_encodings(forked, dropout_in_both()))
checked = bt.compare(
    {"checkpoint": checkpointed, "retain": retain}, setup=dropout_in_both, reference="retain"
)
assert checked["checkpoint"].verdict == "same"

sized = partial(setup, depths=(6, 6), queries_each=2, rows=512)
peaks = lessons.explore_memory({"checkpoint": checkpointed}, setup=sized).peaks
assert max(peaks["checkpoint"]) / 2**20 < 0.85 * peak["Equal depth"]["cut and resume"]

# %% [markdown]
# Only "encode twice" is wrong, because its second pass gets a different mask. Plain cut and resume
# runs the encoder once, so dropout is no problem for it.
#
# ### Encoding twice with batch norm
#
# In training mode, batch norm updates its running mean and variance in every forward pass, even
# under `torch.no_grad()`. If you encode twice, each example updates them twice. Neither
# `checkpoint` nor `fork_rng` prevents that. The table counts the updates in each loop:

# %% tags=["folded"]
# Count batch norm's updates over three examples
updates = {}
print("Updates for 3 examples")
for name, loop in loops.items():
    things = small(count=3, extra=partial(nn.BatchNorm1d, 8))
    loop(**things)
    updates[name] = things["encoder"][1].num_batches_tracked.item()
    print(f"{name:16}{updates[name]}")

# %% tags=["check", "shows-batch-norm-updates-twice"]
# Check that every way of encoding twice doubles the updates
assert list(updates.values()) == [3, 6, 6, 6]

# %% [markdown]
# ### Mixed precision
#
# `torch.autocast` runs some operations in 16 bits to save time. The encoding may then be a 16-bit
# tensor, and if it is, `leaf.grad` is one too. A long sum in 16 bits loses its small terms, so
# [the leaf must be float32](11-cpu-and-gpu.ipynb#cut-and-resume-in-mixed-precision).
#
# ### Further reading
#
# - [`Tensor.backward`](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.backward.html)
#   describes the `gradient` argument, which is how you resume.
# - [`torch.autograd.backward`](https://docs.pytorch.org/docs/stable/generated/torch.autograd.backward.html)
#   resumes from several tensors at once.
# - [`torch.utils.checkpoint`](https://docs.pytorch.org/docs/stable/checkpoint.html) explains how the
#   random state is stored and restored.
# - [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) covers saved
#   tensors and leaves.
