import torch
from cell2location.models import Cell2location, RegressionModel
from torch.overrides import TorchFunctionMode

from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS

STOCK = {Cell2locationMPS: Cell2location, RegressionModelMPS: RegressionModel}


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
