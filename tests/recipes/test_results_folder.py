"""What every recipe that trains does with its results folder. Each runs on the small inputs in tests/released."""

import importlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import released
from helpers import Touches, needs
from mps_recipes._shared.run import Run

# Each recipe's extra, the file that it resumes from, and a result that it makes from the trained model.
RECIPES = {
    "flywing": ("careamics", "model.ckpt", "denoised.tif"),
    "lymph-node": ("scvi", "resume_state/mapping/model.pt", "abundance.csv"),
    "pointnet-classification": ("pyg", "checkpoint.pt", "predictions.csv"),
    "scvi-integration": ("scvi", "latest.pt", "latent.csv"),
    "yolox-train": ("yolox", "latest_ckpt.pth", "training.png"),
}
EACH_RECIPE = [pytest.param(name, marks=needs(extra)) for name, (extra, *_) in RECIPES.items()]


@pytest.fixture(params=EACH_RECIPE)
def command(request, recipe, monkeypatch):
    """The command that resumes a finished run of one epoch, which is in the folder ``out``."""
    name = request.param
    if name == "flywing":
        released.skip_before("careamics", "0.3.5")
    elif name == "lymph-node":
        released.skip_before("pandas", "3")
    elif name == "scvi-integration":
        monkeypatch.setattr("mps_recipes.integration.embedding._UMAP_EPOCHS", 2)
    elif name == "yolox-train":
        pytest.importorskip("yolox.config")
    return (*released.unpack(2, name), "--resume")


def start(out, name="test", outputs=()):
    return Run(name, quick=True, device="cpu", out=out, seed=0, outputs=outputs)


def test_a_second_run_is_refused_and_sigterm_leaves_a_run_that_resumes(recipe, command, monkeypatch, capsys):
    save, saves, second_runs = torch.save, [], []

    def save_and_stop(*arguments, **options):
        saves.append(save(*arguments, **options))
        if len(saves) == 2:
            second_runs.append(recipe(*command))
            signal.raise_signal(signal.SIGTERM)

    handler = signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_and_stop)
        assert recipe(*command, "--epochs=3") == 128 + signal.SIGTERM
    assert second_runs == ["Error: Another run is writing to out. Wait for it to end, or choose another --out."]
    assert "repeat the command with --resume" in capsys.readouterr().out
    assert signal.getsignal(signal.SIGTERM) == handler
    assert not list(Path("out").rglob(".partial-*"))
    assert recipe(*command, "--epochs=3") is None


def test_a_kill_releases_the_folder_and_the_next_run_clears_its_unfinished_files(tmp_path):
    script = """
import sys, pathlib
from mps_recipes._shared.run import Run
with Run("test", quick=True, device="cpu", out=pathlib.Path(sys.argv[1]), seed=0) as run:
    with run.file("a.txt") as first, run.file("drawings/deep/b.txt"):
        first.write_text("unfinished")
        print(flush=True)
        sys.stdin.read()
"""
    in_use = tmp_path / "another-run/.partial-abcdefgh"
    in_use.mkdir(parents=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as process:
        process.stdout.readline()
        with pytest.raises(OSError, match="Another run"), start(tmp_path):
            pytest.fail("Two runs share the folder.")
        assert len(list(tmp_path.rglob(".partial-*"))) == 3
        process.kill()
    with start(tmp_path, outputs=["a.txt", "drawings"]):
        assert list(tmp_path.rglob(".partial-*")) == [in_use]


@needs("scvi")
def test_two_runs_cannot_share_a_folder_of_checkpoints(recipe):
    with start(Path("first")) as run:
        run.lock(Path("saved"), "--checkpoint")
        assert "choose another --checkpoint" in recipe("lymph-node", "--quick", "--checkpoint=saved")


def test_the_metrics_of_another_recipe_or_of_the_user_are_kept(tmp_path):
    (tmp_path / "metrics.json").write_text("mine")
    for name in ("yolox-train", "yolox-eval", "yolox-eval"):
        with start(tmp_path, name) as run:
            run.finish([])
    found = {path.name: json.loads(path.read_text())["recipe"] for path in tmp_path.glob("*.json")}
    assert found == {"metrics.json": "yolox-eval", "metrics-of-yolox-train.json": "yolox-train"}
    assert (tmp_path / "earlier-runs/1/metrics.json").read_text() == "mine"


def test_no_code_in_a_checkpoint_runs(recipe, command):
    path = Path("out", RECIPES[command[0]][1])
    torch.save(torch.load(path, weights_only=False) | {"note": Touches("ran")}, path)
    error = recipe(*command, "--epochs=1")
    assert not Path("ran").exists()
    # A model of scvi-tools may hold the user's own classes, so there an object that is not needed is passed over.
    assert error is None if command[0] == "lymph-node" else "is not a checkpoint of this recipe" in error


def change_content(name):
    """Change what a recipe's input holds, but no name, size or total."""
    if name == "flywing":
        tifffile = importlib.import_module("tifffile")
        tifffile.imwrite("in.tif", tifffile.imread("in.tif")[::-1], photometric="minisblack")
    elif name == "pointnet-classification":
        np.save("shapes/0/0.npy", np.load("shapes/0/0.npy")[:, ::-1])
    elif name == "yolox-train":
        labels = json.loads((path := Path("data/annotations/instances_val2017.json")).read_text())
        labels["annotations"][0]["bbox"][0] += 1
        path.write_text(json.dumps(labels))
    else:
        anndata = importlib.import_module("anndata")
        adata = anndata.read_h5ad(path := "slide.h5ad" if name == "lymph-node" else "cells.h5ad")
        adata.X = adata.X[:, ::-1].copy()
        with anndata.settings.override(allow_write_nullable_strings=True):
            adata.write_h5ad(path)


@pytest.mark.parametrize("command", [each for each in EACH_RECIPE if each.values != ("lymph-node",)], indirect=True)
def test_training_further_sets_the_earlier_results_aside(recipe, command, monkeypatch):
    """The run stops before it has made any new result, so none of the earlier ones is simply replaced."""
    _, checkpoint, result = RECIPES[command[0]]
    for name in (result, "notes.txt"):
        Path("out", name).write_text("edited")

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Run, "figures", stop)
    assert recipe(*command, "--epochs=2")
    moved = {path.name for path in Path("out/earlier-runs/outdated-1").iterdir()}
    assert {result, "metrics.json"} <= moved
    assert Path("out/earlier-runs/outdated-1", result).read_text() == "edited"
    left = {path.name for path in Path("out").glob("[!.]*") if path.is_file()}
    assert left - {"best_ckpt.pth"} == {checkpoint, "notes.txt"}


@pytest.mark.parametrize("command", [pytest.param("lymph-node", marks=needs("scvi"))], indirect=True)
def test_regions_stay_until_the_mapping_trains_further_and_another_reference_is_refused(recipe, command):
    Path("out/regions.csv").write_text("edited")
    assert recipe(*command, "--epochs=1") is None
    assert Path("out/regions.csv").exists()
    assert recipe(*command, "--epochs=2") is None
    assert list(Path("out").rglob("regions.csv")) == [Path("out/earlier-runs/outdated-1/regions.csv")]
    assert Path("out/signatures.csv").exists()
    change_content("the reference")
    assert "the data has changed" in recipe(*command, "--epochs=3")


@needs("yolox")
def test_yolox_eval_and_demo_leave_a_training_whole_and_none_of_their_own_stale_results(recipe):
    pytest.importorskip("yolox.config")
    released.unpack(2, "yolox-train")
    training, options = (
        Path("out/metrics.json").read_text(),
        ("--weights=out/best_ckpt.pth", "--out=out", "--device=cpu"),
    )
    for number in (1, 2):
        assert recipe("yolox-eval", "--data=data", *options) is None
        assert recipe("yolox-demo", f"--path=data/val2017/000{number}.png", *options) is None
    assert Path("out/metrics-of-yolox-train.json").read_text() == training
    assert [path.name for path in Path("out/annotated").iterdir()] == ["0002.png"]
    assert Path("out/earlier-runs/1/ap_by_class.csv").exists()
    assert Path("out/earlier-runs/2/annotated/0001.png").exists()


def test_a_checkpoint_names_no_device_and_refuses_other_content(recipe, command, mps):
    assert recipe(*command, "--epochs=2", f"--device={mps}") is None
    # scvi-tools moves a saved model's tensors as it loads them.
    if command[0] != "lymph-node":
        devices = set()
        content = torch.load(Path("out", RECIPES[command[0]][1]), lambda data, device: devices.add(device) or data)
        assert devices == {"cpu"}
        assert f"'{mps.type}'" not in repr(content.get("careamics_info"))
    change_content(command[0])
    assert re.search("data has changed|another data set|other rows, counts", recipe(*command, "--epochs=3"))
