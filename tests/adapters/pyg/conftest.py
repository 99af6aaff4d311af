import pytest

import mps_ports


@pytest.fixture(scope="module")
def patched():
    """Patch PyG for a whole file of tests, since patching searches every imported module."""
    with mps_ports.patch("pyg"):
        yield
