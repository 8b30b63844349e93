from functools import partial

import torch
import torch.nn.functional as F


def detached(state):
    return tuple(part.detach() for part in state)


def lstm_loop(lstm, head, optimizer, windows, carry=detached, retain=False):
    state = None
    for features, target in windows:
        optimizer.zero_grad()
        outputs, state = lstm(features, state)
        F.mse_loss(head(outputs), target).backward(retain_graph=retain)
        optimizer.step()
        state = carry(state)


def copied_without_a_graph(state):
    with torch.no_grad():
        return state[0].clone(), state[1].clone()


def lstm_outputs_detached(lstm, head, optimizer, windows):
    lstm_loop(lstm, lambda outputs: head(outputs.detach()), optimizer, windows)


def lstm_without_last_window(lstm, head, optimizer, windows):
    lstm_loop(lstm, head, optimizer, windows[:-1])


def lstm_never_cleared(lstm, head, optimizer, windows):
    state = None
    for features, target in windows:
        outputs, state = lstm(features, state)
        F.mse_loss(head(outputs), target).backward()
        optimizer.step()
        state = detached(state)


def lstm_cleared_too_late(lstm, head, optimizer, windows):
    state = None
    for features, target in windows:
        outputs, state = lstm(features, state)
        F.mse_loss(head(outputs), target).backward()
        optimizer.zero_grad()
        optimizer.step()
        state = detached(state)


def lstm_without_a_step(lstm, head, optimizer, windows):
    for features, target in windows:
        optimizer.zero_grad()
        F.mse_loss(head(lstm(features)[0]), target).backward()


def carrying(carry, **options):
    return partial(lstm_loop, carry=lambda state: carry(*state), **options)


# What the refusal must say, and the mistake that it must say it for.
LSTM_MISTAKES = {
    "freed. `state[1]` leads": carrying(lambda h, c: (h.detach(), c)),
    "freed. `state[0]` leads": carrying(lambda h, c: (h, c.detach())),
    "freed. `state[0]` and `state[1]` lead": carrying(lambda h, c: (h, c)),
    "If you retain": carrying(lambda h, c: (h, c), retain=True),
    "can do without": partial(lstm_loop, retain=True),
    "forgets the windows": carrying(lambda h, c: None),
    "`c` starts from zeros": carrying(lambda h, c: (h.detach(), torch.zeros_like(c))),
    "`h` starts from zeros": carrying(lambda h, c: (torch.zeros_like(h), c.detach())),
    "changed places": carrying(lambda h, c: detached((c, h))),
    "`c` is lost": carrying(lambda h, c: detached((h, h))),
    "`h` is lost": carrying(lambda h, c: detached((c, c))),
    "Clear them": lstm_never_cleared,
    "every step finds none": lstm_cleared_too_late,
    "2 optimizer steps, not 3": lstm_without_last_window,
    "never calls the optimizer": lstm_without_a_step,
    "Something is detached": lstm_outputs_detached,
}


def budget_loop(cell, optimizer, windows, cut_each=False, retain=False, first_loss=0):
    state = None
    for window in windows:
        losses = []
        for features, target in window:
            state = cell(features, state)
            losses.append(F.mse_loss(state, target))
            if cut_each:
                state = state.detach()
        torch.autograd.backward(losses[first_loss:], retain_graph=retain)
        state = state.detach()
    optimizer.step()


ATTEMPTS = {
    "03-lstm-state": {
        "another right answer": partial(lstm_loop, carry=copied_without_a_graph),
        "retain_graph": partial(lstm_loop, carry=lambda state: state, retain=True),
        "detach everything": lstm_outputs_detached,
        "drop a loss": lstm_without_last_window,
        "forget the state": partial(lstm_loop, carry=lambda state: None),
    },
    "03-memory-budget": {
        "another right answer": budget_loop,
        "retain_graph": partial(budget_loop, retain=True),
        "detach everything": partial(budget_loop, cut_each=True),
        "drop a loss": partial(budget_loop, first_loss=1),
    },
}
