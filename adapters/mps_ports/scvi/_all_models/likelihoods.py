"""scvi-tools' likelihoods on a GPU. Each negative binomial goes through ``mps_ops.negative_binomial_log_prob``."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops import negative_binomial_log_prob

from ..._core.changes import Change
from ..._core.fallback import report_fast_path
from ..._core.wrapping import Method
from .._upstream import scvi_tools


def _plain(x: Tensor, mu: Tensor, theta: Tensor, eps: float, pi: Tensor | None = None, **_: object) -> Tensor:
    # As upstream, this keeps a count's log-probability finite where its mean has underflowed to zero.
    return negative_binomial_log_prob(x, mu + eps, theta, pi)


def _mixture(
    x: Tensor,
    mu_1: Tensor,
    mu_2: Tensor,
    theta_1: Tensor,
    theta_2: Tensor | None,
    pi_logits: Tensor,
    eps: float,
    **_: object,
) -> Tensor:
    first, second = _plain(x, mu_1, theta_1, eps), _plain(x, mu_2, theta_1 if theta_2 is None else theta_2, eps)
    return torch.logaddexp(first + F.logsigmoid(pi_logits), second + F.logsigmoid(-pi_logits))


_signature = functools.cache(inspect.signature)


def _on_gpu(fused: Callable[..., Tensor]) -> Method:
    """Return a wrapper that takes the place of upstream's function on a GPU. The op has no gradient in the counts."""

    def wrapper(upstream: Method, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, Tensor) or x.is_cpu or x.requires_grad:
            return upstream(x, *args, **kwargs)
        call = _signature(upstream).bind(x, *args, **kwargs)
        call.apply_defaults()
        report_fast_path("scvi", f"The likelihood {upstream.__name__}", "the fused negative binomial")
        return fused(**call.arguments)

    return wrapper


def table() -> list[Change]:
    wrappers = {
        scvi_tools.LOG_NB: _on_gpu(_plain),
        scvi_tools.LOG_ZINB: _on_gpu(_plain),
        scvi_tools.LOG_MIXTURE_NB: _on_gpu(_mixture),
    }
    return list(scvi_tools.wrapping("The likelihood", wrappers))
