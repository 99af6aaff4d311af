"""Which code is told that there is CUDA."""

import importlib
import sys

import pytest
import torch

import mps_ports
from mps_ports.cuda._emulation import WITH_CUDA, WITHOUT_CUDA

QUESTION = "import torch\ndef has_cuda():\n    return torch.cuda.is_available()\n"


@pytest.fixture
def has_cuda(tmp_path, monkeypatch):
    """Return a function that writes and imports a package, and returns the answer that it gets."""

    def ask(*, knows_mps, is_installed):
        (tmp_path / "segmenter" / "devices").mkdir(parents=True)
        (tmp_path / "segmenter" / "__init__.py").write_text(QUESTION)
        (tmp_path / "segmenter" / "devices" / "mac.py").write_text("torch.backends.mps.is_available()" * knows_mps)
        if is_installed:
            (tmp_path / "segmenter_lib-1.0.dist-info").mkdir()
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("segmenter").has_cuda()

    yield ask
    sys.modules.pop("segmenter", None)


@pytest.mark.parametrize("is_installed", [False, True])
@pytest.mark.parametrize("knows_mps", [False, True])
def test_only_an_installed_library_that_asks_about_mps_finds_no_cuda(has_cuda, knows_mps, is_installed):
    assert has_cuda(knows_mps=knows_mps, is_installed=is_installed) != (knows_mps and is_installed)


@pytest.mark.parametrize(("variable", "answer"), [(WITH_CUDA, True), (WITHOUT_CUDA, False)])
def test_the_user_names_exceptions(has_cuda, monkeypatch, variable, answer):
    monkeypatch.setenv(variable, "other, segmenter")
    assert has_cuda(knows_mps=answer, is_installed=True) == answer


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_cellpose_takes_its_own_path():
    models = pytest.importorskip("cellpose.models")
    image = torch.rand(32, 32).numpy()

    def flows():
        torch.manual_seed(0)
        model = models.CellposeModel(gpu=True, pretrained_model=False)
        assert (model.gpu, model.device.type) == (True, "mps")
        return torch.from_numpy(model.eval(image, channels=[0, 0], diameter=30, bsize=32)[1][1])

    patched = flows()
    mps_ports.unpatch()
    assert torch.equal(patched, flows())
