"""Compare two runs of one of scvi-tools' models."""

import numpy as np
import torch

# An epoch has three minibatches of one size, so that most tests share one compiled library.
OPTIONS = {"enable_progress_bar": False, "shuffle_set_split": False, "train_size": 0.8, "batch_size": 11}


def assert_same_run(ours, upstream, parameters_within=2e-5):
    """Assert that two models have the same history, step count and parameters, to within float32 error."""
    assert ours.trainer.global_step == upstream.trainer.global_step
    assert ours.history.keys() == upstream.history.keys()
    for name, table in upstream.history.items():
        assert ours.history[name].index.equals(table.index), name
        np.testing.assert_allclose(ours.history[name].to_numpy(float), table.to_numpy(float), 1e-5, 1e-6, err_msg=name)
    torch.testing.assert_close(
        ours.module.state_dict(), upstream.module.state_dict(), rtol=1e-5, atol=parameters_within
    )
