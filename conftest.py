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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A notebook's cells share a kernel, so they must run in one process."""
    for item in items:
        if item.path.suffix == ".ipynb" and config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
