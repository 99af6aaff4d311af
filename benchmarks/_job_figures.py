"""Write the table of whole jobs, which has a line for each job with both its sizes, from the lowest gain up."""

import dataclasses

from _results import Row
from _tables import Column, Table, cases, factor, find, quantity
from jobs.table import JOBS

AFTER_IMPORTS, _SMALL = "after imports", "small "
# What stands for stock, and for the usual way to use a port. A job has one of each.
_THEIRS, _OURS = ("stock", "SciPy"), ("port", "recipe", "patch")
_FIRST_TIME = ("first time",)


def title(name: str, size: str = "large") -> str:
    """Return a job's case in the results."""
    return JOBS[name].title.format(**JOBS[name].numbers_for(size))


def _first(rows: list[Row], ways: tuple[str, ...], measure: str, size: str = "") -> Row | None:
    return next(filter(None, (find(rows, size + way, measure) for way in ways)), None)


def gain(rows: list[Row], ways: tuple[str, ...] = _OURS, measure: str = AFTER_IMPORTS, size: str = "") -> float:
    """Return how many times as fast as stock the first of these ways was, or 0 if either was not timed."""
    stock = ("stock's first time", *_THEIRS) if ways == _FIRST_TIME else _THEIRS
    theirs, ours = _first(rows, stock, measure, size), _first(rows, ways, measure, size)
    return float(theirs.value) / float(ours.value) if theirs and ours else 0


def _gains(ways: tuple[str, ...] = _OURS, measure: str = AFTER_IMPORTS, size: str = "") -> Column:
    return lambda rows: factor(times) if (times := gain(rows, ways, measure, size)) else ""


def _stock(size: str = "") -> Column:
    return lambda rows: quantity(row) if (row := _first(rows, _THEIRS, AFTER_IMPORTS, size)) else ""


_TABLE = Table(
    "jobs",
    "bench_jobs.py --weights WEIGHTS --photos PHOTOS --checkout CHECKOUT",
    {
        "Stock": _stock(),
        "Times faster": _gains(),
        "With the imports": _gains(measure="whole"),
        "Under `run`": _gains(("run",)),
        "Each further image": _gains(measure="each further image"),
        "Small input: stock": _stock(_SMALL),
        "Small input: times faster": _gains(size=_SMALL),
        "Its first time": _gains(_FIRST_TIME, size=_SMALL),
    },
)


def job_figures(rows: list[Row]) -> str:
    """Return the table, with its command and hardware."""
    found, lines = cases(rows, "jobs"), {}
    for name in (name for name in JOBS if title(name) in found):
        small = found.get(title(name, "small"), [])
        small = [row._replace(case=title(name), implementation=_SMALL + row.implementation) for row in small]
        lines[title(name)] = found[title(name)] + small
    table = dataclasses.replace(_TABLE, only=sorted(lines, key=lambda case: gain(lines[case])))
    return table([row for line in lines.values() for row in line])
