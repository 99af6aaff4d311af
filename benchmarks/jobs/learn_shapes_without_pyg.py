"""Train the PointNet++ classifier in a checkout of yanx27/Pointnet_Pointnet2_pytorch on clouds in text files."""

import importlib
import sys

import numpy as np
import torch

from . import note, settings


def main() -> None:
    job = settings()
    sys.path.append(f"{job.checkout}/models")
    paths = sorted(job.inputs.glob("classes/*/*/*.txt"))
    kinds = sorted({path.parts[-3] for path in paths})
    clouds = [(np.loadtxt(path, np.float32).T, kinds.index(path.parts[-3])) for path in paths]
    torch.manual_seed(0)
    model = importlib.import_module("pointnet2_cls_ssg").get_model(len(kinds), normal_channel=False).to(job.device)
    optimizer = torch.optim.Adam(model.parameters(), weight_decay=1e-4)
    loader = torch.utils.data.DataLoader(clouds, job.batch, shuffle=True, drop_last=True)  # type: ignore[arg-type,var-annotated]
    for _ in range(job.epochs):
        for points, labels in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.nll_loss(model(points.to(job.device))[0], labels.to(job.device))
            loss.backward()
            optimizer.step()
    torch.save(model.state_dict(), "model.pth")
    note("last loss", loss.item())


if __name__ == "__main__":
    main()
