"""Write the manual's tables and its chart from results.csv.

Usage: python benchmarks/report.py [CSV ...]

Files that are named, such as those of a run on another machine, are first merged into results.csv.
A page asks for a table with the line `<!-- generated: NAME -->`, and ends it with the line `<!-- end -->`.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

import chart
from _headlines import headlines
from _results import Row, merge, read
from _tables import Table, factor, figure, given, ratio

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"^<!-- generated: (\S+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
_PEERS = ["mps-pointops", "torch-cluster", "torch-fps"]
_HOST_AND_DEVICE = {
    "Host": figure(measure="host memory"),
    "Device": figure(measure="device memory"),
    "Both at once": figure(measure="memory together"),
}
_PEAKS = {"Stock's memory": figure("stock", "memory"), "Port's memory": figure("port", "memory")}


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
            "Limit": given({"4,035 × 10,237": "5.5 ms", "40,000 × 18,000, 1.5% not zero": "27 ms"}),
            "Read and written": figure(measure="all"),
            "Lookups": figure(measure="lookups"),
        },
        title="Spots × genes",
    ),
    "large-slide": Table(
        "large-slide",
        "bench_large_slide.py",
        {
            "Epochs": figure(measure="epochs"),
            "Training": figure(measure="training"),
            "Export": figure(measure="export"),
            **_HOST_AND_DEVICE,
        },
        title="Spots × genes",
    ),
    "visium-hd": Table(
        "visium-hd",
        "bench_visium_hd.py",
        {
            "Reading": figure(measure="Read the data"),
            "Mapping": figure(measure="Map the cell types"),
            "Sampling": figure(measure="Sample the posterior"),
            "Tables": figure(measure="Write the tables"),
            "Maps": figure(measure="Plot"),
            "Host and device memory": figure(measure="memory together"),
            "Lowest r with the truth": figure(measure="lowest r with the truth"),
        },
        title="Bins × genes",
    ),
    "cell2location-convergence": Table(
        "cell2location-convergence",
        "convergence_cell2location.py --lymph-node run --starmap starmap",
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
            "By the clock": figure(measure="time"),
            "With autograd on one thread": figure(measure="time on one thread"),
            "GPU time": figure(measure="GPU time"),
            "Error of the log-dispersion gradient": figure(measure="error of the log-dispersion gradient"),
        },
        title="Counts",
        by_implementation=True,
    ),
    "scvi": Table(
        "scvi",
        "bench_scvi.py",
        {"Stock": figure("stock"), "Port": figure("port"), "Times faster": ratio()},
        title="`train()`, cells × genes",
    ),
    "scvi-memory": Table(
        "scvi-memory",
        "bench_scvi.py",
        {
            "An epoch": figure(measure="one epoch"),
            **_HOST_AND_DEVICE,
        },
        title="Cells × genes",
    ),
    "networks": Table(
        "networks",
        "bench_networks.py",
        {
            "Stock": figure("stock", "time"),
            "`torch.compile`": figure("torch.compile", "time"),
            "Port": figure("port", "time", spread=True),
            "Times faster than stock": ratio("time"),
        },
    ),
    "networks-bytes": Table(
        "networks",
        "bench_networks.py",
        {
            "Stock moves": figure("stock", "bytes"),
            "The port moves": figure("port", "bytes"),
            "Times faster at 100 GB/s": _gain_with_slow_memory,
            **_PEAKS,
        },
    ),
    "careamics-prediction": Table(
        "careamics-prediction",
        "bench_careamics.py large",
        {"Time": figure(measure="time"), "Memory": figure(measure="memory")},
        title="Volume",
        by_implementation=True,
    ),
    "careamics-ops": Table(
        "careamics-ops",
        "bench_careamics.py ops",
        {"torch": figure("torch"), "Ours": figure("port")},
        title="Forward and backward",
    ),
    "pointnet-search": Table(
        "pointnet-search",
        "bench_pointnet.py",
        {"Port": figure("port", "time"), "Port, GPU time": figure("port", "GPU time")}
        | {peer: figure(peer, "time") for peer in _PEERS},
        laptop=False,
    ),
    "pointnet-cpu": Table("pointnet-cpu", "bench_pointnet.py", {"Share of `fps` and `radius`": figure()}),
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
        {
            "Forward": figure("port", "forward", spread=True),
            "Times faster than torch": ratio("forward"),
            "With the gradient": figure("port", "with the gradient"),
            "Times faster with it": ratio("with the gradient"),
        },
    ),
    "yolox": Table(
        "yolox", "bench_yolox.py", {"Stock": figure("stock"), "Port": figure("port"), "Times faster": ratio()}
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
