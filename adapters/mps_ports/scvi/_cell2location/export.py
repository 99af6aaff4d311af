"""The summaries of ``sample_posterior``, taken from the guide's parameters without running the model."""

import math
import operator

import numpy as np
import torch
from anndata import AnnData
from scvi.model.base import BaseModelClass
from tqdm.auto import tqdm

from mps_ops import svi

from ..._core.fallback import require_covered
from .._upstream.scvi_tools import torch_device
from .description import describe
from .guide import GuideParameters, check_guide
from .parity import verified_sites

_SUMMARIES = ("post_sample_means", "post_sample_stds", "post_sample_q05", "post_sample_q95")


def posterior_summaries(
    model: BaseModelClass,
    exact: bool,
    accelerator: str,
    device: int | str | list[int] = "auto",
    adata: AnnData | None = None,
    indices: np.ndarray | None = None,
    num_samples: int = 1000,
    return_sites: list[str] | None = None,
    exclude_vars: list[str] | None = None,
    show_progress: bool = True,
    batch_size: int | None = None,
    summary_frequency: int | None = None,
    return_samples: bool = False,
    **others: object,
) -> dict[str, dict[str, np.ndarray]]:
    """Do the work of upstream's ``sample_posterior``, whose arguments these are but for ``exact``.

    With ``exact``, the summaries are those of the guide's log-normals, and nothing is drawn.
    The op core sizes the blocks of draws itself, so ``batch_size`` and ``summary_frequency`` have no effect.

    Returns:
        For each summary and each site, an array of the site's shape. With ``return_samples``, "posterior_samples" has
        the draws, which add a first axis.

    Raises:
        NotCovered: If the model, the guide or an argument needs Pyro.
    """
    if operator.index(num_samples) < 1:
        raise ValueError(f"num_samples must be at least 1, not {num_samples}.")
    given = [name for name, value in others.items() if value is not None and value is not False]
    require_covered(not given, f"it was given {' and '.join(given)}")
    require_covered(adata is None or adata is model.adata, "it was given other data")
    # The draws of all rows could take far more memory than those that were asked for.
    require_covered(not return_samples or indices is None, "it was given return_samples and indices")
    check_guide(model)
    names = verified_sites(model)
    names = [name for name in names if name in (names if return_sites is None else return_sites)]
    names = [name for name in names if name not in (exclude_vars or ())]
    target = torch_device(accelerator, device)
    # The formulas are quick on the host, and there the results need no second copy.
    description = describe(model, torch.empty(0, device="cpu" if exact else target).device)
    guide = GuideParameters(model, description)
    model.to_device(target)

    sites = description.sites | description.derived_sites
    local = [name for name in names if sites[name].is_local]
    draws = {name: np.empty((num_samples, *sites[name].shape), "float32") for name in names if return_samples}

    def on_block(name: str, block: slice, values: torch.Tensor) -> None:
        if return_samples:
            draws[name].reshape(num_samples, -1)[:, block] = values.cpu().numpy().T
        bar.update(len(values))

    if exact:
        results = svi.summarise_exactly(description, guide.joined(), names)
    else:
        total = sum(math.prod(sites[name].shape) for name in names)
        with tqdm(
            desc="Sampling the posterior", total=total, unit=" values", unit_scale=True, disable=not show_progress
        ) as bar:
            results = svi.summarise(description, guide.joined(), names, num_samples, on_block)
    # Upstream lists the local sites first.
    arrays = {name: results.pop(name).cpu().numpy() for name in dict.fromkeys([*local, *names])}
    if indices is not None:
        arrays |= {name: arrays[name][:, indices] for name in local}
    summaries = {summary: {name: array[i] for name, array in arrays.items()} for i, summary in enumerate(_SUMMARIES)}
    return summaries | ({"posterior_samples": {name: draws[name] for name in arrays}} if return_samples else {})
