"""The upstream releases that are tested, and a warning for any other."""

import importlib.metadata
import re
import warnings

# The first and the last release of each distribution. "2.8" stands for every 2.8.x.
TESTED = {
    "torch": {"torch": ("2.7", "2.16")},
    "scvi": {"cell2location": ("0.1.5", "0.1.5"), "scvi-tools": ("1.3", "1.5")},
    "careamics": {"careamics": ("0.1", "0.3.5")},
    "pyg": {"torch-geometric": ("2.6", "2.8")},
    "yolox": {"pixeltable-yolox": ("0.4.1", "0.4.3"), "yolox": ("0.3.0", "0.3.0"), "peekingduck": ("1.3", "1.3")},
}

_warned: set[str] = set()


def release_of(name: str) -> str | None:
    distribution = next(iter(importlib.metadata.distributions(name=name)), None)
    return None if distribution is None else distribution.version or "unknown"


def installed(port: str) -> dict[str, str]:
    """The release of each of the port's distributions that is installed. Nothing is imported."""
    return {name: release for name in TESTED.get(port, ()) if (release := release_of(name))}


def _numbers(release: str) -> tuple[int, ...]:
    numbers = re.match(r"[\d.]*", release)
    return tuple(int(part) for part in (numbers[0] if numbers else "").split(".") if part)


def outside(port: str, name: str, release: str) -> str | None:
    """Says so if the release is outside the tested range."""
    first, last = TESTED[port][name]
    numbers = (*_numbers(release), 0, 0)
    if _numbers(first) <= numbers and numbers[: len(_numbers(last))] <= _numbers(last):
        return None
    return f"{release} is untested: the tests cover {first if first == last else f'{first} to {last}'}"


def warn_if_untested(port: str) -> None:
    """Once for each distribution. A port calls this before it imports upstream, which may then fail."""
    for part in ("torch", port):
        for name, release in installed(part).items():
            if (fault := outside(part, name, release)) and name not in _warned:
                _warned.add(name)
                warnings.warn(f"mps-ports: {name} {fault}. To check it, run: mps-ports doctor --full", stacklevel=2)
