"""Write the README's table of headline figures from results.csv."""

from _results import Row
from _tables import cases, factor, figure, find, markdown, ratio


def _both(rows: list[Row], measure: str) -> str:
    return f"{figure('port', measure)(rows)} against stock's {figure('stock', measure)(rows)}"


def _gains_over(peer: str, searches: dict[str, list[Row]]) -> list[float]:
    pairs = [(find(rows, peer, "time"), find(rows, "port", "time")) for rows in searches.values()]
    return [float(theirs.value) / float(ours.value) for theirs, ours in pairs if theirs and ours]


def headlines(rows: list[Row]) -> str:
    """Return a table with one line for each claim, and the hardware of each."""
    mapping, networks = cases(rows, "cell2location"), cases(rows, "networks")
    epoch, memory = mapping["Mapping, an epoch"], mapping["Mapping and its export, peak device memory"]
    slide = cases(rows, "visium-hd")["500,000 × 18,000"]
    searches = cases(rows, "pointnet-search", laptop=False)

    def faster(port: str, work: str, found: list[Row]) -> tuple[str, list[Row], str]:
        return port, found, f"{work} is {ratio('time')(found)} times faster than stock"

    together = figure(measure="memory together")(slide)
    claims = [
        faster("cell2location", "An epoch of mapping", epoch),
        ("", memory, f"Mapping with its export needs {_both(memory, 'memory')}"),
        ("", slide, f"A generated Visium HD folder of 500,000 bins becomes tables and maps in {together} of memory"),
        faster("scVI", "Training", cases(rows, "scvi")["10 epochs of 18,641 × 1,200"]),
        faster("CAREamics", "Prediction, with larger tiles and more memory,", networks["Flywing prediction, in 4 GB"]),
        faster("", "A Noise2Void step", networks["An N2V step"]),
        faster("PyG", "A training step of PointNet++", networks["A PointNet++ step"]),
    ]
    if gains := _gains_over("mps-pointops", searches):
        text = f"Sampling and search are {factor(min(gains))} to {factor(max(gains))} times faster than mps-pointops"
        claims.append(("", next(iter(searches.values())), text))
    claims += [
        faster("YOLOX", "Detection in one image with YOLOX-Nano", networks["YOLOX-Nano, one image"]),
        faster("", "A training step of YOLOX-Nano", networks["YOLOX-Nano, a training step of 8"]),
    ]
    return markdown([("Port", "Measured", "On"), *((port, text, found[0].hardware) for port, found, text in claims)])
