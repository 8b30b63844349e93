# ---
# jupyter:
#   chapter:
#     description: >-
#       What "Trying to backward through the graph a second time" means. Work out one gradient by
#       hand, read grad_fn and a torchviz graph, and build a tiny autograd that raises the error.
#     minutes: 25
#     rule: >-
#       Backward frees saved tensors, not the graph. Give each `backward()` its own forward pass, or
#       add the losses and call it once.
#     objectives:
#     - Find the nodes, the leaves and the saved tensors in a picture of a graph.
#     - Say what backward frees, and what stays.
#     - Predict whether a second backward raises the error, and at which node.
#     misconceptions:
#     - belief: Backward deletes the graph.
#       truth: The nodes stay, and only their saved tensors are freed.
#     - belief: The error needs two calls on one loss.
#       truth: A new loss raises it too, if it leads back to a freed saved tensor.
#     - belief: A second backward always fails.
#       truth: A graph that saved nothing runs again, and adds its gradient again.
# ---

# %% [markdown]
# # What backward frees
#
# To compute a gradient, PyTorch needs some values from the forward pass, so it saves them. These
# [saved tensors](../book/glossary.md#saved-tensor) can take a lot of memory, so `backward()` frees
# them as soon as it has used them. If a later `backward()` needs one of them again, you get "Trying
# to backward through the graph a second time". That can happen even with a new loss, if you computed
# it from a tensor of the old forward pass.
#
# This chapter shows all of that on a model with only one weight. If you only want to repair your
# code, go to [Which of these is your loop?](../book/index.md#which-of-these-is-your-loop)

# %% tags=["setup"]
import random
import re

import torch
import torch.nn.functional as F
from torchviz import make_dot

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# ## One gradient by hand
#
# The model multiplies an input by a weight. The loss is the square of the distance between that
# prediction and a target. (`device` is your GPU if you have one, and otherwise the CPU.)

# %%
weight = torch.tensor(3.0, device=device, requires_grad=True)
inputs = torch.tensor(2.0, device=device)
target = torch.tensor(1.0, device=device)

prediction = weight * inputs  # 3 * 2 = 6
distance = prediction - target  # 6 - 1 = 5
loss = distance.square()  # 5 * 5 = 25

# %% [markdown]
# How fast does `loss` change when `weight` changes? The chain rule gives the answer. Start at the
# loss with a gradient of 1. Then go back through the three operations, and multiply by the
# derivative of each.
#
# | Operation | Its derivative | Gradient so far |
# |---|---|---|
# | `distance.square()` | 2 × `distance` = 10 | 1 × 10 = 10 |
# | `prediction - target` | 1 | 10 × 1 = 10 |
# | `weight * inputs` | `inputs` = 2 | 10 × 2 = **20** |

# %% [markdown]
# The gradient is 20. Now look at the middle column. You needed two values from the forward pass:
# `distance` for the square, and `inputs` for the product. For the subtraction you needed none.
# PyTorch does the same calculation, so it must save the same two values.
#
# ## How to read grad_fn
#
# While the forward pass runs, PyTorch makes a record of each operation, called a
# [node](../book/glossary.md#node). A tensor's [`grad_fn`](../book/glossary.md#grad-fn) is the node of
# the operation that made it.

# %%
print("loss      ", loss.grad_fn.name())
print("distance  ", distance.grad_fn.name())
print("prediction", prediction.grad_fn.name())
print("weight    ", weight.grad_fn)

# %% [markdown]
# To read a name, ignore the `Backward0` at its end. `Pow` is the square (a power), `Sub` is the
# subtraction, and `Mul` is the multiplication. You made `weight` yourself, so it has no `grad_fn`.
# Such a tensor is a [leaf](../book/glossary.md#leaf). A model's parameters are leaves.
#
# Each node is linked to the nodes that made its inputs. Together they are the
# [graph](../book/glossary.md#graph). So **a tensor that has a `grad_fn` holds both its values and a
# link to its graph.**
#
# ## How to read a torchviz graph
#
# The torchviz package draws the graph behind a tensor. Import its function with
# `from torchviz import make_dot`.

# %%
drawing = make_dot(loss, params={"weight": weight}, show_saved=True)

# %% tags=["folded"]
# Show the drawing
lessons.show_dot(drawing)

# %% [markdown]
# The forward pass goes from top to bottom, along the arrows. Backward goes up.
#
# - The **blue** box at the top is the leaf `weight`. Each tensor's box shows its shape in brackets,
#   and `()` means a single number.
# - The **grey** boxes are the nodes. `AccumulateGrad` is an extra one, which adds the finished
#   gradient to `weight.grad`.
# - The **orange** boxes, on lines with no arrow, are the saved tensors. PyTorch calls the first
#   argument of an operation `self`, and the second `other`. So the square's `self` is `distance`,
#   and the multiplication's `other` is `inputs`.
# - The **green** box at the bottom is the tensor that you drew, `loss`.
#
# The saved tensors are the two values that you needed by hand. `SubBackward0` saved nothing.

# %% tags=["check", "shows-forward-saves-tensors"]
# Check what the forward pass has saved
assert weight.is_leaf and weight.grad_fn is None
assert [each.item() for each in (prediction, distance, loss)] == [6, 5, 25]
assert torch.equal(prediction.grad_fn._saved_other, inputs)
assert torch.equal(loss.grad_fn._saved_self, distance)
assert drawing.source.count("fillcolor=orange") == 2
assert weight.tanh().grad_fn._saved_result.item() == weight.tanh().item()

# %% [markdown]
# ## What is left after backward

# %%
lessons.predict(
    "You call `loss.backward()`. What is left of the graph?",
    {
        "Nothing": "The nodes stay for as long as a tensor, such as `loss`, leads to them.",
        "The nodes, without their saved tensors": "Each node frees its "
        "saved tensors as soon as it has run.",
        "All of it": "That needs `retain_graph=True`. By default, each node "
        "frees its saved tensors.",
    },
    answer="The nodes, without their saved tensors",
)

# %% tags=["folded"]
# Draw the graph before and after backward
with bt.watch():
    prediction = weight * inputs
    distance = prediction - target
    loss = distance.square()

picture = bt.before_after(loss)

# %% [markdown]
# The two drawings show the graph before and after `loss.backward()`. Every node is still there, but
# both saved tensors are now [freed](../book/glossary.md#freed). In a real network, the saved
# tensors include the outputs of most layers, so freeing them makes a lot of memory available again.
# The switch above the drawings gives a second view, which names the line of code behind each node.
#
# "Freed" only means that the *node* no longer has the tensor. Your own variables keep their values,
# and the gradient is the one that you worked out by hand:

# %%
print("weight.grad ", weight.grad.item())
print("distance    ", distance.item())
print("loss.grad_fn", loss.grad_fn.name())

# %% tags=["check", "shows-nodes-and-values-outlive-backward"]
# Check the gradient, and that the nodes and the values are still there
assert weight.grad.item() == 20
assert loss.grad_fn.next_functions[0][0] is distance.grad_fn
assert distance.grad_fn.next_functions[0][0] is prediction.grad_fn
assert distance.item() == 5

# %% [markdown]
# ## Why the second backward fails
#
# Call `loss.backward()` again, and it runs the same nodes. The first one is the square. It needs its
# saved `distance`, and no longer has it.

# %% tags=["folded", "shows-second-backward-raises"]
# Call backward a second time
with bt.expect_error("backward through the graph a second time"):
    loss.backward()

# %% [markdown]
# Few people write `loss.backward()` twice in a row. More often, they compute a *new* loss from a
# tensor that they already have. Here is a penalty on large predictions:


# %%
def two_losses():
    prediction = weight * inputs
    loss = (prediction - target).square()
    loss.backward()
    penalty = prediction.abs()
    penalty.backward()


# %%
lessons.predict(
    "`penalty` is a new loss. What does `penalty.backward()` do?",
    {
        "It runs, because the loss is new": "Only the `abs` node is new. "
        "The way from there to `weight` goes through the old multiplication.",
        "It runs, because `inputs` still has its value": "Your variable has the value, but "
        "the node has freed it. A node never looks at your variables.",
        "It raises the same error": "`prediction` leads back to the old multiplication, "
        "whose saved tensor is freed.",
    },
    answer="It raises the same error",
)

# %% tags=["folded", "shows-new-loss-on-old-tensor-raises"]
# Run the function, and draw its graph at three moments
weight.grad = None
with bt.expect_error("second time", brief=True):
    two_losses()

weight.grad = None
lessons.three_states(two_losses)

# %% [markdown]
# You have seen the first two drawings already. Read the third one from the bottom. Backward runs the
# new `abs` node. Then it goes up the red arrow, `prediction`, into the old graph, and fails at the
# multiplication.
#
# So **"a second time" is about a node, and not about your loss.** To find the bug in your own code,
# look for a tensor like `prediction`. It has a `grad_fn`, it was made before one backward, and it is
# used again after it.
#
# ## Two ways to fix it
#
# The first way is to add the losses, and call backward once. Then each node runs only once.

# %%
weight.grad = None  # forget the earlier gradient

prediction = weight * inputs
loss = (prediction - target).square()
penalty = prediction.abs()
(loss + penalty).backward()

print(weight.grad.item())

# %% tags=["check"]
# Check the gradient of the sum against the one by hand
from_one_backward = weight.grad.item()
assert from_one_backward == 20 + 2

# %% [markdown]
# The second way is to give each backward its own forward pass. That makes new nodes, with new saved
# tensors.

# %%
weight.grad = None

prediction = weight * inputs
loss = (prediction - target).square()
loss.backward()

prediction = weight * inputs  # a new node
penalty = prediction.abs()
penalty.backward()

print(weight.grad.item())

# %% tags=["check", "shows-two-forwards-equal-one-summed-backward"]
# Check that both ways give the same gradient
assert weight.grad.item() == from_one_backward

# %% [markdown]
# The results are equal, because each backward *adds* its gradient to `weight.grad`. Both forward
# passes use `weight`, and that is no problem, because a leaf has no saved tensors. This is why an
# ordinary training loop can call backward in every iteration.
#
# The error message suggests a third way, `retain_graph=True`.
# [The next chapter](02-what-retain-graph-costs.ipynb) shows when that is right. Other loops, such as
# [an RNN with a hidden state](03-fed-back-output.ipynb#the-short-answer), need other fixes.
#
# ## When a second backward raises no error
#
# The derivative of an addition is always 1, so its node saves nothing. A subtraction and `sum()`
# also save nothing. In a graph that has only such nodes, there is nothing to free.

# %%
weight.grad = None
total = (weight + inputs).sum()

total.backward()
print("after one backward", weight.grad.item())
total.backward()
print("after two         ", weight.grad.item())

# %% tags=["check", "shows-sums-run-twice-and-double-the-gradient"]
# Check that the gradient of 1 was added twice
assert weight.grad.item() == 2

# %% [markdown]
# There is no error, and the gradient has doubled. PyTorch does not count your backward calls. It
# only notices when a saved tensor is missing. So code that runs can still have the wrong gradients.
#
# ## Autograd in forty lines of Python
#
# Autograd is the part of PyTorch that records the graph and runs backward. You now know enough to
# write a small one, for single numbers, with no PyTorch in it.
#
# Begin with the node. It has its inputs, its saved values, and a `rule` that turns the gradient of
# its result into a gradient for each input. The whole cause of the error is in `run`.


# %%
class Node:
    def __init__(self, inputs, saved, rule):
        self.inputs = inputs
        self.saved = saved
        self.rule = rule

    def run(self, grad, retain_graph):
        if self.saved is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        input_grads = self.rule(grad, *self.saved)
        if len(self.saved) > 0 and not retain_graph:
            self.saved = None  # free the saved values
        return input_grads


# %% [markdown]
# A `Value` plays the part of a tensor. Each operation computes its result, and makes a node with the
# values that its rule will need. Compare the rules with the table at the top of this page.

# %%
import itertools

counter = itertools.count()  # gives 0, 1, 2, ...


class Value:
    def __init__(self, data, grad_fn=None):
        self.data = data
        self.grad_fn = grad_fn
        self.grad = 0.0
        self.number = next(counter)  # newer values have higher numbers

    def __add__(self, other):
        node = Node([self, other], saved=[], rule=lambda grad: [grad, grad])
        return Value(self.data + other.data, node)

    def __sub__(self, other):
        node = Node([self, other], saved=[], rule=lambda grad: [grad, -grad])
        return Value(self.data - other.data, node)

    def __mul__(self, other):
        saved = [self.data, other.data]
        node = Node([self, other], saved, rule=lambda grad, a, b: [grad * b, grad * a])
        return Value(self.data * other.data, node)

    def square(self):
        node = Node([self], saved=[self.data], rule=lambda grad, a: [grad * 2 * a])
        return Value(self.data**2, node)

    def backward(self, retain_graph=False):
        waiting = {self: 1.0}  # each value, with its gradient so far
        while waiting:
            value = max(waiting, key=lambda each: each.number)  # the newest
            grad, node = waiting.pop(value), value.grad_fn
            if node is None:  # a leaf
                value.grad += grad
            else:
                for source, part in zip(node.inputs, node.run(grad, retain_graph)):
                    waiting[source] = waiting.get(source, 0.0) + part


# %% [markdown]
# `backward` always takes the newest value next. That matters when a value is used twice. For
# example, both the loss and the penalty used `prediction`. They are newer than `prediction`, so
# backward handles them first and adds up their two gradients. The node of `prediction` then runs
# only once.
#
# Try it on the example that you did by hand:

# %%
w, x, y = Value(3.0), Value(2.0), Value(1.0)
tiny_loss = (w * x - y).square()

print("saved before:", tiny_loss.grad_fn.saved)
tiny_loss.backward()
print("saved after: ", tiny_loss.grad_fn.saved)
print("gradient:    ", w.grad)

# %% [markdown]
# The gradient is the same, and the square has freed its saved value. A second call fails, as it does
# in PyTorch:

# %% tags=["folded"]
# Call the tiny backward a second time
with bt.expect_error("second time", brief=True):
    tiny_loss.backward()

# %% tags=["check", "shows-tiny-autograd-frees-and-raises"]
# Check the tiny autograd against the gradient by hand
assert w.grad == 20
assert tiny_loss.grad_fn.saved is None

# %% [markdown]
# Does the tiny autograd agree with PyTorch? Each row below builds the same loss in each of them,
# and calls backward on it twice. It shows `w.grad` after the first call, and then after the second.
# In the last row, the first call has `retain_graph=True`.


# %% tags=["folded"]
# Run the same losses in the tiny autograd and in PyTorch
def tensor(number):
    return torch.tensor(number, dtype=torch.float64, device=device, requires_grad=True)


def runs(loss, retain_graph=False):
    try:
        loss.backward(retain_graph=retain_graph)
    except RuntimeError as error:
        if "second time" not in str(error):
            raise
        return False
    return True


def two_calls(make, formula, retain_graph):
    w, x, y = make(3.0), make(2.0), make(1.0)
    loss = eval(formula, {"w": w, "x": x, "y": y})
    return [float(w.grad) if runs(loss, each) else "error" for each in (retain_graph, False)]


rows = [("w + x", False), ("w + w - y", False), ("w * x", False), ("w * w + w", False)]
rows += [("(w * x - y).square()", False), ("(w * x - y).square()", True)]
ours, torchs = ([two_calls(make, *row) for row in rows] for make in (Value, tensor))

print(f"{'loss':22}{'tiny autograd':15}PyTorch")
for (formula, retains), *results in zip(rows, ours, torchs):
    name = "the same, retained" if retains else formula
    left, right = (", ".join(map(str, each)) for each in results)
    print(f"{name:22}{left:15}{right}")

# %% tags=["check", "shows-tiny-autograd-agrees-with-torch"]
# Check the table, a value that is used twice, and many random graphs
by_hand = [[1, 2], [2, 4], [2, "error"], [7, "error"], [20, "error"], [20, 40]]
assert ours == torchs == by_hand

for make in (Value, tensor):
    leaf = make(3.0)
    shared = leaf * make(2.0)
    both = (shared - make(1.0)).square() + shared.square()
    assert runs(both) and float(leaf.grad) == 20 + 24
    assert not runs(shared + shared)


def random_story(make, seed):
    """The leaves' gradients after each of three backward calls, up to the first error."""
    choose = random.Random(seed)
    leaves = [make(choose.uniform(-1.5, 1.5)) for _ in range(3)]
    values, story = list(leaves), []
    for _ in range(3):
        for _ in range(3):
            a, b = choose.choice(values), choose.choice(values)
            values.append(choose.choice([a + b, a - b, a * b, a.square()]))
        if not runs(choose.choice(values[3:]), retain_graph=choose.random() < 0.3):
            break
        story.append([float(0 if each.grad is None else each.grad) for each in leaves])
    return torch.tensor(story, dtype=torch.float64)


lengths = set()
for seed in range(300):
    tiny, real = random_story(Value, seed), random_story(tensor, seed)
    assert len(tiny) == len(real) and torch.allclose(tiny, real), seed
    lengths.add(len(real))
assert lengths == {1, 2, 3}  # some fail at the second call, some at the third, and some never

# %% [markdown]
# The two agree on every gradient, and on every error. The first two losses save nothing, so they run
# twice. The last one runs twice because its first backward did not free anything.
#
# The tiny version takes some shortcuts. It computes a gradient for every leaf, while PyTorch does
# so only for those with `requires_grad=True`. Its nodes also keep their input values, so freeing
# saves no memory here. PyTorch's nodes keep only links to the earlier nodes and to the leaves.

# %% [markdown]
# ## Key points
#
# - The forward pass builds a graph of nodes. A node saves the tensors that its derivative needs.
# - Backward frees the saved tensors of the nodes that it runs. The nodes stay.
# - The error comes when a backward needs a freed tensor. The loss can be the same one, or a new one.
# - To find the cause, look for a tensor with a `grad_fn` that is made before one backward and used
#   after it.
# - A graph that saved nothing runs twice with no error, and adds its gradient twice.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Which losses can run backward twice?
#
# `weight` is a vector that requires a gradient, and `inputs` is a vector of data. You build each of
# these losses, and call `backward()` on it twice. Which of them raise no error? Answer with a set,
# such as `{"a", "b"}`.
#
# ```python
# a = weight.exp().sum()
# b = (weight - inputs).sum()
# c = (weight * weight).sum()
# d = torch.cat([weight, weight]).sum()
# e = weight.relu().sum()
# ```

# %% tags=["starter"]
answer = None

lessons.check("01-runs-twice", answer)

# %% [markdown] tags=["hint"]
# Write down each derivative. Does it contain a value from the forward pass?

# %% tags=["solution"]
answer = {"b", "d"}

lessons.check("01-runs-twice", answer)

# %% [markdown] tags=["solution"]
# A subtraction and `cat` can pass a gradient back without knowing any value, so they save nothing.
# `exp` and `relu` save their results, and the product saves its two factors.

# %% [markdown] tags=["exercise"]
# ### Which saved tensors are freed?
#
# This graph has two branches. After the last line, which of the operations `"exp"`, `"sin"`, `"cos"`
# and `"tanh"` have lost their saved tensors? Answer with a set.
#
# ```python
# shared = weight.exp()
# left = shared.sin().tanh().sum()
# right = shared.cos().sum()
# left.backward()
# ```

# %% tags=["starter"]
answer = None

lessons.check("01-what-is-freed", answer)

# %% [markdown] tags=["hint"]
# All four save a tensor. Which of them are on the way from `left` back to `weight`?

# %% tags=["solution"]
answer = {"exp", "sin", "tanh"}

lessons.check("01-what-is-freed", answer)

# %% [markdown] tags=["solution"]
# Backward frees the saved tensors only of the nodes that it runs, and it never reaches `cos`. The
# `exp` node loses its saved tensor, although `right` would still need it.

# %% [markdown] tags=["exercise"]
# ### Repair a loop with two losses
#
# This loop raises the error in its first iteration. Repair it without `retain_graph=True`. Each
# optimizer step must use the gradients of both losses. (`F` is `torch.nn.functional`, and
# `lessons.check` tests your answer when you run the notebook.)


# %% tags=["starter"]
def train(model, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        outputs = model(inputs)
        F.mse_loss(outputs, targets).backward()
        outputs.abs().mean().backward()
        optimizer.step()


lessons.check("01-two-losses", train)

# %% [markdown] tags=["hint"]
# `outputs` is made before the first backward, and used again after it. Could one backward do the
# work of both?


# %% tags=["solution"]
def train(model, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        outputs = model(inputs)
        loss = F.mse_loss(outputs, targets) + outputs.abs().mean()
        loss.backward()
        optimizer.step()


lessons.check("01-two-losses", train)

# %% [markdown] tags=["solution"]
# One backward runs each of the model's nodes once, for both losses together. Calling the model
# again for the second loss is right too, but it does the model's work twice.

# %% [markdown]
# ## Going further
#
# ### Why torchviz cannot show what is freed
#
# Without `show_saved=True`, `make_dot` draws no saved tensors. Backward does not change the nodes, so
# you get the same picture before and after it.

# %%
loss = (weight * inputs - target).square()
before = make_dot(loss, params={"weight": weight})
loss.backward()
after = make_dot(loss, params={"weight": weight})

# %% tags=["folded"]
# Show the drawing from after backward
lessons.show_dot(after)

# %% tags=["check", "shows-torchviz-is-the-same-before-and-after"]
# Check that the two drawings are the same
address = re.compile(r"\d{8,}")  # torchviz names each box by its address
assert address.sub("", before.source) == address.sub("", after.source)

# %% [markdown]
# Nothing here tells you that this graph cannot run again. With `show_saved=True`, torchviz must
# read the saved tensors in order to draw them. After backward, reading them raises the same "second
# time" error:

# %% tags=["folded", "shows-torchviz-show-saved-raises-once-freed"]
# Ask torchviz for the saved tensors after backward
with bt.expect_error("or directly access saved tensors", brief=True):
    make_dot(loss, show_saved=True)

# %% [markdown]
# This is why the message also says "or directly access saved tensors after they have already been
# freed". The "after" pictures in this book start from torchviz's drawing, and the book's library
# marks the freed tensors in it. [Diagnose your code](12-diagnose-your-code.ipynb) shows how to use
# that library on your own program.
#
# ### Further reading
#
# - [Automatic differentiation with torch.autograd](https://docs.pytorch.org/tutorials/beginner/basics/autogradqs_tutorial.html)
#   is PyTorch's tutorial for beginners.
# - [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) says more about
#   the graph and its saved tensors.
# - [`Tensor.backward`](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.backward.html)
#   lists every argument of the call.
