"""Neighbour search and sampling in large clouds in random order, against SciPy's k-d tree.

Usage: python benchmarks/bench_search.py [--laptop]

Each kind of cloud is searched at two sizes, ten times apart, and a sample of each result is compared with brute force.
The radius holds about 20 points. On the CPU both sides have four threads, as a laptop has. SciPy's time is that of
building its tree and of `query` or `query_ball_point`, without making edges of the result. That takes seconds for a
million points, so the CPU's sizes are a tenth of the GPU's, and only one search there has the full size.
"""

import functools
import math
import sys
import tracemalloc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
import torch
from scipy.spatial import KDTree
from torch import Tensor

import mps_ops
from _memory import peak_bytes
from _run import Run, argument_parser
from _timing import in_turns, milliseconds, seconds, verdict

KINDS = "uniform", "clustered", "duplicated", "on a line", "in batches"
K, CAP, IN_RADIUS, THREADS = 16, 32, 20, 4
CHECKED_QUERIES, FPS_RATIO = 8, 0.05
# One search of so few points is too short to time.
MOST_POINTS_REPEATED = 10_000
TARGET_MILLISECONDS, TARGET_OVER_SCIPY, TARGET_TIME_GROWTH, TARGET_MEMORY_GROWTH = 1000, 2, 15, 12
CPU = torch.device("cpu")


class Cloud(NamedTuple):
    """Points of shape (n, 3), their batch or None, and a radius that holds about ``IN_RADIUS`` of them."""

    points: Tensor
    batch: Tensor | None
    radius: float

    def to(self, device: torch.device) -> "Cloud":
        return Cloud(self.points.to(device), None if self.batch is None else self.batch.to(device), self.radius)


def make_cloud(kind: str, count: int) -> Cloud:
    generator = torch.Generator().manual_seed(count)
    points, batch = torch.rand(count, 3, generator=generator), None
    radius = (IN_RADIUS / count * 3 / (4 * math.pi)) ** (1 / 3)
    if kind == "clustered":
        # Twenty clusters, each a thousandth as wide as the space between them, and one stray point far away.
        points = points[torch.arange(count) % 20] + 1e-3 * torch.randn(count, 3, generator=generator)
        points[0], radius = 1e6, radius * 1e-2
    elif kind == "duplicated":
        # There are about five copies of each point, and a hundredth of all are at the origin, as a scanner's misses.
        points = points[torch.randint(count // 5, (count,), generator=generator)]
        points[::100] = 0
    elif kind == "on a line":
        points, radius = points[:, :1] * torch.tensor([0.6, 0.64, -0.48]), IN_RADIUS / 2 / count
    elif kind == "in batches":
        batch, radius = torch.arange(count) * 8 // count, radius * 2
    return Cloud(points, batch, radius)


def describe(name: str, kind: str, count: int) -> str:
    return f"`{name}`, {count:,} points, {kind}"


def graph(name: str, cloud: Cloud) -> Tensor:
    """Return the edges of PyG's function ``name``, with the queries in the first row."""
    if name == "knn_graph":
        return mps_ops.knn(cloud.points, None, K, cloud.batch)
    return mps_ops.radius(cloud.points, None, cloud.radius, cloud.batch, None, CAP)


def with_scipy(name: str, cloud: Cloud) -> None:
    for points in cloud.points.split(len(cloud.points) if cloud.batch is None else cloud.batch.bincount().tolist()):
        tree = KDTree(points.numpy())
        if name == "knn_graph":
            tree.query(tree.data, K + 1, workers=THREADS)
        else:
            tree.query_ball_point(tree.data, cloud.radius, workers=THREADS)


def check(name: str, cloud: Cloud, edges: Tensor) -> None:
    """Compare some queries' neighbours with those of a brute-force search, on the device of ``cloud``."""
    for query in np.linspace(0, len(cloud.points) - 1, CHECKED_QUERIES, dtype=int).tolist():
        x, y, z = (cloud.points - cloud.points[query]).square().unbind(1)
        squares = x + y + z
        if cloud.batch is not None:
            squares.masked_fill_(cloud.batch != cloud.batch[query], math.inf)
        squares[query] = math.inf
        if name == "knn_graph":
            near = (squares <= squares.topk(K, largest=False).values[-1]).nonzero()[:, 0]
            expected = near.cpu()[squares[near].cpu().argsort(stable=True)][:K]
        else:
            expected = (squares < cloud.radius**2).nonzero()[:CAP, 0].cpu()
        start, stop = torch.searchsorted(edges[0], edges.new_tensor([query, query + 1])).tolist()
        if not torch.equal(edges[1, start:stop].cpu(), expected):
            raise AssertionError(f"{name} gives point {query} other neighbours than brute force does.")


def checked_megabytes(name: str, cloud: Cloud) -> float:
    """Check a search's result, and return its peak memory. On the CPU, that is NumPy's arrays and the result."""
    tracemalloc.start()
    edges, (_, peak) = graph(name, cloud), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    check(name, cloud, edges)
    if edges.device == CPU:
        return (peak + edges.nbytes) / 1e6
    del edges
    return peak_bytes(functools.partial(graph, name, cloud), cloud.points.device) / 1e6


def growth(figures: Sequence[float], label: str, target: float) -> bool:
    """Print and return whether ten times the points cost at most ``target`` times as much."""
    ratio = figures[1] / figures[0]
    return verdict(f"  {label} grows {ratio:.3g} times. The limit of {target} over that", target / ratio, 1)


def on_the_gpu(run: Run, name: str, kind: str, sizes: tuple[int, int]) -> list[bool]:
    times, memory = [], []
    for count in sizes:
        cloud, case = make_cloud(kind, count).to(run.device), describe(name, kind, count)
        memory.append(run.record("search", case, "port", "memory", checked_megabytes(name, cloud), "MB"))
        time = milliseconds(functools.partial(graph, name, cloud), run.device, calls=1, rounds=1 if run.tiny else 2)
        times.append(run.record("search", case, "port", "time", time, "ms"))
    return [
        verdict(f"  {TARGET_MILLISECONDS} ms over the time", TARGET_MILLISECONDS / times[1], 1),
        growth(times, "Time", TARGET_TIME_GROWTH),
        growth(memory, "Memory", TARGET_MEMORY_GROWTH),
    ]


def against_scipy(run: Run, name: str, cloud: Cloud, case: str) -> tuple[float, bool]:
    """Time both sides on the CPU. Return our time, and whether it meets the target."""
    found: dict[str, Tensor] = {}
    sides = {"port": lambda: found.update(edges=graph(name, cloud)), "SciPy": lambda: with_scipy(name, cloud)}
    timers = {side: lambda work=work: seconds(work, CPU) * 1e3 for side, work in sides.items()}
    times = in_turns(timers, rounds=7 if len(cloud.points) <= MOST_POINTS_REPEATED and not run.tiny else 1)
    ours, theirs = (run.record("search-cpu", case, side, "time", times[side], "ms", CPU) for side in sides)
    check(name, cloud, found["edges"])
    return ours, verdict("  SciPy's time over ours", theirs / ours, 1 / TARGET_OVER_SCIPY)


def on_the_cpu(run: Run, name: str, kind: str, sizes: tuple[int, int]) -> list[bool]:
    results, memory = [], []
    for count in sizes:
        cloud, case = make_cloud(kind, count), describe(name, kind, count)
        memory.append(run.record("search-cpu", case, "port", "memory", checked_megabytes(name, cloud), "MB", CPU))
        results.append(against_scipy(run, name, cloud, case))
    times, met = zip(*results, strict=True)
    return [*met, growth(times, "Time", TARGET_TIME_GROWTH), growth(memory, "Memory", TARGET_MEMORY_GROWTH)]


def sampling(run: Run, kind: str, sizes: tuple[int, int]) -> bool:
    times = []
    for count in sizes:
        points, batch, _ = make_cloud(kind, count).to(run.device)
        time = seconds(functools.partial(mps_ops.fps, points, batch, FPS_RATIO), run.device) * 1e3
        times.append(run.record("search", f"`fps`, 5% of {count:,} points, {kind}", "port", "time", time, "ms"))
    return growth(times, "Time", TARGET_TIME_GROWTH)


def main() -> None:
    run = Run(argument_parser(__doc__).parse_args())
    sizes, names = (200, 400) if run.tiny else (100_000, 1_000_000), ("knn_graph", "radius_graph")
    run.note = f"The input is generated, k is {K}, and the radius holds about {IN_RADIUS} points. "
    run.note += f"The peer is SciPy {scipy.__version__}."
    met = [each for kind in KINDS for name in names for each in on_the_gpu(run, name, kind, sizes)]
    mps_ops.fps(make_cloud("uniform", sizes[0]).points.to(run.device), None, FPS_RATIO)  # the first-use check
    met += [sampling(run, kind, sizes) for kind in KINDS]

    threads = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    try:
        cpu_sizes = sizes if run.tiny else (sizes[0] // 10, sizes[0])
        met += [each for kind in KINDS for name in names for each in on_the_cpu(run, name, kind, cpu_sizes)]
        full_size = make_cloud("uniform", sizes[1]), describe("knn_graph", "uniform", sizes[1])
        met.append(against_scipy(run, "knn_graph", *full_size)[1])
    finally:
        torch.set_num_threads(threads)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
