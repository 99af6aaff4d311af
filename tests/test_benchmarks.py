import importlib
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def script(monkeypatch):
    """Import a module of the folder benchmarks."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_one_command_runs_them_all_whatever_becomes_of_each(script, mps, tmp_path, monkeypatch, capsys):
    sources = {
        "a": "import os; os.abort()",
        "b": "print('1 (target 2) MISSED'); exit(1)",
        "c": "1 / 0",
        "d": "print(4)",
    }
    for name, source in sources.items():
        (tmp_path / f"bench_{name}.py").write_text(source)
    monkeypatch.setattr(sys, "argv", ["run_all.py", "--out", str(tmp_path / "out")])
    with pytest.raises(SystemExit) as stopped:
        script("run_all").main(tmp_path)
    endings = [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines()[-5:-1]]
    assert endings == ["FAILED with exit code -6", "missed a target", "FAILED with exit code 1", "done"]
    assert (stopped.value.code, (tmp_path / "out" / "bench_d.txt").read_text()) == (True, "4\n")


def test_the_chart_shows_the_pages_figures(script):
    chart = script("chart")
    expected = [chart.written(gain) for bars in chart.gains().values() for gain in bars.values()]
    assert re.findall(r">([\d.]+×)<", (ROOT / "docs" / "speed.svg").read_text()) == expected
