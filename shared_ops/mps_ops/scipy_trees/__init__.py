"""Search and sampling in one large cloud on the CPU, through SciPy's k-d tree. It needs NumPy and SciPy.

SciPy measures in float64, and breaks ties as it likes. So it only proposes candidates. Wherever rounding could matter,
they are measured again as a brute-force search measures them, and the indices are exactly that search's.
"""

from .sampling import farthest_points
from .search import count_within_radius, find_neighbors

__all__ = ["count_within_radius", "farthest_points", "find_neighbors"]
