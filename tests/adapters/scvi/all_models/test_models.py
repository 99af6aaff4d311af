"""Every model of scvi-tools under the patch, on a device that refuses what a Mac refuses."""

import functools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import scvi
import torch
from torch.overrides import TorchFunctionMode

import mps_ports
import mps_sim
import scvi_models
from mps_ops.special import UNSAFE_LENGTH
from mps_ports.scvi._all_models import inference
from scvi_models import IS_CURRENT, MODELS, model_classes

# These make a draw on the host whatever their device is: one for starting values, and one to round its result.
DRAW_ON_HOST = {"DestVI", "SCAR"}
# Outputs whose float32 error is not relative to their own magnitude. Each may err by 1e-5 of its floor.
FLOORS = {
    # A fold change is a difference of logarithms near -6, where float32's step is 5e-7.
    "/lfc_": 0.1,
    # These probabilities come from log-likelihoods near -130, where the step is 1.5e-5. So is the error.
    "CellAssign predict": 4,
    # These count which of 5,000 pairs pass a threshold. Rounding moves one pair across it, which is 2e-4.
    "ContrastiveVI differential_expression/proba_": 30,
    "ContrastiveVI differential_expression/bayes_factor": 300,
}


def outputs(result, path=""):
    """Return each array in whatever a method has returned, by its place there. A table's columns come one by one."""
    if isinstance(result, pd.DataFrame) and result.dtypes.nunique() > 1:
        # A table of differential expression is sorted by a score.
        result = dict(result.sort_index().items())
    elif hasattr(result, "data_vars"):
        result = dict(result.data_vars)
    elif isinstance(result, list | tuple):
        result = dict(enumerate(result))
    if isinstance(result, dict):
        return {name: array for key in result for name, array in outputs(result[key], f"{path}/{key}").items()}
    if isinstance(result, torch.Tensor):
        result = result.detach().cpu()
    return {path: np.asarray(result.todense() if hasattr(result, "todense") else result)}


class SameGaussianNoise(TorchFunctionMode):
    """Give every device the same Gaussian draws, which makes most outputs of a variational model repeatable."""

    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (torch.normal, torch.Tensor.normal_):
            moments = args if func is torch.normal else args[1:]
            given = dict(zip(("mean", "std"), moments, strict=False)) | kwargs
        elif func in (torch.randn, torch.randn_like):
            given = {}
        else:
            return result
        noise = torch.as_tensor(self.generator.standard_normal(tuple(result.shape), np.float32)).to(result)
        return result.copy_(given.get("mean", 0) + given.get("std", 1) * noise)


def call(model, method, options, seed=0):
    """Return a method's outputs. ``seed`` sets all of torch's draws but the Gaussian ones."""
    np.random.seed(0)
    torch.manual_seed(seed)
    with SameGaussianNoise():
        return outputs(getattr(model, method)(**options), method)


def assert_like_stocks(actual, expected, redrawn, floor=0):
    """Compare one output on the GPU with stock's on the CPU.

    ``redrawn`` is a function that returns stock's output for a seed above 0. If that is the same, ours must be too.
    Otherwise ours may differ from stock's about as much as stock differs from itself. Smaller outputs may err as if
    they had the magnitude ``floor``.
    """
    assert actual.shape == expected.shape
    if expected.dtype.kind not in "fiub":
        assert actual.tolist() == expected.tolist()
        return
    # A table of differential expression leaves out, for proteins, what it reports for genes only.
    finite = np.isfinite(expected)
    assert finite.any()
    assert np.array_equal(np.isfinite(actual), finite)
    actual, expected = (array[finite].astype(float) for array in (actual, expected))
    if np.abs(actual - expected).max() <= 1e-5 * max(floor, np.abs(expected).max()):  # The largest error is 2e-6.
        return
    other = redrawn(1)[finite].astype(float)
    assert not np.array_equal(other, expected), f"stock is repeatable, and we are {np.abs(actual - expected).max()} off"
    if expected.size == 1:
        # Two draws of one number say nothing of its spread. AUTOZI's ELBO differs by 1.5%.
        assert actual == pytest.approx(expected, rel=0.05)
        return
    # Sorted values compare the distributions. Their distance is near zero for some seeds, so stock's gets several.
    for arrange, limit in ((np.asarray, 1.5), (np.sort, 3)):
        ours = np.abs(arrange(actual) - arrange(expected)).mean()
        others = (redrawn(seed)[finite].astype(float) for seed in range(1, 5))
        assert any(ours <= limit * np.abs(arrange(other) - arrange(expected)).mean() for other in others)


def device_types(model):
    return {parameter.device.type for parameter in model.module.parameters()}


def skip_unless_stock_works(cls, case, folder):
    """Earlier releases lack some of these calls, or fail in them on any device."""
    try:
        model = case.build(cls)
        model.train(max_epochs=1, **case.train)
        model.save(folder, save_anndata=True)
        model = cls.load(folder)
        for method, options in case.calls.items():
            getattr(model, method)(**options)
    except Exception as error:
        pytest.skip(f"stock fails on the CPU too: {error!r}")
    pyro.clear_param_store()


@pytest.fixture
def draws_on_cpu(monkeypatch):
    """Return a list that collects the name of each sampler which a model calls on the CPU."""
    names = []

    def watch(name, sampler):
        def watched(parameter, *args, **kwargs):
            names.extend([name] if parameter.is_cpu else [])
            return sampler(parameter, *args, **kwargs)

        monkeypatch.setattr(torch, name, watched)

    for name in ("_standard_gamma", "_sample_dirichlet", "poisson", "binomial"):
        watch(name, getattr(torch, name))
    return names


@pytest.mark.parametrize("release", [pytest.param("2.7", marks=pytest.mark.slow), "2.11"])
@pytest.mark.parametrize("name", model_classes())
def test_a_model_trains_saves_loads_and_infers_on_the_gpu(name, release, simulate, tmp_path, draws_on_cpu, monkeypatch):
    assert name in MODELS, f"{name} is new in scvi-tools. Add it to scvi_models.py and to the manual."
    cls, case = model_classes()[name], MODELS[name]
    if name == "DIAGVI":
        pytest.importorskip("geomloss")
    if not IS_CURRENT:
        skip_unless_stock_works(cls, case, tmp_path / "trial")
    simulate(release)
    # With no seed, scvi-tools would split the cells anew in each run.
    monkeypatch.setattr(scvi.settings, "_seed", 0)
    # Larger minibatches would give each cell other noise than stock's. test_inference.py compares those.
    monkeypatch.setattr(inference, "_MOST_ROWS", scvi.settings.batch_size)
    with mps_ports.patch("scvi"), mps_sim.count() as counts:
        model = case.build(cls)
        model.train(max_epochs=1, **case.train)
        model.save(tmp_path / "ours", save_anndata=True)
        loaded = cls.load(tmp_path / "ours")
        assert device_types(model) == device_types(loaded) == {"mps"}
        results = {method: call(loaded, method, options) for method, options in case.calls.items()}
    assert not counts["via_cpu"]
    assert not draws_on_cpu or name in DRAW_ON_HOST or not IS_CURRENT

    stock = cls.load(tmp_path / "ours", accelerator="cpu")
    for method, options in case.calls.items():
        expected = call(stock, method, options)
        redrawn = functools.cache(functools.partial(call, stock, method, options))
        assert results[method].keys() == expected.keys() != set()
        for key, actual in results[method].items():
            print(key)  # pytest shows this if the comparison fails.
            floor = next((floor for words, floor in FLOORS.items() if words in f"{name} {key}"), 0)
            assert_like_stocks(actual, expected[key], lambda seed: redrawn(seed)[key], floor)  # noqa: B023
    stock.save(tmp_path / "stock", save_anndata=True)
    with mps_ports.patch("scvi"):
        assert device_types(cls.load(tmp_path / "stock")) == {"mps"}


@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize(
    "spoil", [lambda x: 1.3 * x, lambda x: x[::-1], lambda x: x[1:], lambda x: np.append(x[1:], np.nan), np.zeros_like]
)
def test_the_comparison_finds_a_wrong_output(spoil, is_random):
    ours, stock, redrawn = (np.random.default_rng(is_random * seed).poisson(np.arange(1000) / 50) for seed in range(3))
    assert_like_stocks(ours, stock, lambda seed: redrawn)
    with pytest.raises(AssertionError):
        assert_like_stocks(spoil(ours), stock, lambda seed: redrawn)


def test_the_manual_lists_every_model():
    words = set(re.findall(r"\w+", (Path(__file__).parents[4] / "docs/scvi.md").read_text()))
    assert {name.removeprefix("Torch") for name in model_classes()} <= words


@pytest.mark.parametrize("name", ["PEAKVI", "RNAStereoscope", "SCVI"])
def test_stock_fails_on_that_device(name, simulate, monkeypatch):
    simulate("2.11")
    if name == "PEAKVI":
        monkeypatch.setattr(scvi_models, "GENES", UNSAFE_LENGTH)
    model = MODELS[name].build(model_classes()[name])

    def train_and_infer():
        model.train(max_epochs=1, accelerator="mps")
        model.get_latent_representation()

    with pytest.raises(mps_sim.SilentBugError):
        train_and_infer()


def test_a_model_that_stock_saved_with_float64_loads(simulate, tmp_path):
    cls = model_classes()["SCVI"]
    stock = MODELS["SCVI"].build(cls)
    stock.train(max_epochs=1, accelerator="cpu")
    expected = stock.get_latent_representation()
    stock.module.double()
    stock.save(tmp_path / "stock", save_anndata=True)
    with mps_ports.patch("scvi"):
        loaded = cls.load(tmp_path / "stock")
        assert device_types(loaded) == {"mps"}
        np.testing.assert_allclose(loaded.get_latent_representation(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "long_axis"), [("PEAKVI", "GENES"), ("AmortizedLDA", "GENES"), ("Tangram", "GENES"), ("CondSCVI", "CELLS")]
)
def test_a_long_axis_meets_no_silent_bug(name, long_axis, simulate, monkeypatch):
    if name not in model_classes():
        pytest.skip(f"this release's {name} needs JAX")
    simulate("2.11")
    monkeypatch.setattr(scvi_models, long_axis, 37_000)
    with mps_ports.patch("scvi"):
        model = MODELS[name].build(model_classes()[name])
        model.train(max_epochs=1, **({"batch_size": 37_000} if long_axis == "CELLS" else {}))
        method = next(iter(MODELS[name].calls))
        assert all(np.isfinite(array).all() for array in outputs(getattr(model, method)()).values())
