import pytest

from tests.support import kernels


@pytest.fixture
def kernel(tmp_path):
    with kernels.started(tmp_path) as started:
        yield started
