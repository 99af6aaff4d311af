import base64
import io
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pooch
import pytest
import torch
from PIL import Image
from tqdm import tqdm

import mps_sim
from mps_ports.scvi import RegressionModelMPS
from mps_recipes._shared.run import Run
from mps_recipes.slides import data, results, tissue, training, tutorial
from slide_files import write_space_ranger, write_visium_hd

PLOTS = {
    *("gene_filter", "reference_loss", "reference_reconstruction", "reference_signatures"),
    *("mapping_loss", "mapping_reconstruction", "spatial_qc", "abundance", "dominant_type"),
}
CHECKS = ["converged", "signatures", "unexplained", "depth", "scale"]
SHORT = ("--epochs", 2, "--reference-epochs", 2)


def test_quick_recovers_the_true_abundances(recipe, mps, capsys):
    assert recipe("lymph-node", "--quick") is None
    out = Path("results/lymph-node-quick").resolve()
    printed = capsys.readouterr()
    *lines, last = filter(None, printed.out.splitlines())
    assert (sum(line.startswith("== ") for line in lines), len(lines)) == (7, 21)
    assert lines[-1].startswith("--quick is only a trial.")
    assert str(out) in last
    assert printed.err == ""
    assert {path.stem for path in out.glob("*.png")} == PLOTS | {"true_abundance"}
    metrics = json.loads((out / "metrics.json").read_text())
    assert (metrics["device"], metrics["settings"]["fast"]) == (mps.type, False)
    assert {"torch", "cell2location", "scvi-tools"} <= metrics["versions"].keys()

    spatial = anndata.read_h5ad(out / "spatial.h5ad")
    truth, found = spatial.obsm[tissue.TRUTH], spatial.obs[tissue.CELL_TYPES]
    assert found.corrwith(truth).min() > 0.9
    assert found.corrwith(truth.set_axis(np.roll(truth.columns, 1), axis=1)).max() < 0.5
    shares = [table.div(table.sum(axis=1), axis=0) for table in (found, truth)]
    # The run is off by 0.065. Knowing only the tissue's average composition is off by 0.12.
    assert (shares[0] - shares[1]).abs().mean(axis=None) < 0.07 < (shares[1].mean() - shares[1]).abs().mean(axis=None)


def test_the_progress_bar_shows_the_loss_and_costs_no_host_wait(simulate, tmp_path, monkeypatch):
    simulate("2.11")
    bars, waits = [], []

    def progress(run, description, **options):
        bars.append(tqdm(file=io.StringIO(), **options))
        return bars[-1]

    monkeypatch.setattr(Run, "progress", progress)
    run, (_, reference) = Run("lymph-node", quick=True, device=None, out=tmp_path, seed=0), tissue.generate()
    reference = reference[::20, :8].copy()
    RegressionModelMPS.setup_anndata(reference, labels_key="cell_type")
    for epochs in (1, 2, 12):
        with mps_sim.count() as counts:
            training.fit(run, RegressionModelMPS(reference), "reference", epochs)
        waits.append(counts["sync"].total())
    assert waits[1] == waits[2]
    assert (bars[-1].n, bars[-1].postfix[:5]) == (12, "loss=")


def test_fast_recovers_the_true_abundances(recipe):
    assert recipe("lymph-node", "--quick", "--fast", "--device", "cpu", "--epochs", 200) is None
    metrics = json.loads(Path("results/lymph-node-quick/metrics.json").read_text())
    assert (metrics["settings"]["fast"], metrics["epochs_trained"]) == (True, 200)
    assert min(metrics["correlation_with_truth"].values()) > 0.8
    assert [name for name, check in metrics["checks"].items() if check["ok"]][:4] == CHECKS[:4]
    assert not Path("results/lymph-node-quick/unexplained.png").exists()


def test_a_missing_cell_type_is_reported_with_its_genes_and_a_map(recipe, capsys):
    slide, reference = tissue.generate()
    names = {"T_cell": "<script>T & NK</script>", "Plasma": '"µ" $x$'}
    signatures = reference.to_df().groupby(reference.obs["cell_type"], observed=True).mean().T
    signatures.drop(columns="B_follicle").rename(columns=names).to_csv("signatures.csv")
    slide.obs["sample"] = "<i>node</i>"
    slide.write_h5ad("slide.h5ad")
    options = ("--signatures", "signatures.csv", "--epochs", 150, "--device", "cpu", "--out", "out")
    assert recipe("cell2location", "--spatial", "slide.h5ad", *options) is None
    checks = json.loads(Path("out/metrics.json").read_text())["checks"]
    assert list(checks) == CHECKS
    assert not checks["unexplained"]["ok"]
    printed = capsys.readouterr().out
    assert f"FAILED  unexplained: {checks['unexplained']['text']}" in printed
    assert "Do not trust the maps" in printed

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(Path("out/report.html").read_text(encoding="utf-8"))
    assert {*names.values(), "<i>node</i>", *(check["text"] for check in checks.values())} <= set(texts)
    assert not {"script", "i", "link", "a"} & {name for name, _ in tags}
    sources = [dict(attributes)["src"] for name, attributes in tags if name == "img"]
    sizes = [Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).size for source in sources]
    maps = ("unexplained", "dominant_type", "abundance", "spatial_qc")
    assert sizes == [Image.open(f"out/{name}.png").size for name in maps]


def test_a_large_reference_takes_a_faster_pace_to_the_same_signatures(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_CELLS_PER_STEP", 12)

    def signatures(name, **settings):
        run = Run("cell2location", quick=False, device="cpu", out=tmp_path / name, seed=0)
        reference = data.Reference(tissue.generate()[1][:, :16].copy(), data.Columns("cell_type"))
        found = np.log(training.estimate_signatures(run, reference, training.Settings(**settings)))
        history = torch.load(run.out / "reference_model/model.pt", weights_only=False)["attr_dict"]["history_"]
        return found, len(history["elbo_train"])

    (wanted, _), (paced, epochs) = (signatures(str(pace), reference_epochs=40, reference_pace=pace) for pace in (1, 5))
    short, _ = signatures("short", reference_epochs=8)
    assert epochs == 8
    assert (paced - wanted).abs().mean(axis=None) < 0.5 * (short - wanted).abs().mean(axis=None)


def test_a_checkpoint_is_resumed_and_a_batch_size_is_used(recipe, caplog):
    for epochs in (2, 3):
        options = ("--epochs", epochs, "--reference-epochs", 2, "--batch-size", 200, "--checkpoint", "saved")
        assert recipe("lymph-node", "--quick", "--device", "cpu", *options) is None
    assert "Resuming after epoch 2" in caplog.text
    state = torch.load("saved/model.pt", weights_only=False)["attr_dict"]["checkpoint_"]
    assert {int(moments["state"][0]["step"]) for moments in state["moments"].values()} == {6}


@pytest.mark.slow
def test_real_data(recipe, real_data):
    folder = real_data / "lymph_node"
    files = ("--spatial", folder / "lymph_visium.h5ad", "--reference", folder / "lymph_ref.h5ad")
    # The simulated device would take much longer, and the tests on generated tissue run on it.
    short = ("--quick", "--epochs", 60, "--reference-epochs", 3, "--device", "cpu")
    assert recipe("lymph-node", *files, "--labels-key", "cell_type", *short, "--out", "out") is None
    spatial = anndata.read_h5ad("out/spatial.h5ad")
    abundance = spatial.obsm["means_cell_abundance_w_sf"].set_axis(spatial.uns["mod"]["factor_names"], axis=1)
    assert abundance.shape == (1000, 11)
    shares = abundance.div(abundance.sum(axis=1), axis=0)
    signatures, counts = pd.read_csv("out/signatures.csv", index_col=0).loc[spatial.var_names], spatial.to_df()
    for cell_type in ("B", "B_Plasma", "Macrophages"):
        markers = (signatures[cell_type] / (signatures.sum(axis=1) + 0.1)).nlargest(15).index
        agreement = shares.corrwith(counts[markers].sum(axis=1) / counts.sum(axis=1))
        assert agreement.idxmax() == cell_type


def test_the_tutorials_files_are_downloaded_once(recipe, served, monkeypatch, tmp_path):
    folder, address = served
    monkeypatch.setattr(data, "SLIDE_URL", f"{address}/mirror/node")
    monkeypatch.setattr(data, "ORIGINAL_SLIDE_URL", f"{address}/node")
    monkeypatch.setattr(data, "REFERENCE_URL", f"{address}/sc.h5ad")
    message = recipe("lymph-node")
    assert f"{address}/node_spatial.tar.gz" in message
    assert "--spatial" in message

    spatial, reference = tissue.generate()
    write_space_ranger(spatial, tmp_path / "outs")
    shutil.make_archive(folder / "node_spatial", "gztar", tmp_path / "outs", "spatial")
    shutil.copy(tmp_path / "outs/filtered_feature_bc_matrix.h5", folder / "node_filtered_feature_bc_matrix.h5")
    reference.var["GeneID-2"], reference.var_names = reference.var_names, reference.var_names + "_symbol"
    reference.obs = reference.obs.rename(columns={"cell_type": "Subset"}).assign(Sample="a", Method="b")
    reference.write_h5ad(folder / "sc.h5ad")
    assert "SHA256" in recipe("lymph-node")
    for ending in data.SLIDE_SHA256:
        monkeypatch.setitem(data.SLIDE_SHA256, ending, pooch.file_hash(folder / f"node{ending}"))
    data.load(data.SpatialOptions(), data.ReferenceOptions(), quick=False)
    shutil.rmtree(folder)
    inputs = data.load(data.SpatialOptions(), data.ReferenceOptions(), quick=False)
    assert (inputs.reference.columns, inputs.sample) == (("Subset", "Sample", ("Method",)), "sample")
    assert list(inputs.spatial.var_names) == list(inputs.reference.cells.var_names[1:])


def test_a_space_ranger_folder(recipe, tmp_path):
    spatial, reference = tissue.generate()
    write_space_ranger(spatial, tmp_path / "run" / "outs")
    reference.obs["cell_type"] = reference.obs["cell_type"].cat.rename_categories({"T_cell": "T/NK"})
    reference.var_names = ["MT-CO1", "TWIN", *reference.var_names[2:].str.upper()]
    reference.write_h5ad("reference.h5ad")
    options = ("--spatial", "run", "--reference", "reference.h5ad", "--labels-key", "cell_type", "--out", "out")
    assert recipe("lymph-node", "--quick", *SHORT, *options) is None
    result = anndata.read_h5ad("out/spatial.h5ad")
    assert "T_NK" in result.obs
    assert {"MT-CO1", "TWIN"}.isdisjoint(result.var_names)
    np.testing.assert_array_equal(result.obsm["spatial"], spatial.obsm["spatial"].round())
    assert {path.stem for path in Path("out").glob("*.png")} == PLOTS


@pytest.mark.slow
def test_several_slides_get_a_map_each(recipe):
    spatial, reference = tissue.generate()
    spatial.obs["section"] = np.arange(spatial.n_obs) % 2
    reference.obs["donor"] = reference.obs["kit"] = np.arange(reference.n_obs) % 3
    reference.var["SYMBOL"] = ["MT-ND1", *reference.var_names[1:]]
    spatial.write_h5ad("spatial.h5ad")
    reference.write_h5ad("reference.h5ad")
    files = ("--spatial", "spatial.h5ad", "--reference", "reference.h5ad", "--out", "out")
    columns = ("--labels-key", "cell_type", "--sample-key", "section", "--batch-key", "donor", "--covariate", "kit")
    assert recipe("lymph-node", "--quick", "--device", "cpu", *SHORT, *files, *columns) is None
    assert {"gene_0", "gene_1"} - set(anndata.read_h5ad("out/spatial.h5ad").var_names) == {"gene_0"}
    assert sorted(path.name for path in Path("out").glob("abundance*.png")) == [
        "abundance_1_0.png",
        "abundance_2_1.png",
    ]


@pytest.mark.parametrize(
    ("damage", "options", "text"),
    [
        (None, [], "--labels-key is needed. The columns are: cell_type"),
        (None, ["--labels-key", "type"], "there is no column 'type'"),
        (lambda s, r: s.obsm.update(spatial=s.obsm["spatial"][:, :1]), None, "obsm['spatial']"),
        (lambda s, r: setattr(s, "X", s.X.log1p()), None, "in X hold fractions"),
        (lambda s, r: setattr(r, "X", -r.X), None, "in X hold negative"),
        (lambda s, r: setattr(r, "var_names", r.var_names + "x"), None, "share 0 genes"),
        (lambda s, r: setattr(r, "obs", r.obs.mask(r.obs == "Plasma")), None, "empty in 60 rows"),
        (None, ["--labels-key", "cell_type", "--spatial", "."], "filtered_feature_bc_matrix.h5"),
        (None, ["--reference", __file__], "must be an h5ad file"),
        (lambda s, r: setattr(r, "obs", r.obs.astype(str).replace("Plasma", "")), None, "has an empty name"),
        (
            lambda s, r: r.obs.insert(0, "mito", np.linspace(0, 1, r.n_obs)),
            ["--labels-key", "cell_type", "--covariate", "mito"],
            "'mito' holds fractions",
        ),
        (None, ["--labels-key", "cell_type", "--resume"], "nothing to resume"),
        (None, ["--labels-key", "cell_type", "--spatial", "./spatial.h5ad"], "the same slide twice"),
        (None, ["--labels-key", "cell_type", "--expression", "NK"], "no cell type 'NK'"),
        (None, ["--labels-key", "cell_type", "--colocation", 7], "than the 6 cell types"),
        (None, ["--labels-key", "cell_type", "--nuclei-key", "nuclei"], "no column 'nuclei'"),
        (None, ["--labels-key", "cell_type", "--sample-key", "slide"], "no column 'slide'"),
        (None, ["--signatures", "spatial.h5ad"], "takes the place of --reference"),
        (None, ["--columns", "gene,B"], "columns of --signatures"),
        (None, ["--device", "tpu"], "no device 'tpu'"),
        (None, ["--out", "spatial.h5ad/out"], "Cannot write"),
        (None, ["--labels-key", "cell_type", "--out", "."], "Choose another --out"),
    ],
)
def test_bad_input_is_named_before_any_training(recipe, damage, options, text):
    spatial, reference = tissue.generate()
    if damage:
        damage(spatial, reference)
    spatial.write_h5ad("spatial.h5ad")
    reference.write_h5ad("reference.h5ad")
    options = ["--labels-key", "cell_type"] if options is None else options
    assert text in recipe("lymph-node", "--spatial", "spatial.h5ad", "--reference", "reference.h5ad", *options)
    assert not list(Path().rglob("*.png"))


def test_sizes_past_the_limits_or_the_memory_are_refused(recipe, monkeypatch):
    monkeypatch.setattr(data, "MAX_CELL_TYPES", 5)
    assert "is 6, and the limit is 5" in recipe("lymph-node", "--quick")
    with h5py.File("huge.h5ad", "w") as file:
        anndata.io.write_elem(file, "obs", pd.DataFrame())
        file.create_dataset("X", (10**8, 10**5), "float32", chunks=(100, 100))
    assert "needs about 40,000.0 GB" in recipe("lymph-node", "--spatial", "huge.h5ad", "--reference", "huge.h5ad")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Glyph")
def test_awkward_cell_types_stay_apart_through_a_resumed_run(recipe, monkeypatch):
    names = ["T/NK", "T_NK", "=1+1", "$a_b_c$", "two\nlines", "Жук é"]
    spatial, reference = tissue.generate()
    del spatial.obsm[tissue.TRUTH]
    spatial.obs["sample"] = "$s_1_2$"
    reference.obs["cell_type"] = reference.obs["cell_type"].cat.rename_categories(names)
    spatial.write_h5ad("spatial.h5ad")
    reference.write_h5ad("reference.h5ad")
    files = ("--spatial", "spatial.h5ad", "--reference", "reference.h5ad", "--labels-key", "cell_type")
    command = ("lymph-node", "--quick", "--device", "cpu", *files, "--out", "out", "--reference-epochs", 2)
    assert recipe(*command, "--epochs", 4) is None

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(tutorial, "plot_slides", interrupt)
        assert recipe(*command, "--epochs", 2)
    assert "another --reference-epochs" in recipe(*command[:-1], 3, "--resume")
    monkeypatch.delattr(training, "estimate_signatures")
    assert recipe(*command, "--epochs", 4, "--resume") is None

    resumed, whole = (json.loads(Path(folder, "metrics.json").read_text()) for folder in ("out", "out/earlier-runs/1"))
    assert resumed["final_loss"] == whole["final_loss"]
    assert set(resumed["mean_abundance"]) == set(names)
    assert Path("out/earlier-runs/1/mapping_model/model.pt").exists()
    assert {*names[1:], "T_NK (2)"} <= set(anndata.read_h5ad("out/spatial.h5ad").obs)
    assert set(pd.read_csv("out/signatures.csv", index_col=0)) == {*names, "'=1+1"} - {"=1+1"}


def test_two_hd_slides_and_signatures_give_tables_maps_and_the_last_steps(recipe, capsys):
    """The slides share their name and their barcodes, and the second is the mirror image of the first."""
    spatial, reference = tissue.generate()
    spatial.X = spatial.X.multiply(np.arange(spatial.n_obs)[:, None] != 5).tocsr()
    write_visium_hd(spatial, Path("a/node"))
    write_visium_hd(spatial[::-1].copy(), Path("b/node"))
    reference.to_df().groupby(reference.obs["cell_type"], observed=True).mean().T.to_csv("means.csv", sep=";")
    files = ("--spatial", "a/node", "--spatial", "b/node", "--signatures", "means.csv", "--out", "out")
    last_steps = ("--regions", 3, "--colocation", 2, "--expression", "all")
    assert recipe("cell2location", *files, *last_steps, "--epochs", 120, "--device", "cpu") is None
    printed = capsys.readouterr().out
    assert "expects 3.2 cells a location, because its bins are 16 µm" in printed
    assert "Left out: 2 of 648 locations" in printed

    abundance, proportions = (pd.read_csv(f"out/{name}.csv", index_col=0) for name in ("abundance", "proportions"))
    assert list(abundance) == ["slide", "barcode", "x", "y", "summary", *sorted(tissue.CELL_TYPES)]
    assert {*abundance["summary"], *proportions["summary"]} == {"5% quantile"}
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert metrics["settings"]["fast"]
    total = abundance[abundance["slide"] == "node"][tissue.CELL_TYPES].sum(axis=1).mean()
    assert metrics["total_abundance"]["node"]["q05"] == pytest.approx(total, rel=1e-3)
    assert "node: at a location, the prior is 3.2 cells, the fitted means sum to" in printed
    np.testing.assert_allclose(proportions[tissue.CELL_TYPES].sum(axis=1), 1, atol=1e-4)
    truth = spatial.obsm[tissue.TRUTH].drop(index="5").reset_index(drop=True)
    for name, order in (("node", 1), ("node (2)", -1)):
        found = abundance[abundance["slide"] == name][::order].reset_index()[tissue.CELL_TYPES]
        assert found.corrwith(truth).min() > 0.8
    assert {"dominant_type_1_node", "regions_2_node_2_", "colocation_1_node"} <= {p.stem for p in Path("out").iterdir()}
    assert pd.read_csv("out/regions.csv")["region"].value_counts().index.tolist() == [1, 2, 3]
    groups = pd.read_csv("out/colocation.csv", index_col=0).filter(like="Group")
    np.testing.assert_allclose(groups.sum(axis=1), abundance[tissue.CELL_TYPES].sum(axis=1), rtol=0.02)
    parts = [anndata.read_h5ad(path).X for path in Path("out/expression_by_cell_type").iterdir()]
    assert len(parts) == 6
    assert 0.9 < sum(parts).sum() / anndata.read_h5ad("out/spatial.h5ad").X.sum() < 1


@pytest.mark.parametrize("name", ["cell2location", "lymph-node"])
def test_the_command_refuses_to_guess_among_counts_under_either_name(recipe, name):
    _, reference = tissue.generate()
    reference.layers["twice"] = 2 * reference.X
    reference.write_h5ad("cells.h5ad")
    assert "Choose one with --reference-counts" in recipe(name, "--spatial", "cells.h5ad", "--reference", "cells.h5ad")


def test_a_column_of_nuclei_is_each_locations_prior(recipe):
    spatial, reference = tissue.generate()
    spatial.obs["nuclei"], spatial.layers["logs"] = np.arange(spatial.n_obs) % 40, spatial.X.log1p()
    spatial.write_h5ad("spatial.h5ad")
    reference.to_df().groupby(reference.obs["cell_type"], observed=True).mean().T.to_csv("means.csv")
    files = ("--spatial", "spatial.h5ad", "--signatures", "means.csv", "--out", "out", "--device", "cpu")
    assert recipe("cell2location", *files, "--nuclei-key", "nuclei", "--no-fast", "--epochs", 1) is None
    cells = anndata.read_h5ad("out/spatial.h5ad").uns["mod"]["post_sample_means"]["n_s_cells_per_location"].ravel()
    np.testing.assert_allclose(cells, np.maximum(spatial.obs["nuclei"], 0.1), rtol=0.03)

    # The result can be mapped again. It keeps the slide's layer, and gets the new abundances.
    files = ("--spatial", "out/spatial.h5ad", "--signatures", "means.csv", "--out", "again", "--device", "cpu")
    assert recipe("cell2location", *files, "--cells-per-location", 2, "--no-fast", "--epochs", 1) is None
    again = anndata.read_h5ad("again/spatial.h5ad")
    np.testing.assert_allclose(again.obs["T_cell"], pd.read_csv("again/abundance.csv")["T_cell"], rtol=1e-4)
    assert (again.layers["logs"] != spatial.layers["logs"]).nnz == 0


@pytest.mark.parametrize("fast", [False, True])
def test_a_run_resumes_with_the_fit_that_it_began_with(recipe, monkeypatch, fast):
    """Each begins with the fit that is not its command's default, and stops first before the mapping, then after."""
    name, flag = ("lymph-node", "--fast") if fast else ("cell2location", "--no-fast")
    spatial, reference = tissue.generate()
    spatial[:12].write_h5ad("spatial.h5ad")
    reference.to_df().groupby(reference.obs["cell_type"], observed=True).mean().T.to_csv("means.csv")
    command = (
        name,
        "--spatial",
        "spatial.h5ad",
        "--signatures",
        "means.csv",
        "--device",
        "cpu",
        "--checkpoint",
        "saved",
    )

    def stop(*_):
        raise ValueError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(tutorial, "select_genes", stop)
        assert "stopped" in recipe(*command, flag, "--out", "out")
    monkeypatch.setattr(training, "export", stop)
    for options in (("--out", "out", "--resume", "--epochs", 1), ("--out", "other", "--epochs", 2)):
        assert "stopped" in recipe(*command, *options)
        assert results.mapping_checkpoint(Path("saved")).is_fast == fast


def test_h5ad_columns_never_merge(tmp_path):
    adata = anndata.AnnData(obs=pd.DataFrame([[1, 2, 3, 4]], ["spot"], ["T/NK", "T_NK", "_index", "Жук"]))
    results.write_h5ad(Run("lymph-node", quick=True, device="cpu", out=tmp_path, seed=0), "a.h5ad", adata)
    found = anndata.read_h5ad(tmp_path / "a.h5ad").obs.iloc[0].to_dict()
    assert found == {"T_NK (2)": 1, "T_NK": 2, "_index_": 3, "Жук": 4}
