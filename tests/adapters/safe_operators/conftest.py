import pytest

from mps_ports._core.safe_operators import safe_operators


@pytest.fixture
def oldest_torch_with_cures(simulate):
    """The safe operators on torch 2.7, which lacks the most operators."""
    simulate("2.7")
    with safe_operators():
        yield
