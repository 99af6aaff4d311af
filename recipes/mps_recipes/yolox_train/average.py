"""The moving average of the weights."""

import torch
from torch import Tensor, nn
from yolox.utils import ModelEMA

# That of upstream's trainer, which is not the default of its class.
_DECAY = 0.9998


def _floats(model: nn.Module) -> list[Tensor]:
    return [tensor.view(-1) for tensor in model.state_dict().values() if tensor.is_floating_point()]


class Average(ModelEMA):
    """Upstream's average of one model, kept in one tensor: an update takes a few launches, not three per weight."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, _DECAY)
        self._sources = _floats(model)
        self._flat = torch.cat(self._sources)

    def restore(self, state: dict[str, Tensor], updates: int) -> None:
        self.ema.load_state_dict(state)
        self._flat, self.updates = torch.cat(_floats(self.ema)), updates

    def step(self) -> None:
        self.updates += 1
        decay = self.decay(self.updates)
        self._flat.mul_(decay).add_(torch.cat(self._sources).mul_(1 - decay))

    def model(self) -> nn.Module:
        targets = _floats(self.ema)
        for target, values in zip(targets, self._flat.split([len(target) for target in targets]), strict=True):
            target.copy_(values)
        return self.ema
