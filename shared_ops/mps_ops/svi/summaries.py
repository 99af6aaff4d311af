"""The means, deviations and quantiles of the posterior: by formula, or from draws a block of elements at a time."""

from collections.abc import Callable, Collection
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from ..runtime import KernelGate, Library, with_commits
from ..special import softplus
from .model import CountModel, LogNormal, Sampler, Values

_DRAWS_AT_A_TIME = 2**22
_QUANTILES = 0.05, 0.95
# The kernel holds a row of draws in the registers of one SIMD group. Upstream's default is 1,000 draws.
_MAX_KERNEL_DRAWS = 1024
_LIBRARY = Library.from_files("bits.metal", "svi/summaries.metal", MAX_DRAWS=_MAX_KERNEL_DRAWS)


def _quantile_ranks(count: int) -> list[tuple[int, float]]:
    """Return the rank of the draw below each quantile, and how far the quantile lies from it to the next."""
    return [(int(rank), fraction) for rank, fraction in (divmod(level * (count - 1), 1) for level in _QUANTILES)]


def _plain(draws: Tensor) -> Tensor:
    count = draws.shape[1]
    # NumPy's sort is several times faster than torch's on the CPU.
    ordered = torch.from_numpy(np.sort(draws.numpy())) if draws.is_cpu else draws.sort().values
    mean = draws.mean(1, keepdim=True)
    quantiles = []
    for rank, fraction in _quantile_ranks(count):
        low, high = ordered[:, rank], ordered[:, min(rank + 1, count - 1)]
        quantiles.append(low + (high - low) * fraction)
    return torch.stack([mean[:, 0], (draws - mean).square_().mean(1).sqrt_(), *quantiles])


def _with_kernel(draws: Tensor) -> Tensor:
    (rows, count), out = draws.shape, draws.new_empty(4, len(draws))
    first, second = _quantile_ranks(count)
    _LIBRARY.launch("svi_describe", draws, out, rows, count, *first, *second, threads=32 * rows, group=128)
    return out


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Rows of the usual length and short ones, with ties and without."""
    draws = torch.from_numpy(np.random.default_rng(0).lognormal(1, 1, (5, 1000))).float()
    cases = draws, draws.round(), draws[:, :7], draws[:, :1]
    return [(_with_kernel if kernel else _plain)(case.contiguous().to(device)) for case in cases]


GATE = KernelGate("posterior summaries", _probe, tolerance=1e-5)


def _describe(draws: Tensor) -> Tensor:
    """Return the mean, the deviation and the quantiles of each row, as NumPy defines them, in shape (4, rows)."""
    has_kernel = draws.shape[1] <= _MAX_KERNEL_DRAWS and GATE.is_open(draws.device)
    return _with_kernel(draws) if has_kernel else _plain(draws)


@torch.no_grad()
def summarise(
    model: CountModel,
    parameters: Tensor,
    names: Collection[str],
    draws: int,
    on_block: Callable[[str, slice, Tensor], object],
) -> Values:
    """Draw from the posterior, and keep only the summaries.

    Args:
        model: The model.
        parameters: Its guide's parameters, of shape (2, size).
        names: Latent or derived sites.
        draws: The number of draws of each element.
        on_block: It is called with each block's site, its slice of the flattened elements, and their draws.

    Returns:
        For each site, its mean, deviation, and 5% and 95% quantiles, stacked in shape (4, rows, columns).
    """
    locations, scales = model.split(parameters[0]), model.split(softplus(parameters[1]))

    def draw(name: str, block: slice) -> Tensor:
        location, scale = locations[name].view(-1, 1)[block], scales[name].view(-1, 1)[block]
        noise = location.new_empty(len(location), draws).normal_()
        return torch.addcmul(location, noise, scale).exp_()

    sites = model.sites | model.derived_sites
    results = {name: parameters.new_empty(4, *sites[name].shape) for name in names}
    blocks = model.posterior_draws(names, Sampler(draw, draws, _DRAWS_AT_A_TIME // draws))
    for name, block, values in with_commits(blocks, model.device):
        results[name].view(4, -1)[:, block] = _describe(values)
        on_block(name, block, values)
    return results


@torch.no_grad()
def summarise_exactly(model: CountModel, parameters: Tensor, names: Collection[str]) -> Values:
    """Return what ``summarise`` approaches with ever more draws. It is meant for the CPU, and overwrites the scales.

    A derived site's quantiles are those of a log-normal with its mean and variance.
    """
    variances = parameters[1].copy_(softplus(parameters[1])).square_()
    locations = model.split(parameters[0])
    posterior = {name: LogNormal(locations[name], variance) for name, variance in model.split(variances).items()}
    posterior |= model.derived_posterior(posterior)
    results = {}
    for name in names:
        location, variance = posterior[name]
        mean, deviation, *quantiles = results[name] = location.new_empty(4, *location.shape)
        mean.copy_(posterior[name].mean)
        torch.expm1(variance, out=deviation).sqrt_().mul_(mean)
        for quantile, level in zip(quantiles, _QUANTILES, strict=True):
            torch.sqrt(variance, out=quantile).mul_(NormalDist().inv_cdf(level)).add_(location).exp_()
    return results
