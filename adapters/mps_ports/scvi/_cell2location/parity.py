"""Check the op core's description of a model against upstream's own code, one site at a time."""

import functools
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from scvi import REGISTRY_KEYS
from scvi.model.base import BaseModelClass
from torch import Tensor
from torch.distributions import biject_to

from ..._core.fallback import NotCovered, require_covered
from ..._core.parity import require_parity
from .description import batch_without_counts, describe, stock_class
from .distributions import NegativeBinomial, SafeDistributions

_ROWS_TO_CHECK = 8
_COUNTS = "data_target"
# Logarithms are compared, so that a small number matters as much as a large one. They may differ by 1e-4.
_TOLERANCE, _FLOOR = 1e-5, 10.0


def _logs(*values: Tensor | float) -> list[Tensor]:
    """Return the logarithms of some numbers and tensors, broadcast to one shape."""
    return [each.double().log() for each in torch.broadcast_tensors(*(torch.as_tensor(v).cpu() for v in values))]


def _traced_site(name: str, node: dict[str, Any]) -> list[Tensor]:
    """Return a site's concentration, mean, value and scale. For a prior, the value is that of its transform."""
    distribution = node["fn"]
    value = node["value"] if name == _COUNTS else biject_to(distribution.support)(node["value"])
    has_shape = distribution.shape() == value.shape
    while type(distribution) is dist.Independent:
        distribution = distribution.base_dist
    is_expected = isinstance(distribution, NegativeBinomial if name == _COUNTS else (dist.Gamma, dist.Exponential))
    require_covered(is_expected and has_shape and node["mask"] is None, "it is of another kind")
    return _logs(getattr(distribution, "concentration", 1.0), distribution.mean, value, node["scale"])


class _Comparison:
    """Both versions of a model, on a few rows with made-up counts and values of the latent sites."""

    def __init__(self, model: BaseModelClass) -> None:
        self._model, self._source, self.ours = model, model.module.model, describe(model, model.device)
        count, random = min(_ROWS_TO_CHECK, self._source.n_obs), np.random.default_rng(0)
        self._chosen = np.unique(np.linspace(0, model.adata.n_obs - 1, count).astype(np.int64))
        self._rows, rows = torch.from_numpy(self._chosen).to(self.ours.device), len(self._chosen)
        self._values = {
            name: self.ours.tensor(random.uniform(0.5, 2, (rows, site.shape[1]) if site.is_local else site.shape))
            for name, site in self.ours.sites.items()
        }
        self._counts = self.ours.tensor(np.rint(random.lognormal(1, 3, (rows, self.ours.genes))))

    @functools.cached_property
    def described(self) -> dict[str, list[Tensor]]:
        """What ``traced`` should give for each site."""
        ours, values, rows = self.ours, self._values, self._rows
        scale = self._source.n_obs / len(rows)
        mean = functools.reduce(torch.mul, (left @ right for left, right in ours.mean_factors(values, rows)))
        dispersion = ours.dispersions(values).cpu()[ours.dispersion_rows(self._chosen)]
        return {
            **{name: _logs(value) for name, value in ours.derived(values).items()},
            **{
                name: _logs(*prior, values[name].exp(), scale if ours.sites[name].is_local else 1)
                for name, prior in ours.priors(values, rows).items()
            },
            _COUNTS: _logs(dispersion, mean, self._counts, scale),
        }

    @functools.cached_property
    def nodes(self) -> dict[str, dict[str, Any]]:
        """The sites of a run of upstream's model, in its order."""
        batch = batch_without_counts(self._model, self._chosen) | {REGISTRY_KEYS.X_KEY: self._counts.clone()}
        arguments, named = self._model.module._get_fn_args_from_batch(batch)
        source, conditioned = self._source, poutine.condition(data=self._values)
        with poutine.trace() as tracer, conditioned, SafeDistributions(), source.priors_of(self._rows):
            stock_class(source).forward(source, *arguments, **named)
        nodes = prune_subsample_sites(tracer.trace).nodes
        others = ", ".join(sorted(nodes.keys() ^ self.described.keys()))
        require_covered(not others, f"upstream's model has changed: it has other sites ({others})")
        return nodes

    def traced(self, name: str) -> list[Tensor]:
        """Return the numbers that define a site in upstream's model."""
        node = self.nodes[name]
        if name in self.ours.derived_sites:
            return _logs(node["value"].expand_as(self.described[name][0]))
        return _traced_site(name, node)


@torch.no_grad()
def verified_sites(model: BaseModelClass) -> list[str]:
    """Run upstream's model on a few rows, and require each of its distributions to be the described one.

    Returns:
        The names of the latent and deterministic sites, in upstream's order.

    Raises:
        NotCovered: If a site differs. The message names it.
    """
    both = _Comparison(model)
    require_parity(lambda: len(both.described), lambda: len(both.nodes), 0, model.device)
    for name in both.nodes:
        sides = functools.partial(both.described.get, name), functools.partial(both.traced, name)
        try:
            require_parity(*sides, _TOLERANCE, model.device, _FLOOR)
        except NotCovered as reason:
            raise NotCovered(f"upstream's model has changed at the site {name}") from reason
    return [name for name in both.nodes if name != _COUNTS]
