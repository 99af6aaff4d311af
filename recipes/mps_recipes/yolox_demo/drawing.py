"""Draw detections on an image."""

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from mps_ports.yolox._detector import Detections


def annotated(rgb: np.ndarray, found: Detections, least: int = 0) -> Image.Image:
    """An image whose longer side is at most half of ``least`` is enlarged, or the labels would hide it."""
    zoom = max(least // max(rgb.shape[:2]), 1)
    image = Image.fromarray(rgb).resize((zoom * rgb.shape[1], zoom * rgb.shape[0]), Image.Resampling.NEAREST)
    draw, line = ImageDraw.Draw(image), max(round(max(image.size) / 400), 1)
    font = ImageFont.load_default(max(7 * line + 2, 12))
    boxes = np.nan_to_num(zoom * found.boxes).clip(0, np.array(image.size * 2) - 1).tolist()
    for index in reversed(range(len(found))):
        colour = tuple(int(part) for part in colormaps["tab20"](int(found.labels[index]) % 20, bytes=True)[:3])
        text = f"{found.names[index]} {found.scores[index]:.0%}"
        draw.rectangle(boxes[index], outline=colour, width=line)
        corner = max(min(boxes[index][0], image.width - draw.textlength(text, font)), 0), boxes[index][1]
        draw.rectangle(draw.textbbox(corner, text, font, anchor="lt"), fill=colour)
        draw.text(corner, text, "black", font, anchor="lt")
    return image
