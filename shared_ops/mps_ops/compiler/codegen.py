"""Write the Metal text of a launch. Shapes and strides are constants of that text."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .fusion import Body, Kernel
from .graph import METAL_TYPES, Buffer, Value, View, parts_of

GROUP_SIZE = 256
# A thread of a reduction takes about this many values, if there are enough threads otherwise.
_VALUES_PER_THREAD = 8


class Source(NamedTuple):
    """A kernel's name and text, the buffers that it takes, and its number of threadgroups."""

    name: str
    text: str
    buffers: list[Buffer]
    groups: int


class _Axis(NamedTuple):
    """Some axes of a loop that all its views step through as one. ``number`` is the innermost of them."""

    number: int
    size: int


def _merged_axes(numbers: Sequence[int], views: Sequence[View]) -> list[_Axis]:
    """Return these axes, innermost first by the strides of the first view, with neighbours merged where possible."""
    axes: list[_Axis] = []
    for number in sorted(numbers, key=lambda number: (views[0].strides[number], -number)):
        size = views[0].shape[number]
        if axes and all(view.strides[number] == view.strides[axes[-1].number] * axes[-1].size for view in views):
            axes[-1] = _Axis(axes[-1].number, axes[-1].size * size)
        elif size != 1:
            axes.append(_Axis(number, size))
    return axes


def _positions(axes: list[_Axis], flat: str) -> Iterator[str]:
    """Yield the statements that split a flat position into one for each axis."""
    inner = 1
    for axis in axes:
        rest = "" if axis is axes[-1] else f" % {max(1, axis.size)}u"
        yield f"const uint i{axis.number} = {flat} / {inner}u{rest};"
        inner *= max(1, axis.size)


class _Writer:
    """Writes the statements of one body. Equal expressions get one variable."""

    def __init__(self, names: dict[Buffer, str], axes: list[_Axis]) -> None:
        self._names, self._axes = names, axes
        self._variables: dict[tuple[torch.dtype, str], str] = {}
        self.lines: list[str] = []

    def element(self, view: View, *more: str) -> str:
        terms = [f"i{axis.number} * {view.strides[axis.number]}u" for axis in self._axes if view.strides[axis.number]]
        offset = [f"{view.offset}u"] if view.offset or not (terms or more) else []
        return f"{self._names[view.buffer]}[{' + '.join([*terms, *more, *offset])}]"

    def _text(self, value: Value, operands: list[str]) -> str:
        if not value.view:
            return value.text.format(*operands)
        if not value.indices:
            return self.element(value.view)
        # A position outside the tensor must not be read, and raising an error would make the host wait.
        pairs = list(zip(operands, value.indices, strict=True))
        is_inside = " && ".join(f"ulong({position}) < {index.size}ul" for position, index in pairs)
        element = self.element(value.view, *(f"uint({position}) * {index.stride}u" for position, index in pairs))
        kind = METAL_TYPES[value.dtype]
        return f"{is_inside} ? {kind}({element}) : {'NAN' if kind == 'float' else f'{kind}(0)'}"

    def compute(self, values: Sequence[Value]) -> list[str]:
        """Add the statements that compute these values, and return the text that stands for each."""
        known: dict[Value, str] = {}
        for value in parts_of(values):
            text, kind = self._text(value, [known[each] for each in value.operands]), METAL_TYPES[value.dtype]
            if not (value.view or value.operands):
                known[value] = f"{kind}({text})"
                continue
            if (value.dtype, text) not in self._variables:
                name = self._variables[value.dtype, text] = f"v{len(self._variables)}"
                self.lines.append(f"const {kind} {name} = {kind}({text});")
            known[value] = self._variables[value.dtype, text]
        return [known[value] for value in values]


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _loads(body: Body) -> list[View]:
    return [view for loop in body for view in loop.loads()]


def _pointwise(body: Body, names: dict[Buffer, str]) -> tuple[list[str], int]:
    """Return the statements for one element to a thread, and the number of threadgroups."""
    shape = body[0].out.shape
    axes = _merged_axes(range(len(shape)), [*(loop.out for loop in body), *_loads(body)])
    writer, count = _Writer(names, axes), math.prod(shape)
    results = writer.compute([loop.value for loop in body])
    return [
        f"const uint position = tile * {GROUP_SIZE}u + id;",
        f"if (position >= {count}u) return;",
        *_positions(axes, "position"),
        *writer.lines,
        *(f"{writer.element(loop.out)} = {result};" for loop, result in zip(body, results, strict=True)),
    ], -(-count // GROUP_SIZE)


def _power_of_two(number: int) -> int:
    return 1 << max(0, number - 1).bit_length()


def _reduction(body: Body, names: dict[Buffer, str]) -> tuple[list[str], int]:
    """Return the statements for reductions over the same axes, and the number of threadgroups.

    Several threads, called lanes, share each result. Neighbouring threads read neighbouring memory: they are the lanes
    of one result if the reduced axis is the innermost, and otherwise belong to neighbouring results.
    """
    folds = [loop.fold for loop in body if loop.fold]
    shape, pieces = body[0].out.shape, folds[0].pieces
    loads = sorted(_loads(body), key=lambda view: view.strides.count(0))
    views = [*loads, *(loop.out for loop in body)]
    reduced = _merged_axes(folds[0].axes, views)
    kept = _merged_axes([axis for axis in range(len(shape)) if axis not in folds[0].axes], views)
    length, results = math.prod(axis.size for axis in reduced), math.prod(axis.size for axis in kept)

    is_by_column = bool(kept) and views[0].strides[kept[0].number] == 1
    most_lanes = GROUP_SIZE // min(16, _power_of_two(results)) if is_by_column else GROUP_SIZE
    lanes = min(most_lanes, _power_of_two(length // pieces // _VALUES_PER_THREAD))
    per_group = GROUP_SIZE // lanes
    first_distance = per_group if is_by_column else 1
    lane, slot = (f"id / {per_group}u", f"id % {per_group}u") if is_by_column else (f"id % {lanes}u", f"id / {lanes}u")
    tiles = -(-results // per_group)

    writer, outs = _Writer(names, kept + reduced), _Writer(names, kept)
    values = writer.compute([loop.value for loop in body])
    starts, steps, exchanges, stores = [], [], [], []
    for number, (loop, fold, value) in enumerate(zip(body, folds, values, strict=True)):
        kind, total = METAL_TYPES[loop.out.buffer.dtype], f"total{number}"
        carrier = kind if kind in ("float", "long") else "uint"
        other = f"{kind}(fused::exchange({carrier}({total}), distance, id, scratch))"
        starts.append(f"{kind} {total} = {fold.start};")
        steps.append(f"{total} = {fold.text.format(total, value)};")
        exchanges.append(f"{total} = {fold.text.format(total, other)};")
        stores.append(f"{outs.element(loop.out, f'piece * {fold.piece_stride}u')} = {total};")
    return [
        f"const uint piece = tile / {tiles}u, lane = {lane}, result = tile % {tiles}u * {per_group}u + {slot};",
        f"const uint length = result < {results}u ? {length}u : 0u;",
        *_positions(kept, "result"),
        *starts,
        f"for (uint position = piece * {lanes}u + lane; position < length; position += {lanes * pieces}u) {{",
        *_indented([*_positions(reduced, "position"), *writer.lines, *steps]),
        "}",
        f"for (uint distance = {first_distance}u; distance < {first_distance * lanes}u; distance *= 2u) {{",
        *_indented(exchanges),
        "}",
        f"if (lane != 0u || result >= {results}u) return;",
        *stores,
    ], tiles * pieces


def write_kernel(kernel: Kernel) -> Source:
    """Return the source of one launch, in which each body has a range of the threadgroups.

    The name follows from the text, so launches that differ only in their buffers share one kernel.
    """
    loops = [loop for body in kernel for loop in body]
    written = dict.fromkeys(loop.out.buffer for loop in loops)
    buffers = list(written | dict.fromkeys(view.buffer for view in _loads(loops)))
    names = {buffer: f"b{number}" for number, buffer in enumerate(buffers)}
    lines, groups = [f"threadgroup uint scratch[{GROUP_SIZE}];"] * any(loop.fold for loop in loops), 0
    for body in kernel:
        statements, count = (_reduction if body[0].fold else _pointwise)(body, names)
        statements = [f"const uint tile = group - {groups}u;", *statements, "return;"]
        groups += count
        lines += [f"if (group < {groups}u) {{", *_indented(statements), "}"]
    parameters = [
        *(f"device {'' if each in written else 'const '}{METAL_TYPES[each.dtype]}* {names[each]}" for each in buffers),
        "uint group [[threadgroup_position_in_grid]]",
        "uint id [[thread_index_in_threadgroup]]",
    ]
    text = "\n".join([f"({', '.join(parameters)}) {{", *_indented(lines), "}\n"])
    name = f"fused_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return Source(name, f"kernel void {name}{text}", buffers, groups)
