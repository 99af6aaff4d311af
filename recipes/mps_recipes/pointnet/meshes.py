"""Read a mesh's vertices and triangles.

trimesh reads STL and GLB. In the formats with polygons it misreads ordinary files: it returns part of one that is cut
short, loses the faces of an OBJ file with tabs or relative indices, and fails on a mix of triangles and pentagons.
"""

import codecs
import functools
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import trimesh

from .ply import read_ply
from .polygons import triangulate

# The vertices, of shape (vertices, 3), and the corners of each face.
_Polygons = tuple[np.ndarray, np.ndarray | Sequence[Sequence[float]]]


def _rows(text: bytes) -> list[list[bytes]]:
    """Return the words of each line that has any."""
    return [words for line in text.splitlines() if (words := line.split())]


def _positions(rows: list[list[bytes]]) -> np.ndarray:
    if any(len(words) < 3 for words in rows):
        raise ValueError("a vertex has fewer than three coordinates")
    return np.array([float(word) for words in rows for word in words[:3]]).reshape(-1, 3)


def _read_off(content: bytes) -> _Polygons:
    content = re.sub(rb"#[^\r\n]*", b"", content)
    # Some of ModelNet's files have no line break after OFF.
    if not (header := re.match(rb"\s*\w*OFF\s*(\d+)\s+(\d+)[^\r\n]*", content)):
        raise ValueError("it does not start with OFF and the numbers of its vertices and faces")
    vertices, declared, rows = int(header[1]), int(header[1]) + int(header[2]), _rows(content[header.end() :])
    if len(rows) < declared:
        raise ValueError(f"it declares {declared:,} vertices and faces, but holds {len(rows):,}")
    # A face starts with the number of its corners, and may end with a colour.
    faces = rows[vertices:declared]
    if any(len(words) <= int(words[0]) for words in faces):
        raise ValueError("a face has fewer corners than it declares")
    return _positions(rows[:vertices]), [list(map(int, words[1 : 1 + int(words[0])])) for words in faces]


def _read_obj(content: bytes) -> _Polygons:
    vertices, faces = [], []
    # The indices of textures and normals, which follow a slash, are not needed.
    content = re.sub(rb"#[^\r\n]*|/[-/\d]*", b"", content)
    # A backslash continues a line, unless it ended a comment, as that of a Windows folder does.
    for kind, *words in _rows(re.sub(rb"\\\r?\n", b" ", content)):
        if kind == b"v":
            vertices.append(words)
        elif kind == b"f":
            # A negative index counts back from the face's own line.
            indices = list(map(int, words))
            if min(indices, default=0) < -len(vertices):
                raise ValueError("a face counts back to before its first vertex")
            faces.append([index - 1 if index >= 0 else len(vertices) + index for index in indices])
    return _positions(vertices), faces


def _read_with_trimesh(kind: str, content: bytes) -> _Polygons:
    shape = trimesh.load(io.BytesIO(content), kind, process=False, skip_materials=True)
    if isinstance(shape, trimesh.Scene):
        parts = shape.dump()
        # trimesh joins meshes, but makes an empty mesh of several clouds.
        if parts and all(isinstance(part, trimesh.PointCloud) for part in parts):
            return np.vstack([part.vertices for part in parts]), ()
        shape = shape.to_geometry()
    return np.asarray(shape.vertices), np.asarray(getattr(shape, "faces", ()))


def _read_stl(content: bytes) -> _Polygons:
    # A binary file has 80 bytes of text, the number of its triangles, and 50 bytes for each. Some programs pad it.
    size = 84 + 50 * int.from_bytes(content[80:84], "little")
    if size <= len(content) and len(content.rstrip(b"\0")) < size + 50:
        return _read_with_trimesh("stl", content[:size])
    # A solid's name may be in any encoding, and may have a keyword in it.
    text = re.sub(rb"solid[^\r\n]*", b"solid", content.lower())
    if text.rfind(b"endsolid") <= text.rfind(b"facet"):
        raise ValueError("it is neither a whole binary STL file, nor text that ends with endsolid")
    return _read_with_trimesh("stl", text)


READERS: dict[str, Callable[[bytes], _Polygons]] = {
    ".off": _read_off,
    ".obj": _read_obj,
    ".ply": read_ply,
    ".stl": _read_stl,
    ".glb": functools.partial(_read_with_trimesh, "glb"),
}


def read_mesh(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Read a mesh, or a cloud in a mesh's format.

    Returns:
        The vertices, of shape (vertices, 3), and the triangles, of shape (faces, 3), or None for a cloud.

    Raises:
        ValueError: If the file is cut short or damaged, or its faces have no area.
    """
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    try:
        vertices, faces = READERS[path.suffix.lower()](content)
        triangles = triangulate(vertices, faces)
    except MemoryError:
        raise
    except Exception as error:  # Each format's parser has its own errors.
        cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise ValueError(f"it is cut short or damaged ({cause})") from error
    if len(triangles) and not trimesh.triangles.area(vertices[triangles]).any():
        raise ValueError("its faces have no area")
    return vertices, triangles if len(triangles) else None
