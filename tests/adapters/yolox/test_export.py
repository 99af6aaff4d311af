"""An exported model gives the detections of ``Detector``."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("yolox.config")

from PIL import Image
from torchvision.ops import batched_nms

import small_yolox
from mps_ports.yolox import Detector, letterbox, read_rgb
from mps_recipes.__main__ import main

NAMES = ["a,b", '"Жé"', "007"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    model, path = small_yolox.build(depthwise=False), tmp_path_factory.mktemp("weights") / "best_ckpt.pth"
    torch.save({"model": model.state_dict(), "class_names": NAMES, "input_size": (64, 96)}, path)
    return path


@pytest.fixture
def rgb():
    return np.random.default_rng(0).integers(256, size=(50, 80, 3), dtype=np.uint8)


def run_onnx(path, image):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    return *session.run(["boxes", "scores"], {"image": image[None].astype(np.float32)}), names


def run_core_ml(path, image):
    package = pytest.importorskip("coremltools").models.MLModel(str(path))
    outputs = package.predict({"image": Image.fromarray(image.transpose(1, 2, 0).copy())})
    return outputs["boxes"], outputs["scores"], json.loads(package.user_defined_metadata["class_names"])


def assert_same_detections(run, path, detector, rgb, *, channels=slice(None, None, -1)):
    """In onnxruntime, the largest errors are 1.2e-4 pixels and 7e-6 in a score."""
    bgr, (scale, _) = letterbox(rgb, detector.size)
    (boxes,), (scores,), names = run(path, bgr[channels])
    scores, labels = torch.from_numpy(scores).max(1)
    kept = batched_nms(torch.from_numpy(boxes), scores, labels, 0.45)
    kept, expected = kept[scores[kept] >= 0.25], detector(rgb)
    assert len(expected) > 2
    assert [names[label] for label in labels[kept]] == expected.names
    np.testing.assert_allclose(boxes[kept] / scale, expected.boxes, rtol=0, atol=2e-3)
    np.testing.assert_allclose(scores[kept], expected.scores, rtol=0, atol=1e-4)


def test_the_recipes_onnx_file_detects_what_we_detect(weights, rgb, mps, tmp_path, monkeypatch):
    (path := tmp_path / "model.onnx").write_text("an earlier export")
    monkeypatch.setattr(sys, "argv", ["mps-recipes", "yolox-export", f"--weights={weights}", f"--out={tmp_path}"])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert not stopped.value.code
    assert (tmp_path / "earlier-runs/1/model.onnx").read_text() == "an earlier export"
    assert json.loads((tmp_path / "metrics.json").read_text())["classes"] == NAMES
    assert str(Path(torch.__file__).parents[1]).encode() not in path.read_bytes()
    assert_same_detections(run_onnx, path, detector := Detector(weights, device=mps), rgb)
    with pytest.raises(AssertionError):
        assert_same_detections(run_onnx, path, detector, rgb, channels=slice(None))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:coremltools")
def test_core_ml_converts_and_leaves_the_detector_as_it_was(weights, rgb, mps, tmp_path):
    coremltools = pytest.importorskip("coremltools")
    detector, path = Detector(weights, device=mps, half=True), tmp_path / "model.mlpackage"
    before = detector(rgb)
    path.mkdir()
    with pytest.raises(FileExistsError, match="no Core ML package"):
        detector.export(path)
    (path / "Manifest.json").write_text("an earlier export")
    detector.export(path)
    description = coremltools.utils.load_spec(str(path)).description
    assert json.loads(description.metadata.userDefined["class_names"]) == NAMES
    (image,) = description.input
    assert (image.name, image.type.imageType.height, image.type.imageType.width) == ("image", 64, 96)
    shapes = {output.name: list(output.type.multiArrayType.shape) for output in description.output}
    assert shapes == {"boxes": [1, 126, 4], "scores": [1, 126, 3]}
    np.testing.assert_array_equal(detector(rgb).boxes, before.boxes)


@pytest.mark.skipif(sys.platform != "darwin", reason="Core ML runs only on a Mac")
def test_core_ml_detects_what_we_detect(weights, rgb, tmp_path):
    (detector := Detector(weights, device="cpu")).export(tmp_path / "model.mlpackage")
    assert_same_detections(run_core_ml, tmp_path / "model.mlpackage", detector, rgb)


@pytest.mark.slow
def test_the_dog_in_onnxruntime(nano, mps, tmp_path):
    (detector := Detector(nano, device=mps)).export(tmp_path / "nano.onnx")
    assert_same_detections(run_onnx, tmp_path / "nano.onnx", detector, read_rgb(nano.with_name("dog.jpg")))


def test_an_unknown_format_or_a_missing_extra_is_named(weights, tmp_path, monkeypatch):
    detector = Detector(weights, device="cpu")
    with pytest.raises(ValueError, match=r"must end in \.onnx"):
        detector.export(tmp_path / "model.pt")
    monkeypatch.setitem(sys.modules, "coremltools", None)
    with pytest.raises(ModuleNotFoundError, match=r"\.\[coreml\]"):
        detector.export(tmp_path / "model.mlpackage")
    assert not list(tmp_path.iterdir())
