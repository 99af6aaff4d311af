"""What a program finds in ``torch.cuda``."""

import contextlib
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from .._core.changes import Change
from .._core.mac import this_mac
from .._core.stand_ins import stand_in_class
from .._core.views import view
from .._core.wrapping import Method
from . import _upstream
from ._devices import cannot_map, check_only_gpu
from ._emulation import is_user_code
from ._streams import Event, Stream
from ._tensor_types import TENSOR_TYPES, tensor_type

# A GPU of this generation has no tensor cores, so programs leave TF32, flash attention and Triton's kernels off.
_CAPABILITY = 6, 0


def _ignore(*_: object, **__: object) -> None:
    """Stand in for a call that only sets up CUDA, or labels its profile."""


@contextlib.contextmanager
def _ignore_block(*_: object, **__: object) -> Iterator[None]:
    yield


def _for_one_gpu(name: str, function: Callable[[], object]) -> Callable[..., object]:
    """Give a function the optional argument ``device``, which must not name a second GPU."""

    def call(device: Any = None) -> object:
        check_only_gpu(f"torch.cuda.{name}()", device)
        return function()

    return call


class _MemoryCounter:
    """A count of bytes. ``mps`` records no peak, so ours is the highest value that has been read."""

    def __init__(self, read: Callable[[], int]) -> None:
        self._read, self._peak = read, 0

    def current(self) -> int:
        value = self._read()
        self._peak = max(self._peak, value)
        return value

    def peak(self) -> int:
        self.current()
        return self._peak

    def reset(self) -> None:
        self._peak = 0


@dataclass(frozen=True)
class DeviceProperties:
    """The part of ``get_device_properties()`` that has a meaning on a Mac."""

    name: str
    total_memory: int
    major: int = _CAPABILITY[0]
    minor: int = _CAPABILITY[1]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(str(cannot_map(f"torch.cuda.get_device_properties().{name}")))


def _gpu_name() -> str:
    return mac.chip if (mac := this_mac()) else "mps"


def _free_and_total_memory() -> tuple[int, int]:
    total = torch.mps.recommended_max_memory()
    return max(0, total - torch.mps.driver_allocated_memory()), total


def _memory_functions() -> dict[str, Callable[..., object]]:
    allocated = _MemoryCounter(torch.mps.current_allocated_memory)
    reserved = _MemoryCounter(torch.mps.driver_allocated_memory)

    def reset_peaks() -> None:
        allocated.reset()
        reserved.reset()

    def statistics() -> dict[str, int]:
        counters = {"allocated_bytes": allocated, "active_bytes": allocated, "reserved_bytes": reserved}
        current = {f"{name}.all.current": counter.current() for name, counter in counters.items()}
        return current | {f"{name}.all.peak": counter.peak() for name, counter in counters.items()}

    def summary(device: Any = None, abbreviated: bool = False) -> str:
        return f"mps: {allocated.current() / 2**20:.0f} MiB allocated, {reserved.current() / 2**20:.0f} MiB reserved"

    figures: dict[str, Callable[[], object]] = {
        "memory_allocated": allocated.current,
        "max_memory_allocated": allocated.peak,
        "memory_reserved": reserved.current,
        "max_memory_reserved": reserved.peak,
        "memory_cached": reserved.current,
        "max_memory_cached": reserved.peak,
        "reset_peak_memory_stats": reset_peaks,
        "reset_max_memory_allocated": reset_peaks,
        "reset_max_memory_cached": reset_peaks,
        "reset_accumulated_memory_stats": _ignore,
        "memory_stats": statistics,
        "mem_get_info": _free_and_total_memory,
    }
    return {name: _for_one_gpu(name, figure) for name, figure in figures.items()} | {"memory_summary": summary}


def _default_generator() -> dict[str, object]:
    if (get := _upstream.DEFAULT_GENERATOR.find()) is None:
        return {}
    return {"initial_seed": get().initial_seed, "default_generators": (get(),)}


def _mapped() -> dict[str, object]:
    """Return the stand-in for each name that ``mps`` can serve."""
    default_stream = Stream()
    taking_a_device: dict[str, Callable[[], object]] = {
        "set_device": _ignore,
        "device": _ignore_block,
        "get_device_name": _gpu_name,
        "get_device_capability": lambda: _CAPABILITY,
        "get_device_properties": lambda: DeviceProperties(_gpu_name(), torch.mps.recommended_max_memory()),
        "synchronize": torch.mps.synchronize,
        "current_stream": lambda: default_stream,
        "default_stream": lambda: default_stream,
        "get_rng_state": torch.mps.get_rng_state,
    }
    return {
        **{name: _for_one_gpu(name, function) for name, function in taking_a_device.items()},
        **{name: tensor_type(name) for name in TENSOR_TYPES},
        **_memory_functions(),
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device_of": _ignore_block,
        "init": _ignore,
        "ipc_collect": _ignore,
        "is_bf16_supported": lambda including_emulation=True: torch.backends.mps.is_macos_or_newer(14, 0),
        "is_tf32_supported": lambda: False,
        "is_current_stream_capturing": lambda: False,
        "get_arch_list": list,
        "empty_cache": torch.mps.empty_cache,
        "set_per_process_memory_fraction": lambda fraction, device=None: torch.mps.set_per_process_memory_fraction(
            fraction
        ),
        "manual_seed": lambda seed: torch.mps.manual_seed(int(seed)),
        "manual_seed_all": lambda seed: torch.mps.manual_seed(int(seed)),
        "seed": torch.mps.seed,
        "seed_all": torch.mps.seed,
        **_default_generator(),
        "get_rng_state_all": lambda: [torch.mps.get_rng_state()],
        "set_rng_state": lambda new_state, device=None: torch.mps.set_rng_state(new_state.cpu()),
        "set_rng_state_all": lambda new_states: torch.mps.set_rng_state(next(iter(new_states)).cpu()),
        "Stream": Stream,
        "Event": Event,
        "stream": _ignore_block,
        "StreamContext": _ignore_block,
        "set_stream": _ignore,
    }


def _refusal(name: str, stock: object) -> object:
    """Return a function or class whose call raises an error that names it."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise cannot_map(f"torch.cuda.{name}()")

    return stand_in_class(stock, refuse, lambda _: False) if inspect.isclass(stock) else refuse


def _refusals() -> dict[str, object]:
    """Return a refusal for every public function and class of ``torch.cuda``, apart from the exceptions."""
    public = {name: vars(torch.cuda).get(name) for name in torch.cuda.__all__}
    return {
        name: _refusal(name, stock)
        for name, stock in public.items()
        if callable(stock) and not (inspect.isclass(stock) and issubclass(stock, BaseException))
    }


def _name_unmapped_call(stock: Method) -> None:
    """Whatever still reaches for CUDA fails when torch starts CUDA. Add the program's own line to that error."""
    try:
        stock()
    except (AssertionError, RuntimeError) as error:
        for frame, line_number in traceback.walk_stack(sys._getframe()):
            if is_user_code(frame):
                call = linecache.getline(frame.f_code.co_filename, line_number).strip() or frame.f_code.co_name
                error.add_note(str(cannot_map(f"`{call}`", "it uses CUDA in a way that is not covered")))
                break
        raise


def changes() -> Iterator[Change]:
    """Yield the program's view of ``torch.cuda``, and of the submodules that offer the same names."""
    values = _refusals() | _mapped()
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams, torch.cuda.graphs):
        yield view(module, values, is_user_code)
    labels = dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), _ignore)
    yield view(torch.cuda.nvtx, {**labels, "range": _ignore_block}, is_user_code)
    yield from _upstream.LAZY_INIT.wrap(_name_unmapped_call)
