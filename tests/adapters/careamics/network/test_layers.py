"""The UNet's layers on our ops."""

import copy
import pickle

import pytest
import torch
from careamics.models.unet import UNet
from torch import nn

from helpers import relative_error, with_gradients
from mps_ports.careamics import port
from stacks import make_sensitive


def results_of(unet, x, device):
    """Return the output, the gradients of the input and the weights, and BatchNorm's statistics."""
    weights = {name: parameter for name, parameter in unet.named_parameters() if "weight" in name}

    def run(x, *values):
        return torch.func.functional_call(unet, dict(zip(weights, values, strict=True)), x)

    return [*with_gradients(run, x, *weights.values(), device=device), *unet.buffers()]


def worst_error(device, n2v2=False, spoil=None, channels=2):
    """Compare the ported network with upstream's in float64. ``spoil`` may damage the ported one first."""
    stock = make_sensitive(UNet(3, channels, channels, depth=2, num_channels_init=4, n2v2=n2v2)).train()
    ported, x = port(copy.deepcopy(stock)).to(device), torch.randn(2, channels, 8, 8, 12)
    if spoil:
        spoil(ported)
    return max(map(relative_error, results_of(ported, x, device), results_of(stock.double(), x.double(), "cpu")))


@pytest.mark.parametrize("n2v2", [False, True])
def test_the_networks_gradients_and_statistics_are_stocks(mps, our_ops, n2v2):
    assert worst_error(mps, n2v2) < 5e-5


@pytest.mark.parametrize(("n2v2", "channels"), [(False, 1), (True, 1), (False, 2)])
def test_so_are_they_with_the_fewest_products(mps, fewest_products, n2v2, channels):
    assert worst_error(mps, n2v2, channels=channels) < 5e-5


@pytest.mark.parametrize("conv3d", ["conv2d", "winograd"])
def test_a_batch_of_gradients_and_a_backward_pass_under_autocast(mps, fix, conv3d):
    def gradients(unet, x):
        out, leaves = unet(x.requires_grad_()).flatten()[:2], (x, unet.decoder.decoder_blocks[1].conv1.bias)
        rows = torch.eye(2, device=x.device)
        batched = torch.autograd.grad(out, leaves, rows, retain_graph=True, is_grads_batched=True)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=not x.is_cpu):
            return *batched, *torch.autograd.grad(out.sum(), leaves)

    fix(conv3d=conv3d)
    stock, x = make_sensitive(UNet(3, depth=1, num_channels_init=2)), torch.randn(1, 1, 4, 4, 4)
    actual = gradients(port(copy.deepcopy(stock)).to(mps), x.to(mps))
    assert max(map(relative_error, actual, gradients(stock.double(), x.double()))) < 5e-5


def test_that_comparison_fails_for_a_nan_gradient(mps, our_ops):
    def spoil(unet):
        unet.encoder.encoder_blocks[0].register_full_backward_hook(lambda _, grads, __: (grads[0] * torch.nan,))

    assert worst_error(mps, spoil=spoil) == torch.inf


def test_layers_that_our_ops_do_not_cover_stay_upstreams_with_one_warning(fallbacks, caplog):
    class OwnConv(nn.Conv3d):
        pass

    others = [nn.Conv3d(1, 1, 3, dilation=2), nn.Conv3d(1, 1, 2, padding="same"), OwnConv(1, 1, 1)]
    port(port(nn.Sequential(UNet(3, depth=1, num_channels_init=2), *others)))
    assert [type(layer) for layer in others] == [nn.Conv3d, nn.Conv3d, OwnConv]
    assert list(fallbacks()) == ["The layer Conv3d", "The layer OwnConv"]
    assert [record.levelname for record in caplog.records] == ["WARNING", "WARNING"]


def test_a_2d_unet_takes_a_slice_of_the_channels_and_channels_last_images(mps):
    stock = UNet(2, 2, 2, depth=1, num_channels_init=4)
    ported, x = port(copy.deepcopy(stock)).to(mps), torch.randn(2, 3, 8, 8)
    for view in (lambda x: x[:, 1:], lambda x: x[:, 1:].contiguous(memory_format=torch.channels_last)):
        actual = with_gradients(lambda x, view=view: ported(view(x)), x, device=mps)
        assert max(map(relative_error, actual, with_gradients(lambda x, view=view: stock(view(x)), x))) < 2e-5


def test_convolutions_keep_their_named_padding_and_output_size(mps, our_ops):
    stock = nn.ModuleList([nn.Conv3d(2, 2, (3, 5, 1), padding=name) for name in ("same", "valid")])
    stock.extend([nn.ConvTranspose3d(2, 2, 3, stride=2), UNet(3, depth=1, num_channels_init=2)])
    ported, x = port(copy.deepcopy(stock)).to(mps), torch.randn(2, 2, 4, 5, 6)
    for index, options in enumerate([{}, {}, {"output_size": (10, 11, 14)}]):
        assert type(ported[index]) is not type(stock[index])
        assert relative_error(ported[index](x.to(mps), **options), stock[index](x, **options)) < 2e-6


def test_a_copy_stays_ported_and_a_pickle_is_upstreams():
    unet = port(UNet(3, depth=1, num_channels_init=2))
    assert type(copy.deepcopy(unet).final_conv) is type(unet.final_conv) is not nn.Conv3d
    assert b"mps_ports" not in pickle.dumps(unet)


def test_port_refuses_other_things():
    with pytest.raises(TypeError, match=r"pass its \.model"):
        port("careamist")
    with pytest.raises(ValueError, match="holds no CAREamics UNet"):
        port(nn.Conv3d(1, 1, 1))


def test_a_gradient_passes_through_nearest_upsampling_in_torch_2_7(simulate):
    simulate("2.7")
    stock, x = nn.Upsample(scale_factor=2, mode="nearest"), torch.randn(2, 3, 2, 3, 4)
    ported = port(UNet(3, depth=1, num_channels_init=2)).decoder.decoder_blocks[0]
    ported.mode = "nearest"
    actual = with_gradients(ported, x, device="mps")
    assert max(map(relative_error, actual, with_gradients(stock, x, device="cpu"))) < 1e-6


def test_torch_compile_traces_the_decoder_as_one_graph(mps):
    decoder = port(UNet(3, depth=1, num_channels_init=2)).eval().to(mps).decoder
    features = torch.randn(1, 2, 1, 1, 1, device=mps), torch.randn(1, 2, 2, 2, 2, device=mps)
    assert relative_error(torch.compile(decoder, backend="eager", fullgraph=True)(*features), decoder(*features)) < 2e-6


@pytest.mark.slow
def test_torch_compile_and_torch_func_give_stocks_results(mps, our_ops):
    def derivatives(unet, x):
        def loss(x):
            return unet(x).square().sum()

        (compiled,) = torch.autograd.grad(torch.compile(loss, backend="aot_eager", fullgraph=True)(x), x)
        return compiled, torch.func.grad(loss)(x)

    stock, x = make_sensitive(UNet(3, 1, 1, depth=2, num_channels_init=4, n2v2=True)).eval(), torch.randn(1, 1, 8, 8, 8)
    actual = derivatives(port(copy.deepcopy(stock)).to(mps), x.to(mps).requires_grad_())
    assert max(map(relative_error, actual, derivatives(stock, x.requires_grad_()))) < 5e-5
