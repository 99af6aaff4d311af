"""Whether a mapping can be trusted. ``benchmarks/verdict_cell2location.py`` tries the limits on known slides."""
