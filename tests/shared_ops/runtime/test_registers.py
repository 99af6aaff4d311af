"""Kernels compile for NVIDIA GPUs, and stay within the 128 registers that an M1 or M2 gives a thread.

Apple's compiler tells no count, so that of NVIDIA's stands in for it. This needs no GPU.
"""

import functools
import struct

import pytest
import torch

from helpers import HEADER, shipped_libraries
from mps_ops import compiler
from mps_ops.runtime import cuda
from mps_ops.runtime.source import signatures

MAX_REGISTERS = 128
# The counts vary with the compiler, so they are held only for that of the pinned torch. Others must just compile.
IS_COUNTED = torch.version.cuda == "13.0"
# By a part of the library's name, and by kernel.
EXCEPTIONS = {
    # It has the loads of two channels' windows in flight. The autotuner takes it only on a GPU where it is the faster.
    ("mps_ops.images", "separable_conv2d"): 141,
    # This is the variant for the most cell types that the kernel takes.
    ("_LARGEST_DENSE", "mapping_likelihood"): 140,
}
# Several modules import some of the libraries.
LIBRARIES = {name: library for library, name in {each: name for name, each in shipped_libraries().items()}.items()}
REGISTER_COUNT = 0x2F


@pytest.fixture(autouse=True)
def _needs_nvrtc():
    try:
        cuda._nvrtc()
    except (RuntimeError, OSError):
        pytest.skip("needs NVRTC, which comes with a CUDA build of torch")


def registers(source):
    """Return the registers of each kernel, from the section ``.nv.info`` of the ELF file that NVRTC makes."""
    cubin = cuda.compile_cubin(source, (8, 0))
    table, size, count, of_names = struct.unpack_from("<Q10xHHH", cubin, 0x28)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + number * size) for number in range(count)]

    def text(start):
        return cubin[start : cubin.index(0, start)].decode()

    sections = {text(headers[of_names][1] + name): (start, start + length) for name, start, length in headers}
    # CUDA 12 leaves this section out of a library that has no kernel.
    (position, end), found = sections.get(".nv.info", (0, 0)), {}
    while position < end:
        form, attribute, length = struct.unpack_from("<BBH", cubin, position)
        if attribute == REGISTER_COUNT:
            symbol, number = struct.unpack_from("<II", cubin, position + 4)
            (name,) = struct.unpack_from("<I", cubin, sections[".symtab"][0] + 24 * symbol)
            found[text(sections[".strtab"][0] + name)] = number
        position += 4 + length * (form == 4)
    return {name: found[f"{name}_entry"] for name in signatures(source)}


def test_a_greedy_kernel_is_seen():
    loads = "".join(f"const float v{i} = x[{i}];" for i in range(150))
    stores = "".join(f"x[at[{i}]] = v{i};" for i in range(150))
    source = f"{HEADER}kernel void greedy(device float* x, device const int* at) {{ {loads} {stores} }}"
    assert registers(source)["greedy"] > 150


@pytest.mark.parametrize("name", LIBRARIES)
def test_shipped_kernels(name):
    counts = registers(LIBRARIES[name].source)
    limits = {kernel: limit for (part, kernel), limit in EXCEPTIONS.items() if part in name}
    if IS_COUNTED:
        assert {kernel: count for kernel, count in counts.items() if count > limits.get(kernel, MAX_REGISTERS)} == {}


def used_twice(values):
    return functools.reduce(torch.mul, values, sum(values))


def windows(x, first, count):
    return [x[i // 10 :, i % 10 :][:40, :1000] for i in range(first, first + count)]


def in_both_orders(groups):
    return [*map(sum, groups), *(functools.reduce(torch.mul, group[::-1]) for group in groups)]


# Each returns six results that need many values at once.
GREEDY = {
    "many loads in one loop": lambda x: [used_twice(windows(x, k, 45)) for k in range(6)],
    "many loads in loops of one shape": lambda x: [used_twice(windows(x, 22 * k, 22)) for k in range(6)],
    "shared loads": lambda x: in_both_orders([windows(x, 40 * k, 40) for k in range(3)]),
    "shared values": lambda x: in_both_orders([[x / (i + 2) for i in range(45 * k, 45 * k + 45)] for k in range(3)]),
}


@pytest.mark.skipif(not IS_COUNTED, reason="needs the NVRTC of CUDA 13.0")
@pytest.mark.parametrize("finish", [lambda x: x, lambda x: x.sum(1)], ids=["pointwise", "summed"])
@pytest.mark.parametrize("name", GREEDY)
def test_generated_kernels(mps, name, finish):
    x = torch.rand(64, 1024, device=mps)
    program = compiler.compile(lambda: [finish(each) for each in GREEDY[name](x)], mps)
    assert max(registers(program.source).values()) <= MAX_REGISTERS
