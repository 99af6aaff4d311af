"""The gamma function and the gamma distribution, on every release of the ``mps`` backend."""

import math

import torch
from torch import Tensor

from ..runtime import torch_has
from .functions import in_blocks

# At least 95% of proposals are accepted, so all eight fail for fewer than one draw in 10^10.
_PROPOSALS = 8
_BLOCK = 2**19  # With this many draws at a time, each temporary takes 16 MB.
_TINY = torch.finfo(torch.float32).tiny


def lgamma(x: Tensor) -> Tensor:
    """Compute ``torch.lgamma`` for input with any strides.

    Through torch 2.11, torch's own ignores strides on ``mps``, in its gradient too.

    Args:
        x: A tensor of any shape.

    Returns:
        The logarithm of the absolute value of the gamma function, of the same shape. It is differentiable.
    """
    return x.contiguous().lgamma()


def digamma(x: Tensor) -> Tensor:
    """Compute ``torch.digamma`` for input with any strides, which torch's own ignores as it does in ``lgamma``.

    Args:
        x: A tensor of any shape.

    Returns:
        The derivative of ``lgamma``, of the same shape. It is differentiable.
    """
    return x.contiguous().digamma()


def _marsaglia_tsang(concentration: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw by Marsaglia and Tsang's rejection method, for a 1-D ``concentration``.

    All proposals are drawn at once, because asking whether any draw is still missing would make the host wait.
    """
    count = len(concentration)
    normal = concentration.new_empty(_PROPOSALS, count).normal_(generator=generator)
    log_uniform = (1 - concentration.new_empty(_PROPOSALS + 1, count).uniform_(generator=generator)).log_()
    is_small = concentration < 1
    d = concentration + is_small - 1 / 3
    # Each proposal is d (1 + t)^3.
    t = normal * (9 * d).rsqrt()
    # The log of the chance of acceptance is normal^2 / 2 + d (1 - (1 + t)^3 + 3 log(1 + t)). These are two forms of
    # it, divided by d. The series leaves out the terms that cancel for small t.
    series = -0.75 * t**4 * (1 - 0.8 * t + 2 / 3 * t * t)
    exact = 3 * (1 + t).log() - t * (3 - t * (1.5 - t))
    accepted = log_uniform[1:] < d * torch.where(t.abs() < 0.05, series, exact)
    first_accepted = accepted & (accepted.cumsum(0, dtype=torch.float32) == 1)
    draw = d * (1 + (t * first_accepted).sum(0)) ** 3
    # A draw for concentration + 1 is scaled down to one for a concentration below 1.
    return torch.where(is_small, draw * (log_uniform[0] / concentration).exp(), draw)


def draw_gamma(concentration: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Draw from Gamma(concentration, 1) in plain torch, as ``torch._standard_gamma`` does."""
    return in_blocks(lambda block: _marsaglia_tsang(block, generator).clamp_(min=_TINY), _BLOCK, concentration)


@torch.no_grad()
def sample_gamma(concentration: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Draw once from Gamma(concentration, 1) for each element.

    The work stays on the device even where torch has no sampler there, as on ``mps`` through 2.11.

    Args:
        concentration: The shape parameters, a floating-point tensor of any shape.
        generator: A generator on the same device. The default is that device's global one.

    Returns:
        Draws of the same shape and dtype, without a gradient. They are positive, or NaN where the concentration is
        not positive.

    Raises:
        TypeError: If ``concentration`` is not floating-point.
    """
    if not concentration.is_floating_point():
        raise TypeError(f"sample_gamma takes a floating-point tensor, not {concentration.dtype}.")
    flat = concentration.reshape(-1).to(torch.promote_types(concentration.dtype, torch.float32)).contiguous()
    draws = (torch._standard_gamma if torch_has(flat.device, "_standard_gamma") else draw_gamma)(flat, generator)
    draws = torch.where(flat > 0, draws.clamp_(min=torch.finfo(concentration.dtype).tiny), math.nan)
    return draws.to(concentration.dtype).view(concentration.shape)


def draw_dirichlet(concentration: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Draw shares along the last axis, as ``torch._sample_dirichlet`` does."""
    # Logarithms keep the shares right where small concentrations make every gamma draw underflow.
    uniform = 1 - concentration.new_empty(concentration.shape).uniform_(generator=generator)
    logs = sample_gamma(concentration + 1, generator).log() + uniform.log() / concentration
    limits = torch.finfo(logs.dtype)
    return logs.softmax(-1).clamp_(limits.tiny, 1 - limits.eps / 2)
