"""Every shipped kernel passes the strict compile, and each of its rules rejects a bad kernel."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch

import mps_ops
from helpers import HEADER, shipped_libraries
from mps_ops.runtime.source import as_ascii, signatures
from mps_sim.metal.strict import faults

LIBRARIES = shipped_libraries()
needs_clang = pytest.mark.skipif(not shutil.which("clang++") and "CI" not in os.environ, reason="needs clang++")


def kernel(body="", before="", parameters=""):
    return f"{HEADER}{before}\nkernel void k(device float* x{parameters and ', '}{parameters}) {{ {body} }}"


def test_every_metal_file_belongs_to_a_library():
    sources = "".join(library.source for library in LIBRARIES.values())
    files = list(Path(mps_ops.__file__).parent.rglob("*.metal"))
    assert files
    assert [file.name for file in files if file.read_text() not in sources] == []


@needs_clang
@pytest.mark.parametrize("name", LIBRARIES)
def test_shipped_kernels_compile_strictly(name):
    assert faults(LIBRARIES[name].source) == []


@pytest.mark.parametrize("name", LIBRARIES)
def test_shipped_kernels_fit_a_pipeline(name, mps):
    if mps.type != "mps":
        pytest.skip("needs compile_shader")
    library = torch.mps.compile_shader(as_ascii(LIBRARIES[name].source))
    for kernel_name in signatures(LIBRARIES[name].source):
        assert getattr(library, kernel_name).max_threads_per_threadgroup >= 256


@needs_clang
def test_good_metal_is_accepted():
    before = """
        constant constexpr float kTiny = 0x1p-20f;
        struct Pair { device float* values; int count; };
        template <class T> inline void add(thread T& to, device const T* from) { to += *from; }
        inline float twice(float x) { return 2.0f * x; }
        inline int twice(int x) { return int(twice(float(x))); }
    """
    body = """
        threadgroup float4 corners[2];
        float bias = kTiny, level = float(twice(1));
        add(bias, x);
        corners[at.x] = float4(bias);
        threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        const float4 corner = min(corners[0], corners[1]);
        atomic_fetch_add_explicit(total, simd_sum(corner.x + level), memory_order_relaxed);
    """
    parameters = "device atomic_float* total, uint2 at [[thread_position_in_grid]]"
    assert faults(kernel(body, before, parameters)) == []


ATOMIC = "memory_order_relaxed"
BAD = {
    "double": (kernel("double y = x[0];"), "no double"),
    "long long": (kernel("long long n = 0;"), "no long long"),
    "literal without f": (kernel("x[0] = 0.5;"), "float literal"),
    **{
        name: (kernel(f"x[0] = {name}(x[0]);"), f"undeclared identifier '{name}'")
        for name in ("lgamma", "tgamma", "digamma", "log1p", "expm1", "erf", "cbrt", "sqrtf")
    },
    "hypot": (kernel("x[0] = hypot(x[0], x[1]);"), "undeclared identifier 'hypot'"),
    "std": (kernel("x[0] = std::exp(x[0]);"), "no std::"),
    "compiler built-in": (kernel("x[0] = __builtin_lgammaf(x[0]);"), "Metal's own library"),
    "other header": (kernel(before="#include <c10/metal/utils.h>"), "include only"),
    "mixed min": (kernel("x[0] = min(1u, 2);"), "ambiguous"),
    "mixed max": (kernel("x[0] = max(x[0], 0);"), "ambiguous"),
    "buffer of float3": (kernel(parameters="device const float3* points"), "16 bytes"),
    "vector to vector": (kernel("int2 n = float2(1.0f);"), "conversion"),
    "vector to scalar": (kernel("x[0] = float2(1.0f);"), "incompatible|conver"),
    "bfloat": (kernel("bfloat b = x[0];"), "bfloat"),
    "as_type of another size": (kernel("as_type<long>(x[0]);"), "equal size"),
    "buffer without a space": (kernel(parameters="float* y"), "device or constant"),
    "pointer to device without a space": (kernel("float* p = x;"), "cannot initialize|address space"),
    "local pointer without a space": (kernel("float y = 0.0f; float* p = &y;"), "'p' must name its address space"),
    "reference without a space": (kernel(before="inline void f(float& y) {}"), "'y' must name its address space"),
    "wrong space": (kernel("threadgroup float* p = x;"), "cannot initialize|address space"),
    "cast between spaces": (kernel("*(threadgroup float*)x = 0.0f;"), "change its address space|not allowed"),
    "write to constant": (kernel("y[0] = 1.0f;", parameters="constant float* y"), "read-only"),
    "file-scope constexpr": (kernel(before="constexpr int n = 1;"), "must be constant"),
    "static local": (kernel("static int n = 1;"), "is static"),
    "threadgroup in a helper": (kernel(before="void f() { threadgroup float y[2]; }"), "address space"),
    "array of variable length": (kernel("float y[int(x[0])];"), "variable length"),
    "recursion": (kernel(before="int f(int n) { return n ? f(n - 1) : 0; }"), "recursion"),
    "mutual recursion": (kernel(before="int g(); int f() { return g(); } int g() { return f(); }"), "recursion"),
    "lambda": (kernel("auto f = [] { return 1; };"), "lambdas"),
    "C++17": (kernel("if constexpr (true) {}"), r"C\+\+17"),
    "goto": (kernel("goto end; end:;"), "goto"),
    "endless loop": (kernel("while (true) {}"), "bound every loop"),
    "mixed position types": (
        kernel(parameters="uint2 a [[thread_position_in_grid]], uint b [[threads_per_threadgroup]]"),
        "all as uint",
    ),
    "vector index": (kernel(parameters="uint2 i [[thread_index_in_threadgroup]]"), "scalar uint"),
    "unknown input": (kernel(parameters="uint i [[thread_id]]"), "unknown input"),
    "32 buffers": (kernel(parameters=", ".join(f"constant long& n{i}" for i in range(31))), "more than 31"),
    "buffer index twice": (kernel(parameters="device float* y [[buffer(0)]]"), "twice"),
    **{
        f"name {name}": (kernel(f"int {name} = 0;"), "reserved")
        for name in ("kernel", "vertex", "fragment", "device", "constant", "thread", "threadgroup", "half")
    },
    "name assert": (kernel("int assert = 0;"), "macro"),
    **{f"name {name}": (kernel(before=f"constant int {name} = 0;"), "taken") for name in ("compute", "bias", "level")},
    **{f"function {name}": (kernel(before=f"void {name}() {{}}"), "taken") for name in ("main", "saturate", "divide")},
    "SIMD of long": (kernel("simd_sum(1l);"), "ambiguous"),
    "SIMD of ulong": (kernel("simd_shuffle(1ul, 0);"), "ambiguous"),
    "SIMD of bool": (kernel("simd_max(true);"), "deleted"),
    "64-bit atomic": (kernel("threadgroup atomic<ulong> a;"), "64-bit atomics"),
    "ordered atomic": (kernel("threadgroup atomic_int a; atomic_load_explicit(&a, memory_order_seq_cst);"), "seq_cst"),
    "float atomic in a threadgroup": (
        kernel(f"threadgroup atomic_float a; atomic_fetch_add_explicit(&a, 1.0f, {ATOMIC});"),
        "no matching function",
    ),
    "float atomic max": (
        kernel(f"atomic_fetch_max_explicit(a, 1.0f, {ATOMIC});", parameters="device atomic_float* a"),
        "no matching function",
    ),
    "float compare-exchange": (
        kernel(
            f"float e; atomic_compare_exchange_weak_explicit(a, &e, 1.0f, {ATOMIC}, {ATOMIC});",
            parameters="device atomic_float* a",
        ),
        "no matching function",
    ),
}


@needs_clang
@pytest.mark.parametrize("name", BAD)
def test_each_rule_rejects_a_bad_kernel(name):
    source, reason = BAD[name]
    assert re.search(reason, "\n".join(faults(source)))
