"""One model across several processes, each of which trains its own rows.

Lightning starts the processes and connects them. The whole module stays on each one's host, and only the process's own
counts and local sites go to its device. A step sums the global sites' gradients and the loss, and so every process
makes the same update to those sites.
"""

import contextlib
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scvi.model.base import BaseModelClass
from torch import distributed

from mps_ops import svi

from ...._core.fallback import NotCovered, require_covered
from ..._saved_model import read_saved_model
from ..._training.callbacks import CallbackAccess
from ..._training.history import logged_history
from ..._upstream.lightning import start_method
from ..description import describe
from .processes import Processes
from .step import METRIC, Cell2locationStep, prepare_fit


def refusal(reason: NotCovered | str) -> ValueError:
    """Return the error for a run across processes that would need Pyro, where each would train a model of its own."""
    return ValueError(
        f"Several processes cannot train this as one model, because {reason}. Only the fused step shares a model, "
        'so change that, or train in one process: pass strategy="auto" and device=1.'
    )


class Outcome(NamedTuple):
    """How a run ended, which is the same in all its processes."""

    history: dict[str, pd.DataFrame]
    failed_epoch: int | None
    # The signal that stopped the run, or 0.
    signal_number: int


def _is_main_thread() -> bool:
    """Return whether this thread may set signal handlers."""
    return threading.current_thread() is threading.main_thread()


class DistributedStep(Cell2locationStep):
    """The fused step on this process's rows. Its other arguments are those of ``Cell2locationStep``.

    Args:
        model: The whole model, on the host.
        must_match: Values that all processes must have alike. Each key says what it means if they do not.

    Attributes:
        outcome: How the run ended, once it has.
    """

    def __init__(self, *arguments: Any, model: BaseModelClass, must_match: Mapping[str, object]) -> None:
        super().__init__(*arguments)
        self.start = self._start_own_rows
        self._model, self._must_match = model, must_match
        self._signal_number = 0
        self._result_file: Path | None = None
        self.outcome: Outcome | None = None

    def note_signal(self, number: int, _frame: object = None) -> None:
        """Handle Ctrl-C or SIGTERM by stopping all processes after the same step."""
        self._signal_number = number

    def setup(self, stage: str) -> None:
        """Check that the processes run the same job, and give each its rows."""
        super().setup(stage)
        if start_method(self.trainer.strategy) == "fork":
            # OpenMP's threads do not survive a fork, and a process that waits for them hangs.
            torch.set_num_threads(1)
        self._processes = Processes(self._model.adata.n_obs)
        if differences := self._processes.differences(self._must_match):
            raise ValueError(f"The processes cannot train one model, because {differences[0]}.")
        own_rows = self._processes.own_rows
        self._own = describe(self._model, self.trainer.strategy.root_device, rows=own_rows)
        self.rows.seed = self._processes.from_first(self.rows.seed)
        self.rows.keep_only(own_rows, self._own)

    def _start_own_rows(self, optimiser: svi.Optimiser) -> svi.Fit:
        step_rows, processes = min(self.rows.rows, len(self._own.keys)), self._processes
        share = processes.own_rows, 1 / processes.count
        try:
            start = prepare_fit(self._model, self._own, step_rows, self.plan.scale_elbo, self.reads_late, *share)
        except NotCovered as reason:
            raise refusal(reason) from None
        return start(optimiser)

    def _load_state(self, fit: svi.Fit) -> None:
        state, scatter = fit.state, self._processes.scatter
        if self._result_file:
            # Spawned processes are handed the parameters in memory that they all share with their parent.
            self._guide.separate()
        scatter(self._guide.parameters, self._own, state.previous)
        fit.set_parameters(state.previous)
        state.steps = self._adam.steps
        if state.steps:
            for tensors, matrix in zip(self._adam.moments(), (state.first_moments, state.second_moments), strict=True):
                scatter(tensors, self._own, matrix)
        self._noted_parameters = self._parameter_versions()

    def on_train_start(self) -> None:
        # Lightning's own handlers would stop the processes at different steps. It restores the earlier ones.
        if _is_main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self.note_signal)
        super().on_train_start()
        self._shared_generator = torch.Generator()
        self._agree()

    def _seed_noise(self, seed: int) -> None:
        self._shared_generator.manual_seed(seed)
        self._generator.manual_seed(int(np.random.default_rng([seed, self._processes.rank]).integers(2**63)))

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        if not self.reads_late:
            self._agree()

    def _draw_noise(self, fit: svi.Fit) -> None:
        """Draw the global sites' noise on the host, since one seed gives different numbers on different GPUs."""
        local, shared = fit.state.noise.tensor_split([self._own.local_size])
        local.normal_(generator=self._generator)
        shared.copy_(torch.randn(len(shared), generator=self._shared_generator))

    def _step(self, fit: svi.Fit, minibatch: svi.Minibatch) -> None:
        fit.compute_gradient(minibatch)
        distributed.all_reduce(fit.gradient.shared)
        fit.update()

    def _parameter_versions(self) -> list[tuple[int, int]]:
        """Return a value that changes whenever a parameter is given new memory or is written to."""
        return [(parameter.data_ptr(), parameter._version) for parameter in self._guide.parameters]

    def follow_callbacks(self) -> None:
        """Follow a callback that has set the learning rate, and refuse any other change."""
        if self._fit and not self.reads_late:
            try:
                self._check_callbacks_changes(self._fit)
                require_covered(self._parameter_versions() == self._noted_parameters, "a callback has set a parameter")
            except NotCovered as reason:
                raise refusal(reason) from None

    def _agree(self) -> None:
        """Stop all processes if any of them has been told to stop."""
        settings = 0 if self.reads_late else hash(self._adam.settings())
        own = [self._signal_number, self.trainer.should_stop, settings, -settings]
        number, should_stop, largest, minus_smallest = self._processes.largest(own)
        if largest != -minus_smallest:
            raise ValueError("A callback has set the optimiser's settings in some processes only. Set them in all.")
        if number:
            self._signal_number = number
            # Lightning would ignore the request to stop until these are reached.
            self.trainer.fit_loop.min_epochs = self.trainer.fit_loop.epoch_loop.min_steps = 0
        self.trainer.should_stop = bool(number or should_stop)

    def on_train_batch_end(self, *_: object) -> None:
        self._agree()

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        if not self.reads_late:
            self._agree()

    def log(self, *arguments: Any, **options: Any) -> None:
        """Spare the loss Lightning's warning about values that may differ between the processes."""
        if arguments[:1] == (METRIC,):
            options["sync_dist"] = True
        self.upstream.log(*arguments, **options)

    def in_any_process(self, condition: bool) -> bool:
        return bool(self._processes.largest([condition])[0])

    def before_callbacks_see_an_epoch(self) -> None:
        if self._fit and self._access is CallbackAccess.MODEL:
            self._processes.gather(self._guide.parameters, self._own, self._fit.state.parameters)

    def collect(self) -> None:
        if not self._fit:
            return
        state = self._fit.state
        self._processes.gather(self._guide.parameters, self._own, state.parameters)
        # The old moments are freed before the new ones are made.
        self._adam.forget()
        self._adam.view(*torch.empty(2, 2, self._guide.description.size))
        for tensors, matrix in zip(self._adam.moments(), (state.first_moments, state.second_moments), strict=True):
            self._processes.gather(tensors, self._own, matrix)
        self._adam.set_steps(state.steps)

    def _tell_steps(self, fit: svi.Fit) -> None:
        """Leave Pyro's optimiser as it is, since its moments are brought up to date only by ``collect``."""

    def finish(self) -> None:
        self.catch_up()
        self.collect()
        self._fit = None

    def abandon(self) -> None:
        """Leave the module as it was last collected, since the other processes may be gone."""
        self._fit = None

    def on_fit_end(self) -> None:
        """Share the outcome, and leave the result for the parent if Lightning has forked or spawned this process."""
        own = Outcome(logged_history(self.trainer), self._guard.failed_epoch, self._signal_number)
        self.outcome = self._processes.from_first(own)
        if self._result_file and self.trainer.local_rank == 0:
            moments = [self._guide.joined(tensors) for tensors in self._adam.moments()] if self._adam.steps else []
            learnt = self._guide.joined(), moments, self._adam.steps
            torch.save({"outcome": tuple(self.outcome), "learnt": learnt}, self._result_file)
        # No process goes on before the last checkpoint is in place.
        self._processes.close()
        del self._processes, self._own

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Keep from Lightning what it must not move or send to the processes."""
        plan, stack = self.plan, contextlib.ExitStack()
        # As a submodule it would be moved to every device, and torch's DDP would broadcast it.
        vars(plan)["module"] = plan._modules.pop("module")
        stack.callback(setattr, plan, "module", plan.module)
        # These hold lambdas, which a spawned process cannot be sent. Only a step through Pyro uses them.
        stack.callback(vars(plan).update, {name: vars(plan).pop(name) for name in ("scale_fn", "block_fn", "svi")})
        # A spawned process is sent the model, and the trainer of an earlier run cannot be pickled.
        vars(self._model).pop("trainer", None)
        return stack

    @contextlib.contextmanager
    def as_parent(self, send_signal: Callable[[int], None]) -> Iterator[None]:
        """Wait in the block for processes that Lightning forks or spawns, and pass the first Ctrl-C on to them.

        Args:
            send_signal: Sends a signal to all the processes.
        """
        previous = signal.getsignal(signal.SIGINT)

        def pass_on(number: int, _frame: object) -> None:
            signal.signal(number, previous)
            # A forked process has this handler too, until it starts training.
            self.note_signal(number)
            send_signal(number)

        with contextlib.ExitStack() as cleanup:
            self._result_file = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "result.pt"
            if _is_main_thread():
                signal.signal(signal.SIGINT, pass_on)
                cleanup.callback(signal.signal, signal.SIGINT, previous)
            yield

    def take_result(self) -> Outcome | None:
        """Return the outcome, or None if the run failed. In a parent, first give the model what its children learnt."""
        if self.outcome is None and self._result_file and self._result_file.exists():
            result = read_saved_model(self._result_file)
            self.outcome = Outcome(*result["outcome"])
            parameters, moments, steps = result["learnt"]
            self._guide.view(parameters)
            self._guide.separate()
            if steps:
                self._adam.view(*moments)
                self._adam.set_steps(steps)
        return self.outcome

    def raise_if_stopped(self) -> None:
        """Raise in the caller whatever stopped the processes early, or tell the guard, which raises later."""
        if self.outcome is None:
            raise RuntimeError("The processes ended without a result.")
        self._guard.failed_epoch = self.outcome.failed_epoch
        if self.outcome.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        if self.outcome.signal_number:
            raise SystemExit(128 + self.outcome.signal_number)
