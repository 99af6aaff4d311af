"""Keep a run's results away from its inputs."""

import fnmatch
from collections.abc import Iterable
from pathlib import Path

from .folders import walk

# The folder among the results to which a new run moves the checkpoints of an earlier one.
EARLIER_RUNS = "earlier-runs"
METRICS = "metrics.json"
# The names under which the metrics of other recipes stay in the folder.
OTHER_METRICS = "metrics-of-*.json"


def _identity(path: Path) -> tuple[int, int] | None:
    """Return what all names of one file share, be they links or other spellings. None means that it does not exist."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


class Inputs:
    """The files that a run reads. Recipes use it through ``Run``.

    Args:
        out: The folder for the results, which exists.
        outputs: The names of the files and folders that the run writes there, which may have wildcards.
    """

    def __init__(self, out: Path, outputs: Iterable[str]) -> None:
        self._out = out
        self._out_identity = _identity(out)
        self._outputs = [*outputs, METRICS, OTHER_METRICS, EARLIER_RUNS]
        self._paths: dict[tuple[int, int], Path] = {}

    def _is_output_name(self, name: str) -> bool:
        # A Mac's disk ignores case.
        return any(fnmatch.fnmatchcase(name.lower(), pattern.lower()) for pattern in self._outputs)

    def reason_to_skip(self, path: Path) -> str | None:
        """Return why an entry of a data folder is no input, if it is the results' folder or one of the results."""
        is_out = path.is_dir() and _identity(path) == self._out_identity
        is_result = self._is_output_name(path.name) and _identity(path.parent) == self._out_identity
        return "results, because of --out" if is_out or is_result else None

    def add(self, paths: Iterable[Path]) -> None:
        """Remember files, and all that is in folders. Raise ``ValueError`` if one is where a result will go."""
        for path in paths:
            inside = [file for file, reason in walk(path, self.reason_to_skip) if not reason] if path.is_dir() else []
            for file in (path, *inside):
                if identity := _identity(file):
                    self._paths.setdefault(identity, file)
        for output in self._out.iterdir():
            # Nothing in the folder of earlier runs is ever replaced, so its checkpoints can be inputs.
            if self._is_output_name(output.name) and output.name != EARLIER_RUNS:
                for path in (output, *output.rglob("*")) if output.is_dir() else (output,):
                    self.refuse_to_replace(path)

    def refuse_to_replace(self, output: Path) -> None:
        """Raise ``ValueError`` if ``output`` is an input, under any name."""
        identity = _identity(output)
        if identity in self._paths:
            raise ValueError(
                f"This run writes {output}, which would replace its input {self._paths[identity]}. "
                "Choose another --out."
            )
