# ---
# jupyter:
#   chapter:
#     description: Five broken PyTorch training loops for you to repair. Practise finding the cause of
#       "Trying to backward through the graph a second time", and of wrong gradients with no error.
#     minutes: 70
#     rule: A loop is repaired when its gradients match a reference, not when the error goes away.
#     objectives:
#     - Find the cause of the error in a loop that you have not seen before.
#     - Choose the fix that matches what the loop should compute.
#     - Test the gradients of a loop that raises no error.
#     misconceptions:
#     - belief: The bug is on the line that raises the error.
#       truth: That line is only where backward noticed it.
#     - belief: The loop is right once the error is gone.
#       truth: Its gradients can still be wrong.
# ---

# %% [markdown]
# # Bug hunts
#
# Here are five broken training loops for you to repair, from easier to harder. As with your own code,
# nobody tells you the cause. You only get a description of what each loop should do. Some raise an
# error, and some run with the wrong gradients. After them comes [a whole project](#a-whole-project),
# with several files.
#
# To work on them, you need the notebook, which the website links at the top of this page. Edit a loop, and run its
# cell. Do not change the function's arguments, the order of the batches, or the numbers in the code.

# %% [markdown]
# ## How to find the bug
#
# 1. Read what the loop should compute. Then run it as it is.
# 2. Note what goes wrong, and in which iteration.
# 3. Draw the [graph](../book/glossary.md#graph) of that iteration. Does it have a part that should
#    not be there? Is a part missing?
# 4. Before you edit anything, say the cause in one sentence.
# 5. Change one thing, and run the check again.

# %% tags=["setup"]
import copy

import torch
import torch.nn.functional as F
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# To draw the graph, add one line before the backward call, with the name of your loss in it. (`bt` is
# the book's library, which the notebook imports for you.) The picture marks each
# [saved tensor](../book/glossary.md#saved-tensor) as held or freed.
# [What backward frees](01-what-backward-frees.ipynb#what-is-left-after-backward) explains such
# pictures.
#
# ```diff draw-the-graph
# +    display(bt.draw(loss))
#      loss.backward()
# ```

# %% tags=["check"]
# Check that this line draws in every iteration, and changes no gradient
from IPython.utils.capture import capture_output


def sample_setup():
    model = nn.Linear(2, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return {"model": model, "optimizer": optimizer, "batches": torch.randn(3, 4, 2).to(device)}


def sample(model, optimizer, batches):
    for inputs in batches:
        loss = model(inputs).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


drawing = lessons.patched(sample, "{{draw-the-graph}}")
with capture_output() as shown:
    drawing(**sample_setup())
with capture_output():
    checked = bt.compare(
        {"plain": sample, "drawing": drawing}, setup=sample_setup, reference="plain"
    )
assert sum("<svg" in each.data.get("text/html", "") for each in shown.outputs) == 3
assert checked["drawing"].verdict == "same"

# %% [markdown]
# ## What the check tells you
#
# The last line of each cell runs your function on small models and random data. At every optimizer
# step, it compares your gradients with those of a [reference](../book/glossary.md#reference), which is
# a loop that is known to be right.
#
# | The check says | Look for |
# |---|---|
# | Saved tensors were freed | A tensor with a `grad_fn` that is made before one backward and used after it |
# | No gradient reaches a parameter | A tensor that is detached by mistake, or a loss that is left out |
# | A gradient is not the reference's | A difference between the code and its description |

# %% [markdown]
# ## The hunts

# %% [markdown] tags=["exercise"]
# ### 1. Pictures and captions
#
# Two models learn to match each picture with its caption. A batch has eight pairs, and picture number
# `i` belongs to caption number `i`. The scores are multiplied by a scale, which is learned too. So
# `optimizer` trains both models and `log_scale`.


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
# Draw the graph in the first two iterations. In the second graph, which node has already lost its
# saved tensor? Which line made that node?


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
# `scale` was computed from a parameter only once, before the loop. So every iteration used the same
# `exp` node, and the first backward freed that node's saved tensor. `scale` would also have kept its
# first value when `log_scale` changed. Compute it inside the loop.
#
# Do not detach `scale`: the error would go away, but `log_scale` would stop training. `partners` has
# no graph, so it can stay outside the loop. See also
# [Derived once](08-graphs-that-hide.ipynb#derived-once).

# %% [markdown] tags=["exercise"]
# ### 2. The weather station
#
# A model predicts tomorrow's temperature from today's readings. It keeps a moving average of its
# features, `level`, and subtracts that from each new batch of features. `optimizer` trains `body` and
# `head`, with one step for each batch. The model computes the right predictions, so your fix must not
# change their values.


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
# Draw the graph of the iteration that fails. Start at the loss, and follow each path back. Which path
# leads into the previous batch?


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
# `self.level` was computed from `features`, so it led back into the graph of the previous batch.
# `register_buffer` does not prevent that. [Detach](../book/glossary.md#detach) only the features that
# go into the average. The prediction still needs the graph of `features`, or `body` would stop
# training. See also
# [Moving averages and queues](08-graphs-that-hide.ipynb#moving-averages-and-queues).

# %% [markdown] tags=["exercise"]
# ### 3. The maze
#
# A network learns how good each of four moves is, in each state of a maze. (The method is called
# fitted Q-iteration, but you do not need to know it.) Each round first computes a goal for every
# recorded move. Then it takes three optimizer steps that bring the network's values closer to those
# goals. The goals are fixed for the whole round, like the labels of a dataset.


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
# Draw the graph of the very first loss. How many forward passes of the network are in it, and how
# many should be? Some wrong edits also remove the error, so read what the check says.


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
# `goals` came from the network, so it had a graph, and all three backward calls led into that graph.
# `network.eval()` does not stop PyTorch from recording a graph, but `torch.no_grad()` does.
#
# Even the first step was wrong, because its gradient also pulled the goals towards the values. If you
# compute `best` and `goals` in the inner loop, like `scale` in the first hunt, the error goes away but
# the gradient stays wrong. See also
# [Targets and advantages](08-graphs-that-hide.ipynb#targets-and-advantages).

# %% [markdown] tags=["exercise"]
# ### 4. The forger and the judge
#
# This is a GAN. The forger makes fake samples, and the judge learns to tell them from real ones. For
# each batch, the forger takes one step to lower `forger_loss`. Then the judge takes one step to lower
# `judge_loss`, using the real samples and the same fake ones.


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
# One wrong step changes all the later ones, so study the first iteration, line by line. Which
# parameters get a gradient from each backward call? When is each of those gradients cleared?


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
# No node ran twice, so there was no error. But `forger_loss` is computed through the judge, so its
# backward also filled the `.grad` of the judge's parameters. Nothing cleared that before the judge's
# step. So the judge used the sum of both gradients, and partly learned to help the forger.
#
# Clear each model's gradients just before its own backward. The
# [chapter on GANs](05-generator-discriminator.ipynb#the-fix) has a complete loop.

# %% [markdown] tags=["exercise"]
# ### 5. Birdsong
#
# A pretrained encoder learns to match two sound clips of the same bird. For each first clip, it must
# pick the right second clip. It chooses among the second clips of this batch and of the two batches
# before it. The encodings of those earlier clips are stored, and are not trained any more.
#
# A penalty keeps the encoder's weights near their pretrained values. There is one step for each batch,
# on the sum of the matching loss and the penalty.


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
# There is more than one bug, so read the check's message again after every edit. Compare the graph
# with the description, one sentence at a time. Can you find the penalty in the graph?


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
# There were two bugs. First, the list `others` kept the earlier `keys` together with their graphs.
# That raised the error. Detach `keys` only where you store it, so that this batch's `keys` still gets
# a gradient.
#
# Second, `state_dict()` returns detached tensors. So the penalty had the right value, but no gradient,
# and it trained nothing. `named_parameters()` returns the real parameters. The check notices this only
# from the second step on, because at the first step the weights still equal `start`, so the penalty's
# true gradient is zero too. See also
# [A term that trains nothing](12-diagnose-your-code.ipynb#a-term-that-trains-nothing).

# %% [markdown]
# ## A whole project

# %% [markdown] tags=["exercise"]
# ### 6. The river
#
# A colleague gives you a project that predicts tomorrow's water level at four gauges along a river.
# It does not run. Repair it, so that it trains as your colleague describes:
#
# - Every parameter of the model trains, with one step for each batch.
# - The loss has two terms. One is the squared error at each gauge, multiplied by that gauge's
#   *emphasis*. The other is a penalty for large predicted changes.
# - In the first epoch, every emphasis is 1. After that, it is the gauge's mean error in the epoch
#   before, divided by the mean of all gauges. It is a fixed number for the whole epoch.
#
# The cell below can write the files into the folder `river`. It never replaces a file that is already
# there. Open them in an editor, or in the file browser of JupyterLab or Colab.
#
# | File | Holds |
# |---|---|
# | `train.py` | The command-line options |
# | `trainer.py` | The training loop, the validation and the checkpoints |
# | `model.py` | The model |
# | `data.py` | The data |
#
# In that folder, run `python train.py`. From a cell, that is `!cd river && python train.py`. You may
# also run `python -m backward_twice fix train.py`, which
# [tries some fixes for you](12-diagnose-your-code.ipynb#let-it-try-the-fixes). Compare what it says
# with the description.
#
# Save your edits, and run the check. It trains a copy of your project on the CPU, and compares the
# gradients of every step with a reference. It does not touch your checkpoints. Keep the options, the
# data, the names of the parameters and the numbers in the code as they are.

# %% tags=["starter"]
# To get the files, remove the "# " from the next line.
# lessons.write_project("river")

lessons.check("13-river", "river")

# %% [markdown] tags=["hint"]
# The traceback does not show the line that you must change. Note the batch and the epoch that fail,
# and ask which tensor in that loss is older than the batch. Should a gradient pass through it? If the
# error comes back after an edit, look at whether it still comes at the same moment.

# %% tags=["solution"]
# Make these two edits in your own files. This cell only checks them in a copy.
edits = {
    "model.py": """
-    @cached_property
+    @property
     def influence(self):
""",
    "trainer.py": """
             self.optimizer.step()
-            meter.add(errors)
+            meter.add(errors.detach())
""",
}

lessons.check("13-river", lessons.project_files(edits))

# %% [markdown] tags=["solution"]
# There were two bugs with the same message, and they need opposite fixes.
#
# The first came in the second batch. `cached_property` computed `influence` from `links` only once,
# so every batch used the same graph. `links` must train, so compute `influence` each time. If you
# detach it, `links` gets no gradient. See also [Caches](08-graphs-that-hide.ipynb#caches).
#
# The second came in the first batch of the second epoch, which the program had never reached before.
# The meter added up `errors` together with their graphs, and `emphasis` was computed from that sum. So
# the new loss led into every batch of the epoch before. An emphasis is only a number, so detach
# `errors` where the meter gets them. Detaching `emphasis` also gives the right gradients, but the meter
# then still holds the graphs of a whole epoch. See also
# [Logging with the graph](08-graphs-that-hide.ipynb#logging-with-the-graph).

# %% [markdown]
# ## Key points
#
# - The line in the traceback is where backward noticed the problem. The cause is often on another line.
# - The same error can need different fixes. Choose the fix from what the loop should compute.
# - A loop that raises no error can still be wrong. Compare its gradients with a reference.

# %% [markdown]
# ## Going further
#
# To hunt for a bug in a loop of your own, go to [Diagnose your code](12-diagnose-your-code.ipynb).
#
# In PyTorch's documentation,
# [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) explains how
# `torch.no_grad()` differs from `eval()`, and
# [`Tensor.detach`](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.detach.html) says what
# a detached tensor is.
