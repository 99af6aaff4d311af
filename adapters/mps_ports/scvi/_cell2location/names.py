"""Names that an h5ad file can store as columns."""

import itertools
from collections.abc import Iterable
from typing import Any


def unused_name(name: str, taken: Iterable[str]) -> str:
    """Return ``name`` or, if that is taken, the first free one of ``name (2)``, ``name (3)`` and so on."""
    taken = set(taken)
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([name], numbered) if candidate not in taken)


def storable_names(columns: Iterable[Any]) -> list[Any]:
    """Rename the columns that h5ad cannot store. ``T/NK`` becomes ``T_NK``, or ``T_NK (2)`` if there is one already."""
    names = list(columns)
    texts, seen = [str(name) for name in names], set()
    for place, text in enumerate(texts):
        if "/" in text or text in (".", "_index") or text in seen:
            wanted = f"{text}_" if text in (".", "_index") else text.replace("/", "_")
            names[place] = texts[place] = unused_name(wanted, texts)
        seen.add(texts[place])
    return names
