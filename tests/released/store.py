"""Write what users could have stored with a release, as the fixtures of that release's format.

Usage: python tests/released/store.py FOLDER [PART ...]

Put the release's four source roots on PYTHONPATH, never a later commit's. ``version_1`` is from commit b7c0d6d, and
``version_2`` from a8d62f9. A fixture is written once and never again. The files of CAREamics and YOLOX in ``version_1``
are older than this script; their tests describe them.
"""

import contextlib
import functools
import importlib
import lzma
import pickle
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch_geometric.nn
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import MLP, DynamicEdgeConv, PointNetConv

import mps_ports
import mps_ports.pyg
from mps_ports.pyg import PointNetConvMPS
from mps_recipes.__main__ import main as run_recipe
from mps_recipes.pointnet.networks import Classifier, Level, Segmenter, SetAbstraction

sys.path.append(str(Path(__file__).parents[1]))
from released import COMMANDS, RGB, YOLOX_OPTIONS, read
from stacks import configuration, image, train

# These two packages also export names for our own use.
PUBLIC = {
    "mps_ports.pyg": [
        "PointNetConvMPS",
        "fps",
        "knn",
        "knn_graph",
        "knn_interpolate",
        "nearest",
        "radius",
        "radius_graph",
    ],
    "mps_ports.scvi": ["Cell2locationMPS", "Cell2locationWTAMPS", "RegressionModelMPS", "SCVIMPS"],
}


class PortablePickler(pickle._Pickler):
    """Writes each path within the working folder as a relative one."""

    def save(self, value, *arguments):
        if isinstance(value, str | Path) and str(value).startswith(str(Path.cwd())):
            value = type(value)(Path(value).relative_to(Path.cwd()))
        super().save(value, *arguments)


def dump(path, value):
    with lzma.open(path, "wb") as file:
        PortablePickler(file).dump(value)


def names(folder):
    """Pickle each public function and class, as any object that holds one would. Each loads without the others."""
    ports = [f"mps_ports.{port}" for port in ("careamics", "pyg", "scvi", "yolox")]
    modules = {name: importlib.import_module(name) for name in ("mps_ops", "mps_ports", *ports)}
    pickles = {
        (module_name, name): pickle.dumps(getattr(module, name))
        for module_name, module in modules.items()
        for name in PUBLIC.get(module_name, module.__all__)
        if name in module.__all__
    }
    dump(folder / "public.pickle.xz", pickles)
    dump(folder / "status.pickle.xz", mps_ports.status())


def store_object(folder, name, model, *inputs):
    """Save a whole object. A module first runs in training mode, which moves BatchNorm's statistics."""
    if isinstance(model, nn.Module):
        model(*inputs)
        model.eval()
    torch.manual_seed(0)
    with torch.no_grad():
        torch.save({"object": model, "inputs": inputs, "output": model(*inputs)}, folder / f"{name}.pt")


def store_checkpoint(folder, name, model, shapes):
    """Save a recipe's checkpoint. Its weights are overlapping views of one short vector, so that it is a few kB."""
    weights, variances = torch.randn(1600) * 0.1, torch.rand(512) * 0.1 + 0.05
    state = model.state_dict()
    for key, tensor in state.items():
        if tensor.is_floating_point():
            vector = variances if key.endswith(("running_var", "module.weight")) else weights
            state[key] = vector.as_strided(tensor.shape, [1] * tensor.dim())
    model.load_state_dict(state)
    torch.manual_seed(0)
    with torch.no_grad():
        output = model.eval()(Batch.from_data_list([Data(**shapes)]))
    checkpoint = {"model": dict(state), "labels": ["a", "b", "c"], "epoch": 1}
    torch.save(checkpoint | {"inputs": shapes, "output": output}, folder / f"{name}.pt")


def pyg(folder):
    torch.manual_seed(0)
    x, pos, batch = torch.randn(12, 2), torch.rand(12, 3), torch.arange(12) // 6
    edges = torch.randint(12, (2, 30))
    store_object(folder, "conv", PointNetConvMPS(MLP([5, 4, 3]), nn.Linear(3, 2)), x, pos, edges)
    store_object(folder, "network", SetAbstraction(1.0, 0.6, [5, 4, 3], PointNetConvMPS), Level(x, pos, batch))
    store_object(folder, "function", functools.partial(mps_ports.pyg.knn_graph, k=2), pos)
    with mps_ports.patch("pyg"):
        store_object(folder, "patched_conv", PointNetConv(MLP([5, 4, 3])), x, pos, edges)
        store_object(folder, "patched_edge_conv", DynamicEdgeConv(MLP([6, 4, 3]), k=2), pos, batch)
        store_object(folder, "patched_function", functools.partial(torch_geometric.nn.knn_graph, k=2), pos)
    if folder.parent.name != "version_1":
        return
    cloud = torch.rand(24, 3) * 0.5
    store_checkpoint(folder, "classifier", Classifier(3), {"pos": cloud})
    store_checkpoint(folder, "segmenter", Segmenter(3), {"pos": cloud, "x": torch.randn(24, 3)})


def careamics(folder):
    """Store a ``CAREamistMPS`` that has trained and predicted, so that its trainer holds our classes too."""
    from mps_ports.careamics import CAREamistMPS

    config = configuration("n2v", accelerator="cpu", steps=1, model={"depth": 1}, num_workers=1)
    careamist = train(CAREamistMPS(config, work_dir=".", enable_progress_bar=False), image(16, 16, 32).round(-1))
    careamist.model.load_state_dict(compressible(careamist.model.state_dict()))
    for optimizer in careamist.trainer.optimizers:
        optimizer.state.clear()
    careamist.model.zero_grad()
    shutil.rmtree("checkpoints")
    (prediction,), _ = careamist.predict(image(3, 5, 6) / 20)
    dump(folder / "careamist.pickle.xz", careamist)
    np.savez(folder / "results.npz", prediction=prediction)


def yolox(folder):
    """Store a detector that has run, with its model and its results."""
    from mps_ports.yolox import Detector

    Path("weights.pth").write_bytes(read(1, "yolox/latest_ckpt.pth.xz"))
    detector = Detector("weights.pth", device="cpu")
    # The checkpoint gives the architecture. These weights keep the boxes within the image.
    detector.model.load_state_dict(pickle.loads(read(1, "yolox/objects.pickle.xz"))["model"].state_dict())
    found = detector(RGB, **YOLOX_OPTIONS)
    dump(folder / "objects.pickle.xz", {"detector": detector, "model": detector.model, "detections": found})


def compressible(value):
    """Return a checkpoint in which each large tensor repeats its first few values."""
    if isinstance(value, dict):
        for key in value:
            value[key] = compressible(value[key])
    elif isinstance(value, list):
        value[:] = map(compressible, value)
    elif isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 5:
        return value.flatten()[torch.arange(value.numel()) % 5].view_as(value)
    return value


def write_inputs(recipe):
    """Write a few small files for a recipe's command."""
    if recipe == "flywing":
        importlib.import_module("tifffile").imwrite(
            "in.tif", image(4, 16, 16).astype("uint8"), photometric="minisblack"
        )
    elif recipe == "pointnet-classification":
        for number in range(6):
            Path(f"shapes/{number % 2}").mkdir(parents=True, exist_ok=True)
            np.save(f"shapes/{number % 2}/{number}.npy", np.random.default_rng(number).random((16, 3)))
    elif recipe == "yolox-train":
        for split in ("train2017", "val2017"):
            importlib.import_module("mps_recipes.yolox_train.shapes").write(Path("data"), split, 2, seed=0)
    else:
        from anndata import AnnData

        counts = np.random.default_rng(0).poisson(np.arange(24 * 60).reshape(24, 60) % 7 + 1).astype("float32")
        cells = AnnData(counts, {"kind": list("ab" * 12)}, obsm={"spatial": np.indices((4, 6)).reshape(2, -1).T})
        cells.var_names = [f"gene_{number}" for number in range(60)]
        cells.write_h5ad("cells.h5ad")
        # Version 1 maps a location without counts, and later ones leave it out.
        cells.X[5] = 0
        cells.write_h5ad("slide.h5ad")


def recipes(folder):
    """Pack each recipe's inputs, with its results after one epoch. The plots are left empty."""
    from mps_recipes._cli import app

    offered = {command.name or command.callback.__name__.replace("_", "-") for command in app.registered_commands}
    for recipe in offered & COMMANDS.keys():
        Path(recipe).mkdir()
        with contextlib.chdir(recipe):
            write_inputs(recipe)
            sys.argv = ["mps-recipes", recipe, *COMMANDS[recipe].split(), "--out=out", "--epochs=1", "--device=cpu"]
            # Version 1 writes the mapping's checkpoint only on request.
            sys.argv += ["--checkpoint", "saved"] * (recipe == "lymph-node" and folder.parent.name == "version_1")
            # The slide is too shallow for the default prior.
            sys.argv += ["--cells-per-location", "30"] * (recipe == "lymph-node")
            try:
                run_recipe()
            except SystemExit as stop:
                if stop.code:
                    raise
            for path in Path("out").rglob("*"):
                if path.suffix == ".png":
                    path.write_bytes(b"")
                elif path.suffix in (".ckpt", ".pth") or path.name in ("checkpoint.pt", "latest.pt"):
                    torch.save(compressible(torch.load(path, weights_only=False)), path)
            with tarfile.open(folder / f"{recipe}.tar.xz", "w:xz") as archive:
                archive.add(".")


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    for part in (names, pyg, careamics, yolox, recipes):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            (root / part.__name__).mkdir(parents=True)
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                part(root / part.__name__)
