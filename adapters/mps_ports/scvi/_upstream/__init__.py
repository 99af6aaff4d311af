"""The private names that this port uses, in one module for each framework.

A release that drops one costs the fast path that needs it, with a warning, and never the import.
"""
