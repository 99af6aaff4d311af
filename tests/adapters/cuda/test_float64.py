"""float64 on its way to the GPU: an error that names ``--float32``, and with that flag, float32."""

import io

import numpy as np
import pytest
import torch

from helpers import python, python_with_mps
from mps_ports.cuda._float64 import round_float64

THIRDS = np.full(2, 1 / 3)
UPLOADS = [
    "torch.from_numpy(THIRDS).cuda()",
    "torch.from_numpy(THIRDS).to('cuda', non_blocking=True)",
    "torch.from_numpy(THIRDS).to(device=torch.device('cuda:0'), dtype=torch.float64)",
    "torch.tensor(THIRDS, device='cuda')",
    "torch.as_tensor(list(THIRDS), device='cuda')",
    "torch.full((2,), 1 / 3, dtype=float, device='cuda')",
    "torch.full_like(torch.from_numpy(THIRDS), 1 / 3, device='cuda')",
    "torch.from_numpy(THIRDS).float().cuda().double()",
    "torch.from_numpy(THIRDS).float().cuda().type(torch.float64)",
    "torch.cuda.DoubleTensor(THIRDS)",
    "torch.nn.ParameterList([torch.from_numpy(THIRDS)]).cuda()[0]",
    "torch.tensor(THIRDS + 0j, device='cuda').real",
    "torch.load(saved(torch.tensor([9, *THIRDS])[1:]), map_location='cuda')",
    "torch.load(saved(torch.tensor([9, *THIRDS])[1:], is_zip=False), 'cuda', weights_only=False)",
    "torch.load(saved(torch.nn.Parameter(torch.tensor(THIRDS)), is_zip=False), 'cuda', weights_only=False)",
    "torch.tensor(list(THIRDS * 1j), device='cuda').imag",
    "torch.tensor(data=THIRDS * 1j, device='cuda').imag",
]


def saved(value, is_zip=True):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("upload", UPLOADS)
def test_it_is_rounded_only_with_the_flag(upload):
    with pytest.raises((TypeError, NotImplementedError), match="mps-ports run --cuda --float32"):
        eval(upload)
    with round_float64():
        tensor = eval(upload)
    assert (tensor.device.type, tensor.dtype) == ("mps", torch.float32)
    assert tensor.tolist() == THIRDS.astype(np.float32).tolist()


def test_the_cpu_keeps_float64_and_the_gradient_comes_back_in_it():
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    with round_float64():
        (x.cuda() * 3).sum().backward()
        assert torch.ones(1).double().dtype == x.cuda().to("cpu", torch.float64).dtype == torch.float64
    assert (x.grad.dtype, x.grad.tolist()) == (torch.float64, [3, 3])


def test_the_command_line(tmp_path):
    (script := tmp_path / "script.py").write_text("import torch\nprint(torch.ones(1).double().cuda().dtype)")
    done = python_with_mps("-m", "mps_ports", "run", "--cuda", "--float32", script)
    assert done.stdout.split() == ["torch.float32"], done.stderr
    assert "--float32 needs --cuda" in python("-m", "mps_ports", "run", "--float32", script).stderr
