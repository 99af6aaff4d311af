"""The table of signatures, with a row for each gene and a column for each cell type."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from .._limits import MAX_CELL_TYPES, require_at_most, require_memory
from .._numbers import as_numbers, counts_rows, refuse_thousands_commas
from .._run import Run
from .._text import csv_text, from_csv_text, require_names, separator_of

NAME = "signatures.csv"
# What upstream puts before each cell type in the table that it exports.
_UPSTREAM_PREFIX = "means_per_cluster_mu_fg_"
# What a spreadsheet makes of genes such as MARCH1 and SEPT7.
_DATE = r"\d{1,2}[-. ][A-Za-z]{3}|[A-Za-z]{3}[- ]\d\d$|\d+[-/.]\d+[-/.]\d+"


def write(run: Run, signatures: pd.DataFrame) -> None:
    """Write the signatures, of shape (genes, cell types), so that a spreadsheet takes no name for a formula."""
    is_ascii = "".join([*signatures.index, *signatures.columns]).isascii()
    with run.file(NAME) as path:
        # Excel reads UTF-8 only after a byte-order mark.
        table = signatures.rename(index=csv_text, columns=csv_text)
        table.to_csv(path, encoding="utf-8" if is_ascii else "utf-8-sig")


def _cells(path: Path) -> pd.DataFrame:
    """Return the cells as text, indexed by line, from the header on and without empty rows and columns."""
    require_memory(f"Reading {path}", 10 * path.stat().st_size, "Give a table of genes by cell types.")
    try:
        text = path.read_text("utf-8-sig")
        lines = [line for line in text.splitlines() if re.search(r"\w", line)]
        separator = separator_of(lines[len(lines) // 2])
    except (UnicodeDecodeError, IndexError, csv.Error) as error:
        raise ValueError('it is not a table in UTF-8. In Excel, save it as "CSV UTF-8"') from error
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = {}
    for row in reader:
        rows[reader.line_num] = [cell.strip() for cell in row]
    # A row with fewer cells is empty, a title or a note. The header of a single cell type is as short.
    full = [line for line, row in rows.items() if sum(map(bool, row)) > 1 or (any(row) and not row[0])]
    if len(full) < 2:
        raise ValueError("it needs a header of cell types, and a row for each gene")
    rows = {line: row for line, row in rows.items() if full[0] <= line <= full[-1] and any(row)}
    header, *body = rows.values()
    if len(header) + 1 == min(map(len, body)) and all(row[-1] for row in body):
        # R's write.table gives the genes no heading.
        header.insert(0, "")
    cells = pd.DataFrame(list(rows.values()), list(rows), dtype=object).fillna("")
    cells = cells.loc[:, (cells != "").any()]
    # A title can fill several cells, but not as many as the header does.
    is_wide = (cells != "").sum(axis=1) >= cells.shape[1] - 2
    return cells.loc[is_wide.idxmax() :]


def _parse(cells: pd.DataFrame) -> pd.DataFrame:
    header, body = cells.iloc[0], cells.iloc[1:]
    numbers = body.apply(as_numbers).astype(float)
    if (numbers.iloc[:, 0] % 1 > 0).any() and (is_text := numbers.isna().all()).any():
        # The genes are not in the first column.
        order = [is_text.idxmax(), *numbers.columns.drop(is_text.idxmax())]
        header, body, numbers = header[order], body[order], numbers[order]
    if counts_rows(numbers.iloc[:, 0]) and numbers.iloc[:, 1].isna().all():
        header, body, numbers = header.iloc[1:], body.iloc[:, 1:], numbers.iloc[:, 1:]
    names = body.iloc[:, 0].map(from_csv_text)
    # A column with text and no number is a note, such as the genes' symbols.
    columns = [key for key in body.columns[1:] if numbers[key].notna().any() or not body[key].str.len().any()]
    if notes := [header[key] for key in body.columns[1:] if key not in columns]:
        print(f"Skipped (columns without numbers): {', '.join(notes)}")
    require_at_most("the number of its columns, which must be cell types,", len(columns), MAX_CELL_TYPES)
    cell_types = pd.Index([from_csv_text(header[key]).removeprefix(_UPSTREAM_PREFIX) for key in columns], object)
    if not len(columns) or all(re.fullmatch(r"\d+[.,]\d+", name) and len(name) > 4 for name in cell_types):
        raise ValueError("it needs a header of cell types, and a row for each gene that starts with its name")
    require_names(cell_types, "cell type")
    if cell_types.has_duplicates:
        raise ValueError(f"it has two columns for {cell_types[cell_types.duplicated()][0]!r}")
    values = numbers[columns].to_numpy()
    for row, column in np.argwhere(~((values >= 0) & (values <= np.finfo("float32").max)))[:1]:
        raise ValueError(
            f"line {body.index[row]} has {body[columns].iloc[row, column]!r} for {cell_types[column]}. Signatures are "
            "mean counts: plain numbers of 0 or more, on a linear scale"
        )
    refuse_thousands_commas(body[columns])
    if not values.any(0).all():
        raise ValueError(f"all values of {cell_types[~values.any(0)][0]} are zero")
    if len(dates := names[names.str.match(_DATE)]):
        print(f"Warning: a spreadsheet has turned {len(dates)} genes into dates, such as {dates.iloc[0]}.")
    return pd.DataFrame(values.astype("float32"), pd.Index(names.to_numpy(), object), cell_types)


def read(path: Path) -> pd.DataFrame:
    """Return the table that ``write`` was given, even if a spreadsheet or R has saved it since.

    Raises:
        ValueError: If a value is missing, negative or ambiguous, or the file is no such table.
    """
    try:
        return _parse(_cells(path))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"--signatures: cannot use {path}: {str(error).removesuffix('.')}.") from error
