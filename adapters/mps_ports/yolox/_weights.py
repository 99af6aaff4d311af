"""Find and read weights, and build the model that they belong to."""

import os
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from yolox.config import YoloxConfig
from yolox.models import yolox as upstream

from .._files import staged
from ._head import port

NAMES = tuple(f"yolox_{size}" for size in ("nano", "tiny", "s", "m", "l", "x"))
_RELEASE = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
_STEM, _CLASSES = "backbone.backbone.stem.conv.conv.weight", "head.cls_preds.0.weight"
_OLD_FORMAT = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)[:9]
# Megvii's trainer stores its best AP as a NumPy scalar, under either name of NumPy's core.
_SCALAR = np.float64(0).__reduce__()[0]
_NUMBERS: list[Any] = [
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
]


class Weights(NamedTuple):
    state: dict[str, Tensor]
    config: YoloxConfig
    class_names: list[str] | None


def _download(name: str) -> Path:
    """Upstream's cache is shared, so weights that it has fetched are not fetched again."""
    path, url = upstream.HOME / "weights" / f"{name}.pth", f"{_RELEASE}/{name}.pth"
    if not path.exists():
        try:
            with staged(path.parent) as scratch:
                torch.hub.download_url_to_file(url, str(scratch / path.name))
                read_checkpoint(scratch / path.name)
        except (OSError, ValueError) as error:
            raise OSError(
                f"Could not download {url} to {path.parent} ({type(error).__name__}). "
                "Fetch it another way and pass it as the weights (--weights in a recipe)."
            ) from error
    return path


def _why_unreadable(error: Exception, start: bytes) -> str:
    if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
        return "it holds pickled objects, which could run code"
    if start == _OLD_FORMAT and "zipfile" in str(error):
        return "it has the format of torch 1.5, which this torch cannot load safely; save it again with torch 2.15"
    return "it is damaged or of another kind"


def read_checkpoint(path: Path) -> dict[str, Any]:
    """A checkpoint in upstream's layout, from a ``.pth`` or safetensors file. No pickled code runs."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no weights file {path}.")
    with path.open("rb") as file:
        start = file.read(9)
        is_safetensors = start[8:] == b"{"
        file.seek(0)
        try:
            with torch.serialization.safe_globals(_NUMBERS):
                content = (
                    safetensors.torch.load_file(path) if is_safetensors else torch.load(file, "cpu", weights_only=True)
                )
        except Exception as error:
            reason = _why_unreadable(error, start)
            raise ValueError(f"Cannot read {path} as .pth or safetensors weights: {reason}.") from error
    checkpoint = content if isinstance(content, dict) and "model" in content else {"model": content}
    state = checkpoint["model"]
    if not (isinstance(state, dict) and all(isinstance(state.get(key), Tensor) for key in (_STEM, _CLASSES))):
        raise ValueError(f"{path} does not hold the weights of a YOLOX model.")
    return checkpoint


def _config(state: dict[str, Tensor]) -> YoloxConfig:
    """The named configuration that has these shapes, or else one made for them."""
    blocks = {key.split(".")[5] for key in state if key.startswith("backbone.backbone.dark2.1.m.")}
    width, depthwise = len(state[_STEM]) / 64, "backbone.backbone.dark2.0.dconv.conv.weight" in state
    named = (YoloxConfig.get_named_config(name) for name in NAMES)
    shape = (width, len(blocks), depthwise)
    config = next((c for c in named if (c.width, round(3 * c.depth), c.depthwise) == shape), None)
    config = config or YoloxConfig("custom", depth=len(blocks) / 3, width=width, depthwise=depthwise)
    config.num_classes = len(state[_CLASSES])
    return config


def named_config(name: str) -> YoloxConfig:
    config = YoloxConfig.get_named_config(name.lower())
    if config is None:
        raise ValueError(f"There is no model named {name!r}. The models are: {', '.join(NAMES)}.")
    return config


def choice(name: str | None, weights: Path | None) -> tuple[str | Path, Path | None]:
    """The arguments of ``load`` for a command's two options, each of which may be left out."""
    return (name, weights) if name else (weights or "yolox_s", None)


def load(model: str | os.PathLike[str], weights: str | os.PathLike[str] | None = None) -> Weights:
    """``model`` is a name, which ``weights`` must then fit, or a file."""
    if weights is None and (not isinstance(model, str) or Path(model).suffix or Path(model).is_file()):
        name, path = None, Path(model)
    else:
        name = named_config(os.fspath(model)).name
        path = _download(name) if weights is None else Path(weights)
    checkpoint = read_checkpoint(path)
    config = _config(checkpoint["model"])
    if name not in (None, config.name):
        actual = f"a model of width {config.width:g}" if config.name == "custom" else config.name
        raise ValueError(f"{path} holds weights for {actual}, not for {name}.")
    if "input_size" in checkpoint:
        config.input_size = config.test_size = input_size(checkpoint["input_size"])
    return Weights(checkpoint["model"], config, checkpoint.get("class_names"))


def input_size(size: int | tuple[int, int]) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and side > 0 and side % 32 == 0 for side in sides):
        raise ValueError(f"The size must be a positive multiple of 32, or a height and width that are, not {size}.")
    return int(sides[0]), int(sides[1])


def build(config: YoloxConfig, state: dict[str, Tensor] | None, *, new_classes: bool = False) -> nn.Module:
    """The ported model on the CPU. With ``new_classes``, the class outputs start afresh if their number differs."""
    # Upstream keeps the model, and a second call would reset its biases.
    config.model = None
    model = config.get_model()
    if state is not None:
        own = model.state_dict()
        if new_classes and len(state[_CLASSES]) != config.num_classes:
            state = state | {key: value for key, value in own.items() if key.startswith("head.cls_preds.")}
        needed = [key for key in own if not key.endswith("num_batches_tracked")]
        misfits = [key for key in needed if getattr(state.get(key), "shape", None) != own[key].shape]
        if misfits := misfits + [key for key in state if key not in own]:
            raise ValueError(
                f"The weights do not fit {config.name}: {len(misfits)} are missing, extra or of another shape, "
                f"such as {misfits[0]}."
            )
        if broken := [key for key in needed if not state[key].isfinite().all()]:
            raise ValueError(f"The weights are not all finite, as in {broken[0]}: their training has diverged.")
        model.load_state_dict(own | state)
    return port(model)
