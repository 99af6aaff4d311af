"""Carry the description of an OME-TIFF image over to a result: its channels, times, instrument and annotations."""

from xml.dom import minidom

# What says how the pixels are stored, among the attributes and the children of the element Pixels.
_STORAGE_ATTRIBUTES = ("Type", "DimensionOrder", "BigEndian", "Interleaved", "SignificantBits")
_STORAGE_CHILDREN = ("TiffData", "BinData", "MetadataOnly")
_SIZES = ("SizeX", "SizeY", "SizeZ", "SizeC", "SizeT")


def _children(parent: minidom.Element, *names: str) -> list[minidom.Element]:
    return [child for child in parent.childNodes if isinstance(child, minidom.Element) and child.localName in names]


def _root(xml: str) -> minidom.Element:
    root = minidom.parseString(xml).documentElement
    assert root is not None
    return root


def master_file(xml: str) -> str | None:
    """Return the name of the file that describes the whole set, if this description only points to it."""
    return next((part.getAttribute("MetadataFile") for part in _children(_root(xml), "BinaryOnly")), None)


def only_image(xml: str, number: int) -> str | None:
    """Return a description without its other images, or None if it has no image with this number."""
    root = _root(xml)
    images = _children(root, "Image")
    for other in images[:number] + images[number + 1 :]:
        root.removeChild(other)
    return root.toxml() if number < len(images) else None


def names_channels(xml: str) -> bool:
    """Return whether a description gives any channel a name."""
    return any(channel.getAttribute("Name") for channel in _root(xml).getElementsByTagNameNS("*", "Channel"))


def voxel_size(xml: str) -> dict[str, str]:
    """Return the attributes that give the size of a voxel and the time between frames, with their units."""
    attributes = _root(xml).getElementsByTagNameNS("*", "Pixels")[0].attributes.items()
    return {name: value for name, value in attributes if name.startswith(("PhysicalSize", "TimeIncrement"))}


def merged(original: str, written: str) -> bytes:
    """Return the ``original`` description of one image, with its pixels stored as the ``written`` one says.

    If the sizes of the axes have changed, what the original says about single channels and planes is left out.
    """
    root, written_root = _root(original), _root(written)
    pixels, written_pixels = (each.getElementsByTagNameNS("*", "Pixels")[0] for each in (root, written_root))
    is_same_shape = all(pixels.getAttribute(size) == written_pixels.getAttribute(size) for size in _SIZES)
    replaced = _STORAGE_CHILDREN if is_same_shape else (*_STORAGE_CHILDREN, "Channel", "Plane")
    for child in _children(pixels, *replaced):
        pixels.removeChild(child)
    first_plane = next(iter(_children(pixels, "Plane")), None)
    for child in _children(written_pixels, *replaced):
        child.tagName = pixels.tagName.removesuffix("Pixels") + child.tagName
        pixels.insertBefore(child, first_plane)
    for name in (*_STORAGE_ATTRIBUTES, *_SIZES):
        if written_pixels.hasAttribute(name):
            pixels.setAttribute(name, written_pixels.getAttribute(name))
        elif pixels.hasAttribute(name):
            pixels.removeAttribute(name)
    root.setAttribute("UUID", written_root.getAttribute("UUID"))
    # TIFF's descriptions are ASCII.
    return ('<?xml version="1.0" encoding="UTF-8"?>' + root.toxml()).encode("ascii", "xmlcharrefreplace")
