"""The checks that need torch: the device, each kernel, and torch's known bugs."""

import functools
from collections.abc import Iterator

import torch
from packaging.version import Version

from mps_ops.runtime import KernelGate, kernels_enabled, registry

from ..._core.device import default_device
from ..._core.mac import this_mac
from . import bugs, load
from .findings import OK, PROBLEM, SKIPPED, WARNING, Check, Finding
from .machine import why_no_mps


def _check_mps() -> Finding:
    if not torch.backends.mps.is_available():
        release = Version(torch.__version__).release[:2]
        return Finding(PROBLEM, f"not usable: {why_no_mps(this_mac(), release, torch.backends.mps.is_built())}")
    if (total := (torch.arange(4.0).to("mps") * 2).sum().item()) != 12:
        return Finding(PROBLEM, f"not usable: it computes 0 + 2 + 4 + 6 as {total}")
    if not hasattr(torch.mps, "compile_shader"):
        return Finding(PROBLEM, "it cannot compile kernels before torch 2.7; run: pip install --upgrade torch")
    if this_mac() is None:
        return Finding(WARNING, "usable, but this is not a Mac, so nothing below is a result from one")
    return Finding(OK, f"usable, with {torch.mps.recommended_max_memory() / 2**30:.1f} GB for torch")


def _check_kernel(gate: KernelGate, device: torch.device) -> Finding:
    if (fault := gate.fault(torch.empty(0, device=device).device)) is None:
        return Finding(OK, f"passes on {device}")
    return Finding(PROBLEM, f"the slower plain version runs instead, because the kernel {fault}")


def _skipped(name: str, reason: str) -> Check:
    return Check("kernels", name, functools.partial(Finding, SKIPPED, reason))


def _kernel_checks(device: torch.device, full: bool) -> Iterator[Check]:
    if full:
        yield Check("device", "under load", functools.partial(load.repeated_launches, device))
    for folder, package in registry.import_ops().items():
        yield _skipped(folder, f"it needs {package}, which comes with the port that uses it")
    for name, gate in sorted(registry.gates().items()):
        yield Check("kernels", name, functools.partial(_check_kernel, gate, device))


def checks(full: bool = False) -> Iterator[Check]:
    """Yield the checks of the default device. ``full`` adds the test under load."""
    yield Check("device", "mps", _check_mps)
    device = default_device()
    if device.type == "cpu":
        yield _skipped("all", "there is no GPU, so the plain versions run")
    elif not kernels_enabled():
        yield _skipped("all", "MPS_PORTS_KERNELS=0, so the plain versions run")
    else:
        yield from _kernel_checks(device, full)
    if device.type == "mps":
        for name, bug in bugs.BUGS.items():
            yield Check("bugs", name, functools.partial(bugs.probe, bug, device), WARNING)
