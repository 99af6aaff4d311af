import pytest

import mps_ports


@pytest.fixture
def patched():
    with mps_ports.patch("pointnet"):
        yield
