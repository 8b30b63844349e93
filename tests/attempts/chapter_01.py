import torch
import torch.nn.functional as F


def training_with(backward):
    def train(model, optimizer, batches):
        for inputs, targets in batches:
            optimizer.zero_grad()
            backward(model(inputs), targets)
            optimizer.step()

    return train


def both_in_one_call(outputs, targets):
    torch.autograd.backward([F.mse_loss(outputs, targets), outputs.abs().mean()])


def retain(outputs, targets):
    F.mse_loss(outputs, targets).backward(retain_graph=True)
    outputs.abs().mean().backward()


def detach_all(outputs, targets):
    both_in_one_call(outputs.detach(), targets)


def detach_penalty(outputs, targets):
    (F.mse_loss(outputs, targets) + outputs.detach().abs().mean()).backward()


def drop_penalty(outputs, targets):
    F.mse_loss(outputs, targets).backward()


ATTEMPTS = {
    "01-two-losses": {
        "another right answer": training_with(both_in_one_call),
        "retain_graph": training_with(retain),
        "detach everything": training_with(detach_all),
        "detach the penalty": training_with(detach_penalty),
        "drop a loss": training_with(drop_penalty),
    },
}
