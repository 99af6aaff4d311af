"""Training follows stock CAREamics, with one upload and one host wait in a step."""

import contextlib
import functools
import inspect
import itertools
import sys
import threading

import numpy as np
import pytest
import torch
from careamics import CAREamist
from careamics.dataset.dataset import CareamicsDataset
from careamics.lightning.data import CareamicsDataModule
from careamics.lightning.modules import create_module
from careamics.lightning.modules.n2v_utils import N2VManipulate

import mps_ports
import mps_sim
from mps_ports.careamics import CAREamistMPS, port
from mps_sim._table import RELEASES
from stacks import ALGORITHMS, configuration, image, train

# lightning.pytorch or, before careamics 0.3.3, pytorch_lightning.
lightning = sys.modules[CareamicsDataModule.__base__.__module__.partition(".core")[0]]


class Steps(lightning.Callback):
    """Records each step's loss and, from the start of one step to the start of the next, the device's counts."""

    def __init__(self, counting=False):
        self.losses, self.counts = [], []
        self._counting, self._open_count = counting, contextlib.ExitStack()

    def on_train_batch_start(self, *_):
        self._open_count.close()
        if self._counting:
            self.counts.append(self._open_count.enter_context(mps_sim.count()))

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"].detach())

    def on_train_end(self, *_):
        self._open_count.close()


def stock_on_cpu(make, config, **options):
    """Build upstream's class with its masker on the CPU. By itself it would put that on the GPU."""
    careamist = make(config, CAREamist, **options)
    if hasattr(careamist.model, "n2v_manipulate"):
        careamist.model.n2v_manipulate = N2VManipulate(config.algorithm_config.n2v_config, device="cpu")
    return careamist


def test_the_signatures_are_upstreams():
    for name, method in inspect.getmembers(CAREamist, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            assert inspect.signature(getattr(CAREamistMPS, name)) == inspect.signature(method)


def test_stock_fails_through_torch_2_8_and_on_the_cpu_of_a_mac(make, simulate):
    simulate("2.8")
    with pytest.raises(NotImplementedError, match="max_pool3d"):
        train(make(configuration(), CAREamist))
    with pytest.raises(RuntimeError, match=r"generator|same device"):
        train(make(configuration(accelerator="cpu"), CAREamist))


@pytest.mark.parametrize("axes", ["ZYX", "YX"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_training_follows_stock_on_the_cpu_step_by_step(make, our_ops, fallbacks, algorithm, axes):
    """The same seed gives the same patches, masks and weights."""
    stock, ported = Steps(), Steps()
    train(stock_on_cpu(make, configuration(algorithm, axes, "cpu", steps=3), callbacks=[stock]))
    careamist = train(make(configuration(algorithm, axes, steps=3), callbacks=[ported]))
    assert careamist.trainer.strategy.root_device.type != "cpu"
    torch.testing.assert_close(torch.stack(ported.losses).cpu(), torch.stack(stock.losses), rtol=1e-4, atol=0)
    assert not fallbacks()


@pytest.mark.parametrize("release", RELEASES)
def test_everything_trains_and_predicts_without_the_cpu_under_every_release(make, simulate, fix, release):
    simulate(release)
    # The releases take turns with the two implementations of each op.
    if RELEASES.index(release) % 2:
        fix(conv3d="conv2d", batch_norm3d="torch")
    else:
        fix(conv3d="torch", batch_norm3d="flat")
    for algorithm, axes in itertools.product(ALGORITHMS, ("ZYX", "YX")):
        with mps_sim.count() as counts:
            config = configuration(algorithm, axes, steps=1, patch_size=(8,) * len(axes), n_val_patches=1)
            careamist = train(make(config), image(*(8, 16, 16)[-len(axes) :]))
            (result,), _ = careamist.predict(image(*(3, 9, 10)[-len(axes) :]))
        assert np.isfinite(result).all()
        assert counts["launch"]["aten::convolution"]
        assert not counts["via_cpu"]


@pytest.mark.parametrize("algorithm", ["n2v", "n2v2", "structn2v", "structn2v2"])
def test_a_step_has_one_upload_one_wait_and_steady_shapes(make, simulate, algorithm):
    simulate("2.9")
    steps = Steps(counting=True)
    train(make(configuration(algorithm, steps=5), callbacks=[steps], enable_progress_bar=True), image(16, 48, 48))
    _, *steady, _ = steps.counts
    for counts in steady:
        assert counts["sync"].total() == 1  # for the logged loss
        assert counts["transfer"]["to_device"] == 1
        assert counts["shape"].keys() == steady[0]["shape"].keys()
        assert counts["launch"].total() < 200


@pytest.mark.parametrize("halve_at", [None, 2])
def test_the_logged_losses_and_rates_are_stocks(make, halve_at):
    class Halve(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == halve_at:
                trainer.optimizers[0].param_groups[0]["lr"] /= 2

    logs = []
    for build, accelerator in ((functools.partial(stock_on_cpu, make), "cpu"), (make, "auto")):
        config = configuration(
            "n2v",
            "YX",
            accelerator,
            steps=4,
            num_epochs=2,
            optimizer="SGD",
            optimizer_params={"lr": 1e-3},
            trainer={"log_every_n_steps": 3},
        )
        (path,) = train(build(config, callbacks=[Halve()])).work_dir.rglob("metrics.csv")
        logs.append(np.genfromtxt(path, delimiter=",", names=True))
    assert logs[0].dtype.names == logs[1].dtype.names
    for name in ("learning_rate", "train_loss_step", "train_loss_epoch", "val_loss"):
        # A row's empty cells read as NaN, so they must match, and they may not be all that there is.
        np.testing.assert_allclose(logs[1][name], logs[0][name], rtol=1e-5)
        assert np.isfinite(logs[1][name]).sum() == 2


def test_the_next_batch_loads_during_the_backward_pass_and_its_error_is_raised(make, monkeypatch):
    threads, read = [], CareamicsDataset.__getitem__

    def note_thread_and_then_fail(dataset, index):
        threads.append(threading.current_thread() is threading.main_thread())
        if len(threads) == 11:
            raise OSError("The disk is gone.")
        return read(dataset, index)

    monkeypatch.setattr(CareamicsDataset, "__getitem__", note_thread_and_then_fail)
    with pytest.raises(OSError, match="disk is gone"):
        train(make(configuration(axes="YX", steps=3, num_epochs=2)))
    first, ahead, validation = [True] * 2, [False] * 4, [True] * 2
    assert threads == [*first, *ahead, *validation, *first, False]


def test_the_cpu_works_on_a_machine_with_mps(make, simulate):
    with mps_sim.count() as counts:
        careamist = train(make(configuration(accelerator="cpu")))
        (result,), _ = careamist.predict(image(5, 9, 11))
    assert result.shape == (5, 9, 11)
    assert not counts["launch"]


def test_left_alone_it_times_the_implementations_and_status_shows_the_choice(make, fix):
    fix(**dict.fromkeys(["conv3d", "batch_norm3d", "max_pool3d", "upsample_trilinear3d"], "auto"))
    train(make(configuration(steps=1, patch_size=(8, 8, 8), model={"depth": 1})))
    # They are timed with gradients and without. The direct sum has none.
    for name, implementations in (("conv3d", 3 + 4), ("batch_norm3d", 2 + 2)):
        line = mps_ports.status()[f"{name} choice"]
        assert line.startswith("timed on")
        assert line.count(" ms") == implementations


def test_lightning_does_not_blame_the_user_for_our_hooks(make, recwarn):
    lightning.trainer.connectors.data_connector.warning_cache.clear()
    train(make(configuration(axes="YX", steps=1))).predict(image(8, 8))
    assert not [warning for warning in recwarn if "overridden" in str(warning.message)]


def test_a_subclass_that_replaces_our_hooks_trains_on_upstreams_path(mps, tmp_path, fallbacks):
    config = configuration(axes="YX")

    class Subclass(type(create_module(config.algorithm_config))):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

    trainer = lightning.Trainer(default_root_dir=tmp_path, logger=False, **config.training_config.trainer_params)
    datamodule = CareamicsDataModule(config.data_config, train_data=image(48, 48))
    trainer.fit(port(Subclass(config.algorithm_config)), datamodule=datamodule)
    assert trainer.callback_metrics["val_loss"].isfinite()
    assert list(fallbacks()) == ["Uploading a batch"]


def test_the_lightning_api(simulate, tmp_path):
    simulate("2.7")
    config = configuration("n2v2")
    module = create_module(config.algorithm_config)
    assert port(port(module)) is module
    trainer = lightning.Trainer(default_root_dir=tmp_path, logger=False, **config.training_config.trainer_params)
    trainer.fit(module, datamodule=CareamicsDataModule(config.data_config, train_data=image(16, 32, 32)))
    whole = CareamicsDataModule(config.data_config.convert_mode("predicting"), pred_data=image(3, 9, 10))
    (region,) = trainer.predict(module, datamodule=whole)
    assert region.data.shape == (1, 1, 3, 9, 10)
