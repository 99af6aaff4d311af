"""The Lightning hooks that send upstream's prediction step through our ``Predictor``."""

from careamics.dataset.image_region_data import ImageRegionData
from careamics.lightning.modules import CAREamicsModule
from torch import Tensor

from ..._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from ..._core.guard import require_stock
from ..._core.wrapping import Method
from .._compat import LIGHTNING_MODULES
from .._data.prefetch import Batch, prefetching
from .._network.geometry import has_known_geometry
from .datamodule import PlannedDataModule, core_of
from .predictor import Predictor


def predicts_in_tiles(module: CAREamicsModule) -> bool:
    """Return whether the network and ``predict_step`` are CAREamics' own, and report it if they are not."""
    try:
        require_stock(module, LIGHTNING_MODULES, ("predict_step",), hooks=False, subclasses=True)
        require_covered(has_known_geometry(module.model), "the network is not CAREamics' own")
    except NotCovered as reason:
        report_fallback("careamics", "Prediction", reason)
        return False
    return True


def predict_step(
    upstream: Method, module: CAREamicsModule, batch: Batch, batch_idx: int, *arguments: object, **options: object
) -> ImageRegionData:
    """Run upstream's step with a ``Predictor`` in place of the network, and load the next batch meanwhile."""
    if not predicts_in_tiles(module):
        return upstream(module, batch, batch_idx, *arguments, **options)
    report_fast_path("careamics", "Prediction", "seamless tiles that fit the memory")
    # The predictor holds a copy of the weights. It lives on this prediction's data module, so no later one reuses it.
    datamodule = module.trainer.datamodule
    is_planned = isinstance(datamodule, PlannedDataModule)
    if batch_idx == 0 or "_predictor" not in vars(datamodule):
        # The first tile is on the device by now, so asking for the free memory again would cut it in two.
        datamodule._predictor = Predictor(module.model, datamodule.max_voxels if is_planned else None)

    def network(x: Tensor) -> Tensor:
        return datamodule._predictor(x, core_of(batch[0]) if is_planned else None)

    # An instance attribute hides the submodule from upstream's step, without unregistering it.
    vars(module)["model"] = network
    try:
        with prefetching(module.trainer.predict_dataloaders, module.device):
            prediction = upstream(module, batch, batch_idx, *arguments, **options)
    finally:
        del vars(module)["model"]
    return datamodule.receive_cores(prediction) if is_planned else prediction


def on_predict_end(upstream: Method, module: CAREamicsModule) -> None:
    """Free the predictor's copy of the network."""
    if (datamodule := module.trainer.datamodule) is not None:
        vars(datamodule).pop("_predictor", None)
    upstream(module)
