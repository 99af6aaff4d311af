"""What kind of Mac this is."""

import platform
import subprocess
import sys
from typing import NamedTuple


class Mac(NamedTuple):
    chip: str
    macos: str
    apple_silicon: bool
    intel_python: bool


def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def this_mac() -> Mac | None:
    """From sysctl, since to an Intel Python the platform module shows an Intel Mac, and may show macOS 10.16."""
    if sys.platform != "darwin":
        return None
    chip, macos, arm = map(_sysctl, ("machdep.cpu.brand_string", "kern.osproductversion", "hw.optional.arm64"))
    return Mac(chip, macos, arm == "1", platform.machine() == "x86_64")
