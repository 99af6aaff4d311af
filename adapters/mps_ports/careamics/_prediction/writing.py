"""Write each result of ``predict_to_disk`` in the form of the TIFF file that it came from."""

import collections
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
from careamics.lightning.callbacks.prediction.file_path_utils import create_write_file_path

from ..._core.files import staged
from ..._core.images.stacks import open_stack

EXTENSION = ".tiff"
# A result of more bytes is written before the next is begun, so that only one is in memory.
_MAX_BYTES_BEHIND = 2**27


class TiffWriter:
    """A ``write_func`` for CAREamics, which keeps the format, the axes and the metadata of the input.

    A thread writes each result while the next is predicted. Use it in a ``with`` block, whose end waits for the last.

    Args:
        sources: The input files.
        folder: The folder of the results.
        output_axes: The axes of the results, if the user named others than the input's.
        keeps_channels: Whether the network gets all channels, in their order.
        keeps_scale: Whether the results are on the scale of their inputs' stored values.
    """

    def __init__(
        self, sources: list[Path], folder: Path, output_axes: str | None, *, keeps_channels: bool, keeps_scale: bool
    ) -> None:
        self._keeps_scale = keeps_scale
        self._folder, self._output_axes, self._keeps_channels = folder, output_axes, keeps_channels
        self._base = Path(os.path.commonpath([source.absolute().parent for source in sources] or [folder]))
        self._sources_by_name = collections.defaultdict(list)
        for source in sources:
            self._sources_by_name[create_write_file_path(folder, source, EXTENSION).name].append(source)

    def __enter__(self) -> Self:
        self._thread = ThreadPoolExecutor(1, "mps-ports")
        self._writing: Future[None] | None = None
        return self

    def __exit__(self, *_: object) -> None:
        # The CAREamist keeps its last writer, and could not be pickled with a thread.
        with vars(self).pop("_thread"):
            self._wait()

    def _wait(self) -> None:
        """Wait for the result that is being written, and raise its error."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _source_of(self, result: Path) -> Path:
        """Later releases of upstream keep the subfolders below the folder that all inputs share."""
        alike, parent = self._sources_by_name[result.name], self._base / result.parent.relative_to(self._folder)
        return next((source for source in alike if source.absolute().parent == parent), alike[0])

    def __call__(self, file_path: Path, img: np.ndarray) -> None:
        """Write one result, but never over a file. The arguments have upstream's names."""
        self._wait()
        if file_path.exists():
            raise FileExistsError(f"There is a result at {file_path} already. Choose another prediction_dir.")
        self._writing = self._thread.submit(self._write, file_path, img)
        if img.nbytes > _MAX_BYTES_BEHIND:
            self._wait()

    def _write(self, file_path: Path, img: np.ndarray) -> None:
        source = self._source_of(file_path)
        with open_stack(source, source) as image:
            voxels, form, axes = image.calibrated(img) if self._keeps_scale else img, image.form, image.axes
            if voxels.shape != image.shape or self._output_axes or not self._keeps_channels:
                form = form.for_other_channels()
                axes = self._output_axes or axes.replace("S", "C")
                axes = axes if len(axes) == voxels.ndim else axes.replace("C", "")
        if len(axes) != voxels.ndim:
            axes = "Q" * voxels.ndim
        if form.kind == "imagej":
            # ImageJ takes planes without a name for slices.
            axes = axes.replace("I", "Z")
        # The array must come back from the file as upstream's would, even if the input's format cannot hold it so.
        if not form.keeps_order(axes):
            form = form.as_plain()
        with staged(file_path.parent, file_path.name) as scratch:
            form.write(scratch / file_path.name, voxels, axes)
