"""cell2location imports without umap, and still reaches it when it is needed."""

import os

import numpy as np
import pytest
from cell2location.utils import _spatial_knn

from helpers import python
from mps_ports.scvi import _compat


def test_the_helper_gives_umaps_result(monkeypatch):
    assert _spatial_knn.fuzzy_simplicial_set is _compat._fuzzy_simplicial_set
    neighbours = np.array([[0, 1, 2], [1, 0, 2], [2, 1, 3], [3, 2, 1]])
    arguments = neighbours, np.array([[0, 1, 3], [0, 1, 2], [0, 2, 4], [0, 4, 6]], "float32"), 4, 3
    deferred = _spatial_knn.compute_connectivities_umap(*arguments)[1]
    from umap.umap_ import fuzzy_simplicial_set

    monkeypatch.setattr(_spatial_knn, "fuzzy_simplicial_set", fuzzy_simplicial_set)
    assert deferred.nnz
    assert (deferred != _spatial_knn.compute_connectivities_umap(*arguments)[1]).nnz == 0


@pytest.mark.slow
@pytest.mark.parametrize("start", ["import mps_ports.scvi", "import mps_ports; mps_ports.patch('scvi')"])
def test_the_import_leaves_umap_and_the_threads_alone(start):
    report = "print('umap' in sys.modules, torch.get_num_threads())"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "2", "NUMBA_DISABLE_JIT": "0"}
    done = python("-c", f"{start}; import cell2location, sys, torch; {report}", env=environment)
    assert done.stdout.split() == ["False", "1"], done.stderr
