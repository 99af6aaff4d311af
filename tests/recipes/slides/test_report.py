"""The maps and the last steps, given abundances that are known."""

import itertools

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from mps_recipes._shared.run import Run
from mps_recipes.slides import data, locations, plots
from mps_recipes.slides.report import Report


def test_long_names_of_cell_types_are_drawn_whole_and_apart():
    names = [
        "effector memory CD8-positive, alpha-beta T cell",
        "effector memory CD8-positive, alpha-beta T cell, terminally differentiated",
        "CD16-negative, CD56-bright natural killer cell, human",
        " ".join(["macrophage"] * 20),
    ]
    tall_slide = np.stack(np.divmod(np.arange(40), 10), 1)
    plots.SlideMap("node", tall_slide, {}).panels(pd.DataFrame(1.0, range(40), names), ["Cells (mean)"] * 4, "A note")
    figure = plt.gcf()
    figure.draw_without_rendering()
    titles = [axis.title for axis in figure.axes]
    units = [axis.child_axes[0].yaxis.label for axis in figure.axes]
    boxes = [text.get_window_extent() for text in (*titles, *units, *figure.texts)]
    assert [unit.get_text() for unit in units] == ["Cells (mean)"] * 4
    assert max(box.x1 for box in boxes) < figure.bbox.x1
    plt.close(figure)
    assert ["".join(title.get_text().split()) for title in titles] == [name.replace(" ", "") for name in names]
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


@pytest.mark.parametrize(
    ("microns_per_unit", "label", "units"), [(0.5, "100 µm", 200), (10, "2 mm", 200), (None, None, 0)]
)
def test_a_map_has_a_scale_bar_if_its_scale_is_known(microns_per_unit, label, units):
    xy = 100 * np.stack(np.divmod(np.arange(100), 10), 1)
    plots.SlideMap("node", xy, {}, microns_per_unit).panels(pd.DataFrame({"B": np.ones(100)}), ["Cells"])
    bars = plt.gcf().axes[0].artists
    plt.close()
    found = [(bar.txt_label.get_text(), bar.size_bar.get_children()[0].get_width()) for bar in bars]
    assert found == [(label, units)] * bool(label)


def test_regions_are_shared_by_slides_whose_locations_differ_in_size(tmp_path):
    cells, is_follicle = np.repeat([30, 0.81], 10), np.arange(20) % 10 < 3
    abundance = pd.DataFrame(
        {"B": cells * is_follicle, "T": cells * ~is_follicle}, list(map(str, range(20))), dtype="float32"
    )
    obs = {"sample": np.repeat(["spots", "bins"], 10), data.EXPECTED_CELLS: cells, locations.BARCODE: abundance.index}
    spatial = anndata.AnnData(obs=pd.DataFrame(obs, abundance.index), obsm={"spatial": np.full((20, 2), np.nan)})
    slides = dict.fromkeys(["spots", "bins"], locations.Slide({}, None, False))
    run = Run("cell2location", quick=True, device="cpu", out=tmp_path, seed=0)
    Report(run, spatial, "sample", slides, "means").regions(abundance, 2)
    assert pd.read_csv(tmp_path / "regions.csv")["region"].tolist() == (1 + is_follicle).tolist()
    for name in ("regions", "region_cell_types"):
        assert set(pd.read_csv(tmp_path / f"{name}.csv")["summary"]) == {"mean"}
