"""What the safe operators add to calls that need no cure. They exist only on mps, so this needs a Mac or the simulator.

The simulator runs torch's CPU kernels, so there only the added microseconds carry over to a Mac, and not the ratios.
"""

import contextlib
import time
from collections.abc import Callable

import torch
from torch import nn

import mps_ports
from _run import Run, argument_parser

Call = Callable[[], object]


def training_step(model: nn.Module, *shape: int) -> Call:
    x, optimizer = torch.randn(shape, device="mps"), torch.optim.SGD(model.to("mps").parameters(), 1e-3)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def operators(side: int) -> dict[str, Call]:
    x, index = torch.randn(side, side, device="mps"), torch.arange(side, device="mps")
    out, images, weight = torch.empty_like(x), x.view(1, 4, side // 2, -1), torch.randn(4, 4, 3, 3, device="mps")
    return {
        "add, which has no cure": lambda: x + x,
        "mm": lambda: x @ x,
        "linear": lambda: nn.functional.linear(x, x),
        "conv2d": lambda: nn.functional.conv2d(images, weight),
        "sum": lambda: x.sum(0),
        "index": lambda: x[index],
        "sort": x.sort,
        "copy_": lambda: out.copy_(x),
    }


def microseconds(call: Call, seconds: float) -> float:
    """Return the mean time of a call, over about this many seconds."""
    call()
    torch.mps.synchronize()
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        call()
        count += 1
    torch.mps.synchronize()
    return (time.perf_counter() - start) / count * 1e6


def main() -> None:
    run = Run(argument_parser(__doc__).parse_args())
    if run.device.type != "mps":
        print("There is no mps device, so there is nothing to time.")
        return
    sides = [16] if run.tiny else [16, 512]
    cases = {f"{name}, {side} x {side}": call for side in sides for name, call in operators(side).items()}
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU())]
    cases["a step of a small CNN"] = training_step(nn.Sequential(*layers), 8, 16, 32, 32)
    dense = [layer for _ in range(4) for layer in (nn.Linear(128, 128), nn.ReLU())]
    cases["a step of a small MLP"] = training_step(nn.Sequential(*dense), 128, 128)
    times: dict[tuple[str, str], list[float]] = {}
    for _ in range(1 if run.tiny else 15):
        for name in ("stock", "port"):
            with mps_ports.patch("cuda") if name == "port" else contextlib.nullcontext():
                for case, call in cases.items():
                    times.setdefault((case, name), []).append(microseconds(call, 0.001 if run.tiny else 0.02))
    for case in cases:
        stock, port = (
            run.record("safe operators", case, name, "time", min(times[case, name]), "µs") for name in ("stock", "port")
        )
        print(f"    {port - stock:+.1f} µs, {port / stock - 1:+.0%}")


if __name__ == "__main__":
    main()
