import torch


def with_func(model, positions):
    slope = torch.func.grad(lambda one: model(one).sum())
    return model(positions), torch.func.vmap(slope)(positions)


def with_flags(model, positions, **flags):
    positions = positions.detach().requires_grad_()
    energies = model(positions)
    return energies, torch.autograd.grad(energies.sum(), positions, **flags)[0]


def retain(model, positions):
    return with_flags(model, positions, retain_graph=True)


def create_without_retaining(model, positions):
    return with_flags(model, positions, create_graph=True, retain_graph=False)


def forward_again(model, positions):
    return model(positions), with_flags(model, positions)[1]


def detach_all(model, positions):
    return [each.detach() for each in with_flags(model, positions)]


def loop(predict, energy_weight=1):
    def train(model, optimizer, batches):
        for positions, true_energies, true_forces in batches:
            energies, slopes = predict(model, positions)
            loss = energy_weight * (energies - true_energies).square().mean()
            optimizer.zero_grad()
            (loss + (slopes + true_forces).square().mean()).backward()
            optimizer.step()

    return train


ATTEMPTS = {
    "09-energies-and-forces": {
        "another right answer": loop(with_func),
        "retain_graph": loop(retain),
        "create without retaining": loop(create_without_retaining),
        "forward again": loop(forward_again),
        "detach everything": loop(detach_all),
        "drop a loss": loop(with_func, energy_weight=0),
    },
}
