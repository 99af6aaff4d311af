"""Run a 3-D UNet over a tile slab by slab along Z, computing each plane of each feature map once.

A whole feature map never exists. Each layer keeps only the few planes that its next slab needs, so a tile can be many
times larger than one whose feature maps must fit, and far less of it is overlap.
"""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from careamics.models.unet import UNet
from torch import Tensor, nn

from mps_ops.images import Epilogue
from mps_ops.runtime import commit
from mps_ops.volumes import conv3d_with_epilogue

from ..._core.guard import why_not_stock
from .._network.geometry import Box, Geometry, conv_blocks, crop, last_block_input, relative_to
from .._upstream import interleave

# Takes the first plane and the one after the last, and returns them as (batch, channels, planes, height, width).
Compute = Callable[[int, int], Tensor]


class _FeatureMap:
    """Planes that are computed in order, when a reader first asks for them, and at most ``thickness`` at a time."""

    def __init__(self, compute: Compute, depth: int, thickness: int) -> None:
        self.depth, self.thickness = depth, thickness
        self._compute = compute
        self._done: int | None = None
        # For each reader, the first plane that it will read, and the slabs that it has yet to read, by their start.
        self._queues: list[tuple[int, collections.deque[tuple[int, Tensor]]]] = []

    def _advance(self, start: int, stop: int) -> None:
        """Compute up to ``stop``. The first call skips the planes before ``start``, which nothing needs."""
        self._done = start if self._done is None else self._done
        while (first := self._done) < stop:
            self._done = min(first + self.thickness, stop)
            slab = self._compute(first, self._done)
            commit(slab.device)
            for wanted_from, queue in self._queues:
                if self._done > wanted_from:
                    queue.append((first, slab))

    def reader(self, overlap: int = 0, wanted_from: int = 0) -> Compute:
        """Return a function that reads planes, and gives zeros for those outside the map.

        Args:
            overlap: Each read starts no more than this many planes before the end of the one before it.
            wanted_from: No read starts before this plane.
        """
        queue: collections.deque[tuple[int, Tensor]] = collections.deque()
        self._queues.append((wanted_from, queue))

        def read(start: int, stop: int) -> Tensor:
            self._advance(max(start, 0), min(stop, self.depth))
            parts = [slab[:, :, max(start - first, 0) : stop - first] for first, slab in queue if first < stop]
            if start < 0 or stop > self.depth:
                zeros = parts[0].new_zeros(*parts[0].shape[:2], 1, *parts[0].shape[3:])
                parts = [*[zeros] * -start, *parts, *[zeros] * (stop - self.depth)]
            planes = torch.cat(parts, 2) if len(parts) > 1 else parts[0].contiguous()
            while queue and queue[0][0] < stop - overlap:
                first, slab = queue.popleft()
                if stop - overlap < first + slab.shape[2]:
                    # A view would keep the whole slab alive.
                    queue.appendleft((stop - overlap, slab[:, :, stop - overlap - first :].clone()))
            return planes

        return read


def _block(source: _FeatureMap, block: Any) -> _FeatureMap:
    """Apply a block. The neighbouring planes take the place of the padding along Z."""
    is_relu = not why_not_stock(block.activation, (nn.ReLU,))

    def planes(read: Compute, conv: nn.Conv3d, epilogue: Epilogue, start: int, stop: int) -> Tensor:
        out = conv3d_with_epilogue(read(start - 1, stop + 1), conv.weight, (1, 1, 1), (0, 1, 1), conv.groups, epilogue)
        return out if is_relu else block.activation(out)

    for conv, norm in ((block.conv1, block.batch_norm1), (block.conv2, block.batch_norm2)):
        epilogue = Epilogue.of_bias(conv.bias)
        if block.use_batch_norm:
            mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
            epilogue = Epilogue(tensors=(norm.weight, norm.bias, mean, norm.running_var), eps=norm.eps)
        epilogue = epilogue._replace(activation="relu" if is_relu else "none")
        compute = functools.partial(planes, source.reader(overlap=2), conv, epilogue)
        source = _FeatureMap(compute, source.depth, source.thickness)
    return source


def _pooled(source: _FeatureMap, pool: nn.Module, blurs: bool) -> _FeatureMap:
    """Halve a map. N2V2's blur reaches a plane further, so it gets a pair more at each end, whose result is cut off."""
    margin = int(blurs)
    read = source.reader(overlap=4 * margin)

    def compute(start: int, stop: int) -> Tensor:
        first, last = max(start - margin, 0), min(stop + margin, source.depth // 2)
        return pool(read(2 * first, 2 * last))[:, :, start - first : stop - first]

    return _FeatureMap(compute, source.depth // 2, source.thickness // 2)


def _upsampled(source: _FeatureMap, upsample: nn.Module, area: Box = ()) -> Compute:
    """Return a function that computes planes of the doubled map, or of its part that ``area`` of Y and X gives."""
    read = source.reader(overlap=2)

    def compute(start: int, stop: int) -> Tensor:
        first, last = max((start - 1) // 2, 0), min(stop // 2 + 1, source.depth)
        doubled = upsample(crop(read(first, last), (slice(None), *area)).contiguous())
        return doubled[:, :, start - 2 * first : stop - 2 * first]

    return compute


def can_sweep(unet: UNet) -> bool:
    """Return whether a network of known geometry gives the same result in slabs."""
    norms = [norm for each in conv_blocks(unet) if each.use_batch_norm for norm in (each.batch_norm1, each.batch_norm2)]
    has_statistics = all(each is not None for norm in norms for each in (norm.weight, norm.bias, norm.running_var))
    return has_statistics and Geometry.of(unet).dimensions == 3 and not any(each.training for each in unet.modules())


def sweep(unet: UNet, x: Tensor, core: Box) -> Iterator[Tensor]:
    """Yield the ``core`` of ``unet(x)`` in slabs along Z. The last block runs only on what the core needs.

    Args:
        unet: A 3-D network without hooks, for which ``can_sweep`` holds.
        x: The input, of shape ``(batch, channels, Z, Y, X)``, with sides that the network takes.
        core: The part of the result to compute.
    """
    decoder, geometry = unet.decoder, Geometry.of(unet)
    coarse_box, fine_box = last_block_input(core, [length // 2 for length in x.shape[2:]])
    features = _FeatureMap(lambda start, stop: x[:, :, start:stop], x.shape[2], geometry.slab_planes)
    skips: list[Compute | None] = []
    for block, pool in zip(unet.encoder.encoder_blocks[::2], unet.encoder.encoder_blocks[1::2], strict=True):
        features = _block(features, block)
        if skips:
            skips.append(features.reader())
        else:  # N2V2 has no skip connection at the top level.
            skips.append(None if decoder.n2v2 else features.reader(wanted_from=fine_box[0].start))
        features = _pooled(features, pool, geometry.blurs)
    features = _block(features, decoder.bottleneck)

    def join(upsampled: Compute, skip: Compute | None, area: Box, start: int, stop: int) -> Tensor:
        if skip is None:
            return upsampled(start, stop)
        # The deeper levels come first, since they read further ahead in the maps that the skip connections share.
        deeper = upsampled(start, stop)
        return interleave(decoder, deeper, crop(skip(start, stop), (slice(None), *area)))

    for upsample, block in zip(decoder.decoder_blocks[::2], decoder.decoder_blocks[1::2], strict=True):
        skip = skips.pop()
        coarse_area, fine_area = ((), ()) if skips else (coarse_box[1:], fine_box[1:])
        compute = functools.partial(join, _upsampled(features, upsample, coarse_area), skip, fine_area)
        features = _block(_FeatureMap(compute, 2 * features.depth, 2 * features.thickness), block)

    read, kept_area = features.reader(), relative_to(core, fine_box)[1:]
    for start in range(core[0].start, core[0].stop, geometry.slab_planes):
        stop = min(start + geometry.slab_planes, core[0].stop)
        out = crop(unet.final_conv(read(start, stop)), (slice(None), *kept_area)).contiguous()
        yield unet.final_activation(out + crop(x, (slice(start, stop), *core[1:])) if unet.residual else out)
