import torch
from cell2location.models import Cell2location, RegressionModel
from torch.overrides import TorchFunctionMode

from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS

STOCK = {Cell2locationMPS: Cell2location, RegressionModelMPS: RegressionModel}
# A class and its options, for the parity tests of both training paths.
COMMON_CASES = {
    "one batch": (Cell2locationMPS, {"batch_key": None}),
    "two batches": (Cell2locationMPS, {"N_cells_per_location": 30, "detection_alpha": 20}),
    "priors by batch": (
        Cell2locationMPS,
        {"detection_mean_per_sample": True, "detection_alpha": {"batch0": 20, "batch1": 200}},
    ),
    "regression": (RegressionModelMPS, {"batch_key": None}),
}


class SameNoiseAnywhere(TorchFunctionMode):
    """Draw noise on the CPU in float64, and let upstream's ``.float()`` calls give ``dtype``."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(1)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.float:
            return args[0].to(self.dtype)
        if func is torch.Tensor.normal_:
            noise = torch.randn(args[0].shape, dtype=torch.float64, generator=self.generator)
            return args[0].copy_(noise.to(self.dtype))
        return func(*args, **(kwargs or {}))


def losses(model):
    return model.history["elbo_train"].to_numpy(float).ravel()


def parameters(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.module.parameters()])
