"""The five checks: the limit of each, and what it tells the user."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...._core.folders import first_few
from .measures import FreeType, Measures

_FEWEST_EPOCHS, _LARGEST_FALL = 100, 0.01
_SMALLEST_GAIN_OVER_SHUFFLED, _SMALLEST_MARKER_SLOPE = 1.3, 0.5
# A free type must gain more than noise would. It then counts if it explains much, or has a few markers of its own. The
# share of mitochondrial RNA alone can put several genes at three times the fit.
_OVER_CHANCE, _LARGE_SHARE, _MARKER_FOLD, _FEWEST_MARKERS = 1.5, 0.2, 4, 4
# It also counts if it explains a little, and gains this many times as much as the free types from other starts.
_SMALL_SHARE, _OVER_OTHERS = 0.04, 2.5
_GENES_TO_NAME = 10
_SMALLEST_CORRELATION, _LARGEST_DISAGREEMENT = 0.8, 0.25
_SCALE_FACTOR = 2


class Check(NamedTuple):
    """Whether a check has passed, and a few sentences that say what was found and, if it failed, what to do."""

    ok: bool
    text: str


def converged(losses: np.ndarray) -> Check:
    """Judge each epoch's loss by its fall over the last third of the epochs."""
    if len(losses) < _FEWEST_EPOCHS:
        return Check(False, f"The mapping has trained for only {len(losses)} epochs. Train it for longer.")
    window = len(losses) // 12
    earlier, last = np.median(losses[-5 * window : -4 * window]), np.median(losses[-window:])
    if (fall := (earlier - last) / abs(last)) <= _LARGEST_FALL:
        return Check(True, f"The loss has levelled off after {len(losses):,} epochs.")
    return Check(
        False,
        f"The loss is still falling: by {fall:.1%} over the last third of {len(losses):,} epochs. Train for longer, or "
        "let the fast fit choose the epochs.",
    )


def signatures(measures: Measures, cell_types: Sequence[str]) -> Check:
    """Judge whether the signatures belong to this slide."""
    gain = measures.gain_over_shuffled()
    found = f"The signatures explain {gain:.1f} times as much of the slide's variation as they do with shuffled genes."
    if not gain >= _SMALLEST_GAIN_OVER_SHUFFLED:
        return Check(
            False,
            f"{found} So the maps may mean nothing. See that the reference is of this tissue and species, and that its "
            "genes' names are in line with their rows. Otherwise the locations have too few counts, or hardly differ.",
        )
    slopes = zip(cell_types, measures.marker_slopes(), strict=True)
    if astray := [name for name, slope in slopes if slope < _SMALLEST_MARKER_SLOPE]:
        return Check(
            False,
            f"The markers of these cell types do not follow their maps: {first_few(astray)}. Each may stand in for a "
            "type that the reference lacks. Check its cells' labels, or leave it out.",
        )
    return Check(True, found)


def _is_missing_type(candidate: FreeType, free_types: Sequence[FreeType]) -> bool:
    others = [max(each.over_chance, 1) for each in free_types if each is not candidate] or [np.inf]
    return candidate.over_chance > _OVER_CHANCE and bool(
        candidate.share > _LARGE_SHARE
        or (candidate.folds > _MARKER_FOLD).sum() >= _FEWEST_MARKERS
        or (candidate.share > _SMALL_SHARE and candidate.over_chance > _OVER_OTHERS * np.median(others))
    )


def unexplained_genes(measures: Measures) -> np.ndarray:
    """Return the genes that are furthest above the fit, as positions in the sample's. There are none if it is good."""
    free_types = measures.free_types()
    if not (counting := [each for each in free_types if _is_missing_type(each, free_types)]):
        return np.zeros(0, int)
    folds = max(counting, key=lambda each: each.share).folds
    return np.argsort(-folds)[: np.clip((folds > 1).sum(), 1, _GENES_TO_NAME)]


def unexplained(genes: Sequence[str], excess: pd.Series | None) -> Check:
    """Name the genes that are above the fit, and the locations where their ``excess`` over it is largest."""
    if excess is None:
        return Check(True, "No group of genes and locations is far above the fit.")
    return Check(
        False,
        f"These genes are far above the fit at some locations: {', '.join(genes)}. That is most so at "
        f"{', '.join(map(str, excess.nlargest(3).index))}. The reference may lack a cell type or state with these "
        "markers, whose cells are then given to other types. Add it to the reference, or distrust the maps there.",
    )


def depth(measures: Measures, median_counts: float) -> Check:
    """Judge whether a location's counts settle its composition."""
    correlation, disagreement = measures.split_half()
    found = (
        f"The median location has {median_counts:,.0f} counts of these genes. Two random halves of a location's counts "
        f"give {disagreement:.0%} of them to different cell types."
    )
    if correlation >= _SMALLEST_CORRELATION or disagreement <= _LARGEST_DISAGREEMENT:
        return Check(True, f"The counts are enough to tell these cell types apart. {found}")
    return Check(
        False,
        f"The counts are too few to tell these cell types apart, so absent types get a share too. {found} Use larger "
        "bins, or merge similar types in the reference.",
    )


def scale(totals: pd.DataFrame) -> Check:
    """Judge the "fitted" cells at a location against the "prior", which are columns with a row for each batch."""
    ratios = totals["fitted"] / totals["prior"]
    name = np.abs(np.log(ratios)).idxmax()
    fitted, prior = totals.loc[name, ["fitted", "prior"]]
    where = f" of {name}" * (len(totals) > 1)
    found = f"The fitted means sum to {fitted:.3g} cells at a location{where}, and the prior is {prior:.3g}."
    if ratios.between(1 / _SCALE_FACTOR, _SCALE_FACTOR).all():
        return Check(True, found)
    return Check(
        False,
        f"{found} So the abundances are not numbers of cells. Use the proportions, or scale them by counted nuclei.",
    )
