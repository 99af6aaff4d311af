import importlib.metadata
import re
import tomllib
import warnings
from pathlib import Path

import pytest

from helpers import EACH_PORT, python
from mps_ports._core import releases as _releases
from mps_ports._core.patching import PORTS, is_installed

ROOT = Path(__file__).parents[2]
ROWS = tomllib.loads((ROOT / "ci" / "matrix.toml").read_text())["rows"]


def pins_of(row):
    lines = row.get("pins", []) + row.get("over", [])
    if "constraints" in row:  # without those for Python 3.11 alone
        lines += [line for line in (ROOT / row["constraints"]).read_text().splitlines() if "< '3.12'" not in line]
    return re.findall(r"^(\S+)==(\S+)", "\n".join(lines), re.MULTILINE)


@pytest.mark.parametrize(
    ("release", "tested"),
    [
        ("2.5.3", False),
        ("2.6", True),
        ("2.8.0.post1", True),
        ("2.8.12+cpu", True),
        ("2.9.0.dev1", False),
        ("2.60", False),
        ("2.6.0rc1", True),
        ("unknown", False),
    ],
)
def test_the_range_has_both_ends(release, tested):
    assert (_releases.outside("pyg", "torch-geometric", release) is None) == tested


def test_the_ranges_are_those_of_the_matrix():
    assert set(_releases.TESTED) == {"torch", *PORTS}
    for port, ranges in _releases.TESTED.items():
        for name, ends in ranges.items():
            releases = [release for row in ROWS.values() for package, release in pins_of(row) if package == name]
            assert [_releases.outside(port, name, release) for release in releases] == [None] * len(releases)
            assert all(any(f"{release}.".startswith(f"{end}.") for release in releases) for end in ends), name


def test_the_manual_shows_the_matrix():
    page = (ROOT / "docs" / "compatibility.md").read_text().partition("## The matrix")[2]
    for name, row in ROWS.items():
        (line,) = re.findall(rf"^\| `{name}` \|.*", page, re.MULTILINE)
        shown = {"torch", "scvi-tools", "careamics", "torch-geometric", *_releases.TESTED["yolox"]}
        releases = {release for package, release in pins_of(row) if package in shown}
        assert set(re.findall(r"\d+\.[\d.]+", line)) == {row["python"], *releases}


def test_one_warning_for_each_distribution(monkeypatch):
    monkeypatch.setattr(_releases, "_warned", set())
    monkeypatch.setattr(importlib.metadata.PathDistribution, "version", "99.0")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for port in ("torch", "torch", "pyg", "pyg"):
            _releases.warn_if_untested(port)
    expected = ["torch", "torch-geometric"] if is_installed("pyg") else ["torch"]
    assert [str(warning.message).split()[1] for warning in caught] == expected
    assert "99.0 is untested: the tests cover 2.7 to " in str(caught[0].message)


@pytest.mark.parametrize("port", [each for each in EACH_PORT if PORTS[each.values[0]]])
def test_importing_a_port_warns(tmp_path, port):
    name = next(iter(_releases.TESTED[port]))
    (record := tmp_path / f"{name.replace('-', '_')}-99.0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: 99.0\n")
    result = python("-W", "error:mps-ports", "-c", f"import mps_ports.{port}", cwd=tmp_path)
    assert f"PortWarning: mps-ports: {name} 99.0 is untested" in result.stderr
