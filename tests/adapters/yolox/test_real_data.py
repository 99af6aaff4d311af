"""The trained Nano on COCO images, beside stock YOLOX on the CPU."""

import copy
import itertools
import math

import pytest
import torch

config = pytest.importorskip("yolox.config")

from pycocotools.cocoeval import COCOeval  # noqa: E402
from yolox.utils import postprocess  # noqa: E402

from mps_ports.yolox import Detector, port  # noqa: E402
from mps_recipes.yolox_train.data import Batches  # noqa: E402
from mps_recipes.yolox_train.evaluation import average_precision  # noqa: E402
from mps_recipes.yolox_train.images import Images  # noqa: E402
from mps_recipes.yolox_train.labels import Split  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def split(real_data):
    return Split(real_data / "yolox" / "coco", "val2017", "instances_val2017.json")


def test_ap_equals_stocks(nano, stock_nano, split, mps, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = config.YoloxNano()
    settings.data_dir, settings.data_num_workers, settings.test_conf = str(split.folder), 0, 0.001
    evaluator, results = settings.get_evaluator(1, False), []
    dataset = evaluator.dataloader.dataset
    with torch.no_grad():
        for image, _, (height, width), ids in (dataset[index] for index in range(len(dataset))):
            found = postprocess(stock_nano.eval()(torch.from_numpy(image)[None]), 80, 0.001, 0.65)
            results += evaluator.convert_to_coco_format(found, ([height], [width]), ids)
    dataset.coco.dataset.setdefault("info", {})
    stock = COCOeval(dataset.coco, dataset.coco.loadRes(results), "bbox")
    stock.evaluate()
    stock.accumulate()
    stock.summarize()

    ours = average_precision(Detector(nano, device=mps).model, Images(split, (416, 416), "val"), settings, 4)
    assert stock.stats[0] == pytest.approx(0.3695, abs=5e-4)
    assert [ours["ap"], ours["ap50"]] == pytest.approx(stock.stats[:2], abs=5e-4)


@pytest.mark.parametrize(("part", "steps", "rate", "tolerance"), [("head", 16, 1e-3, 5e-6), ("", 4, 1e-4, 2e-5)])
def test_a_fine_tune_follows_stocks_loss_curve(stock_nano, split, mps, simulate, part, steps, rate, tolerance):
    """The whole model gets few steps: if the images change by one rounding, stock soon leaves its own curve."""
    settings = config.YoloxNano()
    settings.input_size = (192, 192)
    batches = list(
        itertools.islice(Batches(Images(split, (192, 192), "val"), settings, 4).of_epochs([((0, 0), True)]), 2)
    )

    def curve(model, device, rate):
        trained = model.to(device).requires_grad_(False).get_submodule(part).requires_grad_()
        optimizer, losses = torch.optim.SGD(trained.parameters(), lr=rate, momentum=0.9, nesterov=True), []
        for step, (images, labels) in enumerate(batches * (steps // 2)):
            model.head.use_l1 = step >= 4
            optimizer.zero_grad()
            loss = model(images.to(device).float(), labels.to(device))["total_loss"]
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    expected = pytest.approx(curve(copy.deepcopy(stock_nano), "cpu", rate), rel=tolerance)
    assert curve(port(copy.deepcopy(stock_nano)), mps, rate) == expected
    with_wrong_rate = curve(port(stock_nano), "cpu", 1.01 * rate)
    assert all(map(math.isfinite, with_wrong_rate))
    assert with_wrong_rate != expected
