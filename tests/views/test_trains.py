"""`bt.trains`. Each expectation is worked out by hand from the loop that stands beside it."""

import gc
import re
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import backward_twice as bt

UNUSED, ZERO, READ = (
    "a gradient that nothing uses",
    "a gradient of zero",
    "a gradient that your code reads",
)
TRAINS = "trains through optimizer"


def links(table):
    """From the text that the reader sees: {(loss, part): words}."""
    found = {}
    for line in str(table).replace("`", "").split("\n"):
        if link := re.fullmatch(r"    [=-]{2} (.*) [=-]+[>x] (.*)", line):
            found[loss, link[2]] = link[1]  # noqa: F821
        else:
            loss = line.strip()  # noqa: F841
    assert "could not be recorded" not in str(table)
    return found


def two_layers():
    torch.manual_seed(0)
    encoder, head = nn.Linear(3, 3), nn.Linear(3, 1)
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.01)
    return encoder, head, optimizer, torch.randn(4, 3)


def gan(clear_first=True, set_to_none=True):
    generator, critic, _, noise = two_layers()
    g_optimizer = torch.optim.SGD(generator.parameters(), lr=0.1)
    d_optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
    with bt.trains() as table:
        for _ in range(3):
            d_loss = critic(generator(noise).detach()).square().mean()
            if clear_first:
                d_optimizer.zero_grad(set_to_none)
            d_loss.backward()
            d_optimizer.step()
            d_optimizer.zero_grad(set_to_none)
            g_loss = -critic(generator(noise)).mean()
            g_optimizer.zero_grad(set_to_none)
            g_loss.backward()
            g_optimizer.step()
    return table


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    ("clear_first", "stray"), [(True, UNUSED), (False, "trains through d_optimizer")]
)
def test_a_stray_gradient_trains_unless_it_is_cleared(clear_first, stray, set_to_none, capsys):
    table = gan(clear_first, set_to_none)
    assert links(table) == {
        ("d_loss", "critic"): "trains through d_optimizer",
        ("g_loss", "generator"): "trains through g_optimizer",
        ("g_loss", "critic"): stray,
    }
    assert capsys.readouterr().err == f"{table}\n"


def test_a_state_of_zeros_gives_a_gradient_of_zero():
    cell, spare = nn.RNNCell(2, 2, bias=False), nn.Linear(1, 1)
    optimizer = torch.optim.SGD([*cell.parameters(), *spare.parameters()], lr=0.1)
    with bt.trains() as table:
        for _ in range(2):
            loss = cell(torch.ones(1, 2), torch.zeros(1, 2)).sum()
            loss.backward()
            optimizer.step()
    assert links(table) == {
        ("loss", "cell.weight_ih"): TRAINS,
        ("loss", "cell.weight_hh"): ZERO,
        ("no loss", "spare"): "no gradient",
    }


def test_a_part_of_a_model_is_named_as_a_whole():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with bt.trains() as table:
        model[1](model[0](torch.ones(2)).detach()).sum().backward()
    assert links(table) == {
        ("the loss", "model[1]"): UNUSED,
        ("no loss", "model[0]"): "no gradient",
    }


def test_the_terms_of_a_sum_are_told_apart():
    encoder, head, optimizer, x = two_layers()
    with bt.trains() as table:
        task, penalty = head(encoder(x)).sum(), encoder(x).square().sum()
        loss = task + head(x).sum() + 0 * penalty
        loss.backward()
        optimizer.step()
    assert links(table) == {
        ("task", "encoder"): TRAINS,
        ("task", "head"): TRAINS,
        ("term 2 of the sum loss", "head"): TRAINS,
        ("penalty", "encoder"): ZERO,
    }


@pytest.mark.parametrize("way", ["closure", "checkpoint", "assigned", "late", "clipped"])
def test_other_ways_to_a_step(way):
    encoder, head, optimizer, x = two_layers()

    def closure(step=50):
        optimizer.zero_grad()
        code = encoder(x) if step > 40 else x
        output = checkpoint(head, code, use_reentrant=True) if way == "checkpoint" else head(code)
        loss = output.sum()
        if way != "assigned":
            return loss.backward()
        held = optimizer.param_groups[0]["params"]
        gradients = torch.autograd.grad(loss, held)
        for each, gradient in zip(held, gradients, strict=True):
            each.grad = gradient

    with bt.trains() as table:
        for step in range(45) if way == "late" else [50]:
            if way == "closure":
                optimizer.step(closure)
                continue
            closure(step)
            if way == "clipped":
                nn.utils.clip_grad_norm_(head.parameters(), 0.1)
            optimizer.step()
    assert links(table) == {("loss", "encoder"): TRAINS, ("loss", "head"): TRAINS}


def test_updates_by_hand_are_not_confused_with_logging():
    written, replaced, logged = (torch.ones(2, requires_grad=True) for _ in range(3))
    with bt.trains() as table:
        for _ in range(2):
            loss = (written * replaced * logged).sum()
            loss.backward()
            written.data -= 0.1 * written.grad
            replaced = (replaced - 0.1 * replaced.grad).detach().requires_grad_()
            logged.grad.norm()
    assert links(table) == {
        ("loss", "written"): "trains by hand",
        ("loss", "replaced"): "trains by hand",
        ("loss", "logged"): READ,
    }


def test_a_crash_is_passed_on_and_the_figure_is_shown(capsys):
    encoder, head, optimizer, x = two_layers()
    with pytest.raises(RuntimeError, match="a second time"), bt.trains() as table:
        code = encoder(x).tanh()
        first, second = head(code).sum(), code.sum()
        first.backward()
        second.backward()
        optimizer.step()
    assert links(table)["second", "encoder"] == "backward fails on the way"
    assert "ended with an error" in capsys.readouterr().err


def test_observing_changes_nothing_and_keeps_nothing():
    def run():
        encoder, head, optimizer, x = two_layers()
        for _ in range(3):
            code = nn.functional.dropout(encoder(x))
            head(code).sum().backward()
            optimizer.step()
        alive = weakref.ref(code), weakref.ref(head.weight)
        return [encoder.weight.grad, encoder.weight.detach(), torch.get_rng_state()], alive

    plain, _ = run()
    gc.collect()
    gc.disable()
    try:
        with bt.trains():
            watched, alive = run()
            assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()
    assert all(map(torch.equal, plain, watched))
    assert not torch.overrides._get_current_function_mode_stack()


def test_what_is_kept_does_not_grow_with_the_steps():
    x, sizes = torch.ones(2, requires_grad=True), []
    with bt.trains():
        for step in range(1, 1001):
            x.square().sum().backward()
            x = (x - 0.001 * x.grad).detach().requires_grad_()
            if step in (300, 1000):
                gc.collect()
                sizes.append(len(gc.get_objects()))
    assert sizes[1] - sizes[0] < 200


def test_the_readers_text_stays_text():
    weights = {"<img src=x>": torch.ones(1, requires_grad=True)}
    with bt.trains() as table:
        weights["<img src=x>"].exp().sum().backward()
    assert "<img" not in table._repr_html_() and "&lt;img" in table._repr_html_()
    assert "<script" not in table._repr_html_() and UNUSED in table._repr_html_()


def test_an_empty_block_says_so():
    assert "with bt.trains():" in str(bt.trains())
    with bt.trains() as table:
        pass
    assert "No backward call" in str(table)
