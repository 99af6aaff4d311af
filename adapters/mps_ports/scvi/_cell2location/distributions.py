"""Pyro distributions and transforms that compute through ``mps_ops``."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from pyro.distributions.transforms import SoftplusTransform
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to, transform_to

import mps_ops
from mps_ops.runtime import torch_has
from mps_ops.special import draw_poisson


class Gamma(dist.Gamma):
    """Pyro's gamma distribution, with the op core's ``lgamma`` and sampler, which work on ``mps``."""

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        shape, rate = self.concentration, self.rate
        return shape.xlogy(rate) + (shape - 1).xlogy(value) - rate * value - mps_ops.lgamma(shape)

    def rsample(self, sample_shape: tuple[int, ...] = (), **generator: Any) -> Tensor:
        """Draw samples. From 2.15 on, torch passes a ``generator``."""
        if not self.rate.is_mps or (self.concentration.requires_grad and torch.is_grad_enabled()):
            return super().rsample(sample_shape, **generator)
        draws = mps_ops.sample_gamma(self.concentration.expand(self._extended_shape(sample_shape)), **generator)
        return (draws / self.rate).clamp(min=torch.finfo(draws.dtype).tiny)


class NegativeBinomial(dist.TorchDistribution):
    """Pyro's ``GammaPoisson(dispersion, dispersion / mean)``, with the op core's likelihood.

    Args:
        parameters: Returns the mean and the dispersion. It is called only when they are needed, so sampling the
            posterior builds no matrix of rows by genes.
        batch_shape: The shape of the counts.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.nonnegative_integer

    def __init__(self, parameters: Callable[[], tuple[Tensor, Tensor]], batch_shape: torch.Size) -> None:
        self._parameters = functools.cache(parameters)
        super().__init__(batch_shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._parameters()[0].expand(self.batch_shape)

    @property
    def concentration(self) -> Tensor:
        return self._parameters()[1].expand(self.batch_shape)

    @property
    def rate(self) -> Tensor:
        return self.concentration / self.mean

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 + 1 / self.rate)

    def expand(self, batch_shape: tuple[int, ...], _instance: object = None) -> "NegativeBinomial":
        return NegativeBinomial(self._parameters, torch.Size(batch_shape))

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        rates = Gamma(self.concentration, self.rate).sample(sample_shape)
        return torch.poisson(rates) if torch_has(rates.device, "poisson") else draw_poisson(rates)

    def log_prob(self, value: Tensor) -> Tensor:
        return mps_ops.negative_binomial_log_prob(value, self.mean, self._parameters()[1])


def _safe_version(distribution: dist.Distribution) -> dist.Distribution:
    """Return our version of a distribution that fails on ``mps``, and any other as it is."""
    kind = type(distribution)
    if kind is dist.Gamma:
        safe = Gamma(distribution.concentration, distribution.rate, validate_args=False)
        safe._validate_args = distribution._validate_args
        return safe
    if kind is dist.GammaPoisson:
        dispersion, rate = distribution.concentration, distribution.rate
        return NegativeBinomial(lambda: (dispersion / rate, dispersion), distribution.batch_shape)
    if kind is dist.Independent:
        return _safe_version(distribution.base_dist).to_event(distribution.reinterpreted_batch_ndims)
    return distribution


class SafeDistributions(Messenger):
    """Swaps the distributions of a model's sites for those above, and keeps each site's value."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Tensor] = {}

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        message["fn"] = _safe_version(message["fn"])

    def _pyro_post_sample(self, message: dict[str, Any]) -> None:
        self.values[message["name"]] = message["value"]


class Softplus(SoftplusTransform):
    """Pyro's softplus transform, except on ``mps``, where Pyro's would round small values to zero."""

    def _call(self, x: Tensor) -> Tensor:
        return mps_ops.softplus(x) if x.is_mps else super()._call(x)

    def _inverse(self, y: Tensor) -> Tensor:
        if not y.is_mps:
            return super()._inverse(y)
        # Older releases of torch compute expm1 as exp - 1 on mps, so small values take a series.
        small, large = y.clamp(max=0.25), y.clamp(min=0.25)
        series = small.log() + small / 2 + small**2 / 24 - small**4 / 2880
        return torch.where(y < 0.25, series, super()._inverse(large))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._call(-x)


def use_accurate_softplus() -> None:
    """Replace the transform wherever Pyro or cell2location's import has registered it."""
    for registry in (biject_to, transform_to):
        for constraint in (constraints.positive, constraints.softplus_positive):
            if type(registry(constraint)) is SoftplusTransform:
                registry.register(constraint, lambda _: Softplus())
