"""Read the vertices and faces of a PLY file. trimesh fails on a binary one whose faces differ in their corners."""

import re
import struct
from typing import NamedTuple

import numpy as np

# The letter by which both NumPy and the struct module know each type.
_TYPES = {
    name: letter
    for letter, names in {
        **{"b": "char int8", "B": "uchar uint8", "h": "short int16", "H": "ushort uint16"},
        **{"i": "int int32", "I": "uint uint32", "q": "int64", "Q": "uint64"},
        **{"e": "float16", "f": "float float32", "d": "double float64"},
    }.items()
    for name in names.split()
}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
# An element's values by property. A list is a column of a matrix if all rows' lists are equally long.
_Columns = dict[str, np.ndarray | list[tuple[float, ...]]]


class _Property(NamedTuple):
    """A property's name, the type of its values, and that of their number if it is a list."""

    name: str
    kind: str
    length_kind: str | None


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


def _parse_header(header: str) -> tuple[str, list[_Element]]:
    """Return the file's format and its elements. In a text file, every value counts as a double."""
    form, elements = "", []
    for keyword, *words in filter(None, map(str.split, re.split("[\r\n]", header))):
        if keyword == "format":
            form = words[0]
        elif keyword == "element":
            elements.append(_Element(words[0], int(words[1]), []))
        elif keyword == "property":
            is_list = words[0] == "list"
            kinds = ["d" if form == "ascii" else _TYPES[word] for word in words[is_list : 1 + 2 * is_list]]
            elements[-1].properties.append(_Property(words[-1], kinds[-1], kinds[0] if is_list else None))
    return form, elements


def _read_row(body: bytes, offset: int, element: _Element, order: str) -> tuple[list[tuple[float, ...]], int]:
    """Return the values of each property in one row, and where the next row starts."""
    row = []
    for _, kind, length_kind in element.properties:
        length = 1
        if length_kind:
            length = int(struct.unpack_from(order + length_kind, body, offset)[0])
            offset += struct.calcsize(order + length_kind)
        row.append(struct.unpack_from(layout := f"{order}{length}{kind}", body, offset))
        offset += struct.calcsize(layout)
    return row, offset


def _read_element(body: bytes, offset: int, element: _Element, order: str) -> tuple[_Columns, int]:
    """Return an element's values, and where the next element starts."""
    # Most files have lists of one length, so that all rows can be read at once in the layout of the first.
    fields: list[tuple[str, str, tuple[int, ...]]] = []
    lengths = {}
    for (name, kind, length_kind), values in zip(
        element.properties, _read_row(body, offset, element, order)[0], strict=True
    ):
        if length_kind:
            fields.append((f"length of {name}", order + length_kind, ()))
            lengths[f"length of {name}"] = len(values)
        fields.append((name, order + kind, (len(values),)))
    layout = np.dtype(fields)
    if (end := offset + element.rows * layout.itemsize) <= len(body):
        table = np.frombuffer(body, layout, element.rows, offset)
        if all((table[field] == length).all() for field, length in lengths.items()):
            return {name: table[name] for name, *_ in element.properties}, end
    rows = []
    for _ in range(element.rows):
        row, offset = _read_row(body, offset, element, order)
        rows.append(row)
    return {name: [row[place] for row in rows] for place, (name, *_) in enumerate(element.properties)}, offset


def _strip_triangles(strip: np.ndarray) -> np.ndarray:
    """Return the triangles of a strip, in which each three neighbours make one, and −1 starts anew."""
    triangles = np.stack([strip[:-2], strip[1:-1], strip[2:]], 1)
    return triangles[(triangles >= 0).all(1)]


def read_ply(content: bytes) -> tuple[np.ndarray, np.ndarray | list[tuple[float, ...]]]:
    """Return the vertices, of shape (vertices, 3), and the corners of each face. A cloud has no faces.

    Raises:
        ValueError: If the file is cut short or is no PLY file. A damaged header can raise ``LookupError`` too.
    """
    if not (end := re.search(rb"(?<=[\r\n])end_header[ \t]*(\r\n|\r|\n)", content)):
        raise ValueError("its header has no end")
    # Only ASCII matters in the header, and Latin-1 takes a comment in any encoding.
    form, elements = _parse_header(content[: end.start()].decode("latin-1"))
    order, body = _BYTE_ORDERS[form], content[end.end() :]
    if form == "ascii":
        body = np.fromstring(body, sep=" ").tobytes()
    found, offset = {}, 0
    needed = [place for place, element in enumerate(elements) if element.name in ("vertex", "face", "tristrips")]
    for element in elements[: needed[-1] + 1]:
        try:
            if element.rows and element.properties:
                found[element.name], offset = _read_element(body, offset, element, order)
        except struct.error as error:
            raise ValueError(f"it declares {element.rows:,} rows of {element.name}, but holds fewer") from error
    if form == "ascii" and needed[-1] == len(elements) - 1 and offset < len(body):
        raise ValueError("it holds more numbers than its header declares")
    vertices = np.hstack([np.asarray(found["vertex"][axis], float) for axis in "xyz"])
    if not (columns := found.get("face") or found.get("tristrips")):
        return vertices, []
    corners = columns["vertex_indices" if "vertex_indices" in columns else "vertex_index"]
    return vertices, corners if "face" in found else np.vstack([_strip_triangles(np.asarray(row)) for row in corners])
