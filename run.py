"""Run a command in this checkout's own environment, setting that up first if need be.

Usage: python3 run.py COMMAND [ARGS]
       python3 run.py mps-recipes lymph-node --quick
       python3 run.py pytest -n logical

It needs only Python 3.9 or later, such as a Mac's own. Packages go into the folder .venv. They need Python 3.11 to
3.13, so if this is another one, uv finds one that fits, or downloads it into uv's own folder.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
UV_FOLDER, STAMP = VENV / "uv", VENV / "installed"
# The releases of Python for which every pin of constraints.txt has a wheel.
OLDEST, NEWEST = 11, 13
FITS = f"""
import platform, sys, sysconfig
is_usual = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
is_intel_mac = sys.platform == "darwin" and platform.machine() != "arm64"
sys.exit(is_intel_mac or not (is_usual and (3, {OLDEST}) <= sys.version_info[:2] <= (3, {NEWEST})))
"""


def succeeds(*command: object) -> bool:
    try:
        return subprocess.run([str(part) for part in command], capture_output=True).returncode == 0
    except OSError:
        return False


def fits(python: object) -> bool:
    """Return whether a Python runs, and whether the pinned packages can be installed for it."""
    return succeeds(python, "-I", "-S", "-c", FITS)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def find_uv() -> str:
    """Return the path of uv, which is installed into the environment's folder if the system has none."""
    if found := shutil.which("uv") or shutil.which("uv", path=UV_FOLDER / "bin"):
        return found
    # Debian's Python may lack ensurepip, and a system's pip may refuse to install anywhere but into a folder.
    pip_python = PYTHON if succeeds(PYTHON, "-m", "ensurepip") else sys.executable
    if not succeeds(pip_python, "-m", "pip", "--version"):
        sys.exit("This Python has neither pip nor ensurepip. Install one (Debian: apt install python3-venv), or uv.")
    pip = [pip_python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*map(str, pip), "--target", str(UV_FOLDER), "uv"], check=True)
    return str(UV_FOLDER / "bin" / "uv")


def create() -> None:
    """Make an empty environment with a Python that fits. If this one does not, uv finds or downloads another."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", VENV], check=True)
    if fits(PYTHON):
        return
    # So far, the environment has served only to install uv.
    uv = find_uv()
    for path in set(VENV.iterdir()) - {UV_FOLDER}:
        remove(path)
    request = f"cpython->=3.{OLDEST},<3.{NEWEST + 1}" + ("-macos-aarch64-none" if sys.platform == "darwin" else "")
    subprocess.run([uv, "venv", "--allow-existing", "--no-project", "--python", request, str(VENV)], cwd=ROOT)
    if not fits(PYTHON):
        sys.exit(
            f"The pinned packages need Python 3.{OLDEST} to 3.{NEWEST}. This is {platform.python_version()}, and uv "
            f"could not supply another. Install Python 3.{NEWEST} (from python.org, or with: brew install "
            f"python@3.{NEWEST}), and then run: python3.{NEWEST} {shlex.join(sys.argv)}"
        )


def set_up() -> None:
    """Install everything into .venv, unless that is already done for these requirements and this folder."""
    inputs = [ROOT / "pyproject.toml", ROOT / "constraints.txt"]
    wanted = hashlib.sha256(b"".join(path.read_bytes() for path in inputs) + bytes(ROOT)).hexdigest()
    if STAMP.exists() and STAMP.read_text() == wanted and succeeds(PYTHON, "-I", "-S", "-c", ""):
        return
    print(f"Setting up {VENV}. This is done once, and needs the network.", flush=True)
    is_new = not fits(PYTHON)
    try:
        if is_new:
            if PYTHON.exists():
                print(f"Its Python is broken, or not one of 3.{OLDEST} to 3.{NEWEST}, so it is made anew.", flush=True)
            remove(VENV)
            create()
        install = [find_uv(), "pip", "install", "--quiet", "--python", str(PYTHON), "--constraint", "constraints.txt"]
        subprocess.run([*install, "--editable", ".[all,dev]"], cwd=ROOT, check=True)
    except BaseException:
        # An older environment stays, since the user may have added to it. The next run tries to update it again.
        if is_new:
            remove(VENV)
        raise
    STAMP.write_text(wanted)


def main() -> None:
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit(f"This is Python {platform.python_version()}. Install Python 3.{NEWEST}, and run this with it.")
    if platform.system() == "Darwin" and platform.machine() != "arm64":
        sys.exit("This is an Intel Python, for which pip has no recent torch. On Apple silicon, use an arm64 Python.")
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    try:
        set_up()
    except subprocess.CalledProcessError:
        sys.exit("The set-up failed, for the reason above. Run the same command to try again.")
    environment = os.environ | {"PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}", "VIRTUAL_ENV": str(VENV)}
    try:
        os.execvpe(sys.argv[1], sys.argv[1:], environment)
    except FileNotFoundError:
        sys.exit(f"There is no command {sys.argv[1]}.")


if __name__ == "__main__":
    main()
