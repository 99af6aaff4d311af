"""Check that a TIFF file holds what its header declares. Given one that is cut short, tifffile returns what is left."""

import math
import struct

import tifffile

from .series import shaped_metadata


def _declared_samples(file: tifffile.TiffFile, image: tifffile.TiffPageSeries) -> int:
    """Return how many values an image has according to ImageJ's or tifffile's description, or else 0."""
    if file.is_imagej and not file.is_ome:
        return int(file.imagej_metadata.get("images", 1)) * file.pages.first.size
    return math.prod(shaped_metadata(file, image).get("shape", [0]))


def _ends_its_list_of_pages(file: tifffile.TiffFile) -> bool:
    """Return whether the last page that could be read is the last. Each page points to the next, and the last to 0."""
    file.filehandle.seek(file.pages.next_page_offset)
    return file.filehandle.read(file.tiff.offsetsize) == struct.pack(file.tiff.offsetformat, 0)


def require_complete(file: tifffile.TiffFile, images: list[tifffile.TiffPageSeries]) -> None:
    """Raise ``ValueError`` if the file lacks a part of ``images``, which are those that will be read."""
    first = images[0]
    if first.size < (declared := _declared_samples(file, first)):
        plane = first.keyframe.size
        raise ValueError(f"it is cut short: it declares {declared // plane} planes, but holds {first.size // plane}")
    for image in images:
        if image.dataoffset is not None:
            is_whole = image.dataoffset + image.nbytes <= image.keyframe.parent.filehandle.size
        elif missing := sum(page is None for page in image):
            raise ValueError(f"{missing} of its {len(image)} planes are missing. It is cut short, or needs other files")
        else:
            is_whole = all(
                start + length <= page.parent.filehandle.size
                for page in image
                for start, length in zip(page.dataoffsets, page.databytecounts, strict=True)
            )
        if not is_whole:
            raise ValueError("it is cut short: its header declares more voxels than it holds")
    # Only the list of pages tells how many planes a file without a description has.
    if not declared and not _ends_its_list_of_pages(file):
        raise ValueError(f"it is cut short after {len(file.pages)} of its pages")
