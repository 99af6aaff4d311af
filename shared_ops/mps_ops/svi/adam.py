"""Adam, as torch computes it, on the guide's locations and scales."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import Library
from ..special import softplus
from .model import Gradient
from .state import State

_LIBRARY = Library.from_files("special/functions.metal", "svi/gamma_term.metal", "svi/adam.metal")


def parameter_gradient(state: State, gradient: Gradient) -> Tensor:
    """Return the loss's gradient in ``state.parameters``, of shape (2, size), with the guide's entropy in it."""
    unconstrained = state.parameters[1]
    grad_scale = gradient.of_logs * state.noise + gradient.weights / softplus(unconstrained)
    return torch.stack([gradient.of_logs, grad_scale * unconstrained.sigmoid()]).mul_(-state.loss_scale)


class Adam(NamedTuple):
    """The settings of ``torch.optim.Adam``."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def _settings(self, steps: int) -> tuple[float, float, float, float, float]:
        """Return the ``AdamSettings`` of adam.metal for the step with this number, which counts from 1."""
        beta1, beta2 = self.betas
        step_size, root_correction = self.lr / (1 - beta1**steps), math.sqrt(1 - beta2**steps)
        return 1.0 - beta1, 1.0 - beta2, step_size, 1 / root_correction, float(self.eps)

    def update(self, state: State, gradient: Gradient, kernel: bool) -> None:
        """See ``Optimiser.update``."""
        if kernel:
            size = state.noise.shape[0]
            _LIBRARY.launch(
                "svi_adam",
                *(state.parameters, state.previous, state.first_moments, state.second_moments),
                *(gradient.of_logs, gradient.weights, state.noise, state.latest_loss, size, state.loss_scale),
                *self._settings(state.steps),
                threads=size,
            )
            return
        grad = parameter_gradient(state, gradient)
        first_rate, second_rate, step_size, root_correction_inverse, epsilon = self._settings(state.steps)
        first, second = (
            state.first_moments.lerp_(grad, first_rate),
            state.second_moments.lerp_(grad.square(), second_rate),
        )
        denominator = second.sqrt().mul_(root_correction_inverse).add_(epsilon)
        updated = state.parameters.addcdiv(first, denominator, value=-step_size)
        is_finite = state.latest_loss.isfinite()
        # The loss has not seen a row that is outside the minibatch, and so does not vouch for it.
        state.previous.copy_(torch.where(is_finite & (gradient.weights != 0), state.parameters, state.previous))
        state.parameters.copy_(torch.where(is_finite, updated, state.previous))
