"""``mps-ports doctor``. Whatever imports torch runs in another process, so that no crash loses the report."""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path

from ..._core.patching import PORTS, is_installed
from . import machine
from .findings import PROBLEM, WARNING, Finding
from .isolation import Place, isolated
from .summary import Report, summary

_TITLES = {
    "machine": "Machine",
    "versions": "Versions",
    "settings": "Settings",
    "device": "Device",
    "kernels": "Kernels, each against its plain version",
    "bugs": "Known bugs of torch on mps, by their numbers at https://github.com/pytorch/pytorch/issues",
    "ports": "Ports, each against stock on the CPU",
    "times": "One step of each port on the GPU, and of stock on the CPU",
}
# The time limits of one check and of one trial. They are generous, since they serve only to end a hang.
_SECONDS, _TRIAL_SECONDS = 180, 900
# The limits for timing one step, and for timing them all.
_STEP_SECONDS, _TIMING_SECONDS = 75, 180


def _findings(full: bool) -> Iterator[tuple[Place, Finding]]:
    sections = {"machine": machine.hardware(), "versions": machine.versions(), "settings": machine.settings()}
    for section, findings in sections.items():
        yield from (((section, name), finding) for name, finding in findings.items())
    yield from isolated(".device", ("device", "torch"), _SECONDS, full)
    if not full:
        return
    # The last is ``mps_ports.port``, which needs no framework.
    ports = [*filter(is_installed, PORTS), "port"]
    for port in ports:
        yield from isolated(".trials", ("ports", port), _TRIAL_SECONDS, port)
    yield from isolated(".times", ("times", "all"), _STEP_SECONDS, ports, total_seconds=_TIMING_SECONDS)


def _counted(levels: list[str], level: str) -> str:
    """Return words such as "1 problem" or "2 warnings"."""
    count = levels.count(level)
    return f"{count} {level}" if count == 1 else f"{count} {level}s"


def _verdict(levels: list[str], full: bool) -> str:
    problems, warnings = _counted(levels, PROBLEM), _counted(levels, WARNING)
    if PROBLEM in levels:
        return f"{problems} and {warnings}. If you report a bug, paste all of the above."
    return f"All is well, with {warnings}.{'' if full else ' To try the ports themselves, add --full.'}"


def examine(*, full: bool, as_json: bool) -> bool:
    """Run the checks and print the report.

    Args:
        full: Whether to test the GPU under load and to try and time each installed port, too.
        as_json: Whether to print JSON at the end, rather than each line as it is found.

    Returns:
        Whether there is no problem.
    """
    report: Report = {}
    for (section, name), finding in _findings(full):
        # The report is meant to be pasted in public.
        text = finding.text.replace(f"{Path.home()}/", "~/")
        if not as_json:
            if section not in report:
                print(f"\n{_TITLES[section]}" if report else _TITLES[section])
            print(f"  {finding.level:8} {name:30} {textwrap.indent(text, ' ' * 13).lstrip()}", flush=True)
        report.setdefault(section, {})[name] = {"level": finding.level, "text": text, **finding.figures}
    levels = [entry["level"] for entries in report.values() for entry in entries.values()]
    all_is_well = PROBLEM not in levels
    if full and not as_json:
        print(f"\nSummary, to paste into a report\n{summary(report)}")
    print(json.dumps({"ok": all_is_well, **report}, indent=2) if as_json else f"\n{_verdict(levels, full)}")
    return all_is_well
