"""Sizes that do not fit together are refused before any kernel could run past its tensors."""

import numpy as np
import pytest

from mps_ops import cell2location, svi
from mps_ops.cell2location.genes import TRIAL_PRIORS

GAMMA = svi.Gamma(1.0, 1.0)
KEYS = np.arange(6) % 2


def mapping(device, batches=KEYS):
    priors = cell2location.MappingPriors(GAMMA, 3.0, GAMMA, 7.0, 5, 1.0, 5.0, GAMMA, 20.0, TRIAL_PRIORS)
    return cell2location.MappingModel(np.ones((2, 5)), batches, 2, priors, device)


def regression(device, batches=KEYS):
    priors = cell2location.RegressionPriors(GAMMA, GAMMA, TRIAL_PRIORS)
    return cell2location.RegressionModel(5, np.stack([0 * batches, batches], 1), [1, 2], priors, device)


def fit(model, shape=(6, 5), keys=KEYS, storage=svi.DenseCounts, stated_shape=None):
    statistics = svi.CountStatistics(*(stated_shape or shape), int(np.prod(shape)), 1)
    return svi.Fit(model, storage(np.ones(shape), statistics, keys, model.device), svi.Adam(), True)


def step(model, rows, keys):
    fit(model).step(*svi.plan_minibatches([np.array(rows)], 6, keys, model.rows_per_group, model.device))


MISTAKES = {
    "fewer genes": lambda make, device: fit(make(device), (6, 4)),
    "more genes": lambda make, device: fit(make(device), (6, 70), storage=svi.SparseCounts),
    "fewer rows": lambda make, device: fit(make(device), (4, 5), KEYS[:4]),
    "other keys": lambda make, device: fit(make(device), keys=KEYS + 1, storage=svi.SparseCounts),
    "other statistics": lambda make, device: fit(make(device), (6, 70), stated_shape=(6, 5)),
    "a batch too large": lambda make, device: make(device, KEYS + 1),
    "a negative batch": lambda make, device: make(device, KEYS - 1),
    "a negative row": lambda make, device: step(make(device), [-2, 1], KEYS),
    "a minibatch of other data": lambda make, device: step(make(device), [8], np.zeros(9, int)),
}


@pytest.mark.parametrize("make", [mapping, regression])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_sizes_that_differ_are_refused(mps, make, mistake):
    with pytest.raises(ValueError, match=r"shape|keys|must be numbers|outside"):
        MISTAKES[mistake](make, mps)
