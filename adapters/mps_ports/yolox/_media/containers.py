"""Tell from the lengths in a video file's headers whether its end is missing. OpenCV just stops there."""

from collections.abc import Callable
from pathlib import Path

# Each function takes the first bytes of one part of a file. It returns the number of bytes from there to the next part,
# or None if they do not say, as when a recorder could not go back to write the length.
_Length = Callable[[bytes], int | None]
_HEADER_BYTES = 24
_MP4_PARTS = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"uuid", b"meta", b"sidx", b"styp")
_MATROSKA_HEADER, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF_HEADER, _ASF_DATA = b"\x30\x26\xb2\x75", b"\x36\x26\xb2\x75"


def _mp4_length(header: bytes) -> int | None:
    # A length of 1 stands for a longer one, which follows the part's name.
    length = int.from_bytes(header[8:16] if header[:4] == b"\0\0\0\1" else header[:4])
    return length if header[4:8] in _MP4_PARTS else None


def _matroska_length(header: bytes) -> int | None:
    if header[:4] not in (_MATROSKA_HEADER, _MATROSKA_SEGMENT) or len(header) < 12:
        return None
    # The leading zeros of a length tell how many bytes it has. One whose other bits are all set is unknown.
    size = 9 - header[4].bit_length()
    unknown = 2 ** (7 * size) - 1
    length = int.from_bytes(header[4 : 4 + size]) & unknown
    return None if length == unknown else 4 + size + length


def _avi_length(header: bytes) -> int | None:
    length = int.from_bytes(header[4:8], "little")
    return 8 + length if header[:4] == b"RIFF" and length != 2**32 - 1 else None


def _asf_length(header: bytes) -> int | None:
    return int.from_bytes(header[16:24], "little") if header[:4] in (_ASF_HEADER, _ASF_DATA) else None


def _flv_length(header: bytes) -> int | None:
    if header[:3] == b"FLV":
        return int.from_bytes(header[5:9]) + 4
    # A part holds sound, a picture or metadata, between a header of 11 bytes and a trailer of 4.
    return 15 + int.from_bytes(header[1:4]) if header[0] in (8, 9, 18) else None


_BY_FIRST_BYTES: dict[bytes, _Length] = {
    _MATROSKA_HEADER: _matroska_length,
    b"RIFF": _avi_length,
    _ASF_HEADER: _asf_length,
    b"FLV\x01": _flv_length,
}


def is_cut_short(path: Path) -> bool:
    """Return whether a part of a video reaches past the file's end. MPEG's streams have no lengths, so none does."""
    end, size = 0, path.stat().st_size
    with path.open("rb") as file:
        length_of = _BY_FIRST_BYTES.get(file.read(4), _mp4_length)
        while end < size:
            file.seek(end)
            if not (length := length_of(file.read(_HEADER_BYTES))):
                return False
            end += length
    return end > size
