"""Find the one image in a TIFF file, which may hold thumbnails too."""

from typing import Any

import tifffile

from . import ome


def _is_thumbnail(series: tifffile.TiffPageSeries, largest: tifffile.TiffPageSeries) -> bool:
    """Return whether an image is marked as a reduced copy, or looks like one: a plane of at most half the sides."""
    page, full = series.keyframe, largest.keyframe
    is_small = 2 * page.imagelength <= full.imagelength and 2 * page.imagewidth <= full.imagewidth
    # Beside another single plane, one of more than 8 bits is more likely a second measurement.
    is_preview = series.size == page.size and (series.dtype == "uint8" or largest.size > full.size)
    return series is not largest and (page.is_reduced or (is_small and is_preview))


def _has_planes_in(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> bool:
    return any(page is not None and page.parent is file for page in series)


def shaped_metadata(file: tifffile.TiffFile, image: tifffile.TiffPageSeries) -> dict[str, Any]:
    """Return what tifffile's own description says of an image, which is nothing if another program wrote it."""
    described, number = file.shaped_metadata or (), file.series.index(image)
    return described[number] if number < len(described) else {}


def main_image(file: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """Return the file's image as a list of one or, if planes were appended one by one, as a list of those.

    Of a set of OME files, it is the image that has planes in this file, with those in the others.

    Raises:
        ValueError: If the file holds several images besides its thumbnails, or does not say which part of a set it is.
    """
    if file.is_ome and (master := ome.master_file(file.ome_metadata)):
        raise ValueError(
            f"it is one file of a set that {master} describes. Join the set into one OME-TIFF file, as with bfconvert"
        )
    images = [series for series in file.series if not file.is_ome or _has_planes_in(file, series)] or file.series
    largest = max(images, key=lambda series: series.keyframe.imagelength * series.keyframe.imagewidth)
    images = [series for series in images if not _is_thumbnail(series, largest)]
    layouts = {(series.axes, series.shape, series.dtype) for series in images}
    are_planes = len(layouts) == 1 and images[0].axes == "YX" and not file.is_ome
    if len(images) > 1 and not are_planes:
        raise ValueError(f"it holds {len(images)} images, and not one. Save each as a file of its own")
    return images
