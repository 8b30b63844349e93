import torch.nn.functional as F


def divide_by_inverse(model, log_scale, optimizer, batches):
    for inputs, targets in batches:
        F.mse_loss(model(inputs) / (-log_scale).exp(), targets).backward()
        optimizer.step()
        optimizer.zero_grad()


def retain(model, log_scale, optimizer, batches):
    for inputs, targets in batches:
        optimizer.zero_grad()
        F.mse_loss(log_scale.exp() * model(inputs), targets).backward(retain_graph=True)
        optimizer.step()


def only_remove_the_flag(model, log_scale, optimizer, batches):
    scale = log_scale.exp()
    for inputs, targets in batches:
        optimizer.zero_grad()
        F.mse_loss(scale * model(inputs), targets).backward()
        optimizer.step()


def detach_scale(model, log_scale, optimizer, batches):
    divide_by_inverse(model, log_scale.detach(), optimizer, batches)


def skip_last_batch(model, log_scale, optimizer, batches):
    divide_by_inverse(model, log_scale, optimizer, batches[:-1])


ATTEMPTS = {
    "02-stale-scale": {
        "another right answer": divide_by_inverse,
        "retain_graph": retain,
        "only remove the flag": only_remove_the_flag,
        "detach everything": detach_scale,
        "drop a loss": skip_last_batch,
    },
}
