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
