"""cell2location's training."""

import functools
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ....scvi import Cell2locationMPS
from . import Work

_SPOTS, _GENES, _TYPES, _EPOCHS = 200, 300, 6, 20
WORK = f"{_EPOCHS} epochs of mapping {_TYPES} cell types onto {_SPOTS} spots with {_GENES} genes"
TOLERANCE = 1e-3


def _train(model: Any, device: torch.device) -> list[Tensor]:
    """Train, and return each epoch's loss and the logarithms of the abundances and of the genes' sensitivities."""
    model.train(_EPOCHS, lr=0.02, accelerator=device.type, enable_progress_bar=False)
    medians = model.posterior_quantile(q=0.5, accelerator="cpu", use_median=True)
    losses = model.history["elbo_train"].to_numpy(float)
    return [torch.tensor(losses), *(torch.tensor(medians[site]).log() for site in ("w_sf", "m_g"))]


def prepare(device: torch.device) -> tuple[Work, Work]:
    """Return stock's work on the CPU, and the port's on ``device``."""
    from anndata import AnnData
    from cell2location.models import Cell2location  # It can be imported only after the port.

    rng = np.random.default_rng(0)
    signatures = pd.DataFrame(rng.gamma(0.5, 1, (_GENES, _TYPES))).rename(index=str, columns=str)
    adata = AnnData(rng.poisson(rng.gamma(1, 2, (_SPOTS, _TYPES)) @ signatures.to_numpy().T).astype("float32"))

    def work(cls: Any, place: torch.device) -> Work:
        cls.setup_anndata(adata)
        # Each device has its own random numbers, so the guide is made so narrow that they hardly matter.
        narrow = {"guide_kwargs": {"init_scale": 1e-6}}
        return functools.partial(_train, cls(adata, signatures, create_autoguide_kwargs=narrow), place)

    return work(Cell2location, torch.device("cpu")), work(Cell2locationMPS, device)
