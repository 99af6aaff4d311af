"""``CAREamist``, ported. Its methods take whatever the installed release's do."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from careamics.careamist import CAREamist
from careamics.utils.reshape_array import reshape_array

from .._patching import patch
from . import _memory
from ._module import predicts_in_tiles
from ._planned import PlannedDataModule
from ._port import port
from ._tiles import Geometry

_DEFAULT_OVERLAP = inspect.signature(CAREamist.predict).parameters["tile_overlap"].default


class _Planned(tuple[int, ...]):
    """Stands for the overlap on its way through upstream's code, and carries the tile size that the user named."""

    tile_size: tuple[int, ...] | None


class CAREamistMPS(CAREamist):
    """CAREamics' ``CAREamist`` for Apple GPUs. With no ``tile_size``, it predicts images of any shape and size."""

    def _load_model(self, *arguments: Any, **options: Any) -> Any:
        config, module = super()._load_model(*arguments, **options)
        return config, port(module)

    @functools.wraps(CAREamist.train)
    def train(self, **options: Any) -> None:
        with self._naming_the_batch():
            super().train(**options)

    @functools.wraps(CAREamist.predict)
    def predict(self, pred_data: Any, **options: Any) -> Any:
        options = self._with_tiles(options)
        if not isinstance(options.get("tile_overlap"), _Planned) or self.trainer.world_size > 1:
            return super().predict(pred_data, **options)
        # Upstream would keep every tile, and then make three copies of the result.
        checkpoint = self._get_default_ckpt(options.pop("checkpoint", None))
        datamodule = self._build_predict_datamodule(pred_data, **options)
        datamodule.images = {}
        self.trainer.predict(self.model, datamodule=datamodule, return_predictions=False, ckpt_path=checkpoint)
        return datamodule.take_results()

    @functools.wraps(CAREamist.predict_to_disk)
    def predict_to_disk(self, pred_data: Any, **options: Any) -> None:
        super().predict_to_disk(pred_data, **self._with_tiles(options))

    @functools.wraps(CAREamist.export_to_bmz)
    def export_to_bmz(self, *arguments: Any, **options: Any) -> None:
        call = inspect.signature(super().export_to_bmz).bind(*arguments, **options)
        self._check_example(call.arguments["input_array"])
        # The export ends with a test, in which bioimageio builds upstream's UNet on the GPU.
        with patch("careamics"):
            super().export_to_bmz(*arguments, **options)

    def _check_example(self, example: Any) -> None:
        """An export fixes its input's size as the example's, and other programs run it without our padding."""
        if not predicts_in_tiles(self.model):
            return
        step, shape = Geometry.of(self.model.model).step, reshape_array(example, self.config.data_config.axes).shape[2:]
        if any(length % step for length in shape):
            raise ValueError(
                f"The exported network takes only sides that are multiples of {step}, but the "
                f"{'ZYX'[-len(shape) :]} of input_array is {shape}. Crop it."
            )

    @contextlib.contextmanager
    def _naming_the_batch(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not _memory.is_out_of_memory(error):
                raise
            data = self.config.data_config
            raise MemoryError(
                f"A batch of {data.batch_size} patches of {tuple(data.patching.patch_size)} does not fit in the "
                "memory that is free. Try a smaller batch_size or patch_size."
            ) from error

    def _with_tiles(self, options: dict[str, Any]) -> dict[str, Any]:
        """Upstream's tiles serve where it has a size and an overlap. Its default overlap is for 2-D tiles alone."""
        size, overlap = options.get("tile_size"), options.get("tile_overlap", _DEFAULT_OVERLAP)
        complete = size is not None and overlap is not None and (len(size), tuple(overlap)) != (3, _DEFAULT_OVERLAP)
        if complete or not predicts_in_tiles(self.model):
            return options
        dimensions = Geometry.of(self.model.model).dimensions
        planned = _Planned([0] * len(size if size is not None else range(dimensions)))
        planned.tile_size = None if size is None else tuple(size)
        # Given one tile that holds any image, upstream prepares to stitch and makes no plan of its own.
        return options | {"tile_size": (2**30,) * dimensions if size is None else size, "tile_overlap": planned}

    def _build_predict_datamodule(self, pred_data: Any, **options: Any) -> Any:
        planned = options.get("tile_overlap")
        if not isinstance(planned, _Planned):
            return super()._build_predict_datamodule(pred_data, **options)
        # Starting workers and sending them large tiles takes longer than cutting the tiles here.
        options["num_workers"] = options.get("num_workers") or 0
        datamodule = super()._build_predict_datamodule(pred_data, **options)
        datamodule.__class__, datamodule.tile_size = PlannedDataModule, planned.tile_size
        return datamodule
