"""Small programs of the kinds in PyG's examples, from the folder ``pyg``, run unedited under ``mps-ports run``."""

import itertools
from pathlib import Path

import pytest
import torch

from helpers import needs, relative_error

pytestmark = needs("pyg")

# Each program, and kernels that it must launch in every step.
KERNELS = {
    "pointnet2": ("fps_small", "radius_search", "edge_terms"),
    "dgcnn": ("knn_search", "neighbor_max"),
    "point_transformer": ("fps_small", "knn_search"),
}
STEPS = 3


def test_each_program_trains_on_mps_as_on_the_cpu(drive):
    """To save time, all runs share one process."""
    cases = list(itertools.product(KERNELS, ("classification", "segmentation")))
    commands = [[Path(__file__).with_name("pyg") / f"{name}.py", task] for name, task in cases]
    run = drive("both", *commands, *(["--cuda", *command] for command in commands), max_steps=STEPS)
    assert run.devices == ["cpu"] * STEPS * len(cases) + ["mps"] * STEPS * len(cases)
    losses = torch.tensor(run.losses).view(2, len(cases), STEPS)
    gradients = torch.load(run.folder / "gradients.pt")
    for on_cpu, case in enumerate(cases):
        on_mps = on_cpu + len(cases)
        assert min(run.kernels_by_program[on_mps].get(kernel, 0) for kernel in KERNELS[case[0]]) >= STEPS, case
        assert gradients[on_cpu].norm() > 0
        assert relative_error(gradients[on_mps], gradients[on_cpu]) < 1e-5, case  # It is at most 9e-7.
        assert losses[1, on_cpu].tolist() == pytest.approx(losses[0, on_cpu].tolist(), rel=1e-5), case
