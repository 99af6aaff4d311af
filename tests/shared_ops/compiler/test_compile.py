"""What a compiled function may do: keep state, draw noise, follow numbers, and what it must refuse."""

import math
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mps_ops
import mps_sim
from helpers import relative_error
from mps_ops import compiler
from mps_ops.compiler.decompositions import linear_backward
from mps_ops.runtime.cuda import compile_cubin
from mps_sim.metal.strict import faults


def training_step(device):
    """Return a step of SGD on a small network with norms, noise and one of our own ops, and its state."""
    torch.manual_seed(0)
    layers = nn.Linear(7, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Dropout(0.2), nn.LayerNorm(40), nn.Linear(40, 7)
    network, counts = nn.Sequential(*layers).to(device), torch.randint(9, (50, 7)).float().to(device)

    def step():
        mean = (network(counts.log1p()) + 0.1 * torch.randn_like(counts)).softmax(1) * counts.sum(1, keepdim=True)
        loss = -mps_ops.negative_binomial_log_prob(counts, mean, torch.full_like(counts[0], 3)).mean()
        gradients = torch.autograd.grad(loss, list(network.parameters()))
        with torch.no_grad():
            for parameter, gradient in zip(network.parameters(), gradients, strict=True):
                parameter.add_(gradient, alpha=-0.1)
        return loss.detach()

    return step, network.state_dict()


def test_replays_train_as_the_eager_step_does_with_the_same_seed(mps):
    (eager, expected), (step, state) = training_step(mps), training_step(mps)
    torch.manual_seed(1)
    losses = [eager().item() for _ in range(5)]
    torch.manual_seed(1)
    program = compiler.compile(step, mps)
    assert [program.replay().item() for _ in range(5)] == pytest.approx(losses, rel=1e-5)
    assert max(relative_error(state[name], expected[name]) for name in state) < 1e-5


@pytest.mark.skipif(not shutil.which("clang++") and "CI" not in os.environ, reason="needs clang++")
def test_generated_kernels_pass_the_strict_compile_and_compile_for_nvidia(mps):
    step, codes = training_step(mps)[0], torch.arange(5000, device=mps)
    x = torch.ones(3, device=mps)

    def function():
        special = [each(x) for each in (torch.lgamma, torch.digamma, torch.erf, torch.expm1, torch.tanh)]
        return step(), special, codes.sum(), (codes > 3).amax(), x.index_select(0, codes[:2]), x.argmax(0)

    source = compiler.compile(function, mps).source
    assert source.isascii()
    assert faults(source) == []
    assert torch.version.cuda is None or compile_cubin(source, (8, 0))


def test_a_replay_takes_few_launches_and_no_wait(simulate, mps):
    step, _ = training_step(mps)
    program = compiler.compile(step, mps)
    program.replay()
    with mps_sim.count() as counts:
        program.replay()
    assert counts["launch"].total() <= 32
    assert not counts["sync"] + counts["transfer"]


def test_layers_of_one_shape_share_their_kernel(mps):
    x, weights = torch.randn(5, 8).to(mps), torch.randn(6, 8, 8).to(mps)

    def function():
        y = x
        for weight in weights:
            y = (y @ weight).tanh()
        return y

    program = compiler.compile(function, mps)
    assert (len(program), program.source.count("kernel void fused_")) == (12, 1)
    assert relative_error(program.replay(), function()) < 1e-5


def test_updates_that_read_each_other_see_the_earlier_values(mps):
    a, b, square = torch.arange(600.0).to(mps), -torch.arange(600.0).to(mps), torch.arange(900.0).view(30, 30).to(mps)

    def step():
        first = a.clone()
        a.copy_(b + a[0])
        b.copy_(first * 2)
        square.copy_(square.T.clone())
        square[1] += 1

    state = a, b, square
    program = compiler.compile(step, mps)
    with program.dry_run(same_noise=False):
        step(), step()
        expected = [tensor.clone() for tensor in state]
    program.replay(), program.replay()
    assert all(map(torch.equal, state, expected))


def test_numbers_change_without_a_new_trace_until_python_would_branch(mps):
    x = torch.ones(3, device=mps)
    program = compiler.compile(lambda weight: x * (1 - weight) if weight < 1 else x, mps, [0.25])
    assert program.replay().tolist() == [0.75] * 3
    assert program.set_numbers([0.5])
    assert program.replay().tolist() == [0.5] * 3
    assert not program.set_numbers([1.0])
    assert program.set_numbers([0.0])
    assert program.replay().tolist() == [1] * 3


def test_attention_with_dropout_has_the_gradients_of_each_replays_own_mask(mps):
    torch.manual_seed(0)
    query, value = torch.randn(2, 2, 4, 8).to(mps), torch.randn(2, 2, 4, 8).to(mps).requires_grad_()

    def function():
        total = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5).sum()
        return total.detach(), (torch.autograd.grad(total, value)[0] * value.detach()).sum()

    # The total is linear in the values, so it equals their product with its gradient.
    program = compiler.compile(function, mps)
    replays = [[each.item() for each in program.replay()] for _ in range(2)]
    assert replays[0][0] != replays[1][0]
    assert [product for _, product in replays] == pytest.approx([total for total, _ in replays], abs=1e-4)


def test_item_stays_on_the_device(mps):
    x = torch.ones(3, device=mps)
    program = compiler.compile(lambda: x / x.sum().item(), mps, defers_items=True)
    x[0] = 2
    assert program.replay().tolist() == [0.5, 0.25, 0.25]


def swallowed(x):
    try:
        return x * float(x[0])
    except Exception:
        return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * math.log(x.sum().item()),
        lambda x: x * x.tolist()[0],
        lambda x: x * x.cpu().numpy()[0],
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x + torch.randn(3).to(x.device),
        swallowed,
    ],
)
def test_a_read_on_the_host_is_never_frozen(mps, function):
    x, before = torch.ones(3, device=mps), torch.get_rng_state()
    with pytest.raises(compiler.NotTraceable, match=r"on the (host|CPU)"):
        compiler.compile(lambda: function(x.add_(1)), mps)
    assert x.tolist() == [1, 1, 1]
    assert torch.equal(torch.get_rng_state(), before)


def test_state_that_is_replaced_or_on_the_cpu_is_refused(mps):
    state = {"average": torch.ones(3, device=mps), "count": torch.zeros(())}
    with pytest.raises(compiler.NotTraceable, match="replaces a tensor"):
        compiler.compile(lambda: state.update(average=0.9 * state["average"]), mps)
    with pytest.raises(compiler.NotTraceable, match="changes a tensor on the CPU"):
        compiler.compile(lambda: state["count"].add_(1), mps)


def test_integers_lookups_and_long_reductions(mps):
    torch.manual_seed(0)
    inputs = torch.randn(9000, 3), torch.randint(-3, 3, (9000,)), torch.randint(2**40, (9000,))

    def function(x, codes, large):
        masked = x.clone()
        masked[codes > 0] = 7
        return [
            *(large.sum(), large.amin(), large >> 3 & 255, (codes > 0).sum(), (codes > 1).any(), (codes > 1).all()),
            *(x.argmax(1), *x.min(0), x.T[codes[:9]], F.one_hot(codes % 3, 3), x.gather(1, codes[:, None] % 3), masked),
            *(x.round().sum(0), x.round().sum(), codes > 0.5, ~(codes > 0), codes.float().clamp(max=1)),
        ]

    on_device = [tensor.to(mps) for tensor in inputs]
    for got, want in zip(compiler.compile(lambda: function(*on_device), mps).replay(), function(*inputs), strict=True):
        assert got.dtype == want.dtype
        assert torch.equal(got.cpu(), want)


def test_a_position_outside_the_tensor_gives_nan(mps):
    x, rows = torch.ones(3, device=mps), torch.zeros(3, dtype=torch.int64, device=mps)
    program = compiler.compile(lambda: x.index_select(0, rows), mps)
    rows.copy_(torch.tensor([2, 3, -1]))
    assert program.replay().isnan().tolist() == [False, True, True]


def test_special_functions_equal_float64(mps):
    grid = torch.cat([torch.logspace(-20, 6, 300), -torch.logspace(-6, 1, 100) * 0.93])
    x = torch.cat([grid, torch.tensor([0, -1, -2, math.inf, math.nan])])
    functions = torch.log1p, torch.expm1, torch.erf, torch.tanh, torch.lgamma, torch.digamma, F.softplus
    on_device = x.to(mps)
    results = compiler.compile(lambda: [function(on_device) for function in functions], mps).replay()
    for function, got in zip(functions, results, strict=True):
        floor = 1e-6 if function in (torch.lgamma, torch.digamma) else 0
        torch.testing.assert_close(got.cpu(), function(x.double()).float(), rtol=2e-6, atol=floor, equal_nan=True)


def test_the_rule_for_the_backward_operator_that_only_a_mac_has():
    x, layer, grad = torch.randn(2, 3, 4, requires_grad=True), nn.Linear(4, 5), torch.randn(2, 3, 5)
    expected = torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)
    torch.testing.assert_close(linear_backward(x, grad, layer.weight, [True] * 3), expected)


def test_no_replayed_product_has_a_broadcast_operand_or_writes_a_view(mps):
    """The simulated device raises for either."""

    def step(x, weight, memory):
        products = x @ weight, torch.addmm(x[0], x, weight, alpha=2), torch.baddbmm(x[0], x[None], weight[None])
        gradients = torch.autograd.grad(sum(each.sum() for each in products), (x, weight))
        memory[1] = gradients[0] @ gradients[1]
        return memory

    def inputs(device):
        torch.manual_seed(0)
        leaves = [torch.randn(shape).to(device).requires_grad_() for shape in ((5, 4), (4, 4))]
        return *leaves, torch.zeros(2, 5, 4, device=device)

    tensors = inputs(mps)
    assert relative_error(compiler.compile(lambda: step(*tensors), mps).replay(), step(*inputs("cpu"))) < 1e-6
