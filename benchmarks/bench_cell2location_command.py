"""cell2location's one command in a new process, from files to report: each step's time, the memory and the quality.

Usage: python benchmarks/bench_cell2location_command.py [--laptop] [--bins N ...] [--no-tutorial]

A generated Visium HD folder is mapped with known signatures. It has 18,000 genes and 34 cell types, each of which lives
in smooth patches of its own. Its counts are Poisson, and about 1.5% of them are above zero. If FlashDeconv is
installed, it then maps the same counts, once its code is compiled. It gives proportions, so those are compared.

The first case is the import alone, with numba's cache empty as on a new machine. The last case has the tutorial's
sizes, and estimates its signatures from a reference.
"""

import argparse
import functools
import importlib.util
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import torch
from scipy import ndimage, sparse

import _tissue
from _memory import watch_memory
from _run import Run, argument_parser, use_laptop_slice
from _timing import verdict
from mps_recipes.__main__ import main as mps_recipes

# The most seconds on the laptop-sized slice: of the mapping alone, and of the whole command.
MAPPING_LIMITS, COMMAND_LIMITS, TUTORIAL_LIMIT = {100_000: 10}, {500_000: 90}, 25
IMPORT_LIMIT, LIMIT_BYTES = 20, 7e9
LOWEST_CORRELATION = 0.8
BENCHMARK, MAPPING = "cell2location-command", "Map the cell types"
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
    with ThreadPoolExecutor() as pool:
        blocks = pool.map(_counts, pieces, itertools.repeat(shares), random.spawn(len(pieces)))
        counts = sparse.vstack(list(blocks), format="csr")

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


def write_tutorial(folder: Path, is_tiny: bool) -> None:
    """Write ``slide.h5ad`` and ``reference.h5ad``."""
    spots, cells, genes = (40, 300, 60) if is_tiny else (4035, 73_260, 10_237)
    slide, _ = _tissue.slide(spots, genes, 20_000)
    slide.obsm["spatial"] = np.column_stack(np.divmod(np.arange(spots), 64))
    for name, adata in (("slide", slide), ("reference", _tissue.reference(cells, genes))):
        adata.var_names = [f"ENSG{number:011}" for number in range(genes)]
        adata.write_h5ad(folder / f"{name}.h5ad")


def in_new_process(run: Run, function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function so that its imports count, and nobody else's memory does. A tiny run stays in this process."""
    if run.tiny:
        return function(*arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def command(arguments: list[object], device: torch.device, laptop: bool) -> dict[str, int]:
    """Run the recipe, and return the peaks of its memory."""
    if laptop:
        use_laptop_slice()
    words = ["mps-recipes", "cell2location", *map(str, arguments), "--device", str(device)]
    with watch_memory(device) as peaks, mock.patch("sys.argv", words):
        try:
            mps_recipes()
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(f"The recipe failed: {stop.code}") from None
    return peaks


def time_command(run: Run, case: str, arguments: list[object], out: Path) -> dict[str, float]:
    """Record the seconds of the command and of its steps, and its memory in GB. Return them all by name."""
    start = time.perf_counter()
    arguments = [*arguments, "--out", out, *["--epochs", 2] * run.tiny]
    peaks = in_new_process(run, command, arguments, run.device, run.laptop)
    whole, metrics = time.perf_counter() - start, json.loads((out / "metrics.json").read_text())
    record = functools.partial(run.record, BENCHMARK, case, "port")
    record("epochs", metrics["epochs_trained"])
    figures = {name: record(name, value, "s") for name, value in (metrics["seconds"] | {"whole": whole}).items()}
    return figures | {name: record(name, peak / 1e9, "GB") for name, peak in peaks.items()}


def flashdeconv(folder: Path) -> tuple[float, np.ndarray]:
    """Return the peer's seconds and its proportions, of shape (bins, types)."""
    from flashdeconv import FlashDeconv

    (path,) = folder.glob("slide/*/*/*.h5")
    with h5py.File(path) as file:
        parts = tuple(file["matrix"][name][:] for name in ("data", "indices", "indptr"))
        counts = sparse.csr_matrix(parts, shape=file["matrix/shape"][:][::-1])
    signatures = pd.read_csv(folder / "signatures.csv", index_col=0).to_numpy().T
    xy = pd.read_parquet(path.parent / "spatial/tissue_positions.parquet")[["array_col", "array_row"]].to_numpy(float)
    FlashDeconv().fit_transform(counts[:200], signatures, xy[:200])
    start = time.perf_counter()
    proportions = FlashDeconv().fit_transform(counts, signatures, xy)
    return time.perf_counter() - start, proportions


def first_import(run: Run, folder: Path) -> list[bool]:
    """Import the mapping's class in a new process, and return whether the target is met."""
    program = [sys.executable, "-c", "from mps_ports.scvi import Cell2locationMPS"]
    start = time.perf_counter()
    subprocess.run(program, check=True, env=os.environ | {"NUMBA_CACHE_DIR": str(folder)})
    seconds = run.record(BENCHMARK, "The first import alone", "port", "whole", time.perf_counter() - start, "s")
    return [verdict(f"{IMPORT_LIMIT} s over the first import's time", IMPORT_LIMIT / seconds, 1)]


def visium_hd(run: Run, folder: Path, bins: int) -> list[bool]:
    """Map a generated folder, and return whether each target is met."""
    genes = 60 if run.tiny else 18_000
    case = f"Visium HD, {bins:,} × {genes:,}"
    in_new_process(run, write_slide, folder, bins, genes)
    files = ["--spatial", folder / "slide", "--signatures", folder / "signatures.csv"]
    figures, truth = time_command(run, case, files, folder / "out"), pd.read_parquet(folder / "truth.parquet")

    def correlation(side: str, proportions: pd.DataFrame) -> float:
        return run.record(BENCHMARK, case, side, "r with the truth", proportions.corrwith(truth).mean(skipna=False))

    ours = correlation("port", pd.read_csv(folder / "out" / "proportions.csv", index_col="barcode")[truth.columns])
    if importlib.util.find_spec("flashdeconv") and not run.tiny:
        seconds, proportions = in_new_process(run, flashdeconv, folder)
        run.record(BENCHMARK, case, "FlashDeconv", MAPPING, seconds, "s")
        correlation("FlashDeconv", pd.DataFrame(proportions, truth.index, truth.columns))
    met = [
        verdict("The mean r with the truth", ours, LOWEST_CORRELATION),
        verdict("7 GB over the peak of device and host together", LIMIT_BYTES / 1e9 / figures["memory together"], 1),
    ]
    for name, limits in ((MAPPING, MAPPING_LIMITS), ("whole", COMMAND_LIMITS)):
        if bins in limits:
            met.append(verdict(f"{limits[bins]} s over the time of {name!r}", limits[bins] / figures[name], 1))
    return met


def tutorial(run: Run, folder: Path) -> list[bool]:
    """Run the command at the tutorial's sizes, and return whether its target is met."""
    in_new_process(run, write_tutorial, folder, run.tiny)
    files = ["--spatial", folder / "slide.h5ad", "--reference", folder / "reference.h5ad", "--cells-per-location", 30]
    options = ["--labels-key", "label", "--batch-key", "batch", "--covariate", "method"]
    options += ["--reference-epochs", "2"] * run.tiny
    figures = time_command(run, "The tutorial's sizes", [*files, *options], folder / "out")
    return [verdict(f"{TUTORIAL_LIMIT} s over the whole command's time", TUTORIAL_LIMIT / figures["whole"], 1)]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--bins", type=int, nargs="*", default=[100_000, 500_000])
    parser.add_argument("--tutorial", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    run, met = Run(options), []
    cases: list[Callable[[Run, Path], list[bool]]] = [] if run.tiny else [first_import]
    cases += [functools.partial(visium_hd, bins=bins) for bins in ([40] if run.tiny else options.bins)]
    cases += [tutorial] * options.tutorial
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            met += case(run, Path(folder))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
