"""The state of a BatchNorm, as every kernel that includes one takes it."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

# As a momentum, this makes a batch's share in the running statistics ``1 / num_batches``.
CUMULATIVE_AVERAGE = -1.0


class BatchNormState(NamedTuple):
    """What one call of a BatchNorm reads and updates.

    Attributes:
        weight: The learned scale, of shape (channels,).
        bias: The learned shift, of shape (channels,).
        running_mean: Of shape (channels,), updated in place.
        running_var: Of shape (channels,), updated in place.
        num_batches: The batches tracked so far, as an int64 scalar. The ops on images count this batch themselves,
            and those on points expect it to be counted already.
        momentum: This batch's share in the running statistics. The ops on points also take ``CUMULATIVE_AVERAGE``.
        eps: What is added to the variance.
        use_batch_stats: Whether to normalise by this batch's statistics instead of the running ones.
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    num_batches: Tensor
    momentum: float
    eps: float
    use_batch_stats: bool

    @classmethod
    def with_defaults(
        cls, x: Tensor, use_batch_stats: bool = False, momentum: float = 0.0, eps: float = 0.0, **tensors: Tensor | None
    ) -> Self:
        """Return a state for ``x``, of shape (rows, channels), with neutral values for tensors not given or None.

        A kernel cannot be given None. With ``x`` as the only argument, the state leaves its input unchanged.
        """
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        if len(given) < 5:
            zeros, ones, one = x.new_zeros(x.shape[1]), x.new_ones(x.shape[1]), x.new_ones((), dtype=torch.int64)
            neutral = {"weight": ones, "bias": zeros, "num_batches": one, "running_mean": zeros, "running_var": ones}
            given = neutral | given
        return cls(**given, use_batch_stats=use_batch_stats, momentum=momentum, eps=eps)

    def buffers(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the running mean, the running variance and the number of batches."""
        return self.running_mean, self.running_var, self.num_batches
