"""What the user has asked of the readers."""

from typing import NamedTuple


class Request(NamedTuple):
    """The choices among the contents of a file or folder. None means that the reader chooses, and says what it chose.

    Attributes:
        option: The option that gave the path, such as ``"--spatial"``.
        counts: ``"X"``, ``"raw"`` or the name of a layer.
        table: The name of a table in a SpatialData store.
        bin_size: The side of a Visium HD bin, in µm.
        prefers_x: Whether counts in ``X`` are used even if a layer or ``raw`` holds other counts. The tutorials' own
            downloads are read that way.
        keeps_all: Whether to read the other matrices too: the layers, ``raw``, ``obsp``, ``varm`` and ``varp``.
        is_quiet: Whether not to say where a store's counts are, as when it is read a second time.
    """

    option: str
    counts: str | None = None
    table: str | None = None
    bin_size: int | None = None
    prefers_x: bool = False
    keeps_all: bool = False
    is_quiet: bool = False

    @property
    def bin_name(self) -> str:
        """Space Ranger's name for the wanted bins, which are those of 16 µm by default."""
        return f"square_{self.bin_size or 16:03}um"
