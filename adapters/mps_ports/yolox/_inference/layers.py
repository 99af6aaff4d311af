"""Describe torch's layers in the terms of our ops, and say which settings those do not cover."""

from typing import Any, NamedTuple

from torch import fx, nn

from mps_ops.images import Conv, Epilogue

from ..._core.fallback import require_covered
from ..._core.guard import common_size


def _first(setting: Any) -> int:
    """Return a setting along the height. A program may have replaced torch's pair by one number."""
    return setting if isinstance(setting, int) else setting[0]


class Block(NamedTuple):
    """A convolution with the BatchNorm and the activation that follow it, and the ops' plans for it."""

    conv: Any
    norm: Any
    activation: str
    plans: dict[Any, Any]

    def check(self) -> None:
        """Raise ``NotCovered`` unless ``read`` describes these layers fully."""
        conv, norm = self.conv, self.norm
        is_square = all(
            isinstance(common_size(size), int) for size in (conv.weight.shape[2:], conv.stride, conv.padding)
        )
        is_usual = is_square and common_size(conv.dilation) == 1 and conv.padding_mode == "zeros"
        require_covered(is_usual and len(conv._parameters) == 2, "a convolution has settings that YOLOX's do not have")
        if norm is not None:
            require_covered(
                norm.running_var is not None and norm.running_mean is not None, "a BatchNorm uses batch statistics"
            )
            has_usual_tensors = len(norm._parameters) == 2 and norm.weight is not None and norm.bias is not None
            require_covered(has_usual_tensors and conv.bias is None, "a BatchNorm has no weights, or follows a bias")

    def read(self) -> Conv:
        """Return the tensors that the layers hold now. It skips ``getattr``, which is slow on a module."""
        conv, norm, activation, plans = self
        if norm is None:
            bias = conv._parameters["bias"]
            epilogue = Epilogue(activation, () if bias is None else (bias,))
        else:
            learned, running = norm._parameters, norm._buffers
            tensors = learned["weight"], learned["bias"], running["running_mean"], running["running_var"]
            epilogue = Epilogue(activation, tensors, norm.eps)
        return Conv(conv._parameters["weight"], _first(conv.stride), _first(conv.padding), conv.groups, epilogue, plans)


def layer_of(model: nn.Module, node: fx.Node | None) -> nn.Module | None:
    """Return the layer that a node calls, or None if it calls none."""
    return model.get_submodule(str(node.target)) if node is not None and node.op == "call_module" else None


def activation_of(model: nn.Module, node: fx.Node | None) -> str | None:
    """Return the name of the activation that a node applies, or None if an epilogue cannot do its work."""
    is_sigmoid = node is not None and (node.op, node.target) == ("call_method", "sigmoid")
    return "sigmoid" if is_sigmoid else activation_name(layer_of(model, node))


def activation_name(layer: nn.Module | None) -> str | None:
    """Return our ops' name for an activation layer, or None if they do not have it."""
    if type(layer) is nn.LeakyReLU:
        return "leaky_relu" if layer.negative_slope == 0.1 else None
    return "silu" if type(layer) is nn.SiLU else "relu" if type(layer) is nn.ReLU else None


def pyramid_window(layer: nn.Module | None) -> int | None:
    """Return the window of a pooling that keeps its input's size, or None for any other layer."""
    if not isinstance(layer, nn.MaxPool2d) or layer.return_indices:
        return None
    window, stride, padding, dilation = map(
        common_size, (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    )
    return window if (stride, dilation) == (1, 1) and padding is not None and window == 2 * padding + 1 else None


def is_nearest_2x(layer: nn.Module | None) -> bool:
    """Return whether a layer repeats each pixel twice along both axes."""
    return (
        isinstance(layer, nn.Upsample)
        and layer.mode == "nearest"
        and (layer.size, common_size(layer.scale_factor)) == (None, 2)
    )
