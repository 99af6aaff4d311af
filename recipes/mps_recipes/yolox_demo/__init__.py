"""YOLOX's demo: find the objects in an image, a folder or a video."""
