"""The parameters of the default guide, as the op core's one matrix."""

from collections.abc import Sequence

import numpy as np
import torch
from pyro.distributions import constraints
from pyro.infer.autoguide import AutoNormal
from scvi.model.base import BaseModelClass
from torch import Tensor
from torch.nn import Parameter

from mps_ops import svi

from ..._core.fallback import require_covered
from ..._core.guard import has_gradient_hooks
from .._upstream.pyro import require_retraceable, retrace
from .description import batch_without_counts
from .parameter_store import require_stock_in_scope


def check_guide(model: BaseModelClass) -> None:
    """Raise ``NotCovered`` unless the model has the default guide, in float32."""
    guide = model.module.guide
    require_covered(type(guide) is AutoNormal, f"its guide is {type(guide).__name__}, not AutoNormal")
    require_stock_in_scope(guide, AutoNormal)
    require_covered(
        guide.scale_constraint is constraints.softplus_positive, "the guide's scales have another constraint"
    )
    require_retraceable(guide)
    require_covered(model.module.model.ones.dtype == torch.float32, "it is not in float32")


def rows_to_start_from(model: BaseModelClass) -> np.ndarray:
    """Return the fewest rows that the guide can first run on: two, unless there are initial values for all rows."""
    initial = getattr(model.module.model, "np_init_vals", {}).values()
    needs_all = any(np.shape(values)[:1] == (model.adata.n_obs,) for values in initial)
    return np.arange(model.adata.n_obs)[: None if needs_all else 2]


@torch.no_grad()
def create_parameters(model: BaseModelClass, rows: np.ndarray) -> None:
    """Run the guide on these rows, since it makes its parameters when it first runs."""
    arguments, named = model.module._get_fn_args_from_batch(batch_without_counts(model, rows))
    model.module.guide(*arguments, **named)


@torch.no_grad()
def _shrink_prototype(model: BaseModelClass) -> None:
    """Trace the model anew on a few rows. The guide keeps that trace for good, and needs only its list of sites."""
    arguments, named = model.module._get_fn_args_from_batch(batch_without_counts(model, rows_to_start_from(model)))
    retrace(model.module.guide, *arguments, **named)


class GuideParameters:
    """The guide's parameters, which are created here if the guide has never run.

    The op core holds them as one matrix of shape (2, size), with the locations above the scales.

    Attributes:
        parameters: Each site's locations and then each site's scales, in the order of the description.

    Raises:
        NotCovered: If the parameters do not have the shapes of the description's sites.
    """

    def __init__(self, model: BaseModelClass, description: svi.CountModel) -> None:
        guide = model.module.guide
        if guide.prototype_trace is None:
            # All rows take part, since a spot's starting values can depend on its batch.
            create_parameters(model, np.arange(model.adata.n_obs))
            _shrink_prototype(model)
        self._guide, self.description, found = guide, description, dict(guide.named_parameters())
        shapes = {
            f"{kind}.{name}_unconstrained": site.shape
            for kind in ("locs", "scales")
            for name, site in description.sites.items()
        }
        found_shapes = {name: tuple(parameter.shape) for name, parameter in found.items()}
        require_covered(found_shapes == shapes, "the guide's parameters do not cover the model's sites and rows")
        self.parameters: list[Parameter] = [found[name] for name in shapes]
        self._shapes = list(shapes.values())

    def check_trainable(self) -> None:
        """Raise ``NotCovered`` if a parameter was replaced, frozen or hooked, which only Pyro would respect."""
        require_stock_in_scope(self._guide, AutoNormal)
        require_covered({*self._guide.parameters()} == {*self.parameters}, "some parameters were replaced")
        require_covered(all(p.requires_grad for p in self.parameters), "some parameters are frozen")
        require_covered([p.shape for p in self.parameters] == self._shapes, "some parameters have another shape")
        require_covered(not any(map(has_gradient_hooks, self.parameters)), "some parameters have gradient hooks")

    def pieces(self, matrix: Tensor) -> list[Tensor]:
        """Return the view of ``matrix`` that belongs to each parameter."""
        return [piece for row in matrix for piece in self.description.split(row).values()]

    def copy_into(self, matrix: Tensor, tensors: Sequence[Tensor] | None = None) -> Tensor:
        """Fill ``matrix`` with the parameters, or with a tensor for each of them, and return it."""
        for piece, tensor in zip(self.pieces(matrix), tensors or self.parameters, strict=True):
            piece.copy_(tensor.detach())
        return matrix

    def joined(self, tensors: Sequence[Tensor] | None = None) -> Tensor:
        """Return the parameters, or a tensor for each of them, as a new matrix on the description's device."""
        matrix = torch.empty(2, self.description.size, dtype=self.parameters[0].dtype, device=self.description.device)
        return self.copy_into(matrix, tensors)

    def view(self, matrix: Tensor) -> None:
        """Make each parameter a view of ``matrix``, so that the module is always up to date."""
        for parameter, piece in zip(self.parameters, self.pieces(matrix), strict=True):
            parameter.data, parameter.grad = piece, None
        self._addresses = [parameter.data_ptr() for parameter in self.parameters]

    def is_still_viewed(self) -> bool:
        """Return whether no parameter has been given other memory since ``view``."""
        return self._addresses == [parameter.data_ptr() for parameter in self.parameters]

    def separate(self) -> None:
        """Give each parameter memory of its own again."""
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()
