"""``mps-recipes yolox-train``, from its command line and in its parts."""

import json
import random
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import mps_sim
from helpers import python, relative_error

config = pytest.importorskip("yolox.config")

import cv2  # noqa: E402
from PIL import Image  # noqa: E402
from yolox.utils import ModelEMA  # noqa: E402

import small_yolox  # noqa: E402
from mps_ports.yolox import Detector, build_model  # noqa: E402
from mps_recipes.yolox_train import cache, shapes, training, tutorial  # noqa: E402
from mps_recipes.yolox_train.average import Average  # noqa: E402
from mps_recipes.yolox_train.data import Batches  # noqa: E402
from mps_recipes.yolox_train.images import Images  # noqa: E402


@pytest.fixture
def data(tmp_path):
    for name in ("train2017", "val2017"):
        shapes.write(tmp_path / "data", name, 7, seed=0)
    return tmp_path / "data"


@pytest.fixture
def train(recipe, data, mps):
    """Run the recipe on seven images, in two steps per epoch. It returns the error message, if any."""

    def run(*arguments):
        return recipe("yolox-train", "--data", data, "--device", mps, "--batch-size", 4, *arguments)

    return run


def edit(data, change, name="train2017"):
    """Rewrite an annotation file after ``change`` has altered its content."""
    path = data / "annotations" / f"instances_{name}.json"
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.slow
def test_quick_learns_the_shapes(recipe, tmp_path):
    """The quick tests of the demo check the same training on the GPU."""
    assert recipe("yolox-train", "--quick", "--device", "cpu") is None
    out = tmp_path / "results" / "yolox-train-quick"
    metrics = json.loads((out / "metrics.json").read_text())
    assert metrics["device"] == "cpu"
    assert metrics["ap50"] > 0.9
    assert metrics["ap"] > 0.5
    assert [row["l1_loss"] > 0 for row in metrics["history"]] == [False] * 10 + [True] * 2
    assert (out / "training.png").stat().st_size > 10_000
    detector = Detector(out / "best_ckpt.pth")
    assert (detector.class_names, detector.size) == (["disc", "square", "triangle"], (64, 64))


def test_stock_yolox_loads_a_fine_tuned_checkpoint(train, data, tmp_path):
    start = config.YoloxNano().get_model().state_dict()
    torch.save({"model": start}, "coco.pth")
    edit(data, lambda content: content["categories"].reverse())
    assert train("--weights", "coco.pth", "--size", 64, "--epochs", 1, "--workers", 0, "--out", "out") is None
    saved = torch.load("out/latest_ckpt.pth")
    assert saved["class_names"] == ["disc", "square", "triangle"]
    key = "backbone.backbone.dark5.0.pconv.conv.weight"
    assert 0.5 < torch.cosine_similarity(saved["model"][key].flatten(), start[key].flatten(), dim=0) < 1
    code = """if True:
        import sys
        sys.modules["mps_ports"] = sys.modules["mps_ops"] = None
        import torch
        from yolox.config import YoloxNano
        from yolox.models import YoloxModule
        config = YoloxNano()
        config.num_classes = 3
        print(tuple(YoloxModule.from_pretrained("out/best_ckpt.pth", config)(torch.zeros(1, 3, 64, 64)).shape))
        config.get_optimizer(4).load_state_dict(torch.load("out/latest_ckpt.pth")["optimizer"])
    """
    result = python("-c", code)
    assert (result.returncode, result.stdout.strip()) == (0, "(1, 84, 8)"), result.stderr
    assert "would replace its input" in train("--weights", "out/best_ckpt.pth", "--out", "out")
    earlier = Path("out/latest_ckpt.pth").read_bytes()
    assert train("--quick", "--epochs", 1, "--out", "out") is None
    assert Path("out/earlier-runs/1/latest_ckpt.pth").read_bytes() == earlier


def test_our_kernels_train_and_evaluate_as_the_cpu_does(train, simulate, yolox_kernels):
    """Nano has depthwise layers too, and so needs every kind of kernel."""
    torch.save({"model": small_yolox.build().state_dict()}, "start.pth")
    options = ("--weights", "start.pth", "--size", 64, "--epochs", 1, "--batch-size", 7, "--workers", 0)
    with mps_sim.count() as counts:
        assert train(*options, "--out", "mps") is None
    # A kernel's first-use check launches it only a few times.
    kernels = ("conv2d", "separable_conv2d", "pointwise_backward", "channel_layers_backward")
    assert min(counts["kernel"][name] for name in kernels) > 30
    assert train(*options, "--out", "cpu", "--device", "cpu") is None
    actual, expected = (torch.load(f"{device}/latest_ckpt.pth") for device in ("mps", "cpu"))
    assert actual["history"][0] == pytest.approx(expected["history"][0], rel=1e-4)
    # After one step, the optimiser's momentum is the gradient.
    gradients = [
        torch.cat([state["momentum_buffer"].cpu().flatten() for state in saved["optimizer"]["state"].values()])
        for saved in (actual, expected)
    ]
    assert relative_error(*gradients) < 3e-4  # It is 3e-5.


def test_a_resumed_run_ends_where_an_unbroken_one_does(train, simulate, monkeypatch, capsys):
    options, step = ("--quick", "--epochs", 5), training.Trainer.step
    assert train(*options, "--out", "whole") is None

    def interrupted(self, number, *batch):
        if number == 3:
            raise KeyboardInterrupt
        return step(self, number, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(training.Trainer, "step", interrupted)
        assert train(*options, "--out", "broken") is not None
    assert "--resume" in capsys.readouterr().out
    assert torch.load("broken/latest_ckpt.pth")["start_epoch"] == 1
    assert "another seed: it was 0, and is 1" in train(*options, "--out", "broken", "--resume", "--seed", 1)
    assert train(*options, "--out", "broken", "--resume") is None
    whole, broken = (torch.load(f"{name}/latest_ckpt.pth") for name in ("whole", "broken"))
    assert whole["history"] == broken["history"]
    for part in ("model", "trained"):
        torch.testing.assert_close(broken[part], whole[part], rtol=0, atol=0)
    assert "--epochs must be at least" in train("--quick", "--epochs", 4, "--out", "broken", "--resume")
    assert train("--quick", "--epochs", 6, "--out", "broken", "--resume") is None
    assert torch.load("broken/latest_ckpt.pth")["history"][:-1] == whole["history"]


@pytest.mark.parametrize("release", ["2.7", "2.11", "2.16"])
def test_every_release_with_mixup_and_changing_sizes(data, mps, simulate, fix, release):
    simulate(release)
    # A trial at the new size would wait for the device.
    fix(trained_conv2d="winograd", conv_block="kernel", batch_norm_activation="kernel")
    settings = config.YoloxConfig("custom", num_classes=3, depth=0.33, width=0.125, input_size=(64, 64))
    settings.random_size = (3, 3)
    images = Images(shapes.Split(data, "val2017", "instances_val2017.json"), (64, 64), "val")
    trainer = training.Trainer(build_model(settings, None).to(mps), settings, images, batch_size=4, workers=0, seed=0)
    assert trainer.epoch(0)["total_loss"] > 0
    with mps_sim.count() as counts:
        assert trainer.epoch(5)["total_loss"] > 0
    assert trainer.model.head.grids[0].shape[2:4] == (12, 12)
    assert not counts["via_cpu"]
    # Two uploads in each of the two steps, and the epoch's losses.
    assert counts["transfer"] == {"to_device": 4, "to_host": 1}
    assert counts["sync"].total() <= 5


def test_workers_that_start_as_on_macos_give_the_same_batches(data, monkeypatch):
    """The worker runs on from one epoch into the next, with the kept pixels. This process reads the files."""
    split, epochs = shapes.Split(data, "val2017", "instances_val2017.json"), [((0, 0), True), ((0, 1), False)]
    there = Batches(Images(split, (96, 96), "train"), config.YoloxConfig("custom", input_size=(96, 96)), 4, 1)
    monkeypatch.setattr(cache, "_MAX_BYTES", 0)
    here = Batches(Images(split, (96, 96), "train"), config.YoloxConfig("custom", input_size=(96, 96)), 4)
    monkeypatch.setattr("mps_recipes.yolox_train.data.DataLoader", partial(DataLoader, multiprocessing_context="spawn"))
    running = there.of_epochs(epochs)
    monkeypatch.undo()
    expected = [batch for epoch in epochs for batch in here.of_epochs([epoch])]
    torch.testing.assert_close(list(running), expected, rtol=0, atol=0)
    assert [tuple(batch.shape) for batch, _ in expected] == [(4, 3, 96, 96)] * 4
    assert not torch.equal(expected[0][0], expected[2][0])


def test_images_that_are_kept_are_not_decoded_again(tmp_path, monkeypatch):
    split = shapes.write(tmp_path, "val2017", 5, seed=0)
    monkeypatch.setattr(cache, "_MAX_BYTES", 3 * 32 * 32 * 3)
    images = Images(split, (32, 32), "val")
    expected = [cv2.resize(cv2.imread(str(path)), (32, 32)) for path in images.paths]
    for path in images.paths[:3]:
        path.unlink()
    np.testing.assert_array_equal([images.pull_item(index)[0] for index in range(5)], expected)
    assert [frame.full_size for frame in images.frames()] == [(64, 64)] * 3 + [None] * 2


def test_loading_batches_leaves_the_global_random_numbers_alone(data):
    images = Images(shapes.Split(data, "val2017", "instances_val2017.json"), (64, 64), "val")
    batches = Batches(images, config.YoloxConfig("custom", input_size=(64, 64)), 4)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    assert len(list(batches.of_epochs([((0, 0), True)]))) == 2
    assert random.getstate() == python_state
    np.testing.assert_equal(np.random.get_state(), numpy_state)


@pytest.mark.parametrize("terminal", [False, True])
def test_it_prints_a_line_per_epoch_and_a_bar_only_on_a_terminal(train, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert train("--quick", "--epochs", 2) is None
    out, err = capsys.readouterr()
    starts = [line.partition(":")[0].partition(" on ")[0] for line in out.splitlines() if line]
    assert starts == ["== Read the data", "== Train", "Epoch 1/2", "Epoch 2/2", "Done"]
    if terminal:
        assert "4/4" in err
    else:
        assert err == ""


def test_the_average_is_upstreams(mps):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3)).to(mps)
    upstream_trainer = Path(config.__file__).parent / "core" / "trainer.py"
    [decay] = re.findall(r"ModelEMA\(model, ([\d.]+)\)", upstream_trainer.read_text())
    ours, theirs = Average(model), ModelEMA(model, float(decay))
    ours.updates = theirs.updates = 3000
    for _ in range(3):
        model(torch.randn(2, 2, 4, 4).to(mps)).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        ours.step()
        theirs.update(model)
    torch.testing.assert_close(ours.model().state_dict(), theirs.ema.state_dict(), rtol=0, atol=0)
    assert not torch.equal(ours.model()[1].weight, model[1].weight)


def test_a_diverged_run_stops_and_keeps_its_checkpoint(train, monkeypatch):
    step = training.Trainer.step

    def poisoned(self, number, images, labels):
        return step(self, number, images * (torch.nan if number == 2 else 1), labels)

    monkeypatch.setattr(training.Trainer, "step", poisoned)
    assert "The loss became nan in epoch 2" in train("--quick", "--out", "out")
    assert all(tensor.isfinite().all() for tensor in torch.load(f"out/{tutorial.LATEST}")["model"].values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.pop("categories"), "it lists no categories"),
        (lambda content: content["images"][1].pop("file_name"), "entry 1 of its images lacks file_name"),
        (lambda content: content["images"][1].update(id=1), "ids of its images are not distinct"),
        (lambda content: content["images"][1].update(width=32), "annotated as 32 × 64"),
        (lambda content: content["images"][1].update(file_name="gone.png"), "gone.png: there is no such file"),
        (lambda content: content["annotations"][0].update(category_id=9), "category_id 9, which its categories lack"),
        (lambda content: content["annotations"][0].update(bbox=[0, 0, float("nan"), 1]), "four finite numbers"),
        (lambda content: [row.update(iscrowd=1) for row in content["annotations"]], "no usable box"),
        (lambda content: content["categories"][0].update(name="ring"), "The classes differ"),
        (lambda content: content["categories"][0].update(name=" "), "empty name"),
        (lambda content: [row.update(bbox=[0.1, 0.2, 0.5, 1]) for row in content["annotations"]], "scaled from 0 to 1"),
    ],
)
def test_bad_annotations_are_named_before_training(train, data, capsys, change, message):
    edit(data, change, "val2017")
    assert message in train("--quick")
    assert "== Train" not in capsys.readouterr().out


def test_other_bad_input(recipe, train, data):
    assert "--data" in recipe("yolox-train")
    assert "nothing to resume" in train("--quick", "--resume")
    assert "multiple of 32" in train("--quick", "--size", 100)
    assert "no model named 'big'" in train("--quick", "--model", "big")
    assert "Lower --batch-size or --size" in train("--quick", "--size", 8192, "--batch-size", 4096)
    assert "needs trained weights" in train("--quick", "--freeze", "backbone")
    for option, value in [("--size", 32000), ("--batch-size", 10**9), ("--lr", "nan"), ("--lr", 0)]:
        assert train("--quick", option, value) == 2
    shutil.rmtree(data / "val2017")
    assert "--val-images" in train("--quick")
    Image.new("RGB", (640, 2)).save(data / "train2017" / "0001.png")
    edit(data, lambda content: content["images"][0].update(width=640, height=2))
    assert "too thin" in train("--quick")
    (data / "annotations" / "instances_train2017.json").write_text("{")
    assert "instances_train2017.json is not in COCO's format" in train("--quick")
