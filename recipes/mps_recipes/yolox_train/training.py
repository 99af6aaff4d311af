"""The steps of upstream's trainer, which itself runs on CUDA only."""

import math
import random
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from tqdm import tqdm
from yolox.config import YoloxConfig

from .average import Average
from .data import Batches, Images

LOSSES = ("total_loss", "iou_loss", "conf_loss", "cls_loss", "l1_loss")
_STEPS_PER_SIZE = 10


class Trainer:
    def __init__(
        self, model: nn.Module, config: YoloxConfig, images: Images, *, batch_size: int, workers: int, seed: int
    ) -> None:
        self.model: Any = model
        self._config, self._seed = config, seed
        self._batches = Batches(images, config, batch_size, workers)
        self._steps = self._batches.steps
        self._device = next(model.parameters()).device
        self._optimizer = config.get_optimizer(batch_size)
        self._schedule = config.get_lr_scheduler(config.basic_lr_per_img * batch_size, self._steps)
        self.average = Average(model)

    def uses_mosaic(self, epoch: int) -> bool:
        """``epoch`` counts from 0. As upstream, it stops one epoch before the last ``no_aug_epochs``."""
        return epoch + 1 < self._config.max_epoch - self._config.no_aug_epochs

    def _size(self, step: int) -> tuple[int, int]:
        (height, width), reach = self._config.input_size, self._config.multiscale_range
        if step < _STEPS_PER_SIZE:
            return height, width
        limits = self._config.random_size or (height // 32 - reach, height // 32 + reach)
        cells = random.Random(f"{self._seed} {step // _STEPS_PER_SIZE}").randint(*limits)
        return 32 * cells, 32 * max(cells * width // height, 1)

    def step(self, number: int, images: Tensor, labels: Tensor) -> Tensor:
        """Learn from one batch, and return its losses without waiting for them."""
        images, labels = self._config.preprocess(images.to(self._device).float(), labels, self._size(number))
        for group in self._optimizer.param_groups:
            group["lr"] = self._schedule.update_lr(number)
        losses = self.model(images, labels.to(self._device))
        self._optimizer.zero_grad()
        losses["total_loss"].backward()
        self._optimizer.step()
        self.average.step()
        return torch.stack(
            [losses[name].detach() if torch.is_tensor(losses[name]) else images.new_zeros(()) for name in LOSSES]
        )

    def epoch(self, epoch: int) -> dict[str, float]:
        """Train for one epoch, and return its mean losses."""
        mosaic = self.uses_mosaic(epoch)
        self.model.train().head.use_l1 = not mosaic
        batches = self._batches.epoch((self._seed, epoch), mosaic)
        total = torch.zeros(len(LOSSES), device=self._device)
        progress = tqdm(batches, f"Epoch {epoch + 1}", leave=False, disable=None)
        for number, (images, labels) in enumerate(progress, epoch * self._steps):
            total += self.step(number, images, labels)
        means = dict(zip(LOSSES, (total / self._steps).tolist(), strict=True))
        if not math.isfinite(means["total_loss"]):
            raise FloatingPointError(
                f"The loss became {means['total_loss']} in epoch {epoch + 1}. Earlier checkpoints are untouched."
            )
        return means

    def state(self) -> dict[str, Any]:
        """Upstream's ``model`` is the average. ``trained`` adds the weights that training goes on from."""
        parts = {"model": self.average.model(), "trained": self.model, "optimizer": self._optimizer}
        state = tree_map_only(Tensor, Tensor.cpu, {name: part.state_dict() for name, part in parts.items()})
        if not all(tensor.isfinite().all() for tensor in state["trained"].values()):
            raise FloatingPointError("The weights are no longer finite. Earlier checkpoints are untouched.")
        return state

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.model.load_state_dict(checkpoint["trained"])
        self._optimizer.load_state_dict(checkpoint["optimizer"])
        self.average.restore(checkpoint["model"], checkpoint["start_epoch"] * self._steps)
