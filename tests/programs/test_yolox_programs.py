"""The programs of pixeltable-yolox, Megvii and PeekingDuck, against the same programs unpatched on the CPU.

They get a narrow model with random weights, and generated images. Those of the first two distributions run against
whichever of them provides ``yolox``.
"""

import importlib.util
import json
import pickle
from importlib.metadata import version

import numpy as np
import pytest
import torch

import mps_ports
from helpers import relative_error
from mps_ports._core.extras import exists

cv2 = pytest.importorskip("cv2")

SIZE, WIDTH, CLASSES = 64, 0.125, 80
# The weights' changes differ by at most 2e-4 after two steps.
TRAINING_TOLERANCE = 2e-3


def needs_module(name, distribution):
    package = name.partition(".")[0]
    found = exists(package) and (name == package or importlib.util.find_spec(name))
    return pytest.mark.skipif(not found, reason=f"needs {distribution}")


PIXELTABLE = needs_module("yolox.cli", "pixeltable-yolox")
MEGVII = needs_module("yolox.exp", "Megvii's yolox")
PEEKINGDUCK = needs_module("peekingduck", "peekingduck")

# Random weights alone give the same score everywhere. This gives BatchNorm real statistics, and spreads the scores.
LIVELY = """
def lively(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    model.eval()
    for layer in model.modules():
        layer.training = isinstance(layer, torch.nn.BatchNorm2d)
    with torch.no_grad():
        for layer in (*model.head.obj_preds, *model.head.cls_preds):
            layer.weight.mul_(4)
            layer.bias.fill_(-1)
        model(torch.rand(8, 3, 64, 64) * 255)
    return {"model": model.state_dict()}
"""
exec(LIVELY)


@pytest.fixture
def coco(tmp_path):
    """Four images of noise in COCO's layout, with two boxes each. They serve training and validation."""
    root, random = tmp_path / "coco", np.random.default_rng(0)
    images = [{"id": i, "file_name": f"{i}.png", "width": SIZE, "height": SIZE} for i in range(4)]
    boxes = [
        {"id": i + 1, "image_id": i // 2, "category_id": i % 3, "bbox": [4 * i, 30 - 3 * i, 24, 28], "area": 672}
        for i in range(8)
    ]
    categories = [{"id": i, "name": f"class {i}"} for i in range(CLASSES)]
    labels = {"info": {}, "images": images, "annotations": [box | {"iscrowd": 0} for box in boxes]}
    (root / "annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        (root / split).mkdir()
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(labels | {"categories": categories}))
        for image in images:
            cv2.imwrite(str(root / split / image["file_name"]), random.integers(0, 256, (SIZE, SIZE, 3), np.uint8))
    return root


@pytest.fixture
def weights(tmp_path):
    """A checkpoint for the installed ``yolox``."""
    from yolox import models

    names = (
        ("YoloxModule", "YoloPafpn", "YoloxHead") if hasattr(models, "Yolox") else ("YOLOX", "YOLOPAFPN", "YOLOXHead")
    )
    model, backbone, head = (getattr(models, name) for name in names)
    torch.save(lively(model(backbone(0.33, WIDTH), head(CLASSES, WIDTH))), tmp_path / "start.pth")  # noqa: F821
    return tmp_path / "start.pth"


def settings(coco):
    return {
        "width": WIDTH,
        "data_dir": str(coco),
        "data_num_workers": 0,
        "input_size": (SIZE, SIZE),
        "test_size": (SIZE, SIZE),
        "max_epoch": 1,
        "warmup_epochs": 0,
        "no_aug_epochs": 0,
        "print_interval": 1,
        "test_conf": 0.3,
        "output_dir": "out",
    }


def evaluated_detections(run):
    """Return the boxes, scores and classes of each evaluation. The evaluator leaves them in a temporary file."""
    files = sorted((path for path in run.folder.glob("tmp*") if path.is_file()), key=lambda path: path.stat().st_mtime)
    rows = ([[*box["bbox"], box["score"], box["category_id"]] for box in json.loads(f.read_text())] for f in files)
    return list(map(torch.tensor, rows))


def assert_equal_training_and_evaluation(on_mps, on_cpu, weights):
    assert any("nms" in kernel for kernel in on_mps.kernels), on_mps.kernels
    assert any("simota" in kernel for kernel in on_mps.kernels), on_mps.kernels
    start = torch.load(weights)["model"]

    def change(run, **options):
        trained = torch.load(run.folder / "out" / "run" / "last_epoch_ckpt.pth", **options)["model"]
        names = [name for name in start if name.endswith(("weight", "bias"))]
        return trained[names[0]].device.type, torch.cat([(trained[n].cpu() - start[n]).flatten() for n in names])

    (device, actual), (_, expected) = change(on_mps), change(on_cpu, weights_only=False)
    assert device == "mps"
    assert expected.norm() > 0
    assert relative_error(actual, expected) < TRAINING_TOLERANCE
    # The last evaluation is that of the starting weights.
    actual, expected = evaluated_detections(on_mps)[-1], evaluated_detections(on_cpu)[-1]
    assert len(expected) > 10
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@PIXELTABLE
def test_pixeltables_from_pretrained_needs_only_the_yolox_patch(mps, coco, weights):
    from yolox.config import YoloxConfig
    from yolox.models import Yolox

    def detect(device):
        config = YoloxConfig("narrow", depth=0.33, width=WIDTH, test_size=(SIZE, SIZE))
        return Yolox.from_pretrained(weights, config, device)(sorted((coco / "val2017").iterdir()), threshold=0.3)

    expected = detect("cpu")
    with mps_ports.patch("yolox"):
        actual = detect(mps.type)
    assert all(image["labels"] for image in expected)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


# The patch changes only the head. With the one call of ``port``, every layer is ours.
PORTED_SCRIPT = f"""
import sys, torch
from yolox.config import YoloxConfig
from yolox.models import Yolox
from mps_ports.yolox import port
weights, task, *images = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
yolox = Yolox.from_pretrained(weights, YoloxConfig("narrow", depth=0.33, width={WIDTH}, test_size=(64, 64)), device)
model = port(yolox.module) if device == "cuda" else yolox.module
if task == "detect":
    with torch.no_grad():
        result = yolox(images, threshold=0.3)
else:
    batch, labels = 255 * torch.rand(2, 3, 64, 64), torch.tensor([[[1.0, 30, 30, 40, 30]]] * 2)
    model.train()(batch.to(device), labels.to(device))["total_loss"].backward()
    result = torch.cat([parameter.grad.cpu().flatten() for parameter in model.parameters()])
torch.save(result, f"{{task}}_{{device}}.pt")
"""


@PIXELTABLE
def test_a_program_that_ports_its_model_runs_our_convolutions(drive, coco, weights, tmp_path, yolox_kernels):
    (script := tmp_path / "ported.py").write_text(PORTED_SCRIPT)
    commands = [[script, weights, "detect", coco / "val2017" / "0.png"], [script, weights, "train"]]
    run = drive("both", *(["--only", "yolox", *c] for c in commands), *(["--cuda", *c] for c in commands))
    *_, detection, training = run.kernels_by_program
    # A kernel's first-use check launches it only a few times, and the driver does not see a launch that is replayed.
    assert min(detection["conv2d"], training["pointwise"], training["pointwise_backward"]) > 12
    results = {path.stem: torch.load(path) for path in run.folder.glob("*.pt")}
    assert results["detect_cpu"][0]["labels"]
    torch.testing.assert_close(results["detect_cuda"], results["detect_cpu"], rtol=1e-3, atol=1e-3)
    assert relative_error(results["train_cuda"], results["train_cpu"]) < 4e-4  # It is 4e-5.


@PIXELTABLE
@pytest.mark.slow
def test_pixeltables_train_and_eval(drive, coco, weights):
    if version("pixeltable-yolox") == "0.4.1":
        pytest.skip("this release's `yolox eval` fails on any device")
    options = ["-c", "yolox-s", "-n", "run", "-b", 2, "--ckpt", weights]
    options += [f"-D{name}={value}" for name, value in settings(coco).items()]
    commands = [["train", *options], ["eval", *options]]
    half = ["train", *options, "-n", "half", "--fp16", "--occupy"]
    on_mps = drive("mps", *(["--cuda", "yolox", *command] for command in (half, *commands)))
    on_cpu = drive("cpu", *(["-m", "yolox.cli", *command] for command in commands), stock=True)
    assert_equal_training_and_evaluation(on_mps, on_cpu, weights)
    in_half = torch.load(on_mps.folder / "out" / "half" / "last_epoch_ckpt.pth", "cpu")["model"]
    assert all(tensor.isfinite().all() for tensor in in_half.values())


@MEGVII
@pytest.mark.slow
def test_megviis_demo_train_and_eval(drive, coco, weights, tmp_path):
    (tmp_path / "narrow.py").write_text(
        "import yolox.exp\n"
        "class Exp(yolox.exp.Exp):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        f"        vars(self).update({settings(coco)}, depth=0.33)\n"
    )
    model, image = ["-f", tmp_path / "narrow.py", "-expn", "run"], coco / "val2017" / "0.png"
    commands = [
        ["-m", "yolox.tools.demo", "image", *model, "-c", weights, "--path", image, "--device", "gpu", "--save_result"],
        ["-m", "yolox.tools.train", *model, "-b", 2, "-c", weights],
        ["-m", "yolox.tools.eval", *model, "-b", 2, "-c", "out/run/last_epoch_ckpt.pth"],
        ["-m", "yolox.tools.eval", *model, "-b", 2, "-c", weights],
    ]
    on_mps = drive("mps", *(["--cuda", *command] for command in commands))
    on_cpu = drive("cpu", *commands, stock=True)
    assert_equal_training_and_evaluation(on_mps, on_cpu, weights)
    actual, expected = (cv2.imread(str(next(run.folder.glob("out/run/vis_res/*/0.png")))) for run in (on_mps, on_cpu))
    assert (expected != cv2.imread(str(image))).any()
    assert (actual == expected).all()


# PeekingDuck's node asks a server for the weights' checksum, so this builds the detector as the node does.
PEEKINGDUCK_SCRIPT = f"""
import pathlib, pickle, numpy, torch, torchvision
from peekingduck.pipeline.nodes.model.yoloxv1.yolox_files.detector import YOLOX, Detector
{LIVELY}
torch.save(lively(YOLOX(80, 0.33, {WIDTH})), "narrow.pth")
image = numpy.random.randint(0, 256, (64, 64, 3), numpy.uint8)
results = []
for agnostic, fuse, ids in ((True, False, []), (False, True, list(range(60)))):
    sizes, files = {{"narrow": {{"depth": 0.33, "width": {WIDTH}}}}}, {{"narrow": "narrow.pth"}}
    model = pathlib.Path(), list(range(80)), ids, "pytorch", "narrow", 80, sizes, files
    detector = Detector(*model, agnostic, fuse, False, 64, 0.1, 0.3)
    results.append(detector.predict_object_bbox_from_image(image))
facts = next(detector.yolox.parameters()).device.type, torchvision.extension._has_ops()
pathlib.Path("results.pickle").write_bytes(pickle.dumps((facts, results)))
"""


@PEEKINGDUCK
@pytest.mark.slow
def test_peekingducks_detector_without_torchvisions_operators(drive, tmp_path):
    (script := tmp_path / "detect.py").write_text(PEEKINGDUCK_SCRIPT)
    runs = [
        drive("stock", [script], stock=True),
        drive("cpu", ["--only", "yolox", script], without_torchvision_ops=True),
        drive("mps", ["--cuda", script], without_torchvision_ops=True),
    ]
    facts, results = zip(*(pickle.loads((run.folder / "results.pickle").read_bytes()) for run in runs), strict=True)
    assert facts == (("cpu", True), ("cpu", False), ("mps", False))
    assert any("nms" in kernel for kernel in runs[2].kernels)
    assert all(len(boxes) > 3 for boxes, _, _ in results[0])
    for actual in results[1:]:
        torch.testing.assert_close(actual, results[0], rtol=1e-3, atol=1e-3)
