"""Evaluate a model by COCO's average precision (AP)."""

import collections
import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from yolox.config import YoloxConfig

from mps_ports.yolox import Detections, detect

from .images import Images

# COCO scores this many detections of a class in an image.
_USUAL_MAX_DETECTIONS = 100


class Scores(NamedTuple):
    """The AP of each class, from 0 to 1. It is NaN for a class that has no box to find.

    Attributes:
        ap: Shape ``(classes,)``. The mean over IoU thresholds from 0.5 to 0.95.
        ap50: Shape ``(classes,)``. At an IoU of 0.5.
    """

    ap: np.ndarray
    ap50: np.ndarray

    def means(self) -> dict[str, float]:
        """Return ``"ap"`` and ``"ap50"`` as means over the classes that have boxes."""
        return {"ap": float(np.nanmean(self.ap)), "ap50": float(np.nanmean(self.ap50))}


def _as_coco(rows: Iterable[dict[str, Any]], images: Images) -> COCO:
    """Return labelled or detected boxes in pycocotools' form. It counts a match with a box of id 0 as no match."""
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(images))],
        "categories": [{"id": label} for label in range(len(images.class_names))],
        "annotations": [row | {"id": number, "area": 1} for number, row in enumerate(rows, 1)],
    }
    coco.createIndex()
    return coco


def score(all_detections: Iterable[Detections], images: Images, pairs: dict[int, int] | None = None) -> Scores:
    """Score detections with pycocotools.

    Args:
        all_detections: The detections of each image, in order.
        images: The labelled images.
        pairs: The model's index for each of the dataset's classes that it knows. None means that the indices agree.
    """
    truth = [
        {"image_id": index, "category_id": int(label), "bbox": box, "iscrowd": int(is_crowd)}
        for index, rows in enumerate(images.rows)
        for *box, label, is_crowd in rows.tolist()
    ]
    present = sorted({row["category_id"] for row in truth if not row["iscrowd"]})
    pairs = {label: label for label in present} if pairs is None else pairs
    labels_of = collections.defaultdict(list)
    for label in pairs.keys() & present:
        labels_of[pairs[label]].append(label)
    # COCO's limit would cap the AP of crowded images, such as those of cells.
    limit = _USUAL_MAX_DETECTIONS if images.most_boxes <= _USUAL_MAX_DETECTIONS else 2 * images.most_boxes

    def results() -> Iterator[dict[str, Any]]:
        for index, found in enumerate(all_detections):
            counts: collections.Counter[int] = collections.Counter()
            for (left, top, right, bottom), confidence, model_label, _ in found:
                counts[model_label] += 1
                for label in labels_of[model_label] if counts[model_label] <= limit else ():
                    box = [left, top, right - left, bottom - top]
                    yield {"image_id": index, "category_id": label, "bbox": box, "score": confidence}

    detected = list(results())
    # pycocotools prints its own progress.
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_as_coco(truth, images), _as_coco(detected, images), "bbox")
        # Only the range of all areas is scored, so a box's area plays no part.
        settings = evaluation.params
        settings.catIds, settings.maxDets, settings.areaRng = present, [limit], settings.areaRng[:1]
        evaluation.evaluate()
        evaluation.accumulate()
    # The axes are IoU thresholds, recalls, classes, ranges of area, and limits.
    by_threshold = evaluation.eval["precision"][..., 0, 0].mean(axis=1)
    ap, ap50 = np.full((2, len(images.class_names)), np.nan)
    ap[present], ap50[present] = by_threshold.mean(axis=0), by_threshold[0]
    return Scores(ap, ap50)


def average_precision(model: nn.Module, images: Images, config: YoloxConfig, batch_size: int) -> dict[str, float]:
    """Run a model that has a dataset's classes over it, and score its detections.

    Args:
        model: A ported model in eval mode.
        images: The validation images.
        config: Upstream's configuration, with the thresholds for evaluation.
        batch_size: The number of images that go through the network at a time.

    Returns:
        ``"ap"``, the mean over IoU thresholds from 0.5 to 0.95, and ``"ap50"``, at an IoU of 0.5. Both are from 0 to 1.
    """
    all_detections = detect(
        model,
        images.frames(),
        images.size,
        images.class_names,
        confidence=config.test_conf,
        nms=config.nmsthre,
        batch_size=batch_size,
    )
    return score(all_detections, images).means()
