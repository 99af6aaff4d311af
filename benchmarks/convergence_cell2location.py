"""cell2location's fast fit against its default fit: the loss, the result and the epochs, over three seeds.

Usage: python benchmarks/convergence_cell2location.py [CASE ...] [--lymph-node DIR] [--starmap DIR] [--keep DIR]

The op core is driven directly, from upstream's priors and starting values. The generated cases need no files.

--lymph-node takes the output folder of `mps-recipes lymph-node`, for which one epoch of the mapping is enough.

--starmap takes a folder with public data of known composition. _known_slides.py names its files.

Each fast run is compared with the default run of the same seed, and must meet these targets:
  Its loss, as a mean over many draws, is at most 0.1% higher.
  Its result has a mean r per type of at least 0.97 with the default's, or is nearer the truth.
  Its total and its posterior spread are within 20%, or else within 20% of a value that the default passes through when
  it runs several times as long.

The targets are meant for the mapping. The regression's default of 250 epochs stops near the cluster averages that it
starts from, and at the optimum the prior has shrunk the brightest genes. So a fast regression can miss the target for
r, as a long default run does. Wherever that target is missed, the benchmark also gives r with a long default run.
"""

import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from _known_slides import KnownSlide, draw_counts, generated, related_signatures, starmap
from _run import Run, argument_parser
from _timing import MISSED
from mps_ops import cell2location, svi
from mps_ops.svi import Gamma

SEEDS, LOSS_DRAWS = (0, 1, 2), 200
GENE_PRIORS = cell2location.GenePriors(Gamma(9.0, 3.0), Gamma(1.0, 100.0), Gamma(9.0, 3.0))
ABUNDANCE, SIGNATURES = "w_sf", "per_cluster_mu_fg"


class Case(NamedTuple):
    """A model with its counts. The result is the posterior of ``site``, and ``truth`` has the shape of that site."""

    model: svi.CountModel
    counts: np.ndarray
    start: Tensor
    site: str
    truth: np.ndarray | None
    batch_size: int | None
    default_epochs: int
    long_epochs: int


def starting_parameters(model: svi.CountModel) -> Tensor:
    """Return upstream's start: every site at its prior's mean given its parents' starts, with a scale of 0.1."""
    flat = torch.ones(model.size, device=model.device)
    values, rows = model.split(flat), torch.arange(len(model.keys), device=model.device)
    for _ in range(3):  # Each round settles one more generation of sites.
        for name, (_, mean) in model.priors(values, rows).items():
            values[name].copy_(mean)
    return torch.stack([flat.log(), torch.full_like(flat, math.log(math.expm1(0.1)))])


def mapping_case(
    counts: np.ndarray,
    signatures: np.ndarray,
    batches: np.ndarray,
    cells: float,
    truth: np.ndarray | None,
    device: torch.device,
) -> Case:
    """Return the mapping of a slide, for ``N_cells_per_location=cells`` and ``detection_alpha=20``."""
    detection = counts.sum(1).mean() / cells / signatures.sum(1).mean()
    priors = cell2location.MappingPriors(
        Gamma(1.0, 1.0), 3.0, Gamma(cells, 1.0), 7.0, 50, 1.0, 5.0, Gamma(10.0, 10 / detection), 20.0, GENE_PRIORS
    )
    model = cell2location.MappingModel(signatures, batches, int(batches.max()) + 1, priors, device)
    long_epochs = 150_000 if counts.size > 10**6 else 390_000
    return Case(model, counts, starting_parameters(model), ABUNDANCE, truth, None, 30_000, long_epochs)


def regression_case(counts: np.ndarray, categories: np.ndarray, truth: np.ndarray | None, device: torch.device) -> Case:
    """Return the regression of a reference. The columns of ``categories`` are the label, the batch and covariates."""
    priors = cell2location.RegressionPriors(Gamma(1.0, 1.0), Gamma(200.0, 200.0), GENE_PRIORS)
    model = cell2location.RegressionModel(counts.shape[1], categories, categories.max(0) + 1, priors, device)
    start, averages = starting_parameters(model), pd.DataFrame(counts).groupby(categories[:, 0]).mean().to_numpy()
    model.split(start[0])[SIGNATURES].copy_(model.tensor(np.log(averages + 1e-4)))
    long_epochs = 30_000 // math.ceil(len(counts) / 2500)
    return Case(model, counts, start, SIGNATURES, truth, 2500, 250, long_epochs)


def known_case(slide: KnownSlide, device: torch.device) -> Case:
    """Return the mapping of a slide whose composition is known."""
    return mapping_case(slide.counts, slide.signatures, slide.batches, slide.cells, slide.truth, device)


def generated_slide(
    spots: int, genes: int, types: int, cells: float, counts_per_spot: float, batches: int, device: torch.device
) -> Case:
    return known_case(generated(spots, genes, types, cells, counts_per_spot, batches), device)


def generated_reference(cells: int, genes: int, types: int, device: torch.device) -> Case:
    """Return a reference with common and rare types, in six batches from two methods."""
    random = np.random.default_rng(0)
    signatures, shares = related_signatures(random, types, genes), np.geomspace(1, 30, types)
    labels, batches = random.choice(types, cells, p=shares / shares.sum()), random.integers(6, size=cells)
    effects = random.gamma(200, 1 / 200, (2, genes))[batches % 2] * np.geomspace(0.5, 2, 6)[batches, None]
    counts = draw_counts(random, (signatures[labels] + 0.01) * effects)
    return regression_case(counts, np.stack([labels, batches, batches % 2], 1), signatures, device)


def lymph_node(folder: Path, device: torch.device) -> Case:
    """Return the mapping that the recipe ran."""
    slide, signatures = anndata.read_h5ad(folder / "spatial.h5ad"), pd.read_csv(folder / "signatures.csv", index_col=0)
    counts, batches = slide.to_df().to_numpy(np.int32), slide.obs["_scvi_batch"].to_numpy(np.int64)
    return mapping_case(counts, signatures.loc[slide.var_names].to_numpy().T, batches, 30, None, device)


def lymph_node_reference(folder: Path, device: torch.device) -> Case:
    """Return the regression that the recipe ran."""
    cells = anndata.read_h5ad(folder / "reference.h5ad")
    columns = [cells.obs[["_scvi_labels", "_scvi_batch"]], cells.obsm.get("_scvi_extra_categorical_covs")]
    categories = pd.concat(columns, axis=1).to_numpy(np.int64)
    return regression_case(cells.to_df().to_numpy(np.int32), categories, None, device)


GENERATED: dict[str, Callable[[torch.device], Case]] = {
    "related-types": functools.partial(generated_slide, 1500, 4000, 34, 30, 10_000, 1),
    "three-batches": functools.partial(generated_slide, 1800, 2000, 20, 10, 4000, 3),
    "hd-like": functools.partial(generated_slide, 3000, 4000, 20, 2, 70, 1),
    "hd-wide": functools.partial(generated_slide, 6000, 18_000, 34, 2, 330, 1),
    "atlas": functools.partial(generated_slide, 1000, 3000, 200, 30, 10_000, 1),
    "tutorial-size": functools.partial(generated_slide, 4035, 10_237, 34, 30, 20_000, 1),
    "reference": functools.partial(generated_reference, 20_000, 2000, 20),
}


class Result(NamedTuple):
    """The mean loss, and the posterior's means and standard deviations with a column for each type."""

    loss: float
    means: np.ndarray
    deviations: np.ndarray

    @property
    def total(self) -> float:
        return float(self.means.sum(1).mean())

    @property
    def spread(self) -> float:
        return float(np.median(self.deviations))


class Trainer:
    """Runs the fits of one case. Default runs are stored in the folder ``keep``, and taken from there next time."""

    def __init__(self, name: str, case: Case, keep: Path | None) -> None:
        self.name, self.case, self._keep, self._model = name, case, keep, case.model
        rows, genes = case.counts.shape
        statistics = svi.CountStatistics(rows, genes, int(np.count_nonzero(case.counts)), case.counts.max())
        is_sparse = statistics.nonzeros < svi.SPARSE_DENSITY * case.counts.size
        storage = svi.SparseCounts if is_sparse else svi.DenseCounts
        self._counts = storage(case.counts, statistics, case.model.keys, case.model.device)
        self._kernel, self._full_batch = case.model.has_kernels(storage), self._plan([np.arange(rows)])

    def _plan(self, steps: list[np.ndarray]) -> list[svi.Minibatch]:
        model = self._model
        return svi.plan_minibatches(steps, len(model.keys), model.keys, model.rows_per_group, model.device)

    def _epoch(self, batch_size: int | None, random: np.random.Generator) -> list[svi.Minibatch]:
        rows = len(self._model.keys)
        if batch_size is None or batch_size >= rows:
            return self._full_batch
        return self._plan(np.split(random.permutation(rows), range(batch_size, rows, batch_size)))

    def _new_fit(self, optimiser: svi.Optimiser, parameters: Tensor) -> svi.Fit:
        fit = svi.Fit(self._model, self._counts, optimiser, self._kernel, max_pending_losses=1000)
        fit.set_parameters(parameters)
        return fit

    def default(self, seed: int, epochs: int) -> Result:
        """Train with upstream's Adam."""
        path = self._keep and self._keep / f"{self.name}_{epochs}_epochs_seed_{seed}.pt"
        if path and path.exists():
            return self.evaluate(torch.load(path, weights_only=True))
        fit = self._new_fit(svi.Adam(lr=0.002), self.case.start)
        random, generator = np.random.default_rng(seed), torch.Generator(self._model.device).manual_seed(seed)
        for _ in range(epochs):
            for minibatch in self._epoch(self.case.batch_size, random):
                fit.state.noise.normal_(generator=generator)
                fit.step(minibatch)
                if fit.is_full:
                    fit.read_losses()
        if path:
            torch.save(fit.state.parameters.cpu(), path)
        return self.evaluate(fit.state.parameters)

    def fast(self, seed: int, batch_size: int | None, max_epochs: int | None = None) -> tuple[Result, int]:
        """Train with the fast optimiser, and return its epochs too. Its draws are not those of a default run."""
        rows = len(self._model.keys)
        steps, depth = math.ceil(rows / (batch_size or rows)), self.case.counts.sum() / rows
        schedule = svi.Schedule.for_model(self._model, steps, max_epochs, depth)
        fit = self._new_fit(svi.FastAdam(schedule), self.case.start)
        random, generator = np.random.default_rng(seed), torch.Generator(self._model.device)
        while not schedule.is_finished(fit.state.steps):
            epoch = fit.state.steps // steps
            generator.manual_seed(10_000 * (1 + seed) + epoch // 2)
            for minibatch in self._epoch(batch_size, random):
                fit.state.noise.normal_(generator=generator).mul_((-1) ** epoch)
                fit.step(minibatch)
                if fit.is_full or schedule.needs_losses(fit.state.steps):
                    schedule.record(fit.read_losses())
        return self.evaluate(fit.state.parameters), schedule.last_epoch

    def evaluate(self, parameters: Tensor) -> Result:
        """Return the result of these parameters. The loss of every run is taken at the same draws."""
        fit, generator = self._new_fit(svi.Adam(), parameters), torch.Generator(self._model.device).manual_seed(1000)
        elbos = []
        for _ in range(LOSS_DRAWS):
            fit.state.noise.normal_(generator=generator)
            fit.state.steps += 1  # This seeds the estimate for sparse counts.
            fit.compute_gradient(self._full_batch[0])
            elbos.append(fit.gradient.elbo.clone())
        location, unconstrained = (self._model.split(row)[self.case.site] for row in parameters.cpu().double())
        variance = torch.nn.functional.softplus(unconstrained).square()
        means = (location + variance / 2).exp()
        deviations = means * variance.expm1().sqrt()
        loss = -float(torch.cat(elbos).cpu().double().mean())
        return Result(loss, self.by_type(means.numpy()), self.by_type(deviations.numpy()))

    def by_type(self, matrix: np.ndarray) -> np.ndarray:
        """Turn a matrix of the result's site so that it has a column for each cell type."""
        return matrix if self.case.site == ABUNDANCE else matrix.T


def mean_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean of Pearson's r over the columns."""
    return float(pd.DataFrame(first).corrwith(pd.DataFrame(second)).mean(skipna=False))


def is_near(value: float, *ends: float) -> bool:
    """Return whether ``value`` is within 20% of some number in the range of ``ends``."""
    return 0.8 * min(ends) <= value <= 1.2 * max(ends)


def compare(
    run: Run, trainer: Trainer, batch_size: int | None, defaults: dict[int, Result], has_long_run: bool
) -> bool:
    """Record the fast runs of one case against its default runs, which are by seed. Return whether all is met.

    Without ``has_long_run``, the total and the spread are recorded but not judged.
    """
    case, figures, fast_means, misses = trainer.case, [], [], []
    label = trainer.name + (f", minibatches of {batch_size}" if batch_size != case.batch_size else "")
    record = functools.partial(run.record, "cell2location-convergence", label)
    long_run = functools.cache(lambda: trainer.default(0, case.long_epochs))
    for seed, default in defaults.items():
        fast, epochs = trainer.fast(seed, batch_size, 10 if run.tiny else None)
        excess, agreement = 100 * (fast.loss / default.loss - 1), mean_correlation(fast.means, default.means)
        row = {
            ("fast", "epochs"): epochs,
            ("fast", "% above the default's loss"): excess,
            ("fast", "r with the default"): agreement,
        }
        is_nearer = False
        if case.truth is not None:
            for name, result in (("fast", fast), ("default", default)):
                row[name, "r with the truth"] = mean_correlation(result.means, trainer.by_type(case.truth))
            is_nearer = row["fast", "r with the truth"] > row["default", "r with the truth"]
        targets = {"loss": excess <= 0.1, "correlation": agreement >= 0.97 or is_nearer}
        for measure in ("total", "spread"):
            value, wanted = getattr(fast, measure), getattr(default, measure)
            row["fast", f"{measure} over the default's"] = value / wanted
            if has_long_run:
                targets[measure] = is_near(value, wanted) or is_near(value, wanted, getattr(long_run(), measure))
        misses += [f"the {target} of seed {seed}" for target, is_met in targets.items() if not is_met]
        figures.append(row)
        fast_means.append(fast.means)

    for implementation, measure in figures[0]:
        record(implementation, measure, [row[implementation, measure] for row in figures])
    if has_long_run and any("correlation" in miss for miss in misses):
        record("fast", "r with the long default", [mean_correlation(means, long_run().means) for means in fast_means])
    if long_run.cache_info().currsize:
        name, longer, first = f"default for {case.long_epochs:,} epochs", long_run(), defaults[0]
        record(name, "% above the default's loss", 100 * (longer.loss / first.loss - 1))
        record(name, "r with the default", mean_correlation(longer.means, first.means))
        record(name, "total over the default's", longer.total / first.total)
        record(name, "spread over the default's", longer.spread / first.spread)
    print(f"{label}: " + (f"{MISSED} {', '.join(misses)}" if misses else "every target met"))
    return not misses


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"of {', '.join(GENERATED)} (default: all, unless files are given)"
    )
    parser.add_argument("--lymph-node", type=Path, metavar="DIR", help="also the recipe's mapping and regression")
    parser.add_argument("--starmap", type=Path, metavar="DIR", help="also the public data with known cell counts")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="store the default runs here, and use them again")
    parser.add_argument("--batch-size", type=int, help="also map fast in minibatches of this many spots")
    parser.add_argument("--short", action="store_true", help="one seed and no long default run, as a CPU can manage")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(GENERATED):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    run, builders = Run(options), {name: GENERATED[name] for name in options.cases}
    if not (builders or options.lymph_node or options.starmap):
        builders = dict(GENERATED)
    if run.tiny:
        builders = {
            "tiny-slide": functools.partial(generated_slide, 20, 30, 3, 10, 100, 2),
            "tiny-reference": functools.partial(generated_reference, 200, 30, 2),
        }
    if options.lymph_node:
        builders["lymph-node"] = functools.partial(lymph_node, options.lymph_node)
        builders["lymph-node-reference"] = functools.partial(lymph_node_reference, options.lymph_node)
    if options.starmap:
        builders["starmap"] = functools.partial(known_case, starmap(options.starmap))
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)

    verdicts = []
    for name, build in builders.items():
        case = build(run.device)
        if run.tiny:
            case = case._replace(default_epochs=2, long_epochs=4)
        trainer = Trainer(name, case, None if run.tiny else options.keep)
        defaults = {
            seed: trainer.default(seed, case.default_epochs)
            for seed in (SEEDS[:1] if run.tiny or options.short else SEEDS)
        }
        verdicts.append(compare(run, trainer, case.batch_size, defaults, not options.short))
        if options.batch_size and case.site == ABUNDANCE:
            verdicts.append(compare(run, trainer, options.batch_size, defaults, not options.short))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
