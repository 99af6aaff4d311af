"""The other kinds of training plan, each against upstream's step with the same seed."""

import pyro
import pytest
import scvi
import torch
from torchmetrics.functional import classification as torchmetrics

import mps_ports
from mps_ports._core.fallback import FALLBACKS, NotCovered
from mps_ports.scvi._traced_step import classification
from mps_ports.scvi._traced_step.checked import CheckedProgram
from scvi_models import IS_1_3, IS_CURRENT, MODELS, model_classes
from trained_models import assert_same_run

OPTIONS = {"enable_progress_bar": False, "train_size": 0.9, "batch_size": 30}
HOST_READ = "it reads a tensor's values on the host"
CPU_NOISE = "it draws random numbers on the CPU"
# Why each of these takes upstream's step. GIMVI, DIAGVI and Tangram have training loops of their own.
UNTRACED = {
    **dict.fromkeys(["MULTIVI", "CellAssign", "SysVI", "RESOLVI"], HOST_READ),
    **dict.fromkeys(["DestVI", "AmortizedLDA"], CPU_NOISE),
    "Decipher": "it holds a DecipherTrainingPlan",
    "SCBASSET": "its data loader has data_and_attributes",
}
if not IS_CURRENT:
    UNTRACED |= dict.fromkeys(["AUTOZI", "TOTALANVI", "TorchMRVI", "VELOVI"], HOST_READ)
if IS_1_3:
    del UNTRACED["DestVI"]


@pytest.fixture(autouse=True)
def _patched(monkeypatch):
    monkeypatch.setattr(scvi.settings, "_seed", scvi.settings.seed)
    with mps_ports.patch("scvi"):
        yield


def trained(name, epochs, **options):
    pyro.clear_param_store()
    scvi.settings.seed = 0
    model = MODELS[name].build(model_classes()[name])
    options = OPTIONS | MODELS[name].train | options
    if name == "SpatialStereoscope":
        del options["train_size"]
    if name == "TOTALVI" and IS_1_3:
        options["reduce_lr_on_plateau"] = False  # That release's scheduler fails with torch 2.7.
    model.train(max_epochs=epochs, **options)
    return model


def test_a_semi_supervised_plan_with_its_metrics(replays):
    options = {"n_samples_per_label": 15, "train_size": 0.89}
    assert_same_run(trained("SCANVI", 2, **options), trained("SCANVI", 2, fused=False, **options))
    assert (len(replays), FALLBACKS) == (6, {})


def test_an_adversarial_plan_with_a_scheduler(replays):
    options = {"adversarial_classifier": True, "n_steps_kl_warmup": 50, "log_every_n_steps": 2, "early_stopping": False}
    ours = trained("TOTALVI", 1, **options)
    assert_same_run(ours, trained("TOTALVI", 1, fused=False, **options))
    assert (len(replays), ours.trainer.num_training_batches, FALLBACKS) == (3, 1, {})


def test_a_plan_that_logs_steps_and_epochs(replays):
    options = {"log_every_n_steps": 2, "early_stopping": False, "train_size": 1.0, "batch_size": 100}
    assert_same_run(trained("SOLO", 2, **options), trained("SOLO", 2, fused=False, **options))
    assert replays


def test_the_metrics_of_a_classifier_equal_those_of_torchmetrics():
    for seed in range(20):
        torch.manual_seed(seed)
        logits, labels = 3 ** (seed % 5) * torch.randn(50, 4), torch.randint(4, (50,))
        for scores in (logits, logits.softmax(1)):
            error = classification.multiclass_calibration_error(scores, labels, 4)
            torch.testing.assert_close(error, torchmetrics.multiclass_calibration_error(scores, labels, 4))
        accuracy = classification.multiclass_accuracy(logits.argmax(1), labels, 4, "micro")
        for upstream in (torchmetrics.multiclass_accuracy, torchmetrics.multiclass_f1_score):
            torch.testing.assert_close(accuracy, upstream(logits.argmax(1), labels, 4, average="micro"))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(model_classes().keys() - {"GIMVI", "DIAGVI", "Tangram"}))
def test_each_model_traces_into_few_launches_or_says_why(simulate, replays, monkeypatch, name):
    """Building every model's kernels would take minutes on the simulator, so this stops after the trace."""
    if name == "MRVI" and "TorchMRVI" in model_classes():
        pytest.skip("this release's MRVI needs JAX")
    if name == "RESOLVI" and not IS_CURRENT:
        pytest.skip("this release's RESOLVI fails on any device")
    sizes = []

    def count_launches(checked, reference):
        sizes.append(len(checked.program))
        raise NotCovered("it was only counted")

    monkeypatch.setattr(CheckedProgram, "check", count_launches)
    options = {"batch_size": 8 if name == "SCBASSET" else 20, "train_size": 1.0 if name == "RESOLVI" else 0.8}
    if name not in ("CYTOVI", "VELOVI", "ContrastiveVI"):
        options["datasplitter_kwargs"] = {"drop_last": True}
    # In release 1.3, an epoch of ContrastiveVI is one short minibatch here, and a step is traced when it comes again.
    trained(name, 3 if name == "ContrastiveVI" else 1, **options)
    reasons = FALLBACKS["scvi", f"Training {model_classes()[name].__name__}"]
    if sizes and name not in UNTRACED:
        assert max(sizes) < 250
    else:
        assert reasons == [UNTRACED[name]]
