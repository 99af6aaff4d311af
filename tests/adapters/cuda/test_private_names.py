"""A release of torch or Lightning that drops a private name loses one feature, with one warning."""

import pytest
import torch

import mps_ports
from mps_ports.cuda import _upstream

NAMES = [
    _upstream.DEVICE_CONTEXT_INIT,
    _upstream.DEFAULT_GENERATOR,
    _upstream.LAZY_INIT,
    _upstream.TREE_MAP_ONLY,
    _upstream.TRAINER_INIT.under("lightning.pytorch"),
    _upstream.FABRIC_INIT.under("lightning.fabric"),
]


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "mps_ports"]


@pytest.mark.parametrize("name", NAMES, ids=lambda name: name.path)
def test_the_rest_of_the_patch_works_without_a_name(mps, name, monkeypatch, caplog):
    module = pytest.importorskip(name.module)
    mps_ports.unpatch()
    monkeypatch.delattr(module, name.path.partition(":")[2].partition(".")[0])
    with mps_ports.patch("cuda"):
        assert torch.cuda.is_available()
        assert torch.ones(1).cuda().device == mps
    reason = f"this release lacks {name.path.replace(':', '.')}"
    assert warnings_of(caplog) == [f"mps-ports: going on without {name.feature}, because {reason}."]


def test_a_module_that_lightning_has_renamed_is_named(monkeypatch, caplog):
    trainer = pytest.importorskip("lightning.pytorch").Trainer
    mps_ports.unpatch()
    monkeypatch.setattr(_upstream, "FABRIC_INIT", _upstream.Private("gone:Connector.__init__", "Fabric"))
    with mps_ports.patch("cuda"):
        assert trainer(accelerator="cuda", devices=1, logger=False).strategy.root_device.type == "mps"
    assert sum("lacks lightning.fabric.gone.Connector" in message for message in warnings_of(caplog)) == 1
