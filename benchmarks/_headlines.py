"""Write the README's table of headline figures from the whole jobs in results.csv."""

from _job_figures import gain, title
from _results import Row
from _tables import cases, factor, markdown

# A job of each port, through the changed import.
JOBS = "mapping", "scvi", "denoise-3d", "pyg", "jpeg"


def headlines(rows: list[Row]) -> str:
    """Return a table with the gain of each job, and the hardware that measured it."""
    found = [cases(rows, "jobs")[title(name)] for name in JOBS]
    lines = [(job[0].case, factor(gain(job)), factor(gain(job, measure="whole")), job[0].hardware) for job in found]
    return markdown([("A whole job", "Times faster than upstream", "With the imports", "Hardware"), *lines])
