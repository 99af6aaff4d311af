"""The one reader of image files: tifffile reads TIFF, and Pillow the other formats.

``pictures`` gives pages as a viewer shows them. ``stacks`` gives a TIFF file's values for measuring, with the ``form``
in which to write a result like it. These modules need an extra, so nothing imports them until an image is read.
"""
