"""The options of ``mps-recipes scvi-integration``. The frameworks are imported only when it runs."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .._shared.imports import lasting_imports
from .._shared.limits import MAX_BATCH_SIZE, MAX_EPOCHS, MAX_LATENT_DIMENSIONS
from .._shared.options import Device, Out, Quick, Resume, Seed, with_given


def scvi_integration(
    quick: Quick = False,
    device: Device = None,
    out: Out = None,
    seed: Seed = 0,
    data: Annotated[Path | None, Option(exists=True, help="An h5ad file or a Zarr store with raw counts.")] = None,
    data_counts: Annotated[
        str | None, Option(help="X, raw or the name of a layer.", show_default="the one with whole numbers")
    ] = None,
    batch_key: Annotated[str | None, Option(help="The column of obs with the batches to integrate.")] = None,
    covariate: Annotated[
        list[str] | None, Option(help="A further column of categories to correct for. It can be repeated.")
    ] = None,
    labels_key: Annotated[
        str | None, Option(help="A column of cell types, for the plots and scores. Training never sees it.")
    ] = None,
    genes: Annotated[
        int | None, Option(min=0, help="How many highly variable genes to use. 0 uses all.", show_default="1200")
    ] = None,
    latent_dimensions: Annotated[
        int | None, Option(min=2, max=MAX_LATENT_DIMENSIONS, help="The size of the latent space.", show_default="10")
    ] = None,
    epochs: Annotated[
        int | None,
        Option(min=1, max=MAX_EPOCHS, help="Passes over the cells.", show_default="400; fewer past 20,000 cells"),
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=4, max=MAX_BATCH_SIZE, help="Cells in a step.", show_default="128")
    ] = None,
    warm_up_epochs: Annotated[
        int | None,
        Option(
            min=0,
            max=MAX_EPOCHS,
            help="Epochs until the prior has its full weight. Fewer mix batches sooner.",
            show_default="400",
        ),
    ] = None,
    resume: Resume = False,
) -> None:
    """Integrate batches of single cells with scVI. With no file, run the heart cell atlas tutorial."""
    with lasting_imports():
        import mps_ports.scvi  # noqa: F401  (names the extra if it is missing)

        from .._shared.run import Run
        from . import cells, training, tutorial

    defaults = training.QUICK if quick else training.Settings()
    settings = with_given(
        defaults,
        genes=genes,
        latent_dimensions=latent_dimensions,
        epochs=epochs,
        batch_size=batch_size,
        warm_up_epochs=warm_up_epochs,
    )
    columns = cells.Columns(batch_key, tuple(covariate or ()), labels_key)
    with Run(
        "scvi-integration", quick=quick, device=device, out=out, seed=seed, inputs=[data], outputs=tutorial.OUTPUTS
    ) as run:
        tutorial.main(run, cells.Source(data, data_counts, columns), settings, resume=resume)
