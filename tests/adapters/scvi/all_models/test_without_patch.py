"""SCVIMPS leaves upstream's code to other models and other threads, whether or not the patch comes and goes."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import scvi
import torch
from lightning.pytorch.callbacks import LambdaCallback
from scvi.distributions import NegativeBinomial

import mps_ports
import mps_sim
from mps_ops.runtime import substituted_operators
from mps_ports.scvi import SCVIMPS
from mps_ports.scvi._all_models import changes
from scvi_models import MODELS

pytestmark = pytest.mark.filterwarnings("ignore")


def is_in_force(mps):
    """Return whether scvi-tools picks mps and computes the likelihood with our kernel. Both or neither must hold."""
    ones = torch.ones(3, device=mps)
    with mps_sim.count() as counts:
        NegativeBinomial(mu=ones, theta=ones).log_prob(ones)
    picks_mps = scvi.model._utils.parse_device_args("auto", "auto", "torch")[2].type == "mps"
    assert picks_mps == bool(counts["kernel"])
    return picks_mps


def test_two_models_train_at_once_while_a_third_thread_sees_stock(simulate, mps):
    simulate("2.11")
    models, meeting = [MODELS["SCVI"].build(SCVIMPS) for _ in range(2)], threading.Barrier(3, timeout=120)

    def train(model):
        wait = LambdaCallback(on_train_epoch_start=lambda *_: [meeting.wait(), meeting.wait()])
        model.train(1, callbacks=[wait], enable_progress_bar=False)

    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(train, model) for model in models]
        meeting.wait()
        seen = is_in_force(mps)
        meeting.wait()
        for run in runs:
            run.result()
    assert not seen
    assert not substituted_operators
    assert [(model.device, len(model.history["elbo_train"])) for model in models] == [(mps, 1)] * 2


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_the_patch_comes_and_goes_around_the_wrappers(simulate, mps, monkeypatch, is_patched_first):
    simulate("2.11")
    monkeypatch.setattr(changes, "_are_wrappers_installed", False)
    with mps_ports.patch("scvi") if is_patched_first else contextlib.nullcontext():
        MODELS["SCVI"].build(SCVIMPS)
        assert is_in_force(mps) == is_patched_first
    assert not is_in_force(mps)
    with mps_ports.patch("scvi"):
        assert is_in_force(mps)
    assert not is_in_force(mps)
    with changes.as_if_patched():
        assert is_in_force(mps)


def test_samples_are_drawn_on_the_gpu_and_stock_keeps_its_own_way(simulate, mps):
    simulate("2.11")
    model = MODELS["SCVI"].build(SCVIMPS)
    model.train(1, enable_progress_bar=False)
    with mps_sim.count() as counts:
        model.posterior_predictive_sample()
    # Only the result goes to the host. Releases before 1.5 always sample there.
    assert counts["transfer"]["to_host"] == 1 or scvi.__version__ < "1.5"
    ones = torch.ones(3, device=mps)
    assert NegativeBinomial(mu=ones, theta=ones).sample().shape == (3,)
