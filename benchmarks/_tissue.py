"""Generated counts of the shapes that cell2location's users have."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy import sparse

TYPES = 34
_ROWS_AT_A_TIME = 1024


def _sampler() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _gamma(concentration: float, *shape: int) -> torch.Tensor:
    return torch._standard_gamma(torch.full(shape, concentration, device=_sampler())) / concentration


def _counts(rows: int, mean: Callable[[slice], torch.Tensor], obs: dict[str, np.ndarray]) -> AnnData:
    """Negative binomial draws, sparse from the start."""
    blocks = []
    for start in range(0, rows, _ROWS_AT_A_TIME):
        expected = mean(slice(start, start + _ROWS_AT_A_TIME))
        block = torch.poisson(expected * _gamma(8.0, *expected.shape)).to_sparse_csr()
        parts = block.values(), block.col_indices().int(), block.crow_indices().int()
        blocks.append(sparse.csr_matrix(tuple(part.cpu().numpy() for part in parts), shape=expected.shape))
    table = pd.DataFrame({name: pd.Categorical(codes.astype(str)) for name, codes in obs.items()})
    adata = AnnData(sparse.vstack(blocks, format="csr"), table.rename(index=str))
    print(f"{rows:,} x {adata.n_vars:,} counts, {adata.X.nnz / rows / adata.n_vars:.0%} of them above zero")
    return adata


def _signatures(genes: int) -> torch.Tensor:
    torch.manual_seed(0)
    signatures = _gamma(1.0, TYPES, genes) * (1.5 * torch.randn(genes, device=_sampler())).exp()
    return signatures * 2500 / signatures.sum(1, keepdim=True)


def slide(spots: int, genes: int, counts_per_spot: float) -> tuple[AnnData, pd.DataFrame]:
    signatures, cells = _signatures(genes), _gamma(0.3, spots, TYPES) * counts_per_spot / 2500 / TYPES
    adata = _counts(spots, lambda rows: cells[rows] @ signatures, {"sample": np.zeros(spots, int)})
    return adata, pd.DataFrame(signatures.T.cpu().numpy(), adata.var_names).rename(columns="type {}".format)


def reference(cells: int, genes: int) -> AnnData:
    """Like the tutorial's: 23 batches from two methods."""
    random, signatures = np.random.default_rng(0), _signatures(genes)
    labels, batches = random.integers(TYPES, size=cells), random.integers(23, size=cells)
    obs = {"label": labels, "batch": batches, "method": batches % 2}
    return _counts(cells, lambda rows: signatures[labels[rows]], obs)
