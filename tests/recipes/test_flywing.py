"""``mps-recipes flywing``, end to end, and its reading and writing of TIFF files."""

import contextlib
import hashlib
import io
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from careamics import CAREamist
from careamics.lightning.modules.n2v_utils import N2VManipulate
from skimage.metrics import peak_signal_noise_ratio

import mps_sim
from mps_recipes.flywing import brightness, data, progress, tiff, tutorial
from stacks import image

RESULTS = {"before_and_after.png", "denoised.tif", "loss.png", "metrics.json", "model.ckpt", "training"}
IMAGEJ = {"imagej": True, "resolution": (4, 5), "metadata": {"spacing": 1.5, "unit": "um", "finterval": 3}}
OME = {"ome": True, "metadata": {"PhysicalSizeX": 260, "PhysicalSizeXUnit": "nm", "PhysicalSizeZ": 0.29}}


@pytest.fixture(autouse=True)
def _untimed(fix):
    fix()


@pytest.fixture
def one_step(monkeypatch):
    """Make ``--quick`` train for a single step."""
    monkeypatch.setattr(tutorial, "QUICK", tutorial.QUICK._replace(epochs=1, steps=1))


def write(path, voxels, axes=None, **options):
    """Write a TIFF file, and return its path."""
    metadata = options.pop("metadata", {}) | ({"axes": axes} if axes else {})
    tifffile.imwrite(path, voxels, metadata=metadata, **{"photometric": "minisblack"} | options)
    return path


def test_quick_denoises_and_prints_only_its_own_steps(recipe, mps, capfd, caplog):
    assert recipe("flywing", "--quick", "--epochs", 3) is None
    printed = capfd.readouterr()
    first_words = [line.split()[0] for line in printed.out.splitlines() if line and not line.startswith("Warning")]
    assert first_words == ["==", "==", "Patches", "==", "PSNR:", "Done"]
    assert (printed.err, caplog.messages) == ("", [])
    folder = Path("results/flywing-quick")
    assert {path.name for path in folder.glob("[!.]*")} == RESULTS
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics["device"] == mps.type
    assert metrics["psnr_db"]["denoised"] > metrics["psnr_db"]["input"] + 4
    assert len(metrics["loss"]["training"]) == len(metrics["loss"]["validation"]) == 3
    # The last third trains with BatchNorm's statistics fixed.
    state = torch.load(folder / "model.ckpt", map_location="cpu")
    counts = {int(count) for name, count in state["state_dict"].items() if "num_batches" in name}
    assert counts == {state["global_step"] * 2 // 3}
    assert state["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(tutorial.QUICK.learning_rate / 10)


def test_a_terminal_gets_one_bar_for_training_and_one_for_denoising(recipe, one_step, monkeypatch):
    terminal = io.StringIO()
    monkeypatch.setattr(terminal, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stderr", terminal)
    assert recipe("flywing", "--quick", "--stack", write("in.tif", image(8, 64, 64))) is None
    # A bar redraws its line after a carriage return, so this is what stays on the screen.
    training, denoising = (line.rpartition("\r")[2] for line in terminal.getvalue().strip().split("\n"))
    assert training.startswith("Training: 100%")
    assert denoising.startswith("Denoising: 100%")


@pytest.mark.parametrize("contrast", [0, 0.7, 1, 1.5])
def test_a_result_of_the_wrong_contrast_gets_a_warning(capsys, contrast):
    truth = image(1, 2, 20, 40, 40)
    noisy = truth + np.random.default_rng(1).normal(0, 30, truth.shape)
    denoised = truth * np.reshape([1, contrast], (2, 1, 1, 1))
    assert brightness.check(noisy, denoised, [0, 1]) == pytest.approx([1, contrast], abs=0.03)
    assert ("contrast in channel 2" in capsys.readouterr().out) == (contrast != 1)


def test_a_real_stack_gains_4_db_and_lands_within_stocks_spread(recipe, real_data, tmp_path):
    truth = tifffile.imread(real_data / "cells3d" / "cells3d_nuclei.tif")[20:44, 64:192, 64:192].astype(np.float32)
    noisy = truth + np.random.default_rng(0).normal(0, 4000, truth.shape).astype(np.float32)

    def gain(denoised):
        after, before = (peak_signal_noise_ratio(truth, x, data_range=np.ptp(truth)) for x in (denoised, noisy))
        return after - before

    stack, settings, stock = tiff.Stack(noisy[None, None]), tutorial.QUICK._replace(epochs=2), []
    for seed in (0, 1, 2):
        config = tutorial.configuration(stack, settings, seed, {"accelerator": "cpu"})
        careamist = CAREamist(config, work_dir=tmp_path / str(seed), enable_progress_bar=False)
        careamist.model.n2v_manipulate = N2VManipulate(config.algorithm_config.n2v_config, device="cpu")
        careamist.train(train_data=stack.voxels)
        stock.append(gain(careamist.predict(stack.voxels)[0][0][0, 0]))

    # A seed gives stock's patches, masks and weights, so the middle one should stay between the others.
    seed, path = np.argsort(stock)[1], write("cells.tif", noisy, "ZYX", **IMAGEJ)
    assert recipe("flywing", "--quick", "--epochs", 2, "--stack", path, "--seed", seed, "--out", "out") is None
    ours = gain(tifffile.imread("out/denoised.tif"))
    print(f"Gains in dB: {ours:.3f}, and for stock {np.round(stock, 3)}")
    assert ours >= 4
    assert np.min(stock) <= ours <= np.max(stock)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "options", "arguments", "patch"),
    [
        ((2, 5, 2, 49, 51), "TZCYX", "uint16", IMAGEJ, [], [4, 24, 24]),
        ((2, 3, 50, 35), "CZYX", "uint8", OME, ["--n2v2"], [24, 24]),
        (
            (67, 50, 9),
            None,
            "float64",
            {"resolution": (2, 2), "resolutionunit": "CENTIMETER"},
            ["--axes", "yxz"],
            [8, 24, 24],
        ),
    ],
)
def test_own_files_keep_their_shape_and_voxel_size(recipe, one_step, shape, axes, dtype, options, arguments, patch):
    voxels = image(*shape).astype(dtype)
    path = write("in.tif", voxels, axes, **options)
    assert recipe("flywing", "--quick", "--stack", path, "--out", "out", *arguments) is None
    assert json.loads(Path("out/metrics.json").read_text())["settings"]["patch_size"] == patch
    (result,) = Path("out").glob("denoised*")
    with tifffile.TiffFile(path) as before, tifffile.TiffFile(result) as after:
        assert (after.series[0].shape, after.series[0].axes, after.series[0].dtype) == (shape, axes or "YXZ", "float32")
        assert after.pages.first.resolution == before.pages.first.resolution
        assert after.pages.first.resolutionunit == before.pages.first.resolutionunit
        found = (
            tifffile.xml2dict(after.ome_metadata)["OME"]["Image"]["Pixels"] if after.is_ome else after.imagej_metadata
        )
        assert options.get("metadata", {}).items() <= (found or {}).items()


@pytest.mark.parametrize("kind", [{}, IMAGEJ, OME])
@pytest.mark.parametrize("axes", ["YX", "ZYX", "TYX", "ZCYX", "TZCYX"])
def test_each_voxel_returns_to_its_place(tmp_path, kind, axes):
    voxels = image(*(2, 3, 4, 5, 6)[-len(axes) :])
    stack = tiff.read(write(tmp_path / "in.tif", voxels, axes, **kind), "in.tif", None)
    assert [stack.voxels.shape[tiff.AXES.index(axis)] for axis in axes] == list(voxels.shape)
    tiff.write(tmp_path / "out.tif", stack)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), voxels)


def copy_through_the_recipe(path):
    """Read a file and write it as a result, and return the first image of that."""
    stack = tiff.read(path, "in.tif", None)
    tiff.write(result := path.with_name("out.tif"), stack._replace(voxels=stack.voxels.astype("float32")))
    with tifffile.TiffFile(result) as file:
        return file.series[0].asarray(), file.pages.first, len(file.pages)


@pytest.mark.parametrize("kind", [{}, {"metadata": None}, {"ome": True}])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((12, 9, 3), {"photometric": "rgb"}),
        ((12, 9, 4), {"photometric": "rgb"}),
        ((3, 12, 9), {"photometric": "rgb", "planarconfig": "separate"}),
        ((12, 9), {"photometric": "miniswhite"}),
    ],
)
def test_a_picture_stays_one_picture_of_the_same_kind(tmp_path, kind, shape, layout):
    tifffile.imwrite(tmp_path / "in.tif", voxels := image(*shape).astype("uint8"), **kind, **layout)
    found, page, pages = copy_through_the_recipe(tmp_path / "in.tif")
    np.testing.assert_array_equal(found, voxels)
    assert (pages, page.shape, page.photometric.name.lower()) == (1, shape, layout["photometric"])


@pytest.mark.parametrize("photometric", ["rgb", "miniswhite"])
def test_imagej_shows_a_result_as_it_shows_the_input(tmp_path, photometric):
    voxels = image(12, 9, 3).astype("uint8") if photometric == "rgb" else image(12, 9)
    tifffile.imwrite(tmp_path / "in.tif", voxels, imagej=True, photometric=photometric)
    found, page, _ = copy_through_the_recipe(tmp_path / "in.tif")
    if photometric == "rgb":
        # ImageJ has no RGB image of floats.
        np.testing.assert_array_equal(np.moveaxis(found, 0, -1), voxels)
        assert "mode=composite" in page.description
    else:
        assert page.photometric == tifffile.PHOTOMETRIC.MINISWHITE


def test_imagejs_calibration_is_applied_or_refused(tmp_path):
    values = image(5, 6, 7).round() - 100

    def calibrated(stored, **function):
        path = write(tmp_path / "in.tif", stored.astype("uint16"), "ZYX", imagej=True, metadata=function)
        return copy_through_the_recipe(path)[0]

    np.testing.assert_array_equal(calibrated(values + 32768, cf=0, c0=-32768, c1=1), values)
    np.testing.assert_array_equal(calibrated(abs(values), cf=1, c0=1, c1=0, c2=0.5), 1 + values**2 / 2)
    with pytest.raises(ValueError, match="convert it to 32 bits"):
        calibrated(abs(values), cf=7, c0=1, c1=2, c2=3, c3=4)


@pytest.mark.parametrize("kind", ["shaped", "bare", "ome"])
@pytest.mark.parametrize("is_marked", [False, True])
def test_a_thumbnail_is_passed_over_and_a_second_stack_is_refused(tmp_path, kind, is_marked):
    def read(*stacks):
        with tifffile.TiffWriter(tmp_path / "in.tif", ome=kind == "ome") as writer:
            metadata = None if kind == "bare" else {}
            writer.write(image(8, 8, 3).astype("uint8"), subfiletype=int(is_marked), metadata=metadata)
            for stack in stacks:
                metadata = None if kind == "bare" else {"axes": "ZYX", "PhysicalSizeZ": 0.5}
                writer.write(stack, metadata=metadata, resolution=(4, 4))
        return tiff.read(tmp_path / "in.tif", "in.tif", None)

    stack = read(voxels := image(5, 32, 32))
    np.testing.assert_array_equal(stack.voxels[0, 0], voxels)
    assert stack.resolution["resolution"] == ((4, 1), (4, 1))
    assert kind == "bare" or float(stack.metadata["PhysicalSizeZ"]) == 0.5
    with pytest.raises(ValueError, match="holds 2 images"):
        read(voxels, image(6, 30, 31))


@pytest.mark.parametrize("unit", ["µm".encode("latin-1"), "µm".encode(), rb"\u00B5m"])
def test_imagejs_micrometres_are_kept_however_they_are_spelled(tmp_path, unit):
    description = b"ImageJ=1.54f\nimages=5\nslices=5\nspacing=0.5\nunit=" + unit
    tifffile.imwrite(tmp_path / "in.tif", image(5, 6, 7), description=description, metadata=None)
    tiff.write(tmp_path / "out.tif", tiff.read(tmp_path / "in.tif", "in.tif", None))
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert (file.imagej_metadata["unit"], file.imagej_metadata["spacing"]) == (r"\u00B5m", 0.5)


def test_planes_that_were_appended_one_by_one_are_a_stack(tmp_path):
    for plane in (voxels := image(5, 6, 7)):
        tifffile.imwrite(tmp_path / "in.tif", plane, append=True)
    np.testing.assert_array_equal(tiff.read(tmp_path / "in.tif", "in.tif", None).voxels[0, 0], voxels)


@pytest.mark.parametrize(("count", "doubted"), [(2, False), (9, True)])
def test_slices_that_are_labelled_as_channels_get_a_hint(tmp_path, capsys, count, doubted):
    tiff.read(write(tmp_path / "in.tif", image(count, 6, 7), imagej=True), "in.tif", None)
    assert ("give --axes ZYX" in capsys.readouterr().out) == doubted


@pytest.mark.parametrize("patch", [(4, 24, 24), (4, 8, 8), (16, 16), (24, 24)])
def test_each_small_patch_has_a_masked_voxel_or_its_loss_would_be_nan(patch):
    stack = tiff.Stack(image(1, 1, 8, 64, 64))
    config = tutorial.configuration(stack, tutorial.Settings(patch), 0, {}).algorithm_config.n2v_config
    *_, mask = N2VManipulate(config, device="cpu")(torch.rand(3000, 1, *patch))
    assert mask.flatten(1).any(1).all()


def test_slices_return_to_their_place_after_2d_denoising(tmp_path):
    class Unchanged:
        def predict(self, samples, checkpoint):
            return [samples], []

    stack = tiff.Stack(image(2, 3, 4, 5, 6), tiff.AXES)
    run = tutorial.Run("flywing", quick=True, device="cpu", out=tmp_path, seed=0)
    np.testing.assert_array_equal(
        tutorial.denoise(run, Unchanged(), stack, [0, 1, 2], tutorial.Settings((4, 4))), stack.voxels
    )


def test_the_tutorials_download_on_torch_2_7(recipe, served, simulate, monkeypatch):
    simulate("2.7")
    folder, address = served
    monkeypatch.setattr(data, "URL", f"{address}/flywing-data.zip")
    assert "--stack" in recipe("flywing")
    with zipfile.ZipFile(folder / "flywing-data.zip", "w") as archive:
        archive.write(write("flywing.tif", image(5, 50, 50)))
        archive.writestr("__MACOSX/._flywing.tif", "")
    monkeypatch.setattr(data, "SHA256", hashlib.sha256((folder / "flywing-data.zip").read_bytes()).hexdigest())
    with mps_sim.count() as counts:
        assert recipe("flywing", "--epochs", 1) is None
    assert counts["kernel"]["max_pool3d_backward"]
    assert tifffile.imread("results/flywing/denoised.tif").shape == (5, 50, 50)


@pytest.mark.parametrize(
    ("voxels", "arguments", "words"),
    [
        (np.where(image(8, 64, 64) > 150, np.nan, 1), [], "NaN or infinite"),
        (np.zeros((8, 64, 64), np.uint8), [], "constant"),
        (image(8, 64, 64), ["--axes", "CZYX"], "names 4 axes, but in.tif has 3"),
        (image(8, 64, 64), ["--axes", "ZZX"], "each once"),
        (image(2, 8, 64, 64), [], "Name them with --axes"),
        (image(64, 64, 8), [], "too small to learn from"),
        (image(8, 64, 64), ["--patch-size", "16,32,32"], "smaller than a patch along Z"),
        (image(8, 64, 64), ["--patch-size", "8,64,64"], "none to validate on"),
        (image(8, 64, 64) > 100, [], "needs integers or floats"),
        (image(64, 64, 64), ["--batch-size", 24], "cannot fit in memory"),
    ],
)
def test_bad_input_is_named_before_training(recipe, monkeypatch, voxels, arguments, words):
    monkeypatch.setenv("MPS_PORTS_MEMORY_GB", "0.02")
    assert words in recipe("flywing", "--quick", "--stack", write("in.tif", voxels), "--out", "out", *arguments)
    assert not list(Path("out").rglob("*.ckpt"))


def test_files_that_are_not_what_they_seem(recipe):
    whole = Path(write("whole.tif", image(8, 64, 64))).read_bytes()
    for name, content in {"text.tif": b"text", "cut.tif": whole[: len(whole) // 2], "text.zip": b"text"}.items():
        Path(name).write_bytes(content)
        assert f"Cannot read {name}" in recipe("flywing", "--quick", "--stack", name)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("kind", [{}, {"metadata": None}, {"imagej": True}, {"ome": True}, {"bigtiff": True}, "pages"])
def test_a_stack_that_is_cut_anywhere_is_refused_or_whole(kind, compression):
    voxels, content = image(8, 16, 16), io.BytesIO()
    if kind == "pages":
        with tifffile.TiffWriter(content) as writer:
            for plane in voxels:
                writer.write(plane, compression=compression, metadata=None)
    else:
        tifffile.imwrite(content, voxels, compression=compression, **kind)
    content = content.getvalue()
    lengths = [*range(0, len(content), 197), len(content)]
    read = {}
    for length in lengths:
        with contextlib.suppress(ValueError):
            read[length] = tiff.read(io.BytesIO(content[:length]), "in.tif", None).voxels
    assert len(content) in read
    for found in read.values():
        np.testing.assert_array_equal(found.squeeze(), voxels)


def test_a_stack_past_the_memory_is_refused_from_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr("mps_recipes._limits.total_memory", lambda device: 10**5)
    monkeypatch.delattr(tifffile.TiffPageSeries, "asarray")
    with pytest.raises(MemoryError, match="A stack of 32,768 voxels needs"):
        tiff.read(write(tmp_path / "in.tif", image(8, 64, 64)), "in.tif", None)


@pytest.mark.parametrize(("arguments", "denoised"), [([], [0, 2]), (["--channel", 3], [2])])
def test_blank_channels_and_opacity_are_copied(recipe, one_step, arguments, denoised):
    voxels = image(64, 64, 4).astype("uint8")
    voxels[..., 1] = 7
    path = write("in.tif", voxels, photometric="rgb")
    assert recipe("flywing", "--quick", "--stack", path, "--out", "out", "--device", "cpu", *arguments) is None
    changed = (tifffile.imread("out/denoised.tif") != voxels).any((0, 1))
    assert np.flatnonzero(changed).tolist() == denoised
    assert "is constant" in recipe("flywing", "--quick", "--stack", path, "--channel", 2)
    assert "the last channel is number 4" in recipe("flywing", "--quick", "--stack", path, "--channel", 5)
    assert "would replace its input" in recipe("flywing", "--quick", "--stack", "out/denoised.tif", "--out", "out")


def test_ctrl_c_keeps_the_last_epoch_and_resume_goes_on(recipe, monkeypatch, capsys):
    monkeypatch.setattr(tutorial, "QUICK", tutorial.QUICK._replace(steps=2))
    command = ("flywing", "--quick", "--stack", write("in.tif", image(8, 64, 64)), "--out", "out")

    def saved(folder="out"):
        """Return the steps, those that updated BatchNorm's statistics, and the learning rate's share."""
        state = torch.load(f"{folder}/model.ckpt", map_location="cpu")
        (tracked,) = {int(count) for name, count in state["state_dict"].items() if "num_batches" in name}
        rate = state["optimizer_states"][0]["param_groups"][0]["lr"] / tutorial.QUICK.learning_rate
        return state["global_step"], tracked, round(rate, 6)

    def losses():
        return json.loads(Path("out/metrics.json").read_text())["loss"]["training"]

    def interrupt(_, trainer, *arguments):
        if trainer.global_step == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(progress.Progress, "on_train_batch_end", interrupt)
        # Lightning ignores any further Ctrl-C for the rest of the process.
        patch.setattr("signal.signal", lambda *arguments: None)
        assert recipe(*command, "--epochs", 3)
    assert "--resume" in capsys.readouterr().out
    assert saved() == (4, 4, 1)
    assert recipe(*command, "--epochs", 3, "--resume") is None
    assert (saved(), len(first := losses())) == ((6, 4, 0.1), 3)
    # A run that was stopped while it denoised has no epoch left.
    Path("out/denoised.tif").unlink()
    assert recipe(*command, "--epochs", 3, "--resume") is None
    assert Path("out/denoised.tif").exists()
    assert recipe(*command, "--epochs", 5, "--resume") is None
    assert (saved(), len(losses()), losses()[:3]) == ((10, 6, 0.1), 5, first)
    assert "at least 5" in recipe(*command, "--epochs", 4, "--resume")
    assert "another --n2v2" in recipe(*command, "--n2v2", "--resume")
    assert recipe(*command, "--epochs", 1) is None
    assert (saved(), saved("out/earlier-runs/1")) == ((2, 2, 1), (10, 6, 0.1))
