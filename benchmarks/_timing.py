"""Time work on whichever GPU is there."""

import platform
import statistics
import time
from collections.abc import Callable

import torch


def hardware(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} on {platform.platform()}"
    return f"{name}, torch {torch.__version__}"


def milliseconds(work: Callable[[], object], device: torch.device, calls: int = 20, rounds: int = 7) -> float:
    """The median over ``rounds`` of the time per call, host and device together."""
    wait = getattr(torch, device.type).synchronize
    times = []
    for _ in range(rounds + 1):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        times.append((time.perf_counter() - start) / calls * 1e3)
    return statistics.median(times[1:])


def gpu_milliseconds(work: Callable[[], object], calls: int = 10, rounds: int = 7) -> float:
    """The GPU's own time per call, measured while the host runs ahead. For NVIDIA GPUs only."""
    times = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(100_000_000)
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls)
    return statistics.median(times)


def verdict(label: str, value: float, target: float) -> bool:
    print(f"{label}: {value:.4g} (target {target:g}) {'met' if value >= target else 'MISSED'}")
    return value >= target
