"""PyG's examples on point clouds. They download nothing if they find their data beside their own folder."""

import json
import os
import re
import shutil

import numpy as np
import pytest
import torch

from helpers import needs, relative_error

pytestmark = [needs("pyg"), pytest.mark.slow]

TETRAHEDRON = "OFF\n4 4 0\n1 1 1\n1 -1 -1\n-1 1 -1\n-1 -1 {}\n3 0 1 2\n3 0 1 3\n3 0 2 3\n3 1 2 3\n"
MODELNET_CLASSES = "bathtub bed chair desk dresser monitor night_stand sofa table toilet"
# Adam takes a full step along gradients that are only rounding error, so two runs soon drift apart on any device.
COMPARED_STEPS = 2
# Rounding changes which edge wins some maxima. So the classifier's gradient in float32 is up to 3.6e-2 from float64's
# with PyG's own layers on the CPU, and up to 6e-3 with ours. tests/adapters/pyg compares single layers more closely.
TOLERANCE = 8e-2


@pytest.fixture
def examples(tmp_path, pyg_examples):
    """A copy of the examples' folder, since they write their processed data beside it."""
    (tmp_path / "examples").mkdir()
    for script in pyg_examples.glob("*.py"):
        shutil.copy(script, tmp_path / "examples")
    return tmp_path / "examples"


def write_modelnet(raw):
    for name in MODELNET_CLASSES.split():
        (raw / name).mkdir(parents=True)
    for name, split, height in (("bed", "train", 1), ("desk", "train", 0), ("bed", "test", 0.9)):
        (raw / name / split).mkdir()
        (raw / name / split / f"{name}_0001.off").write_text(TETRAHEDRON.format(height))


def write_shapenet(raw):
    from torch_geometric.datasets import ShapeNet

    for name in (*ShapeNet.category_ids.values(), "train_test_split"):
        (raw / name).mkdir(parents=True)
    airplane, random = ShapeNet.category_ids["Airplane"], np.random.default_rng(0)
    for split in ("train", "val", "test"):
        points = random.uniform(-1, 1, (96, 3)) * [1, 0.3, 0.1]
        np.savetxt(raw / airplane / f"{split}.txt", np.column_stack([points, points, points[:, 0] > 0]), fmt="%.5f")
        names = [f"shape_data/{airplane}/{split}"]
        (raw / "train_test_split" / f"shuffled_{split}_file_list.json").write_text(json.dumps(names))


def scores(run):
    return [float(score) for score in re.findall(r"^Epoch: \d+, Test.*: (\S+)$", run.output, re.MULTILINE)]


def assert_equal_training(on_mps, on_cpu):
    assert ({*on_mps.devices}, {*on_cpu.devices}) == ({"mps"}, {"cpu"})
    assert {"fps", "radius"} <= {word for kernel in on_mps.kernels for word in kernel.split("_")}
    gradients = (torch.load(run.folder / "gradients.pt")[0] for run in (on_mps, on_cpu))
    assert relative_error(*gradients) < TOLERANCE
    assert on_mps.losses[0] == pytest.approx(on_cpu.losses[0], rel=1e-4)  # It differs by 3e-6.
    assert on_mps.losses[1] == pytest.approx(on_cpu.losses[1], rel=5e-3)  # It differs by 7e-4, and has fallen by 2e-2.
    assert scores(on_mps)[:COMPARED_STEPS] == scores(on_cpu)
    assert (on_mps.output.count("run --cuda"), on_cpu.output.count("run --cuda")) == (0, 1)


def test_classification(drive, examples):
    """Each of its 200 epochs starts 12 workers, so this stops early unless MPS_PORTS_TEST_ALL_EPOCHS is set."""
    write_modelnet(examples.parent / "data" / "ModelNet10" / "raw")
    script = examples / "pointnet2_classification.py"
    epochs = 200 if os.environ.get("MPS_PORTS_TEST_ALL_EPOCHS") else COMPARED_STEPS
    on_mps = drive("mps", ["--cuda", script], max_steps=epochs)
    assert len(scores(on_mps)) == epochs
    assert_equal_training(on_mps, drive("cpu", [script], max_steps=COMPARED_STEPS))


def test_segmentation(drive, examples):
    """It has no main guard, so it would fail with the spawned workers of macOS."""
    write_shapenet(examples.parent / "data" / "ShapeNet" / "raw")
    script = examples / "pointnet2_segmentation.py"
    on_mps = drive("mps", ["--cuda", script], start_method="spawn")
    assert len(scores(on_mps)) == 30
    assert on_mps.losses[-1] < on_mps.losses[0] / 4
    assert on_mps.output.count("loading data without workers") == 1
    assert_equal_training(on_mps, drive("cpu", [script], start_method="spawn", max_steps=COMPARED_STEPS))


def test_point_transformer_and_randlanet(drive, examples):
    """Each imports its layers from its sibling for classification. To save time, all four runs share one process."""
    write_modelnet(examples.parent / "data" / "ModelNet10" / "raw")
    write_shapenet(examples.parent / "data" / "ShapeNet" / "raw")
    scripts = [examples / f"{name}_segmentation.py" for name in ("point_transformer", "randlanet")]
    commands = [[*flags, script] for flags in ([], ["--cuda"]) for script in scripts]
    run = drive("both", *commands, start_method="spawn", max_steps=1)
    assert run.devices == ["cpu", "cpu", "mps", "mps"]
    assert run.losses[2:] == pytest.approx(run.losses[:2], rel=1e-4)
    assert len(scores(run)) == 4
