"""``Detector``: its results, the images and weights that it takes, and its download."""

import functools
import gc
import http.server
import itertools
import json
import pickle
import re
import shutil
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import mps_ports.yolox
from helpers import python

config = pytest.importorskip("yolox.config")

import cv2  # noqa: E402
import tifffile  # noqa: E402
from PIL import ExifTags, Image  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from yolox.data import ValTransform  # noqa: E402
from yolox.utils import postprocess  # noqa: E402

from mps_ports.yolox import Detections, Detector, _weights, read_rgb  # noqa: E402

NAMES = ["a", "b", "c"]


@pytest.fixture(scope="module")
def stock():
    """An untrained Nano whose outputs depend on its input."""
    torch.manual_seed(0)
    settings = config.YoloxNano()
    settings.num_classes = len(NAMES)
    model = settings.get_model()
    model.head.initialize_biases(0.5)
    # One pass with a momentum of 1 sets BatchNorm's statistics. With the initial ones, the signal would die out.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model.head.training = False
    with torch.no_grad():
        model.head(model.backbone(255 * torch.rand(4, 3, 64, 96)))
    return model.eval()


@pytest.fixture(scope="module")
def weights(stock, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "nano.pth"
    torch.save({"model": stock.state_dict(), "start_epoch": 300, "best_ap": np.float64(0.25)}, path)
    return path


@pytest.fixture(scope="module")
def detector(weights, mps):
    return Detector(weights, class_names=NAMES, size=(64, 96), device=mps)


@pytest.fixture
def rgb():
    return np.random.default_rng(0).integers(256, size=(50, 80, 3), dtype=np.uint8)


def assert_same(actual, expected):
    assert len(expected) > 0
    # NumPy's comparison takes two NaNs as equal.
    assert np.isfinite(expected.boxes).all()
    assert np.isfinite(expected.scores).all()
    assert actual.names == expected.names
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    np.testing.assert_array_equal(actual.scores, expected.scores)


def test_it_gives_what_upstreams_demo_gives(stock, weights, rgb, tmp_path):
    Image.fromarray(rgb).save(tmp_path / "image.png")
    pixels, _ = ValTransform()(cv2.imread(str(tmp_path / "image.png")), None, (64, 96))
    with torch.no_grad():
        rows = postprocess(stock(torch.from_numpy(pixels)[None]), 3, 0.25, 0.45, class_agnostic=True)[0].numpy()
    found = Detector(weights, class_names=NAMES, size=(64, 96), device="cpu")(
        tmp_path / "image.png", class_agnostic=True
    )
    assert np.isfinite(rows).all()
    np.testing.assert_array_equal(found.boxes, rows[:, :4] / np.float32(1.2))
    np.testing.assert_array_equal(found.scores, rows[:, 4] * rows[:, 5])
    assert found.names == [NAMES[int(label)] for label in rows[:, 6]]


@pytest.mark.parametrize("release", ["2.7", "2.11", "2.16"])
def test_the_dog(nano, simulate, release):
    simulate(release)
    detector = Detector("yolox-nano", weights=nano)
    found = detector(nano.with_name("dog.jpg"), class_agnostic=True)
    assert next(detector.model.parameters()).is_mps
    assert found.names == ["dog", "bicycle", "car"]
    assert found.scores == pytest.approx([0.855, 0.803, 0.798], abs=5e-4)


def test_paths_images_arrays_and_batches(detector, rgb, tmp_path):
    Image.fromarray(rgb).save(tmp_path / "image.png")
    sources = [tmp_path / "image.png", str(tmp_path / "image.png"), Image.fromarray(rgb), rgb[::-1].copy()[::-1]]
    expected = detector(rgb)
    for found in [*map(detector, sources), *detector(iter(sources), batch_size=1)]:
        assert_same(found, expected)
    batch = detector(np.stack([rgb, rgb[::-1], rgb]), batch_size=2)
    assert_same(batch[2], expected)
    assert batch[0].scores[0] == pytest.approx(expected.scores[0], abs=1e-3)
    assert batch[1].scores[0] != batch[0].scores[0]
    assert detector([]) == []
    assert detector(rgb, confidence=1).boxes.shape == (0, 4)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_other_modes_give_the_detections_of_their_rgb(detector, rgb, tmp_path, mode):
    image = Image.fromarray(rgb).convert(mode)
    image.save(tmp_path / "image.tif")
    for source in (image, tmp_path / "image.tif"):
        assert_same(detector(source), detector(np.asarray(image.convert("RGB"))))


@pytest.mark.parametrize("name", ["gray.png", "gray.tif", "gray.pgm", "colour.png"])
def test_sixteen_bits(detector, rgb, tmp_path, name):
    pixels = rgb if "colour" in name else rgb[..., [0, 0, 0]]
    deep = (pixels if "colour" in name else pixels[..., 0]).astype(np.uint16) * 257
    cv2.imwrite(str(tmp_path / name), deep[..., ::-1] if "colour" in name else deep)
    for source in (tmp_path / name, deep, deep.astype(">u2")):
        assert_same(detector(source), detector(pixels))


@pytest.mark.parametrize("name", ["gray.png", "gray.tif", "colour.png", "colour.tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_camera_that_fills_fewer_than_sixteen_bits(rgb, tmp_path, name, bits):
    pixels = rgb if "colour" in name else rgb[..., [0, 0, 0]]
    deep = (pixels if "colour" in name else pixels[..., 0]).astype(np.uint16) << (bits - 8)
    cv2.imwrite(str(tmp_path / name), deep[..., ::-1] if "colour" in name else deep)
    for source in (tmp_path / name, deep):
        np.testing.assert_array_equal(read_rgb(source), pixels)


def test_a_hot_pixel_does_not_set_the_scale_but_a_small_object_does(rgb):
    deep, expected = 16 * rgb.astype(np.uint16), rgb.copy()
    deep[7, 9], expected[7, 9] = 65535, 255
    np.testing.assert_array_equal(read_rgb(deep), expected)
    dark = np.full((400, 400), 200, np.uint16)
    dark[5:8, 5:8] = 40_000
    np.testing.assert_array_equal(read_rgb(dark)[..., 0], dark >> 8)


@pytest.mark.parametrize(("white", "step"), [(255, 1), (65535, 257), (65535, 16), (4095, 16)])
def test_white_is_zero_at_any_depth(rgb, tmp_path, white, step):
    stored = (white - step * rgb[..., 0].astype(int)).astype(np.min_scalar_type(white))
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite")
    np.testing.assert_array_equal(read_rgb(tmp_path / "a.tif"), rgb[..., [0, 0, 0]])


def test_imagejs_signed_sixteen_bits(rgb, tmp_path):
    def read(values):
        calibration = {"cf": 0, "c0": -32768.0, "c1": 1.0}
        tifffile.imwrite(tmp_path / "a.tif", (values + 32768).astype(np.uint16), imagej=True, metadata=calibration)
        return read_rgb(tmp_path / "a.tif")

    np.testing.assert_array_equal(read(grey := rgb[..., 0].astype(int)), rgb[..., [0, 0, 0]])
    with pytest.raises(ValueError, match="whose range is unknown"):
        read(grey - 100)


def test_a_thumbnail_is_no_page(detector, rgb, tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        writer.write(rgb[::8, ::8], subfiletype=1)
        writer.write(rgb)
    (streamed,) = detector.stream(path)
    for found in (detector(path), streamed):
        assert_same(found, detector(rgb))


def test_sixteen_bit_colours_in_planes(rgb, tmp_path):
    planes = 16 * rgb.transpose(2, 0, 1).astype(np.uint16)
    tifffile.imwrite(tmp_path / "planes.tif", planes, photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(read_rgb(tmp_path / "planes.tif"), rgb)


def test_tensors(detector, rgb, mps):
    tensor, expected = torch.from_numpy(rgb).permute(2, 0, 1).contiguous(), detector(rgb)
    for source in (tensor, (tensor / 255).requires_grad_(), (tensor / 255).to(mps)):
        assert_same(detector(source), expected)
    overshot = (tensor / 255).masked_fill(tensor == 255, 1.1).masked_fill(tensor == 0, -0.1)
    assert_same(detector(overshot), expected)
    with pytest.raises(TypeError, match="batch takes several images"):
        detector.batch(tensor)
    first, second = detector(torch.stack([tensor.flip(1), tensor]), batch_size=1)
    assert_same(second, expected)
    assert_same(first, detector(rgb[::-1]))


def test_classes(detector, rgb):
    everything = detector(rgb)
    name = everything.names[-1]
    assert len(set(everything.names)) > 1
    for classes in (name, [name], NAMES.index(name), np.array([NAMES.index(name)])):
        assert_same(detector(rgb, classes=classes), everything[np.array(everything.names) == name])
    assert len(detector(rgb, classes=[], confidence=0)) == 0
    # The classes that are left out suppress nothing.
    assert_same(detector(rgb, classes=name, class_agnostic=True), detector(rgb, classes=name))
    for classes in ("dog", [3], -1):
        with pytest.raises(ValueError, match="There is no class"):
            detector.stream(rgb, classes=classes)


def test_a_stream_gives_every_page_and_frame(detector, rgb, tmp_path):
    frames = [rgb, rgb[::-1], rgb[:, ::-1]]
    Image.fromarray(rgb).save(tmp_path / "a[1].heic", quality=-1, chroma=444, matrix_coefficients=0)
    cv2.imwritemulti(str(tmp_path / "b.tif"), [16 * frame[..., ::-1].astype(np.uint16) for frame in frames])
    writer = cv2.VideoWriter(str(tmp_path / "c.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 12, (80, 50))
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()
    origins = [("a[1].heic", None), *itertools.product(["b.tif", "c.avi"], range(3))]
    for source in (tmp_path, tmp_path / "*", sorted(tmp_path.iterdir())):
        results = list(detector.stream(source, batch_size=1))
        assert [(found.path.name, found.frame) for found in results] == origins
    for found, frame in zip(results, [rgb, *frames, *frames], strict=True):
        assert_same(found, detector(frame))
        assert found.draw() == found.draw(frame)
    assert list(detector(tmp_path / "*.heic")) == [tmp_path / "a[1].heic"]
    with pytest.raises(ValueError, match=r"3 pages.*stream"):
        detector(tmp_path / "b.tif")
    with pytest.raises(ValueError, match="is a video"):
        detector(tmp_path / "c.avi")


@pytest.mark.parametrize("share", [0.4, 0.6, 0.9])
def test_a_stack_that_is_cut_short_is_refused(detector, rgb, tmp_path, share):
    Image.fromarray(rgb).save(tmp_path / "cut.tif", save_all=True, append_images=[Image.fromarray(rgb)] * 2)
    whole = (tmp_path / "cut.tif").read_bytes()
    (tmp_path / "cut.tif").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(ValueError, match=r"Cannot read .*cut\.tif"):
        list(detector.stream(tmp_path / "cut.tif"))


def test_a_stream_gives_the_frames_before_a_cut_and_then_an_error(detector, rgb, tmp_path):
    writer = cv2.VideoWriter(str(path := tmp_path / "a.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 12, (80, 50))
    for _ in range(6):
        writer.write(rgb)
    writer.release()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    results = []
    with pytest.raises(ValueError, match="of the 6 frames") as raised:
        results.extend(detector.stream(path))
    assert f"Only {len(results)} of" in str(raised.value)


def test_an_endless_stream_holds_one_batch(detector, rgb):
    stream = detector.stream(itertools.repeat(rgb), batch_size=2)
    images = [weakref.ref(found.image) for found in itertools.islice(stream, 8)]
    assert sum(image() is not None for image in images) <= 2
    assert detector(iter([rgb]))[0].image is None


@pytest.fixture
def found(rgb):
    boxes = np.array([[-5, 10.5, 20.2, 70], [30, 5, 40, 15], [90, 60, 99, 70]], np.float32)
    return Detections(boxes, np.array([0.75, 0.5, 0.25]), np.array([2, 0, 2]), ["é", "a", "é"], (50, 80), image=rgb)


def test_results_can_be_indexed_and_iterated(found):
    assert found[1] == found[np.int64(-2)] == found[torch.tensor(1)] == ((30, 5, 40, 15), 0.5, 0, "a")
    assert [each.name for each in found] == found.names
    for selection in (slice(None, None, 2), [0, 2], found.labels == 2):
        assert list(found[selection]) == [found[0], found[2]]
    assert found[[]].boxes.shape == (0, 4)


def test_crops_are_clipped_to_the_image(found, rgb):
    for crop, expected in zip(found.crops(), [rgb[10:, :21], rgb[5:15, 30:40], rgb[-1:, -1:]], strict=True):
        np.testing.assert_array_equal(crop, expected)
    with pytest.raises(ValueError, match="but were"):
        found.crops(rgb[1:])
    with pytest.raises(ValueError, match="Give it as the argument"):
        pickle.loads(pickle.dumps(found)).crops()


def test_each_letter_is_drawn_as_itself(found, rgb):
    """A font that lacks letters draws the same box for each."""
    drawings = {Detections(found.boxes, found.scores, found.labels, [name] * 3).draw(rgb).tobytes() for name in "éßλЖ"}
    assert len(drawings) == 4
    assert found[[]].draw() == Image.fromarray(rgb)


def test_records_and_supervision(found):
    record = {"path": None, "frame": None, "name": "a", "label": 0, "score": 0.5}
    assert json.loads(json.dumps(found.to_records()))[1] == record | {"left": 30, "top": 5, "right": 40, "bottom": 15}
    supervision = pytest.importorskip("supervision")
    converted = found.to_supervision()
    assert isinstance(converted, supervision.Detections)
    assert (converted.area[1], converted.confidence[1], converted.class_id[1]) == (100, 0.5, 0)
    assert converted["class_name"].tolist() == found.names
    assert len(found[[]].to_supervision()) == 0


def test_exif_rotation(detector, rgb, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Turn it clockwise by a quarter.
    Image.fromarray(np.rot90(rgb)).save(tmp_path / "image.png", exif=exif)
    with Image.open(tmp_path / "image.png") as image:
        for source in (tmp_path / "image.png", image):
            assert_same(detector(source), detector(rgb))


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 2)])
def test_very_thin_images(detector, rgb, shape):
    pixels = np.resize(rgb, shape)
    assert_same(detector(pixels), detector(Image.fromarray(pixels).convert("RGB")))


def test_bad_images_are_named(detector, rgb, tmp_path):
    (tmp_path / "text.jpg").write_text("text")
    Image.fromarray(rgb).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:2000])
    for side in (10_000, 60_000):
        (tmp_path / f"{side}.pgm").write_text(f"P5 {side} {side} 255\n")
    for source, error, message in [
        (tmp_path / "absent.jpg", FileNotFoundError, "absent.jpg: there is no such file"),
        (tmp_path / "text.jpg", ValueError, "text.jpg: it is not an image"),
        (tmp_path / "cut.png", ValueError, "cut.png: image file is truncated"),
        (tmp_path / "10000.pgm", ValueError, "10000.pgm: it is too large"),
        (tmp_path / "60000.pgm", ValueError, "60000.pgm: it is too large"),
        (np.broadcast_to(np.uint8(0), (10**5, 10**5)), ValueError, "too large"),
        (rgb / 255, ValueError, "float64, whose range is unknown"),
        (rgb.transpose(2, 0, 1), ValueError, r"not \(3, 50, 80\)"),
        (rgb[:0], ValueError, "no pixels"),
        (None, TypeError, "not NoneType"),
        (torch.zeros(8, 8, 3), ValueError, r"channels, height, width\), not \(8, 8, 3\)"),
        (torch.full((3, 8, 8), 255.0), ValueError, "from 0 to 1"),
        (torch.full((3, 8, 8), torch.nan), ValueError, "from 0 to 1"),
        (tmp_path / "*.gif", FileNotFoundError, "no file matches"),
    ]:
        with pytest.raises(error, match=message):
            detector(source)
    with pytest.raises(ValueError, match="confidence must be from 0 to 1"):
        detector(rgb, confidence=25)


def test_a_bad_file_in_a_folder_is_reported_and_the_rest_are_done(detector, rgb, tmp_path):
    (tmp_path / "inner").mkdir()
    for name in ("a.png", "inner/c.PNG"):
        Image.fromarray(rgb).save(tmp_path / name)
    for name in ("b.jpg", "._a.png", "notes.txt"):
        (tmp_path / name).write_text("text")
    with pytest.warns(UserWarning, match=r"b\.jpg|notes\.txt") as caught:
        found = detector(tmp_path, batch_size=1)
    skipped, unreadable = (str(warning.message) for warning in caught)
    assert skipped.endswith(f"video): {tmp_path / 'notes.txt'}")
    assert "b.jpg" in unreadable
    assert list(found) == [tmp_path / "a.png", tmp_path / "inner/c.PNG"]
    assert_same(found[tmp_path / "inner/c.PNG"], detector(rgb))


def test_each_kind_of_weights_file(stock, detector, rgb, tmp_path, mps):
    save_file(stock.state_dict(), tmp_path / "nano.safetensors")
    torch.save(stock.state_dict(), tmp_path / "bare.pth")
    torch.save({"model": torch.nn.DataParallel(stock).state_dict()}, tmp_path / "parallel.pth")
    random_state = torch.get_rng_state()
    for name in ("nano.safetensors", "bare.pth", "parallel.pth"):
        assert_same(Detector(str(tmp_path / name), class_names=NAMES, size=(64, 96), device=mps)(rgb), detector(rgb))
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_format_of_torch_1_5_loads_or_is_named(stock, tmp_path):
    torch.save(stock.state_dict(), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    if torch.__version__ < "2.16":
        assert Detector(tmp_path / "old.pth", class_names=NAMES).class_names == NAMES
    else:
        with pytest.raises(ValueError, match=r"the format of torch 1\.5"):
            Detector(tmp_path / "old.pth", class_names=NAMES)


@pytest.mark.parametrize("name", _weights.MODEL_NAMES)
def test_the_model_is_inferred_from_the_shapes(name):
    with torch.device("meta"):
        state = _weights.named_config(name).get_model().state_dict()
    assert _weights._infer_config(state).name == name


def test_one_models_settings_do_not_reach_the_next():
    first = _weights.named_config("yolox_nano")
    first.num_classes, first.test_size = 3, (64, 64)
    for later in (_weights.named_config("yolox_nano"), config.YoloxConfig.get_named_config("yolox_nano")):
        assert (later.num_classes, later.test_size) == (80, (416, 416))


def test_bad_weights_are_named(stock, weights, tmp_path):
    torch.save({"model": stock}, tmp_path / "pickled.pth")
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "other.pth")
    torch.save(dict(list(stock.state_dict().items())[:-2]), tmp_path / "short.pth")
    torch.save({key: value / 0 for key, value in stock.state_dict().items()}, tmp_path / "nan.pth")
    (tmp_path / "cut.pth").write_bytes(weights.read_bytes()[:5000])
    (tmp_path / "empty.pth").touch()
    for model, options, message in [
        ("yolox_s", {"weights": weights}, "for yolox_nano, not for yolox_s"),
        (weights, {}, "3 classes, but COCO has 80"),
        (weights, {"class_names": ["a"]}, "3 classes, but the names are for 1"),
        (weights, {"size": 400}, "multiple of 32"),
        ("yolox_xl", {}, "no model named 'yolox_xl'"),
        (tmp_path / "pickled.pth", {}, "could run code"),
        (tmp_path / "other.pth", {}, "does not hold the weights of a YOLOX model"),
        (tmp_path / "short.pth", {"class_names": NAMES}, "1 are missing"),
        (tmp_path / "nan.pth", {"class_names": NAMES}, "not all finite"),
        (tmp_path / "cut.pth", {}, "damaged"),
        (tmp_path / "empty.pth", {}, "damaged"),
        (tmp_path / "absent.pth", {}, "no weights file"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            Detector(model, **options)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A local server in place of Megvii's release, and an empty cache. It serves ``folder`` and lists ``requests``."""
    folder, requests = tmp_path / "served", []
    folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.folder, server.requests, server.url = folder, requests, f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(_weights, "_RELEASE_URL", server.url)
        monkeypatch.setattr(_weights.upstream, "HOME", tmp_path / "cache")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    gc.collect()  # A failed download's socket would otherwise warn in a later test.


def test_a_name_downloads_its_weights_once_into_upstreams_cache(server, weights, tmp_path, capsys):
    shutil.copy(weights, server.folder / "yolox_nano.pth")
    for _ in range(2):
        assert Detector("yolox_nano", class_names=NAMES, device="cpu").size == (416, 416)
    assert server.requests == ["/yolox_nano.pth"]
    [cached] = (tmp_path / "cache" / "weights").iterdir()
    assert (cached.name, cached.read_bytes()) == ("yolox_nano.pth", weights.read_bytes())
    assert capsys.readouterr() == ("", "")


def test_a_download_shows_its_progress_on_a_terminal(server, weights, capsys, monkeypatch):
    shutil.copy(weights, server.folder / "yolox_nano.pth")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _weights.load_weights("yolox_nano")
    assert "yolox_nano.pth:   0%" in capsys.readouterr().err


def test_weights_that_were_downloaded_earlier_are_found(server, weights, tmp_path):
    (tmp_path / "cache" / "weights").mkdir(parents=True)
    shutil.copy(weights, tmp_path / "cache" / "weights" / "yolox_nano.pth")
    assert Detector("yolox-nano", class_names=NAMES, device="cpu").class_names == NAMES
    assert server.requests == []


@pytest.mark.parametrize("fault", ["missing", "a login page", "cut short", "offline"])
def test_a_failed_download_names_the_url_and_caches_nothing(server, weights, tmp_path, fault):
    if fault == "a login page":
        (server.folder / "yolox_nano.pth").write_text("<html>Sign in to this network</html>")
    elif fault == "cut short":
        (server.folder / "yolox_nano.pth").write_bytes(weights.read_bytes()[:5000])
    elif fault == "offline":
        server.shutdown()
        server.server_close()
    with pytest.raises(OSError, match=rf"{re.escape(server.url)}/yolox_nano\.pth.*--weights"):
        Detector("yolox_nano")
    assert not list((tmp_path / "cache").glob("weights/*"))


def test_an_unpickled_detector_runs_on_mps(detector, rgb):
    assert_same(pickle.loads(pickle.dumps(detector))(rgb), detector(rgb))


def test_detections_is_exported(detector, rgb):
    assert "Detections" in mps_ports.yolox.__all__
    assert type(detector(rgb)) is mps_ports.yolox.Detections


def test_a_missing_extra_names_the_install_command():
    result = python("-c", "import sys; sys.modules['yolox'] = None; from mps_ports.yolox import Detector")
    assert 'pip install ".[yolox]"' in result.stderr
    assert not hasattr(mps_ports.yolox, "Detect")
