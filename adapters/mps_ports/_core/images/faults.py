"""Turn the many errors of decoding into one that names the image and the cause."""

import contextlib
from collections.abc import Iterator

from PIL import Image


@contextlib.contextmanager
def naming_faults(name: object) -> Iterator[None]:
    """Raise ``FileNotFoundError`` or ``ValueError`` with ``name``, for any error in the block but a lack of memory."""
    try:
        yield
    except MemoryError:
        raise
    except Image.DecompressionBombError:
        raise ValueError(
            f"Cannot read {name}: it is too large, with over {Image.MAX_IMAGE_PIXELS:,} pixels. "
            "Shrink it, cut it into tiles, or raise PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except FileNotFoundError:
        raise FileNotFoundError(f"Cannot read {name}: there is no such file.") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"Cannot read {name}: it is not an image in a format that Pillow knows.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise ValueError(f"Cannot read {name}: {reason}.") from error
    except Exception as error:  # Each codec raises its own kind of error.
        raise ValueError(f"Cannot read {name}: it is damaged ({error!r}).") from error
