"""``CAREamist``, ported. Its methods take whatever the installed release's methods take."""

import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from careamics.careamist import CAREamist
from careamics.lightning.data import CareamicsDataModule
from careamics.utils.reshape_array import reshape_array

from mps_ops.runtime import is_out_of_memory

from .._core.fallback import NotCovered, report_fallback
from .._core.patching import patch
from ._data import ome_zarr
from ._data.sources import as_paths, files_in, with_images_listed
from ._in_place import port
from ._network.geometry import Geometry
from ._prediction.datamodule import PlannedDataModule
from ._prediction.hooks import predicts_in_tiles
from ._prediction.writing import EXTENSION, TiffWriter
from ._upstream import require_tiling_methods

# Arrays or paths. With upstream's ``loading`` argument, a source may be anything that the user's loader reads.
Images = np.ndarray | str | Path | Sequence[np.ndarray | str | Path]

_DEFAULT_OVERLAP = inspect.signature(CAREamist.predict).parameters["tile_overlap"].default
_DEFAULT_FOLDER = inspect.signature(CAREamist.predict_to_disk).parameters["prediction_dir"].default
_LONGER_THAN_ANY_IMAGE = 2**30


class _PlannedOverlap(tuple[int, ...]):
    """A ``tile_overlap`` of zeros, which asks ``_build_predict_datamodule`` to plan the tiles.

    Upstream's methods hand the overlap on untouched, so it also carries the tile size that the user named, if any.
    """

    tile_size: tuple[int, ...] | None


class CAREamistMPS(CAREamist):
    """CAREamics' ``CAREamist`` for Apple GPUs, with the same arguments, checkpoints and exports.

    It checks the images before any long work. With no ``tile_size``, it predicts images of any shape and size
    without seams.
    """

    @functools.wraps(CAREamist.__init__)  # type: ignore[misc]
    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options)
        port(self.model)

    def __setstate__(self, state: dict[str, object]) -> None:
        """Port the model again after loading, since a ported model is pickled as upstream's."""
        self.__dict__.update(state)
        port(self.model)

    @functools.wraps(CAREamist.train)
    def train(self, **options: object) -> None:
        """Train the model.

        Args:
            **options: Those of ``CAREamist.train``, such as ``train_data`` and ``train_data_target``.

        Raises:
            ValueError: If an image is empty, constant, not finite or smaller than a patch, or differs in shape from
                its target.
            MemoryError: If a batch does not fit in the device's memory.
        """
        try:
            super().train(**with_images_listed(options, self._data_type(options)))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            data = self.config.data_config
            raise MemoryError(
                f"A batch of {data.batch_size} patches of {tuple(data.patching.patch_size)} does not fit in the "
                "memory that is free. Try a smaller batch_size or patch_size."
            ) from error

    @functools.wraps(CAREamist.predict)
    def predict(self, pred_data: Images, **options: object) -> tuple[list[np.ndarray], list[str]]:
        """Restore images, in tiles that are planned for the device's memory unless you name them.

        Args:
            pred_data: One image or several, as arrays or paths, with the configuration's axes.
            **options: Those of ``CAREamist.predict``, such as ``axes`` and ``tile_size``.

        Returns:
            A float32 array for each image, with its order of axes, and the images' paths (none for arrays).

        Raises:
            ValueError: If an image is empty or not finite, or all of them are constant.
            MemoryError: If even the smallest tile without seams does not fit in the device's memory.
        """
        pred_data, planned_options = self._to_predict(pred_data, options)
        if not isinstance(planned_options.get("tile_overlap"), _PlannedOverlap):
            return super().predict(pred_data, **planned_options)
        if self.trainer.world_size > 1:
            report_fallback("careamics", "Stitching the tiles", "the trainer has several processes")
            return super().predict(pred_data, **planned_options)
        # Paste each tile as it arrives. Upstream would keep every tile, and then make three copies of the result.
        checkpoint = self._get_default_ckpt(planned_options.pop("checkpoint", None))
        datamodule = self._build_predict_datamodule(pred_data, **planned_options)
        datamodule.start_stitching()
        self.trainer.predict(self.model, datamodule=datamodule, return_predictions=False, ckpt_path=checkpoint)
        return datamodule.take_results()

    @functools.wraps(CAREamist.predict_to_disk)
    def predict_to_disk(self, pred_data: Images, **options: Any) -> None:
        """Restore images as ``predict`` does, and write them to files.

        The result of a TIFF file or an OME-Zarr image has its input's metadata, unless you say how to write it.

        Args:
            pred_data: One image or several, as arrays or paths.
            **options: Those of ``CAREamist.predict_to_disk``. Writing to Zarr needs no ``tile_size`` here.
        """
        pred_data, options = self._to_predict(pred_data, options)
        data_type, write_type = self._data_type(options), options.get("write_type")
        folder = self.work_dir / options.get("prediction_dir", _DEFAULT_FOLDER)
        if data_type == "tiff" and write_type in (None, "tiff") and not options.get("write_func_kwargs"):
            channels = options.get("channels") or self.config.data_config.channels
            files, keeps_channels = files_in(pred_data, data_type), channels in (None, "all")
            # CARE's results are on the scale of its targets, which the input's calibration does not describe.
            keeps_scale = self.config.algorithm_config.algorithm != "care"
            with TiffWriter(
                files, folder, options.get("output_axes"), keeps_channels=keeps_channels, keeps_scale=keeps_scale
            ) as writer:
                options = options | {"write_type": "custom", "write_extension": EXTENSION, "write_func": writer}
                super().predict_to_disk(pred_data, **options)
            return
        has_target = options.get("pred_data_target") is not None
        if data_type == "zarr" and write_type in (None, "zarr") and as_paths(pred_data) and not has_target:
            # Within one call, upstream writes two successive arrays of the same name into the first one's result.
            for source in as_paths(pred_data):
                with ome_zarr.described_like(source, folder):
                    super().predict_to_disk(source, **options)
        else:
            super().predict_to_disk(pred_data, **options)

    @functools.wraps(CAREamist.export_to_bmz)
    def export_to_bmz(self, *arguments: object, **options: object) -> None:
        """Export the model in the BioImage.IO format.

        Args:
            *arguments: Those of ``CAREamist.export_to_bmz``.
            **options: The same, by name.

        Raises:
            ValueError: If a side of ``input_array`` is not a multiple of the network's pooling factor.
        """
        call = inspect.signature(super().export_to_bmz).bind(*arguments, **options)
        self._check_export_example(call.arguments["input_array"])
        # The export ends with a test, in which bioimageio builds upstream's UNet on the GPU.
        with patch("careamics"):
            super().export_to_bmz(*arguments, **options)

    def _check_export_example(self, example: np.ndarray) -> None:
        """Refuse an example that only our padding makes usable, since other programs run the export at its size."""
        if not predicts_in_tiles(self.model):
            return
        step = Geometry.of(self.model.model).step
        shape = reshape_array(example, self.config.data_config.axes).shape[2:]
        if any(length % step for length in shape):
            raise ValueError(
                f"The exported network takes only sides that are multiples of {step}, but the "
                f"{'ZYX'[-len(shape) :]} of input_array is {shape}. Crop it."
            )

    def _data_type(self, options: dict[str, Any]) -> str:
        return options.get("data_type") or self.config.data_config.data_type

    def _to_predict(self, pred_data: Images, options: dict[str, Any]) -> tuple[Images, dict[str, Any]]:
        """Return the images and the options to give to one of upstream's methods for prediction."""
        options = with_images_listed(options | {"pred_data": pred_data}, self._data_type(options))
        return options.pop("pred_data"), self._with_planned_tiles(options)

    def _with_planned_tiles(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options of a prediction, with a ``_PlannedOverlap`` unless they fully describe the tiles."""
        size, overlap = options.get("tile_size"), options.get("tile_overlap", _DEFAULT_OVERLAP)
        # Upstream's default overlap has two sides, so it does not describe 3-D tiles.
        is_complete = size is not None and overlap is not None and (len(size), tuple(overlap)) != (3, _DEFAULT_OVERLAP)
        if is_complete or not predicts_in_tiles(self.model):
            return options
        try:
            require_tiling_methods(super())
        except NotCovered as reason:
            report_fallback("careamics", "Planning the tiles", reason)
            return options
        named_size = None if size is None else tuple(size)
        if size is None:
            # Given one tile that holds any image, upstream prepares to stitch and makes no plan of its own.
            size = (_LONGER_THAN_ANY_IMAGE,) * Geometry.of(self.model.model).dimensions
        planned_overlap = _PlannedOverlap([0] * len(size))
        planned_overlap.tile_size = named_size
        return options | {"tile_size": size, "tile_overlap": planned_overlap}

    def _build_predict_datamodule(self, pred_data: Images, **options: object) -> CareamicsDataModule:
        overlap = options.get("tile_overlap")
        if not isinstance(overlap, _PlannedOverlap):
            return super()._build_predict_datamodule(pred_data, **options)
        # Starting workers and sending them large tiles takes longer than cutting the tiles here.
        options["num_workers"] = options.get("num_workers") or 0
        datamodule = super()._build_predict_datamodule(pred_data, **options)
        datamodule.__class__ = PlannedDataModule
        datamodule.tile_size = overlap.tile_size
        return datamodule
