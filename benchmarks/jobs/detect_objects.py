"""Find the objects in JPEG files or a video with YOLOX-Nano, and write their boxes. The demo also draws them."""

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import torch

from . import note, settings

BATCH_SIZE, CONFIDENCE, NMS = 16, 0.25, 0.45
GREEN = (0, 255, 0)
# The time for each image leaves out these first ones, which pay for compiling and tuning.
FIRST_IMAGES = 4 * BATCH_SIZE


def frames(source: Path) -> Iterator[Any]:
    if source.is_dir():
        yield from (cv2.imread(str(path)) for path in sorted(source.iterdir()))
    else:
        capture = cv2.VideoCapture(str(source))
        while (frame := capture.read()[1]) is not None:
            yield frame


def with_upstream(weights: Path, source: Path, device: str, draws: bool) -> Iterator[list[list[float]]]:
    """The steps of upstream's demo, but in batches, as the port has them."""
    from yolox.config import YoloxNano
    from yolox.data import ValTransform
    from yolox.data.datasets import COCO_CLASSES
    from yolox.models import YoloxModule
    from yolox.utils import postprocess

    config, transform, images, numbers = YoloxNano(), ValTransform(), frames(source), itertools.count()
    model = YoloxModule.from_pretrained(weights, config, device)
    while batch := list(itertools.islice(images, BATCH_SIZE)):
        inputs = torch.stack([torch.from_numpy(transform(image, None, config.test_size)[0]) for image in batch])
        with torch.no_grad():
            outputs = postprocess(model(inputs.to(device)), config.num_classes, CONFIDENCE, NMS, class_agnostic=draws)
        for image, output in zip(batch, outputs, strict=True):
            rows = torch.empty(0, 7) if output is None else output.cpu()
            boxes = rows[:, :4] * max(image.shape) / config.test_size[0]
            if draws:
                for (left, top, right, bottom), row in zip(boxes.int().tolist(), rows.tolist(), strict=True):
                    cv2.rectangle(image, (left, top), (right, bottom), GREEN, 2)
                    caption = f"{COCO_CLASSES[int(row[6])]} {row[4] * row[5]:.0%}"
                    cv2.putText(image, caption, (left, top), cv2.FONT_HERSHEY_SIMPLEX, 0.4, GREEN)
                cv2.imwrite(f"{next(numbers)}.jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 90])
            yield boxes.tolist()


def with_port(weights: Path, source: Path, device: str) -> Iterator[list[list[float]]]:
    from mps_ports.yolox import Detector

    for found in Detector(weights, device=device).stream(source, confidence=CONFIDENCE, nms=NMS):
        yield found.boxes.tolist()


def main() -> None:
    job, boxes, times = settings(), [], []
    arguments, draws = (job.inputs / "weights.pth", job.inputs / job.source, job.device), bool(job.command)
    for found in with_port(*arguments) if job.way == "port" else with_upstream(*arguments, draws):
        boxes.append(found)
        times.append(time.perf_counter())
    Path("boxes.json").write_text(json.dumps(boxes))
    note("boxes", sum(map(len, boxes)))
    if len(times) >= 4 * FIRST_IMAGES:
        note("each further image", 1e3 * (times[-1] - times[FIRST_IMAGES - 1]) / (len(times) - FIRST_IMAGES), "ms")


if __name__ == "__main__":
    main()
