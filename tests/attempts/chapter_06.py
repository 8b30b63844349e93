from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


def step(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def two_outputs(encoder, head, encoder_optimizer, head_optimizer, examples, *, resume):
    for context, queries in examples:
        outputs = encoder(context)
        leaves = scale, shift = [each.detach().requires_grad_() for each in outputs]
        for query, target in queries:
            F.mse_loss(head(scale * query + shift), target).backward()
            step(head_optimizer)
        resume(list(zip(outputs, [leaf.grad for leaf in leaves], strict=True)))
        step(encoder_optimizer)


def through_a_dot_product(pairs):
    sum((output * gradient).sum() for output, gradient in pairs).backward()


def one_by_one(pairs, retain_graph=False):
    for output, gradient in pairs:
        output.backward(gradient, retain_graph=retain_graph)


def recompute(encoder, head, encoder_optimizer, head_optimizer, examples):
    for context, queries in examples:
        for query, target in queries:
            scale, shift = encoder(context)
            F.mse_loss(head(scale * query + shift), target).backward()
            step(head_optimizer)
        step(encoder_optimizer)


def four_pages(encoder, head, encoder_optimizer, head_optimizer, examples, *, resume):
    for pages, queries in examples:
        with torch.no_grad():
            leaf = sum(map(encoder, pages))
        leaf.requires_grad_()
        for query, target in queries:
            F.mse_loss(head(leaf * query), target).backward()
            step(head_optimizer)
        resume(encoder, pages, leaf.grad)
        step(encoder_optimizer)


def with_checkpoints(encoder, pages, gradient):
    sum(checkpoint(encoder, page, use_reentrant=False) for page in pages).backward(gradient)


def all_at_once(encoder, pages, gradient):
    sum(map(encoder, pages)).backward(gradient)


def retaining(encoder, pages, gradient):
    for page in pages:
        encoder(page).backward(gradient, retain_graph=True)


def without_last_page(encoder, pages, gradient):
    with_checkpoints(encoder, pages[:-1], gradient)


def never(*_):
    pass


ATTEMPTS = {
    "06-two-outputs": {
        "another right answer": partial(two_outputs, resume=through_a_dot_product),
        "retain_graph": partial(two_outputs, resume=partial(one_by_one, retain_graph=True)),
        "detach everything": partial(two_outputs, resume=never),
        "drop a loss": partial(two_outputs, resume=lambda pairs: one_by_one(pairs[:1])),
        "resume twice": partial(two_outputs, resume=one_by_one),
        "recompute": recompute,
    },
    "06-four-pages": {
        "another right answer": partial(four_pages, resume=with_checkpoints),
        "retain_graph": partial(four_pages, resume=retaining),
        "detach everything": partial(four_pages, resume=never),
        "drop a loss": partial(four_pages, resume=without_last_page),
        "encode all pages again at once": partial(four_pages, resume=all_at_once),
    },
}
