import os

import pytest

from driver.brokers import Cluster
from driver.processes import Processes


@pytest.fixture
def binary():
    return os.environ["INTEROP_ASOF"]


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as children:
        yield children


@pytest.fixture
def cluster(processes, binary):
    return Cluster(processes, binary, 3)
