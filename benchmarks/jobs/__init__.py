"""The parts of ``bench_jobs.py``: its table of jobs, their inputs, and the programs that do them.

A program is what a user would write, in upstream's code. It runs in a folder of its own, in which it finds its settings
and leaves its figures.
"""

import json
from pathlib import Path
from types import SimpleNamespace

SETTINGS, FIGURES = "settings.json", "figures.jsonl"
# The compiled packages with stock PyG's sampling and search.
PYG_EXTENSIONS = "pyg_lib", "torch_cluster"


def settings() -> SimpleNamespace:
    """Return the job's numbers, with the folder of its ``inputs``, its ``device`` and its ``way`` of using the port."""
    values = json.loads(Path(SETTINGS).read_text())
    return SimpleNamespace(**values | {"inputs": Path(values["inputs"])})


def note(measure: str, value: float, unit: str = "") -> None:
    """Leave a figure for the benchmark to record."""
    with Path(FIGURES).open("a") as file:
        print(json.dumps([measure, float(value), unit]), file=file)
