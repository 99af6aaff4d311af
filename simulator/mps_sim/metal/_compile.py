"""Build the CPU runtime, and Metal source against it."""

import ctypes
import functools
from pathlib import Path

from mps_ops.runtime import STDLIB_FOLDER, Parameter, Signature, entry_call, signatures, to_cpp, with_file_names

from .._build import NATIVE, BuildError, build
from .lint import language_faults

# Metal has these without `using namespace metal`.
BUILT_IN_NAMES = "".join(
    f"using metal::{name};"
    for name in [
        "as_type",
        "half",
        *(f"{kind}{n}" for kind in ("float", "int", "uint", "bool") for n in "234"),
    ]
)
_CPU = Path(__file__).parent / "cpu"


@functools.cache
def _runtime_path() -> Path:
    flags = ["-std=c++20", "-O2", "-fno-semantic-interposition"]
    return build("runtime", (_CPU / "runtime.cpp").read_text(), flags, [_CPU, NATIVE])


@functools.cache
def runtime() -> ctypes.CDLL:
    """Return the library that schedules the threads of a kernel and checks their memory accesses."""
    library = ctypes.CDLL(str(_runtime_path()))
    library.mps_sim_launch.restype = ctypes.c_char_p
    return library


def _entry(kernel: Signature) -> str:
    """Return C++ for the kernel's entry point, and for the bounds of its section of threadgroup variables."""

    def buffer(parameter: Parameter) -> str:
        pointer = f"({parameter.element}*)buffers_[{parameter.index}]"
        if not parameter.by_reference:
            return pointer
        # A constant argument is copied, so that its bounds are checked once instead of at every use.
        return f"*{pointer}" if parameter.writable else f"{parameter.element}(*{pointer})"

    name, section = kernel.name, f"shared_{kernel.name}"
    return f"""
        void {name}_entry(void** buffers_) {{ {entry_call(kernel, buffer)} }}
        extern char __start_{section}[] __attribute__((weak)), __stop_{section}[] __attribute__((weak));
        char* {name}_shared[2] = {{__start_{section}, __stop_{section}}};"""


def compile_for_cpu(source: str) -> ctypes.CDLL:
    """Compile Metal source to a shared library. Bad source raises ``SyntaxError``, as it does on a Mac."""
    if faults := language_faults(source):
        raise SyntaxError("\n".join(faults))
    body = to_cpp(source, lambda kernel: f'static __attribute__((section("shared_{kernel}")))')
    text = f"""#include <metal_stdlib>
        {BUILT_IN_NAMES}
        {body}
        extern "C" {{
        {"".join(map(_entry, signatures(source).values()))}
        __attribute__((visibility("hidden"))) extern char __ehdr_start[], __bss_start[], _end[];
        char* image_bounds[2] = {{__ehdr_start, __bss_start}};
        char* flag_bounds[2] = {{__bss_start, _end}};
        }}"""
    flags = [
        *("-std=c++17", "-O2", "-w", "-nostdinc", "-ffp-contract=off", "-fno-math-errno", "-fno-exceptions"),
        *("-fno-strict-aliasing", "-fwrapv", "-fno-threadsafe-statics"),
        # The sanitizers call the hooks of cpu/bounds.h.
        "-fsanitize=thread,bounds,integer-divide-by-zero",
        *("-Wl,-Bsymbolic", "-nodefaultlibs", str(_runtime_path())),
        *("-lm", "-lc", "-lgcc"),
    ]
    try:
        return ctypes.CDLL(str(build("kernels", text, flags, [STDLIB_FOLDER, _CPU])))
    except BuildError as error:
        raise SyntaxError(with_file_names(str(error), source)) from None
