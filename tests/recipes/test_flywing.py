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
import released
from helpers import Touches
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
    first_words = [line.split()[0] for line in printed.out.splitlines() if line and not line.startswith("The result")]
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
def test_a_result_of_the_wrong_contrast_is_at_fault(contrast):
    truth = image(1, 2, 20, 40, 40)
    noisy = truth + np.random.default_rng(1).normal(0, 30, truth.shape)
    denoised = truth * np.reshape([1, contrast], (2, 1, 1, 1))
    contrasts = brightness.contrasts(noisy, denoised, [0, 1])
    assert contrasts == pytest.approx([1, contrast], abs=0.03)
    assert ("contrast in channel 2" in str(brightness.fault(contrasts, [0, 1]))) == (contrast != 1)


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
    assert stack.form.tags["resolution"] == ((4, 1), (4, 1))
    assert kind == "bare" or "0.5" in str(stack.form.ome_xml or stack.form.metadata["PhysicalSizeZ"])
    with pytest.raises(ValueError, match="holds 2 images"):
        read(voxels, image(6, 30, 31))


@pytest.mark.parametrize("shape", [(30, 31), (16, 16)])
def test_a_smaller_second_measurement_is_no_thumbnail(tmp_path, shape):
    with tifffile.TiffWriter(tmp_path / "in.tif", ome=True) as writer:
        writer.write(image(32, 32).astype("uint16"))
        writer.write(image(*shape).astype("uint16"))
    with pytest.raises(ValueError, match="holds 2 images"):
        tiff.read(tmp_path / "in.tif", "in.tif", None)


@pytest.mark.parametrize(
    ("shape", "options", "denoised"),
    [
        ((4, 6, 7), {}, [0, 1, 2, 3]),
        ((6, 7, 4), {}, [0, 1, 2, 3]),
        ((6, 7, 4), {"metadata": None}, [0, 1, 2]),
        ((6, 7, 2), {"metadata": None, "photometric": "minisblack", "extrasamples": ["unassalpha"]}, [0]),
    ],
)
def test_a_fourth_plane_that_tifffile_calls_opacity_is_denoised(tmp_path, shape, options, denoised):
    tifffile.imwrite(tmp_path / "in.tif", image(*shape).astype("uint16"), **options)
    assert data.choose_channels(tiff.read(tmp_path / "in.tif", "in.tif", None), []) == denoised
    assert copy_through_the_recipe(tmp_path / "in.tif")[1].extrasamples == (tifffile.EXTRASAMPLE.UNASSALPHA,)


def test_a_microscopes_own_texts_are_kept(tmp_path):
    description, scan = '{"exposure_ms": 20}', (34682, "s", 0, "[Scan]\r\nPixelWidth=1e-9\r\n", True)
    tifffile.imwrite(tmp_path / "in.tif", image(5, 6, 7), description=description, extratags=[scan], metadata=None)
    found, page, _ = copy_through_the_recipe(tmp_path / "in.tif")
    assert (found.shape, page.description) == ((5, 6, 7), description)
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert file.fei_metadata == {"Scan": {"PixelWidth": 1e-9}}


def test_a_hot_pixel_is_replaced_and_a_bright_spot_is_not():
    expected = image(1, 1, 8, 64, 64).astype("uint16")
    expected[0, 0, 2, 9:12, 9:12] = 20_000
    expected[0, 0, 2, 10, 10] = 60_000
    expected[..., :2, 4:7] = 100
    voxels = expected.copy()
    voxels[..., 0, 5] = 4095
    brightness.replace_hot_pixels(voxels, [0])
    np.testing.assert_array_equal(voxels, expected)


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


def test_planes_that_may_be_slices_or_channels_need_axes(tmp_path):
    def read(count, axes=None, **options):
        return tiff.read(write(tmp_path / "in.tif", image(count, 6, 7), **options), "in.tif", axes).axes

    named = {"axes": "CYX", "Channel": {"Name": list("abcdefghi")}}
    assert [read(2, imagej=True), read(9, "CYX", imagej=True), read(9, ome=True, metadata=named)] == ["CYX"] * 3
    with pytest.raises(ValueError, match="Give --axes ZYX if they are slices"):
        read(9, imagej=True)
    with pytest.raises(ValueError, match="Name them with --axes"):
        read(2)
    assert read(9) == "ZYX"
    assert copy_through_the_recipe(tmp_path / "in.tif")[1].description == '{"shape": [9, 6, 7], "axes": "QYX"}'


def test_imagejs_labels_colours_and_orientation_are_kept(tmp_path):
    table = np.arange(3 * 256).reshape(3, 256).astype("uint8")
    kept = {"Labels": ["é", "β", "c", "d"], "Info": "Größe = 1\n", "Ranges": (0.0, 9.0, 1.0, 8.0), "xorigin": 3}
    tags = [(274, "H", 1, 6, False), (315, "s", 0, "Zoë".encode(), True)]
    metadata = kept | {"LUTs": [table, table[::-1]]}
    write(
        tmp_path / "in.tif", image(2, 2, 6, 7).astype("uint16"), "ZCYX", imagej=True, metadata=metadata, extratags=tags
    )
    copy_through_the_recipe(tmp_path / "in.tif")
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert kept.items() <= file.imagej_metadata.items()
        np.testing.assert_array_equal(file.imagej_metadata["LUTs"], metadata["LUTs"])
        assert [file.pages.first.tags.valueof(name) for name in ("Orientation", "Artist")] == [6, "Zoë"]


@pytest.mark.parametrize("axes", [None, "CZYX"])
def test_omes_description_is_kept_as_far_as_it_still_holds(tmp_path, axes):
    channels = {"Name": ["DAPI", "β-tubulin"], "EmissionWavelength": [461, 509]}
    metadata = {"Name": "wing", "Description": "a < b", "Channel": channels, "Plane": {"DeltaT": list(range(10))}}
    write(
        path := tmp_path / "in.tif", (voxels := image(5, 2, 6, 7)).astype("uint16"), "ZCYX", ome=True, metadata=metadata
    )
    tiff.write(
        tmp_path / "out.tif",
        tiff.read(path, "in.tif", axes)._replace(voxels=tiff._rearranged(voxels, axes or "ZCYX", tiff.AXES)),
    )
    before, after = (
        tifffile.xml2dict(tifffile.tiffcomment(each))["OME"]["Image"] for each in (path, tmp_path / "out.tif")
    )
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), voxels)
    if axes is None:
        assert after == before | {"Pixels": before["Pixels"] | {"Type": "float"}}
    else:
        assert (after["Name"], len(after["Pixels"]["Channel"]), "Plane" in after["Pixels"]) == ("wing", 5, False)


def test_a_table_of_colours_is_kept_and_a_palette_is_refused(tmp_path):
    voxels, ramp = image(6, 7).astype("uint8"), np.arange(256, dtype="uint16") * np.array([[0], [257], [0]], "uint16")
    shuffled = np.random.default_rng(0).permuted(ramp, axis=1)
    tifffile.imwrite(path := tmp_path / "in.tif", voxels, imagej=True, colormap=shuffled)
    assert copy_through_the_recipe(path)[1].description.startswith("ImageJ")
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        np.testing.assert_array_equal(file.pages.first.colormap, shuffled)
    tifffile.imwrite(path, voxels, colormap=ramp)
    np.testing.assert_array_equal(copy_through_the_recipe(path)[0], voxels)
    tifffile.imwrite(path, voxels, colormap=shuffled)
    with pytest.raises(ValueError, match="places in a palette"):
        copy_through_the_recipe(path)
    tifffile.imwrite(path, image(6, 7, 4).astype("uint8"), photometric="separated")
    with pytest.raises(ValueError, match="stored as SEPARATED"):
        copy_through_the_recipe(path)


def write_ome_set(folder, images):
    """Write each plane of each ZYX image to a file of its own, as ``IMAGE_Z.ome.tif``, and all descriptions to each."""
    described = ""
    for number, voxels in enumerate(images):
        sizes = 'SizeZ="{}" SizeY="{}" SizeX="{}" SizeC="1" SizeT="1"'.format(*voxels.shape)
        planes = "".join(
            f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
            f'<UUID FileName="{number}_{z}.ome.tif">{number}_{z}</UUID></TiffData>'
            for z in range(len(voxels))
        )
        described += (
            f'<Image Name="{number}"><Pixels DimensionOrder="XYZCT" Type="float" {sizes}>{planes}</Pixels></Image>'
        )
    for number, voxels in enumerate(images):
        for z, plane in enumerate(voxels):
            xml = f'<?xml version="1.0"?><OME UUID="{number}_{z}">{described}</OME>'
            tifffile.imwrite(folder / f"{number}_{z}.ome.tif", plane, description=xml, metadata=None)


def test_one_file_of_an_ome_set_gives_its_whole_image_or_a_refusal(tmp_path):
    write_ome_set(tmp_path, images := [image(3, 6, 7, seed=seed) for seed in range(2)])
    for number, voxels in enumerate(images):
        found, page, _ = copy_through_the_recipe(tmp_path / f"{number}_1.ome.tif")
        np.testing.assert_array_equal(found, voxels)
        assert tifffile.xml2dict(page.description)["OME"]["Image"]["Name"] == number
    (tmp_path / "1_2.ome.tif").unlink()
    with pytest.raises(ValueError, match="1 of its 3 planes are missing"):
        tiff.read(tmp_path / "1_0.ome.tif", "in.tif", None)
    pointer = '<?xml version="1.0"?><OME><BinaryOnly MetadataFile="set.companion.ome" UUID="1"/></OME>'
    tifffile.imwrite(tmp_path / "part.ome.tif", images[0][0], description=pointer, metadata=None)
    with pytest.raises(ValueError, match=r"one file of a set that set\.companion\.ome describes"):
        tiff.read(tmp_path / "part.ome.tif", "in.tif", None)


@released.EACH_VERSION
def test_a_released_model_denoises_as_it_does_in_stock(recipe, version, mps):
    released.skip_before("careamics", "0.3.5")
    released.unpack(version, "flywing")
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    # The stored weights are too coarse to keep the contrast.
    assert "not to be trusted: in.tif" in recipe("flywing", "--model=out/model.ckpt", "--stack=in.tif", "--axes=ZYX")
    voxels, stock = tifffile.imread("in.tif"), CAREamist(checkpoint_path="out/model.ckpt", work_dir="stock")
    (expected,), _ = stock.predict(voxels, axes="ZYX")
    found = tifffile.imread("results/flywing-model/denoised/in.tif")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    assert json.loads(Path("results/flywing-model/metrics.json").read_text())["device"] == mps.type
    assert before == {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def test_a_model_denoises_a_folder_and_names_what_does_not_suit_it(recipe, one_step, monkeypatch):
    monkeypatch.setattr(brightness, "_CONTRAST_TOLERANCE", np.inf)
    voxels, common = image(2, 64, 64), ("flywing", "--out=out", "--device=cpu")
    Path("in/deep").mkdir(parents=True)
    assert recipe(*common, "--quick", "--channel=2", "--stack", write("in/deep/a.tif", voxels, "CYX", **IMAGEJ)) is None
    assert "is a folder" in recipe(*common, "--stack=in")
    command = (*common, "--model=out/model.ckpt", "--stack=in")
    write_ome_set(Path("in"), [image(3, 20, 21)])
    Path("in/._a.tif").write_text("not an image")
    assert recipe(*command) is None
    assert sorted(path.name for path in Path("out/denoised").rglob("*.tif")) == ["0_0.ome.tif", "a.tif"]
    assert Path("out/denoised/deep/a.tif").read_bytes() == Path("out/denoised.tif").read_bytes()
    assert tifffile.imread("out/denoised/0_0.ome.tif").shape == (3, 20, 21)
    assert "loss" in json.loads(Path("out/metrics-of-flywing.json").read_text())
    write("in/bright.tif", 257 * voxels[0])
    write("in/dim.tif", voxels[0] / 16)
    write("in/hot.tif", np.where(voxels[0] == voxels[0].max(), 65535, voxels[0]))
    write("in/three.tif", image(3, 8, 8), "CYX")
    Path("in/text.tif").write_text("not an image")
    assert "bright.tif, dim.tif, text.tif, three.tif" in recipe(*command)
    errors = {
        name: entry.get("error") for name, entry in json.loads(Path("out/metrics.json").read_text())["stacks"].items()
    }
    assert "the model learnt from" in errors["bright.tif"]
    assert "the model learnt from" in errors["dim.tif"]
    assert errors["hot.tif"] is None
    assert "the model takes 1" in errors["three.tif"]
    assert Path("out/denoised/deep/a.tif").exists()
    assert Path("out/earlier-runs/1/denoised/deep/a.tif").exists()
    assert "--epochs is for training" in recipe(*command, "--epochs=2")


def test_a_model_runs_no_code_and_brings_no_settings_of_its_trainer(recipe):
    released.skip_before("careamics", "0.3.5")
    released.unpack(2, "flywing")
    command, checkpoint = (
        ("flywing", "--model=other.ckpt", "--stack=in.tif", "--axes=ZYX"),
        torch.load("out/model.ckpt"),
    )
    for content in (checkpoint | {"extra": Touches(Path("touched"))}, {"state_dict": {}}):
        torch.save(content, "other.ckpt")
        assert "is not a model that flywing trained" in recipe(*command)
    assert not Path("touched").exists()
    # Lightning's own loader imports and calls the function that this entry names.
    checkpoint["hyper_parameters"]["_instantiator"] = "a_module_that_does_not_exist.run"
    checkpoint["careamics_info"]["training_config"]["trainer_params"]["accelerator"] = "tpu"
    torch.save(checkpoint, "other.ckpt")
    recipe(*command, "--device=cpu")
    assert Path("results/flywing-model/denoised/in.tif").exists()


@pytest.mark.parametrize("patch", [(4, 24, 24), (4, 8, 8), (16, 16), (24, 24)])
def test_each_small_patch_has_a_masked_voxel_or_its_loss_would_be_nan(patch):
    stack = tiff.Stack(image(1, 1, 8, 64, 64))
    config = tutorial.configuration(stack, tutorial.Settings(patch), 0, {}).algorithm_config.n2v_config
    *_, mask = N2VManipulate(config, device="cpu")(torch.rand(3000, 1, *patch))
    assert mask.flatten(1).any(1).all()


def test_slices_return_to_their_place_after_2d_denoising():
    class Unchanged:
        def predict(self, samples, checkpoint):
            return [samples], []

    stack = tiff.Stack(image(2, 3, 4, 5, 6), tiff.AXES)
    np.testing.assert_array_equal(tutorial.denoise(Unchanged(), stack, [0, 1, 2], 2), stack.voxels)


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
        # One epoch is too few, and a full run says so with its exit.
        assert "of the input's contrast" in recipe("flywing", "--epochs", 1)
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
            read[length] = tiff.read(io.BytesIO(content[:length]), "in.tif", "ZYX").voxels
    assert len(content) in read
    for found in read.values():
        np.testing.assert_array_equal(found.squeeze(), voxels)


def test_a_stack_past_the_memory_is_refused_from_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr("mps_recipes._shared.limits.total_memory", lambda device: 10**5)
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
