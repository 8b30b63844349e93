"""Two scenes have the same key only for the same object."""

import sys
import weakref

import torch

from backward_twice.capture.graph.scenes import read_scene


class Holder:
    def __init__(self):
        self.weight = torch.ones(1, requires_grad=True)


def variables_now():
    return read_scene([sys._getframe(1)], {}).frames[0].variables


def test_an_object_keeps_its_key_and_its_successor_at_that_address_gets_another():
    lasting, addresses, seen = Holder(), [], []
    for _ in range(20):
        passing = Holder()
        addresses.append(id(passing))
        seen.append(variables_now())
        reference = weakref.ref(passing)
        del passing
        assert reference() is None
    assert len(set(addresses)) < 20
    assert len({each["passing"] for each in seen}) == 20
    assert {each["lasting"] for each in seen} == {variables_now()["lasting"]}
    assert lasting.weight.grad is None
