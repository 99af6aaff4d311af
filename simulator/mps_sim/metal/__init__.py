"""Metal source off a Mac: run on the CPU (``library``), and compiled strictly (``strict``)."""
