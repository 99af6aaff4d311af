import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mps_sim


def test_tensors_are_plain_tensors_on_mps():
    x = torch.zeros(3, device="mps")
    assert type(x) is torch.Tensor
    assert repr(x + 1) == "tensor([1., 1., 1.], device='mps:0')"
    assert torch.backends.mps.is_available()
    assert torch.accelerator.current_accelerator().type == "mps"


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_training_equals_the_cpu(simulate, options):
    simulate("2.11")
    cpu = nn.Sequential(nn.Conv3d(1, 4, 3), nn.BatchNorm3d(4), nn.MaxPool3d(2), nn.Flatten(), nn.Linear(108, 3))
    mps = copy.deepcopy(cpu).to("mps")
    x, y = torch.randn(2, 1, 8, 8, 8), torch.tensor([0, 2])
    for net, device in ((cpu, "cpu"), (mps, "mps")):
        optimizer = torch.optim.Adam(net.parameters(), **options)
        for _ in range(3):
            optimizer.zero_grad()
            # Autograd's own thread for the device may split sums among another number of cores, and round otherwise.
            with torch.autograd.set_multithreading_enabled(False):
                F.cross_entropy(net(x.to(device)), y.to(device)).backward()
            optimizer.step()
    for expected, actual in zip(cpu.state_dict().values(), mps.state_dict().values(), strict=True):
        assert actual.is_mps
        assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.double(),
        lambda x: torch.ones(2, dtype=torch.float64).to("mps"),
        lambda x: x.sum(dtype=torch.float64),
    ],
)
def test_float64_is_refused(make):
    with pytest.raises(TypeError, match="float64"):
        make(torch.ones(2, device="mps"))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: x @ torch.ones(2, 2),
        lambda x: torch.cat([x, torch.ones(2, 2)]),
        lambda x: torch.ones(()).add_(x.sum()),
        lambda x: nn.Conv1d(2, 2, 1)(x),
        lambda x: torch.ones(2)[x[0].long()],
    ],
)
def test_mixed_devices_are_refused(mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(torch.ones(2, 2, device="mps"))


def test_cpu_scalars_and_indices_are_accepted():
    x = torch.ones(2, device="mps") * torch.tensor(2.0, dtype=torch.float64)
    assert x[torch.tensor([0])].tolist() == [2.0]


def test_views_and_resizing_share_memory():
    x = torch.arange(6.0, device="mps")
    x.view(2, 3).t()[1:].mul_(10)
    assert x.tolist() == [0, 10, 20, 3, 40, 50]
    out = torch.empty(0, device="mps")
    assert torch.add(x, 1, out=out).tolist() == [1, 11, 21, 4, 41, 51]
    assert x.resize_(100)[1].item() == 10
    assert x[6:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64])
def test_fresh_memory_is_poisoned(dtype):
    fresh = torch.empty_like(torch.ones(5, 3, dtype=dtype, device="mps").T).cpu()
    assert (fresh.isnan() if dtype.is_floating_point else fresh > 2**30).all()


def test_the_device_has_its_own_random_stream():
    cpu_state, state = torch.get_rng_state(), torch.mps.get_rng_state()
    first = F.dropout(torch.rand(9, device="mps"))
    torch.mps.set_rng_state(state)
    assert torch.equal(first, F.dropout(torch.rand(9, device="mps")))
    assert torch.equal(cpu_state, torch.get_rng_state())
    with pytest.raises(RuntimeError, match="'mps' device type for generator"):
        torch.rand(1, device="mps", generator=torch.Generator())


@pytest.mark.parametrize(("location", "expected"), [(None, "mps"), ("cpu", "cpu"), ("mps", "mps")])
def test_save_and_load(location, expected):
    file = io.BytesIO()
    torch.save(torch.arange(3, device="mps"), file)
    file.seek(0)
    loaded = torch.load(file, map_location=location)
    assert (loaded.device.type, loaded.tolist()) == (expected, [0, 1, 2])


def test_attention_and_autocast():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0), torch.randn(2, 4, 8)
    expected = layer(x)
    torch.testing.assert_close(layer.to("mps")(x.to("mps")).cpu(), expected)
    with torch.autocast("mps", dtype=torch.float16):
        assert layer.linear1(x.to("mps")).dtype == torch.float16


def test_events():
    start, end = torch.mps.Event(enable_timing=True), torch.mps.Event(enable_timing=True)
    start.record()
    with pytest.raises(RuntimeError, match="recorded"):
        start.elapsed_time(end)
    end.record()
    assert start.elapsed_time(end) > 0


def test_count():
    with mps_sim.count() as counts:
        x = torch.ones(4).to("mps")
        with mps_sim.count() as inner:
            (x * 2).view(2, 2).sum().item()
        x[x > 0].cpu()
        x * 2, x[:2] * 2
        torch.mps.synchronize()
    assert inner["launch"] == {"aten::mul.Tensor": 1, "aten::sum.dim_IntList": 1}
    assert counts["sync"] == dict.fromkeys(
        ["aten::_local_scalar_dense", "aten::index.Tensor", "aten::copy_", "synchronize"], 1
    )
    assert counts["transfer"] == {"to_device": 1, "to_host": 1}
    products = {shape: n for shape, n in counts["shape"].items() if "mul" in shape}
    assert products == {"aten::mul.Tensor[4][]": 2, "aten::mul.Tensor[2][]": 1}
    assert not counts["via_cpu"]


def test_work_piles_up_until_a_commit_or_a_wait():
    x = torch.ones(10, device="mps")
    with mps_sim.command_buffers() as buffers, mps_sim.count() as counts:
        x * 2, x * 3
        torch.mps.Event().record()
        torch.mps.synchronize()
        with mps_sim.command_buffers() as inner:
            x[:, None] + x
            x.nonzero()
        x.neg()
    assert buffers == [
        mps_sim.CommandBuffer({"aten::mul.Tensor": 2}, 20),
        mps_sim.CommandBuffer({"aten::add.Tensor": 1, "aten::nonzero": 1}, 110),
        mps_sim.CommandBuffer({"aten::neg": 1}, 10),
    ]
    assert inner == buffers[1:2]
    assert counts["commit"] == {"event": 1}


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("layer", [torch.nn.Conv2d, torch.nn.ConvTranspose2d, torch.nn.Conv3d])
def test_a_traced_convolution_reads_its_input_and_its_weight(layer):
    convolution, (first, second) = layer(2, 3, 2).to("mps"), torch.randn(2, 2, 2, 4, 4, device="mps")
    traced = torch.jit.trace(convolution, first)
    convolution.weight.data.mul_(2)
    assert torch.equal(traced(second), convolution(second))


def test_patterns_name_dtypes_offsets_and_strides():
    x, index = torch.ones(4, 4, device="mps"), torch.zeros(4, dtype=torch.int64, device="mps")
    with mps_sim.count() as counts:
        x[1:].mul_(2)
        torch.add(x.T, x[0].expand(4, 4))
        x[:, :2].index_select(0, index)
        x * torch.ones(())
    assert set(counts["pattern"]) == {
        "aten::mul_.Tensor(*Float offset, number)",
        "aten::add.Tensor(Float permuted, Float broadcast)",
        "aten::index_select(Float sliced, Long)",
        "aten::mul.Tensor(Float, cpu Float)",
    }
