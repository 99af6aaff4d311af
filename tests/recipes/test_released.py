"""A results folder that an earlier release wrote after one epoch is resumed. See tests/released/store.py."""

import json
from pathlib import Path

import pytest
import torch

import released
from helpers import needs


@pytest.fixture
def resume(recipe):
    """Return a function that unpacks a run and trains its second epoch. It returns the metrics before and after."""

    def run(version, name, *options):
        command = released.unpack(version, name)
        before = json.loads(Path("out/metrics.json").read_text())
        assert recipe(*command, "--epochs=2", *(options or ["--resume"])) is None
        assert not Path("out/earlier-runs/1").exists()
        return before, json.loads(Path("out/metrics.json").read_text())

    return run


def adam_steps(optimizer):
    return {int(state["step"]) for state in optimizer["state"].values()}


@needs("careamics")
@released.EACH_VERSION
def test_flywing(resume, version):
    released.skip_before("careamics", "0.3.5")
    before, after = resume(version, "flywing")
    first, second = after["loss"]["training"]
    assert [first] == ([None] if version == 1 else before["loss"]["training"])
    assert second > 0
    checkpoint = torch.load("out/model.ckpt")
    assert (checkpoint["global_step"], adam_steps(checkpoint["optimizer_states"][0])) == (4, {4})


@needs("pyg")
@released.EACH_VERSION
def test_pointnet(resume, version):
    before, after = resume(version, "pointnet-classification")
    first, second = after["history"]["loss"]
    assert [first] == ([None] if version == 1 else before["history"]["loss"])
    assert second > 0
    checkpoint = torch.load("out/checkpoint.pt")
    assert {int(count) for name, count in checkpoint["model"].items() if "num_batches" in name} == {2}
    # Version 1 did not store the optimiser.
    assert adam_steps(checkpoint["optimizer"]) == {version}


@needs("yolox")
@released.EACH_VERSION
def test_yolox(resume, version):
    pytest.importorskip("yolox.config")
    before, after = resume(version, "yolox-train")
    first, second = after["history"]
    assert [first] == before["history"]
    assert second["total_loss"] > 0


@needs("yolox")
def test_more_training_sets_an_export_of_the_earlier_weights_aside(recipe):
    pytest.importorskip("yolox.config")
    command = released.unpack(2, "yolox-train")
    Path("out/model.onnx").write_text("of the first epoch")
    assert recipe(*command, "--epochs=2", "--resume") is None
    assert list(Path("out").rglob("model.onnx")) == [Path("out/earlier-runs/outdated-1/model.onnx")]


@needs("yolox")
def test_yolox_with_two_categories_of_one_name(recipe):
    pytest.importorskip("yolox.config")
    command, names = released.unpack(2, "yolox-train"), ["disc", "disc", "triangle"]
    for path in Path("data/annotations").iterdir():
        path.write_text(path.read_text().replace("square", "disc"))
    checkpoint = torch.load("out/latest_ckpt.pth")
    checkpoint["class_names"] = checkpoint["settings"]["classes"] = names
    torch.save(checkpoint, "out/latest_ckpt.pth")
    assert recipe(*command, "--epochs=2", "--resume") is None
    assert torch.load("out/latest_ckpt.pth")["class_names"] == names


@needs("scvi")
@released.EACH_VERSION
def test_cell2location(resume, version, monkeypatch):
    """Version 1 kept the mapping's checkpoint in a folder of the user's, and mapped the empty location too."""
    released.skip_before("pandas", "3")
    monkeypatch.delattr("mps_recipes.slides.training.estimate_signatures")
    before, after = resume(version, "lymph-node", *(["--checkpoint=saved"] if version == 1 else []))
    assert after["locations"] == before["locations"] == (24 if version == 1 else 23)
    history = torch.load("out/mapping_model/model.pt", weights_only=False)["attr_dict"]["history_"]
    assert history["elbo_train"].iloc[:, 0].tolist() == [before["final_loss"], after["final_loss"]]


@needs("scvi")
def test_scvi_integration(resume, monkeypatch):
    monkeypatch.setattr("mps_recipes.integration.embedding._UMAP_EPOCHS", 2)
    before, after = resume(2, "scvi-integration")
    checkpoint = torch.load("out/latest.pt")
    assert checkpoint["losses"] == pytest.approx([before["loss"], after["loss"]])
    assert adam_steps(checkpoint["optimiser"]) == {2}
