"""See, understand and fix "Trying to backward through the graph a second time"."""

from backward_twice.adapters.devices import device
from backward_twice.adapters.drawing import before_after, draw
from backward_twice.adapters.expectation import expect_error
from backward_twice.adapters.experiments import compare, replay
from backward_twice.adapters.explaining import explain
from backward_twice.adapters.watching import load_ipython_extension as load_ipython_extension
from backward_twice.adapters.watching import unload_ipython_extension as unload_ipython_extension
from backward_twice.adapters.watching import watch

__version__ = "0.1.0"
__all__ = [
    "before_after",
    "compare",
    "device",
    "draw",
    "expect_error",
    "explain",
    "replay",
    "watch",
]
