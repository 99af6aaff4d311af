"""Register one release's operators with the native device."""

import enum
import functools

import torch

from . import _table
from ._device import native


class Flag(enum.IntFlag):
    """How the device treats an operator. Mirrors ``Flag`` in native/operators.h."""

    NONE = 0
    METADATA = enum.auto()  # touches sizes, strides or storage only: the CPU kernel takes mps tensors
    CPU_SCALARS = enum.auto()  # accepts read-only 0-dim CPU tensors
    INDEXING = enum.auto()  # accepts CPU indices, and waits for the host if an index is a mask
    COPY = enum.auto()  # moves data between devices
    SYNC = enum.auto()  # the host waits for the result
    VIA_CPU = enum.auto()  # a Mac runs it on the CPU
    NO_LAUNCH = enum.auto()  # allocates or reads without running a kernel
    REFUSE = enum.auto()  # has no MPS kernel
    IMPLICIT_RANDOM = enum.auto()  # draws random numbers but has no generator argument
    UNINITIALISED = enum.auto()  # returns fresh memory
    INSPECT = enum.auto()  # a rule in _rules.py inspects each call
    UNTRACED = enum.auto()  # torch.jit.trace records the operators that it calls, in its place


# These are declared as composite, but they reach the backend through code that only macOS builds have.
_MACOS_ONLY_ROUTE = {"aten::copy_", "aten::convolution", "aten::_convolution", "aten::convolution_backward"}
_METADATA = {"resize_", "set_", "is_set_to"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_TAKES_CPU_SCALAR = {"fill_", "masked_fill_", "index_fill_", "index_put_", "_index_put_impl_", "where"}
_UNINITIALISED = {"empty", "empty_strided"}
_NO_LAUNCH = {*_UNINITIALISED, "_efficientzerotensor", "_local_scalar_dense"}

_dropout_overrides: list[torch.library.Library] = []


def overload(op: str) -> torch._ops.OpOverload:
    """Return the operator for a full name such as ``aten::add.Tensor``."""
    namespace, _, name = op.partition("::")
    base, _, variant = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), variant or "default")


def base_name(op: str) -> str:
    """Return ``add`` for ``aten::add.Tensor``."""
    return op.partition("::")[2].partition(".")[0]


def _has_kernel(op: str, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op, key) for key in keys)


def _behaviour(op: str) -> Flag:
    """Return the flags of an operator that runs on the device, from its name, schema and tags."""
    base, handle = base_name(op), overload(op)
    if base == "as_strided":
        # Its CPU kernel rejects mps tensors in torch 2.7, so it gets CPU aliases like any kernel.
        return Flag.NO_LAUNCH
    if base in _METADATA or handle.is_view:
        return Flag.METADATA
    packet = handle.overloadpacket
    tags = {tag for name in packet.overloads() for tag in getattr(packet, name).tags}
    data_dependent = bool(tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})
    has_generator = any(argument.name == "generator" for argument in handle._schema.arguments)
    applies = {
        Flag.COPY: base == "copy_",
        Flag.UNTRACED: base == "convolution",
        Flag.CPU_SCALARS: torch.Tag.pointwise in tags or base in _TAKES_CPU_SCALAR or base.startswith("_fused_"),
        Flag.INDEXING: base in _INDEXING,
        Flag.SYNC: data_dependent and base not in _INDEXING,
        Flag.NO_LAUNCH: base in _NO_LAUNCH,
        Flag.UNINITIALISED: base in _UNINITIALISED,
        Flag.IMPLICIT_RANDOM: torch.Tag.nondeterministic_seeded in handle.tags and not has_generator,
    }
    return Flag(sum(flag for flag, holds in applies.items() if holds))


def _aten_flags(op: str, kind: str) -> Flag | None:
    """Return the flags to register, or None to leave the operator to its composite kernel, or else to be refused."""
    explicit = _has_kernel(op, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    composite = explicit or _has_kernel(op, "CompositeImplicitAutograd")
    if kind == "via_cpu":
        return Flag.VIA_CPU
    if not (explicit or _has_kernel(op, "CPU")):
        # linear and max_pool2d must keep decomposing: their own backward has no CPU kernel.
        return None
    if kind == "missing":
        return Flag.REFUSE if composite else None
    if kind == "native" or op in _MACOS_ONLY_ROUTE or (kind == "composite" and not composite):
        flags = _behaviour(op)
        return None if flags == Flag.METADATA and explicit else flags
    return None


def _dropout(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    if not train or p == 0:
        return input
    return input * (input.new_empty(input.shape).bernoulli_(1 - p) * (1 / (1 - p) if p < 1 else 0))


def _route_dropout(fused: bool) -> None:
    """Keep the installed torch from sending ``dropout`` to ``native_dropout`` if the simulated release lacks it."""
    while _dropout_overrides:
        _dropout_overrides.pop()._destroy()
    if not fused:
        _dropout_overrides.append(torch.library.Library("aten", "IMPL"))
        for key in ("AutogradMPS", "MPS"):
            _dropout_overrides[0].impl("dropout", _dropout, key)


@functools.cache
def _kernels_of_release(minor: int) -> dict[str, Flag]:
    """Return the flags of each operator to register. The device's own kernels must be cleared before the call."""
    known = set(torch._C._dispatch_get_all_op_names())
    kernels = {}
    for op, kind in (dict.fromkeys(_MACOS_ONLY_ROUTE, "composite") | _table.kinds(minor)).items():
        flags = None
        if op.startswith("torchvision::"):
            # A kernel can be registered before its operator, so torchvision may be imported later.
            if kind == "native":
                flags = Flag.SYNC if base_name(op) == "nms" else Flag.NONE
        elif op in known and not _has_kernel(op, "MPS"):
            flags = _aten_flags(op, kind)
        if flags is not None:
            kernels[op] = flags
    return kernels


# With a cache of one entry, a repeated call with the current settings does nothing.
@functools.lru_cache(maxsize=1)
def register(minor: int, *, fallback: bool, inspected: frozenset[str]) -> None:
    """Replace the device's operators by those of one release.

    Args:
        minor: The release's minor number, such as 11.
        fallback: Whether missing operators run on the CPU.
        inspected: The base names of the operators whose calls are shown to the rules.
    """
    library = native()
    library.mps_sim_clear_kernels(fallback)
    _route_dropout(fused=_table.kinds(minor)["aten::native_dropout"] == "native")
    for op, flags in _kernels_of_release(minor).items():
        library.mps_sim_add_kernel(op.encode(), int(flags | Flag.INSPECT if base_name(op) in inspected else flags))
