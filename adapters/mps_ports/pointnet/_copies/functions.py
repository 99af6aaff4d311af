"""``farthest_point_sample`` and ``query_ball_point``, with the results and the random draws of yanx27's."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mps_ops.points import dense_fps, dense_neighbors
from mps_ops.runtime import is_traced

from ..._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from ..._core.parity import check_once, require_parity
from ..._core.wrapping import Method
from .._fused import PORT

CPU = torch.device("cpu")
# Takes the clouds, and returns the first sample of each, or None for point 0.
Start = Callable[[Tensor], Tensor | None]

# yanx27 draws the start on the CPU. Edited copies often draw it on the device, or not at all.
_STARTS: tuple[Start, ...] = (
    lambda xyz: torch.randint(xyz.shape[1], (len(xyz),)).to(xyz.device),
    lambda xyz: torch.randint(xyz.shape[1], (len(xyz),), device=xyz.device),
    lambda xyz: None,
)


def example_clouds(clouds: int, size: int, dim: int, cells: int = 256) -> Tensor:
    """Return fixed clouds within (-1, 1). They lie on a grid, where any formula for a distance is exact in float32."""
    generator = torch.Generator().manual_seed(size)
    return torch.randint(-cells, cells, (clouds, size, dim), generator=generator, device=CPU).float() / cells


def work_name(stock: Method) -> str:
    """Return the name under which ``status()`` lists a function of the program."""
    return f"{stock.__module__}.{stock.__qualname__.removesuffix('.forward')}"


def serve(how: str) -> Callable[[Method], Method]:
    """Return a decorator for ``ours(stock, ...)``, which calls ``stock`` instead if that raises ``NotCovered``."""

    def decorate(ours: Method) -> Method:
        def call(stock: Method, *arguments: Any) -> Any:
            if not is_traced():
                try:
                    result = ours(stock, *arguments)
                except NotCovered as reason:
                    report_fallback(PORT, work_name(stock), reason)
                else:
                    report_fast_path(PORT, work_name(stock), how)
                    return result
            return stock(*arguments)

        return call

    return decorate


def require_clouds(*clouds: Any) -> None:
    """Raise ``NotCovered`` unless each is a float32 tensor with three axes, none of them empty, on one device."""
    for each in clouds:
        is_batch = isinstance(each, Tensor) and each.dim() == 3 and each.numel()
        require_covered(is_batch and each.dtype == torch.float32, "its input is not a batch of float32 clouds")
        require_covered((len(each), each.device) == (len(clouds[0]), clouds[0].device), "its inputs do not match")


def _with_next_draws(sample: Method, xyz: Tensor, count: int) -> tuple[Any, ...]:
    """Return the samples, and then numbers that show the state in which the random generators were left."""
    index = sample(xyz, count)
    return index, index.dtype == torch.int64, torch.rand(2, device=CPU), torch.rand(2, device=xyz.device)


def _find_start(stock: Method, dim: int, device: torch.device) -> Start:
    """Return the way to start with which our sampling equals ``stock``."""
    # Only the device shows whose generator draws. Only the CPU promises to give a tie to the first point, so it gets
    # the clouds that have ties, and fewer distinct points than samples.
    examples = (example_clouds(5, 41, dim).to(device), 6), (example_clouds(5, 41, dim, cells=2), 45)

    def check(start: Start) -> Start:
        for xyz, count in examples:
            sides = (lambda xyz, count: dense_fps(xyz, count, start(xyz)), stock)
            ours, theirs = (functools.partial(_with_next_draws, side, xyz, count) for side in sides)
            require_parity(ours, theirs, 0, xyz.device)
        return start

    for start in _STARTS[:-1]:
        with contextlib.suppress(NotCovered):
            return check(start)
    return check(_STARTS[-1])


@serve("our farthest point sampling, which agreed with the program's")
def farthest_point_sample(stock: Method, xyz: Tensor, npoint: Any) -> Tensor:
    """Return ``npoint`` indices into each cloud of ``xyz``, of shape (clouds, n, dim)."""
    require_clouds(xyz)
    require_covered(isinstance(npoint, numbers.Integral) and int(npoint) > 0, "npoint is not a positive integer")
    start = check_once(stock, (xyz.shape[2], xyz.device), lambda: _find_start(stock, xyz.shape[2], xyz.device))
    random_state = torch.get_rng_state()
    try:
        return dense_fps(xyz, int(npoint), start(xyz))
    except ValueError as error:
        torch.set_rng_state(random_state)
        raise NotCovered("a coordinate is not finite") from error


def _ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    # A point at just the radius counts as inside, so the strict search gets the next float32.
    bound, infinity = torch.tensor([radius**2, math.inf], dtype=torch.float32, device=CPU)
    index = dense_neighbors(xyz, new_xyz, nsample, math.sqrt(bound.nextafter(infinity)))
    # A row ascends until its padding, which so becomes its first point. An empty ball gets the cloud's size.
    return index.maximum(index[:, :, :1]) % (xyz.shape[1] + 1)


def _check_ball_query(stock: Method, dim: int) -> None:
    """Compare on balls that are overfull, partly filled and empty, and on points at just the radius."""
    xyz, new_xyz = example_clouds(3, 90, dim, cells=4), example_clouds(3, 30, dim, cells=4)

    def results(query: Method) -> list[Any]:
        found = [query(radius, nsample, xyz, new_xyz) for radius, nsample in ((0.25, 4), (0.5, 5), (1.3, 40))]
        return [found, found[0].dtype == torch.int64]

    require_parity(lambda: results(_ball_query), lambda: results(stock), 0, CPU)


@serve("our ball query, which agreed with the program's")
def query_ball_point(stock: Method, radius: Any, nsample: Any, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """Return the first ``nsample`` points of ``xyz`` within ``radius`` of each of ``new_xyz``."""
    require_clouds(xyz, new_xyz)
    are_numbers = isinstance(radius, numbers.Real) and isinstance(nsample, numbers.Integral)
    require_covered(are_numbers, "radius or nsample is not a plain number")
    require_covered(0 < nsample <= xyz.shape[1], "nsample is not from 1 to a cloud's size")
    check_once(stock, xyz.shape[2], lambda: _check_ball_query(stock, xyz.shape[2]))
    try:
        return _ball_query(float(radius), int(nsample), xyz, new_xyz)
    except ValueError as error:
        raise NotCovered("a coordinate is not finite, or the clouds do not match") from error
