"""Find the hooks that a user has put on modules. A fast path that skips a module would not run them."""

import operator

from torch import nn
from torch.nn.modules import module as torch_modules

_FORWARD_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_ALL_TABLES = (*_FORWARD_TABLES, "_backward_hooks", "_backward_pre_hooks")
_READ_FORWARD, _READ_ALL = operator.attrgetter(*_FORWARD_TABLES), operator.attrgetter(*_ALL_TABLES)


def has_hooks(*modules: nn.Module, backward: bool = True) -> bool:
    """Return whether any of these modules has a forward hook or, with ``backward``, a backward hook."""
    return any(map(any, map(_READ_ALL if backward else _READ_FORWARD, modules)))


def has_global_hooks(backward: bool = True) -> bool:
    """Return whether such a hook has been registered for all modules at once."""
    return any(getattr(torch_modules, f"_global{table}") for table in (_ALL_TABLES if backward else _FORWARD_TABLES))
