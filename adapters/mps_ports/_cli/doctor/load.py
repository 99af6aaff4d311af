"""Check that the GPU loses none of a kernel's writes while it is busy.

One project reports that on a Mac under load, up to 3% of ``compile_shader`` launches lost the writes of whole
threadgroups. A first-use check is too small and too short to show that.
"""

import time

import torch

from mps_ops.runtime import Library, commit

from .findings import OK, PROBLEM, Finding

_LIBRARY = Library("""
#include <metal_stdlib>
using namespace metal;

kernel void fill(device float* out, constant float& value, constant long& count,
                 uint id [[thread_position_in_grid]]) {
  if (id < uint(count)) out[id] = value;
}
""")
_ELEMENTS, _MATRIX_SIDE = 2**21, 512
_ROUNDS, _LAUNCHES_PER_ROUND = 30, 10
# A slow device, such as a virtual or a simulated one, stops early.
_MAX_SECONDS = 10


def _run_round(matrix: torch.Tensor) -> int:
    """Queue launches among other work, with no host wait between them, and return how many lost a write."""
    outputs = []
    for number in range(_LAUNCHES_PER_ROUND):
        out = matrix.new_full((_ELEMENTS,), torch.nan)
        torch.mm(matrix, matrix)
        # The losses were seen near the ends of command buffers, so some launches come first in one and some last.
        if number % 3 == 0:
            commit(matrix.device)
        _LIBRARY.launch("fill", out, float(number), _ELEMENTS, threads=_ELEMENTS)
        if number % 3 == 1:
            commit(matrix.device)
        outputs.append(out)
    return sum(not out.cpu().eq(number).all() for number, out in enumerate(outputs))


def repeated_launches(device: torch.device) -> Finding:
    """Repeat a large launch into NaN-filled output, and report whether every element was written every time."""
    matrix = torch.ones(_MATRIX_SIDE, _MATRIX_SIDE, device=device)
    launches = failures = 0
    deadline = time.perf_counter() + _MAX_SECONDS
    for _ in range(_ROUNDS):
        failures += _run_round(matrix)
        launches += _LAUNCHES_PER_ROUND
        if time.perf_counter() > deadline:
            break
    figures: dict[str, object] = {"launches": launches, "failures": failures}
    if failures:
        advice = "set MPS_PORTS_KERNELS=0, so that the slower plain versions run, and report this"
        text = f"{failures} of {launches} launches lost writes, so no kernel can be trusted here; {advice}"
        return Finding(PROBLEM, text, figures)
    return Finding(OK, f"all {launches} launches of {_ELEMENTS:,} threads wrote every element", figures)
