# ---
# jupyter:
#   chapter:
#     description: When retain_graph=True or create_graph=True is the right answer to "Trying
#       to backward through the graph a second time", from Jacobians and gradient penalties
#       to physics-informed networks and MAML.
#     minutes: 25
#     rule: For several gradients of one forward pass, use `retain_graph=True` on all but the
#       last. For a gradient inside a loss, use `create_graph=True`.
#     objectives:
#     - Choose between `retain_graph`, `create_graph` and neither.
#     - Recognize a derivative that has silently become a constant.
#     - Find the inner call that frees a graph inside a custom backward.
#     - Write the same derivatives with `torch.func`.
#     misconceptions:
#     - Only `backward()` frees saved tensors. `torch.autograd.grad` frees them too.
#     - Retaining is enough for a gradient penalty. It stops the error, and the penalty
#       trains nothing.
#     - The flag on an outer backward covers the calls inside it. Each call has its own.
# ---

# %% [markdown]
# # When twice is right

# %% [markdown] tags=["slide"]
# ## Two flags
#
# Some computations do need to pass through one graph twice. Ask what the first gradient is for.
#
# | You want | Pass to the first call | It does this |
# |---|---|---|
# | Another gradient of the same forward pass | `retain_graph=True` | Keeps the saved tensors |
# | A gradient inside a loss | `create_graph=True` | Gives the gradient a graph, and retains too |
# | A look at the loss's gradient | Nothing: drop that call | Backward leaves it in `.grad` |

# %% [markdown] tags=["teacher"]
# The message names only the first flag. Where the second is needed, the first one stops the
# error and gives wrong gradients. That is why each result here has a reference.

# %% tags=["setup"]
import torch
from torch import func, nn

import backward_twice as bt
from backward_twice import lessons

device = bt.device()

# %% [markdown]
# Each result is checked against an independent reference, in float64 so that rounding hides
# nothing.

# %%
torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape, dtype=torch.float64).to(device)


def agrees(name, found, reference, tolerance=1e-8):
    difference = ((found - reference).norm() / reference.norm()).item()
    print(f"{name:32} relative difference {difference:.0e}")
    return difference < tolerance


# %% [markdown]
# ## Jacobian rows
#
# One backward gives one gradient, that of a single output or of a weighted sum of outputs. A
# Jacobian needs a gradient for each output, all from one forward pass. `torch.autograd.grad` frees
# saved tensors just as `backward` does, so the second row fails.

# %% tags=["shows-second-jacobian-row-fails"]
matrix, point = random(3, 4) / 2, random(4).requires_grad_()


def layer(point):
    return torch.tanh(matrix @ point)


outputs = layer(point)
torch.autograd.grad(outputs[0], point)
with bt.expect_error("second time"):
    torch.autograd.grad(outputs[1], point)

# %% [markdown]
# Here the message's advice is right. Retain on every call but the last, which then frees the
# saved tensors. The reference is the closed form, since the slope of tanh is 1 − tanh².

# %% tags=["shows-retained-rows-match-closed-form"]
outputs = layer(point)
rows = []
for index, output in enumerate(outputs):
    is_last = index == len(outputs) - 1
    rows += torch.autograd.grad(output, point, retain_graph=not is_last)

jacobian = (1 - outputs.detach() ** 2)[:, None] * matrix
assert agrees("rows, closed form", torch.stack(rows), jacobian)

# %% [markdown]
# The same goes for a separate gradient of each task's loss. If you only add those gradients
# up, add the losses instead and call backward once.
#
# ## Gradient penalty
#
# A gradient penalty puts a model's slope into its loss. Here a *critic*, the discriminator of a
# Wasserstein GAN, is penalized where the slope of its score, with respect to its input, has a
# length other than 1.


# %%
def setup():
    critic = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    critic.double().to(device)
    return {"critic": critic, "samples": random(8, 2)}


def penalty(slopes):
    return 10 * (slopes.norm(dim=1) - 1).square().mean()


def no_flag(critic, samples):
    samples = samples.detach().requires_grad_()
    scores = critic(samples)
    (slopes,) = torch.autograd.grad(scores.sum(), samples)
    (scores.mean() + penalty(slopes)).backward()


# %% [markdown]
# You see one `backward()`, but it is the second pass. The `autograd.grad` call was the first,
# and it freed saved tensors that `scores.mean()` still needs.

# %% tags=["shows-grad-call-frees-what-the-loss-needs"]
with bt.expect_error("second time"):
    no_flag(**setup())

# %% [markdown]
# Try each flag, and a second forward pass. The reference writes the slope out by the chain
# rule, so it needs only one ordinary backward.


# %%
def retain(critic, samples):
    samples = samples.detach().requires_grad_()
    scores = critic(samples)
    (slopes,) = torch.autograd.grad(scores.sum(), samples, retain_graph=True)
    (scores.mean() + penalty(slopes)).backward()


def create(critic, samples):
    samples = samples.detach().requires_grad_()
    scores = critic(samples)
    (slopes,) = torch.autograd.grad(scores.sum(), samples, create_graph=True)
    (scores.mean() + penalty(slopes)).backward()


def forward_again(critic, samples):
    samples = samples.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(critic(samples).sum(), samples)
    (critic(samples).mean() + penalty(slopes)).backward()


def closed_form(critic, samples):
    first, _, last = critic
    hidden = torch.tanh(first(samples))
    slopes = ((1 - hidden**2) * last.weight) @ first.weight
    (last(hidden).mean() + penalty(slopes)).backward()


# %%
lessons.predict(
    "What does the penalty do with `retain_graph=True`, as the message advises?",
    {
        "It trains the critic's slope": (
            "That takes a graph behind `slopes`, and retaining makes none."
        ),
        "It raises another error": (
            "`scores.mean()` requires grad, so backward has a graph to run."
        ),
        "It adds to the loss, and trains nothing": (
            "`slopes` has no graph, so the penalty is a constant."
        ),
    },
    answer="It adds to the loss, and trains nothing",
)

# %% tags=["slide", "shows-penalty-needs-create-graph"]
versions = [no_flag, retain, forward_again, closed_form, create]
lab = bt.compare(
    {version.__name__: version for version in versions},
    setup=setup,
    reference="closed_form",
)
assert lab["create"].verdict == "same"
assert lab["retain"].verdict == lab["forward_again"].verdict == "wrong"
lab

# %% [markdown] tags=["teacher"]
# Three changes remove the error, and one is right. Offer a quick test for real code: a
# gradient that goes into a loss must have requires_grad set.

# %% [markdown]
# `create_graph=True` records the backward pass as new nodes, so `slopes` leads back to the
# weights. Without it the penalty is a constant, and you get the gradient of the scores alone.

# %% tags=["shows-retained-penalty-is-a-constant"]
critic, samples = setup().values()
(unpenalized,) = torch.autograd.grad(critic(samples).mean(), critic[0].weight)
retain(critic, samples)
assert agrees("retained, no penalty at all", critic[0].weight.grad, unpenalized)

# %% [markdown]
# Beware of `forward_again`. A Wasserstein GAN usually computes its penalty on a forward pass of its
# own, so a forgotten `create_graph=True` gives no error there.
#
# ### When the grad call was not needed
#
# The same error comes from a call that only looks at a gradient, say to log its size.

# %% tags=["shows-logging-grad-call-fails"]
critic.zero_grad()
loss = critic(samples).square().mean()
(logged,) = torch.autograd.grad(loss, critic[0].weight)
with bt.expect_error("second time"):
    loss.backward()

# %% [markdown]
# Retaining would work, and would compute that gradient twice. Drop the call, and read `.grad`
# after backward. For the gradient of an input, call `requires_grad_()` on it before the
# forward pass; for that of an intermediate tensor, call `retain_grad()` on it.

# %% tags=["shows-grad-attribute-replaces-the-call"]
critic.zero_grad()
critic(samples).square().mean().backward()
assert agrees(".grad, the dropped call", critic[0].weight.grad, logged)

# %% [markdown]
# ## Physics-informed networks
#
# A physics-informed network has a differential equation as its loss. Take a spring:
# u″ + u = 0, with u(0) = 0 and u′(0) = 1. Both derivatives go into the loss, so both calls
# need `create_graph=True`, the last one too.


# %%
def derivative(values, times):
    # Each value depends on its own time alone, so the sum loses nothing.
    return torch.autograd.grad(values.sum(), times, create_graph=True)[0]


def spring_loss(times):
    position = network(times)
    velocity = derivative(position, times)
    residual = derivative(velocity, times) + position
    start = position[0, 0] ** 2 + (velocity[0, 0] - 1) ** 2
    return residual.square().mean() + start


network = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
network.double().to(device)
grid = torch.linspace(0, 1, 32, dtype=torch.float64).unsqueeze(1).to(device)

# %% [markdown]
# With the flags right, one trap is left. Scale the times *after* `requires_grad_()`, outside
# the loop, and that multiplication is a node which every iteration shares.

# %% tags=["shows-scaled-times-fail-in-second-iteration"]
times = 3 * grid.clone().requires_grad_()
spring_loss(times).backward()
with bt.expect_error("second time"):
    spring_loss(times).backward()

# %% [markdown]
# This second pass is an accident, as in
# [Graphs that hide](08-graphs-that-hide.ipynb). Scale first, so that `times` is a leaf. Then
# `backward()` needs no flag, and the network finds the exact solution, sin t.

# %% tags=["shows-physics-network-finds-the-sine"]
times = (3 * grid).requires_grad_()
optimizer = torch.optim.LBFGS(
    network.parameters(),
    max_iter=80,
    history_size=20,
    line_search_fn="strong_wolfe",
)


def closure():
    optimizer.zero_grad()
    loss = spring_loss(times)
    loss.backward()
    return loss


optimizer.step(closure)
assert agrees("network, sin t", network(times), times.sin(), tolerance=0.02)

# %% [markdown]
# ## MAML
#
# Model-agnostic meta-learning takes a gradient step on a task's *support* data, and scores the
# adapted weights on its *query* data. The outer gradient must pass through that step, so the
# inner call needs `create_graph=True`.

# %%
support, query = (random(6, 3), random(6)), (random(6, 3), random(6))
weights, rate = random(3).requires_grad_(), 0.1


def task_loss(weights, data):
    inputs, targets = data
    return (inputs @ weights - targets).square().mean() / 2


def maml_losses(create_graph):
    support_loss = task_loss(weights, support)
    (slope,) = torch.autograd.grad(support_loss, weights, create_graph=create_graph)
    return support_loss, task_loss(weights - rate * slope, query)


# %% [markdown]
# Without `create_graph=True`, you meet the error if the outer loss reuses part of the inner forward
# pass, such as the support loss.

# %% tags=["shows-maml-reusing-support-loss-fails"]
support_loss, query_loss = maml_losses(create_graph=False)
with bt.expect_error("second time"):
    (query_loss + support_loss).backward()

# %% [markdown]
# If it reuses nothing, there is no error, and you get *first-order* MAML: the query gradient at
# the adapted weights. The full gradient is that one times (I − rate × H), where H is the
# Hessian of the support loss. For a linear model, both have a closed form.


# %% tags=["shows-maml-matches-closed-form"]
def slope_at(weights, data):
    inputs, targets = data
    return inputs.T @ (inputs @ weights.detach() - targets) / len(inputs)


first_order = slope_at(weights - rate * slope_at(weights, support), query)
hessian = support[0].T @ support[0] / len(support[0])
full = first_order - rate * hessian @ first_order

(created,) = torch.autograd.grad(maml_losses(create_graph=True)[1], weights)
(plain,) = torch.autograd.grad(maml_losses(create_graph=False)[1], weights)
assert agrees("create_graph, full MAML", created, full)
assert agrees("no flag, first-order MAML", plain, first_order)
assert not agrees("no flag, full MAML", plain, full, tolerance=1e-3)

# %% [markdown]
# ## Backward inside backward
#
# A custom `Function` may call autograd in its own backward. This layer solves
# z = tanh(W z + x) by repetition, and records none of it. Its backward builds the graph of one
# repetition, and passes through that graph many times.

# %%
feedback = random(3, 3)
feedback /= 2 * feedback.norm()  # small enough for both loops to converge


class Equilibrium(torch.autograd.Function):
    @staticmethod
    def forward(ctx, drive, retain_inside):
        state = torch.zeros_like(drive)
        for _ in range(40):
            state = torch.tanh(feedback @ state + drive)
        ctx.save_for_backward(drive, state)
        ctx.retain_inside = retain_inside
        return state

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        drive, state = (t.detach().requires_grad_() for t in ctx.saved_tensors)
        with torch.enable_grad():
            after = torch.tanh(feedback @ state + drive)
        total, retain = gradient, ctx.retain_inside
        for _ in range(40):
            (echo,) = torch.autograd.grad(after, state, total, retain_graph=retain)
            total = gradient + echo
        return torch.autograd.grad(after, drive, total)[0], None


# %% [markdown]
# Each inner call is a backward of its own, with its own flag. Retaining on the outer call does
# not reach it.

# %% tags=["shows-outer-flag-does-not-reach-inner-call"]
drive = random(3).requires_grad_()
with bt.expect_error("second time"):
    Equilibrium.apply(drive, False).sum().backward(retain_graph=True)

# %% [markdown]
# The flag belongs on the inner calls, all but the last. The reference differentiates the
# equation itself: dz/dx = (I − D W)⁻¹ D, where D is the diagonal matrix of 1 − z².

# %% tags=["shows-inner-retain-matches-closed-form"]
state = Equilibrium.apply(drive, True)
state.sum().backward()

diagonal = torch.diag(1 - state.detach() ** 2)
identity = torch.eye(3, dtype=torch.float64, device=device)
exact = torch.linalg.solve(identity - diagonal @ feedback, diagonal)
assert agrees("inner retain, closed form", drive.grad, exact.sum(dim=0))

# %% [markdown]
# Build the inner graph in `backward`, as here, and each outer call gets a new one. If you build
# it in `forward` and keep it on `ctx`, all outer calls share it. Then a second outer call
# fails, although the first one retained.


# %% tags=["shows-inner-graph-kept-on-ctx-fails-second-call"]
class KeepsGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx, point, retain_inside):
        with torch.enable_grad():
            ctx.point = point.detach().requires_grad_()
            ctx.outputs = layer(ctx.point)
        ctx.retain_inside = retain_inside
        return ctx.outputs.detach()

    @staticmethod
    def backward(ctx, gradient):
        (result,) = torch.autograd.grad(
            ctx.outputs, ctx.point, gradient, retain_graph=ctx.retain_inside
        )
        return result, None


def two_rows(outputs):
    (first,) = torch.autograd.grad(outputs[0], point, retain_graph=True)
    (second,) = torch.autograd.grad(outputs[1], point)
    return torch.stack([first, second])


with bt.expect_error("second time"):
    two_rows(KeepsGraph.apply(point, False))

# %% [markdown]
# Here even the last inner call must retain, since another outer call may follow.

# %% tags=["shows-inner-graph-kept-on-ctx-needs-retaining"]
found = two_rows(KeepsGraph.apply(point, True))
assert agrees("kept graph, closed form", found, jacobian[:2])

# %% [markdown]
# ## The torch.func way
#
# `torch.func` differentiates functions instead of tensors. `grad(f)` is another function, which
# runs `f` afresh on each call. You nest transforms to get higher derivatives, and there is no
# flag to forget. Here are the Jacobian and MAML again, against the same closed forms.


# %% tags=["shows-func-jacobian-and-maml"]
def adapted_loss(weights):
    slope = func.grad(task_loss)(weights, support)
    return task_loss(weights - rate * slope, query)


assert agrees("jacrev, closed form", func.jacrev(layer)(point), jacobian)
assert agrees("grad of grad, full MAML", func.grad(adapted_loss)(weights), full)

# %% [markdown]
# It mixes with an ordinary training loop. `vmap(grad(...))` gives the slope at each sample,
# and the result keeps its path to the module's parameters.


# %% tags=["shows-func-penalty-matches-closed-form"]
def with_func(critic, samples):
    slopes = func.vmap(func.grad(lambda one: critic(one).sum()))(samples)
    (critic(samples).mean() + penalty(slopes)).backward()


def gradient_from(version):
    critic.zero_grad()
    version(critic, samples)
    return torch.cat([each.grad.flatten() for each in critic.parameters()])


found, reference = gradient_from(with_func), gradient_from(closed_form)
assert agrees("func penalty, closed form", found, reference)

# %% [markdown]
# That path is an ordinary graph, so the usual rule holds for it: one backward, unless you
# retain.

# %% [markdown] tags=["slide"]
# ## Key points
#
# - `torch.autograd.grad` is a backward pass, and frees saved tensors.
# - For several gradients of one forward pass, retain on all calls but the last.
# - A gradient that a loss should train needs `create_graph=True`. With `retain_graph=True`
#   alone it is a constant, and nothing warns you.
# - To look at the loss's gradient, read `.grad` after backward.
# - A call inside a custom backward has its own flag. `torch.func` needs none.

# %% [markdown] tags=["teacher"]
# Contrast this with the earlier cases. Here you can name the later call that needs the saved
# tensors, and the last call frees them, so nothing is retained into the next iteration.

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
# Either flag stops the error. After which one is `slopes.requires_grad` true?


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
# What is `x.grad` after this? Answer with a whole number.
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
