"""Inference on large minibatches gives upstream's results, with few launches and waits."""

import contextlib

import numpy as np
import pandas as pd
import pytest
import scvi
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scvi.model import SCVI
from scvi.model.base import BaseModelClass
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mps_ports
import mps_sim
import scvi_models
from mps_ports._core.fallback import FALLBACKS, FAST_PATHS
from mps_ports.scvi import SCVIMPS
from mps_ports.scvi._all_models import differential_expression, inference
from mps_ports.scvi._all_models.device_arrays import DeviceArray
from mps_ports.scvi._all_models.lazy_tensors import LateReads, lazily_dense
from scvi_models import COMPARE, MODELS, model_classes

pytestmark = pytest.mark.filterwarnings("ignore")


class FixedNoise(TorchDispatchMode):
    """Makes each random draw a function of its parameters, and counts the values that were drawn."""

    drawn = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.__name__
        if torch.Tag.nondeterministic_seeded in function.tags and not any(part in name for part in ("drop", "random_")):
            # scvi-tools draws single values to learn which samplers a device has.
            self.drawn += result.numel() * (result.numel() > 1)
            parameters = [] if "_." in name or "like" in name else [arg for arg in args if torch.is_tensor(arg)]
            result.copy_(sum(parameters) if parameters else torch.full_like(result, 0.5))
        return result


def ready(model, device):
    model.to_device(device)
    model.module.eval()
    model.is_trained = True
    return model


def build(device, cls=SCVI, cells=100):
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(scvi_models, "CELLS", cells)
        return ready(MODELS["SCVI"].build(cls), device)


def assert_same(ours, stock):
    for got, want in zip(tree_leaves(ours), tree_leaves(stock), strict=True):
        assert type(got) is type(want)
        if isinstance(want, pd.DataFrame):
            pd.testing.assert_frame_equal(got, want, rtol=1e-4, atol=1e-6)
        elif isinstance(want, pd.Series):
            pd.testing.assert_series_equal(got, want)
        elif want is not None:
            got, want = (np.asarray(each.todense() if hasattr(each, "todense") else each) for each in (got, want))
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)
            else:
                np.testing.assert_array_equal(got, want)


def cellwise_methods(cls):
    return [
        name
        for name in inference.CELLWISE_METHODS
        if getattr(cls, name, None) is not getattr(BaseModelClass, name, None)
    ]


def ours_and_stocks(device, method, options):
    """Call a method of scVI under the patch, and then unpatched on the CPU."""
    model = build(device, cells=300)
    np.random.seed(0)
    with mps_ports.patch("scvi"), FixedNoise():
        ours = getattr(model, method)(**options)
    assert not FALLBACKS
    model.to_device("cpu")
    np.random.seed(0)
    with FixedNoise():
        return ours, getattr(model, method)(**options)


@contextlib.contextmanager
def minibatch_sizes():
    sizes, stock = [], inference._GrowingLoader.__iter__

    def watched(loader):
        for batch in stock(loader):
            sizes.append(len(batch["X"]))
            yield batch

    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(inference._GrowingLoader, "__iter__", watched)
        yield sizes


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("SCVI", "SCANVI", "TOTALVI", "PEAKVI", "AUTOZI") else pytest.mark.slow)
        for name, cls in model_classes().items()
        if cellwise_methods(cls)
    ],
)
def test_each_model_gives_upstreams_results_and_draws_as_much_noise(name, mps, monkeypatch):
    if name == "DIAGVI":
        pytest.importorskip("geomloss")
    # The port then takes 20 and then 80 cells, where stock takes 20 at a time.
    monkeypatch.setattr(scvi.settings, "batch_size", 20)
    monkeypatch.setattr(inference, "_DEFAULT_ROWS", 20)
    cls, case = model_classes()[name], MODELS[name]
    with mps_ports.patch("scvi"):
        model = ready(case.build(cls), mps)
        compared = []
        for method in cellwise_methods(cls):
            options = case.calls.get(method, {})
            try:
                with monkeypatch.context() as patcher, FixedNoise() as stock_noise:
                    patcher.setattr(inference, "_require_cellwise", lambda _: inference.require_covered(False, "test"))
                    stock = getattr(model, method)(**options)
            except Exception:
                # Some models inherit a method that they cannot run.
                continue
            FALLBACKS.clear()
            with FixedNoise() as noise:
                ours = getattr(model, method)(**options)
            assert_same(ours, stock)
            assert (method, noise.drawn, FALLBACKS) == (method, stock_noise.drawn, {})
            compared.append(method)
    # DestVI has a latent space only with other settings.
    assert compared or name == "DestVI"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"indices": [5, 3, 3, 299], "gene_list": ["gene7", "gene2"], "library_size": "latent"},
        {"indices": np.arange(300) % 3 > 0, "transform_batch": ["batch0", "batch1"]},
        {"n_samples": 3},
        {"n_samples": 3, "return_mean": False},
        {"n_samples_overall": 40, "return_numpy": True},
        pytest.param(
            {"n_samples_overall": 40},
            marks=pytest.mark.skipif(scvi.__version__ < "1.5", reason="stock fails to make this a table"),
        ),
        {"n_samples_overall": 400, "return_numpy": True},
    ],
)
def test_normalised_expression_is_stocks(options, mps):
    assert_same(*ours_and_stocks(mps, "get_normalized_expression", options))


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "vanilla"},
        {"mode": "change"},
        {"mode": "change", "batch_correction": True, "cred_interval_lvls": [0.9], "delta": 0.05},
        {"mode": "change", "change_fn": lambda x, y, pseudocounts: np.ascontiguousarray(x.data) - y},
    ],
)
def test_differential_expression_is_stocks(options, mps):
    ours, stock = ours_and_stocks(mps, "differential_expression", {**COMPARE, "n_samples_overall": 60, **options})
    # A fold change is a difference of logarithms near -6, whose float32 error is 1e-6.
    pd.testing.assert_frame_equal(ours.sort_index(), stock.sort_index(), rtol=1e-4, atol=5e-6)


def test_a_release_that_summarises_counts_otherwise_keeps_its_way(mps):
    model = build(mps)
    halves = np.arange(50), np.arange(50, 100)

    def upstream(*args):
        return {name: 2 * value for name, value in scvi.model._utils.scrna_raw_counts_properties(*args).items()}

    found = differential_expression._raw_counts_properties(upstream, model.adata_manager, *halves)
    assert_same(found, upstream(model.adata_manager, *halves))
    assert ("scvi", "Summarising the counts") in FALLBACKS


def test_launches_and_waits_are_a_fraction_of_stocks(simulate):
    simulate("2.11")
    model = build("mps", SCVIMPS, cells=128 + 2048)
    for method in (model.get_latent_representation, model.get_normalized_expression):
        method(indices=[0, 1])
        with mps_sim.count() as stock, pytest.MonkeyPatch.context() as patcher:
            patcher.setattr(inference, "_require_cellwise", lambda _: inference.require_covered(False, "test"))
            method()
        with mps_sim.count() as ours, minibatch_sizes() as sizes:
            method()
        assert sizes == [128, 2048]
        for kind in ("launch", "sync"):
            assert sum(ours[kind].values()) < sum(stock[kind].values()) / 6, kind
    assert ("scvi", inference.WORK) in FAST_PATHS


def test_minibatches_keep_to_the_users_size_and_to_the_memory(mps, monkeypatch):
    model = build(mps, SCVIMPS, cells=128 + 1024)

    def largest(**options):
        with minibatch_sizes() as sizes:
            model.get_normalized_expression(**options)
        return max(sizes)

    assert largest(batch_size=200) == 200
    monkeypatch.setenv("MPS_PORTS_MEMORY_GB", "0.2")
    assert largest() == 1024
    assert largest(n_samples=20) == 128


@pytest.mark.parametrize("edit", ["hook", "layer", "method", "training"])
def test_a_model_that_may_look_across_cells_keeps_its_minibatches(edit, mps):
    model = build(mps, SCVIMPS, cells=400)
    encoder = model.module.z_encoder

    class Centre(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    if edit == "hook":
        encoder.mean_encoder.register_forward_hook(lambda _, inputs, x: Centre()(x))
    elif edit == "layer":
        encoder.mean_encoder = torch.nn.Sequential(encoder.mean_encoder, Centre()).eval()
    elif edit == "method":
        encoder.mean_encoder.forward = lambda x: Centre()(x[:, :10])
    else:
        encoder.encoder.fc_layers[0][1].train()
    latent = model.get_latent_representation()
    assert ("scvi", inference.WORK) in FALLBACKS
    np.testing.assert_allclose(latent[128:256], model.get_latent_representation(indices=range(128, 256)), atol=1e-6)


def test_sparse_rows_may_be_unsorted_repeated_or_empty(mps):
    rows = sparse.csr_matrix((np.float32([1, 2, 4, 0.5]), [2, 0, 2, 1], [0, 3, 3, 4]), (3, 3))
    for part in (rows, rows[[1]]):
        np.testing.assert_array_equal(lazily_dense(part).to(mps).cpu(), part.toarray())
    edited = lazily_dense(rows)
    edited[1] += 7
    assert edited.to(mps)[1].tolist() == [7, 7, 7]


@pytest.mark.parametrize(("limit", "waits"), [(1e6, 1), (0, 3)])
def test_results_are_read_once_unless_memory_is_short(limit, waits, simulate):
    simulate("2.11")
    values, parts = torch.zeros(2, device="mps"), []
    with mps_sim.count() as counts, LateReads(limit):
        for _ in range(3):
            parts.append(values.add_(1).cpu())
        assert all(part.is_cpu for part in parts)
        mean = torch.stack(parts).mean(0).numpy()
    assert (mean.tolist(), sum(counts["sync"].values())) == ([2, 2], waits)


@given(st.integers(1, 9), st.integers(0, 99), st.sampled_from([0.5, np.float32(0.5), np.float64(0.5)]))
def test_a_device_array_computes_what_numpy_does(mps, rows, seed, offset):
    first, second = np.random.default_rng(seed).random((2, rows, 4), "float32")
    first[0, 0] = np.nan

    def statistics(x, y):
        change = np.log2(x + offset) - np.log2(y + offset)
        shares = [np.mean(mask, 0) for mask in (change >= 0.1, abs(change) < 0.1, x > y)]
        columns = change.mean(0), np.median(change, 0), change.std(0), change.min(0), np.max(change, axis=0)
        return [*shares, *columns, change.mean(1), change.T, np.asarray(np.concatenate([x, y], axis=0) * 2)]

    on_device = (DeviceArray(torch.from_numpy(each).to(mps), each.dtype) for each in (first, second))
    assert_same(statistics(*on_device), statistics(first, second))
