"""Chapter 11's advice for memory that stays full, after an error that a real kernel has printed."""

import pytest

from tests.support import kernels
from tools.book import advice
from tools.book.chapters import all_chapters

CRASH = """
import weakref

import torch

references = []


def forward(batch):
    hidden = batch * 2
    references.append(weakref.ref(hidden.untyped_storage()))
    return torch.empty(2**50, dtype=torch.uint8)


def train():
    batch = torch.ones(1024)
    references.append(weakref.ref(batch.untyped_storage()))
    forward(batch)


train()
"""
IN_USE = "print([each() is not None for each in references])"


@pytest.mark.slow
def test_the_advice_frees_the_tensors_of_every_frame(tmp_path):
    (chapter,) = (each for each in all_chapters() if each.number == "11")
    with kernels.started(tmp_path) as kernel:
        assert "memory" in kernel.run(CRASH).error
        assert kernel.check(IN_USE) == "[True, True]"
        ran = kernel.run(advice.named_blocks(chapter.prose)["clear-frames"])
        assert (ran.error, ran.text) == ("", "")
        assert kernel.check(IN_USE) == "[False, False]"
