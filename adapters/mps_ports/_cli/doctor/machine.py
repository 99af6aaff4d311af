"""What can be told of this machine without importing torch."""

import os
import platform

from packaging.version import Version

from ..._core.mac import Mac, this_mac
from ..._core.patching import PORTS, is_installed
from ..._core.releases import installed, outside, release_of
from .findings import OK, PROBLEM, SKIPPED, WARNING, Finding

# What each variable does when it is on, and how bad that is.
_SWITCHES = {
    "PYTORCH_ENABLE_MPS_FALLBACK": (WARNING, "missing operators run slowly on the CPU; the ports do not need it"),
    "PYTORCH_MPS_FAST_MATH": (PROBLEM, "kernels lose accuracy and can miss NaN; unset it"),
    "PYTORCH_MPS_PREFER_METAL": (WARNING, "matrix products take another route than torch's usual one"),
    "PYTORCH_MPS_METAL_VERSION": (WARNING, "the kernels are written for Metal 3.1"),
    "MPS_PORTS_STRICT": (WARNING, "a kernel that fails its check raises, and its plain version does not take over"),
}
# The oldest macOS that torch supports, from each of these releases on.
_OLDEST_MACOS = {(2, 7): 13, (2, 9): 14, (2, 16): 15}


def _intel_fault(mac: Mac) -> str | None:
    if not mac.intel_python:
        return None
    if not mac.apple_silicon:
        return "this Mac has an Intel chip, and the ports need Apple silicon"
    return "this is an Intel Python under Rosetta; install an arm64 Python, and make a new environment with it"


def why_no_mps(mac: Mac | None, torch_release: tuple[int, ...], built: bool) -> str:
    """Return the likeliest reason why torch has no ``mps`` device, with its cure. ``built`` is torch's own flag."""
    if mac is None:
        return "this is not a Mac"
    if fault := _intel_fault(mac):
        return fault
    if not built:
        return "this torch was built for the CPU only; reinstall it with: pip install --force-reinstall torch"
    oldest = max((macos for release, macos in _OLDEST_MACOS.items() if release <= torch_release), default=13)
    if mac.macos and Version(mac.macos).major < oldest:
        return f"this torch needs macOS {oldest} or later, and this is {mac.macos}; update macOS or use an older torch"
    return "Metal offers torch no GPU, as in some virtual machines and sandboxes"


def hardware() -> dict[str, Finding]:
    """Report on the chip, the system and Python."""
    mac = this_mac()
    memory = (mac.memory if mac else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) / 2**30
    python = f"{platform.python_version()} for {platform.machine()}"
    fault = _intel_fault(mac) if mac else None
    return {
        "chip": Finding(OK, f"{mac.chip if mac else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GB"),
        "system": Finding(OK, f"macOS {mac.macos}" if mac else platform.platform()),
        "python": Finding(PROBLEM, f"{python}: {fault}") if fault else Finding(OK, python),
    }


def versions() -> dict[str, Finding]:
    """Report on the installed releases of mps-ports, torch and each framework."""
    found = {"mps-ports": Finding(OK, release_of("mps-ports") or "a checkout that is not installed")}
    for port in ("torch", *PORTS):
        for name, release in installed(port).items():
            fault = outside(port, name, release)
            found[name] = Finding(WARNING if fault else OK, fault or release, {"version": release})
        if port in PORTS and not is_installed(port):
            found[PORTS[port][0]] = Finding(SKIPPED, f'not installed; for this port, run: pip install ".[{port}]"')
    return found


def settings() -> dict[str, Finding]:
    """Report on the environment variables that change ``mps`` or the ports."""
    found = {}
    for name, value in sorted(os.environ.items()):
        if name in _SWITCHES and value not in ("", "0"):
            found[name] = Finding(_SWITCHES[name][0], f"{value}: {_SWITCHES[name][1]}")
        elif name == "PYTORCH_MPS_HIGH_WATERMARK_RATIO" and not value.strip("0."):
            found[name] = Finding(WARNING, f"{value}: with no limit, running out of memory can freeze the Mac")
        elif name == "MPS_PORTS_KERNELS" and value == "0":
            found[name] = Finding(WARNING, f"{value}: the slower plain versions run in place of all kernels")
        elif name.startswith(("MTL_", "METAL_")):
            found[name] = Finding(WARNING, f"{value}: Metal's debugging aids slow every launch")
        elif name.startswith(("PYTORCH_MPS_", "MPS_PORTS_")):
            found[name] = Finding(OK, value)
    return found or {"variables": Finding(OK, "none is set that changes mps or the ports")}
