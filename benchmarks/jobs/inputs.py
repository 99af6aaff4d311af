"""Write the jobs' input files. Each function takes the folder, and those of a job's numbers that it needs."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

# Writing a file takes as long as reading it, so further files repeat this many.
_DIFFERENT_PHOTOS = 24
_BOXES_IN_A_PHOTO = 7


def _scene(generator: np.random.Generator, width: int, height: int, photos: list[str]) -> np.ndarray:
    """Return BGR pixels: a part of one of the photos, or else blots. Grain gives a JPEG file a photo's size."""
    import cv2

    if photos:
        whole: Any = cv2.imread(generator.choice(photos))
        top, left = generator.integers(0.15 * np.array(whole.shape[:2]))
        source = whole[top:, left:]
    else:
        source = generator.integers(256, size=(height // 24, width // 24, 3), dtype=np.uint8)
    grain = generator.integers(12, size=(height, width, 1), dtype=np.uint8).repeat(3, 2)
    return cv2.add(cv2.resize(source, (width, height), interpolation=cv2.INTER_CUBIC), grain)


def nano(folder: Path, weights: str | None, photos: list[str], width: int = 640, height: int = 480, **_: Any) -> None:
    """Write YOLOX-Nano's ``weights.pth``: the given weights, or random ones that find some boxes."""
    from mps_ports.yolox import letterbox, load_weights, named_config

    model = named_config("yolox_nano").get_model()
    if weights:
        model.load_state_dict(load_weights(weights).state, strict=False)
    else:
        generator = np.random.default_rng(0)
        scenes = [_scene(generator, width, height, photos)[..., ::-1].copy() for _ in range(2)]
        images = torch.from_numpy(np.stack([letterbox(scene, (416, 416))[0] for scene in scenes])).float()
        # With BatchNorm's initial statistics, the signal would die out.
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model.head.training = False
        with torch.no_grad():
            objectness = model.head(model.backbone(images))[..., 4]
            for scores, classes in zip(model.head.obj_preds, model.head.cls_preds, strict=True):
                scores.bias -= objectness.logit().quantile(0.998) + 1
                classes.bias.fill_(2)
    torch.save({"model": model.state_dict()}, folder / "weights.pth")


def labelled_photos(folder: Path, files: int, width: int, height: int, photos: list[str], **rest: Any) -> None:
    """Write JPEG files with random boxes in COCO's format, of which ``few.json`` lists only 16, and the weights."""
    import cv2
    from yolox.data.datasets import COCO_CLASSES

    generator = np.random.default_rng(27)
    scenes = (_scene(generator, width, height, photos) for _ in range(min(files, _DIFFERENT_PHOTOS)))
    contents = [cv2.imencode(".jpg", scene, [cv2.IMWRITE_JPEG_QUALITY, 93])[1].tobytes() for scene in scenes]
    for name in ("photos", "annotations"):
        (folder / name).mkdir()
    images, boxes = [], list[dict[str, Any]]()
    for number in range(1, files + 1):
        (folder / f"photos/{number:06}.jpg").write_bytes(contents[number % len(contents)])
        images.append({"id": number, "file_name": f"{number:06}.jpg", "width": width, "height": height})
        for box in (generator.uniform(0.1, 0.5, (_BOXES_IN_A_PHOTO, 4)) * (2 * [width, height])).tolist():
            row = {"id": len(boxes) + 1, "image_id": number, "category_id": int(generator.integers(80)) + 1}
            boxes.append(row | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    categories = [{"id": number, "name": name} for number, name in enumerate(COCO_CLASSES, 1)]
    for name, count in (("all", files), ("few", 16)):
        content = {"images": images[:count], "annotations": boxes[: count * _BOXES_IN_A_PHOTO]}
        (folder / f"annotations/{name}.json").write_text(json.dumps(content | {"info": {}, "categories": categories}))
    nano(folder, photos=photos, width=width, height=height, **rest)


def video(folder: Path, frames: int, width: int, height: int, photos: list[str], **rest: Any) -> None:
    """Write ``video.mp4``, which pans over a new scene every two seconds, and the weights."""
    import cv2

    generator = np.random.default_rng(27)
    writer = cv2.VideoWriter(str(folder / "video.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (width, height))
    for first in range(0, frames, 60):
        scene = _scene(generator, width + 120, height + 60, photos)
        for step in range(min(60, frames - first)):
            writer.write(np.ascontiguousarray(scene[step : step + height, 2 * step : 2 * step + width]))
    writer.release()
    nano(folder, photos=photos, width=width, height=height, **rest)


def stacks(folder: Path, files: int, shape: list[int], **_: Any) -> None:
    """Write TIFF files of 16 bits, with photon noise on smooth blots."""
    import tifffile

    (folder / "stacks").mkdir()
    for number in range(files):
        blots = torch.rand(1, 1, *(length // 8 + 1 for length in shape)) ** 3
        light = torch.nn.functional.interpolate(blots, shape, mode="bilinear" if len(shape) == 2 else "trilinear")
        counts = torch.poisson(20 + 200 * light)[0, 0].numpy().astype(np.uint16)
        tifffile.imwrite(folder / f"stacks/{number}.tif", counts, imagej=True, metadata={"axes": "ZYX"[-len(shape) :]})


def cells(folder: Path, cells: int, genes: int, **_: Any) -> None:
    """Write ``cells.h5ad``, with labels and batches."""
    import _tissue

    adata = _tissue.reference(cells, genes)
    adata.var_names = [f"ENSG{number:011}" for number in range(genes)]
    adata.write_h5ad(folder / "cells.h5ad")


def slide(folder: Path, spots: int, genes: int, **rest: Any) -> None:
    """Write ``slide.h5ad``, its ``signatures.csv``, and cells of the same types."""
    import _tissue

    adata, signatures = _tissue.slide(spots, genes, 8000)
    adata.obsm["spatial"] = np.column_stack(np.divmod(np.arange(spots), 64))
    adata.var_names = signatures.index = [f"ENSG{number:011}" for number in range(genes)]
    adata.write_h5ad(folder / "slide.h5ad")
    signatures.to_csv(folder / "signatures.csv")
    cells(folder, genes=genes, **rest)


def scan(folder: Path, points: int, **_: Any) -> None:
    """Write ``scan.npy``, a hilly terrain whose points are in random order."""
    x, y, noise = np.random.default_rng(27).random((3, points), np.float32)
    np.save(folder / "scan.npy", 100 * np.column_stack([x, y, 0.05 * np.sin(9 * x) * np.cos(7 * y) + 0.002 * noise]))


def shapes(folder: Path, files: int, points: int, **_: Any) -> None:
    """Write clouds with normals and parts: by class in ``classes``, and in ShapeNet's layout in ``parts``."""
    from mps_recipes.pointnet import shapes

    generator, listed = np.random.default_rng(27), dict[str, list[str]](train=[], val=[], test=[])
    for number in range(files):
        kind, split = shapes.CLASSES[number % 4], "test" if number // 4 % 5 == 1 else "train"
        cloud = shapes.generate(kind, points, generator)
        table = np.column_stack([cloud.pos, cloud.x, cloud.y])
        for name, columns in ((f"classes/{kind}/{split}", table[:, :3]), ("parts/shapes", table)):
            (folder / name).mkdir(parents=True, exist_ok=True)
            np.savetxt(folder / name / f"{number}.txt", columns, "%.5f")
        listed[split].append(f"shapes/{number}")
    (folder / "parts/train_test_split").mkdir()
    for split, names in listed.items():
        (folder / f"parts/train_test_split/shuffled_{split}_file_list.json").write_text(json.dumps(names))
