"""The results of a ``Detector``."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, SupportsIndex, TypedDict, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ._media.drawing import annotated
from ._media.images import ImageSource, read_rgb

if TYPE_CHECKING:
    import supervision

Selection = slice | Sequence[int] | NDArray[np.integer] | NDArray[np.bool_]


class Detection(NamedTuple):
    """One object.

    Attributes:
        box: Left, top, right and bottom, in pixels.
        score: The objectness times the class score, from 0 to 1.
        label: The index of its class.
        name: The name of its class.
    """

    box: tuple[float, float, float, float]
    score: float
    label: int
    name: str


class Record(TypedDict):
    """One object as plain values, with the file and frame that it is in."""

    path: str | None
    frame: int | None
    name: str
    label: int
    score: float
    left: float
    top: float
    right: float
    bottom: float


@dataclasses.dataclass(frozen=True, eq=False)
class Detections:
    """The objects found in one image, from the highest score to the lowest. ``len()`` gives their number, ``n``.

    Iterating, or indexing with a number, gives a ``Detection``. Indexing with a slice, a list of numbers or a mask, as
    in ``found[found.scores > 0.5]``, gives ``Detections``.

    Attributes:
        boxes: Shape ``(n, 4)``. Left, top, right and bottom, in the pixels of the upright image. As in upstream,
            a box can reach past the image's edge.
        scores: Shape ``(n,)``. The objectness times the class score, from 0 to 1.
        labels: Shape ``(n,)``. The index of each object's class.
        names: The name of each object's class.
        image_size: The height and width of the upright image.
        path: The image's file, if it came from one.
        frame: The number of the page or video frame, from 0, if a stream's file has several.
        image: The image, if it came from memory or is such a frame. A pickle leaves it out.
    """

    boxes: NDArray[np.floating]
    scores: NDArray[np.floating]
    labels: NDArray[np.int64]
    names: list[str]
    # Pickles of release 0.1.0 lack these, and get the defaults from the class.
    image_size: tuple[int, int] | None = None
    path: Path | None = None
    frame: int | None = None
    image: ImageSource | None = dataclasses.field(default=None, repr=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"image": None}

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Detection]:
        boxes = map(tuple, self.boxes.tolist())
        return map(Detection, boxes, self.scores.tolist(), self.labels.tolist(), self.names)

    @overload
    def __getitem__(self, index: Selection) -> "Detections": ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, index: SupportsIndex) -> Detection: ...

    def __getitem__(self, index: SupportsIndex | Selection) -> "Detection | Detections":
        if isinstance(index, int | np.integer):
            box = tuple(self.boxes[index].tolist())
            return Detection(box, float(self.scores[index]), int(self.labels[index]), self.names[index])
        rows = np.arange(len(self))[index]
        # A tensor of one number is an index too.
        if rows.ndim == 0:
            return self[int(rows)]
        names = [self.names[row] for row in rows]
        return dataclasses.replace(
            self, boxes=self.boxes[rows], scores=self.scores[rows], labels=self.labels[rows], names=names
        )

    def _pixels(self, image: ImageSource | None) -> np.ndarray:
        """Return the RGB pixels of the given image, or else of the one that these objects were found in."""
        if image is None:
            image = self.path if self.image is None and self.frame is None else self.image
        if image is None:
            raise ValueError("These detections do not hold their image. Give it as the argument.")
        rgb = read_rgb(image)
        if self.image_size not in (None, rgb.shape[:2]):
            raise ValueError(f"The image's height and width are {rgb.shape[:2]}, but were {self.image_size}.")
        return rgb

    def draw(self, image: ImageSource | None = None) -> Image.Image:
        """Draw each object's box, class and score on a copy of the image.

        Args:
            image: What to draw on. The default is the image that the objects were found in.

        Returns:
            The drawing, which has ``save`` and ``show``.

        Raises:
            ValueError: If no image is given or held, or it has another size than the one that was searched.
        """
        return annotated(self._pixels(image), list(self))

    def crops(self, image: ImageSource | None = None) -> list[Image.Image]:
        """Cut each object out of the image.

        Args:
            image: What to cut from. The default is the image that the objects were found in.

        Returns:
            An RGB image for each object, in order. Its box is rounded outwards and clipped to the image, and keeps at
            least one pixel.

        Raises:
            ValueError: If no image is given or held, or it has another size than the one that was searched.
        """
        whole = Image.fromarray(self._pixels(image))
        crops = []
        for left, top, right, bottom in np.nan_to_num(self.boxes).clip(0, [*whole.size, *whole.size]).tolist():
            left, top = min(math.floor(left), whole.width - 1), min(math.floor(top), whole.height - 1)
            crops.append(whole.crop((left, top, max(math.ceil(right), left + 1), max(math.ceil(bottom), top + 1))))
        return crops

    def to_records(self) -> list[Record]:
        """Return a flat dict for each object, ready for ``json.dumps`` or ``pandas.DataFrame``.

        Its keys are ``path``, ``frame``, ``name``, ``label``, ``score``, ``left``, ``top``, ``right`` and ``bottom``.
        """
        path = None if self.path is None else str(self.path)
        return [
            Record(
                path=path,
                frame=self.frame,
                name=name,
                label=label,
                score=score,
                left=left,
                top=top,
                right=right,
                bottom=bottom,
            )
            for (left, top, right, bottom), score, label, name in self
        ]

    def to_supervision(self) -> "supervision.Detections":
        """Return the objects for the trackers and annotators of supervision, with the names as ``"class_name"``.

        Raises:
            ModuleNotFoundError: If supervision is not installed.
        """
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "This needs supervision. Run: pip install supervision", name=error.name
            ) from error
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            data={"class_name": np.array(self.names, dtype=str)},
        )
