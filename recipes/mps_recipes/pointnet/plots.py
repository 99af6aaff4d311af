"""Pictures of point clouds, and of the course of training."""

import math
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from .._shared.text import plot_text


class Panel(NamedTuple):
    """One cloud in a gallery.

    Attributes:
        points: Positions between −1 and 1, of shape (points, 3), on the CPU.
        colours: One Matplotlib colour for all points, or one for each.
        title: The text above the cloud.
    """

    points: Tensor
    colours: str | list[str]
    title: str


def gallery(panels: list[Panel], columns: int = 4) -> None:
    """Open a figure that shows ``panels`` in a grid of ``columns`` columns, with z upwards."""
    rows = math.ceil(len(panels) / columns)
    figure = plt.figure(figsize=(3 * columns, 3 * rows), layout="constrained")
    for position, (points, colours, title) in enumerate(panels, 1):
        axis: Any = figure.add_subplot(rows, columns, position, projection="3d")  # 3-D axes have no type stubs
        x, y, z = points.numpy().T
        axis.scatter(x, y, z, c=colours, s=3000 / max(300, len(points)), linewidths=0)
        axis.set(title=plot_text(title), xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1))
        axis.set_box_aspect((1, 1, 1), zoom=1.3)
        axis.set_axis_off()


def training_curves(losses: list[float | None], scores: list[float | None], score_name: str) -> None:
    """Open a figure with each epoch's training loss, and its held-out score, which is called ``score_name``."""
    _, axes = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for axis, values, name in zip(axes, (losses, scores), ("Training loss", f"Held-out {score_name}"), strict=True):
        axis.plot(range(1, len(values) + 1), values, marker=".")
        axis.set(xlabel="Epoch", ylabel=name)
        axis.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
