import os

from helpers import python

SCRIPT = """
import sys, torch
print(sys.argv[1:], torch.ones(3, device="mps").expand(2, 3).lgamma().device)
"""


def test_a_script_gets_the_device_and_its_own_arguments(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = python("-m", "mps_sim", "--torch", "2.16", tmp_path / "script.py", "--torch", "-m")
    assert result.stdout.strip() == "['--torch', '-m'] mps:0", result.stderr


def test_a_module_meets_silent_bugs_unless_they_are_off(tmp_path):
    (tmp_path / "work.py").write_text(SCRIPT)
    assert "SilentBugError" in python("-m", "mps_sim", "--torch", "2.7", "-m", "work", cwd=tmp_path).stderr
    result = python("-m", "mps_sim", "--torch", "2.7", "--no-silent-bugs", "-m", "work", "-x", cwd=tmp_path)
    assert result.stdout.strip() == "['-x'] mps:0", result.stderr


def test_a_missing_compiler_is_named(tmp_path):
    result = python("-m", "mps_sim", "-m", "this", env=os.environ | {"CXX": "no-such-compiler"})
    assert result.returncode == 2
    assert "needs a C++20 compiler" in result.stderr


def test_the_command_and_the_plugin_take_a_macos(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import torch\ndef test_it():\n    assert not torch.backends.mps.is_macos_or_newer(15, 0)\ntest_it()"
    )
    assert python("-m", "mps_sim", "--torch", "2.11", "--macos", "14", tmp_path / "test_it.py").returncode == 0
    options = "-p", "mps_sim.pytest_plugin", "--mps-torch", "2.11", "--mps-macos", "14"
    result = python("-m", "pytest", *options, cwd=tmp_path, env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert result.returncode == 0, result.stdout
    assert "as torch 2.11 on macOS 14" in result.stdout
