from functools import partial

import torch
import torch.nn.functional as F


def by_class(embed, optimizer, examples, batches, skip_first=False):
    for index, (queries, labels) in enumerate(batches):
        optimizer.zero_grad()
        prototypes = torch.stack([embed(each).mean(0) for each in examples])
        if index or not skip_first:
            F.cross_entropy(embed(queries) @ prototypes.T, labels).backward()
        optimizer.step()


def once(embed, optimizer, examples, batches, retain=False):
    prototypes = embed(examples).mean(1)
    prototypes = prototypes if retain else prototypes.detach()
    for queries, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(embed(queries) @ prototypes.T, labels).backward(retain_graph=retain)
        optimizer.step()


ATTEMPTS = {
    "12-prototypes": {
        "another right answer": by_class,
        "retain_graph": partial(once, retain=True),
        "detach everything": once,
        "drop a loss": partial(by_class, skip_first=True),
    },
}
