"""Check the last commit as a user would get it: as a wheel and from a git URL, outside the checkout."""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Callable
from pathlib import Path

from _environments import ROOT, create, uv

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# The quick recipes. Most are cut short, since the tests judge their results.
RECIPES = {
    "scvi": ["lymph-node"],
    "careamics": ["flywing --epochs 1"],
    "pyg": ["pointnet-classification --epochs 1"],
    "yolox": ["yolox-train --epochs 1"],
}
RECIPES["all"] = [recipe for recipes in RECIPES.values() for recipe in recipes]
# These come without a wheel, but are pure Python.
_WITHOUT_WHEEL = ["cell2location", "docrep", "flowio", "pims"]
_WHEELS_ONLY = ["--only-binary=:all:", *(f"--no-binary={name}" for name in _WITHOUT_WHEEL)]


def run(*command: object, cwd: Path, env: dict[str, str] | None = None) -> str:
    return subprocess.run([*map(str, command)], cwd=cwd, env=env, check=True, capture_output=True, text=True).stdout


def holds_every_file(wheel: Path, clone: Path) -> None:
    """Check that the wheel is pure Python and has every tracked file of the packages, such as the Metal text."""
    roots = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    wanted = {path.partition("/")[2] for path in run("git", "ls-files", *roots, cwd=clone).splitlines()}
    wanted |= {f"{Path(root).name}/py.typed" for root in roots}
    with zipfile.ZipFile(wheel) as archive:
        if missing := wanted - set(archive.namelist()):
            raise ValueError(f"The wheel lacks {', '.join(sorted(missing))}.")
    if not wheel.name.endswith("-py3-none-any.whl"):
        raise ValueError(f"{wheel.name} is not pure Python.")


def resolves_to_wheels(wheel: Path, extras: str, *options: object) -> None:
    """Check that the releases which an installer would pick have wheels, since it would not go back to older ones."""
    variables = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    for platform, python in itertools.product(("aarch64-apple-darwin", "linux"), ("3.11", "3.12", "3.13")):
        resolve = ["pip", "compile", "-", f"--python-platform={platform}", f"--python-version={python}"]
        picked = uv(*resolve, *options, input=f"{wheel}[{extras}]", env=variables)
        uv(*resolve, *_WHEELS_ONLY, input=picked, env=variables)


def installs_and_runs(url: str, extra: str | None, python: str) -> None:
    """Install one extra alone, unpinned, and run its quick recipes. With no extra, run the doctor."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        variables = create(folder / "env", python)
        variables.pop("PYTHONPATH", None)
        requirement = f"mps-ports{f'[{extra}]' if extra else ''} @ {url}"
        uv(
            "pip",
            "install",
            *_WHEELS_ONLY,
            *(["--no-binary=mps-ports"] * url.startswith("git+")),
            requirement,
            env=variables,
        )
        if extra is None:
            # The doctor runs every kernel, so it needs all of their files and, off a Mac, the simulator's.
            simulated = [] if sys.platform == "darwin" else ["-m", "mps_sim"]
            run("python", *simulated, folder / "env" / "bin" / "mps-ports", "doctor", cwd=folder, env=variables)
        for number, recipe in enumerate(RECIPES[extra] if extra else []):
            run("mps-recipes", *recipe.split(), "--quick", "--out", number, cwd=folder, env=variables)
            (folder / str(number) / "metrics.json").stat()


def passes(name: str, check: Callable[[], None]) -> bool:
    try:
        check()
    except (subprocess.CalledProcessError, OSError, ValueError) as error:
        print(f"FAILED  {name}: {error}\n{getattr(error, 'stdout', None) or ''}{getattr(error, 'stderr', None) or ''}")
        return False
    print(f"ok      {name}", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the checks whose names hold all of these")
    parser.add_argument("--python", default="3.13", help="for the installs (default: %(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        clone = Path(scratch) / "clone"
        run("git", "clone", ROOT, clone, cwd=ROOT)
        run("git", "checkout", "-B", "checked", cwd=clone)
        uv("build", "--out-dir", scratch, clone)
        (wheel,) = Path(scratch).glob("*.whl")
        checks: dict[str, Callable[[], None]] = {
            "files of the wheel": functools.partial(holds_every_file, wheel, clone)
        }
        for name in PROJECT["project"]["optional-dependencies"]:
            checks[f"macOS arm64 and Linux, extra {name}"] = functools.partial(resolves_to_wheels, wheel, name)
        pinned = functools.partial(resolves_to_wheels, wheel, "all,dev", "--constraint", clone / "constraints.txt")
        checks["macOS arm64 and Linux, the pins of run.py"] = pinned
        for source, url in {"wheel": wheel.as_uri(), "git": f"git+{clone.as_uri()}"}.items():
            for extra in (None, *RECIPES):
                name = f"install from {source}, {f'extra {extra}' if extra else 'base'}"
                checks[name] = functools.partial(installs_and_runs, url, extra, options.python)
        results = [passes(name, check) for name, check in checks.items() if all(word in name for word in options.words)]
    sys.exit(not all(results) if results else "No check has such a name.")


if __name__ == "__main__":
    main()
