"""Other people's programs, run unedited from their own files. ``driver.py`` makes two devices comparable."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from helpers import python_with_mps


@pytest.fixture
def checkout():
    """Return a function that gives a repository's folder in ``MPS_PORTS_TEST_PROGRAMS``, or skips the test."""

    def find(name):
        if not (root := os.environ.get("MPS_PORTS_TEST_PROGRAMS")) or not Path(root, name).is_dir():
            pytest.skip(f"MPS_PORTS_TEST_PROGRAMS has no {name}")
        return Path(root, name).resolve()

    return find


@pytest.fixture
def drive(tmp_path, mps):
    """Return a function that runs ``driver.py`` in a new folder, and returns its report, its output and that folder."""
    if mps.type != "mps":
        pytest.skip("needs mps and no CUDA")

    def run(name, *commands, **job):
        (folder := tmp_path / name).mkdir()
        job["commands"] = [list(map(str, command)) for command in commands]
        # Without READTHEDOCS, importing one of PeekingDuck's models runs pip.
        paths = [str(Path(path).resolve()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        environment = os.environ | {"TMPDIR": str(folder), "READTHEDOCS": "1", "PYTHONPATH": os.pathsep.join(paths)}
        result = python_with_mps(Path(__file__).with_name("driver.py"), json.dumps(job), cwd=folder, env=environment)
        output = result.stdout + result.stderr
        # Megvii's programs log an exception and exit with 0.
        assert result.returncode == 0 and "Traceback" not in output, output[-6000:]  # noqa: PT018
        return SimpleNamespace(**json.loads((folder / "report.json").read_text()), output=output, folder=folder)

    return run
