"""Recorded and repeated launches give what the usual ones would."""

import functools

import pytest
import torch

import mps_sim
from helpers import HEADER
from mps_ops.runtime import KernelGate, Library, Recording, RepeatedLaunch

LIBRARY = Library(
    HEADER
    + """
    kernel void scale(device const float* x, device float* out, constant float& factor, constant long& count,
                      uint id [[thread_position_in_grid]]) {
      if (id < uint(count)) out[id] = factor * x[id];
    }
    """
)


def scaled(x, factor):
    out = x.new_empty(x.shape)
    LIBRARY.launch("scale", x, out, factor, x.numel(), threads=x.numel())
    return out


def work(x):
    """It has two launches of one kernel, a copy inside the launcher, and operators of each kind."""
    joined = torch.cat([scaled(x.T, 2), scaled(x, 3).T.sin()])
    return joined.add_(1).exp()[1:]


def record(function, *inputs, max_bytes=2**20, kept_bytes=2**20):
    recording = Recording(max_bytes, kept_bytes)
    return recording, recording.record(lambda *tensors: [function(*tensors)], inputs)[0]


@pytest.mark.parametrize(
    "function",
    [work, lambda x: scaled(x.sin()[1:], 2), lambda x: scaled(x.max(0)[0], 2).add_(x[1]), lambda x: x[1]],
)
@pytest.mark.parametrize("kept_bytes", [0, 50, 2**20])
def test_a_replay_takes_new_inputs_and_keeps_earlier_results(mps, function, kept_bytes):
    inputs = torch.rand(3, 3, 4, device=mps)
    recording, first = record(function, inputs[0], kept_bytes=kept_bytes)
    results = [first, *(recording.replay([x])[0] for x in inputs[1:])]
    assert all(map(torch.equal, results, map(function, inputs)))


def test_memory_beyond_what_is_kept_is_freed_as_it_goes(simulate, mps):
    x = torch.rand(2**14, device=mps)
    scaled(x, 1)
    torch.mps.empty_cache()
    before = torch.mps.driver_allocated_memory()
    recording, _ = record(lambda x: functools.reduce(scaled, [1] * 40, x), x, max_bytes=2**30, kept_bytes=2 * x.nbytes)
    assert torch.equal(recording.replay([x])[0], x)
    assert torch.mps.driver_allocated_memory() - before < 8 * x.nbytes


def test_a_replay_copies_no_result_of_torchs(simulate, mps):
    x = torch.rand(3, 4, device=mps)
    recording, _ = record(lambda x: scaled(x.sin(), 2).cos(), x)
    with mps_sim.count() as counts:
        recording.replay([x])
    assert counts["launch"].total() == 3


@pytest.mark.parametrize("copy", [torch.Tensor.contiguous, torch.flatten, lambda x: x.reshape(-1)])
def test_a_copy_of_a_tensor_from_inference_mode_is_repeated(mps, copy):
    with torch.inference_mode():
        x = torch.rand(3, 4, device=mps).T
    recording, _ = record(lambda: copy(x))
    with torch.inference_mode():
        x.mul_(0.5)
    assert torch.equal(recording.replay([])[0], copy(x))


@pytest.mark.parametrize(("max_bytes", "function"), [(100, work), (2**20, lambda x: x * x.sum().item())])
def test_a_recording_gives_up_but_its_work_is_done(mps, max_bytes, function):
    x = torch.rand(3, 4, device=mps)
    recording, result = record(function, x, max_bytes=max_bytes)
    torch.testing.assert_close(result, function(x))
    with pytest.raises(RuntimeError, match="not complete"):
        recording.replay([x])


def test_a_first_use_check_stays_out_of_a_recording(simulate, mps, monkeypatch):
    monkeypatch.setattr(KernelGate, "instances", {})
    gate = KernelGate(
        "demo", lambda device, kernel: [scaled(torch.ones(2, device=device), 1) if kernel else torch.ones(2)]
    )
    x = torch.ones(1, device=mps)
    recording, _ = record(lambda x: gate.is_open(mps) and x, x)
    with mps_sim.count() as counts:
        assert recording.replay([x])[0] is x
    assert not counts["launch"]


def test_a_repeated_launch_takes_new_tensors_and_can_be_recorded(mps):
    launch = RepeatedLaunch(LIBRARY, "scale", 2, 5, threads=5)
    with pytest.raises(TypeError, match=r"got a tensor of torch\.int32"):
        launch(torch.ones(5, dtype=torch.int32, device=mps), torch.empty(5, device=mps))
    for _ in range(3):
        x, out = torch.rand(5, device=mps), torch.empty(5, device=mps)
        launch(x, out)
        assert torch.equal(out, 2 * x)
    recording, _ = record(lambda: launch(x, out) or out)
    x.fill_(4)
    assert recording.replay([])[0].tolist() == [8] * 5
