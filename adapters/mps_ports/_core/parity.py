"""The parity check, which runs a fast path once beside upstream's own code. If they differ, upstream's code serves."""

import contextlib
import copy
import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from mps_ops.runtime import KernelFallbackWarning, cache, hidden_from_the_caller, is_out_of_memory, is_traced

from .fallback import NotCovered
from .ported import upstream_class

Result = TypeVar("Result")
Model = TypeVar("Model", bound=nn.Module)

_PASSED = "checks"
# For each object, the result of each check or else the reason why it failed.
_verdicts: "weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[Any, str | None]]]" = weakref.WeakKeyDictionary()
# An object's verdicts are forgotten when it has this many.
_MAX_VERDICTS = 64


class OtherResults(NotCovered):
    """A fast path ran, and its results were not upstream's."""


def _agree(ours: Any, theirs: Any, tolerance: float, floor: float) -> bool:
    pair = (torch.as_tensor(value).detach().cpu() for value in (ours, theirs))
    got, want = ((torch.view_as_real(each.resolve_conj()) if each.is_complex() else each).double() for each in pair)
    if got.shape != want.shape:
        return False
    largest = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
    return bool(got.isclose(want, 0, tolerance * max(largest, floor), equal_nan=True).all())


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Run a part of a check so that the caller's random state stays as it is, and any failure is ``NotCovered``."""
    is_cpu = device.type == "cpu"
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([] if is_cpu else [device.index or 0], device_type=device.type))
            if is_traced():
                # torch.func forbids the saved-tensor hooks that hide a check which has gradients.
                stack.enter_context(torch.no_grad())
            stack.enter_context(hidden_from_the_caller())
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            # A kernel's first use may lie in a check, and it warns only once.
            warnings.simplefilter("always", KernelFallbackWarning)
            if is_cpu:
                # The caller may have made a GPU the default device, or turned autocast on.
                stack.enter_context(torch.device("cpu"))
                stack.enter_context(torch.autocast("cpu", enabled=False))
            yield
    except Exception as error:
        if isinstance(error, NotCovered) or is_out_of_memory(error):
            raise
        raise NotCovered(f"it could not be compared with upstream's code ({type(error).__name__}: {error})") from error


def require_parity(
    ours: Callable[[], Any], upstream: Callable[[], Any], tolerance: float, device: torch.device, floor: float = 0.0
) -> None:
    """Raise ``NotCovered`` unless two functions give the same results.

    Both start from the same random state, and the caller's state is put back afterwards. Ours runs first, in case
    upstream's code changes its inputs. Neither may change the user's model.

    Args:
        ours: Runs the fast path, and returns tensors or numbers, in any nesting of tuples, lists and dictionaries.
        upstream: Runs upstream's code on the same input, and returns the same.
        tolerance: An element may differ by this share of the largest magnitude in its tensor.
        device: The device that they compute on.
        floor: Smaller tensors, such as a gradient that cancels to zero, may differ as if they had this magnitude.
    """
    results = []
    for function in (ours, upstream):
        with isolated(device):
            results.append([leaf for leaf in tree_leaves(function()) if leaf is not None])
    got, want = results
    with isolated(device):
        agree = len(got) == len(want) and all(_agree(*pair, tolerance, floor) for pair in zip(got, want, strict=True))
    if not agree:
        raise OtherResults("it gives other results than upstream's code")


def check_once(owner: object, key: Hashable, check: Callable[[], Result]) -> Result:
    """Return ``check()``, or raise its ``NotCovered``, and remember the outcome for as long as ``owner`` lives.

    Args:
        owner: The module or class that is checked. Neither ``key`` nor the result may refer to it.
        key: All else that the outcome depends on.
        check: Runs the parity check.
    """
    verdicts = _verdicts.get(owner) or _verdicts.setdefault(owner, {})
    if (verdict := verdicts.get(key)) is None:
        try:
            verdict = check(), None
        except NotCovered as reason:
            if is_traced():
                raise  # The transform may be the cause, so a later call checks again.
            verdict = None, str(reason)
        if len(verdicts) >= _MAX_VERDICTS:
            verdicts.clear()
        verdicts[key] = verdict
    if verdict[1] is not None:
        raise NotCovered(verdict[1])
    return verdict[0]


def check_once_on_this_machine(key: object, check: Callable[[], bool]) -> None:
    """Run a check, unless it has passed in an earlier process with the same torch and the same source of ours.

    Args:
        key: All else that the outcome depends on. Only its ``repr`` counts.
        check: Runs the parity check, and raises ``NotCovered`` if it fails. It returns whether to remember the pass.
    """
    if not cache.is_enabled():
        check()
        return
    ours = cache.ops_digest(), cache.source_digest(Path(__file__).parents[1])
    name = cache.name_for((key, torch.__version__, ours), ".txt")
    if cache.read(_PASSED, name) != name.encode() and check():
        cache.write(_PASSED, name, name.encode())


def is_hook_table(attribute: str) -> bool:
    """Return whether a module keeps hooks in the attribute of this name."""
    return attribute.startswith("_") and "_hooks" in attribute


def stock_copy(model: Model, cpu_dtype: torch.dtype | None = None, replaced: Mapping[int, object] = {}) -> Model:
    """Return an unported copy of a model, without hooks.

    Args:
        model: The model, which is not changed.
        cpu_dtype: With a dtype, the copy has tensors of its own on the CPU. Otherwise it shares the model's.
        replaced: What takes the place of some of the model's parts, by their ``id``.
    """

    def convert(tensor: Tensor) -> Tensor:
        if cpu_dtype is None:
            return tensor
        # mps gets a copy to the CPU wrong if it also changes the dtype.
        own = tensor.detach().cpu().to(cpu_dtype if tensor.is_floating_point() else tensor.dtype, copy=tensor.is_cpu)
        return nn.Parameter(own, requires_grad=False) if isinstance(tensor, nn.Parameter) else own

    attributes = [item for module in model.modules() for item in vars(module).items()]
    tensors = itertools.chain(model.parameters(), model.buffers(), (value for _, value in attributes))
    # deepcopy takes what its memo has for an object in place of a copy.
    memo: dict[int, object] = {
        id(each): convert(each) for each in tensors if isinstance(each, Tensor) and not is_lazy(each)
    }
    memo |= {id(table): type(table)() for name, table in attributes if is_hook_table(name)}
    twin = copy.deepcopy(model, memo | dict(replaced))
    for module in twin.modules():
        module.__class__ = upstream_class(module)
    return twin
