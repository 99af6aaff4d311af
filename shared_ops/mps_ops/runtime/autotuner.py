"""Choose among equivalent implementations of an op, by timing them on the user's own device."""

import logging
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .._registration import is_traced
from . import choices
from .device import is_out_of_memory
from .first_use import KernelGate, StrictModeError, hidden_from_the_caller, kernels_enabled

logger = logging.getLogger(__name__)

Implementation = Callable[..., Tensor]

_MAX_TRIAL_ELEMENTS = 2**23
_MAX_TIMING_ROUNDS, _MAX_TIMING_SECONDS = 7, 0.05
# One timing makes enough calls to last this long, up to a limit.
_MIN_TIMED_SECONDS, _MAX_CALLS = 0.001, 10
# A wait for the device varies by about this much, so a smaller difference drops no implementation.
_NOISE_SECONDS = 0.0002
# To replace the default implementation, another must take less than this share of its time.
_REQUIRED_TIME_RATIO = 0.95
# In half precision, an op's tolerance for float32 would rule out every implementation that rounds differently.
_MIN_TOLERANCE_IN_ROUNDINGS = 4


class _Outcome(NamedTuple):
    """The result of one trial."""

    winner: str
    seconds: dict[str, float]  # The best time of each implementation that was timed.
    faults: list[str]  # Why the others were not timed.
    from_disk: bool = False
    warning: str = ""  # What the user must hear if the default implementation is wrong.


def _trial_shape(shape: Sequence[int], growth: float, min_length: int) -> list[int]:
    """Halve the batch, and then the longest spatial axis, until the input and the output are small."""
    small = list(shape)
    while math.prod(small) * max(1, growth) > _MAX_TRIAL_ELEMENTS:
        axis = 0 if small[0] > 1 else max(range(2, len(small)), key=small.__getitem__)
        if axis and small[axis] < 2 * min_length:
            break
        small[axis] //= 2
    return small


def _size_class(x: Tensor, growth: float) -> int:
    """Return a number that is shared by samples whose sizes lie within a factor of eight."""
    elements_per_sample = int(x.numel() // x.shape[0] * max(1, growth))
    return min(elements_per_sample, _MAX_TRIAL_ELEMENTS).bit_length() // 3


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the error's norm over the expected norm. NaN must appear in the same places, or the error is infinite."""
    if actual.shape != expected.shape:
        return math.inf
    both_nan = actual.isnan() & expected.isnan()
    # A sum of squares would overflow in half precision.
    actual, expected = actual.masked_fill(both_nan, 0).float(), expected.masked_fill(both_nan, 0).float()
    error = float((actual - expected).square().sum().sqrt() / expected.square().sum().sqrt().clamp(min=1e-12))
    return math.inf if math.isnan(error) else error


def _worst_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max(_relative_error(got.to(want.device), want) for got, want in zip(actual, expected, strict=True))


def _with_gradients(out: Tensor, inputs: Sequence[Tensor | None], grad_out: Tensor | None) -> list[Tensor]:
    leaves = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    return [out.detach(), *(torch.autograd.grad(out, leaves, grad_out) if leaves else ())]


def _on_the_cpu(
    function: Implementation, inputs: Sequence[Tensor | None], options: Sequence[Hashable], grad_out: Tensor | None
) -> list[Tensor]:
    """Return the result and the gradients of a trial's call on the CPU, in at least single precision."""

    def moved(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        return tensor.detach().cpu().to(dtype).requires_grad_(tensor.requires_grad)

    inputs = [moved(tensor) for tensor in inputs]
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        return _with_gradients(function(*inputs, *options), inputs, moved(grad_out))


def _seconds_per_call(run: Callable[[str], object], name: str, calls: int, device: torch.device) -> float:
    synchronize = getattr(torch, device.type).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run(name)
    synchronize()
    return (time.perf_counter() - start) / calls


def _benchmark(run: Callable[[str], object], names: Sequence[str], device: torch.device) -> dict[str, float]:
    """Time ``run(name)`` for each name in turn, until one is clearly the fastest, and return the best time of each.

    After the first round, whatever took more than twice the best time is dropped. The margin then shrinks to a
    half, a third and so on, because the best of several times is less likely to be an accident.
    """
    seconds, remaining, calls = dict.fromkeys(names, math.inf), list(names), 1
    deadline = time.perf_counter() + _MAX_TIMING_SECONDS
    for rounds in range(1, _MAX_TIMING_ROUNDS + 1):
        for name in remaining:
            seconds[name] = min(seconds[name], _seconds_per_call(run, name, calls, device))
        best = min(seconds.values())
        remaining = [name for name in remaining if seconds[name] <= best * (1 + 1 / rounds) + _NOISE_SECONDS / calls]
        if len(remaining) == 1 or time.perf_counter() > deadline:
            break
        # A short call is repeated, or the wait for the device would be most of what is measured.
        calls = _MAX_CALLS if best * _MAX_CALLS < _MIN_TIMED_SECONDS else math.ceil(_MIN_TIMED_SECONDS / best)
    return seconds


class Autotuner:
    """Picks the fastest of several implementations of an op, once for each device and kind of call.

    The first implementation is the default. Another is picked where it gives the same values and gradients, and is
    faster. If they disagree, the default's result on the CPU says which are right, since torch's own operators can be
    wrong on a GPU. A user can skip the trial by naming an implementation in the variable ``MPS_PORTS_<NAME>``.

    Args:
        name: The op's name.
        implementations: Functions of the same arguments that return one tensor, by name. The first must also run on
            the CPU.
        tolerance: The largest norm of an error, relative to the norm of the expected result.
        cuda_tolerance: A larger tolerance for NVIDIA GPUs, where cuDNN rounds its operands.
        save_choices: Whether to keep the choices on disk for later processes. They are dropped when the chip, the
            system, torch or ``mps_ops`` changes, but not when an implementation outside ``mps_ops`` does.
    """

    instances: ClassVar[dict[str, "Autotuner"]] = {}

    def __init__(
        self,
        name: str,
        implementations: Mapping[str, Implementation],
        tolerance: float,
        cuda_tolerance: float = 0,
        save_choices: bool = False,
    ) -> None:
        self.name, self.implementations = name, implementations
        self.variable = f"MPS_PORTS_{name.upper()}"
        self._tolerance, self._cuda_tolerance = tolerance, max(tolerance, cuda_tolerance)
        self._save_choices = save_choices
        # The key is the device, whether gradients are needed, and the shapes and options of the call.
        self._outcomes: dict[tuple[torch.device, bool, Hashable], _Outcome] = {}
        self._warned: set[torch.device] = set()
        self.instances[name] = self

    def fixed(self) -> str | None:
        """Return the implementation that the environment variable names, or None if it is unset or ``auto``.

        Raises:
            ValueError: If the variable names no implementation.
        """
        name = os.environ.get(self.variable) or "auto"
        if name != "auto" and name not in self.implementations:
            raise ValueError(f"{self.variable} must be {', '.join(self.implementations)} or auto, not {name!r}.")
        return None if name == "auto" else name

    def pick(
        self,
        x: Tensor,
        *others: Tensor | None,
        options: tuple[Hashable, ...] = (),
        growth: float = 1,
        min_length: int = 2,
        prepare: Callable[[Tensor], Tensor] | None = None,
        variant: Hashable = None,
        without: tuple[str, ...] = (),
        gates: Mapping[str, KernelGate] = {},
    ) -> str:
        """Return the name of the implementation to call as ``implementation(x, *others, *options)``.

        The first call of each kind runs a trial on random inputs, unless its choice is on disk. It leaves the global
        random state alone. While the caller is traced, as by ``torch.compile``, nothing can be timed, and the default
        implementation serves.

        Args:
            x: The input, of shape ``(batch, channels, *spatial)``. The trial may use a smaller one.
            *others: Further tensors, such as weights, whose shapes the trial keeps.
            options: The arguments that are not tensors.
            growth: The size of the output divided by that of ``x``.
            min_length: The trial shortens no spatial axis below this.
            prepare: Turns the trial's normally distributed ``x`` into a harder input, such as one with ties.
            variant: Anything else that sets kinds of call apart, such as the size of the batch where that matters.
            without: The implementations that do not suit this call. They stay out of its trial, and do not serve even
                if the user has named them.
            gates: Those of the implementations' kernels, by name. A kernel is compiled and checked only if there is a
                trial or it is picked. If it fails, the default implementation serves.

        Raises:
            RuntimeError: If the trial runs out of memory. Nothing is remembered, so the next call tries again.
        """
        default = next(iter(self.implementations))

        def usable(name: str) -> str:
            return default if name in without or (name in gates and not gates[name].is_open(x.device)) else name

        if is_traced():
            return default
        if name := self.fixed():
            return usable(name)
        # A trial checks and times only the gradients that its call needs.
        has_grad = torch.is_grad_enabled()
        needs_grad = tuple([has_grad and tensor is not None and tensor.requires_grad for tensor in (x, *others)])
        shapes = tuple([None if tensor is None else tensor.shape for tensor in others])
        # torch may take another algorithm, or refuse an operator, when it is asked for deterministic ones.
        settings = options, variant, without, needs_grad, torch.are_deterministic_algorithms_enabled()
        key = (x.device, any(needs_grad), (x.dtype, x.shape[1], _size_class(x, growth), shapes, settings))
        if outcome := self._outcomes.get(key):
            return usable(outcome.winner)
        call = f"{self.name} {key[1:]}"
        if self._save_choices and (saved := choices.load(x.device, call, self.implementations)):
            outcome = _Outcome(*saved, faults=[], from_disk=True)
        elif len(names := [name for name in self.implementations if usable(name) == name]) == 1:
            outcome = _Outcome(default, seconds={}, faults=[])
        else:
            # Handing each backward pass to autograd's own thread would add noise to the times.
            one_thread = torch.autograd.set_multithreading_enabled
            with torch.inference_mode(False), torch.enable_grad(), one_thread(False), hidden_from_the_caller():
                generator = torch.Generator(x.device).manual_seed(0)
                inputs = [
                    None if shape is None else torch.randn(shape, generator=generator, device=x.device, dtype=x.dtype)
                    for shape in (_trial_shape(x.shape, growth, min_length), *shapes)
                ]
                if prepare and inputs[0] is not None:
                    inputs[0] = prepare(inputs[0])
                for trial_input, needed in zip(inputs, needs_grad, strict=True):
                    if trial_input is not None:
                        trial_input.requires_grad_(needed)
                outcome = self._run_trial(inputs, options, generator, names)
            # A fault may pass, and should show in every process's status, so such a trial is not saved.
            has_failed_check = kernels_enabled() and not set(gates) <= {*names, *without}
            if self._save_choices and not (outcome.faults or has_failed_check):
                choices.save(x.device, call, choices.Choice(outcome.winner, outcome.seconds))
        self._outcomes[key] = outcome
        if outcome.warning and x.device not in self._warned:
            self._warned.add(x.device)
            # A trial often runs within a port's parity check, which silences Python's warnings.
            logger.warning(outcome.warning)
        return usable(outcome.winner)

    def _run_trial(
        self, inputs: Sequence[Tensor | None], options: Sequence[Hashable], generator: torch.Generator, names: list[str]
    ) -> _Outcome:
        """Find the implementations that are right, and time them. The CPU is asked only if some disagree."""
        default, *candidates = names
        out = self.implementations[default](*inputs, *options)
        grad_out = out.new_empty(out.shape).normal_(generator=generator) if out.requires_grad else None
        tolerance = self._cuda_tolerance if out.is_cuda else self._tolerance
        tolerance = max(tolerance, _MIN_TOLERANCE_IN_ROUNDINGS * torch.finfo(out.dtype).eps)

        def run(name: str) -> list[Tensor]:
            return _with_gradients(self.implementations[name](*inputs, *options), inputs, grad_out)

        expected = _with_gradients(out, inputs, grad_out)
        errors, failures = {default: 0.0}, []
        for name in candidates:
            try:
                errors[name] = _worst_error(run(name), expected)
            except (RuntimeError, TypeError) as error:
                if isinstance(error, StrictModeError) or is_out_of_memory(error):
                    raise
                failures.append(f"{name} failed ({type(error).__name__}: {error})")
        if max(errors.values()) > tolerance:
            # The CPU gets the trial's own input, because torch's faults often show only for some shapes.
            expected = _on_the_cpu(self.implementations[default], inputs, options, grad_out)
            errors = {name: _worst_error(run(name), expected) for name in errors}
        correct = [name for name, error in errors.items() if error <= tolerance]
        faults = [f"{name} disagrees with the CPU (by {errors[name]:.2g})" for name in errors if name not in correct]

        seconds = _benchmark(run, correct, out.device) if len(correct) > 1 else {}
        if seconds:
            winner = min(correct, key=lambda name: seconds[name] * (_REQUIRED_TIME_RATIO if name == default else 1))
        else:
            winner = min(errors, key=errors.__getitem__)
        warning = ""
        if default not in correct:
            cure = f"So {winner} runs instead" if correct else f"The closest, {winner}, runs, and cannot be trusted"
            warning = f"In a trial of {self.name} on {out.device}, {' and '.join(faults)}. {cure}."
        return _Outcome(winner, seconds, faults + failures, warning=warning)

    def faults(self) -> list[str]:
        """Return why implementations were ruled out in this process's trials, with one reason for each."""
        found = (fault for outcome in self._outcomes.copy().values() for fault in outcome.faults)
        return list({fault.split()[0]: fault for fault in found}.values())

    def describe(self) -> str:
        """Return a line for ``mps_ports.status()``: the picks so far and their times. It is empty if there are none."""
        if name := self.fixed():
            return f"{name}: fixed by {self.variable}"
        groups: dict[str, list[_Outcome]] = {}
        for (device, needs_grad, _), outcome in self._outcomes.copy().items():
            if not (outcome.seconds or outcome.faults):
                continue  # A lone implementation has had no trial.
            groups.setdefault(f"timed on {device} {'with' if needs_grad else 'without'} gradients", []).append(outcome)
        return "; ".join(f"{label}: {self._summarise(outcomes)}" for label, outcomes in groups.items())

    def _summarise(self, outcomes: Sequence[_Outcome]) -> str:
        """Say how often each implementation won, its total time, and the faults of the first trial that had any."""
        wins = Counter(outcome.winner for outcome in outcomes)
        counts = " and ".join(f"{name} for {count}" for name, count in wins.most_common())
        totals = {name: sum(outcome.seconds.get(name, 0) for outcome in outcomes) for name in self.implementations}
        notes = [f"{name} {total * 1e3:.2f} ms" for name, total in totals.items() if total]
        notes += next((outcome.faults for outcome in outcomes if outcome.faults), [])
        if from_disk := sum(outcome.from_disk for outcome in outcomes):
            notes.append(f"{from_disk} read from {choices.cache_folder()}")
        return f"{counts} of {len(outcomes)} shapes ({', '.join(notes)})"

    def reset(self) -> None:
        """Forget every trial of this process. The choices on disk stay."""
        self._outcomes.clear()
        self._warned.clear()
