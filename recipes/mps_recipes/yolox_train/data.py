"""Feed labelled images to upstream's augmentation, in batches."""

import contextlib
import math
import random
from collections.abc import Iterable, Iterator

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from yolox.config import YoloxConfig

from .images import Images

_IMAGES_IN_A_MOSAIC = 4


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python and NumPy, which upstream's augmentation uses, and restore them after."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _Augmented(Dataset):
    """Upstream's mosaic, mixup, colour changes and flips.

    A key says whether to use mosaic, which image to start from, and which seed to use. With a seed for each sample, a
    resumed run sees the same samples as an unbroken one, whatever the number of workers.
    """

    def __init__(self, images: Images, config: YoloxConfig) -> None:
        config.dataset, config.data_num_workers = images, 0
        self._samples = config.get_data_loader(batch_size=1, is_distributed=False).dataset
        # Upstream drops the boxes past 120, which would teach the model that those objects are background.
        if images.most_boxes > self._samples.preproc.max_labels:
            self._samples.preproc.max_labels = _IMAGES_IN_A_MOSAIC * images.most_boxes

    def __getitem__(self, key: tuple[bool, int, int]) -> tuple[np.ndarray, np.ndarray]:
        mosaic, index, seed = key
        with _seeded(seed):
            image, labels, *_ = self._samples[mosaic, index]
        return image.astype(np.uint8), labels

    def __len__(self) -> int:
        return len(self._samples)


class Batches:
    """Batches of augmented images. Each is full, so that shapes do not vary: an epoch's last one repeats some images.

    Args:
        images: The training images.
        config: Upstream's configuration, with the input size and the settings of the augmentation.
        batch_size: The number of images in a batch.
        workers: The number of processes that load images. With 0, this process does.

    Attributes:
        steps: The number of batches in an epoch.
    """

    def __init__(self, images: Images, config: YoloxConfig, batch_size: int, workers: int = 0) -> None:
        self.steps, self._batch_size = math.ceil(len(images) / batch_size), batch_size
        self._samples = _Augmented(images, config)
        self._workers = workers

    def _keys(self, epochs: Iterable[tuple[tuple[int, int], bool]]) -> Iterator[tuple[bool, int, int]]:
        for seed, mosaic in epochs:
            generator = np.random.default_rng(seed)
            order = np.resize(generator.permutation(len(self._samples)), self.steps * self._batch_size).tolist()
            seeds = generator.integers(2**32, size=len(order)).tolist()
            yield from ((mosaic, index, sample_seed) for index, sample_seed in zip(order, seeds, strict=True))

    def of_epochs(self, epochs: Iterable[tuple[tuple[int, int], bool]]) -> Iterator[list[Tensor]]:
        """Start to load some epochs. The workers go straight from one to the next, so that no epoch begins with a wait.

        Args:
            epochs: For each, a seed for its order and augmentation, and whether it uses mosaic and mixup. A seed is
                the run's seed and the epoch's number.

        Returns:
            Batches of BGR images, of uint8 and shape ``(batch_size, 3, height, width)``, and their labels, of shape
            ``(batch_size, boxes, 5)``. A label is the class, centre x, centre y, width and height, or padding zeros.
        """
        return iter(DataLoader(self._samples, self._batch_size, sampler=self._keys(epochs), num_workers=self._workers))
