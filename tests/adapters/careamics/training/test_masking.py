"""The port's Noise2Void masks are upstream's, voxel for voxel."""

import pytest
import torch
from careamics.lightning.modules import create_module
from careamics.lightning.modules.n2v_utils import N2VManipulate
from hypothesis import example, given
from hypothesis import strategies as st

from mps_ports._core.fallback import FALLBACKS
from mps_ports.careamics import port
from mps_ports.careamics._training import masking
from mps_ports.careamics._training.blind_spots import MaskSettings
from stacks import DIRECTIONS, configuration


def maskers(algorithm="n2v", **options):
    """Return upstream's masker on the CPU and a ported one, which both take their seed from one configuration."""
    config = configuration(algorithm, **options).algorithm_config
    return N2VManipulate(config.n2v_config, device="cpu"), port(create_module(config)).n2v_manipulate


def assert_same_masks(stock, ported, batches, device):
    """Mask each of ``batches``, which has shape (steps, samples, channels, *patch), in turn."""
    for batch in batches:
        actual = ported(batch.to(device))
        assert {tensor.device for tensor in actual} == {device}
        # On several threads, upstream's result is down to chance wherever structN2V's patterns overlap.
        # This turns torch's deterministic algorithms on for the block.
        with masking._ordered_writes():
            expected = stock(batch)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def forget_the_comparison_with_upstream(monkeypatch):
    """The port compares its masks with upstream's at first use. Make it do so again."""
    monkeypatch.setattr("mps_ports._core.parity._verdicts", {})


# Each sample has so many overlapping patterns that torch would split upstream's assignment among its threads. The
# last direction is "square", in a release that has it.
@example(algorithm="structn2v", direction=DIRECTIONS[-1], shape=(8, 16, 16), roi=7, percentage=10.0)
@given(
    algorithm=st.sampled_from(["n2v", "n2v2", "structn2v", "structn2v2"]),
    direction=st.sampled_from(DIRECTIONS),
    shape=st.sampled_from([(8, 16, 16), (4, 9, 20), (32, 24), (64, 64)]),
    roi=st.sampled_from([7, 11]),
    percentage=st.sampled_from([0.2, 1.0, 10.0]),
)
def test_a_seed_gives_upstreams_masks_voxel_for_voxel(mps, algorithm, direction, shape, roi, percentage):
    stock, ported = maskers(algorithm, direction=direction, roi_size=roi, masked_pixel_percentage=percentage)
    # Few distinct values give the medians ties.
    assert_same_masks(stock, ported, torch.randint(9, (2, 3, 2, *shape)).float(), mps)
    assert not FALLBACKS


@pytest.mark.skipif("square" not in DIRECTIONS, reason="this careamics has no square pattern")
def test_upstreams_race_between_threads_does_not_fail_the_check_of_our_masks(mps, monkeypatch):
    """The sample is large, so that a second thread has started before the first one has finished."""
    forget_the_comparison_with_upstream(monkeypatch)
    stock, ported = maskers("structn2v", direction="square", roi_size=7, masked_pixel_percentage=10.0)
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        assert_same_masks(stock, ported, torch.rand(1, 1, 1, 32, 64, 64), mps)
    finally:
        torch.set_num_threads(threads)
    assert not FALLBACKS
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("shape", [(4, 9, 20), (8, 8), (16, 16)])
def test_patches_with_few_blind_spots_still_get_this_releases_kind_of_mask(mps, shape):
    """Releases place the blind spots differently, and in patches this small it takes many samples to see that."""
    assert_same_masks(*maskers(roi_size=7, masked_pixel_percentage=0.2), torch.ones(1, 99, 1, *shape), mps)


def test_upstreams_code_runs_with_one_warning_where_ours_differs(mps, monkeypatch, caplog, fallbacks):
    forget_the_comparison_with_upstream(monkeypatch)
    # These are deliberately not the configuration's settings.
    monkeypatch.setattr(masking, "_settings", lambda _: MaskSettings(False, 5.0, 3, None))
    assert_same_masks(*maskers(), torch.rand(2, 2, 1, 8, 16, 16), mps)
    assert caplog.text.count("Masking takes upstream's slower path") == 1
    assert "other results" in fallbacks()["Masking"]


@pytest.mark.parametrize("algorithm", ["n2v", "n2v2"])
def test_half_precision_takes_upstreams_path(mps, algorithm, fallbacks):
    assert_same_masks(*maskers(algorithm), torch.rand(1, 2, 1, 8, 16, 16).half(), mps)
    assert "not float32" in fallbacks()["Masking"]


def test_a_batch_that_changes_after_its_upload_is_masked_afresh(mps):
    _, masker = maskers()
    batch = masking.upload_with_mask(masker, torch.rand(1, 1, 8, 16, 16), mps)
    masked, _, _ = masker(batch.add_(5))
    # The masked copy that was made during the upload holds only values below 1.
    assert masked.min() >= 5
