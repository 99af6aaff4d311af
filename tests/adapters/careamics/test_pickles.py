"""Whole objects that users pickled, with an earlier release or with this one.

The releases wrote their files on the CPU, around one tiny trained network. The ``CAREamistMPS`` had trained and
predicted with a loader worker, so its trainer holds every class of ours that could be pickled. ``results.npz`` has what
they computed for the inputs below.
"""

import importlib.metadata
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from careamics import CAREamist

import mps_ports
import released
from mps_ports.careamics import port
from stacks import configuration, image, train

needs_the_same_careamics = pytest.mark.skipif(
    importlib.metadata.version("careamics") != "0.3.5", reason="the pickles hold objects of careamics 0.3.5"
)


def load_released(version, name):
    return pickle.loads(released.read(version, f"careamics/{name}.pickle.xz"))


def assert_released_result(actual, version, name):
    with np.load(released.path(version, "careamics/results.npz")) as results:
        np.testing.assert_allclose(actual, results[name], rtol=1e-5, atol=1e-5, equal_nan=False)


@needs_the_same_careamics
@pytest.mark.parametrize("name", ["unet", "module"])
def test_a_released_model_gives_the_same_result(mps, our_ops, name):
    model = port(load_released(1, name)).eval().to(mps)
    with torch.no_grad():
        result = model(torch.from_numpy(image(2, 4, 6) / 100)[None, None].to(mps))
    assert_released_result(result.cpu(), 1, "network")


@needs_the_same_careamics
@released.EACH_VERSION
def test_a_released_careamist_gives_the_same_prediction(version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Its work folder is the current one.
    careamist = load_released(version, "careamist")
    Path(careamist.trainer.logger.log_dir).mkdir(parents=True)
    assert len(careamist.trainer.datamodule.tiles.tile_specs) == 1
    (prediction,), _ = careamist.predict(image(3, 5, 6) / 20)
    assert_released_result(prediction, version, "prediction")


def test_a_careamist_that_has_trained_and_predicted_can_be_pickled(make):
    careamist, x = train(make(configuration("care", accelerator="cpu", steps=1))), image(3, 5, 6)
    (expected,), _ = careamist.predict(x)
    (actual,), _ = pickle.loads(pickle.dumps(careamist)).predict(x)
    assert np.array_equal(actual, expected)


def test_upstreams_careamist_that_trained_under_the_patch_loads_without_mps_ports(make):
    careamist = make(configuration("care", accelerator="cpu", steps=1), CAREamist)
    with mps_ports.patch("careamics"):
        train(careamist)
    assert b"mps_ports" not in pickle.dumps(careamist)
