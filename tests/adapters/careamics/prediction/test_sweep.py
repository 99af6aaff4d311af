"""A tile that is swept along Z gives the result of one pass, for little more than the work of one."""

import math

import pytest
import torch
from careamics.models.unet import UNet
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import mps_ports
from mps_ops.compiler import SweptNetwork
from mps_ports.careamics import port
from mps_ports.careamics._network import memory
from mps_ports.careamics._network.geometry import Geometry, box_shape, crop
from mps_ports.careamics._prediction import predictor
from stacks import make_sensitive, untiled


def sweep(unet, x, core):
    return SweptNetwork(unet, x)(x, core, Geometry.of(unet).slab_planes)


def flops(work):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@settings(max_examples=30)
@given(
    depth=st.integers(1, 3),
    n2v2=st.booleans(),
    residual=st.booleans(),
    channels=st.integers(1, 2),
    steps=st.tuples(st.integers(1, 14), st.integers(1, 3), st.integers(1, 3)),
    data=st.data(),
)
def test_any_core_equals_one_pass(depth, n2v2, residual, channels, steps, data):
    unet = make_sensitive(UNet(3, channels, channels, depth, 2, n2v2=n2v2, residual=residual))
    x = torch.randn(2, channels, *(count * 2**depth for count in steps))
    ends = [st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True) for length in x.shape[2:]]
    core = tuple(slice(*sorted(data.draw(each))) for each in ends)
    with torch.no_grad():
        actual = torch.cat(list(sweep(unet, x, core)), 2)
        torch.testing.assert_close(actual, crop(unet(x), core), rtol=0, atol=1e-4)


def test_no_plane_is_computed_twice():
    unet, x = UNet(3, depth=2, num_channels_init=2, use_batch_norm=False).eval(), torch.randn(1, 1, 44, 8, 8)
    whole = tuple(slice(0, length) for length in x.shape[2:])
    slabs = sweep(unet, x, whole)
    assert flops(lambda: list(slabs)) == flops(lambda: unet(x))


@pytest.mark.parametrize("shape", [(350, 692, 520), (120, 2048, 2048), (1000, 1000, 1000), (2048, 2048, 2048)])
def test_a_large_volume_is_computed_under_one_and_a_half_times_in_4_gb(shape):
    """This is an upper bound, since the last block runs only on each tile's core."""
    unet = UNet(3, depth=2, num_channels_init=32)

    def coverage(may_sweep):
        tiling = memory.choose_tiling(unet, shape, int(4e9 / memory.bytes_per_voxel(unet)), may_sweep)
        tiles = Geometry.of(unet).tiles(shape, tiling.tile_size)
        return sum(math.prod(box_shape(tile.window)) for tile in tiles) / math.prod(shape)

    print(f"{coverage(False):.2f} and {coverage(True):.2f}")
    assert coverage(True) < 1.5 < coverage(False)


def test_an_activation_that_needs_whole_maps_gets_plain_tiles(fallbacks):
    unet, x = make_sensitive(UNet(3, depth=1, num_channels_init=8)), torch.randn(1, 1, 46, 20, 22)
    unet.encoder.encoder_blocks[0].activation = torch.nn.ChannelShuffle(2)
    assert memory.choose_tiling(unet, x.shape[2:], 18_000, is_tile=True).is_swept
    with torch.inference_mode():
        actual = predictor.Predictor(unet, 18_000)(x, tuple(slice(0, length) for length in x.shape[2:]))
    torch.testing.assert_close(actual, untiled(unet, x), rtol=0, atol=1e-4)
    assert "cannot run in slabs" in fallbacks()["Prediction in slabs"]


@pytest.mark.parametrize(("setting", "planes"), [("patch", 4), ("patch", 46), ("autocast", 46)])
def test_the_patch_keeps_the_fast_paths_and_autocast_the_sweep(mps, fallbacks, setting, planes):
    unet, x = make_sensitive(UNet(3, depth=1, num_channels_init=8)), torch.randn(1, 1, planes, 20, 22)
    expected = untiled(unet, x)
    with mps_ports.patch("careamics") if setting == "patch" else torch.autocast("mps"), torch.inference_mode():
        actual = predictor.Predictor(unet.to(mps), 18_000)(x, tuple(slice(0, length) for length in x.shape[2:]))
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-4)
    assert not fallbacks()


def test_a_network_with_a_hook_is_not_swept():
    unet = UNet(3, depth=2, num_channels_init=32).eval()
    unet.encoder.register_forward_hook(lambda *_: None)
    assert not memory.choose_tiling(unet, (500, 500, 500), 10**7).is_swept


@pytest.mark.parametrize(("n2v2", "implementations"), [(True, "torch's"), (True, "ours"), (False, "ours")])
def test_swept_tiles_leave_no_seams_and_stay_within_their_memory(request, simulate, mps, n2v2, implementations):
    if implementations == "ours":
        request.getfixturevalue("our_ops")
    unet, x = make_sensitive(UNet(3, depth=1, num_channels_init=8, n2v2=n2v2)), torch.randn(1, 1, 45, 41, 67)
    expected, max_voxels = untiled(unet, x), 50_000
    tiling = memory.choose_tiling(unet, x.shape[2:], max_voxels, is_tile=True)
    assert tiling.is_swept
    assert len(Geometry.of(unet).tiles(x.shape[2:], tiling.tile_size)) > 1
    predict = predictor.Predictor(port(unet).to(mps), max_voxels)
    torch.mps.empty_cache()
    before = torch.mps.driver_allocated_memory()
    with torch.inference_mode():
        actual = predict(x, tuple(slice(0, length) for length in x.shape[2:]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert 0.3 < (torch.mps.driver_allocated_memory() - before) / (tiling.voxels * memory.bytes_per_voxel(unet)) < 1
