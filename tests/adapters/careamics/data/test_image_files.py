"""Folders, TIFF files and OME-Zarr stores as people save them, through ``train`` and ``predict_to_disk``."""

import pickle
import threading

import numpy as np
import pytest
import tifffile
import zarr

from mps_ports.careamics import CAREamistMPS
from mps_ports.careamics._prediction.writing import TiffWriter
from stacks import configuration, image

VOXELS = image(8, 16, 20).round()
ZYX = {"data_type": "tiff", "axes": "ZYX"}


@pytest.fixture(scope="module")
def careamist(tmp_path_factory):
    """A model that was trained on a folder with the files that macOS and Jupyter leave."""
    folder = tmp_path_factory.mktemp("stacks")
    tifffile.imwrite(folder / "a.tif", image(16, 32, 32))
    (folder / ".ipynb_checkpoints").mkdir()
    for name in ("._a.tif", ".ipynb_checkpoints/a-checkpoint.tif"):
        (folder / name).write_text("not an image")
    config = configuration(data_type="tiff", accelerator="cpu", steps=1)
    careamist = CAREamistMPS(config, work_dir=tmp_path_factory.mktemp("work"), enable_progress_bar=False)
    careamist.train(train_data=folder)
    return careamist


@pytest.fixture(scope="module")
def expected(careamist):
    return careamist.predict(VOXELS, data_type="array")[0][0]


def test_each_result_has_the_form_of_its_input(careamist, expected, tmp_path):
    pytest.importorskip("careamics", "0.3.5")
    (folder := tmp_path / "in").mkdir()
    labels = [f"plane é{number}" for number in range(8)]
    imagej = {"axes": "ZYX", "spacing": 0.29, "unit": "um", "Labels": labels, "cf": 0, "c0": 5.0, "c1": 2.0}
    tifffile.imwrite(folder / "a.tif", VOXELS.astype("uint16"), imagej=True, resolution=(4, 5), metadata=imagej)
    ome = {"axes": "ZYX", "PhysicalSizeZ": 0.5, "Channel": {"Name": "DAPI"}}
    tifffile.imwrite(folder / "b.tif", VOXELS, ome=True, metadata=ome)
    tifffile.imwrite(folder / "c.tif", VOXELS, resolution=(2, 2), metadata={"sample": "wing"})
    (folder / "._a.tif").write_text("not an image")
    careamist.predict_to_disk(folder, prediction_dir=tmp_path / "out", **ZYX)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.tiff", "b.tiff", "c.tiff"]
    with tifffile.TiffFile(tmp_path / "out/a.tiff") as file:
        # Upstream's stitching moves a few results by one step of float32.
        np.testing.assert_allclose(file.asarray(), 2 * expected + 5, rtol=5e-7)
        assert (file.imagej_metadata["spacing"], file.imagej_metadata["Labels"]) == (0.29, labels)
        assert (file.pages.first.resolution, "cf" in file.imagej_metadata) == ((4, 5), False)
    with tifffile.TiffFile(tmp_path / "out/b.tiff") as file:
        np.testing.assert_allclose(file.asarray(), expected, rtol=5e-7)
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (pixels["PhysicalSizeZ"], pixels["Channel"]["Name"]) == (0.5, "DAPI")
    with tifffile.TiffFile(tmp_path / "out/c.tiff") as file:
        np.testing.assert_allclose(file.asarray(), expected, rtol=5e-7)
        assert (file.shaped_metadata[0]["sample"], file.pages.first.resolution) == ("wing", (2, 2))
    with pytest.raises(FileExistsError):
        careamist.predict_to_disk(folder / "c.tif", prediction_dir=tmp_path / "out", **ZYX)


def test_a_result_is_written_while_the_next_is_predicted_and_no_error_is_lost(tmp_path, monkeypatch):
    sources, write, may_write = [tmp_path / "a.tif", tmp_path / "gone.tif"], TiffWriter._write, threading.Event()
    tifffile.imwrite(sources[0], VOXELS)
    monkeypatch.setattr(TiffWriter, "_write", lambda *arguments: may_write.wait(30) and write(*arguments))
    writer = TiffWriter(sources, tmp_path / "out", None, keeps_channels=True, keeps_scale=True).__enter__()
    writer(tmp_path / "out/a.tiff", VOXELS)
    assert not (tmp_path / "out").exists()
    may_write.set()
    writer(tmp_path / "out/gone.tiff", VOXELS)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/a.tiff"), VOXELS)
    with pytest.raises(FileNotFoundError, match=r"gone\.tif"):
        writer.__exit__(None, None, None)
    assert isinstance(pickle.loads(pickle.dumps(writer)), TiffWriter)


@pytest.mark.filterwarnings("ignore:.*Batch normalization is used")
def test_a_name_in_capitals_is_not_passed_over_in_silence(careamist, tmp_path):
    for name in ("a.tif", "b.TIF"):
        tifffile.imwrite(tmp_path / name, VOXELS)
    with pytest.warns(UserWarning, match=r"rename these.*b\.TIF"):
        assert len(careamist.predict(tmp_path, **ZYX)[0]) == 1


def test_cares_result_keeps_the_scale_of_its_targets(tmp_path):
    care = CAREamistMPS(configuration("care", "YX", "cpu", steps=1), work_dir=tmp_path, enable_progress_bar=False)
    care.train(train_data=image(48, 48) + 32768, train_data_target=image(48, 48))
    stored, signed = (VOXELS[0] + 32768).astype("uint16"), {"cf": 0, "c0": -32768.0, "c1": 1.0}
    tifffile.imwrite(tmp_path / "a.tif", stored, imagej=True, metadata=signed)
    care.predict_to_disk(tmp_path / "a.tif", data_type="tiff", prediction_dir=tmp_path / "out")
    # CAREamics 0.2 adds axes for the sample and the channel.
    written = tifffile.imread(tmp_path / "out/a.tiff").squeeze()
    np.testing.assert_allclose(written, care.predict(stored)[0][0].squeeze(), rtol=5e-7)


def test_files_of_one_name_in_two_folders_keep_their_own_voxel_size(careamist, tmp_path):
    pytest.importorskip("careamics", "0.3.5")
    (tmp_path / "in/in").mkdir(parents=True)
    for name, spacing in {"in/a.tif": 1, "in/in/a.tif": 2}.items():
        tifffile.imwrite(tmp_path / name, VOXELS, imagej=True, metadata={"axes": "ZYX", "spacing": spacing})
    careamist.predict_to_disk(tmp_path / "in", prediction_dir=tmp_path / "out", **ZYX)
    for name, spacing in {"out/a.tiff": 1, "out/in/a.tiff": 2}.items():
        with tifffile.TiffFile(tmp_path / name) as file:
            assert file.imagej_metadata["spacing"] == spacing


@pytest.mark.filterwarnings("ignore:Switching from all channels")
@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_one_channel_of_two_keeps_the_voxel_size_and_not_the_others_name(careamist, expected, tmp_path, kind):
    names = {"Labels": ["DAPI", "GFP"] * 8} if kind == "imagej" else {"Channel": {"Name": ["DAPI", "GFP"]}}
    metadata = {"axes": "ZCYX", "spacing": 0.29, "PhysicalSizeZ": 0.29, **names}
    tifffile.imwrite(tmp_path / "a.tif", np.stack([-VOXELS, VOXELS], 1), metadata=metadata, **{kind: True})
    options = {"data_type": "tiff", "axes": "ZCYX", "channels": [1]}
    careamist.predict_to_disk(tmp_path / "a.tif", prediction_dir=tmp_path / "out", **options)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/a.tiff").squeeze(), expected)
    content = (tmp_path / "out/a.tiff").read_bytes().replace(b"\0", b"")
    assert b"0.29" in content
    assert b"DAPI" not in content


def test_a_file_of_which_only_a_part_would_be_read_is_refused(careamist, tmp_path):
    with tifffile.TiffWriter(tmp_path / "thumbnail.tif") as writer:
        writer.write(VOXELS[0, :8, :8])
        writer.write(VOXELS)
    tifffile.imwrite(tmp_path / "cut.tif", VOXELS, imagej=True)
    (tmp_path / "cut.tif").write_bytes((tmp_path / "cut.tif").read_bytes()[:5000])
    for name, words in {"thumbnail.tif": "only a thumbnail", "cut.tif": "cut short"}.items():
        with pytest.raises(ValueError, match=f"{name}: .*{words}"):
            careamist.predict(tmp_path / name, **ZYX)


@pytest.mark.parametrize(("zarr_format", "group_path"), [(2, ""), (3, ""), (2, "A/1/0")])
def test_only_the_full_level_of_a_pyramid_is_denoised(careamist, expected, tmp_path, zarr_format, group_path):
    levels = [
        {"path": str(n), "coordinateTransformations": [{"type": "scale", "scale": [1, 2**n, 2**n]}]} for n in (0, 1)
    ]

    def attributes(levels):
        description = {"multiscales": [{"datasets": levels}], "omero": {"channels": [{"label": "DAPI"}]}}
        return description if zarr_format == 2 else {"ome": {"version": "0.5", **description}}

    for name, voxels in {"a": VOXELS, "b": VOXELS[::-1]}.items():
        root = zarr.open_group(tmp_path / f"in/{name}.zarr", mode="w", zarr_format=zarr_format)
        group = root.create_group(group_path) if group_path else root
        group.attrs.update(attributes(levels))
        for level, values in enumerate([voxels, voxels[:, ::2, ::2]]):
            names = {"dimension_names": list("zyx")} if zarr_format == 3 else {}
            group.create_array(str(level), shape=values.shape, dtype="float32", **names)[:] = values
    options = {"data_type": "zarr", "write_type": "zarr", "in_memory": False}
    careamist.predict_to_disk(tmp_path / "in", **options, prediction_dir=tmp_path / "out")
    first, second = (zarr.open_group(tmp_path / f"out/{name}_output.zarr", path=group_path, mode="r") for name in "ab")
    assert (list(first.array_keys()), first.metadata.zarr_format) == (["0"], zarr_format)
    assert first.attrs.asdict() == second.attrs.asdict() == attributes(levels[:1])
    assert zarr_format == 2 or first["0"].metadata.dimension_names == tuple("zyx")
    np.testing.assert_array_equal(first["0"][:], expected)
    np.testing.assert_array_equal(second["0"][:], careamist.predict(VOXELS[::-1], data_type="array")[0][0])
