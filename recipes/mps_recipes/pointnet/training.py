"""The training loop of both examples."""

from collections.abc import Callable
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from tqdm.auto import trange

import mps_ports

from .._run import Run

_LEARNING_RATE = 0.001

# The labels' names, the shapes to train on, and those held out.
Split = tuple[list[str], list[Data], list[Data]]


class Settings(NamedTuple):
    epochs: int
    batch_size: int
    points: int | None = None
    # A short run ends at a low learning rate, or its result would be mostly noise.
    anneal: bool = False


class _Augmented(torch.utils.data.Dataset[Data]):
    def __init__(self, shapes: list[Data], transform: Callable[[Data], Data]) -> None:
        self.shapes, self.transform = shapes, transform

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> Data:
        return self.transform(self.shapes[index])


@torch.no_grad()
def predict(model: nn.Module, shapes: list[Data], batch_size: int, device: torch.device) -> Tensor:
    model.eval()
    return torch.cat([model(batch.to(device)).argmax(1) for batch in DataLoader(shapes, batch_size)]).cpu()


def _epoch(
    model: nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer, device: torch.device, steps_done: int
) -> float:
    model.train()
    norms, losses = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)], []
    for step, batch in enumerate(loader, steps_done):
        # BatchNorm starts from a variance of 1, hundreds of times that of the offsets within a radius. Averaging
        # the first ten batches forgets it at once; otherwise a small set's predictions are wrong for many epochs.
        for norm in norms:
            norm.momentum = max(0.1, 1 / (step + 1))
        batch = batch.to(device)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), batch.y)
        # With one device, a second thread for the backward pass only adds host time.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


def fit(
    run: Run,
    model: nn.Module,
    shapes: list[Data],
    transform: Callable[[Data], Data],
    held_out: list[Data],
    score: Callable[[Tensor], float],
    settings: Settings,
    labels: list[str],
) -> tuple[Tensor, dict[str, list[float]]]:
    """Train, with a checkpoint after every epoch. Returns the last predictions for ``held_out``, and the history."""
    model.to(run.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=_LEARNING_RATE)
    # A last batch of a few shapes would leave BatchNorm with poor statistics just before each evaluation.
    whole, rest = divmod(len(shapes), settings.batch_size)
    short = whole > 0 and rest <= settings.batch_size // 2
    loader = DataLoader(_Augmented(shapes, transform), settings.batch_size, shuffle=True, drop_last=short)
    history: dict[str, list[float]] = {"loss": [], "held_out": []}
    with mps_ports.patch("pyg"), trange(1, settings.epochs + 1, desc="Epoch") as epochs:
        for epoch in epochs:
            if settings.anneal:
                optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 - 2 * (epoch - 0.5) / settings.epochs)
            history["loss"].append(_epoch(model, loader, optimizer, run.device, (epoch - 1) * len(loader)))
            state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
            if not all(tensor.isfinite().all() for tensor in state.values()):
                raise FloatingPointError(f"The weights turned NaN in epoch {epoch}. Any earlier checkpoint is kept.")
            with run.file("checkpoint.pt") as path:
                torch.save({"model": state, "labels": labels, "epoch": epoch}, path)
            predictions = predict(model, held_out, settings.batch_size, run.device)
            history["held_out"].append(score(predictions))
            epochs.set_postfix({name: values[-1] for name, values in history.items()})
    return predictions, history


def plot_history(history: dict[str, list[float]], score_name: str) -> None:
    _, axes = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for axis, values, name in zip(axes, history.values(), ("Training loss", f"Held-out {score_name}"), strict=True):
        axis.plot(range(1, len(values) + 1), values, marker=".")
        axis.set(xlabel="Epoch", ylabel=name)
        axis.xaxis.get_major_locator().set_params(integer=True)
