"""Choose the columns of Space Ranger's and Xenium's tables of positions, which users often save again."""

import gzip
import io
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ..._shared.tables import as_numbers, read_table

SPOT_AXES, XENIUM_AXES = ["pxl_col_in_fullres", "pxl_row_in_fullres"], ["x_centroid", "y_centroid"]
# Before its release 2.0, Space Ranger wrote these in this order, with no header.
_SPOT_COLUMNS = ["barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres"]
# Other steps tell from these that the locations are cells.
_AREAS = ("cell_area", "nucleus_area")
# Seurat's names for them.
_OTHER_NAMES = dict(zip(["barcodes", "tissue", "row", "col", "imagerow", "imagecol"], _SPOT_COLUMNS, strict=True))


def _header(cells: list[str], columns: Sequence[str]) -> list[str]:
    """Return a header in which ``columns`` have their usual spelling, whatever their case and their spaces."""
    plain = [re.sub(r"[\W_]+", "_", cell.lower()).strip("_") for cell in cells]
    usual = [name if _OTHER_NAMES.get(name) in plain else _OTHER_NAMES.get(name, name) for name in plain]
    return [name if name in (*columns, *_AREAS) else cell for name, cell in zip(usual, cells, strict=True)]


def _read_text(path: Path, columns: Sequence[str], measures: Sequence[str]) -> pd.DataFrame:
    """Return a table with its ids in ``columns[0]``. The columns ``measures`` must hold numbers."""
    table = read_table(path)
    filled, headers = table.filled, [_header(cells, columns) for cells in table.above]
    header = max(headers, key=lambda names: len({*names} & {*columns}), default=[])
    if not set(measures) <= set(header):
        # Only the order tells the columns apart, so a header may name none of them in another place.
        by_order = dict(zip(filled, columns, strict=False))
        is_moved = any(name in columns and by_order.get(place) != name for place, name in enumerate(header))
        if columns != _SPOT_COLUMNS or len(filled) != len(columns) or is_moved:
            raise ValueError(f"it must have the columns {', '.join(columns)}")
        header = [by_order.get(place, "") for place in range(filled[-1] + 1)]
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise ValueError(f"it has two columns {repeated[0]}")
    ids = header.index(columns[0]) if columns[0] in header else filled[0]
    numbers = table.numbers([header.index(name) for name in measures], measures)
    found = {columns[0]: table.text(ids)} | dict(zip(measures, numbers.T, strict=True))
    for place in filled:
        name = header[place] if place < len(header) else ""
        if name and place != ids and name not in found:
            column = table.rows[place]
            found[name] = (parsed if (parsed := as_numbers(column)).count() == column.count() else column).to_numpy()
    frame = pd.DataFrame(found)
    # An empty row has made whole numbers floating-point.
    whole = [name for name, column in frame.select_dtypes("float").items() if (column % 1 == 0).all()]
    return frame.astype(dict.fromkeys(whole, "int64"))


def _read(path: Path, columns: Sequence[str], measures: Sequence[str]) -> pd.DataFrame:
    """Return the rows of a CSV or Parquet file, indexed by their ids, with any columns that a user has added."""
    try:
        if ".parquet" in path.suffixes:
            content = path.read_bytes()
            frame = pd.read_parquet(io.BytesIO(gzip.decompress(content) if path.suffix == ".gz" else content))
        else:
            frame = _read_text(path, columns, measures)
        if not set(measures) <= set(frame):
            raise ValueError(f"it must have the columns {', '.join(columns)}")
    except ValueError as error:
        raise ValueError(f"{path}: {str(error).strip().removesuffix('.')}.") from error
    # Xenium's ids were numbers in its first releases, and bytes in some Parquet files.
    ids = frame.pop(columns[0]) if columns[0] in frame else frame.index
    frame.index = pd.Index([name.decode() if isinstance(name, bytes) else str(name) for name in ids.tolist()])
    if frame.index.has_duplicates:
        raise ValueError(f"{path} has the {columns[0]} {frame.index[frame.index.duplicated()][0]!r} twice.")
    return frame


def read_spots(path: Path) -> pd.DataFrame:
    """Read Space Ranger's positions, indexed by barcode."""
    spots = _read(path, _SPOT_COLUMNS, _SPOT_COLUMNS[2:])
    if "in_tissue" in spots:
        flags = spots["in_tissue"].map(str)
        if len(odd := flags[~flags.str.fullmatch(r"(?i)[01](\.0)?|true|false")]):
            raise ValueError(f"{path}: in_tissue must be 0 or 1, but is {odd.iloc[0]!r} for {odd.index[0]}.")
    return spots


def read_xenium_cells(path: Path) -> pd.DataFrame:
    """Read Xenium's cells, indexed by their ids."""
    return _read(path, ["cell_id", *XENIUM_AXES], XENIUM_AXES)
