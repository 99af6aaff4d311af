"""Read a table with one point in each row, and choose its columns by name."""

import csv
import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from .._numbers import as_numbers, counts_rows, refuse_thousands_commas
from .._text import separator_of

POSITION = ("x", "y", "z")
# The names of ParaView, of napari and scikit-image (whose first axis is z), and of surveyors.
_OTHER_NAMES = {
    "x": "points 0|(axis|centroid) 2|easting",
    "y": "points 1|(axis|centroid) 1|northing",
    "z": "points 2|(axis|centroid) 0|elevation|height",
}
# What a column's name may be, once it is in lower case with spaces between its words. Better matches come first.
_NAME_PATTERNS = {
    **{axis: (axis, rf"(?!.*\bnorm)(.* )?(pos|position|coord)?{axis}( .*)?", _OTHER_NAMES[axis]) for axis in POSITION},
    **{f"n{axis}": (rf"(n|norm|normal|normals) ?{axis}|{axis} norm(al)?",) for axis in POSITION},
    "part": ("part", r"(.* )?(part|label|class|classification|seg|segment)( .*)?"),
}
# The names of columns that are certainly no coordinates.
_NO_POSITION = re.compile(
    r"(.* )?(id|index|nb|no|number|label|class|time|t|frame"
    r"|area|volume|vol|surface|size|radius|diameter|intensity)( .*)?"
)
_NUMBER = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
# The mark that starts a comment. A colour such as #ff0000 is not one, nor is a spreadsheet's #N/A or #REF!.
_COMMENT = re.compile(r"\s*(?:#(?![0-9A-Fa-f]{6}\b|N/A|[A-Z/0]+[!?])|//|%)+")
# Digits in groups, as in "1,234.5" or "1 234". Such a cell is no number, but neither is it a name.
_GROUPED_DIGITS = r"[-+−]?[\d.,]+(\s+[-+−]?[\d.,]+)*"
_SUMMARY = re.compile(r"(grand )?total:?|sum|mean|average", re.IGNORECASE)
_MAX_LINES_ABOVE = 200
# The table is as wide as the widest of its header and this many rows. Shorter rows end in empty cells.
_ROWS_FOR_WIDTH = 20
# A table with more columns than this, and fewer rows than columns, probably has a point in each column.
_MAX_LIKELY_COLUMNS = 32


def _cells(line: str, separator: str) -> list[str]:
    """Split a line from the top of a file, without a comment's mark or units in brackets."""
    line = re.sub(rf"^{_COMMENT.pattern}|\[.*?\]|\(.*?\)", "", line.replace("\t", " ") if separator == " " else line)
    cells = next(csv.reader([line.strip(" \n")], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _is_point(line: str, separator: str) -> bool:
    """Return whether a line is a row of the table, be it an incomplete one, and no title, count or header."""
    is_number = [bool(_NUMBER.fullmatch(cell)) for cell in _cells(line, separator)]
    # If spaces separate the cells, a title such as "Scan 3 of 12" splits into cells too.
    needed = 3 if separator == " " and len(is_number) > 3 else 2
    return not _COMMENT.match(line) and sum(is_number) >= needed


def _is_pandas_header(line: str, next_line: str) -> bool:
    """Return whether a line is ``0,1,2`` or ``,0,1,2``, as pandas heads columns that have no names."""
    cells = line.strip().removeprefix(",").split(",")
    return cells == [str(number) for number in range(len(cells))] and (line.startswith(",") or "." in next_line)


def _separator(top: list[str]) -> str:
    """Return the separator of a row from the top of a file. A space stands for any blanks."""
    rows = [line.strip() for line in top if re.search(r"\d\D+\d+\D+\d", line) and not _COMMENT.match(line)]
    separator = separator_of(row := rows[len(rows) // 2])
    # Aligned columns can have both spaces and tabs between their numbers.
    return " " if separator == "\t" and re.search(r"\.\d\S* +[-+\d]", row) else separator


def _read_text(path: Path) -> tuple[pd.DataFrame, list[list[str]]]:
    """Return a text file's rows, indexed by their line numbers, and the cells of the lines above them."""
    # Only numbers and the columns' names matter, so text in another 8-bit encoding does no harm.
    with path.open(encoding="utf-8-sig", errors="replace") as text:
        top = list(itertools.islice(text, _MAX_LINES_ABOVE))
        try:
            separator = _separator(top)
            start = next(number for number, line in enumerate(top) if _is_point(line, separator))
        except (csv.Error, IndexError, StopIteration) as error:
            raise ValueError(
                "it has no row of x, y and z. It must be text in UTF-8, with one kind of separator between the numbers"
            ) from error
        start += _is_pandas_header(top[start], "".join(top[start + 1 : start + 2]))
        text.seek(0)
        table = pd.read_csv(
            text,
            sep=r"\s+" if separator == " " else separator,
            names=range(max(len(_cells(line, separator)) for line in top[: start + _ROWS_FOR_WIDTH])),
            index_col=False,
            skiprows=start,
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    table.index += start + 1
    if not pd.api.types.is_numeric_dtype(table[0]):
        table = table[~table[0].astype(str).str.match(_COMMENT.pattern)]
    # A comment of one number, such as a year, is not the number of points.
    above = [line for line in top[:start] if not re.fullmatch(rf"{_COMMENT.pattern}\s*\d+\s*", line)]
    return table.dropna(how="all"), [_cells(line, separator) for line in above]


def _read_array(path: Path) -> tuple[pd.DataFrame, list[list[str]]]:
    """Return the rows of a ``.npy`` file, numbered from 1, and the names of its fields if it has any."""
    try:
        # Memory-mapping the file checks that it is as long as its header declares.
        array = np.array(np.lib.format.open_memmap(path, "r"))
    except ValueError as error:
        raise ValueError(f"it is cut short, or is not an array of numbers saved by NumPy ({error})") from error
    names = array.dtype.names
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != (1 if names else 2) or array.dtype.kind not in "iufV":
        raise ValueError(f"it must have a row of numbers for each point, but is {array.dtype} of shape {array.shape}")
    columns = [array[name] for name in names] if names else array.T
    rows = np.asarray(columns, "float64").T
    return pd.DataFrame(rows, index=range(1, len(rows) + 1)), [list(names)] if names else []


def _is_text(column: pd.Series) -> bool:
    """Return whether a column holds names or the like, and not one number."""
    if pd.api.types.is_numeric_dtype(column):
        return column.dtype == bool
    return not (as_numbers(column).notna().any() or column.astype(str).str.fullmatch(_GROUPED_DIGITS).any())


def _words(header: list[str]) -> list[str]:
    """Return the columns' names in lower case, with spaces between their words, and the axes of space from 0 to 2."""
    # A capital after a small letter starts a word, as in CentroidX.
    words = [" ".join(re.findall(r"[^\W_]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower())) for name in header]
    # napari and scikit-image put time and channels before z, y and x.
    axes = [re.fullmatch(r"(axis|centroid) (\d)", text) for text in words]
    before_z = max([2, *(int(axis[2]) for axis in axes if axis)]) - 2
    return [f"{axis[1]} {int(axis[2]) - before_z}" if axis else text for axis, text in zip(axes, words, strict=True)]


def _lettered_columns(words: list[str]) -> list[list[int]]:
    """Return the places of each three names that differ only in an x, a y and a z, as CX, CY and CZ do, but normals."""
    spellings = (
        [f"{text[: letter.start()]}{axis}{text[letter.end() :]}" for axis in POSITION]
        for text in words
        if not re.fullmatch(_NAME_PATTERNS["nx"][0], text)
        for letter in re.finditer("x", text)
    )
    return [[words.index(name) for name in names] for names in spellings if set(names) <= set(words)]


def _named_columns(header: list[str], wanted: Sequence[str]) -> dict[str, int]:
    """Return the place in ``header`` of each wanted column that it names."""
    words, places = _words(header), {}
    for name in wanted:
        for pattern in _NAME_PATTERNS[name]:
            found = [place for place, text in enumerate(words) if re.fullmatch(pattern, text)]
            if len(found) > 1:
                raise ValueError(f"its columns {header[found[0]]!r} and {header[found[1]]!r} could each be {name}")
            if found:
                places[name] = found[0]
                break
    return places


def _refuse_split_numbers(table: pd.DataFrame, named: int, x: int) -> None:
    """Refuse numbers past the ``named`` columns, as when commas both separate the cells and mark the decimals."""
    for place in table.columns[named:]:
        has_number = as_numbers(table[place]).notna()
        is_unnamed_column = has_number.all() and (as_numbers(table[x]) % 1 != 0).any()
        if has_number.any() and not is_unnamed_column:
            raise ValueError(f"line {has_number.idxmax()} has more cells than the {named} that its header names")


@functools.cache
def _say_once(line: str) -> None:
    """Print a line, but not again for each file of a data set."""
    print(line, flush=True)


def _first_measurements(table: pd.DataFrame, filled: list[int], header: list[str], wanted: Sequence[str]) -> list[int]:
    """Return the first of the ``filled`` columns that hold measurements, where ``header`` does not name all."""
    numeric = [place for place in filled if not _is_text(table[place])]
    if len(numeric) > len(wanted) and (header[:1] == [""] or counts_rows(table[numeric[0]])):
        del numeric[0]
    # Extra columns after x, y and z are harmless, but with labels they leave in doubt which column holds those.
    if len(numeric) < len(wanted) or len(numeric) > len(wanted) > len(POSITION):
        raise ValueError(f"it has {len(numeric)} columns of numbers, and needs {', '.join(wanted)}")
    if len(position := _named_columns(header, POSITION)) == len(POSITION):
        return [*position.values(), *(place for place in numeric if place not in position.values())][: len(wanted)]
    # A title is no header, though it may split into cells too.
    names_columns = len(header) == filled[-1] + 1 and not any(map(_NUMBER.fullmatch, header))
    chosen, words = numeric[: len(wanted)], _words(header) if names_columns else []
    lettered = _lettered_columns(words)
    for places in lettered:
        if sorted(places) == chosen[: len(POSITION)]:
            return places + chosen[len(POSITION) :]
    if len(numeric) > len(wanted):
        are_whole = [(as_numbers(table[place]).dropna() % 1 == 0).all() for place in numeric[: len(wanted) + 1]]
        # Whole numbers before three columns of fractions are more likely to be identifiers than positions.
        starts_with_identifiers = are_whole[0] and not any(are_whole[1:])
        names_another_measure = any(_NO_POSITION.fullmatch(text) for place, text in enumerate(words) if place in chosen)
        if starts_with_identifiers or names_another_measure or lettered:
            columns = ", ".join(header) or "its columns"
            raise ValueError(f"it is unclear which of {columns} are the position. Name them x, y and z in a header")
        if len(header) > numeric[-1] and not header[chosen[0]].isdecimal():
            _say_once(f"No columns are named x, y and z, so these are used: {', '.join(header[i] for i in chosen)}")
    return chosen


def _choose_columns(table: pd.DataFrame, above: list[list[str]], wanted: Sequence[str]) -> list[int]:
    """Return the wanted columns by their names or, if no header has those, by their order."""
    headers = [cells for cells in above if len(cells) >= 3]
    filled = np.flatnonzero(table.notna().to_numpy().any(0)).tolist()
    for header in reversed(headers):
        places = _named_columns(header, wanted)
        if len(places) == len(wanted):
            # R writes no name for its first column, which names the rows.
            shift = filled[-1] == len(header) and (_is_text(table[0]) or counts_rows(table[0]))
            _refuse_split_numbers(table, len(header) + shift, places["x"] + shift)
            return [places[name] + shift for name in wanted]
        if len(places.keys() & set(POSITION)) == 2:
            missing = next(name for name in POSITION if name not in places)
            raise ValueError(f"its header names no column {missing}: it has {', '.join(header)}")
    return _first_measurements(table, filled, headers[-1] if headers else [], wanted)


def _checked_values(table: pd.DataFrame, wanted: Sequence[str], row_word: str) -> np.ndarray:
    """Return the chosen columns as numbers, or name the first cell that is not a finite one."""
    values = np.column_stack([as_numbers(table[place]).to_numpy("float64") for place in table])
    for row, column in np.argwhere(~np.isfinite(values))[:1]:
        cell = table.iat[row, column]
        found = "is empty or NaN" if pd.isna(cell) else f"is {str(cell)!r}, which is not a finite number"
        raise ValueError(f"in {row_word} {table.index[row]}, {wanted[column]} {found}")
    refuse_thousands_commas(table)
    return values


def read_table(path: Path, wanted: Sequence[str] = POSITION) -> np.ndarray:
    """Read some columns of a table of points.

    Args:
        path: A ``.npy`` file, or text. Titles, comments, a header and a line with the number of points may come first.
        wanted: The columns, from x, y, z, nx, ny, nz and part. If no header names them, they must come in this order.

    Returns:
        Finite float64 values of shape (points, len(wanted)).

    Raises:
        ValueError: If the file holds no such table, or another number of points than it declares.
    """
    is_array = path.suffix.lower() == ".npy"
    table, above = _read_array(path) if is_array else _read_text(path)
    rows, columns = table.shape
    if not above and rows == len(wanted) and columns > (rows if is_array else _MAX_LIKELY_COLUMNS):
        table = pd.DataFrame(table.dropna(axis=1, how="all").to_numpy().T).rename(index=lambda row: row + 1)
    elif not above and columns > max(rows, _MAX_LIKELY_COLUMNS):
        raise ValueError(f"it has {rows} rows and {columns} columns, but must have a row for each point")
    for cells in above:
        if len(cells) == 1 and cells[0].isdecimal() and int(cells[0]) != len(table):
            raise ValueError(f"it declares {int(cells[0]):,} points, but holds {len(table):,}")
    if table.empty:
        raise ValueError("it has no points")
    if summaries := [cell for cell in table.iloc[-1] if _SUMMARY.fullmatch(str(cell))]:
        raise ValueError(f"line {table.index[-1]} is a row of {summaries[0]!r}, and not a point. Remove it")
    return _checked_values(table[_choose_columns(table, above, wanted)], wanted, "row" if is_array else "line")
