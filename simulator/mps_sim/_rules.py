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
            operator's schema. ``self`` is also available as ``input``.
        message: The text of the error.
        first: The minor number of the first release that the rule holds for.
        last: The minor number of the last.
        error: The class of the error.
    """

    operators: str
    applies: Callable[[Any], object]
    message: str
    first: int = 0
    last: int = 99
    error: type[Exception] = RuntimeError


_active: dict[str, list[Rule]] = defaultdict(list)


@functools.cache
def _argument_names(op: str) -> list[str]:
    return [argument.name for argument in overload(op)._schema.arguments]


def _inspect(op: str, arguments: Sequence[object]) -> None:
    """Raise the error of the first active rule that applies to this call."""
    named = dict(zip(_argument_names(op), arguments, strict=True))
    call = SimpleNamespace(**{"input": named.get("self"), **named})
    for rule in _active[base_name(op)]:
        if rule.applies(call):
            raise rule.error(rule.message)


@functools.cache
def _register_inspector() -> torch.library.Library:
    """Define the operator through which the native device calls ``_inspect``. The cache keeps it registered."""
    own = torch.library.Library("mps_sim", "DEF")
    own.define("inspect(str op, Any[] arguments) -> ()")
    own.impl("inspect", _inspect, "CPU")
    return own


def activate(rules: Iterable[Rule], minor: int) -> frozenset[str]:
    """Put the rules for torch 2.``minor`` in force, and return the operators that they look at."""
    _register_inspector()
    _active.clear()
    for rule in rules:
        if rule.first <= minor <= rule.last:
            for name in rule.operators.split():
                _active[name].append(rule)
    return frozenset(_active)
