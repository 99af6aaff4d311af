"""cell2location's two models for ``mps_ops.svi``. Each owns its sites, its kernels and their first-use check."""

from .genes import GenePriors, dispersion
from .mapping import MAX_KERNEL_TYPES, MappingModel, MappingPriors, mapping_factors
from .regression import RegressionModel, RegressionPriors, regression_factors

__all__ = [
    "MAX_KERNEL_TYPES",
    "GenePriors",
    "MappingModel",
    "MappingPriors",
    "RegressionModel",
    "RegressionPriors",
    "dispersion",
    "mapping_factors",
    "regression_factors",
]
