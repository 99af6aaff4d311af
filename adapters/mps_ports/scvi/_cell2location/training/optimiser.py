"""Share Adam's settings and moments between Pyro's optimiser and the op core's."""

from typing import Any

import torch
from pyro.optim import PyroOptim

from mps_ops import svi

from ...._core.fallback import NotCovered, require_covered
from ..._upstream.pyro import torch_optimiser
from ..guide import GuideParameters

_UNEVEN = "its optimiser treats the parameters differently"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _settings(group: dict[str, Any]) -> svi.Adam:
    """Translate a parameter group of torch's Adam."""
    for option in ("weight_decay", "amsgrad", "maximize"):
        require_covered(not group[option], f"its optimiser has {option}")
    return svi.Adam(float(group["lr"]), tuple(group["betas"]), group["eps"])


class PyroAdam:
    """Pyro's Adam, which keeps one torch optimiser for each parameter.

    During a fused run their moments are views of the op core's, so either path can go on where the other stopped.

    Raises:
        NotCovered: If the optimiser is not plain Adam with the same settings for all parameters.
    """

    def __init__(self, optimiser: PyroOptim, guide: GuideParameters) -> None:
        is_adam = type(optimiser) is PyroOptim and optimiser.pt_optim_constructor is torch.optim.Adam
        require_covered(is_adam, "its optimiser is not pyro.optim.Adam")
        require_covered(isinstance(optimiser.pt_optim_args, dict), "its optimiser has settings for each parameter")
        require_covered(not optimiser.pt_clip_args, "its optimiser clips gradients")
        self._guide = guide
        self._adams = [torch_optimiser(optimiser, parameter) for parameter in guide.parameters]
        try:
            self.settings()
            require_covered(len({int(state.get("step", 0)) for state in self._states()}) == 1, _UNEVEN)
        except NotCovered:
            # Pyro takes the moments up again once the parameters are on their device.
            optimiser.set_state(optimiser.get_state())
            optimiser.optim_objs.clear()
            raise

    def _states(self) -> list[dict[str, torch.Tensor]]:
        return [adam.state[parameter] for adam, parameter in zip(self._adams, self._guide.parameters, strict=True)]

    def settings(self) -> svi.Adam:
        """Return the current settings, which a callback may have changed."""
        found = {_settings(adam.param_groups[0]) for adam in self._adams}
        require_covered(len(found) == 1, _UNEVEN)
        return found.pop()

    @property
    def steps(self) -> int:
        """The number of updates that Pyro's optimiser knows of."""
        return int(self._states()[0].get("step", 0))

    def moments(self) -> list[list[torch.Tensor]]:
        """Return the first moment of each parameter, and the second. They exist after the first update."""
        return [[state[key] for state in self._states()] for key in _MOMENTS]

    def view(self, *matrices: torch.Tensor) -> None:
        """Make the first and the second moments views of these two matrices, of shape (2, size)."""
        for key, matrix in zip(_MOMENTS, matrices, strict=True):
            for state, piece in zip(self._states(), self._guide.pieces(matrix), strict=True):
                state[key] = piece

    def share(self, state: svi.State) -> None:
        """Copy the moments into the op core's ``state``, and from now on view them there."""
        state.steps, matrices = self.steps, (state.first_moments, state.second_moments)
        if state.steps:
            for matrix, tensors in zip(matrices, self.moments(), strict=True):
                self._guide.copy_into(matrix, tensors)
        self.view(*matrices)
        self.set_steps(state.steps)

    def set_steps(self, steps: int) -> None:
        """Tell Pyro's optimiser how many updates there have been."""
        for state in self._states():
            state["step"] = torch.tensor(float(steps))

    def forget(self) -> None:
        """Free the moments, which take twice the parameters' memory."""
        for adam in self._adams:
            adam.state.clear()
