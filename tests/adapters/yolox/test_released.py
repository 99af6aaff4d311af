"""What users saved with each release still opens.

The stored model has a width of 1/64, and its weights were rounded to a few values so that the files compress well.

- ``objects.pickle.xz`` has a ``Detector``, its ported model, and its ``Detections`` for ``released.RGB``.
- ``latest_ckpt.pth.xz`` is the checkpoint of ``yolox-train`` after the first of two epochs.
"""

import pickle

import numpy as np
import pytest
import torch

pytest.importorskip("yolox.config")

import released
from mps_ports.yolox import Detections, Detector, port
from mps_recipes._shared.run import Run
from mps_recipes.yolox_train import shapes, tutorial
from released import RGB, YOLOX_OPTIONS


@pytest.fixture(params=[1, 2])
def objects(request):
    return pickle.loads(released.read(request.param, "yolox/objects.pickle.xz"))


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / tutorial.LATEST).write_bytes(released.read(1, "yolox/latest_ckpt.pth.xz"))
    return tmp_path / tutorial.LATEST


def test_a_detector_gives_the_detections_that_were_saved_with_it(objects, device):
    detector, saved = objects["detector"], objects["detections"]
    assert (type(detector), type(saved)) == (Detector, Detections)
    detector.model.to(device)
    found = detector(RGB, **YOLOX_OPTIONS)
    assert len(saved) > 10
    assert (saved[:2].names, len(saved.crops(RGB))) == (saved.names[:2], len(saved))
    assert (found.names, found.labels.tolist()) == (saved.names, saved.labels.tolist())
    np.testing.assert_allclose(found.scores, saved.scores, atol=1e-4, equal_nan=False)
    np.testing.assert_allclose(found.boxes, saved.boxes, atol=1e-2, equal_nan=False)


def test_a_ported_model_can_be_ported_again(objects, mps):
    images = 255 * torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        expected = objects["model"](images)
        actual = port(objects["model"]).to(mps)(images.to(mps))
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-3, atol=1e-3)


def test_a_detector_loads_the_recipes_checkpoint(checkpoint):
    detector = Detector(checkpoint, device="cpu")
    assert (detector.class_names, detector.size) == (["disc", "square", "triangle"], (64, 64))
    torch.testing.assert_close(detector.model.state_dict(), torch.load(checkpoint)["model"], rtol=0, atol=0)


def test_the_recipe_resumes_with_the_loss_that_the_release_got(checkpoint, tmp_path, mps):
    splits = tuple(shapes.write(tmp_path / "data", name, 7, seed=0) for name in ("train2017", "val2017"))
    options = tutorial.Options(weights=checkpoint, epochs=2, batch_size=8, workers=0, resume=True)
    with Run("yolox-train", quick=False, device=str(mps), out=tmp_path, seed=0) as run:
        history = tutorial.main(run, splits, options)["history"]
    assert [row["total_loss"] for row in history] == pytest.approx([38.56028, 38.25258], rel=1e-3)
