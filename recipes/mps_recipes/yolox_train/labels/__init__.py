"""Read labelled boxes in COCO's format or YOLO's."""

from pathlib import Path

from ..._shared.run import Run
from .coco import Split
from .table import LabelledImage, Labels
from .yolo import YoloSplit

__all__ = ["LabelledImage", "Labels", "Split", "YoloSplit", "find_split"]


def find_split(run: Run, data: Path, images: str, annotations: str) -> Split | YoloSplit:
    """Return the part of a dataset that a command's options name.

    Args:
        run: The run.
        data: A YAML file in YOLO's format, a folder that has one, or a folder in COCO's format.
        images: For COCO's format, the subfolder with the images.
        annotations: For COCO's format, the JSON file. If it exists, it wins over a YAML file.

    Raises:
        ValueError: If ``data`` is a file of another kind, or a folder with several YAML files and no ``data.yaml``.
    """
    if data.is_file():
        if data.suffix.lower() not in (".yaml", ".yml"):
            raise ValueError(f"--data must be a folder in COCO's format or YOLO's data.yaml, not {data}.")
        return YoloSplit(data, run)
    split = Split(data, images, annotations)
    yaml_files = [*data.glob("data.yaml")] or [*data.glob("[!.]*.yaml"), *data.glob("[!.]*.yml")]
    if split.annotation_file.exists() or not yaml_files:
        return split
    if len(yaml_files) > 1:
        raise ValueError(f"{data} has several YAML files. Give the dataset's as --data.")
    return YoloSplit(yaml_files[0], run)
