"""An ordinary file of points gives the same points as a clean one, or a message that names the cause."""

import io
import struct

import numpy as np
import pandas as pd
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from mps_recipes._shared.tables import read_table
from mps_recipes._shared.text import listed
from mps_recipes.pointnet.files import read_shape
from mps_recipes.pointnet.meshes import read_mesh
from mps_recipes.pointnet.tables import read_points

POINTS = np.array([[1.25, 2.5, 3.75], [-4, 5.5, 6], [7, 80.125, -9], [0.5, 0, 1000.5], [3, 2, 1]])
FRAME = pd.DataFrame(POINTS, columns=list("xyz"))
PLAIN = FRAME.to_csv(sep=" ", header=False, index=False)
TEXTS = {
    "pandas": FRAME.to_csv(),
    "pandas, filtered": FRAME.set_axis([7, 3, 9, 20, 4]).to_csv(),
    "pandas, no names": pd.DataFrame(POINTS, index=[7, 3, 9, 20, 4]).to_csv(),
    "pandas, no names or index": pd.DataFrame(POINTS).to_csv(index=False),
    "pandas, no header": FRAME.to_csv(header=False),
    "z, y, x": FRAME[["z", "y", "x"]].to_csv(index=False),
    "decimal commas": FRAME.to_csv(sep=";", decimal=",", header=False, index=False),
    "decimal commas and tabs": FRAME.to_csv(sep="\t", decimal=","),
    "quoted decimal commas": FRAME.to_csv(decimal=","),
    "text first": FRAME.assign(name="leg, left")[["name", "x", "y", "z"]].to_csv(index=False),
    "text first, no header": FRAME.assign(name="C")[["name", "x", "y", "z"]].to_csv(index=False, header=False),
    "colours first": FRAME.assign(c="#ff0000")[["c", "x", "y", "z"]].to_csv(index=False),
    "an empty cell": FRAME.assign(intensity=[None, 1, None, 2, 3]).to_csv(index=False),
    "CloudCompare": "//X Y Z\n5\n" + PLAIN,
    "a molecule": "5\nwater\n" + "".join(f"O  {line}\n" for line in PLAIN.splitlines()),
    "R": "z y x\n" + FRAME[["z", "y", "x"]].set_axis(range(1, 6)).to_csv(sep=" ", header=False, quoting=2),
    "NumPy's header": "# z y x\n" + FRAME[["z", "y", "x"]].to_csv(sep=" ", header=False, index=False),
    "ParaView": FRAME.assign(n=1)[["n", *"xyz"]].to_csv(header=["Normals:0", "Points:0", "Points:1", "Points:2"]),
    "scikit-image": FRAME.assign(n=9)[["n", *"zyx"]].to_csv(header=["area", "centroid-0", "centroid-1", "centroid-2"]),
    "napari, in time": FRAME.assign(t=2.0)[["t", *"zyx"]].to_csv(header=[f"axis-{number}" for number in range(4)]),
    "axes with a prefix": FRAME.assign(n=9)[[*"zyx", "n"]].to_csv(header=["CZ", "CY", "CX", "Volume"], index=False),
    "a survey": FRAME.assign(n=9)[["n", *"yxz"]].to_csv(header=["Point", "Northing", "Easting", "Elevation"]),
    "other names": FRAME.assign(n=9).to_csv(header=["a", "b", "c", "intensity"], index=False),
    "spaces and tabs": "".join(f"  {x}   {y}\t{z}\n" for x, y, z in POINTS),
    "names in camel case": FRAME[["z", "y", "x"]].to_csv(header=["CentroidZ", "CentroidY", "CentroidX"]),
    "a title": "Frame 3 of 12\n" + FRAME.assign(n=0.5).to_csv(sep=" ", header=False, index=False),
    "a year in a comment": "# 2024\n" + PLAIN,
    "aligned": FRAME.to_string(index=False),
    "units and normals": FRAME.assign(n=1)[["n", "z", "y", "x"]].to_csv(
        header=["Normal X", "Position Z [µm]", "Position Y [µm]", "Position X [µm]"], index=False
    ),
    "titles and empty rows": "Scan 3 of 12\n\n" + FRAME.to_csv(index=False) + ",,\n\n",
    "two scans": "2\n" + PLAIN.replace("\n7.0", "\n3\n7.0"),
    "units between blanks": "z [mm] y [mm] x [mm]\n"
    + FRAME[["z", "y", "x"]].to_csv(sep=" ", header=False, index=False),
    "a note below": FRAME.to_csv(index=False) + "\nSource: the second scanner\n",
    "a short survey": FRAME[[*"yxz"]].to_csv(header=["North", "East", "Elev"], index=False),
    "MATLAB": FRAME.assign(n=9)[["n", *"xyz"]].to_csv(header=["Volume", "Centroid_1", "Centroid_2", "Centroid_3"]),
    "numbers in a title": "Voxel size,0.5,0.5,2\nPixels,512,512\n" + FRAME.to_csv(index=False),
    "a long comment far down": PLAIN + "\n" * 300 + "# This is the end of the first scan\n",
    "comments": "# 1 2 3\n" + PLAIN.replace("\n", " # a remark\n# a line\n", 1),
}


def read(tmp_path, content, *wanted):
    path = tmp_path / "points.csv"
    if isinstance(content, str):
        path.write_text(content, "utf-8")
    else:
        np.save(path := tmp_path / "points.npy", content)
    return read_points(path, *wanted)


@pytest.mark.parametrize("style", TEXTS)
def test_text_in_every_style_gives_the_same_points(tmp_path, style):
    np.testing.assert_array_equal(read(tmp_path, TEXTS[style]), POINTS)


def test_utf_16_is_refused_with_the_encoding_to_use(tmp_path):
    FRAME.to_csv(tmp_path / "points.csv", encoding="utf-16")
    with pytest.raises(ValueError, match="must be text in UTF-8"):
        read_points(tmp_path / "points.csv")


@given(
    order=st.permutations(["x", "y", "z", "größe", "note"]),
    marks=st.sampled_from([",.", ";,", ";.", "\t.", "\t,", " ."]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    index=st.booleans(),
    quoting=st.sampled_from([0, 1]),
)
def test_columns_are_found_by_name(tmp_path_factory, order, marks, encoding, ending, index, quoting):
    path = tmp_path_factory.getbasetemp() / "points.csv"
    options = {"sep": marks[0], "decimal": marks[1], "lineterminator": ending, "quoting": quoting}
    FRAME.assign(größe=7, note="é, b")[order].to_csv(path, encoding=encoding, index=index, **options)
    np.testing.assert_array_equal(read_points(path), POINTS)


@pytest.mark.parametrize(
    "array", [POINTS.T, POINTS[None], POINTS.astype(">f4"), np.c_[POINTS, POINTS], FRAME[["z", "x", "y"]].to_records()]
)
def test_arrays_in_every_layout_give_the_same_points(tmp_path, array):
    np.testing.assert_array_equal(read(tmp_path, array), POINTS)


def test_normals_and_parts_are_found_by_name(tmp_path):
    frame = FRAME.assign(Nx=0.0, Ny=1.0, Nz=0.5, label=[4, 4, 5, 5, 4])
    wanted = ("x", "y", "z", "nx", "ny", "nz", "part")
    np.testing.assert_array_equal(read(tmp_path, frame.iloc[:, ::-1].to_csv(), wanted), frame)
    np.testing.assert_array_equal(
        read(tmp_path, frame.iloc[:, ::-1].rename(columns={"label": "k"}).to_csv(), wanted), frame
    )
    with pytest.raises(ValueError, match="colours, but no normals"):
        read(tmp_path, frame.to_csv(header=[*"xyzRGB", "label"]), wanted)
    with pytest.raises(ValueError, match="has 8 columns of numbers"):
        read(tmp_path, frame.assign(more=1).to_csv(header=False, index=False), wanted)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("7\n" + PLAIN, "declares 7 points, but holds 5"),
        ("5\n" + PLAIN + "6\n" + PLAIN, "scan 2 declares 6 points, but holds 5"),
        ("a,b,c,d\n0.5,1.5,2,3\n0.7,4,5.5,6\n", "unclear which of a, b, c, d are x, y, z. Choose them with --columns"),
        ("Area,Volume,Depth\n0.5,1.5,2\n0.7,4,5.5\n", "unclear which of Area"),
        ("0,5;2;3\n" * 300 + "1.234;5;6\n", "both commas and points"),
        ("1.5;2;3\n" * 300 + "1;5,234;6\n", "both commas and points"),
        (PLAIN + "1 2", "line 6, z is empty"),
        ("1,2,\n" + PLAIN.replace(" ", ","), "line 1, z is empty"),
        ("x,y,z\n1,2,3\n\n4,n/a,6\n", "line 4, y is 'n/a'"),
        ("x,y,z\n#N/A,2,3\n4,5,6\n", "line 2, x is '#N/A'"),
        ("? 2 3\n" + PLAIN, "line 1, x is '\\?'"),
        ("id,a,b,c\n7,1.5,2.5,3.5\n9,4,5,6\n", "unclear which of id, a, b, c"),
        ("Nb,Volume,CX,CY,CZ\n1,40.5,1.5,2,3\n2,52,4,5.5,6\n3,9,7,8,9.5\n", "unclear which of Nb, Volume, CX"),
        ("Q,XM,YM,ZM\n0.5,1.5,2,3\n0.7,4,5.5,6\n", "unclear which of Q, XM"),
        ("Area,Row,Column,Slice\n0.5,1.5,2,3\n0.7,4,5.5,6\n", "unclear which of Area, Row"),
        ("7,1.5,2.5,3.5\n9,4,5,6\n", "unclear which of its columns"),
        ("1,234\t2\t3\n12\t5\t6\n", "1,234 may mark decimals or thousands"),
        ("1.234;2;3\n12;5;6\n", "point in 1.234 may mark decimals or thousands"),
        ("x,y,z,name\n1,2,3,a\n4,5,6,b\n5,7,9,Total\n", "line 4 is a row of 'Total'"),
        ("name,x,y,z\na,1,2,3\nb,3,4,5\nMean,2,3,4\nSD,1,1,1\nMax,3,4,5\n", "line 4 is a row of 'Mean'"),
        ("x,y,uncertainty_z\n1,2,3\n4,5,6\n", "unclear whether x, y, uncertainty_z are"),
        ("X,Y,Width,Height\n1,2,3,4\n4,5,6,7\n", "unclear whether X, Y, Height are"),
        ("x,y,z\n?,2,3\nNA,NA,NA\n4,5,6\n7,8,9\n", "line 2, x is '\\?'"),
        ("x,y,intensity\n1,2,3\n4,5,6\n", "no column z"),
        ("x,y,z,x\n1,2,3,4\n4,5,6,7\n", "could each be x"),
        ("1,234\t2.5\t3\n12\t5\t6\n", "both commas and points"),
        ("1,25 2,5 3,75\n4,5 5,5 6,5\n", "line 1, y is '25 2'"),
        ("x,y,z\n1,25,2,5,3,75\n4,5,5,5,6,5\n", "line 2 has more cells"),
        ("x,y,z\n", "no row of numbers"),
        (np.ones((6, 100)), "a row for each point"),
        (np.ones((4, 5, 3)), r"shape \(4, 5, 3\)"),
        (np.ones((0, 3)), "no points"),
    ],
)
def test_what_is_unclear_or_incomplete_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("columns", ["CX,CY,CZ", "3-5", "3, CY, 5"])
def test_the_user_can_list_the_columns(tmp_path, columns):
    content = FRAME.assign(n=4, v=9.5)[["n", "v", *"xyz"]].to_csv(
        header=["Nb", "Volume", "CX", "CY", "CZ"], index=False
    )
    np.testing.assert_array_equal(read(tmp_path, content, "xyz", listed(columns)), POINTS)
    for wrong, message in {"CX,CY": "lists 2 columns", "CX,CY,6": "no column '6'", "CX,3,CZ": "twice"}.items():
        with pytest.raises(ValueError, match=message):
            read(tmp_path, content, "xyz", listed(wrong))


def test_a_trainings_columns_serve_only_in_a_table_that_has_them(tmp_path):
    both = FRAME.assign(XM=POINTS[:, 0] + 1, YM=POINTS[:, 1] + 1, ZM=POINTS[:, 2] + 1).to_csv(index=False)
    for trained_with in (["XM", "YM", "ZM"], ["4-6"]):
        np.testing.assert_array_equal(read(tmp_path, both, "xyz", (), trained_with), POINTS + 1)
        np.testing.assert_array_equal(read(tmp_path, PLAIN, "xyz", (), trained_with), POINTS)
    with pytest.raises(ValueError, match="trained with --columns 2-4, but its header suggests others"):
        read(tmp_path, FRAME.assign(intensity=7).to_csv(index=False), "xyz", (), ["2-4"])


@pytest.mark.parametrize("digits", [2, 3])
def test_decimal_commas_are_parsed_as_fast_as_points_and_never_as_text(tmp_path, digits):
    points = np.random.default_rng(0).uniform(1, 900, (300, 3)).round(digits)
    pd.DataFrame(points).to_csv(
        path := tmp_path / "a.csv", sep=";", decimal=",", float_format=f"%.{digits}f", header=False
    )
    assert set(read_table(path).rows.dtypes[1:4]) == {np.dtype(float)}
    np.testing.assert_allclose(read_points(path), points, rtol=1e-15)


def test_an_array_that_is_cut_short_is_refused(tmp_path):
    np.save(content := io.BytesIO(), POINTS)
    (tmp_path / "cut.npy").write_bytes(content.getvalue()[:-8])
    with pytest.raises(ValueError, match="cut short"):
        read_points(tmp_path / "cut.npy")


@pytest.mark.parametrize(
    ("kind", "options"),
    [("off", {}), ("ply", {}), ("ply", {"encoding": "ascii"}), ("stl", {}), ("stl_ascii", {}), ("glb", {})],
)
def test_a_mesh_that_is_cut_short_is_refused(tmp_path, kind, options):
    mesh, path = trimesh.creation.icosphere(0), tmp_path / f"mesh.{kind[:3]}"
    content = mesh.export(file_type=kind, **options)
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(content)
    vertices, faces = read_mesh(path)
    np.testing.assert_allclose(vertices[faces], mesh.triangles, atol=1e-6)
    for length in [*range(0, len(content) - 5, 13), len(content) - 5]:
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"cut short|does not start with OFF"):
            read_mesh(path)


@pytest.mark.parametrize("face", ["f -3 -2 -1", "f -3//-1 -2//-1 \\\r\n-1//-1", "f  -3/-1 -2/-1 -1/-1 # a remark"])
def test_relative_indices_in_an_obj_file_count_back_from_their_own_line(tmp_path, face):
    triangles = [[[0, 0, z], [1, 0, z], [0, 1, z]] for z in (0, 5)]
    objects = ["".join(f"v {x} {y} {z}\n" for x, y, z in corners) for corners in triangles]
    (path := tmp_path / "a.obj").write_text("".join(f"o part\n{each}vt 0 0\nvn 0 0 1\n{face}\n" for each in objects))
    vertices, faces = read_mesh(path)
    assert sorted(vertices[faces].tolist()) == triangles
    path.write_text(f"v 0 0 0\n{face}\n{objects[1]}")
    with pytest.raises(ValueError, match="before its first vertex"):
        read_mesh(path)


def test_neither_a_comment_nor_a_vertex_of_no_face_changes_a_mesh(tmp_path):
    (tmp_path / "a.obj").write_text("# From C:\\scans\\\nv 0 0 0\nv 900 0 0\nv 1 0 0\nv 0 1 0\nl 1 2\nf 1 3 \\\n4\n")
    shape = read_shape(tmp_path / "a.obj")
    np.testing.assert_allclose(shape.pos[shape.face[:, 0]], [[-0.5, -0.5, 0], [1, -0.5, 0], [-0.5, 1, 0]], rtol=2e-6)


def test_several_clouds_in_a_glb_file_are_one_shape(tmp_path):
    trimesh.Scene([trimesh.PointCloud(POINTS[:3]), trimesh.PointCloud(POINTS[3:])]).export(tmp_path / "a.glb")
    assert sorted(read_mesh(tmp_path / "a.glb")[0].tolist()) == sorted(POINTS.tolist())


def test_an_stl_file_that_zeros_fill_to_a_whole_block(tmp_path):
    (tmp_path / "a.stl").write_bytes(trimesh.creation.box().export(file_type="stl").ljust(1024, b"\0"))
    assert len(read_mesh(tmp_path / "a.stl")[1]) == 12


def test_modelnets_header_without_a_line_break_is_read(tmp_path):
    (tmp_path / "a.off").write_text("\ufeffOFF3 1 0\r\n0 0 0\r\n1 0 0 # a remark\r\n0 1 0\r\n3 0 1 2", "utf-8")
    vertices, faces = read_mesh(tmp_path / "a.off")
    assert (vertices.tolist(), faces.tolist()) == ([[0, 0, 0], [1, 0, 0], [0, 1, 0]], [[0, 1, 2]])


# A triangle, a square and an L, whose first corner cannot see all others. Their areas are 0.5, 4 and 3.
CORNERS = [(2, 1), (1, 1), (1, 2), (0, 2), (0, 0), (2, 0), (2, 2), (1, 0)]
VERTICES = [(x, y, 0.5) for x, y in CORNERS]
FACES, AREAS = [(7, 5, 0), (4, 5, 6, 3), (0, 1, 2, 3, 4, 5)], [0.5, 4, 3]


def polygon_file(kind, faces):
    """Return a file with a comment in Latin-1, and with colours and other values beside what is needed."""
    if kind == "obj":
        lines = ["o café", *(f" v\t{x} {y} {z} 1 0 0" for x, y, z in VERTICES)]
        return "\r\n".join(lines + ["f\t" + " ".join(f"{i + 1}/1" for i in face) for face in faces]).encode("latin-1")
    rows = [("fffB", *vertex, 9) for vertex in VERTICES]
    rows += [(f"B{len(face)}iBff", len(face), *face, 2, 0.5, 0.5) for face in faces]
    header = f"COFF # café\n8 {len(faces)} 0\n"
    if kind != "off":
        header = f"ply\nformat {kind} 1.0\ncomment café end_header\nelement vertex 8\n"
        header += "".join(f"property float {axis}\n" for axis in "xyz") + "property uchar red\n"
        header += f"element face {len(faces)}\nproperty list uchar int vertex_index\n"
        header += "property list uchar float texcoord\nelement camera 1\nproperty float focal\nend_header\n"
    if kind in ("off", "ascii"):
        return (header + "".join(" ".join(map(str, row[1:])) + "\n" for row in rows)).encode("latin-1")
    order = ">" if "big" in kind else "<"
    return header.encode("latin-1") + b"".join(struct.pack(order + layout, *values) for layout, *values in rows)


@given(
    kind=st.sampled_from(["obj", "off", "ascii", "binary_little_endian", "binary_big_endian"]),
    chosen=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5), st.sampled_from([1, -1])), min_size=1, max_size=4),
)
def test_faces_with_any_corners_keep_their_surface(tmp_path_factory, kind, chosen):
    path = tmp_path_factory.getbasetemp() / f"a.{kind if len(kind) == 3 else 'ply'}"
    path.write_bytes(polygon_file(kind, [np.roll(FACES[face], turn)[::way].tolist() for face, turn, way in chosen]))
    vertices, faces = read_mesh(path)
    np.testing.assert_array_equal(vertices, VERTICES)
    assert trimesh.triangles.area(vertices[faces]).sum() == sum(AREAS[face] for face, *_ in chosen)


@pytest.mark.parametrize("kind", ["obj", "off", "ascii"])
def test_a_corner_that_is_no_vertex_is_refused(tmp_path, kind):
    (path := tmp_path / f"a.{kind.replace('ascii', 'ply')}").write_bytes(polygon_file(kind, [(0, 1, 8)]))
    with pytest.raises(ValueError, match="none of its 8 vertices"):
        read_mesh(path)


def test_strips_of_triangles_in_a_ply_file(tmp_path):
    content = polygon_file("ascii", [(4, 5, 3, 6, -1, 7, 5, 0)]).replace(b"element face", b"element tristrips")
    (tmp_path / "a.ply").write_bytes(content)
    assert read_mesh(tmp_path / "a.ply")[1].tolist() == [[4, 5, 3], [5, 3, 6], [7, 5, 0]]


def test_an_stl_file_with_padding_or_an_awkward_name(tmp_path):
    mesh = trimesh.creation.box()
    named = mesh.export(file_type="stl_ascii").replace("solid", "solid café facet vertex").encode("latin-1")
    for content in (mesh.export(file_type="stl") + bytes(2), named):
        (tmp_path / "a.stl").write_bytes(content)
        vertices, faces = read_mesh(tmp_path / "a.stl")
        np.testing.assert_array_equal(vertices[faces], mesh.triangles)
