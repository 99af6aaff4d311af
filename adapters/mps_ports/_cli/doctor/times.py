"""Time one step of each port, of a size that users run, on the GPU and in stock on the CPU."""

import functools
import importlib
import time
from collections.abc import Iterator, Sequence

import torch

from ..._core.device import default_device
from ..._core.mac import this_mac
from .findings import ALL_TIMES, SKIPPED, WARNING, Check, Finding
from .trials import NoTrial, Steps, watching

# The port of each step, and the function of its module in ``trials`` that prepares the step.
_STEPS = {
    "cell2location": ("scvi", "mapping_steps"),
    "scVI": ("scvi", "scvi_steps"),
    **{port: (port, "steps") for port in ("careamics", "pyg", "yolox", "pointnet", "port")},
}
_MIN_TIMED_SECONDS, _MAX_GROWTH = 0.5, 10


def _seconds(steps: Steps, count: int, device: torch.device) -> float:
    start = time.perf_counter()
    steps(count)
    getattr(torch, device.type).synchronize()
    return time.perf_counter() - start


def _time_steps(steps: Steps, device: torch.device) -> tuple[float, float]:
    """Return the seconds of the first call, which compiles and tunes, and those that each further step adds to a call.

    A call of ``train`` has a cost of its own, so the steps must add at least as much again to be measured well.
    """
    first, shortest = _seconds(steps, 1, device), _seconds(steps, 1, device)
    if shortest < _MIN_TIMED_SECONDS:
        # The second call may still have prepared something, such as a replay.
        shortest = min(shortest, _seconds(steps, 1, device))
    wanted, more = max(_MIN_TIMED_SECONDS, shortest), 2
    while (added := _seconds(steps, 1 + more, device) - shortest) < wanted:
        more = int(more * min(_MAX_GROWTH, 1.5 * wanted / max(added, 1e-9))) + 1
    return first, added / more


def _is_simulated(device: torch.device) -> bool:
    return device.type == "mps" and this_mac() is None


def time_step(name: str, device: torch.device) -> Finding:
    """Time one of the steps. A device that is no real GPU gets a tiny one."""
    port, function = _STEPS[name]
    cpu, tiny = torch.device("cpu"), _is_simulated(device)
    prepare = getattr(importlib.import_module(f".trials.{port}", __package__), function)
    torch.manual_seed(0)
    try:
        with watching() as remarks:
            work, stock, ported = prepare(device, tiny)
            first, seconds = _time_steps(ported, device)
    except NoTrial as reason:
        return Finding(SKIPPED, str(reason))
    _, stock_seconds = _time_steps(stock, cpu)
    text = (
        f"{work}\n{seconds * 1e3:.2f} ms on {device}, after a first call of {first:.1f} s; "
        f"{stock_seconds * 1e3:.2f} ms on the CPU with {torch.get_num_threads()} of its threads"
    )
    figures = {"device": device.type, "seconds": seconds, "stock_seconds": stock_seconds, "first_seconds": first}
    return Finding(remarks.level, "\n".join([text, *remarks.lines]), figures)


def checks(ports: Sequence[str]) -> Iterator[Check]:
    """Yield the timing of these ports' steps, after a warning if the times mean nothing."""
    device, mac = default_device(), this_mac()
    if device.type == "cpu":
        yield Check("times", "all", functools.partial(Finding, SKIPPED, "there is no GPU to time"))
        return
    if _is_simulated(device) or (mac and "Virtual" in mac.chip):
        text = f"these times mean nothing, because the GPU is {'virtual' if mac else 'simulated'}"
        yield Check("times", ALL_TIMES, functools.partial(Finding, WARNING, text))
    for name, (port, _) in _STEPS.items():
        if port in ports:
            # The trials judge the ports. A step that is too slow or too large for a machine is no fault of theirs.
            yield Check("times", name, functools.partial(time_step, name, device), WARNING)
