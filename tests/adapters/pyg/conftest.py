import pytest

import mps_ports
from mps_ports._core.fallback import FALLBACKS


@pytest.fixture(scope="module")
def patched():
    """Patch PyG for a whole file of tests, since patching searches every imported module."""
    with mps_ports.patch("pyg"):
        yield


@pytest.fixture
def fallbacks():
    """The reasons for this test's fallbacks, by port and work. They are forgotten after every test."""
    return FALLBACKS
