import shutil

import torch

import mps_ops
import mps_ports
from helpers import python
from mps_ops.runtime import KernelGate, registry
from mps_ports._cli.doctor import device as doctor


def test_a_new_folder_of_ops_is_found_with_no_list(tmp_path):
    shutil.copytree(mps_ops.__path__[0], tmp_path / "mps_ops")
    (folder := tmp_path / "mps_ops" / "new").mkdir()
    (folder / "__init__.py").touch()
    (folder / "op.py").write_text("from ..runtime import *\nKernelGate('new', None)\nAutotuner('new', {}, 0)")
    code = "from mps_ops.runtime import registry; print('new' in registry.gates(), 'new' in registry.autotuners())"
    result = python("-c", code, cwd=tmp_path)
    assert result.stdout.split() == ["True", "True"], result.stderr


def test_a_users_gate_shows_in_the_doctor_and_then_in_status(mps, monkeypatch):
    monkeypatch.setattr(KernelGate, "instances", registry.gates())
    KernelGate("mine", lambda device, kernel: [torch.full((1,), 2.0 + kernel, device=device)])
    assert "mine" not in mps_ports.status()
    assert [check.run().level for check in doctor.checks() if check.name == "mine"] == ["problem"]
    assert mps_ports.status()["mine"].endswith("the kernel disagrees with the plain version (3 for 2)")


def test_the_base_install_has_no_numpy_and_lists_the_other_folders():
    code = "from mps_ops.runtime import registry; print(registry.import_ops()['mps_ops.svi'], *registry.gates())"
    result = python("-c", f"import sys; sys.modules['numpy'] = None; {code}")
    assert result.stdout.startswith("numpy "), result.stderr
    assert {"fps", "nms", "conv2d", "conv3d", "softplus"} <= set(result.stdout.split())
