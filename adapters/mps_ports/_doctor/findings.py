"""What the doctor checks, and what it finds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

# Only a problem changes the exit code.
OK, SKIPPED, WARNING, PROBLEM = "ok", "skipped", "warning", "problem"


@dataclass(frozen=True)
class Finding:
    level: str
    text: str
    figures: dict[str, object] = field(default_factory=dict)  # for the JSON


class Check(NamedTuple):
    section: str
    name: str
    run: Callable[[], Finding]
    if_it_fails: str = PROBLEM  # the level if it raises, crashes or hangs
