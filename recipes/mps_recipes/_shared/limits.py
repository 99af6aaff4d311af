"""The largest sizes that the recipes take, and the check that a job fits in memory. ``docs/recipes.md`` lists them.

Give an option its limit as ``Option(max=MAX_EPOCHS)``, which ``--help`` then shows. Check a size that comes from a
file with ``require_at_most``, from the file's header if it has one. Then estimate the job, and call ``require_memory``.
"""

import torch

from mps_ports.support import total_memory

MAX_BATCH_SIZE = 4096
# The categories of a batch or a covariate, each of which is a column of scVI's input.
MAX_BATCHES = 10_000
MAX_CELL_TYPES = 500
MAX_CHANNELS = 256
MAX_CLASSES = 10_000
MAX_EPOCHS = 1_000_000
MAX_FILES = 5_000_000
MAX_LATENT_DIMENSIONS = 1000
# The points of a shape that PointNet++ takes at once.
MAX_POINTS = 1_000_000
# The cells of a reference, or the locations of the slides.
MAX_ROWS = 100_000_000
# NumPy takes seeds below 2**32, and recipes add a little to the user's.
MAX_SEED = 2**31 - 1
MAX_VOXELS = 10**11


def require_at_most(what: str, value: int, limit: int) -> None:
    """Raise ``ValueError`` if ``value`` is past ``limit``. ``what`` starts the message, as in "The number of cells"."""
    if value > limit:
        raise ValueError(f"{what} is {value:,}, and the limit is {limit:,}.")


def require_memory(what: str, needed: float, advice: str, device: torch.device | None = None) -> None:
    """Refuse a job that cannot fit in memory, before it starts.

    Args:
        what: The job, as the subject of a sentence, such as ``"A batch of 64 images"``.
        needed: An estimate of its bytes. Err on the low side, so that no job that fits is refused.
        advice: A sentence that says what to change, such as ``"Lower --batch-size."``.
        device: Where the memory is needed. None means the computer's own memory.

    Raises:
        MemoryError: If the device has less than that.
    """
    device = device or torch.device("cpu")
    if needed > (total := total_memory(device)):
        owner = "this computer" if device.type == "cpu" else f"the {device.type} device"
        raise MemoryError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {owner} has {total / 1e9:,.1f} GB. {advice}"
        )
