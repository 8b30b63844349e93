# ---
# jupyter:
#   chapter:
#     description: Five broken PyTorch training loops to repair, with no label on the cause.
#       Practise on "Trying to backward through the graph a second time" and on silent bugs.
#     minutes: 50
#     rule: A loop is repaired when its gradients match a reference, not when the error goes away.
#     objectives:
#     - Find the cause in a loop that you have not seen before.
#     - Choose a repair from what the loop is meant to compute.
#     - Test the gradients of a loop that raises no error.
#     misconceptions:
#     - The bug is on the line that raises. That line is where backward found it.
#     - Once the error is gone, the loop is right. It may still compute other gradients.
# ---

# %% [markdown]
# # Bug hunts
#
# In the earlier chapters, the title told you what to look for. Your own code will not. Here are
# five broken loops, from easier to harder, each with only a description of what it should do.
#
# Edit a cell and run it. Its check runs your function on small models and made-up data, and
# compares the gradients at every optimizer step with a reference. Keep the function's arguments,
# the order of the batches and the constants as they are. To look inside a run, add a `print` or a
# `display(bt.draw(loss))` to the function.

# %% [markdown] tags=["slide"]
# ## How to hunt
#
# 1. Read what the loop should compute, and run it as it is.
# 2. Note what goes wrong, and in which iteration.
# 3. Draw that iteration's graph. Is anything there that should not be? Is anything missing?
# 4. Say the cause in one sentence before you edit.
# 5. Change one thing, and check the gradients.

# %% [markdown] tags=["teacher"]
# Let pairs work, one typing and one predicting. Ask for the one-sentence cause before any edit, and
# leave this slide up. The first three hunts fit in half an hour; the last two can be homework.

# %% tags=["setup"]
import copy

import torch
import torch.nn.functional as F
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## The hunts

# %% [markdown] tags=["exercise"]
# ### 1. Pictures and captions
#
# Two models learn to match each picture with its caption. `optimizer` trains both of them, and
# `log_scale` too.


# %% tags=["starter"]
def train(picture_model, caption_model, log_scale, optimizer, batches):
    scale = log_scale.exp()
    partners = torch.arange(8, device=device)
    for pictures, captions in batches:
        left = F.normalize(picture_model(pictures))
        right = F.normalize(caption_model(captions))
        loss = F.cross_entropy(scale * left @ right.T, partners)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("13-hunt-1", train)

# %% [markdown] tags=["hint"]
# Draw the loss just before backward in each iteration, and compare the pictures.


# %% tags=["solution"]
def train(picture_model, caption_model, log_scale, optimizer, batches):
    partners = torch.arange(8, device=device)
    for pictures, captions in batches:
        scale = log_scale.exp()
        left = F.normalize(picture_model(pictures))
        right = F.normalize(caption_model(captions))
        loss = F.cross_entropy(scale * left @ right.T, partners)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("13-hunt-1", train)

# %% [markdown] tags=["solution"]
# The carrier was `scale`. It was computed once from a parameter, so all iterations shared one `exp`
# node, whose saved result the first backward freed. Its value also never followed the parameter.
# Detaching it would stop `log_scale` from training. `partners` has no graph, and can stay outside.

# %% [markdown] tags=["exercise"]
# ### 2. The weather station
#
# A model predicts tomorrow's temperature from today's readings. `optimizer` trains `body` and
# `head`, with one step for each batch. The predictions are computed as intended.


# %% tags=["starter"]
class Forecaster(nn.Module):
    def __init__(self, body, head):
        super().__init__()
        self.body, self.head = body, head
        self.register_buffer("level", torch.zeros(8))

    def forward(self, readings):
        features = torch.tanh(self.body(readings))
        prediction = self.head(features - self.level)
        self.level = 0.9 * self.level + 0.1 * features.mean(dim=0)
        return prediction


def train(body, head, optimizer, batches):
    model = Forecaster(body, head).to(device)
    for readings, temperatures in batches:
        loss = F.mse_loss(model(readings), temperatures)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("13-hunt-2", train)

# %% [markdown] tags=["hint"]
# In the picture of the failing iteration, start at the loss. Follow each path back, and match every
# node to the line that made it.


# %% tags=["solution"]
class Forecaster(nn.Module):
    def __init__(self, body, head):
        super().__init__()
        self.body, self.head = body, head
        self.register_buffer("level", torch.zeros(8))

    def forward(self, readings):
        features = torch.tanh(self.body(readings))
        prediction = self.head(features - self.level)
        self.level = 0.9 * self.level + 0.1 * features.detach().mean(dim=0)
        return prediction


def train(body, head, optimizer, batches):
    model = Forecaster(body, head).to(device)
    for readings, temperatures in batches:
        loss = F.mse_loss(model(readings), temperatures)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("13-hunt-2", train)

# %% [markdown] tags=["solution"]
# The carrier was `model.level`, a running mean that took each batch's graph into the next forward
# pass. Being a buffer does not detach a tensor. Detach only what goes into the mean: the prediction
# still needs the graph of `features`. [Graphs that hide](08-graphs-that-hide.ipynb) has more places
# to look.

# %% [markdown] tags=["exercise"]
# ### 3. The maze
#
# An agent learns the values of its four moves by fitted Q-iteration. Each round works out a goal
# for every recorded move, then takes three regression steps towards those goals.


# %% tags=["starter"]
def train(network, optimizer, rounds):
    for states, moves, rewards, next_states in rounds:
        network.eval()
        best = network(next_states).max(dim=1).values
        goals = rewards + 0.9 * best
        network.train()
        for _ in range(3):
            values = network(states).gather(1, moves[:, None])[:, 0]
            loss = F.smooth_l1_loss(values, goals)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


lessons.check("13-hunt-3", train)

# %% [markdown] tags=["hint"]
# Write the gradient of one step on paper, from the description alone. Then compare it with the
# graph of the very first loss. More than one edit removes the error.


# %% tags=["solution"]
def train(network, optimizer, rounds):
    for states, moves, rewards, next_states in rounds:
        network.eval()
        with torch.no_grad():
            best = network(next_states).max(dim=1).values
            goals = rewards + 0.9 * best
        network.train()
        for _ in range(3):
            values = network(states).gather(1, moves[:, None])[:, 0]
            loss = F.smooth_l1_loss(values, goals)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


lessons.check("13-hunt-3", train)

# %% [markdown] tags=["solution"]
# The carrier was `goals`. They came from the network, and `eval()` does not stop autograd from
# recording. Even the first step was wrong, because its gradient also pulled the goals towards the
# values. The repair of the first hunt, moving the lines into the inner loop, removes the error and
# keeps that wrong gradient. A regression target is data, so make it without a graph.

# %% [markdown] tags=["exercise"]
# ### 4. The forger and the judge
#
# For each batch, the forger takes one step to lower `forger_loss`. Then the judge takes one step to
# lower `judge_loss`, on the real samples and those same forgeries.


# %% tags=["starter"]
def train(forger, judge, forger_optimizer, judge_optimizer, batches):
    for noise, real in batches:
        forged = forger(noise)

        forger_loss = F.softplus(-judge(forged)).mean()
        forger_loss.backward()
        forger_optimizer.step()
        forger_optimizer.zero_grad()

        on_real, on_forged = judge(real), judge(forged.detach())
        judge_loss = (F.softplus(-on_real) + F.softplus(on_forged)).mean()
        judge_loss.backward()
        judge_optimizer.step()
        judge_optimizer.zero_grad()


lessons.check("13-hunt-4", train)

# %% [markdown] tags=["hint"]
# One wrong step spoils all later ones, so the parameter that the check names may not be where the
# trouble starts. Go through the first iteration line by line. While you look,
# `torch.autograd.grad(..., retain_graph=True)` gives you a second opinion on any gradient.


# %% tags=["solution"]
def train(forger, judge, forger_optimizer, judge_optimizer, batches):
    for noise, real in batches:
        forged = forger(noise)

        forger_loss = F.softplus(-judge(forged)).mean()
        forger_optimizer.zero_grad()
        forger_loss.backward()
        forger_optimizer.step()

        on_real, on_forged = judge(real), judge(forged.detach())
        judge_loss = (F.softplus(-on_real) + F.softplus(on_forged)).mean()
        judge_optimizer.zero_grad()
        judge_loss.backward()
        judge_optimizer.step()


lessons.check("13-hunt-4", train)

# %% [markdown] tags=["solution"]
# No graph was used twice, so nothing raised. But the forger's loss passes through the judge, and
# its backward filled the judge's `.grad` too. The judge then stepped on the sum of both gradients,
# partly helping the forger. Clear each model's gradients just before its own backward, or limit the
# first call with `inputs=`, as in [the generator and the
# discriminator](05-generator-discriminator.ipynb).

# %% [markdown] tags=["exercise"]
# ### 5. Birdsong
#
# A pretrained encoder is tuned to match two clips of the same bird. Each clip must pick its partner
# from the batch's own candidates and up to 16 earlier ones. A penalty keeps the encoder near its
# pretrained weights. There is one step for each batch, on the sum of the two terms.


# %% tags=["starter"]
def train(encoder, optimizer, batches):
    start = copy.deepcopy(encoder.state_dict())
    partners = torch.arange(8, device=device)
    others = []
    for first_clips, second_clips in batches:
        queries = F.normalize(encoder(first_clips))
        keys = F.normalize(encoder(second_clips))
        scores = queries @ torch.cat([keys, *others]).T
        others = [keys, *others][:2]
        penalty = 0
        for name, weight in encoder.state_dict().items():
            penalty = penalty + (weight - start[name]).square().sum()
        loss = F.cross_entropy(5 * scores, partners) + penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("13-hunt-5", train)

# %% [markdown] tags=["hint"]
# Hold the description against the graph, one sentence at a time. Read the check's message afresh
# after every edit.


# %% tags=["solution"]
def train(encoder, optimizer, batches):
    start = copy.deepcopy(encoder.state_dict())
    partners = torch.arange(8, device=device)
    others = []
    for first_clips, second_clips in batches:
        queries = F.normalize(encoder(first_clips))
        keys = F.normalize(encoder(second_clips))
        scores = queries @ torch.cat([keys, *others]).T
        others = [keys.detach(), *others][:2]
        penalty = 0
        for name, weight in encoder.named_parameters():
            penalty = penalty + (weight - start[name]).square().sum()
        loss = F.cross_entropy(5 * scores, partners) + penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("13-hunt-5", train)

# %% [markdown] tags=["solution"]
# There were two bugs: a graph too many, and a graph too few. The list `others` kept earlier keys
# with their graphs, which raised the error. Detach them as they go in, so that the current keys
# still train. And `state_dict()` returns detached tensors, so the penalty had the right value and
# no gradient. That shows only from the second step, since the penalty's true gradient starts at
# zero.

# %% [markdown]
# For a loop of your own, go to [Diagnose your code](12-diagnose-your-code.ipynb).
