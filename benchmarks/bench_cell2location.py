"""The ports of cell2location against stock, through train() and export_posterior().

Usage: python benchmarks/bench_cell2location.py [PART ...] [--laptop] [--epochs N] [--samples N]

mapping, export and regression have the tutorial's sizes. sparse has slides like Visium HD, and types has more cell
types. The port runs on whichever GPU is there, and stock on an NVIDIA GPU or else the CPU. cpu runs on the CPU alone.
"""

import contextlib
import gc
import io
import logging
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import pyro
import torch
from anndata import AnnData

import _tissue
from _run import Run, argument_parser
from _timing import verdict
from _traffic import step_bytes
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS, check_counts, describe
from mps_ports.support import default_device

# isort: split
from cell2location.models import Cell2location, RegressionModel

BENCHMARK, EPOCHS = "cell2location", "cell2location-epochs"
PARTS = ["mapping", "export", "regression", "sparse", "types", "cpu"]
SPOTS, CELLS, GENES, COUNTS_PER_SPOT = 4035, 73_260, 10_237, 20_000
HD_SPOTS, HD_GENES = 40_000, 18_000
TUTORIAL, HD = "4,035 × 10,237", "40,000 × 18,000, 1.5% not zero"
# The most milliseconds that an epoch may take on the laptop-sized slice.
LIMITS = {TUTORIAL: 5.5, HD: 27}
PORT, CPU = default_device(), torch.device("cpu")
STOCK = torch.device("cuda") if PORT.type == "cuda" else CPU

Slide = tuple[AnnData, pd.DataFrame]


class Result(NamedTuple):
    seconds: float
    peak_bytes: int


def measure(device: torch.device, work: Callable[..., object], *arguments: object, **options: object) -> Result:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    # The progress bars are drawn, but not shown.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        work(*arguments, **options)
    getattr(torch, device.type).synchronize()
    return Result(time.perf_counter() - start, torch.cuda.max_memory_allocated() if device.type == "cuda" else 0)


def per_epoch(run: Run, model: Any, device: torch.device, epochs: int) -> Result:
    """Time ``epochs`` epochs of train(), less the time of a call with one epoch, which is mostly the start."""
    epochs = 2 if run.tiny else epochs
    start = min(measure(device, model.train, 1, accelerator=device.type).seconds for _ in range(2))
    seconds, peak = measure(device, model.train, epochs + 1, accelerator=device.type)
    return Result((seconds - start) / epochs, peak)


def record_epochs(run: Run, case: str, port: Result, stock: Result, device: torch.device | None = None) -> None:
    for implementation, result in {"stock": stock, "port": port}.items():
        run.record(BENCHMARK, case, implementation, "time", result.seconds * 1e3, "ms", device)


def make_slide(run: Run, spots: int, genes: int, counts_per_spot: float, **options: Any) -> Slide:
    if run.tiny:
        return _tissue.slide(40, 60, counts_per_spot * 60 / genes, **options)
    return _tissue.slide(spots, genes, counts_per_spot, **options)


def mapping_model(cls: Any, slide: Slide, cells_per_spot: float = 30) -> Any:
    adata, signatures = slide
    cls.setup_anndata(adata, batch_key="sample")
    return cls(adata, signatures, N_cells_per_location=cells_per_spot, detection_alpha=20)


def record_port_epoch(run: Run, case: str, model: Any, epoch: Result) -> bool:
    """Record an epoch's time beside its bytes, and return whether it is within its limit."""
    milliseconds = run.record(EPOCHS, case, "port", "time", epoch.seconds * 1e3, "ms")
    description: Any = describe(model, CPU)
    for name, size in step_bytes(description, check_counts(model.adata.X)).items():
        run.record(EPOCHS, case, "port", name, size / 1e6, "MB")
    has_limit = run.laptop and case in LIMITS
    return verdict(f"{case}: the limit over the time", LIMITS[case] / milliseconds, 1) if has_limit else True


def mapping(run: Run, epochs_on_gpu: int, samples: int | None) -> list[bool]:
    """The port goes first, because what stock leaves on the device would count as the port's."""
    slide, met, training, export = make_slide(run, SPOTS, GENES, COUNTS_PER_SPOT), [], [], []
    for cls, device, epochs in (
        (Cell2locationMPS, PORT, epochs_on_gpu),
        (Cell2location, STOCK, 30 if STOCK.type == "cuda" else 3),
    ):
        model = mapping_model(cls, slide)
        training.append(per_epoch(run, model, device, epochs))
        if cls is Cell2locationMPS:
            met.append(record_port_epoch(run, TUTORIAL, model, training[0]))
        if samples:
            options = {"num_samples": samples, "batch_size": model.adata.n_obs, "accelerator": device.type}
            export.append(measure(device, model.export_posterior, model.adata, options))
    pyro.clear_param_store()
    record_epochs(run, "Mapping, an epoch", training[0], training[1])
    met.append(verdict("Mapping epoch, times faster", training[1].seconds / training[0].seconds, 10))
    if PORT.type == "cuda":
        ours, stock = (max(result.peak_bytes for result in (training + export)[i::2]) for i in (0, 1))
        if samples:
            for side, peak in {"stock": stock, "port": ours}.items():
                run.record(BENCHMARK, "Mapping and its export, peak device memory", side, "memory", peak / 1e6, "MB")
        met.append(verdict("Mapping peak memory, times smaller", stock / ours, 4))
    if samples:
        for implementation, result in {"stock": export[1], "port": export[0]}.items():
            run.record(BENCHMARK, f"Export of {samples:,} samples", implementation, "time", result.seconds, "s")
        met.append(verdict("Export, times faster", export[1].seconds / export[0].seconds, 10))
    return met


def sparse_slides(run: Run) -> list[bool]:
    """The time depends on the dispersions and abundances, so each model is first brought near its optimum."""
    met = []
    for case, depth, options in (
        (HD, _tissue.HD_COUNTS_PER_SPOT, {}),
        ("The same, with one or two types in a spot and a dispersion of 1", 322, {"mixing": 0.05, "dispersion": 1.0}),
    ):
        model = mapping_model(Cell2locationMPS, make_slide(run, HD_SPOTS, HD_GENES, depth, **options), 3)
        measure(PORT, model.train, 2 if run.tiny else 200, lr=0.04)
        met.append(record_port_epoch(run, case, model, per_epoch(run, model, PORT, 800)))
    return met


def more_types(run: Run) -> None:
    for types in (5,) if run.tiny else (100, 200):
        model = mapping_model(Cell2locationMPS, make_slide(run, SPOTS, GENES, COUNTS_PER_SPOT, types=types))
        record_port_epoch(run, f"{TUTORIAL}, {types} types", model, per_epoch(run, model, PORT, 200))


def on_cpu(run: Run) -> list[bool]:
    slide = make_slide(run, SPOTS, GENES, COUNTS_PER_SPOT)
    ours = per_epoch(run, mapping_model(Cell2locationMPS, slide), CPU, 40)
    stock = per_epoch(run, mapping_model(Cell2location, slide), CPU, 3)
    record_epochs(run, "Mapping, an epoch on the CPU", ours, stock, CPU)
    seconds = {}
    for name, depth, epochs in (("dense", COUNTS_PER_SPOT, 15), ("sparse", _tissue.HD_COUNTS_PER_SPOT, 60)):
        model = mapping_model(Cell2locationMPS, make_slide(run, 10_000, HD_GENES, depth))
        seconds[name] = per_epoch(run, model, CPU, epochs).seconds
        run.record("cell2location-cpu", "Mapping, an epoch of 10,000 × 18,000", name, "time", seconds[name], "s", CPU)
    return [
        verdict("Mapping epoch on the CPU, times faster", stock.seconds / ours.seconds, 8),
        verdict("Sparse counts on the CPU, times faster than dense ones", seconds["dense"] / seconds["sparse"], 3),
    ]


def regression(run: Run) -> bool:
    adata, results = _tissue.reference(*((300, 60) if run.tiny else (CELLS, GENES))), []
    for cls, device, epochs in ((RegressionModelMPS, PORT, 60), (RegressionModel, STOCK, 1)):
        cls.setup_anndata(adata, batch_key="batch", labels_key="label", categorical_covariate_keys=["method"])
        results.append(per_epoch(run, cls(adata), device, epochs))
    pyro.clear_param_store()
    record_epochs(run, "Regression, an epoch", results[0], results[1])
    return verdict("Regression epoch, times faster", results[1].seconds / results[0].seconds, 5)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART")
    parser.add_argument("--epochs", type=int, default=1500, help="of the port's mapping")
    parser.add_argument("--samples", type=int, default=1000, help="posterior draws in the export")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}. The parts are {', '.join(PARTS)}")
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    run, met = Run(options), []
    if {"mapping", "export"} & {*options.parts}:
        samples = 4 if run.tiny else options.samples
        met += mapping(run, options.epochs, samples if "export" in options.parts else None)
    if "sparse" in options.parts:
        met += sparse_slides(run)
    if "types" in options.parts:
        more_types(run)
    if "regression" in options.parts:
        met.append(regression(run))
    if "cpu" in options.parts:
        met += on_cpu(run)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
