"""Count what the device is asked to do."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from ._device import installed, native

KINDS = ("launch", "kernel", "sync", "transfer", "via_cpu", "shape")


def record(kind: str, name: str) -> None:
    native().mps_sim_count(kind.encode(), name.encode())


def _snapshot() -> Counter[tuple[str, str]]:
    rows = (line.split("\t") for line in native().mps_sim_counters().decode().splitlines())
    return Counter({(kind, name): int(n) for kind, name, n in rows})


@contextlib.contextmanager
def count() -> Iterator[dict[str, Counter[str]]]:
    """Yield ``counts[kind][name]``, filled in when the block ends. Blocks may nest.

    ``launch``: every device launch, kernels included. ``kernel``: Metal kernels by name.
    ``sync``: every host wait, copies to the CPU included. ``transfer``: ``to_device`` and ``to_host``.
    ``via_cpu``: operators that a Mac runs on the CPU. ``shape``: launches by operator and input shapes.
    """
    if not installed():
        raise RuntimeError("Call mps_sim.install() before mps_sim.count().")
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in KINDS}
    native().mps_sim_open_counts(1)
    before = _snapshot()
    try:
        yield counts
    finally:
        for (kind, name), n in (_snapshot() - before).items():
            counts[kind][name] = n
        native().mps_sim_open_counts(-1)
