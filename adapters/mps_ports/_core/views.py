"""Give a program one value for a module's attribute, while libraries still get the original."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import FrameType, ModuleType

from .changes import change


def package_of(frame: FrameType) -> str:
    """Return the top-level package whose code a frame runs. For a script, that is ``__main__``.

    Text that is evaluated outside any module belongs to its caller. ``torch.compile`` reads attributes in that way.
    """
    while "__name__" not in frame.f_globals and frame.f_back:
        frame = frame.f_back
    return (frame.f_globals.get("__package__") or frame.f_globals.get("__name__") or "").partition(".")[0]


@change
def view(
    undo: ExitStack, module: ModuleType, values: Mapping[str, object], is_for: Callable[[FrameType], bool]
) -> None:
    """Make some attributes of a module depend on who reads them.

    The module's own namespace does not change, so its own code, and every other reader, gets the identical original
    objects. ``from module import name`` counts as a read.

    Args:
        undo: See ``change``.
        module: The module.
        values: What the chosen readers get, by name. A name that the module lacks is left out.
        is_for: Takes the frame that reads an attribute, and says whether it is one of the chosen readers.
    """
    namespace, stock_class = vars(module), type(module)

    def attribute(name: str) -> property:
        stock, ours = namespace[name], values[name]

        def read(_: ModuleType) -> object:
            # A value that the program has assigned itself is left alone.
            return ours if namespace[name] is stock and is_for(sys._getframe(1)) else namespace[name]

        def write(_: ModuleType, value: object) -> None:
            namespace[name] = stock if value is ours else value

        return property(read, write)

    properties = {name: attribute(name) for name in values if name in namespace}
    module.__class__ = type(stock_class.__name__, (stock_class,), properties)
    undo.callback(setattr, module, "__class__", stock_class)
