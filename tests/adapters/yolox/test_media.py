"""Image files in every layout give one picture, and a video is at fault only if it is cut short or damaged."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("yolox.config")

import imagecodecs
import tifffile
from PIL import ExifTags, Image, ImageOps

from mps_ports.yolox import Video, annotated, read_rgb

RGB = np.random.default_rng(0).integers(256, size=(20, 34, 3), dtype=np.uint8)


def turned(pixels, orientation):
    """Return what Pillow shows for 8-bit pixels with this tag."""
    image = Image.fromarray(pixels)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    layout=st.sampled_from(["minisblack", "miniswhite", "contig", "separate", "alpha"]),
    bits=st.sampled_from([8, 10, 12, 16]),
    orientation=st.integers(1, 8),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from([None, "lzw", "zlib", "packbits"]),
            "byteorder": st.sampled_from("<>"),
            "bigtiff": st.booleans(),
            "tile": st.sampled_from([None, (16, 16)]),
        }
    ),
)
def test_any_tiff_of_a_picture_gives_that_picture(tmp_path_factory, layout, bits, orientation, options):
    shown = RGB[..., 0] if layout.startswith("minis") else RGB
    stored = ~shown if layout == "miniswhite" else np.dstack([RGB, RGB[..., 0]]) if layout == "alpha" else shown
    stored = stored if bits == 8 else stored.astype(np.uint16) << (bits - 8)
    if layout == "separate":
        stored, options = np.moveaxis(stored, -1, 0), options | {"planarconfig": layout}
    path, tag = tmp_path_factory.getbasetemp() / "picture.tif", (274, "H", 1, orientation, False)
    tifffile.imwrite(path, stored, photometric=layout if shown.ndim == 2 else "rgb", extratags=[tag], **options)
    np.testing.assert_array_equal(read_rgb(path), turned(shown, orientation))


@pytest.mark.parametrize("mode", ["1", "P", "CMYK", "YCbCr", "I;16"])
@pytest.mark.parametrize("orientation", [3, 6])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_pillows_own_tiff_files_are_turned_once(tmp_path, mode, orientation, is_compressed):
    image = Image.fromarray(RGB[..., 0].astype(np.uint16)) if mode == "I;16" else Image.fromarray(RGB).convert(mode)
    compression = {"1": "group4"}.get(mode, "tiff_lzw") if is_compressed or mode == "YCbCr" else None
    image.save(tmp_path / "plain.tif", compression=compression)
    image.save(tmp_path / "turned.tif", compression=compression, tiffinfo={274: orientation})
    expected = read_rgb(tmp_path / "plain.tif")
    np.testing.assert_allclose(expected, np.asarray(image.convert("RGB")), atol=2 * (mode == "YCbCr"))
    np.testing.assert_array_equal(read_rgb(tmp_path / "turned.tif"), turned(expected, orientation))


@pytest.mark.parametrize("colours", [None, [2, 1, 0]])
def test_imagejs_composite_of_red_green_and_blue_is_one_picture(tmp_path, colours):
    def write(tables):
        metadata = {"axes": "CYX", "mode": "composite"} | ({"LUTs": tables} if tables else {})
        planes = 16 * np.moveaxis(RGB, -1, 0)[colours or slice(None)].astype(np.uint16)
        tifffile.imwrite(tmp_path / "a.tif", planes, imagej=True, metadata=metadata)
        return tmp_path / "a.tif"

    ramps = np.eye(3, dtype=np.uint8)[..., None] * np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(read_rgb(write(colours and list(ramps[colours]))), RGB)
    with pytest.raises(ValueError, match="3 pages"):
        read_rgb(write([ramps.sum(0, np.uint8)] * 3))


def test_neither_a_hot_column_nor_an_offset_sets_the_scale():
    grey = np.tile(np.arange(256, dtype=np.uint16), (20, 1)).repeat(2, axis=1)
    np.testing.assert_array_equal(read_rgb(29_000 + 4 * grey)[..., 0], grey)
    # A camera's usual black level stays.
    np.testing.assert_array_equal(read_rgb(160 + 8 * grey)[..., 0], 10 + grey // 2)
    hot = 16 * grey
    hot[:, 9], grey[:, 9] = 65535, 255
    np.testing.assert_array_equal(read_rgb(hot)[..., 0], grey)


def test_four_bits_fill_the_range(tmp_path):
    (path := tmp_path / "a.tif").touch()
    packed = RGB[:, ::2, 0] & 0xF0 | RGB[:, 1::2, 0] >> 4
    tifffile.imwrite(path, packed, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["BitsPerSample"].overwrite(4)
        file.pages.first.tags["ImageWidth"].overwrite(RGB.shape[1])
    np.testing.assert_array_equal(read_rgb(path)[..., 0], (RGB[..., 0] >> 4) * 17)


def test_a_png_of_sixteen_bits_that_is_cut_short_is_named(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RGB.astype(np.uint16) * 257)[:1000])
    with pytest.raises(ValueError, match=r"Cannot read .*a\.png"):
        read_rgb(tmp_path / "a.png")


def test_a_box_shows_on_a_background_of_its_own_colour():
    objects = [((10, 40, 60, 90), 0.5, 0, "a")]
    colour = annotated(np.zeros((100, 100, 3), np.uint8), objects).getpixel((30, 90))
    drawing = np.asarray(annotated(np.full((100, 100, 3), colour, np.uint8), objects))
    assert any(colour)
    assert (drawing[88:93, 15:55] != colour).any(axis=(0, 2)).all()


def write_clip(path, codec, sound_codec=None, first=0, **options):
    """Write 20 frames in two seconds, with five seconds of sound if it has a codec."""
    av, rng = pytest.importorskip("av"), np.random.default_rng(0)
    with av.open(path, "w", options=options) as container:
        colours = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        picture = container.add_stream(codec, rate=10, width=64, height=64, pix_fmt=colours)
        sound = container.add_stream(sound_codec, rate=11025, layout="mono") if sound_codec else None
        for time in range(first, first + 20):
            frame = av.VideoFrame.from_ndarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8))
            frame.pts = time
            container.mux(picture.encode(frame))
        container.mux(picture.encode())
        for second in range(5 if sound else 0):
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 11025), np.int16), layout="mono")
            samples.sample_rate, samples.pts = 11025, second * 11025
            container.mux(sound.encode(samples))
        if sound:
            container.mux(sound.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec", "sound", "options"),
    [
        ("a.mkv", "mpeg4", "flac", {}),
        ("a.avi", "mpeg4", "aac", {}),
        ("a.flv", "flv", "aac", {}),
        ("a.wmv", "wmv2", "aac", {}),
        ("a.mp4", "mpeg4", "aac", {"movflags": "faststart"}),
        # Frames before the time 0 are hidden by an edit list, as they are after trimming in QuickTime Player.
        ("a.mov", "mpeg4", None, {"movflags": "faststart", "first": -8}),
    ],
)
def test_a_whole_video_passes_and_a_cut_one_does_not(tmp_path, name, codec, sound, options):
    whole = write_clip(path := tmp_path / name, codec, sound, **options).read_bytes()
    for content in (whole, whole + b"a note that a program added"):
        path.write_bytes(content)
        assert len(list(Video(path).bgr_frames())) == 20 + options.get("first", 0)
    path.write_bytes(whole[: len(whole) * 3 // 4])
    with pytest.raises(ValueError, match=r"is cut short|is damaged"):
        list(Video(path).bgr_frames())


def test_a_video_that_is_damaged_in_the_middle_is_named(tmp_path):
    content = bytearray(write_clip(path := tmp_path / "a.mov", "mjpeg").read_bytes())
    start, end = len(content) * 4 // 10, len(content) * 6 // 10
    content[start:end] = bytes(end - start)
    path.write_bytes(content)
    with pytest.raises(ValueError, match="is damaged after the first"):
        list(Video(path).bgr_frames())
