"""Decide on which machines ``mps`` emulates CUDA, and for which callers."""

from types import FrameType

from .._core.views import package_of

# These packages have their own code for mps, or would reach for CUDA's libraries if they were told that it is there.
_PACKAGES_WITHOUT_CUDA_EMULATION = frozenset(
    {
        *("torch", "functorch", "torchaudio", "torchvision", "torchmetrics", "triton"),
        *("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"),
        *("scvi", "pyro", "cell2location", "careamics", "torch_geometric"),
        *("accelerate", "diffusers", "transformers"),
        *("mps_ops", "mps_ports", "mps_recipes"),
    }
)
# PyG's prefetcher has no code for mps, and would leave each batch on the CPU.
_PREFETCHER = "torch_geometric.loader.prefetch"


def can_emulate_cuda() -> bool:
    """Return whether there is ``mps`` and no CUDA."""
    # Under `mps-ports run`, importing torch leads back to this module, which must be complete by then.
    import torch

    return torch.backends.mps.is_available() and not torch.cuda.is_available()


def is_user_code(frame: FrameType) -> bool:
    """Return whether a frame runs code for which CUDA is emulated: any code outside the packages listed above."""
    return package_of(frame) not in _PACKAGES_WITHOUT_CUDA_EMULATION or frame.f_globals.get("__name__") == _PREFETCHER
