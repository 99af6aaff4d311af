"""Keep the models' matrix products clear of the M1 and M2 bug, at no cost to a model that is too small to meet it."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from scvi import settings
from scvi.model.base import BaseModelClass

from mps_ops.special import UNSAFE_LENGTH

from ..._core.changes import Change
from ..._core.products import SplitProducts
from ..._core.wrapping import Method, with_subclasses, wrapping_changes


def _has_long_axis(model: object, batch_size: int | None) -> bool:
    """Return whether a product can run over too many genes, peaks, or cells of one step."""
    module = getattr(model, "module", None)
    if not isinstance(module, torch.nn.Module):
        return False
    cells, genes = getattr(getattr(model, "adata", None), "shape", (0, 0))
    sizes = (size for tensor in itertools.chain(module.parameters(), module.buffers()) for size in tensor.shape)
    return max(genes, min(cells, batch_size or settings.batch_size), *sizes) >= UNSAFE_LENGTH


def with_short_sums(upstream: Method, model: object, /, *args: Any, **kwargs: Any) -> Any:
    if not _has_long_axis(model, kwargs.get("batch_size")):
        return upstream(model, *args, **kwargs)
    with SplitProducts():
        return upstream(model, *args, **kwargs)


def public_methods(kind: type) -> Iterator[str]:
    """Yield the names of the public methods that a class defines itself, without class and static methods."""
    return (name for name, value in vars(kind).items() if inspect.isfunction(value) and not name.startswith("_"))


def method_owners() -> list[type]:
    """Return the models of scvi-tools, and the classes that they get their training and inference from."""
    owners = {owner for model in with_subclasses(BaseModelClass) for owner in model.__mro__} - {BaseModelClass}
    return [owner for owner in owners if owner.__module__.startswith("scvi.")]


def table() -> list[Change]:
    if not torch.backends.mps.is_available():
        return []
    return [
        change
        for owner in method_owners()
        for change in wrapping_changes(owner, dict.fromkeys(public_methods(owner), with_short_sums))
    ]
