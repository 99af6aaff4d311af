"""Prediction in tiles equals one pass over the whole image, within the memory that there is."""

import threading

import numpy as np
import pytest
import tifffile
import torch
import zarr
from careamics import CAREamist
from careamics.dataset.dataset import CareamicsDataset
from careamics.models.unet import UNet
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import prune

import mps_sim
from mps_ops.compiler.networks import network
from mps_ports._core.ported import upstream_class
from mps_ports.careamics import port
from mps_ports.careamics._network import memory
from mps_ports.careamics._prediction.predictor import Predictor
from stacks import configuration, image, make_sensitive, untiled

MEAN, DEVIATION = 100.0, 20.0


@pytest.fixture
def ready(make):
    """Return a function that builds a ``CAREamistMPS`` that needs no training, and its reference.

    The reference takes an image, and returns the normalised result of one pass of upstream's network over all of it.
    """

    def build(axes="ZYX", depth=1, algorithm="n2v", accelerator="auto", **options):
        statistics = {"input_means": [MEAN], "input_stds": [DEVIATION]}
        config = configuration(algorithm, axes, accelerator, model={"depth": depth}, normalization_params=statistics)
        careamist = make(config, **options)
        stock = UNet(**config.algorithm_config.model.model_dump()).eval()
        stock.load_state_dict(make_sensitive(careamist.model.model).state_dict())

        def reference(x):
            normalised = torch.from_numpy(x - MEAN) / DEVIATION
            return untiled(stock, normalised[None, None])[0, 0].numpy()

        return careamist, reference

    return build


def assert_untiled(result, expected):
    """Compare a result with a normalised one, to 1e-4 of the image's standard deviation."""
    np.testing.assert_allclose((result - MEAN) / DEVIATION, expected, rtol=0, atol=1e-4, equal_nan=False)


def set_budget(monkeypatch, unet, voxels):
    """Allow just enough memory for tiles of this many voxels."""
    monkeypatch.setenv("MPS_PORTS_MEMORY_GB", str((voxels + 0.5) * memory.bytes_per_voxel(unet) / 1e9))


def tiles_of(careamist):
    return careamist.trainer.datamodule.tiles.tile_specs


@settings(max_examples=25)
@given(
    shape=st.one_of(
        st.tuples(st.integers(1, 5), st.integers(1, 50), st.integers(1, 50)), st.tuples(*[st.integers(1, 150)] * 2)
    ),
    n2v2=st.booleans(),
    residual=st.booleans(),
    channels=st.integers(1, 2),
)
def test_any_shape_equals_an_untiled_pass(mps, monkeypatch, shape, n2v2, residual, channels):
    depth, voxels = (1, 6 * 30 * 30) if len(shape) == 3 else (2, 84 * 84)
    unet = make_sensitive(UNet(len(shape), channels, channels, depth, 4, n2v2=n2v2, residual=residual))
    x = torch.randn(2, channels, *shape)
    expected = untiled(unet, x)
    set_budget(monkeypatch, unet, voxels)
    with torch.inference_mode():
        actual = Predictor(port(unet).to(mps))(x)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("shape", "depth", "voxels"), [((57, 24, 22), 1, 30**3), ((3, 101, 70), 2, 4 * 80 * 80)])
def test_predict_plans_its_tiles(ready, our_ops, monkeypatch, shape, depth, voxels):
    careamist, expected = ready(depth=depth)
    set_budget(monkeypatch, careamist.model.model, voxels)
    x = image(*shape)
    (result,), sources = careamist.predict(x)
    assert len(tiles_of(careamist)) > 1
    assert sources == []
    assert_untiled(result, expected(x))


@pytest.mark.parametrize(("shape", "voxels"), [((5, 19, 22), 3000), ((46, 20, 22), 18_000)], ids=["plain", "swept"])
@pytest.mark.parametrize("n2v2", [False, True])
def test_the_fewest_products_give_the_same_result(mps, fewest_products, shape, voxels, n2v2):
    unet, x = make_sensitive(UNet(3, depth=1, num_channels_init=8, n2v2=n2v2)), torch.randn(1, 1, *shape)
    expected = untiled(unet, x)
    assert memory.choose_tiling(unet, shape, voxels, is_tile=True).is_swept == (shape[0] > 5)
    predict = Predictor(port(unet).to(mps), voxels)
    with torch.inference_mode():
        actual = predict(x, tuple(slice(0, length) for length in shape))
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-4)
    assert predict._can_sweep


def test_predict_sweeps_each_tile_of_a_thick_volume_once(ready, monkeypatch):
    careamist, expected = ready()
    set_budget(monkeypatch, careamist.model.model, 50_000)
    x, windows, sweep = image(45, 41, 67), [], Predictor._sweep_core
    monkeypatch.setattr(Predictor, "_sweep_core", lambda *call: windows.append(call[1].shape) or sweep(*call))
    assert_untiled(careamist.predict(x)[0][0], expected(x))
    assert len(windows) == len(tiles_of(careamist)) > 1


def test_a_sweep_that_runs_out_of_memory_gets_smaller_tiles(mps, monkeypatch, caplog):
    unet, x = make_sensitive(UNet(3, depth=1, num_channels_init=8)), torch.randn(1, 1, 80, 36, 40)

    def limited_sweep(predict, x, core, sweep=Predictor._sweep_core):
        if x.shape[3:] == (36, 40):
            raise RuntimeError("MPS backend out of memory")
        return sweep(predict, x, core)

    monkeypatch.setattr(Predictor, "_sweep_core", limited_sweep)
    expected = untiled(unet, x)
    with torch.inference_mode():
        actual = Predictor(port(unet).to(mps), 50_000)(x, tuple(slice(0, length) for length in x.shape[2:]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert "Out of memory" in caplog.text


def test_images_of_different_shapes_with_samples_in_any_order_of_axes(ready):
    careamist, expected = ready()
    stacks = [image(3, 1, 9, 7), image(2, 5, 6, 11)]
    results, _ = careamist.predict([stack.transpose(2, 3, 1, 0) for stack in stacks], axes="YXZT", batch_size=2)
    for stack, result in zip(stacks, results, strict=True):
        assert_untiled(result.transpose(3, 2, 0, 1), np.stack([expected(volume) for volume in stack]))


def test_the_next_tile_loads_while_the_gpu_works(ready, monkeypatch):
    threads, read = [], CareamicsDataset.__getitem__

    def note_thread(dataset, index):
        threads.append(threading.get_ident())
        return read(dataset, index)

    monkeypatch.setattr(CareamicsDataset, "__getitem__", note_thread)
    careamist, _ = ready()
    careamist.predict(image(3, 4, 8, 8), axes="TZYX", batch_size=1)
    assert [thread == threading.get_ident() for thread in threads] == [True, False, False]


def test_batchnorm_and_relu_are_folded_and_the_model_is_unchanged(ready, simulate):
    careamist, _ = ready()
    before = {name: value.clone() for name, value in careamist.model.state_dict().items()}
    with mps_sim.count() as counts:
        careamist.predict(image(4, 8, 8))
    assert counts["launch"]
    assert not any("batch_norm" in name or "relu" in name for name in counts["launch"])
    torch.testing.assert_close(dict(careamist.model.state_dict()), before, rtol=0, atol=0)


def test_a_users_hook_still_sees_its_layer(ready, fallbacks):
    careamist, expected = ready()
    seen, x = [], image(4, 8, 8)
    careamist.model.model.decoder.decoder_blocks[-1].batch_norm2.register_forward_hook(
        lambda *call: seen.append(call[2].shape)
    )
    assert_untiled(careamist.predict(x)[0][0], expected(x))
    assert seen == [(1, 8, 4, 8, 8)]
    assert "forward hook" in fallbacks()["Part of the prediction"]


def test_a_subclass_of_the_network_takes_upstreams_path_with_one_warning(ready, fallbacks, caplog):
    class Subclass(UNet):
        pass

    careamist, expected = ready()
    careamist.model.model.__class__ = Subclass
    x = image(3, 4, 8, 8)
    assert_untiled(careamist.predict(x, axes="SZYX", batch_size=1)[0][0], np.stack([expected(sample) for sample in x]))
    assert list(fallbacks()) == ["Prediction"]
    assert caplog.text.count("Prediction takes upstream's slower path") == 1


def with_tanh_after(module):
    class Own(upstream_class(module)):
        def forward(self, *inputs):
            return super().forward(*inputs).tanh()

    module.__class__ = Own


EDITS = {
    "a block": lambda unet: with_tanh_after(unet.decoder.bottleneck),
    "the decoder": lambda unet: with_tanh_after(unet.decoder),
    "a norm": lambda unet: setattr(unet.decoder.bottleneck, "batch_norm1", torch.nn.GroupNorm(1, 16)),
    "the last convolution": lambda unet: setattr(unet, "final_conv", torch.nn.Conv3d(8, 1, 3, padding=1)),
    "weight norm": lambda unet: torch.nn.utils.parametrizations.weight_norm(unet.decoder.bottleneck.conv1),
    "pruning": lambda unet: prune.l1_unstructured(unet.decoder.bottleneck.conv1, "weight", 0.5),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_network_with_a_part_of_the_users_own_predicts_as_it_computes(ready, monkeypatch, fallbacks, edit):
    """With upstream's parts, this volume would be swept."""
    unet = (careamist := ready(accelerator="cpu")[0]).model.model
    set_budget(monkeypatch, unet, 8000)
    EDITS[edit](unet)
    x = image(60, 12, 12)
    result = careamist.predict(x)[0][0]
    assert_untiled(result, untiled(unet.eval(), torch.from_numpy(x - MEAN)[None, None] / DEVIATION)[0, 0].numpy())
    assert ("Part of the prediction" if edit == "pruning" else "Prediction") in fallbacks()


def test_a_large_tile_is_committed_layer_by_layer(mps, simulate, our_ops, monkeypatch):
    monkeypatch.setattr(network, "_ELEMENTS_PER_COMMIT", 2 * 8 * 16 * 24)
    unet, x = port(UNet(3, depth=2, num_channels_init=2).eval()).to(mps), torch.randn(1, 1, 8, 16, 24)
    set_budget(monkeypatch, unet, x.numel())
    predictor = Predictor(unet)
    with torch.inference_mode():
        predictor(x)  # The first call also checks the kernels.
        with mps_sim.command_buffers() as buffers:
            predictor(x)
    # Each layer of the top level ends a buffer, and those of the lower levels share two.
    assert [buffer.launches["aten::convolution"] for buffer in buffers] == [1, 1, 5, 2, 1, 1]


def test_peak_memory_stays_within_the_budget_however_large_the_volume(ready, simulate, monkeypatch):
    careamist, _ = ready()
    set_budget(monkeypatch, careamist.model.model, 20_000)
    budget = 20_000 * memory.bytes_per_voxel(careamist.model.model)
    for length in (70, 700):
        torch.mps.empty_cache()
        before = torch.mps.driver_allocated_memory()
        careamist.predict(image(4, 70, length))
        assert 0.3 * budget < torch.mps.driver_allocated_memory() - before < budget


@pytest.mark.parametrize("message", ["MPS backend out of memory (MPS allocated: 9 GB)", "Invalid buffer size: 9 GB"])
@pytest.mark.parametrize("tiles", [{}, {"tile_size": (4, 64, 64), "tile_overlap": (2, 8, 8)}])
def test_running_out_of_memory_leads_to_smaller_tiles(ready, caplog, message, tiles):
    careamist, expected = ready()
    x, max_voxels = image(4, 64, 64), 4 * 40 * 40

    def limit(_, inputs):
        if inputs[0].numel() > max_voxels:
            raise RuntimeError(message)

    careamist.model.model.encoder.register_forward_pre_hook(limit)
    assert_untiled(careamist.predict(x, **tiles)[0][0], expected(x))
    assert "Out of memory" in caplog.text
    max_voxels = 0
    with pytest.raises(MemoryError, match="too little memory to predict"):
        careamist.predict(x, **tiles)


@pytest.mark.parametrize(
    ("axes", "tiles"),
    [("ZYX", {"tile_size": (8, 16, 16), "tile_overlap": (2, 4, 4)}), ("YX", {"tile_size": (64, 64)})],
)
def test_named_tiles_give_stocks_result_seams_and_all(ready, axes, tiles):
    stock, _ = ready(axes, accelerator="cpu", cls=CAREamist)
    careamist, _ = ready(axes)
    careamist.model.load_state_dict(stock.model.state_dict())
    x = image(*((11, 21, 30) if axes == "ZYX" else (70, 81)))
    assert_untiled(careamist.predict(x, **tiles)[0][0], (stock.predict(x, **tiles)[0][0] - MEAN) / DEVIATION)


def test_a_3d_tile_without_an_overlap_gets_an_exact_one(ready, caplog):
    careamist, expected = ready()
    x = image(5, 45, 51)
    assert_untiled(careamist.predict(x, tile_size=(8, 32, 32))[0][0], expected(x))
    assert max(spec["patch_size"] for spec in tiles_of(careamist)) == (5, 32, 32)
    assert "seams" not in caplog.text
    assert careamist.predict(x, tile_size=(4, 32, 32))[0][0].shape == x.shape
    assert "needs an overlap of 18" in caplog.text


def test_named_tiles_that_are_nearly_all_overlap_get_a_warning(ready, caplog):
    careamist, _ = ready("YX", depth=2)
    careamist.predict(image(60, 60), tile_size=(64, 64), tile_overlap=None)
    assert "predict faster" not in caplog.text
    careamist.predict(image(124, 124), tile_size=(64, 64), tile_overlap=None, batch_size=36)
    assert "(124, 124) 10 times" in caplog.text


def test_a_prediction_that_stops_early_returns_no_unwritten_memory(ready):
    careamist, _ = ready("YX")
    careamist.trainer.limit_predict_batches = 1
    with pytest.raises(RuntimeError, match="stopped after 1 of 3 tiles"):
        careamist.predict(image(3, 8, 8), axes="SYX", batch_size=1)


@pytest.mark.parametrize("kind", ["tiff", "zarr"])
def test_from_disk_to_disk(ready, monkeypatch, tmp_path, kind):
    careamist, expected = ready()
    set_budget(monkeypatch, careamist.model.model, 4 * 40 * 40)
    x = image(3, 45, 51)
    if kind == "tiff":
        tifffile.imwrite(source := tmp_path / "in.tiff", x, photometric="minisblack")
    else:
        source = str(zarr.create_group(tmp_path / "in.zarr").create_array("x", data=x, chunks=(2, 16, 16)).store_path)
    careamist.predict_to_disk(source, data_type=kind, write_type=kind, in_memory=False, prediction_dir=tmp_path / "out")
    (path,) = (tmp_path / "out").iterdir()
    assert len(tiles_of(careamist)) > 1
    assert_untiled(tifffile.imread(path).squeeze() if kind == "tiff" else zarr.open(path)["x"][:], expected(x))
