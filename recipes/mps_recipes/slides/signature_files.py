"""The table of signatures, with a row for each gene and a column for each cell type."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from .._shared.limits import MAX_CELL_TYPES, require_at_most, require_memory
from .._shared.run import Run
from .._shared.tables import Table, as_numbers, read_table, write_table
from .._shared.text import from_csv_text, require_names

NAME = "signatures.csv"
# What upstream puts before each cell type in the table that it exports.
_UPSTREAM_PREFIX = "means_per_cluster_mu_fg_"
# What a spreadsheet makes of genes such as MARCH1 and SEPT7.
_DATE = r"(?i)\d{1,2}[-. ]+[a-zä]{3}$|(?:feb|mar|apr|sep|oct|nov|dec)[- ]\d\d$|\d+[-/.]\d+[-/.]\d+"
# The names of columns of numbers that describe a gene, or that sum up its row.
_NO_CELL_TYPE = re.compile(
    r"(?:(?:entrez|ncbi|hgnc|mgi)[ _.]?(?:gene)?|gene|feature)[ _.]?(?:ids?)?|id|index|unnamed: \d+"
    r"|chr|chrom|chromosome|(?:gene[ _.]?)?(?:start|end|length)"
    r"|(?:grand |row[ _.]?|base)?(?:total|sum|mean|average|avg|median|max|min)s?(?:[ _.](?:expr(?:ession)?|counts?))?"
    r"|p[ _.-]?val(?:ue)?s?(?:_adj)?|padj|fdr|n_cells|n_counts|(?:dispersions|variances)(?:_norm)?",
    re.IGNORECASE,
)
_GENE_NAMES = re.compile(r"genes?|(?:gene[ _.]?)?(?:symbol|name)s?", re.IGNORECASE)
# A column is the others' sum or mean if it differs from that by under this share, which leaves room for rounding.
_ROUNDING = 0.02
# A column of whole numbers that is this many times larger than a typical one holds ids or lengths.
_TIMES_TOO_LARGE = 100
_ADVICE = "List the genes' column and then the cell types with --columns"


def write(run: Run, signatures: pd.DataFrame) -> None:
    """Write the signatures, of shape (genes, cell types), so that ``read`` returns them exactly."""
    write_table(run, NAME, signatures.reset_index(names=signatures.index.name or "", allow_duplicates=True))


def _choose_columns(table: Table, header: list[str]) -> list[int]:
    """Return the column of the genes, and then those of the cell types."""
    places = sorted({*table.filled, *(place for place, name in enumerate(header) if name)})
    # R writes NA for each mean of a cell type that has no cells. That is a missing value, and no text.
    texts = [place for place in table.filled if table.is_text(place) and not table.rows[place].eq("NA").all()]
    genes = first = places[0]
    # The first column may be a cell type, the numbers of the rows, or ids beside the genes' names.
    if texts and first not in texts:
        is_id = _NO_CELL_TYPE.fullmatch(header[first] or "index") and _GENE_NAMES.fullmatch(header[texts[0]])
        if is_id or (as_numbers(table.rows[first]) % 1 > 0).any() or table.counts_rows(first):
            genes = texts[0]
    places = [p for p in places if p != genes and (header[p] or not (p == first or table.counts_rows(p)))]
    others = [place for place in places if place in texts or _NO_CELL_TYPE.fullmatch(header[place])]
    if others:
        print(f"Left out, as no cell types: the columns {', '.join(header[place] for place in others)}.")
    return [genes, *(place for place in places if place not in others)]


def _refuse_other_measures(values: np.ndarray, cell_types: pd.Index) -> None:
    """Refuse a column whose name could be a cell type's, but whose numbers could not."""
    totals = values.sum(0, dtype=float)
    # With a column of sums, each row adds up to twice that. With one of means, the row's mean is still that.
    for measure, expected in {"sum": values.sum(1) / 2, "mean": values.mean(1)}.items():
        place = np.abs(totals - expected.sum(dtype=float)).argmin()
        is_same = np.abs(values[:, place] - expected).sum() < _ROUNDING * totals[place]
        if len(cell_types) > 2 and np.ptp(expected) and is_same:
            raise ValueError(
                f"its column {cell_types[place]!r} is the {measure} of the others, and so seems to be no cell type. "
                f"{_ADVICE}"
            )
    is_whole = (values % 1 == 0).all(0)
    if not is_whole.all() and (is_odd := is_whole & (totals > _TIMES_TOO_LARGE * np.median(totals[~is_whole]))).any():
        raise ValueError(f"its column {cell_types[is_odd][0]!r} holds large whole numbers, such as ids. {_ADVICE}")


def _parse(table: Table, columns: Sequence[str]) -> pd.DataFrame:
    header = [from_csv_text(name) for name in table.above[-1]]
    header += [""] * (table.filled[-1] + 1 - len(header))
    genes, *places = table.places(header, columns) if columns else _choose_columns(table, header)
    require_at_most("the number of its columns, which must be cell types,", len(places), MAX_CELL_TYPES)
    names, cell_types = table.text(genes), pd.Index([header[p].removeprefix(_UPSTREAM_PREFIX) for p in places], object)
    if not places or all(re.fullmatch(r"\d+[.,]\d+(e[-+]\d+)?", name) and len(name) > 4 for name in cell_types):
        raise ValueError("it needs a header of cell types, and a row for each gene that starts with its name")
    if "\N{REPLACEMENT CHARACTER}" in "".join([*cell_types, *names]):
        raise ValueError('its names are not text in UTF-8. In Excel, save it as "CSV UTF-8"')
    require_names(cell_types, "cell type")
    if cell_types.has_duplicates:
        raise ValueError(f"it has two columns for {cell_types[cell_types.duplicated()][0]!r}")
    values = table.numbers(places, cell_types, "float32")
    for row, column in np.argwhere(values < 0)[:1]:
        raise ValueError(
            f"in line {table.rows.index[row]}, {cell_types[column]} is {values[row, column]:g}. Signatures are mean "
            "counts: numbers of 0 or more, on a linear scale"
        )
    if not values.any(0).all():
        raise ValueError(f"all values of {cell_types[~values.any(0)][0]} are zero")
    if not columns:
        _refuse_other_measures(values, cell_types)
    if len(dates := names[names.str.match(_DATE)]):
        print(f"Left out: {len(dates)} genes whose names a spreadsheet has turned into dates, such as {dates[0]}.")
    return pd.DataFrame(values, names, cell_types)


def read(path: Path, columns: Sequence[str] = ()) -> pd.DataFrame:
    """Return the table that ``write`` was given, even if a spreadsheet or R has saved it since.

    Args:
        path: The file.
        columns: What ``--columns`` lists: the column of the genes, and then those of the cell types.

    Raises:
        ValueError: If a value is missing, negative or ambiguous, or the file is no such table.
    """
    require_memory(f"Reading {path}", 3 * path.stat().st_size, "Give a table of genes by cell types.")
    try:
        return _parse(read_table(path, has_header=True), columns)
    except ValueError as error:
        raise ValueError(f"--signatures: cannot use {path}: {str(error).strip().removesuffix('.')}.") from error
