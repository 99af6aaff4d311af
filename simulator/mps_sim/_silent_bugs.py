"""Calls that give a wrong result on some Mac without any error.

Where the first or the last affected release is not known, the range stays open on that side.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from ._device import host_view
from ._operators import base_name
from ._rules import Rule


class SilentBugError(RuntimeError):
    """On some Mac this call gives a wrong result and no error."""


def _bug(operators: str, applies: Callable[[Any], object], issue: int, text: str, **releases: Any) -> Rule:
    message = (
        f"On a Mac with this torch release, {text}. See https://github.com/pytorch/pytorch/issues/{issue}. "
        "To run the call anyway, pass silent_bugs=False to mps_sim.install()."
    )
    return Rule(operators, applies, message, error=SilentBugError, **releases)


def _strided(*tensors: object) -> bool:
    return any(isinstance(tensor, torch.Tensor) and not tensor.is_contiguous() for tensor in tensors)


def _rearranged(*tensors: object) -> bool:
    """Return whether any tensor is transposed or sliced. Broadcasting alone does not count."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor):
            kept = [(n, step) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step and n > 1]
            if any(step != math.prod(n for n, _ in kept[i + 1 :]) for i, (_, step) in enumerate(kept)):
                return True
    return False


def _dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is contiguous with its channels either first or last."""
    return tensor.is_contiguous() or tensor.movedim(1, -1).is_contiguous()


def _long_product(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.shape[-1] >= 32_767 and min(left.shape[-2], right.shape[-1]) >= 16


def _writes_a_view(call: Any) -> bool:
    """Before macOS 15, torch hands Apple's graphs a copy of such a tensor, and some operators never copy it back."""
    return any(each.numel() and (each.storage_offset() or not each.is_contiguous()) for each in call.written)


def _multiplies_a_broadcast(call: Any) -> bool:
    """Return whether either matrix repeats a row or a column. Repeating a whole matrix along a batch does not count."""
    names = ("mat1", "mat2") if hasattr(call, "mat1") else ("batch1", "batch2") if hasattr(call, "batch1") else None
    matrices = [getattr(call, name) for name in names or ("input", "mat2")]
    return all(x.numel() for x in matrices) and any(
        x.shape[axis] > 1 and not x.stride(axis) for x in matrices for axis in (-2, -1)
    )


def _huge_mask(*masks: torch.Tensor | None) -> bool:
    return any(m is not None and m.is_mps and m.dtype == torch.bool and m.numel() >= 10**6 for m in masks)


def _pads_large_planes(call: Any) -> bool:
    pad = call.pad if hasattr(call, "pad") else call.padding
    if call.input.dim() < 5 or len(pad) > 6:
        return False
    width, height = (call.input.shape[-1 - axis] + sum(pad[2 * axis : 2 * axis + 2]) for axis in (0, 1))
    return (width * height if any(pad[4:]) else width) >= 2**16


def _divides_large_integers(call: Any) -> bool:
    if not torch.is_tensor(call.input):
        return False
    is_integer = not torch.result_type(call.input, call.other).is_floating_point and not call.input.is_complex()
    return is_integer and call.input.is_mps and _contains(call.input, lambda values: values.long().abs() > 2**24)


def _is_offset_bool(x: object) -> bool:
    return isinstance(x, torch.Tensor) and not x.dim() and x.storage_offset() > 0 and x.dtype == torch.bool


def _is_copy_to_cpu(call: Any) -> bool:
    return torch.is_tensor(call.src) and call.src.is_mps and not call.input.is_mps


def _contains(tensor: torch.Tensor, test: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    return tensor.numel() > 0 and bool(test(host_view(tensor)).any())


_LONG_PRODUCT = "a matmul with an inner dimension of 32,767 or more reads past its operands on M1 and M2"
_PRODUCTS = "mm addmm addmm_ bmm baddbmm baddbmm_"
_BROADCAST = "a product with an operand of stride 0, such as the gradient of a sum, is wrong on {}: make it contiguous"
_HUGE_MASK = "indexing by a mask of millions of elements now and then gives wrong indices"

SILENT_BUGS = [
    _bug(
        "lgamma lgamma_ digamma digamma_ polygamma polygamma_",
        lambda call: _strided(call.input),
        132605,
        "lgamma, digamma and polygamma ignore strides: make the input contiguous",
        last=11,
    ),
    _bug("mm", lambda call: _long_product(call.input, call.mat2), 193487, _LONG_PRODUCT, last=13),
    _bug("addmm addmm_", lambda call: _long_product(call.mat1, call.mat2), 193487, _LONG_PRODUCT, last=13),
    _bug("bmm", lambda call: _long_product(call.input, call.mat2), 195163, _LONG_PRODUCT),
    _bug("baddbmm baddbmm_", lambda call: _long_product(call.batch1, call.batch2), 195163, _LONG_PRODUCT),
    _bug(
        _PRODUCTS,
        _writes_a_view,
        193385,
        "a product never reaches a result that has an offset or strides before macOS 15: copy it there",
        last=13,
        before_macos=(15, 0),
    ),
    _bug(
        _PRODUCTS,
        _multiplies_a_broadcast,
        180236,
        _BROADCAST.format("macOS 15 to 26.3"),
        last=11,
        since_macos=(15, 0),
        before_macos=(26, 4),
    ),
    # torch's fix leaves out macOS 26.4 and later, and the fault was seen again on a beta of 27.
    _bug(_PRODUCTS, _multiplies_a_broadcast, 180201, _BROADCAST.format("macOS 27"), since_macos=(27, 0)),
    _bug(
        "scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_",
        _writes_a_view,
        163327,
        "a scatter leaves a tensor that has an offset or strides unchanged: scatter into a copy",
        last=12,
    ),
    _bug(
        "index_add index_add_",
        _writes_a_view,
        176159,
        "index_add_ leaves a tensor that has an offset or strides unchanged before macOS 15: add into a copy",
        last=13,
        before_macos=(15, 0),
    ),
    _bug(
        "index index_put_ _index_put_impl_",
        lambda call: _huge_mask(*call.indices),
        178079,
        _HUGE_MASK,
        last=11,
    ),
    _bug("masked_select", lambda call: _huge_mask(call.mask), 178079, _HUGE_MASK, last=11),
    _bug(
        "convolution _convolution",
        lambda call: not _dense(call.weight),
        192212,
        "a convolution with a strided weight is wrong: make it contiguous",
    ),
    _bug(
        "convolution _convolution",
        lambda call: not call.input.is_contiguous() and call.input[:1].is_contiguous(),
        169342,
        "a convolution of a slice of the channels is wrong: make the input contiguous",
    ),
    _bug(
        "convolution_backward",
        lambda call: call.output_mask[1] and len(call.input) >= 65_536,
        96225,
        "a convolution's weight gradient is wrong for a batch of 65,536 or more",
    ),
    _bug(
        "copy_",
        lambda call: _is_copy_to_cpu(call) and call.input.dtype == torch.float64,
        197715,
        "a copy into a float64 CPU tensor writes nothing: use .cpu().double()",
        first=14,
    ),
    _bug(
        "copy_",
        lambda call: _is_copy_to_cpu(call) and call.input.dtype != call.src.dtype,
        189563,
        "a copy to the CPU that changes the dtype overwrites its source: move first, then cast",
        last=13,
    ),
    _bug(
        "copy_",
        lambda call: call.non_blocking and torch.is_tensor(call.src) and not call.src.is_mps,
        139550,
        "an upload with non_blocking=True can read freed memory",
    ),
    _bug(
        "normal_ uniform_ bernoulli_ random_",
        _writes_a_view,
        165267,
        "in-place sampling leaves a tensor that has an offset or strides unchanged before macOS 15",
        last=9,
        before_macos=(15, 0),
    ),
    _bug(
        "where",
        lambda call: _rearranged(*vars(call).values()),
        150967,
        "where is wrong on transposed or sliced input on macOS 13",
        first=8,
        last=8,
        before_macos=(14, 0),
    ),
    _bug(
        "softplus softplus_backward",
        lambda call: _rearranged(call.input),
        131736,
        "softplus is wrong on transposed or sliced input before macOS 15",
        last=14,
        before_macos=(15, 0),
    ),
    _bug(
        "native_batch_norm_backward batch_norm_backward",
        lambda call: _strided(call.input),
        175189,
        "BatchNorm's gradients are wrong for channels-last or permuted input: make it contiguous",
        last=13,
    ),
    _bug(
        "linear",
        lambda call: call.bias is not None and call.input.dim() == 3 and len(call.input) > 65_536,
        189495,
        "linear with a bias corrupts 3-D input past 65,536 batches: flatten it to 2-D",
        first=12,
        last=13,
    ),
    _bug(
        "linear",
        lambda call: _strided(call.input, call.weight),
        161640,
        "linear ignores strides from macOS 15 on: make the input and the weight contiguous",
        first=8,
        last=8,
        since_macos=(15, 0),
    ),
    _bug(
        "scatter_reduce scatter_reduce_",
        lambda call: (
            call.reduce in ("amax", "amin", "prod")
            and (_contains(call.src, torch.isnan) or (call.include_self and _contains(call.input, torch.isnan)))
        ),
        196203,
        "scatter_reduce with amax, amin or prod hangs the GPU on NaN",
        first=13,
        last=15,
    ),
    _bug(
        "amax amin",
        lambda call: call.input.dtype == torch.int64,
        187976,
        "amax and amin of int64 return 0 for some lengths: use int32",
        first=13,
        last=13,
    ),
    _bug("sort", lambda call: _strided(call.input), 175187, "sort ignores strides", last=13),
    _bug(
        "sort",
        lambda call: call.input.dtype == torch.int64 and call.input.dim() and call.input.shape[call.dim] > 256,
        155560,
        "sort is wrong for more than 256 int64 values: use int32",
        last=13,
    ),
    _bug(
        "_unique _unique2",
        lambda call: (
            call.return_inverse
            and call.input.dtype == torch.int64
            and _contains(call.input, lambda values: values.abs() > 2**24)
        ),
        195595,
        "unique gives a wrong inverse for int64 values above 2^24",
    ),
    _bug(
        "constant_pad_nd reflection_pad3d replication_pad3d reflection_pad3d_backward replication_pad3d_backward",
        _pads_large_planes,
        194922,
        "padding corrupts a tensor of five axes whose planes have 65,536 elements: merge its first two axes",
    ),
    _bug(
        "fill_",
        lambda call: call.input.element_size() == 1 and call.input.storage_offset() % 4 and call.input.is_contiguous(),
        183631,
        "fill_ misplaces bytes whose offset is not a multiple of 4",
        first=12,
        last=12,
    ),
    _bug(
        "bitwise_and bitwise_and_ bitwise_or bitwise_or_ bitwise_xor bitwise_xor_",
        lambda call: _is_offset_bool(call.input) or _is_offset_bool(call.other),
        182822,
        "bitwise operators ignore the offset of a bool without axes: clone it",
        last=12,
    ),
    _bug(
        "offset_scalar",
        lambda call: base_name(call.op).rstrip("_") in ("add", "sub", "mul", "div"),
        193057,
        "arithmetic ignores the offset of a CPU tensor without axes: clone it, or pass a number",
        last=13,
    ),
    _bug(
        "floor_divide floor_divide_ remainder remainder_",
        _divides_large_integers,
        94757,
        "integers are divided in float32, which is wrong above 2^24",
        last=7,
    ),
    _bug(
        "sum mean amax amin bmm",
        lambda call: call.input.numel() > 2**32,
        194082,
        "reductions and bmm are wrong past 2^32 elements",
        last=14,
    ),
]
