"""No kernel runs past its tensors. The simulator raises ``KernelError`` for each access that does."""

import pytest
import torch
from torch import nn

from helpers import relative_error
from mps_ops import graphs, points, volumes
from mps_ops.detection import CENTRE, detection_loss, example_batch
from mps_ops.images import Conv, Epilogue, conv2d, conv_block, separable_conv2d


@pytest.fixture
def draw(mps, fix):
    fix()
    fix(conv2d="kernel", separable_conv2d="kernel", conv_block="kernel", conv3d="winograd", upsampled_conv3d="mixed")
    return lambda *shape: torch.randn(shape, device=mps, requires_grad=True)


@pytest.fixture
def edges(mps):
    return points.pad_edges(torch.randint(10, (2, 400)).to(mps), 0, 10, 10, torch.float32)


def norm(draw, **tensors):
    return points.BatchNormState.with_defaults(draw(1, 8), True, 0.1, 1e-5, **tensors)


def loss(device, columns):
    outputs, labels, _, grid = (tensor.to(device) for tensor in example_batch(3))
    return detection_loss(outputs[..., :columns], None, labels, grid, CENTRE, False)


ONES = 1, 1, 1
MISFITS = {
    "a norm's weight": lambda draw, edges: points.edge_layer(draw(1024, 8), edges, norm(draw, weight=draw(4))),
    "a running mean": lambda draw, edges: points.edge_layer(draw(1024, 8), edges, norm(draw, running_mean=draw(4))),
    "more rows than edges": lambda draw, edges: points.edge_layer(draw(2048, 8), edges, relu=True),
    "the same before a maximum": lambda draw, edges: points.edge_max(draw(2048, 8), edges, 10, None, True, draw(4, 8)),
    "fewer sources": lambda draw, edges: points.edge_terms(edges, draw(5, 8)),
    "narrower targets": lambda draw, edges: points.edge_terms(edges, draw(10, 8), draw(10, 4)),
    "fewer offsets": lambda draw, edges: points.edge_terms(edges, offsets=draw(400, 3), weight=draw(8, 3)),
    "a first layer's bias": lambda draw, edges: points.edge_terms(edges, draw(10, 8), bias=draw(4)),
    "one row of edges": lambda draw, edges: points.pad_edges(edges.source[None], 0, 10, 10, torch.float32),
    "no sources": lambda draw, edges: points.pad_edges(edges.source.view(2, -1), 0, 0, 10, torch.float32),
    "a short index": lambda draw, edges: points.segment_extreme(draw(2048, 4), edges.target, 10, False),
    "a reduction's index": lambda draw, edges: graphs.reduce_rows(draw(2048, 4).detach(), edges.target, 10, "any"),
    "an argmax's index": lambda draw, edges: graphs.winning_rows(draw(2048, 4), edges.target, 10, smallest=False),
    "no pointers": lambda draw, edges: graphs.reduce_segments(draw(8, 4), edges.target.new_zeros(5, 0).long(), "sum"),
    "a 3-D bias": lambda draw, _: volumes.autotuned_conv3d(
        draw(1, 8, 4, 4, 4), draw(8, 8, 3, 3, 3), draw(4), ONES, ONES, 1
    ),
    "a decoder's bias": lambda draw, _: volumes.upsample_and_convolve(
        draw(1, 2, 2, 2, 2), None, draw(8, 2, 3, 3, 3), Epilogue.of_bias(draw(4))
    ),
    "a negative padding": lambda draw, _: conv2d(draw(1, 2, 8, 8), Conv(draw(4, 2, 3, 3), 1, -1)),
    "no classes": lambda draw, edges: loss(edges.source.device, 5),
}


@pytest.mark.parametrize("case", MISFITS)
def test_sizes_that_do_not_fit_are_refused(draw, edges, case):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        MISFITS[case](draw, edges)
    assert caught.typename != "KernelError"


def test_a_maximum_over_fewer_targets_than_the_edges_have(draw, edges):
    x, weight = draw(1024, 8), draw(4, 8)
    fewer, every = (points.edge_max(x, edges, size, None, True, weight) for size in (5, 10))
    assert torch.equal(fewer, every[:5])


def test_indices_out_of_range_stay_inside(draw, mps):
    values, index = draw(6, 4), torch.tensor([0, 0, 1, 1, 2, 2], dtype=torch.int32, device=mps)
    maxima = points.segment_max(values, index, 3)
    index.data.add_(1000)
    assert not torch.autograd.grad(maxima.sum(), values)[0].any()
    maxima = points.neighbor_max(values, torch.tensor([[1000, 0], [0, 1]], device=mps), 2)
    assert torch.equal(maxima[1], values[0])
    assert torch.autograd.grad(maxima.sum(), values)[0].sum() == 8


def test_a_plan_is_not_reused_after_a_change_of_stride_or_padding(draw):
    x, plans = draw(1, 4, 8, 8).detach(), {}
    depthwise, pointwise = draw(4, 1, 3, 3).detach(), draw(4, 4, 1, 1).detach()
    for stride, padding in ((1, 1), (2, 1), (1, 0)):
        expected = torch.conv2d(x, pointwise, None, stride, 1 - padding)
        assert relative_error(conv2d(x, Conv(pointwise, stride, 1 - padding, plans=plans)), expected) < 1e-6
        expected = torch.conv2d(torch.conv2d(x, depthwise, None, stride, padding, 1, 4), pointwise)
        actual = separable_conv2d(x, Conv(depthwise, stride, padding, 4, plans=plans), Conv(pointwise))
        assert relative_error(actual, expected) < 1e-6


def block(x, weight):
    conv = nn.Conv2d(8, 8, 1, bias=False)
    conv.weight = weight
    return conv_block(x, conv, nn.BatchNorm2d(8).to(x.device), "silu")


SAVING = {
    "a block": ((8, 8, 1, 1), lambda draw, edges, weight: block(draw(2, 8, 4, 4), weight)),
    "a maximum": ((8, 8), lambda draw, edges, weight: points.edge_max(draw(1024, 8), edges, 10, None, True, weight)),
    "a layer": ((1024, 8), lambda draw, edges, x: points.edge_layer(x, edges, relu=True)),
    "the first layer": ((10, 8), lambda draw, edges, terms: points.edge_terms(edges, terms)),
    "neighbours": ((10, 8), lambda draw, edges, x: points.neighbor_max(x, edges.source.new_full((2, 4), 9).long(), 10)),
    "Winograd": (
        (2, 8, 4, 4, 4),
        lambda draw, _, x: volumes.autotuned_conv3d(x, draw(8, 8, 3, 3, 3), None, ONES, ONES, 1),
    ),
}


@pytest.mark.parametrize("case", SAVING)
def test_a_tensor_that_is_cut_before_the_backward_pass_is_refused(draw, edges, case):
    shape, forward = SAVING[case]
    tensor = nn.Parameter(draw(*shape))
    result = forward(draw, edges, tensor)
    tensor.data = tensor.data[:1].clone()
    with pytest.raises(RuntimeError, match="changed its shape"):
        result.sum().backward()


def test_a_block_whose_weight_changes_its_dtype_before_the_backward_pass_is_refused(draw):
    result = block(draw(2, 8, 4, 4), weight := nn.Parameter(draw(8, 8, 1, 1)))
    weight.data = weight.data.half()
    with pytest.raises(RuntimeError, match="changed its dtype"):
        result.sum().backward()
