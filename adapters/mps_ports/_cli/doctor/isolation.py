"""Run checks in another process. On a Mac, a fault in Metal or MPSGraph aborts the process instead of raising."""

import contextlib
import faulthandler
import importlib
import math
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from .findings import PROBLEM, WARNING, Check, Finding

Place = tuple[str, str]  # The section and the name of a line of the report.


def _describe(error: Exception, level: str) -> Finding:
    """Turn an exception into a finding. A problem also shows its innermost frames."""
    frames = traceback.extract_tb(error.__traceback__)[-4:] if level == PROBLEM else []
    places = (f"\nat {'/'.join(Path(frame.filename).parts[-3:])}:{frame.lineno} in {frame.name}" for frame in frames)
    return Finding(level, f"raises {type(error).__name__}: {error}{''.join(places)}")


def _run_checks(
    pipe: Connection, log: Path, module: str, arguments: Sequence[object], first: Place, done: set[Place]
) -> None:
    """Run in the child: name each check before it runs, so that a crash can be traced to it, then send its finding."""
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(all_threads=False)
    # Lightning writes into the working folder.
    os.chdir(log.parent)
    try:
        check: Check
        for check in importlib.import_module(module, __package__).checks(*arguments):
            if check[:2] not in done:
                os.truncate(log, 0)
                pipe.send((check[:2], check.level_on_failure))
                try:
                    finding = check.run()
                except Exception as error:
                    finding = _describe(error, check.level_on_failure)
                pipe.send((check[:2], finding))
    except Exception as error:
        pipe.send((first, _describe(error, PROBLEM)))
    pipe.send(None)


def _end_of_log(log: Path) -> str:
    """Return the child's last lines of output, and the innermost frames of any stack that faulthandler printed."""
    before, _, stack = log.read_text(errors="replace").partition("Fatal Python error")
    frames = [line.strip() for line in stack.splitlines() if line.startswith("  File")]
    return "".join(f"\n{line[:300]}" for line in [*before.strip().splitlines()[-4:], *frames[:4]])


def _how_it_ended(code: int | None) -> str:
    return f"{signal.strsignal(-code)}" if code and code < 0 else f"exit code {code}"


def isolated(
    module: str, first: Place, seconds: float, *arguments: object, total_seconds: float = math.inf
) -> Iterator[tuple[Place, Finding]]:
    """Run checks in a child process, and yield their findings. After a crash or a hang, a new child runs the rest.

    Args:
        module: The module whose ``checks(*arguments)`` yields the checks.
        first: Where to report a failure outside any check, such as one to import torch. That ends the list.
        seconds: How long to wait for one check.
        *arguments: The arguments of ``checks``.
        total_seconds: How long to wait for all of them. The check that runs when this time is up is the last.
    """
    context, done = multiprocessing.get_context("spawn"), set[Place]()
    deadline = time.monotonic() + total_seconds
    while True:
        with tempfile.TemporaryDirectory() as scratch:
            log = Path(scratch) / "log"
            log.touch()
            pipe, other_end = context.Pipe(duplex=False)
            process = context.Process(target=_run_checks, args=(other_end, log, module, arguments, first, done))
            process.start()
            other_end.close()
            # `running` holds the place and the failure level of the check that the child has named but not finished.
            running, ending = None, f"was stopped after {seconds:g} s without an answer"
            try:
                with contextlib.closing(pipe):
                    while pipe.poll(max(0, min(seconds, deadline - time.monotonic()))):
                        if (message := pipe.recv()) is None:
                            process.join(max(0, min(10, deadline - time.monotonic())))
                            return
                        place, content = message
                        running = None if isinstance(content, Finding) else message
                        done.add(place)
                        if running is None:
                            yield place, content
            except EOFError:
                process.join(10)
                ending = f"crashed its process ({_how_it_ended(process.exitcode)})"
            finally:
                process.kill()
                process.join()
            place, level = running or (first, PROBLEM)
            if time.monotonic() >= deadline:
                yield place, Finding(WARNING, f"was stopped, with all after it, when {total_seconds:g} s were up")
                return
            yield place, Finding(level, ending + _end_of_log(log))
            if running is None:
                return
