"""Link each point of a scan to its 16 nearest, and write the edges: with PyG, or with SciPy's k-d tree."""

import importlib

import numpy as np

from . import note, settings

NEIGHBOURS = 16


def main() -> None:
    job = settings()
    points = np.load(job.inputs / "scan.npy")
    if job.way == "SciPy":
        from scipy.spatial import KDTree

        others = KDTree(points).query(points, NEIGHBOURS + 1, workers=job.threads)[1][:, 1:]
        edges = np.stack([others.ravel(), np.arange(len(points)).repeat(NEIGHBOURS)])
    else:
        import torch

        pyg = importlib.import_module("mps_ports.pyg" if job.way == "port" else "torch_geometric.nn")
        edges = pyg.knn_graph(torch.from_numpy(points).to(job.device), NEIGHBOURS).cpu().numpy()
    np.save("edges.npy", edges)
    note("edges", edges.shape[1])


if __name__ == "__main__":
    main()
