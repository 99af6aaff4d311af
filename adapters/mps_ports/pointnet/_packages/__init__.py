"""The stand-ins. Each module that ``_patches.py`` names has a ``modules()``, which returns what ``supply`` takes."""
