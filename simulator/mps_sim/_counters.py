"""Record what the device is asked to do."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ._device import installed, native

KINDS = ("launch", "kernel", "sync", "commit", "transfer", "via_cpu", "shape", "pattern")


@dataclass
class CommandBuffer:
    """The work that was queued between two commits.

    Attributes:
        launches: How often each operator or kernel was launched.
        size: A rough measure of the work. Each kernel adds its threads, and each operator adds the elements of its
            largest input or output.
    """

    launches: Counter[str] = field(default_factory=Counter)
    size: int = 0


def record(kind: str, name: str) -> None:
    """Add one to ``counts[kind][name]`` of every open ``count()``."""
    native().mps_sim_count(kind.encode(), name.encode())


def record_kernel(name: str, threads: int) -> None:
    """Record the launch of a Metal kernel."""
    record("kernel", name)
    native().mps_sim_count_launch(name.encode(), threads)


@contextlib.contextmanager
def _recording(caller: str) -> Iterator[None]:
    if not installed():
        raise RuntimeError(f"Call mps_sim.install() before mps_sim.{caller}().")
    native().mps_sim_open_recordings(1)
    try:
        yield
    finally:
        native().mps_sim_open_recordings(-1)


def _read_counters() -> Counter[tuple[str, str]]:
    rows = (line.split("\t") for line in native().mps_sim_counters().decode().splitlines())
    return Counter({(kind, name): int(n) for kind, name, n in rows})


@contextlib.contextmanager
def count() -> Iterator[dict[str, Counter[str]]]:
    """Count the device's work inside a ``with`` block. Blocks may nest.

    Yields:
        ``counts[kind][name]``, which is filled in when the block ends. The kinds are:

        - ``launch``: every operator or Metal kernel that runs on the device.
        - ``kernel``: the Metal kernels alone.
        - ``sync``: every host wait, including copies to the CPU.
        - ``commit``: commits of the command buffer that do not wait.
        - ``transfer``: copies, named ``to_device`` and ``to_host``.
        - ``via_cpu``: operators that a Mac runs on the CPU.
        - ``shape``: launches of operators, named by the operator and its input shapes.
        - ``pattern``: operators and copies, named with each tensor's dtype and layout, as in
            ``aten::mm.out(Float permuted, Float broadcast, *Float offset)``. A tensor that is not contiguous is
            ``broadcast``, ``permuted`` or ``sliced``, and a star marks one that is written.

    Raises:
        RuntimeError: If the simulated device is not installed.
    """
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in KINDS}
    with _recording("count"):
        before = _read_counters()
        try:
            yield counts
        finally:
            for (kind, name), n in (_read_counters() - before).items():
                counts[kind][name] = n


def _parse_queue_log(log: str) -> list[CommandBuffer]:
    """Read the ``queue_log`` of native/counters.h."""
    buffers = [CommandBuffer()]
    for line in log.splitlines():
        if line:
            name, size = line.split("\t")
            buffers[-1].launches[name] += 1
            buffers[-1].size += int(size)
        else:
            buffers.append(CommandBuffer())
    return [buffer for buffer in buffers if buffer.launches]


@contextlib.contextmanager
def command_buffers() -> Iterator[list[CommandBuffer]]:
    """Show how much work piles up between commits inside a ``with`` block. Blocks may nest.

    macOS's watchdog judges a whole command buffer, not a single launch. Here a buffer ends at
    ``torch.mps.Event().record()`` and at each host wait. A Mac may also commit at other times.

    Yields:
        The command buffers that hold any work, in order. The list is filled in when the block ends.

    Raises:
        RuntimeError: If the simulated device is not installed.
    """
    buffers: list[CommandBuffer] = []
    with _recording("command_buffers"):
        start = len(native().mps_sim_queue_log())
        try:
            yield buffers
        finally:
            buffers += _parse_queue_log(native().mps_sim_queue_log()[start:].decode())
