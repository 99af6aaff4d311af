"""A generated Visium HD folder through the one command: the time of each step, the memory, and the maps' quality.

Usage: python benchmarks/bench_visium_hd.py [--laptop] [--bins N] [--epochs N]

It runs `mps-recipes cell2location --fast` with known signatures. The slide has 18,000 genes and 34 cell types, each of
which lives in smooth patches of its own. Its counts are Poisson, and about 1.5% of them are above zero.
"""

import functools
import json
import multiprocessing
import sys
import tempfile
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pandas as pd
from scipy import ndimage, sparse

import _tissue
from _memory import watch_memory
from _run import Run, argument_parser
from _timing import verdict
from mps_recipes.__main__ import main as mps_recipes

LIMIT_BYTES = 12e9
LOWEST_CORRELATION = 0.8
_BINS_AT_A_TIME = 20_000


def _abundances(bins: int, side: int, random: np.random.Generator) -> np.ndarray:
    """Return about three cells a bin, of shape (bins, types). The bins fill a square row by row."""
    fields = ndimage.gaussian_filter(random.normal(size=(side, side, _tissue.TYPES)), (side / 50, side / 50, 0))
    weights = np.exp(2.5 * fields / fields.std()).reshape(-1, _tissue.TYPES)[:bins]
    return 3.2 * weights / weights.sum(1, keepdims=True)


def _counts(abundance: np.ndarray, shares: np.ndarray, random: np.random.Generator) -> sparse.csr_matrix:
    """Draw each molecule's gene from its cell type's ``shares``, so that no zero costs any work."""
    molecules = random.poisson(abundance * _tissue.HD_COUNTS_PER_SPOT / 3.2)
    rows = np.concatenate([np.repeat(np.arange(len(abundance)), of_type) for of_type in molecules.T])
    genes = np.concatenate([random.choice(len(p), n, p=p) for p, n in zip(shares, molecules.sum(0), strict=True)])
    return sparse.csr_matrix((np.ones(len(rows), np.int32), (rows, genes)), (len(abundance), shares.shape[1]))


def write_slide(folder: Path, bins: int, genes: int) -> None:
    """Write Space Ranger's files under ``slide``, and beside it ``signatures.csv`` and ``truth.parquet``."""
    random, side = np.random.default_rng(0), int(np.ceil(np.sqrt(bins)))
    shares = random.gamma(1, 1, (_tissue.TYPES, genes)) * random.lognormal(0, 1.5, genes)
    shares /= shares.sum(1, keepdims=True)
    abundance = _abundances(bins, side, random)
    pieces = np.array_split(abundance, bins // _BINS_AT_A_TIME + 1)
    counts = sparse.vstack([_counts(piece, shares, random) for piece in pieces], format="csr")

    row, column = np.divmod(np.arange(bins), side)
    barcodes = [f"s_016um_{y:05}_{x:05}-1" for y, x in zip(row, column, strict=True)]
    ids, types = [f"ENSG{number:011}" for number in range(genes)], [f"type {number}" for number in range(_tissue.TYPES)]
    (spatial := folder / "slide" / "binned_outputs" / "square_016um" / "spatial").mkdir(parents=True)
    with h5py.File(spatial.parent / "filtered_feature_bc_matrix.h5", "w") as file:
        arrays = {"data": counts.data, "indices": counts.indices, "indptr": counts.indptr, "shape": (genes, bins)}
        texts = {"barcodes": barcodes, "features/id": ids, "features/name": ids}
        for name, array in (arrays | {name: np.array(text, "S") for name, text in texts.items()}).items():
            file[f"matrix/{name}"] = array
    positions = {"barcode": barcodes, "in_tissue": 1, "array_row": row, "array_col": column}
    positions |= {"pxl_row_in_fullres": 58.0 * row, "pxl_col_in_fullres": 58.0 * column}
    pd.DataFrame(positions).to_parquet(spatial / "tissue_positions.parquet")
    (spatial / "scalefactors_json.json").write_text(json.dumps({"bin_size_um": 16}))
    pd.DataFrame(2500 * shares.T, ids, types).to_csv(folder / "signatures.csv")
    pd.DataFrame(abundance, barcodes, types).to_parquet(folder / "truth.parquet")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--bins", type=int, default=500_000)
    parser.add_argument("--epochs", type=int, default=3000, help="at most; the fast fit stops by itself")
    options = parser.parse_args()
    run, genes = Run(options), 18_000
    if run.tiny:
        options.bins, options.epochs, genes = 40, 2, 60
    record = functools.partial(run.record, "visium-hd", f"{options.bins:,} × {genes:,}", "port")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, so that none of its memory counts.
        writer = multiprocessing.Process(target=write_slide, args=(folder, options.bins, genes))
        writer.start()
        writer.join()
        files = ["--spatial", folder / "slide", "--signatures", folder / "signatures.csv", "--out", folder / "out"]
        arguments = ["cell2location", *files, "--fast", "--epochs", options.epochs, "--device", run.device]
        with watch_memory(run.device) as peaks, mock.patch("sys.argv", ["mps-recipes", *map(str, arguments)]):
            try:
                mps_recipes()
            except SystemExit as stop:
                if stop.code:
                    raise
        metrics = json.loads((folder / "out" / "metrics.json").read_text())
        truth = pd.read_parquet(folder / "truth.parquet")
        found = pd.read_csv(folder / "out" / "abundance.csv", index_col="barcode")[truth.columns]
    for step, seconds in metrics["seconds"].items():
        record(step, seconds, "s")
    for name, peak in peaks.items():
        record(name, peak / 1e9, "GB")
    record("epochs", metrics["epochs_trained"])
    record("lowest r with the truth", lowest := found.corrwith(truth).min(skipna=False))
    fits = verdict("12 GB over the peak of device and host together", LIMIT_BYTES / peaks["memory together"], 1)
    sys.exit(not (verdict("The lowest r of a cell type with the truth", lowest, LOWEST_CORRELATION) and fits))


if __name__ == "__main__":
    main()
