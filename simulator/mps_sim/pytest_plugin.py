"""Fixtures that let one suite serve a Mac and Linux. Enable them with ``-p mps_sim.pytest_plugin``."""

from collections.abc import Callable, Iterator

import pytest
import torch

from . import install
from ._device import installed


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mps_sim")
    group.addoption("--mps-torch", metavar="RELEASE", help="simulate this release (default: the installed one)")
    group.addoption("--mps-macos", metavar="RELEASE", help="simulate this macOS (default: the bugs of every one)")
    group.addoption("--mps-on-cuda", action="store_true", help="give the mps fixture an NVIDIA GPU instead")


def pytest_configure(config: pytest.Config) -> None:
    # The device must exist before collection, which may import Lightning or run a backward pass.
    if not (torch.backends.mps.is_built() or config.getoption("--mps-on-cuda")):
        try:
            install(config.getoption("--mps-torch"), macos=config.getoption("--mps-macos"))
        except ValueError as error:
            raise pytest.UsageError(str(error)) from error


def pytest_report_header(config: pytest.Config) -> str:
    if installed():
        release, macos = config.getoption("--mps-torch") or torch.__version__, config.getoption("--mps-macos")
        return f"mps: simulated, as torch {release} on {f'macOS {macos}' if macos else 'every macOS'}"
    return "mps: replaced by cuda" if config.getoption("--mps-on-cuda") else "mps: this Mac's GPU"


@pytest.fixture(scope="session")
def mps(pytestconfig: pytest.Config) -> torch.device:
    """The real ``mps`` device on a Mac, and the simulated one elsewhere."""
    if pytestconfig.getoption("--mps-on-cuda"):
        return torch.device("cuda", 0)
    if not torch.backends.mps.is_available():
        pytest.fail("This torch has an MPS backend, but this Mac offers it no device.")
    return torch.device("mps", 0)


@pytest.fixture
def simulate(pytestconfig: pytest.Config) -> Iterator[Callable[..., None]]:
    """``mps_sim.install`` for the length of one test. It skips the test where the device is real."""
    if not installed():
        pytest.skip("needs the simulated device")
    yield install
    install(pytestconfig.getoption("--mps-torch"), macos=pytestconfig.getoption("--mps-macos"))
