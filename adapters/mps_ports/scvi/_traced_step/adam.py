"""torch's Adam and AdamW in a form that can be traced. torch's own read each parameter's step count on the host."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._core.private import find_private

# If a release lacks one of these tables, its placeholder counts as a hook.
_GLOBAL_HOOKS = [find_private(f"torch.optim.optimizer:_global_optimizer_{when}_hooks") for when in ("pre", "post")]
_UNCOVERED_OPTIONS = ("amsgrad", "maximize", "capturable", "differentiable")


def is_plain_adam(optimiser: object) -> bool:
    """Return whether ``TracedAdam`` takes the steps that this optimiser would."""
    return (
        type(optimiser) in (torch.optim.Adam, torch.optim.AdamW)
        and isinstance(optimiser, Optimizer)
        and not (optimiser._optimizer_step_pre_hooks or optimiser._optimizer_step_post_hooks)
        and not any(_GLOBAL_HOOKS)
        and not any(group.get(name) for group in optimiser.param_groups for name in _UNCOVERED_OPTIONS)
        and not any(isinstance(group["lr"], Tensor) or 0 in group["betas"] for group in optimiser.param_groups)
    )


class TracedAdam:
    """Updates the parameters and moments of torch's optimisers, with their step counts and rates on the device.

    Args:
        optimisers: Optimisers for which ``is_plain_adam`` holds. Pyro has one for each parameter.
        device: Where the parameters are.
    """

    def __init__(self, optimisers: Sequence[Optimizer], device: torch.device) -> None:
        self._entries: list[tuple[Any, dict[str, Any], Tensor]] = [
            (optimiser, group, parameter)
            for optimiser in optimisers
            for group in optimiser.param_groups
            for parameter in group["params"]
        ]
        self.parameters = [parameter for _, _, parameter in self._entries]
        self._steps, self._rates = (torch.zeros(len(self._entries), device=device) for _ in range(2))
        self._uploaded: dict[str, list[float]] = {}

    def _states(self) -> list[dict[str, Any]]:
        return [optimiser.state.get(parameter, {}) for optimiser, _, parameter in self._entries]

    def settings(self) -> list[object]:
        """Return all that a trace takes as fixed."""
        return [
            (group["betas"], group["eps"], group["weight_decay"], state and state["exp_avg"].data_ptr())
            for (_, group, _), state in zip(self._entries, self._states(), strict=True)
        ]

    def upload(self) -> None:
        """Bring the device's step counts and rates up to date. The host waits only if one has been changed."""
        steps = [float(state.get("step", 0)) for state in self._states()]
        rates = [float(group["lr"]) for _, group, _ in self._entries]
        for name, tensor, values in (("steps", self._steps, steps), ("rates", self._rates, rates)):
            if self._uploaded.get(name) != values:
                self._uploaded[name] = values
                tensor.copy_(torch.tensor(values, device="cpu"))

    def count(self, parameters: Sequence[Tensor], steps: int) -> None:
        """Tell torch's optimisers of steps that a replay has taken with these parameters."""
        stepped = set(parameters)
        for position, (parameter, state) in enumerate(zip(self.parameters, self._states(), strict=True)):
            if parameter in stepped:
                state["step"] += steps
                self._uploaded["steps"][position] += steps

    @torch.no_grad()
    def step(self) -> None:
        """Update each parameter that has a gradient. Each must have taken a step of torch's own before."""
        device = self._steps.device
        self._steps += torch.tensor([float(parameter.grad is not None) for parameter in self.parameters], device=device)
        log_betas = [[math.log(group["betas"][moment]) for _, group, _ in self._entries] for moment in (0, 1)]
        # These are 1 - beta ** steps, without the cancellation of the first steps.
        first, second = (-torch.expm1(self._steps * torch.tensor(each, device=device)) for each in log_betas)
        factors = torch.stack([self._rates, -self._rates / first, second.rsqrt()], 1)
        for (optimiser, group, parameter), state, own in zip(self._entries, self._states(), factors, strict=True):
            if (gradient := parameter.grad) is None:
                continue
            (beta1, beta2), decay, (rate, step_size, correction) = group["betas"], group["weight_decay"], own
            if decay and (type(optimiser) is torch.optim.AdamW or group.get("decoupled_weight_decay")):
                parameter.mul_(1 - rate * decay)
            elif decay:
                gradient = gradient.add(parameter, alpha=decay)
            state["exp_avg"].lerp_(gradient, 1 - beta1)
            state["exp_avg_sq"].lerp_(gradient * gradient, 1 - beta2)
            parameter.addcdiv_(state["exp_avg"] * step_size, state["exp_avg_sq"].sqrt() * correction + group["eps"])

    def reference_step(self) -> None:
        """Take torch's own step, for the parity check, but leave the step counts of torch's optimisers alone."""
        counts = [(state["step"], state["step"].clone()) for state in self._states() if state]
        self._steps += self._steps.new_tensor([parameter.grad is not None for parameter in self.parameters])
        for optimiser in dict.fromkeys(optimiser for optimiser, _, _ in self._entries):
            optimiser.step()
        for count, before in counts:
            count.copy_(before)
