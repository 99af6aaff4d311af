"""Gamma functions, samplers, softplus, count likelihoods and a matrix product that is safe on every Mac."""

from .discrete import draw_poisson
from .gamma import digamma, lgamma, sample_gamma
from .matmul import UNSAFE_LENGTH, matmul
from .missing import missing_operators
from .negative_binomial import negative_binomial_log_prob
from .softplus import softplus

__all__ = [
    "UNSAFE_LENGTH",
    "digamma",
    "draw_poisson",
    "lgamma",
    "matmul",
    "missing_operators",
    "negative_binomial_log_prob",
    "sample_gamma",
    "softplus",
]
