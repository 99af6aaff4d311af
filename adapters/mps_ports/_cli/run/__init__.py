"""``mps-ports run``: start a program with no edit, and patch each framework when the program imports it."""

import functools
import importlib
import sys
from types import ModuleType

from ..._core.changes import Change, replace
from ..._core.on_import import catch_up, when_imported
from ..._core.patching import CUDA, PORTS, is_installed, patch_if_waiting, patch_on_import
from ..._core.workers import call_in_spawned_processes
from .program import find_program


def _watch_for_yolox_heads(torch: ModuleType) -> list[Change]:
    """Patch YOLOX when a class of heads is defined, since a copy of YOLOX in another project can have any name."""

    def on_subclass(cls: type, /, **options: object) -> None:
        super(torch.nn.Module, cls).__init_subclass__(**options)
        if "decode_outputs" in vars(cls):
            patch_if_waiting("yolox")

    return [replace(torch.nn.Module, "__init_subclass__", classmethod(on_subclass), new=True)]


def _safe_operators(_: ModuleType) -> list[Change]:
    from ..._core.safe_operators import safe_operators

    return [safe_operators()]


def _for_good(change: Change) -> None:
    """Make a change that lasts as long as the process."""
    change.__enter__()
    catch_up()


def _prepare_process(ports: list[str], float32: bool) -> None:
    """Set up the patches in this process, and in each process that it spawns."""
    for port in ports:
        patch_on_import(port)
    _for_good(when_imported("torch", _safe_operators, importers=["mps_ops", "mps_ports._core.safe_operators"]))
    _for_good(when_imported("torch", _watch_for_yolox_heads))
    if float32:
        _for_good(
            when_imported("torch", lambda _: [importlib.import_module("mps_ports.cuda._float64").round_float64()])
        )
    _for_good(call_in_spawned_processes(functools.partial(_prepare_process, ports, float32)))


def _apply_with_torch(name: str) -> None:
    """Apply the table of one of this package's modules, once the program has imported torch."""
    _for_good(when_imported("torch", lambda _: importlib.import_module(f"{__name__}.{name}").table()))


def run_program(
    command: list[str], *, is_module: bool, only: list[str] | None, cuda: bool, float32: bool = False
) -> None:
    """Run a program in this process, as Python or the shell would.

    Args:
        command: The name of a script, an installed command or a module, followed by its arguments.
        is_module: Whether the name is that of a module.
        only: The ports to patch, or None for all of them.
        cuda: Whether the program's "cuda" should mean ``mps``.
        float32: Whether float64 tensors are then rounded on their way to ``mps``.
    """
    start = find_program(command[0], is_module)
    ports = only or list(PORTS)
    if not cuda and not any(map(is_installed, ports)):
        missing = f"the framework of {' or '.join(only)} is not" if only else "no framework is"
        print(f'mps-ports: {missing} installed, so nothing is patched. See "mps-ports doctor".', file=sys.stderr)
    _prepare_process([CUDA, *ports] if cuda else ports, float32)
    _apply_with_torch("loaders")
    if not cuda:
        _apply_with_torch("hint")
    sys.argv = list(command)
    start()
