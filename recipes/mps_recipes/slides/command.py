"""The options of ``mps-recipes cell2location``, which is also called ``lymph-node``."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from .._shared.imports import lasting_imports
from .._shared.limits import MAX_CELL_TYPES, MAX_EPOCHS, MAX_ROWS
from .._shared.options import Device, Out, Quick, Resume, Seed, with_given


class Summary(enum.StrEnum):
    Q05 = "q05"
    MEANS = "means"


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < float("inf"):
        raise typer.BadParameter("must be a positive number")
    return value


def _panel(title: str) -> Any:
    """Return a function that declares an option under this title in ``--help``."""
    return lambda text, default=False, **rest: Option(help=text, show_default=default, rich_help_panel=title, **rest)


_slides, _reference, _genes, _model, _report = map(_panel, ("Slides", "Reference", "Genes", "Mapping", "Results"))
_COUNTS = "Where the raw counts are: X, raw or a layer's name."


def cell2location(
    context: typer.Context,
    quick: Quick = False,
    device: Device = None,
    out: Out = None,
    seed: Seed = 0,
    resume: Resume = False,
    spatial: Annotated[
        list[Path] | None,
        _slides(
            "A Space Ranger or Xenium folder, 10x matrix, h5ad file or Zarr store. It can be repeated.", exists=True
        ),
    ] = None,
    bin_size: Annotated[int | None, _slides("Visium HD's bins, in µm.", "16", min=1)] = None,
    table: Annotated[str | None, _slides("The table of a SpatialData store.")] = None,
    spatial_counts: Annotated[str | None, _slides(_COUNTS)] = None,
    sample_key: Annotated[str | None, _slides("The column of slides.", "sample or library_id")] = None,
    coordinates: Annotated[tuple[str, str] | None, _slides("The columns of obs with x and y.", metavar="X Y")] = None,
    min_counts: Annotated[int | None, _slides("Leave out locations with fewer counts.", "1", min=0)] = None,
    reference: Annotated[Path | None, _reference("An h5ad file or Zarr store of single cells.", exists=True)] = None,
    reference_counts: Annotated[str | None, _reference(_COUNTS)] = None,
    labels_key: Annotated[str | None, _reference("The column of cell types.")] = None,
    batch_key: Annotated[str | None, _reference("The column of batches.")] = None,
    covariate: Annotated[list[str] | None, _reference("A column of technical effects. It can be repeated.")] = None,
    reference_epochs: Annotated[int | None, _reference("For the signatures.", "250", min=1, max=MAX_EPOCHS)] = None,
    signatures: Annotated[
        Path | None,
        _reference("An earlier run's signatures.csv, in place of a reference.", exists=True, dir_okay=False),
    ] = None,
    columns: Annotated[
        str | None,
        _reference(
            "The columns of --signatures with the genes and the cell types, as in gene,B,T or 1,3-12.", "by name"
        ),
    ] = None,
    gene_min_share: Annotated[
        float | None, _genes("Keep a gene that more than this share of the cells have.", "0.03", min=0, max=1)
    ] = None,
    gene_min_cells: Annotated[
        int | None, _genes("Also keep one that more cells than this have, if it passes --gene-min-mean.", "5", min=0)
    ] = None,
    gene_min_mean: Annotated[
        float | None, _genes("The mean count that it must exceed in those cells.", "1.12", callback=_positive)
    ] = None,
    cells_per_location: Annotated[
        float | None, _model("The expected cells at a location.", "by its area; 30 for Visium", callback=_positive)
    ] = None,
    nuclei_key: Annotated[str | None, _model("A column of nuclei counts, as each location's expected cells.")] = None,
    detection_alpha: Annotated[
        float | None, _model("Use 200 if detection varies little within a slide.", "20", callback=_positive)
    ] = None,
    epochs: Annotated[
        int | None, _model("For the mapping.", "at most 3000; 30000 with --no-fast", min=1, max=MAX_EPOCHS)
    ] = None,
    fast: Annotated[
        bool | None,
        Option(
            "--fast/--no-fast",
            help="Fit until the loss levels off, within 3,000 epochs, or else take the tutorial's fixed schedule.",
            show_default="--fast; --no-fast for lymph-node",
            rich_help_panel="Mapping",
        ),
    ] = None,
    batch_size: Annotated[int | None, _model("Locations in a step.", "all", min=1, max=MAX_ROWS)] = None,
    checkpoint: Annotated[
        Path | None, _model("A folder for the mapping's checkpoint. A run resumes from it.", file_okay=False)
    ] = None,
    summary: Annotated[Summary, _report("Report the posterior's 5% quantile or its mean.", True)] = Summary.Q05,
    regions: Annotated[int | None, _report("Cluster the locations into this many regions.", min=2, max=100)] = None,
    colocation: Annotated[
        int | None, _report("Find this many groups of cell types that occur together.", min=1, max=MAX_CELL_TYPES)
    ] = None,
    expression: Annotated[
        list[str] | None, _report("Write the counts of this cell type, or of all. It can be repeated.")
    ] = None,
) -> None:
    """Map the cell types of a single-cell reference onto slides. With no files, run the lymph node tutorial."""
    if signatures and any((reference, labels_key, batch_key, covariate, reference_counts, reference_epochs)):
        raise ValueError("--signatures takes the place of --reference and its options, so leave those out.")
    if signatures and any(value is not None for value in (gene_min_cells, gene_min_share, gene_min_mean)):
        raise ValueError("The gene filter needs a reference. With --signatures, all their genes are used.")
    if columns and not signatures:
        raise ValueError("--columns chooses among the columns of --signatures, which is not given.")
    if nuclei_key and cells_per_location:
        raise ValueError("Give --nuclei-key or --cells-per-location, but not both.")
    with lasting_imports():
        import mps_ports.scvi  # noqa: F401  (names the extra if it is missing)

        from .._shared.run import Run
        from .._shared.text import listed
        from . import data, results, training, tutorial
        from .formats import Request

    name = context.info_name or "cell2location"
    paths, request = tuple(spatial or ()), Request("--spatial", spatial_counts, table, bin_size)
    slides = data.SpatialOptions(paths, request, sample_key, coordinates, cells_per_location, nuclei_key)
    keys = data.Columns(labels_key, batch_key, tuple(covariate or ()))
    request = Request("--reference", reference_counts)
    cells = data.ReferenceOptions(reference, request, keys, signatures, listed(columns))
    defaults = training.QUICK if quick else training.Settings()
    if quick and not paths:
        defaults = defaults._replace(detection_alpha=200)  # detection varies little in the generated tissue
    settings = with_given(
        defaults,
        detection_alpha=detection_alpha,
        reference_epochs=reference_epochs,
        epochs=epochs,
        batch_size=batch_size,
        gene_min_cells=gene_min_cells,
        gene_min_share=gene_min_share,
        gene_min_mean=gene_min_mean,
        min_counts=min_counts,
    )
    wanted = tutorial.Wanted(summary.value, regions, colocation, tuple(expression or ()))
    files = [*paths, reference, signatures]
    with Run(name, quick=quick, device=device, out=out, seed=seed, inputs=files, outputs=results.OUTPUTS) as run:
        checkpoints = results.checkpoints_of(run, checkpoint, resume=resume)
        earlier = results.earlier_run(run, checkpoints, checkpoint)
        if fast is None:
            fast = name != "lymph-node" if earlier.is_fast is None else earlier.is_fast
        pace = training.FAST_REFERENCE_PACE if fast and not (quick or reference_epochs) else 1
        settings = settings._replace(fast=fast, reference_pace=pace)
        slides = slides._replace(is_resumed=earlier.has_mapping)
        with run.step("Read the data"):
            inputs = data.load(slides, cells, quick=quick)
        tutorial.main(run, inputs, settings, wanted, checkpoints, checkpoint)
