"""Pictures of point clouds."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from torch import Tensor


def gallery(panels: list[tuple[Tensor, Any, str]], columns: int = 4) -> None:
    """One panel for each (points, colours, title), with z upwards."""
    rows = math.ceil(len(panels) / columns)
    figure = plt.figure(figsize=(3 * columns, 3 * rows), layout="constrained")
    for position, (points, colours, title) in enumerate(panels, 1):
        axis: Any = figure.add_subplot(rows, columns, position, projection="3d")
        axis.scatter(*np.asarray(points).T, c=colours, s=3000 / max(300, len(points)), linewidths=0)
        axis.set(title=title, xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1))
        axis.set_box_aspect((1, 1, 1), zoom=1.3)
        axis.set_axis_off()
