# ---
# jupyter:
#   chapter:
#     description: When retain_graph=True or create_graph=True is the right answer to "Trying
#       to backward through the graph a second time", from Jacobians and gradient penalties
#       to physics-informed networks and MAML.
#     minutes: 25
#     rule: For several gradients of one forward pass, use `retain_graph=True` on every call but
#       the last. For a gradient that goes into a loss, use `create_graph=True`.
#     objectives:
#     - Choose between `retain_graph=True`, `create_graph=True` and neither.
#     - Notice when a gradient in a loss trains nothing.
#     - Find the call that frees saved tensors inside a custom backward.
#     - Write the same derivatives with `torch.func`.
#     misconceptions:
#     - belief: Only `backward()` frees saved tensors.
#       truth: "`torch.autograd.grad` frees them too."
#     - belief: A gradient penalty needs only `retain_graph=True`.
#       truth: That removes the error, but the penalty then trains nothing.
#     - belief: Passing `retain_graph=True` to a backward also covers the calls inside it.
#       truth: Each call has its own setting.
# ---

# %% [markdown]
# # When twice is right
#
# Some programs really need to go backward through one [graph](../book/glossary.md#graph) twice.
# Most of them call `torch.autograd.grad`. Choose the section that matches your code. You can read each
# section on its own.
#
# - [Jacobian rows](#jacobian-rows): you take several gradients of one forward pass.
# - [Gradient penalty](#gradient-penalty): a gradient is part of your loss, as in WGAN-GP.
# - [Logging a gradient](#logging-a-gradient): you only want to look at a gradient.
# - [Physics-informed networks](#physics-informed-networks): your loss is a differential equation.
# - [MAML](#maml): you differentiate through a training step, as in meta-learning.
# - [Backward inside backward](#backward-inside-backward): your own `Function` calls autograd.
# - [The torch.func way](#the-torchfunc-way): you want another way to write these gradients.

# %% [markdown]
# ## Retain the graph or create a graph?
#
# A backward pass normally frees the [saved tensors](../book/glossary.md#saved-tensor), so a second
# one fails. To choose a fix, ask what the first gradient is for.
#
# | You want to | Do this with the first call |
# |---|---|
# | Take another gradient of the same forward pass | Pass `retain_graph=True`. It keeps the saved tensors. |
# | Use the gradient in a loss | Pass `create_graph=True`. It keeps them too, and it gives the gradient a graph of its own. |
# | Only look at the gradient of your loss | Remove the call, and read `.grad` after backward. |

# %% [markdown]
# If you are in a notebook, run the setup cells at the top before you go to your section.

# %% tags=["setup"]
import torch
import torch.nn.functional as F
from torch import nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()


# %% tags=["folded"]
# The small network and the random data that the sections use
def small_network(inputs, hidden):
    torch.manual_seed(0)
    layers = nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 1, bias=False)
    return nn.Sequential(*layers).to(device)


def random(*shape):
    return torch.randn(shape).to(device)


# %% tags=["check"]
# The tools that the checks use
def agrees(found, reference, tolerance=1e-4):
    return bool((found - reference).norm() < tolerance * reference.norm())


def judge(function, reference, setup):
    versions = {"tried": function, "reference": reference}
    return bt.compare(versions, setup=setup, reference="reference")["tried"].verdict


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except RuntimeError as error:
        return str(error)
    return ""


# %% [markdown]
# ## Jacobian rows
#
# **You run the model once, and then ask for one gradient after another.** You may want one for each
# task, for each class or for each output. The gradients of all the outputs are the rows of a matrix
# that is called the Jacobian. `torch.autograd.grad` returns a tuple, and `(row,) =` takes its one
# item.


# %%
def jacobian_of(layer, point):
    outputs = layer(point)
    rows = []
    for index, output in enumerate(outputs):
        (row,) = torch.autograd.grad(output, point)
        rows.append(row)
    return torch.stack(rows)


# %% tags=["folded", "shows-second-jacobian-row-fails"]
# Ask for the Jacobian of a layer with three outputs
torch.manual_seed(0)
layer = nn.Sequential(nn.Linear(4, 3), nn.Tanh()).to(device)
point = random(4).requires_grad_()
with bt.expect_error("second time"):
    jacobian_of(layer, point)

# %% [markdown]
# `torch.autograd.grad` is a backward pass. Like `backward()`, it frees the
# [saved tensors](../book/glossary.md#saved-tensor), the values from the forward pass that gradients
# are computed from. The second row needs them again.
#
# **The fix is `retain_graph=True` on every call but the last.** Here the error message's advice is right.
# The last call then frees the saved tensors as usual.
#
# ```diff retain-until-the-last-row
#  for index, output in enumerate(outputs):
# -    (row,) = torch.autograd.grad(output, point)
# +    more = index < len(outputs) - 1
# +    (row,) = torch.autograd.grad(output, point, retain_graph=more)
#      rows.append(row)
# ```
#
# Passing `create_graph=True` instead gives the same numbers, but it also records a graph for each
# row. You need that only if the rows go into a loss, as in a [gradient penalty](#gradient-penalty).
#
# If you only want the sum of the rows, add the outputs up and call backward once.

# %% tags=["check", "shows-retained-rows-match-closed-form"]
# Check the fix against the formula: the slope of tanh is 1 - tanh squared
jacobian = ((1 - layer(point) ** 2)[:, None] * layer[0].weight).detach()
retained = lessons.patched(jacobian_of, "{{retain-until-the-last-row}}")(layer, point)
created = lessons.patched(
    jacobian_of,
    "-(row,) = torch.autograd.grad(output, point)\n"
    "+(row,) = torch.autograd.grad(output, point, create_graph=True)",
)(layer, point)
assert agrees(retained, jacobian) and not retained.requires_grad
assert agrees(created, jacobian) and created.requires_grad
layer(point).sum().backward()
assert agrees(point.grad, jacobian.sum(0))

# %% [markdown]
# ## Gradient penalty
#
# **You compute a gradient with `torch.autograd.grad`, put it into your loss, and then `backward()`
# fails.** This loop trains a *critic*, the discriminator of a Wasserstein GAN. `slopes` is the
# gradient of the critic's score with respect to its input, and it has one vector for each sample. The
# penalty should keep the length (the norm) of each vector near 1.


# %%
def train_critic(critic, optimizer, batches):
    for real, fake in batches:
        real = real.detach().requires_grad_()
        score = critic(real).sum()
        (slopes,) = torch.autograd.grad(score, real)
        penalty = (slopes.norm(dim=1) - 1).square().mean()
        loss = (critic(fake).sum() - score) / len(real) + 10 * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
lessons.predict(
    "This loop fails, so you pass `retain_graph=True` to `torch.autograd.grad`. "
    "What does the penalty do then?",
    {
        "It keeps the slopes near 1": "For that, `slopes` needs a graph that leads to the weights. "
        "`retain_graph=True` does not make one.",
        "It causes another error": "The rest of the loss has a graph, so backward runs.",
        "It changes the loss, but trains nothing": "`slopes` has no graph, so for backward the "
        "penalty is a constant.",
    },
    answer="It changes the loss, but trains nothing",
)


# %% tags=["folded", "shows-grad-call-frees-what-the-loss-needs"]
# Make a critic and two clouds of points, and run the loop
def setup_critic(count=3):
    critic = small_network(2, 16)
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.02)
    batches = [(0.3 * random(64, 2) + 0.2, 0.3 * random(64, 2) - 0.2) for _ in range(count)]
    return dict(critic=critic, optimizer=optimizer, batches=batches)


with bt.expect_error("second time", brief=True):
    train_critic(**setup_critic())

# %% [markdown]
# You see only one `backward()`, but `torch.autograd.grad` is a backward pass too. It frees the
# [saved tensors](../book/glossary.md#saved-tensor) behind `score`, and the loss needs them again.
#
# **The fix is `create_graph=True`.** It keeps those tensors. It also records how `slopes` was
# computed from the weights, so that the penalty can train them.
#
# ```diff create-a-graph-for-the-slopes
#  score = critic(real).sum()
# -(slopes,) = torch.autograd.grad(score, real)
# +(slopes,) = torch.autograd.grad(score, real, create_graph=True)
# ```
#
# With `retain_graph=True` instead, the error goes away, but the critic learns exactly as if there were no
# penalty.

# %% tags=["folded"]
# Train in three ways, and plot the length of the slopes
slopes_line = "(slopes,) = torch.autograd.grad(score, real)"
creates = lessons.patched(train_critic, "{{create-a-graph-for-the-slopes}}")
retains = lessons.patched(train_critic, f"-{slopes_line}\n+{slopes_line[:-1]}, retain_graph=True)")
loss_line = "loss = (critic(fake).sum() - score) / len(real)"
no_penalty = lessons.patched(creates, f"-{loss_line} + 10 * penalty\n+{loss_line}")


def slope_lengths(loop):
    report = " optimizer.step()\n+yield slopes.norm(dim=1).mean().item()"
    return list(lessons.patched(loop, report)(**setup_critic(count=120)))


lengths = {
    "create_graph=True": slope_lengths(creates),
    "retain_graph=True": slope_lengths(retains),
    "no penalty at all": slope_lengths(no_penalty),
}
with lessons.plot(
    "With create_graph=True, the length of the slopes stays near 1. "
    "With retain_graph=True it grows, exactly as it does with no penalty."
) as axes:
    for label in ("create_graph=True", "retain_graph=True"):
        axes.plot(lengths[label], label=label)
    axes.plot(lengths["no penalty at all"], "o", markevery=10, label="no penalty at all")
    axes.set(title="The slopes (their length should be near 1)")
    axes.set(xlabel="step", ylabel="mean length")
    axes.legend()

# %% [markdown]
# With the fix, the length of the slopes stays near 1. The dots are a run with no penalty, and they lie
# on the line for `retain_graph=True`.
#
# If you run the critic a second time just for the penalty, as WGAN-GP (a Wasserstein GAN with a
# gradient penalty) does, there is no error to warn you. You still need `create_graph=True`. To test
# your own code, print `slopes.requires_grad`, which must be `True`.


# %% tags=["check", "shows-penalty-needs-create-graph"]
# Check the fix and both tempting fixes against slopes from the chain rule
def by_chain_rule(weight):
    def train(critic, optimizer, batches):
        first, _, last = critic
        for real, fake in batches:
            slopes = ((1 - first(real).tanh() ** 2) * last.weight) @ first.weight
            penalty = (slopes.norm(dim=1) - 1).square().mean()
            optimizer.zero_grad()
            (critic(fake).mean() - critic(real).mean() + weight * penalty).backward()
            optimizer.step()

    return train


runs_again = lessons.patched(
    train_critic, f"-{slopes_line}\n+(slopes,) = torch.autograd.grad(critic(real).sum(), real)"
)
for loop, verdict in [(creates, "same"), (retains, "wrong"), (runs_again, "wrong")]:
    assert judge(loop, by_chain_rule(10), setup_critic) == verdict
    reports = lessons.patched(loop, " optimizer.step()\n+yield slopes.requires_grad")
    assert set(reports(**setup_critic())) == {verdict == "same"}

# %% tags=["check", "shows-retained-penalty-is-a-constant"]
# Check that `retain_graph=True` gives the gradients of no penalty, and check the picture
assert judge(retains, by_chain_rule(0), setup_critic) == "same"
assert agrees(*map(torch.tensor, list(lengths.values())[1:]), tolerance=1e-2)
assert abs(lengths["create_graph=True"][-1] - 1) < 0.2
assert lengths["retain_graph=True"][-1] > 2

# %% [markdown]
# ## Logging a gradient
#
# **You call `torch.autograd.grad` only to look at a gradient, and the `backward()` after it fails.**
# This loop records the norm of one layer's gradient.


# %%
def train_and_log(model, optimizer, batches):
    norms = []
    for inputs, targets in batches:
        loss = F.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        (gradient,) = torch.autograd.grad(loss, model[0].weight)
        loss.backward()
        norms.append(gradient.norm().item())
        optimizer.step()
    return norms


# %% tags=["folded", "shows-logging-grad-call-fails"]
# Make a model and some data, and run the loop
def setup_logging():
    model = small_network(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = [(random(8, 2), random(8, 1)) for _ in range(3)]
    return dict(model=model, optimizer=optimizer, batches=batches)


with bt.expect_error("second time", brief=True):
    train_and_log(**setup_logging())

# %% [markdown]
# `torch.autograd.grad` is a backward pass, so it frees the
# [saved tensors](../book/glossary.md#saved-tensor) that `backward()` needs.
#
# **The fix is to remove that call, and to read `.grad` after backward.**
#
# ```diff read-the-grad
# -(gradient,) = torch.autograd.grad(loss, model[0].weight)
#  loss.backward()
# +gradient = model[0].weight.grad
#  norms.append(gradient.norm().item())
# ```
#
# Passing `retain_graph=True` instead also gives the right result, but it computes that gradient twice.
#
# Other tensors can have a `.grad` too. For an input, call `requires_grad_()` on it before the forward
# pass. For the output of a layer, call `retain_grad()` on it before backward.


# %% tags=["check", "shows-grad-attribute-replaces-the-call"]
# Check the fix and `retain_graph=True` against `torch.autograd.grad` alone
def assigned(model, optimizer, batches):
    norms, weights = [], list(model.parameters())
    for inputs, targets in batches:
        gradients = torch.autograd.grad(F.mse_loss(model(inputs), targets), weights)
        norms.append(gradients[0].norm().item())
        for weight, gradient in zip(weights, gradients):
            weight.grad = gradient
        optimizer.step()
    return norms


line = "(gradient,) = torch.autograd.grad(loss, model[0].weight"
for diff in ("{{read-the-grad}}", f"-{line})\n+{line}, retain_graph=True)"):
    fixed = lessons.patched(train_and_log, diff)
    assert judge(fixed, assigned, setup_logging) == "same"
    assert agrees(torch.tensor(fixed(**setup_logging())), torch.tensor(assigned(**setup_logging())))

model, inputs = small_network(2, 4), random(8, 2).requires_grad_()
hidden = model[0](inputs)
hidden.retain_grad()
model[1:](hidden).sum().backward()
assert agrees(hidden.grad, (1 - hidden.tanh() ** 2) * model[2].weight)
assert agrees(inputs.grad, hidden.grad @ model[0].weight)

# %% [markdown]
# ## Physics-informed networks
#
# **Your loss contains derivatives of the network with respect to its input.** A physics-informed
# neural network (PINN) learns to solve a differential equation in this way. This one describes a
# spring, whose acceleration is minus its position. It starts at position 0 with velocity 1, so the
# exact solution is a sine wave.


# %%
def spring_loss(network, times):
    grad = torch.autograd.grad
    position = network(times)
    (velocity,) = grad(position.sum(), times, create_graph=True)
    (acceleration,) = grad(velocity.sum(), times)
    equation = (acceleration + position).square().mean()
    start = position[0, 0] ** 2 + (velocity[0, 0] - 1) ** 2
    return equation + start


# %% tags=["folded"]
# Make a network and the times, and call backward on the loss
def setup_spring():
    times = torch.linspace(0, 3, 32, dtype=torch.float64).unsqueeze(1).to(device)
    return small_network(1, 16).double(), times.requires_grad_()


with bt.expect_error("second time", brief=True):
    spring_loss(*setup_spring()).backward()

# %% [markdown]
# Each `grad` call is a backward pass. The second one has no `create_graph=True`, so it frees the
# [saved tensors](../book/glossary.md#saved-tensor), and the `backward()` on the loss still needs them.
#
# **The fix is `create_graph=True` for every derivative that goes into the loss, even the last one.**
#
# ```diff create-a-graph-for-each-derivative
#  (velocity,) = grad(position.sum(), times, create_graph=True)
# -(acceleration,) = grad(velocity.sum(), times)
# +(acceleration,) = grad(velocity.sum(), times, create_graph=True)
# ```
#
# With `retain_graph=True` instead, the error goes away, but backward treats `acceleration` as a constant,
# so the gradients are wrong.

# %% tags=["folded"]
# Train in both ways with L-BFGS, and plot what the network learns
line = "(acceleration,) = grad(velocity.sum(), times"
spring_losses = {
    "create_graph=True": lessons.patched(spring_loss, "{{create-a-graph-for-each-derivative}}"),
    "retain_graph=True": lessons.patched(spring_loss, f"-{line})\n+{line}, retain_graph=True)"),
}


def solve(loss_of):
    network, times = setup_spring()
    optimizer = torch.optim.LBFGS(
        network.parameters(), max_iter=80, history_size=20, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = loss_of(network, times)
        loss.backward()
        return loss

    optimizer.step(closure)
    return network(times).flatten().tolist()


solutions = {label: solve(loss_of) for label, loss_of in spring_losses.items()}
clock = torch.linspace(0, 3, 32)
with lessons.plot(
    "With create_graph=True the network follows the sine wave. With retain_graph=True it does not."
) as axes:
    for label, positions in solutions.items():
        axes.plot(clock.tolist(), positions, label=label)
    axes.plot(clock.tolist(), clock.sin().tolist(), "o", markevery=3, label="exact solution")
    axes.set(title="The spring, after training", xlabel="time", ylabel="position")
    axes.legend()

# %% [markdown]
# With the fix, the network's curve goes through the dots of the exact solution. With
# `retain_graph=True`, training ends far from them.


# %% tags=["check", "shows-physics-network-finds-the-sine"]
# Check the gradients against derivatives from the chain rule, and check the picture
def spring_by_hand(network, times):
    first, _, last = network
    hidden, rates = first(times).tanh(), first.weight.T
    velocity = last((1 - hidden**2) * rates)
    acceleration = last(-2 * hidden * (1 - hidden**2) * rates**2)
    position = last(hidden)
    start = position[0, 0] ** 2 + (velocity[0, 0] - 1) ** 2
    return (acceleration + position).square().mean() + start


def spring_gradient(loss_of):
    network, times = setup_spring()
    loss_of(network, times).backward()
    return torch.cat([each.grad.flatten() for each in network.parameters()])


wanted = spring_gradient(spring_by_hand)
assert agrees(spring_gradient(spring_losses["create_graph=True"]), wanted)
assert not agrees(spring_gradient(spring_losses["retain_graph=True"]), wanted, tolerance=0.01)
assert agrees(torch.tensor(solutions["create_graph=True"]), clock.sin(), tolerance=0.02)
assert not agrees(torch.tensor(solutions["retain_graph=True"]), clock.sin(), tolerance=0.2)

# %% [markdown]
# ### A PINN that fails in its second iteration
#
# If the first iteration works and the second one fails, look at how you make the inputs. This loop
# teaches a network to have the derivative cos(t).


# %%
def train_derivative(network, optimizer):
    times = torch.linspace(0, 1, 32, device=device).unsqueeze(1)
    times.requires_grad_()
    times = 3 * times
    for iteration in range(3):
        total = network(times).sum()
        (slopes,) = torch.autograd.grad(total, times, create_graph=True)
        loss = (slopes - times.cos()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %% tags=["folded"]
# Make a network, and run the loop
def setup_derivative():
    network = small_network(1, 16)
    return dict(network=network, optimizer=torch.optim.SGD(network.parameters(), lr=0.1))


with bt.expect_error("second time", brief=True):
    train_derivative(**setup_derivative())

# %% [markdown]
# The multiplication comes after `requires_grad_()`, so PyTorch records it. It runs only once, before
# the loop. The first backward frees its saved tensor, and the second backward needs it again.
#
# **The fix is to call `requires_grad_()` last.** Then `times` is a
# [leaf](../book/glossary.md#leaf), a tensor with no graph behind it.
#
# ```diff scale-first
# -times.requires_grad_()
#  times = 3 * times
# +times.requires_grad_()
# ```
#
# With `retain_graph=True` on `backward()` instead, the network gets the same gradients, but that is
# wasteful: it keeps every saved tensor for longer than you need it.


# %% tags=["check", "shows-scaled-times-fail-in-second-iteration"]
# Check when the loop fails, and check the fix against slopes from the chain rule
def derivative_by_hand(network, optimizer):
    first, _, last = network
    times = torch.linspace(0, 3, 32, device=device).unsqueeze(1)
    for iteration in range(3):
        slopes = last((1 - first(times).tanh() ** 2) * first.weight.T)
        optimizer.zero_grad()
        F.mse_loss(slopes, times.cos()).backward()
        optimizer.step()


iterations = lessons.patched(train_derivative, " optimizer.step()\n+yield")(**setup_derivative())
assert error_of(next, iterations) == ""
assert "second time" in error_of(next, iterations)
for diff in ("{{scale-first}}", "-loss.backward()\n+loss.backward(retain_graph=True)"):
    fixed = lessons.patched(train_derivative, diff)
    assert judge(fixed, derivative_by_hand, setup_derivative) == "same"

# %% [markdown]
# ## MAML
#
# **You take a gradient step inside your loss, and you want to differentiate through that step.**
# Model-agnostic meta-learning (MAML) adapts the weights to a task's *support* data, and then tests
# the adapted weights on the task's *query* data. This version returns the sum of both losses.


# %%
def task_loss(weights, data):
    inputs, targets = data
    return F.mse_loss(inputs @ weights, targets)


def maml_loss(weights, support, query):
    inner = task_loss(weights, support)
    (gradient,) = torch.autograd.grad(inner, weights)
    adapted = weights - 0.1 * gradient
    return task_loss(adapted, query) + inner


# %% tags=["folded", "shows-maml-reusing-support-loss-fails"]
# Make one task, and call backward on its loss
torch.manual_seed(0)
support, query = (random(6, 3), random(6)), (random(6, 3), random(6))
weights = random(3).requires_grad_()
with bt.expect_error("second time", brief=True):
    maml_loss(weights, support, query).backward()

# %% [markdown]
# `torch.autograd.grad` frees the [saved tensors](../book/glossary.md#saved-tensor) behind `inner`,
# and the final backward needs them again.
#
# **The fix is `create_graph=True`.** It keeps those tensors, and it lets the final backward go
# through `gradient` too.
#
# ```diff differentiate-through-the-step
# -(gradient,) = torch.autograd.grad(inner, weights)
# +(gradient,) = torch.autograd.grad(inner, weights, create_graph=True)
#  adapted = weights - 0.1 * gradient
# ```
#
# With `retain_graph=True` instead, the error goes away, but `gradient` is a constant, so you get the
# approximation that is called *first-order* MAML.
#
# If you return only the query loss, there is no error to warn you. Without `create_graph=True`, you
# then get first-order MAML too. That is fine if you chose it.


# %% tags=["check", "shows-maml-matches-closed-form"]
# Check each version against the formulas for a linear model
def slope_at(weights, data):
    inputs, targets = data
    return 2 * inputs.T @ (inputs @ weights.detach() - targets) / len(inputs)


def maml_gradient(diff):
    loss = lessons.patched(maml_loss, diff)(weights, support, query)
    return torch.autograd.grad(loss, weights)[0]


of_inner = slope_at(weights, support)
first_order = slope_at(weights - 0.1 * of_inner, query)
hessian = 2 * support[0].T @ support[0] / len(support[0])
full = first_order - 0.1 * hessian @ first_order
line = "(gradient,) = torch.autograd.grad(inner, weights"
only_query = "-return task_loss(adapted, query) + inner\n+return task_loss(adapted, query)"

assert not agrees(first_order + of_inner, full + of_inner, tolerance=0.01)
assert agrees(maml_gradient("{{differentiate-through-the-step}}"), full + of_inner)
assert agrees(maml_gradient(f"-{line})\n+{line}, retain_graph=True)"), first_order + of_inner)
assert agrees(maml_gradient(only_query), first_order)

# %% [markdown]
# ## Backward inside backward
#
# **You wrote a `torch.autograd.Function`, and the line that fails is inside its `backward`.** Deep
# equilibrium models and other implicit layers call autograd there. This layer repeats one update until
# its state stops changing. The update uses `feedback`, which is a fixed matrix. The layer's `backward` records
# that update once, and goes back through it many times.


# %%
class Equilibrium(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        state = torch.zeros_like(inputs)
        for _ in range(40):
            state = torch.tanh(feedback @ state + inputs)
        ctx.save_for_backward(inputs, state)
        return state

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        inputs, state = (t.detach().requires_grad_() for t in ctx.saved_tensors)
        with torch.enable_grad():
            after = torch.tanh(feedback @ state + inputs)
        total = gradient
        for _ in range(40):
            (extra,) = torch.autograd.grad(after, state, total)
            total = gradient + extra
        return torch.autograd.grad(after, inputs, total)[0]


# %% tags=["folded"]
# Make the matrix, run the layer, and call backward once
torch.manual_seed(0)
feedback = random(3, 3)
feedback /= 2 * feedback.norm()  # Small enough for both loops to converge.
inputs = random(3).requires_grad_()
with bt.expect_error("second time", brief=True):
    Equilibrium.apply(inputs).sum().backward()

# %% [markdown]
# Each `torch.autograd.grad` call is a backward pass of its own. The first one frees the
# [saved tensors](../book/glossary.md#saved-tensor) behind `after`, and the second one needs them.
#
# **The fix is `retain_graph=True` on every inner call but the last.**
#
# ```diff retain-inside
#  for _ in range(40):
# -    (extra,) = torch.autograd.grad(after, state, total)
# +    (extra,) = torch.autograd.grad(after, state, total, retain_graph=True)
#      total = gradient + extra
# ```
#
# Passing `retain_graph=True` to your outer `backward()` instead changes nothing, because the inner
# calls do not get that setting.

# %% tags=["check", "shows-outer-flag-does-not-reach-inner-call"]
# Check that `retain_graph=True` on the outer call does not help
assert "second time" in error_of(Equilibrium.apply(inputs).sum().backward, retain_graph=True)


# %% tags=["check", "shows-inner-retain-matches-closed-form"]
# Check the fix against the derivative of the equation itself
class Repaired(Equilibrium):
    backward = lessons.patched(Equilibrium.backward, "{{retain-inside}}")


state = Repaired.apply(inputs)
diagonal = torch.diag(1 - state.detach() ** 2)
exact = torch.linalg.solve(torch.eye(3, device=device) - diagonal @ feedback, diagonal)
assert agrees(torch.autograd.grad(state.sum(), inputs)[0], exact.sum(dim=0))

# %% [markdown]
# ### An inner graph that is stored on ctx
#
# Some functions record their inner [graph](../book/glossary.md#graph) in `forward`, and store it on
# `ctx`, the object that `forward` and `backward` share. One outer backward works. A second one fails,
# even if the first had `retain_graph=True`.


# %%
class StoredTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        with torch.enable_grad():
            ctx.inputs = inputs.detach().requires_grad_()
            ctx.outputs = ctx.inputs.tanh()
        return ctx.outputs.detach()

    @staticmethod
    def backward(ctx, gradient):
        return torch.autograd.grad(ctx.outputs, ctx.inputs, gradient)


# %% tags=["folded", "shows-inner-graph-kept-on-ctx-fails-second-call"]
# Ask for two gradients, with `retain_graph=True` on the first call
def two_rows(function, inputs):
    outputs = function.apply(inputs)
    (first,) = torch.autograd.grad(outputs[0], inputs, retain_graph=True)
    (second,) = torch.autograd.grad(outputs[1], inputs)
    return torch.stack([first, second])


with bt.expect_error("second time", brief=True):
    two_rows(StoredTanh, random(2).requires_grad_())

# %% [markdown]
# Both outer calls use the same inner graph, and the first one frees its saved tensors.
#
# **The fix is `retain_graph=True` on the inner call**, because another outer call may follow.
#
# ```diff retain-the-stored-graph
#  def backward(ctx, gradient):
# -    return torch.autograd.grad(ctx.outputs, ctx.inputs, gradient)
# +    return torch.autograd.grad(
# +        ctx.outputs, ctx.inputs, gradient, retain_graph=True
# +    )
# ```


# %% tags=["check", "shows-inner-graph-kept-on-ctx-needs-retaining"]
# Check both rows against the slope of tanh
class Retaining(StoredTanh):
    backward = lessons.patched(StoredTanh.backward, "{{retain-the-stored-graph}}")


pair = random(2).requires_grad_()
assert error_of(StoredTanh.apply(pair).sum().backward) == ""
assert agrees(two_rows(Retaining, pair), torch.diag(1 - pair.tanh() ** 2))

# %% [markdown]
# ## The torch.func way
#
# **`torch.func` gives you the same gradients, and it needs neither `retain_graph` nor `create_graph`.**
# It works on functions instead of tensors: `torch.func.grad(f)` is a new function that runs `f` and
# returns its gradient.
#
# One line replaces the whole loop of [Jacobian rows](#jacobian-rows):
#
# ```python func-jacobian
# rows = torch.func.jacrev(layer)(point)
# ```
#
# In [MAML](#maml), the final backward goes through the inner gradient, as it should:
#
# ```diff func-maml
# -(gradient,) = torch.autograd.grad(inner, weights)
# +gradient = torch.func.grad(task_loss)(weights, support)
# ```
#
# In a [gradient penalty](#gradient-penalty), `vmap` computes the gradient for each sample in the batch:
#
# ```diff func-penalty
# -(slopes,) = torch.autograd.grad(score, real)
# +slope_of = torch.func.grad(lambda sample: critic(sample).sum())
# +slopes = torch.func.vmap(slope_of)(real)
# ```
#
# The results have an ordinary [graph](../book/glossary.md#graph), so you put them into your loss and
# call `backward()` once, as usual.

# %% tags=["check", "shows-func-jacobian-and-maml"]
# Check the Jacobian and MAML against the same formulas as before
names = dict(torch=torch, layer=layer, point=point)
exec("{{func-jacobian}}", names)
assert agrees(names["rows"], jacobian)
assert agrees(maml_gradient("{{func-maml}}"), full + of_inner)


# %% tags=["check", "shows-func-penalty-matches-closed-form"]
# Check the penalty against slopes from the chain rule
def first_gradient(loop):
    things = setup_critic(count=1)
    loop(**things)
    return torch.cat([each.grad.flatten() for each in things["critic"].parameters()])


with_func = lessons.patched(train_critic, "{{func-penalty}}")
assert agrees(first_gradient(with_func), first_gradient(by_chain_rule(10)))

# %% [markdown]
# ## Key points
#
# - `torch.autograd.grad` is a backward pass, and it frees saved tensors.
# - For several gradients of one forward pass, pass `retain_graph=True` to every call but the last.
# - For a gradient that goes into a loss, pass `create_graph=True`. Without it that gradient is a
#   constant, and there may be no error to warn you.
# - To look at the gradient of your loss, read `.grad` after backward.
# - A call inside a custom backward needs its own `retain_graph=True`.

# %% [markdown]
# ## Exercises

# %% [markdown] tags=["exercise"]
# ### Train on energies and forces
#
# A model predicts the energy of a particle from its position. The force is minus the slope of
# that energy. Repair the loop so that both terms of the loss train the model.


# %% tags=["starter"]
def train(model, optimizer, batches):
    for positions, true_energies, true_forces in batches:
        positions = positions.detach().requires_grad_()
        energies = model(positions)
        (slopes,) = torch.autograd.grad(energies.sum(), positions)
        loss = (energies - true_energies).square().mean()
        loss = loss + (-slopes - true_forces).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("09-energies-and-forces", train)

# %% [markdown] tags=["hint"]
# Both `retain_graph=True` and `create_graph=True` remove the error. Which of them makes
# `slopes.requires_grad` true?


# %% tags=["solution"]
def train(model, optimizer, batches):
    for positions, true_energies, true_forces in batches:
        positions = positions.detach().requires_grad_()
        energies = model(positions)
        (slopes,) = torch.autograd.grad(energies.sum(), positions, create_graph=True)
        loss = (energies - true_energies).square().mean()
        loss = loss + (-slopes - true_forces).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


lessons.check("09-energies-and-forces", train)

# %% [markdown] tags=["solution"]
# `create_graph=True` does both jobs. It keeps the saved tensors that the energy term needs,
# and gives `slopes` the graph that the force term needs.

# %% [markdown] tags=["exercise"]
# ### A slope inside a loss
#
# What is `x.grad` after these lines? Answer with a whole number.
#
# ```python
# x = torch.tensor(3.0, requires_grad=True)
# y = x**3
# (slope,) = torch.autograd.grad(y, x, retain_graph=True)
# (y + slope).backward()
# ```

# %% tags=["starter"]
answer = None

lessons.check("09-slope-inside-a-loss", answer)

# %% [markdown] tags=["hint"]
# Does `slope` have a graph? And does `autograd.grad` write to `.grad`?

# %% tags=["solution"]
answer = 27

lessons.check("09-slope-inside-a-loss", answer)

# %% [markdown] tags=["solution"]
# `slope` is a constant, so only `y` contributes: 3x² = 27. With `create_graph=True` the slope
# would add its own derivative, 6x = 18.

# %% [markdown]
# ## Further reading
#
# These pages are in PyTorch's own documentation:
#
# - [`torch.autograd.grad`](https://docs.pytorch.org/docs/stable/generated/torch.autograd.grad.html)
#   describes `retain_graph` and `create_graph`.
# - [The tutorial on Jacobians and Hessians](https://docs.pytorch.org/tutorials/intermediate/jacobians_hessians.html)
#   shows faster ways to compute many rows.
# - [The tour of `torch.func`](https://docs.pytorch.org/docs/stable/func.whirlwind_tour.html) introduces
#   `grad`, `vmap` and `jacrev`.
# - [Extending PyTorch](https://docs.pytorch.org/docs/stable/notes/extending.html) explains how to write
#   your own `Function`.
