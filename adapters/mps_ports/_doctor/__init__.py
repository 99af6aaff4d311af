"""``mps-ports doctor``. Whatever imports torch runs in another process, so that no crash loses the report."""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._patching import PORTS, is_installed
from . import machine
from .findings import PROBLEM, WARNING, Finding
from .isolation import Place, isolated

_TITLES = {
    "machine": "Machine",
    "versions": "Versions",
    "settings": "Settings",
    "device": "Device",
    "kernels": "Kernels, each against its plain version",
    "bugs": "Known bugs of torch on mps, by their numbers at https://github.com/pytorch/pytorch/issues",
    "ports": "Ports, each against stock on the CPU",
}
# For one check. They are generous, since they serve only to end a hang.
_SECONDS, _TRIAL_SECONDS = 180, 900


def _findings(full: bool) -> Iterator[tuple[Place, Finding]]:
    sections = {"machine": machine.hardware(), "versions": machine.versions(), "settings": machine.settings()}
    for section, findings in sections.items():
        yield from (((section, name), finding) for name, finding in findings.items())
    yield from isolated(".device", ("device", "torch"), _SECONDS)
    for port in filter(is_installed, PORTS if full else ()):
        yield from isolated(".trials", ("ports", port), _TRIAL_SECONDS, port)


def _verdict(levels: list[str], full: bool) -> str:
    problems, warnings = (f"{n} {level}{'s' * (n != 1)}" for level in (PROBLEM, WARNING) for n in [levels.count(level)])
    if PROBLEM in levels:
        return f"{problems} and {warnings}. If you report a bug, paste all of the above."
    return f"All is well, with {warnings}.{'' if full else ' To try the ports themselves, add --full.'}"


def examine(*, full: bool, as_json: bool) -> bool:
    """Print the report, and return whether there is no problem. Text appears as it is found."""
    report: dict[str, dict[str, dict[str, Any]]] = {}
    for (section, name), finding in _findings(full):
        # The report is meant to be pasted in public.
        text = finding.text.replace(f"{Path.home()}/", "~/")
        if not as_json:
            heading = "" if section in report else "\n" * bool(report) + f"{_TITLES[section]}\n"
            print(f"{heading}  {finding.level:8} {name:30} {textwrap.indent(text, ' ' * 13).lstrip()}", flush=True)
        report.setdefault(section, {})[name] = {"level": finding.level, "text": text, **finding.figures}
    levels = [entry["level"] for entries in report.values() for entry in entries.values()]
    well = PROBLEM not in levels
    print(json.dumps({"ok": well, **report}, indent=2) if as_json else f"\n{_verdict(levels, full)}")
    return well
