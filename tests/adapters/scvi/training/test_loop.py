"""The shared loop, with a step that only calls upstream's. Each kind of plan must then train exactly as in stock."""

import numpy as np
import pytest
import scvi
import torch

from mps_ports.scvi._training.rows import UpstreamSampler
from mps_ports.scvi._training.runner import StepRunner
from mps_ports.scvi._training.step import Step
from scvi_models import MODELS

OPTIONS = {"accelerator": "cpu", "enable_progress_bar": False, "batch_size": 32, "train_size": 0.8}
# The plans are semi-supervised with two loaders, and adversarial with manual optimisation.
KINDS = {"SCANVI": {"n_samples_per_label": 5}, "TOTALVI": {"early_stopping": False, "reduce_lr_on_plateau": False}}


class UpstreamStep(Step):
    """Its one metric is the number of the epoch, so that the right values are known."""

    def __init__(self, plan, splitter, reads_late):
        super().__init__(plan, splitter)
        self.reads_late, self.reads = reads_late, 0
        self.metrics = {"train": [], "validation": []}

    def sampler(self, mode, make_loader):
        return UpstreamSampler(make_loader(), self.splitter.adata_manager, None, torch.device("cpu"))

    def training_step(self, batch, index):
        return self.upstream.training_step(batch, index)

    def update(self, batch, index):
        if not self.plan.automatic_optimization:
            return super().update(batch, index)
        (optimiser,) = self.trainer.optimizers
        optimiser.zero_grad()
        self.training_step(batch, index).backward()
        optimiser.step()
        return 1

    def end_epoch(self, mode):
        self.metrics[mode].append(float(self.trainer.current_epoch))

    def read_metrics(self, mode):
        self.reads += 1
        return {f"epoch_{mode}": self.metrics[mode]}


def trained(name, reads_late=None, **options):
    class Runner(StepRunner):
        def _make_step(self):
            model.step = UpstreamStep(self.training_plan, self.data_splitter, reads_late)
            return model.step

    scvi.settings.seed = 0
    model = MODELS[name].build(getattr(scvi.model, name))
    if reads_late is not None:
        model._train_runner_cls = Runner
    model.train(4, check_val_every_n_epoch=2, **OPTIONS, **KINDS[name], **options)
    return model


@pytest.fixture(autouse=True)
def _keep_the_seed(monkeypatch):
    monkeypatch.setattr(scvi.settings, "_seed", scvi.settings.seed)


@pytest.mark.parametrize("name", KINDS)
def test_any_plan_trains_as_in_stock(name):
    stock, whole = trained(name), trained(name, reads_late=True)
    if not hasattr(whole, "step"):
        pytest.skip("this release's model names its runner directly")
    single = trained(name, reads_late=False, max_steps=1000)
    assert [model.trainer.num_training_batches for model in (stock, whole, single)] == [3, 1, 3]
    for model in (whole, single):
        assert all(map(torch.equal, model.module.state_dict().values(), stock.module.state_dict().values()))
        assert model.trainer.global_step == stock.trainer.global_step
        assert type(model.trainer.lightning_module) is type(stock.trainer.lightning_module)
        assert type(model.trainer.datamodule) is type(stock.trainer.datamodule)
        for metric in ("elbo_train", "elbo_validation"):
            assert model.history[metric].equals(stock.history[metric])
        for mode, epochs in (("train", [0, 1, 2, 3]), ("validation", [1, 3])):
            table = model.history[f"epoch_{mode}"]
            assert table.index.tolist() == np.ravel(table).tolist() == epochs
    assert (whole.step.reads, single.step.reads) == (2, 6)
