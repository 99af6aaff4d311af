"""Bad images and batches that are too large get an error that names the cause, before any long work."""

import numpy as np
import pytest
import tifffile

from stacks import configuration, image, train


def spoiled(value):
    """Return a stack with ``value`` in one voxel."""
    x = image(16, 32, 32)
    x[3, 20, 5] = value
    return x


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (spoiled(np.nan), r"training array has NaN or infinite values.*ZYX = \(3, 20, 5\)"),
        ([image(16, 32, 32), spoiled(-np.inf)], "array at index 1 has NaN or infinite"),
        (np.full((16, 32, 32), 7, np.uint16), "constant: each value is 7"),
        (image(32, 32), r"Axes 'ZYX'.*\(32, 32\)"),
        (image(32, 32, 5), r"smaller than a patch along X.*\(32, 32, 5\).*\(8, 16, 16\)"),
    ],
)
def test_training_refuses_it_at_once_and_can_then_go_on(make, data, message):
    careamist = make(configuration(steps=1))
    with pytest.raises(ValueError, match=message):
        careamist.train(train_data=data)
    assert careamist.config.data_config.normalization.input_means is None
    assert np.isfinite(float(train(careamist).trainer.callback_metrics["val_loss"]))


def test_targets_validation_data_and_each_channel_are_checked(make):
    x, care = image(16, 32, 32), make(configuration("care"))
    with pytest.raises(ValueError, match="training target array has NaN"):
        care.train(train_data=x, train_data_target=spoiled(np.nan))
    with pytest.raises(ValueError, match=r"its target has \(16, 32, 30\)"):
        care.train(train_data=x, train_data_target=x[..., :30])
    with pytest.raises(ValueError, match="validation array has NaN"):
        make(configuration()).train(train_data=x, val_data=spoiled(np.nan))
    with pytest.raises(ValueError, match="constant in channel 1"):
        make(configuration(axes="CZYX", n_channels=2)).train(train_data=np.stack([x, 0 * x]))


def test_a_bad_file_is_named(make, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", image(16, 32, 32))
    tifffile.imwrite(tmp_path / "b.tif", spoiled(np.inf))
    with pytest.raises(ValueError, match=r"b\.tif has NaN"):
        make(configuration(data_type="tiff")).train(train_data=tmp_path)


def test_prediction_refuses_bad_images_but_takes_one_blank_among_others(make):
    careamist = make(configuration(normalization_params={"input_means": [100], "input_stds": [20]}))
    for data, message in [
        (spoiled(np.nan), "input array has NaN"),
        (np.zeros((4, 4, 4)), "constant"),
        (np.zeros((0, 4, 4)), "empty"),
        (image(2, 4, 4, 4), "Axes 'ZYX'"),
    ]:
        with pytest.raises(ValueError, match=message):
            careamist.predict(data)
    assert len(careamist.predict([np.zeros((4, 4, 4)), image(4, 4, 4)])[0]) == 2


def test_a_batch_that_cannot_fit_is_refused_before_the_first_step(make, monkeypatch):
    monkeypatch.setenv("MPS_PORTS_MEMORY_GB", "0.003")
    careamist = make(configuration(batch_size=6))
    with pytest.raises(MemoryError, match=r"batch of 6 patches of \(8, 16, 16\) cannot fit.*batch_size=2 or less"):
        train(careamist)
    assert careamist.trainer.global_step == 0
    assert train(make(configuration(batch_size=2))).trainer.global_step == 2
    monkeypatch.setenv("MPS_PORTS_MEMORY_GB", "4GB")
    with pytest.raises(ValueError, match="MPS_PORTS_MEMORY_GB must be a positive number"):
        train(careamist)


def test_a_batch_that_the_device_refuses_is_named(make):
    def refuse(*_):
        raise RuntimeError("Invalid buffer size: 16.00 GB")

    careamist = make(configuration())
    careamist.model.model.register_forward_pre_hook(refuse)
    with pytest.raises(MemoryError, match="batch of 2 patches"):
        train(careamist)
