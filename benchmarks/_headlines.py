"""Write the README's table of headline figures from results.csv."""

from _results import Row
from _tables import cases, markdown, ratio

# The words for each job, with its benchmark and case.
JOBS = {
    "Training cell2location on a slide of 4,035 spots": ("cell2location", "Mapping, an epoch"),
    "Training scVI on 18,641 cells": ("scvi", "scVI"),
    "Finding objects in 2,050 JPEG files, after the imports": (
        "jobs",
        "YOLOX-Nano from JPEG files to boxes, 2,050 of 640 × 480",
    ),
    "Training N2V in 2-D and denoising 24 files, after the imports": (
        "jobs",
        "N2V in 2-D, 5 epochs on one TIFF file of 1,400 × 1,100, and denoising 24",
    ),
    "Denoising a 3-D stack with a trained CAREamics model": ("networks", "Flywing prediction, in 4 GB"),
}


def headlines(rows: list[Row]) -> str:
    """Return a table with the gain of each job, and the hardware that measured it."""
    found = {job: cases(rows, benchmark)[case] for job, (benchmark, case) in JOBS.items()}
    lines = [
        (job, ratio("time")(figures) or ratio("after imports")(figures), figures[0].hardware)
        for job, figures in found.items()
    ]
    return markdown([("Job", "Times faster than upstream", "Hardware"), *lines])
