"""What a TIFF file says besides its values, and the writing of a result that says the same."""

import dataclasses
import re
from pathlib import Path
from typing import Any, Self

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from . import ome
from .series import shaped_metadata

# The entries of ImageJ's and tifffile's descriptions that say how the input's values are stored.
_STORAGE_KEYS = re.compile(r"ImageJ|images|channels|slices|frames|hyperstack|cf|c\d|shape|axes|truncated")
# ImageJ's entries for the range that it displays, in stored values, and those with an item for each channel or plane.
_RANGE_KEYS = ("min", "max", "Ranges")
_PER_PLANE_KEYS = ("Labels", "LUTs", "Ranges", "mode")
# ImageJ keeps these outside its ASCII description.
_UNICODE_KEYS = ("Info", "Labels")
_ALPHAS = ((tifffile.EXTRASAMPLE.ASSOCALPHA,), (tifffile.EXTRASAMPLE.UNASSALPHA,))
# tifffile writes these itself, and would take a result for a file in the format of the software that is named.
_WRITERS_TAGS = ("ImageDescription", "Software")


def _escaped(value: object) -> object:
    """Escape the characters that ImageJ's ASCII description cannot hold, such as the one in micrometres."""
    if not isinstance(value, str):
        return value
    return "".join(character if character.isascii() else f"\\u{ord(character):04X}" for character in value)


def _without(metadata: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key not in keys}


def _tags(file: tifffile.TiffFile, page: tifffile.TiffPage) -> dict[str, Any]:
    """Return the page's resolution, orientation, colour table and texts, as arguments of ``tifffile.imwrite``."""
    # Electron microscopes, for one, keep their pixel size in a text tag of their own.
    texts = [tag for tag in page.tags if tag.dtype == tifffile.DATATYPE.ASCII and tag.name not in _WRITERS_TAGS]
    tags: dict[str, Any] = {"extratags": [tag.astuple() for tag in texts]}
    if orientation := page.tags.get("Orientation"):
        tags["extratags"].append((orientation.code, "H", 1, int(orientation.value), False))
    sizes = [page.tags.valueof(f"{axis}Resolution") for axis in "XY"]
    if all(size and all(size) for size in sizes):
        tags |= {"resolution": tuple(sizes), "resolutionunit": page.resolutionunit}
    if file.is_imagej and not file.is_ome and np.shape(page.colormap) == (3, 256):
        tags["colormap"] = page.colormap
    elif page.description and not (file.is_ome or file.is_imagej or page.is_shaped):
        tags["description"] = page.description.encode()
    return tags


def _has_alpha(page: tifffile.TiffPage) -> bool:
    """Return whether the last sample is opacity. Unless told otherwise, tifffile marks any four planes as RGBA."""
    is_picture = page.dtype == np.uint8 and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
    return page.extrasamples in _ALPHAS and (is_picture or not page.is_shaped)


@dataclasses.dataclass(frozen=True)
class TiffForm:
    """How to write a result like the file that it came from. The defaults are those of a plain grey file.

    Attributes:
        kind: The format: ``"plain"``, ``"imagej"`` or ``"ome"``.
        metadata: ImageJ's or tifffile's description.
        ome_xml: OME's description.
        tags: Further arguments of ``tifffile.imwrite``.
        photometric: ``"minisblack"``, ``"miniswhite"`` or ``"rgb"``.
        samples: ``"contig"`` if the channels are within each pixel, ``"separate"`` if they are the planes of a page,
            and None if each has pages of its own.
        has_alpha: Whether the last of those samples is opacity.
    """

    kind: str = "plain"
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    ome_xml: str | None = None
    tags: dict[str, Any] = dataclasses.field(default_factory=dict)
    photometric: str = "minisblack"
    samples: str | None = None
    has_alpha: bool = False

    @classmethod
    def of(cls, file: tifffile.TiffFile, image: tifffile.TiffPageSeries) -> Self:
        """Return the form of one image of an open file."""
        page = image.keyframe
        kind = "ome" if file.is_ome else "imagej" if file.is_imagej else "plain"
        found = {"ome": {}, "imagej": file.imagej_metadata, "plain": shaped_metadata(file, image)}[kind]
        metadata = {key: value for key, value in found.items() if not _STORAGE_KEYS.fullmatch(key)}
        is_planar = page.planarconfig == tifffile.PLANARCONFIG.SEPARATE
        # tifffile stores any three slices as planes of colour, so there only the label S shows that they are colours.
        has_samples = "S" in image.axes or (page.samplesperpixel > 1 and not is_planar)
        # tifffile turns a JPEG's YCbCr into RGB.
        is_rgb = has_samples and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        return cls(
            kind,
            _without(metadata, _RANGE_KEYS) if "cf" in found else metadata,
            ome.only_image(file.ome_metadata, file.series.index(image)) if file.is_ome else None,
            _tags(file, page),
            "rgb" if is_rgb else "miniswhite" if page.photometric == PHOTOMETRIC.MINISWHITE else "minisblack",
            ("separate" if is_planar else "contig") if has_samples else None,
            has_samples and _has_alpha(page),
        )

    @property
    def names_channels(self) -> bool:
        """Whether the file gives its channels names or colours, which shows that they are no mislabelled slices."""
        return "LUTs" in self.metadata or bool(self.ome_xml and ome.names_channels(self.ome_xml))

    def for_other_channels(self) -> Self:
        """Return the form without what it says about each channel, for a result that has others."""
        grey = "minisblack" if self.photometric == "rgb" else self.photometric
        metadata = _without(self.metadata, _PER_PLANE_KEYS)
        return dataclasses.replace(self, metadata=metadata, photometric=grey, samples=None, has_alpha=False)

    def keeps_order(self, axes: str) -> bool:
        """Return whether this format stores floats with these axes in their order."""
        patterns = {"plain": ".*", "imagej": "T?Z?C?YX", "ome": "[^QS]*S?YXS?" if self.samples else "[^QS]*YX"}
        return bool(re.fullmatch(patterns[self.kind], axes))

    def as_plain(self) -> Self:
        """Return the form in the plain format, which takes any axes in any order."""
        metadata = {key: value for key, value in self.metadata.items() if isinstance(value, str | int | float)}
        metadata |= ome.voxel_size(self.ome_xml) if self.ome_xml else {}
        return dataclasses.replace(self, kind="plain", metadata=metadata, tags=_without(self.tags, ("colormap",)))

    def write(self, path: Path, voxels: np.ndarray, axes: str) -> None:
        """Write floats to a file in this form.

        Args:
            path: The new file.
            voxels: The values.
            axes: Their axes, in tifffile's letters. They keep their order if the format allows it.
        """
        samples, photometric, metadata = self.samples, self.photometric, self.metadata
        ending = "YXS" if samples == "contig" else "SYX"
        if samples and "S" not in axes and axes.replace("C", "S").endswith(ending):
            axes = axes.replace("C", "S")
        order = axes
        if samples and (self.kind == "imagej" or not axes.endswith(ending)):
            # ImageJ has no RGB image of floats. It shows a composite of three channels as one.
            metadata = metadata | ({"mode": "composite"} if self.kind == "imagej" else {})
            samples, photometric, axes = None, "minisblack", axes.replace("S", "C")
            order = axes
        if self.kind == "imagej":
            order = "".join(sorted(axes, key="TZCYX".index))
            # The labels follow the order of the planes.
            metadata = metadata if order == axes else _without(metadata, ("Labels",))
            metadata = {key: value if key in _UNICODE_KEYS else _escaped(value) for key, value in metadata.items()}
        elif self.kind == "ome" and not samples:
            order = axes.replace("Y", "").replace("X", "") + "YX"
        tifffile.imwrite(
            path,
            voxels if order == axes else voxels.transpose([axes.index(axis) for axis in order]),
            imagej=self.kind == "imagej",
            ome=self.kind == "ome",
            metadata=metadata | {"axes": order},
            photometric=photometric,
            planarconfig=samples,
            extrasamples=["unassalpha"] if samples and self.has_alpha else None,
            **self.tags,
        )
        if self.kind == "ome" and self.ome_xml:
            tifffile.tiffcomment(path, ome.merged(self.ome_xml, tifffile.tiffcomment(path)))
