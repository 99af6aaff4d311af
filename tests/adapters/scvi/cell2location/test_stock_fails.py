"""Each fault of stock cell2location on ``mps``, beside the port doing the same work."""

import importlib.metadata
import os

import pytest
from cell2location.models import Cell2location

import mps_sim
from helpers import python
from mps_ports.scvi import Cell2locationMPS


@pytest.fixture
def stock(build):
    """Return a stock model whose float64 buffer is mended by hand, so that the other faults can be seen."""
    model = build(Cell2location)
    model.module.float()
    return model


@pytest.mark.slow
def test_the_import():
    if importlib.metadata.version("pyro-ppl") in ("1.9.0", "1.9.1"):
        pytest.skip("this Pyro still has deep_getattr")
    assert (
        "cannot import name 'deep_getattr'"
        in python("-c", "import cell2location", env=os.environ | {"NUMBA_DISABLE_JIT": "1"}).stderr
    )


def test_a_float64_buffer(build, simulate):
    simulate("2.16")
    with pytest.raises(TypeError, match="float64"):
        build(Cell2location).train(1, accelerator="mps")
    build(Cell2locationMPS).train(1, accelerator="mps")


def test_strided_lgamma(build, stock, simulate):
    simulate("2.11")
    with pytest.raises(mps_sim.SilentBugError, match="lgamma"):
        stock.train(1, accelerator="mps")
    build(Cell2locationMPS).train(1, accelerator="mps")


def test_gamma_sampling_in_the_export(build, stock, simulate):
    simulate("2.11", silent_bugs=False)
    port = build(Cell2locationMPS)
    for model in (stock, port):
        model.train(1, accelerator="mps")
    with pytest.raises(NotImplementedError, match="_standard_gamma"):
        stock.sample_posterior(num_samples=2, accelerator="mps")
    assert "w_sf" in port.sample_posterior(num_samples=2, accelerator="mps")["post_sample_means"]


@pytest.mark.filterwarnings("ignore:`accelerator` has been")
def test_auto_means_the_cpu(build, stock, simulate):
    port = build(Cell2locationMPS)
    for model in (stock, port):
        model.train(1)
    assert (stock.module.model.eps.device.type, port.device.type) == ("cpu", "mps")


def test_use_gpu(stock):
    stock.train(1, accelerator="cpu")
    with pytest.raises(TypeError, match="use_gpu"):
        stock.sample_posterior(num_samples=2, accelerator="cpu", use_gpu=True)


def test_two_models_collide(build):
    first, second = build(Cell2location), build(Cell2location)
    for model in (first, second):
        model.train(1, accelerator="cpu")
    assert first.module.guide.locs.w_sf_unconstrained is second.module.guide.locs.w_sf_unconstrained
