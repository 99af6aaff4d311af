"""Detect objects in images: preprocess them, run a YOLOX model and postprocess its predictions."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypedDict, Unpack, overload

import numpy as np
import torch
from torch import Tensor, nn
from yolox.data.datasets import COCO_CLASSES

from .._core.device import default_device

# Pickles of release 0.1.0 look for Detections in this module.
from ._detections import Detections
from ._export import export
from ._heads import is_head
from ._media import sources
from ._media.images import FilePath, ImageSource
from ._model import port
from ._pipeline import Pipeline, without_faults
from ._weights import build_model, input_size, load_weights


class Options(TypedDict, total=False):
    """The keyword arguments of every way to call a ``Detector``. Its ``__call__`` describes them."""

    confidence: float
    nms: float
    class_agnostic: bool
    classes: int | str | Iterable[int | str] | None
    batch_size: int


class Detector:
    """A YOLOX model with its preprocessing and postprocessing. Call it on images to get their ``Detections``.

    Args:
        model: A model's name (``"yolox_nano"``, ``"yolox_tiny"``, ``"yolox_s"``, ``"yolox_m"``, ``"yolox_l"`` or
            ``"yolox_x"``), or a weights file. For a file, the model is inferred from the shapes of its tensors.
        weights: A ``.pth`` or safetensors file for the named model. By default Megvii's weights are downloaded,
            once, to ``$YOLOX_HOME/weights``.
        class_names: One name for each class. The default is the names in the checkpoint, or else COCO's.
        size: The network's input, as one side or as a height and width, in multiples of 32 up to 8,192. The default is
            the size that the model was trained for.
        device: Where the model runs. The default is ``mps``, then ``cuda``, then ``cpu``.
        half: Whether to hold the weights and the features in float16, which halves the memory that a GPU reads.

    Attributes:
        model: The ported network, in eval mode.
        class_names: The name of each class.
        size: The height and width of the network's input.

    Raises:
        FileNotFoundError: If the weights file does not exist.
        OSError: If the download fails. The message names the URL.
        TypeError: If ``class_names`` is a single string.
        ValueError: If the name or size is not valid, or the weights are damaged or do not fit the model or the names.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = "yolox_s",
        *,
        weights: str | os.PathLike[str] | None = None,
        class_names: Sequence[str] | None = None,
        size: int | tuple[int, int] | None = None,
        device: str | torch.device | None = None,
        half: bool = False,
    ) -> None:
        if isinstance(class_names, str):
            raise TypeError("class_names must be a list of names, not one string.")
        size = None if size is None else input_size(size)
        state, config, saved_names = load_weights(model, weights)
        self.class_names: list[str] = list((saved_names or COCO_CLASSES) if class_names is None else class_names)
        if len(self.class_names) != config.num_classes:
            source = "COCO has" if class_names is None and not saved_names else "the names are for"
            raise ValueError(
                f"The weights have {config.num_classes} classes, but {source} {len(self.class_names)}. "
                "Give one name for each, with class_names (--class-name in a recipe)."
            )
        self.size: tuple[int, int] = size or config.test_size
        # Building a model draws initial weights, which must not disturb the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            network = build_model(config, state)
        if half:
            network.half()
        self.model: nn.Module = network.eval().to(default_device() if device is None else device)

    def __setstate__(self, state: dict[str, object]) -> None:
        """Port the model again after unpickling, because a ported model is pickled as stock YOLOX."""
        vars(self).update(state)
        if any(map(is_head, self.model.modules())):
            port(self.model)

    # A string is also an iterable of strings, and an array an iterable of arrays. The first overload wins for both.
    @overload
    def __call__(self, images: ImageSource, **options: Unpack[Options]) -> Detections: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, images: Iterable[ImageSource], **options: Unpack[Options]) -> list[Detections]: ...

    def __call__(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        confidence: float = 0.25,
        nms: float = 0.45,
        class_agnostic: bool = False,
        classes: int | str | Iterable[int | str] | None = None,
        batch_size: int = 16,
    ) -> Detections | list[Detections] | dict[Path, Detections]:
        """Find the objects in one image, or in several.

        It also takes what ``batch`` and ``folder`` take, and returns what they return. A type checker cannot tell a
        folder from a file, or a batch from an image, so typed code calls those two by name.

        Args:
            images: One image, or an iterable of them. An image is a path, a PIL image, an RGB array of uint8 or uint16
                with the shape ``(height, width, channels)``, or an RGB tensor of those types or of floats from 0 to 1
                with the shape ``(channels, height, width)``. A grey image needs no axis of channels. For a file of
                several pages, use ``stream``.
            confidence: The lowest score to report.
            nms: The IoU above which the weaker of two boxes is dropped.
            class_agnostic: Whether boxes of different classes suppress each other.
            classes: The names or indices of the classes to report. The default is all.
            batch_size: The number of images that go through the network at a time.

        Returns:
            One ``Detections`` for one image, and a list for several.

        Raises:
            FileNotFoundError: If a path does not exist.
            TypeError: If an image is of another type than those above.
            ValueError: If an image cannot be read, or an option is out of range.
        """
        options = Options(
            confidence=confidence, nms=nms, class_agnostic=class_agnostic, classes=classes, batch_size=batch_size
        )
        if isinstance(images, str | os.PathLike) and sources.names_many_files(images):
            return self.folder(images, **options)
        if sources.is_one_image(images):
            options["batch_size"] = min(batch_size, 1)
            (found,) = self._detect(sources.frame_of_each([images]), is_live=True, **options)
            return found
        return self.batch(images, **options)  # type: ignore[arg-type]

    def batch(
        self, images: Iterable[ImageSource] | np.ndarray | Tensor, **options: Unpack[Options]
    ) -> list[Detections]:
        """Find the objects in several images.

        Args:
            images: An iterable of images, an array of shape ``(images, height, width, channels)``, or a tensor of
                shape ``(images, channels, height, width)``.
            **options: As for a call of the detector.

        Returns:
            The detections of each image, in order. Those of an iterator's images do not keep the pixels.

        Raises:
            TypeError: If ``images`` is one image or path.
        """
        if sources.is_one_image(images):
            raise TypeError("batch takes several images. For one, call the detector itself, or put it in a list.")
        return list(self._detect(sources.frame_of_each(images), **options))

    def folder(self, path: FilePath, **options: Unpack[Options]) -> dict[Path, Detections]:
        """Find the objects in the images of a folder and its subfolders, or in those that match a glob.

        Args:
            path: A folder, or a pattern such as ``"photos/**/*.jpg"``.
            **options: As for a call of the detector.

        Returns:
            The detections of each image, by its path. What is no image or cannot be read is left out, with a warning.

        Raises:
            FileNotFoundError: If the folder does not exist, or nothing matches the pattern.
        """
        return {found.path: found for found in self._detect(sources.frame_of_each_file(path), **options) if found.path}

    def stream(self, source: ImageSource | Iterable[ImageSource], **options: Unpack[Options]) -> Iterator[Detections]:
        """Yield the detections of each image, page or frame as they are found, in bounded memory.

        Files are read ahead in threads. An iterator, which may be a camera's, is never asked for more than a batch.

        Args:
            source: A video, an image file with any number of pages, a folder or a glob of those, an image in memory,
                a batch, or an iterable of any of these, which may be endless. In a folder or a glob, what is no
                image or video or cannot be read is left out, with a warning.
            **options: As for a call of the detector.

        Returns:
            An iterator of ``Detections``, whose ``path`` and ``frame`` say where each belongs.

        Raises:
            FileNotFoundError: During iteration, if a path does not exist.
            ValueError: If an option is out of range or, during iteration, if a file cannot be read to its end.
                The results of its earlier pages or frames come first.
        """
        return self._detect(sources.all_frames(source), is_live=sources.is_live(source), **options)

    def export(self, path: FilePath) -> None:
        """Write the network as an ONNX file or a Core ML package, for one image of the detector's ``size``.

        Its input ``image`` is RGB from 0 to 255. For each anchor, its output ``boxes`` has the left, top, right and
        bottom in the input's pixels, and ``scores`` has each class's score. NMS is left to the caller. The metadata
        has ``class_names``, as a JSON list.

        Args:
            path: A name that ends in ``.onnx``, which needs the extra ``onnx``, or in ``.mlpackage``, which needs
                ``coreml``. An earlier export of that name is replaced once the new one is complete.

        Raises:
            ModuleNotFoundError: If the extra is missing.
            ValueError: If the name has another extension.
        """
        export(self.model, self.size, self.class_names, Path(path))

    def _labels_of(self, classes: int | str | Iterable[int | str]) -> list[int]:
        """Return the indices of classes that are given by name or by index."""
        labels = []
        for wanted in [classes] if isinstance(classes, int | np.integer | str) else classes:
            if not (matches := [label for label, name in enumerate(self.class_names) if wanted in (label, name)]):
                raise ValueError(
                    f"There is no class {wanted!r}. Give indices from 0 to {len(self.class_names) - 1}, or names "
                    f"from class_names, such as {self.class_names[0]!r}."
                )
            labels += matches
        return labels

    def _detect(
        self,
        frames: Iterable[sources.Frame],
        *,
        is_live: bool = False,
        confidence: float = 0.25,
        nms: float = 0.45,
        class_agnostic: bool = False,
        classes: int | str | Iterable[int | str] | None = None,
        batch_size: int = 16,
    ) -> Iterator[Detections]:
        """Check the options at once, and return an iterator of each frame's detections, marked with their origin."""
        for name, value in (("confidence", confidence), ("nms", nms)):
            if not 0 <= value <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {value}.")
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        labels = None if classes is None else self._labels_of(classes)
        pipeline = Pipeline(
            self.model, self.size, self.class_names, confidence, nms, batch_size, class_agnostic, labels
        )
        return without_faults(pipeline(frames, is_live=is_live))
