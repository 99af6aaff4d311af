import gc
import os
import random
import sys
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from packaging.version import Version

import global_state
from mps_ops.runtime import registry
from mps_ports._core import safe_operators
from mps_ports._core.fallback import CURES_USED, FALLBACKS, FAST_PATHS

os.environ["MPS_PORTS_STRICT"] = "1"
os.environ["MPS_PORTS_SAVE_CHOICES"] = "0"  # No test may read or write the user's own choices.
os.environ["MPLBACKEND"] = "agg"
YOLOX_OPS = ("conv2d", "separable_conv2d", "conv_block", "batch_norm_activation")
if sys.platform != "darwin":
    # The simulator checks each memory access, so a trial of a kernel for YOLOX's layers is slow there, and always lost.
    # The fixture ``yolox_kernels`` turns them on.
    os.environ.update({f"MPS_PORTS_{op.upper()}": "torch" for op in YOLOX_OPS})
os.environ.pop("PYTORCH_ENABLE_MPS_FALLBACK", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has one core, and so do the processes that its tests start.
    torch.set_num_threads(1)
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# Compiling umap, which scvi-integration imports, would take a minute. From 1.13, scanpy needs it compiled.
if all(Version(scanpy.version) < Version("1.13") for scanpy in distributions(name="scanpy")):
    os.environ.setdefault("NUMBA_DISABLE_JIT", "1")
# Starting numba's thread pool sets torch's number of threads too, since they share OpenMP.
os.environ["NUMBA_NUM_THREADS"] = str(torch.get_num_threads())

settings.register_profile(
    "seeded", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    """Keep the garbage collector from walking the frameworks' millions of objects again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolate():
    """Start each test from the same random state, and fail the test that leaves a global setting changed."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    before = global_state.read()
    yield
    FALLBACKS.clear()
    FAST_PATHS.clear()
    CURES_USED.clear()
    global_state.close_progress_bars()
    if leaks := global_state.restore(before):
        pytest.fail(f"The test left global state behind: {'; '.join(leaks)}.", pytrace=False)


@pytest.fixture
def simulate(simulate, pytestconfig):
    """The simulator's fixture, for a process that may be patched already: the safe operators follow the release."""

    def install(*args, **kwargs):
        registrations = safe_operators._OF_TORCH, safe_operators._OF_TORCHVISION
        for registration in registrations:
            registration.unregister()
        try:
            simulate(*args, **kwargs)
        finally:
            for registration in registrations:
                registration.register()

    yield install
    install(pytestconfig.getoption("--mps-torch"), macos=pytestconfig.getoption("--mps-macos"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data. Tests that need it are skipped if there is none."""
    if "MPS_PORTS_TEST_DATA" not in os.environ:
        pytest.skip("MPS_PORTS_TEST_DATA is not set")
    return Path(os.environ["MPS_PORTS_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def pyg_examples():
    """The folder ``examples`` in a checkout of PyG 2.8. Tests that need it are skipped if there is none."""
    if "MPS_PORTS_TEST_PYG_EXAMPLES" not in os.environ:
        pytest.skip("MPS_PORTS_TEST_PYG_EXAMPLES is not set")
    if not hasattr(pytest.importorskip("torch_geometric.typing"), "WITH_FPS"):
        pytest.skip("the examples need PyG 2.8")
    return Path(os.environ["MPS_PORTS_TEST_PYG_EXAMPLES"]).resolve(strict=True)


@pytest.fixture(params=["kernel", "plain on the GPU", "cpu"])
def device(request, mps, monkeypatch):
    """Run a test once for each path that an op can take."""
    if request.param == "plain on the GPU":
        monkeypatch.setenv("MPS_PORTS_KERNELS", "0")
    return torch.device("cpu") if request.param == "cpu" else mps


@pytest.fixture
def fix(monkeypatch):
    """Forget what the autotuners have timed, and return a function that fixes their choices as a user would.

    ``fix(conv3d="conv2d")`` fixes one op's implementation, and ``fix()`` fixes every op to torch's.
    """
    autotuners = registry.autotuners()
    for autotuner in autotuners.values():
        autotuner.reset()
        monkeypatch.delenv(autotuner.variable, raising=False)

    def set_implementations(**implementations):
        for op, implementation in (implementations or dict.fromkeys(autotuners, "torch")).items():
            monkeypatch.setenv(autotuners[op].variable, implementation)

    yield set_implementations
    for autotuner in autotuners.values():
        autotuner.reset()


@pytest.fixture
def yolox_kernels(monkeypatch):
    """Run YOLOX's layers through our kernels, here and in new processes, whichever a timing would choose."""
    for op in YOLOX_OPS:
        monkeypatch.setenv(f"MPS_PORTS_{op.upper()}", "kernel")


@pytest.fixture
def fallbacks():
    """The reasons for the fallbacks that this test causes, by port and work."""
    FALLBACKS.clear()
    return FALLBACKS
