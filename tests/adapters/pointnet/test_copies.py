"""A program's own copy of yanx27's code gets our ops if it agrees with them, and otherwise goes on serving."""

import copy
import importlib
import io
import sys
from pathlib import Path

import pytest
import torch

import mps_ports
import mps_sim
from helpers import python, python_with_mps, relative_error

SOURCE = (Path(__file__).parents[2] / "programs" / "plain_pointnet.py").read_text()
START = "torch.randint(xyz.shape[1], (len(xyz),)).to(xyz.device)"


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Return a function that imports the small program, after replacing one piece of its text."""
    monkeypatch.syspath_prepend(tmp_path)

    def load(old="", new=""):
        assert old in SOURCE
        (tmp_path / "a_copy.py").write_text(SOURCE.replace(old, new))
        importlib.invalidate_caches()
        return importlib.import_module("a_copy")

    yield load
    sys.modules.pop("a_copy", None)


def paths():
    """Return the last name of each piece of work that took the fast path, and of each that fell back."""
    names = mps_ports.status()
    return [{n.rpartition(".")[2] for n in names if n.startswith(f"pointnet {kind}")} for kind in ("fast", "fallback")]


def clouds(size=64):
    """Return points of which most are copies of the first, as the program's augmentation leaves them."""
    points = torch.randint(-64, 64, (3, size, 3)) / 64
    points[1, 20:] = points[1, 0]
    return points


def seeded(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options).tolist(), torch.rand(1).item()


@pytest.mark.parametrize("start", [START, "torch.zeros(len(xyz), dtype=torch.long, device=xyz.device)"])
def test_the_same_indices_and_random_state(program, device, start):
    module, xyz = program(START, start), clouds()
    centres = torch.cat([xyz[:, :9], xyz[:, :1] + 5], 1)
    expected = seeded(module.farthest_point_sample, xyz, 70), seeded(module.query_ball_point, 0.5, 9, xyz, centres)
    with mps_ports.patch("pointnet"):
        xyz, centres = xyz.to(device), centres.to(device)
        assert seeded(module.farthest_point_sample, xyz, npoint=70) == expected[0]
        assert seeded(module.query_ball_point, 0.5, 9, xyz, centres) == expected[1]
    assert paths() == [{"farthest_point_sample", "query_ball_point"}, set()]


def test_a_start_that_is_drawn_on_the_device(program, mps):
    module, xyz = program(START, "torch.randint(xyz.shape[1], (len(xyz),), device=xyz.device)"), clouds().to(mps)
    expected = seeded(module.farthest_point_sample, xyz, 9)
    with mps_ports.patch("pointnet"):
        assert seeded(module.farthest_point_sample, xyz, 9) == expected
    assert paths() == [{"farthest_point_sample"}, set()]


def step(model, xyz, with_xyz):
    torch.manual_seed(1)
    out = model(xyz := xyz.mT.detach().requires_grad_(with_xyz))
    out.sin().sum().backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    buffers = torch.cat([buffer.flatten().to(out.dtype) for buffer in model.buffers()])
    return out, gradients, buffers, *([xyz.grad] if with_xyz else [])


@pytest.mark.parametrize("with_xyz", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_a_fused_step_equals_the_programs_in_float64(program, device, training, with_xyz):
    model, xyz = program().Encoder().train(training), clouds()
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias, 0.5)
    if with_xyz:
        # Copies of a point tie for a maximum, and any of them may get its gradient.
        xyz[1] = clouds()[0]
    expected = step(copy.deepcopy(model).double(), xyz.double(), with_xyz)
    with mps_ports.patch("pointnet"):
        assert max(map(relative_error, step(model.to(device), xyz.to(device), with_xyz), expected)) < 2e-5
    fast, fallbacks = paths()
    assert (len(fast), fallbacks) == (2 if device.type == "cpu" else 4, set())


@pytest.mark.parametrize(
    ("old", "new", "refused"),
    [
        (START, "xyz.square().sum(2).argmax(1)", "farthest_point_sample"),
        ("return torch.stack(chosen, 1)", "return torch.stack(chosen, 1).int()", "farthest_point_sample"),
        ("    nearest = torch.full", "    torch.rand(1)\n    nearest = torch.full", "farthest_point_sample"),
        ("> radius**2", ">= radius**2", "query_ball_point"),
        ("index[:, :, :1], index", "0, index", "query_ball_point"),
        (".relu()", ".clamp(0, 6)", "PointNetSetAbstraction"),
        ("pick(points.mT, index)", "pick(points.mT, index).clamp(-50, 50)", "PointNetSetAbstractionMsg"),
        ("[pick(xyz, index) -", "[pick(xyz.detach(), index) -", "PointNetSetAbstraction"),
        ("x.max(3).values", "x.mean(3)", "PointNetSetAbstraction"),
        ("- centres[:, :, None],", "/ radius - centres[:, :, None] / radius,", "PointNetSetAbstraction"),
        ("pick(points.mT, index)", "pick(points.mT.detach(), index)", "PointNetSetAbstractionMsg"),
        ("        xyz = xyz.mT\n", "        xyz = self.latest = xyz.mT\n", "PointNetSetAbstraction"),
    ],
)
def test_an_edited_copy_keeps_its_own_results(program, mps, old, new, refused):
    model, xyz = program(old, new).Encoder(), clouds()
    expected = torch.tensor(seeded(copy.deepcopy(model), xyz.mT)[0])
    with mps_ports.patch("pointnet"):
        assert relative_error(torch.tensor(seeded(model.to(mps), xyz.mT.to(mps))[0]), expected) < 2e-5
    assert refused in paths()[1]


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("mps", torch.float16)])
def test_the_first_call_may_be_in_another_mode(program, mps, mode):
    model, xyz = program().Encoder().eval().to(mps), clouds().mT.to(mps)
    with mode(), mps_ports.patch("pointnet"):
        found = seeded(model, xyz)
    expected = seeded(model.cpu(), xyz.cpu())
    assert found[1] == expected[1]
    is_exact = mode is torch.inference_mode
    assert relative_error(torch.tensor(found[0]), torch.tensor(expected[0])) < (2e-6 if is_exact else 2e-3)
    assert bool(paths()[1]) != is_exact


def test_a_hook_that_is_added_later_is_called(program, patched, mps):
    model, xyz, calls = program().Encoder().to(mps), clouds().mT.to(mps), []
    model(xyz)
    model.fine.mlp_convs[1].register_forward_hook(lambda *_: calls.append(1))
    model(xyz)
    assert (calls, paths()[1]) == ([1], {"PointNetSetAbstraction"})


@pytest.mark.parametrize("spoil", [torch.Tensor.double, lambda xyz: xyz.index_fill(1, torch.tensor([3]), torch.nan)])
def test_input_that_is_not_covered_takes_the_programs_path(program, spoil):
    module, xyz = program(), spoil(clouds())
    expected = seeded(module.farthest_point_sample, xyz, 5), seeded(module.query_ball_point, 0.5, 9, xyz, xyz)
    with mps_ports.patch("pointnet"):
        assert seeded(module.farthest_point_sample, xyz, 5) == expected[0]
        assert seeded(module.query_ball_point, 0.5, 9, xyz, xyz) == expected[1]
    assert paths() == [set(), {"farthest_point_sample", "query_ball_point"}]


def test_unpatching_restores_the_code_and_another_signature_is_left_alone(program):
    with mps_ports.patch("pointnet"):
        module = program("query_ball_point(radius, nsample, xyz, new_xyz)", "query_ball_point(radius, k, xyz, new_xyz)")
        assert not hasattr(module.query_ball_point, "__wrapped__")
        stock = module.farthest_point_sample.__wrapped__, module.PointNetSetAbstraction.forward.__wrapped__
        torch.save(module.Encoder(), file := io.BytesIO())
        assert b"mps_ports" not in file.getvalue()
    assert (module.farthest_point_sample, module.PointNetSetAbstraction.forward) == stock


def test_the_launches_and_waits_do_not_grow_with_the_samples(program, patched, simulate, mps):
    model, xyz = program().PointNetSetAbstraction(256, 0.3, 16, [3, 8, 8]).to(mps), clouds(300).mT.to(mps)
    model(xyz, None)
    with mps_sim.count() as counts:
        model(xyz, None)[1].sum().backward()
    assert counts["sync"].total() == 4
    assert counts["launch"].total() < 190


def test_a_copy_in_the_main_script_is_found_under_run(tmp_path):
    ending = "\nEncoder()(torch.rand(2, 3, 64))\nimport mps_ports\nprint(mps_ports.status())"
    (tmp_path / "main.py").write_text(SOURCE + ending)
    result = python_with_mps("-m", "mps_ports", "run", tmp_path / "main.py")
    assert "pointnet fast path: __main__.farthest_point_sample" in result.stdout, result.stderr


def test_a_program_that_does_not_use_the_port_imports_nothing_for_it(tmp_path):
    (tmp_path / "main.py").write_text("import sys\nprint(sorted({'torch', 'mps_ops'} & sys.modules.keys()))")
    assert python("-m", "mps_ports", "run", tmp_path / "main.py").stdout == "[]\n"
