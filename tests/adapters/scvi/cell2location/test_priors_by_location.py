"""``N_cells_per_location`` with a number for each location."""

import numpy as np
import pyro
import pytest
import torch
from cell2location.models import Cell2location

from mps_ports.scvi import Cell2locationMPS

CELLS = np.arange(41) % 13 * 2.0
PRIOR = np.maximum(CELLS, 0.1)[:, None]


def prior_of(model, rows):
    """Return the mean of the prior that the Pyro model has for these rows."""
    batch = next(iter(model._make_data_loader(model.adata, indices=rows)))
    arguments, _ = model.module.cpu()._get_fn_args_from_batch(batch)
    return pyro.poutine.trace(model.module.model).get_trace(*arguments).nodes["n_s_cells_per_location"]["fn"].mean


def test_an_array_a_column_and_a_series_in_another_order(build, adata):
    adata.obs["nuclei"] = CELLS
    for cells in (list(CELLS), CELLS[:, None], adata.obs["nuclei"][::-1], adata.obs[["nuclei"]]):
        model = build(Cell2locationMPS, N_cells_per_location=cells)
        np.testing.assert_allclose(prior_of(model, [30, 2, 13]), PRIOR[[30, 2, 13]], rtol=1e-6)


@pytest.mark.parametrize("cells", [CELLS[1:], -CELLS, CELLS * np.nan, CELLS * 0, np.full(41, "many")])
def test_bad_numbers_are_named(build, cells):
    with pytest.raises(ValueError, match=r"N_cells_per_location (needs a number for each of 41|must hold numbers)"):
        build(Cell2locationMPS, N_cells_per_location=cells)


def test_it_trains_fused_and_is_saved_in_a_file_that_stock_loads(build, adata, fused_steps, tmp_path):
    model = build(Cell2locationMPS, N_cells_per_location=CELLS)
    model.train(2, batch_size=30, checkpoint_dir=tmp_path)
    assert len(fused_steps) == 4
    np.testing.assert_allclose(prior_of(Cell2locationMPS.load(tmp_path, adata), [30, 2]), PRIOR[[30, 2]], rtol=1e-6)
    stock = Cell2location.load(str(tmp_path), adata, accelerator="cpu")
    torch.testing.assert_close(stock.module.guide.median()["w_sf"], model.module.guide.median()["w_sf"].cpu())
    with pytest.raises(ValueError, match="numbers of cells"):
        build(Cell2locationMPS, N_cells_per_location=CELLS[::-1]).train(3, checkpoint_dir=tmp_path)
