"""The optimiser of a fast fit: Adam at a high rate, on a gradient with far less noise.

A sparse site needs a wide guide, so its drawn value ``exp(location + scale * noise)`` has a heavy tail, and so has its
gradient. Adam shrinks the rare large gradients more than the common small ones. That is a bias, and at a high rate it
drives the scales up without end. This optimiser differs in five ways, which change neither the ELBO nor its optimum.

1. A control variate. If an element's posterior is a gamma distribution and its guide is at the optimum, its gradient
   is ``(1 - value / mean) / scale**2`` at every draw, where ``mean`` is the guide's. That term has an expectation of
   zero for any parameters, so it is subtracted. For a small scale this is the estimator of Roeder, Wu and Duvenaud,
   "Sticking the landing" (2017), and for a large one it also takes away the tail.
2. A scale moves at a constant mean, so its location follows by ``-scale**2 / 2``. Otherwise the two would have to creep
   along a curved valley together.
3. A row's parameters and moments move only in a step whose minibatch holds that row.
4. The wider an element's guide is, the smaller its steps are. What is left of the bias lies in the wide elements,
   whereas the narrow ones need long steps, because the counts tie them to each other.
5. The momentum is Nesterov's. A scale depends little on the other parameters, so it has less momentum.

The optimiser needs no memory beyond Adam's, and no sum over rows.
"""

import math
from types import SimpleNamespace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..runtime import KernelGate, Library
from ..special import softplus
from .model import CountModel, Gradient
from .schedule import Schedule
from .state import State

_LIBRARY = Library.from_files("special/functions.metal", "svi/gamma_term.metal", "svi/fast_adam.metal")
# The weight of a new gradient in the first moment of a location, and of a scale.
_FIRST_RATES = 0.06, 0.3
_BETA2, _EPSILON = 0.98, 1e-8
# A guide of this scale halves its element's steps.
_HALVING_SCALE = 0.5
# A scale's learning rate, as a share of its location's.
_SCALE_SHARE = 0.7
# A gradient is cut at this many times its running size, so that one wild draw cannot freeze a parameter for long. A
# tighter limit would bring the bias back.
_CLIP = 100.0


class _Rates(NamedTuple):
    """The learning rate, and the weight of the new gradient in the second moment."""

    step: float
    second: float


def _second_rate(updates: int) -> float:
    """Return the weight that makes the second moment a mean of the updates so far, with no correction left to apply."""
    return (1 - _BETA2) / (1 - _BETA2**updates)


def _plain_update(state: State, gradient: Gradient, part: slice, rates: _Rates) -> None:
    """Update one part of the flat vector as the kernel does."""
    parameters, previous = state.parameters[:, part], state.previous[:, part]
    first, second = state.first_moments[:, part], state.second_moments[:, part]
    noise, weights, unconstrained = state.noise[part], gradient.weights[part], parameters[1]
    is_finite = state.latest_loss.isfinite()
    is_active = (weights != 0) & is_finite

    scale = softplus(unconstrained)
    value_over_mean = (scale * (noise - scale / 2)).exp()
    grad_location = (1 - value_over_mean) / scale.square() - gradient.of_logs[part] / weights
    grad = torch.stack([grad_location, grad_location * (noise - scale) * unconstrained.sigmoid()])
    limit = second.sqrt() * _CLIP
    grad = torch.where((limit > 0) & (grad.abs() > limit), grad.sign() * limit, grad)

    second.copy_(torch.where(is_active, second.lerp(grad.square(), rates.second), second))
    steps = rates.step / (1 + scale / _HALVING_SCALE) / (second.sqrt() + _EPSILON)
    steps[1] *= _SCALE_SHARE
    for moment, row, step, rate in zip(first, grad, steps, _FIRST_RATES, strict=True):
        moment.copy_(torch.where(is_active, moment.lerp(row, rate), moment))
        step.mul_(moment.lerp(row, rate))
    updated = parameters - steps
    updated[0] -= (softplus(updated[1]).square() - scale.square()) / 2
    previous.copy_(torch.where(is_active, parameters, previous))
    parameters.copy_(torch.where(is_finite, torch.where(is_active, updated, parameters), previous))


def _update(state: State, gradient: Gradient, local: _Rates, shared: _Rates, kernel: bool) -> None:
    """Update the local sites at one pair of rates, and the global sites at another."""
    size = state.noise.shape[0]
    local_size = size + 1 - gradient.shared.shape[0]
    if kernel:
        _LIBRARY.launch(
            "svi_fast_adam",
            *(state.parameters, state.previous, state.first_moments, state.second_moments),
            *(gradient.of_logs, gradient.weights, state.noise, state.latest_loss, size, local_size),
            *(*local, *shared, *_FIRST_RATES, _HALVING_SCALE, _SCALE_SHARE, _CLIP, _EPSILON),
            threads=size,
        )
        return
    if local_size:
        _plain_update(state, gradient, slice(local_size), local)
    _plain_update(state, gradient, slice(local_size, size), shared)


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Take three steps, with rows outside the minibatch and with gradients to clip, and then one with a NaN loss."""
    size, dtype, random = 300, torch.float32 if kernel else torch.float64, torch.Generator().manual_seed(0)
    model = cast(CountModel, SimpleNamespace(size=size, local_size=200, dtype=dtype, device=device))
    state, gradient = State(model, loss_scale=1), Gradient(model)

    def normal() -> Tensor:
        return torch.randn(size, generator=random, dtype=torch.float32)

    state.parameters.copy_(torch.stack([normal(), torch.linspace(-3, 4, size, dtype=torch.float32)]))
    state.previous.copy_(state.parameters)
    for step, magnitude in enumerate([1.0, 1.0, 1e3], 1):
        state.noise.copy_(normal())
        gradient.of_logs.copy_(normal() * magnitude)
        gradient.weights[:200] = ((torch.arange(200) + step) % 3).to(dtype).to(device)
        _update(state, gradient, _Rates(0.05, 0.3), _Rates(0.02, 0.1), kernel)
    results = [state.parameters.clone(), state.first_moments, state.second_moments.sqrt()]
    state.latest_loss.fill_(math.nan)
    _update(state, gradient, _Rates(0.05, 0.3), _Rates(0.02, 0.1), kernel)
    return [result.float() for result in (*results, state.parameters)]


GATE = KernelGate("fast Adam", _probe, tolerance=2e-4)


class FastAdam(NamedTuple):
    """An ``Optimiser`` that reaches the loss of Adam at a rate of 0.002 in a thirtieth of the epochs, or fewer.

    It starts from a new ``State``, whose step count and moments are zero. The moments are those of its own gradient,
    so they must not be exchanged with another optimiser's.

    Attributes:
        schedule: The rate's course. The caller gives it the losses, and asks it when to stop.
        lr: The peak learning rate of a location whose guide is narrow.
    """

    schedule: Schedule
    lr: float = 0.25

    def update(self, state: State, gradient: Gradient, kernel: bool) -> None:
        """See ``Optimiser.update``.

        Raises:
            RuntimeError: If the schedule has not been given the losses that it needs.
        """
        steps_per_epoch = self.schedule.steps_per_epoch
        rate = self.lr * self.schedule.rate(state.steps)
        local = _Rates(rate, _second_rate(math.ceil(state.steps / steps_per_epoch)))
        # A global site takes n steps while a row takes one, on gradients that are sqrt(n) times as noisy. At this
        # rate, it keeps the pace with the rows that it has in a full batch.
        shared = _Rates(rate * math.sqrt(self.schedule.updates_per_epoch / steps_per_epoch), _second_rate(state.steps))
        _update(state, gradient, local, shared, kernel and GATE.is_open(state.noise.device))
