"""Choose the columns of a table that has one point in each row."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from .._shared.tables import NUMBER, Table, as_numbers, read_table

POSITION = ("x", "y", "z")
NORMAL = ("nx", "ny", "nz")
# The names of ParaView, of napari and scikit-image (whose first axis is z), and of surveyors.
_OTHER_NAMES = {
    "x": "points 0|(axis|centroid) 2|east(ing)?",
    "y": "points 1|(axis|centroid) 1|north(ing)?",
    "z": "points 2|(axis|centroid) 0|elev(ation)?|height",
}
# MATLAB counts from 1, and its first axis is x.
_MATLAB_NAMES = {f"Centroid_{number}": f"Centroid_{axis}" for number, axis in enumerate(POSITION, 1)}
# What a column's name may be, once it is in lower case with spaces between its words. Better matches come first.
_NAME_PATTERNS = {
    **{axis: (axis, rf"(?!.*\bnorm)(.* )?(pos|position|coord)?{axis}( .*)?", _OTHER_NAMES[axis]) for axis in POSITION},
    **{
        f"n{axis}": (rf"(n|norm|normal|normals) ?{axis}|{axis} norm(al)?|normals {number}",)
        for number, axis in enumerate(POSITION)
    },
    "part": ("part", r"(.* )?(part|label|class|classification|seg|segment)( .*)?"),
}
# The names of columns that are certainly no coordinates.
_NO_POSITION = re.compile(
    r"(.* )?(id|index|nb|no|number|label|class|part|time|t|frame|red|green|blue|n ?[xyz]|normals?"
    r"|area|volume|vol|surface|size|radius|diameter|intensity)( .*)?"
)
_SUMMARY = re.compile(r"(grand )?total:?|sum|mean|average", re.IGNORECASE)
# The mean can come above a few other rows, as it does above ImageJ's SD, Min and Max.
_SUMMARY_ROWS = 5
# A table with more columns than this, and fewer rows than columns, probably has a point in each column.
_MAX_LIKELY_COLUMNS = 32


def _read_array(path: Path) -> Table:
    """Return the rows of a ``.npy`` file, numbered from 1, with the names of its fields as their header."""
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
    return Table(pd.DataFrame(rows, index=range(1, len(rows) + 1)), [list(names)] if names else [])


def _words(header: list[str]) -> list[str]:
    """Return the columns' names in lower case, with spaces between their words, and the axes of space from 0 to 2."""
    if "Centroid_0" not in header:
        header = [_MATLAB_NAMES.get(name, name) for name in header]
    # A capital after a small letter starts a word, as in CentroidX. What is in brackets is a unit.
    spaced = [re.sub("([a-z])([A-Z])", r"\1 \2", re.sub(r"\[.*?\]|\(.*?\)", "", name)) for name in header]
    words = [" ".join(re.findall(r"[^\W_]+", name.lower())) for name in spaced]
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
                first, second = (header[place] for place in found[:2])
                raise ValueError(f"its columns {first!r} and {second!r} could each be {name}. Choose with --columns")
            if found:
                places[name] = found[0]
                break
    if set(POSITION) <= set(places):
        axes = [places[axis] for axis in POSITION]
        # Beside x and y, neither "uncertainty z" nor the height that goes with a width is a coordinate.
        has_other_name = any(re.fullmatch(_OTHER_NAMES[axis], words[places[axis]]) for axis in POSITION)
        is_size = words[places["z"]] == "height" and "width" in words
        if is_size or not (has_other_name or axes in _lettered_columns(words)):
            names = ", ".join(header[place] for place in axes)
            raise ValueError(f"it is unclear whether {names} are x, y, z. Choose the columns with --columns")
    return places


def _refuse_split_numbers(rows: pd.DataFrame, named: int, x: int) -> None:
    """Refuse numbers past the ``named`` columns, as when commas both separate the cells and mark the decimals."""
    for place in rows.columns[named:]:
        has_number = as_numbers(rows[place]).notna()
        is_unnamed_column = has_number.all() and (as_numbers(rows[x]) % 1 != 0).any()
        if has_number.any() and not is_unnamed_column:
            raise ValueError(f"line {has_number.idxmax()} has more cells than the {named} that its header names")


def _by_order(table: Table, header: list[str], wanted: Sequence[str]) -> list[int]:
    """Return the first columns of numbers, unless there is a sign that others are meant. ``header`` may be empty."""
    numeric = [place for place in table.filled if not table.is_text(place)]
    if len(numeric) > len(wanted) and (header[:1] == [""] or table.counts_rows(numeric[0])):
        del numeric[0]
    needs = f"it has {len(numeric)} columns of numbers, and needs {', '.join(wanted)}"
    if len(numeric) < len(wanted):
        raise ValueError(needs)
    # Columns after the position are harmless, but they leave in doubt which ones hold the normal and the part.
    if len(wanted) > len(POSITION) and len(numeric) > len((*POSITION, *NORMAL, "part")):
        raise ValueError(f"{needs}. Choose them with --columns")
    # A title is no header, though it may split into cells too.
    words = _words(header) if len(header) > numeric[-1] and not any(map(NUMBER.fullmatch, header)) else []
    named, lettered = _named_columns(header, wanted) if words else {}, _lettered_columns(words)
    if len(lettered) == 1 and sorted(lettered[0]) == numeric[:3]:
        named = dict(zip(POSITION, lettered[0], strict=True)) | named
    if set(POSITION) <= set(named):
        unnamed = [place for place in numeric if place not in named.values()]
        if NORMAL[0] in wanted and NORMAL[0] not in named and words[unnamed[0]] in ("r", "red"):
            raise ValueError("its header names colours, but no normals nx, ny and nz. Choose columns with --columns")
        return [named[name] if name in named else unnamed.pop(0) for name in wanted]
    chosen, others = numeric[: len(wanted)], numeric[len(wanted) :]
    if words:
        is_other = {place: bool(_NO_POSITION.fullmatch(words[place])) for place in numeric}
        is_clear = not any(is_other[place] for place in chosen[:3]) and all(is_other[place] for place in others)
    else:
        # Whole numbers before three columns of fractions are more likely to be identifiers than positions.
        are_whole = ((as_numbers(table.columns[place]).dropna() % 1 == 0).all() for place in numeric[:4])
        is_clear = not (others and next(are_whole) and not any(are_whole))
    if not is_clear:
        columns = ", ".join(header) if words else "its columns"
        raise ValueError(f"it is unclear which of {columns} are {', '.join(wanted)}. Choose them with --columns")
    return chosen


def _headers(table: Table) -> list[list[str]]:
    """Return the lines that could be the header, from the nearest to the rows. Without any, that is an empty one."""
    return [cells for cells in reversed(table.above) if len(cells) >= 3] or [[]]


def _listed_columns(table: Table, wanted: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Return the columns that ``--columns`` lists."""
    given = table.places(max(_headers(table), key=lambda cells: len({*cells} & {*columns})), columns)
    # The list that a segmenter was trained with also serves for files that lack the parts.
    if len(given) not in (len(wanted), len(wanted) + (wanted[-1] == NORMAL[-1])):
        raise ValueError(f"--columns lists {len(given)} columns, but must list those of {', '.join(wanted)}")
    return given[: len(wanted)]


def _as_in_training(table: Table, wanted: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Return the columns that a training listed, or else, in a table that lacks them, the usual ones."""
    try:
        # A new table need not have the segmenter's parts.
        places = _listed_columns(table, wanted, columns[: len(wanted)])
    except ValueError:
        return _choose_columns(table, wanted)
    header = _headers(table)[0]
    if columns[0] not in header and (lettered := _lettered_columns(_words(header))) and places[:3] not in lettered:
        raise ValueError(
            f"the model was trained with --columns {','.join(columns)}, but its header suggests others. "
            f"Choose from {', '.join(header)} with --columns"
        )
    return places


def _choose_columns(table: Table, wanted: Sequence[str]) -> list[int]:
    """Return the wanted columns by their names, or else by their order."""
    for header in _headers(table):
        places = _named_columns(header, wanted)
        if len(places) == len(wanted):
            _refuse_split_numbers(table.rows, len(header), places["x"])
            return [places[name] for name in wanted]
        if len(places.keys() & set(POSITION)) == 2:
            missing = next(name for name in POSITION if name not in places)
            raise ValueError(f"its header names no column {missing}. Choose from {', '.join(header)} with --columns")
    return _by_order(table, _headers(table)[0], wanted)


def _without_counts(table: Table) -> Table:
    """Check the number of points above the rows, if there is one. A ``.pts`` file has one above each of its scans."""
    declared = [int(cells[0]) for cells in table.above if cells[0].isdecimal() and not any(cells[1:])][-1:]
    if not declared:
        return table
    is_count = table.rows.iloc[:, 1:].isna().all(axis=1).to_numpy().copy()
    counts = as_numbers(table.rows[0][is_count])
    is_count[is_count] = is_whole = (counts % 1 == 0).to_numpy()
    found = np.diff([-1, *np.flatnonzero(is_count), len(is_count)]) - 1
    for scan, (expected, held) in enumerate(zip([*declared, *counts[is_whole].astype(int)], found, strict=True), 1):
        if expected != held:
            subject = f"its scan {scan}" if len(found) > 1 else "it"
            raise ValueError(f"{subject} declares {expected:,} points, but holds {held:,}")
    return dataclasses.replace(table, rows=table.rows[~is_count])


def read_points(
    source: Path | pd.DataFrame,
    wanted: Sequence[str] = POSITION,
    columns: Sequence[str] = (),
    trained_with: Sequence[str] = (),
) -> np.ndarray:
    """Read some columns of a table of points.

    Args:
        source: A DataFrame, a ``.npy`` file, or text. Titles, comments, a header and a line with the number of points
            may come first.
        wanted: The columns, from x, y, z, nx, ny, nz and part. If no header names them, they must come in this order.
        columns: The file's names or numbers for those columns, as ``--columns`` lists them.
        trained_with: The same from a model's training. They serve only without ``columns``, and if the table has them.

    Returns:
        Finite float64 values of shape (points, len(wanted)).

    Raises:
        ValueError: If the file holds no such table, or another number of points than it declares.
    """
    is_array = isinstance(source, Path) and source.suffix.lower() == ".npy"
    if isinstance(source, Path):
        table = _without_counts(_read_array(source) if is_array else read_table(source))
    else:
        rows = source.set_axis(range(source.shape[1]), axis=1).set_axis(range(1, len(source) + 1))
        table = Table(rows, [list(map(str, source.columns))])
    if table.rows.empty or not table.filled:
        raise ValueError("it has no points")
    length, width = len(table.rows), table.filled[-1] + 1
    if not table.above and length == len(wanted) and width > (length if is_array else _MAX_LIKELY_COLUMNS):
        turned = table.rows.iloc[:, :width].T.set_axis(range(length), axis=1).set_axis(range(1, width + 1))
        table = dataclasses.replace(table, rows=turned)
    elif not table.above and width > max(length, _MAX_LIKELY_COLUMNS):
        raise ValueError(f"it has {length} rows and {width} columns, but must have a row for each point")
    texts = [column.iloc[-_SUMMARY_ROWS:] for column in table.columns if not pd.api.types.is_numeric_dtype(column)]
    for line, *cells in zip(table.rows.index[-_SUMMARY_ROWS:], *texts, strict=True):
        if summaries := [cell for cell in cells if _SUMMARY.fullmatch(str(cell))]:
            raise ValueError(f"line {line} is a row of {summaries[0]!r}, and not a point. Remove all such rows")
    if columns:
        return table.numbers(_listed_columns(table, wanted, columns), wanted)
    places = _as_in_training(table, wanted, trained_with) if trained_with else _choose_columns(table, wanted)
    return table.numbers(places, wanted)
