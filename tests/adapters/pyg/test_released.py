"""What users saved with each release still loads, and gives the same results. See tests/released/store.py."""

import io

import pytest
import torch
import torch_geometric
from packaging.version import Version
from torch_geometric.data import Batch, Data
from torch_geometric.nn import PointNetConv

import released
from helpers import relative_error
from mps_ports.pyg import PointNetConvMPS
from mps_recipes.pointnet.networks import Classifier, Level, Segmenter

pytestmark = pytest.mark.usefixtures("patched")
needs_pyg_2_8 = pytest.mark.skipif(
    Version(torch_geometric.__version__).release < (2, 8), reason="the layers were pickled with PyG 2.8"
)


@pytest.fixture(params=[1, 2])
def load(request):
    """Return a function that loads a file of one version of the format."""
    folder = released.path(request.param, "pyg")
    return lambda name, device="cpu": torch.load(folder / f"{name}.pt", map_location=device, weights_only=False)


@needs_pyg_2_8
@pytest.mark.parametrize("name", ["conv", "patched_conv", "patched_edge_conv"])
def test_a_whole_layer_gives_the_same_output_and_trains(load, device, name, fallbacks):
    stored = load(name, device)
    layer, inputs = stored["object"], stored["inputs"]
    assert relative_error(layer(*inputs), stored["output"]) < 1e-6
    layer.train()(*inputs).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
    assert not fallbacks


@needs_pyg_2_8
def test_a_loaded_layer_keeps_its_class_and_can_be_saved_again(load):
    assert type(load("patched_conv")["object"]) is PointNetConv
    stored, file = load("conv"), io.BytesIO()
    torch.save(stored["object"], file)
    file.seek(0)
    layer = torch.load(file, weights_only=False)
    assert type(layer) is PointNetConvMPS
    assert relative_error(layer(*stored["inputs"]), stored["output"]) < 1e-6


@needs_pyg_2_8
def test_a_loaded_layer_can_still_take_pygs_own_path(load, fallbacks):
    """That path runs code which PyG generates from the pickle's description of the class."""
    stored = load("conv")
    stored["object"].register_message_forward_hook(lambda *_: None)
    assert relative_error(stored["object"](*stored["inputs"]), stored["output"]) < 1e-6
    assert fallbacks


@needs_pyg_2_8
def test_a_whole_network_that_holds_the_convolution(load):
    stored = load("network")
    torch.manual_seed(0)  # for the first point of fps
    level = stored["object"](*stored["inputs"])
    assert type(level) is Level
    assert torch.equal(level.pos, stored["output"].pos)
    assert relative_error(level.features, stored["output"].features) < 1e-6


@pytest.mark.parametrize("name", ["function", "patched_function"])
def test_an_object_that_holds_a_function(load, mps, name):
    stored = load(name, mps)
    assert torch.equal(stored["object"](*stored["inputs"]), stored["output"])


@pytest.mark.parametrize(("name", "network"), [("classifier", Classifier), ("segmenter", Segmenter)])
def test_a_recipes_checkpoint(name, network):
    stored = torch.load(released.path(1, f"pyg/{name}.pt"))
    model = network(len(stored["labels"])).eval()
    model.load_state_dict(stored["model"])
    torch.manual_seed(0)  # for the first point of fps
    assert relative_error(model(Batch.from_data_list([Data(**stored["inputs"])])), stored["output"]) < 1e-5
