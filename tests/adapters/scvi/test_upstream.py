"""A release that drops a private name costs the fast path, with a warning, and not the import."""

import numpy as np
import pytest
import scvi
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from pyro.optim import PyroOptim

import mps_ports
from helpers import python_with_mps
from mps_ports._core.fallback import FALLBACKS
from mps_ports.scvi import RegressionModelMPS
from stock_cell2location import losses


def rename(monkeypatch, kind, name, *users):
    """Rename an attribute in the methods that use it, as a new release might."""
    if name in vars(kind):
        monkeypatch.setattr(kind, f"{name}_2", vars(kind)[name], raising=False)
        monkeypatch.delattr(kind, name)
    for owner in (kind, *users):
        for member in vars(owner).values():
            function = getattr(member, "fget", member)
            if name in (names := getattr(getattr(function, "__code__", None), "co_names", ())):
                renamed = tuple(f"{each}_2" if each == name else each for each in names)
                monkeypatch.setattr(function, "__code__", function.__code__.replace(co_names=renamed))


@pytest.mark.parametrize(("kind", "name"), [(_TrainingEpochLoop, "_batches_that_stepped"), (PyroOptim, "_get_optim")])
def test_a_renamed_attribute_costs_the_fused_step(build, monkeypatch, fused_steps, kind, name):
    rename(monkeypatch, kind, name, _FitLoop, _LoggerConnector)
    model = build(RegressionModelMPS)
    model.train(2, accelerator="cpu")
    assert (fused_steps, np.isfinite(losses(model)).sum()) == ([], 2)
    assert FALLBACKS["scvi", "Training"][0].endswith(name)


def test_a_missing_function_is_left_out_of_the_patch(monkeypatch):
    monkeypatch.delattr(scvi.distributions._negative_binomial, "log_mixture_nb")
    with mps_ports.patch("scvi"):
        assert FALLBACKS["scvi", "The likelihood"][0].endswith("log_mixture_nb")


WITHOUT_PRIVATE_NAMES = """
import pkgutil, anndata, numpy as np, pandas as pd

def resolve_name(path, real=pkgutil.resolve_name):
    if path.startswith(("scvi.", "cell2location.")):
        raise ImportError(path)
    return real(path)

pkgutil.resolve_name = resolve_name
import mps_ports
from mps_ports.scvi import SCVIMPS, RegressionModelMPS

mps_ports.patch("scvi")
adata = anndata.AnnData(np.arange(30.0).reshape(6, 5), pd.DataFrame({"label": list("ababab")}, list("uvwxyz")))
for cls in (RegressionModelMPS, SCVIMPS):
    cls.setup_anndata(adata, labels_key="label")
    model = cls(adata)
    model.train(1, accelerator="cpu", train_size=1.0, enable_progress_bar=False)
    print("epochs", len(model.history["elbo_train"]))
"""


def test_the_port_imports_and_trains_with_none_of_the_private_names(tmp_path):
    (tmp_path / "script.py").write_text(WITHOUT_PRIVATE_NAMES)
    done = python_with_mps(tmp_path / "script.py")
    assert done.stdout.count("epochs 1") == 2, done.stderr
    assert "Training takes upstream's slower path, because this release lacks scvi." in done.stderr
