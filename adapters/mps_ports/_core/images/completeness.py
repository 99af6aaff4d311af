"""Check that a TIFF file holds what its header declares. Given one that is cut short, tifffile returns what is left."""

import math
import struct

import tifffile

from .series import shaped_metadata

_TOO_FEW_PIXELS = "it is cut short: its header declares more pixels than it holds"


def _declared_samples(file: tifffile.TiffFile, image: tifffile.TiffPageSeries) -> int:
    """Return how many values an image has according to ImageJ's or tifffile's description, or else 0."""
    if file.is_imagej and not file.is_ome:
        return int(file.imagej_metadata.get("images", 1)) * file.pages.first.size
    return math.prod(shaped_metadata(file, image).get("shape", [0]))


def _require_end_of_pages(file: tifffile.TiffFile) -> None:
    """Check that the last page that could be read is the last. Each page points to the next, and the last to 0."""
    file.filehandle.seek(file.pages.next_page_offset)
    if file.filehandle.read(file.tiff.offsetsize) != struct.pack(file.tiff.offsetformat, 0):
        raise ValueError(f"it is cut short after {len(file.pages)} of its pages")


def require_all_pages(file: tifffile.TiffFile) -> None:
    """Raise ``ValueError`` unless the file's list of pages has all of its planes."""
    if not file.pages:
        raise ValueError("it is cut short before its first page")
    _require_end_of_pages(file)
    # In one file of an OME set, ImageJ's description counts the planes of all.
    declared = file.imagej_metadata.get("images", 1) if file.is_imagej and not file.is_ome else 1
    if declared > len(file.pages) * file.pages.first.samplesperpixel:
        raise ValueError(f"it lists only {len(file.pages)} of its {declared} pages. Save it as several smaller files")


def require_whole_page(page: tifffile.TiffPage) -> None:
    """Raise ``ValueError`` if a page's pixels reach past the end of its file."""
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends) > page.parent.filehandle.size:
        raise ValueError(_TOO_FEW_PIXELS)


def require_complete(file: tifffile.TiffFile, images: list[tifffile.TiffPageSeries]) -> None:
    """Raise ``ValueError`` if the file lacks a part of ``images``, which are those that will be read."""
    first = images[0]
    if first.size < (declared := _declared_samples(file, first)):
        plane = first.keyframe.size
        raise ValueError(f"it is cut short: it declares {declared // plane} planes, but holds {first.size // plane}")
    for image in images:
        if image.dataoffset is not None:
            if image.dataoffset + image.nbytes > image.keyframe.parent.filehandle.size:
                raise ValueError(_TOO_FEW_PIXELS)
        elif missing := sum(page is None for page in image):
            raise ValueError(f"{missing} of its {len(image)} planes are missing. It is cut short, or needs other files")
        else:
            for page in image:
                require_whole_page(page)
    # Only the list of pages tells how many planes a file without a description has.
    if not declared:
        _require_end_of_pages(file)
