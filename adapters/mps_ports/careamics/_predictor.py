"""The UNet's prediction for an input of any shape, within the device's memory."""

import copy
import itertools
import logging
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from . import _memory
from ._compat import UNet
from ._port import port
from ._tiles import Box, Geometry, intersection, lengths, relative

_LOG = logging.getLogger("mps_ports")
# The last block needs about this many times the memory, per voxel, that is left for it.
_LAST_BLOCK_COST = 2.5


def can_plan(network: nn.Module) -> bool:
    """Only upstream's own network has a known receptive field."""
    return type(network) is UNet


def _is_watched(*modules: nn.Module) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


@torch.no_grad()
def _folded(unet: nn.Module) -> Any:
    """A copy with each BatchNorm folded into the convolution before it."""
    shared = {id(tensor): tensor for tensor in itertools.chain(unet.parameters(), unet.buffers())}
    twin: Any = copy.deepcopy(unet, shared)
    for block in [*twin.encoder.encoder_blocks[::2], twin.decoder.bottleneck, *twin.decoder.decoder_blocks[1::2]]:
        if _is_watched(*block.children()):
            continue
        if type(block.activation) is nn.ReLU:
            block.activation.inplace = True
        pairs = (block.conv1, block.batch_norm1), (block.conv2, block.batch_norm2)
        if block.use_batch_norm and not any(norm.training or norm.running_var is None for _, norm in pairs):
            block.use_batch_norm = False
            for conv, norm in pairs:
                statistics = norm.running_mean, norm.running_var, norm.eps
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, *statistics, norm.weight, norm.bias
                )
    return twin


def _crop(x: Tensor, box: Box) -> Tensor:
    return x[slice(None), slice(None), *box]


def _mirrored(x: Tensor, geometry: Geometry) -> Tensor:
    """Extend each axis to a length that the network takes, by the image's mirror image."""
    for axis in range(2, x.dim()):
        while missing := geometry.padded(x.shape[axis]) - x.shape[axis]:
            count = min(missing, x.shape[axis])
            x = torch.cat([x, x.narrow(axis, -count, count).flip(axis)], axis)
    return x.contiguous()


class Predictor:
    """Stands in for a UNet in evaluation. Its input may be on the host, and its result is there if it is large."""

    def __init__(self, unet: Any) -> None:
        self._device = unet.final_conv.weight.device
        self._geometry = Geometry.of(unet)
        self._voxels = _memory.most_voxels(unet, self._device)
        self._unet = port(_folded(unet))
        self._cached_for: object = None

    def __call__(self, x: Tensor, keep: Box | None = None) -> Tensor:
        """The part ``keep`` of the result. On running out of memory, it tries again with smaller tiles."""
        keep = keep or tuple(slice(0, length) for length in x.shape[2:])
        while True:
            size = _memory.tile_size(self._unet, x.shape[2:], self._voxels)
            samples = min(len(x), self._voxels // math.prod(size))
            try:
                return self._in_tiles(x, keep, size, samples)
            except RuntimeError as error:
                if not _memory.is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds on to the tensors.
            _LOG.warning("Out of memory with %d of %s at once. Trying half as much.", samples, size)
            self._voxels = samples * math.prod(size) // 2
            _memory.release(self._device)

    def _in_tiles(self, x: Tensor, keep: Box, size: tuple[int, ...], samples: int) -> Tensor:
        tiles = self._geometry.tiles(x.shape[2:], size)
        if len(tiles) == 1 and samples == len(x):
            return self._core(x, keep)
        out = x.new_empty(len(x), self._unet.final_conv.out_channels, *lengths(keep), device="cpu")
        for first, tile in itertools.product(range(0, len(x), samples), tiles):
            if core := intersection(tile.core, keep):
                group = slice(first, first + samples), slice(None)
                part = self._core(x[*group, *tile.window], relative(core, tile.window))
                out[*group, *relative(core, keep)] = part.cpu()
        return out

    def _drop_stale_cache(self, shape: torch.Size, core: tuple[int, ...]) -> None:
        """Blocks that torch cached for one large tile seldom fit another shape, and would add up beyond the budget."""
        if self._cached_for not in (None, (shape, core)) and 4 * shape[0] * shape[2:].numel() > self._voxels:
            _memory.release(self._device)
        self._cached_for = shape, core

    def _core(self, window: Tensor, core: Box) -> Tensor:
        """The last block is half of the work and sets the peak of memory, so it runs on the core alone, in slabs."""
        self._drop_stale_cache(window.shape, lengths(core))
        unet, x = self._unet, _mirrored(window.contiguous().to(self._device), self._geometry)
        decoder = unet.decoder
        if _is_watched(unet, decoder, *decoder.decoder_blocks[-1].modules(), unet.final_conv, unet.final_activation):
            return _crop(unet(x), core).contiguous()
        low, top, *skips = unet.encoder(x)
        low = decoder.bottleneck(low)
        for position in range(0, 2 * len(skips), 2):
            low = decoder._interleave(decoder.decoder_blocks[position](low), skips.pop(), decoder.groups)
            low = decoder.decoder_blocks[position + 1](low)

        sides = lengths(core)
        axis = sides.index(max(sides))
        count = math.ceil(len(x) * math.prod(sides) * _LAST_BLOCK_COST / self._voxels)
        thickness, whole = math.ceil(sides[axis] / count), core[axis]
        cuts = (slice(start, min(start + thickness, whole.stop)) for start in range(whole.start, whole.stop, thickness))
        slabs = [self._last_block(x, low, top, (*core[:axis], cut, *core[axis + 1 :])) for cut in cuts]
        return torch.cat(slabs, 2 + axis)

    def _last_block(self, x: Tensor, low: Tensor, skip: Tensor, box: Box) -> Tensor:
        unet, decoder = self._unet, self._unet.decoder
        # Two convolutions and the upsampling reach three voxels.
        coarse = tuple(
            slice(max(0, (side.start - 3) // 2), min(length, (side.stop + 4) // 2))
            for side, length in zip(box, low.shape[2:], strict=True)
        )
        fine = tuple(slice(2 * side.start, 2 * side.stop) for side in coarse)
        out = decoder.decoder_blocks[-2](_crop(low, coarse).contiguous())
        if not decoder.n2v2:
            out = decoder._interleave(out, _crop(skip, fine), decoder.groups)
        out = _crop(unet.final_conv(decoder.decoder_blocks[-1](out)), relative(box, fine)).contiguous()
        return unet.final_activation(out + _crop(x, box) if unet.residual else out)
