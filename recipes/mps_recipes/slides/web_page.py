"""``report.html``: the verdict, each slide's composition and its maps, in one file that needs no other."""

import base64
import io
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path

import pandas as pd
from PIL import Image

from .._shared.run import Run
from .report import Report, shares

Checks = Mapping[str, tuple[bool, str]]

# The maps in the order shown, with their captions.
_CAPTIONS = {
    "unexplained": "Where the genes that the verdict names are above the fit.",
    "dominant_type": "The most abundant cell type at each location.",
    "abundance": "The abundance of each cell type. Each colour scale ends at its 99.2th percentile.",
    "regions": "Regions of similar composition.",
    "colocation": "Groups of cell types that occur together.",
    "spatial_qc": "The counts, the total abundance and the fitted sensitivity.",
}
# If one of these fails, the maps themselves may be wrong. The others limit how they can be read.
_ESSENTIAL = ("converged", "signatures", "unexplained")
_STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 66rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #ddd }
thead th, .checks th, .checks td:first-of-type, .number { white-space: nowrap }
tbody th { font-weight: normal }
.number { text-align: right; font-variant-numeric: tabular-nums }
.passed { color: #17663a } .failed { color: #b3261e; font-weight: bold }
.bar { width: 35% } .bar div { height: 1em; margin-top: .2em; background: #51127c; print-color-adjust: exact }
figure { margin: 1.5rem 0; break-inside: avoid } img { max-width: 100% } figcaption, footer { color: #555 }
"""


def headline(checks: Checks) -> str:
    """Return the verdict in one or two sentences."""
    failed = [name for name, (ok, _) in checks.items() if not ok]
    if not failed:
        return "All checks passed."
    advice = "Do not trust the maps as they are" if set(failed) & set(_ESSENTIAL) else "Read the maps with care"
    return f"{advice}. Failed: {', '.join(failed)}."


def _verdict(checks: Checks) -> Iterator[str]:
    yield f"<h2>Verdict</h2><p><strong>{escape(headline(checks))}</strong></p><table class=checks><tbody>"
    for name, (ok, text) in checks.items():
        outcome = "passed" if ok else "failed"
        yield f"<tr><th scope=row>{name}</th><td class={outcome}>{outcome}</td><td>{escape(text)}</td></tr>"
    yield "</tbody></table>"


def _composition(cells: pd.Series, share: pd.Series, summary: str) -> Iterator[str]:
    yield f"<table><thead><tr><th>Cell type</th><th class=number>Cells a location ({summary})</th>"
    yield "<th class=number>Share</th><td></td></tr></thead><tbody>"
    for name, part in share.sort_values(ascending=False, kind="stable").items():
        yield f"<tr><th scope=row>{escape(name)}</th><td class=number>{cells[name]:.3g}</td><td class=number>{part:.1%}"
        yield f'</td><td class=bar><div style="width: {part / (share.max() or 1):.1%}"></div></td></tr>'
    yield "</tbody></table>"


def _figure(path: Path, caption: str) -> str:
    # JPEG keeps a report of many slides small enough to send.
    with Image.open(path) as picture:
        picture.convert("RGB").save(encoded := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    source = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return f'<figure><img alt="{caption}" src="{source}"><figcaption>{caption}</figcaption></figure>'


def _page(run: Run, checks: Checks, cells: pd.DataFrame, locations: pd.Series, report: Report) -> Iterator[str]:
    yield '<!doctype html><html lang=en><head><meta charset=utf-8><meta name=viewport content="width=device-width">'
    yield f"<title>Cell types mapped by cell2location</title><style>{_STYLE}</style></head><body>"
    yield "<h1>Cell types mapped by cell2location</h1>"
    yield from _verdict(checks)
    for slide, share in shares(cells).iterrows():
        yield f"<h2>{escape(slide)}</h2><p>The composition is the average of {locations[slide]:,} locations.</p>"
        yield from _composition(cells.loc[slide], share, report.summary)
        pictures = report.pictures[slide]
        yield from (_figure(pictures[name], caption) for name, caption in _CAPTIONS.items() if name in pictures)
        if not pictures:
            yield "<p>This slide has no coordinates, so it has no maps.</p>"
    yield f"<footer>Made by mps-ports on {run.device.type}, with seed {run.seed}.</footer></body></html>"


def write(run: Run, checks: Checks, cells: pd.DataFrame, locations: pd.Series, report: Report) -> None:
    """Write the page.

    Args:
        run: The run.
        checks: For each check, whether it has passed, and its text.
        cells: The mean abundances, of shape (slides, cell types).
        locations: Each slide's number of locations.
        report: What has drawn the maps.
    """
    with run.file("report.html") as path, path.open("w", encoding="utf-8") as file:
        file.writelines(f"{part}\n" for part in _page(run, checks, cells, locations, report))
