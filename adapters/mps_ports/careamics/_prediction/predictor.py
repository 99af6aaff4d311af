"""The UNet's prediction for an input of any shape, within the device's memory."""

import functools
import itertools
import logging

import torch
from careamics.models.unet import UNet
from torch import Tensor

from mps_ops.compiler import NotTraceable, SweptNetwork
from mps_ops.runtime import empty_cache, is_out_of_memory

from ..._core.fallback import NotCovered, report_fallback
from ..._core.networks.inference import Fuser
from ..._core.parity import check_once, require_parity, stock_copy
from .._network import memory
from .._network.geometry import Box, Geometry, box_shape, crop, intersection, relative_to
from .._network.layers import LAYERS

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


def _check_sweep(unet: UNet, channels: int) -> None:
    """Compare a sweep with the network's own code, on the CPU and for a small input."""
    geometry, twin = Geometry.of(unet), stock_copy(unet, torch.float32)
    shape = 1, channels, 2 * geometry.slab_planes, geometry.step, geometry.step
    whole = tuple(slice(0, length) for length in shape[2:])

    def swept() -> Tensor:
        return torch.cat(list(SweptNetwork(twin, x := torch.randn(shape))(x, whole, geometry.slab_planes)), 2)

    require_parity(swept, torch.no_grad()(lambda: twin(torch.randn(shape))), 1e-4, torch.device("cpu"))


def _checked_sweep(unet: UNet, x: Tensor) -> SweptNetwork:
    """Return a network's sweep for inputs like ``x``, or raise ``NotCovered``."""
    try:
        network = SweptNetwork(stock_copy(unet), x)
    except NotTraceable as reason:
        raise NotCovered(str(reason)) from reason
    check_once(UNet, network.operators, functools.partial(_check_sweep, unet, x.shape[1]))
    return network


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
        self._can_sweep, self._sweeps = not self._has_hooks, dict[torch.Size, SweptNetwork]()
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
            except NotCovered as reason:
                report_fallback("careamics", "Prediction in slabs", reason, warn=False)
                self._can_sweep = False
                continue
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
        if x.shape not in self._sweeps:
            self._sweeps[x.shape] = _checked_sweep(self._unet, x)
        return torch.cat([slab.cpu() for slab in self._sweeps[x.shape](x, core, self._geometry.slab_planes)], 2)

    def _predict_core(self, window: Tensor, core: Box) -> Tensor:
        """Run the UNet on one window, and return the ``core`` of its result, on the device."""
        self._empty_stale_cache(window.shape, box_shape(core))
        x = _pad_by_mirroring(window.contiguous().to(self._device), self._geometry)
        out = self._unet(x) if self._has_hooks else _FUSER.forward(type(self._unet).forward, self._unet, x)
        return crop(out, core).contiguous()
