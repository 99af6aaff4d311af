"""Kernels that were compiled for an NVIDIA GPU serve later processes."""

import pytest

from helpers import HEADER
from mps_ops.runtime import cuda

SOURCE = HEADER + "kernel void fill(device float* x, uint id [[thread_position_in_grid]]) { x[id] = 1.0f; }"


def test_a_kernel_is_compiled_once_unless_its_file_is_damaged(tmp_path, monkeypatch):
    try:
        expected = cuda.compile_cubin(SOURCE, (9, 0))
    except (OSError, RuntimeError):
        pytest.skip("needs NVRTC")
    compiled, compile_cubin = [], cuda.compile_cubin
    monkeypatch.setattr(cuda, "compile_cubin", lambda *call: compiled.append(call) or compile_cubin(*call))
    monkeypatch.setenv("MPS_PORTS_CACHE", str(tmp_path))
    monkeypatch.setenv("MPS_PORTS_SAVE_CHOICES", "1")
    assert [cuda.cached_cubin(SOURCE, (9, 0)) for _ in range(2)] == [expected] * 2
    assert len(compiled) == 1
    [file] = (tmp_path / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert cuda.cached_cubin(SOURCE, (9, 0)) == expected
    assert expected not in (
        cuda.cached_cubin(SOURCE, (8, 0)),
        cuda.cached_cubin(SOURCE.replace("1.0f", "2.0f"), (9, 0)),
    )
    assert len(compiled) == 4
