"""Build and load the native device, and fill in the parts of torch that only macOS builds have."""

import ctypes
import functools
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from ._build import NATIVE, build

_DEFAULT_MEMORY_BYTES = 16 * 2**30

# torch removes a library's kernels when the object is collected, so the objects are kept here.
_registrations: list[torch.library.Library] = []


def _load() -> ctypes.CDLL:
    root = Path(torch.__file__).parent
    flags = [
        "-std=c++20",
        "-O1",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-isystem{root / 'include'}",
        f"-L{root / 'lib'}",
        "-lc10",
        "-ltorch_cpu",
    ]
    source = (NATIVE / "device.cpp").read_text()
    return ctypes.CDLL(str(build("device", source, flags, [NATIVE], version=torch.__version__)))


def _storage_to_mps(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).to("mps").untyped_storage()


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """Compute ``scaled_dot_product_attention`` from ordinary operators."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    math = torch.ops.aten._scaled_dot_product_attention_math
    return math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


@functools.cache
def native() -> ctypes.CDLL:
    """Give this process its ``mps`` device, on the first call, and return the library that implements it."""
    if torch.backends.mps.is_built():
        raise RuntimeError("This torch has a real MPS backend, so there is nothing to simulate.")
    if sys.platform != "linux":
        raise RuntimeError("mps_sim runs on Linux only.")
    library = _load()
    library.mps_sim_counters.restype = library.mps_sim_queue_log.restype = ctypes.c_char_p
    library.mps_sim_count_launch.argtypes = ctypes.c_char_p, ctypes.c_int64
    library.mps_sim_set_memory.argtypes = ctypes.c_int64, ctypes.c_bool
    library.mps_sim_install()

    # Attention picks its backend through a table that has no entry for mps in this build.
    _registrations.append(torch.library.Library("aten", "IMPL"))
    for key in ("AutogradMPS", "MPS"):
        _registrations[-1].impl("scaled_dot_product_attention", _attention, key)
    torch._C._has_mps = True
    vars(torch._C).update(_mps_get_name=lambda: "mps_sim", _mps_get_core_count=lambda: 8)
    # The storage constructor, which torch.load uses, does not know mps in this build either.
    torch.UntypedStorage.mps = _storage_to_mps  # type: ignore[assignment, method-assign]
    # Lightning and CAREamics look at the processor as well as at torch.backends.mps.
    platform.processor = lambda: "arm"
    return library


def set_memory(memory_bytes: int | None) -> None:
    """Set the device's recommended memory, as ``install`` describes."""
    native().mps_sim_set_memory(memory_bytes or _DEFAULT_MEMORY_BYTES, memory_bytes is not None)


def set_macos(version: tuple[int, int]) -> None:
    """Set the release of macOS that torch reports, and make torch forget its earlier answers about the device."""
    native().mps_sim_set_macos(*version)
    for cached in vars(torch.backends.mps).values():
        if hasattr(cached, "cache_clear"):
            cached.cache_clear()


def installed() -> bool:
    """Return whether this process has the simulated device."""
    return native.cache_info().currsize > 0


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU view of a non-empty ``mps`` tensor. A copy would show up in the counts."""
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=storage.nbytes() // tensor.element_size())
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
