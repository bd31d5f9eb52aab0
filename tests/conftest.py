import os

import pytest
from hypothesis import settings

import analogsim as asim

# Test processes fill the cores, where BLAS's threads would spin waiting for each other. It reads
# this as NumPy loads, which nothing above has made it do.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Containers often set this, and then each process that a test starts compiles the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# One worker compiles most kernels for all while another builds the FPGA design, which needs none.
# The other long files follow, so that no worker is left alone with one at the end.
FIRST_FILES = [
    "test_gateware.py",
    "test_profiles.py",
    "test_explain.py",
    "test_docs.py",
    "test_papers.py",
    "test_processes.py",
    "test_characterize.py",
    "test_cli.py",
]

# The first example of a test may compile a kernel, so there is no deadline.
settings.register_profile("quick", deadline=None, derandomize=True, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(FIRST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(scope="session")
def digits():
    return asim.load_dataset("digits")


@pytest.fixture(scope="session")
def trained(digits):
    """Shared between tests: do not change it."""
    net = asim.MLP([64, 32, 10])
    asim.train(net, digits, epochs=10)
    return net
