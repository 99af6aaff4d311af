"""The upstream tutorials, run through the ports."""
