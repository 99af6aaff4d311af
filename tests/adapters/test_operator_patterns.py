"""The ports give torch's operators only the dtypes and layouts that operator_patterns.txt lists.

Most of torch's silent bugs on ``mps`` need an offset, a stride or a certain dtype, so a new pattern deserves a look.
Search torch's tracker for it, and ``torch/testing/_internal/common_mps.py``. Then write the list anew:

    UPDATE_PATTERNS=1 pytest tests/adapters/test_operator_patterns.py

Each release calls other operators, so the list holds for those of constraints.txt.
"""

import collections
import contextlib
import importlib
import os
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import mps_ops
import mps_ports
import mps_sim
import subjects
from mps_ops.runtime import registry

pd = pytest.importorskip("pandas")

LIST = Path(__file__).with_name("operator_patterns.txt")
HEADER = """\
# Each operator that the ports use on mps, with the dtypes and layouts of its tensors. A star marks one that is written.
# test_operator_patterns.py writes this file.
"""
PINNED = "torch", "scvi-tools", "cell2location", "pyro-ppl", "careamics", "torch-geometric", "pixeltable-yolox"
IS_UPDATING = os.environ.get("UPDATE_PATTERNS") == "1"


def is_pinned(name):
    pins = (Path(__file__).parents[2] / "constraints.txt").read_text().split()
    return any(f"{name}=={found.version.partition('+')[0]}" in pins for found in distributions(name=name))


pytestmark = pytest.mark.skipif(not all(map(is_pinned, PINNED)), reason="needs the releases of constraints.txt")


def counts(density):
    from anndata import AnnData
    from scipy import sparse

    values = (np.random.poisson(3, (40, 24)) + 1) * (np.random.rand(40, 24) < density)
    values[:, 0] += 1
    obs = pd.DataFrame({"batch": list("ab") * 20, "label": list("wwxx") * 10}, dtype="category").rename(index=str)
    return AnnData(sparse.csr_matrix(values.astype("float32")), obs)


def cell2location(mps, monkeypatch):
    from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS

    def fit(model):
        model.train(2, batch_size=20, enable_progress_bar=False)
        model.export_posterior(model.adata, sample_kwargs={"num_samples": 4})

    # The model keeps the layout of its signatures, which by default depends on the release of pandas.
    for adata, order in ((counts(0.05), "C"), (counts(1), "F")):
        signatures = np.asarray(np.random.gamma(1, 1, (24, 3)), order=order)
        Cell2locationMPS.setup_anndata(adata, batch_key="batch")
        fit(Cell2locationMPS(adata, pd.DataFrame(signatures, adata.var_names, list("BTM"), copy=False)))
    RegressionModelMPS.setup_anndata(adata, batch_key="batch", labels_key="label")
    fit(RegressionModelMPS(adata))


def scvi_with_generated_kernels(mps, monkeypatch):
    from mps_ports.scvi import SCVIMPS
    from mps_ports.scvi._traced_step import step

    monkeypatch.setattr(step, "MIN_STEPS", 0)
    SCVIMPS.setup_anndata(adata := counts(0.5), batch_key="batch")
    model = SCVIMPS(adata, n_hidden=12, n_latent=3)
    model.train(2, train_size=0.75, batch_size=10, enable_progress_bar=False)
    model.get_latent_representation()
    model.get_normalized_expression()


def each_implementation(monkeypatch):
    """Fix every autotuner to its first implementation, then to its second, and so on."""
    choices = {each.variable: list(each.implementations) for each in registry.autotuners().values()}
    for number in range(max(map(len, choices.values()))):
        for variable, names in choices.items():
            monkeypatch.setenv(variable, names[number % len(names)])
        yield


def run_subject(build, mps, **options):
    with contextlib.ExitStack() as stack:
        subject = build(stack, **options)
        result = subject.call(subject.port(subject.stock).to(mps))
        if result.requires_grad:
            result.sum().backward()


def careamics_and_yolox(mps, monkeypatch):
    for _ in each_implementation(monkeypatch):
        for build in (subjects.unet, subjects.yolox):
            run_subject(build, mps)
            run_subject(build, mps, predicts=True)
    from mps_ports.yolox import postprocess

    postprocess(torch.rand(2, 30, 8, device=mps), 3, 0.2)


def fused_networks(mps, monkeypatch):
    for _ in each_implementation(monkeypatch):
        flat = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 4, 1)
        flat += nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2), nn.Conv2d(4, 4, 3, groups=4)
        deep = nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU(), nn.MaxPool3d(2)
        deep += nn.ConvTranspose3d(4, 2, 2, 2), nn.InstanceNorm3d(2), nn.Upsample(scale_factor=2, mode="trilinear")
        for layers, shape in ((flat, (2, 4, 8, 8)), (deep, (2, 1, 4, 4, 4))):
            network, x = mps_ports.port(nn.Sequential(*layers)).to(mps), torch.randn(shape, device=mps)
            network(x).sum().backward()
            with torch.no_grad():
                for _ in range(3):
                    network.eval()(x)


def pyg(mps, monkeypatch):
    run_subject(subjects.point_net, mps)
    run_subject(subjects.edge_conv, mps)


def searches(mps, monkeypatch):
    points, batch = torch.rand(200, 3, device=mps), torch.arange(200, device=mps) // 100
    limits = {
        "neighbors": ("_SCANNED_POINTS", "_SCANNED_QUERIES", "_SCANNED_PAIRS"),
        "fps": ("_MIN_POINTS_FOR_TREE", "_MIN_SAMPLES_FOR_TREE"),
    }
    for _ in ("by scanning", "in trees"):
        chosen = mps_ops.fps(points, batch, 0.1)
        mps_ops.knn(points, points[chosen], 4, batch, batch[chosen])
        mps_ops.radius(points, points[chosen], 0.2, batch, batch[chosen])
        mps_ops.nearest(points, points[chosen], batch, batch[chosen])
        for module, names in limits.items():
            for name in names:
                monkeypatch.setattr(importlib.import_module(f"mps_ops.points.{module}"), name, 0)


def pointnet_stand_ins(mps, monkeypatch):
    with mps_ports.patch("pointnet"):
        from knn_cuda import KNN
        from pointnet2_ops import pointnet2_modules as modules
        from pointnet2_ops import pointnet2_utils as utils
        from pytorch3d.loss import chamfer_distance

        xyz, features = (torch.rand(shape, device=mps, requires_grad=True) for shape in ((2, 40, 3), (2, 4, 40)))
        centres, pooled = modules.PointnetSAModule([4, 8, 8], 8, 0.4, 8).to(mps)(xyz, features)
        spread = modules.PointnetFPModule([12, 8]).to(mps)(xyz, centres, features, pooled)
        grouped = utils.QueryAndGroup(0.4, 4)(xyz, centres, spread)
        (grouped.sum() + chamfer_distance(xyz, centres)[0]).backward()
        KNN(3, transpose_mode=True)(xyz, centres)


WORK = [cell2location, scvi_with_generated_kernels, careamics_and_yolox, fused_networks, pyg, searches]
WORK += [pointnet_stand_ins]


@pytest.fixture(scope="module")
def listed():
    """The list's pairs of an operator and a pattern. In an update it starts empty, and is written at the end."""
    rows = [] if IS_UPDATING else [line.split(": ") for line in LIST.read_text().removeprefix(HEADER).splitlines()]
    pairs = {(operator, pattern) for operator, patterns in rows for pattern in patterns.split(", ")}
    yield pairs
    if IS_UPDATING:
        table = collections.defaultdict(list)
        for operator, pattern in sorted(pairs):
            table[operator].append(pattern)
        LIST.write_text(HEADER + "".join(f"{operator}: {', '.join(row)}\n" for operator, row in table.items()))


@pytest.mark.parametrize("patched", [False, True], ids=["imported", "patched"])
@pytest.mark.parametrize("kernels", ["1", "0"], ids=["kernels", "plain"])
@pytest.mark.parametrize("work", WORK)
def test_each_pattern_is_listed(simulate, mps, fix, monkeypatch, recwarn, listed, work, kernels, patched):
    simulate()
    fix()
    monkeypatch.setenv("MPS_PORTS_KERNELS", kernels)
    with mps_ports.patch() if patched else contextlib.nullcontext(), mps_sim.count() as counted:
        work(mps, monkeypatch)
    calls = (call.removeprefix("aten::").removesuffix(")").split("(") for call in counted["pattern"])
    seen = {(operator, pattern) for operator, patterns in calls for pattern in patterns.split(", ") if pattern}
    assert len(seen) > 10
    if IS_UPDATING:
        listed |= seen
    assert sorted(seen - listed) == []
