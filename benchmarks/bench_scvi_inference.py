"""scVI's latent space, normalised expression and differential expression against stock's.

Usage: python benchmarks/bench_scvi_inference.py [--laptop] [--profile]

Each time is that of a whole call by the clock, with the default arguments. Both sides have the same untrained weights,
since the work does not depend on them.
"""

import cProfile
import functools
import pstats
import sys
import warnings
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scvi.model import SCVI

from _run import Run, argument_parser
from _timing import seconds, verdict
from bench_scvi import make_cells
from mps_ports.scvi import SCVIMPS

SPEED_UP, PORT_ROUNDS = 3, 3
_TWO_TYPES = {"groupby": "type", "silent": True}
CALLS: dict[str, tuple[str, dict[str, Any]]] = {
    "Latent space": ("get_latent_representation", {}),
    "Normalised expression": ("get_normalized_expression", {}),
    "Differential expression of two types": ("differential_expression", _TWO_TYPES),
    'One of them with `mode="change"`': ("differential_expression", {**_TWO_TYPES, "group1": [0], "mode": "change"}),
}


def make_model(run: Run, cls: Any, adata: AnnData) -> Any:
    cls.setup_anndata(adata, batch_key="source")
    model = cls(adata)
    model.to_device(run.device)
    model.module.eval()
    model.is_trained = True
    # This loads the GPU's libraries.
    model.get_normalized_expression(indices=np.arange(min(adata.n_obs, 500)))
    return model


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--profile", action="store_true", help="also show where the port's calls spend the host's time")
    options = parser.parse_args()
    run = Run(options)
    cells, genes = (40, 30) if run.tiny else (50_000, 2000)
    adata, met = make_cells(cells, genes), []
    adata.obs["type"] = pd.Categorical(np.arange(cells) % 2)
    with warnings.catch_warnings(action="ignore"):
        stock, port = make_model(run, SCVI, adata.copy()), make_model(run, SCVIMPS, adata)
        port.module.load_state_dict(stock.module.state_dict())
        for words, (method, arguments) in CALLS.items():
            if run.tiny and arguments:
                arguments = {**arguments, "n_samples_overall": 10}
            case, times = f"{words}, {cells:,} × {genes:,}", {}
            for name, model, rounds in (("stock", stock, 1), ("port", port, 1 if run.tiny else PORT_ROUNDS)):
                work = functools.partial(getattr(model, method), **arguments)
                each = [seconds(work, run.device) for _ in range(rounds)]
                times[name] = run.record("scvi-inference", case, name, "time", each, "s")
            met.append(verdict(f"{case}: stock's time over the port's", times["stock"] / times["port"], SPEED_UP))
            if options.profile:
                with cProfile.Profile() as profile:
                    work()
                pstats.Stats(profile).sort_stats("tottime").print_stats(12)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
