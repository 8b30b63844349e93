from functools import partial

from torch.utils.checkpoint import checkpoint


def segment(block, hidden, condition):
    return hidden + block(hidden * condition)


def train(blocks, prompt, optimizer, batches, how):
    for inputs in batches[:-1] if how == "drop" else batches:
        condition = prompt.tanh()
        hidden = inputs + condition
        given = condition.detach() if how == "detach" else condition
        for block in blocks:
            if how == "no checkpoints":
                hidden = segment(block, hidden, given)
            elif how == "retain":
                captured = partial(segment, block, condition=given)
                hidden = checkpoint(captured, hidden, use_reentrant=True)
            else:
                hidden = checkpoint(segment, block, hidden, given, use_reentrant=True)
        optimizer.zero_grad()
        hidden.square().mean().backward(retain_graph=how == "retain")
        optimizer.step()


ATTEMPTS = {
    "10-captured-condition": {
        "another right answer": partial(train, how="argument"),
        "retain_graph": partial(train, how="retain"),
        "detach everything": partial(train, how="detach"),
        "drop a loss": partial(train, how="drop"),
        "no checkpoints": partial(train, how="no checkpoints"),
    },
}
