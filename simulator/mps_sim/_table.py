"""Which operators each macOS release of torch has. ci/derive_operator_table.py writes the data."""

import contextlib
import functools
import json
import re
from pathlib import Path

from packaging.version import InvalidVersion, Version

_TABLE = json.loads((Path(__file__).parent / "operators.json").read_text())

RELEASES: tuple[str, ...] = tuple(_TABLE["releases"])


def minor_of(version: str) -> int:
    """Return the minor number of a release that has a table, such as 11 for "2.11" or "2.11.0+cpu"."""
    if not isinstance(version, str):
        raise TypeError(f'Give the torch release as a string such as "2.10", not {version!r}.')
    with contextlib.suppress(InvalidVersion):
        parsed = Version(version)
        if f"{parsed.major}.{parsed.minor}" in RELEASES:
            return parsed.minor
    raise ValueError(f"mps_sim has no table for torch {version}. Choose from {', '.join(RELEASES)}.")


def macos_of(version: str, minor: int) -> tuple[int, int]:
    """Return the numbers of a macOS that torch 2.``minor`` runs on, such as (26, 3) for "26.3.1"."""
    if not isinstance(version, str):
        raise TypeError(f'Give the release of macOS as a string such as "14" or "26.3", not {version!r}.')
    if not (match := re.fullmatch(r"(1[345]|2[6-9])(?:\.(\d\d?)(?:\.\d+)?)?", version)):
        raise ValueError(f'mps_sim knows no macOS {version}. Name 13, 14, 15, or 26 or later, as in "14" or "26.3".')
    oldest = 15 if minor >= 16 else 14 if minor >= 9 else 13
    if int(match[1]) < oldest:
        raise ValueError(f"torch 2.{minor} needs macOS {oldest} or later, not {version}.")
    return int(match[1]), int(match[2] or 0)


@functools.cache
def kinds(minor: int) -> dict[str, str]:
    """Return each operator's kind in torch 2.``minor``: native, via_cpu, composite, missing or absent.

    Operators that are composite in every release, or missing in every release, are left out.
    """
    result = {}
    # A history lists the releases in which an operator's kind changed, as in "2.7 missing, 2.9 native".
    for history, ops in _TABLE["histories"].items():
        changes = (change.split() for change in history.split(", "))
        reached = [kind for release, kind in changes if minor_of(release) <= minor]
        for op in ops:
            result[op if "::" in op else f"aten::{op}"] = reached[-1] if reached else "absent"
    return result
