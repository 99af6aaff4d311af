"""The traced step of a Pyro model: ``SVI.step``, with the loss left on the device."""

import contextlib
import copy
from typing import Any

import pyro
from torch import Tensor

from ..._core.fallback import require_covered
from .._training.step import Mode
from .adam import TracedAdam, is_plain_adam
from .calls import LOSS, Call, Outcome
from .checked import CheckedProgram
from .logs import Entry
from .step import TracedStep, set_gradients

# Upstream's plan reports the mean of its steps' losses, whatever their sizes.
_ELBO = Entry("elbo_train", weight=1, prog_bar=True)


class TracedPyroStep(TracedStep):
    """Stands in for ``PyroTrainingPlan.training_step``. An optimiser other than Adam takes its own step."""

    # Pyro reads its loss with item(), only to warn if that is not finite.
    _compile_arguments = (pyro.util.warn_if_nan.__code__, pyro.util.warn_if_inf.__code__), True

    def on_train_epoch_end(self) -> None:
        """The plan's own would average the losses that its own step collects."""

    def _optimisers(self) -> dict[Tensor, Any]:
        """Pyro makes an optimiser for each parameter, when it first meets that."""
        return self.plan.svi.optim.optim_objs

    def _parameters(self) -> list[Tensor]:
        return list(self._optimisers())

    def _takes_adam(self) -> bool:
        optimiser = self.plan.svi.optim
        is_plain = type(optimiser) is pyro.optim.PyroOptim and not optimiser.pt_clip_args
        return is_plain and all(map(is_plain_adam, self._optimisers().values()))

    def _make_adams(self) -> list[TracedAdam]:
        return [TracedAdam(list(self._optimisers().values()), self.plan.device)]

    def _tracing(self) -> contextlib.AbstractContextManager[object]:
        return pyro.validation_enabled(False)

    def _compute(self, call: Call, batch: Any, index: Any) -> Outcome:
        self._clear_gradients()
        plan, svi = self.plan, copy.copy(self.plan.svi)

        def optimise(parameters: set[Tensor]) -> None:
            require_covered(parameters <= self._optimisers().keys(), "it has new parameters in each step")
            if call.adams:
                call.step(call.adams[0])
            else:
                call.take_gradients(self._parameters())

        if call.is_eager:
            # Lightning counts the steps of this optimiser, which has nothing to update.
            plan.optimizers().step()
        else:
            svi.optim = optimise
        args, kwargs = plan.module._get_fn_args_from_batch(batch)
        if plan.use_kl_weight:
            kwargs["kl_weight"] = call.numbers.kl_weight if call.numbers else self._kl_weight
        loss = call.logged[_ELBO] = svi.step(*args, **kwargs)
        call.optimiser_steps, call.output = int(not call.is_eager), {"loss": LOSS}
        return call.outcome(loss, self._totals["train"])

    def _replay(self, mode: Mode, checked: CheckedProgram) -> Outcome:
        outcome = super()._replay(mode, checked)
        if not self._adams:
            set_gradients(outcome.gradients)
            self.plan.svi.optim(list(outcome.gradients))
        return outcome
