"""Draw detections on an image."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont


@functools.lru_cache(maxsize=256)
def _default_font(_text: str, size: int) -> ImageFont.FreeTypeFont:
    """Return the font that Matplotlib ships, which has Latin, Greek and Cyrillic. Pillow's own has only ASCII."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


@functools.cache
def _colour(label: int) -> tuple[int, ...]:
    return tuple(int(part) for part in matplotlib.colormaps["tab20"](label % 20, bytes=True)[:3])


@functools.lru_cache(maxsize=512)
def _lettering(text: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    """Return a text as a grey mask with no margin. Setting it takes longer than all the rest of an object's drawing."""
    left, top, right, bottom = map(int, ImageDraw.Draw(Image.new("L", (1, 1))).textbbox((0, 0), text, font))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), text, 255, font)
    return mask


def annotated(
    rgb: np.ndarray,
    objects: Sequence[tuple[Sequence[float], float, int, str]],
    enlarge_to: int = 0,
    font_for: Callable[[str, int], ImageFont.FreeTypeFont] = _default_font,
) -> Image.Image:
    """Draw each object's box, class and score on a copy of an image.

    Args:
        rgb: An array of uint8 and shape ``(height, width, 3)``.
        objects: The box, score, label and name of each, from the highest score to the lowest.
        enlarge_to: A small image is enlarged by the largest whole factor that keeps its longer side within this many
            pixels, so that the captions do not hide it.
        font_for: What gives the font for a name and a size in pixels.

    Returns:
        The drawing.
    """
    height, width = rgb.shape[:2]
    zoom = max(enlarge_to // max(height, width), 1)
    image = Image.fromarray(rgb)
    if zoom > 1:
        image = image.resize((zoom * width, zoom * height), Image.Resampling.NEAREST)
    draw = ImageDraw.Draw(image)
    line_width = max(round(max(image.size) / 400), 1)
    last_x, last_y = image.width - 1, image.height - 1
    # The highest score is drawn last, so that it lies on top.
    for box, score, label, name in reversed(objects):
        corners = np.nan_to_num(np.multiply(box, zoom)).clip(0, [last_x, last_y, last_x, last_y]).tolist()
        colour = _colour(label)
        # A black edge keeps the box visible on a background of its own colour.
        edge = np.add(corners, [-1, -1, 1, 1]).tolist()
        draw.rectangle(edge, outline="black", width=line_width + 2)
        draw.rectangle(corners, outline=colour, width=line_width)
        caption = _lettering(f"{name} {score:.0%}", font_for(name, max(7 * line_width + 2, 12)))
        # The caption starts at the box's top left corner, or further in if it would run off the image.
        left = max(min(int(corners[0]), image.width - caption.width), 0)
        top = max(min(int(corners[1]), image.height - caption.height), 0)
        draw.rectangle((left, top, left + caption.width, top + caption.height), fill=colour)
        draw.bitmap((left, top), caption, "black")
    return image
