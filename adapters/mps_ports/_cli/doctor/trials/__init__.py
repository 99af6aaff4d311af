"""Run a port on the device and stock on the CPU, through what a user would call.

Each port has a module here, with ``WORK``, which says what runs, a ``TOLERANCE``, and ``prepare(device)``.
That returns stock's work and then the port's, as functions that give tensors to compare.
"""

import functools
import importlib
import math
import time
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mps_ops import KernelFallbackWarning

from ...._core.device import default_device
from ..findings import OK, PROBLEM, SKIPPED, Check, Finding

Work = Callable[[], list[Tensor]]


class NoTrial(Exception):
    """The message says why this installation has nothing to compare."""


def _timed(work: Work) -> tuple[list[Tensor], float]:
    """Return the results of a first run, and the seconds that a second run takes once everything is compiled."""
    results = [result.detach().cpu().clone() for result in work()]
    start = time.perf_counter()
    for result in work():
        result.cpu()
    return results, time.perf_counter() - start


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    return float(error.nan_to_num(math.inf, math.inf))


def trial(port: str, device: torch.device) -> Finding:
    """Run one port's trial, and report its worst error and both times."""
    module = importlib.import_module(f".{port}", __package__)
    torch.manual_seed(0)
    try:
        # By default, NVIDIA GPUs round a convolution's input to 10 bits.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", KernelFallbackWarning)
            (expected, stock_seconds), (actual, seconds) = map(_timed, module.prepare(device))
    except NoTrial as reason:
        return Finding(SKIPPED, str(reason))
    error = max(_relative_error(*pair) for pair in zip(actual, expected, strict=True))
    text = (
        f"{module.WORK}\nrelative error {error:.1e} (limit {module.TOLERANCE:.0e}); "
        f"{seconds:.3f} s on {device}, and {stock_seconds:.3f} s in stock on the CPU"
    )
    figures = {"device": device.type, "seconds": seconds, "stock_seconds": stock_seconds, "limit": module.TOLERANCE}
    # JSON has no infinity.
    figures["error"] = error if math.isfinite(error) else None
    # Some kernels are compiled for the sizes at hand, so only a run shows that they fail.
    fallbacks = [str(warning.message) for warning in caught if warning.category is KernelFallbackWarning]
    return Finding(
        OK if error <= module.TOLERANCE and not fallbacks else PROBLEM, "\n".join([text, *fallbacks]), figures
    )


def checks(port: str) -> Iterator[Check]:
    """Yield the one check that runs a port's trial on the default device."""
    yield Check("ports", port, functools.partial(trial, port, default_device()))
