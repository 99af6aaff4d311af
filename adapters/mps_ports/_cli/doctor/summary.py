"""The last lines of a full report, which are few enough to paste anywhere."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .findings import ALL_TIMES, PROBLEM, SKIPPED, WARNING

# The level, the text and any figures of each finding, by section and by name.
Report = dict[str, dict[str, dict[str, Any]]]

_WIDTH, _MAX_FAULTS = 120, 8


def _setting(report: Report) -> Iterator[str]:
    machine = {name: entry["text"] for name, entry in report["machine"].items()}
    yield f"{machine['chip']}; {machine['system']}; Python {machine['python']}"
    versions = {name: entry for name, entry in report["versions"].items() if entry["level"] != SKIPPED}
    yield ", ".join(f"{name} {entry.get('version', entry['text'])}" for name, entry in versions.items())
    for section in ("kernels", "ports"):
        if levels := Counter(entry["level"] for entry in report.get(section, {}).values()):
            yield f"{section}: {', '.join(f'{count} {level}' for level, count in levels.items())}"
    if bugs := report.get("bugs"):
        seen = [name for name, entry in bugs.items() if entry["level"] == WARNING]
        yield f"bugs of torch: {', '.join(seen) or 'none seen'}"


def _times(report: Report) -> Iterator[str]:
    timed = {name: entry for name, entry in report.get("times", {}).items() if "seconds" in entry}
    if caveat := report.get("times", {}).get(ALL_TIMES):
        yield f"{caveat['text']}:"
    if timed:
        yield f"{'one step of':16}{'on the GPU':>14}{'on the CPU':>14}{'CPU / GPU':>11}{'first call':>12}"
    for name, entry in timed.items():
        gpu, cpu, first = entry["seconds"], entry["stock_seconds"], entry["first_seconds"]
        yield f"{name:16}{gpu * 1e3:11.2f} ms{cpu * 1e3:11.2f} ms{cpu / gpu:11.2f}{first:10.1f} s"


def _faults(report: Report) -> Iterator[str]:
    """Yield a line for each of the first problems and warnings. Of a compiler's message, it has the first error."""
    faults = [
        (level, name, entry["text"].splitlines() or [""])
        for level in (PROBLEM, WARNING)
        for section, entries in report.items()
        for name, entry in entries.items()
        if entry["level"] == level and section != "bugs" and name != ALL_TIMES
    ]
    for level, name, lines in faults[:_MAX_FAULTS]:
        telling = next((line for line in lines if "error:" in line), " ".join(lines))
        yield textwrap.shorten(f"{level}, {name}: {telling}", 3 * _WIDTH, placeholder=" ...")
    if len(faults) > _MAX_FAULTS:
        yield f"and {len(faults) - _MAX_FAULTS} more"


def summary(report: Report) -> str:
    """Return the machine, the counts of findings, the times and the first faults."""
    lines = [*_setting(report), *_times(report), *_faults(report)]
    return "\n".join(textwrap.fill(line, _WIDTH, initial_indent="  ", subsequent_indent="    ") for line in lines)
