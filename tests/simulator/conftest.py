import pytest


@pytest.fixture(autouse=True)
def _simulated_only(simulate):
    """These tests describe the simulator, so they are skipped on a real device."""
