"""A fused network gives what its own code gives in float64, whatever it is made of."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import mps_sim
from helpers import relative_error
from mps_ops.compiler import NotTraceable, fuse_network
from mps_ops.compiler.networks import network as network_module

# The largest error over 400 seeds is 3e-6 on the simulator.
TOLERANCE = 3e-5
CHANNELS = 4


def random_layer(draw, axes):
    """Return a function of the network's tensors so far, and the modules that it uses. It keeps their shape."""
    conv, transposed, norm, instance_norm = (
        getattr(nn, f"{name}{axes}d") for name in ("Conv", "ConvTranspose", "BatchNorm", "InstanceNorm")
    )
    pool, linear = getattr(functional, f"max_pool{axes}d"), {2: "bilinear", 3: "trilinear"}[axes]
    window, bias = draw.choice([1, 3, 3]), draw.random() < 0.5
    options = draw.choice([{}, {}, {}, {"groups": CHANNELS}, {"groups": 2}, {"dilation": 2}])
    same = conv(CHANNELS, CHANNELS, window, padding="same", bias=bias, **options)
    joining, quarter = conv(2 * CHANNELS, CHANNELS, 3, padding=1, bias=bias), conv(4 * CHANNELS, CHANNELS, 1)
    down, up = conv(CHANNELS, CHANNELS, 3, 2, 1), transposed(CHANNELS, CHANNELS, 2, 2)
    norms = [norm(CHANNELS), norm(CHANNELS, affine=False), instance_norm(CHANNELS), nn.GroupNorm(2, CHANNELS)]
    activations = [nn.ReLU(True), nn.ReLU(), nn.SiLU(True), nn.LeakyReLU(0.3), nn.PReLU(CHANNELS), nn.Hardswish(True)]
    follows = nn.Sequential(*(draw.choice(each) for each in (norms, activations) if draw.random() < 0.7))
    mode = draw.choice([linear, "nearest"])
    # In torch 2.7, mps cannot pool a volume with padding.
    pyramid = {2: (3, 3, 3), 3: (1, 1, 1)}[axes]

    def doubled(x):
        return functional.interpolate(pool(x, 2), scale_factor=2, mode=mode)

    def writes_into_a_view(a, b):
        out = same(a)
        later = follows(same(out))
        out[:, :2] += b[:, 2:]
        return out + later

    def changes_an_input_of_a_chain(a, b):
        own = a * 2
        first = same(own)
        own[:, 0].mul_(3)
        return follows(first) + own

    choices = [
        lambda a, b: follows(same(a)),
        lambda a, b: follows(same(a)).add_(b).relu_(),
        lambda a, b: b + follows(same(follows(same(a)))),
        lambda a, b: follows(a * 1) + b,
        lambda a, b: follows(joining(torch.cat([doubled(a), b], 1))),
        lambda a, b: follows(same(doubled(a))),
        lambda a, b: joining(torch.cat([follows(same(a)), same(b)], 1)),
        lambda a, b: joining(torch.cat([(both := same(a)), both], -1 - axes)),
        lambda a, b: follows(up(down(a))),
        lambda a, b: quarter(torch.cat([a, *(pool(a, side, 1, side // 2) for side in pyramid)], 1)),
        lambda a, b: (
            same(a.transpose(2, -1).contiguous().transpose(2, -1)) + torch.arange(a.shape[-1], device=a.device)
        ),
        lambda a, b: same(a).view(len(a), -1).view_as(a) + b.mean(1, keepdim=True),
        writes_into_a_view,
        changes_an_input_of_a_chain,
    ]
    return draw.choice(choices), nn.ModuleList([same, joining, quarter, down, up, follows])


class RandomNetwork(nn.Module):
    def __init__(self, seed, axes):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        self.steps, parts = zip(*(random_layer(draw, axes) for _ in range(4)), strict=True)
        self.sources = [(-1, draw.randrange(number + 1)) for number in range(4)]
        self.parts = nn.ModuleList(parts)
        for name, tensor in self.state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(0.5, 1.5) if "var" in name or "weight" in name else tensor.uniform_(-0.5, 0.5)

    def forward(self, x):
        tensors = [x]
        for step, (first, second) in zip(self.steps, self.sources, strict=True):
            tensors.append(step(tensors[first], tensors[second]))
        return [tensors[-1], tensors[2]]


def worst_error(seed, device):
    axes = 2 + seed % 2
    network, reference = RandomNetwork(seed, axes).eval().to(device), RandomNetwork(seed, axes).eval().double()
    inputs = torch.randn(3, 1 + seed % 3, CHANNELS, *[4, 6, 8][-axes:])
    fused = fuse_network(network, [inputs[0].to(device)])
    # The second call is recorded, and the third replays it.
    results = [fused([x.to(device)], may_record=number > 0) for number, x in enumerate(inputs)]
    with torch.no_grad():
        expected = [reference(x.double()) for x in inputs]
    return max(max(map(relative_error, *pair)) for pair in zip(results, expected, strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_random_networks(mps, fix, monkeypatch, seed):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(network_module, "_KEPT_BYTES", (0, 3000, 2**27, 2**27, 2**27)[seed % 5])
    fix()
    fix(conv2d=("kernel", "winograd", "torch")[seed // 2 % 3], conv3d=("direct", "winograd", "torch")[seed // 2 % 3])
    fix(separable_conv2d=("kernel", "torch")[seed // 6 % 2], upsampled_conv3d=("mixed", "torch")[seed // 6 % 2])
    assert worst_error(seed, mps) < TOLERANCE


@torch.no_grad()
def test_a_residual_block_takes_a_launch_for_each_convolution(simulate, mps, fix):
    fix(conv2d="kernel")
    layers = [layer for _ in range(2) for layer in (nn.Conv2d(4, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4))]
    first, norm, second, last_norm = nn.ModuleList(layers).eval().to(mps)
    x = torch.randn(2, 4, 5, 5, device=mps)

    def block(x):
        out = last_norm(second(norm(first(x)).relu_()))
        out += x
        return [out.relu_()]

    fused = fuse_network(block, [x])
    fused([x])
    with mps_sim.count() as counts:
        fused([x])
    assert (counts["launch"], counts["sync"].total()) == ({"conv2d": 2}, 0)


def test_constants_are_computed_once_and_never_shared_with_a_result(simulate, mps):
    def function(x):
        total, grid = torch.zeros(3, device=x.device), torch.tensor([1.0, 2.0, 3.0]).to(x.device).exp()
        total[1:] += x[1:]
        return [x * grid, total, torch.ones(3, device=x.device)]

    x = torch.rand(3, device=mps)
    fused = fuse_network(function, [x])
    for may_record in (False, True, True, True):
        with mps_sim.count() as counts:
            results = fused([x], may_record)
        assert all(map(torch.equal, results, function(x)))
        assert not counts["transfer"]
        for result in results:
            result.fill_(7)


def test_a_view_of_the_input_stays_one(mps):
    fused = fuse_network(lambda x: [x[1:]], [torch.zeros(3, device=mps)])
    for may_record in (False, True, True):
        (view,) = fused([x := torch.zeros(3, device=mps)], may_record)
        x += 1
        assert view.tolist() == [1, 1]


def test_a_sum_into_a_given_tensor_is_written_there(mps):
    weight, x = torch.randn(2, 2, 1, 1, device=mps), torch.randn(1, 2, 3, 3, device=mps)

    def function(x):
        torch.add(functional.conv2d(x, weight), x, out=(out := torch.zeros_like(x)))
        return [out]

    assert relative_error(fuse_network(function, [x])([x])[0], function(x)[0]) < TOLERANCE


def test_a_batch_may_have_more_samples_than_a_grid_has_rows(mps):
    def function(x):
        return [functional.max_pool2d(x, 2), functional.group_norm(x, 1), functional.interpolate(x, scale_factor=2)]

    x = torch.randn(65_536, 1, 2, 2)
    assert max(map(relative_error, fuse_network(function, [x.to(mps)])([x.to(mps)]), function(x))) < TOLERANCE


def test_weights_that_are_computed_follow_their_tensors(mps):
    weight, x = torch.randn(2, 2, 3, 3, device=mps), torch.randn(1, 2, 5, 5, device=mps)

    def function(x):
        return [functional.conv2d(x, (weight - weight.mean()).flip(2))]

    fused = fuse_network(function, [x])
    for _ in range(3):
        weight.normal_()
        assert relative_error(fused([x], True)[0], function(x)[0]) < TOLERANCE


def test_noise_is_drawn_anew_and_as_the_network_draws_it(mps):
    def function(x):
        return [functional.dropout(x, 0.5) + torch.rand(x.shape, device=x.device)]

    x = torch.ones(50, device=mps)
    fused = fuse_network(function, [x])
    torch.manual_seed(1)
    results = [fused([x], True)[0] for _ in range(3)]
    torch.manual_seed(1)
    assert all(torch.equal(result, function(x)[0]) for result in results)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, own: x if x.sum() > 0 else -x, "reads a tensor's values"),
        (lambda x, own: x * own.tolist()[0], "reads a tensor's values"),
        (lambda x, own: x * own[0].item(), "reads a tensor's values"),
        (lambda x, own: x[x > 0], "reads a tensor's values"),
        (lambda x, own: x.relu_(), "changes its input"),
        (lambda x, own: x[0].add_(1), "changes its input"),
        (lambda x, own: x + own.add_(1), "one of its own tensors"),
        (lambda x, own: x + own.data[:1].add_(1), "one of its own tensors"),
        (lambda x, own: functional.batch_norm(x, own, own, training=True), "running statistics"),
        (lambda x, own: x @ x, "could not be traced"),
    ],
)
def test_what_a_graph_cannot_do_is_refused(mps, caplog, function, words):
    own = torch.ones(3, device=mps)
    before = copy.deepcopy(own)
    with pytest.raises(NotTraceable, match=words):
        fuse_network(lambda x: [function(x, own)], [torch.ones(2, 3, device=mps)])
    assert torch.equal(own, before)
    assert not caplog.records
