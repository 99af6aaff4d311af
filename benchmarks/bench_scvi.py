"""train() of scvi-tools' models against stock's, and the memory that a million cells take.

Usage: python benchmarks/bench_scvi.py [--laptop] [--epochs N] [PART ...] [--only MODEL ...]

The port's figure is the time of a whole call by the clock, with tracing and compiling, over its epochs. Stock's is the
time of one epoch after a warm-up, without the call's start, and is the better of its default and fused_optimizer=True.

The parts are:
  memory  A million cells. The host's memory is that of the whole process, with its libraries and the counts.
  speed   The most used models, on data of the size of scvi-tools' introductory tutorial, with its covariates.
  models  Every model, on the inputs of its tests with more cells and genes.
"""

import contextlib
import functools
import logging
import runpy
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyro
import scvi
from anndata import AnnData
from lightning.pytorch import Callback
from scipy import sparse

import mps_ports
from _memory import watch_memory
from _run import Run, argument_parser
from _timing import seconds, verdict
from mps_ports.scvi import SCVIMPS

SPEED_UP, MEDIAN_SPEED_UP, LIMIT_BYTES = 5, 3, 4.3e9
_ROWS_AT_A_TIME = 5000
# These have training loops of their own, which take no callback. Both sides train them for so many epochs.
_OWN_LOOPS = {"GIMVI": 1, "DIAGVI": 1, "Tangram": 100}
_COVARIATES = {
    "categorical_covariate_keys": ["source", "donor"],
    "continuous_covariate_keys": ["mitochondrial", "ribosomal"],
}
_ARCHES = {
    "use_layer_norm": "both",
    "use_batch_norm": "none",
    "encode_covariates": True,
    "dropout_rate": 0.2,
    "n_layers": 2,
}


def make_cells(cells: int, genes: int) -> AnnData:
    """Return counts of which a tenth are above zero, with 4 sources, 14 donors and two continuous covariates."""
    random, per_cell = np.random.default_rng(0), genes // 10
    columns, values = np.empty((cells, per_cell), np.int32), np.empty((cells, per_cell), np.float32)
    for first in range(0, cells, _ROWS_AT_A_TIME):
        shape = columns[first : first + _ROWS_AT_A_TIME].shape
        # One of every ten genes has a count.
        columns[first : first + _ROWS_AT_A_TIME] = 10 * np.arange(per_cell) + random.integers(10, size=shape)
        values[first : first + _ROWS_AT_A_TIME] = random.geometric(0.4, shape)
    starts = np.arange(cells + 1, dtype=np.int32) * per_cell
    obs = {name: pd.Categorical(random.integers(n, size=cells)) for name, n in (("source", 4), ("donor", 14))}
    obs |= {name: random.random(cells) for name in ("mitochondrial", "ribosomal")}
    return AnnData(sparse.csr_matrix((values.ravel(), columns.ravel(), starts), (cells, genes)), obs)


class Clock(Callback):
    """Notes when training starts and each epoch ends, and ends a slow run some seconds after its first epoch."""

    def __init__(self, limit: float) -> None:
        self.times, self._limit = list[float](), limit

    def on_train_start(self, *_: Any) -> None:
        self.times.append(time.perf_counter())

    def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
        self.times.append(time.perf_counter())
        trainer.should_stop |= self.times[-1] - self.times[1] > self._limit


def train(run: Run, build: Callable[[], Any], epochs: int, limit: float = 60, **options: Any) -> tuple[float, Any]:
    """Train a new model, and return the seconds of the whole call and of each epoch."""
    pyro.clear_param_store()
    model, clock = build(), Clock(limit)
    if type(model).__name__ not in _OWN_LOOPS:
        options |= {"enable_progress_bar": False, "callbacks": [clock]}
    total = seconds(lambda: model.train(max_epochs=epochs, accelerator=run.device.type, **options), run.device)
    return total, np.diff(clock.times) if clock.times else np.full(epochs, total / epochs)


def compare(
    run: Run, table: str, case: str, build: Callable[[], Any], epochs: int, limit: float, **options: Any
) -> float:
    """Record both sides of a case, and return stock's time over the port's."""
    if case in _OWN_LOOPS:
        epochs = _OWN_LOOPS[case]
        times = [train(run, build, epochs)[1].mean() for _ in range(2)]
    else:
        train(run, build, 1, limit_train_batches=3, **options)
        times = [train(run, build, 1, **options)[1].mean()]
        # Pyro's plans and some others lack this option.
        with contextlib.suppress(TypeError):
            times.append(train(run, build, 1, plan_kwargs={"fused_optimizer": True}, **options)[1].mean())
    stock = run.record(table, case, "stock", "time", min(times) * 1e3, "ms")
    with mps_ports.patch("scvi"):
        total, lengths = train(run, build, epochs, limit, **options)
    run.record(table, case, "port", "later epochs", usual := statistics.median(lengths) * 1e3, "ms")
    run.record(table, case, "port", "start", lengths[0] - usual / 1e3, "s")
    return stock / run.record(table, case, "port", "time", total / len(lengths) * 1e3, "ms")


def memory(run: Run, _: int) -> bool:
    cells, genes = (40, 30) if run.tiny else (1_000_000, 2000)
    adata, case = make_cells(cells, genes), f"{cells:,} × {genes:,}, 10% not zero"
    SCVIMPS.setup_anndata(adata, **_COVARIATES)
    with watch_memory(run.device) as peaks:
        run.record("scvi-memory", case, "port", "one epoch", train(run, lambda: SCVIMPS(adata), 1)[0], "s")
    for name, peak in peaks.items():
        run.record("scvi-memory", case, "port", name, peak / 1e9, "GB")
    return verdict("4.3 GB over the peak of device and host together", LIMIT_BYTES / peaks["memory together"], 1)


def speed(run: Run, epochs: int) -> bool:
    adata = make_cells(*((40, 30) if run.tiny else (18_641, 1200)))
    random = np.random.default_rng(0)
    adata.obs["label"] = pd.Categorical(random.integers(12, size=adata.n_obs).astype(str))
    adata.obsm["protein"] = random.poisson(20, (adata.n_obs, 14)).astype(np.float32)

    def model(cls: Any, settings: dict[str, Any] | None = None, /, **setup: Any) -> Any:
        cls.setup_anndata(own := adata.copy(), **setup)
        return cls(own, **settings or {})

    def query() -> Any:
        reference, own = model(scvi.model.SCVI, _ARCHES, batch_key="donor"), adata.copy()
        reference.is_trained_, own.obs["donor"] = True, own.obs["donor"].astype(int) + 14
        return scvi.model.SCVI.load_query_data(own, reference, accelerator=run.device.type)

    labels = {"labels_key": "label", "unlabeled_category": "0"}
    cases: dict[str, Callable[[], Any]] = {
        "scVI": lambda: model(scvi.model.SCVI, **_COVARIATES),
        "scVI with layer norm": lambda: model(scvi.model.SCVI, _ARCHES, batch_key="donor"),
        "A query of that model": query,
        "PeakVI": lambda: model(scvi.model.PEAKVI, batch_key="donor"),
        "scANVI": lambda: model(scvi.model.SCANVI, batch_key="donor", **labels),
        "totalVI": lambda: model(
            scvi.model.TOTALVI,
            {"empirical_protein_background_prior": False},
            protein_expression_obsm_key="protein",
            batch_key="donor",
        ),
    }
    gains = {
        case: compare(run, "scvi", case, build, epochs, 60)
        for case, build in list(cases.items())[: 1 if run.tiny else None]
    }
    return all([verdict(f"{case}: stock's time over the port's", gain, SPEED_UP) for case, gain in gains.items()])  # noqa: C419


def models(run: Run, epochs: int, only: list[str] | None) -> bool:
    path = Path(__file__).parents[1] / "tests" / "scvi_models.py"
    suite = runpy.run_path(str(path), {"SIZES": (100, 50) if run.tiny else (6000, 700)})
    gains, classes = [], suite["model_classes"]()
    for name in only or list(classes)[: 1 if run.tiny else None]:
        case, cls = suite["MODELS"][name], classes[name]
        gains.append(compare(run, "scvi-models", name, functools.partial(case.build, cls), epochs, 4, **case.train))
    met = verdict("The lowest gain", min(gains), 1)
    return verdict("The median gain", statistics.median(gains), MEDIAN_SPEED_UP) and met


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("parts", nargs="*", metavar="PART", help="any of memory, speed and models (default: all)")
    parser.add_argument("--only", nargs="+", metavar="MODEL", help="the classes that the part `models` times")
    options = parser.parse_args()
    run = Run(options)
    # The memory goes first, because what stock leaves on the device would count as the port's.
    parts: dict[str, Callable[[Run, int], bool]] = {"memory": memory, "speed": speed}
    parts["models"] = functools.partial(models, only=options.only)
    for name in ("lightning.pytorch", "scvi"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        met = [parts[part](run, 1 if run.tiny else options.epochs) for part in options.parts or parts]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
