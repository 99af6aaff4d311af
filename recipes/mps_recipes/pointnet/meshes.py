"""Read a mesh with trimesh, once it is known to hold what its header declares.

trimesh checks that itself for binary files. From a text file that is cut short, it returns part of the shape.
"""

import codecs
import io
import re
from pathlib import Path

import numpy as np
import trimesh


def _check_rows(rows: list[bytes], declared: int, ends_with_face: bool) -> None:
    """Refuse a text file that has too few rows after its header, or whose last row lacks some numbers."""
    if len(rows) < declared:
        raise ValueError(f"it is cut short: it declares {declared:,} vertices and faces, but holds {len(rows):,}")
    if declared:
        last = rows[declared - 1].split()
        # A face starts with the number of its corners.
        if len(last) < (1 + int(last[0]) if ends_with_face else 3):
            raise ValueError("it is cut short: its last row is incomplete")


def _rows(text: bytes) -> list[bytes]:
    return [line for line in text.splitlines() if line.strip()]


def _check_off(content: bytes) -> None:
    header = re.match(rb"\s*\w*OFF\s*(\d+)\s+(\d+).*", content)
    if header is None:
        raise ValueError("it does not start with OFF and the numbers of its vertices and faces")
    vertices, faces = int(header[1]), int(header[2])
    _check_rows(_rows(content[header.end() :]), vertices + faces, ends_with_face=faces > 0)


def _check_ply(content: bytes) -> None:
    header, end, body = content.partition(b"end_header")
    if not end:
        raise ValueError("it is cut short, or is not a PLY file: its header has no end")
    if re.search(rb"format\s+ascii", header):
        counts = {name: int(count) for name, count in re.findall(rb"(?m)^element\s+(\S+)\s+(\d+)", header)}
        # Other elements, such as a camera, may follow. The shape does not need them.
        vertices, faces = counts.get(b"vertex", 0), counts.get(b"face", 0)
        _check_rows(_rows(body), vertices + faces, ends_with_face=faces > 0 and len(counts) == 2)


def _check_stl(content: bytes) -> None:
    # A binary file has 80 bytes of text, the number of its triangles, and 50 bytes for each.
    is_whole_binary = len(content) == 84 + 50 * int.from_bytes(content[80:84], "little")
    text = content.lower()
    if not is_whole_binary and text.rfind(b"endsolid") <= text.rfind(b"facet"):
        raise ValueError("it is cut short, or is not an STL file")


def _with_absolute_indices(content: bytes) -> bytes:
    """Rewrite an OBJ file's faces so that none has a negative index, which counts back from the face's own line.

    trimesh counts back from the end of the file, and so gives each object the vertices of the last one.
    """
    content = re.sub(rb"\\\r?\n", b" ", content)
    if not re.search(rb"(?m)^[ \t]*f[ \t][^#\n]*-", content):
        return content
    lines, vertices = [], 0
    for line in content.splitlines():
        kind, *values = line.partition(b"#")[0].split() or [b""]
        if kind == b"v":
            vertices += 1
        elif kind == b"f":
            # The indices of textures and normals, which follow a slash, are not needed.
            indices = [int(value.partition(b"/")[0]) for value in values]
            if min(indices, default=0) < -vertices:
                raise ValueError("a face counts back to before its first vertex")
            values = [b"%d" % (index if index >= 0 else vertices + 1 + index) for index in indices]
        else:
            continue
        lines.append(b" ".join([kind, *values]))
    return b"\n".join(lines)


# The suffixes of meshes. OBJ declares nothing, and GLB is binary.
CHECKS = {".off": _check_off, ".obj": None, ".ply": _check_ply, ".stl": _check_stl, ".glb": None}


def read_mesh(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Read a mesh, or a cloud in a mesh's format.

    Returns:
        The vertices, of shape (vertices, 3), and the triangles, of shape (faces, 3), or None for a cloud.

    Raises:
        ValueError: If the file is cut short or damaged, or its faces have no area.
    """
    suffix, content = path.suffix.lower(), path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if suffix == ".off":
        # trimesh repeats the rows above a comment, and would so read another shape.
        content = re.sub(rb"#.*", b"", content)
    elif suffix == ".obj":
        content = _with_absolute_indices(content)
    if check := CHECKS[suffix]:
        check(content)
    try:
        shape = trimesh.load(io.BytesIO(content), suffix[1:], process=False, skip_materials=True)
        if isinstance(shape, trimesh.Scene):
            shape = shape.to_geometry()
        vertices, faces = np.asarray(shape.vertices), np.asarray(getattr(shape, "faces", ()))
        has_area = len(faces) == 0 or shape.area != 0
    except Exception as error:  # Each format's parser has its own errors.
        raise ValueError(f"it is cut short or damaged ({type(error).__name__}: {error})") from error
    if not has_area:
        raise ValueError("its faces have no area")
    return vertices, faces if len(faces) else None
