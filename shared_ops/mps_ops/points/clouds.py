"""What sampling and search share: checked batches of clouds, and distances that equal the kernels' bit for bit."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._checks import same_device
from ..runtime import Library

# With more coordinates than this, a k-d tree rules out too few points to pay.
MAX_TREE_DIM = 8


def cloud_libraries(*names: str) -> tuple[Library, Library]:
    """Return the kernels of some files twice: for any number of coordinates, and specialised for three."""
    files = "bits.metal", "points/clouds.metal", *(f"points/{name}" for name in names)
    return Library.from_files(*files), Library.from_files(*files, THREE_D=1)


def _unsorted_error(op: str, name: str) -> ValueError:
    return ValueError(
        f"{op}: {name} must be sorted and not negative. Reorder the points by {name}.argsort(stable=True)."
    )


def check_sorted(op: str, name: str, batch: Tensor) -> None:
    """Check that cloud numbers are sorted and not negative.

    Args:
        op: The function that the user called, for the message.
        name: The argument that held ``batch``, for the message.
        batch: The cloud number of each point, of shape (n,).

    Raises:
        ValueError: If they are not.
    """
    if (batch.diff(prepend=batch.new_zeros(1)) < 0).any():
        raise _unsorted_error(op, name)


class ArgumentNames(NamedTuple):
    """What the user's call names the points and their batch, for error messages."""

    points: str = "x"
    batch: str = "batch"


@dataclass(frozen=True)
class Clouds:
    """A batch of point clouds, stored one after another.

    Attributes:
        points: Contiguous float32 or float64 coordinates, of shape (count, dim).
        batch: The int64 cloud number of each point, of shape (count,). None means that all are in cloud 0.
        op: The function that the user called, for error messages.
        names: The names of its arguments, likewise.
    """

    points: Tensor
    batch: Tensor | None
    op: str
    names: ArgumentNames

    @classmethod
    def checked(cls, op: str, points: Tensor, batch: Tensor | None, names: ArgumentNames) -> Self:
        """Check shapes, dtypes and devices, which needs no host wait. Half precision and integers become float32."""
        tensors = {names.points: points} if batch is None else {names.points: points, names.batch: batch}
        same_device(op, **tensors)
        if points.dim() == 0 or points.is_complex() or 0 in points.shape[1:]:
            raise ValueError(f"{op}: {names.points} must hold real coordinates in rows, not {tuple(points.shape)}.")
        count = points.shape[0]
        if batch is not None:
            if batch.is_floating_point() or batch.dtype == torch.bool:
                raise TypeError(f"{op}: {names.batch} must hold integers, not {batch.dtype}.")
            if batch.shape != (count,):
                raise ValueError(
                    f"{op}: {names.points} has {count} points, but {names.batch} has shape {tuple(batch.shape)}."
                )
            batch = batch.long().contiguous()
        if points.requires_grad:
            points = points.detach()
        if points.dim() != 2:
            points = points.reshape(count, points.shape[1:].numel())
        if points.dtype != torch.float64:
            points = points.float()
        return cls(points.contiguous(), batch, op, names)

    @property
    def count(self) -> int:
        """The number of points in all clouds together."""
        return self.points.shape[0]

    @property
    def dim(self) -> int:
        """The number of coordinates of a point."""
        return self.points.shape[1]

    def batch_for_kernel(self) -> tuple[Tensor, int]:
        """Return ``(batch, 1)``, or ``(placeholder, 0)`` if there is none, since a kernel cannot be given None."""
        if self.batch is None:
            return self.points.new_empty(1, dtype=torch.int64), 0
        return self.batch, 1

    def launch_inspection(self, library: Library, report: Tensor, offset: int, max_starts: int = 0) -> None:
        """Check the values on the device. See ``inspect_clouds`` in clouds.metal for what ``report`` then holds."""
        batch, has_batch = self.batch_for_kernel()
        arguments = self.points, batch, report, offset, self.count, self.dim, has_batch, max_starts
        library.launch("inspect_clouds", *arguments, threads=self.count)

    def raise_if_faulty(self, not_finite: int, unsorted: int) -> None:
        """Raise ``ValueError`` if either flag of an inspection is set."""
        if not_finite:
            bad_points = int((~self.points.cpu().isfinite()).any(1).sum())
            raise ValueError(
                f"{self.op}: {bad_points} of the {self.count} points in {self.names.points} have NaN or infinite "
                "coordinates. Drop them first."
            )
        if unsorted:
            raise _unsorted_error(self.op, self.names.batch)

    def index_ranges(self) -> dict[int, range]:
        """Check the values on the host, and return the indices of each cloud that has points, by its number."""
        batch = torch.zeros(self.count, dtype=torch.int64, device="cpu") if self.batch is None else self.batch.cpu()
        self.raise_if_faulty(not_finite=not self.points.isfinite().all(), unsorted=False)
        check_sorted(self.op, self.names.batch, batch)
        numbers, sizes = batch.unique_consecutive(return_counts=True)
        rows = zip(numbers.tolist(), sizes.tolist(), sizes.cumsum(0).tolist(), strict=True)
        return {number: range(end - size, end) for number, size, end in rows}


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return squared distances between points of shapes (dim, ...) that broadcast, rounded as the kernels round."""
    total = (a[0] - b[0]).square_()
    for axis in range(1, a.shape[0]):
        total.add_((a[axis] - b[axis]).square_())
    return total


def fits_scipy(clouds: Clouds) -> bool:
    """Return whether SciPy is installed, and the points are on the CPU, of few coordinates and safe from overflow."""
    points = clouds.points
    if points.device.type != "cpu" or clouds.dim > MAX_TREE_DIM or importlib.util.find_spec("scipy") is None:
        return False
    return float(points.abs().max()) < (torch.finfo(points.dtype).max / (8 * clouds.dim)) ** 0.5


def probe_clouds(sizes: Sequence[int], dim: int, device: torch.device) -> Clouds:
    """Return fixed clouds for a first-use check. They lie on a coarse grid, so they are full of ties and duplicates."""
    generator = torch.Generator().manual_seed(sum(sizes))
    points = torch.randint(12, (sum(sizes), dim), generator=generator, dtype=torch.float32) * 0.1
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return Clouds(points.to(device), batch.to(device), "The first-use check", ArgumentNames())
