"""The layers of the UNet and the LadderVAE, on ``mps``. Their parameters, names and hooks stay as they are."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mps_ops.runtime import is_traced
from mps_ops.volumes import autotuned_conv3d, conv_transpose3d, is_faster_flat, max_pool3d, upsample_trilinear3d

from ..._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from ..._core.guard import CONV_METHODS, common_size, is_original, require_stock
from ..._core.parity import check_once, require_parity
from ..._core.ported import Ported, port_in_place, upstream_class
from ..._core.wrapping import Method, wrapped
from .._compat import MAX_BLUR_POOL, UNET_DECODERS
from .._upstream import CHECK_INPUT_DIM
from . import decoder
from .blocks import has_relu, is_doubling

if TYPE_CHECKING:
    from careamics.models.unet.layers import MaxBlurPool

# The layers that are ported only for as long as a patch lasts.
_patched_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_OTHER_SETTINGS = "it has settings that CAREamics' own layers do not have"


def _with_contiguous_input(
    upstream: Method, layer: nn.Module, input: Tensor, *more: object, **options: object
) -> Tensor:
    """Run a 2-D layer on contiguous input, without which ``mps`` gives wrong results and no error.

    A convolution is wrong on a slice of the channels, which is how lateral context arrives, and BatchNorm's gradients
    are wrong on channels-last input: https://github.com/pytorch/pytorch/issues/169342 and 175189.
    """
    return upstream(layer, input.contiguous() if input.is_mps else input, *more, **options)


def _triple(setting: Any) -> tuple[int, ...]:
    """Return a setting for each axis. A program may have replaced torch's tuple by one number."""
    return (setting,) * 3 if isinstance(setting, int) else tuple(setting)


def _padding(layer: nn.Conv3d) -> tuple[int, ...]:
    """Return the zeros at both ends of each axis, for a layer that may give them as "same" or "valid"."""
    if isinstance(layer.padding, str):
        return tuple(side // 2 if layer.padding == "same" else 0 for side in layer.weight.shape[2:])
    return _triple(layer.padding)


def convolve(layer: nn.Conv3d, x: Tensor, padding: tuple[int, ...]) -> Tensor:
    """Apply a ported layer with the given padding, and with a ReLU if ``fuse_relu`` has given it one."""
    return autotuned_conv3d(x, layer.weight, layer.bias, _triple(layer.stride), padding, layer.groups, has_relu(layer))


def _convolve(upstream: Method, layer: nn.Conv3d, x: Tensor) -> Tensor:
    return convolve(layer, x, _padding(layer))


def _convolve_transposed(
    upstream: Method, layer: nn.ConvTranspose3d, input: Tensor, output_size: list[int] | None = None
) -> Tensor:
    stride, padding, output_padding = _triple(layer.stride), _triple(layer.padding), _triple(layer.output_padding)
    if output_size is not None:
        sides = zip(output_size[-3:], input.shape[-3:], stride, padding, layer.weight.shape[2:], strict=True)
        output_padding = tuple(size - (side - 1) * step + 2 * pad - taps for size, side, step, pad, taps in sides)
        if not all(0 <= extra < step for extra, step in zip(output_padding, stride, strict=True)):
            return upstream(layer, input, output_size)  # Its error gives the sizes that are possible.
    return conv_transpose3d(input, layer.weight, layer.bias, stride, padding, output_padding, layer.groups)


def _normalize(upstream: Method, layer: nn.BatchNorm3d, x: Tensor) -> Tensor:
    x = x if x.is_cpu else x.contiguous()
    if hasattr(nn.BatchNorm3d, CHECK_INPUT_DIM) and is_faster_flat(x, layer.weight, layer.bias, layer.training):
        return upstream(layer, x.flatten(2, 3)).view_as(x)
    return upstream(layer, x)


def _check_input_dim(upstream: Method, layer: nn.BatchNorm3d, x: Tensor) -> None:
    """Let the flattened input from ``_normalize`` pass, which has four axes."""
    if x.dim() != 4:
        upstream(layer, x)


def _pool(upstream: Method, layer: nn.MaxPool3d, x: Tensor) -> Tensor:
    return max_pool3d(x, common_size(layer.kernel_size), common_size(layer.stride))


def _pool_and_blur(upstream: Method, layer: "MaxBlurPool", x: Tensor) -> Tensor:
    """Run N2V2's pooling: a maximum at every position, and then a strided blur of each channel."""
    blur, channels = layer.kernel.to(x), x.shape[1]
    padding = tuple((side - 1) // 2 for side in blur.shape)
    pooled = max_pool3d(x, layer.max_pool_size, stride=1)
    return autotuned_conv3d(pooled, blur.repeat(channels, 1, 1, 1, 1), None, (layer.stride,) * 3, padding, channels)


def _upsample(upstream: Method, layer: nn.Upsample, x: Tensor) -> Tensor:
    if layer.mode == "nearest":
        # In torch 2.7, no gradient passes through torch's own operator on mps.
        return x.repeat_interleave(2, 2).repeat_interleave(2, 3).repeat_interleave(2, 4)
    return upsample_trilinear3d(x)


def _check_blur_parity(upstream: Method, cls: Any) -> None:
    def run(forward: Method) -> Tensor:
        return forward(cls(dim=3, kernel_size=3), torch.randn(1, 2, 4, 5, 6))

    ours = functools.partial(_pool_and_blur, upstream)
    require_parity(lambda: run(ours), lambda: run(upstream), 1e-5, torch.device("cpu"))


def _has_covered_settings(layer: Any) -> bool:
    """Return whether our ops compute a layer with the settings that it has now."""
    if isinstance(layer, (nn.Conv3d, nn.ConvTranspose3d)):
        pads_unevenly = layer.padding == "same" and any(side % 2 == 0 for side in layer.weight.shape[2:])
        return layer.padding_mode == "zeros" and common_size(layer.dilation) == 1 and not pads_unevenly
    if isinstance(layer, nn.MaxPool3d):
        is_cubic = common_size(layer.kernel_size) is not None and common_size(layer.stride) is not None
        is_dense = common_size(layer.padding) == 0 and common_size(layer.dilation) == 1
        return is_cubic and is_dense and not layer.return_indices and not layer.ceil_mode
    if isinstance(layer, nn.Upsample):
        if layer.mode == "nearest":
            return layer.size is None and layer.align_corners is None and common_size(layer.scale_factor) == 2
        return layer.mode == "trilinear" and is_doubling(layer)
    return not getattr(layer, "ceil_mode", False)


def _guarded(cls: Any, ours: Method) -> Callable[..., Tensor]:
    """Return a wrapper that calls ``ours`` for as long as a layer's code and settings are those that it stands for."""
    stock = cls.forward if is_original(cls, "forward", cls.forward) else None
    work = f"The layer {cls.__name__}"

    def forward(upstream: Method, layer: nn.Module, input: Tensor, *more: Any, **options: Any) -> Tensor:
        try:
            require_covered(_has_covered_settings(layer), _OTHER_SETTINGS)
            if torch.compiler.is_compiling():
                # torch.compile cannot follow the guard, but it can compare two functions.
                require_covered(upstream is stock, "its forward has been replaced")
            else:
                require_covered(is_original(cls, "forward", upstream), "its forward has been replaced")
                if cls is nn.Conv3d:
                    require_stock(layer, methods=CONV_METHODS[1:], hooks=False)
                elif cls is MAX_BLUR_POOL and not is_traced():
                    check_once(upstream, None, lambda: _check_blur_parity(upstream, cls))
                report_fast_path("careamics", work, "the fastest of our ops and torch's")
        except NotCovered as reason:
            report_fallback("careamics", work, reason)
            return _with_contiguous_input(upstream, layer, input, *more, **options)
        if input.dim() != 5 and cls is not nn.ConvTranspose3d:
            return _with_contiguous_input(upstream, layer, input, *more, **options)
        return ours(upstream, layer, input, *more, **options)

    return forward


_RESTATED: dict[type, Method] = {
    nn.Conv3d: _convolve,
    nn.ConvTranspose3d: _convolve_transposed,
    nn.BatchNorm3d: _normalize,
    nn.MaxPool3d: _pool,
    nn.Upsample: _upsample,
    MAX_BLUR_POOL: _pool_and_blur,
}
_FORWARDS: dict[type, Method] = {
    **dict.fromkeys((nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d), _with_contiguous_input),
    **{cls: _guarded(cls, ours) for cls, ours in _RESTATED.items()},
    **dict.fromkeys(UNET_DECODERS, decoder.forward),
}


def _overrides(layer_class: type) -> dict[str, Method]:
    wrappers = {"forward": _FORWARDS[layer_class]}
    if layer_class is nn.BatchNorm3d and hasattr(layer_class, CHECK_INPUT_DIM):
        wrappers[CHECK_INPUT_DIM] = _check_input_dim
    return wrapped(layer_class, wrappers)


def _needs_port(layer: nn.Module) -> bool:
    """``Upsample`` and ``MaxBlurPool`` have one class for 2-D and 3-D, and ``mps`` runs them as they are in 2-D."""
    if isinstance(layer, nn.Upsample):
        return layer.mode == "trilinear"
    if isinstance(layer, MAX_BLUR_POOL):
        return vars(layer)["dim"] == 3
    if isinstance(layer, UNET_DECODERS):
        return upstream_class(layer) in UNET_DECODERS  # A subclass runs its own code, on ported layers.
    return isinstance(layer, tuple(_FORWARDS))


def _portable_layers(network: nn.Module) -> list[nn.Module]:
    """Return the layers that the port covers, and report the others."""
    layers = []
    for layer in network.modules():
        if not _needs_port(layer):
            continue
        work = f"The layer {type(layer).__name__}"
        if upstream_class(layer) not in _FORWARDS:
            report_fallback("careamics", work, "it is a subclass, which may compute something else")
        elif not _has_covered_settings(layer):
            report_fallback("careamics", work, _OTHER_SETTINGS)
        else:
            layers.append(layer)
    return layers


def port_layers(network: nn.Module) -> None:
    """Port the network's layers in place, permanently."""
    for layer in _portable_layers(network):
        port_in_place(layer, _overrides)
        _patched_layers.discard(layer)


def port_layers_until_unpatched(network: nn.Module) -> None:
    """Port the network's layers in place, until ``restore_patched_layers`` is called."""
    for layer in _portable_layers(network):
        if not isinstance(layer, Ported):
            port_in_place(layer, _overrides)
            _patched_layers.add(layer)


def restore_patched_layers() -> None:
    """Give upstream's classes back to the layers that only a patch has ported."""
    while _patched_layers:
        layer = _patched_layers.pop()
        layer.__class__ = upstream_class(layer)
