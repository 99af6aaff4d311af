"""``mps-ports run``. Most of these programs import no torch, and so start in a tenth of a second."""

import gc
import json
import os
import zipfile

import pytest
import torch

from helpers import needs, python, python_with_mps
from mps_ports._cli.run import hint as hints
from mps_ports._cli.run import loaders
from mps_ports._core.changes import together

REPORT = "import json, sys; print(json.dumps([__name__, sys.argv[1:], sys.path[0], 'torch' in sys.modules]))\n"


@pytest.fixture
def run(tmp_path):
    """Write some files into a new folder, and use ``mps-ports run`` there."""

    def start(*arguments, files=None, launch=python):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        extended = {
            name: os.pathsep.join([str(tmp_path / "installed"), os.environ.get(name, "")]).rstrip(os.pathsep)
            for name in ("PATH", "PYTHONPATH")
        }
        return launch("-m", "mps_ports", "run", *arguments, cwd=tmp_path, env=os.environ | extended)

    return start


PROGRAMS = {
    "script": (["tools/train.py"], {"tools/train.py": REPORT}),
    "module": (["-m", "tools.train"], {"tools/__init__.py": "", "tools/train.py": REPORT}),
    "package": (["-m", "tools"], {"tools/__init__.py": "", "tools/__main__.py": REPORT}),
    "command on the path": (["toy-train"], {"installed/toy-train": f"#!/usr/bin/env python3\n{REPORT}"}),
}


@pytest.mark.parametrize("kind", PROGRAMS)
@pytest.mark.parametrize("ours", [[], ["--cuda", "--only", "pyg", "--only=yolox"]])
def test_the_program_gets_its_own_arguments_and_nothing_is_imported_for_it(run, tmp_path, kind, ours):
    program, files = PROGRAMS[kind]
    theirs = ["--cuda", "--only", "x", "-m", "--c", "-h", "--", "--o", ""]
    result = run(*ours, *program, *theirs, files=files)
    folder = {"script": "tools", "command on the path": "installed"}.get(kind, "")
    assert json.loads(result.stdout) == ["__main__", theirs, str(tmp_path / folder), False], result.stderr


LIKE_PYTHON = """
import atexit, pickle, sys, sibling
class Result: ...
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Result())))))
print(__file__, __package__, __spec__, sys.argv[0], type(__builtins__))
"""


@pytest.mark.parametrize("end", ["sys.exit(3)", "import signal; signal.raise_signal(signal.SIGINT)"])
def test_a_script_starts_and_ends_as_under_python(run, tmp_path, end):
    actual = run("--cuda", "tools/train.py", files={"tools/train.py": LIKE_PYTHON + end, "tools/sibling.py": ""})
    expected = python("tools/train.py", cwd=tmp_path)
    assert "Result" in expected.stdout
    assert (actual.returncode, actual.stdout) == (expected.returncode, expected.stdout)


def test_a_zip_application(run, tmp_path):
    with zipfile.ZipFile(tmp_path / "tool.pyz", "w") as archive:
        archive.writestr("__main__.py", "print(__name__)")
    assert run("tool.pyz").stdout == "__main__\n"


def test_an_installed_command_comes_before_a_folder_and_gives_its_exit_code(run):
    files = {
        "installed/toy.py": "import sys\ndef main():\n    return len(sys.argv)",
        "installed/toy-1.dist-info/METADATA": "Name: toy\nVersion: 1",
        "installed/toy-1.dist-info/entry_points.txt": "[console_scripts]\ntoy-train = toy:main",
        "toy-train/data.txt": "",
    }
    assert run("toy-train", *"abcd", files=files).returncode == 5


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "Name a script"),
        (["--cuda", "-m"], "Name a script"),
        (["absent.py"], "Cannot read the script absent.py"),
        (["-m", "absent.train"], "no module named absent.train"),
        (["-m", "train.py"], "no module named train.py"),
        (["--only", "jax", "train.py"], "invalid choice: 'jax'"),
        (["toy-shell"], "toy-shell is not written in Python"),
        (["train.ipynb"], "train.ipynb is a notebook"),
    ],
)
def test_a_wrong_command_line_gets_one_message(run, arguments, text):
    files = {"train.py": "raise SystemExit(0)", "train.ipynb": "{}", "installed/toy-shell": "#!/bin/sh\n"}
    result = run(*arguments, files=files)
    assert result.returncode != 0
    assert text in result.stderr
    assert "Traceback" not in result.stderr


BROKEN = {"installed/torch_geometric/__init__.py": "raise OSError('a library is missing')"}


def test_a_broken_framework_that_is_not_used_stops_nothing(run):
    script = "import importlib.util; print(importlib.util.find_spec('torch_geometric').origin)"
    result = run("train.py", files={**BROKEN, "train.py": script})
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.strip().endswith(next(iter(BROKEN)))


def test_a_broken_framework_that_is_used_raises_its_own_error(run):
    script = "try:\n    import torch_geometric\nexcept OSError as error:\n    print(error)"
    result = run("train.py", files={**BROKEN, "train.py": script})
    assert (result.returncode, result.stdout) == (0, "a library is missing\n")


@pytest.mark.parametrize(
    ("options", "before", "warnings"),
    [([], "", 1), (["--only", "yolox"], "", 0), ([], "import mps_ports; mps_ports.unpatch()", 0)],
)
def test_a_framework_that_cannot_be_patched_runs_unpatched(run, options, before, warnings):
    script = f"{before}\nimport torch_geometric as pyg; print(type(pyg.__spec__.loader).__name__)"
    result = run(*options, "train.py", files={"installed/torch_geometric/__init__.py": "", "train.py": script})
    assert result.stdout == "SourceFileLoader\n", result.stderr
    assert result.stderr.count("going on without the pyg port") == warnings


WORKERS = """
import multiprocessing, sys
from mps_ports._core.patching import waiting

def report(depth):
    print(*waiting, "torch" in sys.modules, flush=True)
    if depth:
        worker = multiprocessing.get_context("spawn").Process(target=report, args=(depth - 1,))
        worker.start()
        worker.join()

if __name__ == "__main__":
    report(2)
"""


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]])
def test_workers_and_their_workers_get_the_same_patches(run, program):
    result = run("--cuda", "--only", "pyg", *program, files={"train.py": WORKERS})
    assert result.stdout.splitlines() == ["cuda pyg False"] * 3, result.stderr


@pytest.mark.filterwarnings("ignore")
def test_a_loader_that_cannot_be_pickled_loads_without_workers(request, capsys):
    changes = together(loaders.table())
    changes.__enter__()
    request.addfinalizer(changes.__exit__)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = torch.utils.data.DataLoader(range(4), 2, collate_fn=lambda batch: sum(batch), **options)
    assert [*loader, *loader] == [1, 5, 1, 5]
    assert capsys.readouterr().err.count("loading data without workers") == 1


LATE_PATCHES = """
import sys, mps_ports
with mps_ports.patch("cuda"):
    import torch
from mps_ports._core.patching import applied
print(*applied)

class Head(torch.nn.Module):
    def decode_outputs(self): ...

print(*applied, "yolox" in sys.modules)
"""


def test_a_program_may_patch_too_and_a_copy_of_yolox_needs_no_package(run):
    result = run("--cuda", "train.py", files={"train.py": LATE_PATCHES})
    assert result.stdout.splitlines() == ["pointnet cuda", "pointnet cuda yolox False"], result.stderr


@needs("pyg")
@pytest.mark.slow
def test_a_worker_gets_cuda_and_a_framework_that_the_script_does_not_name(run):
    files = {
        "work.py": "def work():\n"
        "    import torch, torch_geometric.nn as nn\n"
        "    print(nn.fps(torch.rand(8, 3).cuda()).device)",
        "train.py": "import multiprocessing, work\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=work.work).start()",
    }
    result = run("--cuda", "train.py", files=files, launch=python_with_mps)
    assert result.stdout == "mps:0\n", result.stderr


@pytest.fixture
def hint(mps, capsys, monkeypatch):
    """Watch for questions about CUDA, on a GPU that starts empty. Return a function that ends the program."""
    if mps.type != "mps":
        pytest.skip("needs mps and no CUDA")
    at_exit, allocated = [], torch.mps.current_allocated_memory
    gc.collect()
    before = allocated()
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: max(0, allocated() - before))
    monkeypatch.setattr("atexit.register", at_exit.append)

    def lines_before_and_after_exit():
        early = capsys.readouterr().err.count("mps-ports run --cuda")
        for function in at_exit:
            function()
        return early, capsys.readouterr().err.count("mps-ports run --cuda")

    with together(hints.table()):
        yield lines_before_and_after_exit


FORWARD = "[nn.Linear(1, 1).to(device)(torch.ones(1).to(device)) for _ in range(2)]"


@pytest.mark.parametrize(
    ("program", "lines"),
    [
        (f"device = 'cuda' if torch.cuda.is_available() else 'cpu'; {FORWARD}", (1, 0)),
        ("torch.cuda.device_count()", (0, 1)),
        ("with contextlib.suppress(RuntimeError, AssertionError): torch.ones(1).cuda()", (1, 0)),
        (f"torch.cuda.is_available(); device = 'mps'; {FORWARD}", (0, 0)),
        (f"torch.cuda.is_available() or torch.backends.mps.is_available(); device = 'cpu'; {FORWARD}", (0, 0)),
        (f"torch._utils._get_available_device_type(); device = 'cpu'; {FORWARD}", (0, 0)),
    ],
)
def test_one_line_names_the_flag_if_the_program_wanted_cuda_and_got_no_gpu(hint, program, lines):
    exec(f"import contextlib, torch; from torch import nn\n{program}", {"__name__": "__main__"})
    assert hint() == lines
