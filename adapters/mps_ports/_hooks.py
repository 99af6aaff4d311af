"""Find the hooks that a user has put on modules. A fast path that skips a module would not run them."""

from torch import nn
from torch.nn.modules import module as torch_modules

_FORWARD_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_ALL_TABLES = (*_FORWARD_TABLES, "_backward_hooks", "_backward_pre_hooks")


def has_hooks(*modules: nn.Module, backward: bool = True) -> bool:
    """Return whether any of these modules has a forward hook or, with ``backward``, a backward hook."""
    # A plain loop, because a training step asks this of every layer, and torch.compile must be able to trace it.
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks:
            return True
        if backward and (module._backward_hooks or module._backward_pre_hooks):
            return True
    return False


def has_global_hooks(backward: bool = True) -> bool:
    """Return whether such a hook has been registered for all modules at once."""
    return any(getattr(torch_modules, f"_global{table}") for table in (_ALL_TABLES if backward else _FORWARD_TABLES))
