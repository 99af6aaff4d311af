"""The reductions that the PyG patch uses on mps, against PyG's own, which are torch's.

Usage: python benchmarks/bench_reductions.py [--laptop]

The sizes are those of a batch of DGCNN: 655,360 edges into 32,768 points, in 32 clouds. Sums and means by an index are
not timed, because the patch leaves them to torch. A reduction that torch lacks on the device is timed alone.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.utils import scatter, segment
from torch_geometric.utils._scatter import scatter_argmax

from _run import Run, argument_parser
from _timing import in_turns, milliseconds, verdict
from mps_ports.pyg import checked_scatter, safe_scatter, safe_scatter_argmax, safe_segment

# The port may take a tenth longer than torch.
TARGET = 1 / 1.1


class Case(NamedTuple):
    """A reduction by both sides, which take ``values`` and then ``others``."""

    name: str
    stock: Callable[..., Tensor]
    port: Callable[..., Tensor]
    values: Tensor
    others: tuple[Any, ...]

    def work(self, function: Callable[..., Tensor], with_gradient: bool) -> Callable[[], object]:
        values = self.values.detach().requires_grad_(with_gradient)
        if not with_gradient:
            return lambda: function(values, *self.others)
        grad = torch.ones_like(function(values, *self.others))
        return lambda: torch.autograd.grad(function(values, *self.others), values, grad)


def cases(points: int, device: torch.device) -> Iterator[Case]:
    edges, clouds = 20 * points, 32
    # With values near 1, no product overflows or vanishes.
    wide, narrow = (1 + torch.randn(edges, columns).to(device) / 8 for columns in (64, 8))
    in_order = (torch.arange(edges) // 20).to(device)
    shuffled, pointers = in_order[torch.randperm(edges).to(device)], torch.arange(0, edges + 1, 20).to(device)
    for reduce in ("max", "min", "mul"):
        yield Case(f"`scatter`, {reduce}, 64 columns", scatter, safe_scatter, wide, (shuffled, 0, points, reduce))
    for name, values, index, reduce in [
        ("max, 64 columns, sorted", wide, in_order, "max"),
        ("max, 8 columns, as in `softmax`", narrow, shuffled, "max"),
        ("max, 8 columns of int32", (100 * narrow).int(), shuffled, "max"),
        ("any, 8 columns of int32", shuffled.int().unsqueeze(1).repeat(1, 8), shuffled, "any"),
    ]:
        yield Case(f"`scatter`, {name}", scatter, safe_scatter, values, (index, 0, points, reduce))
    features, batch = torch.randn(points, 1024).to(device), (torch.arange(points) * clouds // points).to(device)
    yield Case("`global_max_pool`, 1,024 columns", scatter, checked_scatter, features, (batch, 0, None, "max"))
    # The scores differ, because among equal ones torch's choice is not fixed.
    scores = torch.randperm(edges).float().to(device)
    yield Case("`scatter_argmax`", scatter_argmax, safe_scatter_argmax, scores, (shuffled, 0, points))
    for reduce in ("sum", "mean", "max"):
        yield Case(f"`segment`, {reduce}, 64 columns", segment, safe_segment, wide, (pointers, reduce))
    of_clouds = (torch.arange(clouds + 1) * points // clouds).to(device)
    yield Case("`segment`, sum of each cloud, 1,024 columns", segment, safe_segment, features, (of_clouds, "sum"))


def compare(run: Run, case: Case) -> list[bool]:
    """Time the forward pass and, if the result has a gradient, both passes."""
    sides, ours = {"port": case.port}, case.port(case.values, *case.others)
    try:
        theirs = case.stock(case.values, *case.others)
    except RuntimeError as error:
        print(f"{case.name} | stock fails: {str(error).splitlines()[0]}")
    else:
        sides["stock"] = case.stock
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=1e-4, atol=1e-3)
    met = []
    for measure in ["forward", "with the gradient"][: 1 + ours.is_floating_point()]:
        timer = functools.partial(milliseconds, device=run.device, calls=1 if run.tiny else 20, rounds=1)
        timers = {side: functools.partial(timer, case.work(each, measure != "forward")) for side, each in sides.items()}
        rounds = in_turns(timers, 1 if run.tiny else 5)
        times = {side: run.record("reductions", case.name, side, measure, rounds[side], "ms") for side in sides}
        if "stock" in times:
            met.append(verdict("  Times faster", times["stock"] / times["port"], TARGET))
    return met


def main() -> None:
    run = Run(argument_parser(__doc__).parse_args())
    torch.manual_seed(0)
    points = 32 if run.tiny else 32_768
    run.note = f"The input is generated: {20 * points:,} edges into {points:,} points, in 32 clouds."
    warnings.filterwarnings("ignore", ".*can be accelerated via the 'torch-scatter' package")
    met = [each for case in cases(points, run.device) for each in compare(run, case)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
