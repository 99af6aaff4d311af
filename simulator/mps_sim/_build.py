"""Compile C++ into shared libraries, once per source text."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from filelock import FileLock

NATIVE = Path(__file__).parent / "native"


class BuildError(RuntimeError):
    """The compiler rejected a source; the message is its output."""


def _cache() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mps_sim"
    return Path(os.environ.get("MPS_SIM_CACHE") or default).resolve()


def _compiler() -> list[str]:
    chosen = os.environ.get("CXX")
    for command in [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    problem = f"CXX is {chosen!r}, which was not found" if chosen else "none was found"
    raise RuntimeError(f"mps_sim needs a C++20 compiler, and {problem}. Install g++ or clang, or set CXX.")


def build(name: str, source: str, flags: Sequence[str], headers: Iterable[Path], salt: str = "") -> Path:
    """Return the library built from ``source``, rebuilding when any argument or header has changed."""
    command = [*_compiler(), "-shared", "-fPIC", "-xc++", "-", "-xnone", *flags]
    parts = [source, salt, platform.machine(), *command, *(path.read_text() for path in sorted(headers))]
    cache = _cache()
    target = cache / f"{name}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}.so"
    if target.exists():
        return target
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{name}.lock"), tempfile.TemporaryDirectory(dir=cache) as scratch:
        if not target.exists():
            built = Path(scratch) / target.name
            result = subprocess.run([*command, "-o", built], input=source, capture_output=True, text=True)
            if result.returncode:
                raise BuildError(result.stderr)
            built.replace(target)
    return target
