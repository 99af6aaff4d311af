"""Seeded random graphs, with broadcasts, strides, NaN and empty axes, against eager torch in float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from mps_ops import compiler
from mps_ops.compiler import lowering

UNARY = [
    *(torch.neg, torch.abs, torch.tanh, torch.sigmoid, torch.relu, torch.sin, torch.erf, torch.square),
    *(F.silu, F.gelu, F.elu, F.leaky_relu, F.logsigmoid),
    lambda x: F.softplus(x.contiguous()),
    lambda x: x.abs().log1p(),
    lambda x: x.tanh().expm1(),
    lambda x: (x * x + 0.5).rsqrt(),
    lambda x: (x.tanh() + 1.5).contiguous().lgamma(),
    lambda x: x.clamp(-0.7, 1.3),
    lambda x: x.clone().mul_(0.5).add_(1),
    lambda x: x.masked_fill(x.isnan(), 2),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.maximum, torch.logaddexp),
    lambda x, y: x / (y * y + 1),
    lambda x, y: torch.where(x > 0.123, x, y),
    lambda x, y: torch.lerp(x, y, 0.3),
]


def overwrite_a_slice(x, axis):
    copy = x.clone()
    total = copy.sum()
    copy.narrow(axis, 0, x.shape[axis] // 2).mul_(-2)
    return copy + total.tanh()


ALONG_AN_AXIS = [
    lambda x, axis: x.sum(axis, keepdim=True),
    lambda x, axis: x.mean(axis),
    lambda x, axis: x.amax(axis, keepdim=True) if x.shape[axis] else x,
    lambda x, axis: x.softmax(axis),
    lambda x, axis: x.log_softmax(axis),
    lambda x, axis: x.cumsum(axis),
    lambda x, axis: x.transpose(axis, -1),
    lambda x, axis: x.flatten(axis),
    lambda x, axis: x.narrow(axis, x.shape[axis] // 2, x.shape[axis] - x.shape[axis] // 2),
    lambda x, axis: x.movedim(axis, 0)[::2],
    lambda x, axis: x.select(axis, -1) if x.shape[axis] else x,
    lambda x, axis: torch.cat([x, x.cos()], axis),
    lambda x, axis: torch.stack([x, -x], axis),
    lambda x, axis: x.repeat(2, *[1] * (x.dim() - 1)),
    lambda x, axis: x.index_select(axis, torch.arange(x.shape[axis], device=x.device) // 2),
    lambda x, axis: x[(*[slice(None)] * axis, -1 - torch.arange(x.shape[axis], device=x.device) // 2)],
    lambda x, axis: F.embedding(torch.arange(len(x), device=x.device) // 2, x) if x.dim() == 2 else x,
    lambda x, axis: x @ x.mT if x.dim() > 1 else x,
    overwrite_a_slice,
]


def random_inputs(rng):
    shape = [rng.choice([1, 2, 3, 5, 8, 33, 0 if rng.random() < 0.3 else 4]) for _ in range(rng.randint(1, 3))]
    shapes = [shape, [rng.choice([1, size]) for size in shape], shape[1:]]
    inputs = [torch.randn(each, generator=torch.Generator().manual_seed(rng.randrange(999))) for each in shapes]
    if rng.random() < 0.2 and inputs[0].numel():
        inputs[0].view(-1)[0] = math.nan
    return inputs


def random_function(seed, inputs):
    """Return some values of a random graph, and the gradients of their sum."""
    rng, values = random.Random(seed), [x.detach().requires_grad_() for x in inputs]
    leaves = list(values)
    for _ in range(8):
        x, y, kind = rng.choice(values[-4:]), rng.choice(values), rng.random()
        can_broadcast = all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
        if kind < 0.4 and x.dim():
            values.append(rng.choice(ALONG_AN_AXIS)(x, rng.randrange(x.dim())))
        elif kind < 0.7 and can_broadcast and x is not y:
            values.append(rng.choice(BINARY)(x, y))
        else:
            values.append(rng.choice(UNARY)(x))
    outputs = values[-3:]
    gradients = torch.autograd.grad(sum(out.sin().sum() for out in outputs), leaves, allow_unused=True)
    return [out.detach() for out in outputs], [each for each in gradients if each is not None]


def largest_error(mps, seeds):
    """Compile the graphs as one function, replay it on new inputs, and compare each result with float64."""
    cases = {seed: random_inputs(random.Random(seed)) for seed in seeds}
    on_device = {seed: [torch.zeros(x.shape, device=mps) for x in inputs] for seed, inputs in cases.items()}
    program = compiler.compile(lambda: {seed: random_function(seed, on_device[seed]) for seed in seeds}, mps)
    for seed, inputs in cases.items():
        for target, x in zip(on_device[seed], inputs, strict=True):
            target.copy_(x)
    errors = {}
    for seed, (outputs, gradients) in program.replay().items():
        expected_outputs, expected_gradients = random_function(seed, [x.double() for x in cases[seed]])
        pairs = list(zip(outputs, expected_outputs, strict=True))
        # torch's own devices disagree on where a NaN reaches the gradients.
        if not cases[seed][0].isnan().any():
            pairs += zip(gradients, expected_gradients, strict=True)
        for number, (got, want) in enumerate(pairs):
            assert got.shape == want.shape, seed
            assert torch.equal(got.cpu().isnan(), want.isnan()), seed
            if want.numel():
                error = (got.cpu().double() - want).nan_to_num().abs().max()
                errors[seed, number] = float(error / want.nan_to_num().abs().max().clamp(min=1))
    return max(errors.items(), key=lambda item: item[1])


# The largest float32 error of these graphs is 1e-5.
TOLERANCE = 5e-5


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_graphs_equal_float64(mps, first):
    case, error = largest_error(mps, range(first, first + 20))
    assert error < TOLERANCE, case


def test_a_slightly_wrong_operator_fails(mps, monkeypatch):
    monkeypatch.setitem(lowering._ANY_TYPE, "mul", "1.001f * {self} * {other}")
    assert largest_error(mps, range(2))[1] > TOLERANCE
