"""Pair the genes of a slide with those of the reference, by whichever names the two share most."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .subsets import subset

FEWEST_GENES = 10
# Among equally good columns, these win, in this order.
_PREFERRED_COLUMNS = ("gene_ids", "GeneID-2", "gene_id", "feature_name", "SYMBOL")
_NAME_COLUMN = re.compile(r"gene|feature|ensembl|entrez|hgnc|mgi|symbol|name|index|ids?$", re.IGNORECASE)
_NUMBER_COLUMN = re.compile(r"entrez|ids?$", re.IGNORECASE)
# This tells row numbers from Entrez ids: no table of genes is this long, and any list of ids has larger numbers.
_MAX_ROW_NUMBER = 100_000
_INDEX = "names"


def _without_versions(names: pd.Index) -> pd.Index:
    # Only an Ensembl id has a version. AC010608.1 and AC010608.2 are different genes.
    return names.str.replace(r"^(ENS[A-Z]*G\d+)\.\d+$", r"\1", regex=True)


# The ways to normalise names before matching them, from strict to lenient, each with its description.
_SPELLINGS: dict[str, Callable[[pd.Index], pd.Index]] = {
    "": lambda names: names,
    ", without Ensembl's versions": _without_versions,
    ", in any letter case": lambda names: _without_versions(names.str.upper()),
}


def _namings(var: pd.DataFrame) -> dict[str, pd.Index]:
    """Return each way in which a table names its genes, by the words for it. A gene with no name has an empty one."""
    found = [column for column in var if _NAME_COLUMN.search(str(column)) and "type" not in str(column).lower()]
    columns = dict.fromkeys([*(column for column in _PREFERRED_COLUMNS if column in var), *found])
    namings = {}
    for column, values in [*((column, var[column]) for column in columns), (None, var.index.to_series())]:
        names = pd.Index(values.astype(object).where(values.notna(), "").map(str).str.strip(), object).rename(None)
        numbers = pd.to_numeric(names[names != ""], errors="coerce")
        may_be_ids = column is None or _NUMBER_COLUMN.search(column)
        if np.isnan(numbers).any() or (may_be_ids and numbers.max() > _MAX_ROW_NUMBER):
            namings[_INDEX if column is None else f"column {column}"] = names
    return namings


def _unambiguous(names: pd.Index) -> pd.Series:
    """Return the position of each name that occurs once."""
    return pd.Series(np.arange(len(names)), names)[~names.duplicated(keep=False) & (names != "")]


def _is_mitochondrial(namings: dict[str, pd.Index]) -> np.ndarray:
    return np.any([np.asarray(names.str.upper().str.startswith("MT-"), bool) for names in namings.values()], axis=0)


def _species(namings: dict[str, pd.Index]) -> set[str]:
    """Return how a table's Ensembl ids start, as in ENSG for humans and ENSMUSG for mice."""
    return {start for names in namings.values() for start in names.str.extract(r"^(ENS[A-Z]*G)\d{11}")[0].dropna()}


def _examples(namings: dict[str, pd.Index]) -> str:
    return "; ".join(f"{', '.join(names[:2])}, ..." for names in namings.values()) or "only row numbers"


class Pairing(NamedTuple):
    """The genes that a slide shares with the reference, in the slide's order.

    Attributes:
        in_slide: Their positions in the slide.
        in_reference: Their positions in the reference.
        reference_names: The names of all the reference's genes, of the kind that matched.
    """

    in_slide: np.ndarray
    in_reference: np.ndarray
    reference_names: pd.Index


def pair(slide: pd.DataFrame, reference: pd.DataFrame, source: str, target: str) -> Pairing:
    """Match two tables of genes, and print how many matched and by what. Ambiguous and mitochondrial ones are left out.

    Args:
        slide: The ``var`` of a slide.
        reference: The ``var`` of the reference, or the signatures' names as an index.
        source: What to call the slide.
        target: What to call the reference.

    Raises:
        ValueError: If they share too few genes, or only the symbols of different species.
    """
    ours, theirs = _namings(slide), _namings(reference)
    matches = {}
    for spelling, spell in _SPELLINGS.items():
        sides = [{kind: _unambiguous(spell(names)) for kind, names in side.items()} for side in (ours, theirs)]
        for (our_kind, left), (their_kind, right) in itertools.product(*(side.items() for side in sides)):
            found = right.index.get_indexer(left.index)
            matches[our_kind, their_kind, spelling] = left.to_numpy()[found >= 0], right.to_numpy()[found[found >= 0]]
    count = max((len(positions) for positions, _ in matches.values()), default=0)
    if count < FEWEST_GENES:
        raise ValueError(
            f"{source} ({_examples(ours)}) and {target} ({_examples(theirs)}) share {count} genes. "
            "Use one species, and put Ensembl ids or symbols in var_names or a column of var in both."
        )
    (our_kind, their_kind, spelling), (in_slide, in_reference) = next(
        match for match in matches.items() if len(match[1][0]) == count
    )
    our_species, their_species = _species(ours), _species(theirs)
    is_case_apart = "case" in spelling and 2 * len(matches[our_kind, their_kind, ""][0]) < count
    if is_case_apart and our_species and their_species and our_species.isdisjoint(their_species):
        raise ValueError(
            f"{source} ({min(our_species)}...) and {target} ({min(their_species)}...) are of different species, in "
            "which one symbol need not be one gene. Rename the genes of one to their orthologues in the other."
        )
    by_what = f"its {our_kind} and the {their_kind} of {target}{spelling}"
    print(f"{source}: {count:,} of {len(slide):,} genes match, by {by_what}.")
    if is_case_apart and not our_species & their_species:
        print("Warning: most names differ in case. If the species differ, a shared symbol need not be the same gene.")
    repeated = sum(
        (names.duplicated(keep=False) & (names != "")).sum() for names in (ours[our_kind], theirs[their_kind])
    )
    # Mitochondrial genes reflect how the cells were prepared rather than how many there are.
    # Either table may have the symbols.
    is_mitochondrial = _is_mitochondrial(ours)[in_slide] | _is_mitochondrial(theirs)[in_reference]
    if repeated or is_mitochondrial.any():
        print(f"Left out: {is_mitochondrial.sum():,} mitochondrial genes, and {repeated:,} whose names repeat.")
    return Pairing(in_slide[~is_mitochondrial], in_reference[~is_mitochondrial], theirs[their_kind])


def usable(names: pd.Index) -> np.ndarray:
    """Return the positions of the names that occur once and are not empty."""
    return _unambiguous(names).to_numpy()


def renamed(adata: AnnData, positions: np.ndarray, names: pd.Index) -> AnnData:
    """Return the genes at these positions under new names. Their earlier ones are kept in ``var["SYMBOL"]``."""
    adata = subset(adata, genes=positions)
    if "SYMBOL" not in adata.var and not adata.var_names.equals(names):
        adata.var["SYMBOL"] = adata.var_names
    adata.var_names = names
    return adata


def shared(*lists: pd.Index) -> pd.Index:
    """Return the genes that are in all lists, in the order of the first, or raise a ValueError if they are too few."""
    genes = lists[0][np.all([lists[0].isin(others) for others in lists], axis=0)]
    if len(genes) < FEWEST_GENES:
        raise ValueError(
            f"All slides and the usable genes of the reference share {len(genes)} genes. Map unlike slides apart, or "
            "lower --gene-min-cells, --gene-min-share or --gene-min-mean."
        )
    return genes
