"""Time work on whichever GPU is there, and compare a figure with its target."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

MISSED = "MISSED"
_SECONDS_PER_ROUND = 0.2


def seconds(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Return the time per call by the clock, with a wait for the device before the first call and after the last."""
    wait = getattr(torch, device.type).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def milliseconds(work: Callable[[], object], device: torch.device, calls: int = 20, rounds: int = 7) -> float:
    """Return the median time per call over ``rounds`` rounds, after a warm-up.

    A round makes ``calls`` calls, or fewer if that would take longer than a fifth of a second.
    """
    work()
    if calls > 1:
        calls = min(calls, max(1, int(_SECONDS_PER_ROUND / seconds(work, device))))
        seconds(work, device, calls)
    return statistics.median(seconds(work, device, calls) for _ in range(rounds)) * 1e3


def in_turns(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Return what each timer gives in each round. They take turns, because the host's speed drifts."""
    by_round = [[timer() for timer in timers.values()] for _ in range(rounds)]
    return {side: list(times) for side, times in zip(timers, zip(*by_round, strict=True), strict=True)}


def one_thread_milliseconds(
    work: Callable[[], object], device: torch.device, calls: int = 20, rounds: int = 7
) -> float:
    """Time work with its backward pass on the calling thread, which for small work saves much of the host's time."""
    with torch.autograd.set_multithreading_enabled(False):
        return milliseconds(work, device, calls, rounds)


def kernel_milliseconds(work: Callable[[], object], calls: int = 5) -> float:
    """Return the time per call for which an NVIDIA GPU is busy, without the gaps in which it waits for the host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / calls / 1e3


def verdict(label: str, value: float, target: float) -> bool:
    """Print and return whether ``value`` is at least ``target``."""
    print(f"{label}: {value:.4g} (target {target:g}) {'met' if value >= target else MISSED}")
    return value >= target
