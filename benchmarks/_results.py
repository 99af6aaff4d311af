"""Read and write results.csv, which holds one row for each measured figure."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

RESULTS = Path(__file__).with_name("results.csv")
# How the hardware column ends for a run with --laptop.
LAPTOP = "laptop-sized slice"


class Row(NamedTuple):
    """One figure. Every field is text, as it is in the file.

    Attributes:
        benchmark: The group of figures, which is usually one table, such as "networks".
        case: The work that was measured, in the words that a table shows.
        implementation: Whose code did the work: "port", "stock" or a peer's name.
        measure: What was measured, such as "time" or "memory".
        value: The figure, which is the median if there were several rounds.
        unit: Such as "ms" or "GB". It is empty for a pure number.
        low: The lowest round, where the spread matters.
        high: The highest round, likewise.
        hardware: The GPU or the CPU that did the work.
        torch: The release of torch.
        date: The day of the run, as YYYY-MM-DD.
        note: A sentence on the input or the other libraries' releases, which is shown under the table.
    """

    benchmark: str
    case: str
    implementation: str
    measure: str
    value: str
    unit: str
    low: str
    high: str
    hardware: str
    torch: str
    date: str
    note: str


def read(path: Path = RESULTS) -> list[Row]:
    """Return the file's rows in order, or none if there is no such file."""
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return [Row(**fields) for fields in csv.DictReader(file)]


def merge(new_rows: Iterable[Row], path: Path = RESULTS) -> None:
    """Add rows to the file, in place of all its rows of the same benchmark, case and hardware.

    A case is replaced whole, so that the two sides of a comparison always come from one run.
    """
    cases = _by_case(read(path)) | _by_case(new_rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")
    with unfinished.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Row._fields)
        writer.writerows(sorted((row for rows in cases.values() for row in rows), key=lambda row: row.benchmark))
    unfinished.replace(path)


def _by_case(rows: Iterable[Row]) -> dict[tuple[str, str, str], list[Row]]:
    cases: dict[tuple[str, str, str], list[Row]] = {}
    for row in rows:
        cases.setdefault((row.benchmark, row.case, row.hardware), []).append(row)
    return cases
