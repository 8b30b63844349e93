"""See, understand and fix "Trying to backward through the graph a second time".

PYTEST_DONT_REWRITE: pytest would otherwise rewrite this whole package, because it has a plugin.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from backward_twice.version import __version__ as __version__

# pip checks this too, but a notebook's set-up cell unpacks the library without pip.
if sys.version_info < (3, 11):  # noqa: UP036
    raise ImportError(
        "backward_twice needs Python 3.11 or later, and this is Python "
        f"{sys.version_info[0]}.{sys.version_info[1]}. Run your program with a newer Python."
    )

if TYPE_CHECKING:
    from backward_twice.adapters.api.devices import device
    from backward_twice.adapters.api.drawing import before_after, draw
    from backward_twice.adapters.api.expectation import expect_error
    from backward_twice.adapters.api.experiments import compare, replay
    from backward_twice.adapters.api.explaining import explain, own
    from backward_twice.adapters.api.fixing import fix, resume
    from backward_twice.adapters.api.training import trains
    from backward_twice.adapters.api.watching import watch

__all__ = [
    "before_after",
    "compare",
    "device",
    "draw",
    "expect_error",
    "explain",
    "fix",
    "own",
    "replay",
    "resume",
    "trains",
    "watch",
]
# Each is loaded on first use, so that importing the package imports no torch.
_MODULES = {
    "before_after": "api.drawing",
    "compare": "api.experiments",
    "device": "api.devices",
    "draw": "api.drawing",
    "expect_error": "api.expectation",
    "explain": "api.explaining",
    "fix": "api.fixing",
    "load_ipython_extension": "ipython",
    "own": "api.explaining",
    "replay": "api.experiments",
    "resume": "api.fixing",
    "trains": "api.training",
    "unload_ipython_extension": "ipython",
    "watch": "api.watching",
}


def __getattr__(name: str) -> Any:
    if name in ("adapters", "analysis", "views"):
        # `bt.views.report.Report` and its like work after a plain `import backward_twice`.
        for module in ("adapters.api.experiments", "adapters.api.explaining"):
            importlib.import_module(f"{__name__}.{module}")
        return globals()[name]
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.adapters.{_MODULES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
