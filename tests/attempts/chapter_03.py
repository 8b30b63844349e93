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
