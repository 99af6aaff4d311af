import inspect

import numpy as np
import pytest
import torch

from careamics import CAREamist
from mps_ports.careamics import CAREamistMPS
from stacks import configuration, image, train

DIRECTIONS = pytest.mark.parametrize(("writer", "reader"), [(CAREamistMPS, CAREamist), (CAREamist, CAREamistMPS)])
HAS_BMZ = "NotImplementedError(" not in inspect.getsource(CAREamist.export_to_bmz)


@pytest.fixture(autouse=True)
def _where_stock_runs(pytestconfig, request):
    if pytestconfig.getoption("--mps-torch") in ("2.7", "2.8"):
        request.getfixturevalue("simulate")("2.9")


def assert_same_predictions(first, second):
    x = image(8, 16, 20, seed=5)
    np.testing.assert_allclose(first.predict(x)[0], second.predict(x)[0], rtol=0, atol=1e-4 * x.std())


@DIRECTIONS
@pytest.mark.parametrize("algorithm", ["n2v2", "care"])
def test_checkpoints_load_predict_and_resume(make, ours, writer, reader, algorithm):
    written = train(make(configuration(algorithm), writer))
    path = written.get_checkpoints()[-1]
    assert b"mps_ports" not in path.read_bytes()
    assert torch.load(path, map_location="cpu")["optimizer_states"][0]["param_groups"][0]["fused"] is None
    read = make(kind=reader, checkpoint_path=path)
    assert_same_predictions(written, read)
    read.trainer.fit_loop.max_epochs = 2
    (optimizer,) = train(read).trainer.optimizers
    assert {float(state["step"]) for state in optimizer.state.values()} == {4}


@pytest.mark.skipif(not HAS_BMZ, reason="this release of careamics has no BioImage.IO export")
@DIRECTIONS
def test_bioimageio_exports(make, request, tmp_path, writer, reader):
    written = train(make(configuration(), writer))
    if writer is CAREamistMPS and not torch.backends.mps.is_built() and torch.backends.mps.is_available():
        request.getfixturevalue("simulate")("2.7")
    written.export_to_bmz(tmp_path / "model.zip", "Denoiser", image(8, 16, 16), [{"name": "A test"}], "N2V", "Waves")
    if not torch.backends.mps.is_built() and torch.backends.mps.is_available():
        request.getfixturevalue("simulate")("2.9")
    assert_same_predictions(written, make(kind=reader, bmz_path=tmp_path / "model.zip"))
