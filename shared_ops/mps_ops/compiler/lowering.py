"""The Metal text of torch's pointwise operators, reductions and lookups. Names in braces are those of the schemas."""

import functools
import math
import string
from collections.abc import Callable
from typing import Any

import torch

from .graph import METAL_TYPES, Buffer, Fold, Index, Loop, Value, View, load

# An operator's arguments by name, with views in place of tensors.
Arguments = dict[str, Any]

_ANY_TYPE = {
    **dict.fromkeys(["clone", "_to_copy", "lift_fresh_copy"], "{self}"),
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], "0"),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], "1"),
    **dict.fromkeys(["full", "full_like", "new_full"], "{fill_value}"),
    "scalar_tensor": "{s}",
    "copy": "{src}",
    "fill": "{value}",
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "abs": "{self} < 0 ? -{self} : {self}",
    **dict.fromkeys(["sign", "sgn"], "int({self} > 0) - int({self} < 0)"),
    "maximum": "fused::maximum({self}, {other})",
    "minimum": "fused::minimum({self}, {other})",
    "clamp_min": "fused::maximum({self}, {min})",
    "clamp_max": "fused::minimum({self}, {max})",
    "clamp": "fused::minimum(fused::maximum({self}, {min}), {max})",
    "relu": "{self} < 0 ? 0 : {self}",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
    "where": "{condition} ? {self} : {other}",
    "masked_fill": "{mask} ? {value} : {self}",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
}
_FLOAT = {
    **{name: f"precise::{name}({{self}})" for name in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "exp2", "log2")},
    **{name: f"fused::{name}({{self}})" for name in ("log1p", "expm1", "lgamma", "digamma", "erf")},
    "tanh": "fused::bounded_tanh({self})",
    **{name: f"{name}({{self}})" for name in ("floor", "ceil", "trunc")},
    "div": "{self} / {other}",
    "reciprocal": "1.0f / {self}",
    "pow": "precise::pow({self}, {exponent})",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "{self} + {weight} * ({end} - {self})",
    "xlogy": "{self} == 0.0f && {other} == {other} ? 0.0f : {self} * precise::log({other})",
    "logaddexp": "fused::logaddexp({self}, {other})",
    "sigmoid": "special::sigmoid({self})",
    "sigmoid_backward": "{grad_output} * (1.0f - {output}) * {output}",
    "softplus": "{self} * {beta} > {threshold} ? {self} : special::softplus({self} * {beta}) / {beta}",
    "softplus_backward": "{grad_output} * ({self} * {beta} > {threshold} ? 1.0f : special::sigmoid({self} * {beta}))",
    "leaky_relu": "{self} > 0.0f ? {self} : {self} * {negative_slope}",
}
_INTEGER = {
    **dict.fromkeys(["bitwise_and", "__and__"], "{self} & {other}"),
    **dict.fromkeys(["bitwise_or", "__or__"], "{self} | {other}"),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], "{self} >> {other}"),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# These compute in the common type of their operands, whatever the type of the result.
_PREDICATES = {
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _COMPARISONS.items()},
    "isnan": "{self} != {self}",
    "logical_not": "{self} == 0",
    "logical_and": "{self} != 0 && {other} != 0",
    "logical_or": "{self} != 0 || {other} != 0",
}
_POWERS = {
    0: "1",
    1: "{self}",
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    0.5: "precise::sqrt({self})",
    -0.5: "precise::rsqrt({self})",
    -1: "1.0f / {self}",
    -2: "1.0f / ({self} * {self})",
}
_FOLDS = {"sum": "{0} + {1}", "amax": "fused::maximum({0}, {1})", "amin": "fused::minimum({0}, {1})"}
# One threadgroup reduces at most this many values. A longer reduction takes two launches.
_LONGEST_FOLD = 4096


def _literal(number: float, dtype: torch.dtype) -> str:
    if dtype != torch.float32:
        whole = int(bool(number) if dtype == torch.bool else number)
        return f"{METAL_TYPES[dtype]}({whole + 1}l - 1)" if whole < 0 else f"{METAL_TYPES[dtype]}({whole}l)"
    if math.isnan(number):
        return "NAN"
    if abs(number) > 3.4028235e38:
        return "INFINITY" if number > 0 else "(-INFINITY)"
    return f"({number:.9e}f)"


def _operand(argument: View | float, dtype: torch.dtype, shape: tuple[int, ...]) -> Value:
    if not isinstance(argument, View):
        return Value(dtype, _literal(argument, dtype))
    value = load(argument, shape)
    return value if value.dtype == dtype else Value(dtype, "{0}", (value,))


@functools.cache
def _numbered(text: str) -> tuple[str, list[str]]:
    """Return the text with numbers in place of its names, and the name of each number."""
    names = list(dict.fromkeys(name for _, name, _, _ in string.Formatter().parse(text) if name))
    return text.format_map({name: f"{{{number}}}" for number, name in enumerate(names)}), names


def _common_dtype(operands: list[Any]) -> torch.dtype:
    """Return the type that torch compares these operands in. A tensor without axes counts less than one with."""
    examples = [
        torch.empty([0] * bool(each.shape), dtype=each.buffer.dtype, device="cpu") if isinstance(each, View) else each
        for each in operands
    ]
    return torch.result_type(examples[0], examples[-1])


def _text(name: str, arguments: Arguments, dtype: torch.dtype) -> str | None:
    if name == "clamp" and None in (arguments["min"], arguments["max"]):
        name = "clamp_max" if arguments["min"] is None else "clamp_min"
    if name == "bitwise_not":
        return "!{self}" if dtype == torch.bool else "~{self}"
    if name == "pow" and dtype == torch.float32 and arguments["exponent"] in _POWERS:
        return _POWERS[arguments["exponent"]]
    if arguments.get("rounding_mode"):
        return None
    return _ANY_TYPE.get(name) or _PREDICATES.get(name) or (_FLOAT if dtype == torch.float32 else _INTEGER).get(name)


def _pointwise(name: str, arguments: Arguments, out: View) -> list[Loop] | None:
    dtype = out.buffer.dtype
    if (text := _text(name, arguments, dtype)) is None:
        return None
    text, names = _numbered(text)
    operands = [arguments.get(name, 1) for name in names]
    if name in _PREDICATES:
        dtype = _common_dtype(operands)
    if dtype not in METAL_TYPES or not all(isinstance(each, View | int | float) for each in operands):
        return None
    values = [
        _operand(operand, torch.bool if name in ("condition", "mask") else dtype, out.shape)
        for name, operand in zip(names, operands, strict=True)
    ]
    value = values[0] if text == "{0}" else Value(out.buffer.dtype, text, tuple(values))
    return [Loop(out.broadcast(out.shape), value)]


def _reduction(name: str, arguments: Arguments, out: View) -> list[Loop] | None:
    x, dtype, dims = arguments["self"], out.buffer.dtype, arguments.get("dim")
    axes = tuple(sorted({dim % len(x.shape) for dim in dims} if dims and x.shape else range(len(x.shape))))
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    strides = dict(enumerate(out.strides)) if arguments.get("keepdim") else dict(zip(kept, out.strides, strict=True))

    def spread(buffer: Buffer, stride_of: dict[int, int], offset: int = 0) -> View:
        own = (stride_of[axis] if axis in kept and size > 1 else 0 for axis, size in enumerate(x.shape))
        return View(buffer, x.shape, tuple(own), offset)

    value, target = _operand(x, dtype, x.shape), spread(out.buffer, strides, out.offset)
    length = math.prod(x.shape[axis] for axis in axes)
    if length == 1:
        return [Loop(target, value)]
    if dtype == torch.float32:
        low, high = -math.inf, math.inf
    else:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    fold = Fold(_FOLDS[name], _literal({"sum": 0, "amax": low, "amin": high}[name], dtype), axes)
    if length <= _LONGEST_FOLD:
        return [Loop(target, value, fold)]
    pieces, results = min(_LONGEST_FOLD, -(-length // _LONGEST_FOLD)), math.prod(out.shape)
    partial = View.contiguous(Buffer(dtype, pieces * results), (pieces, *(x.shape[axis] for axis in kept)))
    first = spread(partial.buffer, dict(zip(kept, partial.strides[1:], strict=True)))
    second = View(out.buffer, partial.shape, (0, *(target.strides[axis] for axis in kept)), out.offset)
    return [
        Loop(first, value, fold._replace(pieces=pieces, piece_stride=results)),
        Loop(second, load(partial, partial.shape), fold._replace(axes=(0,))),
    ]


def _cat(_: str, arguments: Arguments, out: View) -> list[Loop]:
    axis, offset, loops = arguments["dim"] % len(out.shape), out.offset, []
    for piece in arguments["tensors"]:
        if math.prod(piece.shape):
            part = View(out.buffer, piece.shape, out.strides, offset).broadcast(piece.shape)
            loops.append(Loop(part, _operand(piece, out.buffer.dtype, piece.shape)))
            offset += piece.shape[axis] * out.strides[axis]
    return loops


def _gather(_: str, arguments: Arguments, out: View) -> list[Loop] | None:
    x, axis = arguments["self"], arguments["dim"]
    if not x.shape or len(x.shape) != len(out.shape) or not x.shape[axis]:
        return None
    strides = list(x.strides)
    index, strides[axis] = Index(x.shape[axis], strides[axis]), 0
    view = View(x.buffer, out.shape, tuple(strides), x.offset).broadcast(out.shape)
    position = _operand(arguments["index"], torch.int64, out.shape)
    return [Loop(out.broadcast(out.shape), Value(x.buffer.dtype, "", (position,), view, (index,)))]


_LOWERINGS: dict[str, Callable[[str, Arguments, View], list[Loop] | None]] = {
    **dict.fromkeys([*_ANY_TYPE, *_FLOAT, *_INTEGER, *_PREDICATES, "bitwise_not"], _pointwise),
    **dict.fromkeys(_FOLDS, _reduction),
    "cat": _cat,
    "gather": _gather,
}


def has_lowering(name: str) -> bool:
    """Return whether some calls of the operator become loops. Its name is that of the form that is not in place."""
    return name in _LOWERINGS


def lower(name: str, arguments: Arguments, out: View) -> list[Loop] | None:
    """Return the loops that compute an operator into ``out``, or None if this call has to stay torch's.

    Args:
        name: The operator's name, for which ``has_lowering`` holds.
        arguments: Its arguments. All tensors have dtypes that Metal has.
        out: Its result, which is not empty.
    """
    return _LOWERINGS[name](name, arguments, out)
