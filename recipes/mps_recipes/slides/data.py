"""Read the slides and the reference, and check all that can be checked before training."""

import dataclasses
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pooch
from anndata import AnnData

from mps_ports.scvi import row_totals

from .._shared.download import Processor, download
from .._shared.limits import MAX_CELL_TYPES, MAX_ROWS, require_at_most
from .._shared.text import require_names
from . import formats, genes, locations, priors, signature_files, spatial_file, tissue
from .formats import Request
from .locations import Slide
from .subsets import subset

# This mirror and the checksums, by each file's ending, are those of squidpy's registry. The files are 10x's own.
SLIDE_URL = "https://exampledata.scverse.org/squidpy/10x_genomics/V1_Human_Lymph_Node/V1_Human_Lymph_Node"
SLIDE_SHA256 = {
    "_spatial.tar.gz": "812808883366ff9623dc8354847a7211b0d922b2bfc4c9359d6e12e993ea6a73",
    "_filtered_feature_bc_matrix.h5": "86fd533eb907450e7125b9820183a0ca73776eeafcc5eddae5695b6aabfd9139",
}
ORIGINAL_SLIDE_URL = "https://cf.10xgenomics.com/samples/spatial-exp/1.1.0/V1_Human_Lymph_Node/V1_Human_Lymph_Node"
REFERENCE_URL = (
    "https://cell2location.cog.sanger.ac.uk/paper/integrated_lymphoid_organ_scrna/"
    "RegressionNBV4Torch_57covariates_73260cells_10237genes/sc.h5ad"
)
# The column of obs with each location's prior.
EXPECTED_CELLS = "expected_cells_prior"


class SpatialOptions(NamedTuple):
    """The options about the slides, under the command's names. No ``paths`` means the tutorial's slide.

    ``is_resumed`` says that their mapping has begun, so that its checkpoint has settled the prior and the slides.
    """

    paths: tuple[Path, ...] = ()
    request: Request = Request("--spatial")
    sample_key: str | None = None
    coordinates: tuple[str, str] | None = None
    cells_per_location: float | None = None
    nuclei_key: str | None = None
    is_resumed: bool = False


class Columns(NamedTuple):
    """The columns of the reference's ``obs`` with its cell types, batches and covariates."""

    labels: str | None = None
    batch: str | None = None
    covariates: tuple[str, ...] = ()


class ReferenceOptions(NamedTuple):
    """The options about the reference. With neither a ``path`` nor ``signatures``, it is the tutorial's.

    ``signature_columns`` is what ``--columns`` lists.
    """

    path: Path | None = None
    request: Request = Request("--reference")
    columns: Columns = Columns()
    signatures: Path | None = None
    signature_columns: tuple[str, ...] = ()


class Reference(NamedTuple):
    """Labelled single cells."""

    cells: AnnData
    columns: Columns


@dataclasses.dataclass
class Inputs:
    """The checked data, with the genes of all named alike. Each step replaces what it changes, which frees the memory.

    Attributes:
        spatial: The locations of all slides, with the genes that they share with the reference.
        sample: The column of its ``obs`` with each location's slide.
        slides: What else is known of each slide, by name.
        reference: The single cells, or signatures of shape (genes, cell types).
        sources: The inputs that hold more than ``spatial`` does, which ``spatial_file.write`` adds to the result.
    """

    spatial: AnnData
    sample: str
    slides: dict[str, Slide]
    reference: Reference | pd.DataFrame
    sources: list[spatial_file.Source] = dataclasses.field(default_factory=list)

    @property
    def cell_types(self) -> list[str]:
        if isinstance(self.reference, Reference):
            return self.reference.cells.obs[self.reference.columns.labels].cat.categories.tolist()
        return self.reference.columns.tolist()


def _download_slide() -> Path:
    def fetch(ending: str, processor: Processor | None = None) -> Path:
        url, original = SLIDE_URL + ending, ORIGINAL_SLIDE_URL + ending
        return download(url, "--spatial", sha256=SLIDE_SHA256[ending], processor=processor, fallbacks=[original])

    fetch("_spatial.tar.gz", pooch.Untar(extract_dir="."))
    return fetch("_filtered_feature_bc_matrix.h5")


def _checked_reference(cells: AnnData, columns: Columns) -> Reference:
    labels = locations.check_column(cells, columns.labels, "--labels-key")
    cells.obs[columns.labels] = labels.astype(str).astype("category")
    named = [(covariate, "--covariate") for covariate in columns.covariates]
    for column, option in named + [(columns.batch, "--batch-key")] * (columns.batch is not None):
        cells.obs[column] = locations.check_categories(cells, column, option)
    cell_types = cells.obs[columns.labels].cat.categories
    require_names(cell_types, f"cell type in the column {columns.labels!r}")
    require_at_most(f"The number of cell types in the column {columns.labels!r}", len(cell_types), MAX_CELL_TYPES)
    require_at_most("The number of cells in --reference", cells.n_obs, MAX_ROWS)
    cells.obs_names_make_unique()
    return Reference(cells, columns)


def _load_reference(options: ReferenceOptions, *, quick: bool) -> Reference | pd.DataFrame:
    labels, batch, covariates = options.columns
    if options.signatures:
        return signature_files.read(options.signatures, options.signature_columns)
    if options.path:
        return _checked_reference(formats.read(options.path, options.request), options.columns)
    if quick:
        return _checked_reference(tissue.generate()[1], Columns(labels or "cell_type", batch, covariates))
    cells = formats.read(download(REFERENCE_URL, "--reference"), options.request._replace(prefers_x=True))
    return _checked_reference(cells, Columns(labels or "Subset", batch or "Sample", covariates or ("Method",)))


def _prepare_slides(adata: AnnData, source: Path, options: SpatialOptions) -> tuple[AnnData, dict[str, Slide]]:
    """Give the locations of one input their coordinates, slides and priors."""
    require_at_most(f"The number of locations in {source}", adata.n_obs, MAX_ROWS)
    if spatial_file.forget_earlier_mapping(adata):
        print(f"{source} has the results of an earlier mapping, which the new ones replace in the copy.")
    adata.obs[locations.ROW] = np.arange(adata.n_obs)
    adata = locations.on_tissue(adata, source)
    origin = locations.set_coordinates(adata, options.coordinates, source)
    slides = locations.find_slides(adata, options.sample_key, source, is_resumed=options.is_resumed)
    locations.set_scales(adata, slides, origin)
    wanted = options.request.bin_size
    other = next((slide.bin_size for slide in slides.values() if slide.bin_size not in (None, wanted)), None)
    if wanted and other:
        raise ValueError(f"--bin-size is {wanted}, but {source} has only bins of {other:g} µm.")
    given = options.cells_per_location, options.nuclei_key, options.is_resumed
    adata.obs[EXPECTED_CELLS] = priors.expected_cells(adata, adata.obs[locations.SLIDE], slides, *given)
    return adata, slides


def load(spatial: SpatialOptions, reference: ReferenceOptions, *, quick: bool) -> Inputs:
    """Read and check all inputs. With ``quick`` and no files, a generated tissue takes the place of the downloads.

    Raises:
        ValueError: If a file or a column is unusable. The message names the option to change.
    """
    if quick and bool(spatial.paths) != bool(reference.path or reference.signatures):
        raise ValueError("--quick downloads nothing, so give both --spatial and --reference, or neither.")
    if len({path.resolve() for path in spatial.paths}) < len(spatial.paths):
        raise ValueError("--spatial names the same slide twice.")
    is_generated = quick and not spatial.paths
    paths = spatial.paths or (Path("generated") if is_generated else _download_slide(),)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* names are not unique")
        target = _load_reference(reference, quick=quick)
        if isinstance(target, Reference):
            target_genes, target_name = target.cells.var, "the reference"
        else:
            target_genes, target_name = target[[]], "the signatures"

        parts, slides, names = [], [], None
        by_totals: dict[bytes, Path] = {}
        gene_positions: dict[Path, pd.Series] = {}
        for path in paths:
            part, found = _prepare_slides(
                tissue.generate()[0] if is_generated else formats.read(path, spatial.request), path, spatial
            )
            totals = row_totals(part.X).astype(float).tobytes() if len(paths) > 1 else b""
            if (earlier := by_totals.setdefault(totals, path)) != path and not spatial.is_resumed:
                raise ValueError(f"--spatial: {earlier} and {path} have the same counts. Give each slide once.")
            pairing = genes.pair(part.var, target_genes, str(path), target_name)
            # One slide may match the reference by symbols and another by ids. The first slide's kind names all genes.
            names = pairing.reference_names if names is None else names
            is_named = np.isin(pairing.in_reference, genes.usable(names))
            part = genes.renamed(part, pairing.in_slide[is_named], names[pairing.in_reference[is_named]])
            # Joining several inputs keeps only the tables of obsm that all have, and nothing of uns.
            is_cut = len(paths) > 1 and ({*part.uns, *part.obsm} != {"spatial"})
            if not is_generated and (formats.has_other_matrices(path, spatial.request) or is_cut):
                gene_positions[path] = pd.Series(pairing.in_slide[is_named], part.var_names)
            parts.append(part)
            slides.append(found)
        del part
        shared = genes.shared(*(part.var_names for part in parts))
        for number in range(len(parts)):
            parts[number] = subset(parts[number], genes=parts[number].var_names.get_indexer(shared))
        joined, by_name = locations.join(parts, slides)
    rows, inputs = joined.obs.pop(locations.ROW), np.repeat(np.arange(len(parts)), [part.n_obs for part in parts])
    sources = [
        spatial_file.Source(path, spatial.request, rows[inputs == paths.index(path)], positions)
        for path, positions in gene_positions.items()
    ]

    formats.require_a_use(spatial.request, paths)
    if spatial.request.bin_size and not any(slide.bin_size for slide in by_name.values()):
        raise ValueError("--bin-size chooses among Visium HD's bins, and no slide has any. Use --cells-per-location.")
    # An input may lack these columns if another has them.
    named = [(spatial.sample_key, "--sample-key"), *((axis, "--coordinates") for axis in spatial.coordinates or ())]
    for column, option in named:
        if column is not None and column not in joined.obs:
            locations.check_column(joined, column, option)
    sample = locations.name_slide_column(joined)
    print(f"{joined.n_obs:,} locations on {len(by_name)} {'slides' if len(by_name) > 1 else 'slide'}: ", end="")
    print(", ".join(by_name))
    assert names is not None
    usable = genes.usable(names)
    if isinstance(target, Reference):
        target = target._replace(cells=genes.renamed(target.cells, usable, names[usable]))
    else:
        target = target.iloc[usable].set_axis(names[usable])
    return Inputs(joined, sample, by_name, target, sources)
