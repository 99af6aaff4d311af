"""What the three programs share: generated clouds, and a training loop as it is written for a machine with CUDA.

They know nothing of mps-ports. Each takes ``classification`` or ``segmentation`` as its argument.
"""

import sys

import torch
from torch_geometric import typing
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

CLASSES = 2
SEGMENT = sys.argv[1] == "segmentation"

if not getattr(typing, "WITH_PYG_LIB" if hasattr(typing, "WITH_FPS") else "WITH_TORCH_CLUSTER"):
    sys.exit("This program needs PyG's compiled extension.")


def cloud(number):
    """Return a flat cloud or a tall one. A point's part is the side of the cloud that it is on."""
    kind = number % CLASSES
    pos = (2 * torch.rand(40 + 3 * number, 3) - 1) * torch.tensor([[1, 1, 0.1], [0.3, 0.3, 1]])[kind]
    return Data(pos=pos, y=(pos[:, 0] > 0).long() if SEGMENT else torch.tensor([kind]))


def train(network, epochs=100):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network.to(device)
    loader = DataLoader([cloud(number) for number in range(6)], batch_size=6)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
    for _ in range(epochs):
        for data in loader:
            data = data.to(device)
            optimizer.zero_grad()
            loss = torch.nn.functional.nll_loss(network(data.pos, data.batch).log_softmax(1), data.y)
            loss.backward()
            optimizer.step()
