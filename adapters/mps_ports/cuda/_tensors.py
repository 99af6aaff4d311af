"""Create, move and load tensors on ``mps`` where the program says "cuda"."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.changes import Change, replace
from .._core.stand_ins import stand_in_class, wrap_function
from .._core.wrapping import Method
from . import _upstream
from ._devices import check_only_gpu, is_cuda, to_mps, with_mps_devices
from ._emulation import is_user_code
from ._float64 import load_old_format, rebuild_tensor, rounding

# Everything that creates a tensor and takes ``device``, by the module or class that holds it.
FACTORIES: dict[Any, str] = {
    torch: """
        arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_quantized
        empty_strided eye from_file full full_like hamming_window hann_window kaiser_window linspace logspace normal
        ones ones_like rand rand_like randint randint_like randn randn_like randperm range scalar_tensor
        sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor
        sparse_csr_tensor tensor tril_indices triu_indices zeros zeros_like
    """,
    torch.fft: "fftfreq rfftfreq",
    Tensor: "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
}


def _create(stock: Method, /, *args: Any, **kwargs: Any) -> Tensor:
    # A Mac's GPU shares the host's memory, so there is nothing to pin.
    kwargs.pop("pin_memory", None)
    if "device" in kwargs:
        kwargs["device"] = to_mps(f"{stock.__name__}()", kwargs["device"])
    return rounding(stock, *args, **kwargs)


def _to(stock: Method, /, *args: Any, **kwargs: Any) -> Tensor:
    return rounding(with_mps_devices, stock, *args, **kwargs)


def _double(stock: Method, tensor: Tensor, /, **options: Any) -> Tensor:
    return tensor.to(torch.float64, **options) if tensor.is_mps else stock(tensor, **options)


def _cuda(_: Method, tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    check_only_gpu("cuda()", device)
    return tensor.to("mps", **options)


def _is_cuda(tensor: Tensor) -> bool:
    """Programs write ``if x.is_cuda: y = y.cuda()``, so for them a tensor on ``mps`` is on CUDA."""
    return tensor.is_mps and is_user_code(sys._getframe(1))


def _storage_to_gpu(_: Method, storage: torch.UntypedStorage, device: Any = None, non_blocking: bool = False) -> Any:
    check_only_gpu("cuda()", device)
    return storage.mps()


def _restore_location(stock: Method, storage: torch.UntypedStorage, location: str) -> Any:
    """A checkpoint may have been saved from any GPU of a larger machine, so here every index means ``mps``."""
    return stock(storage, "mps" if is_cuda(location) else location)


def _fork_rng(stock: Method, /, *args: Any, device_type: str = "cuda", **kwargs: Any) -> Any:
    return with_mps_devices(stock, *args, device_type=device_type, **kwargs)


def changes() -> Iterator[Change]:
    """Yield the rows for everything outside ``torch.cuda`` that takes a device."""
    for owner, names in FACTORIES.items():
        # Later releases of torch drop some deprecated ones.
        yield from (wrap_function(owner, name, _create) for name in names.split() if hasattr(owner, name))
    yield wrap_function(Tensor, "to", _to)
    yield wrap_function(Tensor, "double", _double)
    yield wrap_function(Tensor, "cuda", _cuda)
    yield wrap_function(Tensor, "pin_memory", lambda _, tensor, device=None: tensor)
    yield wrap_function(Tensor, "record_stream", lambda _, tensor, stream: None)
    yield replace(Tensor, "is_cuda", property(_is_cuda))
    # This class serves set_default_device and `with device:`.
    yield from _upstream.DEVICE_CONTEXT_INIT.wrap(with_mps_devices)

    yield wrap_function(torch.random, "fork_rng", _fork_rng)
    generator = torch.Generator
    build = functools.partial(with_mps_devices, generator)
    yield replace(torch, "Generator", stand_in_class(generator, build, lambda value: isinstance(value, generator)))

    yield wrap_function(torch.serialization, "default_restore_location", _restore_location)
    if old_format := _upstream.LOAD_OLD_FORMAT.wrap(load_old_format):
        yield from old_format + _upstream.REBUILD_TENSOR.wrap(rebuild_tensor)
    yield wrap_function(torch.UntypedStorage, "cuda", _storage_to_gpu)
    if hasattr(getattr(torch, "jit", None), "load"):
        yield wrap_function(torch.jit, "load", with_mps_devices)
