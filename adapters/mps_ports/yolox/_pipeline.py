"""Take frames through a model, so that reading, the network and the caller's own work all overlap.

Threads decode and resize the next batch, the device runs this one, and the caller gets the results of the one before.
"""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mps_ops.detection import detections
from mps_ops.runtime import commit, map_ahead

from .._core.fallback import PortWarning
from ._detections import Detections
from ._media.images import ImageSource, letterbox
from ._media.sources import Frame, ending_in_fault, frame_of_each

# A batch ends early once the pixels that its results keep pass this share of the budget for reading.
_MAX_KEPT_SHARE = 1 / 3
# A short last batch is filled up with repeats, if they are at most this share of the images before it.
_MAX_REPEATED_SHARE = 1 / 3


class Fault(NamedTuple):
    """A frame that could not be read, in the place of its result."""

    path: Path | None
    error: Exception
    may_skip: bool


class _Input(NamedTuple):
    """A frame at the network's size, with the attributes of its result and the share of the budget that those keep."""

    canvas: np.ndarray
    scales: tuple[float, float]
    attributes: dict[str, Any]
    kept_share: float


class _Batch(NamedTuple):
    """Inputs and faults in order, and the inputs' pixels, of uint8 and shape ``(inputs, 3, height, width)``."""

    entries: list[_Input | Fault]
    pixels: np.ndarray
    is_last: bool


def _only_classes(prediction: Tensor, is_wanted: Tensor) -> Tensor:
    """Give a negative objectness to each anchor whose best class is not wanted, so that it suppresses no other box."""
    scores = prediction[..., 5:].contiguous()
    best_is_wanted = (scores * is_wanted).amax(2, keepdim=True) >= scores.amax(2, keepdim=True)
    objectness = torch.where(best_is_wanted, prediction[..., 4:5].contiguous(), -1.0)
    return torch.cat([prediction[..., :4].contiguous(), objectness, scores], dim=2)


@dataclasses.dataclass
class Pipeline:
    """A model with its settings, which finds the objects in frames.

    Attributes:
        model: A ported YOLOX model in eval mode.
        size: The height and width of the network's input.
        class_names: One name for each of the model's classes.
        confidence: The lowest score to report.
        nms: The IoU above which the weaker of two boxes is dropped.
        batch_size: The most images that go through the network at a time.
        class_agnostic: Whether boxes of different classes suppress each other.
        labels: The indices of the classes to report, or None for all.
    """

    model: nn.Module
    size: tuple[int, int]
    class_names: Sequence[str]
    confidence: float
    nms: float
    batch_size: int
    class_agnostic: bool = False
    labels: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self._is_wanted = np.zeros(len(self.class_names), bool)
        self._is_wanted[slice(None) if self.labels is None else list(self.labels)] = True
        self._previous_length = self._started = 0

    def _read(self, frame: Frame) -> _Input | Fault:
        try:
            rgb = frame.read()
        except Exception as error:
            return Fault(frame.path, error, frame.may_skip and isinstance(error, OSError | ValueError))
        image, full_size = rgb if frame.keeps_pixels else frame.image, frame.full_size or rgb.shape[:2]
        attributes = {"image_size": full_size, "path": frame.path, "frame": frame.number, "image": image}
        canvas, scales = letterbox(rgb, self.size, frame.full_size)
        return _Input(canvas, scales, attributes, frame.share() if frame.keeps_pixels else 0)

    def _collect(self, remaining: Iterator[_Input | Fault]) -> _Batch:
        """Return the next batch, which has no entries at the end."""
        entries, canvases, kept_share, is_last = [], [], 0.0, True
        for entry in remaining:
            entries.append(entry)
            if isinstance(entry, _Input):
                canvases.append(entry.canvas)
                kept_share += entry.kept_share
            is_fatal = isinstance(entry, Fault) and not entry.may_skip
            if len(canvases) == self.batch_size or kept_share > _MAX_KEPT_SHARE or is_fatal:
                is_last = False
                break
        return _Batch(entries, np.stack(canvases) if canvases else np.empty(0), is_last)

    @torch.no_grad()
    def _start(self, batch: _Batch) -> Tensor | None:
        """Set the device to work on a batch, and return its prediction without waiting for it."""
        if not (length := len(pixels := batch.pixels)):
            return None
        parameter = next(self.model.parameters())
        is_cheap = 0 < self._previous_length - length <= _MAX_REPEATED_SHARE * self._started
        if batch.is_last and is_cheap and not parameter.is_cpu:
            # Tracing and tuning the network for another shape would take longer than these repeats do.
            pixels = np.resize(pixels, (self._previous_length, *pixels.shape[1:]))
        self._previous_length, self._started = len(pixels), self._started + length

        def upload(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(parameter.device).to(parameter.dtype)

        # An upload waits for the device, so none may come after the network.
        mask = None if self.labels is None else upload(self._is_wanted)
        prediction = self.model(upload(pixels))[:length]
        commit(parameter.device)
        return prediction if mask is None else _only_classes(prediction, mask)

    def _wait_for(self, prediction: Tensor | None) -> list[np.ndarray]:
        """Return each image's rows, as ``postprocess`` has them."""
        if prediction is None:
            return []
        rows, counts = detections(prediction, len(self.class_names), self.confidence, self.nms, self.class_agnostic)
        return np.split(rows.cpu().numpy(), np.cumsum(counts)[:-1])

    def _result(self, entry: _Input, rows: np.ndarray) -> Detections:
        # If a wanted class ties with another, the box may get the other's label.
        rows = rows[self._is_wanted[rows[:, 6].astype(np.int64)]]
        boxes, labels = rows[:, :4] / np.array(2 * entry.scales, np.float32), rows[:, 6].astype(np.int64)
        names = [self.class_names[label] for label in labels.tolist()]
        return Detections(boxes, rows[:, 4] * rows[:, 5], labels, names, **entry.attributes)

    def _results(self, entries: list[_Input | Fault], rows: list[np.ndarray]) -> Iterator[Detections | Fault]:
        """Yield a batch's results. It empties the lists, so that a frame's pixels live only as long as its result."""
        while entries:
            first = entries.pop(0)
            yield first if isinstance(first, Fault) else self._result(first, rows.pop(0))

    def _run(self, remaining: Iterator[_Input | Fault]) -> Generator[Detections | Fault, None, bool]:
        """Yield the results, and return whether there were any."""
        running: list[_Input | Fault] = []
        prediction, has_results = None, False
        while (batch := self._collect(remaining)).entries or running:
            finished, rows, has_results = running, self._wait_for(prediction), True
            del prediction
            running, prediction = batch.entries, self._start(batch)
            yield from self._results(finished, rows)
            # A large photo must be gone before the next is decoded, and nothing is read after a fatal fault.
            if running and _must_finish_first(running[-1]):
                yield from self._results(running, self._wait_for(prediction))
                prediction = None
        return has_results

    def _run_in_threads(self, frames: Iterable[Frame]) -> Generator[Detections | Fault, None, bool]:
        with contextlib.closing(map_ahead(self._read, frames, self.batch_size, share=Frame.share)) as inputs:
            return (yield from self._run(inputs))

    def __call__(self, frames: Iterable[Frame], *, is_live: bool = False) -> Generator[Detections | Fault, None, None]:
        """Yield each frame's detections, or its fault, in order.

        Args:
            frames: They are drawn in the caller's thread.
            is_live: Whether to draw no frame until the results of all earlier batches have been taken.
        """
        # A notebook keeps the traceback of an interrupt, which would keep a video's thread and file.
        with contextlib.closing(ending_in_fault(frames)) as remaining:
            if not is_live:
                yield from self._run_in_threads(remaining)
            elif self.batch_size == 1:
                # One frame at a time leaves nothing for a thread to overlap.
                while (yield from self._run(map(self._read, itertools.islice(remaining, 1)))):
                    pass
            else:
                while (yield from self._run_in_threads(itertools.islice(remaining, self.batch_size))):
                    pass


def _must_finish_first(last: _Input | Fault) -> bool:
    return not last.may_skip if isinstance(last, Fault) else last.kept_share > _MAX_KEPT_SHARE


def without_faults(results: Generator[Detections | Fault, None, None]) -> Iterator[Detections]:
    """Yield the detections among a pipeline's results. A fault is raised or, if it may be skipped, gives a warning."""
    with contextlib.closing(results):
        for result in results:
            if isinstance(result, Detections):
                yield result
            elif result.may_skip:
                warnings.warn(f"{result.error} The other files are still read.", PortWarning, stacklevel=2)
            else:
                raise result.error
            del result


def detect(
    model: nn.Module,
    images: Iterable[ImageSource | Frame],
    size: tuple[int, int],
    class_names: Sequence[str],
    **settings: Any,
) -> Iterator[Detections]:
    """Yield the detections of each image, path or frame. The other arguments are those of ``Pipeline``."""
    return without_faults(Pipeline(model, size, class_names, **settings)(frame_of_each(images)))
