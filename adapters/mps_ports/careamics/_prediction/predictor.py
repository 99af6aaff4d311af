"""The UNet's prediction for an input of any shape, within the device's memory."""

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch
from careamics.models.unet import UNet
from torch import Tensor

from mps_ops.runtime import empty_cache, is_out_of_memory

from ..._core.fallback import report_fallback, require_covered
from ..._core.guard import has_global_hooks, require_stock
from ..._core.networks.inference import Fuser
from ..._core.parity import check_once, require_parity, stock_copy
from ..._core.ported import upstream_class
from ..._core.wrapping import unwrapped
from .._compat import CONV_BLOCK, MAX_BLUR_POOL
from .._network import memory
from .._network.geometry import (
    Box,
    Geometry,
    box_shape,
    crop,
    has_known_geometry,
    intersection,
    relative_to,
)
from .._network.layers import LAYERS
from .._upstream import INTERLEAVE
from .sweep import can_sweep, sweep

logger = logging.getLogger("mps_ports")
_FUSER = Fuser("careamics", records=False)


def _pad_by_mirroring(x: Tensor, geometry: Geometry) -> Tensor:
    """Extend the end of each spatial axis with its mirror image, up to a length that the network takes."""
    for axis in range(2, x.dim()):
        # A very short axis is mirrored more than once.
        while missing := geometry.padded(x.shape[axis]) - x.shape[axis]:
            count = min(missing, x.shape[axis])
            x = torch.cat([x, x.narrow(axis, -count, count).flip(axis)], axis)
    return x.contiguous()


class Predictor:
    """Stands in for a UNet in evaluation mode, and cuts its input into seamless tiles if that does not fit.

    Args:
        unet: The network, on the device that predicts. It is not changed.
        max_voxels: The memory to use, as ``memory.max_voxels`` gives it. By default that is asked.
    """

    def __init__(self, unet: UNet, max_voxels: int | None = None) -> None:
        self._device = unet.final_conv.weight.device
        self._geometry = Geometry.of(unet)
        self._max_voxels = max_voxels or memory.max_voxels(unet, self._device)
        # A hook must get the user's own modules, and all their inputs and results.
        self._has_hooks = memory.has_forward_hooks(unet)
        if self._has_hooks:
            report_fallback("careamics", "Part of the prediction", "the network has a forward hook")
        else:
            # The fused graphs go with this copy, which shares the network's tensors.
            LAYERS.port(unet := stock_copy(unet))
        self._unet = unet
        self._can_sweep = not self._has_hooks and can_sweep(self._unet)
        self._previous_shapes: tuple[torch.Size, tuple[int, ...]] | None = None

    def __call__(self, x: Tensor, keep: Box | None = None) -> Tensor:
        """Predict. If memory runs out all the same, try again with tiles of half the size.

        Args:
            x: The input, of shape ``(batch, channels, [Z], Y, X)``, on the host or the device.
            keep: The part of the result to compute. None means all of it.

        Returns:
            That part, of shape ``(batch, out_channels, *box_shape(keep))``. It is on the host if ``x`` was tiled
            or swept.

        Raises:
            MemoryError: If not even the smallest seamless tile fits.
        """
        is_tile = keep is not None
        keep = keep or tuple(slice(0, length) for length in x.shape[2:])
        while True:
            tiling = memory.choose_tiling(self._unet, x.shape[2:], self._max_voxels, self._can_sweep, is_tile)
            samples_at_once = min(len(x), self._max_voxels // tiling.voxels)
            try:
                return self._predict_in_tiles(x, keep, tiling, samples_at_once)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # This is outside the handler, whose traceback would keep the failed attempt's tensors alive.
            logger.warning(
                "Out of memory with %d of %s at once. Trying half as much.", samples_at_once, tiling.tile_size
            )
            self._max_voxels = samples_at_once * tiling.voxels // 2
            empty_cache(self._device)

    def _predict_in_tiles(self, x: Tensor, keep: Box, tiling: memory.Tiling, samples_at_once: int) -> Tensor:
        tiles = self._geometry.tiles(x.shape[2:], tiling.tile_size)
        predict_core = self._sweep_core if tiling.is_swept else self._predict_core
        if len(tiles) == 1 and samples_at_once == len(x):
            return predict_core(x, keep)
        out = x.new_empty(len(x), len(self._unet.final_conv.weight), *box_shape(keep), device="cpu")
        for first_sample, tile in itertools.product(range(0, len(x), samples_at_once), tiles):
            if core := intersection(tile.core, keep):
                samples = slice(first_sample, first_sample + samples_at_once)
                result = predict_core(crop(x[samples], tile.window), relative_to(core, tile.window))
                # The copy to the host also ends this tile's command buffer.
                crop(out[samples], relative_to(core, keep))[...] = result.cpu()
        return out

    def _empty_stale_cache(self, window_shape: torch.Size, core_shape: tuple[int, ...]) -> None:
        """Empty torch's cache before a large tile of a new shape, which could not reuse it and would add to it."""
        is_large = 4 * window_shape[0] * window_shape[2:].numel() > self._max_voxels
        if is_large and self._previous_shapes not in (None, (window_shape, core_shape)):
            empty_cache(self._device)
        self._previous_shapes = window_shape, core_shape

    def _sweep_core(self, window: Tensor, core: Box) -> Tensor:
        """Run the UNet on one window in slabs along Z, and return the ``core`` of its result, on the host."""
        self._empty_stale_cache(window.shape, box_shape(core))
        x = _pad_by_mirroring(window.contiguous().to(self._device), self._geometry)
        return torch.cat([slab.cpu() for slab in sweep(self._unet, x, core)], 2)

    def _predict_core(self, window: Tensor, core: Box) -> Tensor:
        """Run the UNet on one window, and return the ``core`` of its result, on the device."""
        self._empty_stale_cache(window.shape, box_shape(core))
        x = _pad_by_mirroring(window.contiguous().to(self._device), self._geometry)
        out = self._unet(x) if self._has_hooks else _FUSER.forward(type(self._unet).forward, self._unet, x)
        return crop(out, core).contiguous()


def _check_parity(geometry: Geometry, residual: bool) -> None:
    """Compare a sweep with upstream's ``forward``, in a small UNet of the same kind."""
    shape = (2 * geometry.step, *[geometry.step] * (geometry.dimensions - 1))
    whole = tuple(slice(0, length) for length in shape)

    @torch.no_grad()
    def run(predict: Callable[[UNet, Tensor], Tensor]) -> Tensor:
        options = {"n2v2": geometry.blurs, "residual": residual, "final_activation": "Tanh"}
        small = UNet(geometry.dimensions, depth=geometry.depth, num_channels_init=2, **options).eval()
        for layer in small.modules():
            # With their first values, BatchNorm does nothing and the deep levels barely reach the result.
            if hasattr(layer, "running_var"):
                for values in (layer.weight, layer.running_var):
                    values.uniform_(1, 2)
                for values in (layer.bias, layer.running_mean):
                    values.uniform_(-0.1, 0.3)
        return predict(small, torch.randn(1, 1, *shape))

    ours = functools.partial(run, lambda small, x: Predictor(small, 2**30)._sweep_core(x, whole))
    require_parity(ours, lambda: run(unwrapped(UNet.forward)), 1e-4, torch.device("cpu"))


def require_predictable(unet: UNet) -> None:
    """Raise ``NotCovered`` unless a ``Predictor`` gives this network's own results."""
    require_covered(has_known_geometry(unet), "the network is not CAREamics' own")
    # With a global hook, the predictor calls the network itself, and the hook must not see the check's network.
    if Geometry.of(unet).dimensions == 3 and not has_global_hooks(backward=False):
        decoder_class: Any = upstream_class(unet.decoder)
        require_stock(unet.decoder, methods=(INTERLEAVE,), hooks=False)
        classes = UNet, type(unet.encoder), decoder_class, CONV_BLOCK, MAX_BLUR_POOL
        settings = Geometry.of(unet), unet.residual
        check_once(UNet, (*(unwrapped(cls.forward) for cls in classes), *settings), lambda: _check_parity(*settings))
