"""The tests of heads, losses and postprocess run against whichever distribution provides ``yolox``."""

import pytest
import torch

import mps_ports


@pytest.fixture(scope="session")
def head_class():
    models = pytest.importorskip("yolox.models")
    return getattr(models, "YoloxHead", None) or models.YOLOXHead


@pytest.fixture(autouse=True)
def _unpatch():
    yield
    mps_ports.unpatch()


@pytest.fixture(scope="session")
def nano(real_data):
    """The path of a trained Nano's weights."""
    pytest.importorskip("yolox.config")
    return real_data / "yolox" / "yolox_nano.safetensors"


@pytest.fixture
def stock_nano(nano):
    from safetensors.torch import load_file
    from yolox.config import YoloxNano

    model = YoloxNano().get_model()
    model.load_state_dict(load_file(nano))
    return model


@pytest.fixture
def features():
    """What a backbone of width 1/16 gives for two images of 96 × 160."""
    return [torch.randn(2, 2 * stride, 96 // stride, 160 // stride) for stride in (8, 16, 32)]
