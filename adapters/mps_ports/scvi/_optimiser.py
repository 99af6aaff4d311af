"""Move Adam's settings and moments between Pyro's optimiser and the op core's."""

from typing import Any

import pyro
import torch
from pyro.optim import PyroOptim

from mps_ops import _svi
from mps_ops._svi.state import State

from ._description import require
from ._guide import GuideParameters


def whole_state(optimiser: PyroOptim) -> dict[str, Any]:
    """``get_state``, with what ``set_state`` has set and no step has taken up yet."""
    return optimiser._state_waiting_to_be_consumed | optimiser.get_state()


def _settings(group: dict[str, Any]) -> _svi.Adam:
    for option in ("weight_decay", "amsgrad", "maximize"):
        require(not group[option], f"its optimiser has {option}")
    return _svi.Adam(float(group["lr"]), tuple(group["betas"]), group["eps"])


class PyroAdam:
    """Pyro keeps one torch optimiser for each parameter, under the parameter's name in the store."""

    def __init__(self, optimiser: Any, guide: GuideParameters) -> None:
        is_adam = type(optimiser) is PyroOptim and optimiser.pt_optim_constructor is torch.optim.Adam
        require(is_adam, "its optimiser is not pyro.optim.Adam")
        require(isinstance(optimiser.pt_optim_args, dict), "its optimiser has settings for each parameter")
        require(not optimiser.pt_clip_args, "its optimiser clips gradients")
        self._optimiser, self._guide = optimiser, guide
        self._names = [pyro.get_param_store().param_name(parameter) for parameter in guide.parameters]
        blank = torch.optim.Adam([torch.zeros(1)], **optimiser.pt_optim_args).state_dict()
        earlier = [whole_state(optimiser).get(name, blank) for name in self._names]
        self._groups, self._moments = earlier[0]["param_groups"], [state["state"].get(0) for state in earlier]
        steps = {int(moments["step"]) if moments else 0 for moments in self._moments}
        settings = {_settings(state["param_groups"][0]) for state in earlier}
        require(len(steps) == len(settings) == 1, "its optimiser has treated the parameters differently")
        self._steps, self.settings = steps.pop(), settings.pop()

    def copy_to(self, state: State) -> None:
        if self._steps:
            state.steps = self._steps
            state.first_moments.copy_(self._guide.joined([moments["exp_avg"] for moments in self._moments]))
            state.second_moments.copy_(self._guide.joined([moments["exp_avg_sq"] for moments in self._moments]))

    def copy_from(self, state: State) -> None:
        moments = zip(*map(self._guide.pieces, (state.first_moments, state.second_moments)), strict=True)
        for name, parameter, (first, second) in zip(self._names, self._guide.parameters, moments, strict=True):
            own = {"step": torch.tensor(float(state.steps)), "exp_avg": first.clone(), "exp_avg_sq": second.clone()}
            self._optimiser.optim_objs.pop(parameter, None)
            self._optimiser.set_state({name: {"state": {0: own}, "param_groups": self._groups}})
