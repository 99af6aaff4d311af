"""Run a port on the device and stock on the CPU, through what a user would call.

Each port has a module here, with ``WORK``, which says what runs, a ``TOLERANCE``, and ``prepare(device)``.
That returns stock's work and then the port's, as functions that give tensors to compare.

For ``times.py`` it also has ``steps(device, tiny)``, which returns a ``Timing``.
"""

import contextlib
import functools
import importlib
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mps_ops import KernelFallbackWarning
from mps_ops.runtime import Autotuner

from ...._core.device import default_device
from ...._core.fallback import FALLBACKS
from ..findings import OK, PROBLEM, SKIPPED, WARNING, Check, Finding

Work = Callable[[], list[Tensor]]
# It takes as many steps as it is told to.
Steps = Callable[[int], object]
# What one step is, then stock's steps on the CPU, and the port's on the device.
Timing = tuple[str, Steps, Steps]


class NoTrial(Exception):
    """The message says why this installation has nothing to compare."""


def repeated(step: Callable[..., object], *arguments: object) -> Steps:
    """Return the steps that each call a function with these arguments."""

    def steps(count: int) -> None:
        for _ in range(count):
            step(*arguments)

    return steps


def training(model: torch.nn.Module, forward: Callable[[], Tensor]) -> Steps:
    """Return Adam's steps on the mean square of what ``forward`` returns."""
    optimiser = torch.optim.Adam(model.parameters(), 1e-4)

    def step() -> None:
        optimiser.zero_grad()
        forward().square().mean().backward()
        optimiser.step()

    return repeated(step)


@dataclass
class Remarks:
    """What took a slower path during some work, and how bad the worst of it is."""

    level: str = OK
    lines: list[str] = field(default_factory=list)


@contextlib.contextmanager
def watching() -> Iterator[Remarks]:
    """Note each kernel that fails, each port that falls back, and each implementation that a trial rules out.

    Some kernels are compiled for the sizes at hand, so only a run shows that they fail.
    """

    def detours() -> list[str]:
        return [
            *(f"{work} takes upstream's path, because {why}" for (_, work), whys in FALLBACKS.items() for why in whys),
            *(f"In {name}, {fault}" for name, tuner in Autotuner.instances.items() for fault in tuner.faults()),
        ]

    remarks, before = Remarks(), detours()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KernelFallbackWarning)
        yield remarks
    failures = [str(warning.message) for warning in caught if warning.category is KernelFallbackWarning]
    remarks.lines = failures + [line for line in detours() if line not in before]
    remarks.level = PROBLEM if failures else WARNING if remarks.lines else OK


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
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), watching() as remarks:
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
    return Finding(remarks.level if error <= module.TOLERANCE else PROBLEM, "\n".join([text, *remarks.lines]), figures)


def checks(port: str) -> Iterator[Check]:
    """Yield the one check that runs a port's trial on the default device."""
    yield Check("ports", port, functools.partial(trial, port, default_device()))
