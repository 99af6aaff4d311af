"""Whole jobs by the clock: each from generated files to its result in a new process, beside stock's, with four threads.

Usage: python benchmarks/bench_jobs.py [JOB[:SIZE[:WAY,...]] ...] [--weights FILE] [--photos FOLDER]

A job has the sizes small and large. Its ways are port (the changed import), patch and run, or else recipe. With no
names, all jobs run in all sizes and ways. For example, jpeg:large:port,run leaves out the small input and the patch.
With --tiny, only jpeg runs, unless you name others or "all".

Stock and the first way run twice on a job's first size. The "first time" compiles the kernels and times the choices, as
on a new machine, and the job's later processes find those in the cache. torch also keeps some kernels that it compiles.
"whole" is a process's time from start to exit, and "after imports" leaves out Python's start, every import, and the
exit. The last table goes from the lowest gain up.
On a Mac, stock runs on the CPU, except for CAREamics, which picks its own device. Stock PyG needs pyg-lib.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from _run import Run, argument_parser
from _timing import verdict
from jobs import FIGURES, PYG_EXTENSIONS, SETTINGS
from jobs.table import JOBS, SIZES, Job

BENCHMARK, THREADS, FIRST_TIME = "jobs", 4, "first time"
WHOLE, AFTER_IMPORTS, EACH_IMAGE = "whole", "after imports", "each further image"
_THREAD_VARIABLES = [f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")]
_THREAD_VARIABLES += ["OPENCV_FOR_THREADS_NUM", "OPENCV_FFMPEG_THREADS", "VECLIB_MAXIMUM_THREADS"]
_LINES_OF_A_FAILURE = 15


class Request(NamedTuple):
    """A job, and the sizes and the ways in which to do it."""

    job: Job
    sizes: tuple[str, ...]
    ways: tuple[str, ...]


class Result(NamedTuple):
    """The figures of one way of doing a job, and stock's or its peer's, which are empty if neither ran."""

    case: str
    way: str
    figures: dict[str, float]
    stock: dict[str, float]

    def gain(self, measure: str = AFTER_IMPORTS) -> float:
        """Return how many times as fast as stock it was, or infinity if there is nothing to compare it with."""
        return self.stock.get(measure, float("inf")) / self.figures[measure]


def requests(names: list[str], is_tiny: bool) -> list[Request]:
    """Return what the command line asks for, or raise ``ValueError``."""
    if not names and is_tiny:
        names = ["jpeg::port"]
    found = []
    for text in list(JOBS) if names in ([], ["all"]) else names:
        name, size, listed, *_ = *text.split(":"), "", ""
        if name not in JOBS:
            raise ValueError(f"there is no job {name}; choose from {', '.join(JOBS)}")
        job = JOBS[name]
        ways = tuple(listed.split(",")) if listed else job.ways
        if size not in ("", *SIZES) or not set(ways) <= set(job.ways):
            raise ValueError(f"{name} has the sizes {' and '.join(SIZES)}, and the ways {', '.join(job.ways)}")
        found.append(Request(job, ("tiny",) if is_tiny else (size,) if size else SIZES, ways))
    return found


def environment(settings: dict[str, Any], cache: Path) -> dict[str, str]:
    """Return the variables of a job's process, which keeps its kernels and choices in ``cache``."""
    search_path = [str(Path(__file__).parent), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    variables = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(settings["threads"]))
    variables |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, search_path)), "MPLBACKEND": "agg"}
    return variables | {"MPS_PORTS_SAVE_CHOICES": "1", "MPS_PORTS_CACHE": str(cache)}


def in_new_process(folder: Path, settings: dict[str, Any], timeout: float, cache: Path) -> list[tuple[str, float, str]]:
    """Do one side of a job in ``folder``, and return its figures as a measure, a value and a unit.

    Raises:
        RuntimeError: If it fails or runs out of time. The message has the end of its output.
    """
    folder.mkdir(exist_ok=True)
    (folder / SETTINGS).write_text(json.dumps(settings))
    variables = environment(settings, cache)
    with (folder / "output.txt").open("w+", errors="replace") as output:
        command, start = [sys.executable, "-m", "jobs.process"], time.perf_counter()
        try:
            subprocess.run(
                command, cwd=folder, env=variables, stdout=output, stderr=output, timeout=timeout, check=True
            )
        except subprocess.SubprocessError as error:
            output.seek(0)
            raise RuntimeError(f"{error}\n{''.join(output.readlines()[-_LINES_OF_A_FAILURE:])}") from None
        whole = time.perf_counter() - start
    return [(WHOLE, whole, "s"), *(tuple(json.loads(line)) for line in (folder / FIGURES).read_text().splitlines())]


def stock_side(job: Job) -> str | None:
    """Return the job's peer, or "stock", or None if PyG lacks the compiled package that stock needs."""
    can_run = job.port != "pyg" or any(map(importlib.util.find_spec, PYG_EXTENSIONS))
    return job.peer or ("stock" if can_run else None)


class Jobs:
    """Does jobs, and keeps their results and failures."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._run, self._timeout = Run(options), options.timeout
        # A simulated device does not reach a new process.
        self._device = torch.device("cpu") if options.tiny and not options.laptop else self._run.device
        threads = 1 if options.tiny else THREADS
        self._common = {
            "laptop": options.laptop,
            "threads": threads,
            "workers": 0 if options.tiny else threads,
            "weights": options.weights and str(options.weights),
            "photos": sorted(map(str, options.photos.glob("*.jpg"))) if options.photos else [],
            "checkout": options.checkout and str(options.checkout.resolve()),
        }
        self._run.note = (
            f"Each side is one new process with {threads} thread{'s' * (threads > 1)}. "
            f"YOLOX has {'trained' if options.weights else 'random'} weights, "
            f"and sees {'parts of real photos' if options.photos else 'generated pictures'}."
        )
        self.results: list[Result] = []
        self.failures: list[str] = []
        self.met: list[bool] = []

    def _settings(self, job: Job, numbers: dict[str, Any], way: str, command: str) -> dict[str, Any]:
        is_stock_on_a_mac = way == "stock" and self._device.type == "mps"
        device = "cpu" if is_stock_on_a_mac else self._device.type
        words = [word.format(**numbers) for word in command.split()]
        if words:
            words += ["--out", "out"] + ["--device", device] * (words[0] != "yolox-export")
        return numbers | {"way": way, "port": job.port, "program": job.program, "device": device, "command": words}

    def _fail(self, what: str, error: Exception) -> None:
        print(f"{what} FAILED: {type(error).__name__}: {error}", flush=True)
        self.failures.append(what)

    def _side(self, case: str, way: str, folder: Path, settings: dict[str, Any]) -> dict[str, float]:
        """Record and return one side's figures. There are none if it fails."""
        try:
            figures = in_new_process(folder / way, settings, self._timeout, folder.parent / "cache")
        except RuntimeError as error:
            self._fail(f"{case} | {way}", error)
            return {}
        return {name: self._run.record(BENCHMARK, case, way, name, *rest, self._device) for name, *rest in figures}  # type: ignore[arg-type,call-arg]

    def do(self, request: Request, size: str, folder: Path) -> None:
        """Write a job's inputs into a new folder, and time each way and stock. The cache lies beside that folder."""
        job, inputs = request.job, folder / "inputs"
        numbers = self._common | job.numbers_for(size) | {"inputs": str(inputs)}
        case = job.title.format(**numbers)
        if job.port == "pointnet" and not numbers["checkout"]:
            print(f"{case}: left out, since it needs --checkout.")
            return
        try:
            inputs.mkdir(parents=True)
            torch.manual_seed(0)
            job.write_inputs(inputs, **numbers)
            if job.preparation:
                settings = self._settings(job, numbers, "recipe", job.preparation)
                in_new_process(inputs, settings, self._timeout, inputs / "cache")
        except Exception as error:
            self._fail(f"{case} | its inputs", error)
            return
        if not (other := stock_side(job)):
            print(f"{case}: stock is left out, since it needs pyg-lib or torch-cluster.")
        first = [(FIRST_TIME, request.ways[0])] if size == request.sizes[0] != "tiny" else []
        stock: dict[str, float] = {}
        for name in [f"stock's {FIRST_TIME}"] * len(first) + [other] if other else []:
            stock = self._side(case, name, folder, self._settings(job, numbers, str(other), job.command))
        for name, way in [*first, *zip(request.ways, request.ways, strict=True)]:
            if figures := self._side(case, name, folder, self._settings(job, numbers, way, job.command)):
                self.results.append(result := Result(case, name, figures, stock))
                if job.target and EACH_IMAGE in stock and name == "port":
                    self.met.append(verdict("  Times as fast for each image", result.gain(EACH_IMAGE), job.target))


def show(results: list[Result]) -> None:
    """Print a row for each result, from the lowest gain to the highest."""

    def columns(result: Result, measure: str) -> str:
        if not result.stock:
            return f"{'':6}{'':8}{result.figures[measure]:8.2f}"
        return f"{result.gain(measure):6.2f}{result.stock[measure]:8.2f}{result.figures[measure]:8.2f}"

    print(f"\n{'After the imports, s':>22}   {'Whole, s':>22}\n" + 2 * f"{'Gain':>6}{'Stock':>8}{'Ours':>8}   ")
    for result in sorted(results, key=Result.gain):
        print(columns(result, AFTER_IMPORTS), columns(result, WHOLE), f"{result.way:10} {result.case}", sep="   ")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--weights", type=Path, help="YOLOX-Nano's (default: random ones)")
    parser.add_argument("--photos", type=Path, help="JPEG files to cut YOLOX's inputs from (default: generated ones)")
    parser.add_argument("--checkout", type=Path, help="a clone of yanx27/Pointnet_Pointnet2_pytorch, for pointnet")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one process (default: %(default)s)")
    options = parser.parse_args()
    try:
        wanted = requests(options.names, options.tiny)
    except ValueError as error:
        parser.error(str(error))
    jobs = Jobs(options)
    for request in wanted:
        with tempfile.TemporaryDirectory() as folder:
            for size in request.sizes:
                jobs.do(request, size, Path(folder, size))
    show(jobs.results)
    if jobs.failures:
        raise RuntimeError("\n".join(["These failed:", *jobs.failures]))
    sys.exit(not all(jobs.met))


if __name__ == "__main__":
    main()
