"""Refuse bad images before upstream computes statistics from them, which it would keep."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from careamics.config.support import SupportedData
from careamics.dataset.factory import init_patch_extractor, select_image_stack_loader, select_patch_extractor_type

_ROLES = {"train_data": "training", "val_data": "validation", "pred_data": "input"}
# How much of an image that is not in memory is read at once.
_BLOCKS = {2: (4096, 4096), 3: (64, 512, 512)}


def _open(datamodule: Any, sources: Any, axes: str) -> Any:
    """Upstream's reader for the images, with one TIFF file in memory at a time."""
    kind = SupportedData(datamodule.config.data_type)
    in_memory = datamodule.config.in_memory and kind != SupportedData.TIFF
    loader = select_image_stack_loader(kind, in_memory, datamodule.loading)
    return init_patch_extractor(select_patch_extractor_type(kind, in_memory), loader, sources, axes)


def _name(role: str, reader: Any, index: int) -> str:
    source = str(reader.image_stacks[index].source)
    if source != "array":
        return f"The {role} image {source}"
    return f"The {role} array" + (f" at index {index}" if len(reader.image_stacks) > 1 else "")


def _blocks(reader: Any, index: int, channels: Sequence[int] | None) -> Iterator[tuple[int, Any, np.ndarray]]:
    """Each sample's number, and the corner and the values of each block of it."""
    stack = reader.image_stacks[index]
    samples, _, *shape = stack.data_shape
    whole, block = getattr(stack, "_data", None), _BLOCKS[len(shape)]
    for sample in range(samples):
        if isinstance(whole, np.ndarray) and channels is None:
            yield sample, [0] * len(shape), whole[sample]
            continue
        for corner in itertools.product(*map(range, [0] * len(shape), shape, block)):
            size = np.minimum(block, np.subtract(shape, corner)).tolist()
            yield sample, corner, reader.extract_channel_patch(index, sample, channels, corner, size)


def _check_values(role: str, reader: Any, channels: Sequence[int] | None, each_channel: bool) -> None:
    """One blank image among others is fine. Training needs contrast in ``each_channel``."""
    low, high = np.array(np.inf), np.array(-np.inf)
    for index, stack in enumerate(reader.image_stacks):
        if 0 in stack.data_shape:
            raise ValueError(f"{_name(role, reader, index)} is empty: its shape is {stack.original_data_shape}.")
        blocks = _blocks(reader, index, channels)
        while not (np.dtype(stack.data_dtype).kind in "biu" and (low < high).all()) and (found := next(blocks, None)):
            sample, corner, values = found
            spatial = tuple(range(1, values.ndim))
            low, high = np.minimum(low, values.min(spatial)), np.maximum(high, values.max(spatial))
            if not np.isfinite([low, high]).all():
                channel, *place = np.unravel_index(np.isfinite(values).argmin(), values.shape)
                raise ValueError(
                    f"{_name(role, reader, index)} has NaN or infinite values, which would spread through the "
                    f"network. One is at {'ZYX'[-len(place) :]} = {tuple(np.add(corner, place).tolist())} in sample "
                    f"{sample}, channel {channels[channel] if channels else channel}. "
                    "Replace them first, for example with numpy.nan_to_num."
                )
    flat = low == high
    if flat.all() or (each_channel and flat.any()):
        name = _name(role, reader, 0) if len(reader.image_stacks) == 1 else f"Every {role} image"
        first = int(flat.argmax())
        where = f" in channel {channels[first] if channels else first}" if len(flat) > 1 else ""
        raise ValueError(f"{name} is constant{where}: each value is {low[first]:g}, so there is nothing to restore.")


def _check_patch(role: str, reader: Any, patch: Sequence[int], axes: str) -> None:
    for index, (_, _, *shape) in enumerate(reader.shapes):
        labels = "ZYX"[-len(shape) :]
        if short := [axis for axis, size, length in zip(labels, patch, shape, strict=True) if size > length]:
            raise ValueError(
                f"{_name(role, reader, index)} is smaller than a patch along {' and '.join(short)}: with axes {axes} "
                f"its {labels} is {tuple(shape)}, and patch_size is {tuple(patch)}. "
                "Choose a smaller patch_size, or check the axes."
            )


def _check_pairs(role: str, inputs: Any, targets: Any) -> None:
    for index, (first, second) in enumerate(zip(inputs.shapes, targets.shapes, strict=False)):
        if (first[0], *first[2:]) != (second[0], *second[2:]):
            shapes = (reader.image_stacks[index].original_data_shape for reader in (inputs, targets))
            raise ValueError("{} has the shape {}, but its target has {}.".format(_name(role, inputs, index), *shapes))


def check_images(datamodule: Any, supervised: bool) -> None:
    config = datamodule.config
    for field, role in _ROLES.items():
        sources, targets = (getattr(datamodule._data, name, None) for name in (field, f"{field}_target"))
        if sources is None:
            continue
        inputs, training = _open(datamodule, sources, config.axes), role == "training"
        if role != "input":
            _check_patch(role, inputs, config.patching.patch_size, config.axes)
        _check_values(role, inputs, config.channels, each_channel=training)
        if targets is not None and supervised and role != "input":
            reader = _open(datamodule, targets, getattr(config, "target_axes", None) or config.axes)
            _check_pairs(role, inputs, reader)
            _check_values(f"{role} target", reader, None, each_channel=False)
