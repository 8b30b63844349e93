"""`watch`."""

from __future__ import annotations

from backward_twice.capture.recorder import Recorder


def watch() -> Recorder:
    """Record which line makes each node and which backward frees it, inside a `with` block."""
    return Recorder()
