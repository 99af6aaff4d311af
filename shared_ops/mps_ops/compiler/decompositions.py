"""Operators that are traced as the simpler ones that they consist of. Most of the rules are torch's own.

A rule takes the operator's arguments, and returns ``NotImplemented`` for a call that should stay as it is.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from ..special import is_broadcast, without_broadcast

aten = torch.ops.aten
Rule = Callable[..., Any]

# Summing into a table by comparing each index with each row pays up to this many elements.
_MAX_COMPARISONS = 2**24

# Besides the pointwise operators, these take torch's rules.
_FROM_TORCH = """
    _softmax _safe_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data logsumexp
    native_batch_norm native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
    native_layer_norm native_layer_norm_backward native_dropout_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
    nll_loss_forward nll_loss_backward mse_loss mse_loss_backward
    leaky_relu_backward elu elu_backward gelu gelu_backward silu silu_backward hardtanh hardtanh_backward
""".split()  # noqa: SIM905


# Random numbers are drawn into memory that exists already, and before the values that they act on are known.


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not 0 < p < 1:
        return NotImplemented
    # This draws what the call itself would, so that one seed gives the results of the eager code.
    kept = aten.native_dropout(torch.ones_like(x), p, train)[1]
    return x * kept * (1 / (1 - p)), kept


def _normal(mean: Tensor, std: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """torch's version checks ``std`` on the host."""
    return mean.new_empty(torch.broadcast_shapes(mean.shape, std.shape)).normal_(generator=generator) * std + mean


NOISE: dict[Any, Rule] = {
    aten.native_dropout.default: _dropout,
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.float_float: lambda mean, std, size, generator=None, **options: torch.empty(size, **options).normal_(
        mean, std, generator=generator
    ),
    aten.randn.default: lambda size, **options: torch.empty(size, **options).normal_(),
    aten.rand.default: lambda size, **options: torch.empty(size, **options).uniform_(),
    aten.randn_like.default: lambda x, **options: torch.empty_like(x, **options).normal_(),
    aten.rand_like.default: lambda x, **options: torch.empty_like(x, **options).uniform_(),
}


# Reductions become sums, maxima and minima.


def _length(x: Tensor, dims: Sequence[int] | None) -> int:
    return math.prod(x.shape[dim] for dim in dims) if dims and x.dim() else x.numel()


def _mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.sum(dim, keepdim, dtype=dtype) / _length(x, dim)


def _var_mean(
    x: Tensor, dim: list[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, keepdim=True)
    variance = (x - mean).square().sum(dim, keepdim) / max(
        0, _length(x, dim) - (1 if correction is None else correction)
    )
    return variance, mean.view_as(variance)


def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return x.square().sum(dim, keepdim).sqrt() if ord == 2 and dtype is None else NotImplemented


def _positions(x: Tensor, dim: int) -> Tensor:
    """Return each element's position along an axis, in a shape that broadcasts to that of ``x``."""
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def _extreme(fold: Rule, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return the largest or smallest value along an axis, and its first position. A NaN counts as either."""
    if dim is None or not x.dim() or x.dtype != torch.float32:
        return NotImplemented
    value = fold(x, dim, keepdim=True)
    position = torch.where((x == value) | x.isnan(), _positions(x, dim).int(), x.shape[dim]).amin(dim, keepdim).long()
    return value.view_as(position), position


def _position_of(fold: Rule, *args: Any, **kwargs: Any) -> Any:
    both = _extreme(fold, *args, **kwargs)
    return both if both is NotImplemented else both[1]


# Lookups become ``gather``, and rearrangements become ``cat`` or a copy.


def _index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    if not x.dim():
        return NotImplemented
    dim %= x.dim()
    shape = (*x.shape[:dim], index.numel(), *x.shape[dim + 1 :])
    return x.gather(dim, index.long().view(-1, *[1] * (x.dim() - 1 - dim)).expand(shape))


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in (torch.int32, torch.int64) or given[0][1].device != x.device:
        return NotImplemented
    dim, index = given[0]
    rows = torch.where(index < 0, index + x.shape[dim], index).reshape(-1)
    return x.index_select(dim, rows).view(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, add: bool = False) -> Any:
    """Cover one index for each line, as in ``one_hot``."""
    if not x.dim() or index.shape != x.narrow(dim, 0, min(1, x.shape[dim])).shape:
        return NotImplemented
    if not isinstance(source, Tensor):
        return x.masked_fill(index == _positions(x, dim), source)
    if source.shape != index.shape:
        return NotImplemented
    return torch.where(index == _positions(x, dim), x + source if add else source, x)


def _in_place(rule: Rule, x: Tensor, *args: Any) -> Any:
    result = rule(x, *args)
    return result if result is NotImplemented else x.copy_(result)


def _put_where(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any) -> Any:
    """Cover ``x[mask] = number``, for which torch would find the mask's positions on the host."""
    mask = indices[0]
    if len(indices) > 1 or mask is None or mask.dtype != torch.bool or values.dim() or accumulate:
        return NotImplemented
    return x.masked_fill_(mask.view(*mask.shape, *[1] * (x.dim() - mask.dim())), values)


def _add_at(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Any:
    """Cover ``index_add`` into a small table, as in the gradient of a lookup. Each row sums what is meant for it."""
    if not x.dim() or index.dim() != 1 or x.numel() * len(index) > _MAX_COMPARISONS:
        return NotImplemented
    dim %= x.dim()
    spread = source.unsqueeze(dim)
    is_meant = index.view(-1, *[1] * (x.dim() - 1 - dim)) == _positions(x, dim).unsqueeze(1)
    return x.add(torch.where(is_meant, spread, 0).sum(dim + 1), alpha=alpha)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    *whole, index = indices
    if not accumulate or any(each is not None for each in whole) or index is None or index.dtype != torch.int64:
        return NotImplemented
    dim, rows = len(whole), index.to(x.device).flatten()
    source = values.expand(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    source = source.reshape(*x.shape[:dim], len(rows), *x.shape[dim + 1 :])
    return _add_at(x, dim, torch.where(rows < 0, rows + x.shape[dim], rows), source)


def _embedding_backward(grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool) -> Any:
    if padding >= 0 or by_frequency:
        return NotImplemented
    return _add_at(grad.new_zeros(rows, grad.shape[-1]), 0, index.flatten(), grad.reshape(-1, grad.shape[-1]))


def _slice_backward(grad: Tensor, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Any:
    if step != 1:
        return NotImplemented
    first = slice(start, end).indices(shape[dim])[0]
    before, after = list(shape), list(shape)
    before[dim], after[dim] = first, shape[dim] - first - grad.shape[dim]
    return torch.cat([grad.new_zeros(before), grad, grad.new_zeros(after)], dim)


def _select_backward(grad: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    spread = grad.unsqueeze(dim).expand(shape)
    return torch.where(_positions(spread, dim) == index % shape[dim], spread, 0).contiguous()


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    sizes = (*[1] * (len(repeats) - x.dim()), *x.shape)
    pairs = list(zip(repeats, sizes, strict=True))
    spread = x.view([n for size in sizes for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.clone(memory_format=torch.contiguous_format).view([math.prod(pair) for pair in pairs])


# Of a product, only the product itself stays torch's.


def _product(operator: Rule, *args: Tensor, **factors: float) -> Any:
    """Copy an operand that is broadcast, which some releases of macOS multiply wrongly."""
    *added, left, right = args
    if not (is_broadcast(left) or is_broadcast(right)):
        return NotImplemented
    return operator(*added, without_broadcast(left), without_broadcast(right), **factors)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    return (
        left @ right + bias if beta == alpha == 1 else _product(torch.addmm, bias, left, right, beta=beta, alpha=alpha)
    )


def linear_backward(x: Tensor, grad: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Any:
    """Only ``mps`` has this operator. It gives the gradients of the input, the weight and the bias."""
    if weight.dim() != 2:
        return NotImplemented
    rows = grad.reshape(-1, len(weight))
    return (
        (rows @ weight).view(x.shape) if wanted[0] else None,
        rows.T @ x.reshape(-1, weight.shape[1]) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
    )


def _for_each(name: str, *args: Any, **kwargs: Any) -> Any:
    """Run one of the ``_foreach_`` operators tensor by tensor."""
    method = getattr(Tensor, name)
    columns = [each if isinstance(each, list | tuple) else [each] * len(args[0]) for each in args]
    if name.startswith("addc") and len(columns) == 4:
        results = [method(*row[:3], value=row[3]) for row in zip(*columns, strict=True)]
    else:
        results = [method(*row, **kwargs) for row in zip(*columns, strict=True)]
    return None if name.endswith("_") else results


_OURS: dict[Any, Rule] = {
    **NOISE,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.var_mean.correction: _var_mean,
    aten.var.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    aten.std.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt(),
    aten.linalg_vector_norm.default: _norm,
    aten.norm.ScalarOpt_dim: _norm,
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.max.dim: functools.partial(_extreme, torch.amax),
    aten.min.dim: functools.partial(_extreme, torch.amin),
    aten.argmax.default: functools.partial(_position_of, torch.amax),
    aten.argmin.default: functools.partial(_position_of, torch.amin),
    aten.all.default: lambda x: (x == 0).sum() == 0,
    aten.any.default: lambda x: (x != 0).sum() > 0,
    aten.log_sigmoid_forward.default: lambda x: (-torch.nn.functional.softplus(-x), x.new_empty(0)),
    aten.log_sigmoid_backward.default: lambda grad, x, _: grad * (-x).sigmoid(),
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.embedding.default: lambda weight, index, *_: _index(weight, [index]),
    aten.scatter.value: _scatter,
    aten.scatter.src: _scatter,
    aten.scatter_add.default: functools.partial(_scatter, add=True),
    aten.scatter_.value: functools.partial(_in_place, _scatter),
    aten.scatter_.src: functools.partial(_in_place, _scatter),
    aten.index_put_.default: _put_where,
    aten.index_put.default: _index_put,
    aten.index_add.default: _add_at,
    aten.embedding_dense_backward.default: _embedding_backward,
    aten.slice_backward.default: _slice_backward,
    aten.select_backward.default: _select_backward,
    aten.stack.default: lambda tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    aten.repeat.default: _repeat,
    aten.mm.default: functools.partial(_product, torch.mm),
    aten.bmm.default: functools.partial(_product, torch.bmm),
    aten.addmm.default: _addmm,
    aten.baddbmm.default: functools.partial(_product, torch.baddbmm),
    aten.linear_backward.default: linear_backward,
}


@functools.cache
def rule_for(operator: Any) -> Rule | None:
    """Return the rule for an operator that has no Metal text, or None if it stays as it is."""
    name, keys = operator.overloadpacket.__name__, torch._C.DispatchKey
    if operator in _OURS:
        return _OURS[operator]
    if operator.namespace in ("prims", "mps_ops"):
        # The first kind calls torch's ordinary operators. The second launches our kernels, which a trace records.
        return functools.partial(operator._op_dk, keys.CompositeExplicitAutograd)
    if name.startswith("_foreach_") and hasattr(Tensor, name.removeprefix("_foreach_")):
        return functools.partial(_for_each, name.removeprefix("_foreach_"))
    is_pointwise = torch.Tag.pointwise in operator.tags and torch.Tag.nondeterministic_seeded not in operator.tags
    return decomposition_table.get(operator) if name in _FROM_TORCH or is_pointwise else None
