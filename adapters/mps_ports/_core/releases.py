"""The upstream releases that are tested, and a warning for any other."""

import importlib.metadata
import warnings

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from .fallback import PortWarning

# The first and the last release of each distribution. "2.8" stands for every 2.8.x.
_LIGHTNING = {"lightning": ("2.6", "2.6")}
TESTED = {
    "torch": {"torch": ("2.7", "2.16")},
    "scvi": {
        "cell2location": ("0.1.5", "0.1.5"),
        "scvi-tools": ("1.3", "1.5"),
        "pyro-ppl": ("1.9", "1.9"),
        **_LIGHTNING,
    },
    "careamics": {"careamics": ("0.1", "0.3.5"), **_LIGHTNING},
    "pyg": {"torch-geometric": ("2.6", "2.8")},
    "yolox": {"pixeltable-yolox": ("0.4.1", "0.4.3"), "yolox": ("0.3.0", "0.3.0"), "peekingduck": ("1.3", "1.3")},
    "pointnet": {},
}

_warned: set[str] = set()


def release_of(name: str) -> str | None:
    """Return the version of a distribution, or None if it is not installed."""
    distribution = next(iter(importlib.metadata.distributions(name=name)), None)
    return None if distribution is None else distribution.version or "unknown"


def installed(port: str) -> dict[str, str]:
    """Return the version of each of the port's distributions that is installed, without importing any."""
    return {name: release for name in TESTED.get(port, ()) if (release := release_of(name))}


def _is_within(release: str, first: str, last: str) -> bool:
    """Return whether a release lies in a range. Suffixes such as ".dev1", ".post1" and "+cpu" are ignored."""
    try:
        version = Version(Version(release).base_version)
    except InvalidVersion:
        return False
    return version >= Version(first) and (version <= Version(last) or version in SpecifierSet(f"=={last}.*"))


def outside(port: str, name: str, release: str) -> str | None:
    """Return words that say that a release is untested, or None if it is in the tested range.

    Args:
        port: A port's name, or "torch".
        name: One of its distributions in ``TESTED``.
        release: That distribution's version.
    """
    first, last = TESTED[port][name]
    if _is_within(release, first, last):
        return None
    return f"{release} is untested: the tests cover {first if first == last else f'{first} to {last}'}"


def warn_if_untested(port: str) -> None:
    """Warn once about each untested release. A port calls this before it imports upstream, since that may fail."""
    for part in ("torch", port):
        for name, release in installed(part).items():
            if (fault := outside(part, name, release)) and name not in _warned:
                _warned.add(name)
                warnings.warn(
                    f"mps-ports: {name} {fault}. To check it, run: mps-ports doctor --full", PortWarning, stacklevel=2
                )
