"""Read a table as people save it, and write one that R and Excel open. Each recipe chooses its own columns by name.

pandas reads the rows in one call. The top of the file tells it the separator, the decimal mark and where they start.
"""

import codecs
import csv
import dataclasses
import functools
import gzip
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv

from .run import Run
from .text import csv_text, from_csv_text

NUMBER = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
# Digits in groups, as in "1,234.5" or "1 234". Such a cell is no number, but neither is it a name.
_GROUPED_DIGITS = r"[-+−]?\d[\d.,'’]*(?:\s+[-+−]?[\d.,]+)*"  # noqa: RUF001
_NUMBER_OR_GROUPS = re.compile(f"{NUMBER.pattern}|{_GROUPED_DIGITS}", re.IGNORECASE)
# A mark that cannot separate thousands, and a point that is more than the ".0" of a whole number.
_DECIMAL, _POINT = r"(?:\b0|\d{4})[.,]|[.,](?!\d{3}\b)", r"\.(?!0\b)\d"
# The mark that starts a comment. A colour such as #ff0000 is not one, nor is a spreadsheet's #N/A or #REF!.
_COMMENT = re.compile(r"[ \t]*(?:#(?![0-9A-Fa-f]{6}\b|N/A|[A-Z/0]+[!?])|//|%)+[ \t]*")
# The comma comes after the semicolon and the tab, so that "1,25;2,5;3,75" has three cells.
_SEPARATORS = [";", "\t", "|", ",", " "]
_QUOTED, _DIGIT, _SEVERAL_CELLS = re.compile(r"\"[^\"]*\"|'"), re.compile(r"\d"), re.compile(r"\S[;\t|, ]+\S")
_UNIT = re.compile(r"\[.*\]|\(.*\)")
_TOP_LINES = 200
_EXCEL_ROWS = 1_048_576


@dataclasses.dataclass(frozen=True)
class Table:
    """What a file holds.

    Attributes:
        rows: The rows that are not empty, indexed by their line numbers. The columns are numbered from 0.
        above: The cells of each line above them that is not empty: titles, comments and any header.
        decimal: The decimal mark of the columns that are numbers already. None means that a point in the first rows
            may separate thousands, so that the columns with one were left as text.
    """

    rows: pd.DataFrame
    above: list[list[str]]
    decimal: str | None = "."

    @functools.cached_property
    def columns(self) -> list[pd.Series]:
        """The columns of ``rows``. They are kept, since pandas builds a new Series each time that one is picked out."""
        return [column for _, column in self.rows.items()]

    @functools.cached_property
    def filled(self) -> list[int]:
        """The columns that are not empty."""
        return [place for place, column in enumerate(self.columns) if not column.array.isna().all()]

    def is_text(self, place: int) -> bool:
        """Return whether a column holds names or the like, and not one number."""
        if pd.api.types.is_numeric_dtype(column := self.columns[place]):
            return column.dtype == bool
        return not column.dropna().astype(str).str.strip().str.fullmatch(f"(?i){_NUMBER_OR_GROUPS.pattern}").any()

    def counts_rows(self, place: int) -> bool:
        """Return whether a column is 0, 1, 2 and so on, or starts so from 1, as R and pandas number their rows."""
        start = as_numbers(self.columns[place].iloc[:3]).tolist()
        return start in ([0, 1, 2], [1, 2, 3]) and bool((np.diff(as_numbers(self.columns[place])) == 1).all())

    def text(self, place: int) -> pd.Index:
        """Return a column of names, as ``write_table`` was given them. An empty cell is an empty name."""
        cells = self.columns[place].astype(object).where(self.columns[place].notna(), "")
        texts = (f"{cell:.15g}" if isinstance(cell, float) else str(cell).strip() for cell in cells)
        return pd.Index([from_csv_text(text) for text in texts], object)

    def numbers(self, places: Sequence[int], names: Sequence[str], dtype: str = "float64") -> np.ndarray:
        """Return some columns as finite numbers, of shape (rows, columns). ``names`` are theirs, for an error.

        Raises:
            ValueError: If a cell is no such number, or if its comma may separate thousands.
        """
        values = np.empty((len(self.rows), len(places)), dtype, "F")
        with np.errstate(over="ignore"):
            for column, place in enumerate(places):
                values[:, column] = as_numbers(self.columns[place]).to_numpy(dtype, na_value=np.nan)
        for row, column in np.argwhere(~np.isfinite(values))[:1]:
            cell = self.columns[places[column]].iloc[row]
            found = "is empty or NaN" if pd.isna(cell) else f"is {str(cell)!r}, which is not a plain, finite number"
            raise ValueError(f"in line {self.rows.index[row]}, {names[column]} {found}")
        self._refuse_thousands(places)
        return values

    def _refuse_thousands(self, places: Sequence[int]) -> None:
        """Refuse numbers whose marks may not be decimal ones, as in 1,234 beside 2.5, or beside nothing but 12."""
        parsed = [place for place in places if pd.api.types.is_numeric_dtype(self.columns[place])]
        text = " ".join(" ".join(self.columns[place].astype(str)) for place in places if place not in parsed)
        comma = re.search(r"\S*,\S*", text) if "," in text else None
        if self.decimal == ",":
            is_mixed = bool(re.search(_POINT, text))
        else:
            is_mixed = bool(comma and (re.search(_POINT, text) or (self.rows[parsed] % 1).any(axis=None)))
        if is_mixed:
            raise ValueError("its numbers have both commas and points. Save it without thousands separators")
        if self.decimal == "," or not (comma or self.decimal is None):
            return
        # If every number has the mark, it is a decimal one.
        found, name = (comma, "comma") if comma else (re.search(r"\S*\.\S*", text), "point")
        if found and len(re.findall("[.,]", text)) < len(self.rows) * len(places) and not re.search(_DECIMAL, text):
            raise ValueError(
                f"the {name} in {found[0]} may mark decimals or thousands. Save it without thousands separators, "
                "or with another number of decimals than three"
            )

    def places(self, header: Sequence[str], columns: Sequence[str]) -> list[int]:
        """Return the columns that ``--columns`` lists: by name, or else by a number from 1 or a range such as 2-4."""
        places, width = [], max(len(header), self.filled[-1] + 1)
        for name in columns:
            if header.count(name) > 1:
                raise ValueError(f"--columns: it has several columns {name!r}. Give the number of one")
            span = re.fullmatch(r"(\d+)(?:-(\d+))?", name)
            if name in header:
                places.append(header.index(name))
            elif span and 1 <= int(span[1]) <= int(span[2] or span[1]) <= width:
                places += range(int(span[1]) - 1, int(span[2] or span[1]))
            else:
                known = f"{', '.join(header)}, or " if header else ""
                raise ValueError(f"--columns: it has no column {name!r}. Choose from {known}the numbers 1 to {width}")
        if len(set(places)) < len(places):
            raise ValueError("--columns names a column twice")
        return places


class _WithoutComments(io.TextIOBase):
    """A text file whose lines of comment are empty. Otherwise pandas would split them into cells."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text

    def read(self, size: int | None = -1, /) -> str:
        lines = self._text.read(size or -1) + self._text.readline()
        return re.sub(f"\n{_COMMENT.pattern}.*", "\n", "\n" + lines)[1:]


def as_numbers(column: pd.Series) -> pd.Series:
    """Return a column's numbers, with a decimal point or comma, and NaN for any other cell."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    return pd.to_numeric(column.astype(str).str.replace(",", ".").str.replace("−", "-").str.strip(), errors="coerce")


def _separator(top: list[str]) -> str:
    """Return the separator of a typical row from the top of a file. A space stands for any blanks."""
    # What is in quotes says nothing about the separator.
    lines = [_QUOTED.sub("_", line) for line in itertools.filterfalse(_COMMENT.match, filter(_DIGIT.search, top))]
    lines = list(filter(_SEVERAL_CELLS.search, lines))
    sniffer = csv.Sniffer()
    sniffer.preferred = _SEPARATORS
    separator = sniffer.sniff(row := lines[len(lines) // 2].strip(" \n"), "".join(_SEPARATORS)).delimiter
    # Aligned columns can have both spaces and tabs between their numbers.
    return " " if separator == "\t" and re.search(r"(?<!\S)[-+]?\d*\.\d\S* +[-+\d]", row) else separator


def _split(top: list[str], separator: str) -> list[tuple[list[str], bool]]:
    """Return the cells of each row from the top of a file, without a comment's mark, and whether it is a comment."""
    lines = [line.replace("\t", " ").strip(" \n") + "\n" for line in top] if separator == " " else top
    marks = list(map(_COMMENT.match, lines))
    bare = (line[mark.end() :] if mark else line for line, mark in zip(lines, marks, strict=True))
    reader, rows, start = csv.reader(bare, delimiter=separator, skipinitialspace=True), [], 0
    # Between blanks, the unit in "x [mm]" looks like a column of its own.
    has_units = separator == " " and any(bracket in "".join(top) for bracket in "[(")
    for cells in reader:
        kept = itertools.filterfalse(_UNIT.fullmatch, cells) if has_units else cells
        rows.append((list(map(str.strip, kept)), bool(marks[start])))
        start = reader.line_num
    return rows


def _count_numbers(cells: list[str]) -> int:
    return sum(map(bool, map(_NUMBER_OR_GROUPS.fullmatch, cells)))


def _counts_from(start: int, cells: list[str]) -> bool:
    return cells == [str(start + number) for number in range(len(cells))]


def _first_row(rows: list[tuple[list[str], bool]], separator: str, has_header: bool) -> int:
    """Return how many of the top rows are titles, comments, empty or a header."""
    plain = [(number, cells) for number, (cells, is_comment) in enumerate(rows) if not is_comment]
    with_numbers = [cells for _, cells in plain if any(map(_NUMBER_OR_GROUPS.fullmatch, cells))]
    typical = with_numbers[len(with_numbers) // 2]

    def is_data(cells: list[str]) -> bool:
        # An incomplete row counts too. If blanks separate the cells, a title such as "Scan 3 of 12" has two numbers.
        needed = min(3 if separator == " " and len(cells) > 3 else 2, _count_numbers(typical))
        return len(cells) > 1 and _count_numbers(cells) >= needed

    def kinds(cells: list[str]) -> list[int]:
        return [_count_numbers([cell]) for cell in cells if cell]

    # A line such as "Voxel size,0.5,0.5,2" is a title if it is unlike a typical row, and a row of names follows.
    unlike = itertools.takewhile(lambda row: kinds(row[1]) != kinds(typical), plain)
    names_at = next((number for number, cells in unlike if kinds(cells) == [0] * len(kinds(typical))), 0)
    start = next(number for number, cells in plain if number >= names_at and is_data(cells))
    # pandas heads columns that have no names with their numbers, as in "0,1,2" or ",0,1,2".
    first, *rest = rows[start][0]
    if not has_header:
        names = rest if first == "" else [first, *rest] if any("." in cell for cell in typical) else []
        return start + (separator == "," and len(names) > 1 and _counts_from(0, names))
    # Clusters have such names too.
    is_numbered = first == "" or _counts_from(0, rest) or _counts_from(1, rest)
    # Otherwise the header is the first row that is about as full as a typical one, and if possible no comment.
    fewest = max(sum(map(bool, typical)) - 1, 2)
    full = [
        (is_comment, number)
        for number, (cells, is_comment) in enumerate(rows[:start])
        if sum(map(bool, cells)) >= fewest and not (is_comment and is_numbered) and (is_comment or not is_data(cells))
    ]
    # A table with one column of numbers may have only one name.
    if len(typical) == 2 and start and any(rows[start - 1][0]) and not (is_numbered and rows[start - 1][1]):
        full.append((rows[start - 1][1], start - 1))
    return 1 + min(full, default=(False, start))[1]


def _decimal_mark(columns: list[tuple[str, ...]], separator: str) -> str | None:
    """Return what the first rows show the decimal mark to be, as ``Table.decimal``. ``numbers`` checks the others."""

    def any_number_has(pattern: str) -> bool:
        return any(map(NUMBER.fullmatch, filter(re.compile(pattern).search, itertools.chain(*columns))))

    if any_number_has(r"\."):
        # Where a spreadsheet separates cells with semicolons, it separates thousands with points.
        return None if separator == ";" and not any_number_has(_DECIMAL) else "."
    always = sum({"," in cell for cell in filter(NUMBER.fullmatch, column)} == {True} for column in columns)
    return "," if always >= 3 or any_number_has(_DECIMAL) else "."


def read_table(path: Path, *, has_header: bool = False) -> Table:
    """Read a table with numbers in it, separated by commas, semicolons, tabs, bars or blanks.

    Args:
        path: A text file, which may be compressed with gzip. It is read as UTF-8. Any other byte becomes U+FFFD, which
            does no harm unless it is in a name that matters.
        has_header: Whether it must have a header, whose names may then be numbers. That is the last of ``above``.

    Raises:
        ValueError: If the file holds no such table. The message can follow a colon.
    """
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", errors="replace") as text:
        lines = list(itertools.islice(text, _TOP_LINES))
        try:
            top = _split(lines, separator := _separator(lines))
            start = _first_row(top, separator, has_header)
        except (csv.Error, IndexError, StopIteration) as error:
            raise ValueError(
                "it has no row of numbers. It must be text in UTF-8, with one kind of separator between its cells"
            ) from error
        sample = (cells for cells, is_comment in top[start:] if not is_comment)
        decimal = _decimal_mark(columns := list(itertools.zip_longest(*sample, fillvalue="")), separator)
        # A name such as 007 would lose its zeros as a number.
        as_text = re.compile(r"0\d+" if decimal else r"0\d+|.*\..*")
        texts = {place: str for place, cells in enumerate(columns) if any(map(as_text.fullmatch, cells))}
        text.seek(0)
        rows = pd.read_csv(
            _WithoutComments(text),
            sep=r"\s+" if separator == " " else separator,
            decimal=decimal or ".",
            # One more column than any row at the top has leaves room for a remark further down.
            names=range(max(len(cells) for cells, _ in top) + 1),
            index_col=False,
            dtype=texts,
            skiprows=start,
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    rows.index += start + 1
    # A comment of one number, such as a year, could be taken for the number of rows.
    above = [cells for cells, is_comment in top[:start] if any(cells) and not (is_comment and len(cells) == 1)]
    table = Table(_without_remarks(rows), above, decimal)
    if table.rows.empty:
        raise ValueError("it has no row of numbers below its header")
    # R gives its first column, which names the rows, no heading.
    last = table.filled[-1]
    for cells in (cells for cells in above if len(cells) == last > 1 - has_header and table.rows[last].notna().all()):
        if has_header or table.is_text(0) or table.counts_rows(0):
            cells.insert(0, "")
    return table


def _without_remarks(rows: pd.DataFrame) -> pd.DataFrame:
    """Leave out empty rows, comments, and the notes of one cell below the table."""
    cells = rows.notna().to_numpy().sum(1)
    is_kept = cells > 0
    if not pd.api.types.is_numeric_dtype(rows[0]):
        # A spreadsheet puts some comments in quotes.
        first = rows[0].astype(str)
        # Before pandas 3.1, Arrow would get the whole pattern, and it cannot look ahead.
        marked = np.flatnonzero(first.str.contains("[#/%]", na=False))
        is_kept[marked[[bool(_COMMENT.match(cell)) for cell in first.iloc[marked]]]] = False
        end = np.flatnonzero(is_kept & (cells > 1)).max(initial=0) + 1
        is_kept[end:] &= as_numbers(rows[0].iloc[end:]).notna().to_numpy()
    return rows if is_kept.all() else rows[is_kept]


def write_table(run: Run, name: str, table: pd.DataFrame) -> None:
    """Write the columns of ``table`` as the CSV file ``name`` among the results. No text in it becomes a formula."""
    titles = [csv_text(title) for title in table.columns]
    columns, is_ascii = [], "".join(titles).isascii()
    for _, column in table.items():
        if pd.api.types.is_numeric_dtype(column):
            columns.append(pyarrow.array(column))
        else:
            cells = list(map(csv_text, column.to_numpy(object)))
            is_ascii = is_ascii and "".join(cells).isascii()
            columns.append(pyarrow.array(cells, pyarrow.string()))
    # pandas takes ten times as long as Arrow to write this.
    with run.file(name) as path, path.open("wb") as file:
        # Excel reads UTF-8 only after a byte-order mark, which R would take for a part of the first heading.
        file.write(b"" if is_ascii else codecs.BOM_UTF8)
        pyarrow.csv.write_csv(pyarrow.table(columns, titles), file)
    if len(table) >= _EXCEL_ROWS:
        print(f"{name} has {len(table):,} rows, which is more than Excel can open. R and pandas read it.")
