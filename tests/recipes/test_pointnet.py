"""The two PointNet++ recipes, from the command line to their results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import trimesh
from torch_geometric.data import Batch, Data
from torch_geometric.nn import PointNetConv
from torchmetrics.functional.classification import multiclass_jaccard_index

import mps_ports
import mps_sim
import released
from helpers import Touches
from mps_recipes._shared.run import Run
from mps_recipes.pointnet import classification, files, prediction, segmentation, shapes, training
from mps_recipes.pointnet.networks import Classifier, Segmenter
from mps_recipes.pointnet.prediction import Predictor

RESULTS = {"checkpoint.pt", "history.png", "metrics.json", "predictions.png"}


def metrics(folder):
    """Check that the folder holds all results and nothing else, and return its metrics."""
    assert {path.name for path in Path(folder).glob("[!.]*")} == RESULTS
    return json.loads((Path(folder) / "metrics.json").read_text())


def write_shapes(root, folders=("",)):
    """Write two classes in every kind of file, with the flaws of real ones: odd headers, far points, hidden files."""
    for name, mesh in (("ball", trimesh.creation.icosphere(1)), ("box", trimesh.creation.box())):
        for folder in (root / name / part for part in folders):
            folder.mkdir(parents=True)
            for suffix in files.MESHES:
                mesh.export(folder / f"mesh{suffix}")
            (folder / "tight.off").write_text((folder / "mesh.off").read_text().replace("OFF\n", "OFF"))
            points = mesh.sample(40) + 1e7
            np.save(folder / "cloud.npy", points)
            np.savetxt(folder / "cloud.xyz", points)
            np.savetxt(folder / "cloud.csv", points, delimiter=",", header="\ufeffx,y,z", comments="", encoding="utf-8")
            trimesh.PointCloud(points - 1e7).export(folder / "cloud.ply")
            (folder / "._mesh.off").write_bytes(b"\0")


def read_folder(root):
    """Read the classes in a folder that also holds the results."""
    run = Run("test", quick=True, device="cpu", out=root / "results" / "run", seed=0, inputs=[root])
    return classification.read_folder(root, run)


def write_clouds(*folders):
    """Write three small clouds into each folder."""
    for number, folder in enumerate(map(Path, folders)):
        folder.mkdir(parents=True)
        for seed in range(3):
            np.save(folder / f"{seed}.npy", np.random.default_rng([number, seed]).random((32, 3)))


def test_quick_classification(recipe, mps, capsys):
    """A third of the usual points saves the simulated device a minute. Three seeds then score from 0.81 to 0.88."""
    assert recipe("pointnet-classification", "--quick", "--points", 64) is None
    found = metrics("results/pointnet-classification-quick")
    assert found["device"] == mps.type
    assert found["majority_accuracy"] == 0.25
    assert found["accuracy"] >= 0.75
    # Output that is not a terminal gets a line for each epoch, and no progress bar.
    printed = capsys.readouterr()
    assert printed.out.count("\nEpoch ") == classification.QUICK.epochs
    assert "\r" not in printed.out + printed.err
    checkpoint = torch.load("results/pointnet-classification-quick/checkpoint.pt")
    assert checkpoint["labels"] == shapes.CLASSES
    Classifier(4, PointNetConv).load_state_dict(checkpoint["model"])

    # New shapes, far from the origin and in other units, have many more points than the training drew.
    Path("new/more").mkdir(parents=True)
    names, rng = [f"{'more/' * (i > 3)}{i}.xyz" for i in range(8)], np.random.default_rng(1)
    for name, kind in zip(names, shapes.CLASSES * 2, strict=True):
        np.savetxt(f"new/{name}", shapes.generate(kind, 1000, rng).pos.double() * 50 + 1e6)
    model = "results/pointnet-classification-quick/checkpoint.pt"
    assert recipe("pointnet-predict", "--model", model, "--data", "new") is None
    table = pd.read_csv("results/pointnet-predict/predictions.csv", index_col="file")
    assert list(table.index) == names
    assert (table["class"] == shapes.CLASSES * 2).mean() >= 0.75
    scores = table.drop(columns="class")
    assert (scores.idxmax(axis=1) == "score_" + table["class"]).all()
    np.testing.assert_allclose(scores.sum(axis=1), 1, rtol=1e-5)
    # Python gives the same for one shape alone, also on another device.
    alone = Predictor(model, "cpu")(np.loadtxt("new/more/7.xyz"))
    np.testing.assert_allclose(alone[scores.columns], scores[-1:], atol=1e-3)


@pytest.mark.parametrize("network", [Classifier, Segmenter])
def test_shapes_share_batches_and_get_the_results_that_they_get_alone(recipe, monkeypatch, network):
    torch.save({"model": network(3).state_dict(), "labels": list("abc"), "points": 32, "settings": {}}, "model.pt")
    Path("new").mkdir()
    for number, count in enumerate((20, 32, 70, 33, 64)):
        np.savetxt(f"new/{number}.txt", np.random.default_rng(number).random((count, 6)))
    monkeypatch.setattr(prediction, "_POINTS_IN_A_BATCH", 7 * 32)
    batches, forward = [], network.forward
    monkeypatch.setattr(network, "forward", lambda self, batch: batches.append(len(batch)) or forward(self, batch))
    assert recipe("pointnet-predict", "--model", "model.pt", "--data", "new", "--device", "cpu", "--out", "out") is None
    assert batches == ([7, 7, 6] if network is Classifier else [7, 2])
    table, predictor = pd.read_csv("out/predictions.csv"), Predictor("model.pt", "cpu")
    for name, rows in table.groupby("file"):
        alone = predictor(f"new/{name}").select_dtypes("number")
        np.testing.assert_allclose(rows[alone.columns], alone, rtol=1e-6)


@pytest.mark.slow
def test_real_furniture(recipe, real_data):
    furniture = np.load(real_data / "furniture" / "furniture.npz")
    for number, (points, label) in enumerate(zip(furniture["pos"], furniture["classes"][furniture["y"]], strict=True)):
        Path("shapes", label).mkdir(parents=True, exist_ok=True)
        np.save(f"shapes/{label}/{number}.npy", points)
    # The simulated device would take minutes here, and the quick tests already train on it.
    options = ("--quick", "--epochs", 12, "--batch-size", 16, "--device", "cpu", "--out", "out")
    assert recipe("pointnet-classification", "--data", "shapes", *options) is None
    found = metrics("out")
    assert found["accuracy"] > 1.5 * found["majority_accuracy"]


@pytest.mark.parametrize("parts", [2, 3, 30])
def test_a_shapes_iou_is_that_of_torchmetrics(parts):
    predicted, true = torch.randint(parts, (2, 20), generator=torch.Generator().manual_seed(parts))
    expected = multiclass_jaccard_index(predicted, true, parts, "none", zero_division=1).mean()
    torch.testing.assert_close(segmentation._iou(predicted, true, parts), expected)


def test_quick_segmentation(recipe):
    """The simulated device would take much longer, and shorter tests run this network on it."""
    assert recipe("pointnet-segmentation", "--quick", "--device", "cpu") is None
    assert metrics("results/pointnet-segmentation-quick")["iou"] > 0.6

    # This plane has more points than the training's 384, and not a multiple of that.
    plane, model = shapes.generate("plane", 1000, np.random.default_rng(1)), "results/pointnet-segmentation-quick"
    values = np.c_[plane.pos.double() * 50 + 1e6, plane.x]
    np.savetxt("plane.txt", np.c_[values, plane.y])
    options = ("--data", "plane.txt", "--device", "cpu", "--out", model)
    assert recipe("pointnet-predict", "--model", f"{model}/checkpoint.pt", *options) is None
    table = pd.read_csv(f"{model}/predictions.csv")
    np.testing.assert_allclose(table[["x", "y", "z"]], values[:, :3], rtol=1e-15)
    assert (table["part"] == np.array(shapes.PLANE_PARTS)[plane.y]).mean() > 0.85
    assert json.loads(Path(model, "metrics.json").read_text())["points"] == 384
    assert Path(model, "metrics-of-pointnet-segmentation.json").exists()
    predictor, state = Predictor(f"{model}/checkpoint.pt", "cpu"), torch.get_rng_state()
    assert predictor(torch.tensor(values))["part"].tolist() == table["part"].tolist()
    assert len(predictor(values[:50])) == 50
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="must have the columns x, y, z, nx"):
        predictor(values[:, :3])
    with pytest.raises(ValueError, match="table of points with their normals"):
        predictor("mesh.obj")


@released.EACH_VERSION
def test_a_released_checkpoint_predicts_at_its_own_number_of_points(recipe, version):
    released.unpack(version, "pointnet-classification")
    command = ("pointnet-predict", "--model", "out/checkpoint.pt", "--data", "shapes", "--device", "cpu")
    if version == 1:
        assert "did not store the number of points" in recipe(*command)
        command += ("--points", 16)
    else:
        assert "was trained with 16 points" in recipe(*command, "--points", 32)
    assert recipe(*command) is None
    assert set(pd.read_csv("results/pointnet-predict/predictions.csv")["class"]) <= {0, 1}
    assert json.loads(Path("results/pointnet-predict/metrics.json").read_text())["points"] == 16


def test_predictions_take_the_trainings_columns_and_replace_nothing(recipe, tmp_path):
    for number in range(4):
        Path(f"shapes/={number % 2}").mkdir(parents=True, exist_ok=True)
        frame = pd.DataFrame(np.random.default_rng(number).random((16, 4)), columns=["Volume", "CX", "CY", "CZ"])
        frame.to_csv(f"shapes/={number % 2}/{number}.csv", index=False)
    train = (
        "pointnet-classification",
        "--data",
        "shapes",
        "--points",
        16,
        "--epochs",
        1,
        "--device",
        "cpu",
        "--out=run",
    )
    assert "Choose them with --columns" in recipe(*train)
    assert recipe(*train, "--columns", "CX,CY,CZ") is None
    assert "another --columns" in recipe(*train, "--columns", "1-3", "--resume")
    command = ("pointnet-predict", "--data", "shapes", "--out", "shapes", "--device", "cpu", "--model")
    for _ in range(2):
        assert recipe(*command, "run/checkpoint.pt") is None
    table = pd.read_csv("shapes/predictions.csv")
    pd.testing.assert_frame_equal(table, pd.read_csv("shapes/earlier-runs/1/predictions.csv"))
    assert table["file"].tolist() == ["'=0/0.csv", "'=0/2.csv", "'=1/1.csv", "'=1/3.csv"]
    predictor, points = Predictor("run/checkpoint.pt", "cpu"), frame[["CX", "CY", "CZ"]].to_numpy()
    with mps_ports.patch("pyg"):
        pd.testing.assert_frame_equal(predictor(pd.DataFrame(points[:, ::-1], columns=[*"zyx"])), predictor(points))
    Path("shapes/empty.xyz").touch()
    assert "empty.xyz" in recipe(*command, "run/checkpoint.pt")
    torch.save({"model": Touches(tmp_path / "touched")}, "other.pt")
    assert "is not the checkpoint.pt of" in recipe(*command, "other.pt")
    assert not (tmp_path / "touched").exists()


def test_every_kind_of_file(tmp_path):
    write_shapes(tmp_path)
    classes, training, held_out, _ = read_folder(tmp_path)
    assert (classes, len(training), len(held_out)) == (["ball", "box"], 16, 4)
    for shape in training + held_out:
        points = classification.sample(shape, 64).pos
        assert points.shape == (64, 3)
        assert 0.7 < points.abs().max() <= 1
        assert len(points.unique(dim=0)) >= 40


def test_modelnet_is_downloaded(recipe, served, monkeypatch, tmp_path):
    folder, address = served
    monkeypatch.setattr(classification, "MODELNET_URL", f"{address}/ModelNet10.zip")
    assert "--data" in recipe("pointnet-classification")
    write_shapes(tmp_path / "ModelNet10", ("train", "test"))
    shutil.make_archive(folder / "ModelNet10", "zip", tmp_path, "ModelNet10")
    assert recipe("pointnet-classification", "--epochs", 1, "--points", 16, "--batch-size", 19) is None
    assert metrics("results/pointnet-classification")["classes"] == ["ball", "box"]


def test_shapenet_is_downloaded(recipe, served, monkeypatch, tmp_path):
    folder, address = served
    monkeypatch.setattr(segmentation, "SHAPENET_URL", f"{address}/parts.zip")
    root, rng = tmp_path / "parts", np.random.default_rng(0)
    for name in ("04379243", "train_test_split"):
        (root / name).mkdir(parents=True)
    for size, split in enumerate(("train", "val", "test"), 60):
        shape = shapes.generate("table", size, rng)
        np.savetxt(root / f"04379243/{split}.txt", np.c_[shape.pos, shape.x, shape.y.clamp(max=1) + 47])
        names = [f"shape_data/04379243/{split}", "shape_data/02691156/absent"]
        (root / f"train_test_split/shuffled_{split}_file_list.json").write_text(json.dumps(names))
    shutil.make_archive(folder / "parts", "zip", tmp_path, "parts")
    assert recipe("pointnet-segmentation", "--category", "Table", "--epochs", 1) is None
    assert metrics("results/pointnet-segmentation")["parts"] == ["47", "48"]
    assert "ShapeNet has no Boat" in recipe("pointnet-segmentation", "--category", "Boat")
    assert "0 training and 0 test shapes of Mug" in recipe("pointnet-segmentation", "--data", root, "--category", "Mug")
    assert "not laid out like" in recipe("pointnet-segmentation", "--data", folder)


def test_all_bad_files_are_named_before_training(recipe, tmp_path):
    write_shapes(tmp_path / "shapes")
    bad = {
        "empty.xyz": "",
        "nan.xyz": "0 0 nan\n1 1 1",
        "flat.txt": "1 2\n3 4",
        "broken.off": "OFF\n9 9 0\n1",
        "text.npy": "x",
    }
    for name, text in bad.items():
        Path("shapes/box", name).write_text(text)
    message = recipe("pointnet-classification", "--data", "shapes")
    assert "the 5 files" in message
    assert all(name in message for name in bad)
    assert "a folder for each" in recipe("pointnet-classification", "--data", "shapes/box")
    Path("shapes/cone").mkdir()
    assert "cone needs at least one shape" in recipe("pointnet-classification", "--data", "shapes")


def test_training_steps_bring_no_new_shapes(simulate):
    model, steps = Classifier(2).to("mps"), []
    for spread in (1.0, 1.0, 0.9, 0.8):
        batch = Batch.from_data_list([Data(pos=torch.rand(32, 3) * spread) for _ in range(2)]).to("mps")
        with mps_ports.patch("pyg"), mps_sim.count() as counts:
            model(batch).sum().backward()
        steps.append(set(counts["shape"]))
    assert steps[1] == steps[2] == steps[3]


@pytest.mark.parametrize("layout", ["{name}/{split}", "{split}/{name}"])
def test_what_is_not_read_is_named(tmp_path, capsys, layout):
    splits = ("train", "val", "Test")
    write_clouds(*(tmp_path / layout.format(name=name, split=split) for name in "ab" for split in splits))
    for name in ("loose.xyz", layout.format(name="a", split="train") + "/scan.las"):
        (tmp_path / name).touch()
    split = read_folder(tmp_path)
    assert (split.labels, len(split.training), len(split.held_out)) == (["a", "b"], 6, 6)
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("loose.xyz", "scan.las", layout.format(name="b", split="val")))


def test_other_names_of_the_splits_beside_an_unrelated_folder(tmp_path, capsys):
    write_clouds(*(tmp_path / split / name for name in "ab" for split in ("Training", "validation", "unused")))
    split = read_folder(tmp_path)
    assert (split.labels, len(split.training), len(split.held_out)) == (["a", "b"], 6, 6)
    assert "unused" in capsys.readouterr().out


def test_a_class_may_be_called_train(tmp_path):
    write_clouds(tmp_path / "train", tmp_path / "car")
    assert read_folder(tmp_path).labels == ["car", "train"]


@pytest.mark.filterwarnings("error:Glyph")
def test_a_resumed_run_equals_one_that_was_never_stopped(recipe, monkeypatch, capsys):
    names = ["$a_b_c$", "Жук\nΩ é"]
    write_clouds(*(f"shapes/{name}" for name in names))
    command = ("pointnet-classification", "--data", "shapes", "--points", 16, "--out", "shapes/out")
    assert "nothing to resume" in recipe(*command, "--resume")
    assert recipe(*command, "--epochs", 3) is None
    whole = metrics("shapes/out")
    assert whole["classes"] == names

    def stop_in_epoch_2(*arguments):
        if arguments[4] > 0:
            raise KeyboardInterrupt
        return train_epoch(*arguments)

    train_epoch = training._train_epoch
    with monkeypatch.context() as patch:
        patch.setattr(training, "_train_epoch", stop_in_epoch_2)
        assert recipe(*command, "--epochs", 2)
    assert "with --resume" in capsys.readouterr().out
    assert "another --seed" in recipe(*command, "--resume", "--seed", 1)
    for _ in range(2):
        assert recipe(*command, "--epochs", 3, "--resume") is None
        assert json.loads(Path("shapes/out/metrics.json").read_text())["history"] == whole["history"]
    resumed, earlier = (torch.load(f"shapes/out/{folder}/checkpoint.pt") for folder in (".", "earlier-runs/1"))
    torch.testing.assert_close(resumed["model"], earlier["model"], rtol=0, atol=0)


def test_adam_is_fused_on_the_gpu_and_resumes_on_any_device(recipe, simulate, mps):
    write_clouds("shapes/a", "shapes/b")
    command = "pointnet-classification", "--data", "shapes", "--points", 16, "--out", "out"
    for epochs, device in enumerate(("mps", "cpu", "mps"), 1):
        with mps_sim.count() as counts:
            assert recipe(*command, "--device", device, "--epochs", epochs, *["--resume"] * (epochs > 1)) is None
        assert (counts["launch"]["aten::_fused_adam_"], counts["launch"]["aten::addcdiv_"]) == (device == "mps", 0)
        saved = torch.load("out/checkpoint.pt")["optimizer"]
        assert (saved["param_groups"][0]["fused"], saved["state"][0]["step"]) == (None, epochs)


def test_sizes_past_the_limits_or_the_memory_are_refused(recipe, capsys):
    for option, limit in {"--points": 10**6, "--batch-size": 4096, "--epochs": 10**6, "--seed": 2**31 - 1}.items():
        assert recipe("pointnet-classification", "--quick", option, 10**10) == 2
        assert str(limit) in capsys.readouterr().err
    message = recipe("pointnet-classification", "--quick", "--points", 10**6, "--batch-size", 48)
    assert "needs about 1,440.0 GB" in message
    write_clouds("shapes/a", "shapes/ ")
    assert "empty name" in recipe("pointnet-classification", "--data", "shapes")
