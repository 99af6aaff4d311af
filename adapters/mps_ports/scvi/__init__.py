"""scvi-tools and cell2location on ``mps``. Import this before ``cell2location``, whose own import it mends."""

import importlib
from typing import TYPE_CHECKING

from .._core.extras import require
from . import _compat, _old_pickles  # noqa: F401
from ._all_models.counts import check_counts, counts_digest, row_totals
from ._cell2location.names import storable_names, unused_name
from ._cell2location.validation import checked_cells
from ._saved_model import read_saved_model
from ._scvi_model import SCVIMPS
from ._training.history import ThrottledProgressBar

if TYPE_CHECKING:
    from ._cell2location.description import describe
    from ._cell2location.models import Cell2locationMPS, Cell2locationWTAMPS, RegressionModelMPS

# The four models are public. The other names serve the recipes and the benchmarks.
__all__ = [
    "SCVIMPS",
    "Cell2locationMPS",
    "Cell2locationWTAMPS",
    "RegressionModelMPS",
    "ThrottledProgressBar",
    "check_counts",
    "checked_cells",
    "counts_digest",
    "describe",
    "read_saved_model",
    "row_totals",
    "storable_names",
    "unused_name",
]

# These wait for their first use, because importing cell2location changes how Pyro keeps any parameter positive.
_LAZY_NAMES = {
    "describe": "_cell2location.description",
    **dict.fromkeys(["Cell2locationMPS", "Cell2locationWTAMPS", "RegressionModelMPS"], "_cell2location.models"),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("scvi", "cell2location")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
