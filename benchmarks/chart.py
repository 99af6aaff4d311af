"""Draw docs/speed.svg from results.csv.

Usage: python benchmarks/chart.py
"""

from pathlib import Path
from typing import NamedTuple

from _results import Row, read
from _tables import cases, factor, find, overlap

CHART = Path(__file__).parents[1] / "docs" / "speed.svg"

# For each port, the label of each bar with its benchmark and case.
BARS = {
    "cell2location": {
        "Mapping epoch": ("cell2location", "Mapping, an epoch"),
        "Regression epoch": ("cell2location", "Regression, an epoch"),
        "Export": ("cell2location", "Export of 1,000 samples"),
    },
    "scVI": {
        "scVI training": ("scvi", "scVI"),
    },
    "CAREamics": {
        "Prediction, with larger tiles and more memory": ("networks", "Flywing prediction, in 4 GB"),
        "N2V training step": ("networks", "An N2V step"),
    },
    "PyG": {
        "PointNet++ training step": ("networks", "A PointNet++ step"),
        "DGCNN training step": ("dgcnn", "Classification, 32 × 1,024 points, k = 20"),
    },
    "YOLOX": {
        "YOLOX-Nano, one image": ("networks", "YOLOX-Nano, one image"),
        "YOLOX-Nano, 8 images": ("networks", "YOLOX-Nano, 8 images"),
        "YOLOX-s, 8 images": ("networks", "YOLOX-s, 8 images"),
        "YOLOX-Nano, training step": ("networks", "YOLOX-Nano, a training step of 8"),
    },
}


class Bar(NamedTuple):
    label: str
    gain: float
    text: str


def bars(rows: list[Row]) -> dict[str, list[Bar]]:
    """Return each port's bars, under its name and the hardware that measured them."""
    groups: dict[str, list[Bar]] = {}
    for name, port_bars in BARS.items():
        for label, (benchmark, case) in port_bars.items():
            found = cases(rows, benchmark).get(case, [])
            stock, port = find(found, "stock", "time"), find(found, "port", "time")
            if stock is None or port is None:
                raise LookupError(f"results.csv lacks stock's or the port's time for {benchmark}: {case}.")
            gain = float(stock.value) / float(port.value)
            text = f"{factor(gain)}×" + (", within the noise" if overlap(stock, port) else "")
            groups.setdefault(f"{name} ({port.hardware})", []).append(Bar(label, gain, text))
    return groups


def main() -> None:
    # The tables need no Matplotlib, and the base install has none.
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.family": "sans-serif"})
    groups = bars(read())
    labels = [bar.label for group in groups.values() for bar in group]
    figure, axis = plt.subplots(figsize=(8.5, 1.7 + 0.3 * len(labels)), layout="constrained")
    position = 0
    for name, group in groups.items():
        drawn = axis.barh(range(position, position + len(group)), [bar.gain - 1 for bar in group], left=1, label=name)
        axis.bar_label(drawn, [bar.text for bar in group], padding=3)
        position += len(group)
    left, right = min(1, 0.7 * min(bar.gain for group in groups.values() for bar in group)), 1.5 * axis.dataLim.x1
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 200, 500) if tick < right]
    axis.set_xscale("log")
    axis.set_xticks(ticks, list(map(str, ticks)))
    axis.set_yticks(range(len(labels)), labels)
    axis.set(xlim=(left, right), ylim=(len(labels) - 0.4, -0.6), xlabel="Times faster than stock, by the clock")
    axis.set_title("On NVIDIA GPUs, not on a Mac")
    axis.minorticks_off()
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
