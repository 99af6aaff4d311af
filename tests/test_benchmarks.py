"""The benchmarks keep their figures in one CSV file, and the manual's tables and chart show what it holds."""

import importlib
import math
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from helpers import python
from mps_ops.images import winograd
from mps_ops.volumes import autotuned_conv3d
from mps_ports._core.patching import PORTS, is_installed

ROOT = Path(__file__).parents[1]
# One process runs all the scripts, so that the frameworks are imported once. Tiny input misses the targets.
RUN_EACH = """
import contextlib, importlib, pathlib, sys

folder = pathlib.Path(sys.argv.pop(1))
sys.path.insert(0, str(folder))
for script in sorted(folder.glob("bench_*.py")):
    with contextlib.suppress(SystemExit):
        importlib.import_module(script.stem).main()
"""


@pytest.fixture
def script(monkeypatch):
    """Import a module of the folder benchmarks."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def start(script, tmp_path):
    """Start a run of a benchmark that writes to figures.csv."""
    module = script("_run")
    options = module.argument_parser("").parse_args(["--csv", str(tmp_path / "figures.csv")])
    return lambda: module.Run(options)


def test_one_command_runs_them_all_whatever_becomes_of_each(script, mps, tmp_path, monkeypatch, capsys):
    sources = {
        "a": "import os; os.abort()",
        "b": "print('1 (target 2) MISSED'); exit(1)",
        "c": "1 / 0",
        "d": "import sys; print(*sys.argv[1:])",
    }
    for name, source in sources.items():
        (tmp_path / f"bench_{name}.py").write_text(source)
    monkeypatch.setattr(sys, "argv", ["run_all.py", "--out", str(tmp_path / "out"), "--laptop", "--csv", "a.csv"])
    with pytest.raises(SystemExit) as stopped:
        script("run_all").main(tmp_path)
    endings = [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines()[-5:-1]]
    assert endings == ["FAILED with exit code -6", "missed a target", "FAILED with exit code 1", "done"]
    assert (stopped.value.code, (tmp_path / "out" / "bench_d.txt").read_text()) == (True, "--laptop --csv a.csv\n")


def test_a_run_replaces_its_own_cases_on_its_own_hardware(script, start, mps, tmp_path):
    first = start()
    first.record("demo", "small", "port", "time", 1)
    first.record("demo", "small", "peer", "time", 2)
    first.record("demo", "large", "port", "time", 3)
    first.record("demo", "small", "port", "time", 4, device=torch.device("cpu"))
    second = start()
    assert second.record("demo", "small", "port", "time", [9, 5, 6], "ms") == 6
    second.record("demo", "small", "stock", "time", 7)
    rows = script("_results").read(tmp_path / "figures.csv")
    assert [(row.case, row.implementation, row.value) for row in rows] == [
        ("small", "port", "6"),
        ("small", "stock", "7"),
        ("large", "port", "3"),
        ("small", "port", "4"),
    ]
    assert (rows[0].low, rows[0].high, rows[0].unit) == ("5", "9", "ms")
    assert ["CPU thread" in row.hardware for row in rows] == [False, False, False, True]


def test_the_simulated_device_is_named_as_such(start, simulate):
    run = start()
    assert run.hardware(run.device) == "Simulated mps device"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_bytes_are_those_that_are_read_and_written(script, mps, fix, monkeypatch, mode):
    def count(work):
        work()  # the kernels' first-use checks
        with script("_bytes").counting_bytes() as counter:
            work()
        return counter.total

    def convolve():
        return autotuned_conv3d(x, weight, None, (1, 1, 1), (1, 1, 1), 1)

    fix(conv3d="winograd")
    with mode():
        x, weight = torch.ones(1, 1, 16, 16, 16, device=mps), torch.ones(1, 1, 3, 3, 3, device=mps)
        assert count(lambda: x.mT.contiguous()) == 2 * x.nbytes
        assert count(lambda: torch.nn.functional.interpolate(x[0], scale_factor=2, mode="bilinear")) == 5 * x.nbytes
        assert count(lambda: x.new_zeros(1)) == 4
        assert count(lambda: x.expand(8, -1, -1, -1, -1).sum()) == x.nbytes + 4
        in_one_piece = count(convolve)
        monkeypatch.setattr(winograd, "_MAX_PIECE_TILES", 16)
        # Each of the three further pieces reads only the transformed weights again.
        assert count(convolve) == in_one_piece + 3 * 216 * 4


def test_a_table_takes_each_case_from_one_run_and_prefers_the_slice(script):
    results, tables = script("_results"), script("_tables")
    laptop = f"GPU, {results.LAPTOP}"
    rows = [
        results.Row("demo", case, side, "time", value, "ms", low, high, hardware, "2.11", date, "")
        for case, side, value, low, high, hardware, date in [
            ("a", "stock", "1200", "", "", laptop, "2026-01-01"),
            ("a", "port", "100", "", "", laptop, "2026-01-01"),
            ("a", "port", "1", "", "", "GPU", "2026-01-02"),
            ("b", "stock", "3", "2", "4", "GPU", "2026-01-02"),
            ("b", "port", "2", "1", "2.5", "GPU", "2026-01-02"),
            ("b", "port", "7", "", "", "Older GPU", "2026-01-01"),
        ]
    ]
    columns = {"Stock": tables.figure("stock"), "Peer": tables.figure("peer"), "Gain": tables.ratio()}
    lines = tables.Table("demo", "demo.py", columns)(rows).splitlines()
    assert lines[0] == "|  | Stock | Gain | Hardware |"
    assert lines[2:4] == [f"| a | 1,200 ms | 12 | {laptop} |", "| b | 3 ms | 1.5, within the noise | GPU |"]
    assert "python benchmarks/demo.py --laptop" in lines
    with pytest.raises(LookupError, match="no rows for c"):
        tables.Table("demo", "demo.py", columns, only=["a", "c"])(rows)


def test_the_jobs_go_on_after_a_failure_and_are_sorted_by_gain(script, tmp_path, monkeypatch, capsys):
    bench = script("bench_jobs")
    seconds = {"stock": 6, "port": 1, "run": 3}

    def side(folder, settings, timeout, cache):
        if settings["way"] == "patch":
            raise RuntimeError("It broke.")
        return [(bench.WHOLE, seconds[settings["way"]] + 2, "s"), (bench.AFTER_IMPORTS, seconds[settings["way"]], "s")]

    monkeypatch.setattr(bench, "in_new_process", side)
    monkeypatch.setattr(bench, "stock_side", lambda job: "stock")
    monkeypatch.setattr(sys, "argv", ["bench_jobs.py", "--tiny", "--csv", str(tmp_path / "a.csv"), "neighbours"])
    with pytest.raises(RuntimeError, match=r"These failed:\n.*neighbours.* \| patch"):
        bench.main()
    rows = [line.split()[:7] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == [
        ["2.00", "6.00", "3.00", "1.60", "8.00", "5.00", "run"],
        ["6.00", "6.00", "1.00", "2.67", "8.00", "3.00", "port"],
    ]
    assert len(script("_results").read(tmp_path / "a.csv")) == 6


def test_a_job_has_one_first_time_and_one_line_for_both_sizes(script, tmp_path, monkeypatch):
    bench, calls, seconds = script("bench_jobs"), [], iter([9, 4, 6, 2, 50, 10])

    def side(folder, settings, timeout, cache):
        calls.append((settings["points"], folder.name, cache))
        return [(bench.WHOLE, (time := next(seconds)) + 10, "s"), (bench.AFTER_IMPORTS, time, "s")]

    monkeypatch.setattr(bench, "in_new_process", side)
    monkeypatch.setattr(sys, "argv", ["bench_jobs.py", "--csv", str(tmp_path / "a.csv"), "neighbours::port"])
    with pytest.raises(SystemExit, match="False"):
        bench.main()
    small = [(30_000, way) for way in ("stock's first time", "SciPy", "first time", "port")]
    assert [call[:2] for call in calls] == [*small, (2_000_000, "SciPy"), (2_000_000, "port")]
    assert len({cache for *_, cache in calls}) == 1
    table = script("_job_figures").job_figures(script("_results").read(tmp_path / "a.csv"))
    assert table.splitlines()[2].endswith("points in a file | 50 s | 5.0 | 3.0 | 4 s | 2.0 | 1.5 |")


def test_there_is_a_job_for_every_recipe_and_port(script):
    recipes, jobs = pytest.importorskip("mps_recipes._cli").app, script("jobs.table").JOBS.values()
    commands = {command.callback.__name__.replace("_", "-") for command in recipes.registered_commands}
    assert {job.command.split()[0] for job in jobs if job.command} == commands
    assert {job.port for job in jobs if {"patch", "run"} <= set(job.ways)} == set(PORTS)


def test_the_tables_are_current(script):
    report, rows = script("report"), script("_results").read()
    for page in report.PAGES:
        text = page.read_text(encoding="utf-8")
        assert text == report.with_current_tables(text, rows), f"{page.name}: run python benchmarks/report.py"


def test_the_chart_is_current(script):
    chart = script("chart")
    groups = chart.bars(script("_results").read())
    texts = [element.text for element in ElementTree.parse(chart.CHART).iterfind(".//{*}text")]
    bars = [bar for group in groups.values() for bar in group]
    assert [text for text in texts if "×" in text] == [bar.text for bar in bars], "run python benchmarks/report.py"
    assert {*groups, *(bar.label for bar in bars)} <= set(texts)


@pytest.mark.slow
@pytest.mark.skipif(not all(map(is_installed, PORTS)), reason="needs every extra")
def test_the_scripts_record_the_figures_of_the_tables(script, simulate, fix, tmp_path):
    pytest.importorskip("yolox.config", reason="needs pixeltable-yolox")
    fix()
    (tmp_path / "each.py").write_text(RUN_EACH)
    # Pyro's likelihood, which is one of the peers, meets a silent bug of mps.
    command = ["-m", "mps_sim", "--no-silent-bugs", "each.py", ROOT / "benchmarks", "--tiny", "--csv", "figures.csv"]
    result = python(*command, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    rows = script("_results").read(tmp_path / "figures.csv")
    assert all(math.isfinite(float(row.value)) for row in rows)
    tables = [block for block in script("report").BLOCKS.values() if isinstance(block, script("_tables").Table)]
    # Someone else's program cannot be generated.
    measured = {
        each.benchmark for each in tables if each.command.startswith("bench_") and "CHECKOUT" not in each.command
    }
    assert measured <= {row.benchmark for row in rows}
