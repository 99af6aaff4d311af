"""The parameters of the default guide, as the op core's one matrix."""

from typing import Any

import numpy as np
import torch
from pyro.distributions import constraints
from pyro.infer.autoguide import AutoNormal
from torch import Tensor
from torch.nn import Parameter

from mps_ops import _svi

from ._description import arguments_without_counts, require
from ._parameters import is_covered


def check_kind(model: Any) -> None:
    guide = model.module.guide
    require(type(guide) is AutoNormal, f"its guide is {type(guide).__name__}, not AutoNormal")
    require(is_covered(guide), "the guide's forward method is replaced or hooked")
    require(guide.scale_constraint is constraints.softplus_positive, "the guide's scales have another constraint")
    require(model.module.model.ones.dtype == torch.float32, "it is not in float32")


class GuideParameters:
    """Each site's locations and then each site's scales, in the order of the description."""

    def __init__(self, model: Any, description: _svi.CountModel) -> None:
        guide = model.module.guide
        if guide.prototype_trace is None:
            with torch.no_grad():
                guide(*arguments_without_counts(model, np.arange(model.adata.n_obs)))
        self._description, found = description, dict(guide.named_parameters())
        shapes = {
            f"{kind}.{name}_unconstrained": site.shape
            for kind in ("locs", "scales")
            for name, site in description.sites.items()
        }
        fitting = {name: tuple(parameter.shape) for name, parameter in found.items()} == shapes
        require(fitting, "the guide's parameters do not cover the model's sites and rows")
        self.parameters: list[Parameter] = [found[name] for name in shapes]

    def check_plain(self) -> None:
        require(all(p.requires_grad for p in self.parameters), "some parameters are frozen")
        hooked = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in self.parameters)
        require(not hooked, "some parameters have gradient hooks")

    def joined(self, tensors: list[Any] | None = None) -> Tensor:
        """The parameters, or a tensor for each of them, as one matrix."""
        flat = [tensor.detach().reshape(-1).to(self._description.device) for tensor in tensors or self.parameters]
        return torch.cat(flat).view(2, -1)

    def pieces(self, matrix: Tensor) -> list[Tensor]:
        return [piece for row in matrix for piece in self._description.split(row).values()]

    def view(self, matrix: Tensor) -> None:
        """Make each parameter a view of ``matrix``, so that the module is always up to date."""
        for parameter, piece in zip(self.parameters, self.pieces(matrix), strict=True):
            parameter.data, parameter.grad = piece, None

    def is_view(self, matrix: Tensor) -> bool:
        return self.parameters[0].data_ptr() == matrix.data_ptr()

    def separate(self) -> None:
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()
