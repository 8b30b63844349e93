"""Leaves a record of each behaviour that the notebooks assert: see tools/record.py."""

import pytest

from backward_twice import device
from tools.record import BehaviourRecord


def pytest_configure(config: pytest.Config) -> None:
    try:
        chosen = device()
    except RuntimeError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(BehaviourRecord(chosen))
