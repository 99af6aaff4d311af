"""Pair a dataset's classes with those that some weights know."""

import unicodedata

import torch
from torch import Tensor, nn
from yolox.data.datasets import COCO_CLASSES

_CLASS_LAYERS = "head.cls_preds."


def known_names(saved_names: list[str] | None, n_classes: int) -> list[str]:
    """Return the names of some weights' classes: those saved with them, or COCO's, or none if the count is not 80."""
    return saved_names or (list(COCO_CLASSES) if n_classes == len(COCO_CLASSES) else [])


def comparable(name: str) -> str:
    """Return the same text for names that differ only in case, in spacing or in how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def pair_classes(names: list[str], known: list[str], n_known: int) -> dict[int, int]:
    """Return the index of the weights' class for each of a dataset's classes that has one.

    Classes are paired by name: exactly, or else as ``comparable``. If there are as many on each side, and no shared
    name is at another position, the rest are taken as renamed, and are paired by position.

    Args:
        names: The dataset's classes.
        known: The names of the weights' classes, or an empty list.
        n_known: The number of the weights' classes.
    """
    positions = {comparable(name): index for index, name in enumerate(known)}
    positions |= {name: index for index, name in enumerate(known)}
    found = {label: positions.get(name, positions.get(comparable(name))) for label, name in enumerate(names)}
    pairs = {label: index for label, index in found.items() if index is not None}
    if names == known or (len(names) == n_known and all(label == index for label, index in pairs.items())):
        return {label: label for label in range(n_known)}
    return pairs


def with_classes(state: dict[str, Tensor], untrained: nn.Module, pairs: dict[int, int]) -> dict[str, Tensor]:
    """Return weights for the classes of ``untrained``. A paired class keeps what ``state`` has learnt about it."""
    labels, indices = (torch.tensor(list(part), dtype=torch.int64) for part in (pairs, pairs.values()))
    layers = {key: value.clone() for key, value in untrained.state_dict().items() if key.startswith(_CLASS_LAYERS)}
    # A layer that is missing or has another width stays as it is, so that loading the weights reports it.
    for key, value in layers.items():
        if key in state and state[key].shape[1:] == value.shape[1:]:
            value[labels] = state[key][indices].to(value.dtype)
            state = state | {key: value}
    return state
