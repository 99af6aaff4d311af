"""Decide, once per process and device, whether an op's kernels can be trusted."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._registration import is_traced
from .device import is_out_of_memory

Probe = Callable[[torch.device, bool], Sequence[torch.Tensor]]


class KernelFallbackWarning(RuntimeWarning):
    """A kernel failed its first-use check, and the op's plain torch version runs in its place."""


class StrictModeError(RuntimeError):
    """A kernel failed its first-use check, and ``MPS_PORTS_STRICT`` forbids the plain version."""


def is_switched_on(variable: str) -> bool:
    """Return False if an environment variable is 0, and True if it is 1 or unset.

    Raises:
        ValueError: If it is set to anything else.
    """
    value = os.environ.get(variable) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{variable} must be 0 or 1, not {value!r}.")
    return value == "1"


def kernels_enabled() -> bool:
    """Return False if ``MPS_PORTS_KERNELS=0`` has turned all kernels off.

    Raises:
        ValueError: If the variable is set to anything but 0 or 1.
    """
    return is_switched_on("MPS_PORTS_KERNELS")


@contextlib.contextmanager
def hidden_from_the_caller() -> Iterator[None]:
    """Keep a check or a trial, which runs in the first call only, away from whatever records the caller's work.

    Activation checkpointing needs a call to run the same operators and save the same tensors when it is repeated.
    """
    own_hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with _disable_current_modes(), own_hooks if torch.is_grad_enabled() else contextlib.nullcontext():
        yield


class KernelGate:
    """Lets an op use its kernels on a GPU once they have matched its plain version on the CPU.

    The check runs once for each device. A gate that has been used appears in ``mps_ports.status()``.

    Args:
        name: The op's name, for warnings and reports.
        probe: ``probe(device, kernel)`` runs the op on a small fixed input on ``device``, with kernels if ``kernel``
            is true, and returns a sequence of tensors. It must not draw from torch's global random state.
        tolerance: An element may differ by ``tolerance * (abs(expected) + floor)``. Zero asks for equality.
        floor: The magnitude below which the bound is absolute rather than relative.
    """

    instances: ClassVar[dict[str, "KernelGate"]] = {}

    def __init__(self, name: str, probe: Probe, tolerance: float = 0.0, floor: float = 1.0) -> None:
        self.name = name
        self._probe, self._tolerance, self._floor = probe, tolerance, floor
        self._faults: dict[torch.device, str | None] = {}
        self._warned: set[torch.device] = set()
        self.instances[name] = self

    def _find_fault(self, device: torch.device) -> str | None:
        # The caller's autocast and default device must not change what the probe computes.
        with torch.autocast(device.type, enabled=False), torch.device("cpu"):
            expected = self._probe(torch.device("cpu"), False)
            try:
                actual = [result.cpu() for result in self._probe(device, True)]
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return f"failed to compile or run ({type(error).__name__}: {error})"
        for got, want in zip(actual, expected, strict=True):
            if got.shape != want.shape:
                return f"disagrees with the plain version (shape {tuple(got.shape)} for {tuple(want.shape)})"
            close = got.isclose(want, self._tolerance, self._tolerance * self._floor, equal_nan=True)
            if not close.all():
                return f"disagrees with the plain version ({got[~close][0]:.7g} for {want[~close][0]:.7g})"
        return None

    def fault(self, device: torch.device) -> str | None:
        """Run the check on a GPU, unless it has run there already.

        Args:
            device: An ``mps`` or ``cuda`` device.

        Returns:
            None if the kernels passed. Otherwise, words that complete a sentence that starts with "The kernel".

        Raises:
            RuntimeError: If the device runs out of memory. That says nothing about the kernels, so the next call
                checks them again.
        """
        if device not in self._faults:
            with torch.no_grad(), hidden_from_the_caller():
                self._faults[device] = self._find_fault(device)
        return self._faults[device]

    def is_open(self, device: torch.device) -> bool:
        """Return whether the op should use its kernels. A failed check gives one ``KernelFallbackWarning``.

        Args:
            device: The device of the op's input. On the CPU the answer is always False. So it is while
                ``torch.compile``, ``torch.func`` or ``torch.jit.trace`` traces the caller.

        Raises:
            RuntimeError: If the check fails while ``MPS_PORTS_STRICT=1``, or runs out of memory.
        """
        if device.type not in ("mps", "cuda") or is_traced() or not kernels_enabled():
            return False
        if (fault := self.fault(device)) is None:
            return True
        message = f"The kernel of {self.name} on {device} {fault}."
        if os.environ.get("MPS_PORTS_STRICT", "0") not in ("", "0"):
            raise StrictModeError(f"{message} MPS_PORTS_STRICT forbids the plain version.")
        if device not in self._warned:
            self._warned.add(device)
            warnings.warn(f"{message} The slower plain version runs instead.", KernelFallbackWarning, stacklevel=3)
        return False

    def describe(self) -> str:
        """Return a line for ``mps_ports.status()`` about the checks that have run, which is empty if none has."""
        return "; ".join(
            f"plain version on {device}: the kernel {fault}"
            if fault
            else f"Metal kernel on {device}: it passed its check"
            for device, fault in self._faults.copy().items()
        )

    def reset(self) -> None:
        """Forget the results of the check, so that it runs again on next use."""
        self._faults.clear()
        self._warned.clear()
