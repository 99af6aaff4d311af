"""Feed upstream's prediction loop with our tiles. Its callbacks and writers then work as ever."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from careamics.dataset.patching import TiledPatching
from careamics.lightning.data import CareamicsDataModule
from careamics.lightning.prediction import decollate_image_region_data
from careamics.utils.reshape_array import restore_array
from torch.utils.data import BatchSampler, SequentialSampler

from . import _memory
from ._loading import Loader
from ._tiles import Box, Geometry, lengths, relative

_LOG = logging.getLogger("mps_ports")
# Named tiles that cover the image more times than this get a warning.
_WASTEFUL = 8


def _starts(box: Box) -> tuple[int, ...]:
    return tuple(side.start for side in box)


class _Tiles(TiledPatching):
    def __init__(self, geometry: Geometry, shapes: Sequence[Sequence[int]], sizes: Sequence[Sequence[int]]) -> None:
        self.data_shapes = shapes
        self.tile_specs: list[dict[str, Any]] = []
        for index, (shape, size) in enumerate(zip(shapes, sizes, strict=True)):
            tiles = geometry.tiles(shape[2:], size)
            self.tile_specs += [
                {
                    "data_idx": index,
                    "sample_idx": sample,
                    "coords": _starts(tile.window),
                    "patch_size": lengths(tile.window),
                    "crop_coords": _starts(relative(tile.core, tile.window)),
                    "crop_size": lengths(tile.core),
                    "stitch_coords": _starts(tile.core),
                    "total_tiles": len(tiles) * shape[0],
                }
                for sample, tile in itertools.product(range(shape[0]), tiles)
            ]


class _Batches(BatchSampler):
    """A batch holds tiles of one kind, and no more than fit. ``fitting`` gives that number and the kind."""

    def __init__(
        self, sampler: Any, batch_size: int, drop_last: bool, fitting: Callable[[int], tuple[int, Any]]
    ) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self._batches = []
        for (most, _), run in itertools.groupby(sampler, fitting):
            indices, count = list(run), min(batch_size, most)
            self._batches += [indices[start : start + count] for start in range(0, len(indices), count)]

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


class PlannedDataModule(CareamicsDataModule):
    """Its tiles have ``tile_size`` or, if that is None, the size that suits each image and the device."""

    tile_size: Sequence[int] | None = None
    images: dict[int, Any] | None = None
    _pasted = 0

    def setup(self, stage: str) -> None:
        super().setup(stage)
        unet = self.trainer.lightning_module.model
        self._geometry, self._voxels = Geometry.of(unet), _memory.most_voxels(unet, self.trainer.strategy.root_device)
        # Before 0.3, the dataset itself holds these.
        holder: Any = getattr(self.predict_dataset, "patch_constructor", self.predict_dataset)
        shapes = holder.input_extractor.shapes
        sizes = {
            shape: self._named_size(shape) if self.tile_size else _memory.tile_size(unet, shape, self._voxels)
            for shape in {tuple(shape[2:]) for shape in shapes}
        }
        self.tiles = _Tiles(self._geometry, shapes, [sizes[tuple(shape[2:])] for shape in shapes])
        holder.patching_strategy = self.tiles
        _LOG.info("Predicting %d tiles. Their size, by the image's shape: %s.", self.tiles.n_patches, sizes)

    def _named_size(self, shape: Sequence[int]) -> Sequence[int]:
        size, overlap = self.tile_size or (), self._geometry.overlap
        if any(side <= overlap and side < length for side, length in zip(size, shape, strict=True)):
            _LOG.warning(
                "Tiles of %s may leave faint seams in an image of %s: this network needs an overlap of %d, "
                "and shorter sides overlap by half. Leave tile_size out to get exact tiles.",
                *(tuple(size), shape, overlap),
            )
        windows = (math.prod(lengths(tile.window)) for tile in self._geometry.tiles(shape, size))
        if (coverage := sum(windows) / math.prod(shape)) > _WASTEFUL:
            _LOG.warning(
                "Tiles of %s cover an image of %s %.0f times, because this network needs an overlap of %d. "
                "Leave tile_size out, or name larger tiles, to predict faster.",
                *(tuple(size), shape, coverage, overlap),
            )
        return size

    def _fitting(self, index: int) -> tuple[int, tuple[Any, ...]]:
        spec = self.tiles.tile_specs[index]
        count = self._voxels // self._geometry.voxels(spec["patch_size"])
        return max(1, count), (spec["patch_size"], spec["crop_coords"], spec["crop_size"])

    def predict_dataloader(self) -> Loader:
        batches = _Batches(SequentialSampler(self.predict_dataset), self.batch_size, False, self._fitting)
        ours = {"shuffle", "drop_last", "sampler", "batch_sampler"}
        options = {name: value for name, value in self.config.pred_dataloader_params.items() if name not in ours}
        return Loader(self.predict_dataset, batch_sampler=batches, **options)

    def finish(self, batch: Any) -> Any:
        """Mark a prediction as holding the cores alone and, if ``images`` is a dictionary, paste them there."""
        origins = [torch.zeros_like(starts) for starts in batch.region_spec["crop_coords"]]
        batch = batch._replace(region_spec=batch.region_spec | {"crop_coords": origins})
        if self.images is not None:
            for region in decollate_image_region_data(batch):
                spec, (samples, _, *shape) = region.region_spec, region.data_shape
                if spec["data_idx"] not in self.images:
                    canvas = np.empty((samples, len(region.data), *shape), np.float32)
                    self.images[spec["data_idx"]] = region._replace(data=canvas)
                place = (slice(a, a + n) for a, n in zip(spec["stitch_coords"], spec["crop_size"], strict=True))
                self.images[spec["data_idx"]].data[spec["sample_idx"], :, *place] = region.data
                self._pasted += 1
        return batch

    def take_results(self) -> tuple[list[np.ndarray], list[str]]:
        """The images with the input's order of axes, and their sources."""
        regions, self.images = list((self.images or {}).values()), None
        if self._pasted != self.tiles.n_patches:
            raise RuntimeError(
                f"The prediction stopped after {self._pasted} of {self.tiles.n_patches} tiles. It was interrupted, "
                "or the trainer has limit_predict_batches or fast_dev_run."
            )
        arrays = [
            restore_array(
                r.data, r.axes, r.original_data_shape, *([r.target_axes] if "target_axes" in r._fields else [])
            )
            for r in regions
        ]
        sources = [region.source for region in regions]
        return arrays, [] if set(sources) == {"array"} else sources


def core_of(region: Any) -> Box:
    """The part of a batch's tiles that will be stitched."""
    sides = zip(region.region_spec["crop_coords"], region.region_spec["crop_size"], strict=True)
    return tuple(slice(int(starts[0]), int(starts[0] + sizes[0])) for starts, sizes in sides)
