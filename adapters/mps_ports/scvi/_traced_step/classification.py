"""The three metrics that a semi-supervised plan logs in each step. torchmetrics' own read the labels on the host."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_CALIBRATION_BINS = 15


def multiclass_accuracy(predicted: Tensor, labels: Tensor, num_classes: int, average: str) -> Tensor:
    """Return the share of right predictions. Over all cells, the F1 score is that same number."""
    return (predicted == labels).float().mean()


def multiclass_calibration_error(scores: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Return the expected calibration error of probabilities or logits, of shape (cells, classes)."""
    are_probabilities = ((scores >= 0) & (scores <= 1)).all()
    confidence, predicted = torch.where(are_probabilities, scores, scores.softmax(1)).max(1)
    # A confidence of exactly 1 has a bin of its own.
    bins = torch.arange(_CALIBRATION_BINS + 1, device=scores.device).unsqueeze(1)
    is_in_bin = (confidence * _CALIBRATION_BINS).floor() == bins
    return (is_in_bin * ((predicted == labels).float() - confidence)).sum(1).abs().sum() / len(labels)


_FUNCTIONS = types.SimpleNamespace(
    multiclass_accuracy=multiclass_accuracy,
    multiclass_f1_score=multiclass_accuracy,
    multiclass_calibration_error=multiclass_calibration_error,
)


def with_traceable_metrics(method: Any) -> Callable[..., Any]:
    """Return a plan's ``compute_and_log_metrics``, with our functions in the place of those of torchmetrics."""
    if "tmf" not in method.__code__.co_names:
        return method
    names = method.__globals__ | {"tmf": types.SimpleNamespace(classification=_FUNCTIONS)}
    return types.FunctionType(method.__code__, names, method.__name__, method.__defaults__, method.__closure__)
