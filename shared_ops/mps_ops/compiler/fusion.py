"""Turn a graph into few launches.

Fusion has two parts. A loop's expression moves into the loops that read it, so that its result never reaches memory.
Then all loops that are ready at the same time share one launch, whatever their shapes, each in its own threadgroups.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from .graph import Buffer, Call, Graph, Loop, Step, Value, View, load, parts_of, sources_of

# A kernel takes at most this many buffers.
MAX_BUFFERS = 31
# The largest expression, in operations and in buffers. These bound the registers, and the time to compile.
_MAX_OPERATIONS, _MAX_READS = 96, 14
# These keep a thread within the 128 registers of an M1 or M2: its loads, which a compiler starts early and each of
# which needs an address, and the values that it must hold at one time.
_MAX_LOADS, _MAX_HELD_VALUES = 24, 48
# An expression of this many operations may be computed again for each reader, if all that takes less than a launch.
_MAX_REPEATED_OPERATIONS, _OPERATIONS_PER_LAUNCH = 24, 4_000_000
# So many loops of one shape may share their threads, and with those their common subexpressions.
_MAX_LOOPS_TOGETHER = 6

# Loops of one shape. A thread computes all their values before it stores any.
Body = list[Loop]
# The bodies of one launch, of which none reads what another writes.
Kernel = list[Body]


def _live_steps(graph: Graph) -> list[Step]:
    """Return the steps on which the results, the updates and the random state depend."""
    waiting: list[Step] = [*graph.kept, *graph.updates]
    waiting += [step for buffer in graph.result_buffers() for step in buffer.writers]
    live: set[Step] = set()
    while waiting:
        if (step := waiting.pop()) not in live:
            live.add(step)
            waiting += sources_of(step)
    return [step for step in graph.steps if step in live]


def _as_read(view: View, written: View, read: View) -> View | None:
    """Move one load of a loop into a loop that reads the first one's result.

    Args:
        view: The load, in the shape of the first loop.
        written: Where the first loop writes, which is all of a buffer.
        read: The second loop's view of that buffer.

    Returns:
        The load in the shape of the second loop, or None if strides cannot express it.
    """
    # Each axis has its stride in the buffer, its size and its stride in the load. Axes that continue each other merge.
    axes: list[list[int]] = []
    for stride, size, own in sorted(zip(written.strides, written.shape, view.strides, strict=True)):
        if axes and own == axes[-1][1] * axes[-1][2]:
            axes[-1][1] *= size
        elif size > 1:
            axes.append([stride, size, own])
    last = [read.offset // stride % size for stride, size, _ in axes]
    offset = view.offset + sum(position * own for position, (_, _, own) in zip(last, axes, strict=True))
    strides = []
    for size, stride in zip(read.shape, read.strides, strict=True):
        steps = 0
        if stride:
            number = max(number for number, axis in enumerate(axes) if axis[0] <= stride)
            steps, rest = divmod(stride, axes[number][0])
            last[number] += steps * (size - 1)
            if rest or last[number] >= axes[number][1]:
                return None
            steps *= axes[number][2]
        strides.append(steps)
    return View(view.buffer, read.shape, tuple(strides), offset)


def _moved(producer: Loop, read: View) -> Value | None:
    """Return a loop's expression as the reader of its result would compute it, or None if it cannot."""
    if read == producer.out:
        return producer.value
    new: dict[Value, Value] = {}
    for part in parts_of([producer.value]):
        view = part.view and _as_read(part.view, producer.out, read)
        if part.view and not view:
            return None
        new[part] = Value(part.dtype, part.text, tuple(new[each] for each in part.operands), view, part.indices)
    return new[producer.value]


def _producer(buffer: Buffer) -> Loop | None:
    """Return the pointwise loop that alone fills a buffer, if there is one."""
    loop = buffer.writers[0] if len(buffer.writers) == 1 else None
    return loop if isinstance(loop, Loop) and not loop.fold and loop.out.is_whole else None


class _Inliner:
    """Moves expressions into their readers, loop by loop in the order of the trace."""

    def __init__(self, graph: Graph, steps: list[Step]) -> None:
        self._readers = Counter(graph.result_buffers())
        self._parts: dict[Loop, list[Value]] = {}
        # What only updates need, such as an optimiser's arithmetic, ends up in one body and is computed once there.
        needed_elsewhere = graph.result_buffers()
        for step in reversed([*steps, *graph.updates]):
            self._readers.update(reads := step.reads())
            if isinstance(step, Call) or step.fold or step.out.buffer in needed_elsewhere:
                needed_elsewhere |= reads
        self._needed_elsewhere = needed_elsewhere

    def _is_worth_moving(self, producer: Loop, read: View) -> bool:
        buffer, parts, uses = producer.out.buffer, self._parts[producer], math.prod(read.shape)
        operations = sum(bool(part.operands) for part in parts)
        if operations <= _MAX_REPEATED_OPERATIONS and operations * uses <= _OPERATIONS_PER_LAUNCH:
            return True
        if uses > buffer.size:
            return False
        large_loads = len({part.view for part in parts if part.view and part.view.buffer.size >= buffer.size})
        is_cheaper_than_memory = large_loads <= 1 and operations <= _MAX_REPEATED_OPERATIONS
        return self._readers[buffer] == 1 or buffer not in self._needed_elsewhere or is_cheaper_than_memory

    def inline_into(self, loop: Loop) -> None:
        new: dict[Value, Value] = {}
        reads, loads, operations = loop.reads(), set(loop.loads()), set[Value]()
        for part in parts_of([loop.value]):
            new[part] = Value(
                part.dtype, part.text, tuple(new[each] for each in part.operands), part.view, part.indices
            )
            producer = _producer(part.view.buffer) if part.view and not part.indices else None
            if not (producer and part.view and self._is_worth_moving(producer, part.view)):
                continue
            more_reads = reads | {each.view.buffer for each in self._parts[producer] if each.view}
            more_operations = operations | {each for each in self._parts[producer] if each.operands}
            fits = len(more_reads) <= _MAX_READS and len(more_operations) <= _MAX_OPERATIONS
            if not (fits and (moved := _moved(producer, part.view))):
                continue
            more_loads = (loads - {part.view}) | {each.view for each in parts_of([moved]) if each.view}
            if len(more_loads) <= _MAX_LOADS:
                new[part], reads, loads, operations = moved, more_reads, more_loads, more_operations
        loop.value = new[loop.value]
        self._parts[loop] = parts_of([loop.value])


def buffers_of(loops: Iterable[Loop]) -> set[Buffer]:
    return set().union(*(loop.reads() | loop.writes() for loop in loops))


def _update_bodies(graph: Graph) -> list[Body]:
    """Group the updates so that none reads a tensor that another thread has overwritten.

    Updates that read each other's tensors element by element share a body. Any other computes into a buffer first.
    """
    outs = {update.out.buffer: update.out for update in graph.updates}
    bodies = {update.out.buffer: [update] for update in graph.updates}
    for update in graph.updates:
        loads = [part for part in parts_of([update.value]) if part.view and part.view.buffer in outs]
        linked = {update.out.buffer, *(part.view.buffer for part in loads if part.view)}
        joined = list({loop: None for buffer in outs if buffer in linked for loop in bodies[buffer]})
        is_in_step = all(part.view and part.view == outs[part.view.buffer] and not part.indices for part in loads)
        if is_in_step and len(buffers_of(joined)) <= MAX_BUFFERS:
            bodies.update(dict.fromkeys((loop.out.buffer for loop in joined), joined))
        else:
            first = Loop(update.out.over(Buffer(update.out.buffer.dtype, update.out.buffer.size)), update.value)
            first.out.buffer.writers.append(first)
            graph.steps.append(first)
            update.value = load(first.out, first.out.shape)
    return list({id(body): body for body in bodies.values()}.values())


def _fits_the_registers(body: Body) -> bool:
    """Return whether one thread can compute these loops. Equal expressions count once, as they do in its text."""
    numbers: dict[Value, int] = {}
    by_expression: dict[object, int] = {}
    last_uses: dict[int, int] = {}
    for part in (parts := parts_of(loop.value for loop in body)):
        operands = tuple(numbers[each] for each in part.operands if each in numbers)
        if part.view or part.operands:
            constants = tuple(each.text for each in part.operands if each not in numbers)
            expression = part.text, part.view, operands, constants
            if expression not in by_expression:
                last_uses |= dict.fromkeys(operands, len(by_expression))
            numbers[part] = by_expression.setdefault(expression, len(by_expression))
    ends = Counter(last_uses.values())
    held = itertools.accumulate(1 - ends[number] for number in range(len(by_expression)))
    return len({part.view for part in parts if part.view}) <= _MAX_LOADS and max(held, default=0) <= _MAX_HELD_VALUES


def _pack(bodies: list[Body]) -> list[Kernel]:
    """Spread bodies that do not depend on each other over as few launches as their buffers allow."""
    kernels: list[tuple[Kernel, set[Buffer]]] = []
    for body in bodies:
        buffers = buffers_of(body)
        fitting = [each for each in kernels if len(each[1] | buffers) <= MAX_BUFFERS]
        if not fitting:
            kernels.append(([], set()))
        kernel, taken = min(fitting or kernels[-1:], key=lambda each: len(buffers - each[1]))
        taken |= buffers
        for other in kernel:
            has_room = _domain(other[0]) == _domain(body[0]) and len(other) + len(body) <= _MAX_LOOPS_TOGETHER
            if has_room and buffers & buffers_of(other) and _fits_the_registers(other + body):
                other += body
                break
        else:
            kernel.append(list(body))
    return [kernel for kernel, _ in kernels]


def _domain(loop: Loop) -> object:
    return loop.out.shape, loop.fold and (loop.fold.axes, loop.fold.pieces)


def _in_waves(steps: list[Step]) -> list[Call | Kernel]:
    """Order the steps. All calls that are ready come first, so that as many loops as possible are ready together."""
    order = {step: number for number, step in enumerate(steps)}
    missing = {step: set(sources_of(step)) for step in steps}
    followers = defaultdict(list)
    for step in steps:
        for source in missing[step]:
            followers[source].append(step)
    ready, launches = [step for step in steps if not missing[step]], list[Call | Kernel]()
    while ready:
        ready.sort(key=order.__getitem__)
        calls = [step for step in ready if isinstance(step, Call)]
        wave = set[Step](calls or ready)
        launches += calls or _pack([[step] for step in ready if isinstance(step, Loop)])
        ready = [step for step in ready if step not in wave]
        for done in wave:
            for step in followers[done]:
                missing[step].remove(done)
                if not missing[step]:
                    ready.append(step)
    return launches


def _drop_unused_results(graph: Graph, steps: list[Step]) -> None:
    """Spare each call the copies of those results that nothing reads."""
    needed = graph.result_buffers().union(*(step.reads() for step in [*steps, *graph.updates]))
    for call in steps:
        if isinstance(call, Call):
            call.results = [
                out if out and (out.buffer in needed or len(out.buffer.writers) > 1) else None for out in call.results
            ]


def fuse(graph: Graph) -> list[Call | Kernel]:
    """Return the launches that compute a graph, in order. This rewrites the graph's loops."""
    steps = _live_steps(graph)
    inliner = _Inliner(graph, steps)
    for step in [*steps, *graph.updates]:
        if isinstance(step, Loop):
            inliner.inline_into(step)
    updates = _update_bodies(graph)
    steps = _live_steps(graph)
    _drop_unused_results(graph, steps)
    return [*_in_waves(steps), *_pack(updates)]
