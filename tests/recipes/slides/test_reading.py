"""Each way in which a slide is stored gives the same counts, genes and positions, or a message."""

import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.io
import shapely
from hypothesis import given
from hypothesis import strategies as st

from mps_recipes.slides import data, formats, genes, tissue
from mps_recipes.slides.formats import Request
from slide_files import (
    write_aggregated,
    write_matrix,
    write_segmented_cells,
    write_space_ranger,
    write_visium_hd,
    write_xenium,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(not unique|[Zz]arr|Transforming to str)")


@pytest.fixture
def spatial(tmp_path, monkeypatch):
    """A generated slide. The current folder has signatures of its genes."""
    monkeypatch.chdir(tmp_path)
    slide = tissue.generate()[0]
    slide.obsm = {"spatial": slide.obsm["spatial"].round()}
    pd.DataFrame({"B": 1.5, "T": 2.5}, slide.var_names).to_csv("signatures.csv")
    return slide


def load(*paths, request=None, **options):
    slides = data.SpatialOptions(tuple(map(Path, paths)), Request("--spatial", **request or {}), **options)
    return data.load(slides, data.ReferenceOptions(signatures=Path("signatures.csv")), quick=False)


def assert_same(inputs, spatial, cells=30):
    found = inputs.spatial
    assert found.n_vars >= spatial.n_vars - 1
    np.testing.assert_array_equal(found.X.toarray(), spatial[:, found.var_names].X.toarray())
    np.testing.assert_array_equal(found.obsm["spatial"], spatial.obsm["spatial"])
    assert set(found.obs[data.EXPECTED_CELLS]) == {cells}


def as_release_1(folder):
    table = pd.read_csv(folder / "spatial/tissue_positions.csv")
    (folder / "spatial/tissue_positions.csv").unlink()
    table.to_csv(folder / "spatial/tissue_positions_list.csv", header=False, index=False)


def with_positions(change=lambda table: table, **options):
    """Return a function that saves a folder's positions again, as R or a spreadsheet would."""

    def save(folder):
        path = folder / "spatial/tissue_positions.csv"
        change(pd.read_csv(path)).to_csv(path, **{"index": False, **options})

    return save


def with_empty_rows(folder):
    path = folder / "spatial/tissue_positions.csv"
    path.write_text(f"Slide 3,,,,,\n\n{path.read_text()},,,,,\n,,,,,\n")


def as_on_geo(folder):
    for path in [*folder.glob("*.h5"), *folder.glob("spatial/*")]:
        path.rename(folder / f"GSM1_node_{path.name}")


@pytest.mark.parametrize(
    "change",
    [
        as_release_1,
        as_on_geo,
        with_empty_rows,
        with_positions(
            lambda table: table.iloc[:, ::-1], header=["imagecol", "imagerow", "col", "row", "tissue", "Barcode"]
        ),
        with_positions(index=True),
        with_positions(lambda table: table.set_index("barcode"), index=True, index_label=False),
        with_positions(sep=";", decimal=",", encoding="utf-8-sig"),
        with_positions(lambda table: table.iloc[:, ::-1]),
        with_positions(header=["", "tissue", "row", "col", "imagerow", "imagecol"]),
        lambda folder: (folder / "spatial/tissue_hires_image.png").unlink(),
        lambda folder: (folder / "._filtered_feature_bc_matrix.h5").write_text("a Mac's twin"),
    ],
)
def test_space_ranger(spatial, change):
    write_space_ranger(spatial, Path("run/outs"))
    change(Path("run/outs"))
    assert_same(load("run"), spatial)


def test_a_column_that_was_added_to_the_positions(spatial):
    write_space_ranger(spatial, Path("run"))
    with_positions(lambda table: table.assign(nuclei=4))(Path("run"))
    assert_same(load("run", nuclei_key="nuclei"), spatial, cells=4)
    with_positions(header=False)(Path("run"))
    with pytest.raises(ValueError, match="must have the columns barcode, in_tissue"):
        load("run")


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [("in_tissue", "#N/A", "in_tissue must be 0 or 1"), ("pxl_row_in_fullres", "6.026", "decimals or thousands")],
)
def test_unclear_positions_are_refused(spatial, column, cell, message):
    write_space_ranger(spatial, Path("run"))
    with_positions(
        lambda table: table.astype({"pxl_col_in_fullres": int}).assign(**{"pxl_row_in_fullres": 1, column: cell}),
        sep=";",
    )(Path("run"))
    with pytest.raises(ValueError, match=message):
        load("run")


@pytest.mark.parametrize("flags", [(0, 1), (0.0, 1.0), (False, True), ("FALSE", "TRUE")])
def test_locations_beside_the_tissue_are_left_out(spatial, flags):
    spatial.obs["in_tissue"] = np.repeat(flags, [24, 300])
    spatial.write_h5ad("slide.h5ad")
    assert_same(load("slide.h5ad"), spatial[24:])


@pytest.mark.parametrize(
    ("name", "columns", "scales", "cells"),
    [
        ("A1_s_008um_00000_{:05}-1", {}, {}, 0.81),
        ("A1_cellid_{:09}-1", {}, {}, 1),
        ("{}", {"bin_count": 20}, {"bin_size_um": 2}, 1),
    ],
    ids=["bins of a joined file", "cells of a joined file", "bin2cell"],
)
def test_visium_hd_after_another_program_keeps_its_prior(spatial, name, columns, scales, cells):
    spatial.obs = spatial.obs.assign(**columns).set_axis(list(map(name.format, range(spatial.n_obs))))
    spatial.uns["spatial"] = {"A1": {"scalefactors": {"spot_diameter_fullres": 30, **scales}}}
    spatial.write_h5ad("slide.h5ad")
    assert_same(load("slide.h5ad"), spatial, cells)


def test_a_matrix_is_read_as_scanpy_reads_it(spatial):
    write_space_ranger(spatial, Path("run"))
    ours, theirs = (
        formats.read(Path("run"), Request("--spatial")),
        scanpy.read_10x_h5("run/filtered_feature_bc_matrix.h5"),
    )
    pd.testing.assert_frame_equal(ours.to_df(), theirs.to_df())
    pd.testing.assert_frame_equal(ours.var, theirs.var)


def test_a_matrix_folder_and_a_bare_matrix(spatial, capsys):
    write_space_ranger(spatial, Path("run"))
    Path("alone").mkdir()
    shutil.move("run/filtered_feature_bc_matrix.h5", "alone/counts.h5")
    (folder := Path("run/filtered_feature_bc_matrix")).mkdir()
    scipy.io.mmwrite(folder / "matrix.mtx", spatial.X.T.astype(int))
    pd.Series(spatial.obs_names).to_csv(folder / "barcodes.tsv.gz", header=False, index=False)
    spatial.var.assign(symbol="NA", kind="Gene Expression").to_csv(folder / "features.tsv", sep="\t", header=False)
    assert_same(load(folder), spatial)
    pd.Series(spatial.obs_names).to_csv(folder / "barcodes.tsv.gz", index=False)
    with pytest.raises(ValueError, match="has 325 lines, but the matrix needs 324, with no header"):
        load(folder)
    assert load("alone/counts.h5").spatial.X.sum() == spatial.X[:, 1:].sum()
    assert "tables but no maps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "size", "cells"),
    [("run", None, 3.2), ("run/outs", 8, 0.81), ("run/outs/binned_outputs/square_008um", None, 0.81)],
)
def test_visium_hd(spatial, path, size, cells):
    write_visium_hd(spatial, Path("run"))
    assert_same(load(path, request={"bin_size": size}), spatial, cells)
    with pytest.raises(ValueError, match=r"one of: 8, 16|only bins of 8"):
        load(path, request={"bin_size": 2})


def test_segmented_cells(spatial, capsys):
    write_segmented_cells(spatial, Path("run"))
    assert_same(load("run"), spatial, cells=1)
    write_visium_hd(spatial, Path("run"))
    Path("run/outs/spatial").mkdir()
    for image in Path("run/outs/segmented_outputs/spatial").glob("*.png"):
        image.rename(Path("run/outs/spatial", image.name))
    assert_same(inputs := load("run/outs/segmented_outputs"), spatial, cells=1)
    assert list(inputs.slides["node"].library["images"]) == ["lowres"]

    write_segmented_cells(spatial, Path("few"), outlined=slice(2, None))
    assert_same(load("few"), spatial[2:], cells=1)
    assert "Left out: 2 cells that have no outline" in capsys.readouterr().out
    write_segmented_cells(spatial, Path("other"), outlined=slice(300))
    with pytest.raises(ValueError, match="lacks 24 barcodes"):
        load("other")


def test_slides_that_space_ranger_has_aggregated_stay_apart(spatial, capsys):
    slides = {"tumour": spatial[:100].copy(), "margin": spatial[100:].copy()}
    write_aggregated(slides, Path("run/outs"))
    Path("run/outs/aggregation.csv").write_text("library_id;molecule_h5\ntumour;a.h5\nmargin;b.h5\n;\n", "utf-8-sig")
    assert_same(inputs := load("run"), spatial)
    assert all(slide.is_visium and slide.library["images"] for slide in inputs.slides.values())
    shutil.copy("run/outs/filtered_feature_bc_matrix.h5", "alone.h5")
    for found in (inputs, load("alone.h5")):
        assert found.spatial.obs[found.sample].tolist() == ["tumour"] * 100 + ["margin"] * 224
    assert capsys.readouterr().out.count("tables but no maps") == 1


@pytest.mark.parametrize("table", ["cells.parquet", "cells.csv.gz"])
def test_xenium(spatial, table):
    spatial.var["kind"] = ["Negative Control Probe", *["Gene Expression"] * (spatial.n_vars - 1)]
    write_xenium(spatial, Path("run"), table)
    assert_same(inputs := load("run"), spatial, cells=1)
    assert "gene_0" not in inputs.spatial.var_names


def test_xenium_after_a_spreadsheet(spatial):
    spatial.obsm["spatial"] += 0.25
    write_matrix(Path("run/cell_feature_matrix.h5"), spatial, spatial.obs_names)
    cells = pd.DataFrame(spatial.obsm["spatial"], columns=["x_centroid", "y_centroid"]).assign(cell_area=50.5)
    Path("run/cells.csv").write_text(cells.to_csv(sep=";", decimal=",", index_label="cell_id") + ";;;\n")
    assert_same(inputs := load("run"), spatial, cells=1)
    assert set(inputs.spatial.obs["cell_area"]) == {50.5}


def test_zarr_and_spatialdata(spatial):
    spatial.write_zarr("table.zarr")
    assert_same(load("table.zarr"), spatial)
    table = anndata.AnnData(spatial.X, pd.DataFrame({"region": "spots", "id": range(324)}), spatial.var)
    table.uns["spatialdata_attrs"] = {"region": "spots", "region_key": "region", "instance_key": "id"}
    anndata.AnnData().write_zarr("store.zarr")
    for part in ("obs", "var"):
        shutil.rmtree(f"store.zarr/{part}")
    shutil.copytree("store.zarr/uns", "store.zarr/tables")
    for name in ("first", "second"):
        table.write_zarr(f"store.zarr/tables/{name}")
    Path("store.zarr/shapes/spots").mkdir(parents=True)
    points = pd.DataFrame({"geometry": shapely.to_wkb(shapely.points(spatial.obsm["spatial"]))})
    points[::-1].to_parquet("store.zarr/shapes/spots/shapes.parquet")
    assert_same(inputs := load("store.zarr", request={"table": "second"}), spatial)
    assert list(inputs.slides) == ["store"]
    with pytest.raises(ValueError, match=r"first, second. Name one with --table"):
        load("store.zarr")


def test_the_layouts_of_real_outputs(real_data):
    visium, xenium = (formats.read(real_data / "tenx" / name, Request("--spatial")) for name in ("visium", "xenium"))
    for slide in (visium, xenium):
        assert slide.obsm["spatial"].shape == (slide.n_obs, 2)
        assert slide.X.sum() > 0
    assert [set(library["images"]) for library in visium.uns["spatial"].values()] == [{"lowres"}]
    with pytest.raises(ValueError, match="all zero"):
        formats.read(real_data / "tenx" / "visium_hd", Request("--spatial"))


@pytest.mark.parametrize("place", ["the layer counts", "raw"])
def test_counts_beside_a_normalised_x(spatial, capsys, place):
    saved = spatial.copy()
    if place == "raw":
        saved.raw = saved
        saved = saved[:, :20].copy()
    else:
        saved.layers["counts"] = saved.X.toarray()
    saved.X = saved.X.log1p()
    saved.write_h5ad("slide.h5ad")
    assert_same(load("slide.h5ad"), spatial)
    assert f"the counts are those in {place}" in capsys.readouterr().out


def test_two_matrices_of_whole_numbers_must_agree_or_be_chosen(spatial):
    spatial.layers["same"] = spatial.X.copy()
    spatial.write_h5ad("slide.h5ad")
    assert_same(load("slide.h5ad"), spatial)
    spatial.layers["twice"] = 2 * spatial.X
    spatial.write_h5ad("slide.h5ad")
    with pytest.raises(ValueError, match=r"X and twice both hold whole numbers.*--spatial-counts"):
        load("slide.h5ad")
    assert load("slide.h5ad", request={"counts": "twice"}).spatial.X.sum() == 2 * spatial.X.sum()


@pytest.mark.parametrize(
    ("choice", "option"), [({"bin_size": 8}, "--bin-size"), ({"table": "a"}, "--table"), ({"counts": "a"}, "-counts")]
)
def test_an_option_that_no_input_has_a_use_for_is_refused(spatial, choice, option):
    write_space_ranger(spatial, Path("run"))
    with pytest.raises(ValueError, match=option):
        load("run", request=choice)


def test_the_scale_is_known_only_where_the_files_tell_it(spatial):
    def scale(path, **options):
        (slide,) = load(path, **options).slides.values()
        return slide.microns_per_unit

    write_xenium(spatial, Path("xenium"))
    write_visium_hd(spatial, Path("hd"))
    assert (scale("xenium"), scale("hd")) == (1, 0.5)
    row, column = np.divmod(np.arange(spatial.n_obs), 18)
    column = 2 * column + row % 2
    # The grid is turned by a right angle, and a pixel is 0.8 µm.
    spatial.obsm["spatial"] = np.c_[row * 86.6, column * -50] / 0.8
    for scales, columns, expected in [
        ({}, {}, None),
        ({"spot_diameter_fullres": 130}, {}, 0.5),
        ({"spot_diameter_fullres": 32, "bin_size_um": 8}, {}, 0.25),
        ({"spot_diameter_fullres": 130}, {"array_row": row, "array_col": column}, 0.8),
    ]:
        spatial.uns["spatial"], spatial.obs = {"A1": {"scalefactors": scales}}, spatial.obs.assign(**columns)
        spatial.write_h5ad("slide.h5ad")
        assert scale("slide.h5ad") == (expected and pytest.approx(expected, rel=1e-4))
    assert scale("slide.h5ad", coordinates=("array_col", "array_row")) is None


@pytest.mark.parametrize(
    "columns",
    [
        {"y": "y", "x": "x"},
        {"imagerow": "y", "imagecol": "x"},
        {"x": "x", "y": "y", "cell": "name"},
        {"row": "other", "col": "other", "imagerow": "y", "imagecol": "x"},
        {"spatial_1": "x", "spatial_2": "y"},
    ],
)
def test_a_table_of_coordinates_is_read_by_name(spatial, columns):
    known = pd.DataFrame(spatial.obsm["spatial"], spatial.obs_names, ["x", "y"]).assign(name="a", other=1)
    saved = spatial.copy()
    saved.obsm["spatial"] = pd.DataFrame({name: known[meant] for name, meant in columns.items()})
    saved.write_h5ad("slide.h5ad")
    assert_same(inputs := load("slide.h5ad"), spatial)
    assert set(columns) <= set(inputs.spatial.obs)


def test_a_table_with_two_pairs_of_coordinates_needs_a_choice(spatial):
    xy, saved = spatial.obsm["spatial"], spatial.copy()
    saved.obsm["spatial"] = pd.DataFrame(np.c_[xy % 7, xy], spatial.obs_names, ["fov_x", "fov_y", "all_x", "all_y"])
    saved.write_h5ad("slide.h5ad")
    with pytest.raises(ValueError, match="--coordinates X Y: fov_x, fov_y, all_x, all_y"):
        load("slide.h5ad")
    assert_same(load("slide.h5ad", coordinates=("all_x", "all_y")), spatial)


def test_a_file_without_coordinates_gets_tables_only(spatial, capsys):
    anndata.AnnData(spatial.X, spatial.obs.assign(depth=1), spatial.var).write_h5ad("slide.h5ad")
    assert np.isnan(load("slide.h5ad").spatial.obsm["spatial"]).all()
    assert "tables but no maps" in capsys.readouterr().out


def test_coordinates_in_obs(spatial):
    saved = anndata.AnnData(spatial.X, pd.DataFrame(spatial.obsm["spatial"], columns=["cx", "cy"]), spatial.var)
    saved.write_h5ad("slide.h5ad")
    with pytest.raises(ValueError, match=r"--coordinates X Y.*: cx, cy"):
        load("slide.h5ad")
    assert_same(load("slide.h5ad", coordinates=("cx", "cy")), spatial)


@pytest.mark.parametrize("columns", [("cx", "typo"), ("typo", "too")])
def test_misspelt_coordinates_are_refused_though_the_file_has_others(spatial, columns):
    spatial.obs["cx"] = 1.0
    spatial.write_h5ad("slide.h5ad")
    with pytest.raises(ValueError, match="--coordinates: there is no column 'typo'"):
        load("slide.h5ad", coordinates=columns)


def test_locations_without_coordinates_are_counted(spatial):
    spatial.obsm["spatial"][5:8] = np.nan
    spatial.write_h5ad("slide.h5ad")
    with pytest.raises(ValueError, match=r"3 locations of slide\.h5ad have no coordinates, such as 5"):
        load("slide.h5ad")


@pytest.mark.parametrize("column", ["orig.ident", "sample_id", "Sample", "batch"])
def test_joined_slides_are_told_apart_though_no_coordinates_repeat(spatial, column):
    spatial.obs[column] = np.repeat(["a", "b"], [100, 224])
    spatial.write_h5ad("both.h5ad")
    inputs = load("both.h5ad")
    assert inputs.spatial.obs[inputs.sample].tolist() == spatial.obs[column].tolist()


def test_one_slide_under_two_paths_is_refused(spatial):
    write_xenium(spatial, Path("run/outs"), "cells.parquet")
    write_xenium(spatial[::-1].copy(), Path("other"), "cells.parquet")
    assert len(load("run", "other").slides) == len(load("run", "run/outs", is_resumed=True).slides) == 2
    with pytest.raises(ValueError, match="run and run/outs have the same counts"):
        load("run", "run/outs")


def test_slides_in_one_file_are_told_apart(spatial):
    spatial.obs["library_id"] = np.where(np.arange(spatial.n_obs) < 100, "a", "b")
    spatial.uns["spatial"] = {"is_single": False, **{name: {"scalefactors": {name: 1}} for name in "ab"}}
    spatial.write_h5ad("slide.h5ad")
    inputs = load("slide.h5ad")
    assert inputs.spatial.obs[inputs.sample].value_counts().to_dict() == {"a": 100, "b": 224}
    assert [list(slide.library["scalefactors"]) for slide in inputs.slides.values()] == [["a"], ["b"]]


def test_slides_that_lie_on_top_of_each_other_are_not_mapped_as_one(spatial):
    anndata.concat([spatial, spatial], label="section", index_unique="-").write_h5ad("both.h5ad")
    with pytest.raises(ValueError, match=r"--sample-key. These would do: section"):
        load("both.h5ad")
    assert len(load("both.h5ad", sample_key="section").slides) == 2
    both = anndata.concat([spatial, spatial], index_unique="-")
    both.obs["one"] = "slide"
    both.write_h5ad("both.h5ad")
    with pytest.raises(ValueError, match="No column tells them apart"):
        load("both.h5ad")
    assert len(load("both.h5ad", sample_key="one").slides) == len(load("both.h5ad", is_resumed=True).slides) == 1


def test_a_depth_that_does_not_suit_the_default_prior_is_refused(spatial):
    spatial.X = (spatial.X > 20).astype("float32")
    spatial.write_h5ad("slide.h5ad")
    with pytest.raises(ValueError, match=r"not look like the default of 30 cells\. Set --cells-per-location"):
        load("slide.h5ad")
    assert_same(load("slide.h5ad", cells_per_location=2), spatial, cells=2)
    assert_same(load("slide.h5ad", is_resumed=True), spatial)


def test_a_matrix_that_is_cut_short_or_has_another_slides_positions(spatial):
    write_space_ranger(spatial, Path("run"))
    write_matrix(matrix := Path("run/filtered_feature_bc_matrix.h5"), spatial, "other" + spatial.obs_names)
    with pytest.raises(ValueError, match="lacks 324 barcodes"):
        load("run")
    matrix.write_bytes(matrix.read_bytes()[:9000])
    with pytest.raises(ValueError, match=r"--spatial: cannot read run.*truncated"):
        load("run")


IDS, SYMBOLS = np.array([[f"ENSG{i:011}", f"Abc{i}"] for i in range(30)]).T
NAMINGS = {
    "id": [
        lambda order: pd.DataFrame(index=IDS[order]),
        lambda order: pd.DataFrame(index=[f"{IDS[i]}.{i % 7 + 1}" for i in order]),
        lambda order: pd.DataFrame({"gene_ids": IDS[order]}, list(map(str, range(30)))),
    ],
    "symbol": [
        lambda order: pd.DataFrame(index=SYMBOLS[order]),
        lambda order: pd.DataFrame({"gene_symbols": np.char.upper(SYMBOLS[order])}, list(map(str, range(30)))),
        lambda order: pd.DataFrame({"feature_name": pd.Categorical(SYMBOLS[order])}, list(map(str, range(30)))),
    ],
}


@given(st.permutations(range(30)), st.sampled_from(list(NAMINGS)), st.integers(0, 2), st.integers(0, 2))
def test_genes_pair_by_name_and_never_by_row(order, kind, in_slide, in_reference):
    pairing = genes.pair(NAMINGS[kind][in_slide](order), NAMINGS[kind][in_reference](list(range(30))), "a", "b")
    assert (pairing.in_slide.tolist(), pairing.in_reference.tolist()) == (list(range(30)), order)


def test_row_numbers_are_no_names():
    numbered = pd.DataFrame(index=list(map(str, range(30))))
    with pytest.raises(ValueError, match=r"only row numbers.*share 0 genes"):
        genes.pair(numbered, numbered, "a", "b")


def test_the_symbols_of_two_species_are_not_paired():
    human = pd.DataFrame({"gene_ids": IDS}, np.char.upper(SYMBOLS))
    mouse = pd.DataFrame({"gene_ids": np.char.replace(IDS, "ENSG", "ENSMUSG")}, SYMBOLS)
    with pytest.raises(ValueError, match=r"a \(ENSMUSG...\) and b \(ENSG...\) are of different species"):
        genes.pair(mouse, human, "a", "b")
    assert len(genes.pair(mouse.set_axis(human.index), human, "a", "b").in_slide) == 30
