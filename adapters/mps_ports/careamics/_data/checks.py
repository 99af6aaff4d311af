"""Refuse bad images before upstream computes statistics from them, which it would keep in the configuration."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from careamics.config.support import SupportedData
from careamics.dataset.factory import init_patch_extractor, select_image_stack_loader, select_patch_extractor_type
from careamics.lightning.data import CareamicsDataModule

from ..._core.images.stacks import open_stack
from .._upstream import array_in_memory, image_sources

if TYPE_CHECKING:
    from careamics.dataset.patch_extractor import PatchExtractor

# The data module's fields that hold images, and what an error message calls those images.
_ROLES = {"train_data": "training", "val_data": "validation", "pred_data": "input"}
# How much to read at once of an image that is not in memory, by its number of spatial axes.
_BLOCK_SHAPES = {2: (4096, 4096), 3: (64, 512, 512)}


class _Block(NamedTuple):
    """A part of one sample of an image. Its values have the shape ``(channels, [Z], Y, X)``."""

    sample: int
    corner: Sequence[int]
    values: np.ndarray


def _check_tiff(path: Path) -> None:
    """Refuse a file of which upstream would read only a part, or a thumbnail."""
    with open_stack(path, path) as image:
        if not image.is_first:
            raise ValueError(
                "CAREamics would read only a thumbnail, one plane or another file's image in place of its stack. "
                "Save the stack alone, or give it as an array"
            )


def _open(datamodule: CareamicsDataModule, sources: Sequence[Any], axes: str) -> "PatchExtractor":
    """Return upstream's reader for the images, set to keep only one TIFF file in memory at a time."""
    data_type = SupportedData(datamodule.config.data_type)
    if data_type == SupportedData.TIFF:
        for path in sources:
            _check_tiff(path)
    in_memory = datamodule.config.in_memory and data_type != SupportedData.TIFF
    loader = select_image_stack_loader(data_type, in_memory, datamodule.loading)
    return init_patch_extractor(select_patch_extractor_type(data_type, in_memory), loader, sources, axes)


def _describe(role: str, reader: "PatchExtractor", index: int) -> str:
    """Name an image as the subject of an error message."""
    source = str(reader.image_stacks[index].source)
    if source != "array":
        return f"The {role} image {source}"
    return f"The {role} array" + (f" at index {index}" if len(reader.image_stacks) > 1 else "")


def _blocks(reader: "PatchExtractor", index: int, channels: Sequence[int] | None) -> Iterator[_Block]:
    """Read an image in blocks, or sample by sample without copying if it is already in memory."""
    stack = reader.image_stacks[index]
    samples, _, *shape = stack.data_shape
    array, block_shape = array_in_memory(stack), _BLOCK_SHAPES[len(shape)]
    starts = [range(0, length, side) for length, side in zip(shape, block_shape, strict=True)]
    for sample in range(samples):
        if isinstance(array, np.ndarray) and channels is None:
            yield _Block(sample, [0] * len(shape), array[sample])
            continue
        for corner in itertools.product(*starts):
            size = np.minimum(block_shape, np.subtract(shape, corner)).tolist()
            yield _Block(sample, corner, reader.extract_channel_patch(index, sample, channels, corner, size))


def _not_finite_error(image: str, block: _Block, channels: Sequence[int] | None) -> ValueError:
    """Return an error that gives the position of the block's first NaN or infinity."""
    channel, *offset = np.unravel_index(np.isfinite(block.values).argmin(), block.values.shape)
    position = tuple(np.add(block.corner, offset).tolist())
    return ValueError(
        f"{image} has NaN or infinite values, which would spread through the network. One is at "
        f"{'ZYX'[-len(position) :]} = {position} in sample {block.sample}, channel "
        f"{channels[channel] if channels else channel}. Replace them first, for example with numpy.nan_to_num."
    )


def _check_values(role: str, reader: "PatchExtractor", channels: Sequence[int] | None, each_channel: bool) -> None:
    """Refuse empty images, values that are not finite, and a set of images without any contrast.

    One blank image among others is fine. With ``each_channel``, every channel needs contrast in some image.
    """
    # Each channel's range over all the images so far.
    low, high = np.array(np.inf), np.array(-np.inf)
    for index, stack in enumerate(reader.image_stacks):
        if 0 in stack.data_shape:
            raise ValueError(f"{_describe(role, reader, index)} is empty: its shape is {stack.original_data_shape}.")
        is_integer = np.dtype(stack.data_dtype).kind in "biu"
        blocks = _blocks(reader, index, channels)
        # Integers are always finite, so they are read only until every channel has shown some contrast.
        while not (is_integer and (low < high).all()) and (block := next(blocks, None)):
            spatial_axes = tuple(range(1, block.values.ndim))
            low = np.minimum(low, block.values.min(spatial_axes))
            high = np.maximum(high, block.values.max(spatial_axes))
            if not np.isfinite([low, high]).all():
                raise _not_finite_error(_describe(role, reader, index), block, channels)
    is_constant = low == high
    if is_constant.all() or (each_channel and is_constant.any()):
        images = _describe(role, reader, 0) if len(reader.image_stacks) == 1 else f"Every {role} image"
        first = int(is_constant.argmax())
        where = f" in channel {channels[first] if channels else first}" if len(is_constant) > 1 else ""
        raise ValueError(f"{images} is constant{where}: each value is {low[first]:g}, so there is nothing to restore.")


def _check_patch_fits(role: str, reader: "PatchExtractor", patch_size: Sequence[int], axes: str) -> None:
    for index, (_, _, *shape) in enumerate(reader.shapes):
        labels = "ZYX"[-len(shape) :]
        too_short = [axis for axis, side, length in zip(labels, patch_size, shape, strict=True) if side > length]
        if too_short:
            raise ValueError(
                f"{_describe(role, reader, index)} is smaller than a patch along {' and '.join(too_short)}: with axes "
                f"{axes} its {labels} is {tuple(shape)}, and patch_size is {tuple(patch_size)}. "
                "Choose a smaller patch_size, or check the axes."
            )


def _check_target_shapes(role: str, inputs: "PatchExtractor", targets: "PatchExtractor") -> None:
    """Refuse a target that differs from its input in anything but the number of channels."""
    for index, (input_shape, target_shape) in enumerate(zip(inputs.shapes, targets.shapes, strict=False)):
        if (input_shape[0], *input_shape[2:]) != (target_shape[0], *target_shape[2:]):
            raise ValueError(
                f"{_describe(role, inputs, index)} has the shape {inputs.image_stacks[index].original_data_shape}, "
                f"but its target has {targets.image_stacks[index].original_data_shape}."
            )


def check_images(datamodule: CareamicsDataModule, supervised: bool) -> None:
    """Read the data module's images once, and refuse those that could not give a result.

    Args:
        datamodule: A data module for training or prediction, before its ``setup``.
        supervised: Whether the model learns from targets, which are then checked too.

    Raises:
        ValueError: If an image is empty, constant, not finite or smaller than a patch, or differs from its target,
            or a TIFF file is cut short or holds several images.
    """
    config = datamodule.config
    for field, role in _ROLES.items():
        sources = getattr(image_sources(datamodule), field, None)
        if sources is None:
            continue
        is_for_fitting = field != "pred_data"
        inputs = _open(datamodule, sources, config.axes)
        if is_for_fitting:
            _check_patch_fits(role, inputs, config.patching.patch_size, config.axes)
        _check_values(role, inputs, config.channels, each_channel=field == "train_data")
        target_sources = getattr(image_sources(datamodule), f"{field}_target", None)
        if is_for_fitting and supervised and target_sources is not None:
            targets = _open(datamodule, target_sources, getattr(config, "target_axes", None) or config.axes)
            _check_target_shapes(role, inputs, targets)
            _check_values(f"{role} target", targets, None, each_channel=False)
