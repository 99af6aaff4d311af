"""``spatial.h5ad`` keeps all that its inputs held, and nothing of an earlier mapping."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from mps_recipes._shared.run import Run
from mps_recipes.slides import data, spatial_file, tissue
from mps_recipes.slides.subsets import subset
from slide_files import write_xenium


@pytest.fixture
def slide(tmp_path, monkeypatch):
    """A slide with something in every slot, whose first location is beside the tissue. It is in ``a.h5ad``."""
    monkeypatch.chdir(tmp_path)
    slide = tissue.generate()[0][:30, :20].copy()
    random = np.random.default_rng(0)
    slide.obs["in_tissue"] = [0] + [1] * 29
    slide.layers["logs"], slide.layers["dense"] = slide.X.log1p(), random.random((30, 20))
    slide.obsp["graph"], slide.varm["loadings"] = sparse.csr_matrix(random.random((30, 30))), random.random((20, 2))
    slide.uns["notes"] = {"stain": "H&E"}
    slide.raw = anndata.AnnData(random.random((30, 25)))
    slide.write_h5ad("a.h5ad")
    pd.DataFrame({"B": 1.5, "T": 2.5}, slide.var_names[2:]).to_csv("signatures.csv")
    return slide


def load(*paths):
    options = data.SpatialOptions(tuple(map(Path, paths)), cells_per_location=5)
    return data.load(options, data.ReferenceOptions(signatures=Path("signatures.csv")), quick=False)


def write(inputs, abundance):
    """Drop the last location and turn the genes round, as later steps may, and return the file that is written."""
    spatial = inputs.spatial
    spatial = subset(spatial, rows=np.arange(spatial.n_obs - 1), genes=np.arange(spatial.n_vars)[::-1])
    spatial.obsm["q05_cell_abundance_w_sf"] = confident = pd.DataFrame(abundance, spatial.obs_names)
    spatial.uns["mod"] = {"factor_names": list(abundance)}
    spatial_file.write(
        Run("test", quick=True, device="cpu", out=Path("out"), seed=0), spatial, confident, inputs.sources
    )
    return anndata.read_h5ad("out/spatial.h5ad")


def test_all_is_kept_though_training_holds_only_the_counts(slide):
    inputs = load("a.h5ad")
    assert ({*inputs.spatial.layers, *inputs.spatial.obsp} - {None}, inputs.spatial.raw) == (set(), None)
    result, expected = write(inputs, {"B": 0.5}), slide[1:-1, :1:-1]
    assert (result.layers["logs"] != expected.layers["logs"]).nnz == 0
    assert (result.obsp["graph"] != expected.obsp["graph"]).nnz == 0
    np.testing.assert_array_equal(result.layers["dense"], expected.layers["dense"])
    np.testing.assert_array_equal(result.varm["loadings"], expected.varm["loadings"])
    np.testing.assert_array_equal(result.raw.X, expected.raw.X)
    assert result.uns["notes"] == {"stain": "H&E"}


def test_several_inputs_keep_what_only_some_have(slide):
    write_xenium(slide[::-1].copy(), Path("run"))
    other = slide[5:].copy()
    del other.layers["dense"]
    other.write_h5ad("b.h5ad")
    result = write(load("a.h5ad", "run", "b.h5ad"), {"B": 0.5})
    for name, rows, expected in [("a", slice(29), slide[1:, :1:-1]), ("b", slice(59, None), other[:-1, :1:-1])]:
        assert (result[rows].layers["logs"] != expected.layers["logs"]).nnz == 0
        assert (result[rows].obsp["graph"] != expected.obsp["graph"]).nnz == 0
        rest = result.uns["inputs"][name]
        assert (rest["uns"]["notes"], list(rest["obs_names"])) == ({"stain": "H&E"}, list(result.obs_names[rows]))
        np.testing.assert_array_equal(rest["raw"]["X"], expected.raw.X)
        np.testing.assert_array_equal(rest["obsm"][tissue.TRUTH], expected.obsm[tissue.TRUTH])
    assert np.isnan(result.layers["dense"][29:]).all()
    np.testing.assert_array_equal(result.layers["dense"][:29], slide.layers["dense"][1:, :1:-1])


def test_a_result_that_is_mapped_again_gets_the_new_numbers(slide):
    slide.obs["T"] = 7.5
    slide.write_h5ad("a.h5ad")
    write(load("a.h5ad"), {"B": 0.5, "T": 1.5, "NK/T": 2.5})
    Path("out/spatial.h5ad").rename("first.h5ad")
    obs = write(load("first.h5ad"), {"B": 3.5, "T": 4.5}).obs
    assert obs.filter(regex="^[BTN]").mean().to_dict() == {"T": 7.5, "B": 3.5, "T_abundance": 4.5}


def test_an_input_that_changes_during_the_run_is_not_mixed_in(slide):
    inputs = load("a.h5ad")
    slide[::-1].write_h5ad("a.h5ad")
    with pytest.raises(ValueError, match="has changed during the run"):
        write(inputs, {"B": 0.5})
