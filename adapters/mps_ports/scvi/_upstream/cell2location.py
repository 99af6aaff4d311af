"""The private names of cell2location. Importing this imports cell2location."""

from ..._core.private import find_private

StockReferenceModel = find_private(
    "cell2location.models.reference._reference_module:RegressionBackgroundDetectionTechPyroModel"
)
StockWTAModel = find_private(
    "cell2location.models._cell2location_WTA_module:LocationModelWTAMultiExperimentHierarchicalGeneLevel"
)
