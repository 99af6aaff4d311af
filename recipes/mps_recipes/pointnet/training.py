"""The training loop of both examples."""

from collections.abc import Callable
from typing import NamedTuple, TypedDict

import numpy as np
import torch
import torch_geometric
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import mps_ports
from mps_ports.support import fuse_adam

from .._shared.checkpoints import Checkpoints, require_epochs_left, require_same
from .._shared.digest import CONTENT
from .._shared.old_checkpoints import upgrade_pointnet
from .._shared.run import Run

PREDICTIONS = "predictions.csv"
# The first name must be the checkpoint's. The last is pointnet-predict's, which a newer model outdates too.
OUTPUTS = ("checkpoint.pt", "history.png", "predictions.png", PREDICTIONS)
_LEARNING_RATE = 0.001
_BATCH_NORM_MOMENTUM = 0.1


class Split(NamedTuple):
    """A data set: the names of its labels, the shapes to train and to test on, and a digest of their files, if any."""

    labels: list[str]
    training: list[Data]
    held_out: list[Data]
    digest: str | None = None


class Settings(NamedTuple):
    """How to train.

    Attributes:
        epochs: The passes over the training set.
        batch_size: The shapes in a batch.
        points: The points sampled from each shape, for classification.
        anneal: Whether the learning rate falls to nearly 0 over the second half. Without that, the result of a short
            run is mostly noise.
        columns: The columns of the user's tables, as ``--columns`` lists them.
    """

    epochs: int
    batch_size: int
    points: int | None = None
    anneal: bool = False
    columns: tuple[str, ...] = ()


class History(TypedDict):
    """Each epoch's mean training loss and held-out score. They are None where a checkpoint lacked them."""

    loss: list[float | None]
    held_out: list[float | None]


class _TransformedShapes(torch.utils.data.Dataset[Data]):
    """Transforms a shape anew each time that it is read."""

    def __init__(self, shapes: list[Data], transform: Callable[[Data], Data]) -> None:
        self.shapes, self.transform = shapes, transform

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> Data:
        return self.transform(self.shapes[index])


def _training_loader(shapes: list[Data], transform: Callable[[Data], Data], batch_size: int) -> DataLoader:
    """Return shuffled batches, without a last one that is at most half full.

    Such a batch would leave BatchNorm with poor statistics just before each evaluation.
    """
    full_batches, left_over = divmod(len(shapes), batch_size)
    drop_last = full_batches > 0 and left_over <= batch_size // 2
    return DataLoader(_TransformedShapes(shapes, transform), batch_size, shuffle=True, drop_last=drop_last)


@torch.no_grad()
def predict(model: nn.Module, shapes: list[Data], batch_size: int, device: torch.device) -> Tensor:
    """Put ``model``, which is on ``device``, in evaluation mode, and return its labels for ``shapes``.

    Returns:
        On the CPU, the label of each shape from a classifier, or of each point from a segmenter.
    """
    model.eval()
    return torch.cat([model(batch.to(device)).argmax(1) for batch in DataLoader(shapes, batch_size)]).cpu()


def _train_epoch(
    model: nn.Module,
    loader: DataLoader,
    optimizer: torch.optim.Optimizer,
    device: torch.device,
    steps_done: int,
    after_step: Callable[[], object],
) -> float:
    """Train for one epoch, and return its mean loss."""
    model.train()
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
    losses = []
    for step, batch in enumerate(loader, steps_done + 1):
        # BatchNorm's running variance starts at 1, hundreds of times that of the offsets within a radius. A plain
        # average of the first ten batches forgets it at once. Otherwise a small set is mispredicted for many epochs.
        for norm in norms:
            norm.momentum = max(_BATCH_NORM_MOMENTUM, 1 / step)
        batch = batch.to(device)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), batch.y)
        # With one device, a second thread for the backward pass only adds host time.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        after_step()
    return torch.stack(losses).mean().item()


def _finite_weights(model: nn.Module, epoch: int) -> dict[str, Tensor]:
    """Return the model's state on the CPU, unless it is no longer finite."""
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise FloatingPointError(f"The weights turned NaN in epoch {epoch}. Any earlier checkpoint is kept.")
    return state


def checkpoints_of(run: Run, resume: bool) -> Checkpoints:
    """Return the run's checkpoints. A new run sets an earlier one's plots aside with them."""
    return Checkpoints(run, OUTPUTS[0], OUTPUTS[1:], resume=resume)


def fit(
    run: Run,
    model: nn.Module,
    split: Split,
    transform: Callable[[Data], Data],
    points: int,
    score: Callable[[Tensor], float],
    settings: Settings,
    checkpoints: Checkpoints,
) -> tuple[Tensor, History]:
    """Train ``model`` with Adam. After each epoch, score the held-out shapes and save a checkpoint.

    Each epoch has a random seed of its own, so a resumed run gives the results of one that was never stopped.

    Args:
        run: The run, which gives the device, the seed and the progress bar.
        model: The network.
        split: The data.
        transform: What is applied to a training shape each time that it is drawn.
        points: The number of points that it leaves, which the checkpoint stores for later predictions.
        score: What turns the predictions for the held-out shapes into one number.
        settings: The length of the run, and its batch size.
        checkpoints: Where to save, and perhaps to resume from.

    Returns:
        The last epoch's predictions for the held-out shapes, and the history.

    Raises:
        FloatingPointError: If the weights turn NaN or infinite.
        ValueError: If the run to resume had other data or settings.
    """
    model.to(run.device)
    fuse_adam(optimizer := torch.optim.Adam(model.parameters(), lr=_LEARNING_RATE))
    loader = _training_loader(split.training, transform, settings.batch_size)
    history = History(loss=[], held_out=[])
    # A resumed run must have the same settings. Checkpoints store these keys, so they cannot be renamed.
    fixed: dict[str, object] = {"--seed": run.seed, "--quick": run.quick, "--points": settings.points}
    fixed |= {"number of training shapes": len(split.training), "number of test shapes": len(split.held_out)}
    fixed |= {"--columns": list(settings.columns), CONTENT: split.digest}
    if earlier := checkpoints.load():
        earlier = upgrade_pointnet(earlier)
        require_same({"list of labels": earlier.get("labels")}, {"list of labels": split.labels})
        require_same(earlier["settings"], fixed)
        require_epochs_left(earlier["epoch"], settings.epochs)
        model.load_state_dict(earlier["model"])
        if earlier["optimizer"]:
            optimizer.load_state_dict(earlier["optimizer"])
        history = earlier["history"]
    epochs = range(len(history["loss"]) + 1, settings.epochs + 1)
    with mps_ports.patch("pyg"), run.progress(total=len(epochs) * len(loader), unit="step") as progress:
        if not epochs:
            return predict(model, split.held_out, settings.batch_size, run.device), history
        for epoch in epochs:
            torch_geometric.seed_everything(int(np.random.SeedSequence([run.seed, epoch]).generate_state(1)[0]))
            if settings.anneal:
                share_done = (epoch - 0.5) / settings.epochs
                optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 - 2 * share_done)
            loss = _train_epoch(model, loader, optimizer, run.device, (epoch - 1) * len(loader), progress.update)
            checkpoint = {
                "model": _finite_weights(model, epoch),
                "labels": split.labels,
                "points": points,
                "epoch": epoch,
            }
            predictions = predict(model, split.held_out, settings.batch_size, run.device)
            history["loss"].append(loss)
            history["held_out"].append(score(predictions))
            checkpoints.save(checkpoint | {"optimizer": optimizer.state_dict(), "history": history, "settings": fixed})
            run.say(f"Epoch {epoch}/{settings.epochs}: loss {loss:.3f}, held-out {history['held_out'][-1]:.3f}")
    return predictions, history
