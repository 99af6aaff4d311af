"""Draw detections on an image."""

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from mps_ports.yolox._detector import Detections


def annotated(rgb: np.ndarray, found: Detections) -> Image.Image:
    image = Image.fromarray(rgb)
    draw, line = ImageDraw.Draw(image), max(round(max(image.size) / 400), 1)
    font = ImageFont.load_default(7 * line + 2)
    boxes = np.nan_to_num(found.boxes).clip(0, np.array(image.size * 2) - 1).tolist()
    for index in reversed(range(len(found))):
        colour = tuple(int(part) for part in colormaps["tab20"](int(found.labels[index]) % 20, bytes=True)[:3])
        text = f"{found.names[index]} {found.scores[index]:.0%}"
        draw.rectangle(boxes[index], outline=colour, width=line)
        draw.rectangle(draw.textbbox(boxes[index][:2], text, font, anchor="lt"), fill=colour)
        draw.text(boxes[index][:2], text, "black", font, anchor="lt")
    return image
