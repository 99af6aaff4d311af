"""A small probe for each known bug of torch's ``mps`` backend. Each runs on the device and on the CPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .findings import OK, SKIPPED, WARNING, Finding

Case = Callable[[torch.device], Tensor]


class Bug(NamedTuple):
    """A known bug: its number in PyTorch's tracker, what it does, and a call that shows it or why there is none."""

    issue: int | None
    effect: str
    case: Case | str


def _random(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def _integers(device: torch.device, start: int, step: int, count: int) -> Tensor:
    return (start + step * torch.randperm(count, generator=torch.Generator().manual_seed(0))).to(device)


def _long_product(device: torch.device, *batch: int) -> Tensor:
    """Multiply operands that are followed in memory by large values, since zeros there would hide the bug."""
    length = 32_769
    count = torch.Size([*batch, 16, length]).numel()
    left, right = (torch.cat([torch.ones(count), torch.full((4096,), 1e3)]).to(device)[:count] for _ in range(2))
    return left.view(*batch, 16, length) @ right.view(*batch, length, 16)


def _written_at_an_offset(device: torch.device, write: Callable[[Tensor], object]) -> Tensor:
    memory = torch.zeros(2, 16, 16, device=device)
    write(memory[1])
    return memory


def _product_into_a_view(device: torch.device) -> Tensor:
    left, right = _random(device, 16, 8), _random(device, 8, 16)
    return _written_at_an_offset(device, lambda view: torch.mm(left, right, out=view))


def _scatter_into_a_view(device: torch.device) -> Tensor:
    index = _integers(device, 0, 1, 16).view(1, 16)
    return _written_at_an_offset(device, lambda view: view.scatter_add_(0, index, _random(device, 1, 16)))


def _index_add_into_a_view(device: torch.device) -> Tensor:
    index = _integers(device, 0, 1, 16)
    return _written_at_an_offset(device, lambda view: view.T.index_add_(0, index, _random(device, 16, 16)))


def _broadcast_product(device: torch.device) -> Tensor:
    return torch.ones(1, device=device).expand(64, 1) @ _random(device, 1, 16)


def _filled_bytes(device: torch.device) -> Tensor:
    memory = torch.zeros(16, dtype=torch.uint8, device=device)
    memory[1:].fill_(1)
    return memory


def _and_with_an_element(device: torch.device) -> Tensor:
    return ((_random(device, 8) > 0) & torch.tensor([True, False]).to(device)[1]).int()


def _mask(device: torch.device) -> Tensor:
    values = _random(device, 2_000_000)
    return torch.cat([values[values > limit] for limit in (1, 1.5, 2, 2.5)])


def _convolution_gradient(device: torch.device) -> Tensor:
    weight = torch.ones(2, 1, 1, 1, device=device, requires_grad=True)
    return torch.autograd.grad(functional.conv2d(_random(device, 65_540, 1, 1, 2).abs(), weight).sum(), weight)[0]


def _source_of_copy(device: torch.device) -> Tensor:
    source = _random(device, 64)
    torch.empty(66, dtype=torch.float16)[2:].copy_(source)
    return source


def _untouched_by_sampling(device: torch.device) -> Tensor:
    return (torch.zeros(8, 6, device=device).T.uniform_(1, 2) == 0).float()


def _where(device: torch.device) -> Tensor:
    values = _random(device, 8, 12)
    return torch.where((values > 0).T[::2], values.T[1::2], _random(device, 6, 8))


def _batch_norm_gradients(device: torch.device) -> Tensor:
    leaves = x, weight = _random(device, 4, 5, 6, 3).requires_grad_(), _random(device, 3).requires_grad_()
    out = functional.batch_norm(x.permute(0, 3, 1, 2), None, None, weight, training=True)
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(out, leaves, _random(device, 4, 3, 5, 6))])


def _linear(device: torch.device, *shape: int) -> Tensor:
    return functional.linear(_random(device, *shape), _random(device, 16, shape[-1]), _random(device, 16))


BUGS = {
    "strided lgamma": Bug(132605, "lgamma ignores strides", lambda d: (_random(d, 5, 7).abs() + 3).T.lgamma()),
    "long matmul": Bug(193487, "a product over 32,767 or more terms reads past its operands", _long_product),
    "long batched matmul": Bug(195163, "a long bmm reads past its operands", lambda d: _long_product(d, 2)),
    "matmul into a view": Bug(193385, "a product does not write an out with an offset", _product_into_a_view),
    "broadcast matmul": Bug(180236, "a product with an operand of stride 0 leaves out rows", _broadcast_product),
    "broadcast matmul on macOS 27": Bug(180201, "torch's own fix is off there", '"broadcast matmul" shows it'),
    "scatter into a view": Bug(163327, "a scatter does not write a tensor with an offset", _scatter_into_a_view),
    "index_add into a view": Bug(176159, "index_add_ does not write a transposed tensor", _index_add_into_a_view),
    "large mask": Bug(178079, "indexing by a large mask is now and then wrong", _mask),
    "strided conv weight": Bug(
        192212,
        "a convolution with a strided weight is wrong",
        lambda d: functional.conv2d(_random(d, 2, 4, 9, 9), _random(d, 5, 4, 3, 3, 3)[:, :, 1]),
    ),
    "conv of a slice": Bug(
        169342,
        "a convolution of a slice of the channels is wrong",
        lambda d: functional.conv2d(_random(d, 2, 8, 9, 9).chunk(2, 1)[1], _random(d, 5, 4, 3, 3)),
    ),
    "conv of a huge batch": Bug(96225, "the weight gradient is wrong from 65,536 images on", _convolution_gradient),
    "copy to float64": Bug(
        197715,
        "a copy into a float64 CPU tensor writes nothing",
        lambda d: torch.zeros(8, dtype=torch.float64).copy_(_random(d, 8)),
    ),
    "copy with a cast": Bug(189563, "a copy to the CPU that changes the dtype overwrites its source", _source_of_copy),
    "strided sampling": Bug(165267, "in-place sampling leaves a strided tensor as it was", _untouched_by_sampling),
    "strided where": Bug(150967, "where is wrong on transposed or sliced input", _where),
    "strided softplus": Bug(
        131736, "softplus is wrong on transposed input", lambda d: functional.softplus(_random(d, 5, 7).T)
    ),
    "softplus tail": Bug(
        None, "softplus is zero below -16.6", lambda d: functional.softplus(_random(d, 8) - 25).cpu().log()
    ),
    "log1p near zero": Bug(None, "log1p loses small arguments", lambda d: (_random(d, 8) * 1e-9).log1p() * 1e9),
    "permuted BatchNorm": Bug(175189, "BatchNorm's gradients are wrong on permuted input", _batch_norm_gradients),
    "linear of a huge batch": Bug(
        189495, "3-D input is corrupted past 65,536 batches", lambda d: _linear(d, 65_600, 2, 4)
    ),
    "strided linear": Bug(
        161640, "linear ignores strides", lambda d: functional.linear(_random(d, 2, 8), _random(d, 12, 8)[::2])
    ),
    "linear of 3-D input": Bug(192934, "it is wrong with a bias, as in some VMs", lambda d: _linear(d, 2, 64, 128)),
    "int64 amax": Bug(187976, "amax of int64 gives 0 for some lengths", lambda d: _integers(d, -1, -1, 100).amax()),
    "strided sort": Bug(175187, "sort ignores strides", lambda d: _random(d, 9, 14).T[::2].sort().values),
    "int64 sort": Bug(155560, "sort is wrong past 256 int64 values", lambda d: _integers(d, 0, 1, 1000).sort().values),
    "int64 unique": Bug(
        195595,
        "unique gives a wrong inverse for values above 2^24",
        lambda d: _integers(d, 2**30, 1, 64).unique(return_inverse=True)[1],
    ),
    "integer division": Bug(94757, "it is inexact above 2^24", lambda d: _integers(d, 2**30, 1, 64) % 7),
    "padding of large planes": Bug(
        194922,
        "padding corrupts a volume whose planes have 65,536 elements",
        lambda d: functional.pad(_random(d, 1, 1, 4, 256, 256), (0, 0, 0, 0, 2, 0)),
    ),
    "fill at an offset": Bug(183631, "fill_ misplaces bytes", _filled_bytes),
    "bool at an offset": Bug(182822, "bitwise operators read another element", _and_with_an_element),
    "CPU scalar at an offset": Bug(
        193057, "arithmetic reads another element", lambda d: _random(d, 8) * torch.tensor([1.0, 2.0])[1]
    ),
    "non_blocking upload": Bug(139550, "the upload can outlive its source", "it would read freed memory"),
    "scatter_reduce of NaN": Bug(196203, "amax, amin and prod never return", "it would hang the GPU"),
    "huge reductions": Bug(194082, "sums are wrong past 2^32 elements", "it would take gigabytes"),
    "two threads": Bug(197805, "two threads that use mps can crash the process", "it would race inside Metal"),
}


def probe(bug: Bug, device: torch.device) -> Finding:
    """Compare the bug's call on the device and on the CPU.

    A bug that shows is a warning rather than a problem: the ports avoid it, but the user's own code can meet it.
    """
    about = bug.effect + (f" ({bug.issue})" if bug.issue else "")
    if isinstance(bug.case, str):
        return Finding(SKIPPED, f"not probed, as {bug.case}: {about}", {"issue": bug.issue})
    expected, actual = bug.case(torch.device("cpu")), bug.case(device).cpu()
    # These bugs cause large errors, so the bound stays far above rounding. Integers must be equal.
    bound = 2e-3 if expected.is_floating_point() else 0
    if actual.shape == expected.shape and actual.allclose(expected, bound, bound):
        return Finding(OK, "not seen", {"issue": bug.issue})
    return Finding(WARNING, f"present: {about}", {"issue": bug.issue})
