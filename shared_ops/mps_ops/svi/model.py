"""A model of counts whose latent variables have gamma priors and log-normal posteriors.

A *site* is one latent variable, which is a matrix. All sites lie one after another in one flat vector, so that a
single launch can draw or update them all. A *local* site has a row for each row of the counts. The others are
*global*.
"""

import abc
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .._broadcast import slices
from .counts import Counts
from .minibatches import Minibatch

# One number, or an array with one for each row of a site.
Numbers = float | np.ndarray
# A matrix for each site, by name.
Values = dict[str, Tensor]


class Gamma(NamedTuple):
    """The parameters of a gamma distribution, whose mean is ``concentration / rate``."""

    concentration: Numbers
    rate: Numbers


class Term(NamedTuple):
    """``factor * parent ** power``, where the parent is a site with one element or with one for each row."""

    factor: Numbers
    parent: str | None = None
    power: float = 1.0


class Site(NamedTuple):
    """A latent matrix. ``prior`` is the concentration and the mean of a global site's gamma prior.

    A local site has no ``prior`` here, because its model computes that itself.
    """

    shape: tuple[int, int]
    prior: tuple[Term, Term] | None = None

    @property
    def is_local(self) -> bool:
        return self.prior is None


def gamma_site(rows: int, columns: int, prior: Gamma) -> Site:
    """A site whose prior depends on no other site."""
    return Site((rows, columns), (Term(prior.concentration), Term(prior.concentration / prior.rate)))


def exponential_site(rows: int, columns: int, rate: str) -> Site:
    """A site with an exponential prior, whose rate is the site named ``rate``."""
    return Site((rows, columns), (Term(1.0), Term(1.0, rate, -1)))


def hierarchical_site(rows: int, columns: int, mean: str, relative_deviation: str) -> Site:
    """A site with a gamma prior, whose mean and coefficient of variation are the named sites."""
    return Site((rows, columns), (Term(1.0, relative_deviation, -2), Term(1.0, mean)))


class Draw(NamedTuple):
    """One draw of all sites from the guide, as flat vectors of the model's size."""

    logs: Tensor
    values: Tensor
    # Minus the guide's log-density at ``logs``.
    neg_log_q: Tensor


class Gradient:
    """The ELBO at one draw, and its derivative in the logarithm of each drawn value.

    Attributes:
        of_logs: The derivatives, of shape (size,). They leave out the guide's entropy, which an optimiser adds.
        weights: How much each element's entropy counts in the ELBO, of shape (size,). That is 1 in a global site,
            the minibatch's likelihood scale in one of its rows, and 0 in any other row.
        elbo: The estimate, of shape (1,).
        shared: One view of the global sites' derivatives and the ELBO. Processes that each hold some of the rows
            need to sum only this.
    """

    def __init__(self, model: "CountModel") -> None:
        storage = torch.zeros(model.size + 1, dtype=model.dtype, device=model.device)
        self.of_logs, self.elbo, self.shared = storage[:-1], storage[-1:], storage[model.local_size :]
        self.weights = torch.ones_like(self.of_logs)


class ModelKernels(Protocol):
    """The launches that are particular to one model."""

    def __call__(self, minibatch: Minibatch, step: int) -> Tensor:
        """Compute the likelihood and the local sites' priors, and return a vector that sums to their ELBO terms.

        This sets the gradient and the weights of the local sites, and adds to the gradient of the global ones.
        ``step`` seeds any estimate that is random.
        """


class LogNormal(NamedTuple):
    """The mean and the variance of the logarithm of each of a site's elements."""

    location: Tensor
    variance: Tensor

    @property
    def mean(self) -> Tensor:
        return torch.add(self.location, self.variance, alpha=0.5).exp_()


class Sampler(NamedTuple):
    """Draws from the guide, for an export."""

    # Given a site and a slice of its flattened elements, this returns draws of shape (elements, samples).
    draw: Callable[[str, slice], Tensor]
    samples: int
    elements_per_block: int


class CountModel(abc.ABC):
    """What training needs to know of a model. A subclass owns its sites, its kernels and their check.

    Args:
        sites: The latent variables, with the local ones first.
        keys: A number for each row of the counts, of shape (rows,). A minibatch's rows are grouped by it.
        genes: The number of columns of the counts.
        device: Where training runs.
        dtype: float32, or float64 for a reference on the CPU.
    """

    # The rows with one key are padded to a multiple of this, so that a threadgroup meets only one key.
    rows_per_group = 1

    def __init__(
        self, sites: dict[str, Site], keys: np.ndarray, genes: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.sites, self.keys, self.genes, self.device, self.dtype = sites, keys, genes, device, dtype
        self._sizes = [math.prod(site.shape) for site in sites.values()]
        self.offsets = dict(zip(sites, itertools.accumulate(self._sizes, initial=0), strict=False))
        self.size = sum(self._sizes)
        self.local_size = sum(math.prod(site.shape) for site in sites.values() if site.is_local)
        # The sites that upstream computes from the latent ones, and which an export reports too.
        self.derived_sites: dict[str, Site] = {}
        self._prior_factors = {
            name: [self.column(term.factor, site.shape[0]) for term in site.prior]
            for name, site in sites.items()
            if site.prior
        }

    def tensor(self, array: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        """Copy ``array`` to the model's device, by default in the model's dtype."""
        return torch.tensor(np.ascontiguousarray(array), dtype=dtype or self.dtype).to(self.device)

    def column(self, numbers: Numbers, rows: int) -> Tensor:
        """Return ``numbers`` as a tensor of shape (rows, 1)."""
        return self.tensor(np.broadcast_to(np.reshape(numbers, (-1, 1)), (rows, 1)))

    def split(self, flat: Tensor) -> Values:
        """Return a view of each site in a flat vector."""
        pieces = zip(self.sites.items(), flat.split(self._sizes), strict=True)
        return {name: piece.view(site.shape) for (name, site), piece in pieces}

    def select(self, flat: Tensor, rows: Tensor) -> Values:
        """Return all sites of a flat vector, with only these rows of the local ones."""
        return {
            name: value.index_select(0, rows) if self.sites[name].is_local else value
            for name, value in self.split(flat).items()
        }

    def priors(self, values: Values, rows: Tensor) -> dict[str, tuple[Tensor, ...]]:
        """Return the concentration and the mean of each site's prior. A subclass adds its local sites."""
        return {
            name: tuple(
                factor if term.parent is None else factor * values[term.parent] ** term.power
                for factor, term in zip(factors, self.sites[name].prior or (), strict=True)
            )
            for name, factors in self._prior_factors.items()
        }

    def derived(self, values: Values) -> Values:
        """Compute the derived sites from the latent ones."""
        return {}

    def derived_posterior(self, posterior: dict[str, LogNormal]) -> dict[str, LogNormal]:
        """Return the log-normals that have the derived sites' means and variances, given the latent sites'."""
        return {}

    def posterior_draws(self, names: Collection[str], sampler: Sampler) -> Iterator[tuple[str, slice, Tensor]]:
        """Yield each named site in blocks: its name, a slice of its flattened elements, and their draws."""
        for name in names:
            for block in slices(math.prod(self.sites[name].shape), sampler.elements_per_block):
                yield name, block, sampler.draw(name, block)

    @abc.abstractmethod
    def mean_factors(self, values: Values, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return pairs of shapes (rows, k) and (k, genes). The counts' mean is the product of their matrix products."""

    @abc.abstractmethod
    def dispersions(self, values: Values) -> Tensor:
        """Return the negative binomial's dispersions, of shape (any, genes)."""

    @abc.abstractmethod
    def dispersion_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the row of ``dispersions`` that serves each of these rows of the counts."""

    @abc.abstractmethod
    def plain_likelihood(self, values: Values, counts: Counts, minibatch: Minibatch, step: int) -> Tensor:
        """Return the minibatch's log-likelihood, which autograd can differentiate once."""

    @abc.abstractmethod
    def has_kernels(self, storage: type[Counts]) -> bool:
        """Whether kernels serve this model on its device. The first call runs their check."""

    @abc.abstractmethod
    def kernels(self, draw: Draw, gradient: Gradient, counts: Counts) -> ModelKernels:
        """Prepare the launches that read ``draw`` and write ``gradient`` at every step."""

    @abc.abstractmethod
    def scratch_bytes(self, rows: int) -> int:
        """Return a generous estimate of what the kernels allocate for a step of this many rows."""


def require_codes(codes: np.ndarray, levels: int | np.ndarray, name: str) -> None:
    """Raise a ValueError unless all codes are 0 or more and below ``levels``. Kernels use them as indices."""
    if ((codes < 0) | (codes >= levels)).any():
        raise ValueError(
            f"The {name} must be numbers from 0 to below {levels}, but reach {codes.min()} and {codes.max()}."
        )


def one_hot(indices: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Return a matrix of shape (rows, size) with a 1 at each of a row's ``indices``, which have shape (rows, any)."""
    return (indices.unsqueeze(2) == torch.arange(size, device=indices.device)).to(dtype).sum(1)
