"""Minimise the negative ELBO, with one reparameterised draw a step."""

import numpy as np
import torch
from torch import Tensor

from .counts import Counts
from .kernel_gradient import KernelGradient
from .minibatches import Minibatch
from .model import CountModel, Gradient
from .plain_gradient import PlainGradient
from .state import Optimiser, State

# The float32 vectors of the model's size that a step holds, and those that autograd adds at its peak.
_VECTORS, _PLAIN_VECTORS = 14, 24
# Room for the plain likelihood's blocks, and for the workspace of a matrix product.
_PLAIN_BYTES, _SPARE_BYTES = 2**28, 2**26


class Fit:
    """A training run. A step computes a gradient and then updates the parameters, and neither waits for the device.

    Args:
        model: The model, which names the device.
        counts: The counts, on that device.
        optimiser: It may be replaced between steps.
        kernel: Whether to use the Metal kernels, as ``model.has_kernels`` allows, or plain torch.
        loss_scale: The loss is minus the ELBO times this.
        max_pending_losses: Losses stay on the device until ``read_losses``, which must follow at most this many steps.
        prior_weight: The scale of the global sites' priors. Over all processes that share a model, it sums to 1.

    Raises:
        ValueError: If the counts are not of the model's rows and genes. The kernels would run past their tensors.
    """

    def __init__(
        self,
        model: CountModel,
        counts: Counts,
        optimiser: Optimiser,
        kernel: bool,
        loss_scale: float = 1,
        max_pending_losses: int = 1,
        prior_weight: float = 1,
    ) -> None:
        self._rows, shape = len(model.keys), counts.statistics[:2]
        if shape != (self._rows, model.genes):
            raise ValueError(f"The counts have shape {shape}, but the model has {self._rows, model.genes}.")
        if not np.array_equal(counts.keys, model.keys):
            raise ValueError("The counts were stored with other keys than the model's.")
        self.state, self.gradient = State(model, loss_scale), Gradient(model)
        self.optimiser, self._kernel, self._rows_per_group = optimiser, kernel, model.rows_per_group
        path = KernelGradient if kernel else PlainGradient
        self._path = path(model, counts, self.state, self.gradient, float(prior_weight))
        self.pending_losses = self.state.noise.new_zeros(max_pending_losses)
        self.losses: list[float] = []
        self.steps_taken = 0

    @staticmethod
    def bytes_needed(model: CountModel, rows: int, kernel: bool) -> int:
        """Return the device memory that steps of this many rows need, apart from the counts."""
        if kernel:
            return 4 * _VECTORS * model.size + model.scratch_bytes(rows) + _SPARE_BYTES
        return 4 * (_VECTORS + _PLAIN_VECTORS) * model.size + _PLAIN_BYTES

    @property
    def _pending_count(self) -> int:
        return self.steps_taken - len(self.losses)

    @property
    def is_full(self) -> bool:
        """Whether ``read_losses`` must come before the next step."""
        return self._pending_count == self.pending_losses.shape[0]

    def set_parameters(self, parameters: Tensor) -> None:
        """Start from ``parameters``, which have shape (2, size)."""
        self.state.parameters.copy_(parameters)
        self.state.previous.copy_(parameters)

    @torch.no_grad()
    def compute_gradient(self, minibatch: Minibatch) -> None:
        """Fill ``self.gradient`` for the standard normal numbers in ``state.noise``."""
        if minibatch.positions.shape[0] != self._rows or len(minibatch.slots) % self._rows_per_group:
            raise ValueError("The minibatch was planned with other keys or rows_per_group than the model's.")
        self._path.compute(minibatch)

    @torch.no_grad()
    def update(self) -> None:
        """Record the loss that ``self.gradient`` holds, and let the optimiser move the parameters."""
        if self.is_full:
            raise RuntimeError("There is no room for another loss. Call read_losses first.")
        self.state.steps += 1
        self._path.record_loss(self.pending_losses, self._pending_count)
        self.optimiser.update(self.state, self.gradient, self._kernel)
        self.steps_taken += 1

    def step(self, minibatch: Minibatch) -> None:
        """Compute the gradient for ``state.noise``, and update the parameters."""
        self.compute_gradient(minibatch)
        self.update()

    def read_losses(self) -> list[float]:
        """Wait for the new losses, add them to ``losses`` and return them. All after a non-finite one are NaN."""
        new = self.pending_losses.tolist()[: self._pending_count] if self._pending_count else []
        self.losses += new
        return new

    def undo_if_not_finite(self) -> bool:
        """Take the last update back if it left a parameter that is not finite, since no loss has checked it yet."""
        # The sum shows any such parameter, and needs no temporary of the parameters' size.
        is_broken = not self.state.parameters.sum().isfinite()
        if is_broken:
            self.state.parameters.copy_(self.state.previous)
        return is_broken
