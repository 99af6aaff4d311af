"""Download and read weights, and build the model that they belong to."""

import os
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from yolox.config import YoloxConfig
from yolox.models import yolox as upstream

from .._core.download import fetch
from .._core.files import staged
from ._model import port

MODEL_NAMES = ("yolox_nano", "yolox_tiny", "yolox_s", "yolox_m", "yolox_l", "yolox_x")
MAX_SIZE = 8192
_RELEASE_URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
# Every YOLOX model has these two tensors. Their lengths give its width and its number of classes.
_STEM_WEIGHT = "backbone.backbone.stem.conv.conv.weight"
_CLASS_WEIGHT = "head.cls_preds.0.weight"
# DataParallel and torch.compile each put one of these before the names of a model's tensors.
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")
# The first bytes of a file in the format of torch 1.5 and earlier.
_OLD_FORMAT_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[:9]
# Megvii's trainer stores its best AP as a NumPy scalar, which torch's safe loader has to be told about.
# NumPy 1 and 2 pickle the function that rebuilds a scalar under different module names.
_REBUILD_SCALAR = np.float64(0).__reduce__()[0]
_NUMPY_SCALAR_GLOBALS: list[Any] = [
    (_REBUILD_SCALAR, "numpy.core.multiarray.scalar"),
    (_REBUILD_SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
]


class Weights(NamedTuple):
    """A state dict, the configuration of the model that it fits, and the class names if they were saved with it."""

    state: dict[str, Tensor]
    config: YoloxConfig
    class_names: list[str] | None


def _download(name: str) -> Path:
    """Return the path of a named model's weights in upstream's own cache, after downloading them if need be."""
    path = upstream.HOME / "weights" / f"{name}.pth"
    if path.exists():
        return path
    url = f"{_RELEASE_URL}/{path.name}"
    try:
        # We know no checksums for these files, so a download enters the cache only if it reads as YOLOX weights.
        with staged(path.parent) as scratch:
            fetch(url, scratch / path.name)
            read_checkpoint(scratch / path.name)
    except (OSError, ValueError) as error:
        raise OSError(
            f"Could not download {url} to {path.parent} ({type(error).__name__}). "
            "Fetch it another way and pass it as the weights (--weights in a recipe)."
        ) from error
    return path


def _why_unreadable(error: Exception, first_bytes: bytes) -> str:
    if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
        return "it holds pickled objects, which could run code"
    if first_bytes == _OLD_FORMAT_START and "zipfile" in str(error):
        return "it has the format of torch 1.5, which this torch cannot load safely; save it again with torch 2.15"
    return "it is damaged or of another kind"


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint to the CPU, without running any pickled code.

    Args:
        path: A ``.pth`` or safetensors file, with one of upstream's checkpoints or a bare state dict.

    Returns:
        The checkpoint in upstream's layout, which has the state dict under ``"model"``.

    Raises:
        FileNotFoundError: If the file does not exist.
        ValueError: If it cannot be read safely, or does not hold the weights of a YOLOX model.
    """
    if not path.is_file():
        raise FileNotFoundError(f"There is no weights file {path}.")
    with path.open("rb") as file:
        first_bytes = file.read(9)
        file.seek(0)
        # A safetensors file starts with an 8-byte length and then a JSON object.
        is_safetensors = first_bytes[8:] == b"{"
        try:
            if is_safetensors:
                content = safetensors.torch.load_file(path)
            else:
                with torch.serialization.safe_globals(_NUMPY_SCALAR_GLOBALS):
                    content = torch.load(file, "cpu", weights_only=True)
        except Exception as error:
            reason = _why_unreadable(error, first_bytes)
            raise ValueError(f"Cannot read {path} as .pth or safetensors weights: {reason}.") from error
    checkpoint: dict[str, Any] = content if isinstance(content, dict) and "model" in content else {"model": content}
    state = checkpoint["model"]
    if isinstance(state, dict):
        state = checkpoint["model"] = {_WRAPPER_PREFIXES.sub("", str(key)): value for key, value in state.items()}
    if not isinstance(state, dict) or not all(torch.is_tensor(state.get(key)) for key in (_STEM_WEIGHT, _CLASS_WEIGHT)):
        raise ValueError(f"{path} does not hold the weights of a YOLOX model.")
    return checkpoint


def _infer_config(state: dict[str, Tensor]) -> YoloxConfig:
    """Return the named configuration whose model has these shapes, or else a custom one that has them."""
    # At a width of 1 the stem has 64 channels, and at a depth of 1 the first stage has 3 bottleneck blocks.
    width = len(state[_STEM_WEIGHT]) / 64
    prefix = "backbone.backbone.dark2.1.m."
    n_blocks = len({key.removeprefix(prefix).partition(".")[0] for key in state if key.startswith(prefix)})
    depthwise = "backbone.backbone.dark2.0.dconv.conv.weight" in state
    for config in map(named_config, MODEL_NAMES):
        if (config.width, round(3 * config.depth), config.depthwise) == (width, n_blocks, depthwise):
            break
    else:
        config = YoloxConfig("custom", depth=n_blocks / 3, width=width, depthwise=depthwise)
    config.num_classes = len(state[_CLASS_WEIGHT])
    return config


def named_config(name: str) -> YoloxConfig:
    """Return a new instance of upstream's configuration of a model such as ``"yolox_s"``.

    Raises:
        ValueError: If no model has that name.
    """
    config = YoloxConfig.get_named_config(name.lower())
    if config is None:
        raise ValueError(f"There is no model named {name!r}. The models are: {', '.join(MODEL_NAMES)}.")
    # pixeltable-yolox 0.4.1 gives every caller the same instance, and ours change its classes and sizes.
    return type(config)()


def load_weights(model: str | os.PathLike[str], weights: str | os.PathLike[str] | None = None) -> Weights:
    """Read a model's weights, and infer its configuration from them.

    Args:
        model: A model's name, or a weights file.
        weights: A file for the named model. By default Megvii's weights are downloaded.

    Returns:
        The state dict on the CPU, the configuration, and any class names that the checkpoint holds.

    Raises:
        OSError: If the file does not exist, or the download fails.
        ValueError: If the name is unknown, or the file cannot be read or belongs to another model.
    """
    if weights is None and (not isinstance(model, str) or Path(model).suffix or Path(model).is_file()):
        name, path = None, Path(model)
    else:
        name = named_config(os.fspath(model)).name
        path = _download(name) if weights is None else Path(weights)
    checkpoint = read_checkpoint(path)
    config = _infer_config(checkpoint["model"])
    if name is not None and name != config.name:
        actual = f"a model of width {config.width:g}" if config.name == "custom" else config.name
        raise ValueError(f"{path} holds weights for {actual}, not for {name}.")
    if "input_size" in checkpoint:
        config.input_size = config.test_size = input_size(checkpoint["input_size"])
    return Weights(checkpoint["model"], config, checkpoint.get("class_names"))


def input_size(size: int | tuple[int, int]) -> tuple[int, int]:
    """Return the height and width of the network's input, given both or the side of a square.

    Raises:
        ValueError: If a side is not a positive multiple of 32, the network's largest stride, or is past
            ``MAX_SIZE``.
    """
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and side > 0 and side % 32 == 0 for side in sides):
        raise ValueError(f"The size must be a positive multiple of 32, or a height and width that are, not {size}.")
    if max(sides) > MAX_SIZE:
        raise ValueError(f"The size is {max(sides):,}, and the limit is {MAX_SIZE:,}.")
    return int(sides[0]), int(sides[1])


def _check_weights(state: dict[str, Tensor], expected: dict[str, Tensor], model_name: str) -> None:
    """Raise unless ``state`` has the keys and shapes of ``expected``, and only finite values."""
    # Converted weights may lack BatchNorm's step counters, which YOLOX does not use.
    needed = [key for key in expected if not key.endswith("num_batches_tracked")]
    misfits = [key for key in needed if getattr(state.get(key), "shape", None) != expected[key].shape]
    misfits += [key for key in state if key not in expected]
    if misfits:
        raise ValueError(
            f"The weights do not fit {model_name}: {len(misfits)} are missing, extra or of another shape, "
            f"such as {misfits[0]}."
        )
    for key in needed:
        if not state[key].isfinite().all():
            raise ValueError(f"The weights are not all finite, as in {key}: their training has diverged.")


def build_model(config: YoloxConfig, state: dict[str, Tensor] | None) -> nn.Module:
    """Build a ported model on the CPU, in training mode.

    Args:
        config: Upstream's configuration. It keeps a reference to the new model, for its ``get_optimizer``.
        state: The weights to load, or None for random ones.

    Returns:
        The model.

    Raises:
        ValueError: If the weights do not fit the model, or are not all finite.
    """
    # Upstream caches the model in the configuration, and would reset that model's biases instead of building one.
    config.model = None
    model = config.get_model()
    if state is not None:
        initial = model.state_dict()
        _check_weights(state, initial, config.name)
        model.load_state_dict(initial | state)
    return port(model)
