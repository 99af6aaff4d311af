"""Gamma functions, samplers, softplus, count likelihoods and a matrix product that is safe on every Mac."""

from .discrete import draw_binomial, draw_poisson
from .draw_gradients import dirichlet_gradient, gamma_gradient
from .gamma import digamma, draw_dirichlet, draw_gamma, lgamma, sample_gamma
from .matmul import UNSAFE_LENGTH, is_broadcast, is_view, matmul, matmul_into, with_short_sums, without_broadcast
from .negative_binomial import negative_binomial_log_prob
from .softplus import softplus

__all__ = [
    "UNSAFE_LENGTH",
    "digamma",
    "dirichlet_gradient",
    "draw_binomial",
    "draw_dirichlet",
    "draw_gamma",
    "draw_poisson",
    "gamma_gradient",
    "is_broadcast",
    "is_view",
    "lgamma",
    "matmul",
    "matmul_into",
    "negative_binomial_log_prob",
    "sample_gamma",
    "softplus",
    "with_short_sums",
    "without_broadcast",
]
