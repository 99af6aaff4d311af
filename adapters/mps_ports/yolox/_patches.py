"""What ``patch("yolox")`` changes."""

from contextlib import ExitStack

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .._core.changes import LOCK, Change, change, replace, together
from .._core.wrapping import with_subclasses
from ._heads import may_be_head, ported_methods
from ._model import may_be_model, model_methods
from ._programs import program_changes


@change
def _port_classes(undo: ExitStack) -> None:
    """Port every class of heads or of whole models that exists now, and a later one when it is first built.

    A copy of YOLOX inside another project can have any name, so there is no module that we could import and search.
    Later classes are found through torch's hook that runs whenever a module is given a submodule.
    """
    ported: set[type] = set()
    methods = undo.enter_context(ExitStack())

    def port_class(cls: type) -> None:
        if new_methods := ported_methods if may_be_head(cls) else may_be_model(cls) and model_methods:
            with LOCK:
                # Another thread may have unpatched since torch called the hook.
                if cls not in ported and hook.id in (hook.hooks_dict_ref() or ()):
                    ported.add(cls)
                    methods.enter_context(together(replace(cls, *method) for method in new_methods(cls).items()))

    hook = register_module_module_registration_hook(lambda parent, *_: port_class(type(parent)))
    undo.enter_context(hook)
    for cls in with_subclasses(nn.Module):
        port_class(cls)


def table() -> list[Change]:
    """Return the changes of this port, none of them applied yet."""
    return [_port_classes(), *program_changes()]
