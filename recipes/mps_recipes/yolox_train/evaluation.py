"""COCO's average precision."""

import contextlib
import io

from pycocotools.cocoeval import COCOeval
from torch import nn
from yolox.config import YoloxConfig

from mps_ports.yolox._detector import detect
from mps_ports.yolox._images import read_rgb

from .data import Images


def average_precision(model: nn.Module, images: Images, config: YoloxConfig, batch_size: int) -> dict[str, float]:
    """``ap`` over IoUs from 0.5 to 0.95, and ``ap50``, at the configuration's thresholds."""
    pixels, limits = map(read_rgb, images.paths), {"confidence": config.test_conf, "nms": config.nmsthre}
    found = detect(model, pixels, config.test_size, images.class_names, batch_size=batch_size, **limits)
    results = [
        {"image_id": image, "category_id": images.class_ids[label], "bbox": [x, y, x2 - x, y2 - y], "score": score}
        for image, each in zip(images.ids, found, strict=True)
        for (x, y, x2, y2), score, label in zip(each.boxes.tolist(), each.scores.tolist(), each.labels, strict=True)
    ]
    if not results:
        return {"ap": 0.0, "ap50": 0.0}
    images.coco.dataset.setdefault("info", {})
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(images.coco, images.coco.loadRes(results), "bbox")
        # pycocotools takes a match with annotation 0 for no match.
        for number, annotation in enumerate(images.coco.dataset["annotations"], 1):
            annotation["id"] = number
        images.coco.createIndex()
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"ap": float(evaluation.stats[0]), "ap50": float(evaluation.stats[1])}
