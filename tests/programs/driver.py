"""Run other people's programs in a way that two devices can be compared. The tests start this in a new process.

Its one argument is JSON with the fields of ``Job``. It writes ``report.json`` in the working folder.
"""

import collections
import contextlib
import json
import multiprocessing
import random
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

import mps_ports.__main__
from mps_ops.runtime import Library


@dataclass
class Job:
    # Each is the arguments of `mps-ports run`, or with `stock` those of `python`.
    commands: list[list[str]]
    # Run without mps-ports, and on the CPU wherever the program says "cuda".
    stock: bool = False
    # Stop each program when it asks for more losses than this.
    max_steps: int | None = None
    start_method: str | None = None
    without_torchvision_ops: bool = False


class Enough(BaseException):
    """The program has done its ``max_steps``."""


class CudaIsCpu(TorchFunctionMode):
    """The reference for programs that cannot run without CUDA. It shares no code with ``patch("cuda")``."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == "cuda":
            return args[0]
        return func(*("cpu" if isinstance(arg, str) and arg == "cuda:0" else arg for arg in args), **(kwargs or {}))


def run_stock(command):
    load = torch.load
    answers = {"device_count": lambda: 1, "max_memory_allocated": lambda: 0, "FloatTensor": torch.FloatTensor}
    # Lightning sets a variable with which is_available would ask device_count.
    answers["is_available"] = lambda: False
    ignored = {name: mock.MagicMock() for name in ("set_device", "Stream", "stream", "current_stream")}
    with (
        CudaIsCpu(),
        mock.patch("torch.Tensor.record_stream"),
        mock.patch.multiple(torch.cuda, **answers, **ignored),
        mock.patch("torch.load", lambda file, **_: load(file, "cpu", weights_only=False)),
    ):
        if command[0] == "-m":
            sys.argv = command[1:]
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = command
            runpy.run_path(command[0], run_name="__main__")


def draw_random_numbers_on_the_cpu():
    """Each device has its own generator. So dropout and the sampling of points get the CPU's."""
    rand, randperm = torch.rand, torch.randperm
    torch.randperm = lambda size, device=None, **options: randperm(size, **options).to(device)
    torch.rand = lambda *size, device=None, **options: rand(*size, **options).to(device)

    def dropout(x, p=0.5, training=True, inplace=False):
        return x * (rand(x.shape) >= p).to(x.device) / (1 - p) if training and p else x

    torch.nn.functional.dropout = dropout


def record(report, max_steps):
    """Count our kernels' launches, and note each ``nll_loss`` with its device, and each program's first gradient."""
    launch, nll_loss, gradients = Library.launch, torch.nn.functional.nll_loss, []

    def recorded_launch(library, name, *args, **kwargs):
        report["kernels_by_program"][-1][name] += 1
        return launch(library, name, *args, **kwargs)

    def recorded_loss(*args):
        if max_steps and len(report["losses"]) == max_steps * report["programs"]:
            raise Enough
        loss = nll_loss(*args)
        report["losses"].append(loss.item())
        report["devices"].append(loss.device.type)
        return loss

    def save_first_gradient(optimizer, *_):
        if report["losses"] and len(gradients) < report["programs"]:
            grads = [p.grad.cpu().flatten() for p in optimizer.param_groups[0]["params"] if p.grad is not None]
            gradients.append(torch.cat(grads))
            torch.save(gradients, "gradients.pt")

    register_optimizer_step_pre_hook(save_first_gradient)
    Library.launch, torch.nn.functional.nll_loss = recorded_launch, recorded_loss


def main(job):
    report = {"kernels_by_program": [], "losses": [], "devices": [], "programs": 0}
    record(report, job.max_steps)
    draw_random_numbers_on_the_cpu()
    if job.start_method:
        multiprocessing.set_start_method(job.start_method)
    if job.without_torchvision_ops:
        torch.ops.load_library = mock.Mock(side_effect=OSError("as after an upgrade of torch"))
    # YOLOX then uses pycocotools' evaluator, and does not spend a minute compiling its own.
    sys.modules["yolox.layers"] = None
    if any("yolox.tools.demo" in command for command in job.commands):
        mock.patch("cv2.waitKey", return_value=-1).start()  # The demo waits for a key after each image.
    for command in job.commands:
        report["programs"] += 1
        report["kernels_by_program"].append(collections.Counter())
        # Each program imports its own copy of the module that the programs in pyg/ share.
        sys.modules.pop("training", None)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        with contextlib.suppress(Enough):
            try:
                if job.stock:
                    run_stock(command)
                else:
                    sys.argv = ["mps-ports", "run", *command]
                    mps_ports.__main__.main()
            except SystemExit as stop:
                if stop.code:
                    raise
    report["kernels"] = sorted(set().union(*report["kernels_by_program"]))
    Path("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
