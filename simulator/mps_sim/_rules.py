"""Show operator calls to the rules that hold for the simulated release."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ._operators import base_name, overload


@dataclass(frozen=True)
class Rule:
    """A kind of call that raises an error in some releases.

    Attributes:
        operators: The base names of the operators, separated by spaces.
        applies: Says whether a call is of this kind. It gets the call's arguments as attributes, named as in the
            operator's schema. ``self`` is also available as ``input``, and ``written`` lists the tensors that the
            call writes.
        message: The text of the error.
        first: The minor number of the first release that the rule holds for.
        last: The minor number of the last.
        since_macos: The first release of macOS that the rule holds for.
        before_macos: The first later one that it does not hold for.
        error: The class of the error.
    """

    operators: str
    applies: Callable[[Any], object]
    message: str
    first: int = 0
    last: int = 99
    since_macos: tuple[int, int] = (0, 0)
    before_macos: tuple[int, int] = (99, 0)
    error: type[Exception] = RuntimeError


_active: dict[str, list[Rule]] = defaultdict(list)


@functools.cache
def _argument_names(op: str) -> list[str]:
    return [argument.name for argument in overload(op)._schema.arguments]


@functools.cache
def _written_names(op: str) -> list[str]:
    return [each.name for each in overload(op)._schema.arguments if each.alias_info and each.alias_info.is_write]


def _inspect(op: str, arguments: Sequence[object]) -> None:
    """Raise the error of the first active rule that applies to this call."""
    named = dict(zip(_argument_names(op), arguments, strict=True))
    written = [named[name] for name in _written_names(op)]
    call = SimpleNamespace(**{"input": named.get("self"), "written": written, **named})
    for rule in _active[base_name(op)]:
        if rule.applies(call):
            raise rule.error(rule.message)


@functools.cache
def _register_inspector() -> torch.library.Library:
    """Define the operator through which the native device calls ``_inspect``. The cache keeps it registered."""
    own = torch.library.Library("mps_sim", "DEF")
    own.define("inspect(str op, Any[] arguments) -> ()")
    # The device reports under this name that `op` got a CPU scalar with an offset. To inspect all arithmetic is slow.
    own.define("offset_scalar(str op) -> ()")
    own.impl("inspect", _inspect, "CPU")
    return own


def activate(rules: Iterable[Rule], minor: int, macos: tuple[int, int] | None) -> frozenset[str]:
    """Put the rules for torch 2.``minor`` on one macOS, or on any, in force. Return the operators that they look at."""
    _register_inspector()
    _active.clear()
    for rule in rules:
        if rule.first <= minor <= rule.last and (macos is None or rule.since_macos <= macos < rule.before_macos):
            for name in rule.operators.split():
                _active[name].append(rule)
    return frozenset(_active)
