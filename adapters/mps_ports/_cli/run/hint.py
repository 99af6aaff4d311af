"""Without ``--cuda``, print one line for a program that asked for CUDA and did not get the Mac's GPU."""

import atexit
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ..._core.changes import Change
from ..._core.patching import CUDA, applied
from ..._core.views import view
from ...cuda import LAZY_INIT, can_emulate_cuda, is_user_code

LINE = "mps-ports: this program asked for CUDA, which is not here. To give it the Mac's GPU, use: mps-ports run --cuda"


class _Hint:
    """A program that finds no CUDA may go on to choose ``mps``. So we decide at its first forward pass, or at exit."""

    def __init__(self) -> None:
        self._decided = False
        self._hook: RemovableHandle | None = None

    def asked_for_cuda(self) -> None:
        if not self._decided and self._hook is None:
            self._hook = register_module_forward_pre_hook(self._check_gpu_use)
            atexit.register(self._check_gpu_use)

    def _check_gpu_use(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and not self._decided:
            self.decide(show=torch.mps.current_allocated_memory() == 0)

    def decide(self, show: bool) -> None:
        if show and not self._decided and CUDA not in applied:
            print(LINE, file=sys.stderr)
        self._decided = True
        if self._hook is not None:
            self._hook.remove()


def _announced(function: Callable[..., Any], announce: Callable[[], None]) -> Callable[..., Any]:
    """Return a function that calls ``announce`` and then ``function``."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        announce()
        return function(*args, **kwargs)

    return call


def _watch(module: ModuleType, names: list[str], announce: Callable[[], None]) -> Change:
    return view(module, {name: _announced(vars(module)[name], announce) for name in names}, is_user_code)


def table() -> list[Change]:
    """Return the changes that watch the program's questions, or none if ``--cuda`` would not help here."""
    if not can_emulate_cuda():
        return []
    hint = _Hint()

    def start_cuda(stock: Callable[[], None]) -> None:
        hint.decide(True)
        stock()

    return [
        _watch(torch.cuda, ["is_available", "device_count"], hint.asked_for_cuda),
        # A program that asks for mps knows how to use it.
        *(_watch(module, ["is_available"], lambda: hint.decide(False)) for module in (torch.mps, torch.backends.mps)),
        # Every use of CUDA, such as .cuda(), goes through this function, which is about to raise.
        *LAZY_INIT.wrap(start_cuda),
    ]
