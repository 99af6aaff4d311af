"""``run.py``, on a copy beside a project that has nothing to download. A wrapper notes what uv is asked to install."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RUN = (Path(__file__).parents[1] / "run.py").read_text()
UV = shutil.which("uv") or shutil.which("uv", path=Path(sys.prefix) / "uv" / "bin")
MINOR = sys.version_info.minor
pytestmark = pytest.mark.skipif(not UV, reason="needs uv")


@pytest.fixture
def run(tmp_path):
    """Return a function that runs the copy, as if the pins fitted only one release of Python."""
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    (tmp_path / "bin").mkdir()
    wrapper = f'if [ "$1" = pip ]; then echo >> "{tmp_path}/installs"; exit "$STATUS"; fi\nexec "{UV}" "$@"'
    (tmp_path / "bin" / "uv").write_text(f"#!/bin/sh\n{wrapper}\n")
    (tmp_path / "bin" / "uv").chmod(0o755)

    def run(minor=MINOR, status=0):
        assert "= 11, 13" in RUN
        (tmp_path / "run.py").write_text(RUN.replace("= 11, 13", f"= {minor}, {minor}"))
        variables = {"PATH": str(tmp_path / "bin"), "STATUS": str(status), "UV_PYTHON_DOWNLOADS": "never"}
        command = [sys.executable, "run.py", "python", "-c", "import sys; print(sys.prefix)"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)

    return run


def test_it_sets_up_once(run, tmp_path):
    assert run().returncode == 0
    assert run().stdout == f"{tmp_path / '.venv'}\n"
    assert (tmp_path / "installs").read_text() == "\n"


def test_with_no_python_that_fits_it_says_which_to_install_and_leaves_nothing(run, tmp_path):
    result = run(minor=99)
    assert result.returncode == 1
    assert "and then run: python3.99 run.py python -c 'import sys" in result.stderr
    assert not (tmp_path / ".venv").exists()


def test_a_failed_install_removes_only_a_new_environment(run, tmp_path):
    assert "The set-up failed" in run(status=1).stderr
    assert not (tmp_path / ".venv").exists()
    run()
    (tmp_path / ".venv" / "mine").touch()
    (tmp_path / "constraints.txt").write_text("# changed")
    assert (run(status=1).returncode, run().returncode) == (1, 0)
    assert (tmp_path / ".venv" / "mine").exists()


def test_an_environment_whose_python_is_broken_is_made_anew(run, tmp_path):
    run()
    python = tmp_path / ".venv" / "bin" / "python"
    python.unlink()
    python.write_text("#!/bin/sh\nexit 1\n")
    python.chmod(0o755)
    assert run().stdout.endswith(f"made anew.\n{tmp_path / '.venv'}\n")
