"""wolny/pytorch-3dunet from its own files, in the checkout that ``MPS_PORTS_TEST_PROGRAMS`` holds."""

import json
import os

import numpy as np
import pytest
import torch

from helpers import python, python_with_mps, relative_error

pytestmark = pytest.mark.slow


def loader(path, **transformer):
    patches = {"name": "SliceBuilder", "patch_shape": [8, 64, 64], "stride_shape": [8, 64, 64]}
    raw = [{"name": "Standardize"}, {"name": "ToTensor", "expand_dims": True}]
    return {"file_paths": [str(path)], "slice_builder": patches, "transformer": {"raw": raw, **transformer}}


def configuration(network, data, folder):
    """It serves both training and prediction. With SGD, the weights' change is a measure of the gradients."""
    label = [{"name": "ToTensor", "expand_dims": True}]
    sets = {name: loader(data / f"{name}.h5", label=label) for name in ("train", "val")}
    loaders = {"dataset": "StandardHDF5Dataset", "batch_size": 2, "num_workers": 0, "output_dir": str(folder)}
    steps = {"validate_after_iters": 2, "log_after_iters": 2, "max_num_epochs": 2, "max_num_iterations": 2}
    return {
        "manual_seed": 0,
        "model": {"in_channels": 1, "out_channels": 1, "f_maps": [4, 8, 16], "num_groups": 2, **network},
        "model_path": str(folder / "last_checkpoint.pytorch"),
        "trainer": {"checkpoint_dir": str(folder), "eval_score_higher_is_better": True, **steps},
        "optimizer": {"name": "SGD", "learning_rate": 0.1, "momentum": 0.9},
        "loss": {"name": "BCEDiceLoss"},
        "eval_metric": {"name": "DiceCoefficient"},
        "predictor": {"name": "StandardPredictor"},
        "loaders": {**loaders, **sets, "test": loader(data / "val.h5")},
    }


@pytest.mark.parametrize(
    ("release", "network"),
    [
        ("2.8", {"name": "UNet3D"}),
        ("2.8", {"name": "ResidualUNetSE3D"}),
        ("2.7", {"name": "ResidualUNet3D"}),
        ("2.7", {"name": "UNet3D", "upsample": "trilinear"}),
    ],
    ids=str,
)
def test_it_trains_and_predicts_as_on_the_cpu(simulate, checkout, tmp_path, release, network):
    program_folder = checkout("pytorch-3dunet")
    h5py = pytest.importorskip("h5py")
    for name in ("train", "val"):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["raw"] = raw = np.random.rand(16, 64, 64).astype(np.float32)
            file["label"] = (raw > 0.5).astype(np.float32)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(program_folder), os.environ.get("PYTHONPATH", "")])}

    def results(name, start, *launcher, **settings):
        (folder := tmp_path / name).mkdir()
        (path := folder / "config.yml").write_text(json.dumps(configuration(network, tmp_path, folder) | settings))
        for program in ("train", "predict"):
            done = start(*launcher, "-m", f"pytorch3dunet.{program}", "--config", path, env=environment)
            assert done.returncode == 0, done.stderr[-4000:]
        state = torch.load(folder / "last_checkpoint.pytorch", weights_only=False)["optimizer_state_dict"]["state"]
        with h5py.File(folder / "val_predictions.h5") as file:
            predictions = torch.from_numpy(file["predictions"][:])
        return torch.cat([each["momentum_buffer"].flatten() for each in state.values()]), predictions

    expected = results("cpu", python, device="cpu")
    actual = results("mps", python_with_mps, "--torch", release, "-m", "mps_ports", "run", "--cuda")
    assert actual[0].is_mps
    # The largest error that was measured is 3.4e-7.
    assert max(map(relative_error, actual, expected)) < 3e-6
