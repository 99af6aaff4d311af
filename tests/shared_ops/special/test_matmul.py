import pytest
import torch

import mps_ops
from helpers import relative_error
from mps_ops.special import matmul_into

LONG = 40_000
SHAPES = [((16, LONG), (LONG, 17)), ((2, LONG // 2, 16), (16, 17)), ((16, 17), (17, LONG)), ((5,), (5, 3))]


def evaluate(product, left, right):
    out = product(left.requires_grad_(), right.requires_grad_())
    return out, *torch.autograd.grad(out.square().sum(), (left, right))


@pytest.mark.parametrize("shapes", SHAPES)
def test_values_and_gradients(mps, shapes):
    operands = [torch.randn(shape) for shape in shapes]
    expected = evaluate(torch.matmul, *(operand.double() for operand in operands))
    actual = evaluate(mps_ops.matmul, *(operand.to(mps) for operand in operands))
    assert max(map(relative_error, actual, expected)) < 3e-6


@pytest.mark.parametrize("shapes", SHAPES[:3])
def test_it_avoids_the_bug_that_torch_meets(simulate, shapes):
    simulate("2.7")
    operands = [torch.randn(shape, device="mps") for shape in shapes]
    evaluate(mps_ops.matmul, *operands)
    with pytest.raises(RuntimeError, match="M1 and M2"):
        evaluate(torch.matmul, *operands)


def summed(product, left, right):
    """Return the derivatives of a sum, and of their sum. Each backward pass starts from a gradient of stride 0."""
    leaves = left.requires_grad_(), right.requires_grad_()
    first = torch.autograd.grad(product(*leaves).sum(), leaves, create_graph=True)
    return *first, *torch.autograd.grad(first[0].sum() + first[1].sum(), leaves)


USES = {
    "sums": summed,
    "torch.func": lambda product, *operands: torch.func.grad(lambda *each: product(*each).sum(), (0, 1))(*operands),
    "operands": lambda product, left, right: [product(left[:1].expand_as(left), right[:, :1].expand_as(right))],
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("shape", [(40, 5), (2, 20, 5), (LONG, 5)])
def test_no_operand_has_a_stride_of_0(simulate, use, shape):
    simulate("2.11", macos="15")
    operands = torch.randn(shape), torch.randn(5, 3)
    expected = USES[use](torch.matmul, *(operand.double() for operand in operands))
    actual = USES[use](mps_ops.matmul, *(operand.to("mps") for operand in operands))
    assert max(map(relative_error, actual, expected)) < 3e-6
    with pytest.raises(RuntimeError, match="stride 0"):
        USES[use](torch.matmul, *(operand.to("mps") for operand in operands))


def test_a_product_reaches_a_view(simulate):
    simulate("2.11", macos="14")
    left, right, memory = torch.randn(4, 3), torch.randn(3, 4), torch.zeros(3, 4, 4, device="mps")
    for out in (memory[0], memory[1], memory[2].T):
        matmul_into(out, left.to("mps"), right.to("mps"))
        torch.testing.assert_close(out.cpu(), left @ right)


def test_mismatched_shapes():
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2, 3\)"):
        mps_ops.matmul(torch.ones(2, 3), torch.ones(2, 3))
