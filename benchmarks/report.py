"""Write the manual's tables and its chart from results.csv.

Usage: python benchmarks/report.py [CSV ...]

Files that are named, such as those of a run on another machine, are first merged into results.csv.
To add a table, record its figures with `Run.record`, and describe its columns in `BLOCKS`. A page asks for it with the
line `<!-- generated: NAME -->`, and ends it with the line `<!-- end -->`.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

import chart
from _headlines import headlines
from _job_figures import job_figures
from _results import Row, merge, read
from _tables import Column, Table, factor, figure, find, ratio

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"^<!-- generated: (\S+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
_PEERS = ["mps-pointops", "torch-cluster", "torch-fps"]
_TRAINING = {
    "Stock": figure("stock", "time"),
    "Port": figure("port", "time"),
    "Times faster": ratio("time"),
    "The port's usual epoch": figure("port", "later epochs"),
    "Its start": figure("port", "start"),
}
_HOST_AND_DEVICE = {
    "Host": figure(measure="host memory"),
    "Device": figure(measure="device memory"),
    "Both at once": figure(measure="memory together"),
}
_PEAKS = {"Stock's memory": figure("stock", "memory"), "Port's memory": figure("port", "memory")}


_TRIALS = "A right run", "Shuffled genes", "A missing type", "A look-alike", "40 counts", "300 slow epochs"


def _judgement(trial: str) -> Column:
    """Return a column that says whether the checks judged this kind of run rightly."""

    def cell(rows: list[Row]) -> str:
        row = find(rows, trial, "judged rightly")
        words = ("fails", "passes") if trial == _TRIALS[0] else ("missed", "caught")
        return words[int(row.value)] if row else ""

    return cell


def _gain_with_slow_memory(rows: list[Row]) -> str:
    """Give each side its time by the clock, or the time that a laptop needs to move its bytes if that is longer."""
    times = [row for row in rows if row.measure in ("time", "bytes on a laptop")]
    stock, port = ([float(row.value) for row in times if row.implementation == side] for side in ("stock", "port"))
    return factor(max(stock) / max(port)) if stock else ""


BLOCKS: dict[str, Callable[[list[Row]], str]] = {
    "headlines": headlines,
    "cell2location": Table(
        "cell2location", "bench_cell2location.py", {"Stock": figure("stock"), "Port": figure("port"), "Ratio": ratio()}
    ),
    "cell2location-epochs": Table(
        "cell2location-epochs",
        "bench_cell2location.py mapping sparse types",
        {
            "An epoch": figure(measure="time"),
            "Read and written": figure(measure="all"),
        },
        title="Spots × genes",
    ),
    "cell2location-command": Table(
        "cell2location-command",
        "bench_cell2location_command.py",
        {
            "Whole command": figure("port", "whole"),
            "Mapping": figure("port", "Map the cell types"),
            "Epochs": figure("port", "epochs"),
            "Memory": figure("port", "memory together"),
            "r with the truth": figure("port", "r with the truth"),
            "FlashDeconv": figure("FlashDeconv", "Map the cell types"),
            "Its r": figure("FlashDeconv", "r with the truth"),
        },
    ),
    "cell2location-verdict": Table(
        "cell2location-verdict",
        "verdict_cell2location.py --seed 3 --mixtures mixtures --starmap starmap --mixology mixology",
        {trial: _judgement(trial) for trial in _TRIALS},
        title="Slide",
    ),
    "cell2location-convergence": Table(
        "cell2location-convergence",
        "convergence_cell2location.py --short --lymph-node run --starmap starmap",
        {
            "Epochs": figure("fast", "epochs"),
            "Mean r with the default": figure("fast", "r with the default", spread=True),
            "Loss, in % above the default's": figure("fast", "% above the default's loss"),
            "Total, over the default's": figure("fast", "total over the default's"),
            "Spread, over the default's": figure("fast", "spread over the default's"),
        },
        title="Slide",
    ),
    "cell2location-agreement": Table(
        "cell2location-agreement",
        "agreement_cell2location.py run",
        {
            "Lowest Pearson r": figure(measure="lowest r"),
            "Mean r": figure(measure="mean r"),
            "Absolute difference": figure(measure="absolute difference"),
        },
        title="Mean abundance, per cell type",
    ),
    "negative-binomial": Table(
        "negative-binomial",
        "bench_negative_binomial.py",
        {
            "Time": figure(measure="time"),
            "Error of the log-dispersion gradient": figure(measure="error of the log-dispersion gradient"),
        },
        title="Counts",
        by_implementation=True,
    ),
    "scvi": Table("scvi", "bench_scvi.py speed", _TRAINING, title="An epoch of 18,641 cells × 1,200 genes"),
    "scvi-models": Table("scvi-models", "bench_scvi.py models", _TRAINING, title="An epoch of 6,000 cells × 700 genes"),
    "scvi-inference": Table(
        "scvi-inference",
        "bench_scvi_inference.py",
        {"Stock": figure("stock"), "Port": figure("port"), "Times faster": ratio()},
        title="Work, cells × genes",
    ),
    "scvi-memory": Table(
        "scvi-memory",
        "bench_scvi.py memory",
        {
            "An epoch": figure(measure="one epoch"),
            **_HOST_AND_DEVICE,
        },
        title="Cells × genes",
    ),
    "jobs": job_figures,
    "networks": Table(
        "networks",
        "bench_networks.py --no-compile",
        {
            "Stock": figure("stock", "time"),
            "Port": figure("port", "time"),
            "Times faster": ratio("time"),
            "Under `patch`": figure("patch", "time"),
            "At 100 GB/s": _gain_with_slow_memory,
            **_PEAKS,
        },
    ),
    "pointnet-search": Table(
        "pointnet-search",
        "bench_pointnet.py SHAPES.npz SCAN.npz",
        {"Port": figure("port", "time")} | {peer: figure(peer, "time") for peer in _PEERS},
        laptop=False,
    ),
    "search": Table(
        "search",
        "bench_search.py",
        {"Time": figure("port", "time"), "Memory": figure("port", "memory")},
        only=[
            f"`{name}`, {size} points, {kind}"
            for name, size, kind in [
                *(
                    (name, size, "uniform")
                    for name in ("knn_graph", "radius_graph")
                    for size in ("100,000", "1,000,000")
                ),
                *(("knn_graph", "1,000,000", kind) for kind in ("clustered", "duplicated", "on a line", "in batches")),
                ("fps", "5% of 1,000,000", "uniform"),
            ]
        ],
    ),
    "search-cpu": Table(
        "search-cpu",
        "bench_search.py",
        {"SciPy": figure("SciPy", "time"), "Port": figure("port", "time")},
        only=[
            *(f"`knn_graph`, {size} points, uniform" for size in ("10,000", "100,000", "1,000,000")),
            "`knn_graph`, 10,000 points, clustered",
            "`radius_graph`, 100,000 points, uniform",
        ],
    ),
    "pointnet-programs": Table(
        "pointnet-programs",
        "bench_pointnet_programs.py CHECKOUT --shapes SHAPES.npz",
        {"Stock": figure("stock", "time"), "Port": figure("port", "time"), "Times faster": ratio("time")},
    ),
    "dgcnn": Table(
        "dgcnn",
        "bench_dgcnn.py",
        {
            "Stock": figure("stock", "time"),
            "Port": figure("port", "time"),
            "Times faster": ratio("time"),
            **_PEAKS,
        },
        title="A training step",
    ),
    "reductions": Table(
        "reductions",
        "bench_reductions.py",
        {"Times faster than torch": ratio("forward"), "With the gradient": ratio("with the gradient")},
    ),
    "yolox": Table(
        "yolox",
        "bench_yolox.py WEIGHTS COCO_FOLDER",
        {"Stock": figure("stock"), "Port": figure("port"), "Times faster": ratio()},
        only=[
            "Loss and its backward pass",
            "Postprocess of 16 images, confidence 0.25",
        ],
    ),
}


def with_current_tables(text: str, rows: list[Row]) -> str:
    """Return a page's text with each generated block written anew."""
    return _BLOCK.sub(lambda block: f"<!-- generated: {block[1]} -->\n\n{BLOCKS[block[1]](rows)}\n\n<!-- end -->", text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, metavar="CSV", help="rows to merge into results.csv")
    for path in parser.parse_args().files:
        if not path.is_file():
            parser.error(f"there is no file {path}")
        merge(read(path))
    rows = read()
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text(encoding="utf-8"), rows), encoding="utf-8")
    chart.main()


if __name__ == "__main__":
    main()
