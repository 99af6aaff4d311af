"""The levels of the UNet's decoder, which can convolve before they upsample. It needs careamics 0.2 or later."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mps_ops.runtime import is_traced
from mps_ops.volumes import conv_before_upsample, prefers_conv_before_upsample

from ..._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from ..._core.guard import has_global_hooks, has_hooks, is_original, require_stock, why_not_stock
from ..._core.parity import check_once, require_parity
from ..._core.ported import Ported, upstream_class
from ..._core.wrapping import Method
from .._compat import CONV_BLOCK
from .._upstream import INTERLEAVE, interleave
from .blocks import is_linear_doubling, is_ported_3x3x3

_WORK = "The UNet's decoder"


def _should_conv_first(decoder: Any, upsample: Any, block: Any, features: Tensor) -> bool:
    """Return whether the layers that ``conv_before_upsample`` would skip are stock, and it is the faster."""
    backward = torch.is_grad_enabled()
    if decoder.groups != 1 or not issubclass(type(upsample), Ported):
        return False
    reason = why_not_stock(upsample, (nn.Upsample,), backward=backward)
    reason = reason or why_not_stock(block, (CONV_BLOCK,), backward=backward)
    if reason:
        report_fallback("careamics", _WORK, reason)
        return False
    conv = block.conv1
    is_trilinear = is_linear_doubling(upsample) and upsample.mode == "trilinear"
    if (
        not (is_trilinear and is_ported_3x3x3(conv) and conv.groups == 1)
        or has_hooks(conv, backward)
        or not prefers_conv_before_upsample(features, conv.weight, conv.bias)
    ):
        return False
    report_fast_path("careamics", _WORK, "a level's first convolution runs before its upsampling")
    return True


def _run_level(
    decoder: Any,
    level: int,
    features: Tensor,
    skip: Tensor | None,
    conv_first: Callable[..., bool] = _should_conv_first,
) -> Tensor:
    """Upsample ``features``, join them with the skip connection if there is one, and apply that level's block."""
    upsample, block = decoder.decoder_blocks[2 * level], decoder.decoder_blocks[2 * level + 1]
    if not conv_first(decoder, upsample, block, features):
        upsampled = upsample(features)
        return block(upsampled if skip is None else interleave(decoder, upsampled, skip))
    out = conv_before_upsample(features, skip, block.conv1.weight, block.conv1.bias)
    norms = (block.batch_norm1, block.batch_norm2) if block.use_batch_norm else (None, None)
    for layer in (norms[0], block.activation, block.conv2, norms[1], block.activation, block.dropout):
        out = out if layer is None else layer(out)
    return out


def _run_levels(decoder: Any, deepest: Tensor, *skips: Tensor, **options: Any) -> Tensor:
    out = decoder.bottleneck(deepest)
    for level, skip in enumerate(reversed(skips)):
        # N2V2 has no skip connection at the top level.
        out = _run_level(decoder, level, out, None if decoder.n2v2 and level == len(skips) - 1 else skip, **options)
    return out


def _require_parity(upstream: Method, decoder: Any) -> None:
    """Raise ``NotCovered`` unless both kinds of level give upstream's results, in a small decoder of the same kind."""
    cls, depth, n2v2 = upstream_class(decoder), len(decoder.decoder_blocks) // 2, decoder.n2v2
    require_covered(is_original(cls, "forward", upstream), f"{cls.__name__}.forward has been replaced")
    require_covered(hasattr(cls, INTERLEAVE), f"this release's {cls.__name__} lacks {INTERLEAVE}")
    require_stock(decoder, methods=(INTERLEAVE,), hooks=False)

    @torch.no_grad()
    def run(forward: Method, use_batch_norm: bool) -> list[Tensor]:
        small = cls(3, depth, 2, use_batch_norm=use_batch_norm, dropout=0.2, n2v2=n2v2)
        skips = [torch.randn(2, 2 << level, *[2 ** (depth - level)] * 3) for level in range(depth)]
        return [forward(small, torch.randn(2, 2**depth, 1, 1, 1), *skips), *small.buffers()]

    def check() -> None:
        for conv_first, use_batch_norm in ((True, True), (True, False), (False, True)):
            ours = functools.partial(_run_levels, conv_first=lambda *_, answer=conv_first: answer)
            first, second = (functools.partial(run, forward, use_batch_norm) for forward in (ours, upstream))
            require_parity(first, second, 1e-4, torch.device("cpu"))

    check_once(upstream, (CONV_BLOCK.forward, getattr(cls, INTERLEAVE), depth, n2v2), check)


def forward(upstream: Method, decoder: Any, *features: Tensor) -> Tensor:
    """Run a 3-D decoder level by level on a GPU. ``features`` has the deepest ones, and then the skips from the top."""
    if features[0].is_cpu or features[0].dim() != 5 or is_traced():
        return upstream(decoder, *features)
    try:
        is_upsampling = [isinstance(layer, nn.Upsample) for layer in decoder.decoder_blocks]
        require_covered(is_upsampling == [True, False] * (len(features) - 1), "its layers are in another order")
        require_covered(not has_global_hooks(), "there is a hook for all modules")
        require_covered(is_original(CONV_BLOCK, "forward", CONV_BLOCK.forward), "Conv_Block.forward has been replaced")
        _require_parity(upstream, decoder)
    except NotCovered as reason:
        report_fallback("careamics", _WORK, reason)
        return upstream(decoder, *features)
    return _run_levels(decoder, *features)
