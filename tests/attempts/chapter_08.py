from functools import partial

import torch
import torch.nn.functional as F


def in_place_under_no_grad(encoder, prototypes, optimizer, batches):
    center = torch.zeros(8, device=prototypes.device)
    for inputs, labels in batches:
        features = encoder(inputs)
        optimizer.zero_grad()
        F.cross_entropy(F.linear(features - center, F.normalize(prototypes)), labels).backward()
        optimizer.step()
        with torch.no_grad():
            center.lerp_(features.mean(0), 0.1)


def cheat(encoder, prototypes, optimizer, batches, how):
    center = torch.zeros(8, device=prototypes.device)
    for inputs, labels in batches[:-1] if how == "drop" else batches:
        directions = F.normalize(prototypes.detach() if how == "detach" else prototypes)
        features = encoder(inputs)
        loss = F.cross_entropy((features - center) @ directions.T, labels)
        optimizer.zero_grad()
        loss.backward(retain_graph=how == "retain")
        optimizer.step()
        if how != "no average":
            center = 0.9 * center + 0.1 * (features if how == "retain" else features.detach()).mean(
                0
            )


ATTEMPTS = {
    "08-two-carriers": {
        "another right answer": in_place_under_no_grad,
        "retain_graph": partial(cheat, how="retain"),
        "detach everything": partial(cheat, how="detach"),
        "drop a loss": partial(cheat, how="drop"),
        "never update the average": partial(cheat, how="no average"),
    },
}
