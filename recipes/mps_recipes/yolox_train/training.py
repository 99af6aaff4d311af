"""A training loop with the steps of upstream's trainer, which runs only on CUDA."""

import copy
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from yolox.config import YoloxConfig

from mps_ops.runtime import map_ahead
from mps_ports.yolox import Frame, letterbox

from .average import Average
from .batch_norm import recompute_statistics
from .data import Batches
from .images import Images

LOSSES = ("total_loss", "iou_loss", "conf_loss", "cls_loss", "l1_loss")
# As in upstream, the input's size changes after this many steps.
_STEPS_PER_SIZE = 10
_IMAGES_FOR_STATISTICS = 256


class Trainer:
    """Trains a model with upstream's augmentation, input sizes, optimizer, schedule and EMA.

    Args:
        model: The ported model that ``config`` built, on its device. Parameters that need no gradient are frozen.
        config: Upstream's configuration.
        images: The training images.
        batch_size: The number of images in a step. The learning rate is proportional to it.
        workers: The number of processes that load images.
        seed: The seed of the samples and the input sizes.
        max_grad_norm: The norm to which each step's gradient is clipped. The default is upstream's: no clipping.
        fine_tuning: Whether the model starts from trained weights. Its learning rate then falls until nearly the end,
            and its epochs without mosaic have the input size at which it is evaluated.

    Attributes:
        model: The model in training.
        average: The EMA of its weights.
        steps_per_epoch: The number of batches in an epoch.
    """

    def __init__(
        self,
        model: nn.Module,
        config: YoloxConfig,
        images: Images,
        *,
        batch_size: int,
        workers: int,
        seed: int,
        max_grad_norm: float | None = None,
        fine_tuning: bool = False,
    ) -> None:
        self.model: Any = model
        self._config, self._seed, self._max_grad_norm = config, seed, max_grad_norm
        self._batches = Batches(images, config, batch_size, workers)
        # The running loader, by the epoch that it gives next.
        self._loading: dict[int, Iterator[list[Tensor]]] = {}
        self.steps_per_epoch = self._batches.steps
        self._device = next(model.parameters()).device
        self._optimizer = config.get_optimizer(batch_size)
        schedule_config = copy.copy(config)
        if fine_tuning:
            # Upstream keeps the lowest rate through the epochs without mosaic, which are half of a short run.
            schedule_config.no_aug_epochs = min(config.no_aug_epochs, config.max_epoch // 20)
        self._schedule = schedule_config.get_lr_scheduler(config.basic_lr_per_img * batch_size, self.steps_per_epoch)
        self._images, self._batch_size, self._fine_tuning = images, batch_size, fine_tuning
        self._norms = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.BatchNorm2d)}
        self.average = Average(model)

    def uses_mosaic(self, epoch: int) -> bool:
        """Return whether an epoch, counted from 0, uses mosaic.

        As in upstream, mosaic stops one epoch before the last ``no_aug_epochs`` begin.
        """
        return epoch + 1 < self._config.max_epoch - self._config.no_aug_epochs

    def _input_size(self, step: int) -> tuple[int, int]:
        """Return a step's random height and width. They depend only on the seed and the step, so a run can resume."""
        height, width = self._config.input_size
        if step < _STEPS_PER_SIZE or (self._fine_tuning and not self.uses_mosaic(step // self.steps_per_epoch)):
            return height, width
        # Upstream gives the range of heights in cells of 32 pixels.
        spread = self._config.multiscale_range
        min_cells, max_cells = self._config.random_size or (height // 32 - spread, height // 32 + spread)
        cells = random.Random(f"{self._seed} {step // _STEPS_PER_SIZE}").randint(min_cells, max_cells)
        return 32 * cells, 32 * max(cells * width // height, 1)

    def step(self, number: int, images: Tensor, labels: Tensor) -> Tensor:
        """Learn from one batch.

        Args:
            number: The step's number in the whole run, counted from 0.
            images: Shape ``(batch_size, 3, height, width)``, on the CPU.
            labels: Shape ``(batch_size, boxes, 5)``, on the CPU.

        Returns:
            The losses named in ``LOSSES``, of shape ``(5,)``. They stay on the device, so that the host need not wait.
        """
        images, labels = self._config.preprocess(images.to(self._device).float(), labels, self._input_size(number))
        for group in self._optimizer.param_groups:
            group["lr"] = self._schedule.update_lr(number)
        losses = self.model(images, labels.to(self._device))
        self._optimizer.zero_grad()
        losses["total_loss"].backward()
        if self._max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self._max_grad_norm)
        self._optimizer.step()
        self.average.step()
        # While the L1 loss is off, the head gives the number 0.0 for it.
        return torch.stack(
            [losses[name].detach() if torch.is_tensor(losses[name]) else images.new_zeros(()) for name in LOSSES]
        )

    def epoch(self, epoch: int, after_step: Callable[[], object] = lambda: None) -> dict[str, float]:
        """Train for one epoch.

        Args:
            epoch: The epoch's number, counted from 0.
            after_step: Called after each step, to advance a progress bar.

        Returns:
            The epoch's mean of each loss in ``LOSSES``.

        Raises:
            FloatingPointError: If the loss is not finite.
        """
        mosaic = self.uses_mosaic(epoch)
        self.model.train().head.use_l1 = not mosaic
        # A frozen layer keeps its statistics too.
        for layer in self._norms.values():
            layer.train(layer.weight.requires_grad)
        loader, self._loading = self._loading.get(epoch), {}
        if loader is None:
            numbers = range(epoch, max(self._config.max_epoch, epoch + 1))
            loader = self._batches.of_epochs([((self._seed, number), self.uses_mosaic(number)) for number in numbers])
        batches = itertools.islice(loader, self.steps_per_epoch)
        total = torch.zeros(len(LOSSES), device=self._device)
        for number, (images, labels) in enumerate(batches, epoch * self.steps_per_epoch):
            total += self.step(number, images, labels)
            after_step()
        if epoch + 1 < self._config.max_epoch:
            self._loading = {epoch + 1: loader}
        means = dict(zip(LOSSES, (total / self.steps_per_epoch).tolist(), strict=True))
        if not math.isfinite(means["total_loss"]):
            raise FloatingPointError(
                f"The loss became {means['total_loss']} in epoch {epoch + 1}. Earlier checkpoints are untouched. "
                "Try a lower --lr."
            )
        return means

    def _plain_batches(self) -> Iterator[Tensor]:
        """Yield a fixed sample of the training images as evaluation would see them, in full batches on the device."""
        order = np.random.default_rng(self._seed).permutation(len(self._images))[:_IMAGES_FOR_STATISTICS]
        steps = math.ceil(len(order) / self._batch_size)

        def read(frame: Frame) -> np.ndarray:
            return letterbox(frame.read(), self._images.size, frame.full_size)[0]

        frames = self._images.frames(np.resize(order, steps * self._batch_size).tolist())
        canvases = map_ahead(read, frames, self._batch_size, share=Frame.share)
        while pixels := list(itertools.islice(canvases, self._batch_size)):
            yield torch.from_numpy(np.stack(pixels)).to(self._device).float()

    def recompute_statistics(self) -> None:
        """Give the EMA the BatchNorm statistics that its own weights have on the training images."""
        averaged = self.average.model()
        trained = (name for name, layer in self._norms.items() if layer.weight.requires_grad)
        layers = [cast(nn.BatchNorm2d, averaged.get_submodule(name)) for name in trained]
        recompute_statistics(averaged, layers, self._plain_batches())
        self.average.adopt_changes()

    def state(self) -> dict[str, Any]:
        """Return the state dicts for a checkpoint, on the CPU.

        As in upstream's checkpoints, ``"model"`` is the EMA and ``"optimizer"`` the optimizer. We add ``"trained"``,
        the weights from which training continues.

        Raises:
            FloatingPointError: If a weight is not finite.
        """
        parts = {"model": self.average.model(), "trained": self.model, "optimizer": self._optimizer}
        state = tree_map_only(Tensor, Tensor.cpu, {name: part.state_dict() for name, part in parts.items()})
        if not all(tensor.isfinite().all() for tensor in state["trained"].values()):
            raise FloatingPointError("The weights turned NaN. Earlier checkpoints are untouched. Try a lower --lr.")
        return state

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Continue from a checkpoint that holds ``state()`` and, as ``"start_epoch"``, the epochs finished."""
        self.model.load_state_dict(checkpoint["trained"])
        self._optimizer.load_state_dict(checkpoint["optimizer"])
        self.average.restore(checkpoint["model"], checkpoint["start_epoch"] * self.steps_per_epoch)
