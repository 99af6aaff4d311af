"""Compile a step, and use the result only while it does what the step's own Python code would."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from mps_ops import compiler
from mps_ops.runtime import is_out_of_memory

from ..._core.fallback import NotCovered, require_covered
from ..._core.guard import Snapshot, has_global_hooks, has_hooks
from ..._core.parity import require_parity
from .calls import Outcome
from .data import Inputs
from .python_state import PythonState

# A value may differ from the eager step's by this share of the largest in its tensor.
TOLERANCE = 1e-3
# A gradient that should cancel to zero is judged as if it were this share of the largest of all gradients.
_GRADIENT_FLOOR = 1e-2
# A change of a tensor is judged as if it were at least this share of the tensor, which covers the rounding.
_CHANGE_FLOOR = 1e-3
# A step is traced at most so often for one shape. A parity check may fail by chance where a value is at the kink of a
# ReLU, so it gets a few minibatches.
_MAX_TRACES, _MAX_CHECKS = 8, 3


def require_no_hooks(plan: nn.Module) -> None:
    """Raise ``NotCovered`` if there is a hook, which a replay would not call. Those of scArches only mask gradients."""
    require_covered(not has_global_hooks(), "there is a hook for all modules")
    for module in plan.modules():
        require_covered(not has_hooks(module), f"its {type(module).__name__} has hooks")
    for parameter in plan.parameters():
        hooks = [*(parameter._backward_hooks or {}).values(), *(parameter._post_accumulate_grad_hooks or {}).values()]
        is_upstreams = all(getattr(hook, "__module__", "").startswith("scvi.") for hook in hooks)
        require_covered(is_upstreams, "a parameter has a gradient hook")


def _with_floor(tensor: Tensor, floor: Tensor) -> Tensor:
    return torch.cat([tensor.detach().flatten().float(), floor.reshape(1).float()])


def _largest(tensor: Tensor) -> Tensor:
    return tensor.float().nan_to_num(0, 0, 0).abs().max()


def _compile(function: Callable[..., Outcome], device: torch.device, *arguments: Any) -> compiler.Program:
    try:
        return compiler.compile(function, device, *arguments)
    except (compiler.NotTraceable, NotCovered) as reason:
        raise NotCovered(str(reason)) from reason
    except Exception as error:
        cause = "there is too little memory" if is_out_of_memory(error) else f"{type(error).__name__}: {error}"
        raise NotCovered(f"it could not be traced ({cause.splitlines()[0]})") from error


def _require_logged(metrics: list[Metric], outcome: Outcome) -> None:
    """The loop computes and resets the metrics that a step logs. Any other would not hear of a replay."""
    logged = {id(part) for _, metric in outcome.entries.metrics for part in metric.modules()}
    require_covered(logged.issuperset(map(id, metrics)), "its step updates a metric that it does not log")


class CheckedProgram:
    """A compiled step, with the guard and the parity check that decide whether it may serve.

    Args:
        function: The step.
        plan: The training plan, whose modules the step runs.
        arguments: The other arguments of ``compiler.compile``, from ``numbers`` on.

    Raises:
        NotCovered: If the step cannot be traced.
    """

    def __init__(self, function: Callable[..., Outcome], plan: Any, *arguments: Any) -> None:
        require_no_hooks(plan)
        self._device, self._state = plan.device, PythonState(plan)
        updates = [(each, each.update_count) for each in plan.modules() if isinstance(each, Metric)]
        with self._state.unchanged():
            self.program = _compile(function, self._device, *arguments)
        _require_logged([each for each, count in updates if each.update_count != count], self.program.results)
        scratch = self._state.scratch
        require_covered(scratch or not self.program.has_kept_tensors(), "its step keeps a tensor for later")
        self._snapshots = [Snapshot(child, scratch) for child in plan.children() if not isinstance(child, Metric)]
        self._failed_checks, self.is_checked = 0, False

    def is_current(self) -> bool:
        """Return whether the plan and the model are still those that were traced."""
        return all(snapshot.is_current() for snapshot in self._snapshots) and not self._state.changed_names()

    def check(self, reference: Callable[[dict[Tensor, Tensor]], Outcome]) -> None:
        """Set ``is_checked`` if a replay does what the eager step does, with the same noise. Neither counts as a step.

        Args:
            reference: Runs the eager step, and returns its ``Outcome``. Its optimisers must take the replay's
                gradients, which it is given, because Adam would magnify the rounding of those near zero.

        Raises:
            NotCovered: If they have differed too often.
        """
        program = self.program
        before = [tensor.clone() for tensor in program.updated]

        def observed(outcome: Outcome) -> list[Tensor]:
            gradients = list(outcome.gradients.values())
            floor = _GRADIENT_FLOOR * torch.stack([_largest(each) for each in gradients]).max() if gradients else None
            changes = zip(program.updated, before, strict=True)
            return [
                *outcome.values.clone(),
                *(_with_floor(gradient, floor) for gradient in gradients if floor is not None),
                *(_with_floor(new.float() - old.float(), _CHANGE_FLOOR * _largest(old)) for new, old in changes),
            ]

        def ours() -> list[Tensor]:
            with program.dry_run(same_noise=False):
                return observed(program.replay())

        def upstream() -> list[Tensor]:
            with program.dry_run(same_noise=True):
                return observed(reference(program.results.gradients))

        try:
            require_parity(ours, upstream, TOLERANCE, self._device, floor=_CHANGE_FLOOR)
            self.is_checked = True
        except NotCovered:
            self._failed_checks += 1
            if self._failed_checks == _MAX_CHECKS:
                raise


class Traces:
    """The compiled steps for minibatches of one size, in training or in validation.

    Attributes:
        inputs: The tensors from which they read each minibatch of a step.
        has_run: Whether the step has run eagerly. That comes first, since it may create parameters and Adam's state.
        has_given_up: Whether the step stays eager for the rest of the run.
    """

    def __init__(self) -> None:
        self.inputs: list[Inputs] = []
        self.has_run = self.has_given_up = False
        self._programs: list[CheckedProgram] = []
        self._count = 0

    def find(self, numbers: Sequence[float]) -> CheckedProgram | None:
        """Return the program that holds for these numbers, if there is one, ready for a replay."""
        return next((each for each in self._programs if each.program.set_numbers(numbers)), None)

    def add(self, *arguments: Any) -> CheckedProgram:
        """Trace the step once more. The arguments are those of ``CheckedProgram``."""
        self._count += 1
        require_covered(self._count <= _MAX_TRACES, "its step keeps changing")
        self._programs.append(CheckedProgram(*arguments))
        return self._programs[-1]

    def keep(self, is_wanted: Callable[[CheckedProgram], bool]) -> None:
        """Drop the other programs."""
        if len(wanted := list(filter(is_wanted, self._programs))) < len(self._programs):
            self._programs, self.has_run = wanted, False

    def give_up(self) -> None:
        self.has_given_up, self._programs, self.inputs = True, [], []
