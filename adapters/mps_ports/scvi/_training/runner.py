"""The runner that chooses between a model's fused step and upstream's."""

import contextlib
from typing import Any

from lightning.pytorch.utilities import rank_zero_only
from scvi.train import TrainRunner

from ..._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from .._upstream.lightning import require_counters
from .._upstream.scvi_tools import require_loop_names
from .loop import installed
from .step import Step


class StepRunner(TrainRunner):
    """scvi-tools' runner, which takes a fused step wherever that covers the run. A subclass makes the step.

    Args:
        fused: False keeps upstream's step. ``train`` passes it on with the trainer's options.

    Attributes:
        work: What warnings and ``status()`` call the run.
        step: The run's step, or None if it takes upstream's.
    """

    work = "Training"
    step: Step | None = None

    def __init__(self, *args: Any, fused: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fused, self._has_updated_history = fused, False

    def _make_step(self) -> Step:
        """Return the step for this run's plan and splitter, or raise ``NotCovered`` and leave them as they were."""
        raise NotImplementedError

    def _fall_back(self, reason: NotCovered) -> None:
        """Say why the run takes upstream's step, unless the user has asked for that."""
        if self._fused:
            report_fallback("scvi", self.work, reason)

    def _prepare(self) -> None:
        """Choose the path, before any long work."""
        try:
            require_covered(self._fused, "it was given fused=False")
            require_covered(self.trainer.precision == "32-true", f"its precision is {self.trainer.precision}")
            require_counters(self.trainer)
            require_loop_names(self.data_splitter)
            self.step = self._make_step()
            if self.step.fast_path:
                report_fast_path("scvi", self.work, self.step.fast_path)
        except NotCovered as reason:
            self._fall_back(reason)
        if self.step and getattr(self, "ckpt_path", None):
            # Lightning's checkpoint counts single minibatches.
            self.step.whole_epochs = False

    def __call__(self) -> None:
        self._prepare()
        with installed(self.step, self.trainer) if self.step else contextlib.nullcontext():
            if self.trainer.world_size > 1:
                super().__call__()
            else:
                self._train_alone()

    def _update_history(self) -> None:
        """Upstream calls this first after the trainer has finished. Older releases do not, after an exception."""
        self._has_updated_history = True
        super()._update_history()

    def _train_alone(self) -> None:
        """Train in this process only, which keeps its own history even if a launcher has given it a rank above 0."""
        rank, rank_zero_only.rank = rank_zero_only.rank, 0
        try:
            super().__call__()
        except BaseException:
            if self.trainer.global_step:
                self._leave_model_whole()
            raise
        finally:
            rank_zero_only.rank = rank

    def _leave_model_whole(self) -> None:
        """After Ctrl-C or an error, leave the model as at the end of a run. With NaN in it, it is not trained."""
        if not self._has_updated_history:
            self._update_history()
        model = self.model
        for name, part in (("train", "train"), ("validation", "val"), ("test", "test")):
            setattr(model, f"{name}_indices", getattr(self.data_splitter, f"{part}_idx", None))
        model.trainer = self.trainer
        model.module.eval()
        model.to_device(self.device)
        model.is_trained_ = all(parameter.sum().isfinite() for parameter in model.module.parameters())
