"""Give cures to torch's dispatcher, and take them away again."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from mps_ops.runtime import never_traced, substituted_operators

from ..changes import Change, change
from ..fallback import CURES_USED

Kernel = Callable[..., Any]

_CPU_KEY = DispatchKeySet(DispatchKey.CPU)
# Kernels that were taken away lately. Another thread may still be inside one, so they must not be freed yet.
_retired: collections.deque[object] = collections.deque(maxlen=1024)
# Before torch 2.9, the kernel in force for each operator that is met at the key BackendSelect.
_at_backend_select: dict[OpOverload, Kernel] = {}


class Cure(NamedTuple):
    """One row of the table.

    The dispatcher leaves out arguments that equal their defaults, so ``serve`` and ``applies`` repeat the defaults.

    Attributes:
        operators: Names such as ``sort.stable``, separated by spaces. Their forms that work in place or write into
            ``out`` are covered too.
        fault: What is wrong with torch's operator, in words that follow "which".
        serve: Takes the operator and its arguments, and returns its result. It may call the operator again with
            arguments that need no cure.
        applies: Takes the arguments, and says whether this call needs the cure. It runs on every call, so it must be
            quick. Without it, the cure serves every call, if torch has no kernel for the operator.
        first: The minor number of the first release of torch that needs the cure.
        last: The minor number of the last.
        writes: Whether only the forms that write into a tensor need the cure. ``applies`` then takes just that tensor.
    """

    operators: str
    fault: str
    serve: Kernel
    applies: Kernel | None = None
    first: int = 0
    last: int = 99
    writes: bool = False


def _has_kernel(op: OpOverload, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]


@functools.cache
def _forms(namespace: str, name: str) -> list[OpOverload]:
    """Return an operator, and then its forms that work in place or take ``out``. Return none if torch lacks it."""
    space, (base, _, variant) = getattr(torch.ops, namespace), name.partition(".")
    if (op := getattr(getattr(space, base, None), variant or "default", None)) is None:
        return []
    packets = [getattr(space, each) for each in (base, f"{base}_") if hasattr(space, each)]
    others = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [op, *(form for form in others if form._schema.is_mutable and form != op and _inputs(form) == _inputs(op))]


def _cured(cure: Cure, op: OpOverload, form: OpOverload) -> Kernel:
    """Return a function that computes ``form``, which is ``op`` or one of its other forms, by the cure."""
    name = op.name().partition("::")[2].partition(".")[0]
    out_names = [argument.name for argument in form._schema.arguments if argument.is_out]

    def serve(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        CURES_USED[name, cure.fault] = None
        outs = [kwargs.pop(out_name) for out_name in out_names]
        # Autocast, modes and subclasses have had their turn, and must not change the operators within the cure.
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            result = cure.serve(op, *args, **kwargs)
        if form == op:
            return result
        if not outs:
            return args[0].copy_(result)
        if isinstance(result, Tensor):
            return outs[0].resize_(result.shape).copy_(result)
        return tuple(out.resize_(value.shape).copy_(value) for out, value in zip(outs, result, strict=True))

    return never_traced(serve)


def _of_target(applies: Kernel) -> Kernel:
    """Put a question about a tensor to the one that a call writes: its ``out``, or else its first argument."""
    return lambda first, /, *_, out=None, **__: applies(first if out is None else out)


def _with_tensors(op: OpOverload, args: Sequence[Any]) -> list[Any] | None:
    """A tensor that torch has made of a number reaches Python as that number. Undo this, or return None if none has."""
    dtype, arguments = args[0].dtype if op._schema.is_mutable else None, op._schema.arguments
    numbers = [
        isinstance(arg, int | float | complex) and str(arguments[i].type) == "Tensor" for i, arg in enumerate(args)
    ]
    if not any(numbers):
        return None
    pairs = zip(args, numbers, strict=True)
    return [torch.tensor(arg, dtype=dtype, device="cpu") if is_number else arg for arg, is_number in pairs]


def _choosing(op: OpOverload, cases: Sequence[tuple[Kernel, Kernel]], stock: Kernel) -> Kernel:
    """Return a kernel that serves a call by the first cure that applies, or else by torch's own kernel."""

    def kernel(keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        for applies, serve in cases:
            if applies(*args, **kwargs):
                return serve(args, kwargs)
        try:
            return stock(keys, *args, **kwargs)
        except RuntimeError:
            if (tensors := _with_tensors(op, args)) is None:
                raise
        return stock(keys, *tensors, **kwargs)

    return kernel


def _past_backend_select(op: OpOverload) -> Kernel:
    return lambda keys, /, *args, **kwargs: op.redispatch(keys.remove(DispatchKey.BackendSelect), *args, **kwargs)


@functools.cache
def _meet_at_backend_select(op: OpOverload) -> torch.library.Library:
    """Before torch 2.9, a kernel that was replaced cannot be called. So meet the call one key before the device's.

    The calls of every device pass this key, in any thread, so the kernel is never removed. The cache keeps it.
    """
    stock, library = _choosing(op, (), _past_backend_select(op)), torch.library.Library(op.namespace, "IMPL")

    def kernel(keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        return (_at_backend_select.get(op, stock) if keys.has(DispatchKey.MPS) else stock)(keys, *args, **kwargs)

    library.impl(op, kernel, "BackendSelect", with_keyset=True)
    return library


class _Kernels:
    """The kernels of one set of cures, for as long as they are registered."""

    def __init__(self, namespace: str, undo: ExitStack) -> None:
        self._library, self._undo = torch.library.Library(namespace, "IMPL"), undo
        undo.callback(self._library._destroy)

    def _register(self, op: OpOverload, kernel: Kernel, key: str) -> None:
        self._library.impl(op, kernel, key, with_keyset=True)
        if hasattr(torch.library, "get_kernel"):
            self._undo.callback(_retired.append, torch.library.get_kernel(op, key))

    def substitute(self, op: OpOverload, serve: Kernel) -> None:
        """Serve every call of an operator."""
        name = op.name().partition("::")[2]
        substituted_operators.add(name)
        self._undo.callback(substituted_operators.discard, name)
        # An operator that is made of others has no derivative, so autograd must see the cure's operators instead.
        for key in ["MPS", "AutogradMPS"] if _has_kernel(op, "CompositeImplicitAutograd") else ["MPS"]:
            self._register(op, lambda _, /, *args, **kwargs: serve(args, kwargs), key)

    def intercept(self, op: OpOverload, cases: Sequence[tuple[Kernel, Kernel]]) -> None:
        """Serve the calls of an operator that need a cure."""
        if _has_kernel(op, "CompositeExplicitAutograd") and not _has_kernel(op, "MPS", "CPU"):
            # One kernel serves all devices, as for copies and convolutions. So the CPU's key still leads to it.
            stock = functools.partial(op.redispatch, _CPU_KEY)
            self._register(op, _choosing(op, cases, lambda _, /, *args, **kwargs: stock(*args, **kwargs)), "MPS")
        elif hasattr(torch.library, "get_kernel"):
            for key in ["MPS", "AutogradMPS"] if _has_kernel(op, "AutogradMPS") else ["MPS"]:
                self._register(op, _choosing(op, cases, torch.library.get_kernel(op, key).call_boxed), key)
        else:
            _meet_at_backend_select(op)
            _at_backend_select[op] = _choosing(op, cases, _past_backend_select(op))
            self._undo.callback(_at_backend_select.pop, op)


class Registration:
    """The cures for one namespace of operators. They are in force for as long as any patch holds them."""

    def __init__(self, namespace: str, cures: Sequence[Cure]) -> None:
        self._namespace, self._cures = namespace, cures
        self._holders, self._undo = 0, ExitStack()

    def _for_this_release(self) -> Iterator[tuple[Cure, list[OpOverload]]]:
        minor = int(torch.version.__version__.split(".")[1])
        for cure in self._cures:
            for name in cure.operators.split():
                if cure.first <= minor <= cure.last and (forms := _forms(self._namespace, name)):
                    yield cure, forms

    def register(self) -> None:
        """Put the cures in force, if any patch holds them."""
        if not self._holders:
            return
        substitutes: dict[OpOverload, Kernel] = {}
        cases: dict[OpOverload, list[tuple[Kernel, Kernel]]] = collections.defaultdict(list)
        for cure, forms in self._for_this_release():
            op = forms[0]
            for form in forms:
                serve = _cured(cure, op, form)
                if cure.applies is not None:
                    # Any other form is made of one of these.
                    if not cure.writes if form == op else _has_kernel(form, "MPS"):
                        cases[form].append((_of_target(cure.applies) if cure.writes else cure.applies, serve))
                elif _has_kernel(op, "CompositeImplicitAutograd") or not _has_kernel(op, "MPS"):
                    substitutes[form] = serve
        with ExitStack() as undo, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            kernels = _Kernels(self._namespace, undo)
            for op, serve in substitutes.items():
                kernels.substitute(op, serve)
            for op in cases.keys() - substitutes.keys():
                kernels.intercept(op, cases[op])
            self._undo = undo.pop_all()

    def unregister(self) -> None:
        """Give each operator its own kernel back."""
        self._undo.close()

    def hold(self) -> Change:
        """Return a change that keeps the cures in force until it is undone."""
        return change(self._hold)()

    def _hold(self, undo: ExitStack) -> None:
        self._holders += 1
        undo.callback(self._release)
        if self._holders == 1:
            self.register()

    def _release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.unregister()
