"""cell2location on ``mps``. Import this before ``cell2location``, whose own import it mends."""

from . import _compat  # noqa: F401
from ._models import Cell2locationMPS, RegressionModelMPS

__all__ = ["Cell2locationMPS", "RegressionModelMPS"]
