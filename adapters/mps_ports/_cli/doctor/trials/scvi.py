"""cell2location's training, and that of scVI, whose kernels are generated."""

import functools
import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ....scvi import SCVIMPS, Cell2locationMPS
from ....scvi._traced_step.step import MIN_STEPS
from . import Steps, Timing, Work

_SPOTS, _GENES, _TYPES, _EPOCHS = 200, 300, 6, 20
WORK = f"{_EPOCHS} epochs of mapping {_TYPES} cell types onto {_SPOTS} spots with {_GENES} genes"
TOLERANCE = 1e-3
_MINIBATCHES = 16


def _train(model: Any, device: torch.device) -> list[Tensor]:
    """Train, and return each epoch's loss and the logarithms of the abundances and of the genes' sensitivities."""
    model.train(_EPOCHS, lr=0.02, accelerator=device.type, enable_progress_bar=False)
    medians = model.posterior_quantile(q=0.5, accelerator="cpu", use_median=True)
    losses = model.history["elbo_train"].to_numpy(float)
    return [torch.tensor(losses), *(torch.tensor(medians[site]).log() for site in ("w_sf", "m_g"))]


def _slide(spots: int, genes: int, types: int) -> tuple[Any, pd.DataFrame]:
    """Return generated counts as an ``AnnData``, and the signatures of their cell types."""
    from anndata import AnnData

    rng = np.random.default_rng(0)
    signatures = pd.DataFrame(rng.gamma(0.5, 1, (genes, types))).rename(index=str, columns=str)
    # Whatever the number of types, a count is 6 on average.
    abundances = rng.gamma(1, 12 / types, (spots, types))
    return AnnData(rng.poisson(abundances @ signatures.to_numpy().T).astype("float32")), signatures


def prepare(device: torch.device) -> tuple[Work, Work]:
    """Return stock's work on the CPU, and the port's on ``device``."""
    from cell2location.models import Cell2location  # It can be imported only after the port.

    adata, signatures = _slide(_SPOTS, _GENES, _TYPES)

    def work(cls: Any, place: torch.device) -> Work:
        cls.setup_anndata(adata)
        # Each device has its own random numbers, so the guide is made so narrow that they hardly matter.
        narrow = {"guide_kwargs": {"init_scale": 1e-6}}
        return functools.partial(_train, cls(adata, signatures, create_autoguide_kwargs=narrow), place)

    return work(Cell2location, torch.device("cpu")), work(Cell2locationMPS, device)


def mapping_steps(device: torch.device, tiny: bool) -> Timing:
    """Map onto a slide of a tenth of the lymph node's size."""
    from cell2location.models import Cell2location

    spots, genes, types = (20, 30, 3) if tiny else (1000, 4000, 34)
    adata, signatures = _slide(spots, genes, types)

    def on(cls: Any, place: torch.device) -> Steps:
        cls.setup_anndata(adata)
        return functools.partial(cls(adata, signatures).train, accelerator=place.type, enable_progress_bar=False)

    work = f"mapping {types} cell types onto {spots} spots with {genes} genes"
    return work, on(Cell2location, torch.device("cpu")), on(Cell2locationMPS, device)


def scvi_steps(device: torch.device, tiny: bool) -> Timing:
    """Train scVI in minibatches of the default size."""
    from scvi.model import SCVI

    cells, genes, hidden = (8, 20, 8) if tiny else (128, 2000, 128)
    adata, _ = _slide(_MINIBATCHES * cells, genes, _TYPES)

    def on(cls: Any, place: torch.device, more_epochs: int) -> Steps:
        cls.setup_anndata(adata)
        model, options = cls(adata, n_hidden=hidden), {"accelerator": place.type, "enable_progress_bar": False}
        return lambda count: model.train(count + more_epochs, train_size=1.0, batch_size=cells, **options)

    work = f"an epoch of {_MINIBATCHES} minibatches, each of {cells} cells with {genes} genes"
    # The port compiles its step only for a run that is long enough.
    return work, on(SCVI, torch.device("cpu"), 0), on(SCVIMPS, device, math.ceil(MIN_STEPS / _MINIBATCHES))
