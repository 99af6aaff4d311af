"""What kind of Mac this is."""

import platform
import subprocess
import sys
from typing import NamedTuple


class Mac(NamedTuple):
    """A Mac's chip, its release of macOS and its memory in bytes, and whether Python is built for Intel chips."""

    chip: str
    macos: str
    memory: int
    apple_silicon: bool
    intel_python: bool


def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def this_mac() -> Mac | None:
    """Describe this Mac, or return None on another system.

    It asks sysctl, because under Rosetta the platform module reports an Intel Mac, and may report macOS 10.16.
    """
    if sys.platform != "darwin":
        return None
    names = "machdep.cpu.brand_string", "kern.osproductversion", "hw.memsize", "hw.optional.arm64"
    chip, macos, memory, arm = map(_sysctl, names)
    return Mac(chip, macos, int(memory or 0), arm == "1", platform.machine() == "x86_64")
