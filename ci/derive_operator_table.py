"""Regenerate the simulator's operator table from the macOS wheels of torch and torchvision.

Usage: python ci/derive_operator_table.py WHEEL_DIR

Wheels that WHEEL_DIR lacks are downloaded there with pip. It runs on any system.
"""

import argparse
import bisect
import json
import re
import struct
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import yaml

TABLE = Path(__file__).parents[1] / "simulator" / "mps_sim" / "operators.json"

# The last patch release of each torch minor, and the torchvision that goes with it.
WHEELS = {
    "2.7.1": "0.22.1",
    "2.8.0": "0.23.0",
    "2.9.1": "0.24.1",
    "2.10.0": "0.25.0",
    "2.11.0": "0.26.0",
    "2.12.1": "0.27.1",
    "2.13.0": "0.28.0",
    "2.14.1": "0.29.1",
    "2.15.0": "0.29.2",
    "2.16.0": "0.29.2",
}

LC_SYMTAB, LC_SEGMENT_64 = 0x2, 0x19


def open_wheel(folder: Path, name: str, version: str) -> ZipFile:
    pattern = f"{name}-{version}-*macosx*arm64.whl"
    if not any(folder.glob(pattern)):
        target = ["--only-binary=:all:", "--python-version=3.12", "--platform=macosx_15_0_arm64"]
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", f"--dest={folder}"]
        subprocess.run([*pip, *target, f"{name}=={version}"], check=True)
    return ZipFile(next(folder.glob(pattern)))


def declared(wheel: ZipFile) -> dict[str, str]:
    """Classify the operators of native_functions.yaml as native, composite or missing."""
    text = wheel.read("torchgen/packaged/ATen/native/native_functions.yaml")
    entries = {entry["func"].split("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}

    def backends(entry: dict[str, Any]) -> set[str]:
        return {key.strip() for group in entry.get("dispatch", {}) for key in group.split(",")}

    kinds = {}
    for op, entry in entries.items():
        own, delegate = backends(entry), entry.get("structured_delegate")
        if "MPS" in own or (delegate and "MPS" in backends(entries[delegate])):
            kinds[op] = "native"
        elif delegate or not own or any(key.startswith("Composite") and "Nested" not in key for key in own):
            # A structured operator without an MPS kernel fails one level down, in its out= form.
            kinds[op] = "composite"
        else:
            kinds[op] = "missing"
    return kinds


def c_string(image: bytes, start: int) -> str:
    return image[start : image.find(b"\0", start)].decode("latin-1")


def addresses_formed(image: bytes, start: int, end: int) -> Iterator[int]:
    """Yield the addresses that arm64 code forms with adr, or with adrp and add."""
    pages = {}
    for pc in range(start, end, 4):
        (word,) = struct.unpack_from("<I", image, pc)
        if word & 0x1F000000 == 0x10000000:
            delta = (word >> 5 & 0x7FFFF) << 2 | word >> 29 & 3
            delta -= (delta & 1 << 20) << 1
            if word >> 31:
                pages[word & 31] = (pc & ~0xFFF) + (delta << 12)
            else:
                yield pc + delta
        elif word & 0xFFC00000 == 0x91000000 and word >> 5 & 31 in pages:
            yield pages[word >> 5 & 31] + (word >> 10 & 0xFFF)


def registrations(image: bytes) -> Iterator[set[str]]:
    """Yield the string literals of each TORCH_LIBRARY_IMPL(aten, MPS) block of a Mach-O library."""
    offset = 32
    for _ in range(struct.unpack_from("<I", image, 16)[0]):
        command, size = struct.unpack_from("<II", image, offset)
        if command == LC_SYMTAB:
            symbols_at, n_symbols, names_at, _ = struct.unpack_from("<4I", image, offset + 8)
        elif command == LC_SEGMENT_64 and c_string(image, offset + 8) == "__TEXT":
            # __TEXT is mapped at 0, so its addresses are file offsets.
            (text_end,) = struct.unpack_from("<Q", image, offset + 32)
        offset += size

    rows = struct.iter_unpack("<IBBHQ", image[symbols_at : symbols_at + 16 * n_symbols])
    symbols = [(address, name) for name, kind, _, _, address in rows if kind & 0xEE == 0x0E]
    starts = sorted({address for address, _ in symbols})
    for start, name_at in symbols:
        name = c_string(image, names_at + name_at)
        if "TORCH_LIBRARY_IMPL_init_aten_MPS_" in name and ".cold" not in name:
            addresses = addresses_formed(image, start, starts[bisect.bisect_right(starts, start)])
            yield {c_string(image, at) for at in addresses if 0 < at < text_end and image[at - 1] == 0}


def torch_operators(wheel: ZipFile) -> dict[str, str]:
    kinds = declared(wheel)
    blocks = [block & kinds.keys() for block in registrations(wheel.read("torch/lib/libtorch_cpu.dylib"))]
    # The block of operators that always go through the CPU also holds this one, which only raises.
    stub = "_slow_conv2d_forward"
    (via_cpu,) = [block for block in blocks if stub in block]
    backend = wheel.read("torch/backends/mps/__init__.py").decode()
    from_python = re.findall(r'impl\(\s*"([\w.]+)",[^)]*"MPS"', backend)
    kinds |= dict.fromkeys(set(from_python).union(*blocks) - via_cpu, "native")
    return kinds | dict.fromkeys(via_cpu - {stub}, "via_cpu")


def torchvision_operators(wheel: ZipFile) -> dict[str, str]:
    """Each ops/mps source file serves one operator, and its backward if a shader has that name."""
    (library,) = [name for name in wheel.namelist() if re.fullmatch(r"torchvision/_C\w*\.so", name)]
    text = wheel.read(library).decode("latin-1")
    forward = set(re.findall(r"ops/mps/(\w+)_kernel\.mm", text))
    backward = {f"_{op}_backward" for op in forward if f"kernel void {op}_backward" in text}
    return {f"torchvision::{op}": "native" for op in forward | backward}


def compact(releases: dict[str, dict[str, str]]) -> dict[str, list[str]]:
    """Group operators by history, leaving out those that the running torch already describes.

    A history such as "2.7 missing, 2.9 native" lists the releases at which the kind changed.
    """
    groups = defaultdict(list)
    for op in sorted(set().union(*releases.values())):
        changes: list[tuple[str, str]] = []
        for release, kinds in releases.items():
            kind = kinds.get(op, "absent")
            if kind != (changes[-1][1] if changes else "absent"):
                changes.append((release, kind))
        if {kind for _, kind in changes} - {"absent"} not in ({"missing"}, {"composite"}):
            groups[", ".join(" ".join(change) for change in changes)].append(op)
    return dict(sorted(groups.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel_dir", type=Path)
    folder = parser.parse_args().wheel_dir
    releases = {
        torch.rpartition(".")[0]: torch_operators(open_wheel(folder, "torch", torch))
        | torchvision_operators(open_wheel(folder, "torchvision", vision))
        for torch, vision in WHEELS.items()
    }
    rows = [f"  {json.dumps(history)}: {json.dumps(ops)}" for history, ops in compact(releases).items()]
    histories = ",\n".join(rows)
    TABLE.write_text(f'{{"releases": {json.dumps(list(releases))},\n "histories": {{\n{histories}\n}}}}\n')


if __name__ == "__main__":
    main()
