"""Folders that the real spatialdata-io has read and stored give the same slides as they do when read directly."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

from mps_recipes.slides import data, tissue
from mps_recipes.slides.formats import Request
from slide_files import write_segmented_cells, write_space_ranger, write_visium_hd, write_xenium

spatialdata_io = pytest.importorskip("spatialdata_io")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def spatial(tmp_path, monkeypatch):
    """A generated slide. The current folder has signatures of its genes."""
    monkeypatch.chdir(tmp_path)
    slide, reference = tissue.generate()
    reference.to_df().groupby(reference.obs["cell_type"], observed=True).mean().T.to_csv("signatures.csv")
    return slide


def assert_same_slide(folder, cells, bin_size=None, table=None):
    def load(path, **request):
        slides = data.SpatialOptions((Path(path),), Request("--spatial", bin_size=bin_size, **request))
        return data.load(slides, data.ReferenceOptions(signatures=Path("signatures.csv")), quick=False).spatial

    direct, stored = load(folder), load("store.zarr", table=table)
    pd.testing.assert_frame_equal(stored.to_df(), direct.to_df(), check_names=False)
    np.testing.assert_allclose(stored.obsm["spatial"], direct.obsm["spatial"], atol=1e-9)
    assert set(stored.obs[data.EXPECTED_CELLS]) == set(direct.obs[data.EXPECTED_CELLS]) == {cells}


def test_visium_goes_through_the_command(spatial, recipe):
    write_space_ranger(spatial, Path("run"))
    spatialdata_io.visium("run", dataset_id="node").write("store.zarr")
    assert_same_slide("run", cells=30)
    files = ("--spatial", "store.zarr", "--signatures", "signatures.csv", "--out", "out")
    assert recipe("cell2location", *files, "--quick", "--epochs", 2, "--device", "cpu") is None
    assert len(pd.read_csv("out/abundance.csv")) == spatial.n_obs


def test_visium_hd_with_its_bins_and_its_cells(spatial):
    write_visium_hd(spatial, Path("run"))
    write_segmented_cells(spatial, Path("run"))
    with h5py.File("run/outs/feature_slice.h5", "w") as file:
        file.attrs["metadata_json"] = json.dumps({"hd_layout_json": json.dumps({"file_format": "1.0"})})
    spatialdata_io.visium_hd("run/outs", dataset_id="node", load_segmentations_only=False).write("store.zarr")
    assert_same_slide("run", cells=3.2)
    assert_same_slide("run", cells=0.81, bin_size=8)
    assert_same_slide("run/outs/segmented_outputs", cells=1, table="cell_segmentations")


def test_xenium(spatial):
    write_xenium(spatial, Path("run"))
    Path("run/experiment.xenium").write_text(json.dumps({"analysis_sw_version": "xenium-1.2.0", "pixel_size": 0.2}))
    with zarr.storage.ZipStore("run/cells.zarr.zip", mode="w") as masks:
        zarr.group(masks)
    parts = ["cells_boundaries", "nucleus_boundaries", "cells_labels", "nucleus_labels", "transcripts"]
    left_out = dict.fromkeys([*parts, "morphology_mip", "morphology_focus", "aligned_images"], False)
    spatialdata_io.xenium("run", cells_as_circles=True, **left_out).write("store.zarr")
    assert_same_slide("run", cells=1)
