"""One run of a recipe: its device, what it prints, and the folder with its results."""

import collections
import contextlib
import importlib.metadata
import json
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Self
from unittest import mock

import matplotlib.pyplot as plt
import torch
from tqdm import tqdm

from mps_ops.runtime import is_out_of_memory
from mps_ports.support import default_device, gpu_name, staged

from .folders import report_skipped, walk
from .inputs import METRICS, Inputs
from .progress import ProgressBar
from .quiet import quiet_frameworks
from .results_folder import ResultsFolder, locked
from .stopping import stoppable
from .text import font_families


def _choose_device(name: str | None) -> torch.device:
    """Return the named device if this machine has it, or the default device if ``name`` is None."""
    if name is None:
        return default_device()
    device_counts = {"cpu": 1, "mps": int(torch.backends.mps.is_available()), "cuda": torch.cuda.device_count()}
    device_type, _, index = name.partition(":")
    count = device_counts.get(device_type, 0)
    if count == 0 or index not in ["", *map(str, range(count))]:
        available = ", ".join(found for found, number in device_counts.items() if number)
        raise ValueError(f"This machine has no device {name!r}. It has: {available}.")
    return torch.device(name)


class Run:
    """One run of a recipe. Use it as ``with Run(...) as run:``.

    Inside the block, no other run can use the folder, SIGTERM acts as Ctrl-C does, and the frameworks are quiet.

    Args:
        recipe: The recipe's name on the command line.
        quick: Whether this is a short run, as with ``--quick``.
        device: ``"mps"``, ``"cuda"`` or ``"cpu"``, with an optional index. None picks the first that is available.
        out: The folder for the results. None means ``results/RECIPE``, or ``results/RECIPE-quick`` if quick.
        seed: The random seed, which the recipe applies itself.
        inputs: Every file and folder that the user gave. None stands for an option that was left out. See ``protect``.
        outputs: The names of the files and folders that the recipe writes into ``out``, besides ``metrics.json``.
            They may have wildcards, as ``denoised*.tif`` has.

    Attributes:
        can_resume: Whether a checkpoint has been written, so that Ctrl-C ends with advice to use ``--resume``.
        folder: What moves earlier results out of the way.

    Raises:
        ValueError: If this machine lacks the device, or an output would replace an input.
        OSError: If the folder cannot be written to, or another run is writing to it.
    """

    def __init__(
        self,
        recipe: str,
        *,
        quick: bool,
        device: str | None,
        out: Path | None,
        seed: int,
        inputs: Iterable[Path | None] = (),
        outputs: Iterable[str] = (),
    ) -> None:
        self.can_resume = False
        self.quick = quick
        self.seed = seed
        self.device = _choose_device(device)
        # A quick run never replaces the results of a full run.
        self.out = out or Path("results") / (f"{recipe}-quick" if quick else recipe)
        self._recipe = recipe
        self._step_seconds: dict[str, float] = {}
        self._cleanup = contextlib.ExitStack()
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.out).close()
        except OSError as error:
            raise OSError(f"Cannot write to {self.out} ({error.strerror}). Choose another --out.") from error
        self._outputs = list(outputs)
        self._inputs = Inputs(self.out, self._outputs)
        self.folder = ResultsFolder(self.out, recipe, self._inputs, self.say)
        self.protect(*inputs)
        plt.switch_backend("agg")

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(locked(self.out, "--out"))
            self.folder.remove_unfinished(self._outputs)
            cleanup.enter_context(stoppable())
            cleanup.enter_context(quiet_frameworks())
            cleanup.enter_context(plt.rc_context({"font.family": font_families()}))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # Lightning turns Ctrl-C into SystemExit.
        if isinstance(error, KeyboardInterrupt | SystemExit) and self.can_resume:
            print("\nStopped. To resume from the last checkpoint, repeat the command with --resume.")
        self._cleanup.__exit__(kind, error, traceback)
        # A MemoryError with a message already says what did not fit.
        if error and is_out_of_memory(error) and not (isinstance(error, MemoryError) and str(error)):
            raise MemoryError(f"The run on {self.device} ran out of memory. Try smaller batches or inputs.") from error

    def lock(self, folder: Path, option: str) -> None:
        """Keep other runs out of a further folder, which ``option`` names, until this one ends."""
        if folder.resolve() != self.out.resolve():
            self._cleanup.enter_context(locked(folder, option))

    def protect(self, *paths: Path | None) -> None:
        """Declare more inputs, such as those that another file names, so that no result can replace one.

        A file is protected under all its names, symbolic and hard links included. A folder stands for the files that
        ``files_in`` would list. The run's ``outputs`` are checked now, and each file again when it is written.

        Raises:
            ValueError: If one of the run's outputs is one of these inputs.
        """
        self._inputs.add(path for path in paths if path is not None)

    def refuse_to_replace_input(self, name: str | Path) -> None:
        """Raise ``ValueError`` if the result ``name`` is an input. ``file`` does this by itself."""
        self._inputs.refuse_to_replace(self.out / name)

    def files_in(self, folder: Path, is_wanted: Callable[[Path], bool], kind: str) -> list[Path]:
        """Return the wanted files anywhere under a folder, in the order of their names, and say what is skipped.

        Links are followed. Only system files, such as ``.DS_Store``, are skipped without a word. The results'
        folder is left out or, if it is ``folder`` itself, the run's ``outputs`` are.

        Args:
            folder: The user's folder.
            is_wanted: What tells from a file's path whether the recipe reads it.
            kind: What a wanted file is, such as ``"an image"``, for the line about the others.

        Raises:
            OSError: If a folder cannot be read.
            ValueError: If there are more files than the limit.
        """
        by_reason = collections.defaultdict(list)
        for path, reason in walk(folder, self._inputs.reason_to_skip):
            by_reason[reason or (None if is_wanted(path) else f"not {kind}")].append(path)
        for reason, paths in by_reason.items():
            if reason:
                report_skipped(paths, reason)
        return by_reason[None]

    def holds_results(self, folder: Path) -> bool:
        """Return whether a folder is the results' folder, is above it, or is one of the run's outputs."""
        return self.out.resolve().is_relative_to(folder.resolve()) or bool(self._inputs.reason_to_skip(folder))

    def say(self, line: str) -> None:
        """Print a line at once, above the progress bar if there is one."""
        tqdm.write(line)
        sys.stdout.flush()

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Print ``name`` as a heading, and record how long the block takes for ``metrics.json``."""
        print(f"\n== {name}", flush=True)
        start = time.perf_counter()
        yield
        self._step_seconds[name] = round(time.perf_counter() - start, 2)

    def progress(
        self,
        items: Iterable[object] | None = None,
        description: str | None = None,
        *,
        total: int | None = None,
        unit: str = "it",
        leave: bool = True,
    ) -> tqdm:
        """Return a progress bar, which draws only on a terminal and only while no other bar is open.

        Iterate over it, or use it in a ``with`` block and call ``update``. ``set_postfix`` shows values beside it.
        If the output goes to a file, it prints a line every half minute.

        Args:
            items: What to iterate over, if anything.
            description: The text before the bar.
            total: The number of items, if ``items`` has no length.
            unit: What one item is called, such as ``"epoch"``.
            leave: Whether the finished bar stays on the screen.
        """
        return ProgressBar(items, description, total, unit, leave)

    @contextlib.contextmanager
    def file(self, name: str | Path) -> Iterator[Path]:
        """Yield a path to write to. The file appears among the results only once it is complete.

        Args:
            name: The file's path within the results' folder, such as ``"annotated/dog.jpg"``.

        Raises:
            ValueError: If the file would replace an input.
            OSError: If the disk is full. The message is one line, and an earlier file of this name stays whole.
        """
        target = self.out / name
        self.refuse_to_replace_input(name)
        with staged(target.parent, target.name) as scratch:
            yield scratch / target.name
            self.refuse_to_replace_input(name)

    @contextlib.contextmanager
    def figures(self, *names: str) -> Iterator[None]:
        """Save each figure that the block shows, and then the one that it leaves open, as PNG files with ``names``."""
        remaining_names = iter(names)

        def save() -> None:
            with self.file(f"{next(remaining_names)}.png") as path:
                # plt.savefig would draw the figure once more afterwards.
                plt.gcf().savefig(path, dpi=120, bbox_inches="tight", pil_kwargs={"compress_level": 3})
            plt.close("all")

        with mock.patch.object(plt, "show", save):
            yield
        if plt.get_fignums():
            save()

    def finish(self, packages: list[str], failure: str | None = None, /, **metrics: object) -> None:
        """Write ``metrics.json``, and tell the user where the results are.

        Args:
            packages: The distributions whose versions to record, besides mps-ports and torch.
            failure: A sentence that says which part of the work failed, if any did.
            **metrics: The recipe's own results, which must be JSON-serialisable.

        Raises:
            ValueError: If there is a ``failure``, once the file is written.
        """
        versions = {name: importlib.metadata.version(name) for name in ["mps-ports", "torch", *packages]}
        record = {
            "recipe": self._recipe,
            "quick": self.quick,
            "seed": self.seed,
            "seconds": self._step_seconds,
            "device": self.device.type,
            "gpu": gpu_name(self.device),
            "platform": platform.platform(),
            "versions": {"python": platform.python_version(), **versions},
            **metrics,
        }
        self.folder.keep_foreign_metrics()
        with self.file(METRICS) as path:
            path.write_text(json.dumps(record, indent=2) + "\n")
        if failure:
            raise ValueError(f"{failure} The other results are in {self.out.resolve()}")
        print(f"\nDone on {self.device}. The plots and results are in {self.out.resolve()}")
