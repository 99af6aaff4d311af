"""The manual is true: its examples and its notebook run, its commands and names exist, and its links lead somewhere."""

import ast
import importlib
import re
import shlex
import shutil
import socket
from importlib.metadata import version
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
import typer
from packaging.version import Version

import mps_ports
from helpers import needs
from mps_ops.runtime import KernelGate, registry
from mps_ports import __main__ as command
from mps_ports._core.patching import PORTS, is_installed
from mps_recipes._cli import app

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
NOTEBOOK = ROOT / "docs" / "lymph_node.ipynb"


def blocks(page, language):
    """Return the text of the page's code blocks in one language."""
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def slide(monkeypatch):
    import pandas as pd
    from anndata import AnnData

    rng = np.random.default_rng(0)
    adata = AnnData(rng.poisson(3, (20, 12)).astype("float32"))
    adata.obs["sample"] = "a"
    adata.obs["cell_type"] = ["B", "T"] * 10
    return {"adata": adata, "signatures": pd.DataFrame(rng.gamma(1, 1, (12, 2)), adata.var_names, ["B", "T"])}


def denoiser(monkeypatch):
    """Also store a stack to denoise."""
    pytest.importorskip("careamics", "0.3")
    import tifffile
    from careamics.config.architectures import LVAEConfig

    from stacks import configuration, image

    tifffile.imwrite("other.tif", image(4, 8, 8), imagej=True, metadata={"axes": "ZYX", "spacing": 0.29})
    return {
        "config": configuration(),
        "stack": image(16, 32, 32),
        "settings": LVAEConfig(architecture="LVAE", input_shape=(64, 64), z_dims=[4, 4]).model_dump(),
    }


def detector(monkeypatch):
    pytest.importorskip("yolox.config")
    import cv2
    from PIL import Image

    from mps_ports.yolox import named_config

    model = named_config("yolox_s").get_model().eval()
    Path("weights").mkdir()
    torch.save({"model": model.state_dict(), "input_size": (64, 64)}, "weights/yolox_s.pth")
    monkeypatch.setattr("yolox.models.yolox.HOME", Path.cwd())
    Image.new("RGB", (80, 60)).save("dog.jpg")
    video = cv2.VideoWriter("street.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 12, (80, 60))
    video.write(np.zeros((60, 80, 3), np.uint8))
    video.release()
    return {"model": model, "images": torch.zeros(1, 3, 64, 64, device="mps")}


# For each page with examples: the ports that they need, and a function that makes the variables that they assume.
GIVEN = {
    "README.md": (["scvi"], None),
    "careamics.md": (["careamics"], denoiser),
    "cell2location.md": (["scvi"], slide),
    "extending.md": ([], None),
    "networks.md": ([], None),
    "pointnet.md": ([], None),
    "programs.md": (list(PORTS), None),
    "pyg.md": (["pyg"], None),
    "scvi.md": (["scvi"], slide),
    "yolox.md": (["yolox"], detector),
}
# Long runs are cut short.
SHORTER = {
    r"max_epochs=[\d_]+": "max_epochs=2",
    r'"num_samples": [\d_]+': '"num_samples": 4',
}


def test_every_page_with_examples_is_listed():
    assert {page for page in PAGES if blocks(page, "python")} == set(GIVEN)


@pytest.mark.parametrize("page", [pytest.param(page, marks=list(map(needs, GIVEN[page][0]))) for page in GIVEN])
def test_the_examples_run(page, mps, request, tmp_path, monkeypatch):
    if mps.type != "mps":
        pytest.skip("the examples name mps")
    if page == "extending.md":
        request.getfixturevalue("simulate")
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: KernelGate.instances.pop("cube", None))
    request.addfinalizer(mps_ports.unpatch)
    prepare = GIVEN[page][1]
    names = prepare(monkeypatch) if prepare else {}
    for block in blocks(page, "python"):
        for long, short in SHORTER.items():
            block = re.sub(long, short, block)
        exec(compile(block, page, "exec"), names)
    if page == "careamics.md":
        with pytest.importorskip("tifffile").TiffFile("predictions/other.tiff") as file:
            # Through careamics 0.3.2 the result is a plain TIFF file.
            is_plain = Version(version("careamics")) <= Version("0.3.2")
            assert (file.shaped_metadata[0] if is_plain else file.imagej_metadata)["spacing"] == 0.29


@pytest.mark.parametrize("page", PAGES)
def test_commands_exist_with_their_options(page):
    recipes = typer.main.get_command(app).commands
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        for script in re.findall(r"\b(?:benchmarks|ci|tests)/[\w/.]+", " ".join(words)):
            assert (ROOT / script).exists(), line
        for program in {"mps-recipes", "mps_recipes"} & set(words):
            name, *rest = words[words.index(program) + 1 :]
            known = {
                option for parameter in recipes[name].params for option in parameter.opts + parameter.secondary_opts
            }
            assert {word for word in rest if word.startswith("--")} <= known, line
        if "mps-ports" in words:
            command.parser().parse_args(words[words.index("mps-ports") + 1 :])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading
    assert page == "README.md" or f"(docs/{page}" in PAGES["README.md"].read_text()


def variables_in(source):
    """Return the environment variables that Python source reads by name, and any of ours or torch's that it names."""
    literals = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    named = {text for text in map(str, literals) if re.fullmatch(r"(MPS_PORTS|MPS_SIM|PYTORCH)_\w*[A-Z\d]", text)}
    return named | set(re.findall(r"""(?:environ\.\w+\(|environ\[|getenv\(|\benv=)\s*["'](\w+)["']""", source))


def test_every_environment_variable_is_listed():
    sources = [
        path for root in ("shared_ops", "adapters", "recipes", "simulator") for path in (ROOT / root).rglob("*.py")
    ]
    used = {name for path in sources for name in variables_in(path.read_text())}
    used |= {autotuner.variable for autotuner in registry.autotuners().values()}
    first_column = re.findall(r"^\|([^|]*)", PAGES["environment.md"].read_text(), re.MULTILINE)
    listed = set(re.findall(r"`(\w+)`", "".join(first_column)))
    # The tests read the first of these, and upstream reads the second.
    assert listed == used | {
        "YOLOX_HOME",
        *(f"MPS_PORTS_TEST_{name}" for name in ("DATA", "PYG_EXAMPLES", "PROGRAMS", "EDITS", "ALL_EPOCHS")),
    }


def test_the_reference_lists_only_exported_names_and_all_of_the_top_packages():
    listed = re.findall(r"^::: (\S+)\.(\w+)$", PAGES["reference.md"].read_text(), re.MULTILINE)
    for module, name in listed:
        port = "pyg" if module.startswith("mps_recipes.pointnet") else module.removeprefix("mps_ports.")
        if port not in PORTS or is_installed(port):
            assert name in importlib.import_module(module).__all__, f"{module}.{name}"
    for module in ("mps_ports", "mps_ops", "mps_sim"):
        assert {(module, name) for name in importlib.import_module(module).__all__} <= set(listed)


def test_the_notebook_stores_no_outputs_and_uses_only_public_names():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    nodes = [node for cell in cells for node in ast.walk(ast.parse(cell.source))]
    imported = {
        f"{node.module}.{name.name}" for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names
    }
    ours = {name for name in imported if name.startswith("mps_")}
    assert ours
    assert ours <= set(re.findall(r"^::: (\S+)$", PAGES["reference.md"].read_text(), re.MULTILINE))


def write_the_notebooks_downloads(folder):
    """Write a generated tissue as the tutorial's three files, and return its true abundances."""
    from mps_recipes.slides import tissue
    from slide_files import write_space_ranger

    slide, reference = tissue.generate()
    write_space_ranger(slide, folder)
    shutil.make_archive(folder / "spatial", "gztar", folder, "spatial")
    shutil.rmtree(folder / "spatial")
    reference.var["GeneID-2"], reference.var_names = reference.var_names, reference.var_names + "_symbol"
    reference.obs = reference.obs.rename(columns={"cell_type": "Subset"}).assign(Sample="a", Method="b")
    reference.write_h5ad(folder / "sc.h5ad")
    return slide.obsm[tissue.TRUTH]


@needs("scvi")
def test_the_notebook_finds_the_cell_types(mps, tmp_path, monkeypatch, request):
    import matplotlib.pyplot as plt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("The notebook used the network."))
    request.addfinalizer(lambda: plt.close("all"))
    names = {}
    for cell in nbformat.read(NOTEBOOK, as_version=4).cells:
        if cell.cell_type == "code":
            exec(compile(cell.source, f"{NOTEBOOK.name}, {cell.id}", "exec"), names)
        if "parameters" in cell.metadata.get("tags", []):
            names.update(REFERENCE_EPOCHS=40, MAPPING_EPOCHS=60, LEARNING_RATE=0.1, POSTERIOR_SAMPLES=20)
            truth = write_the_notebooks_downloads(names["DATA"])
    correlations = names["abundance"].corrwith(truth)
    assert len(correlations) == truth.shape[1]
    assert (correlations > 0.8).all()
    assert "MT-CO1" not in set(names["slide"].var["SYMBOL"])
    assert {path.name for path in names["RESULTS"].iterdir()} == {"reference_model", "mapping_model", "spatial.h5ad"}
