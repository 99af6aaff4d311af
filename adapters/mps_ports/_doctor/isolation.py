"""Run checks in another process. On a Mac, a fault in Metal or MPSGraph aborts the process instead of raising."""

import contextlib
import faulthandler
import importlib
import multiprocessing
import os
import signal
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from .findings import PROBLEM, Check, Finding

Place = tuple[str, str]  # a section and a name


def _describe(error: Exception, level: str) -> Finding:
    frames = traceback.extract_tb(error.__traceback__)[-4:] if level == PROBLEM else []
    places = (f"\nat {'/'.join(Path(frame.filename).parts[-3:])}:{frame.lineno} in {frame.name}" for frame in frames)
    return Finding(level, f"raises {type(error).__name__}: {error}{''.join(places)}")


def _serve(pipe: Connection, log: Path, module: str, arguments: Sequence[str], first: Place, done: set[Place]) -> None:
    """Announce each check, so that a crash can be laid to it, and then send its finding."""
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
                pipe.send((check[:2], check.if_it_fails))
                try:
                    finding = check.run()
                except Exception as error:
                    finding = _describe(error, check.if_it_fails)
                pipe.send((check[:2], finding))
    except Exception as error:
        pipe.send((first, _describe(error, PROBLEM)))
    pipe.send(None)


def _last_words(log: Path) -> str:
    """The end of the output, and the innermost of the frames that faulthandler adds."""
    before, _, stack = log.read_text(errors="replace").partition("Fatal Python error")
    frames = [line.strip() for line in stack.splitlines() if line.startswith("  File")]
    return "".join(f"\n{line[:300]}" for line in [*before.strip().splitlines()[-4:], *frames[:4]])


def _how_it_ended(code: int | None) -> str:
    return f"{signal.strsignal(-code)}" if code and code < 0 else f"exit code {code}"


def isolated(module: str, first: Place, seconds: float, *arguments: str) -> Iterator[tuple[Place, Finding]]:
    """The findings of ``checks(*arguments)`` in ``module``. After a crash, a new process goes on.

    A failure outside any check is reported at ``first``, and ends the list.
    """
    context, done = multiprocessing.get_context("spawn"), set[Place]()
    while True:
        with tempfile.TemporaryDirectory() as scratch:
            log = Path(scratch) / "log"
            log.touch()
            pipe, other_end = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(other_end, log, module, arguments, first, done))
            process.start()
            other_end.close()
            running, ending = None, f"was stopped after {seconds:g} s without an answer"
            try:
                with contextlib.closing(pipe):
                    while pipe.poll(seconds):
                        if (message := pipe.recv()) is None:
                            process.join(10)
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
            yield place, Finding(level, ending + _last_words(log))
            if running is None:
                return
