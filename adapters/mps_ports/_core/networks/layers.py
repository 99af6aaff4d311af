"""Our versions of torch's layers, for networks on ``mps``. Their parameters, names and hooks stay as they are."""

import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mps_ops.images import prefers_winograd, winograd
from mps_ops.layer_settings import common_size, is_doubling, per_axis, square_pooling
from mps_ops.volumes import autotuned_conv3d, conv_transpose3d, is_faster_flat, max_pool3d, upsample_trilinear3d

from ..fallback import NotCovered, report_fallback, report_fast_path, require_covered
from ..guard import CONV_METHODS, is_original, require_stock, why_not_stock
from ..ported import Ported, port_in_place, upstream_class
from ..wrapping import Method, wrapped

# The private method in which a BatchNorm refuses an input with another number of axes.
_CHECK_INPUT_DIM = "_check_input_dim"
_OTHER_SETTINGS = "it has settings that our layers do not cover"


def _for_torchscript(module: nn.Module) -> nn.Module:
    """Return a stock module with the same tensors, since ``torch.jit.script`` cannot compile our methods."""
    stock = copy.copy(module)
    stock._modules = dict(module._modules)  # torch goes on to replace the parts.
    return stock


SCRIPTABLE: dict[str, Method] = {"__prepare_scriptable__": _for_torchscript}


def _with_contiguous_input(
    upstream: Method, layer: nn.Module, input: Tensor, *more: object, **options: object
) -> Tensor:
    """Run a 2-D layer on contiguous input, without which ``mps`` gives wrong results and no error.

    A convolution is wrong on a slice of the channels, which is how lateral context arrives, and BatchNorm's gradients
    are wrong on channels-last input: https://github.com/pytorch/pytorch/issues/169342 and 175189.
    """
    return upstream(layer, input.contiguous() if input.is_mps else input, *more, **options)


def _padding(layer: nn.Conv2d | nn.Conv3d) -> tuple[int, ...]:
    """Return the zeros at both ends of each axis, for a layer that may give them as "same" or "valid"."""
    if isinstance(layer.padding, str):
        return tuple(side // 2 if layer.padding == "same" else 0 for side in layer.weight.shape[2:])
    return per_axis(layer.padding, layer.weight.dim() - 2)


def _convolve_2d(upstream: Method, layer: nn.Conv2d, input: Tensor) -> Tensor:
    if (
        prefers_winograd(input, layer)
        and is_original(nn.Conv2d, "forward", upstream)
        and not why_not_stock(layer, methods=CONV_METHODS[1:], hooks=False)
    ):
        return winograd.winograd_conv(input, layer.weight, layer.bias, _padding(layer))
    return _with_contiguous_input(upstream, layer, input)


def _convolve(upstream: Method, layer: nn.Conv3d, x: Tensor) -> Tensor:
    return autotuned_conv3d(x, layer.weight, layer.bias, per_axis(layer.stride), _padding(layer), layer.groups)


def _convolve_transposed(
    upstream: Method, layer: nn.ConvTranspose3d, input: Tensor, output_size: list[int] | None = None
) -> Tensor:
    stride, padding, output_padding = per_axis(layer.stride), per_axis(layer.padding), per_axis(layer.output_padding)
    if output_size is not None:
        sides = zip(output_size[-3:], input.shape[-3:], stride, padding, layer.weight.shape[2:], strict=True)
        output_padding = tuple(size - (side - 1) * step + 2 * pad - taps for size, side, step, pad, taps in sides)
        if not all(0 <= extra < step for extra, step in zip(output_padding, stride, strict=True)):
            return upstream(layer, input, output_size)  # Its error gives the sizes that are possible.
    return conv_transpose3d(input, layer.weight, layer.bias, stride, padding, output_padding, layer.groups)


def _normalize(upstream: Method, layer: nn.BatchNorm3d, x: Tensor) -> Tensor:
    x = x if x.is_cpu else x.contiguous()
    if hasattr(nn.BatchNorm3d, _CHECK_INPUT_DIM) and is_faster_flat(x, layer.weight, layer.bias, layer.training):
        return upstream(layer, x.flatten(2, 3)).view_as(x)
    return upstream(layer, x)


def _check_input_dim(upstream: Method, layer: nn.BatchNorm3d, x: Tensor) -> None:
    """Let the flattened input from ``_normalize`` pass, which has four axes."""
    if x.dim() != 4:
        upstream(layer, x)


def _pool(upstream: Method, layer: nn.MaxPool3d, x: Tensor) -> Tensor:
    pooling: Any = square_pooling(3, layer.kernel_size, layer.stride)
    return max_pool3d(x, *pooling[:2])


def _upsample(upstream: Method, layer: nn.Upsample, x: Tensor) -> Tensor:
    if layer.mode == "nearest":
        # In torch 2.7, no gradient passes through torch's own operator on mps.
        return x.repeat_interleave(2, 2).repeat_interleave(2, 3).repeat_interleave(2, 4)
    return upsample_trilinear3d(x)


def _has_covered_settings(layer: Any) -> bool:
    """Return whether our ops compute a layer with the settings that it has now."""
    if isinstance(layer, (nn.Conv3d, nn.ConvTranspose3d)):
        pads_unevenly = layer.padding == "same" and any(side % 2 == 0 for side in layer.weight.shape[2:])
        return layer.padding_mode == "zeros" and common_size(layer.dilation) == 1 and not pads_unevenly
    if isinstance(layer, nn.MaxPool3d):
        pooling = square_pooling(3, layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode)
        return pooling is not None and not layer.return_indices
    if isinstance(layer, nn.Upsample):
        has_known_mode = layer.mode == "trilinear" or (layer.mode == "nearest" and layer.align_corners is None)
        return has_known_mode and is_doubling(layer.size, layer.scale_factor, layer.align_corners)
    return not getattr(layer, "ceil_mode", False)


_RESTATED: dict[type, Method] = {
    nn.Conv3d: _convolve,
    nn.ConvTranspose3d: _convolve_transposed,
    nn.BatchNorm3d: _normalize,
    nn.MaxPool3d: _pool,
    nn.Upsample: _upsample,
}


class Layers:
    """Ports the layers of networks, for one port.

    Args:
        port: The name under which ``status()`` lists them.
        warn: Whether a layer that is not covered gets a warning.
        restated: More classes of 3-D layers, each with what computes it. That may raise ``NotCovered``.
    """

    def __init__(self, port: str, warn: bool, restated: Mapping[type, Method] = {}) -> None:
        self._port, self._warn = port, warn
        self._forwards: dict[type, Method] = {
            nn.Conv2d: _convolve_2d,
            **dict.fromkeys((nn.ConvTranspose2d, nn.BatchNorm2d), _with_contiguous_input),
            **{cls: self._guarded(cls, ours) for cls, ours in {**_RESTATED, **restated}.items()},
        }
        # The layers that are ported only for as long as a patch lasts.
        self._patched: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def _guarded(self, cls: Any, ours: Method) -> Callable[..., Tensor]:
        """Return a wrapper that calls ``ours`` while a layer's code and settings are those that it stands for."""
        stock = cls.forward if is_original(cls, "forward", cls.forward) else None
        port, work, warn = self._port, f"The layer {cls.__name__}", self._warn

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
                    report_fast_path(port, work, "the fastest of our ops and torch's")
                if input.dim() == 5 or cls is nn.ConvTranspose3d:
                    return ours(upstream, layer, input, *more, **options)
            except NotCovered as reason:
                report_fallback(port, work, reason, warn)
            return _with_contiguous_input(upstream, layer, input, *more, **options)

        return forward

    def _overrides(self, layer_class: type) -> dict[str, Any]:
        wrappers = {"forward": self._forwards[layer_class]}
        if layer_class is nn.BatchNorm3d and hasattr(layer_class, _CHECK_INPUT_DIM):
            wrappers[_CHECK_INPUT_DIM] = _check_input_dim
        # torch.fx looks at a class's module to tell torch's layers, whose code it does not follow.
        return wrapped(layer_class, wrappers) | SCRIPTABLE | {"__module__": layer_class.__module__}

    def _needs_port(self, layer: nn.Module) -> bool:
        """Some layers have one class for 2-D and 3-D, and ``mps`` runs them as they are in 2-D."""
        if isinstance(layer, nn.Upsample):
            return layer.mode == "trilinear"
        return isinstance(layer, tuple(self._forwards)) and vars(layer).get("dim", 3) == 3

    def _portable(self, network: nn.Module) -> list[nn.Module]:
        """Return the layers that the port covers, and report the others."""
        layers = []
        for layer in filter(self._needs_port, network.modules()):
            work = f"The layer {type(layer).__name__}"
            if upstream_class(layer) not in self._forwards:
                report_fallback(self._port, work, "it is a subclass, which may compute something else", self._warn)
            elif not _has_covered_settings(layer):
                report_fallback(self._port, work, _OTHER_SETTINGS, self._warn)
            else:
                layers.append(layer)
        return layers

    def port(self, network: nn.Module) -> None:
        """Port a network's layers in place, permanently."""
        for layer in self._portable(network):
            port_in_place(layer, self._overrides)
            self._patched.discard(layer)

    def port_until_restored(self, network: nn.Module) -> None:
        """Port a network's layers in place, until ``restore`` is called."""
        for layer in self._portable(network):
            if not isinstance(layer, Ported):
                port_in_place(layer, self._overrides)
                self._patched.add(layer)

    def restore(self) -> None:
        """Give upstream's classes back to the layers that only a patch has ported."""
        while self._patched:
            layer = self._patched.pop()
            layer.__class__ = upstream_class(layer)
