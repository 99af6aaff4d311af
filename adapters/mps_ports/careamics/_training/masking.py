"""Noise2Void's masking, on the host.

On a GPU, upstream's code waits for the host some twenty times a step, and its shapes change with each draw.
It touches only a few hundred voxels, so here it happens before the batch is uploaded.

A "masker" is upstream's object that hides the blind spots. Its result is kept here as one "stacked" tensor of shape
``(3, batch, channels, [Z], Y, X)``, which holds the masked batch, the batch and the mask, and uploads in one copy.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from ..._core.guard import is_original, why_not_stock
from ..._core.parity import check_once, require_parity
from ..._core.ported import upstream_class
from ..._core.wrapping import Method, unwrapped, wrapped
from .blind_spots import MaskSettings, with_blind_spots

if TYPE_CHECKING:
    from careamics.lightning.modules.n2v_utils import N2VManipulate

# The attribute of a batch's tensor that holds its masks, if they were drawn ahead of the training step.
_CACHE_ATTRIBUTE = "_mps_ports_masked"
_SPOTS_TO_COMPARE = 50
# careamics 0.2 gives structN2V's direction as a number.
_DIRECTION_NAMES = {0: "horizontal", 1: "vertical"}


def _settings(masker: "N2VManipulate") -> MaskSettings:
    struct_pattern = None
    if (config := masker.struct_mask) is not None:
        struct_pattern = config.axes if hasattr(config, "axes") else _DIRECTION_NAMES[config.axis], config.span
    return MaskSettings(masker.strategy == "median", masker.masked_pixel_percentage, masker.roi_size, struct_pattern)


def _host_generator(masker: "N2VManipulate") -> torch.Generator:
    """Return a CPU generator with the masker's seed. Upstream's own is on the GPU, even if the trainer is not."""
    if masker.rng.device.type == "cpu":
        return masker.rng
    seed = masker.rng.initial_seed()
    if "_host_rng" not in vars(masker) or masker._host_rng.initial_seed() != seed:
        masker._host_rng = torch.Generator().manual_seed(seed)
    return masker._host_rng


def _mask_with_upstream(upstream: Method, masker: "N2VManipulate", batch: Tensor, rng: torch.Generator) -> Tensor:
    """Return the stacked result of upstream's code, which draws from ``rng`` in place of the masker's generator."""
    masker = copy.copy(masker)
    masker.rng = rng
    masked, _, mask = upstream(masker, batch)
    return torch.stack([masked, batch, mask.to(batch.dtype)])


@contextlib.contextmanager
def _ordered_writes() -> Iterator[None]:
    """Make torch's indexed assignments write in order inside the block.

    Where structN2V's patterns overlap, upstream assigns to a voxel several times in one statement. torch splits a
    large assignment among its threads, and then chance decides which value stays.
    """
    previous_mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(previous_mode or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)


def _find_matching_variant(upstream: Method, masker: "N2VManipulate", patch_shape: torch.Size) -> bool:
    """Return the ``changed_only`` with which a sample gets upstream's masks, or raise ``NotCovered`` if none does."""
    settings = _settings(masker)
    spots_per_patch = patch_shape.numel() * settings.percentage / 100
    patches = math.ceil(_SPOTS_TO_COMPARE / spots_per_patch)
    sample = torch.rand(2 * patches, 1, *patch_shape, generator=torch.Generator().manual_seed(0))
    # The variants differ only at spots that keep their value, so half of the sample is flat.
    sample[:patches] = 1

    def theirs() -> Tensor:
        with _ordered_writes():
            return _mask_with_upstream(upstream, masker, sample, torch.Generator().manual_seed(1))

    def checked(changed_only: bool) -> bool:
        ours = functools.partial(
            with_blind_spots, sample.numpy(), settings, torch.Generator().manual_seed(1), changed_only
        )
        require_parity(ours, theirs, 0, torch.device("cpu"))
        return changed_only

    with contextlib.suppress(NotCovered):
        return checked(False)
    return checked(True)


def _mask_with_numpy(upstream: Method, masker: "N2VManipulate", batch: Tensor, rng: torch.Generator) -> Tensor:
    """Return the stacked result of our code, or raise ``NotCovered`` if it would not be upstream's."""
    settings, patch_shape = _settings(masker), batch.shape[2:]
    if settings.use_median and settings.struct_pattern:
        _, span = settings.struct_pattern
        require_covered(span <= settings.roi_size, "structN2V's span is larger than roi_size")
    is_float32 = batch.dtype == torch.get_default_dtype() == torch.float32
    require_covered(is_float32, "the batch or torch's default dtype is not float32")
    require_covered(not batch.requires_grad, "the batch needs gradients")
    require_covered(is_original(type(masker), "__call__", upstream), "the masker's __call__ has been replaced")
    key = settings, patch_shape, getattr(masker, "remove_center", True)
    changed_only = check_once(upstream, key, lambda: _find_matching_variant(upstream, masker, patch_shape))
    report_fast_path("careamics", "Masking", "in NumPy, before the upload")
    return torch.from_numpy(with_blind_spots(batch.numpy(), settings, rng, changed_only))


def _mask_on_host(upstream: Method, masker: "N2VManipulate", batch: Tensor) -> Tensor:
    rng = _host_generator(masker)
    try:
        return _mask_with_numpy(upstream, masker, batch, rng)
    except NotCovered as reason:
        report_fallback("careamics", "Masking", reason)
        return _mask_with_upstream(upstream, masker, batch, rng)


def _version(tensor: Tensor) -> int | None:
    """Return torch's count of in-place changes to a tensor, which it does not keep in inference mode."""
    return None if tensor.is_inference() else tensor._version


def _cache(masker: "N2VManipulate", batch: Tensor, stacked: Tensor) -> None:
    vars(batch)[_CACHE_ATTRIBUTE] = masker, _version(batch), stacked


def _take_cached_or_mask(masker: "N2VManipulate", batch: Tensor, upstream: Method | None = None) -> Tensor:
    """Return the stacked result that was drawn ahead for this batch. If there is none or it is stale, draw one."""
    cached_masker, cached_version, stacked = vars(batch).pop(_CACHE_ATTRIBUTE, (None, None, None))
    if cached_masker is masker and cached_version == _version(batch):
        return stacked
    return _mask_on_host(upstream or unwrapped(upstream_class(masker).__call__), masker, batch.cpu())


def _call(
    upstream: Method, masker: "N2VManipulate", batch: Tensor, *unused: object, **ignored: object
) -> tuple[Tensor, Tensor, Tensor]:
    """Stand in for the masker's ``__call__``, which ignores further arguments too."""
    masked, _, mask = _take_cached_or_mask(masker, batch, upstream).to(batch.device).unbind()
    return masked, batch, mask.to(torch.uint8)


def ported_masker(module: nn.Module) -> "N2VManipulate | None":
    """Return a Lightning module's masker, or None if it has none or the user has replaced it by their own."""
    masker = getattr(module, "n2v_manipulate", None)
    is_ported = callable(masker) and hasattr(type(masker).__call__, "_upstream")
    return masker if is_ported and not why_not_stock(masker, methods=("__call__",)) else None


def mask_ahead(masker: "N2VManipulate", batch: Tensor) -> None:
    """Draw the masks of a batch on the host now, and keep them for the masker's next call on it."""
    _cache(masker, batch, _take_cached_or_mask(masker, batch))


def upload_with_mask(masker: "N2VManipulate", batch: Tensor, device: torch.device) -> Tensor:
    """Return the batch on ``device``. The same copy uploads its masks, for the masker's next call on it."""
    stacked = _take_cached_or_mask(masker, batch).to(device)
    uploaded_batch = stacked[1]
    _cache(masker, uploaded_batch, stacked)
    return uploaded_batch


def overrides(masker_class: type) -> dict[str, Method]:
    """Return the new methods for a masker's class."""
    return wrapped(masker_class, {"__call__": _call})
