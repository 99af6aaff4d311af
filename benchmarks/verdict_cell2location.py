"""cell2location's checks on slides of known composition: which fail on a right run, and which on each planted fault.

Usage: python benchmarks/verdict_cell2location.py [SLIDE ...] [--mixtures DIR] [--starmap DIR] [--mixology DIR]

The generated slides need no files. _known_slides.py names the public files of the others. Each run is a fast fit
through Cell2locationMPS. A right run must pass `converged`, `signatures` and `unexplained`, and each fault must fail
the check that stands beside it:
  Shuffled genes     The signatures' genes are shuffled.                                            signatures
  A missing type     Of the three commonest types, the reference lacks the one least like others.   unexplained
  A look-alike       Another type replaces that one, with markers that the slide does not have.     either of those
  40 counts          The counts are thinned to 40 a location, and absent types are added.           depth
  300 slow epochs    The default optimiser stops early.                                             converged
"""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scvi
from anndata import AnnData
from scipy import sparse

import _known_slides
from _known_slides import KnownSlide
from _run import Run, argument_parser
from _timing import MISSED
from mps_ports.scvi import Cell2locationMPS

RIGHT, ESSENTIAL = "A right run", {"converged", "signatures", "unexplained"}
FAST: dict[str, Any] = {"fast": True}


class Trial(NamedTuple):
    """A slide to map, the checks of which one must fail, and the arguments of ``train``."""

    name: str
    slide: KnownSlide
    must_fail: tuple[str, ...]
    options: dict[str, Any] = FAST


def distinct_common_type(slide: KnownSlide) -> int:
    """Return the one of the three commonest types whose signature is least like its nearest neighbour's."""
    likeness = np.corrcoef(np.sqrt(slide.signatures)) - 2 * np.eye(len(slide.signatures))
    return min(np.argsort(-slide.truth.sum(0))[:3], key=lambda index: likeness[index].max())


def with_own_markers(signature: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return a signature in which a random tenth of the genes are ten times as bright."""
    return signature * np.where(random.random(len(signature)) < 0.1, 10, 1)


def trials(slide: KnownSlide, seed: int) -> Iterator[Trial]:
    random, signatures, chosen = np.random.default_rng(seed), slide.signatures, distinct_common_type(slide)
    others = np.delete(signatures, chosen, 0)
    yield Trial(RIGHT, slide, ())
    yield Trial("Shuffled genes", slide._replace(signatures=random.permutation(signatures, axis=1)), ("signatures",))
    yield Trial("A missing type", slide._replace(signatures=others), ("unexplained",))
    look_alike = np.vstack([others, with_own_markers(signatures[chosen], random)])
    yield Trial("A look-alike", slide._replace(signatures=look_alike), ("signatures", "unexplained"))
    thinned = random.binomial(slide.counts, min(1, 40 / slide.counts.sum(1).mean()))
    absent = [with_own_markers(signatures.mean(0), random) for _ in range(8)]
    yield Trial("40 counts", slide._replace(counts=thinned, signatures=np.vstack([signatures, *absent])), ("depth",))
    yield Trial("300 slow epochs", slide, ("converged",), {"max_epochs": 300})


def failed_checks(trial: Trial, seed: int, is_tiny: bool) -> list[str]:
    """Map the slide, and return the names of the checks that fail."""
    slide, scvi.settings.seed = trial.slide, seed
    adata = AnnData(sparse.csr_matrix(slide.counts, dtype="float32"))
    adata.obs["slide"] = pd.Categorical(slide.batches)
    Cell2locationMPS.setup_anndata(adata, batch_key="slide")
    signatures = pd.DataFrame(slide.signatures.T, adata.var_names).rename(columns="type {}".format)
    model = Cell2locationMPS(adata, signatures, N_cells_per_location=slide.cells, detection_alpha=20)
    options: dict[str, Any] = trial.options | {"max_epochs": 2} if is_tiny else trial.options
    model.train(**options, enable_progress_bar=False)
    return [name for name, check in model.check_fit().checks.items() if not check.ok]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("slides", nargs="*", metavar="SLIDE", help="only the slides whose names start so")
    parser.add_argument("--seed", type=int, default=0)
    for name in ("mixtures", "starmap", "mixology"):
        parser.add_argument(f"--{name}", type=Path, metavar="DIR")
    options = parser.parse_args()
    run, slides = Run(options), dict[str, Callable[[], KnownSlide]]()
    if options.mixtures:
        slides["Sorted cells"] = lambda: _known_slides.cell_mixtures(options.mixtures)
    if options.mixology:
        slides["Mixed RNA"] = lambda: _known_slides.rna_mixtures(options.mixology)
        slides["Pooled cell lines"] = lambda: _known_slides.pooled_cell_lines(options.mixology)
    if options.starmap:
        slides["STARmap"] = lambda: _known_slides.starmap(options.starmap)
    slides["Generated bins"] = lambda: _known_slides.generated(2000, 3000, 12, 2, 300, 1, family=1)
    slides["Generated spots"] = lambda: _known_slides.generated(600, 1500, 12, 10, 4000, 3, family=1)
    slides["Generated relatives"] = lambda: _known_slides.generated(600, 1500, 20, 10, 4000, 1)
    if run.tiny:
        slides = {"Tiny": lambda: _known_slides.generated(20, 30, 3, 10, 100, 2)}
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    misses = []
    for name, read in slides.items():
        if options.slides and not name.startswith(tuple(options.slides)):
            continue
        for trial in trials(read(), options.seed):
            failed = failed_checks(trial, options.seed, run.tiny)
            is_met = bool({*failed} & {*trial.must_fail}) if trial.must_fail else not {*failed} & ESSENTIAL
            run.record("cell2location-verdict", name, trial.name, "judged rightly", is_met)
            print(f"  failed: {', '.join(failed) or 'none'}", flush=True)
            misses += [f"{name}, {trial.name.lower()}"] * (not is_met)
    print(f"{MISSED} {'; '.join(misses)}" if misses else "Every run was judged rightly.")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
