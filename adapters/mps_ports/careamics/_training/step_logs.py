"""Log what upstream's training step logs, with only one host wait.

Left alone, Lightning uploads the learning rate in mid-step, and reads the loss back two or more times.
"""

from typing import Any

import torch
from careamics.lightning.modules import CAREamicsModule
from torch import Tensor

from ..._core.fallback import NotCovered, report_fallback
from ..._core.guard import why_not_stock
from ..._core.wrapping import Method
from .._upstream import running_hook


def _log_learning_rate(upstream: Method, module: CAREamicsModule, rate: float, options: dict[str, Any]) -> None:
    """Log the learning rate from the CPU, and only once in an epoch if it stays the same.

    Lightning keeps just its mean over the epoch, weighted by batch size, and each call is slow. So repeats are only
    counted. If the rate then changes, the skipped samples are logged in one call, and so is every later step.
    """
    # The epoch, its rate for as long as that is constant, and the number of samples that have not been logged.
    last_epoch, constant_rate, skipped_samples = vars(module).get("_steady_rate", (None, None, 0))
    epoch = module.current_epoch
    if epoch != last_epoch:
        vars(module)["_steady_rate"] = epoch, rate, 0
    elif rate == constant_rate:
        vars(module)["_steady_rate"] = epoch, rate, skipped_samples + options["batch_size"]
        return
    else:
        if skipped_samples:
            skipped_options = options | {"batch_size": skipped_samples}
            upstream(module, "learning_rate", torch.tensor(constant_rate, device="cpu"), **skipped_options)
        vars(module)["_steady_rate"] = epoch, None, 0
    upstream(module, "learning_rate", torch.tensor(rate, device="cpu"), **options)


def log(
    upstream: Method, module: CAREamicsModule, name: str, value: object, *arguments: object, **options: object
) -> None:
    """Stand in for ``LightningModule.log``. Only a training step's learning rate and loss on a GPU are changed."""
    try:
        in_gpu_step = module.device.type != "cpu" and not arguments and running_hook(module) == "training_step"
    except NotCovered as reason:
        report_fallback("careamics", "Logging the loss", reason)
        in_gpu_step = False
    is_epoch_mean = options.get("on_step") is False and options.get("batch_size") and "reduce_fx" not in options
    if in_gpu_step and is_epoch_mean and name == "learning_rate" and isinstance(value, float):
        _log_learning_rate(upstream, module, value, options)
        return
    if in_gpu_step and name == "train_loss" and isinstance(value, Tensor):
        # The loss is logged by our on_after_backward, so that must be the one that runs.
        is_ours = hasattr(module.on_after_backward, "_upstream")
        if (
            module.automatic_optimization
            and is_ours
            and not why_not_stock(module, (), ["on_after_backward"], hooks=False)
        ):
            vars(module)["_loss_to_log"] = value.detach(), options
            return
        report_fallback("careamics", "Logging the loss", "the module optimises manually or replaces on_after_backward")
    upstream(module, name, value, *arguments, **options)


def on_train_epoch_start(upstream: Method, module: CAREamicsModule) -> None:
    """Forget the last learning rate, which may come from an epoch with the same number in an earlier run."""
    vars(module).pop("_steady_rate", None)
    upstream(module)


def on_after_backward(upstream: Method, module: CAREamicsModule) -> None:
    """Log the loss that ``log`` held back. This is the step's one host wait, and its long work is queued by now."""
    if deferred := vars(module).pop("_loss_to_log", None):
        loss, options = deferred
        module.log("train_loss", loss.cpu(), **options)
    upstream(module)
