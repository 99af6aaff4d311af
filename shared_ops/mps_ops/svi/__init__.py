"""Stochastic variational inference for models of counts, without a probabilistic programming library.

Every latent variable has a gamma prior and a log-normal posterior. A model subclasses ``CountModel``, reads its
data through ``Counts``, and is trained by ``Fit``. This folder needs NumPy and SciPy.
"""

from .adam import Adam
from .counts import COUNTS_PER_LAUNCH, SPARSE_DENSITY, Counts, CountStatistics, DenseCounts, StreamedCounts
from .fast_adam import FastAdam
from .fit import Fit
from .minibatches import Minibatch, plan_minibatches
from .model import CountModel, Gamma, Gradient, one_hot
from .schedule import Schedule
from .sparse_counts import SparseCounts
from .state import Optimiser, State
from .summaries import summarise, summarise_exactly

__all__ = [
    "COUNTS_PER_LAUNCH",
    "SPARSE_DENSITY",
    "Adam",
    "CountModel",
    "CountStatistics",
    "Counts",
    "DenseCounts",
    "FastAdam",
    "Fit",
    "Gamma",
    "Gradient",
    "Minibatch",
    "Optimiser",
    "Schedule",
    "SparseCounts",
    "State",
    "StreamedCounts",
    "one_hot",
    "plan_minibatches",
    "summarise",
    "summarise_exactly",
]
