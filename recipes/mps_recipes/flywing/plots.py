"""The figures of the flywing recipe."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

_MAX_CHANNELS = 4
_MAX_DETAIL_SIDE = 128


def before_and_after(noisy: np.ndarray, denoised: np.ndarray, channels: list[int]) -> None:
    """Draw each channel's slice of highest contrast before and after denoising, whole and with its middle enlarged.

    Args:
        noisy: The input, of shape ``(channels, Z, Y, X)``.
        denoised: The result, of the same shape.
        channels: The channels that were denoised, of which the first few are drawn.
    """
    shown = channels[:_MAX_CHANNELS]
    depth, height, width = noisy.shape[1:]
    side = min(_MAX_DETAIL_SIDE, height, width, max(height, width) // 2)
    top, left = (height - side) // 2, (width - side) // 2
    row_inches = 0.6 + 3.6 * min(1.5, max(1, height / width))
    _, grid = plt.subplots(len(shown), 4, figsize=(15, len(shown) * row_inches), squeeze=False, layout="constrained")
    for channel, panels in zip(shown, grid, strict=True):
        z = int(np.argmax([plane.std() for plane in denoised[channel]]))
        low, high = np.percentile(noisy[channel, z], [0.5, 99.5])
        slice_label = f", slice {z + 1} of {depth}" if depth > 1 else ""
        channel_label = f", channel {channel + 1}" if len(noisy) > 1 else ""
        for column, (name, stack) in enumerate({"Input": noisy, "Denoised": denoised}.items()):
            whole, detail = panels[column], panels[column + 2]
            whole.imshow(stack[channel, z], cmap="gray", vmin=low, vmax=high)
            whole.add_patch(Rectangle((left - 0.5, top - 0.5), side, side, fill=False, color="orange"))
            whole.set_title(name + slice_label + channel_label)
            detail.imshow(stack[channel, z, top : top + side, left : left + side], cmap="gray", vmin=low, vmax=high)
            detail.set_title(f"{name}, the square enlarged")
        for panel in panels:
            panel.set_axis_off()


def losses(history: dict[str, list[float | None]]) -> None:
    """Draw one curve for each entry of ``history``, which holds the loss of every epoch."""
    _, panel = plt.subplots(figsize=(6, 4))
    for name, values in history.items():
        panel.plot(range(1, len(values) + 1), np.array(values, float), marker=".", label=name.capitalize())
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.set(xlabel="Epoch", ylabel="Squared error at the masked voxels", title="Noise2Void loss")
    panel.legend()
