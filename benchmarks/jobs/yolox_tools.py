"""Train, evaluate or export YOLOX-Nano with the steps of upstream's tools, whose own loops run only on CUDA."""

import contextlib
import itertools
import math
from types import SimpleNamespace
from typing import Any

import torch
from pycocotools.cocoeval import COCOeval
from yolox.config import YoloxNano
from yolox.evaluators import CocoEvaluator
from yolox.models import YoloxModule
from yolox.utils import ModelEMA, postprocess

from . import settings


@torch.no_grad()
def evaluate(model: Any, config: Any, job: SimpleNamespace) -> None:
    evaluator: CocoEvaluator = config.get_evaluator(job.batch, is_distributed=False)
    found = []
    for images, _, sizes, ids in evaluator.dataloader:
        outputs = postprocess(model.eval()(images.to(job.device)), config.num_classes, config.test_conf, config.nmsthre)
        found += evaluator.convert_to_coco_format(outputs, sizes, ids)
    truth = evaluator.dataloader.dataset.coco
    # pycocotools cannot load an empty list.
    with contextlib.suppress(IndexError):
        scores = COCOeval(truth, truth.loadRes(found), "bbox")
        scores.evaluate()
        scores.accumulate()
        scores.summarize()


def train(model: Any, config: Any, job: SimpleNamespace) -> None:
    """Take the recipe's steps: score the start, and then each epoch. So short a run has one size, and no mosaic."""
    config.val_ann, config.max_epoch, config.warmup_epochs, config.no_aug_epochs = "few.json", job.epochs, 1, 0
    evaluate(model, config, job)
    optimizer, average, steps = (
        config.get_optimizer(job.batch),
        ModelEMA(model, 0.9998),
        math.ceil(job.files / job.batch),
    )
    schedule = config.get_lr_scheduler(config.basic_lr_per_img * job.batch, steps)
    batches = iter(config.get_data_loader(job.batch, is_distributed=False, no_aug=True))
    model.train().head.use_l1 = True
    for epoch in range(job.epochs):
        for step, (images, labels, *_) in enumerate(itertools.islice(batches, steps), epoch * steps):
            for group in optimizer.param_groups:
                group["lr"] = schedule.update_lr(step)
            loss = model(images.to(job.device), labels.to(job.device))["total_loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            average.update(model)
        evaluate(average.ema, config, job)
        torch.save({"model": average.ema.state_dict(), "optimizer": optimizer.state_dict()}, "latest_ckpt.pth")


def export(model: Any, config: Any, job: SimpleNamespace) -> None:
    model.head.decode_in_inference = False
    torch.onnx.export(model.cpu(), (torch.randn(1, 3, *config.test_size),), "model.onnx")


def main() -> None:
    job, config = settings(), YoloxNano()
    config.data_dir, config.data_num_workers = str(job.inputs), job.workers
    config.train_img_dir = config.val_img_dir = "photos"
    config.train_ann = config.val_ann = "all.json"
    config.input_size = config.test_size = (job.size, job.size)
    model = YoloxModule.from_pretrained(job.inputs / "weights.pth", config, job.device)
    {"evaluate": evaluate, "train": train, "export": export}[job.task](model, config, job)


if __name__ == "__main__":
    main()
