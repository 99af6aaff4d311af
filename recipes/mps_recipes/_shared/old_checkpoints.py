"""Bring what the recipes stored in format version 1 up to the current format. ``tests/released`` has a run of each."""

from pathlib import Path
from typing import Any

Checkpoint = dict[str, Any]


def upgrade_flywing(checkpoint: Checkpoint) -> Checkpoint:
    """Return the recipe's own entry in Lightning's checkpoint. Version 1 has none, so its losses are unknown."""
    if "mps_recipes" in checkpoint:
        return checkpoint["mps_recipes"]
    try:
        epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
    except KeyError as error:
        raise ValueError("Cannot resume: the checkpoint does not say how far its training got.") from error
    return {"settings": {}, "history": {"training": [None] * epochs, "validation": [None] * epochs}}


def upgrade_pointnet(checkpoint: Checkpoint) -> Checkpoint:
    """Version 1 holds only the weights, the labels and the number of epochs."""
    history = {name: [None] * checkpoint.get("epoch", 0) for name in ("loss", "held_out")}
    return {"settings": {}, "history": history, "optimizer": None} | checkpoint


def upgrade_yolox(checkpoint: Checkpoint) -> Checkpoint:
    """Version 1 did not score the starting weights."""
    return {"start": None} | checkpoint


def classes_to_resume(stored: list[str], classes: list[str]) -> list[str]:
    """Return the classes that suit a checkpoint of YOLOX. Earlier releases kept two categories of one name apart."""
    return stored if list(dict.fromkeys(stored)) == classes else classes


def lacks_slide_settings(signatures: Path, settings: Path) -> bool:
    """Return whether a run of cell2location is of version 1, which wrote its signatures but no file of settings."""
    return signatures.exists() and not settings.exists()


def min_counts_to_resume(min_counts: int, stored_locations: int, all_locations: int) -> int:
    """Return the filter of locations that suits a mapping's checkpoint. Version 1 mapped those without counts too."""
    return 0 if stored_locations == all_locations else min_counts
