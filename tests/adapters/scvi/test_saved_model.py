"""A checkpoint is read as data, whatever kind of table the user gave the model, and serves only its own counts."""

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from anndata import AnnData
from scipy import sparse

from helpers import Touches
from mps_ports.scvi import RegressionModelMPS, read_saved_model

NAMES = pd.Index(["a", "b"])
NAME_TYPES = [object, "category", "string[python]", "string[pyarrow]", pd.ArrowDtype(pyarrow.string())]


@pytest.mark.parametrize("dtype", ["float32", "Float64", "Int64", "Sparse[float]"])
def test_tables_are_read_as_they_were(tmp_path, dtype):
    indices = [*map(NAMES.astype, NAME_TYPES), pd.MultiIndex.from_arrays([NAMES, [1, 2]]), pd.Index([3, 7]), None]
    tables = [pd.DataFrame(np.eye(2), index, index).astype(dtype) for index in indices]
    torch.save({"tables": tables}, tmp_path / "model.pt")
    for found, table in zip(read_saved_model(tmp_path / "model.pt")["tables"], tables, strict=True):
        pd.testing.assert_frame_equal(found, table)


def train(counts, folder, epochs):
    adata = AnnData(counts, pd.DataFrame({"label": pd.Categorical(list("ababab"))}, list("uvwxyz")))
    RegressionModelMPS.setup_anndata(adata, labels_key="label")
    model = RegressionModelMPS(adata)
    model.train(epochs, checkpoint_dir=folder, accelerator="cpu")
    return model


def test_resuming_runs_no_pickled_code(tmp_path):
    counts, path = np.arange(30, dtype="float32").reshape(6, 5), tmp_path / "model.pt"
    train(counts, tmp_path, 1)
    content = torch.load(path, weights_only=False)
    content["attr_dict"]["init_params_"]["kwargs"] |= {"own": Touches(tmp_path / "ran"), "layer": torch.nn.Linear(1, 1)}
    torch.save(content, path)
    assert len(train(counts, tmp_path, 2).history["elbo_train"]) == 2
    content["attr_dict"]["checkpoint_"]["seed"] = Touches(tmp_path / "ran")
    torch.save(content, path)
    with pytest.raises(ValueError, match="pickled objects"):
        train(counts, tmp_path, 2)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_knows_its_counts_however_they_are_stored(tmp_path):
    counts = np.arange(30, dtype="float32").reshape(6, 5)
    train(counts, tmp_path, 1)
    for same in (sparse.csr_matrix(counts), sparse.csc_matrix(counts.astype("int32"))):
        assert len(train(same, tmp_path, 1).history["elbo_train"]) == 1
    with pytest.raises(ValueError, match="other rows, counts"):
        train(counts[:, ::-1].copy(), tmp_path, 2)
