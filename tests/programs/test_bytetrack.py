"""ByteTrack's detector from its own files. Its tracker, which uses ``np.float``, needs an older NumPy."""

import os

import pytest
import torch

from helpers import python, python_with_mps

pytestmark = pytest.mark.slow

# The demo's own main() builds, loads and fuses the detector. Only its loop over the images, with the tracker, is ours.
PROGRAM = """
import sys, numpy, torch, demo_track, mps_ports

def detect(predictor, *_):
    frames = numpy.random.default_rng(0).integers(256, size=(3, 90, 120, 3), dtype="uint8")
    found = [predictor.inference(frame, demo_track.Timer())[0][0].cpu() for frame in frames]
    torch.save((found, dict(mps_ports.status())), f"{next(predictor.model.parameters()).device.type}.pt")

demo_track.image_demo = detect
arguments = demo_track.make_parser().parse_args()
experiment = demo_track.get_exp(arguments.exp_file, None)
if arguments.device == "cpu":
    torch.manual_seed(0)
    model = demo_track.get_exp(arguments.exp_file, None).get_model().train()
    # With these statistics, each image gets boxes of its own.
    for _ in range(150):
        model.backbone(torch.randn(2, 3, 64, 64))
    torch.save({"model": model.state_dict()}, arguments.ckpt)
demo_track.main(experiment, arguments)
"""


@pytest.mark.parametrize("options", [[], ["--fuse"]], ids=str)
def test_its_demo_detects_as_on_the_cpu_and_is_fused(simulate, checkout, tmp_path, options):
    folder = checkout("ByteTrack")
    for package in ("lap", "cython_bbox", "thop"):
        pytest.importorskip(package)
    (tmp_path / "program.py").write_text(PROGRAM)
    paths = os.pathsep.join([str(folder), str(folder / "tools"), os.environ.get("PYTHONPATH", "")])
    experiment = folder / "exps/example/mot/yolox_nano_mix_det.py"
    command = [
        "program.py",
        "image",
        "-f",
        experiment,
        "-c",
        "weights.pth",
        "--tsize",
        96,
        "--conf",
        0,
        "--save_result",
        *options,
    ]
    for start, launcher, device in (
        (python, [], "cpu"),
        (python_with_mps, ["-m", "mps_ports", "run", "--cuda"], "gpu"),
    ):
        done = start(*launcher, *command, "--device", device, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths})
        assert done.returncode == 0, done.stderr[-4000:]
    (expected, _), (actual, status) = (torch.load(tmp_path / f"{name}.pt") for name in ("cpu", "mps"))
    assert "yolox fast path: Inference with YOLOX" in status
    # The demo first counts the model's operations, through hooks on a copy of it.
    assert all(line.endswith("has hooks") for name, line in status.items() if "fallback" in name)
    assert not torch.equal(expected[0], expected[1])
    for got, want in zip(actual, expected, strict=True):
        assert len(got) == len(want) > 0
        # Boxes whose scores are nearly equal may change places.
        assert torch.cdist(got.double(), want.double(), torch.inf).amin(1).max() < 1e-3
