"""``torch.cuda`` as a program sees it, and as the libraries do."""

import importlib
import re
import sys

import pytest
import torch
from torch import ones as imported_before_the_patch

import mps_ports
from mps_ports._core.device import default_device


def as_seen_by(module, expression):
    return eval(expression, {"__name__": module, "torch": torch})


@pytest.mark.parametrize("module", ["__main__", "yolox.core", "torchlike"])
def test_a_program_finds_one_gpu(module):
    assert as_seen_by(module, "torch.cuda.is_available(), torch.cuda.device_count()") == (True, 1)


@pytest.mark.parametrize("module", ["torch.nn", "lightning.fabric", "pytorch_lightning", "scvi.model", "mps_ops"])
def test_libraries_see_the_truth(module):
    pytest.importorskip(module)
    assert as_seen_by(module, "torch.cuda.is_available(), torch.ones(1, device='mps').is_cuda") == (False, False)
    assert as_seen_by(module, "torch.cuda.Stream") is vars(torch.cuda)["Stream"]


@pytest.mark.parametrize(("module", "answer"), [("__main__", True), ("torch.nn", False)])
def test_text_that_is_evaluated_outside_any_module_gets_its_callers_answer(module, answer):
    assert as_seen_by(module, "eval('torch.cuda.is_available()', {'torch': torch})") is answer


def test_torch_and_our_own_code_choose_mps():
    assert torch._utils._get_available_device_type() == default_device().type == "mps"


def test_unpatching_restores_the_identical_objects():
    owners = [torch, torch.Tensor, torch.cuda, torch.cuda.memory, torch.fft, torch.serialization]
    owners += [torch.amp, torch.amp.autocast, torch.amp.GradScaler, torch.UntypedStorage]

    def state():
        return [(type(owner), {name: id(value) for name, value in vars(owner).items()}) for owner in owners]

    mps_ports.unpatch()
    before, finders = state(), list(sys.meta_path)
    with mps_ports.patch("cuda", "cuda"):
        assert state() != before
    assert (state(), sys.meta_path) == (before, finders)
    assert not torch.cuda.is_available()


@pytest.mark.parametrize(("module", "answer"), [("torch.cuda", True), ("torch.backends.mps", False)])
def test_it_does_nothing_with_cuda_or_without_mps(monkeypatch, module, answer):
    mps_ports.unpatch()
    monkeypatch.setattr(f"{module}.is_available", lambda: answer)
    zeros = torch.zeros
    with mps_ports.patch("cuda"):
        assert torch.zeros is zeros
        assert "no effect" in importlib.import_module("mps_ports._core.status")._cuda_line()


def test_a_program_may_assign_its_own_answer(monkeypatch):
    with monkeypatch.context() as context:
        context.setattr(torch.cuda, "is_available", lambda: False)
        assert not torch.cuda.is_available()
    assert torch.cuda.is_available()
    assert not as_seen_by("torch", "torch.cuda.is_available()")


def test_seeds_and_random_states():
    def draw():
        return torch.rand(3, device="cuda").tolist()

    torch.cuda.manual_seed_all(5)
    first, state, second = draw(), torch.cuda.get_rng_state_all(), draw()
    torch.cuda.manual_seed(5)
    assert draw() == first != second
    assert torch.cuda.initial_seed() == torch.cuda.default_generators[0].initial_seed() == 5
    draw()
    torch.cuda.set_rng_state_all(state)
    with torch.random.fork_rng(devices=[0]):
        draw()
    assert draw() == second


def test_the_gpu_is_too_old_for_tensor_cores():
    properties = torch.cuda.get_device_properties(0)
    assert torch.cuda.get_device_capability() == (properties.major, properties.minor) < (7, 0)


def test_memory_figures():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated(0)
    x = torch.ones(2**20, device="cuda")
    assert torch.cuda.memory_reserved() >= torch.cuda.memory.memory_allocated() >= before + 2**22
    del x
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_allocated("cuda") >= before + 2**22 > torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] < before + 2**22
    free, total = torch.cuda.mem_get_info()
    assert 0 < free <= total == torch.cuda.get_device_properties(0).total_memory


def test_streams_and_events_as_a_prefetcher_uses_them():
    torch.cuda.set_device(torch.cuda.current_device())
    stream, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(stream), torch.cuda.nvtx.range("upload"):
        batch = torch.arange(3).cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    torch.cuda.current_stream().wait_event(stream.record_event())
    batch.record_stream(torch.cuda.current_stream())
    end.record()
    assert batch.tolist() == [0, 1, 2]
    assert start.elapsed_time(end) > 0


def test_synchronize_waits_for_the_gpu(simulate):
    import mps_sim

    with mps_sim.count() as counts:
        torch.cuda.synchronize()
    assert counts["sync"].total() == 1


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("torch.cuda.CUDAGraph()", "torch.cuda.CUDAGraph()"),
        ("torch.cuda.get_device_properties(0).warp_size", "get_device_properties().warp_size"),
        ("torch.cuda.DoubleTensor(2)", "torch.cuda.DoubleTensor"),
        ("torch.nn.DataParallel(torch.nn.ReLU(), [0, 1])", "DataParallel() asks for cuda:1"),
        ("torch.cuda.set_device(1)", "torch.cuda.set_device() asks for cuda:1"),
        ("torch.ones(1).cuda(1)", "cuda() asks for cuda:1"),
        ("torch.ones(1).to('cuda:2')", "to() asks for cuda:2"),
        ("torch.ones(1, device='cuda:1')", "ones() asks for cuda:1"),
    ],
)
def test_what_cannot_be_mapped_is_named(call, named):
    with pytest.raises((RuntimeError, AttributeError), match=re.escape(named)):
        eval(call)


def test_a_call_that_gets_past_the_patch_is_named():
    with pytest.raises((RuntimeError, AssertionError), match=r"cannot map `imported_before_the_patch"):
        imported_before_the_patch(1, device="cuda")
    with pytest.raises((RuntimeError, AssertionError), match=r"cannot map `torch.cuda.profiler.start\(\)`"):
        torch.cuda.profiler.start()
