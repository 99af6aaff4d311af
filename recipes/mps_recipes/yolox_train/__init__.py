"""YOLOX's tutorial on custom data: fine-tune on a folder in COCO's format."""
