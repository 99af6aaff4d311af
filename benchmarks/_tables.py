"""Turn rows of results.csv into Markdown tables."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from _results import LAPTOP, Row

# A column makes the text of a cell from the rows of one line of the table.
Column = Callable[[list[Row]], str]


def cases(rows: list[Row], benchmark: str, laptop: bool = True) -> dict[str, list[Row]]:
    """Return the rows of each case of a benchmark, from one run for each case.

    That run is the newest on the laptop-sized slice or, with ``laptop=False``, the newest elsewhere. A case with no
    such run takes its newest.
    """
    found: dict[str, list[Row]] = {}
    for row in rows:
        if row.benchmark == benchmark:
            found.setdefault(row.case, []).append(row)
    for case, runs in found.items():
        # Of two runs on one day, the one that is later in the file wins.
        best = max(reversed(runs), key=lambda row: (row.hardware.endswith(LAPTOP) == laptop, row.date))
        found[case] = [row for row in runs if row.hardware == best.hardware]
    return found


def find(rows: list[Row], implementation: str | None, measure: str | None) -> Row | None:
    """Return the first row of this implementation and measure. None stands for any."""
    matches = (row for row in rows if implementation in (None, row.implementation) and measure in (None, row.measure))
    return next(matches, None)


def number(value: float) -> str:
    """Write a figure with three significant digits, or in full if it is at least 100."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-3:
        exponent = math.floor(math.log10(abs(value)))
        return f"{value / 10**exponent:.2g}e{exponent}"
    # A correlation needs its fourth digit.
    return f"{value:.4g}" if 0.99 < value < 1 else f"{value:.3g}"


def factor(value: float) -> str:
    """Write a ratio, with one decimal if it is below 10, and two if it is below 0.1."""
    return f"{value:,.{(value < 10) + (value < 0.1)}f}"


def quantity(row: Row) -> str:
    """Write a row's figure with its unit."""
    return f"{number(float(row.value))}{'' if row.unit in ('', '%') else ' '}{row.unit}"


def overlap(first: Row, second: Row) -> bool:
    """Return whether two figures' ranges of rounds overlap, so that their difference may be noise."""
    if not (first.low and second.low):
        return False
    return float(first.low) <= float(second.high) and float(second.low) <= float(first.high)


def figure(implementation: str | None = None, measure: str | None = None, spread: bool = False) -> Column:
    """Return a column of figures with their units and, with ``spread``, the range of their rounds."""

    def cell(rows: list[Row]) -> str:
        row = find(rows, implementation, measure)
        if row is None:
            return ""
        if spread and row.low:
            return f"{quantity(row)} ({number(float(row.low))} to {number(float(row.high))})"
        return quantity(row)

    return cell


def ratio(measure: str | None = None) -> Column:
    """Return a column of stock's figure over the port's, which says so where the difference is within the noise."""

    def cell(rows: list[Row]) -> str:
        above, below = find(rows, "stock", measure), find(rows, "port", measure)
        if above is None or below is None:
            return ""
        return factor(float(above.value) / float(below.value)) + (", within the noise" if overlap(above, below) else "")

    return cell


def markdown(lines: Sequence[Sequence[str]]) -> str:
    """Write a table whose first line is its header."""
    header, *body = ("| " + " | ".join(line) + " |" for line in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])


@dataclass(frozen=True)
class Table:
    """A table of one benchmark, with a line for each case. Its command and hardware stand beneath it.

    Attributes:
        benchmark: The benchmark column of its rows.
        command: The script in this folder that measures it, with its arguments.
        columns: The title and the cells of each column. One that has no figure at all is left out.
        title: The title of the first column, which names the cases.
        only: The cases to show, in order. By default it shows all.
        by_implementation: Whether each implementation of a case gets a line of its own.
        laptop: Whether figures from the laptop-sized slice come before those from a whole GPU.
    """

    benchmark: str
    command: str
    columns: Mapping[str, Column]
    title: str = ""
    only: Sequence[str] = ()
    by_implementation: bool = False
    laptop: bool = True

    def __call__(self, all_rows: list[Row]) -> str:
        found = cases(all_rows, self.benchmark, self.laptop)
        if not found:
            return f"This has not been measured on a GPU yet.\n\n```sh\npython benchmarks/{self.command} --laptop\n```"
        if missing := [case for case in self.only if case not in found]:
            raise LookupError(f"results.csv has no rows for {', '.join(missing)}.")
        shown = [row for case in self.only or found for row in found[case]]
        lines: dict[tuple[str, str], list[Row]] = {}
        for row in shown:
            lines.setdefault((row.case, row.implementation if self.by_implementation else ""), []).append(row)

        columns: dict[str, Column] = {self.title: lambda rows: rows[0].case}
        if self.by_implementation:
            columns["Implementation"] = lambda rows: rows[0].implementation
        columns |= self.columns
        if len({row.hardware for row in shown}) > 1:
            columns["Hardware"] = lambda rows: rows[0].hardware
        cells = {title: [column(rows) for rows in lines.values()] for title, column in columns.items()}
        filled = [[title, *texts] for title, texts in cells.items() if any(texts)]
        return f"{markdown(list(zip(*filled, strict=True)))}\n\n{self._caption(shown)}"

    def _caption(self, rows: list[Row]) -> str:
        def distinct(field: str) -> list[str]:
            return list(dict.fromkeys(getattr(row, field) for row in rows if getattr(row, field)))

        hardware = distinct("hardware")
        flag = " --laptop" if any(name.endswith(LAPTOP) for name in hardware) else ""
        sentences = [f"Hardware: {hardware[0]}."] if len(hardware) == 1 else []
        sentences += [f"Measured with torch {' and '.join(distinct('torch'))} on {' and '.join(distinct('date'))}."]
        text = textwrap.fill(" ".join(sentences + distinct("note")), 120, break_on_hyphens=False)
        return f"{text}\n\n```sh\npython benchmarks/{self.command}{flag}\n```"
