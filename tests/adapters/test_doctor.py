import importlib
import json
import re
import shutil
import sys
import time
import types
from pathlib import Path

import pytest
import torch

import mps_ports
import mps_sim
from helpers import EACH_PORT, needs, python
from mps_ops.runtime import Library, registry
from mps_ports._cli import doctor as _doctor
from mps_ports._cli.doctor import bugs, device, load, machine, times, trials
from mps_ports._cli.doctor.findings import Finding
from mps_ports._cli.doctor.isolation import isolated
from mps_ports._core import mac as _mac
from mps_ports._core.fallback import report_fallback
from mps_ports._core.patching import PORTS, is_installed
from mps_sim._silent_bugs import SILENT_BUGS
from mps_sim.metal import strict
from mps_sim.metal.library import losing_writes

PROBED = {name: bug for name, bug in bugs.BUGS.items() if callable(bug.case)}


def issue_of(text):
    return int(re.search(r"issues/(\d+)", str(text))[1])


def test_the_doctor_knows_every_bug_that_the_simulator_does():
    assert {issue_of(rule.message) for rule in SILENT_BUGS} <= {bug.issue for bug in bugs.BUGS.values()}


@pytest.mark.parametrize("minor", [7, 8, 11, 13, 14, 16])
def test_each_probe_meets_its_own_bug_in_the_releases_that_have_it(simulate, mps, minor):
    simulate(f"2.{minor}")
    met = {}
    for name, bug in PROBED.items():
        if (name, minor) == ("copy to float64", 13):  # refused aloud in this release
            continue
        try:
            assert bugs.probe(bug, mps).text == "not seen"
        except mps_sim.SilentBugError as error:
            met[name] = issue_of(error)
    active = {issue_of(rule.message) for rule in SILENT_BUGS if rule.first <= minor <= rule.last}
    if minor > 11:  # the fault of macOS 27 remains
        assert met.pop("broadcast matmul") == 180201
    if minor < 13:  # every copy with a cast is caught then
        assert met.pop("copy to float64") == 189563
    assert met == {name: bug.issue for name, bug in PROBED.items() if bug.issue in active}


def test_a_sound_device_has_no_bug(simulate, mps):
    simulate("2.11", silent_bugs=False)
    assert {bugs.probe(bug, mps).level for bug in PROBED.values()} == {"ok"}


def as_raw_memory(x):
    return x.as_strided(x.shape, x.contiguous().stride())


def one_term_too_many(stock, left, right):
    longer = left.as_strided((*left.shape[:-1], left.shape[-1] + 1), left.stride())
    return stock(longer, right.as_strided((*right.shape[:-2], right.shape[-2] + 1, 16), right.stride()))


# What a faulty Mac computes, where the simulator would only raise.
FAULTS = {
    "strided lgamma": (torch.Tensor, "lgamma", lambda stock, x: stock(as_raw_memory(x))),
    "long matmul": (torch.Tensor, "__matmul__", one_term_too_many),
    "long batched matmul": (torch.Tensor, "__matmul__", one_term_too_many),
    "large mask": (torch.Tensor, "__getitem__", lambda stock, x, mask: stock(stock(x, mask), slice(1, None))),
    "strided sampling": (torch.Tensor, "uniform_", lambda stock, x, *_: x),
    "softplus tail": (torch.nn.functional, "softplus", lambda stock, x: (1 + x.exp()).log()),
    "log1p near zero": (torch.Tensor, "log1p", lambda stock, x: (1 + x).log()),
    "linear of 3-D input": (torch.nn.functional, "linear", lambda stock, x, weight, bias: stock(x, weight)),
    "int64 amax": (torch.Tensor, "amax", lambda stock, x: stock(x).clamp(min=0)),
    "strided sort": (torch.Tensor, "sort", lambda stock, x: stock(as_raw_memory(x))),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_result_is_reported_as_present(simulate, mps, monkeypatch, name):
    simulate("2.11", silent_bugs=False)
    owner, attribute, wrong = FAULTS[name]
    stock = getattr(owner, attribute)
    monkeypatch.setattr(owner, attribute, lambda x, *rest: wrong(stock, x, *rest) if x.is_mps else stock(x, *rest))
    finding = bugs.probe(bugs.BUGS[name], mps)
    assert (finding.level, finding.text.partition(":")[0]) == ("warning", "present")


def test_a_kernel_that_does_not_compile_is_a_problem(mps, monkeypatch, request):
    op = importlib.import_module("mps_ops.detection.nms")
    monkeypatch.setattr(op, "_LIBRARY", Library(op._LIBRARY.source.replace("popcount(live);", "undeclared;")))
    op.GATE.reset()
    request.addfinalizer(op.GATE.reset)
    finding = next(check for check in device.checks() if check.name == "nms").run()
    assert finding.level == "problem"
    assert re.search(r"error: .*undeclared(.|\n)*\ndetection/nms\.metal:\d+ \| .*undeclared;", finding.text)
    if is_installed("yolox"):
        monkeypatch.delenv("MPS_PORTS_STRICT")
        finding = trials.trial("yolox", mps)
        assert (finding.level, finding.figures["error"] < 1e-4) == ("problem", True)
        assert "The kernel of nms" in finding.text


@pytest.fixture
def _light_load(monkeypatch):
    monkeypatch.setattr(load, "_ELEMENTS", 1000)
    monkeypatch.setattr(load, "_MATRIX_SIDE", 8)


@pytest.mark.usefixtures("_light_load")
def test_a_sound_device_loses_no_write_under_load(mps):
    finding = load.repeated_launches(mps)
    assert (finding.level, finding.figures) == ("ok", {"launches": 300, "failures": 0})


@pytest.mark.usefixtures("_light_load")
def test_lost_writes_are_a_problem_with_a_cure(simulate, monkeypatch):
    assert "under load" not in [check.name for check in device.checks(full=False)]
    (check,) = (check for check in device.checks(full=True) if check.name == "under load")
    with losing_writes(every=150):
        finding = check.run()
    assert finding.level == "problem"
    assert re.match("2 of 300 launches lost writes.* set MPS_PORTS_KERNELS=0", finding.text)
    monkeypatch.setenv("MPS_PORTS_KERNELS", "0")
    findings = [check.run() for check in device.checks(full=True) if check.section != "bugs"]
    assert [finding.level for finding in findings] == ["warning", "skipped"]


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_the_doctors_own_kernel_compiles_strictly():
    assert strict.faults(load._LIBRARY.source) == []


@pytest.mark.parametrize(
    ("chip", "macos", "arm", "python_for", "release", "built", "reason"),
    [
        ("Intel(R) Core(TM) i7", "14.1", "", "x86_64", (2, 7), True, "Intel chip"),
        ("Apple M2", "15.2", "1", "x86_64", (2, 11), True, "Rosetta"),
        ("Apple M2", "15.2", "1", "arm64", (2, 11), False, "CPU only"),
        ("Apple M1", "12.7.4", "1", "arm64", (2, 7), True, "needs macOS 13"),
        ("Apple M1", "13.6", "1", "arm64", (2, 11), True, "needs macOS 14"),
        ("Apple M1", "14.7", "1", "arm64", (2, 16), True, "needs macOS 15"),
        ("Apple M1 (Virtual)", "26.1", "1", "arm64", (2, 16), True, "offers torch no GPU"),
    ],
)
def test_why_mps_is_not_usable(monkeypatch, chip, macos, arm, python_for, release, built, reason):
    answers = {"machdep.cpu.brand_string": chip, "kern.osproductversion": macos, "hw.optional.arm64": arm}
    monkeypatch.setattr(_mac, "_sysctl", (answers | {"hw.memsize": str(2**34)}).get)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("platform.machine", lambda: python_for)
    assert reason in machine.why_no_mps(_mac.this_mac(), release, built)
    found = machine.hardware()
    assert re.fullmatch(rf"{re.escape(chip)}, \d+ cores, 16 GB", found["chip"].text)
    assert found["system"].text == f"macOS {macos}"
    assert found["python"].level == ("ok" if python_for == "arm64" else "problem")


@pytest.mark.parametrize(
    ("name", "value", "level"),
    [
        ("PYTORCH_ENABLE_MPS_FALLBACK", "1", "warning"),
        ("PYTORCH_MPS_FAST_MATH", "1", "problem"),
        ("PYTORCH_MPS_FAST_MATH", "0", "ok"),
        ("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "0.0", "warning"),
        ("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "0.7", "ok"),
        ("MPS_PORTS_KERNELS", "0", "warning"),
        ("MTL_SHADER_VALIDATION", "1", "warning"),
    ],
)
def test_risky_settings(monkeypatch, name, value, level):
    monkeypatch.setenv(name, value)
    assert machine.settings()[name].level == level


CHECKS = """
import os, time
from mps_ports._cli.doctor.findings import Check, Finding

def abort():
    os.write(2, b"failed assertion in MPSGraph")
    os.abort()

def checks():
    yield Check("s", "aborts", abort)
    yield Check("s", "raises", lambda: 1 / 0, "warning")
    yield Check("s", "hangs", lambda: time.sleep(60))
    yield Check("s", "passes", lambda: Finding("ok", "fine"))
    raise KeyError("between checks")
"""


def test_no_crash_or_hang_loses_the_report(tmp_path, monkeypatch):
    (tmp_path / "faulty_checks.py").write_text(CHECKS)
    monkeypatch.syspath_prepend(tmp_path)
    found = {name: f"{f.level} {f.text}" for (_, name), f in isolated("faulty_checks", ("s", "list"), 5)}
    assert list(found) == ["aborts", "raises", "hangs", "passes", "list"]
    assert re.match(
        r"problem crashed its process \(Abort.*\)\nfailed assertion in MPSGraph\n.* in abort", found["aborts"]
    )
    assert found["raises"] == "warning raises ZeroDivisionError: division by zero"
    assert found["hangs"] == "problem was stopped after 5 s without an answer"
    assert found["passes"] == "ok fine"
    assert found["list"].startswith("problem raises KeyError: 'between checks'\nat ")


def test_checks_end_when_their_time_in_all_is_up(tmp_path, monkeypatch):
    (tmp_path / "faulty_checks.py").write_text(CHECKS)
    monkeypatch.syspath_prepend(tmp_path)
    start = time.monotonic()
    found = dict(isolated("faulty_checks", ("s", "list"), 50, total_seconds=2))
    assert time.monotonic() - start < 30
    assert ("s", "passes") not in found
    assert list(found.values())[-1] == Finding("warning", "was stopped, with all after it, when 2 s were up")


def test_a_torch_that_cannot_load_is_reported(tmp_path):
    (tmp_path / "torch.py").write_text(f"raise OSError('{Path.home()}/libtorch.dylib has another architecture')")
    result = python("-m", "mps_ports", "doctor", cwd=tmp_path)
    assert result.returncode == 1
    assert re.search(r"problem +torch +raises OSError: ~/libtorch.dylib has another architecture", result.stdout)
    assert result.stdout.splitlines()[-1].startswith("1 problem and ")


def test_the_exit_code_follows_the_problems(monkeypatch, capsys):
    monkeypatch.setattr(_doctor, "isolated", lambda *_: ())
    for value, well in (("0", True), ("1", False)):
        monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", value)
        assert _doctor.examine(full=False, as_json=True) is json.loads(capsys.readouterr().out)["ok"] is well


@pytest.mark.parametrize("port", [*EACH_PORT, "port"])
def test_each_trial_passes(mps, port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finding = trials.trial(port, mps)
    assert finding.level == "ok", finding.text
    assert finding.figures["device"] == mps.type


@pytest.mark.slow
@pytest.mark.parametrize("port", EACH_PORT)
def test_each_trial_passes_with_the_kernels_turned_off(simulate, mps, port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPS_PORTS_KERNELS", "0")
    with mps_sim.count() as counts:
        finding = trials.trial(port, mps)
    assert finding.level == "ok", finding.text
    assert counts["launch"]
    assert not counts["kernel"] + counts["via_cpu"]


@pytest.mark.parametrize(
    ("port", "op", "old", "new"),
    [
        pytest.param("pyg", "mps_ops.points.padded_edges", "- offset -", "- 0.9f * offset -", marks=needs("pyg")),
        pytest.param("pyg", "mps_ops.points.edge_max", "- offset -", "- 0.9f * offset -", marks=needs("pyg")),
        pytest.param("careamics", "mps_ops.volumes.upsample_trilinear3d", "0.75f", "0.74f", marks=needs("careamics")),
        pytest.param(
            "yolox", "mps_ops.detection.detection_loss", "grad[2] *", "1.01f * grad[2] *", marks=needs("yolox")
        ),
    ],
)
def test_a_trial_finds_a_wrong_kernel_that_got_past_its_check(mps, monkeypatch, port, op, old, new):
    monkeypatch.setenv("MPS_PORTS_UPSAMPLE_TRILINEAR3D", "kernel")
    # Otherwise the autotuner would find the fault, and avoid the kernel.
    monkeypatch.setenv("MPS_PORTS_UPSAMPLED_CONV3D", "torch")
    module = importlib.import_module(op)
    assert module.GATE.is_open(mps)
    assert old in module._LIBRARY.source
    monkeypatch.setattr(module, "_LIBRARY", Library(module._LIBRARY.source.replace(old, new)))
    finding = trials.trial(port, mps)
    assert finding.level == "problem", finding.text


@pytest.mark.parametrize(("call", "step"), [(0, 1e-4), (0, 2), (3, 1e-3)])
def test_a_steps_time_leaves_out_the_first_call_and_each_calls_own_cost(monkeypatch, call, step):
    spent = []
    monkeypatch.setattr(times, "time", types.SimpleNamespace(perf_counter=lambda: sum(spent)))
    first, each = times._time_steps(lambda n: spent.append(call + n * step + 7 * (not spent)), torch.device("cpu"))
    assert (first, each) == pytest.approx((7 + call + step, step))
    assert sum(spent) - 7 < max(2, 10 * (call + step))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if port == "port" else needs(port)) for name, (port, _) in times._STEPS.items()],
)
def test_each_step_is_timed_on_its_fast_path(mps, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(times, "_time_steps", lambda steps, device: (times._seconds(steps, 1, device),) * 2)
    finding = times.time_step(name, mps)
    assert finding.level == "ok", finding.text
    if name == "scVI":
        assert "traced and fused" in str(mps_ports.status())


def test_each_port_has_a_step():
    assert {port for port, _ in times._STEPS.values()} == {*PORTS, "port"}


def test_the_times_of_a_virtual_gpu_mean_nothing_and_a_real_one_has_no_such_note(simulate, monkeypatch):
    for chip, notes in (("Apple M1 (Virtual)", 1), ("Apple M1", 0)):
        monkeypatch.setattr(times, "this_mac", lambda chip=chip: _mac.Mac(chip, "15.1", 2**33, True, False))
        assert ["mean nothing" in check.run().text for check in times.checks([])] == [True] * notes


def test_a_slower_path_is_a_warning():
    with trials.watching() as remarks:
        report_fallback("scvi", "Training", "it has hooks")
    assert (remarks.level, remarks.lines) == ("warning", ["Training takes upstream's path, because it has hooks"])


def test_the_summary_stays_short(monkeypatch, capsys):
    rejected = Finding(
        "problem", "it failed (a.metal:1: note: in here\na.metal:3:1: error: no such name\n" + "x\n" * 99
    )
    found = {
        **{("kernels", f"op{number}"): rejected for number in range(40)},
        ("bugs", "strided sort"): Finding("warning", "present"),
        ("times", "all times"): Finding("warning", "these times mean nothing"),
        ("times", "pyg"): Finding("ok", "", {"seconds": 0.01, "stock_seconds": 0.25, "first_seconds": 2}),
    }
    monkeypatch.setattr(_doctor, "isolated", lambda module, *_, **__: found.items() if module == ".device" else ())
    assert not _doctor.examine(full=True, as_json=False)
    text = capsys.readouterr().out.partition("Summary")[2]
    assert len(text.splitlines()) < 25
    for part in (
        "mean nothing",
        "kernels: 40 problem",
        "torch: strided sort",
        "op0: a.metal:3:1: error: no such name\n",
    ):
        assert part in text
    assert re.search(r"pyg +10.00 ms +250.00 ms +25.00 +2.0 s", text)


ONE_PORT = """
from mps_ports import __main__
from mps_ports._core import patching as _patching
from mps_ports._cli.doctor import load, times

load._ROUNDS, load._ELEMENTS = 1, 1000
times._MIN_TIMED_SECONDS = 0.01

if __name__ == "__main__":
    for port in set(_patching.PORTS) - {"yolox"}:
        del _patching.PORTS[port]
    __main__.main()
"""


@needs("yolox")
def test_the_full_report(simulate, tmp_path):
    (tmp_path / "one_port.py").write_text(ONE_PORT)
    result = python("-m", "mps_sim", "--torch", "2.11", "one_port.py", "doctor", "--full", "--json", cwd=tmp_path)
    assert (result.returncode, result.stderr, [path.name for path in tmp_path.iterdir()]) == (0, "", ["one_port.py"])
    report = json.loads(result.stdout)
    assert list(report) == ["ok", "machine", "versions", "settings", "device", "kernels", "bugs", "ports", "times"]
    assert list(report["times"]) == ["all times", "yolox", "port"]
    assert report["times"]["all times"]["text"] == "these times mean nothing, because the GPU is simulated"
    assert all(report["times"][name]["seconds"] > 0 for name in ("yolox", "port"))
    assert "not a Mac" in report["device"]["mps"]["text"]
    assert {entry["level"] for entry in report["kernels"].values()} == {"ok"}
    assert {"nms", "fps", "max_pool3d", "softplus", "simota"} <= set(report["kernels"]) <= set(registry.gates())
    assert report["device"]["under load"]["failures"] == 0
    levels = [report["bugs"][name]["level"] for name in ("strided lgamma", "int64 amax", "scatter_reduce of NaN")]
    assert levels == ["warning", "ok", "skipped"]
    assert report["ports"]["yolox"]["device"] == "mps"
    assert report["ports"]["yolox"]["error"] < report["ports"]["yolox"]["limit"]
