"""Keep the names that users give, such as those of classes and cell types, as text wherever they are written."""

import csv
import functools
import re
import unicodedata
from collections.abc import Iterable

from matplotlib import font_manager
from PIL import ImageFont

from .limits import require_at_most

MAX_NAME_LENGTH = 1000
# Matplotlib ships the first, which has Latin, Greek and Cyrillic. The others add scripts where they are installed.
_FONTS = ("DejaVu Sans", "Arial Unicode MS", "Hiragino Sans", "Apple SD Gothic Neo", "Noto Sans CJK JP")
# File systems allow 255 bytes, which must also hold a number and a suffix.
_MAX_FILE_NAME_BYTES = 200
# A spreadsheet takes a cell that starts with one of these signs as a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def require_names(names: Iterable[str], what: str) -> None:
    """Refuse names that cannot be shown. Call it before any long work.

    Args:
        names: The user's names.
        what: Whose names they are, such as ``"class in labels.json"``.

    Raises:
        ValueError: If a name is empty, blank, not valid Unicode, or longer than ``MAX_NAME_LENGTH``.
    """
    for name in names:
        if not name.strip():
            raise ValueError(f"A {what} has an empty name. Give it one.")
        # Python puts these in place of the bytes of a folder's name that are not UTF-8.
        if re.search("[\ud800-\udfff]", name):
            raise ValueError(f"The name {name!r} of a {what} is not valid Unicode. Type it again.")
        require_at_most(f"The length of the name {name[:20]!r}... of a {what}", len(name), MAX_NAME_LENGTH)


def plot_text(text: str) -> str:
    """Return what Matplotlib draws as ``text``, in a title, a label or a legend.

    Left alone, it reads what is between two dollar signs as a formula, and a legend drops a label that starts with an
    underscore. Different texts stay different.
    """
    escaped = text.replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith(("_", "\N{ZERO WIDTH SPACE}")) else escaped


@functools.cache
def font_families() -> list[str]:
    """Return the fonts to draw users' text in, best first. ``Run`` gives them to Matplotlib."""
    installed = set(font_manager.get_font_names())
    return [family for family in _FONTS if family in installed]


@functools.lru_cache(maxsize=1024)
def drawing_font(text: str, size: int) -> ImageFont.FreeTypeFont:
    """Return a font in which Pillow can draw ``text``, at ``size`` pixels. Pillow's own font has only ASCII."""
    paths = [font_manager.findfont(family) for family in font_families()]

    def missing_characters(path: str) -> int:
        font = font_manager.get_font(path)
        return sum(font.get_char_index(ord(character)) == 0 for character in text)

    return ImageFont.truetype(min(paths, key=missing_characters), size)


def distinct(names: Iterable[str]) -> list[str]:
    """Number the repeats among ``names``, as in ``a``, ``a (2)``. As on a Mac's disk, ``A`` repeats ``a``."""

    def key(name: str) -> str:
        return unicodedata.normalize("NFD", name).casefold()

    names = list(names)
    taken = set(map(key, names))
    last_numbers: dict[str, int] = {}
    result = []
    for name in names:
        numbered, number = name, last_numbers.get(key(name), 0) + 1
        if number > 1:
            while key(numbered := f"{name} ({number})") in taken:
                number += 1
            taken.add(key(numbered))
        last_numbers[key(name)] = number
        result.append(numbered)
    return result


def file_names(names: Iterable[str]) -> list[str]:
    """Return a file name for each of ``names``, in order, to which a suffix can be added.

    A character that a file system forbids becomes an underscore, and a long name is cut. No two results are the same
    file, so ``T/NK`` and ``T_NK`` give ``T_NK`` and ``T_NK (2)``.
    """
    allowed = (re.sub(r'^\.|[\x00-\x1f/\\:*?"<>|]', "_", name) or "_" for name in names)
    return distinct(name.encode(errors="replace")[:_MAX_FILE_NAME_BYTES].decode(errors="ignore") for name in allowed)


def csv_text(text: str) -> str:
    """Return a CSV cell that a spreadsheet shows as text: ``=1+1`` gets an apostrophe. ``from_csv_text`` undoes it."""
    return "'" + text if _FORMULA.match(text) else text


def from_csv_text(cell: str) -> str:
    """Return the text that ``csv_text`` made ``cell`` from."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def listed(option: str | None) -> tuple[str, ...]:
    """Return the names in an option such as ``--columns x,y,z``. A name that has a comma needs double quotes."""
    return tuple(name.strip() for name in next(csv.reader([option], skipinitialspace=True))) if option else ()
