import importlib
import math
import pkgutil
import subprocess
import sys

import pytest
import torch

import mps_ops
from mps_ops.runtime import Library
from mps_ports._core.patching import PORTS, is_installed

HEADER = "#include <metal_stdlib>\nusing namespace metal;\n"


def needs(port):
    """Return a mark that skips a test unless the port's framework is installed."""
    return pytest.mark.skipif(not is_installed(port), reason=f"needs the {port} extra")


EACH_PORT = [pytest.param(port, marks=needs(port)) for port in PORTS]


def relative_error(actual, expected, floor=0.0):
    """Return the error's norm over the expected norm, or over ``floor`` if that is larger.

    It is never NaN, which ``max`` would drop and which is how the simulator marks unwritten memory. A NaN in either
    tensor gives infinity, and two tensors of zeros give zero.
    """
    expected = expected.detach().cpu().double()
    error = (actual.detach().cpu().double() - expected).norm()
    if error == 0:
        return 0.0
    return float((error / expected.norm().clamp(min=floor)).nan_to_num(nan=math.inf, posinf=math.inf))


def with_gradients(function, *tensors, device="cpu"):
    """Return the result and its gradients, moved to the CPU. The incoming gradient is fixed random whole numbers."""
    leaves = [tensor.detach().to(device).requires_grad_() for tensor in tensors]
    out = function(*leaves)
    weights = torch.randint(1, 9, out.shape, generator=torch.Generator().manual_seed(0)).to(out.dtype)
    return [tensor.detach().cpu() for tensor in (out, *torch.autograd.grad(out, leaves, weights.to(device)))]


def shipped_libraries():
    """Return every library of kernels in the op core, by its module and name."""
    modules = (importlib.import_module(found.name) for found in pkgutil.walk_packages(mps_ops.__path__, "mps_ops."))
    return {
        f"{module.__name__}.{name}{key}": library
        for module in modules
        for name, value in vars(module).items()
        for key, library in (value.items() if isinstance(value, dict) else [("", value)])
        if isinstance(library, Library)
    }


def python(*arguments, **options):
    """Run a new Python process, and return it with its output as text."""
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def python_with_mps(*arguments, **options):
    """Run a script, or ``-m`` and a module, in a new process that has the real or the simulated ``mps`` device."""
    simulator = () if sys.platform == "darwin" else ("-m", "mps_sim")
    return python(*simulator, *arguments, **options)


class Touches:
    """An object whose pickle creates a file when it is loaded, as a stand-in for code that must not run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")
