"""torch's calling convention, and the faults that the CPU runtime catches."""

import struct

import numpy as np
import pytest
import torch

import mps_sim
from helpers import HEADER
from mps_sim.metal.library import losing_writes

SOURCE = """
kernel void copy(device const float* x, device float* out, uint i [[thread_position_in_grid]]) { out[i] = x[i]; }

kernel void scalars(device float* out, constant long& n, constant float& x, constant long* ns, constant float* xs) {
  out[0] = n; out[1] = x; out[2] = ns[1]; out[3] = xs[1];
}

kernel void narrow(device int* out [[buffer(1)]], constant short& n [[buffer(0)]]) { out[0] = n; }

kernel void sizes(device int* out, uint2 at [[thread_position_in_grid]], uint2 size [[threads_per_threadgroup]]) {
  out[at.y * 5 + at.x] = size.x * 10 + size.y;
}

kernel void reverse(device float* x, constant long& wait, uint i [[thread_index_in_threadgroup]]) {
  threadgroup float shared[64];
  shared[i] = x[i];
  if (wait) threadgroup_barrier(mem_flags::mem_threadgroup);
  x[i] = shared[63 - i];
}

kernel void partial_sum(device float* x, uint i [[thread_position_in_grid]]) { if (i < 5) x[i] = simd_sum(x[i]); }

kernel void faulty(device float* x, device const float* y, constant long& fault, uint i [[thread_position_in_grid]]) {
  threadgroup float shared[64];
  float local[4] = {};
  switch (fault) {
    case 0: x[i + 1] = 0.0f; break;
    case 1: x[i] = y[int(i) - 1]; break;
    case 2: shared[i + 1] = 0.0f; x[i] = shared[i]; break;
    case 3: x[i] = local[i]; break;
    case 4: if (i != 40) threadgroup_barrier(mem_flags::mem_threadgroup); break;
    case 5: if (i < 32) threadgroup_barrier(mem_flags::mem_threadgroup);
            else threadgroup_barrier(mem_flags::mem_device);
            break;
    case 6: if (i < 8) x[i] = simd_shuffle(y[i], 20); break;
    case 7: x[i] = 1 / i; break;
    case 8: ((device float*)y)[i] = 0.0f; break;
    case 9: if (i % 2) x[i] = simd_sum(y[i]);
            else x[i] = simd_max(y[i]);
            break;
  }
}

kernel void greedy(device float* x, uint i [[thread_position_in_grid]]) {
  threadgroup float first[4096], second[4097];
  first[i] = second[i] = x[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  x[i] = first[0] + second[0];
}
"""


@pytest.fixture
def library():
    return torch.mps.compile_shader(HEADER + SOURCE)


def test_threads_default_to_the_first_tensor_and_are_counted(library):
    x, out = torch.arange(2000.0, device="mps"), torch.empty(2000, device="mps")
    with mps_sim.count() as counts, mps_sim.command_buffers() as buffers:
        library.copy(x, out)
    assert torch.equal(out, x)
    assert counts["kernel"] == counts["launch"] == {"copy": 1}
    assert not counts["sync"]
    assert buffers == [mps_sim.CommandBuffer({"copy": 1}, 2000)]


def test_launches_can_be_made_to_lose_writes(library):
    x, outs = torch.ones(64, device="mps"), torch.empty(4, 64, device="mps")
    with losing_writes(every=2):
        for out in outs:
            library.copy(x, out, threads=64, group_size=32)
    assert outs.isnan().sum(1).tolist() == [0, 32, 0, 32]


def test_a_tensor_arrives_with_its_offset_but_without_its_strides(library):
    x, out = torch.arange(8.0, device="mps"), torch.empty(6, device="mps")
    library.copy(x[2:].view(2, 3).T, out)
    assert out.tolist() == [2, 3, 4, 5, 6, 7]


def test_scalars_and_lists_arrive_as_their_bits(library):
    out = torch.empty(4, device="mps")
    library.scalars(out, 2**33, 0.5, [1, 2], (1.5, 2), threads=1)
    assert out.tolist() == [2**33, 0.5, 2, 2]
    (bits,) = struct.unpack("i", struct.pack("f", 3.0))
    library.scalars(out, True, bits, [1, 2], [1.0, 2.0], threads=1)
    assert out.tolist()[:2] == [1, 3]
    library.scalars(out, torch.tensor(7), torch.tensor(0.25), [1, 2], [1.0, 2.0], threads=1)
    assert out.tolist()[:2] == [7, 0.25]


@pytest.mark.parametrize("casts", ["int16", {0: "int16"}])
def test_casts_and_explicit_buffer_indices(library, casts):
    out = torch.empty(1, dtype=torch.int32, device="mps")
    library.narrow(-5, out, arg_casts=casts)
    assert out.item() == -5


@pytest.mark.parametrize("value", [None, np.int64(1), np.float32(1), [], torch.ones(1), "1"])
def test_values_that_torch_rejects(library, value):
    with pytest.raises(RuntimeError, match=r"argument|CPU tensor"):
        library.narrow(value, torch.empty(1, dtype=torch.int32, device="mps"))


def test_the_last_group_along_each_axis_is_short(library):
    out = torch.empty(3, 5, dtype=torch.int32, device="mps")
    library.sizes(out, threads=(5, 3), group_size=(4, 2))
    assert out.tolist() == [[42, 42, 42, 42, 12], [42, 42, 42, 42, 12], [41, 41, 41, 41, 11]]


@pytest.mark.parametrize(
    ("grid", "error", "text"),
    [
        ({"threads": 2048, "group_size": 2048}, ValueError, "exceeds 1024"),
        ({"threads": (2, 2), "group_size": 2}, RuntimeError, "same number"),
        ({"threads": (1, 1, 1, 1)}, RuntimeError, "wrong dimension"),
        ({"threads": 0}, mps_sim.KernelError, "each axis"),
        ({"threads": 2**32}, mps_sim.KernelError, "each axis"),
    ],
)
def test_bad_grids(library, grid, error, text):
    with pytest.raises(error, match=text):
        library.copy(*torch.ones(2, 4, device="mps"), **grid)


def test_an_omitted_argument(library):
    with pytest.raises(mps_sim.KernelError, match="'out'"):
        library.copy(torch.ones(4, device="mps"))


def test_a_missing_barrier_reads_poison(library):
    x = torch.arange(64.0, device="mps")
    library.reverse(x, 1)
    assert x.tolist() == list(range(63, -1, -1))
    library.reverse(x, 0)
    assert x.isnan().any()


def test_reductions_skip_inactive_lanes(library):
    x = torch.ones(32, device="mps")
    library.partial_sum(x)
    assert x.tolist() == [5] * 5 + [1] * 27


FAULTS = [
    "thread 63 .* writes out of bounds: byte 256 of 'x', which has 256 bytes",
    "thread 0 .* reads out of bounds: byte -4 of 'y'",
    "out of bounds",
    "indexes an array out of bounds at source.metal:",
    "thread 40 .* does not reach the barrier",
    "thread 32 .* does not reach the barrier",
    "inactive lane 20",
    "divides an integer by zero",
    "writes read-only memory",
    "while other lanes call one",
]


@pytest.mark.parametrize(("fault", "text"), list(enumerate(FAULTS)))
def test_faults_raise_and_corrupt_nothing(library, fault, text):
    memory = torch.ones(4, 64, device="mps")
    with pytest.raises(mps_sim.KernelError, match=text):
        library.faulty(memory[0], memory[2], fault)
    assert memory[1:].eq(1).all()


def test_too_much_threadgroup_memory_fails_the_pipeline(library):
    assert library.reverse.static_thread_group_memory_length == 256
    with pytest.raises(RuntimeError, match="threadgroup memory"):
        library.greedy  # noqa: B018


def test_an_unknown_kernel(library):
    with pytest.raises(RuntimeError, match="absent"):
        library.absent  # noqa: B018


@pytest.mark.parametrize("statement", ["x[0] = lgamma(x[0]);", "double y;", "x[0] = 1", "if (x[0]) {"])
def test_bad_source_is_a_syntax_error(statement):
    with pytest.raises(SyntaxError):
        torch.mps.compile_shader(HEADER + f"kernel void k(device float* x) {{ {statement} }}")


@pytest.mark.parametrize("character", ["×", "\0"])
def test_source_must_be_ascii_even_in_a_comment(character):
    with pytest.raises(SyntaxError, match=r"source\.metal:3: torch reads Metal source as an ASCII"):
        torch.mps.compile_shader(f"{HEADER}// 3 {character} 3\nkernel void k(device float* x) {{}}")
