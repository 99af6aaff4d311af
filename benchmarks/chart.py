"""Draw docs/speed.svg from the tables of the ports' pages.

Usage: python benchmarks/chart.py
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
# The start of a table's row, and a column's position in it.
Cell = tuple[str, int]

# Each port's page, and for each bar the cell with the ratio, or those with the other side's time and ours.
BARS: dict[str, tuple[str, dict[str, list[Cell]]]] = {
    "cell2location": (
        "cell2location.md",
        {
            "Mapping epoch": [("Mapping, an epoch |", 3)],
            "Regression epoch": [("Regression, an epoch", 3)],
            "Export": [("Export of 1,000 samples", 3)],
        },
    ),
    "CAREamics": (
        "careamics.md",
        {
            "Prediction": [("Stock, the tutorial's tiles", 2), ("Port | the same", 2)],
            "N2V training step": [("N2V |", 1), ("N2V |", 2)],
            "structN2V training step": [("structN2V |", 1), ("structN2V |", 2)],
        },
    ),
    "PointNet++": (
        "pyg.md",
        {
            "fps of a scan, against mps-pointops": [("`fps`, 1,024", 2), ("`fps`, 1,024", 1)],
            "fps of a batch, against mps-pointops": [("`fps`, half", 2), ("`fps`, half", 1)],
            "radius in a batch, against mps-pointops": [("`radius` 0.2", 2), ("`radius` 0.2", 1)],
            "Training step": [("`PointNetConv`, with", 1), ("`PointNetConvMPS`", 1)],
        },
    ),
    "YOLOX": (
        "yolox.md",
        {
            "Loss": [("Loss and its backward", 4)],
            "Postprocess of 16 images": [("Postprocess, confidence 0.25 | 16", 4)],
            "Training step": [("Training step |", 4)],
            "Whole inference of 16 images": [("Network and postprocess | 16", 4)],
            "Whole inference of one image": [("Network and postprocess | 1 |", 4)],
        },
    ),
}


def figure_in(page: str, row: str, column: int) -> float:
    (line,) = (line for line in (DOCS / page).read_text().splitlines() if line.startswith(f"| {row}"))
    return float(re.findall(r"\d[\d,.]*", line.split("|")[column + 1])[0].replace(",", ""))


def _gain(theirs: float, ours: float = 1) -> float:
    return theirs / ours


def gains() -> dict[str, dict[str, float]]:
    return {
        port: {label: _gain(*(figure_in(page, *cell) for cell in cells)) for label, cells in bars.items()}
        for port, (page, bars) in BARS.items()
    }


def written(gain: float) -> str:
    return f"{gain:.0f}×" if gain >= 10 else f"{gain:.1f}×"


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.family": "sans-serif"})
    found = gains()
    labels = [label for bars in found.values() for label in bars]
    _, axis = plt.subplots(figsize=(8.5, 1.1 + 0.3 * len(labels)), layout="constrained")
    position = 0
    for port, bars in found.items():
        drawn = axis.barh(
            range(position, position + len(bars)), [gain - 1 for gain in bars.values()], left=1, label=port
        )
        axis.bar_label(drawn, [written(gain) for gain in bars.values()], padding=3)
        position += len(bars)
    axis.set_xscale("log")
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 200, 500) if tick < 1.5 * axis.dataLim.x1]
    axis.set_xticks(ticks, list(map(str, ticks)))
    axis.set_yticks(range(len(labels)), labels)
    axis.set(xlim=(1, 1.5 * axis.dataLim.x1), ylim=(len(labels) - 0.4, -0.6), title="On NVIDIA GPUs, not on a Mac")
    axis.set_xlabel("Times faster by the clock, than stock unless a peer is named")
    axis.minorticks_off()
    axis.spines[["top", "right"]].set_visible(False)
    axis.legend(loc="center right", frameon=False)
    plt.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
