"""Report which path each piece of work has taken, and why."""

import torch

from mps_ops.runtime import Autotuner, KernelGate, kernels_enabled

from .fallback import CURES_USED, FALLBACKS, FAST_PATHS
from .patching import CUDA, PORTS, applied, is_installed, waiting


class Status(dict[str, str]):
    """A line of text for each port, piece of work and op, by name. It prints as a table."""

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:{width}}  {line}" for name, line in self.items())


def _port_line(name: str) -> str:
    if not PORTS[name]:
        return "patched: a program's code uses the port" if name in applied else "not patched"
    if name in applied:
        return "patched: upstream's names use the port"
    if name in waiting and is_installed(name):
        return "patched on import: the program has not imported the framework yet"
    if is_installed(name):
        return f"not patched: only names imported from mps_ports.{name} use the port"
    return f"not installed: it needs {' or '.join(PORTS[name])}"


def _cuda_line() -> str:
    if CUDA not in applied:
        return 'not patched: "cuda" means CUDA'
    if torch.backends.mps.is_available() and not torch.cuda.is_available():
        return 'patched: the program\'s "cuda" means mps'
    return f"patched, with no effect: there is {'CUDA' if torch.cuda.is_available() else 'no mps device'}"


def status() -> Status:
    """Report which ports are patched, and which path the work of this process has taken so far.

    It runs nothing on the device. To check every kernel, run ``mps-ports doctor``.

    Returns:
        A dictionary of lines of text, which prints as a table. Its keys are each port's name, ``"cuda"``,
        ``"PORT fast path: WORK"``, ``"PORT fallback: WORK"`` for work that took upstream's slower path,
        ``"safe operator: NAME"`` for each of torch's operators that ours has replaced in some call, the name of
        each op that has used a GPU, and ``"OP choice"`` for each op whose implementation was timed or is fixed.
    """
    report = Status({name: _port_line(name) for name in PORTS})
    report[CUDA] = _cuda_line()
    # These are copies, because other threads may be at work.
    for (port, work), how in FAST_PATHS.copy().items():
        report[f"{port} fast path: {work}"] = f"took the fast path: {how}"
    for (port, work), reasons in FALLBACKS.copy().items():
        report[f"{port} fallback: {work}"] = f"took upstream's slower path, because {'; and because '.join(reasons)}"
    for operator, fault in CURES_USED.copy():
        key = f"safe operator: {operator}"
        report[key] = (
            f"{report[key]}, and {fault}" if key in report else f"ours served in place of torch's, which {fault}"
        )
    if not kernels_enabled():
        report["kernels"] = "off: with MPS_PORTS_KERNELS=0, each op runs its plain version"
    lines = {name: gate.describe() for name, gate in KernelGate.instances.copy().items()}
    lines |= {f"{name} choice": autotuner.describe() for name, autotuner in Autotuner.instances.copy().items()}
    report.update({name: line for name, line in lines.items() if line})
    return report
