"""The private names of Pyro. The methods that it documents for subclasses of ``Messenger`` are not listed."""

from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from pyro.optim import PyroOptim

from ..._core.private import require_attributes

_WAITING = "_state_waiting_to_be_consumed"


def waiting_states(optimiser: PyroOptim) -> dict[str, Any]:
    """Return the states that ``set_state`` gave the optimiser and that no step has taken up yet, by parameter name."""
    return getattr(optimiser, _WAITING, {})


def torch_optimiser(optimiser: PyroOptim, parameter: torch.Tensor) -> torch.optim.Optimizer:
    """Return a parameter's own optimiser, which is created as a first step would create it, or raise ``NotCovered``."""
    require_attributes(optimiser, "_get_optim", _WAITING)
    if parameter not in optimiser.optim_objs:
        optimiser.optim_objs[parameter], optimiser.grad_clip[parameter] = optimiser._get_optim(parameter), None
        if waiting := waiting_states(optimiser).pop(pyro.get_param_store().param_name(parameter), None):
            optimiser.optim_objs[parameter].load_state_dict(waiting)
    return optimiser.optim_objs[parameter]


def require_retraceable(guide: AutoGuide) -> None:
    """Raise ``NotCovered`` unless ``retrace`` will work."""
    require_attributes(super(type(guide), guide), "_setup_prototype")


def retrace(guide: AutoGuide, *arguments: Any, **named: Any) -> None:
    """Replace the guide's trace of the model by one on these arguments, and leave its parameters as they are."""
    AutoGuide._setup_prototype(guide, *arguments, **named)
