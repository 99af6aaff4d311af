"""PointNet++ programs from their own files, in the checkouts that ``MPS_PORTS_TEST_PROGRAMS`` holds."""

import copy
import importlib.util
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mps_ports
from helpers import relative_error


def load(path):
    spec = importlib.util.spec_from_file_location(f"program_{path.stem}", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def shapes(count):
    """Return ellipsoids on a fine grid, where the programs' formula for a distance does not round."""
    points = torch.nn.functional.normalize(torch.randn(count, 1024, 3), dim=2) * (0.3 + 0.7 * torch.rand(count, 1, 3))
    return (points * 1024).round() / 1024


def flat_gradient(out, model):
    found = torch.autograd.grad(out.sin().sum(), list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in found])


# The program reads its data and copies its own files by paths from the working folder.
IN_ITS_FOLDER = """
import os, runpy, sys
os.chdir(sys.argv.pop(1))
sys.path.insert(0, os.getcwd())
sys.argv.pop(0)
runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
os.chdir({back!r})
"""


def command(tmp_path, name, folder, *arguments):
    (starter := tmp_path / f"start_{name}.py").write_text(IN_ITS_FOLDER.format(back=str(tmp_path / name)))
    return [starter, folder, *arguments]


def test_yanx27_trains_as_on_the_cpu(checkout, drive, tmp_path):
    folder = tmp_path / "program"
    shutil.copytree(checkout("Pointnet_Pointnet2_pytorch"), folder, ignore=shutil.ignore_patterns("log", ".git"))
    (data := folder / "data" / "modelnet40_normal_resampled" / "egg").mkdir(parents=True)
    for number, shape in enumerate(shapes(4)):
        np.savetxt(data / f"egg_{number}.txt", shape, delimiter=",")
    (data.parent / "modelnet10_shape_names.txt").write_text("egg\n")
    for split in ("train", "test"):
        (data.parent / f"modelnet10_{split}.txt").write_text("".join(f"egg_{number}\n" for number in range(4)))
    train = shlex.split("train_classification.py --model pointnet2_cls_ssg --num_category 10 --batch_size 4 --epoch 1")

    # With only another port, the program's own code runs.
    stock = drive("cpu", ["--only", "pyg", *command(tmp_path, "cpu", folder, *train, "--log_dir", "cpu", "--use_cpu")])
    ported = drive("mps", ["--cuda", *command(tmp_path, "mps", folder, *train, "--log_dir", "mps")])
    assert ported.devices == ["mps"]
    assert {"fps_small", "radius_search", "group_max_backward"} <= set(ported.kernels)
    assert "slower path" not in ported.output
    assert (folder / "log" / "classification" / "mps" / "checkpoints" / "best_model.pth").exists()
    assert ported.losses == pytest.approx(stock.losses, rel=2e-5)


@pytest.mark.parametrize("name", ["pointnet2_cls_ssg", "pointnet2_cls_msg"])
def test_yanx27s_levels_equal_its_own_code_in_float64(checkout, mps, name, monkeypatch, request):
    monkeypatch.syspath_prepend(models := checkout("Pointnet_Pointnet2_pytorch") / "models")
    request.addfinalizer(lambda: sys.modules.pop("pointnet2_utils"))
    model, points = load(models / f"{name}.py").get_model(10), torch.cat([shapes(2), torch.randn(2, 1024, 3)], 2).mT
    # The program's dropout of points turns most of a cloud into copies of its first.
    points[1, :, 300:] = points[1, :, :1]
    levels = torch.nn.ModuleList([model.sa1, model.sa2, model.sa3])
    reference = copy.deepcopy(levels).double()
    for layer in reference.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].double())

    def step(levels, points):
        torch.manual_seed(0)
        xyz, features = points[:, :3], points[:, 3:]
        for level in levels:
            xyz, features = level(xyz, features)
        return features, flat_gradient(features, levels)

    expected = step(reference, points)
    with mps_ports.patch("pointnet"):
        errors = list(map(relative_error, step(levels.to(mps), points.to(mps)), expected))
    assert errors[0] < 1e-5
    # Where rounding picks another maximum, the gradient jumps. By seed, stock's in float32 is off by 1e-5 to 3e-2.
    assert errors[1] < 1e-2
    assert not any("fallback" in work for work in mps_ports.status())


def sample_by_loop(xyz, count):
    """Sample as pointnet2_ops does where no point is near the origin and none ties."""
    chosen, distances = [torch.zeros(len(xyz), dtype=torch.int64)], torch.full(xyz.shape[:2], torch.inf)
    while len(chosen) < count:
        latest = xyz[torch.arange(len(xyz)), chosen[-1]]
        distances = distances.minimum((xyz - latest[:, None]).square().sum(2))
        chosen.append(distances.argmax(1))
    return torch.stack(chosen, 1)


def test_pointmlp_trains_and_its_model_scores_as_in_float64(checkout, drive, tmp_path):
    h5py = pytest.importorskip("h5py")
    shutil.copytree(checkout("pointMLP-pytorch") / "classification_ModelNet40", folder := tmp_path / "program")
    (data := folder / "data" / "modelnet40_ply_hdf5_2048").mkdir(parents=True)
    points, labels = shapes(4) + 1e-3 * torch.rand(4, 1024, 3), torch.arange(4)
    for split in ("train", "test"):
        with h5py.File(data / f"ply_data_{split}0.h5", "w") as file:
            file.update(data=points.numpy(), label=labels[:, None].numpy())
    train = shlex.split("main.py --model pointMLPElite --batch_size 4 --epoch 2 --workers 0 --seed 1 --msg a")
    ported = drive("mps", ["--cuda", *command(tmp_path, "mps", folder, *train)])
    assert "fps_small" in ported.kernels

    with mps_ports.patch("pointnet"):
        module = load(folder / "models" / "pointmlp.py")
    module.pointnet2_utils = SimpleNamespace(furthest_point_sample=sample_by_loop)
    saved = torch.load(folder / "checkpoints/pointMLPElite-a-1/last_checkpoint.pth", "cpu", weights_only=False)
    model = module.pointMLPElite().double().eval()
    model.load_state_dict({name.removeprefix("module."): tensor for name, tensor in saved["net"].items()})
    expected = load(folder / "helper.py").cal_loss(model(points.double().mT), labels).item()
    # The program prints three decimals.
    assert float(re.findall(r"Testing loss:(\S+)", ported.output)[-1]) == pytest.approx(expected, abs=6e-4)


def test_a_copy_of_pointnet2_ops_wrappers_runs_and_agrees_with_our_modules(checkout, mps, monkeypatch):
    def results(state=None):
        from pointnet2_ops import pointnet2_modules as modules

        fine = modules.PointnetSAModuleMSG(32, [0.2, 0.4], [8, 16], [[3, 8, 8], [3, 8]])
        levels = torch.nn.ModuleList([fine, modules.PointnetSAModule([16, 8]), modules.PointnetFPModule([19, 8])])
        levels.load_state_dict(state or levels.state_dict())
        state, xyz = copy.deepcopy(levels.state_dict()), points.to(mps)
        centres, features = levels.to(mps)[0](xyz, xyz.mT.contiguous())
        outs = levels[1](centres, features)[1], levels[2](xyz, centres, xyz.mT, features)
        out = torch.cat([each.flatten() for each in outs])
        return state, modules.__file__, out, flat_gradient(out, levels)

    points, library = shapes(2), checkout("pointMLP-pytorch") / "pointnet2_ops_lib"
    with mps_ports.patch("pointnet"):
        state, our_file, *ours = results()
    monkeypatch.syspath_prepend(library)
    with mps_ports.patch("pointnet"):
        try:
            _, their_file, *theirs = results(state)
        finally:
            for name in [name for name in sys.modules if name.startswith("pointnet2_ops")]:
                del sys.modules[name]
    assert not Path(our_file).is_relative_to(library)
    assert Path(their_file).is_relative_to(library)
    assert max(map(relative_error, ours, theirs)) < 2e-5


def test_point_maes_chamfer_loss(checkout, mps):
    path = checkout("Point-MAE") / "extensions" / "chamfer_dist" / "__init__.py"
    a, b = torch.rand(2, 40, 32, 3)
    distances = (a.requires_grad_().double()[:, :, None] - b[:, None]).square().sum(3)
    expected = distances.amin(1).mean() + distances.amin(2).mean()
    with mps_ports.patch("pointnet"):
        loss = load(path).ChamferDistanceL2()(a.to(mps), b.to(mps))
    assert relative_error(loss, expected) < 3e-7
    assert relative_error(*(torch.autograd.grad(each, a)[0] for each in (loss, expected))) < 3e-7
