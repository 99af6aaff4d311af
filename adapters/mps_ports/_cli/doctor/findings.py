"""What the doctor checks, and what it finds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

# Only a problem changes the exit code.
OK, SKIPPED, WARNING, PROBLEM = "ok", "skipped", "warning", "problem"
# The name of the line which says that the times mean nothing.
ALL_TIMES = "all times"


@dataclass(frozen=True)
class Finding:
    """The result of a check: one of the four levels, a line of text, and further entries for the JSON report."""

    level: str
    text: str
    figures: dict[str, object] = field(default_factory=dict)


class Check(NamedTuple):
    """A line of the report, the function that finds it, and its level if that function raises, crashes or hangs."""

    section: str
    name: str
    run: Callable[[], Finding]
    level_on_failure: str = PROBLEM
