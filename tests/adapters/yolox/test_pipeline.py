"""Threads read ahead of the network, with upstream's pixels, in order and in bounded memory."""

import io
import itertools
import random
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch

pytest.importorskip("yolox.config")

import cv2
from PIL import ExifTags, Image, ImageOps
from yolox.data import ValTransform

from mps_ports.yolox import Detector, letterbox, read_rgb, scaled_to_fit
from mps_ports.yolox._media import sources


class Brightness(torch.nn.Module):
    """A network that finds one object in each image, whose score tells the first pixel. It notes each batch's size."""

    def __init__(self):
        super().__init__()
        self.row, self.batches = torch.nn.Parameter(torch.tensor([[[4.0, 4, 2, 2, 1 / 255, 1]]])), []

    def forward(self, x):
        assert threading.current_thread() is threading.main_thread()
        self.batches.append(len(x))
        prediction = self.row.repeat(len(x), 1, 1)
        prediction[:, 0, 4] *= x[:, 0, 0, 0]
        return prediction


@pytest.fixture
def detector(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    detector = object.__new__(Detector)
    detector.model, detector.size, detector.class_names = Brightness(), (32, 32), ["a"]
    return detector


def grey(value, side=8):
    return np.full((side, side, 3), value, np.uint8)


def values(results):
    return [round(255 * found[0].score) for found in results]


def write(folder, count):
    for value in range(100, 100 + count):
        Image.fromarray(grey(value)).save(folder / f"{value}.png")
    return sorted(folder.iterdir())


def jpeg(mode="RGB", orientation=1, **options):
    noise = np.random.default_rng(0).integers(256, size=(37, 53, 3), dtype=np.uint8)
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(noise).convert(mode).save(file, "JPEG", exif=exif, **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_file_gives_the_pixels_of_opencv_and_of_pillow(tmp_path, orientation):
    path = tmp_path / "a.jpg"
    for mode, subsampling, progressive in itertools.product(["RGB", "L", "CMYK"], [0, 1, 2], [False, True]):
        path.write_bytes(jpeg(mode, orientation, subsampling=subsampling, progressive=progressive) + b"a trailer")
        with Image.open(path) as image:
            np.testing.assert_array_equal(read_rgb(path), ImageOps.exif_transpose(image).convert("RGB"))
        if mode != "CMYK":
            np.testing.assert_array_equal(read_rgb(path), cv2.imread(str(path))[..., ::-1])


def test_a_whole_jpeg_file_does_not_take_pillows_slower_decoder(tmp_path, monkeypatch):
    (tmp_path / "a.jpg").write_bytes(jpeg(orientation=6))
    monkeypatch.delattr("mps_ports._core.images.pictures.from_pillow")
    assert read_rgb(tmp_path / "a.jpg").shape == (53, 37, 3)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_file_that_is_cut_short_is_refused(tmp_path, progressive):
    # A thumbnail, like this comment, puts the mark of an image's end into the header.
    whole = jpeg(progressive=progressive, comment=b"\xff\xd9")
    for length in range(10, len(whole) - 20, 31):
        (tmp_path / "a.jpg").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"Cannot read .*a\.jpg"):
            read_rgb(tmp_path / "a.jpg")


@pytest.mark.parametrize("seed", range(10))
def test_the_input_is_upstreams_whatever_the_arrays_layout(seed):
    generator = np.random.default_rng(seed)
    stored = generator.integers(256, size=(*generator.integers(20, 200, 2), 4), dtype=np.uint8)
    for base, down, right in itertools.product([stored[..., :3], stored[..., :3].copy()], [1, -1, -2], [1, -1]):
        for view in (base[::down, ::right], base.swapaxes(0, 1)[::down, ::right], base[::down, ::right, ::-1]):
            expected, _ = ValTransform()(view[..., ::-1].copy(), None, (64, 96))
            canvas, scales = letterbox(rgb := read_rgb(view), (64, 96))
            np.testing.assert_array_equal(canvas, expected)
            np.testing.assert_equal(letterbox(scaled_to_fit(rgb, (64, 96)), (64, 96), rgb.shape[:2]), (canvas, scales))


def test_files_are_decoded_together_and_while_the_caller_has_a_result(detector, tmp_path, monkeypatch):
    read_page, together, decoded = sources.read_page, threading.Barrier(4, timeout=30), threading.Semaphore(0)

    def watched(page):
        together.wait()
        decoded.release()
        return read_page(page)

    monkeypatch.setattr(sources, "read_page", watched)
    stream = detector.stream(write(tmp_path, 16), batch_size=4)
    first = next(stream)
    assert detector.model.batches == [4, 4]
    assert all(decoded.acquire(timeout=30) for _ in range(12))
    assert values([first, *stream]) == list(range(100, 116))


@pytest.mark.parametrize("seed", range(10))
def test_results_and_faults_keep_their_order(detector, tmp_path, seed):
    choose, paths = random.Random(seed), write(tmp_path, 20)
    bad, batch_size = sorted(choose.sample(paths, 4)), choose.choice([1, 3, 16])
    for path in bad:
        # One kind of damage shows in the header, and the other in the decoder.
        path.write_bytes(path.read_bytes()[: choose.choice([5, -30])])
    before, events = threading.active_count(), []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: events.extend(path for path in bad if str(path) in str(message))
        events.extend(found.path for found in detector.stream(tmp_path, batch_size=batch_size))
    assert events == paths
    assert detector.model.batches[:-1] == [batch_size] * (len(detector.model.batches) - 1)
    for source in (paths, iter(paths)):
        results = []
        with pytest.raises(ValueError, match=bad[0].name):
            results.extend(detector.stream(source, batch_size=batch_size))
        assert values(results) == [int(path.stem) for path in paths[: paths.index(bad[0])]]
        assert threading.active_count() == before


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_camera_is_not_asked_for_more_than_a_batch(detector, batch_size):
    asked = []
    camera = (asked.append(value) or grey(value) for value in itertools.count(100))
    for count, found in enumerate(itertools.islice(detector.stream([camera], batch_size=batch_size), 9)):
        assert values([found]) == [100 + count]
        assert len(asked) == (count // batch_size + 1) * batch_size


def test_an_iterator_may_use_its_array_or_its_file_again(detector, tmp_path):
    def arrays():
        array = grey(0)
        for array[:] in range(100, 140):
            yield array

    def files():
        for array in arrays():
            Image.fromarray(array).save(path := tmp_path / "frame.png")
            yield path
            path.unlink()

    for source, call in itertools.product([arrays, files], [detector.batch, detector.stream]):
        assert values(call(source())) == list(range(100, 140))


@pytest.mark.parametrize(("megapixels", "most"), [(48, 1), (12, 4)])
def test_few_large_photos_are_held_at_once(detector, tmp_path, monkeypatch, megapixels, most):
    read_page, images, held = sources.read_page, [], []

    def watched(page):
        images.append(weakref.ref(image := read_page(page)))
        held.append(sum(each() is not None for each in images))
        return image

    monkeypatch.setattr(sources, "read_page", watched)
    monkeypatch.setattr(sources, "MAX_PIXELS_AHEAD", sources.MAX_PIXELS_AHEAD * 64 / (megapixels * 1e6))
    assert values(detector(write(tmp_path, 16))) == list(range(100, 116))
    assert max(held) <= most
    assert detector.model.batches == [16]


def test_a_stream_that_is_left_early_leaves_no_thread(detector, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "a.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 12, (8, 8))
    for value in range(100, 200):
        writer.write(grey(value))
    writer.release()
    before = threading.active_count()
    assert values(detector.stream(tmp_path / "a.avi")) == list(range(100, 200))
    assert values(itertools.islice(detector.stream(tmp_path / "a.avi", batch_size=2), 3)) == [100, 101, 102]
    assert threading.active_count() == before

    def interrupt(*_):
        raise KeyboardInterrupt

    # A notebook keeps the last traceback, as pytest does here.
    detector.model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt) as kept:
        list(detector.stream(tmp_path / "a.avi"))
    assert kept.tb is not None
    assert threading.active_count() == before
